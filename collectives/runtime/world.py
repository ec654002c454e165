"""Communicators of processes: `world` and `from_mpi`."""

import os
import threading
from types import ModuleType
from typing import TYPE_CHECKING

from collectives import profile, settings
from collectives.communicator import Communicator
from collectives.core.executor import Executor
from collectives.multi_rank import MultiRankCommunicator
from collectives.runtime import launchers, shutdown
from collectives.runtime.bootstrap import MpiBootstrap, ThreadBootstrap

if TYPE_CHECKING:
    from mpi4py import MPI

_lock = threading.RLock()
_world: Communicator | None = None
_refusal = ""


def _forget_world() -> None:
    global _world, _lock, _refusal
    _world, _lock, _refusal = None, threading.RLock(), ""


os.register_at_fork(after_in_child=_forget_world)


def _lone_executor() -> Executor:
    (bootstrap,) = ThreadBootstrap.for_job(1)
    return Executor(bootstrap, bootstrap.process.engine.new_context(), [0], settings.timeout())


def lone_communicator() -> MultiRankCommunicator:
    """One rank that belongs to no job."""
    return MultiRankCommunicator(_lone_executor(), has_gpus=False)


def _alone() -> Communicator:
    executor = _lone_executor()
    shutdown.register(executor.group.process, None)
    return Communicator(executor, shutdown.free_unused)


def _across(mpi: ModuleType, comm: "MPI.Intracomm") -> Communicator:
    timeout = settings.timeout()
    bootstrap = MpiBootstrap(mpi, comm, timeout)
    shutdown.register(bootstrap.process, bootstrap)
    return Communicator(Executor(bootstrap, 0, range(comm.size), timeout), shutdown.free_unused)


def world() -> Communicator:
    """All ranks of the job; one rank if no launcher started it. The first call is collective."""
    global _world
    if _refusal:
        raise RuntimeError(_refusal)
    with _lock:
        if _world is None or _world._group.closed:
            settings.validate()
            profile.start(launchers.world_rank())
            launcher = launchers.detect()
            mpi: ModuleType | None
            if launcher and launcher.may_have_peers:
                mpi, started = launchers.start_mpi(launcher, settings.timeout(), shutdown.give_up)
                shutdown.owns_mpi |= started
            else:  # mpi4py may know of a launcher that we don't
                mpi = None if shutdown.forked else launchers.running_mpi()
            if mpi and mpi.COMM_WORLD.size > 1:
                _world = _across(mpi, mpi.COMM_WORLD)
            else:
                launchers.warn_of_torchrun()
                _world = _alone()
        return _world


def reserve_world(refusal: str) -> None:
    """The other ranks will never call `world` again, so from now on it raises with this text."""
    global _refusal
    _refusal = refusal


def has_peers() -> bool:
    """Whether other processes may be running this same program."""
    launcher = launchers.detect()
    return bool(launcher and launcher.may_have_peers and not _refusal)


def local_rank(comm: Communicator) -> int | None:
    """This process's number on its host: the launcher's if it says, else MPI's; None if it is in
    no job. `comm` is any of its communicators."""
    launcher, bootstrap = launchers.detect(), comm._executor.bootstrap
    if launcher and launcher.local_rank is not None:
        return launcher.local_rank
    if isinstance(bootstrap, MpiBootstrap):
        return bootstrap.local_rank
    return 0 if launcher else None


def from_mpi(mpi_comm: "MPI.Intracomm") -> Communicator:
    """The ranks of an mpi4py communicator, on a private duplicate of it. Collective."""
    mpi = launchers.running_mpi()
    if mpi is None or not isinstance(mpi_comm, mpi.Intracomm) or not mpi_comm:
        launchers.load_mpi()
        raise TypeError(
            "from_mpi needs an mpi4py intracommunicator that this process belongs to, such as "
            f"MPI.COMM_WORLD, while MPI is running; it got {mpi_comm!r}."
        )
    settings.validate()
    profile.start(launchers.world_rank())
    if launcher := launchers.detect():
        launchers.require_same_job(launcher, mpi)
    return _across(mpi, mpi_comm) if mpi_comm.size > 1 else _alone()
