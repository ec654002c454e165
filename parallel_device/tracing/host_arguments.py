"""Host arrays among a traced function's arguments. It gets tensors for them, so that a replay
can take other values, and what it writes into those reaches the caller's arrays."""

from typing import Any

import numpy as np
import optree

from collectives.backend import Array, assign, on_gpu
from parallel_device.core.arguments import substitute
from parallel_device.core.host_transfer import to_host_value
from parallel_device.core.overlap import any_overlap
from parallel_device.core.tensor import ParallelTensor, new_tensor, note_lent, version_of
from parallel_device.core.types import Args, Kwargs, PyTree
from parallel_device.spmd.default_device import DefaultDevice
from parallel_device.tracing.slots import NotReplayable


def is_host_array(leaf: object) -> bool:
    return issubclass(type(leaf), np.ndarray | np.number) or on_gpu(leaf)


class HostArguments:
    """One call's `args` and `kwargs`, in copies of their containers that hold only tensors."""

    def __init__(self, given: tuple[Args, Kwargs], default: DefaultDevice) -> None:
        self._given, self._default = given, default
        leaves: list[Any]
        leaves, self._structure = optree.tree_flatten(given)  # type: ignore[arg-type]
        self._hosts = {id(leaf): leaf for leaf in leaves if is_host_array(leaf)}
        self.arrays = [x for x in self._hosts.values() if not isinstance(x, np.number)]
        if any(
            isinstance(x, np.ndarray) and type(x) not in (np.ndarray, np.memmap)
            for x in self.arrays
        ):
            raise NotReplayable("is given a subclass of ndarray. Pass a plain array")
        # With no device there is one component, which can work on the caller's own memory.
        self._copies = not default.plain
        if self._copies and any_overlap(self.arrays):
            raise NotReplayable("is given host arrays that overlap. Pass tensors, or copies")
        self._tensors = {key: self._tensor(host) for key, host in self._hosts.items()}
        # A number may be one object by chance, and then another at the next call.
        self._leaves = [
            self._tensor(x)
            if type(x) is not ParallelTensor and isinstance(x, np.number)
            else self._tensors.get(id(x), x)
            for x in leaves
        ]
        rebuilt: PyTree = self._structure.unflatten(self._leaves)
        self.args: Args = rebuilt[0]
        self.kwargs: Kwargs = rebuilt[1]

    def _tensor(self, host: Array) -> ParallelTensor:
        local = self._default.device.local_devices[0]
        if self._copies or not local.holds(host):
            return self._default.tensor(host)
        tensor = new_tensor(self._default.device, [host], False)
        note_lent(tensor)
        return tensor

    def write_back(self) -> None:
        for key, tensor in self._tensors.items():
            if version_of(tensor) and tensor._parts[0] is not self._hosts[key]:
                assign(self._hosts[key], to_host_value(tensor, "A write into a host array"))

    def restored(self, nest: PyTree) -> PyTree:
        """With the caller's own arrays in place of the tensors that stand for them."""
        originals = {id(self._tensors[id(x)]): x for x in self.arrays}

        def restore(item: object) -> object:
            if type(item) is ParallelTensor and id(item) not in originals:
                return self._default.results(item)
            return originals.get(id(item), item)

        return substitute(nest, restore)

    def copy_containers_back(self) -> None:
        """Raise NotReplayable if the call has changed the copies, having changed the caller's."""
        own = self.args, self.kwargs
        leaves: list[object]
        leaves, structure = optree.tree_flatten(own)  # type: ignore[arg-type]
        if structure != self._structure or any(a is not b for a, b in zip(leaves, self._leaves)):
            _copy_back(self._given, self.restored(own))
            raise NotReplayable(
                "changes a list or dict that it is given with host arrays. Pass tensors, or return "
                "the new values"
            )


def _copy_back(given: PyTree, changed: PyTree) -> None:
    """Repeat, in the caller's containers, what the function did to its copies of them."""
    if type(given) is not type(changed) or not isinstance(given, tuple | list | dict):
        return
    old, new = (x if isinstance(x, dict) else dict(enumerate(x)) for x in (given, changed))
    for key in old.keys() & new.keys():
        _copy_back(old[key], new[key])
        if isinstance(old[key], list | dict) and type(old[key]) is type(new[key]):
            new[key] = old[key]
    if isinstance(given, list):
        given[:] = new.values()
    elif isinstance(given, dict):
        given.clear()
        given.update(new)
