"""Communicators of processes: `world` and `from_mpi`."""

import os
import threading
from typing import Any

from collectives import profile, settings
from collectives.communicator import Communicator
from collectives.progress.channels import LocalChannel
from collectives.progress.engine import ProgressEngine
from collectives.progress.group import ProcessGroup
from collectives.runtime import launchers, shutdown
from collectives.runtime.bootstrap import ProcessBootstrap

_lock = threading.RLock()
_world: Communicator | None = None


def _forget_world() -> None:
    global _world, _lock
    _world, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_world)


def lone_group() -> ProcessGroup:
    engine = ProgressEngine(0, 1, LocalChannel(0, {}))
    return ProcessGroup(engine, None, engine.new_context(), [0], settings.timeout())


def _alone() -> Communicator:
    group = lone_group()
    shutdown.enrol(group.engine, None)
    return Communicator(group, shutdown.retire_unused)


def _across(mpi: Any, comm: Any) -> Communicator:
    timeout = settings.timeout()
    fabric = ProcessBootstrap(mpi, comm, timeout)
    shutdown.enrol(fabric.engine, fabric)
    return Communicator(
        ProcessGroup(fabric.engine, fabric, 0, range(comm.size), timeout), shutdown.retire_unused
    )


def world() -> Communicator:
    """All ranks of the job; one rank if no launcher started it. The first call is collective."""
    global _world
    with _lock:
        if _world is None or _world._group.closed:
            settings.validate()
            profile.start()
            found = launchers.detect()
            if found and found.size > 1:
                mpi, started = launchers.start_mpi(found, settings.timeout(), shutdown.give_up)
                shutdown.owns_mpi |= started
            else:  # mpi4py may know of a launcher that we don't
                mpi = None if shutdown.forked else launchers.running_mpi()
            _world = _across(mpi, mpi.COMM_WORLD) if mpi and mpi.COMM_WORLD.size > 1 else _alone()
        return _world


def from_mpi(mpi_comm: Any) -> Communicator:
    """The ranks of an mpi4py communicator, on a private duplicate of it. Collective."""
    mpi = launchers.running_mpi()
    if mpi is None or not isinstance(mpi_comm, mpi.Intracomm) or not mpi_comm:
        launchers.load_mpi()
        raise TypeError(
            "from_mpi needs an mpi4py intracommunicator that this process belongs to, such as "
            f"MPI.COMM_WORLD, while MPI is running; it got {mpi_comm!r}."
        )
    settings.validate()
    profile.start()
    if (found := launchers.detect()) and found.size != mpi.COMM_WORLD.size:
        raise launchers.wrong_launcher(found, mpi)
    return _across(mpi, mpi_comm) if mpi_comm.size > 1 else _alone()
