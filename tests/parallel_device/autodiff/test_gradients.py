"""The one rule across devices, and gradients that must raise rather than be wrong."""

import weakref

import numpy
import pytest

import collectives
import parallel_device as par
import parallel_device.numpy as np
from parallel_device import nn
from tests.support import assert_holds, assert_same, values

X, Y = values(0, (7, 3)), values(1, 7)


def serial_gradient(w):
    return 2 * X.T @ (X @ w - Y) / len(Y)


def loss_fn(w, x, y):
    return par.all_reduce(np.sum((x @ w - y) ** 2)) / len(Y)


def test_the_opening_program(device):
    x, y = device.shard((X, Y))
    w, serial = np.zeros(3), numpy.zeros(3)
    for _ in range(20):
        loss, g = par.value_and_grad(loss_fn)(w, x, y)
        expected = numpy.mean((X @ serial - Y) ** 2)
        w -= 0.1 * g
        serial -= 0.1 * serial_gradient(serial)
    assert_same(numpy.asarray(w), serial)
    assert float(loss) == pytest.approx(expected)


def test_the_values_of_the_design():
    with par.ParallelDevice(2) as device:
        x, w, b = device.pack([-0.5, 0.5]), np.ones(5), np.ones(5)
        with par.Tape() as tape:
            tape.watch([w, b])
            own = np.sum((x * w + b - [0, 1, 2, 3, 4]) ** 2)
            total = par.all_reduce(own)
        dw, db = tape.gradient(total, [w, b])
        assert (b - 0.01 * db).tolist() == pytest.approx([0.96, 1, 1.04, 1.08, 1.12])
        assert (w - 0.01 * dw).tolist() == pytest.approx([0.99] * 5)
        steps = [numpy.arange(5) * 0.02 + start for start in (0.99, 0.97)]
        assert_holds(device, b - 0.01 * tape.gradient(own, b), steps)
        assert tape.gradient(total, x) is None
    with par.ParallelDevice(3) as device:
        x, y = device.pack([1.0, 2.0, 3.0]), device.pack([10.0, 20.0, 30.0])
        assert (
            device.unpack(par.grad(lambda x: par.all_reduce(par.all_reduce(x) * y))(x)) == [60] * 3
        )
    a = numpy.arange(1.0, 10).reshape(3, 3)
    da, db = par.grad(lambda a, b: np.sum(a @ b), (0, 1))(a, 10 - a)
    assert da.tolist() == [[24, 15, 6]] * 3 and db.T.tolist() == [[12, 15, 18]] * 3


def test_a_regulariser_counts_once_and_dtypes_are_kept(device):
    w = values(2, 3, "f4")
    g = par.grad(lambda w, *data: loss_fn(w, *data) + np.sum(w * w))(w, *device.shard((X, Y)))
    assert g.replicated
    assert_same(numpy.asarray(g), (serial_gradient(w) + 2 * w).astype("f4"))


def test_inside_run_plain_arguments_are_varying_sources(device):
    w = values(2, 3)
    shares = device.run(lambda x, y: par.grad(loss_fn)(w, x, y), *device.shard((X, Y)))
    assert_same(numpy.asarray(par.all_reduce(shares)), serial_gradient(w))


def test_vjp_and_jvp(device):
    w, x = device.replicate(values(2, 3)), device.shard(X)
    (own, total), pull = par.vjp(lambda w: (x @ w, par.all_reduce(x.sum(0) * w)), w)
    assert_same(numpy.asarray(par.all_reduce(pull((own * 0 + 1, np.zeros(3)))[0])), X.sum(0))
    with pytest.raises(par.VaryingError):
        pull((own, total * device.device_ids))
    _, tangent = par.jvp(lambda w: loss_fn(w, x, device.shard(Y)), (w,), (np.ones(3),))
    assert float(tangent) == pytest.approx(serial_gradient(values(2, 3)).sum())


def test_a_custom_backward_gets_the_serial_cotangent(device):
    @par.custom_gradient
    def clipped(w):
        return w, lambda g: np.clip(g, -0.3, 0.3)

    w, data = values(2, 3), device.shard((X, Y))
    g = par.grad(lambda w: loss_fn(clipped(w), *data))(w)
    assert_same(numpy.asarray(g), serial_gradient(w).clip(-0.3, 0.3))


