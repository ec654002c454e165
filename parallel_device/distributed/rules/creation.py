"""New arrays, of which each device makes only its own piece, with NumPy's bits."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from collectives.backend import Array, Device, Shape
from parallel_device.core.context import CURRENT, setting
from parallel_device.core.dispatch import apply
from parallel_device.core.numpy_ops import function_op
from parallel_device.core.op import primitive
from parallel_device.core.state import PerDevice
from parallel_device.core.tensor import ParallelTensor
from parallel_device.distributed import strides
from parallel_device.distributed.array import DistributedArray, new_array, stand_in
from parallel_device.distributed.boxes import Interval
from parallel_device.distributed.layout import Layout, default_layout, layout_of
from parallel_device.distributed.redistribute import Operand, blank, can_travel, shape_of
from parallel_device.distributed.rules.conversions import order_for
from parallel_device.distributed.rules.diagonals import set_diagonal
from parallel_device.distributed.rules.indexing import is_integer
from parallel_device.distributed.strides import Order
from parallel_device.distributed.table import Call, Given, Lowered, rule

_ZEROS = function_op(np.zeros)


def large_shape(call: Call, given: object) -> Shape | None:
    """A shape argument as ints, if an array of it is to be distributed. One that comes from
    tensors is read only then, so that a trace isn't tied to a small one."""
    items = given if isinstance(given, tuple | list) else (given,)
    if not all(map(is_integer, items)):
        return None
    shape = tuple(int(stand_in(item)) for item in items)
    return tuple(map(operator.index, items)) if call.is_large(shape) and min(shape) > 0 else None


def _suits(dtype: DTypeLike | None) -> bool:
    return can_travel(own := np.dtype(dtype)) and not own.shape


def zeros(
    call: Call, layout: Layout, dtype: DTypeLike | None, order: Order = ()
) -> DistributedArray:
    letter = {"order": "F"} if order and order == tuple(sorted(order, reverse=True)) else {}
    local = apply(_ZEROS, (layout.local_shapes(call.device), np.dtype(dtype)), letter, call.device)
    return new_array(local, layout, strides.in_order(layout.shape, local.itemsize, order))


def _filled(
    call: Call, layout: Layout, dtype: DTypeLike | None, order: Order, value: object
) -> DistributedArray:
    result = zeros(call, layout, dtype, order)
    if call.op.name.startswith(("ones", "full")):
        np.copyto(result, call.operand(value), casting="unsafe")  # type: ignore[arg-type]
    return result


def _fortran(shape: Shape, order: str) -> Order:
    return tuple(range(len(shape)))[::-1] if np.empty((2, 2), order=order).flags.fnc else ()


@rule("zeros", "ones", "empty", grows=True)
def _zeros(
    call: Call,
    shape: object,
    dtype: DTypeLike | None = None,
    order: str = "C",
    *,
    device: object = None,
) -> Lowered:
    if not (own := large_shape(call, shape)) or not _suits(dtype):
        return NotImplemented
    return _filled(call, default_layout(own, call.device.size), dtype, _fortran(own, order), 1)


@rule("full", grows=True)
def _full(
    call: Call,
    shape: object,
    fill_value: object,
    dtype: DTypeLike | None = None,
    order: str = "C",
    *,
    device: object = None,
) -> Lowered:
    if not (own := large_shape(call, shape)):
        return NotImplemented
    if not _suits(
        dtype := np.result_type(stand_in(call.operand(fill_value))) if dtype is None else dtype
    ):
        return NotImplemented
    return _filled(
        call, default_layout(own, call.device.size), dtype, _fortran(own, order), fill_value
    )


def _like(
    call: Call, a: object, value: object, dtype: DTypeLike | None, order: str, shape: object
) -> Lowered:
    model = call.operand(a)
    own = large_shape(call, shape_of(model) if shape is None else shape)
    if (
        not own
        or not shape_of(model)
        or not _suits(dtype := model.dtype if dtype is None else dtype)
    ):
        return NotImplemented
    same = type(model) is DistributedArray and own == model.shape and not model._layout.has_idle
    layout = model._layout if same else default_layout(own, call.device.size)
    return _filled(
        call, layout, dtype, order_for(model, order) if len(own) == model.ndim else (), value
    )


@rule("zeros_like", "ones_like", "empty_like", grows=True)
def _zeros_like(
    call: Call,
    a: object,
    /,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: object = None,
    *,
    device: object = None,
) -> Lowered:
    return _like(call, a, 1, dtype, order, shape)


@rule("full_like", grows=True)
def _full_like(
    call: Call,
    a: object,
    fill_value: object,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: object = None,
    *,
    device: object = None,
) -> Lowered:
    return _like(call, a, fill_value, dtype, order, shape)


