"""`device.run`: a function on each component's plain arrays, on a thread of its own."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives import MismatchError
from collectives.arrays.devices import entered, to_host
from collectives.core.call import Call, make_call
from collectives.core.rendezvous import LocalRendezvous
from collectives.errors import user_line
from collectives.progress.watchdog import Wait
from collectives.runtime.threads import first_cause
from parallel_device.core import gpu, pytree
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.context import CURRENT, LAYERS, LOCAL_VIEW, Args, Kwargs, Layer, Stack
from parallel_device.core.dispatch import descend, device_of
from parallel_device.core.host_transfer import escape
from parallel_device.core.ops import Op
from parallel_device.core.tensor import (
    ParallelTensor,
    PerDevice,
    VaryingError,
    storage_of,
    substitute,
    tensors_in,
)
from parallel_device.spmd import sharding
from parallel_device.spmd.generators import Generator


class LocalView(BaseParallelDevice, Layer):
    """One component of a device, as a device of its own whose collectives meet the others'.

    As a layer, it gives ops on the whole device's tensors this component's array instead.
    """

    def __init__(
        self, device: BaseParallelDevice, index: int, meeting: LocalRendezvous | None
    ) -> None:
        rank = device.local_ids[index]
        super().__init__(device.team, [device.local_devices[index].pinned()], range(rank, rank + 1))
        self._whole, self._index, self._meeting = device, index, meeting
        self._outer = LAYERS.get()
        self._lent: list[tuple[ParallelTensor, bytes]] = []  # those that a tape relies on

    def __repr__(self) -> str:
        return f"<device {self.local_ids[0]}, inside device.run>"

    def execute(self, calls: Sequence[Call], spent: bool = False) -> list[Any]:
        if self._meeting is None:
            return super().execute(calls, spent)
        return [self._meeting.execute(self.local_ids[0], calls[0])]

    def own(self, value: Any) -> Any:
        if isinstance(value, Generator):
            return value.component(self._index)
        if type(value) is PerDevice and len(value.values) == self._whole.count > 1:
            return value.values[self._index]
        if type(value) is ParallelTensor and value._device is self._whole:
            self.escape(value, "device.run")
            if not value.replicated and value._storage is not None and value._storage.saved:
                self._lent.append((value, np.array(to_host(value._parts[self._index])).tobytes()))
            return sharding.component(value, self._index, self.local_devices[0])
        return value

    def count_writes(self) -> None:
        for tensor, before in self._lent:
            if np.array(to_host(tensor._parts[self._index])).tobytes() != before:
                storage_of(tensor).version += 1

    def argument(self, value: Any) -> Any:
        if type(value) is ParallelTensor or isinstance(value, Generator):
            return self.own(value)
        return sharding.component(value, self._index, self.local_devices[0])

    def escape(self, tensor: ParallelTensor, how: str) -> None:
        for layer in self._outer:
            layer.escape(tensor, how)

    def handle(self, below: Stack, device: Any, op: Op, args: Args, kwargs: Kwargs) -> Any:
        tensors = tensors_in((args, kwargs))
        if device is self._whole or any(tensor._device is self._whole for tensor in tensors):
            args, kwargs = substitute((args, kwargs), self.own)
            if not op.collective and not tensors_in((args, kwargs)):
                if self.gpus:
                    return gpu.unwrapped(gpu.compute(op, self.local_devices[0], args, kwargs))
                return op.function(*args, **kwargs)
            device = self
        return descend(below, device, op, args, kwargs)


def run(device: BaseParallelDevice, fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if LOCAL_VIEW.get() is not None:
        raise RuntimeError(
            "device.run can't be called inside device.run. Call the function itself."
        )
    group, engine = device.team.group, device.team.group.engine
    group.require_usable()
    leaves, structure = pytree.flatten((args, kwargs))
    device_of(leaves, device)
    escape(device.device_ids, "device.run")  # even with no tensor argument, it can't be replayed
    meeting = LocalRendezvous(device.team) if device.count > 1 else None
    local_views = [LocalView(device, index, meeting) for index in range(device.count)]
    inputs = [
        structure.build([local_view.argument(leaf) for leaf in leaves])
        for local_view in local_views
    ]
    results: list[Any] = [None] * device.count
    failures: list[tuple[int, BaseException]] = []
    ended: list[int] = []
    line = user_line()

    def work(index: int) -> None:
        local_view, (own_args, own_kwargs) = local_views[index], inputs[index]
        CURRENT.set(None)
        LOCAL_VIEW.set(local_view)
        LAYERS.set((local_view,))
        try:
            with entered([other.local_devices[0] for other in (*local_views, local_view)]):
                try:
                    results[index] = pytree.map_nest(local_view.own, fn(*own_args, **own_kwargs))
                except MismatchError as error:  # every rank has it, so they are still in step
                    failures.append((index, error))
                finish = make_call("finish", 0, 1, name="the end of device.run")
                finish.origin = line
                local_view.execute([finish])
        except BaseException as error:
            failures.append((index, error))
            group.fail(error, culprit=local_view.local_ids[0])
        finally:
            if meeting:
                with engine.lock:
                    engine.watchdog.hire(-1)
                    ended.append(index)
                engine.bell.ring()

    with device.blas:
        if meeting is None:
            contextvars.copy_context().run(work, 0)
        else:
            _on_threads(device, work, ended)
    for local_view in local_views:
        local_view.count_writes()
    if failures:
        if group.size == 1:
            group.revive()
        index, cause = first_cause(failures)
        device.blame(cause, index)
        raise cause
    return _pack(device, results)


def _on_threads(device: BaseParallelDevice, work: Callable[[int], None], ended: list[int]) -> None:
    group = device.team.group
    threads = [
        threading.Thread(
            None, contextvars.copy_context().run, f"parallel-device-run-{i}", (work, i), daemon=True
        )
        for i in range(device.count)
    ]
    group.engine.watchdog.hire(len(threads))
    for thread in threads:
        thread.start()
    try:
        group.engine.wait(Wait("parked", lambda: len(ended) == len(threads)))
    except BaseException as error:  # Ctrl-C: the calls raise at their next collective
        group.fail(error)
        raise
    for thread in threads:
        thread.join()


def _pack(device: BaseParallelDevice, results: list[Any]) -> Any:
    """The results are copied: one may be an argument, or an array that all the calls share."""
    try:
        return sharding.pack(device, results, copy=True)
    except (TypeError, ValueError) as error:
        raise VaryingError(f"device.run can't pack what the function returned. {error}") from None
