"""A followed value never turns into a constant unseen: the gradient is right, or is refused."""

from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import parallel_device as par
import parallel_device.numpy as np

X = numpy.array([1.0, 2, 3])


def elsewhere(f):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(f).result()


ROUTES = {
    "object": lambda x: x.astype(object).astype(float),
    "structured": lambda x: x.view([("a", "f8")])["a"],
    "text": lambda x: x.astype(str).astype(float),
    "base": lambda x: (2 * x)[1:].base,
    "an op on a thread": lambda x: elsewhere(lambda: x * x),
    "a read on a thread": lambda x: elsewhere(lambda: numpy.asarray(x)) * x,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_off_the_tape_is_refused(route):
    def f(x):
        return (ROUTES[route](x) + x).sum()

    with pytest.raises(TypeError):
        par.grad(f)(X)
    with pytest.raises(TypeError):
        par.jvp(f, (X,), (X,))


def test_only_bools_and_integers_have_no_slope():
    slope = par.grad(lambda x: (x * x.astype(int) * (x > 1)).sum())(X)
    assert slope.tolist() == [0, 2, 3]


def test_a_tensor_is_free_on_any_thread_once_its_tape_has_closed():
    with par.ParallelDevice(2):
        with par.Tape() as tape:
            tape.watch(w := np.asarray(X))
            y = w * w
        assert elsewhere(lambda: y + w).tolist() == [2, 6, 12]