@primitive(no_alias=True, raw=True, varying=lambda *_: True)
def _counted(own: Interval, dtype: np.dtype, local: Device) -> Array:
    with local.scope():
        # NumPy counts in floats by adding, and they lose whole numbers sooner than the result does.
        exact = np.dtype(np.int64) if dtype.kind in "biu" else np.dtype(np.float64)
        return local.xp.arange(*own, dtype=exact).astype(dtype, copy=False)


def positions(call: Call, layout: Layout, dtype: DTypeLike = np.intp) -> DistributedArray:
    """0, 1, 2, ... in a layout of one axis."""
    own = PerDevice([box[0] for box in layout.local_boxes(call.device)], varying=True)
    local = apply(
        _counted, (own, np.dtype(dtype), PerDevice(call.device.local_devices)), device=call.device
    )
    return new_array(local, layout)


def _is_real(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating)


def _number(value: Given) -> Lowered:
    return np.asarray(value)[()] if type(value) is ParallelTensor else value


@rule("arange", grows=True)
def _arange(
    call: Call,
    start: Given = 0,
    stop: Given = None,
    step: Given = 1,
    dtype: DTypeLike | None = None,
    *,
    device: object = None,
) -> Lowered:
    """Element i is the first plus i times the gap to the second, in the result's dtype."""
    given = (0, start, step) if stop is None else (start, stop, step)
    if not all(map(_is_real, given)):
        return NotImplemented
    start, stop, step = map(stand_in, given)
    with np.errstate(all="ignore"):
        length = float(stop - start) / float(step) if step else math.nan
    if not math.isfinite(length) or not call.is_large((math.ceil(length),)):
        return NotImplemented
    start, stop, step = map(_number, given)
    own = np.arange(start * 0, stop * 0, step, dtype).dtype
    if own.char not in "bBhHiIlLqQfd" or not own.isnative:
        return NotImplemented
    count = math.ceil((stop - start) / step)
    firsts = np.array([start, start + step][:count], own)
    result = positions(call, default_layout((count,), call.device.size), own)
    if count > 1 and (gap := (firsts[1:] - firsts[:1])[0]) != 1:
        result *= gap
    if start:
        result += firsts[0]
    if own.kind == "f":
        result[:2] = firsts
    return result


@rule("linspace", grows=True)
def _linspace(
    call: Call,
    start: Given,
    stop: Given,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: object = None,
) -> Lowered:
    if (
        not (_is_real(start) and _is_real(stop) and (shape := large_shape(call, num)))
        or num < 2
        or axis
    ):
        return NotImplemented
    own = np.linspace(stand_in(start), stand_in(stop), 0).dtype
    start, stop, gaps = _number(start), _number(stop), shape[0] - bool(endpoint)
    result, span = (
        positions(call, default_layout(shape, call.device.size), own),
        np.subtract(stop, start, dtype=own),
    )
    if step := span / gaps:
        result *= step
    else:  # it has underflowed
        result /= gaps
        result *= span
    result += start
    if endpoint:
        result[-1:] = stop
    if dtype is not None:
        result = (np.floor(result) if np.dtype(dtype).kind in "iu" else result).astype(
            dtype, copy=False
        )
    return (result, step) if retstep else result


@rule("logspace", grows=True)
def _logspace(
    call: Call,
    start: Given,
    stop: Given,
    num: int = 50,
    endpoint: bool = True,
    base: Given = 10.0,
    dtype: DTypeLike | None = None,
) -> Lowered:
    if (
        not _is_real(base)
        or (powers := _linspace(call, start, stop, num, endpoint)) is NotImplemented
    ):
        return NotImplemented
    return np.power(base, powers) if dtype is None else np.power(base, powers).astype(dtype)


@rule("eye", grows=True)
def _eye(
    call: Call,
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike = float,
    order: str = "C",
    *,
    device: object = None,
) -> Lowered:
    if not (shape := large_shape(call, (N, N if M is None else M))) or not _suits(dtype):
        return NotImplemented
    result = zeros(call, default_layout(shape, call.device.size), dtype, _fortran(shape, order))
    set_diagonal(result, 1, operator.index(k))
    return result


@rule("identity", grows=True)
def _identity(call: Call, n: int, dtype: DTypeLike | None = None) -> Lowered:
    return _eye(call, n, dtype=np.dtype(dtype))


@rule("tri", grows=True)
def _tri(call: Call, N: int, M: int | None = None, k: int = 0, dtype: DTypeLike = float) -> Lowered:
    if not (shape := large_shape(call, (N, N if M is None else M))) or not _suits(dtype):
        return NotImplemented
    ones = zeros(call, default_layout(shape, call.device.size), bool)
    ones[...] = True
    return np.tril(ones, k).astype(dtype, copy=False)


@rule("diag", "diagflat", grows=True)
def _diag(call: Call, v: object, k: int = 0) -> Lowered:
    x = call.operand(v)
    if call.op.name == "diag" and len(shape_of(x)) != 1:
        return x.diagonal(k) if type(x) is DistributedArray and x.ndim == 2 else NotImplemented
    if (
        not shape_of(x)
        or not (shape := large_shape(call, (x.size + abs(k),) * 2))
        or not _suits(x.dtype)
    ):
        return NotImplemented
    result = zeros(call, default_layout(shape, call.device.size), x.dtype)
    set_diagonal(result, x.ravel(), operator.index(k))
    return result


