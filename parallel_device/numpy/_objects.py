"""The names in NumPy that are not functions, and still need to know about tensors."""

from typing import Any

import numpy as np

from parallel_device.core.numpy_ops import function_op
from parallel_device.core.op import Op
from parallel_device.core.tensor import ParallelTensor
from parallel_device.core.types import PyTree
from parallel_device.numpy._wrappers import call


class _ArrayType(type):
    """Makes `ndarray` stand for NumPy's class in isinstance, issubclass and ==."""

    def __instancecheck__(cls, value: object) -> bool:
        if cls is not ndarray:
            return super().__instancecheck__(value)
        return (
            not value._is_scalar if type(value) is ParallelTensor else isinstance(value, np.ndarray)
        )

    def __subclasscheck__(cls, kind: type) -> bool:
        if cls is not ndarray:
            return super().__subclasscheck__(kind)
        return issubclass(kind, np.ndarray | ParallelTensor)

    def __eq__(cls, other: object) -> bool:
        return cls is other or (cls is ndarray and other is np.ndarray)

    def __hash__(cls) -> int:
        return hash(np.ndarray) if cls.__base__ is np.ndarray else id(cls)


class ndarray(np.ndarray, metaclass=_ArrayType):
    """As numpy.ndarray, but a tensor counts as an instance too."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not ndarray:
            return super().__new__(cls, *args, **kwargs)
        if len(args) > 2 or kwargs.keys() - {"shape", "dtype", "order"}:
            return np.ndarray(*args, **kwargs)
        return call(function_op(np.empty), np.empty, args, kwargs)


class vectorize(np.vectorize):
    """As numpy.vectorize, and it takes tensors."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        plain = super().__call__
        if self.pyfunc is np._NoValue:
            return plain(*args, **kwargs)  # used as a decorator with arguments
        return call(Op("vectorize", plain, on_host=True), plain, args, kwargs)


class _Indexer:
    """`r_`, `c_`, `mgrid` or `ogrid`: called by indexing."""

    def __init__(self, name: str) -> None:
        original = getattr(np, name)
        self._op = Op(name, original.__getitem__, on_host=True)
        self.__doc__ = original.__doc__

    def __getitem__(self, index: object) -> PyTree:
        return call(self._op, self._op.function, (index,), {})


r_, c_, mgrid, ogrid = map(_Indexer, ("r_", "c_", "mgrid", "ogrid"))
