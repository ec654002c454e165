"""numpy.random. Inside a device, every device draws the same numbers; see `device.rng`."""

import functools as _functools
from collections.abc import Callable as _Callable
from typing import TYPE_CHECKING

import numpy as _np

from parallel_device.core.arguments import arrays_in as _arrays_in
from parallel_device.core.base_device import BaseParallelDevice as _Device
from parallel_device.core.context import CURRENT as _CURRENT
from parallel_device.numpy._wrappers import wrap_module as _wrap_module
from parallel_device.spmd import generators as _generators

_ALIASES = {"ranf": "random_sample", "sample": "random_sample"}


def _device(*values: object) -> _Device | None:
    tensors = _arrays_in(values, [])
    return tensors[0]._device if tensors else _CURRENT.get()


def _global_function(name: str) -> _Callable[..., object]:
    original = getattr(_np.random, name)

    @_functools.wraps(original)
    def function(*args: object, **kwargs: object) -> object:
        device = _device(args, kwargs)
        if name in ("seed", "set_state"):
            if name == "seed" and device and next(iter((*args, *kwargs.values())), None) is None:
                shared = _generators.shared(device, _np.random.default_rng, None)
                args, kwargs = (int(shared.integers(2**32)),), {}
            original(*args, **kwargs)
            for stream in list(_generators.GLOBAL_STREAMS.values()):
                stream.follow_host()
            return None
        if device is None:
            return original(*args, **kwargs)
        stream = _generators.GLOBAL_STREAMS.setdefault(device, _generators.GlobalStream(None))
        if name == "get_state":
            return stream.source().get_state(*args, **kwargs)  # type: ignore[call-overload]
        return stream.draw(device, _ALIASES.get(name, name), args, kwargs)

    return function


def _seeded(factory: _generators.Factory, seed: object) -> object:
    device = _device(seed)
    if type(seed) is _generators.Generator:
        return seed
    return factory(seed) if device is None else _generators.shared(device, factory, seed)


class _RandomStateType(type):
    """Makes `RandomState` stand for NumPy's class in isinstance."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _np.random.RandomState)


if TYPE_CHECKING:
    from numpy.random import *  # noqa: F403
else:

    @_functools.wraps(_np.random.default_rng)
    def default_rng(seed: object = None) -> object:
        return _seeded(_np.random.default_rng, seed)

    class RandomState(metaclass=_RandomStateType):
        """As numpy.random.RandomState."""

        def __new__(cls, seed: object = None) -> object:
            return _seeded(_np.random.RandomState, seed)

    for _name in _np.random.__all__:
        if _name in _ALIASES or hasattr(_np.random.RandomState, _name):
            globals()[_name] = _global_function(_name)
    _wrap_module("numpy.random", globals())