def _along(ndim: int, axis: int) -> tuple[slice | None, ...]:
    return tuple(slice(None) if own == axis else None for own in range(ndim))


def grid_of(
    call: Call, lines: Sequence[Operand], axes: Sequence[int], shape: Shape
) -> list[DistributedArray]:
    """Each line, repeated along all axes but its own."""
    grids = [blank(call.device, default_layout(shape, call.device.size), x.dtype) for x in lines]
    for grid, line, axis in zip(grids, lines, axes):
        grid[...] = line[_along(len(shape), axis)]
    return grids


@rule("meshgrid", grows=True)
def _meshgrid(
    call: Call, *xi: object, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> Lowered:
    lines = [call.operand(x) for x in xi]
    if indexing not in ("xy", "ij") or not all(shape_of(x) and _suits(x.dtype) for x in lines):
        return NotImplemented
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else [*range(len(xi))]
    shape = tuple(lines[axis].size for axis in axes)
    if not call.is_large(shape) or (call.large_from and (sparse or not copy)):
        return NotImplemented
    lines = [x.reshape(-1) for x in lines]
    if copy and not sparse:
        return tuple(grid_of(call, lines, axes, shape))
    views = [x[_along(len(shape), axis)] for x, axis in zip(lines, axes)]
    return tuple(x.copy() if copy else x if sparse else np.broadcast_to(x, shape) for x in views)


def stacked_grid(call: Call, lines: Sequence[Operand], dtype: np.dtype) -> DistributedArray:
    """As np.indices and np.mgrid give them. Each of its rows is laid out like a new array."""
    inner = default_layout(tuple(len(line) for line in lines), call.device.size)
    boxes = (((0, len(lines)), *box) for box in inner.boxes)
    result = blank(
        call.device,
        layout_of((len(lines), *inner.shape), boxes, (a + 1 for a in inner.split)),
        dtype,
    )
    for axis, line in enumerate(lines):
        result[axis] = line[_along(len(lines), axis)]
    return result


def _line(call: Call, steps: slice, dtype: np.dtype) -> Operand:
    """What np.mgrid makes of one slice among several."""
    start, stop, step = steps.start or 0, steps.stop, 1 if steps.step is None else steps.step
    if isinstance(step, complex):
        count = int(abs(step))
        step = (stop - start) / float(count - 1) if count != 1 else 1
    else:
        count = math.ceil((stop - start) / step)
    return positions(call, default_layout((count,), call.device.size), dtype) * step + start


@rule(np.mgrid.__getitem__, grows=True)
def _mgrid(call: Call, key: Given) -> Lowered:
    items = key if isinstance(key, tuple) else (key,)
    numbers = (
        [n for item in items for n in (item.start, item.stop, item.step) if n is not None]
        if set(map(type, items)) == {slice}
        else [None]
    )
    if not set(map(type, numbers)) <= {int, float, complex} or not all(
        item.stop is not None and item.step != 0 for item in items
    ):
        return NotImplemented
    counts = [
        int(abs(s.step))
        if isinstance(s.step, complex)
        else math.ceil((s.stop - (s.start or 0)) / (s.step or 1))
        for s in items
    ]
    if min(counts) < 1 or not call.is_large((len(items), *counts)):
        return NotImplemented
    dtype = np.dtype(int if set(map(type, numbers)) == {int} else float)
    if isinstance(key, tuple):
        return stacked_grid(call, [_line(call, item, dtype) for item in items], dtype)
    if isinstance(key.step, complex):
        return _line(call, key, dtype)
    return _arange(call, key.start or 0, key.stop, key.step or 1)


@rule("fromfunction", grows=True)
def _fromfunction(
    call: Call,
    function: Callable[..., object],
    shape: Given,
    *,
    dtype: DTypeLike = float,
    **kwargs: object,
) -> Lowered:
    if not large_shape(call, shape):
        return NotImplemented
    grids = _indices(call, shape, dtype)
    with setting(CURRENT, call.device):
        return NotImplemented if grids is NotImplemented else function(*grids, **kwargs)


@rule("indices", grows=True)
def _indices(
    call: Call, dimensions: Sequence[int], dtype: DTypeLike = int, sparse: bool = False
) -> Lowered:
    if sparse or not isinstance(dimensions, tuple | list) or not dimensions or not _suits(dtype):
        return NotImplemented
    if not (shape := large_shape(call, (len(dimensions), *dimensions))):
        return NotImplemented
    lines = [positions(call, default_layout((n,), call.device.size), dtype) for n in shape[1:]]
    return stacked_grid(call, lines, np.dtype(dtype))
