"""Reverse mode: a recording of pullbacks, and the backward pass over it."""

import heapq
import itertools
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np

from collectives.places import on_gpu
from parallel_device.autodiff.follower import Edge, Follower
from parallel_device.autodiff.primitives import shapes_of, sum_to
from parallel_device.autodiff.rules.table import GradientError, Pullback, Rule
from parallel_device.context import Args, Kwargs, Stack
from parallel_device.dispatch import apply
from parallel_device.ops import Op
from parallel_device.tensor import Each, ParallelTensor, substitute, tensors_in, version_of

_numbers = itertools.count()


class Step:
    """One op on the tape. Steps point only at earlier ones, so what no result needs is freed."""

    __slots__ = ("edges", "forms", "name", "number", "saved", "several")

    def __init__(self, name: str, edges: list[Edge], outputs: Sequence[ParallelTensor]) -> None:
        self.name, self.edges, self.number = name, edges, next(_numbers)
        self.forms = [(shapes_of(output), output.dtype) for output in outputs]
        self.saved: list[tuple[ParallelTensor, int]] = []  # each with its count of writes
        self.several = False


Node = tuple[Step, int]  # a step's result


class Recorder(Follower):
    def source(self, tensor: ParallelTensor) -> Node:
        node = (Step("a source", [], [tensor]), 0)
        self.follow(tensor, node)
        return node

    def link(
        self,
        below: Stack,
        op: Op,
        rule: Rule,
        call: tuple[Args, Kwargs],
        edges: list[Edge],
        out: Any,
    ) -> list[Node]:
        several = type(out) is not ParallelTensor
        step = Step(op.name, edges, tensors_in(out) if several else (out,))
        step.several = several
        for index, (pullback, mark) in enumerate(edges):
            if len(pullback) > 1:
                edges[index] = (self._keep(step, pullback), mark)
        return [(step, index) for index in range(len(step.forms))]

    def _keep(self, step: Step, pullback: Pullback) -> Pullback:
        def keep(value: Any) -> Any:
            if type(value) is not ParallelTensor:
                return value.copy() if isinstance(value, np.ndarray) or on_gpu(value) else value
            if value._memory in self._writes and id(value) in self._views:
                value = value.copy()  # a slice of an array that is being filled in
            step.saved.append((value, version_of(value)))
            return value

        return tuple([v if type(v) in _PLAIN else substitute(v, keep) for v in pullback])


_PLAIN = {Each, int, float, bool, str, type(None), FunctionType}


def fit(g: ParallelTensor, form: tuple[Each, np.dtype]) -> ParallelTensor:
    """Sum and cast a cotangent to its value's shapes and dtype."""
    shapes, dtype = form
    own = shapes_of(g)
    if own.values != shapes.values or not (own.fixed and shapes.fixed):
        g = apply(sum_to, (g, shapes))
    return g if g.dtype == dtype else g.astype(dtype)


def backward(
    seeds: Sequence[tuple[Node, Any]], wanted: Sequence[Node | None], last: bool
) -> list[Any]:
    """The cotangents of `wanted`, None for those that the seeds don't reach. Steps are taken in
    reverse order, the same on every rank. If this is the `last` pass, each is freed when done."""
    pending: dict[Step, list[Any]] = {}
    queue: list[tuple[int, Step]] = []
    found: dict[Step, list[Any]] = {node[0]: [] for node in wanted if node}

    def add(node: Node, g: Any) -> None:
        step, index = node
        if (cotangents := pending.get(step)) is None:
            cotangents = pending[step] = [None] * len(step.forms)
            heapq.heappush(queue, (-step.number, step))
        g = fit(g, step.forms[index])
        cotangents[index] = g if cotangents[index] is None else cotangents[index] + g

    for node, seed in seeds:
        add(node, seed)
    while queue:
        step = heapq.heappop(queue)[1]
        cotangents = pending.pop(step)
        if step in found:
            found[step] = cotangents
        if any(version_of(tensor) != version for tensor, version in step.saved):
            raise GradientError(
                f"A value that the gradient of {step.name.lstrip('.')} needs has been overwritten "
                "in place since. Write x = x + y instead of x += y, or copy it before the write."
            )
        for (function, *saved), mark in step.edges:
            g = function(cotangents if step.several else cotangents[0], *saved)
            for node, piece in zip(mark, g) if type(mark) is list else ((mark, g),):
                if node is not None and piece is not None:
                    add(node, piece)
        if last:
            step.edges, step.saved = [], []
    return [found[node[0]][node[1]] if node and found[node[0]] else None for node in wanted]
