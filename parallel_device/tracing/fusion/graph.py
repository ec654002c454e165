"""What a fused loop computes for each element: a graph of loads, ops and stores."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from collectives.backend import Shape
from parallel_device.core.types import Kwargs
from parallel_device.distributed.strides import Strides
from parallel_device.tracing.tracer import Variable


class Unfusable(Exception):
    """The step stays a call of NumPy's."""


class Kind(Enum):
    """What a node does."""

    LOAD = auto()
    COPY = auto()
    CAST = auto()
    WHERE = auto()
    UFUNC = auto()
    REDUCE = auto()  # over the row


def is_known(dtype: np.dtype) -> bool:
    return dtype.char in "?bBhHiIlLqQfd" and dtype.isnative and dtype.metadata is None


class Access(NamedTuple):
    """An array in memory, and how the loop goes through it."""

    source: Variable | np.ndarray
    dtype: np.dtype
    shape: Shape
    strides: Strides
    steps: Strides  # along each of the loop's axes; 0 where it is broadcast


@dataclass(eq=False)
class Node:
    """One value for each element of the loop, or for each of its rows."""

    kind: Kind
    dtype: np.dtype
    args: tuple["Node", ...] = ()
    per_row: bool = False
    ufunc: np.ufunc | None = None
    name: str = ""  # in NumPy's warnings
    errors: Kwargs = field(default_factory=dict)  # where np.errstate isn't the caller's
    access: Access | None = None  # of a load
    time: int = 0  # of a load: the last step that reads it


class Store(NamedTuple):
    """A node's values go into an array. They do so after all loads, whatever the steps' order."""

    access: Access
    node: Node
    per_row: bool
    time: int  # the first step that writes it


@dataclass
class Graph:
    """The nodes of one loop, each after its arguments."""

    shape: Shape
    on_gpu: bool = False
    row_axes: int = 0  # how many of the last axes its reductions are over
    nodes: list[Node] = field(default_factory=list)

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def access(self, source: Variable | np.ndarray, strides: Strides, dropped: int = 0) -> Access:
        """`dropped` are the last axes of the loop, which the array lacks."""
        own = (step if length > 1 else 0 for step, length in zip(strides, source.shape))
        steps = (*[0] * (len(self.shape) - len(strides) - dropped), *own, *[0] * dropped)
        return Access(source, source.dtype, source.shape, strides, steps)

    @property
    def row_shape(self) -> Shape:
        return (*self.shape[: len(self.shape) - self.row_axes], *[1] * self.row_axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)
