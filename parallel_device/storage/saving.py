"""`par.save`. `drafts` has the order of steps that makes it safe."""

import contextlib
import json
import zlib
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from collectives.backend import has_peers, name_ranks, to_host, warn
from parallel_device.core import pytree, pytree_json
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.context import CURRENT, LAYERS, LOCAL_VIEW
from parallel_device.core.dispatch import device_of
from parallel_device.core.distributed_base import current
from parallel_device.core.host_transfer import escape, leave_device
from parallel_device.core.results import dtype_label
from parallel_device.core.tensor import ParallelTensor
from parallel_device.core.types import WEAK, Json, Part, PyTree
from parallel_device.distributed.array import DistributedArray
from parallel_device.distributed.redistribute import local_of
from parallel_device.distributed.sparse.array import DistributedSparseArray
from parallel_device.spmd.default_device import DefaultDevice
from parallel_device.spmd.generators import Generator
from parallel_device.storage import datafile, drafts, manifest, pieces, values
from parallel_device.storage.access import NOT_SHARED, Location, Url, together
from parallel_device.storage.drafts import Draft


def _digest(value: object, entry: Json) -> str:
    if entry["kind"] != "array":
        return f"{zlib.crc32(json.dumps(entry).encode())}"
    array, checksum = np.asarray(to_host(value)), 0
    for block in datafile.blocks(array):
        checksum = zlib.crc32(block, checksum)
    return f"{array.shape} {checksum}"


class Contents:
    """A tree, sorted into what is stored once and what is stored for each local device."""

    def __init__(self, tree: object) -> None:
        leaves: dict[str, tuple[object, Json]] = {}

        def collect(value: object, path: str) -> Json:
            leaves[path] = (current(value), {})
            return leaves[path][1]

        self.outline = pytree_json.encode(tree, collect, arrays=False)
        self.shared: list[tuple[str, Part]] = []
        self.tensors: list[tuple[str, ParallelTensor]] = []
        self.distributed: list[tuple[str, DistributedArray]] = []
        self.generators: list[tuple[str, Generator]] = []
        self.host_values: list[tuple[str, object, Json]] = []  # with their paths and entries
        notes = []
        # By path, so that processes whose dicts differ in order give the same names.
        for number, (path, (value, entry)) in enumerate(sorted(leaves.items())):
            if type(value) is DistributedArray:
                value._will_be_read("save")
                value = value if value.ndim else value._gathered()
            if type(value) is DistributedSparseArray:
                vectors, name = value._as_vectors(), f"a{number}"
                entry.update(kind="sparse", name=name, path=path, shape=value.shape)
                entry.update({k: self._sort(x, f"{name}-{k}", path) for k, x in vectors.items()})
                value = vectors["data"]
            else:
                entry.update(self._sort(value, f"a{number}", path))
            for layer in LAYERS.get():
                layer.saved(path, value)
            if entry["kind"] not in ("tensor", "generator", "distributed", "sparse"):
                self.host_values.append((path, value, entry))
            varying = " varying" * entry.get("varying", False)
            varying += f" {value._layout.digest}" if type(value) is DistributedArray else ""
            notes.append(f"tree{path} {entry['kind']}{varying} {entry.get('dtype', '')}".strip())
        self.note = "; ".join(notes)

    def _sort(self, value: Any, name: str, path: str) -> Json:
        if type(value) is Generator:
            if not value._streams.varying:
                state = values.encode_generator(value._streams.values[0])
                return {"kind": "generator", "value": state}
            self.generators.append((name, value))
            return {"kind": "generator", "varying": True, "name": name, "path": path}
        if isinstance(value, np.random.Generator | np.random.RandomState):
            return {"kind": "host generator", "value": values.encode_generator(value)}
        is_tensor = type(value) is ParallelTensor
        if not pytree.is_array(value):
            if (entry := values.encode_plain(value)) is None:
                raise TypeError(
                    f"tree{path} is a {type(value).__name__}, and nothing is pickled. A checkpoint "
                    "holds tensors, arrays, distributed sparse arrays, generators, numbers, "
                    "strings and None."
                )
            return entry
        if hasattr(value, "mask") or not datafile.can_hold(value.dtype):
            raise TypeError(
                f"tree{path} is a masked array or has dtype {value.dtype}, which a .npy file "
                "can't hold without pickling or loss. Convert it first."
            )
        entry = {"kind": "tensor" if is_tensor else "array", "name": name, "path": path}
        entry["dtype"] = dtype_label(value)
        if type(value) is DistributedArray:
            escape(value._local, "par.save")
            self.shared.append((name, np.empty(0, value.dtype)))  # for its exact dtype
            self.distributed.append((name, value))
            return {**entry, "kind": "distributed", "scalar": None, **pieces.describe(value)}
        if not is_tensor:
            self.shared.append((name, value))
            return {**entry, "scalar": "numpy" if isinstance(value, np.generic) else None}
        escape(value, "par.save")
        if value.replicated:
            self.shared.append((name, value._parts[0]))
        else:
            self.tensors.append((name, value))
        is_python = type(value._parts[0]) in WEAK
        scalar = "python" if is_python else "numpy" if value._is_scalar else None
        return {**entry, "varying": not value.replicated, "scalar": scalar}


