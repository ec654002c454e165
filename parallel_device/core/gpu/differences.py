"""The one table of where CuPy isn't NumPy, and what we do about each difference.

A replacement takes the GPU and then the call's arguments, wherever they are. If it raises TypeError
or NotImplementedError, NumPy makes the call on the host.
"""

import importlib
import math
import operator
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from collectives.backend import Device, GpuArray, on_gpu, to_host
from parallel_device.core.arguments import substitute
from parallel_device.core.gpu import indexing
from parallel_device.core.gpu.arrays import module_of
from parallel_device.core.gpu.checks import check_when_read
from parallel_device.core.numpy_ops import GETITEM, SET_FLAT, SETITEM, keys_of
from parallel_device.core.types import WEAK, Part, PyTree

Function = Callable[..., PyTree]
Correction = Callable[..., PyTree]  # takes CuPy's function, and the arguments on the GPU


def _named(names: str) -> list[Hashable]:
    return keys_of(tuple(names.split()))


def _for_all(names: str, remedy: Any) -> dict[Hashable, Any]:
    return dict.fromkeys(_named(names), remedy)


def _dtype_of(*operands: Part) -> np.dtype:
    return np.result_type(*(x if type(x) in WEAK else x.dtype for x in operands))


# ---- Corrections of ufuncs. They return NotImplemented where CuPy's own is right. ----


def _float_divmod(a: Part, b: Part) -> Any:
    """From the exact remainder. CuPy rounds the quotient first, and so has 1 // 0.1 == 10."""
    if (dtype := _dtype_of(a, b)).kind not in "fV":
        return NotImplemented
    xp, wide = module_of(a if on_gpu(a) else b), np.promote_types(dtype, np.float32)
    a, b = (x.astype(wide) if on_gpu(x) else xp.full((), dtype.type(x), wide) for x in (a, b))
    rest = xp.fmod(a, b)
    wraps = (rest != 0) & ((b < 0) != (rest < 0)) & (rest == rest)
    quotient, ratio = (a - rest) / b - wraps, xp.divide(a, b)
    quotient = xp.where(quotient == 0, xp.copysign(wide.type(0), ratio), xp.rint(quotient))
    rest = xp.where(rest == 0, xp.copysign(rest, b), xp.where(wraps, rest + b, rest))
    return xp.where(b == 0, ratio, quotient).astype(dtype), rest.astype(dtype)


def _one_of_divmod(index: int, a: Part, b: Part) -> Any:
    return both if (both := _float_divmod(a, b)) is NotImplemented else both[index]


def _refuse_negative(smallest: np.ndarray) -> None:
    if smallest < 0:
        raise ValueError("Integers to negative integer powers are not allowed.")


def _checked_power(base: Part, exponent: Part) -> Any:
    if _dtype_of(base, exponent).kind == "i" and np.size(base) and np.size(exponent):
        check_when_read(_refuse_negative, exponent.min() if on_gpu(exponent) else exponent)
    return NotImplemented


def _shifted(name: str, a: Part, b: Part) -> Any:
    """A shift by the width or more is undefined in CUDA."""
    dtype, xp = _dtype_of(a, b), module_of(a if on_gpu(a) else b)
    bits = 8 * dtype.itemsize
    if dtype.kind not in "iu" or (not on_gpu(b) and 0 <= b < bits):
        return NotImplemented
    a, b = (x.astype(dtype) if on_gpu(x) else xp.full((), dtype.type(x)) for x in (a, b))
    fits, shift = (b >= 0) & (b < bits), getattr(xp, name)
    return xp.where(fits, shift(a, b * fits), shift(shift(a, bits - 1), 1))


UFUNCS: dict[np.ufunc, Function] = {
    np.floor_divide: partial(_one_of_divmod, 0),
    np.remainder: partial(_one_of_divmod, 1),
    np.divmod: _float_divmod,
    np.power: _checked_power,
    np.left_shift: partial(_shifted, "left_shift"),
    np.right_shift: partial(_shifted, "right_shift"),
}


# ---- Corrections of other functions ----


def _as_bool(function: Function, *args: Any, **options: Any) -> bool:
    return bool(to_host(function(*args, **options)))


