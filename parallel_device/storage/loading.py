"""`device.load`."""

from collections.abc import Iterable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from collectives.backend import along, dtypes, integer, split_bounds, with_length
from parallel_device.core import pytree_json
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.results import freeze
from parallel_device.core.state import PerDevice
from parallel_device.core.tensor import new_tensor
from parallel_device.core.types import Json, Part, PyTree
from parallel_device.distributed import dispatch
from parallel_device.distributed.array import DistributedArray, new_array
from parallel_device.spmd.generators import Generator
from parallel_device.storage import datafile, manifest, pieces, values
from parallel_device.storage.access import NOT_SHARED, Location, Url, together

MOST_ATTEMPTS = 100


class Refused(ValueError):
    """The checkpoint is whole, but doesn't suit this device."""


def _read(folder: Location, entry: Json) -> Iterable[tuple[str, np.ndarray]]:
    return datafile.read(folder, entry["name"], entry) if entry["name"] else ()


class Resharding:
    """Joins one varying leaf's saved pieces along an axis, and splits them for this device."""

    def __init__(
        self, device: BaseParallelDevice, leaf: Json, entries: list[Json], axis: int
    ) -> None:
        shapes = [tuple(entry["members"][leaf["name"]]["shape"]) for entry in entries]
        sizes = f"It was saved on {len(entries)} devices, and this one has {device.size}"
        if not -len(shapes[0]) <= axis < len(shapes[0]):
            raise Refused(
                f"tree{leaf['path']} varies and has no axis {axis} to reshard along. {sizes}. Load "
                "it on the size that saved it, or save it replicated or with that axis."
            )
        self._axis = axis = axis % len(shapes[0])
        if len({with_length(shape, axis, 0) for shape in shapes}) > 1:
            raise Refused(
                f"tree{leaf['path']} has pieces of the shapes {shapes}, which can't be joined "
                f"along axis {axis}. {sizes}. Choose another reshard_axis."
            )
        self._starts = [0, *accumulate(shape[axis] for shape in shapes)]
        self._wanted = [split_bounds(self._starts[-1], device.size, i) for i in device.local_ids]
        self.parts: list[np.ndarray] = []

    def needs(self, saved: int) -> bool:
        low, high = self._starts[saved : saved + 2]
        return max(low, self._wanted[0][0]) < min(high, self._wanted[-1][1])

    def add(self, saved: int, piece: np.ndarray) -> None:
        axis, low = self._axis, self._starts[saved]
        self.parts = self.parts or [
            np.empty(with_length(piece.shape, axis, stop - start), piece.dtype)
            for start, stop in self._wanted
        ]
        for index, (start, stop) in enumerate(self._wanted):
            if piece.dtype.itemsize > self.parts[index].dtype.itemsize:  # longer strings
                self.parts[index] = self.parts[index].astype(piece.dtype)
            begin, end = max(start, low), min(stop, self._starts[saved + 1])
            if begin < end:
                source = piece[along(axis, begin - low, end - low)]
                self.parts[index][along(axis, begin - start, end - start)] = source


def _varying_parts(
    device: BaseParallelDevice, folder: Location, saved: Json, axis: int | None
) -> dict[str, list[np.ndarray]]:
    """By name, each local component of the varying tensors."""
    entries = saved["devices"]
    if len(entries) == device.size:
        files = [dict(_read(folder, entries[rank])) for rank in device.local_ids]
        return {name: [file[name] for file in files] for name in files[0]}
    sizes = f"was saved on {len(entries)} devices, and this one has {device.size}"
    plans = {}
    for leaf in pytree_json.leaves_of(saved["tree"]):
        if leaf.get("varying") and leaf["kind"] == "generator":
            raise Refused(
                f"tree{leaf['path']} is a generator with a stream for each device, which can't be "
                f"carried over: it {sizes}. Load it on {len(entries)}, or save a seed instead."
            )
        if leaf.get("varying"):
            if axis is None:
                raise Refused(
                    f"tree{leaf['path']} varies across devices; it {sizes}. Pass reshard_axis to "
                    "join the pieces along that axis and split them again."
                )
            plans[leaf["name"]] = Resharding(device, leaf, entries, axis)
    for number, entry in enumerate(entries):
        last = number == len(entries) - 1  # an empty part still needs a dtype from somewhere
        if any(plan.needs(number) or (last and not plan.parts) for plan in plans.values()):
            for name, piece in _read(folder, entry):
                plans[name].add(number, piece)
    return {name: plan.parts for name, plan in plans.items()}


