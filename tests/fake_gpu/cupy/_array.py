"""The array. Work is done at once, but its stream is remembered, to catch unordered use."""

import numbers
import operator
import sys
import types
import weakref

import numpy

from cupy import _differences, cuda

MEMORY = 1 << 30  # the largest allocation
MAKERS = "zeros ones empty full arange eye identity linspace logspace tri indices einsum".split()
NO_SUCH_KEYWORDS = {"where", "initial", "upper", "stable", "device", "like"}

_allocations = {}


def live_allocations():
    return filter(None, (reference() for reference in list(_allocations.values())))


class Allocation:
    def __init__(self, owner):
        self.owner, self.device = owner, cuda.runtime.getDevice()
        self.stream, self.turn = None, 0
        cuda.runtime.contexts.add(self.device)
        key = id(self)
        _allocations[key] = weakref.ref(self, lambda _: _allocations.pop(key, None))

    def use(self):
        if self.device != cuda.runtime.getDevice():
            raise AssertionError(f"an array of GPU {self.device} was used with another current")
        stream = cuda.get_current_stream()
        if self.stream not in (None, stream) and not stream.is_after(self.stream, self.turn):
            if stream.non_blocking or self.stream.non_blocking:
                raise AssertionError("an array was used on another stream before its own finished")
        self.stream, self.turn = stream, stream.enqueue()


class _Unlocked:
    def __init__(self, array):
        self.base = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def _owner(array):
    while getattr(array, "base", None) is not None:
        array = array.base
    return array


def _unwrap(value, seen):
    if isinstance(value, ndarray):
        value._allocation.use()
        seen.append(value)
        return value._array
    if isinstance(value, numpy.ndarray):
        raise AssertionError("a NumPy array was given to a GPU operation")
    if isinstance(value, tuple | list):
        return (list if type(value) is list else tuple)(_unwrap(item, seen) for item in value)
    if type(value) is dict:
        return {key: _unwrap(item, seen) for key, item in value.items()}
    return value


def _wrap(value, seen):
    if isinstance(value, tuple | list):
        items = [_wrap(item, seen) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not isinstance(value, numpy.ndarray | numpy.generic):
        return value
    value = numpy.asarray(value)
    if (
        value.dtype.kind not in "biufc" or value.dtype.char in "gG"
    ) and value.dtype.name != "bfloat16":
        raise TypeError(f"Unsupported dtype {value.dtype}")
    for given in seen:
        if value is given._array:
            return given
    result = object.__new__(ndarray)
    source = next((given for given in seen if _owner(given._array) is _owner(value)), None)
    if source is None:
        result._allocation, result.base = Allocation(_owner(value)), None
        result._allocation.use()
    else:
        result._allocation, result.base = (
            source._allocation,
            source if source.base is None else source.base,
        )
    if source is not None and not value.flags.writeable:  # CuPy has no read-only views
        value = numpy.asarray(_Unlocked(value)).view(value.dtype)
    result._array = value
    return result


def _call(function, args, kwargs):
    seen = []
    args, kwargs = _unwrap((args, kwargs), seen)
    with numpy.errstate(all="ignore"):
        result = _wrap(_differences.like_cupys(function)(*args, **kwargs), seen)
    if function.__name__ in ("as_strided", "sliding_window_view"):
        result.base = None
    return result


def _refuse_keywords(name, kwargs):
    if name != "copyto" and (unknown := NO_SUCH_KEYWORDS & set(kwargs)):
        raise TypeError(f"{name}() got an unexpected keyword argument {unknown.pop()!r}")


def forward(function):
    name = function.__name__

    def call(*args, **kwargs):
        _refuse_keywords(name, kwargs)
        if name in ("zeros", "ones", "empty", "full"):
            if any(
                isinstance(n, ndarray) for n in (args[0] if type(args[0]) is tuple else args[:1])
            ):
                raise TypeError("a shape must be made of integers on the host")
            if numpy.prod(args[0], dtype=float) > MEMORY:
                raise cuda.memory.OutOfMemoryError("Out of memory allocating an array")
        elif name not in MAKERS and args and not isinstance(args[0], ndarray | list | tuple):
            if name not in ("result_type", "can_cast", "broadcast_shapes"):
                raise TypeError(f"Unsupported type {type(args[0])}")
        if name in ("may_share_memory", "shares_memory"):
            return function(*(arg._array for arg in args))
        if name == "empty":
            return _call(lambda *a, **k: _spoilt(function(*a, **k)), args, kwargs)
        return _call(function, args, kwargs)

    call.__name__ = name
    return call


def _spoilt(array):
    array.fill(77)
    return array


class ufunc:
    def __init__(self, original):
        self._original, self.__name__ = original, original.__name__
        for method in ("reduce", "accumulate", "reduceat", "outer", "at"):
            setattr(self, method, forward(getattr(original, method)))

    def __call__(self, *args, **kwargs):
        _refuse_keywords(self.__name__, kwargs)
        if any(isinstance(arg, list | tuple) for arg in args):
            raise TypeError("Unsupported type <class 'list'>")
        return _call(self._original, args, kwargs)


def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, *, blocking=False):
    seen = []
    if isinstance(obj, numpy.ndarray):
        copy = True
    else:
        obj = _unwrap(obj, seen)
    value = numpy.array(obj, dtype, copy=copy or None, order=order, ndmin=ndmin)
    if not seen and isinstance(obj, numpy.ndarray) and not blocking:
        if cuda.pinned_memory.is_memory_pinned(obj.ctypes.data):  # it is read later
            cuda.get_current_stream().later.append(lambda: numpy.copyto(value, obj))
    return _wrap(value, seen)


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, copy, order or "K")


