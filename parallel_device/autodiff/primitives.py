"""The few ops that derivative rules need and NumPy lacks.

Shapes differ between components, and in a replay even between calls, so a rule never holds one as
a tuple: it passes an `Each` to one of these.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from collectives.arrays.devices import on_gpu
from parallel_device.core.context import LAYERS
from parallel_device.core.dispatch import apply
from parallel_device.core.gpu import module_of
from parallel_device.core.ops import Op, primitive
from parallel_device.core.tensor import WEAK, ParallelTensor, PerDevice

Shape = tuple[int, ...]
_shape = operator.attrgetter("shape")
NEVER = float("inf")


def shapes_of(x: Any) -> Any:
    """A tensor's shapes as an `Each`; a host value's plain shape."""
    if type(x) is not ParallelTensor:
        return np.shape(x)
    parts, storage = x._parts, x._storage
    values = [()] * len(parts) if type(parts[0]) in WEAK else list(map(_shape, parts))
    shapes = PerDevice(values, x._varying or (storage is not None and storage.varying))
    for layer in LAYERS.get():
        layer.measured(x, shapes)
    return shapes


@primitive(opaque=True)
def derived(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def beside(like: Any, op: Op, *args: Any) -> Any:
    """The op on the device of `like`; or, if that is a plain array, on plain values."""
    if type(like) is ParallelTensor:
        return apply(op, args, device=like._device)
    return op.function(*args)


def each(like: Any, function: Callable[..., Any], *args: Any) -> Any:
    """`function` of each component's Python values."""
    return beside(like, derived, function, *args)


def count_along(shape: Shape, axes: tuple[int, ...]) -> int:
    return math.prod(shape[axis] for axis in axes)


@primitive(threaded_from=NEVER, transparent=True)
def alias(x: Any) -> Any:
    """The same value and memory, as another tensor."""
    return x.view() if type(x) is np.ndarray or on_gpu(x) else x


@primitive(no_alias=True)
def stopped(x: Any) -> Any:
    """A copy that no gradient passes through."""
    return x.copy() if hasattr(x, "flags") else x


@primitive(no_alias=True, varying=lambda x, varying: varying)
def marked(x: Any, varying: bool) -> Any:
    """A copy that is known to be varying, or replicated."""
    return x.copy() if hasattr(x, "flags") else np.asarray(x)[()]


@primitive(no_alias=True, raw=True)
def filled(shape: Shape, value: float, dtype: np.dtype, local: Any) -> Any:
    if local.gpu:
        with local.scope():
            return local.xp.full(shape, value, dtype)
    return np.full(shape, value, dtype) if shape else dtype.type(value)


def full(device: Any, shapes: Any, value: float, dtype: np.dtype) -> ParallelTensor:
    return apply(filled, (shapes, value, dtype, PerDevice(device.local_devices)), device=device)


def zeros_like(x: ParallelTensor) -> ParallelTensor:
    return full(x._device, shapes_of(x), 0, x.dtype)


_ones = functools.lru_cache(maxsize=8)(np.ones)


@primitive()
def sum_to(g: Any, shape: Shape) -> Any:
    """Undo broadcasting."""
    if g.shape == shape:
        return g
    extra = g.ndim - len(shape)
    if extra == 1 and g.shape[1:] == shape:
        if type(g) is np.ndarray and g.ndim == 2 and g.dtype.char in "fd" and len(g) <= 1 << 16:
            return _ones(len(g), g.dtype) @ g  # BLAS is several times faster than the sum
        return g.sum(0)
    padded = ((1,) * extra + shape)[max(-extra, 0) :]
    axes = tuple(axis for axis, length in enumerate(padded) if length == 1 != g.shape[axis])
    return g.sum(axes).reshape(shape)


@primitive(threaded_from=NEVER)
def spread(g: Any, shape: Shape) -> Any:
    """`g` broadcast against an array of this shape, as a view."""
    if isinstance(g, np.generic):  # np.broadcast_to takes ten times as long
        return np.ndarray(shape, g.dtype, np.array(g), 0, (0,) * len(shape))
    return module_of(g).broadcast_to(g, np.broadcast_shapes(g.shape, shape))


def is_basic(index: Any) -> bool:
    """Whether an index can't pick an element twice."""
    items = index if isinstance(index, tuple) else (index,)
    return all(
        item is None
        or item is ...
        or isinstance(item, slice | int | np.integer)
        or getattr(item, "dtype", None) == np.bool_
        or getattr(item, "ndim", None) == 0
        for item in items
    )


@primitive(no_alias=True)
def scatter(g: Any, index: Any, shape: Shape) -> Any:
    """Zeros of this shape, with `g` added at `index`: the transpose of indexing."""
    xp = module_of(g)
    total = xp.zeros(shape, g.dtype)
    if is_basic(index):
        total[index] = g
    else:
        xp.add.at(total, index, g)
    return total


@primitive(no_alias=True)
def kept_if(g: Any, keep: bool, shape: Shape) -> Any:
    """`g` where `keep`, which is per device; elsewhere zeros, in a shape of their own."""
    return g.copy() if keep else module_of(g).zeros(shape, g.dtype)
