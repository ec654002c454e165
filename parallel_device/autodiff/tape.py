"""Reverse mode: a recording of pullbacks, and the backward pass over it."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType

import numpy as np

from collectives.backend import Shape, on_gpu
from parallel_device.autodiff.primitives import accumulator, shapes_of, sum_to
from parallel_device.autodiff.rules.table import GradientError, Rule
from parallel_device.autodiff.tracker import Edge, Tracker
from parallel_device.core.arguments import substitute, tensors_in
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.context import CURRENT, LAYERS, Stack, setting
from parallel_device.core.dispatch import apply, parts_at
from parallel_device.core.op import Op
from parallel_device.core.primitives import alias
from parallel_device.core.state import PerDevice, Snapshots
from parallel_device.core.tensor import ParallelTensor, new_tensor, storage_of, version_of
from parallel_device.core.types import Args, Kwargs, Part, PyTree, Row
from parallel_device.distributed.agreement import agreed, is_strict

Cotangents = list[ParallelTensor | None]  # None where nothing depends on the value

_numbers = itertools.count()


class Step:
    """One op on the tape. Steps point only at earlier ones, so what no result needs is freed."""

    __slots__ = ("edges", "forms", "number", "op", "saved", "several", "snapshots")

    def __init__(self, op: Op, edges: list[Edge], out: PyTree, snapshots: Snapshots) -> None:
        self.snapshots = snapshots  # the whole tape's
        self.op, self.edges, self.number = op, edges, next(_numbers)
        self.several = type(out) is not ParallelTensor
        if self.several:
            self.forms = [
                (shapes_of(output), accumulator(output.dtype)) for output in tensors_in(out)
            ]
        else:
            self.forms = [(shapes_of(out), accumulator(out.dtype))]
        self.saved: list[tuple[ParallelTensor, int]] = []  # each with its count of writes


Node = tuple[Step, int]  # a step's result


class Recorder(Tracker):
    """Records each op on followed tensors as a `Step`."""

    def __init__(self) -> None:
        super().__init__()
        self._snapshots = Snapshots()

    def source(self, tensor: ParallelTensor) -> Node:
        node = (Step(alias, [], tensor, self._snapshots), 0)
        self.follow(tensor, node)
        return node

    def link(
        self,
        below: Stack,
        op: Op,
        rule: Rule,
        call: tuple[Args, Kwargs],
        edges: list[Edge],
        out: PyTree,
    ) -> list[Node]:
        step = Step(op, edges, out, self._snapshots)
        for index, (pullback, node) in enumerate(edges):
            if len(pullback) > 1:
                edges[index] = (self._keep(step, pullback), node)
        return [(step, index) for index in range(len(step.forms))] if step.several else [(step, 0)]

    def _keep(self, step: Step, value: PyTree) -> PyTree:
        """What a pullback saves, with host arrays copied and tensors' versions noted."""
        kind = type(value)
        if kind is ParallelTensor:
            if value._storage in self._writes and id(value) in self._views:
                value = value.copy()  # a slice of an array that is being filled in
            storage = storage_of(value)
            if storage.saved_by is not (own := self._snapshots.reference):
                others = [each for each in storage.saved_by if each() and each is not own[0]]
                storage.saved_by = (*others, *own) if others else own
            if storage.lent:
                self._snapshots.take(storage, value._parts)
            step.saved.append((value, storage.version))
            return value
        if kind is tuple or kind is list:
            return kind([v if type(v) in _PLAIN else self._keep(step, v) for v in value])
        if kind is slice or kind is dict:
            return substitute(value, partial(self._keep, step))
        return value.copy() if isinstance(value, np.ndarray) or on_gpu(value) else value


_PLAIN = {PerDevice, int, float, bool, str, type(None), FunctionType}


def fit(g: ParallelTensor, form: tuple[PerDevice[Shape], np.dtype]) -> ParallelTensor:
    """Sum and cast a cotangent to its value's shapes and dtype."""
    shapes, dtype = form
    own = shapes_of(g)
    if own.values != shapes.values or not (own.fixed and shapes.fixed):
        g = apply(sum_to, (g, shapes))
    return g if g.dtype == dtype else g.astype(dtype)


