import contextlib

import numpy
from cupy import _differences, cuda


def empty_pinned(shape, dtype=float, order="C"):
    array = numpy.empty(shape, dtype, order)
    cuda.pinned[array.ctypes.data] = array
    return array


@contextlib.contextmanager
def errstate(*, linalg):
    _differences.errors.linalg = linalg
    try:
        yield
    finally:
        _differences.errors.linalg = "ignore"
