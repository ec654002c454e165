"""Where an op runs: which part of the work each device does, and so what it must fetch.

As in Shardy, an op is an einsum-like signature. Each axis of an operand is a *factor*, or None
if the op needs that axis whole. A factor that the result lacks is reduced. The work
is an array with an axis for each factor, and a plan is a layout of it.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from collectives.backend import Shape, dtypes
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.dispatch import apply
from parallel_device.core.primitives import kept_if
from parallel_device.core.pytree import BARE
from parallel_device.core.state import PerDevice
from parallel_device.core.tensor import ParallelTensor
from parallel_device.distributed import strides
from parallel_device.distributed.agreement import agreed
from parallel_device.distributed.array import DistributedArray, new_array
from parallel_device.distributed.boxes import Box, emptied, intersection, volume
from parallel_device.distributed.exchange import fetch
from parallel_device.distributed.layout import (
    Layout,
    balanced,
    default_axis,
    everywhere,
    layout_of,
)
from parallel_device.distributed.redistribute import Operand, fresh, order_of, piece, shape_of
from parallel_device.spmd.communication import ALL_REDUCE

Labels = Sequence[Hashable]  # for each axis: a name for its factor, or None
Factors = tuple[int | None, ...]  # the same, numbered from 0
Combine = Callable[[ParallelTensor], ParallelTensor]  # reduces partial results along axis 0

STEP_BYTES = 256 << 10  # a step of communication costs as much as moving this


class Use(NamedTuple):
    """An operand, as far as a plan depends on it."""

    shape: Shape
    factors: Factors
    layout: Layout | None  # None if every device has all of it
    itemsize: int


def _projected(box: Box, factors: Factors, shape: Shape) -> Box:
    return tuple((0, n) if f is None else box[f] for f, n in zip(factors, shape))


def _lifted(use: Use, sizes: Shape) -> Layout:
    """The plan in which each device works on what it has of this operand."""
    assert use.layout is not None
    axes = [use.factors.index(f) if f in use.factors else None for f in range(len(sizes))]
    boxes = []
    for box in use.layout.boxes:
        work = _projected(box, tuple(axes), sizes)
        boxes.append(work if volume(box) else emptied(work))
    return layout_of(sizes, boxes, (f for f, axis in enumerate(axes) if axis in use.layout.split))


def _crossed(first: Layout, second: Layout) -> Layout | None:
    """Each device works on what it has of both, as on a mesh; if that leaves nothing undone."""
    boxes = map(intersection, first.boxes, second.boxes)
    both = layout_of(first.shape, boxes, first.split | second.split)
    return both if sum(map(volume, both.holders)) == math.prod(first.shape) else None


def _cost(work: Layout, uses: Sequence[Use], output: Factors, natural: bool) -> float:
    """In bytes: the most that a device receives, and half of the most that one touches."""
    moved = load = 0
    itemsize, partial = max(use.itemsize for use in uses), not work.cut <= set(output)
    for rank, box in enumerate(work.boxes):
        if volume(box):
            touched = itemsize * volume(tuple(box[f] for f in output if f is not None))
            received = 2 * touched * partial
            for use in uses:
                needed = _projected(box, use.factors, use.shape)
                touched += use.itemsize * volume(needed)
                if use.layout:
                    held = intersection(needed, use.layout.boxes[rank])
                    received += use.itemsize * (volume(needed) - volume(held))
            moved, load = max(moved, received), max(load, touched)
    return moved + load / 2 + STEP_BYTES * (moved > 0 or not natural)


@lru_cache(4096)
def _plan(sizes: Shape, uses: tuple[Use, ...], output: Factors, count: int) -> Layout:
    natural = [_lifted(use, sizes) for use in uses if use.layout]
    if not natural:
        kept = [f for f in output if f is not None]
        return balanced(sizes, kept[default_axis(tuple(sizes[f] for f in kept), count)], count)
    natural = [*dict.fromkeys(natural)]
    for first, second in itertools.combinations(natural[:4], 2):
        natural += filter(None, [_crossed(first, second)])
    others = [balanced(sizes, f, count) for f in range(len(sizes))]
    return min([*natural, *others], key=lambda work: _cost(work, uses, output, work in natural))


@lru_cache(4096)
def _region(work: Layout, factors: Factors, shape: Shape) -> Layout:
    """An idle device borrows the first line, so that NumPy never sees an empty piece."""
    boxes = (box if volume(box) else ((0, 1),) * len(box) for box in work.boxes)
    return layout_of(shape, (_projected(box, factors, shape) for box in boxes))


@lru_cache(4096)
def _result_layout(work: Layout, factors: Factors, shape: Shape, split: frozenset[int]) -> Layout:
    """`split` are the factors that count as split in the operands."""
    own = (_projected(box, factors, shape) for box in work.boxes)
    axes = [[a for a, f in enumerate(factors) if f in chosen] for chosen in (work.split, split)]
    boxes = (box if volume(whole) else emptied(box) for box, whole in zip(own, work.boxes))
    return layout_of(shape, boxes, axes[0] or axes[1])


@lru_cache(4096)
def _stacked(work: Layout, result: Layout, reduced: tuple[int, ...]) -> Layout:
    """The layout of the partial results, with one more axis in front for their number."""
    cells = sorted({tuple(box[f] for f in reduced) for box in work.holders})
    number = {cell: index for index, cell in enumerate(cells)}
    places = (number[tuple(box[f] for f in reduced)] if volume(box) else None for box in work.boxes)
    boxes = (((0, 0) if i is None else (i, i + 1), *box) for i, box in zip(places, result.boxes))
    return layout_of((len(cells), *result.shape), boxes)


@lru_cache(4096)
def _with_all_partials(stack: Layout, result: Layout) -> Layout:
    return layout_of(stack.shape, (((0, stack.shape[0]), *box) for box in result.boxes))


def add_up(stack: ParallelTensor) -> ParallelTensor:
    if dtypes.is_half(stack.dtype):
        return stack.sum(0, dtype=np.float32).astype(stack.dtype)
    return stack.sum(0, dtype=stack.dtype) if stack.dtype.kind in "biu" else stack.sum(0)


class Placement:
    """The plan for one call. Run the op on `pieces`, and give what comes out to `result`.

    `output` has the factors that the result keeps. An axis of length 1 broadcasts against its
    factor. With `as_it_lies`, the first operand stays where it is if it is distributed.
    """

    def __init__(
        self,
        device: BaseParallelDevice,
        operands: Sequence[tuple[Operand, Labels]],
        output: Labels,
        as_it_lies: bool = False,
    ) -> None:
        self.device, self._operands = device, [x for x, _ in operands]
        labels = dict.fromkeys(f for _, own in operands for f in own if f is not None)
        self._numbers: dict[Hashable, int] = {label: i for i, label in enumerate(labels)}
        operands = [(x, self._numbered(own)) for x, own in operands]
        self._output = self._numbered(output)
        sizes: dict[Hashable, int] = {}
        for x, factors in operands:
            for factor, length in zip(factors, shape_of(x), strict=True):
                if factor is not None and sizes.get(factor, 1) == 1:
                    sizes[factor] = length
        self.sizes = tuple(sizes[factor] for factor in range(len(sizes)))
        self._uses = uses = tuple(self._use(x, factors) for x, factors in operands)
        self._split = frozenset(
            factor
            for use in uses
            for axis, factor in enumerate(use.factors)
            if use.layout and axis in use.layout.split and factor is not None
        )
        if as_it_lies and uses[0].layout:
            self.work = _lift_cached(uses[0], self.sizes)
        else:
            self.work = _plan(self.sizes, uses, self._output, device.size)
        self._reduced = tuple(f for f in range(len(self.sizes)) if f not in self._output)
        self.is_partial = not self.work.cut.isdisjoint(self._reduced)

    def _numbered(self, labels: Labels) -> Factors:
        return tuple(map(self._numbers.get, labels))

    def _use(self, x: Operand, factors: Factors) -> Use:
        shape, layout = shape_of(x), x._layout if type(x) is DistributedArray else None
        own = tuple(f if f is None or n == self.sizes[f] else None for f, n in zip(factors, shape))
        return Use(shape, own, layout, getattr(x, "itemsize", 1))

    @cached_property
    def pieces(self) -> list[Operand]:
        return [
            piece(self.device, x, _region(self.work, use.factors, use.shape)) if use.shape else x
            for x, use in zip(self._operands, self._uses)
        ]

    def corners(self) -> PerDevice[Shape]:
        """Where in the first operand each local device's piece begins."""
        region = _region(self.work, self._uses[0].factors, self._uses[0].shape)
        return PerDevice(
            [tuple(a for a, _ in box) for box in region.local_boxes(self.device)], True
        )

    def _is_replicated(self, factors: Factors, reduces: bool) -> bool:
        """A result is replicated if its op has reduced every axis that was split."""
        distributed = any(use.layout for use in self._uses)
        return not factors or (reduces and distributed and self._split.isdisjoint(factors))

    def _access(self, factors: Factors, shape: Shape, itemsize: int) -> strides.Access:
        if len(factors) < 2:
            return strides.USUAL
        orders = []
        for x, use in zip(self._operands, self._uses):
            own = use.factors
            if len(own) == len(factors):  # an axis that is needed whole stays where it was
                orders.append(order_of(x))
            else:
                kept = (own[axis] for axis in order_of(x) if own[axis] is not None)
                orders.append(tuple(factors.index(f) for f in kept if f in factors))
        return strides.in_order(shape, itemsize, strides.common_order(orders))

    def _layout(self, local: ParallelTensor, factors: Factors) -> Layout:
        lengths = getattr(local._parts[0], "shape", ())
        shape = tuple(
            n if f is None else self.sizes[f] for f, n in zip(factors, lengths, strict=True)
        )
        return _result_layout(self.work, factors, shape, self._split)

    def _without_borrowed(self, local: ParallelTensor, layout: Layout) -> ParallelTensor:
        if not self.work.has_idle:
            return local
        busy = [volume(box) > 0 for box in self.work.local_boxes(self.device)]
        return apply(kept_if, (local, PerDevice(busy, True), layout.local_shapes(self.device)))

    def partials(
        self, local: ParallelTensor, labels: Labels, reduces: bool = True
    ) -> tuple[ParallelTensor, Layout | None]:
        """All partial results of each device's box of the result, stacked; and the result's
        layout, which is None if it is replicated."""
        factors = self._numbered(labels)
        layout, count = self._layout(local, factors), self.device.size
        stack = _stacked(self.work, layout, self._reduced)
        own = self._without_borrowed(local[None], stack)
        if self._is_replicated(factors, reduces):
            return fetch(own, stack, everywhere(stack.shape, count), replicated=True), None
        if not layout.cut and layout.split:  # so that each device adds up only a part
            layout = balanced(layout.shape, min(layout.split), count)
        return fetch(own, stack, _with_all_partials(stack, layout), copy=True), layout

    def result(
        self,
        local: ParallelTensor,
        labels: Labels,
        *,
        combine: Combine | None = None,
        reduces: bool = False,
        keeps_order: bool = True,
    ) -> Any:
        """A distributed array or a replicated tensor, from what the op gave on each device.

        `labels` are its axes' factors. An op `reduces` if it has a reduced
        factor, or if it says so of an axis that it needed whole.
        """
        factors = self._numbered(labels)
        reduces = reduces or bool(self._reduced)
        replicated = self._is_replicated(factors, reduces)
        layout: Layout | None = self._layout(local, factors)
        assert layout is not None
        if (
            self.is_partial
            and replicated
            and combine is add_up
            and self._can_all_reduce(local, layout)
        ):
            return self._all_reduced(local, layout)
        if self.is_partial or replicated:
            stack, layout = self.partials(local, labels, reduces)
            with agreed(self.device):
                local = combine(stack) if combine and self.is_partial else stack[0]
            if layout is None:
                return local
        else:
            local = self._without_borrowed(fresh(local, self.pieces), layout)
        itemsize = local.dtype.itemsize
        access = self._access(factors, layout.shape, itemsize) if keeps_order else strides.USUAL
        return new_array(local, layout, access)

    def _can_all_reduce(self, local: ParallelTensor, layout: Layout) -> bool:
        return not layout.cut and local.dtype.kind in "iufc" and local.dtype.isnative

    def _all_reduced(self, local: ParallelTensor, layout: Layout) -> ParallelTensor:
        if self.work.has_idle or self.work.has_copies:
            local = apply(kept_if, (local, self.work.owners(self.device), layout.shape))
        note = f"of a distributed array of shape {self._uses[0].shape}"
        return apply(ALL_REDUCE, ([local], "sum", None, BARE.paths, note))[0]


_lift_cached = lru_cache(4096)(_lifted)


@lru_cache(4096)
def _elementwise_layout(
    shape: Shape, operands: tuple[tuple[Shape, Layout | None, int], ...], count: int
) -> Layout:
    uses = []
    for own, layout, itemsize in operands:
        axes = range(len(shape) - len(own), len(shape))
        factors = tuple(axis if n == shape[axis] else None for axis, n in zip(axes, own))
        uses.append(Use(own, factors, layout, itemsize))
    return _plan(shape, tuple(uses), tuple(range(len(shape))), count)


def elementwise_layout(
    device: BaseParallelDevice, shape: Shape, operands: Sequence[Operand]
) -> Layout:
    """The layout for a result of this shape, over which these operands broadcast."""
    facts: list[tuple[Shape, Layout | None, int]] = []
    for x in operands:
        if type(x) is DistributedArray:
            facts.append((x._layout.shape, x._layout, x.dtype.itemsize))
        elif own := shape_of(x):
            facts.append((own, None, x.dtype.itemsize))
    layouts = {layout for _, layout, _ in facts if layout}
    if len(layouts) == 1 and (only := layouts.pop()).shape == shape:
        return only
    return _elementwise_layout(shape, tuple(facts), device.size)
