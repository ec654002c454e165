"""What tensors and ops need of a device: its local components, and a way to communicate."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives import profile
from collectives.arrays import blas
from collectives.arrays.devices import Place
from collectives.core.call import Call
from collectives.core.executor import Team
from collectives.core.point_to_point import Messages
from collectives.workers import Workers
from parallel_device.core.tensor import ParallelTensor, memory_of, new_tensor


class Components:
    """The base of ParallelDevice, and of the one-component view of it inside `device.run`."""

    def __init__(self, team: Team, places: Sequence[Place], local_ids: range) -> None:
        self.team, self.places, self.local_ids = team, list(places), local_ids
        self.size = team.size
        self.count = len(places)
        self.gpus = any(place.gpu for place in places)
        self.plain = not self.gpus and profile.timeline is None  # ops are bare NumPy calls
        # With one rank in each process, an all-reduce can take the communicator's fast path.
        self.direct = self.plain and team.size == team.group.size
        self.messages = Messages(team)
        self.workers = Workers(self.count)
        self.blas = blas.Sharing(sum(not place.gpu for place in places))
        self.streams: Any = None  # of np.random's global functions

    @property
    def device_ids(self) -> ParallelTensor:
        """The tensor <0|1|...>."""
        ids = [
            place.put(np.int64(i)) if place.gpu else np.int64(i)
            for i, place in zip(self.local_ids, self.places)
        ]
        tensor = new_tensor(self, ids, True)
        memory_of(tensor).frozen = True
        return tensor

    def execute(self, calls: Sequence[Call], spent: bool = False) -> list[Any]:
        """Make a collective, with a call for each local component."""
        return self.team.execute(calls, spent)

    def blame(self, error: BaseException, index: int) -> None:
        place = self.places[index]
        name = f"cuda:{place.index}" if place.gpu else "cpu"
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
