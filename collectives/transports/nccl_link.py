"""One direction between two ranks' GPUs, for `send` and `recv`.

NCCL has no tags, and matches transfers in order. So a link has an NCCL communicator of its own, of
two ranks, and gets only transfers on which both ends have agreed. Its calls block until the peer
makes its own, so each end has a thread, and a stream beside the user's.
"""

import time
from functools import partial
from queue import SimpleQueue
from typing import Any

from collectives.arrays.devices import Gpu, GpuArray
from collectives.progress.channels import Notifier
from collectives.transports.nccl_library import NcclCommunicator, binding, retire
from collectives.workers import WorkerPool

SENDER, RECEIVER = 0, 1
LONGEST_NAP = 0.001

_ABANDONED: list[GpuArray] = []  # never freed: the kernel of a failed transfer may still be running


class Transfer:
    """An array on its way through a link, after the work that `event` stands for."""

    def __init__(self, array: GpuArray, event: Any) -> None:
        self.array, self.event = array, event
        self.done = False
        self.error: Exception | None = None


class Link:
    """One end. `unique` is NCCL's id of the communicator."""

    def __init__(self, gpu: Gpu, unique: bytes, role: int, notifier: Notifier) -> None:
        self._gpu, self._role, self._notifier = gpu, role, notifier
        self._queue: SimpleQueue[Transfer | None] = SimpleQueue()
        self._comm: NcclCommunicator | None = None
        self._stream: Any = None
        self._failed = False
        pool = WorkerPool("collectives-nccl-link")
        pool.start([partial(self._serve, unique)])
        pool.close()

    def start(self, transfer: Transfer) -> None:
        self._queue.put(transfer)

    def close(self, failed: bool) -> None:
        """After the transfers that have started, unless it has `failed`."""
        self._failed |= failed
        self._queue.put(None)

    def _serve(self, unique: bytes) -> None:
        nccl, error = binding(), None
        with self._gpu.scope():
            while (transfer := self._queue.get()) is not None:
                try:
                    if error is None:
                        self._comm = self._comm or nccl.NcclCommunicator(2, unique, self._role)
                        self._move(self._comm, transfer)
                except Exception as found:
                    error = found
                    _ABANDONED.append(transfer.array)
                transfer.error, transfer.done = error, True
                self._notifier.notify()
                del transfer  # its array is free
        if self._comm is not None:
            retire([(self._gpu, self._comm)], self._failed or error is not None)

    def _move(self, comm: NcclCommunicator, transfer: Transfer) -> None:
        array, call = transfer.array, comm.send if self._role == SENDER else comm.recv
        stream = self._stream = self._stream or self._gpu.xp.cuda.Stream(non_blocking=True)
        stream.wait_event(transfer.event)
        call(array.data.ptr, array.nbytes, binding().NCCL_UINT8, 1 - self._role, stream.ptr)
        event, began = stream.record(), time.monotonic()
        while not event.done:
            comm.check_async_error()
            if self._failed:
                raise RuntimeError("the communicator has failed")
            time.sleep(min((time.monotonic() - began) / 16, LONGEST_NAP))
