"""Communicators of processes: `world` and `from_mpi`."""

import os
import threading
from typing import Any

from collectives import profile, settings
from collectives.communicator import Communicator
from collectives.progress.channels import LocalLink
from collectives.progress.engine import Office
from collectives.progress.group import Group
from collectives.runtime import launchers as launcher
from collectives.runtime import shutdown as ending
from collectives.runtime.bootstrap import ProcessFabric

_lock = threading.RLock()
_world: Communicator | None = None


def _forget_world() -> None:
    global _world, _lock
    _world, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_world)


def lone_group() -> Group:
    office = Office(0, 1, LocalLink(0, {}))
    return Group(office, None, office.new_context(), [0], settings.timeout())


def _alone() -> Communicator:
    group = lone_group()
    ending.enrol(group.office, None)
    return Communicator(group, ending.retire_unused)


def _across(mpi: Any, comm: Any) -> Communicator:
    timeout = settings.timeout()
    fabric = ProcessFabric(mpi, comm, timeout)
    ending.enrol(fabric.office, fabric)
    return Communicator(
        Group(fabric.office, fabric, 0, range(comm.size), timeout), ending.retire_unused
    )


def world() -> Communicator:
    """All ranks of the job; one rank if no launcher started it. The first call is collective."""
    global _world
    with _lock:
        if _world is None or _world._group.closed:
            settings.validate()
            profile.start()
            found = launcher.detect()
            if found and found.size > 1:
                mpi, started = launcher.start_mpi(found, settings.timeout(), ending.give_up)
                ending.owns_mpi |= started
            else:  # mpi4py may know of a launcher that we don't
                mpi = None if ending.forked else launcher.running_mpi()
            _world = _across(mpi, mpi.COMM_WORLD) if mpi and mpi.COMM_WORLD.size > 1 else _alone()
        return _world


def from_mpi(mpi_comm: Any) -> Communicator:
    """The ranks of an mpi4py communicator, on a private duplicate of it. Collective."""
    mpi = launcher.running_mpi()
    if mpi is None or not isinstance(mpi_comm, mpi.Intracomm) or not mpi_comm:
        launcher.load_mpi()
        raise TypeError(
            "from_mpi needs an mpi4py intracommunicator that this process belongs to, such as "
            f"MPI.COMM_WORLD, while MPI is running; it got {mpi_comm!r}."
        )
    settings.validate()
    profile.start()
    if (found := launcher.detect()) and found.size != mpi.COMM_WORLD.size:
        raise launcher.wrong_launcher(found, mpi)
    return _across(mpi, mpi_comm) if mpi_comm.size > 1 else _alone()
