"""Lets `par.grad` and its kin take plain arrays, by putting them on a device of one component."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from collectives.arrays.devices import HOST, Place, on_gpu, place_of
from collectives.core.executor import Team
from collectives.runtime.world import lone_group
from parallel_device.autodiff.primitives import marked
from parallel_device.core.base_device import Components
from parallel_device.core.context import CURRENT, SEAT, setting
from parallel_device.core.dispatch import apply, device_of
from parallel_device.core.tensor import ParallelTensor
from parallel_device.spmd.communication import plain_values
from parallel_device.spmd.sharding import on_device

_solo: dict[int, Components] = {}
_lock = threading.Lock()
_AS_IT_IS = nullcontext()


class Solo(Components):
    def __repr__(self) -> str:
        return "<plain arrays, outside any device>"


def _solo_device(place: Place) -> Components:
    with _lock:
        if place.index not in _solo:
            _solo[place.index] = Solo(Team(lone_group()), [place], range(1))
        return _solo[place.index]


class Lift:
    """The device for a call with these leaves. If `plain`, results go back as plain arrays."""

    def __init__(self, leaves: list[Any]) -> None:
        seat: Any = SEAT.get()
        self._seat = seat
        if seat is not None and not any(getattr(x, "_device", None) is seat for x in leaves):
            self.device, self.plain = seat, CURRENT.get() is not seat
            return
        self.device = device_of(leaves) if seat is None else seat
        self.plain = self.device is None
        if self.plain:
            self.device = _solo_device(next((place_of(x) for x in leaves if on_gpu(x)), HOST))

    def tensor(self, value: Any) -> ParallelTensor:
        """Inside `device.run` a plain array is that device's own, and so varying."""
        if self.device is not self._seat:
            return on_device(self.device, value)
        if type(value := self._seat.own(value)) is ParallelTensor:
            return value
        return apply(marked, (on_device(self.device, value), True))

    def entered(self) -> AbstractContextManager[Any]:
        return setting(CURRENT, self.device) if self.plain else _AS_IT_IS

    def results(self, nest: Any) -> Any:
        return plain_values(nest) if self.plain else nest
