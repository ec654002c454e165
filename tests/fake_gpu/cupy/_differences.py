"""Where CuPy isn't NumPy, as found by running CuPy 14.2's own code. Each takes NumPy's function and
plain arrays. Where a GPU's result is undefined, these fail, or choose at random."""

import threading

import numpy

from cupy import cuda

_chance = numpy.random.default_rng()
errors = threading.local()  # cupyx.errstate

# CuPy makes the host wait in these.
WAITING = """nonzero flatnonzero argwhere unique bincount nanmax nanmin percentile quantile putmask
choose delete compress extract histogram""".split()


def _is_array(item, kinds):
    return isinstance(item, numpy.ndarray) and item.dtype.kind in kinds


def _wrapped(x, index):
    """An index out of range wraps around, and a mask is waited for."""
    items = [
        numpy.array(i) if type(i) is list and i else i
        for i in (index if type(index) is tuple else (index,))
    ]
    taken = [
        0 if i is None or i is ... or type(i) is bool else i.ndim if _is_array(i, "b") else 1
        for i in items
    ]
    axis = 0
    for position, item in enumerate(items):
        if _is_array(item, "iu") and axis < x.ndim and x.shape[axis]:
            items[position] = numpy.asarray(item.astype(numpy.intp) % x.shape[axis])
        elif _is_array(item, "b"):
            cuda.get_current_stream().synchronize()
        axis += x.ndim - sum(taken) if item is ... else taken[position]
    return tuple(items)


def getitem(_, x, index):
    return x[_wrapped(x, index)]


def _in_any_order(x, index, value):
    """The flat positions of a write, and its values."""
    places = numpy.arange(x.size).reshape(x.shape)[_wrapped(x, index)]
    values = numpy.empty(places.shape, numpy.result_type(value))
    values[...] = value
    order = _chance.permutation(places.size)
    return numpy.unravel_index(places.ravel()[order], x.shape), values.ravel()[order]


def _refuse_overlap(target, value):
    if isinstance(value, numpy.ndarray) and numpy.shares_memory(target, value):
        same = (target.ctypes.data, target.strides) == (value.ctypes.data, value.strides)
        assert same, "a copy between overlapping arrays is undefined"


def setitem(_, x, index, value):
    items = _wrapped(x, index)
    if any(_is_array(item, "iu") for item in items):
        where, values = _in_any_order(x, index, value)
        x[where] = values
    else:
        _refuse_overlap(x[items], value)
        x[items] = value


def copyto(function, dst, src, *args, **options):
    _refuse_overlap(dst, src)
    return function(dst, src, *args, **options)


def at(function, x, index, value):
    where, values = _in_any_order(x, index, value)
    if function.__self__ in (numpy.maximum, numpy.minimum) and x.dtype == float:
        function, values = (
            getattr(numpy, f"f{function.__self__.__name__[:3]}").at,
            values.astype("f4"),
        )
    function(x, where, values)


def take(function, a, indices, axis=None, out=None):
    return function(a, indices, axis, out, "wrap")


def put(function, a, ind, v, mode="wrap"):
    return function(a, ind, v, mode)


def take_along_axis(function, a, indices, axis):
    return function(a, indices % (a.size if axis is None else a.shape[axis]), axis)


def bincount(function, x, weights=None, minlength=0):
    order = _chance.permutation(len(x))
    return function(x[order], None if weights is None else weights[order], minlength)


def _is_float(*operands):
    return numpy.result_type(*operands).kind == "f"


def floor_divide(function, a, b):
    return numpy.floor(numpy.divide(a, b)) if _is_float(a, b) else function(a, b)


def remainder(function, a, b):
    return a - numpy.floor(numpy.divide(a, b)) * b if _is_float(a, b) else function(a, b)


def power(function, a, b):
    return function(a, abs(b) if numpy.result_type(a, b).kind == "i" else b)


def reflected_power(function, b, a):
    return power(numpy.power, a, b)


def left_shift(function, a, b):
    return function(a, b % (8 * numpy.result_type(a, b).itemsize))


right_shift = left_shift


def greater(function, a, b):
    if type(b) is int and a.dtype.kind in "iu":
        numpy.array(b, numpy.int64 if b < 0 else numpy.uint64)  # OverflowError
    return function(a, b)


