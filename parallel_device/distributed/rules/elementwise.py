"""Ufuncs, and `mapped`, which runs any elementwise op on the pieces."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives.backend import Shape
from parallel_device.core.arguments import substitute
from parallel_device.core.dispatch import apply
from parallel_device.core.numpy_ops import GETITEM, SETITEM, function_op
from parallel_device.core.op import Op
from parallel_device.core.temporaries import can_hold_result
from parallel_device.core.tensor import ParallelTensor
from parallel_device.core.types import WEAK, Kwargs, PyTree
from parallel_device.distributed import strides
from parallel_device.distributed.agreement import agreed, is_strict
from parallel_device.distributed.array import REUSING, DistributedArray, is_linked, new_array
from parallel_device.distributed.layout import Layout
from parallel_device.distributed.placement import elementwise_layout
from parallel_device.distributed.redistribute import (
    Operand,
    Patchwork,
    blank,
    can_travel,
    fresh,
    index_of,
    is_numeric,
    order_of,
    patchwork_for,
    pieces_over,
    shape_of,
)
from parallel_device.distributed.strides import USUAL, Order
from parallel_device.distributed.table import (
    Call,
    Every,
    Given,
    Lowered,
    rule,
)

_ALWAYS_SUCCEED = frozenset(x for x in vars(np).values() if isinstance(x, np.ufunc)) - {np.power}


def may_fail_on_values(op: Op, args: Sequence[Operand]) -> bool:
    """Whether a ufunc could raise on some elements only, floating-point errors aside."""
    if op.ufunc is not np.power:
        return op.ufunc not in _ALWAYS_SUCCEED
    exponent = args[1]  # an integer to a negative power is an error
    if type(exponent) in WEAK:
        return type(exponent) is int and exponent < 0
    return exponent.dtype.kind == "i"


def operands_of(call: Call, values: Sequence[object]) -> list[Operand] | None:
    """None if one of them can't be cut in pieces. Scalars stay as they are."""
    operands = [call.operand(value) for value in values]
    if not all(type(x) in WEAK or can_travel(x.dtype) for x in operands):
        return None
    return [x if shape_of(x) or type(x) is ParallelTensor else v for x, v in zip(operands, values)]


def broadcast_shape(operands: Sequence[Operand]) -> Shape | None:
    """None if they don't broadcast."""
    if len(shapes := {*map(shape_of, operands)} - {()}) <= 1:
        return next(iter(shapes), ())
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def _result_order(shape: Shape, operands: Sequence[Operand]) -> Order:
    if len(shape) < 2 or all(
        x._access.row_major if type(x) is DistributedArray else len(shape_of(x)) < 2
        for x in operands
    ):
        return ()
    extra = [len(shape) - len(shape_of(x)) for x in operands]
    return strides.common_order(
        [tuple(a + n for a in order_of(x)) for x, n in zip(operands, extra)]
    )


def mapped(
    call: Call,
    operands: Sequence[Operand],
    compute: Callable[[list[Operand]], PyTree],
    may_fail: bool = True,
    order: Order | None = None,
) -> Lowered:
    """`compute` of each device's pieces, as distributed arrays."""
    if (shape := broadcast_shape(operands)) is None:
        return call.refused()
    if not call.is_large(shape):
        return NotImplemented
    layout = elementwise_layout(call.device, shape, operands)
    pieces = pieces_over(call.device, operands, layout)
    with agreed(call.device, may_fail):
        results = compute(pieces)
    order = _result_order(shape, operands) if order is None else order

    def wrapped(local: ParallelTensor) -> DistributedArray:
        return new_array(
            fresh(local, pieces), layout, strides.in_order(shape, local.itemsize, order)
        )

    if type(results) is ParallelTensor:
        return wrapped(results) if can_travel(results.dtype) else NotImplemented
    return (
        substitute(results, wrapped)
        if all(can_travel(x.dtype) for x in results)
        else NotImplemented
    )


def _patched(
    call: Call,
    inputs: list[Operand],
    layout: Layout,
    patches: Patchwork,
    out: DistributedArray | None,
    options: Kwargs,
) -> DistributedArray:
    """The edges come first: `out` may overlap an operand."""
    device, op = call.device, function_op(call.ufunc)
    arrivals = [pieces_over(device, inputs, region) for region in patches.edges]
    edges = [apply(op, tuple(pieces), options) for pieces in arrivals]
    if out is None:
        out = blank(device, layout, edges[0].dtype, _result_order(layout.shape, inputs))
    interior = apply(GETITEM, (out._local, index_of(out, patches.interior)))
    apply(op, tuple(pieces_over(device, inputs, patches.interior)), {**options, "out": interior})
    for region, edge in zip(patches.edges, edges):
        apply(SETITEM, (out._local, index_of(out, region), edge))
    return out


