"""Reverse mode's recording: a step, with its pullbacks, for each op on a followed tensor."""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from collectives.backend import Shape
from parallel_device.autodiff.primitives import accumulator, shapes_of
from parallel_device.autodiff.recompute import Region
from parallel_device.autodiff.rules.table import COMPOSITES, RULES, Rule
from parallel_device.autodiff.saved import PLAIN, Holder
from parallel_device.autodiff.tracker import Edge, Tracker, no_rule_for_argument
from parallel_device.core.arguments import substitute, tensors_in
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.context import Stack
from parallel_device.core.dispatch import evaluate
from parallel_device.core.op import Op
from parallel_device.core.primitives import alias
from parallel_device.core.state import PerDevice
from parallel_device.core.tensor import ParallelTensor
from parallel_device.core.types import WEAK, Args, Kwargs, PyTree

CotangentForm = tuple[PerDevice[Shape], np.dtype]

_numbers = itertools.count()
_USUAL_ARGUMENTS = frozenset((ParallelTensor, *WEAK))
_USUAL_DTYPES = frozenset(map(np.dtype, "fdFD"))


class Step(Holder):
    """One op on the tape. Steps point only at earlier ones, so what no result needs is freed."""

    __slots__ = ("edges", "forms", "number", "op", "region", "several")

    def __init__(self, op: Op, forms: list[CotangentForm], several: bool = False) -> None:
        self.op, self.forms, self.several, self.number = op, forms, several, next(_numbers)
        self.edges: list[Edge] = []
        self.region: Region | None = None  # which recomputes some of the values that it saved

    def edges_with(self, change: Callable[[Any], object]) -> list[Edge]:
        return [(substitute(pullback, change), node) for pullback, node in self.edges]

    def exchange(self, change: Callable[[Any], object]) -> None:
        self.edges = self.edges_with(change)


Node = tuple[Step, int]  # a step's result


def form_of(x: ParallelTensor) -> CotangentForm:
    return shapes_of(x), accumulator(x.dtype)


class Recorder(Tracker):
    """Records each op on followed tensors as a `Step`."""

    def __init__(self) -> None:
        super().__init__()
        self.region: Region | None = None  # the innermost `remat` under way

    def source(self, tensor: ParallelTensor) -> Node:
        node = (Step(alias, [form_of(tensor)]), 0)
        self.follow(tensor, node)
        return node

    def handle(
        self, below: Stack, device: BaseParallelDevice | None, op: Op, args: Args, kwargs: Kwargs
    ) -> Any:
        """The usual op takes tensors and numbers, and gives one new floating-point array, with no
        layer below. This records that in the fewest steps, and leaves the rest to `Tracker`."""
        if (
            below
            or kwargs
            or self._writes
            or not op.no_alias
            or len(args) > op.max_readonly_args
            or (rule := RULES.get(op.rule_key)) is None
            or op.rule_key in COMPOSITES
            or not _USUAL_ARGUMENTS.issuperset(map(type, args))
        ):
            return super().handle(below, device, op, args, kwargs)
        entries = list(map(self._entries.get, map(id, args)))
        out = evaluate(device, op, args, kwargs)
        if not any(entries):
            return out
        if (
            type(out) is not ParallelTensor
            or len(out._parts) > 1
            or (dtype := getattr(out._parts[0], "dtype", None)) not in _USUAL_DTYPES
        ):
            nodes = {id(arg): entry[1] for arg, entry in zip(args, entries) if entry}
            self._derive(below, op, rule, args, kwargs, nodes, out)
            return out
        step = Step(op, [(PerDevice([out._parts[0].shape], out._varying), dtype)])
        for entry, pullback in itertools.zip_longest(entries, rule.pullbacks(out, *args)):
            if entry and pullback:
                if not PLAIN.issuperset(map(type, pullback)):
                    pullback = step.keep(pullback)
                step.edges.append((pullback, entry[1]))
            elif entry and pullback is None:
                raise no_rule_for_argument(op, entries.index(entry))
        if step.edges:
            key = id(out)
            out._scopes = (self.scope,)
            self._entries[key] = (weakref.ref(out, partial(self._entries.pop, key)), (step, 0), 0)
        return out

    def link(
        self,
        below: Stack,
        op: Op,
        rule: Rule,
        call: tuple[Args, Kwargs],
        edges: list[Edge],
        out: PyTree,
    ) -> list[Node]:
        if type(out) is ParallelTensor:
            step = Step(op, [form_of(out)])
        else:
            step = Step(op, list(map(form_of, tensors_in(out))), several=True)
        step.edges = [(step.keep(pullback), node) for pullback, node in edges]
        if self.region is not None:
            step.region = self.region
            self.region.adopt(step)
        return [(step, index) for index in range(len(step.forms))]