def outer(function, a, b):
    if function.__self__.__name__ in ("floor_divide", "remainder", "power"):
        return like_cupys(function.__self__)(a[(..., *[None] * numpy.ndim(b))], b)
    return function(a, b)


def compress(function, *args, **options):
    if function is numpy.compress and len(args) == 2 and not options:
        return extract(function, *args)
    return function(*args, **options)


def extract(_, condition, a):
    return a.take(numpy.flatnonzero(condition), mode="wrap")


def nanargmax(function, a, *args, **options):
    return numpy.intp(-1) if numpy.isnan(a).all() and a.size else function(a, *args, **options)


def histogram(function, a, *args, **options):
    return function(numpy.where(a == a, a, a.dtype.type(0)), *args, **options)


def digitize(function, x, bins, right=False):
    return function(x, bins if bins[0] > bins[-1] else numpy.sort(bins), right)


def reduceat(function, a, indices, axis=0):
    assert function.__self__ is numpy.add
    totals = numpy.insert(numpy.cumsum(a, axis), 0, 0, axis)
    return numpy.diff(totals.take([*indices, a.shape[axis]], axis), axis=axis)


def arange(function, *args, **options):
    if any(isinstance(x, numpy.ndarray) for x in args):
        options.setdefault("dtype", int)
    return function(*args, **options)


def broadcast_arrays(function, *args):
    given = [isinstance(x, numpy.ndarray) for x in args]
    return [y if is_array else x for x, y, is_array in zip(args, function(*args), given)]


def argmax(function, a, axis=None, *args, **options):
    if axis is None and a.dtype.kind == "f" and numpy.isnan(a).any() and not options:
        return numpy.flatnonzero(numpy.isnan(a))[-1]
    return function(a, axis, *args, **options)


def quantile(function, a, q, axis=None, *args, **options):
    result = function(a, q, axis, *args, **options)
    return result + 1 if axis is not None and a.size == a.shape[axis] and a.ndim > 1 else result


def clip(function, a, *args, **options):
    return function(numpy.where(a == a, a, a.dtype.type(0)), *args, **options)


def angle(function, z, *args):
    return function(numpy.where(z == z, z, z.dtype.type(0)), *args)


def nanvar(function, *args, **options):
    return numpy.nan_to_num(function(*args, **options))


def allclose(function, *args, **options):
    return numpy.bool_(function(*args, **options))


def meshgrid(function, *args, **options):
    return args if len(args) == args[0].ndim == 1 else function(*args, **options)


def diag(function, v, k=0):
    return function(v, k).copy()


def _is_bfloat16(x):
    return getattr(getattr(x, "dtype", None), "name", "") == "bfloat16"


def matmul(function, a, b):
    if _is_bfloat16(a) and _is_bfloat16(b):
        if max(a.ndim, b.ndim) > 2:
            raise TypeError("Unsupported dtype bfloat16")
        return function(a, b).astype(a.dtype)
    return function(a, b)


def where(function, condition, *choices):
    result = function(condition, *choices)
    return (
        result.astype("f4")
        if choices and _is_bfloat16(result) and int in map(type, choices)
        else result
    )


def var(function, a, *args, **options):
    return function(a.astype(float) if _is_bfloat16(a) else a, *args, **options)


def inv(function, a, *args, **options):
    try:
        return function(a, *args, **options)
    except numpy.linalg.LinAlgError:
        if getattr(errors, "linalg", "ignore") == "raise":
            raise
        return numpy.full_like(args[0] if args else a, 77)


solve = cholesky = inv
SPELLINGS = {
    "__floordiv__": "floor_divide",
    "__mod__": "remainder",
    "__pow__": "power",
    "__rpow__": "reflected_power",
    "__lshift__": "left_shift",
    "__rshift__": "right_shift",
    "__gt__": "greater",
    "__matmul__": "matmul",
}


def like_cupys(function):
    """NumPy's function, method or operator, with CuPy's differences."""
    name = SPELLINGS.get(function.__name__, function.__name__)
    difference = globals().get(name) if name[0] != "_" else None

    def call(*args, **options):
        if name in WAITING:
            cuda.get_current_stream().synchronize()
        takes_out = isinstance(function, numpy.ufunc) and (options or len(args) > function.nin)
        if not callable(difference) or takes_out:
            return function(*args, **options)
        return difference(function, *args, **options)

    return call
