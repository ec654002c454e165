"""What a tape keeps: copies of values that are overwritten, and less under `remat`."""

import tracemalloc

import numpy
import pytest
from scipy import sparse
from threadpoolctl import threadpool_limits

import parallel_device as par
import parallel_device.numpy as np
from collectives.backend import device_of_array
from parallel_device import nn
from tests.support import assert_same, values

X, W = values(0, (7, 3)), values(1, (3, 3))


def same(f):
    return f


def host(x):
    return numpy.asarray(x)


def burgers(u, in_place):
    u = u * 1
    for _ in range(4):
        change = 0.1 * u[1:-1] * (u[2:] - u[:-2]) + np.sin(u)[1:-1]
        if in_place:
            u[1:-1] -= change
            u *= u[3].copy()
        else:
            u = np.concatenate([u[:1], u[1:-1] - change, u[-1:]])
            u = u * u[3]
    return (u * u).sum()


def test_time_stepping_in_place(device):
    gradient, expected = par.grad(burgers), par.grad(burgers)(np.array(X / 3), False)
    traced = par.function(gradient)
    for u in (np.array(X / 3), device.distribute(X / 3)):
        for f in (gradient, traced, traced, par.grad(par.remat(burgers))):
            assert_same(host(f(u, True)), host(expected))
    par.check_gradients(lambda u: burgers(u, True), (np.array(X / 3),), order=2)


def zero(array):
    with device_of_array(array).scope():
        array.fill(0)


WRITES = {
    "operator": lambda device, x, early: x.__imul__(0),
    "view": lambda device, x, early: x.T.fill(0),
    "unpack": lambda device, x, early: zero(device.unpack(x)[-1]),
    "an earlier unpack": lambda device, x, early: zero(early[0]),
    "run": lambda device, x, early: device.run(lambda own: own.fill(0), x),
    "closed over": lambda device, x, early: device.run(lambda: x.fill(0)),
    "replay": lambda device, x, early: zeroed(x),
}


@par.function
def zeroed(x):
    x[...] = 0


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("wrap", [same, par.remat])
def test_a_saved_value_outlives_any_write(device, write, wrap):
    zeroed(device.shard(X))
    x, w = device.shard(X), np.ones(3)
    early = device.unpack(x) if "earlier" in write else None
    with par.Tape() as tape:
        tape.watch(w)
        loss = wrap(lambda: par.all_reduce((np.sin(x) * x * w).sum()))()
    WRITES[write](device, x, early)
    assert_same(host(tape.gradient(loss, w)), (numpy.sin(X) * X).sum(0))


@pytest.mark.parametrize("form", [numpy.array, sparse.csr_array])
def test_a_host_matrix_in_a_loop_is_kept_once_and_as_it_was(form):
    dense = values(2, (200, 200)) / 15

    def f(u):
        matrix = form(dense)
        for step in range(40):
            u = matrix @ u
            if step == 20:
                matrix *= 2
        return u.sum()

    gradient, peak = measured(par.grad(f), numpy.ones(200))
    assert_same(gradient, 2**19 * numpy.linalg.matrix_power(dense, 40).sum(0))
    assert peak < 10 * dense.nbytes


def layer(w, x, rng):
    x = np.tanh(x @ w) * (rng.random(x.shape) > 0.3)
    x = x - par.all_reduce(x.sum(0)) / 7
    x[:, 0] *= x[:, 1]
    return nn.softmax(x) + np.random.normal(size=3)


def network(w, x, rng, wrap):
    def pair(x):
        for scale in (1, 2):  # by the backward pass, `scale` is always 2
            x = wrap(lambda x: layer(w * scale, x, rng))(x)  # noqa: B023
        return x

    return par.all_reduce((wrap(pair)(wrap(pair)(x)) ** 2).sum())


def test_remat_gives_the_same_bits_and_draws(device):
    x, results = device.shard(values(3, (2 * device.size, 3))), []
    for wrap, outer in ((same, same), (par.remat, same), (par.remat, par.function)):
        np.random.seed(0)
        step, rng = outer(par.grad(network)), device.rng(1)
        results.append([host(step(np.array(W), x, rng, wrap)) for _ in range(3)])
    for ours in results[1:]:
        assert_same(numpy.array(ours), numpy.array(results[0]), exact=True)


def test_remat_of_distributed_arrays_and_to_second_order(device):
    def block(w, x):
        mask = np.random.default_rng(0).random(X.shape) > 0.3
        return np.cumsum(np.sin(x @ w) * mask, 0)[::-1] * x.mean()

    def loss(w, x, wrap=par.remat):
        return (wrap(block)(w, wrap(block)(w, x)) ** 2).mean()

    w, x = device.distribute(W, 1), device.distribute(X)
    for ours, right in zip(par.grad(loss, (0, 1))(w, x), par.grad(loss, (0, 1))(W, X, same)):
        assert_same(host(ours), host(right))
    par.check_gradients(loss, (w, x), order=2)


def test_remat_runs_the_function_once_and_repeats_no_effect(device):
    calls, total, n = [], np.zeros(3), device.size

    @par.remat
    def f(x):
        calls.append(1)
        total[...] += 1
        par.send(device.device_ids, (device.device_ids + 1) % n)
        return np.exp(x * total) * (par.all_reduce(par.recv((device.device_ids - 1) % n)) + 1)

    gradient = par.grad(lambda x: (f(x) + f(x)).sum())(np.array(W))
    assert len(calls) == 2 and total.tolist() == [2, 2, 2]
    assert_same(host(gradient), (numpy.exp(W) + 2 * numpy.exp(2 * W)) * (n * (n - 1) // 2 + 1))


def measured(f, *args):
    tracemalloc.start()
    result, peak = f(*args), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, peak


def peak_of_replay(f, *args):
    traced = par.function(f)
    traced(*args)
    return max(measured(traced, *args)[1] for _ in range(3))


def test_remat_more_than_halves_the_peak():
    def four_activations(w, x):
        return np.tanh(np.sin(np.cos(np.tanh(x @ w)) @ w))

    def loss(w, x, block):
        for _ in range(16):
            x = block(w, x)
        return x.sum()

    with threadpool_limits(1), par.ParallelDevice(1):  # BLAS's threads crawl on a busy machine
        w, x = np.array(values(4, (32, 32))), np.array(values(5, (2048, 32)))
        for peak in (lambda f, *args: measured(f, *args)[1], peak_of_replay):
            kept = peak(par.grad(loss), w, x, four_activations)
            for block in (par.remat(four_activations), par.function(par.remat(four_activations))):
                assert peak(par.grad(loss), w, x, block) < 0.45 * kept


def test_a_value_that_vjp_has_returned_may_be_changed():
    y, pullback = par.vjp(numpy.tanh, X)
    y -= 1
    assert_same(pullback(X)[0], X / numpy.cosh(X) ** 2)


def test_a_custom_gradient_has_its_arguments_as_they_were():
    cube = par.custom_gradient(lambda u, k: (k * u**3, lambda g: (3 * g * k * u**2, None)))

    def f(u):
        y = cube(u := u * 1, k := numpy.ones(()))
        u *= 2
        k *= 5
        return y

    assert (par.grad(f)(numpy.ones(())), par.grad(par.grad(f))(numpy.ones(()))) == (3, 6)
    with pytest.raises(TypeError, match="writes into an argument"):
        par.grad(par.custom_gradient(lambda u: (u.__imul__(2).sum(), print)))(X)
