"""`par.save`.

Data files get fresh names and are flushed; then the manifest is replaced in one step; and only
then are the old data files removed. Whenever the job stops, the manifest names a whole set.
"""

import contextlib
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from collectives.backend import launchers, on_gpu
from parallel_device.core import pytree_json
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.context import CURRENT, LOCAL_VIEW
from parallel_device.core.dispatch import device_of
from parallel_device.core.host_transfer import escape, run_deferred_checks
from parallel_device.core.results import dtype_label
from parallel_device.core.tensor import ParallelTensor
from parallel_device.core.types import WEAK, Json, Part, PyTree
from parallel_device.spmd.default_device import DefaultDevice
from parallel_device.spmd.generators import Generator
from parallel_device.storage import datafile, manifest, values
from parallel_device.storage.access import NOT_SHARED, Location, Url, together


class Contents:
    """A tree, sorted into what is stored once and what is stored for each local device."""

    def __init__(self, tree: PyTree) -> None:
        leaves: dict[str, tuple[object, Json]] = {}

        def collect(value: object, path: str) -> Json:
            leaves[path] = (value, {})
            return leaves[path][1]

        self.outline = pytree_json.encode(tree, collect, arrays=False)
        self.shared: list[tuple[str, Part]] = []
        self.tensors: list[tuple[str, ParallelTensor]] = []
        self.generators: list[tuple[str, Generator]] = []
        notes = []
        # By path, so that processes whose dicts differ in order give the same names.
        for number, (path, (value, entry)) in enumerate(sorted(leaves.items())):
            entry.update(self._sort(value, f"a{number}", path))
            varying = " varying" * entry.get("varying", False)
            notes.append(f"tree{path} {entry['kind']}{varying} {entry.get('dtype', '')}".strip())
        self.note = "; ".join(notes)

    def _sort(self, value: Part, name: str, path: str) -> Json:
        if type(value) is Generator:
            if not value._streams.varying:
                return {
                    "kind": "generator",
                    "value": values.encode_generator(value._streams.values[0]),
                }
            self.generators.append((name, value))
            return {"kind": "generator", "varying": True, "name": name, "path": path}
        if isinstance(value, np.random.Generator | np.random.RandomState):
            return {"kind": "host generator", "value": values.encode_generator(value)}
        is_tensor = type(value) is ParallelTensor
        if not (is_tensor or isinstance(value, np.ndarray | np.generic) or on_gpu(value)):
            if (entry := values.encode_plain(value)) is None:
                raise TypeError(
                    f"tree{path} is a {type(value).__name__}, and nothing is pickled. A checkpoint "
                    "holds tensors, arrays, generators, numbers, strings and None."
                )
            return entry
        if (
            value.dtype.hasobject
            or value.dtype.kind == "T"
            or hasattr(value, "mask")
            or (value.dtype.isbuiltin == 2 and value.dtype.name != "bfloat16")
        ):
            raise TypeError(
                f"tree{path} is a masked array or has dtype {value.dtype}, which a .npy file "
                "can't hold without pickling or loss. Convert it first."
            )
        entry = {"kind": "tensor" if is_tensor else "array", "name": name, "path": path}
        entry["dtype"] = dtype_label(value)
        if not is_tensor:
            self.shared.append((name, value))
            return {**entry, "scalar": "numpy" if isinstance(value, np.generic) else None}
        escape(value, "par.save")
        if value.replicated:
            self.shared.append((name, value._parts[0]))
        else:
            self.tensors.append((name, value))
        scalar = (
            "python" if type(value._parts[0]) in WEAK else "numpy" if value._is_scalar else None
        )
        return {**entry, "varying": not value.replicated, "scalar": scalar}


