"""`device.prefetch`: a thread loads, splits and places batches; the consumer communicates."""

import threading
from collections.abc import Iterable, Iterator
from queue import SimpleQueue
from typing import Any

from collectives.arrays.devices import entered
from collectives.core.call import integer
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.spmd import sharding

STOP_PATIENCE = 1.0  # seconds; a loader that is stuck in its own read is left to end by itself


def prefetch(device: BaseParallelDevice, batches: Iterable[Any], size: int) -> Iterator[Any]:
    if integer(size, "size") < 1:
        raise ValueError(f"size must be at least 1, not {size}.")
    return _batches(device, iter(batches), size)


def _batches(device: BaseParallelDevice, source: Iterator[Any], size: int) -> Iterator[Any]:
    ready: SimpleQueue[Any] = SimpleQueue()
    room, stopping = threading.Semaphore(size), threading.Event()
    local_devices = [local.pinned() for local in device.local_devices]

    def produce() -> None:
        try:
            with entered(local_devices):
                while room.acquire() and not stopping.is_set():
                    ready.put(sharding.split(device, next(source), 0))
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(None, produce, "parallel-device-prefetch", daemon=True)
    thread.start()
    try:
        while not isinstance(item := ready.get(), StopIteration):
            if isinstance(item, BaseException):
                raise item
            room.release()
            sharding.confirm_split(device, item[1])
            yield item[0]
    finally:
        stopping.set()
        room.release()
        if thread is not threading.current_thread():
            thread.join(STOP_PATIENCE)