def _device_of(tree: object) -> BaseParallelDevice:
    found: list[object] = []
    with contextlib.suppress(TypeError, ValueError):  # `Contents` reports these, on every rank
        pytree_json.encode(tree, lambda value, path: found.append(current(value)), arrays=False)
    owners = [x._device for x in found if type(x) is Generator or type(x) is DistributedSparseArray]
    tensors = [value for value in map(local_of, found) if type(value) is ParallelTensor]
    device = device_of(tensors, None if tensors else next(iter(owners), CURRENT.get()))
    if device is None and has_peers():
        raise RuntimeError(
            "par.save needs a device, so that the processes write one checkpoint together. Call it "
            "inside `with device:`, or save a tensor."
        )
    return device or DefaultDevice([]).device


def _write_file(
    folder: Location, name: str, arrays: list[tuple[str, Part]], in_slabs: bool = False
) -> Json:
    if not arrays:
        return {"name": None, "size": 0, "framing_crc32": 0, "members": {}}
    return {"name": name, **folder.write(name, lambda file: datafile.write(file, arrays, in_slabs))}


class Written(NamedTuple):
    """What one process reports of its part in a save."""

    shared: Json | None  # the entry of the file that the first process writes for all
    entries: list[Json]  # for each of its devices
    pieces: list[Json]  # and the entry of each one's pieces of distributed arrays
    sees_draft: bool
    digests: dict[str, str]  # of its host values, by path


def _write(device: BaseParallelDevice, folder: Location, contents: Contents, token: str) -> Written:
    if folder.local:
        folder.make_folder()
    entries, piece_entries = [], []
    for index, rank in enumerate(device.local_ids):
        arrays = [(name, tensor._parts[index]) for name, tensor in contents.tensors]
        streams = {
            name: values.encode_generator(generator._streams.values[index])
            for name, generator in contents.generators
        }
        entry = _write_file(folder, f"data-{token}-{rank}.npz", arrays)
        entries.append({**entry, "generators": streams})
        own = [
            (name, x._local._parts[index])
            for name, x in contents.distributed
            if x._layout.owners(device).values[index]
        ]
        pieces_file = f"data-{token}-pieces-{rank}.npz"
        piece_entries.append(_write_file(folder, pieces_file, own, in_slabs=True))
    first = device.local_ids[0] == 0
    shared = _write_file(folder, f"data-{token}-shared.npz", contents.shared) if first else None
    folder.flush_folder()
    sees_draft = first or drafts.name_of(token) in folder.names()
    compared = contents.host_values if device.comm.process_count > 1 else []
    digests = {path: _digest(value, entry) for path, value, entry in compared}
    return Written(shared, entries, piece_entries, sees_draft, digests)


def _require_visible(folder: Location, entries: list[Json]) -> None:
    names = folder.names()
    for rank, entry in enumerate(entries):
        if (name := entry["name"]) and (name not in names or folder.size(name) != entry["size"]):
            raise OSError(f"Rank 0 can't see what rank {rank} wrote in {folder.url}. {NOT_SHARED}")


def _warn_of_differences(folder: Location, written: list[Written]) -> None:
    if apart := [process for process, each in enumerate(written) if not each.sees_draft]:
        warn(
            f"par.save: the checkpoint is in rank 0's {folder.url}, and {name_ranks(apart)} can't "
            f"see that folder, or load from it. {NOT_SHARED}"
        )
    for path, digest in written[0].digests.items():
        if others := [rank for rank, each in enumerate(written) if each.digests[path] != digest]:
            warn(
                f"par.save: the host value tree{path} differs on {name_ranks(others)}, and only "
                "rank 0's is stored. To keep each process's own, save device.pack([value])."
            )
            return


def save(url: Url, tree: PyTree) -> None:
    """Store a nest in the folder `url`, in place of any checkpoint there. Collective.

    Wherever the job stops, and whatever else saves there meanwhile, one whole checkpoint loads.
    """
    if LOCAL_VIEW.get() is not None:
        raise RuntimeError("par.save can't be called inside device.run. Save what run returns.")
    device = _device_of(tree)
    first = device.local_ids[0] == 0
    made: list[Any] = []
    with contextlib.ExitStack() as cleanup:

        def begin() -> str:
            leave_device("par.save")
            made[:] = [folder := Location(url), Contents(tree), None]
            if first:
                made[2] = cleanup.enter_context(Draft(folder))
            return made[2].token if first else ""

        token = together(device, "par.save", begin)[0]
        folder, contents, draft = made
        write = partial(_write, device, folder, contents, token)
        try:
            reports = together(device, "par.save", write, contents.note)
        except Exception:
            if not device.comm.failed:  # so every process knows that there will be no commit
                drafts.remove_data(folder, {token})
            raise
        written = [Written(*report) for report in reports]
        entries = [entry for each in written for entry in each.entries]
        piece_entries = [entry for each in written for entry in each.pieces]

        def commit() -> None:
            if draft:
                _require_visible(folder, entries)
                _require_visible(folder, piece_entries)
                text = manifest.encode(contents.outline, written[0].shared, entries, piece_entries)
                draft.commit(text)

        together(device, "par.save", commit)
    _warn_of_differences(folder, written)
