"""What goes along with tensors: their storage's bookkeeping, and per-device Python values."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Storage:
    """What a tensor shares with its views. It is made at the first view or write."""

    __slots__ = ("frozen", "replica", "saved", "varying", "version")

    def __init__(self, replica: bool) -> None:
        self.varying = False  # something varying was written here
        self.replica = replica  # it was made for a replicated tensor
        self.version = 0  # counts writes
        self.saved = False  # a tape has kept it for a gradient
        self.frozen = False  # a 0-d GPU array that stands for a NumPy scalar


class PerDevice(Generic[T]):
    """A Python value for each local component, such as its shape or its generator. As an op's
    argument it acts like a tensor: each component's call gets its own value."""

    __slots__ = ("fixed", "values", "varying")

    def __init__(self, values: list[T], varying: bool = False) -> None:
        self.values = values
        self.varying = varying
        self.fixed = True  # False if a replay may compute other values