def _device_of(tree: PyTree) -> BaseParallelDevice:
    found: list[object] = []
    with contextlib.suppress(TypeError, ValueError):  # `Contents` reports these, on every rank
        pytree_json.encode(tree, lambda value, path: found.append(value), arrays=False)
    generators = [value._device for value in found if type(value) is Generator]
    tensors = [value for value in found if type(value) is ParallelTensor]
    device = device_of(tensors, None if tensors else next(iter(generators), CURRENT.get()))
    if device is None and (job := launchers.detect()) and job.size > 1:
        raise RuntimeError(
            "par.save needs a device, so that the processes write one checkpoint together. Call it "
            "inside `with device:`, or save a tensor."
        )
    return device or DefaultDevice([]).device


def _write_file(folder: Location, name: str, arrays: list[tuple[str, Part]]) -> Json:
    if not arrays:
        return {"name": None, "size": 0, "framing_crc32": 0, "members": {}}
    return {"name": name, **folder.write(name, partial(datafile.write, arrays=arrays))}


def _write_data(
    device: BaseParallelDevice, folder: Location, contents: Contents, token: str
) -> tuple[Json | None, list[Json]]:
    if folder.local:
        folder.fs.makedirs(folder.path, exist_ok=True)
    entries = []
    for index, rank in enumerate(device.local_ids):
        arrays = [(name, tensor._parts[index]) for name, tensor in contents.tensors]
        streams = {
            n: values.encode_generator(g._streams.values[index]) for n, g in contents.generators
        }
        entries.append(
            {**_write_file(folder, f"data-{token}-{rank}.npz", arrays), "generators": streams}
        )
    first = device.local_ids[0] == 0
    shared = _write_file(folder, f"data-{token}-shared.npz", contents.shared) if first else None
    folder.flush_folder()
    return shared, entries


def _remove(folder: Location, unwanted: Callable[[str], bool]) -> None:
    """Only files that have our names. One that stays is removed by the next save."""
    with contextlib.suppress(OSError):
        for name in folder.names():
            if (manifest.DATA_FILE.fullmatch(name) or manifest.DRAFT.fullmatch(name)) and unwanted(
                name
            ):
                folder.fs.rm_file(folder.inside(name))


def save(url: Url, tree: PyTree) -> None:
    """Store a nest in the folder `url`, in place of any checkpoint there. Collective.

    Wherever the job stops, the old checkpoint or the new one loads whole.
    """
    if LOCAL_VIEW.get() is not None:
        raise RuntimeError("par.save can't be called inside device.run. Save what run returns.")
    device = _device_of(tree)
    first = device.local_ids[0] == 0
    made: list[Any] = []

    def prepare() -> str:
        run_deferred_checks()
        made[:] = [Location(url), Contents(tree)]
        if first:
            if made[0].fs.isfile(made[0].path):
                raise FileExistsError(f"{made[0].url} is a file, and a checkpoint needs a folder.")
            manifest.require_replaceable(made[0])
            made[0].fs.makedirs(made[0].path, exist_ok=True)
        return secrets.token_hex(8)

    token = together(device, "par.save", prepare)[0]
    folder, contents = made

    def draft(shared: Json | None, entries: list[Json]) -> None:
        sizes = folder.names()
        for rank, entry in enumerate(entries):
            if entry["name"] and sizes.get(entry["name"]) != entry["size"]:
                raise OSError(
                    f"Rank 0 can't see what rank {rank} wrote in {folder.url}. {NOT_SHARED}"
                )
        text = manifest.encode(contents.outline, shared, entries)
        folder.write(f"manifest-{token}.tmp", lambda file: file.write(text))

    def commit() -> None:
        folder.replace(f"manifest-{token}.tmp", manifest.NAME)
        folder.flush_folder()
        _remove(folder, lambda name: token not in name or name.endswith(".tmp"))

    try:
        written = together(
            device, "par.save", partial(_write_data, device, folder, contents, token), contents.note
        )
        entries = [entry for _, own in written for entry in own]
        together(device, "par.save", lambda: draft(written[0][0], entries) if first else None)
    except Exception:
        # After a timeout or a lost peer, only rank 0 knows that it will not commit these files.
        if not device.comm.failed or first:
            _remove(folder, lambda name: token in name)
        raise
    together(device, "par.save", lambda: commit() if first else None)
