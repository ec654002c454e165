"""Checked collectives on NumPy and CuPy arrays, across threads, processes and GPUs."""

from collectives.communicator import Communicator
from collectives.errors import (
    CollectiveError,
    CollectiveTimeout,
    DeadlockError,
    MismatchError,
    PeerError,
)
from collectives.runtime import shutdown as _ending
from collectives.runtime.threads import run_threads
from collectives.runtime.world import from_mpi, world

__all__ = [
    "CollectiveError",
    "CollectiveTimeout",
    "Communicator",
    "DeadlockError",
    "MismatchError",
    "PeerError",
    "from_mpi",
    "run_threads",
    "world",
]

_ending.install_hooks()