def _write(
    call: Call,
    operands: list[Operand],
    outs: Sequence[DistributedArray],
    options: Kwargs,
    may_fail: bool,
) -> None:
    """The last operand is `where`."""
    *pieces, where = pieces_over(call.device, operands, outs[0]._layout)
    named = options if where is True else {**options, "where": where}

    def run(targets: list[ParallelTensor]) -> None:
        if call.op.pure:
            apply(call.op, (targets[0], *pieces[1:]))
        else:
            apply(call.op, tuple(pieces), {**named, "out": tuple(targets)})

    targets = [out._local for out in outs]
    with agreed(call.device, may_fail):
        if call.device.count == 1 or not is_strict():
            return run(targets)
        try:  # NumPy writes everything before it raises, and so must every component
            run([target.copy() for target in targets])
        finally:
            with np.errstate(all="ignore"):
                run(targets)


@rule(Every.ELEMENTWISE, grows=True)
def _ufunc(
    call: Call,
    *args: Given,
    out: Any = None,
    where: object = True,
    order: str = "K",
    **options: Any,
) -> Lowered:
    op, ufunc = call.op, call.op.ufunc
    assert ufunc is not None
    given = args[:1] if op.pure else args[ufunc.nin :] or (out if type(out) is tuple else (out,))
    outs = [each for each in given if each is not None]
    operands = operands_of(call, [*args[: ufunc.nin], where])
    if op.calls_back or operands is None or len(args) < ufunc.nin or order not in ("K", "C"):
        return NotImplemented
    inputs = operands[:-1]
    if (shape := broadcast_shape([*operands, *outs])) is None:
        return call.refused() if not outs else _misfit(call)
    if not call.is_large(shape):
        return NotImplemented
    if outs:
        if len(outs) < ufunc.nout or any(
            type(x) is not DistributedArray or x._layout is not outs[0]._layout for x in outs
        ):
            return NotImplemented
        if shape != outs[0].shape:
            return _misfit(call)
    layout = outs[0]._layout if outs else elementwise_layout(call.device, shape, operands)
    may_fail = may_fail_on_values(op, inputs)
    plain = op.elementwise and where is True and order == "K" and not may_fail
    if (
        plain
        and (patches := patchwork_for(layout, inputs))
        and all(map(is_numeric, inputs))
        and not is_strict()
    ):
        return _patched(call, inputs, layout, patches, outs[0] if outs else None, options)
    if outs:
        _write(call, operands, outs, options, may_fail)
        return outs[0] if len(outs) == 1 else tuple(outs)

    def compute(pieces: list[Operand]) -> PyTree:
        named = options if where is True else {**options, "where": pieces[-1], "out": None}
        return apply(op, tuple(pieces[:-1]), named, call.device)

    return mapped(call, operands, compute, may_fail, () if order == "C" else None)


def _misfit(call: Call) -> Lowered:
    """NumPy's error for a result that doesn't fit `out`."""
    if call.op.pure is None:
        return call.refused()
    out = {"out": call.args[0]}
    return call._replace(op=function_op(call.ufunc), kwargs=out).refused()


@rule(REUSING)
def _reusing(call: Call, op: Op, position: int, *args: Given) -> Lowered:
    """Whether a temporary is reused may differ between processes, so nothing else depends on it."""
    spare, other, device = args[position], args[1 - position], call.device
    if (
        not is_numeric(other)
        or is_strict()
        or is_linked(spare)
        or sys.getrefcount(spare._local) > 2
    ):
        return device.apply(op, args)
    weak = type(other) is ParallelTensor and type(other._parts[0]) in WEAK
    like = other._parts[0] if weak else other if type(other) in WEAK else np.zeros((), other.dtype)
    if (
        spare._access is not USUAL
        or broadcast_shape(args) != spare.shape
        or elementwise_layout(device, spare.shape, args) is not spare._layout
        or not can_hold_result(spare._local, op, [like] * device.count, position)
    ):
        return device.apply(op, args)
    out = new_array(spare._local, spare._layout)
    del spare._local  # so that a name which nothing could see fails, and isn't silently changed
    args = (other, out) if position else (out, other)
    return _ufunc(Call(function_op(op.ufunc), device, args, {"out": out}, 0), *args, out=out)  # type: ignore[arg-type]


@rule(Every.OUTER, grows=True)
def _outer(call: Call, a: object, b: object, /, **options: Given) -> Lowered:
    left, right = call.operand(a), call.operand(b)
    if "where" in options or not (shape_of(left) and shape_of(right)):
        return NotImplemented
    args = (left[(..., *[None] * right.ndim)], right)
    return _ufunc(
        Call(function_op(call.ufunc), call.device, args, options, call.large_from), *args, **options
    )