def _of_arrays(function: Function, *args: Any, **options: Any) -> PyTree:
    """CuPy would leave a number as it is."""
    xp = importlib.import_module("cupy")
    return function(*(x if on_gpu(x) else xp.array(x) for x in args), **options)


def _meshgrid(function: Function, *args: Any, **options: Any) -> tuple[GpuArray, ...]:
    grids = _of_arrays(function, *args, **options)
    return tuple(grid.copy() if options.get("copy", True) else grid for grid in grids)


def _diag(function: Function, v: GpuArray, k: int = 0) -> GpuArray:
    return v.diagonal(k) if v.ndim == 2 else function(v, k)


def _raising(function: Function, *args: Any, **options: Any) -> PyTree:
    """By default CuPy says nothing of a singular or indefinite matrix."""
    with importlib.import_module("cupyx").errstate(linalg="raise"):
        return function(*args, **options)


def _in_fixed_order(
    function: Function, a: GpuArray, axis: Any = None, *rest: Any, **options: Any
) -> PyTree:
    """With no axis CuPy takes CUB's scan, whose rounding varies from run to run."""
    return function(a.ravel() if axis is None else a, axis or 0, *rest, **options)


def _first_nan(
    function: Function, a: GpuArray, axis: Any = None, *rest: Any, **options: Any
) -> PyTree:
    """Of several NaNs, CuPy picks any."""
    found = function(a, axis, *rest, **options)
    if a.dtype.kind in "biu":
        return found
    nans, keepdims = a != a, options.get("keepdims", False)
    first = nans.argmax(axis, keepdims=keepdims)
    module_of(a).copyto(found, first, where=nans.any(axis, keepdims=keepdims))
    return found


def _unweighted(function: Function, *args: Any, **options: Any) -> PyTree:
    if len(args) > 3 or options.get("weights") is not None:
        raise NotImplementedError("it would add weights in another order on every run")
    return function(*args, **options)


def _is_bfloat16(x: Part) -> bool:
    return on_gpu(x) and x.dtype.kind == "V"


def in_float32(numpys: Function, function: Function, *args: Any, **options: Any) -> PyTree:
    """CuPy has no loop for bfloat16, or another dtype of the result."""
    if not any(map(_is_bfloat16, args)):
        return function(*args, **options)
    if options.get("out") is not None:
        raise NotImplementedError("bfloat16 takes no out")
    small = substitute(args, lambda x: np.ones((2,) * x.ndim, x.dtype) if on_gpu(x) else x)
    wide = (x.astype(np.float32) if _is_bfloat16(x) else x for x in args)
    return function(*wide, **options).astype(numpys(*small, **options).dtype, copy=False)


def _where(function: Function, condition: Part, *choices: Part) -> PyTree:
    """NumPy converts a Python number to the other choice's dtype, and wraps it if need be."""
    if len(choices) != 2:
        return function(condition, *choices)
    dtype = _dtype_of(*choices)
    x, y = (x if on_gpu(x) else np.asarray(x).astype(dtype)[()] for x in choices)
    return function(condition, x, y).astype(dtype, copy=False)


CORRECTIONS: dict[Hashable, Correction] = {
    **_for_all("allclose array_equal array_equiv", _as_bool),
    **_for_all("broadcast_arrays kron", _of_arrays),
    **_for_all("argmax argmin", _first_nan),
    **_for_all("meshgrid", _meshgrid),
    **_for_all("diag", _diag),
    **_for_all("where", _where),
    **_for_all("cumsum cumprod nancumsum nancumprod", _in_fixed_order),
    **_for_all("histogram histogram2d histogramdd", _unweighted),
    **_for_all("linalg.inv linalg.solve linalg.cholesky linalg.tensorinv", _raising),
    **_for_all("linalg.tensorsolve linalg.matrix_power", _raising),
    **_for_all("unravel_index", lambda f, *a, **k: tuple(x.astype(np.intp) for x in f(*a, **k))),
}

# With bfloat16, these are computed `in_float32`.
WIDENED = frozenset(
    _named(
        "matmul linalg.matmul dot inner tensordot var std nanmean cumsum cumprod nancumsum "
        "nancumprod cumulative_sum cumulative_prod round around degrees radians float_power tril "
        "triu unwrap"
    )
)


