"""What the layers below `distributed` know of a DistributedArray."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from parallel_device.core.tensor import ParallelTensor, WeaklyReferable

if TYPE_CHECKING:
    from parallel_device.core.base_device import BaseParallelDevice


class Distributed(WeaklyReferable):
    """The base of DistributedArray.

    With `distribute=True`, size must not change what a program does. Writing a varying value makes
    a small array a varying tensor, so a large one must be able to `_become` one too. Python lets an
    object change its class only for one with the same base and slots. Those get our names below.
    """

    __slots__ = ParallelTensor.__slots__

    _device: BaseParallelDevice
    _local: ParallelTensor  # each device's piece

    def _gathered(self) -> ParallelTensor:
        """The whole array, as a replicated tensor. Collective."""
        raise NotImplementedError

    def _on_host(self, how: str, differentiable: bool = True) -> np.ndarray:
        """A host copy of the whole array, as `to_host_value` gives of a tensor. Collective."""
        raise NotImplementedError

    def _become(self, tensor: ParallelTensor) -> None:
        vars(object)["__class__"].__set__(self, ParallelTensor)
        for name in _RENAMED:
            setattr(self, name, getattr(tensor, name))


_RENAMED = {"_parts": "_local", "_scopes": "_layout", "_storage": "_access", "_varying": "_memory"}
for _theirs, _ours in _RENAMED.items():
    setattr(Distributed, _ours, vars(Distributed)[_theirs])
    delattr(Distributed, _theirs)


def mixing_error(what: str) -> TypeError:
    return TypeError(
        f"{what}, and a DistributedArray is one whole array. Take its pieces as a varying tensor "
        "with x.local, or make one array of a tensor's components with device.assemble(t)."
    )


def per_device(value: object, call: str) -> object:
    """An argument of a call that acts on each device's own value. With `distribute=True` a
    distributed array is gathered, since a smaller one would have been replicated."""
    if not issubclass(type(value), Distributed):
        return value
    assert isinstance(value, Distributed)
    if not value._device.distribute_from:
        raise mixing_error(f"{call} acts on each device's own value")
    return value._gathered()