class ndarray:
    __array_priority__ = 100
    __hash__ = None

    @property
    def device(self):
        return cuda.Device(self._allocation.device)

    @property
    def data(self):
        pointer, memory = self._array.ctypes.data if self.size else 0, self._allocation
        return types.SimpleNamespace(ptr=pointer, mem=memory, device_id=memory.device)

    @property
    def flags(self):
        names = ("c_contiguous", "f_contiguous", "owndata")
        return types.SimpleNamespace(**{name: getattr(self._array.flags, name) for name in names})

    def get(self, stream=None, order="C", out=None, blocking=True):
        self._allocation.use()
        stream = cuda.get_current_stream()
        value = self._array.copy(order)
        if out is None:
            out = numpy.empty_like(value)
        if (out.shape, out.dtype) != (value.shape, value.dtype):
            raise ValueError("out does not match the array")
        stream.later.append(lambda: numpy.copyto(_spoilt(out), value))
        _spoilt(out)
        if blocking:
            stream.synchronize()
        return out

    def item(self):
        return self.get().item()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, original, method, *args, **kwargs):
        twin = getattr(sys.modules["cupy"], original.__name__)
        return getattr(twin, method)(*args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        module = sys.modules.get(function.__module__.replace("numpy", "cupy"))
        twin = getattr(module, function.__name__, None)
        return NotImplemented if twin is None else twin(*args, **kwargs)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        if any(
            isinstance(n, ndarray) for s in index if type(s) is slice for n in (s.start, s.stop)
        ):
            raise TypeError("slice indices must be integers")
        # One element is a view too, where NumPy gives a copy.
        basic = all(isinstance(item, int | numpy.integer) for item in index)
        return _call(operator.getitem, (self, (*index, ...) if basic else index), {})

    def __setitem__(self, index, value):
        _call(operator.setitem, (self, index, value), {})

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __repr__(self):
        return f"fake_gpu_{self._array!r}"


def _method(name):
    def call(*args, **kwargs):
        _refuse_keywords(name, kwargs)
        foreign = not isinstance(args[-1], ndarray | numpy.ndarray | numbers.Number | numpy.generic)
        if name.startswith("__") and foreign:
            return NotImplemented
        return _call(getattr(numpy.ndarray, name), args, kwargs)

    return call


_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
for _name in (
    *(f"__{prefix}{name}__" for name in _OPERATORS for prefix in ("", "r", "i")),
    *(f"__{name}__" for name in "lt le gt ge eq ne neg pos abs invert".split()),
    *"""all any argmax argmin argpartition argsort astype choose clip compress conj conjugate copy
    cumprod cumsum diagonal dot fill flatten max mean min nonzero partition prod put ravel repeat
    reshape round searchsorted sort squeeze std sum swapaxes take trace transpose var
    view""".split(),
):
    if _name != "__imatmul__":
        setattr(ndarray, _name, _method(_name))
for _name in "shape dtype ndim size nbytes itemsize strides".split():
    setattr(ndarray, _name, property(operator.attrgetter(f"_array.{_name}")))
for _name in "T mT real imag".split():
    setattr(ndarray, _name, property(lambda self, name=_name: _call(getattr, (self, name), {})))
for _kind in (bool, int, float, complex):
    setattr(ndarray, f"__{_kind.__name__}__", lambda self, kind=_kind: kind(self.get()))
