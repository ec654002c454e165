"""Processes anywhere, through nonblocking MPI messages.

MPI's own collectives are not used: they can't be given a deadline, and their reductions differ
from NumPy's (NaN, integer overflow) and from each other's.
"""

import os
import time
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from collectives.progress.group import ProcessGroup
from collectives.transports.base import Buffers, Transport

if TYPE_CHECKING:
    from mpi4py import MPI

CHUNK_BYTES = 1 << 30  # MPI counts are 32-bit in some libraries
SPIN_SECONDS = 3e-4
BUSY_SECONDS = 0.25  # once everyone is in the call, data moves only while MPI is being called

ABANDONED: list["MPI.Request"] = []  # requests of failed calls, whose buffers MPI may still use


def chunks(data: np.ndarray) -> list[np.ndarray]:
    if data.size <= CHUNK_BYTES:
        return [data] if data.size else []
    return [data[start : start + CHUNK_BYTES] for start in range(0, data.size, CHUNK_BYTES)]


class MpiTransport(Transport):
    """Among these processes of the group, given by index. All groups share one MPI communicator,
    each under a tag of its own."""

    name = "mpi"

    def __init__(
        self,
        group: ProcessGroup,
        processes: list[int],
        mpi: ModuleType,
        comm: "MPI.Intracomm",
        oversubscribed: bool,
    ) -> None:
        super().__init__(processes.index(group.process_index), len(processes))
        self._group, self._comm, self._oversubscribed = group, comm, oversubscribed
        self._tag = group.context % (mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) + 1)
        self._test = mpi.Request.Testall
        self._world_ranks = [group.world_ranks[index] for index in processes]
        self._mine, self._theirs = bytearray(9), bytearray(9)
        self._hash_messages = [self._mine, mpi.BYTE], [self._theirs, mpi.BYTE]
        self._steps = [
            (
                self._world_ranks[(self.rank + reach) % self.size],
                self._world_ranks[self.rank - reach],
            )
            for reach in (1 << step for step in range((self.size - 1).bit_length()))
        ]

    def _complete(
        self, receives: list["MPI.Request"], sends: list["MPI.Request"], grace: float
    ) -> None:
        """Wait for the requests: spin, then yield for `grace` seconds, then sleep ever longer."""
        requests, test, group = receives + sends, self._test, self._group
        try:
            for _ in range(0 if self._oversubscribed else 100):
                if test(requests):
                    return
            began = ticked = time.monotonic()
            while not test(requests):
                now = time.monotonic()
                if now - ticked > SPIN_SECONDS:
                    ticked = now
                    group.tick()
                if now - began < grace:
                    os.sched_yield()
                else:
                    group.engine.pause(
                        group.engine.notifier.count, now - began - grace, polled=True
                    )
        except BaseException:
            for request in receives:
                if request and not group.engine.stopped:
                    request.Cancel()
            ABANDONED.extend(requests)
            raise

    def agree(self, call_hash: int) -> bool:
        """In step s a rank tells the one 2**s ahead its hash, and whether all that it has heard
        of match it. After log2(size) steps everyone has heard of everyone."""
        comm, tag, mine = self._comm, self._tag, self._mine
        outgoing, incoming = self._hash_messages
        mine[:] = call_hash.to_bytes(9, "little")
        for ahead, behind in self._steps:
            receive = comm.Irecv(incoming, behind, tag)
            self._complete([receive], [comm.Isend(outgoing, ahead, tag)], 0)
            if self._theirs != mine:
                mine[8] = 1
        return not mine[8]

    def exchange(self, sends: Buffers, receives: Buffers) -> None:
        comm, tag, world_ranks = self._comm, self._tag, self._world_ranks
        incoming = [
            comm.Irecv(chunk, world_ranks[peer], tag)
            for peer, data in receives.items()
            for chunk in chunks(data)
        ]
        outgoing = [
            comm.Isend(chunk, world_ranks[peer], tag)
            for peer, data in sends.items()
            for chunk in chunks(data)
        ]
        self._complete(incoming, outgoing, BUSY_SECONDS)
