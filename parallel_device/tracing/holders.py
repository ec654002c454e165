"""What the objects of Python and NumPy hold where no `__dict__` shows it."""

import functools
import gc
import operator
import types
import weakref
from typing import Any

import numpy as np

from parallel_device.tracing.slots import read_attribute

# Objects that only hold a function, and the attributes in which they do.
WRAPPERS = (
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial),
    *(functools.partialmethod, functools.cached_property, property, staticmethod, classmethod),
)
_WRAPPED = ("__wrapped__", "__func__", "__self__", "func", "args", "keywords", "fget", "fset")
# Only the garbage collector is told what these hold.
_SEALED: tuple[type, ...] = (
    *(types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
    *(operator.itemgetter, operator.methodcaller, type(functools.cache(abs))),
)


def held_by(value: Any) -> list[object]:
    """Return what the object was made from, and what it has cached. Some may be `ABSENT`."""
    if isinstance(value, np.ufunc):  # one from `np.frompyfunc` has a Python function
        return list(filter(callable, gc.get_referents(value)))
    if isinstance(value, WRAPPERS):
        held = {name: read_attribute(value, name) for name in _WRAPPED}
        if isinstance(held["__self__"], types.ModuleType):  # of a function that is written in C
            del held["__self__"]
        return list(held.values())
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, _SEALED):
        own = read_attribute(value, "__dict__")
        return [x for x in gc.get_referents(value) if x is not own and not isinstance(x, type)]
    return [read_attribute(value, "__wrapped__")] if callable(value) else []
