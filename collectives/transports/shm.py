"""Members on one host, on a board in shared memory. The algorithms are in native/board.c."""

import mmap
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from collectives.errors import summarise
from collectives.transports.base import Pieces, Transport

try:
    from collectives import _native as native
except ImportError:  # installed without a C compiler
    native = None  # type: ignore[assignment]

PULL_FROM = 3 << 19  # pieces this large are faster read straight from the peer's memory
TOKEN_BYTES = 16


def create(size: int) -> tuple[int, str]:
    """A descriptor of reserved memory, and the path by which others can open it."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("parallel-device")
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
    else:
        descriptor, path = tempfile.mkstemp(prefix="parallel-device-")
    try:
        # Reserved now, a lack of room is an error here and not a SIGBUS later.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
        else:
            os.write(descriptor, bytes(size))
    except OSError:
        remove(descriptor, path)
        raise
    return descriptor, path


def remove(descriptor: int, path: str) -> None:
    os.close(descriptor)
    if not path.startswith("/proc/"):
        os.unlink(path)


def _attach(path: str, token: bytes, size: int) -> mmap.mmap:
    descriptor = os.open(path, os.O_RDWR)
    try:
        # In another PID namespace, the path may lead to something else.
        if os.pread(descriptor, TOKEN_BYTES, size) != token:
            raise OSError("the ranks don't see the same processes")
        return mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)


def share_memory(over: Transport, neighbours: list[int], size: int) -> tuple[mmap.mmap | None, str]:
    """Zeroed memory that `neighbours`, the members on this host, all map; it leaves no file.

    Every member of `over` calls this. If any host fails, all get None and the reason.
    """
    created, offer, memory, problem = None, None, None, ""
    if neighbours[0] == over.rank and len(neighbours) > 1:
        try:
            created = create(size + TOKEN_BYTES)
            token = os.urandom(TOKEN_BYTES)
            os.pwrite(created[0], token, size)
            offer = [created[1], token.hex()]
        except OSError as error:
            problem = f"{size >> 10} KiB could not be reserved: {error}"
    try:
        if offer := over.gather_json(offer)[neighbours[0]]:
            try:
                memory = _attach(offer[0], bytes.fromhex(offer[1]), size)
            except OSError as error:
                problem = f"it could not be mapped: {summarise(error)}"
        problem = next(filter(None, over.gather_json(problem)), "")
    finally:
        if created:
            remove(*created)
    return (None, problem) if problem else (memory, "")


class ShmTransport(Transport):
    name = "shm"

    def __init__(
        self, memory: mmap.mmap, rank: int, size: int, crowded: bool, tick: Callable[[], Any]
    ) -> None:
        super().__init__(rank, size)
        self.memory = memory
        self.board = native.Board(memory, rank, size, crowded, tick)
        self.board.pull_from = PULL_FROM

    def agree(self, key: int) -> bool:
        return self.board.agree(key)

    def exchange(self, sends: Pieces, receives: Pieces) -> None:
        self.board.exchange(sends, receives)

    def missing(self) -> list[int]:
        return self.board.missing()

    def all_reduce(self, x: np.ndarray, out: np.ndarray, op: str, key: int) -> bool:
        agreed = self.board.reduce(x, out, op, key)
        return super().all_reduce(x, out, op, key) if agreed is None else agreed
