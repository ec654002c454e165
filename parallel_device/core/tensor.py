"""The ParallelTensor's state. `methods` gives it NumPy's operators, methods and attributes."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from parallel_device.core.context import LAYERS

if TYPE_CHECKING:
    from parallel_device.core.base_device import BaseParallelDevice

WEAK = frozenset((int, float, complex, bool))
_INERT = WEAK | {str, type(None)}


class VaryingError(TypeError):
    """One value was needed, and the devices may each hold another."""

    __module__ = "parallel_device"


def varying_error(how: str) -> VaryingError:
    return VaryingError(
        f"{how} needs one value, but this tensor varies across devices. Combine the devices' "
        "values with par.all_reduce or device.unshard, take the local ones with device.unpack, or "
        "put code that depends on a device's own data in device.run."
    )


class Storage:
    """What a tensor shares with its views. Most tensors never need one."""

    __slots__ = ("frozen", "replica", "saved", "varying", "version")

    def __init__(self, replica: bool) -> None:
        self.varying = False  # something varying was written here
        self.replica = replica  # it was made for a replicated tensor
        self.version = 0  # counts writes
        self.saved = False  # a tape has kept it for a gradient
        self.frozen = False  # a 0-d GPU array that stands for a NumPy scalar


class PerDevice:
    """A Python value for each local component, such as its shape or its generator."""

    __slots__ = ("fixed", "values", "varying")

    def __init__(self, values: list[Any], varying: bool = False) -> None:
        self.values = values
        self.varying = varying
        self.fixed = True  # False if a replay may compute other values


class ParallelTensor:
    """One array on each component of a device, used like a single NumPy array.

    Make one with `device.shard`, `pack` or `replicate`, or with `parallel_device.numpy`.
    """

    __slots__ = ("__weakref__", "_device", "_storage", "_parts", "_varying")
    __module__ = "parallel_device"

    # A part is an array, a NumPy scalar, or a Python number (which keeps its weak typing).
    _parts: list[Any]
    _device: "BaseParallelDevice"
    _varying: bool
    _storage: Storage | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Make tensors with device.shard, device.pack or parallel_device.numpy.")

    @property
    def replicated(self) -> bool:
        """Whether every device is known to hold the same value."""
        return not (self._varying or (self._storage is not None and self._storage.varying))

    @property
    def device(self) -> Any:
        return self._device

    @property
    def dtype(self) -> np.dtype:
        part = self._parts[0]
        return np.asarray(part).dtype if type(part) in WEAK else part.dtype

    @property
    def ndim(self) -> int:
        return getattr(self._parts[0], "ndim", 0)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The local shape. Where local components differ, it holds a per-device integer."""
        shapes = self._measure("shape", ())
        if shapes.count(shapes[0]) == len(shapes):
            return shapes[0]
        return tuple(common(self._device, list(lengths)) for lengths in zip(*shapes))

    @property
    def size(self) -> Any:
        return common(self._device, self._measure("size", 1))

    @property
    def nbytes(self) -> Any:
        return self.size * self.dtype.itemsize

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(common(self._device, list(s)) for s in zip(*self._measure("strides", ())))

    def _measure(self, name: str, default: Any) -> list[Any]:
        for layer in LAYERS.get():
            layer.read_shape(self)
        return [getattr(part, name, default) for part in self._parts]

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        if isinstance(length := self.shape[0], ParallelTensor):
            raise VaryingError(
                f"len() needs one int, but the local components have lengths {length._parts}. Use "
                "x.shape[0] in arithmetic, or par.all_reduce(x.shape[0]) for the whole length."
            )
        return length

    def __iter__(self) -> Iterator["ParallelTensor"]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return (self[index] for index in range(len(self)))

    if TYPE_CHECKING:

        def _any(self, other: Any) -> "ParallelTensor": ...
        def _one(self) -> "ParallelTensor": ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = _any
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _any
        __matmul__ = __rmatmul__ = __and__ = __rand__ = __or__ = __ror__ = __xor__ = _any
        __rxor__ = __lshift__ = __rshift__ = __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = _any
        __neg__ = __pos__ = __abs__ = __invert__ = _one
        T: "ParallelTensor"

        def __eq__(self, other: object) -> Any: ...
        def __ne__(self, other: object) -> Any: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...
        def __float__(self) -> float: ...
        def __index__(self) -> int: ...
        def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray: ...
        def __getattr__(self, name: str) -> Any: ...


_allocate = object.__new__


def new_tensor(device: "BaseParallelDevice", parts: list[Any], varying: bool) -> ParallelTensor:
    tensor = _allocate(ParallelTensor)
    tensor._parts, tensor._device, tensor._varying, tensor._storage = parts, device, varying, None
    return tensor


def common(device: "BaseParallelDevice", numbers: list[Any]) -> Any:
    """The number, if all local components have the same; else a per-device one."""
    same = numbers.count(numbers[0]) == len(numbers)
    return numbers[0] if same else new_tensor(device, numbers, True)


def storage_of(tensor: ParallelTensor) -> Storage:
    if tensor._storage is None:
        tensor._storage = Storage(not tensor._varying)
    return tensor._storage


def version_of(tensor: ParallelTensor) -> int:
    """How often the tensor's memory has been written."""
    return tensor._storage.version if tensor._storage else 0


def is_scalar(tensor: ParallelTensor) -> bool:
    """Whether NumPy would have an immutable scalar here."""
    part = tensor._parts[0]
    if type(part) is np.ndarray:
        return False
    frozen = tensor._storage is not None and tensor._storage.frozen and not tensor.ndim
    return frozen or type(part) in WEAK or isinstance(part, np.generic)


def find(value: Any, found: list[Any]) -> list[Any]:
    """Add the tensors and `Each`es in an argument to `found`, in order."""
    kind = type(value)
    if kind is ParallelTensor or kind is PerDevice:
        found.append(value)
    elif isinstance(value, (tuple, list)):
        for item in value:
            if type(item) is ParallelTensor:
                found.append(item)
            elif type(item) not in _INERT:
                find(item, found)
    elif kind is slice:
        find((value.start, value.stop, value.step), found)
    elif kind is dict:
        find(list(value.values()), found)
    return found


def tensors_in(value: Any) -> list[ParallelTensor]:
    return [item for item in find(value, []) if type(item) is ParallelTensor]


def rebuild(model: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple of the same kind as `model`."""
    return type(model)(*items) if hasattr(model, "_fields") else type(model)(items)


def substitute(value: Any, change: Callable[[Any], Any]) -> Any:
    """An argument with `change` applied to whatever in it is not a container."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([substitute(item, change) for item in value])
    if kind is slice:
        return slice(*substitute((value.start, value.stop, value.step), change))
    if kind is dict:
        return {key: substitute(item, change) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return rebuild(value, [substitute(item, change) for item in value])
    return change(value)
