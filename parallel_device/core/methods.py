"""Gives ParallelTensor every operator, method and attribute of an ndarray, by forwarding."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parallel_device.core import display, ops
from parallel_device.core.context import LAYERS
from parallel_device.core.dispatch import NO_KWARGS, apply, evaluate
from parallel_device.core.host_transfer import to_host_value
from parallel_device.core.ops import GETITEM, SETITEM, Op, function_op, operator_op
from parallel_device.core.results import owner
from parallel_device.core.tensor import ParallelTensor, common, is_scalar, new_tensor

ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "matmul": np.matmul},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}
COMPARISONS = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
}
UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
ATTRIBUTES = {"T": np.transpose, "mT": np.matrix_transpose, "real": np.real, "imag": np.imag}
LEAVING = ("item", "tolist", "tobytes", "tofile", "dump", "dumps")


def _give(name: str, member: Any) -> None:
    if callable(member) and (model := getattr(np.ndarray, name, None)) is not None:
        member.__name__, member.__doc__ = name, model.__doc__
    setattr(ParallelTensor, name, member)


def _binary(op: Op) -> Callable[..., Any]:
    def method(self: ParallelTensor, other: Any) -> Any:
        if type(other) is ParallelTensor and not LAYERS.get():  # `apply`, without its frame
            return evaluate(None, op, (self, other), NO_KWARGS)
        if getattr(other, "__array_ufunc__", True) is None:
            return NotImplemented
        return apply(op, (self, other))

    return method


def _reflected(op: Op) -> Callable[..., Any]:
    return lambda self, other: apply(op, (other, self))


def _in_place(op: Op, pure: Op) -> Callable[..., Any]:
    return lambda self, other: apply(pure if is_scalar(self) else op, (self, other))


def _forwarded(op: Op) -> Callable[..., Any]:
    return lambda *args, **kwargs: apply(op, args, kwargs)


def _leaving(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(
        np.asarray(to_host_value(self, f".{name}()")), name
    )(*args, **kwargs)


def _converting(convert: Callable[[Any], Any], how: str, smooth: bool) -> Callable[..., Any]:
    return lambda self: convert(to_host_value(self, how, smooth))


def _attribute(name: str, key: Any) -> property:
    op = ops.attribute_op(name, key)

    def assign(self: ParallelTensor, value: Any) -> None:
        apply(op, (self,))[...] = value

    return property(lambda self: apply(op, (self,)), assign if name in ("real", "imag") else None)


def _array(self: ParallelTensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    value = to_host_value(
        self, "Conversion to a NumPy array (numpy.asarray, or a host array's write)"
    )
    if copy is False:
        raise ValueError("A tensor leaves its device only as a copy. For views, use device.unpack.")
    return np.asarray(value, dtype)


def _array_ufunc(self: ParallelTensor, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    op = function_op(ufunc) if method == "__call__" else ops.ufunc_method_op(ufunc, method)
    return apply(op, args, kwargs)


def _array_function(self: ParallelTensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    return apply(function_op(function), tuple(args), kwargs, self._device)


def _namespace(self: ParallelTensor, *, api_version: str | None = None) -> Any:
    import parallel_device.numpy

    np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
    return parallel_device.numpy


def _hash(self: ParallelTensor) -> int:
    if not is_scalar(self):
        raise TypeError("unhashable type: 'ParallelTensor'")
    return hash(to_host_value(self, "hash()", False))


def _reduce(self: ParallelTensor) -> Any:
    """A replicated tensor pickles as its value."""
    array = np.asarray(to_host_value(self, "Pickling"))
    return (operator.getitem, (array, ())) if is_scalar(self) else array.__reduce__()


def _round(self: ParallelTensor, digits: int | None = None) -> Any:
    if digits is not None:
        return np.round(self, digits)
    return (
        round(to_host_value(self, "round()", False))
        if self.replicated
        else np.rint(self).astype(int)
    )


def _set_shape(self: ParallelTensor, shape: Any) -> None:
    for layer in LAYERS.get():
        layer.escape(self, "Assigning to .shape")
    self._parts = np.reshape(self, shape, copy=False)._parts  # type: ignore[attr-defined]


def _base(self: ParallelTensor) -> ParallelTensor | None:
    bases = [owner(part) for part in self._parts]
    if all(a is b for a, b in zip(bases, self._parts)) or not hasattr(bases[0], "dtype"):
        return None
    base = new_tensor(self._device, bases, self._varying)
    base._storage = self._storage
    return base


def _to_device(self: ParallelTensor, device: Any, /, *, stream: Any = None) -> ParallelTensor:
    if device is not self._device and device != "cpu":
        raise ValueError("A tensor stays on its device. Use other.shard(device.unshard(t)).")
    return self


class Flat:
    """`tensor.flat`."""

    _assign = Op("flat", lambda x, index, value: x.flat.__setitem__(index, value), writes=0)

    def __init__(self, tensor: ParallelTensor) -> None:
        self.base = tensor

    def __getitem__(self, index: Any) -> Any:
        return self.base.ravel()[index].copy()

    def __setitem__(self, index: Any, value: Any) -> None:
        apply(self._assign, (self.base, index, value))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.base.ravel())

    def __len__(self) -> int:
        return len(self.base.ravel())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.base, dtype).ravel()

    def copy(self) -> Any:
        return self.base.flatten()


class Flags:
    """`tensor.flags`: a flag that differs between local components is a per-device bool."""

    def __init__(self, tensor: ParallelTensor) -> None:
        self.__dict__["_tensor"] = tensor

    def __getattr__(self, name: str) -> Any:
        tensor = self.__dict__["_tensor"]
        return common(tensor._device, [getattr(part.flags, name) for part in tensor._parts])

    def __getitem__(self, name: str) -> Any:
        tensor = self.__dict__["_tensor"]
        return common(tensor._device, [part.flags[name] for part in tensor._parts])

    def __setattr__(self, name: str, value: Any) -> None:
        for part in self.__dict__["_tensor"]._parts:
            setattr(part.flags, name, value)


def _install() -> None:
    for name, ufunc in ARITHMETIC.items():
        op = operator_op(getattr(operator, f"__{name}__"), ufunc)
        in_place = Op(f"i{name}", getattr(operator, f"__i{name}__"), ufunc=ufunc, writes=0, pure=op)
        in_place.method = in_place.no_alias = True
        _give(f"__{name}__", _binary(op))
        _give(f"__r{name}__", _reflected(op))
        _give(f"__i{name}__", _in_place(in_place, op))
    for name, ufunc in COMPARISONS.items():
        _give(f"__{name}__", _binary(operator_op(getattr(operator, name), ufunc)))
    for name, ufunc in UNARY.items():
        _give(f"__{name}__", _forwarded(operator_op(getattr(operator, name), ufunc)))
    for name, key in ATTRIBUTES.items():
        _give(name, _attribute(name, key))
    for name in LEAVING:
        _give(name, _leaving(name))
    members = {
        "__divmod__": lambda self, other: (self // other, self % other),
        "__rdivmod__": lambda self, other: (other // self, other % self),
        "__getitem__": lambda self, index: apply(GETITEM, (self, index)),
        "__setitem__": lambda self, index, value: apply(SETITEM, (self, index, value)),
        "__contains__": lambda self, value: bool((self == value).any()),
        "__float__": _converting(float, "float()", True),
        "__complex__": _converting(complex, "complex()", True),
        "__int__": _converting(int, "int()", False),
        "__bool__": _converting(bool, "bool(), as in `if` or `while`,", False),
        "__index__": _converting(operator.index, "Use as a Python int, as in range(),", False),
        "__round__": _round,
        "__hash__": _hash,
        "__copy__": lambda self: self.copy(order="K"),
        "__deepcopy__": lambda self, memo: self.copy(order="K"),
        "__reduce__": _reduce,
        "__array__": _array,
        "__array_ufunc__": _array_ufunc,
        "__array_function__": _array_function,
        "__array_namespace__": _namespace,
        "__dlpack__": lambda self, **options: np.asarray(self).__dlpack__(**options),
        "__dlpack_device__": lambda self: np.empty(0).__dlpack_device__(),
        "__repr__": display.as_repr,
        "__str__": display.as_format,
        "__format__": display.as_format,
        "_repr_html_": display.as_html,
        "to_device": _to_device,
        "shape": ParallelTensor.__dict__["shape"].setter(_set_shape),
        "base": property(_base),
        "flags": property(Flags),
        "flat": property(Flat, lambda self, value: Flat(self).__setitem__(slice(None), value)),
        "data": property(lambda self: np.asarray(self).data.toreadonly()),
        "ctypes": property(lambda self: np.asarray(self).ctypes),
    }
    for name, member in members.items():
        setattr(ParallelTensor, name, member)
    for name in dir(np.ndarray):
        if not name.startswith("_") and not hasattr(ParallelTensor, name):
            if callable(getattr(np.ndarray, name)):
                _give(name, _forwarded(ops.method_op(name)))


_install()
