"""Derivatives of ops that only move elements.

The common ones have direct rules. The others share one: run the op on an array of its input's
positions to see where each element came from, and add each cotangent back to that place.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives.plan import along, split_bounds
from parallel_device import ops, placing
from parallel_device.autodiff import primitives
from parallel_device.autodiff.primitives import (
    Shape,
    beside,
    each,
    is_basic,
    scatter,
    shapes_of,
    spread,
)
from parallel_device.autodiff.rules.table import (
    CONSTANT,
    RULES,
    Pullback,
    Rule,
    composite,
    keys_of,
    operand,
    rule,
    same,
    unsupported,
)
from parallel_device.ops import Op, primitive
from parallel_device.tensor import ParallelTensor, tensors_in

Pullbacks = list[Pullback | None]


def _applying(op: Op) -> Callable[..., Any]:
    return lambda g, *args: beside(g, op, g, *args)


scatter_back, spread_to, sum_back = map(_applying, (scatter, spread, primitives.sum_to))


@rule(
    *("copy", "astype", "array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray"),
    *("broadcast_to", primitives.alias, primitives.marked, primitives.spread, placing.placed),
    linear=True,
)
def _identity(out: Any, x: Any, *_: Any, **options: Any) -> Pullbacks:
    return [(same,)]


@rule(primitives.sum_to, linear=True)
def _sum_to(out: Any, g: Any, shape: Any) -> Pullbacks:
    return [(spread_to, shapes_of(g))]


@rule(primitives.kept_if, linear=True)
def _kept_if(out: Any, g: Any, keep: Any, shape: Any) -> Pullbacks:
    return [(_applying(primitives.kept_if), keep, shapes_of(g))]


@rule("full_like", "full")
def _full(out: Any, like: Any, value: Any, *_: Any, **options: Any) -> Pullbacks:
    return [CONSTANT, (same,)]


def _reshape_back(g: Any, shapes: Any, order: str) -> Any:
    return g.reshape(shapes, order=order)


@rule("reshape", "ravel", "flatten", "squeeze", "expand_dims", linear=True)
def _reshape(out: Any, x: Any, *args: Any, order: str = "C", **options: Any) -> Pullbacks:
    order = next((arg for arg in args if isinstance(arg, str)), order).upper()
    if order not in "CF":
        raise unsupported(f"order={order!r}, which depends on the memory layout")
    return [(_reshape_back, shapes_of(x), order)]


@rule("transpose", linear=True)
def _transpose(out: Any, x: Any, *order: Any, axes: Any = None) -> Pullbacks:
    if order:
        axes = order[0] if len(order) == 1 and not isinstance(order[0], int) else order
    if axes is None:
        return [(operator.attrgetter("T"),)]
    return [(np.transpose, tuple(np.argsort([axis % x.ndim for axis in axes]).tolist()))]


@rule("matrix_transpose", "linalg.matrix_transpose", linear=True)
def _matrix_transpose(out: Any, x: Any) -> Pullbacks:
    return [(np.matrix_transpose,)]


@rule("swapaxes", linear=True)
def _swapaxes(out: Any, x: Any, axis1: int, axis2: int) -> Pullbacks:
    return [(np.swapaxes, axis1, axis2)]


@rule("moveaxis", linear=True)
def _moveaxis(out: Any, x: Any, source: Any, destination: Any) -> Pullbacks:
    return [(np.moveaxis, destination, source)]


@rule(ops.GETITEM, linear=True)
def _getitem(out: Any, x: Any, index: Any) -> Pullbacks:
    return [(scatter_back, index, shapes_of(x))]


@rule(scatter, linear=True)
def _scatter(out: Any, g: Any, index: Any, shape: Any) -> Pullbacks:
    return [(operator.getitem, index)]


def _own_index(shape: Shape, axis: int, count: int, rank: int) -> Any:
    return along(axis, *split_bounds(shape[axis], count, rank))


def _own_piece_back(g: Any, shapes: Any, axis: int, count: int, ranks: Any) -> Any:
    return scatter_back(g, each(g, _own_index, shapes, axis, count, ranks), shapes)


@rule(placing.own_piece, linear=True)
def _own_piece(out: Any, x: Any, axis: int, count: int, ranks: Any, places: Any) -> Pullbacks:
    return [(_own_piece_back, shapes_of(x), axis, count, ranks)]


def _piece_index(axis: int, position: int, *shapes: Shape) -> Any:
    start = sum(shape[axis] for shape in shapes[:position])
    return along(axis, start, start + shapes[position][axis])


def _cut(g: Any, axis: int, shapes: list[Any]) -> list[Any]:
    return [g[each(g, _piece_index, axis, i, *shapes[: i + 1])] for i in range(len(shapes))]


@rule("concatenate", linear=True, lists=True)
def _concatenate(out: Any, arrays: Any, axis: int = 0, **options: Any) -> Pullbacks:
    return [(_cut, axis % out.ndim, [shapes_of(array) for array in arrays])]


@composite("concatenate")
def _flat_concatenate(arrays: Any, axis: int | None = 0, **options: Any) -> Any:
    if axis is None:
        return np.concatenate([np.ravel(_as_tensor(array)) for array in arrays], **options)
    if type(arrays) is ParallelTensor:
        return np.concatenate(list(arrays), axis, **options)
    return NotImplemented


def _as_tensor(value: Any) -> Any:
    """A nested list that holds tensors, as one."""
    if isinstance(value, list | tuple) and tensors_in(value):
        return np.stack([_as_tensor(item) for item in value])
    return operand(value)


@composite("array", "asarray", "asanyarray")
def _array(value: Any, dtype: Any = None, *, ndmin: int = 0, **options: Any) -> Any:
    if type(value) is ParallelTensor:
        return NotImplemented
    stacked = _at_least(_as_tensor(value), ndmin)
    return stacked if dtype is None else stacked.astype(dtype)


def _at_least(x: Any, ndim: int) -> Any:
    x = x if hasattr(x, "ndim") else np.asarray(x)
    return x[(None,) * (ndim - x.ndim)] if x.ndim < ndim else x


def _as_3d(x: Any) -> Any:
    return x if np.ndim(x) >= 3 else _at_least(x, 2)[..., None]


def _each_or_one(change: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *xs: change(xs[0]) if len(xs) == 1 else tuple(map(change, xs))


def _joining(prepare: Callable[[Any], Any], axis: int) -> Callable[..., Any]:
    def join(arrays: Any, **options: Any) -> Any:
        pieces = [prepare(_as_tensor(array)) for array in arrays]
        return np.concatenate(pieces, min(axis, pieces[0].ndim - 1), **options)

    return join


composite("atleast_1d")(_each_or_one(lambda x: _at_least(x, 1)))
composite("atleast_2d")(_each_or_one(lambda x: _at_least(x, 2)))
composite("atleast_3d")(_each_or_one(_as_3d))
composite("hstack")(_joining(lambda x: _at_least(x, 1), 1))
composite("vstack")(_joining(lambda x: _at_least(x, 2), 0))
composite("dstack")(_joining(_as_3d, 2))
composite("column_stack")(_joining(lambda x: x if np.ndim(x) > 1 else _at_least(x, 2).T, 1))


@composite("stack")
def _stack(arrays: Any, axis: int = 0, **options: Any) -> Any:
    return np.concatenate([np.expand_dims(_as_tensor(a), axis) for a in arrays], axis, **options)


@composite("append")
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return np.concatenate([arr, values], axis)


@composite("block")
def _block(arrays: Any) -> Any:
    def depth(item: Any) -> int:
        return 1 + depth(item[0]) if isinstance(item, list) else 0

    def ndim(item: Any) -> int:
        return max(map(ndim, item)) if isinstance(item, list) else np.ndim(item)

    def build(item: Any) -> Any:
        if not isinstance(item, list):
            return _at_least(item, max(ndim(arrays), depth(arrays)))
        return np.concatenate([build(inner) for inner in item], -depth(item))

    return build(arrays)


@composite("sort")
def _sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    if axis is None:
        a, axis = a.ravel(), 0
    return np.take_along_axis(a, np.argsort(a, axis, kind="stable"), axis)


@composite("diff")
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    lead = (slice(None),) * (axis % a.ndim)
    for _ in range(n):
        a = a[(*lead, slice(1, None))] - a[(*lead, slice(-1))]
    return a


@primitive(fresh=True, on_host=True)
def origins(
    function: Callable[..., Any], args: Any, kwargs: Any, data: Sequence[int], traced: int
) -> Any:
    """For each element of the op's results, its flat position in argument `traced`, or -1.
    The arguments at the positions `data` are given by their shapes."""
    stand_ins = list(args)
    for position in data:
        count = math.prod(args[position])
        values = np.arange(1, count + 1) if position == traced else np.zeros(count, np.intp)
        stand_ins[position] = values.reshape(args[position])
    results = function(*stand_ins, **kwargs)
    return [
        np.asarray(r - 1) for r in (results if isinstance(results, list | tuple) else [results])
    ]


def _with_spare(shape: Shape) -> Shape:
    return (math.prod(shape) + 1,)


def _move_back(g: Any, function: Any, args: Any, kwargs: Any, data: Any, traced: int) -> Any:
    cotangents = g if isinstance(g, list) else [g]
    some = next(cotangent for cotangent in cotangents if cotangent is not None)
    maps = beside(some, origins, function, args, kwargs, data, traced)
    flat = each(some, _with_spare, args[traced])  # the last place takes what came from elsewhere
    total, *others = (scatter_back(c, m, flat) for c, m in zip(cotangents, maps) if c is not None)
    return sum(others, total)[:-1].reshape(args[traced])


def moving(function: Any, data: tuple[int, ...], args: Any, kwargs: Any) -> Pullbacks:
    """The pullbacks of a call whose arguments at the positions `data` are moved."""
    data = tuple(position for position in data if position < len(args))
    shaped = tuple(shapes_of(arg) if i in data else arg for i, arg in enumerate(args))
    return [
        (_move_back, function, shaped, kwargs, data, i) if i in data else None
        for i in range(len(args))
    ]


def _moving_rule(function: Any, data: tuple[int, ...]) -> Rule:
    return Rule(lambda out, *args, **kwargs: moving(function, data, args, kwargs), data == (0,))


MOVERS = {
    (
        0,
    ): "tile repeat roll rollaxis flip fliplr flipud rot90 diag diagflat diagonal tril triu take "
    "take_along_axis compress delete split array_split hsplit vsplit dsplit unstack "
    "linalg.diagonal",
    (0, 2): "insert",
}
for _data, _names in MOVERS.items():
    for _key in keys_of(tuple(_names.split())):
        RULES[_key] = _moving_rule(_key, _data)
RULES[np.compress] = _moving_rule(np.compress, (1,))
for _key in (np.resize, np.lib.stride_tricks.sliding_window_view):
    RULES[_key] = _moving_rule(_key, (0,))


@rule("pad")
def _pad(out: Any, array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Pullbacks:
    moves = mode in ("constant", "edge", "wrap", "reflect", "symmetric")
    if not moves or options.get("reflect_type", "even") != "even":
        raise unsupported(f"pad with mode {mode!r} and {options or 'its defaults'}")
    return moving(np.pad, (0,), (array, pad_width, mode), {})


def _blank(g: Any, index: Any) -> Any:
    g = g.copy()
    g[index] = 0
    return g


def _after(write: Callable[..., Any]) -> Callable[..., Any]:
    """A function that writes its first argument, as one that returns it."""

    def returning(target: Any, *args: Any, **kwargs: Any) -> Any:
        write(target, *args, **kwargs)
        return target

    return returning


@rule(ops.SETITEM)
def _setitem(out: Any, target: Any, index: Any, value: Any) -> Pullbacks:
    if is_basic(index):
        return [(_blank, index), None, (operator.getitem, index)]
    return moving(_after(operator.setitem), (0, 2), (target, index, value), {})  # the last one wins


# The ops that move their argument at this position into their first.
WRITERS = {"copyto": 1, ".fill": 1, "fill_diagonal": 1}
WRITERS |= dict.fromkeys(("put", ".put", "putmask", "place", "put_along_axis", "flat"), 2)


def writer_rule(op: Op) -> Rule | None:
    if op is ops.SETITEM:
        return RULES[op.key]
    if op.key in ((np.add, "at"), (np.subtract, "at")):
        take = operator.getitem if op.key[0] is np.add else lambda g, index: -g[index]
        return Rule(lambda out, target, index, value: [(same,), None, (take, index)])
    return _moving_rule(_after(op.function), (0, WRITERS[op.name])) if op.name in WRITERS else None
