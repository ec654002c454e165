"""Comparable snapshots of the Python values that a trace takes as constants."""

import array
import datetime
import decimal
import enum
import fractions
import logging
import numbers
import pathlib
import random
import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from collectives.backend import on_gpu, to_host

IMMUTABLE = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, slice, frozenset),
    *(np.number, np.bool_, np.datetime64, np.dtype, decimal.Decimal, fractions.Fraction),
    *(datetime.date, datetime.timedelta, pathlib.PurePath, re.Pattern),
)
GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
BUFFERS = (np.ndarray, np.void, bytearray, memoryview, array.array)

# What the functions of numpy.random, and those of random, draw from.
GLOBAL_STREAMS = (np.random.mtrand._rand, random.random.__self__)  # type: ignore[attr-defined]

Snapshot = Callable[[Any], object]


def is_immutable(value: object) -> bool:
    return issubclass(type(value), IMMUTABLE) and not isinstance(value, enum.Enum)


def exact(value: Any) -> object:
    """Return a key that tells apart what is equal but traces differently: 1, 1.0 and True, or 0.0
    and -0.0; inside a slice, a set or a tuple too."""
    kind = type(value)
    if isinstance(value, numbers.Number) and not isinstance(value, int):
        return kind, value.tobytes() if isinstance(value, np.generic) else repr(value)
    if isinstance(value, slice | range):
        return kind, exact((value.start, value.stop, value.step))
    if isinstance(value, tuple | list | set | frozenset):  # equal sets may iterate differently
        return kind, *map(exact, value)
    if isinstance(value, Hashable):
        return kind, value
    return kind, id(value), value  # an array's == gives no bool


def array_form(value: Any) -> object:
    return value.dtype, value.shape


def array_contents(value: Any) -> object:
    host = to_host(value) if on_gpu(value) else np.asanyarray(value)
    data = exact(host.ravel().tolist()) if host.dtype.hasobject else np.asarray(host).tobytes()
    mask = np.ma.getmaskarray(host).tobytes() if hasattr(host, "mask") else None
    has_fill = isinstance(host, np.ma.MaskedArray) and host is not np.ma.masked
    fill = repr(host.fill_value) if has_fill else None
    return type(value), host.dtype, host.shape, host.strides, data, mask, fill


def _frozen(state: object) -> object:
    if isinstance(state, dict):
        return tuple(map(_frozen, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state


def generator_state(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return _frozen(generator.get_state(legacy=False))
    if isinstance(generator, np.random.SeedSequence):
        return generator.n_children_spawned
    bits = getattr(generator, "bit_generator", generator)
    return _frozen(bits.state), getattr(bits.seed_seq, "n_children_spawned", 0)


def logger_level(logger: logging.Logger) -> object:
    return logger.getEffectiveLevel(), logger.manager.disable, logger.disabled


def snapshot_of(value: object) -> Snapshot | None:
    """Return the function that copies out a generator's, buffer's or set's contents; else None."""
    kind = type(value)  # not `isinstance`, which takes a device's generator for NumPy's
    if issubclass(kind, (*GENERATORS, np.random.SeedSequence)):
        return generator_state
    if issubclass(kind, BUFFERS) or on_gpu(value):
        return array_contents
    return exact if isinstance(value, set) else None
