"""NumPy, but arrays are made on the current device. Outside any device it is plain NumPy."""

import importlib as _importlib
from typing import TYPE_CHECKING

from parallel_device.numpy._wrappers import wrap_module as _wrap_module

if TYPE_CHECKING:
    from numpy import *  # noqa: F403
else:
    from parallel_device.numpy._objects import NamespaceInfo as __array_namespace_info__  # noqa: F401
    from parallel_device.numpy._objects import c_, mgrid, ndarray, nditer, ogrid, r_, vectorize  # noqa: F401

    _wrap_module("numpy", globals())
    _from_numpy = globals()["__getattr__"]

    def __getattr__(name: str) -> object:
        if name in ("fft", "lib", "linalg", "random", "testing", "typing"):
            return _importlib.import_module(f"{__name__}.{name}")
        return _from_numpy(name)
