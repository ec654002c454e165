"""Derivatives of copies, reshapes, indexing and concatenation. `origins` has the rarer moves."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from collectives.core.plan import along, split_bounds
from parallel_device.autodiff import primitives
from parallel_device.autodiff.primitives import (
    Shape,
    beside,
    each,
    scatter,
    shapes_of,
    spread,
)
from parallel_device.autodiff.rules.table import (
    CONSTANT,
    Pullbacks,
    rule,
    same,
    unsupported,
)
from parallel_device.core import ops
from parallel_device.core.ops import Op
from parallel_device.spmd import sharding


def _applying(op: Op) -> Callable[..., Any]:
    return lambda g, *args: beside(g, op, g, *args)


scatter_back, spread_to, sum_back = map(_applying, (scatter, spread, primitives.sum_to))


@rule(
    *("copy", "astype", "array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray"),
    *("broadcast_to", primitives.alias, primitives.marked, primitives.spread, sharding.placed),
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


@rule(sharding.own_piece, linear=True)
def _own_piece(
    out: Any, x: Any, axis: int, count: int, ranks: Any, local_devices: Any
) -> Pullbacks:
    return [(_own_piece_back, shapes_of(x), axis, count, ranks)]


def _piece_index(axis: int, position: int, *shapes: Shape) -> Any:
    start = sum(shape[axis] for shape in shapes[:position])
    return along(axis, start, start + shapes[position][axis])


def _cut(g: Any, axis: int, shapes: list[Any]) -> list[Any]:
    return [g[each(g, _piece_index, axis, i, *shapes[: i + 1])] for i in range(len(shapes))]


@rule("concatenate", linear=True, lists=True)
def _concatenate(out: Any, arrays: Any, axis: int = 0, **options: Any) -> Pullbacks:
    return [(_cut, axis % out.ndim, [shapes_of(array) for array in arrays])]
