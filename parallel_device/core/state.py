"""What goes along with tensors: their storage's bookkeeping, and per-device Python values."""

import weakref
from typing import Any, Generic, TypeVar

import numpy as np

from collectives.backend import Array, to_host

T = TypeVar("T")


class Storage:
    """What a tensor shares with its views. It is made at the first view or write."""

    __slots__ = (
        "frozen",
        "lent",
        "memory",
        "read_only",
        "replica",
        "saved_by",
        "varying",
        "version",
    )

    def __init__(self, replica: bool) -> None:
        self.varying = False  # something varying was written here
        self.replica = replica  # it was made for a replicated tensor
        self.version = 0  # counts writes
        self.lent = False  # the user's code has a writable array on it, whose writes go uncounted
        self.saved_by: tuple[weakref.ref[Snapshots], ...] = ()  # tapes that need it unchanged
        self.frozen = False  # a 0-d GPU array that stands for a NumPy scalar
        self.read_only = False  # CuPy's arrays have no such flag of their own
        self.memory: weakref.ref[Any] | None = None  # what the distributed arrays on it share


class Snapshots:
    """Copies of lent arrays that one tape has saved, by which it can find uncounted writes."""

    def __init__(self) -> None:
        self.reference = (weakref.ref(self),)
        self._copies: dict[int, tuple[Storage, Array, bytes]] = {}

    def take(self, storage: Storage, parts: list[Array]) -> None:
        for part in parts:
            if id(part) not in self._copies:
                self._copies[id(part)] = (storage, part, np.asarray(to_host(part)).tobytes())

    def count_writes(self) -> None:
        for key, (storage, part, before) in self._copies.items():
            if (now := np.asarray(to_host(part)).tobytes()) != before:
                storage.version += 1
                self._copies[key] = (storage, part, now)


class PerDevice(Generic[T]):
    """A Python value for each local component, such as its shape or its generator. As an op's
    argument it acts like a tensor: each component's call gets its own value."""

    __slots__ = ("fixed", "values", "varying")

    def __init__(self, values: list[T], varying: bool = False) -> None:
        self.values = values
        self.varying = varying
        self.fixed = True  # False if a replay may compute other values