class _Pass:
    """One backward pass. Steps are taken in reverse order, which is the same on every rank."""

    def __init__(self, device: BaseParallelDevice) -> None:
        self._device, self._current = device, CURRENT.get()
        self._pending: dict[Step, Cotangents] = {}
        self._queue: list[tuple[int, Step]] = []
        # With no layer to see them, pullbacks needn't be forwarded op by op.
        self._bare = device.calls_numpy_directly and not LAYERS.get()
        # With distributed arrays, a floating-point error is raised in every process or in none.
        self._agrees = device.size > device.count and device.apply is not apply and is_strict()

    def _cotangents(self, step: Step) -> Cotangents:
        if (cotangents := self._pending.get(step)) is None:
            cotangents = self._pending[step] = [None] * len(step.forms)
            heapq.heappush(self._queue, (-step.number, step))
        return cotangents

    def add(self, node: Node, g: ParallelTensor) -> None:
        step, index = node
        cotangents, g = self._cotangents(step), fit(g, step.forms[index])
        cotangents[index] = g if cotangents[index] is None else cotangents[index] + g

    def _add_arrays(self, node: Node, parts: list[Part]) -> None:
        step, index = node
        cotangents, (shapes, dtype) = self._cotangents(step), step.forms[index]
        for position, g in enumerate(parts):
            if g.shape != shapes.values[position]:
                g = sum_to.function(g, shapes.values[position])
            if g.dtype != dtype:
                g = g.astype(dtype)
            earlier = cotangents[index]
            parts[position] = g if earlier is None else earlier._parts[position] + g
        cotangents[index] = new_tensor(self._device, parts, True)

    def _pull(self, step: Step, g: PyTree) -> None:
        for (function, *saved), node in step.edges:
            pulled = function(g, *saved)
            for item, piece in zip(node, pulled) if type(node) is list else ((node, pulled),):
                if item is not None and piece is not None:
                    self.add(item, piece)

    def _pull_arrays(self, step: Step, g: PyTree) -> None:
        device = self._device
        for pullback, node in step.edges:
            function, arguments = pullback[0], (g, *pullback[1:])
            if device.count == 1:
                pulled = [function(*parts_at(arguments, 0, []))]
            else:
                rows = [parts_at(arguments, index, []) for index in range(device.count)]
                size = sum(x.size for x in rows[0] if type(x) is np.ndarray)
                large = size >= step.op.threaded_from
                pulled = device.on_each(partial(_call_row, function, rows), large)
            if type(node) is not list:
                if pulled[0] is not None:
                    self._add_arrays(node, pulled)
                continue
            for item, parts in zip(node, zip(*pulled)):
                if item is not None and parts[0] is not None:
                    self._add_arrays(item, list(parts))

    def run(self, found: dict[Step, Cotangents], last: bool) -> None:
        while self._queue:
            step = heapq.heappop(self._queue)[1]
            cotangents = self._pending.pop(step)
            if step in found:
                found[step] = cotangents
            for tensor, version in step.saved:
                if version_of(tensor) != version:
                    raise GradientError(
                        f"A value that the gradient of {step.op.bare_name} needs has been "
                        "overwritten in place since. Write x = x + y instead of x += y, or copy it "
                        "before the write."
                    )
            g = cotangents if step.several else cotangents[0]
            if step.op.user_backward:
                with setting(CURRENT, self._current):
                    self._pull(step, g)
            elif self._agrees and not step.op.collective:
                with agreed(self._device):
                    self._pull(step, g)
            elif self._bare and not step.op.collective:
                self._pull_arrays(step, g)
            elif step.edges:
                self._pull(step, g)
            if last:
                step.edges, step.saved = [], []


def _call_row(function: Callable[..., PyTree], rows: list[Row], index: int) -> PyTree:
    return function(*rows[index])


def backward(
    seeds: Sequence[tuple[Node, ParallelTensor]], wanted: Sequence[Node | None], last: bool
) -> Cotangents:
    """The cotangents of `wanted`, None for those that the seeds don't reach. If this is the `last`
    pass, each step is freed when it is done."""
    found: dict[Step, Cotangents] = {node[0]: [] for node in wanted if node}
    if seeds:
        for snapshots in {node[0].snapshots for node, _ in seeds}:
            snapshots.count_writes()
        walk = _Pass(seeds[0][1]._device)
        for node, seed in seeds:
            walk.add(node, seed)
        with setting(CURRENT, None):  # so that rules make no tensors of plain arrays
            walk.run(found, last)
    return [found[node[0]][node[1]] if node and found[node[0]] else None for node in wanted]
