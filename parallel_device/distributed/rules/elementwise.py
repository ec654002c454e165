"""Ufuncs, and the functions that act on each element of operands which broadcast."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from collectives.backend import Shape
from parallel_device.core.arguments import substitute
from parallel_device.core.dispatch import apply
from parallel_device.core.numpy_ops import GETITEM, SETITEM, function_op, keys_of
from parallel_device.core.op import Op
from parallel_device.core.temporaries import can_hold_result
from parallel_device.core.tensor import ParallelTensor
from parallel_device.core.types import WEAK, Kwargs, PyTree
from parallel_device.distributed import strides
from parallel_device.distributed.agreement import agreed, is_strict
from parallel_device.distributed.array import REUSING, DistributedArray, is_linked, new_array
from parallel_device.distributed.fallback import whole
from parallel_device.distributed.layout import Layout
from parallel_device.distributed.placement import Placement, elementwise_layout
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
    ABSENT,
    Arguments,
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


def _function(
    function: Callable[..., object],
    broadcast: list[str],
    needed_whole: list[str],
    call: Call,
    *_: object,
    **__: object,
) -> Lowered:
    arguments = Arguments(call, function)
    given = {
        name: value
        for name, value in arguments.given.items()
        if value is not None and value is not ABSENT
    }
    names = [name for name in broadcast if name in given]
    others = [value for name, value in given.items() if name not in (*broadcast, *needed_whole)]
    operands = operands_of(call, [given[name] for name in names])
    if (
        operands is None
        or any(np.ndim(value) for value in others)
        or call.op.written(call.args, call.kwargs)
    ):
        return NotImplemented
    if not call.is_large(broadcast_shape(operands) or ()):
        return NotImplemented
    if any(np.ndim(given.get(name, 0)) > 1 for name in needed_whole):
        return NotImplemented
    tables = {name: whole(call, given[name]) for name in needed_whole if name in given}

    def compute(pieces: list[Operand]) -> PyTree:
        return apply(
            call.op, *arguments.with_values(tables | dict(zip(names, pieces))), call.device
        )

    return mapped(call, operands, compute, bool(needed_whole) or not all(map(is_numeric, operands)))


def declare(names: str, broadcast: str, needed_whole: str = "") -> None:
    """Functions that act on each element of the parameters `broadcast`."""
    for name in names.split():
        for function in keys_of((name,))[:1]:
            rule(name, grows=True)(
                partial(_function, function, broadcast.split(), needed_whole.split())
            )


declare("clip", "a a_min a_max min max where")
declare("round around", "a")
declare("isclose", "a b rtol atol")
declare("angle", "z")
declare("nan_to_num sinc i0 fix isposinf isneginf iscomplex isreal", "x")
declare("interp", "x", "xp fp")
declare("digitize", "x", "bins")
declare("polyval", "x", "p")


@rule("real_if_close")
def _real_if_close(call: Call, a: Operand, tol: float = 100) -> Operand:
    if a.dtype.kind != "c":
        return a
    return a.real if np.all(abs(a.imag) < (np.finfo(a.dtype).eps * tol if tol > 1 else tol)) else a


@rule(*(f"emath.{name}" for name in "sqrt log log2 log10 arccos arcsin arctanh".split()))
def _maybe_complex(call: Call, x: Operand) -> Operand:
    """The whole result is complex if any element needs that."""
    name = call.op.name
    if x.dtype.kind != "c" and np.any(abs(x) > 1 if name.startswith("arc") else x < 0):
        x = x.astype(np.complex64 if x.dtype.char in "fbBhH" else complex)
    return getattr(np, name)(x)


@rule("unravel_index")
def _unravel_index(call: Call, indices: Operand, shape: Given, order: str = "C") -> Lowered:
    if type(indices) is not DistributedArray or type(shape) is DistributedArray:
        return NotImplemented
    return mapped(call, [indices], lambda pieces: apply(call.op, (pieces[0], shape, order)))


@rule("ravel_multi_index")
def _ravel_multi_index(
    call: Call, multi_index: Given, dims: Given, *args: Given, **kwargs: Given
) -> Lowered:
    if type(dims) is DistributedArray or (operands := operands_of(call, list(multi_index))) is None:
        return NotImplemented
    return mapped(
        call, operands, lambda pieces: apply(call.op, (tuple(pieces), dims, *args), kwargs)
    )


@rule("vander")
def _vander(call: Call, x: Operand, N: int | None = None, increasing: bool = False) -> Lowered:
    if type(x) is not DistributedArray or x.ndim != 1 or N == 0:
        return NotImplemented
    placement = Placement(call.device, [(x, [0])], [0], as_it_lies=True)
    powers = call.on_pieces((placement.pieces[0], len(x) if N is None else N, increasing), {})
    return placement.result(powers, [0, None], keeps_order=False)


@rule(".conj", ".conjugate")
def _conjugate(call: Call, x: DistributedArray, out: None = None) -> Operand:
    return np.conjugate(x) if x.dtype.kind == "c" else x


@rule("where", grows=True)
def _where(call: Call, condition: object, x: object, y: object, /) -> Lowered:
    if (operands := operands_of(call, [condition, x, y])) is None:
        return NotImplemented
    return mapped(
        call,
        operands,
        lambda pieces: apply(call.op, tuple(pieces), {}, call.device),
        may_fail=False,
    )


@rule("select")
def _select(call: Call, condlist: Given, choicelist: Given, default: object = 0) -> Lowered:
    if not isinstance(condlist, list | tuple) or not isinstance(choicelist, list | tuple):
        return NotImplemented
    if (operands := operands_of(call, [*condlist, *choicelist, default])) is None:
        return NotImplemented
    count = len(condlist)
    return mapped(call, operands, lambda p: apply(call.op, (p[:count], p[count:-1], p[-1])))


@rule("choose")
def _choose(
    call: Call, a: object, choices: Given, out: None = None, mode: str = "raise"
) -> Lowered:
    if (operands := operands_of(call, [a, *choices])) is None:
        return NotImplemented
    return mapped(
        call, operands, lambda p: apply(function_op(np.choose), (p[0], p[1:]), {"mode": mode})
    )


@rule("copyto")
def _copyto(
    call: Call, dst: Operand, src: object, casting: str = "same_kind", where: object = True
) -> Lowered:
    operands = operands_of(call, [src, where])
    if (
        type(dst) is not DistributedArray
        or not operands
        or broadcast_shape([dst, *operands]) != dst.shape
    ):
        return NotImplemented
    source, mask = pieces_over(call.device, operands, dst._layout)
    return call.on_pieces(
        (dst._local, source), {"casting": casting, "where": mask}, not is_numeric(source)
    )


@rule("nan_to_num")
def _nan_to_num_in_place(
    call: Call, x: Operand, copy: bool = True, *args: Given, **kwargs: Any
) -> Lowered:
    if copy or type(x) is not DistributedArray:
        return NotImplemented
    x[...] = np.nan_to_num(x, True, *args, **kwargs)
    return x
