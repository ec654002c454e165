import numpy


def empty_pinned(shape, dtype=float, order="C"):
    return numpy.empty(shape, dtype, order)