# ---- Replacements ----


def _on_host(values: PyTree) -> PyTree:
    return substitute(values, lambda x: to_host(x)[()] if on_gpu(x) else x)


def _arange(local: Device, *args: Any, dtype: Any = None) -> GpuArray:
    """CuPy reads no dtype from a bound that is an array, and rounds in its own way."""
    if len(args) > 3 or any(x is None for x in args):
        raise NotImplementedError("its dtype must be a keyword")
    given = _on_host(args)
    start, stop, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
    dtype = np.arange(start * 0, stop * 0, step, dtype).dtype
    if dtype.char not in "fd":
        return local.xp.arange(start, stop, step, dtype)
    firsts, count = np.array([start, start + step], dtype), math.ceil((stop - start) / step)
    return local.xp.arange(max(count, 0)).astype(dtype) * (firsts[1] - firsts[0]) + firsts[0]


def _linspace(
    local: Device,
    start: Part,
    stop: Part,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
) -> GpuArray:
    """With NumPy's rounding, which CuPy's lacks."""
    num, intervals = operator.index(_on_host(num)), _on_host(num) - bool(endpoint)
    if intervals < 1 or np.dtype(dtype).kind not in "fc":
        raise NotImplementedError("it has no steps, or whole ones")
    start, stop = (x if type(x) in WEAK else local.put(x) for x in (start, stop))
    inner = np.result_type(*(getattr(x, "dtype", x) for x in (start, stop)), 1.0)
    start, stop = (
        x.astype(inner) if on_gpu(x) else local.xp.full((), x, inner) for x in (start, stop)
    )
    step = (stop - start) / intervals
    points = local.xp.arange(num).astype(inner)[(..., *[None] * step.ndim)] * step + start
    if endpoint:
        points[-1] = stop
    return points.astype(dtype or inner, copy=False)


def _unstack(local: Device, x: GpuArray, *, axis: int = 0) -> tuple[GpuArray, ...]:
    return tuple(local.xp.moveaxis(x, axis, 0))


REPLACEMENTS: dict[Hashable, Function] = {
    GETITEM.rule_key: indexing.getitem,
    SETITEM.rule_key: indexing.setitem,
    **_for_all("take", indexing.take),
    **_for_all("put", indexing.put),
    np.take_along_axis: indexing.take_along_axis,
    np.put_along_axis: indexing.put_along_axis,
    np.bincount: indexing.bincount,
    **{(getattr(np, n), "at"): partial(indexing.ufunc_at, n) for n in indexing.COMBINED_BY},
    np.arange: _arange,
    np.linspace: _linspace,
    # Views that CuPy lacks: one that was made on the host would be a copy.
    **_for_all("unstack", _unstack),
    **_for_all("matrix_transpose linalg.matrix_transpose", lambda local, x: x.mT),
    np.linalg.diagonal: lambda local, x, *, offset=0: x.diagonal(offset, -2, -1),
}

# CuPy's are wrong: `reduceat` takes differences of a running sum, a quantile may read the next row,
# and the others wrap indices. So is the `at` of any ufunc that has no replacement.
ON_THE_HOST = frozenset(
    (SET_FLAT.rule_key, (np.add, "reduceat"), *_named("delete quantile percentile"))
)

# These give views that can't be written.
READ_ONLY_VIEWS = frozenset(
    (
        *_named("broadcast_to diagonal diag linalg.diagonal"),
        np.lib.stride_tricks.sliding_window_view,
    )
)

# CuPy waits for the GPU in these, with no deadline. So we wait first, with ours.
WAITING = frozenset(
    _named(
        "nonzero flatnonzero argwhere compress extract place putmask choose repeat trim_zeros "
        "unique unique_all unique_counts unique_inverse unique_values intersect1d union1d "
        "setdiff1d setxor1d nanmax nanmin average histogram histogram2d "
        "histogramdd allclose array_equal array_equiv ravel_multi_index unravel_index polyfit "
        "linalg.inv linalg.solve linalg.cholesky linalg.svd linalg.eigh linalg.eigvalsh linalg.qr "
        "linalg.lstsq linalg.pinv linalg.matrix_rank"
    )
)
