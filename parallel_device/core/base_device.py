"""What tensors and ops need of a device: its local components, and a way to communicate."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives import profile
from collectives.arrays import blas
from collectives.arrays.devices import Device
from collectives.core.call import Call
from collectives.core.executor import Executor
from collectives.core.point_to_point import Messages
from collectives.workers import Workers
from parallel_device.core.tensor import ParallelTensor, new_tensor, storage_of


class BaseParallelDevice:
    """The base of ParallelDevice, and of the one-component view of it inside `device.run`."""

    def __init__(self, team: Executor, local_devices: Sequence[Device], local_ids: range) -> None:
        self.team, self.local_devices, self.local_ids = team, list(local_devices), local_ids
        self.size = team.size
        self.count = len(local_devices)
        self.gpus = any(local.gpu for local in local_devices)
        self.plain = not self.gpus and profile.timeline is None  # ops are bare NumPy calls
        # With one rank in each process, an all-reduce can take the communicator's fast path.
        self.direct = self.plain and team.size == team.group.size
        self.messages = Messages(team)
        self.workers = Workers(self.count)
        self.blas = blas.Sharing(sum(not local.gpu for local in local_devices))
        self.streams: Any = None  # of np.random's global functions

    @property
    def device_ids(self) -> ParallelTensor:
        """The tensor <0|1|...>."""
        ids = [
            local.put(np.int64(i)) if local.gpu else np.int64(i)
            for i, local in zip(self.local_ids, self.local_devices)
        ]
        tensor = new_tensor(self, ids, True)
        storage_of(tensor).frozen = True
        return tensor

    def execute(self, calls: Sequence[Call], spent: bool = False) -> list[Any]:
        """Make a collective, with a call for each local component."""
        return self.team.execute(calls, spent)

    def blame(self, error: BaseException, index: int) -> None:
        local = self.local_devices[index]
        name = f"cuda:{local.index}" if local.gpu else "cpu"
        error.add_note(f"Raised on device {self.local_ids[index]} ({name}).")

    def on_each(self, job: Callable[[int], Any], threaded: bool) -> list[Any]:
        """`job(index)` for each local component. All have ended before an exception comes out."""
        if not threaded or self.count == 1 or self.gpus:  # a GPU's work is only queued
            results = []
            try:
                for index in range(self.count):
                    results.append(job(index))
            except Exception as error:
                self.blame(error, len(results))
                raise
            return results
        with self.blas:
            outcomes = self.workers.run(job)
        for index, (_, failure) in enumerate(outcomes):
            if failure is not None:
                self.blame(failure, index)
                raise failure
        return [result for result, _ in outcomes]
