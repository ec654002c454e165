"""Checked collectives on NumPy and CuPy arrays, across threads, processes and GPUs."""

import sys as _sys

from collectives.communicator import Communicator
from collectives.errors import (
    CollectiveError,
    CollectiveTimeout,
    DeadlockError,
    MismatchError,
    PeerError,
)
from collectives.runtime import shutdown as _shutdown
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

_shutdown.install_hooks()

# A pickle names a function by its module, so those that have moved keep their old names.
_sys.modules["collectives.job"] = _sys.modules[world.__module__]
_sys.modules["collectives.threaded"] = _sys.modules[run_threads.__module__]
