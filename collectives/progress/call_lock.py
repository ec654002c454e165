"""The call lock: it lets one thread at a time into a group's collectives, and counts them."""

import threading
from typing import Protocol


class CallLock(Protocol):
    """On shared memory this is the C communicator itself, so that its fast paths can take it."""

    open: bool  # false once the group has failed or been closed
    calls: int  # collectives entered so far
    # A fast path has begun the current call and found that the ranks' header hashes differ. The
    # next collective of this process takes that call over, and goes on by comparing headers.
    hashes_differed: bool

    @property
    def locked(self) -> bool: ...

    def acquire(self) -> bool:
        """Take it if it is free, without waiting."""

    def release(self) -> None:
        """Any thread may release it."""


class PythonCallLock:
    """The call lock of every transport but shm."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.open = True
        self.calls = 0
        self.hashes_differed = False

    @property
    def locked(self) -> bool:
        return self._lock.locked()

    def acquire(self) -> bool:
        return self._lock.acquire(blocking=False)

    def release(self) -> None:
        self._lock.release()
