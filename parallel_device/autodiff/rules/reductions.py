"""Derivatives of reductions and running totals."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from collectives.backend import Array
from parallel_device.autodiff.primitives import (
    Axes,
    Shapes,
    Value,
    accumulator,
    apply_like,
    count_along,
    per_device,
    shapes_of,
)
from parallel_device.autodiff.rules.movement import spread_to
from parallel_device.autodiff.rules.table import (
    CONSTANT,
    Pullbacks,
    composite,
    operand,
    rule,
    unsupported,
    widened,
)
from parallel_device.core.dispatch import apply
from parallel_device.core.op import primitive
from parallel_device.core.primitives import stopped
from parallel_device.core.tensor import ParallelTensor
from parallel_device.core.types import Axis, PyTree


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
    if x.dtype.itemsize < 8:  # a product may leave float32's range where those of the others don't
        x = x.astype(np.float64)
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
def _ptp(a: Value, axis: Axis = None, out: None = None, keepdims: bool = False) -> Value:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


def _freedom(shape: tuple[int, ...], axes: Axes, ddof: float) -> float:
    return max(count_along(shape, axes) - ddof, 0)


@composite("var")
@widened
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
    axes, a = axes_of(a, axis), a if dtype is None else a.astype(accumulator(np.dtype(dtype)))
    deviations = a - a.mean(axes, keepdims=True)
    freedom = per_device(a, _freedom, shapes_of(a), axes, ddof or correction)
    return np.square(deviations).sum(axes, keepdims=keepdims) / freedom


def root(squares: Value) -> Value:
    """A square root whose slope at 0 is taken as 0, as suits a length."""
    zero = squares == 0
    return np.sqrt(squares + zero) * ~zero


@composite("std")
@widened
def _std(
    a: Value, axis: Axis = None, dtype: DTypeLike | None = None, *args: Any, **options: Any
) -> Value:
    return root(_var(a, axis, dtype, *args, **options))


def _constant(x: Value) -> Any:
    return apply(stopped, (x,)) if type(x) is ParallelTensor else x


@composite("average")
def _average(
    a: Value,
    axis: Axis = None,
    weights: Value | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> PyTree:
    a = operand(a)
    axes = axes_of(a, axis)
    if weights is None:
        mean = np.mean(a, axes, keepdims=keepdims)
        total = np.ones_like(mean) * per_device(a, count_along, shapes_of(a), axes)
        return (mean, total) if returned else mean
    weights = operand(weights)
    # For NumPy's own dtype, and its complaints about the weights' shape or a zero sum.
    mean, total = np.average(_constant(a), axis, _constant(weights), True, keepdims=keepdims)  # type: ignore[call-overload]
    if weights.ndim != a.ndim or (axes != tuple(sorted(axes)) and weights.shape != a.shape):
        # They lie along `axis`, in its order.
        spots = tuple(slice(None) if i in axes else None for i in range(a.ndim))
        weights = np.transpose(weights, np.argsort(axes).tolist())[spots]
    weights = weights.astype(accumulator(mean.dtype))
    sums = weights.sum(axes, keepdims=keepdims)
    result = ((a * weights).sum(axes, keepdims=keepdims) / sums).astype(mean.dtype, copy=False)
    return (result, (sums + np.zeros_like(total)).astype(total.dtype)) if returned else result


@composite("nansum")
def _nansum(a: Value, *args: Any, **options: Any) -> Value:
    return np.where(np.isnan(a), 0, a).sum(*args, **options)


@composite("nanmean")
@widened
def _nanmean(
    a: Value,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
) -> Value:
    a = a if dtype is None else a.astype(accumulator(np.dtype(dtype)))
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


@primitive(no_alias=True)
def _largest(x: Array, axes: Axes) -> Array:
    """The largest magnitude along these axes, or 0 if they are empty."""
    return abs(x).max(axes, keepdims=True) if x.size else x.sum(axes, keepdims=True)


rule(_largest)(lambda out, x, axes: [CONSTANT])


def _p_norm_back(g: Value, x: Value, p: float, axes: Axes, keepdims: bool) -> Value:
    """The slope doesn't change with the scale of x, so take one at which no power overflows or
    vanishes. At the origin it is 0."""
    x = x.astype(accumulator(x.dtype), copy=False)
    largest = apply_like(x, _largest, x, axes)
    zero = largest == 0
    x = x / (largest + zero)
    total = (np.abs(x) ** p if p != 2 else x * x).sum(axes, keepdims=True) + zero
    slopes = x if p == 2 else np.sign(x) if p == 1 else np.sign(x) * np.abs(x) ** (p - 1)
    return unreduced(g, axes, keepdims) * slopes / total ** (1 - 1 / p)


@rule("linalg.norm")
def _p_norm(
    out: Value, x: Value, ord: float | str | None = None, axis: Axis = None, keepdims: bool = False
) -> Pullbacks:
    p = 2 if ord is None or isinstance(ord, str) else ord
    return [(_p_norm_back, x, p, axes_of(x, axis), keepdims)]


@composite("linalg.norm")
@widened
def _norm(x: Value, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Value:
    axes = axes_of(x, axis)
    if ord is None or ord == "fro" or (len(axes) == 1 and ord != np.inf and ord >= 1):
        return NotImplemented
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
