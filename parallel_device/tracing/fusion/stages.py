"""Lays a graph out for the driver: the loop's axes and tile, its slots, and its stages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from collectives.backend import Shape
from parallel_device.distributed.strides import Strides
from parallel_device.tracing.fusion.c_source import is_inlined, stage_source
from parallel_device.tracing.fusion.graph import Access, Graph, Kind, Node, Store, Unfusable

MOST_AXES, MOST_SLOTS = 8, 256  # the driver's
TILE_BYTES = 24 << 10  # for all values between the stages
TILE_ELEMENTS = (512, 4096)  # the fewest that repay a stage's call, and the most


class Role(IntEnum):
    """What a slot is."""

    LOAD, STORE, BUFFER = range(3)


class How(IntEnum):
    """How a stage runs."""

    GENERATED, CALLED, REDUCED = range(3)


class Slot(NamedTuple):
    """Where a node's values are: in an array, which must have this form, or in one tile's room."""

    role: Role
    dtype: np.dtype
    per_row: bool
    time: int = 0
    shape: Shape = ()
    strides: Strides = ()
    steps: Strides = ()  # along the loop's axes


class Stage(NamedTuple):
    """One pass over a tile."""

    how: How
    per_row: bool
    function: str | np.ufunc  # C text, or the ufunc whose inner loop is called
    slots: tuple[int, ...]
    initial: bytes = b""  # of a reduction; with none, it starts from the first element


@dataclass
class _Run:
    """Nodes that one stage computes."""

    inlined: bool
    per_row: bool
    nodes: list[Node] = field(default_factory=list)


def _merged(shape: Shape, axes: Sequence[int], accesses: Sequence[Access]) -> list[tuple[int, int]]:
    """These axes, joined where every array allows: each one's length, and its innermost axis."""
    merged: list[tuple[int, int]] = []
    for axis in (axis for axis in axes if shape[axis] > 1):
        if merged and all(x.steps[merged[-1][1]] == x.steps[axis] * shape[axis] for x in accesses):
            merged[-1] = (merged[-1][0] * shape[axis], axis)
        else:
            merged.append((shape[axis], axis))
    return merged


def _loop_axes(graph: Graph, accesses: Sequence[Access]) -> list[tuple[int, int]]:
    """With reductions, the last is their row. Else they are in the last array's order in memory."""
    axes = range(len(graph.shape))
    if graph.row_axes:
        row = _merged(graph.shape, axes[-graph.row_axes :], accesses)
        if len(row) != 1:
            raise Unfusable
        merged = _merged(graph.shape, axes[: -graph.row_axes], accesses) + row
    else:
        order = sorted(axes, key=lambda axis: -abs(accesses[-1].steps[axis]))
        merged = _merged(graph.shape, order, accesses)
    if not merged or max(len(merged), *(len(x.shape) for x in accesses)) > MOST_AXES:
        raise Unfusable
    return [(1, merged[0][1])] * (2 - len(merged)) + merged


def _runs(nodes: Sequence[Node]) -> list[_Run]:
    """An inlined node joins the earliest run of its kind that comes after its arguments."""
    runs: list[_Run] = []
    run_of: dict[Node, int] = {}
    for node in nodes:
        start = max(run_of.get(arg, 0) for arg in node.args) if runs else 0
        fitting = (
            index
            for index in range(start, len(runs))
            if runs[index].inlined and runs[index].per_row == node.per_row and is_inlined(node)
        )
        if (index := next(fitting, len(runs))) == len(runs):
            runs.append(_Run(is_inlined(node), node.per_row))
        runs[index].nodes.append(node)
        run_of[node] = index
    return runs


class Plan:
    """The arguments of the driver's `Loop`. Its arrays are the loads', and then the stores'."""

    def __init__(self, graph: Graph, stores: Sequence[Store]) -> None:
        self.loads = [node for node in graph.nodes if node.access]
        accesses = [node.access for node in self.loads if node.access]
        axes = _loop_axes(graph, [*accesses, *(store.access for store in stores)])
        self.shape = tuple(length for length, _ in axes)
        self._axes = [axis for _, axis in axes]
        self.slots: list[Slot] = []
        self._homes: dict[Node, int] = {}
        for node, access in zip(self.loads, accesses):
            self._add_array(Role.LOAD, node, access, node.time)
        nodes = [node for node in graph.nodes if not node.access]
        for access, node, per_row, time in stores:
            unsuited = node.per_row != per_row or node.dtype.char != access.dtype.char
            # For other strides than these, NumPy's loop may take another way.
            strided = not per_row and access.steps[self._axes[-1]] != access.dtype.itemsize
            if node in self._homes or unsuited or (not is_inlined(node) and (strided or per_row)):
                nodes.append(node := Node(Kind.COPY, access.dtype, (node,), per_row))
            self._add_array(Role.STORE, node, access, time)
        runs = _runs(nodes)
        self._shared = {
            arg for run in runs for node in run.nodes for arg in node.args if arg not in run.nodes
        }
        self.stages = [self._stage(run) for run in runs]
        if len(self.slots) > MOST_SLOTS:
            raise Unfusable
        self.tile = self._tile(whole_rows=bool(graph.row_axes))

    def _add_array(self, role: Role, node: Node, access: Access, time: int) -> None:
        steps = tuple(access.steps[axis] for axis in self._axes)
        self._homes[node] = len(self.slots)
        self.slots.append(
            Slot(role, node.dtype, node.per_row, time, access.shape, access.strides, steps)
        )

    def _home(self, node: Node) -> int:
        if node not in self._homes:
            self._homes[node] = len(self.slots)
            self.slots.append(Slot(Role.BUFFER, node.dtype, node.per_row))
        return self._homes[node]

    def _step(self, node: Node) -> int:
        slot = self.slots[self._home(node)]
        return 0 if slot.per_row else slot.steps[-1] if slot.steps else slot.dtype.itemsize

    def _stage(self, run: _Run) -> Stage:
        first = run.nodes[0]
        if first.ufunc and not run.inlined:
            slots = tuple(map(self._home, (*first.args, first)))
            if first.kind is not Kind.REDUCE:
                return Stage(How.CALLED, run.per_row, first.ufunc, slots)
            if self._step(first.args[0]) != first.dtype.itemsize:
                raise Unfusable
            identity = first.ufunc.identity
            initial = b"" if identity is None else np.array(identity, first.dtype).tobytes()
            return Stage(How.REDUCED, False, first.ufunc, slots, initial)
        read = dict.fromkeys(arg for node in run.nodes for arg in node.args if arg not in run.nodes)
        written = [node for node in run.nodes if node in self._homes or node in self._shared]
        tiles = [*read, *written]
        text = stage_source(run.nodes, tiles, {x: self._step(x) for x in tiles}, run.per_row)
        return Stage(How.GENERATED, run.per_row, text, tuple(map(self._home, tiles)))

    def _tile(self, whole_rows: bool) -> tuple[int, int]:
        between = sum(x.dtype.itemsize for x in self.slots if x.role and not x.per_row)
        fewest, most = TILE_ELEMENTS
        elements = min(max(TILE_BYTES // max(between, 1), fewest), most)
        rows, n = self.shape[-2:]
        if n > elements and not whole_rows:
            return 1, min(n, math.ceil(n / math.ceil(n / elements) / 64) * 64)
        return min(max(elements // n, 1), rows), n
