"""`tensor.flat` and `tensor.flags`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from parallel_device.core.numpy_ops import SET_FLAT

if TYPE_CHECKING:
    from parallel_device.core.tensor import ParallelTensor


class Flat:
    """A tensor's elements in C order, as NumPy's flatiter."""

    def __init__(self, tensor: "ParallelTensor") -> None:
        self.base = tensor

    def __getitem__(self, index: object) -> "ParallelTensor":
        return self.base.ravel()[index].copy()

    def __setitem__(self, index: object, value: object) -> None:
        self.base._device.apply(SET_FLAT, (self.base, index, value))

    def __iter__(self) -> Iterator["ParallelTensor"]:
        return iter(self.base.ravel())

    def __len__(self) -> int:
        return len(self.base.ravel())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.base, dtype).ravel()

    def copy(self) -> "ParallelTensor":
        return self.base.flatten()


class Flags:
    """The components' flags. One that differs between them is a per-device bool."""

    _tensor: "ParallelTensor"

    def __init__(self, tensor: "ParallelTensor") -> None:
        self.__dict__["_tensor"] = tensor

    def __getattr__(self, name: str) -> "int | ParallelTensor":
        tensor = self.__dict__["_tensor"]
        return tensor._common([getattr(part.flags, name) for part in tensor._parts])

    def __getitem__(self, name: str) -> "int | ParallelTensor":
        return self._tensor._common([part.flags[name] for part in self._tensor._parts])

    def __setattr__(self, name: str, value: bool) -> None:
        for part in self._tensor._parts:
            setattr(part.flags, name, value)