def test_custom_gradients_are_checked_and_go_to_second_order():
    def with_slope(factor):
        @par.custom_gradient
        def exp(x):
            y = np.exp(x)
            return y, lambda g: factor * g * y

        return exp

    par.check_gradients(with_slope(1), (values(0, 3),), order=2)
    with pytest.raises(AssertionError, match="finite differences"):
        par.check_gradients(with_slope(1.01), (values(0, 3),))


@pytest.mark.parametrize(
    "code",
    [
        "float(x[0])",
        "numpy.asarray(x)",
        "x.tolist()",
        "numpy.zeros(3).__setitem__(..., x)",
        "numpy.add(x, 1, out=numpy.zeros(3))",
        "device.unpack(x)",
        "device.unshard(x)",
        "device.run(abs, x)",
        "device.run(lambda: x * 2)",
        "par.send(x, 0)",
        "np.unique(x)",
        "par.custom_gradient(lambda y: (y * x, print))(x)",
    ],
)
def test_nothing_cuts_a_gradient_silently(code):
    with par.ParallelDevice(2) as device:
        space = {"np": np, "numpy": numpy, "par": par, "device": device}
        with pytest.raises(TypeError, match="stop_gradient"):
            par.grad(lambda x: eval(code, {**space, "x": x}))(np.ones(3))


@pytest.mark.parametrize(
    "code",
    [
        "y = x * 2; y.reshape(-1)[0] = x[1]",
        "y = np.ones(3); y.T[0] = x[0]",
    ],
)
def test_a_write_that_a_tape_cant_follow_raises(code):
    def f(x):
        exec(code, space := {"np": np, "x": x})
        return space["y"].sum()

    with pytest.raises(TypeError, match="another view"):
        par.grad(f)(numpy.ones(3))


def test_saved_host_arrays_are_copied_and_ties_share():
    def f(x):
        y = x * host
        host[:] = 0
        return y.max(), host

    host = numpy.array([1.0, 2, 2])
    assert par.grad(f, has_aux=True)(numpy.ones(3))[0].tolist() == [0, 1, 1]
    with pytest.raises(TypeError, match="astype"):
        par.grad(np.sum)(numpy.arange(3))


@pytest.mark.slow
def test_a_long_tape_is_not_recursive_and_frees_what_it_doesnt_need():
    def f(x):
        first = weakref.ref(x := x + 1)
        for _ in range(100_000):
            x = x + 1
        assert first() is None
        return x

    assert par.grad(f)(1.0) == 1


def test_a_dropped_tape_frees_what_it_saved_at_once():
    with par.ParallelDevice(1):
        x = np.ones(3)
        with par.Tape() as tape:
            tape.watch(x)
            saved = weakref.ref(np.exp(x))
    assert saved() is not None
    del tape
    assert saved() is None


def test_host_values_that_differ_between_processes_are_caught():
    def work(comm):
        with par.ParallelDevice(1, comm=comm) as device:
            with pytest.raises(par.MismatchError, match="rank 2"):
                par.grad(lambda w: par.all_reduce(np.sum(w * device.device_ids)))(
                    values(comm.rank // 2, 3)
                )

    collectives.run_threads(3, work)


def test_nn_is_stable_and_refuses_wrong_labels():
    logits = numpy.array([[1e4, -1e4, -numpy.inf], [0, 0, -numpy.inf]], "f4")
    loss, g = par.value_and_grad(lambda x: nn.cross_entropy(x, [1, 0]).sum())(logits)
    assert loss == pytest.approx(2e4 + numpy.log(2)) and g.tolist() == [[1, -1, 0], [-0.5, 0.5, 0]]
    assert nn.softmax(logits).tolist() == [[1, 0, 0], [0.5, 0.5, 0]]
    assert nn.logsumexp(logits, 0).tolist() == [1e4, 0, -numpy.inf]
    assert nn.segment_prod([2.0, 3.0], [2, 2], 3).tolist() == [1, 1, 6]
    assert nn.segment_mean([2, 3], [0, 0], 2).tolist() == [2.5, 0]
    for labels in ([0, 3], [-1, 0]):
        with pytest.raises(ValueError, match="from 0 to 2"):
            nn.cross_entropy(logits, labels)
