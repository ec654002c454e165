"""Connects groups whose members are MPI processes, over shm where they share a host."""

import os
import time
from typing import TYPE_CHECKING, Any

from collectives import settings
from collectives.arrays import blas
from collectives.errors import CollectiveTimeout, user_line, warn_in_passing
from collectives.progress.channels import LocalChannel, MpiChannel, RingChannel
from collectives.progress.engine import ProgressEngine
from collectives.transports import shm
from collectives.transports.hierarchical import HierarchicalTransport
from collectives.transports.mpi import ABANDONED, MpiTransport, chunks

if TYPE_CHECKING:
    from collectives.progress.group import ProcessGroup

_warned = False


def _fall_back(problem: str, speaker: bool) -> None:
    global _warned
    if problem and speaker and not _warned:
        _warned = True
        warn_in_passing(
            f"Shared memory is not available ({problem}), so ranks on one host use the slower "
            "mpi transport. Give the job more memory, or set PARALLEL_DEVICE_TRANSPORT=mpi."
        )


def _duplicate(comm: Any, timeout: float) -> Any:
    """A private duplicate. Until it exists, nothing can be learnt about the other ranks."""
    duplicate, request = comm.Idup()
    began, warned = time.monotonic(), False
    while not request.Test():
        waited = time.monotonic() - began
        if waited > min(60, timeout / 2):
            text = (
                f"rank {comm.rank} waits at {user_line()} for the other ranks to call world(), "
                f"from_mpi() or ParallelDevice(), and some haven't after {waited:.3g} s."
            )
            if waited > timeout:
                ABANDONED.append(request)
                raise CollectiveTimeout(f"{text} Every rank must make that call.")
            if not warned:
                warn_in_passing(text)
                warned = True
        time.sleep(min(waited / 32, 0.005))
    return duplicate


class ProcessBootstrap:
    """The office of this process among those of `comm`, and what their groups are built on."""

    def __init__(self, mpi: Any, comm: Any, timeout: float) -> None:
        self._mpi = mpi
        self._data = _duplicate(comm, timeout)
        # Every rank is here now, so blocking calls can't wait long.
        self._post = self._data.Dup()
        self._tags = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) + 1
        host = self._data.Split_type(mpi.COMM_TYPE_SHARED)
        groups = host.Get_group(), self._data.Get_group()
        self._host = groups[0].Translate_ranks([0], groups[1])[0]
        for handle in (*groups, host):
            handle.Free()
        self._hosts: list[int] = []  # by address: the first address on its host
        self._use_shm = self.crowded = False
        self.engine = ProgressEngine(comm.rank, comm.size, LocalChannel(comm.rank, {}))
        self.engine.threadsafe = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        self.engine.connect(MpiChannel(mpi, self._post, chunks), range(comm.size))

    def _mpi_transport(self, group: "ProcessGroup", members: list[int]) -> MpiTransport:
        return MpiTransport(group, self._mpi, self._data, group.context % self._tags, members)

    def _survey(self, everyone: MpiTransport) -> None:
        """With the first group: learn who shares this host, and give them rings."""
        engine = self.engine
        wants_shm = shm.native is not None and settings.transport() != "mpi"
        namespace = os.stat("/proc/self/ns/pid").st_ino if os.path.exists("/proc/self/ns") else 0
        facts = everyone.gather_json([self._host, wants_shm, blas.cores(), os.getpid(), namespace])
        self._hosts, wishes, cores, pids, namespaces = map(list, zip(*facts))
        neighbours = [a for a, host in enumerate(self._hosts) if host == self._host]
        share = blas.fair_share(cores[engine.address], [cores[a] for a in neighbours])
        blas.share_host(share)
        self.crowded = share < 0.999
        engine.watchdog.pids = {a: pids[a] for a in neighbours if namespaces[a] == namespace}
        if not all(wishes):
            return
        size = shm.native.sizes(len(neighbours))[1] if len(neighbours) > 1 else 0
        memory, problem = shm.share_memory(everyone, neighbours, size)
        _fall_back(problem, engine.address == 0)
        self._use_shm = not problem
        if memory:
            place = neighbours.index(engine.address)
            link = RingChannel(
                shm.native.Rings(memory, place, len(neighbours), self.crowded), neighbours
            )
            with engine.lock:
                engine.connect(link, neighbours)

    def connect(self, group: "ProcessGroup") -> None:
        group.transport = everyone = self._mpi_transport(group, list(range(group.size)))
        if not self._hosts:
            self._survey(everyone)
        group.crowded = self.crowded
        hosts = [self._hosts[address] for address in group.addresses]
        leaders = sorted({hosts.index(host) for host in hosts})
        neighbours = [member for member, host in enumerate(hosts) if host == self._host]
        if not self._use_shm or len(leaders) == group.size:
            everyone.agree(0)
            return
        size = shm.native.sizes(len(neighbours))[0] if len(neighbours) > 1 else 0
        memory, problem = shm.share_memory(everyone, neighbours, size)
        _fall_back(problem, group.rank == 0)
        if problem:
            return
        place = neighbours.index(group.rank)
        host = memory and shm.ShmTransport(memory, place, len(neighbours), self.crowded, group.tick)
        if host and len(leaders) == 1:
            group.use_board(host, host.board)
        else:
            between = self._mpi_transport(group, leaders) if place == 0 else None
            group.transport = HierarchicalTransport(everyone, host or None, between, neighbours)

    def finished(self) -> bool:
        """Whether every member has left and nothing is still on its way to one."""
        engine = self.engine
        everyone_left = all((a, None) in engine.watchdog.gone for a in range(engine.size))
        return everyone_left and not engine.backlog()

    def close(self) -> None:
        with self.engine.lock:
            self.engine.shut = True
            self.engine.remote, self.engine.ring_link = [], None
            self.engine.links = [self.engine.local] * self.engine.size
            self._post.Free()
            self._data.Free()