def _typed(array: np.ndarray, leaf: Json) -> Part:
    if leaf["dtype"] == "bfloat16":
        array = array.view(dtypes.from_code(dtypes.BFLOAT16_CODE))
    return array.item() if leaf["scalar"] == "python" else array[()] if leaf["scalar"] else array


def _distributed(
    device: BaseParallelDevice, folder: Location, saved: Json, leaf: Json, dtype: np.dtype
) -> DistributedArray:
    dispatch.enable(device)
    layout = pieces.layout_for(pieces.saved_layout(leaf), device.size)
    arrays = pieces.read(folder, leaf, saved["pieces"], layout.local_boxes(device), dtype)
    parts = [local.put(array) for local, array in zip(device.local_devices, arrays)]
    return new_array(new_tensor(device, parts, True), layout)


def _restore(device: BaseParallelDevice, folder: Location, saved: Json, axis: int | None) -> Any:
    varying = _varying_parts(device, folder, saved, axis)
    shared = dict(_read(folder, saved["shared"]))

    def restore(leaf: Json) -> Part:
        kind, differs = leaf["kind"], bool(leaf.get("varying"))
        if kind in values.DECODERS:
            return values.DECODERS[kind](leaf["value"])
        if kind == "host generator":
            return values.decode_generator(leaf["value"])
        if kind == "generator":
            states = [
                saved["devices"][rank]["generators"][leaf["name"]] if differs else leaf["value"]
                for rank in device.local_ids
            ]
            return Generator(
                device, PerDevice([values.decode_generator(s) for s in states], differs)
            )
        if kind == "array":
            return _typed(shared.pop(leaf["name"]), leaf)
        if kind == "distributed":
            return _distributed(
                device, folder, saved, leaf, _typed(shared.pop(leaf["name"]), leaf).dtype
            )
        if kind != "tensor":
            raise ValueError(f"it has a leaf of the unknown kind {kind!r}")
        arrays = varying.pop(leaf["name"]) if differs else [shared.pop(leaf["name"])] * device.count
        parts = []
        for index, (array, local) in enumerate(zip(arrays, device.local_devices)):
            part = _typed(array, leaf)
            on_host = leaf["scalar"] == "python" or (leaf["scalar"] and not local.gpu)
            parts.append(part if on_host else local.put(part, copy=index > 0 and not differs))
        tensor = new_tensor(device, parts, differs)
        return freeze(tensor) if leaf["scalar"] else tensor

    try:
        return pytree_json.decode(saved["tree"], restore)
    except manifest.MALFORMED as error:
        raise manifest.damaged(folder, error) from None


def _restore_checked(
    device: BaseParallelDevice, folder: Location, saved: Json, axis: int | None
) -> PyTree:
    entries = saved["devices"]
    ranks = device.local_ids if len(entries) == device.size else range(len(entries))
    own = [files[rank] for files in (entries, saved["pieces"]) if files for rank in ranks]
    try:
        with folder.holding([entry["name"] for entry in (saved["shared"], *own) if entry["name"]]):
            return _restore(device, folder, saved, axis)
    except Refused as refusal:
        raise ValueError(str(refusal)) from None
    except (KeyError, TypeError, AttributeError, IndexError, RecursionError) as error:
        raise manifest.damaged(folder, error) from None


def load(device: BaseParallelDevice, url: Url, reshard_axis: int | None) -> PyTree:
    """A save may replace the checkpoint meanwhile, and remove its files. So a failure counts only
    if the manifest is still the same; otherwise the load starts again."""
    found: list[Any] = []  # the folder, its manifest and the axis
    trees: list[PyTree] = []

    def find() -> str:
        axis = None if reshard_axis is None else integer(reshard_axis, "reshard_axis")
        folder = Location(url)
        found[:] = [folder, manifest.read(folder), axis]
        return found[1]["sha256"]

    def restore() -> None:
        trees[:] = [_restore_checked(device, *found)]

    look = partial(together, device, "device.load", find, f"reshard_axis={reshard_axis}")
    versions = look()
    for _ in range(MOST_ATTEMPTS):
        try:
            if len(set(versions)) > 1:
                raise OSError(
                    f"The processes see different checkpoints at {found[0].url}. {NOT_SHARED}"
                )
            together(device, "device.load's data", restore, own_files=True)
            return trees[0]
        except (OSError, ValueError):
            if device.comm.failed or versions == (versions := look()):
                raise
    raise OSError(
        f"The checkpoint at {found[0].url} was replaced {MOST_ATTEMPTS} times while it was being "
        "loaded. Save less often, or to a new folder each time."
    )
