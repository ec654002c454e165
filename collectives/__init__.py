"""Checked collectives on NumPy and CuPy arrays, across threads, processes and GPUs."""

from collectives import ending as _ending
from collectives.communicator import Communicator
from collectives.errors import (
    CollectiveError,
    CollectiveTimeout,
    DeadlockError,
    MismatchError,
    PeerError,
)
from collectives.job import from_mpi, world
from collectives.threaded import run_threads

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
