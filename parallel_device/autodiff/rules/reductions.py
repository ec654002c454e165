"""Derivatives of reductions and running totals."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from parallel_device.autodiff.primitives import (
    Axes,
    Shapes,
    Value,
    count_along,
    per_device,
    shapes_of,
)
from parallel_device.autodiff.rules.movement import spread_to
from parallel_device.autodiff.rules.table import Pullbacks, composite, operand, rule, unsupported
from parallel_device.core.types import Axis


def axes_of(x: Value, axis: Axis) -> Axes:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def unreduced(value: Value, axes: Axes, keepdims: bool) -> Value:
    """A reduction's result or cotangent, with its axes back so that it broadcasts."""
    if keepdims or not value.ndim or not axes:
        return value
    return value[tuple(None if i in axes else slice(None) for i in range(max(axes) + 1))]


def _sum_back(g: Value, shapes: Shapes, axes: Axes, keepdims: bool) -> Value:
    return spread_to(unreduced(g, axes, keepdims), shapes)


def _divisor(shape: tuple[int, ...], axes: Axes) -> int:
    return count_along(shape, axes) or 1


def _mean_back(g: Value, shapes: Shapes, axes: Axes, keepdims: bool) -> Value:
    return _sum_back(g / per_device(g, _divisor, shapes, axes), shapes, axes, keepdims)


def _linear_reduction(back: Callable[..., Any]) -> Callable[..., Pullbacks]:
    def pullbacks(
        result: Value,
        a: Value,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        keepdims: bool = False,
    ) -> Pullbacks:
        return [(back, shapes_of(a), axes_of(a, axis), keepdims)]

    return pullbacks


rule("sum", linear=True)(_linear_reduction(_sum_back))
rule("mean", linear=True)(_linear_reduction(_mean_back))


@composite("sum")
def _masked_sum(
    a: Value, *args: Any, where: Value | bool = True, initial: object = None, **options: Any
) -> Value:
    if where is True and initial is None:
        return NotImplemented
    total = np.sum(np.where(where, a, 0), *args, **options)
    return total if initial is None else total + initial


def product_of_others(
    x: Value, total: Callable[[Value], Value], product: Callable[[Value], Value]
) -> Value:
    """For each element, the product of the others in its group. `total` and `product` give each
    element its group's. Zeros are kept apart, in a way that leaves second derivatives right."""
    zero = x == 0
    safe, zeros = np.where(zero, 1, x), np.where(zero, x, 0)
    other_zeros = total(zero.astype(np.int64)) - zero
    factor = np.where(other_zeros == 0, 1, np.where(other_zeros == 1, total(zeros) - zeros, 0))
    return product(safe) / safe * factor


def _prod_back(g: Value, x: Value, axes: Axes, keepdims: bool) -> Value:
    others = product_of_others(
        x, lambda v: v.sum(axes, keepdims=True), lambda v: v.prod(axes, keepdims=True)
    )
    return unreduced(g, axes, keepdims) * others


@rule("prod")
def _prod(
    result: Value,
    a: Value,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
) -> Pullbacks:
    return [(_prod_back, a, axes_of(a, axis), keepdims)]


def _extreme_back(g: Value, x: Value, result: Value, axes: Axes, keepdims: bool) -> Value:
    wins = x == unreduced(result, axes, keepdims)
    count = np.maximum(wins.sum(axes, keepdims=True), 1).astype(g.dtype)
    return np.where(wins, unreduced(g, axes, keepdims) / count, 0)


@rule("max", "min", "amax", "amin", "nanmax", "nanmin")
def _extreme(
    result: Value,
    a: Value,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: object = None,
) -> Pullbacks:
    return [(_extreme_back, a, result, axes_of(a, axis), keepdims)]


@composite("ptp")
def _ptp(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


def _freedom(shape: tuple[int, ...], axes: Axes, ddof: float) -> float:
    return max(count_along(shape, axes) - ddof, 0)


@composite("var")
def _var(
    a: Value,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float = 0,
) -> Value:
    axes, a = axes_of(a, axis), a if dtype is None else a.astype(dtype)
    deviations = a - a.mean(axes, keepdims=True)
    freedom = per_device(a, _freedom, shapes_of(a), axes, ddof or correction)
    return np.square(deviations).sum(axes, keepdims=keepdims) / freedom


def root(squares: Value) -> Value:
    """A square root whose slope at 0 is taken as 0, as suits a length."""
    zero = squares == 0
    return np.sqrt(squares + zero) * ~zero


@composite("std")
def _std(*args: Any, **options: Any) -> Value:
    return root(_var(*args, **options))


@composite("average")
def _average(a: Value, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Value:
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    a, weights = operand(a), operand(weights)
    if weights.ndim != a.ndim:
        weights = weights[(slice(None), *[None] * (a.ndim - 1 - axis % a.ndim))]
    return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


@composite("nansum")
def _nansum(a: Value, *args: Any, **options: Any) -> Value:
    return np.where(np.isnan(a), 0, a).sum(*args, **options)


@composite("nanmean")
def _nanmean(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
    count = (~np.isnan(a)).sum(axis, keepdims=keepdims).astype(a.dtype)
    return _nansum(a, axis, keepdims=keepdims) / count


def _cumsum_back(g: Value, shapes: Shapes, axis: int) -> Value:
    return np.flip(np.flip(g, axis).cumsum(axis), axis).reshape(shapes)


@rule("cumsum", linear=True)
def _cumsum(
    result: Value, a: Value, axis: Axis = None, dtype: DTypeLike | None = None
) -> Pullbacks:
    return [(_cumsum_back, shapes_of(a), axis or 0)]


@composite("trace")
def _trace(
    a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> Value:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, dtype=dtype)


def _along_first_axis(function: Callable[..., Any]) -> Callable[..., Value]:
    return lambda a, axis=0, **options: function(a, axis, **options)


composite((np.add, "reduce"))(_along_first_axis(np.sum))
composite((np.multiply, "reduce"))(_along_first_axis(np.prod))
composite((np.maximum, "reduce"))(_along_first_axis(np.max))
composite((np.minimum, "reduce"))(_along_first_axis(np.min))
composite((np.add, "accumulate"))(_along_first_axis(np.cumsum))


@composite("linalg.norm")
def _norm(x: Value, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Value:
    axes = axes_of(x, axis)
    if ord is None or ord == "fro" or (ord == 2 and len(axes) == 1):
        return root(np.square(x).sum(axes, keepdims=keepdims))
    if len(axes) == 1:
        if ord == 0:
            return (x != 0).astype(x.dtype).sum(axes, keepdims=keepdims)
        if ord in (np.inf, -np.inf):
            return (np.max if ord > 0 else np.min)(np.abs(x), axes, keepdims=keepdims)
        return (np.abs(x) ** ord).sum(axes, keepdims=keepdims) ** (1 / ord)
    if len(axes) != 2:
        raise ValueError("Improper number of dimensions to norm.")
    if ord in (1, -1, np.inf, -np.inf):
        values = np.abs(x).sum(axes[abs(ord) != 1], keepdims=True)
    elif ord in (2, -2, "nuc"):
        singular = np.linalg.svdvals(np.moveaxis(cast(np.ndarray, x), axes, (-2, -1)))
        values = np.moveaxis(singular[..., None], (-2, -1), axes)
    else:
        raise unsupported(f"linalg.norm with ord={ord!r}")
    reduce: Any = np.sum if ord == "nuc" else np.max if ord > 0 else np.min
    return reduce(values, axes, keepdims=keepdims)
