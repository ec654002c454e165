"""par.function gives the eager result."""

import math
import sys
import warnings

import numpy
import pytest

import parallel_device as par
import parallel_device.numpy as np
from collectives.arrays.devices import to_host
from parallel_device import nn
from tests.parallel_device.autodiff.test_rules import ARGUMENTS, CASES, WRITES, function_of, listed
from tests.support import Runs, assert_same, values

pytestmark = [
    pytest.mark.filterwarnings("error:par.function"),
    pytest.mark.filterwarnings("ignore:CuPy"),
]


def counted(f):
    traces = Runs()

    def counting(*args, **kwargs):
        traces.note()
        return f(*args, **kwargs)

    traced = par.function(counting)
    traced.traces = traces
    return traced


def assert_equal_tensors(device, ours, eager):
    for a, b in zip(ours, eager, strict=True):
        assert a.replicated == b.replicated
        for left, right in zip(device.unpack(a), device.unpack(b)):
            assert_same(left, to_host(right), exact=True)


@pytest.mark.parametrize("width", [4, 300])
def test_a_training_step(device, width):
    def loss(params, x, y):
        return par.all_reduce(nn.cross_entropy(nn.relu(x @ params["w"]) @ params["v"], y).sum())

    def step(params, x, y, rate):
        value, grads = par.value_and_grad(loss)(params, x, y)
        return [value, *(params[key] - rate * grads[key] for key in params)]

    traced = counted(step)
    for seed in range(3):
        params = device.replicate(
            {"w": values(seed, (width, width)), "v": values(seed, (width, 3))}
        )
        data = device.shard((values(seed + 5, (9, width)), numpy.arange(seed, seed + 9) % 3))
        assert_equal_tensors(device, traced(params, *data, rate=0.1), step(params, *data, rate=0.1))
    assert len(traced.traces) == 1 and "matmul" in str(traced)


@pytest.mark.parametrize("statement", [False, True])
def test_every_rule_replays(statement):
    for code in listed(WRITES if statement else CASES):
        f = function_of(code, statement)
        eager = par.grad(lambda *xs, f=f: f(*xs).sum().real, (0, 1, 2))
        traced = counted(eager)
        for arguments in (ARGUMENTS, [1.1 - x for x in ARGUMENTS]):
            for ours, right in zip(traced(*arguments), eager(*arguments)):
                numpy.testing.assert_array_equal(ours, right, err_msg=code)
        assert len(traced.traces) == 1


def test_value_dependent_shapes_and_uneven_collectives_replay(device):
    def step(x):
        return par.value_and_grad(lambda x: (par.all_gather(x[x > 0]) ** 2).sum())(x)

    traced = counted(step)
    for seed in range(3):
        x = device.shard(values(seed, 11))
        assert_equal_tensors(device, traced(x), step(x))
    assert len(traced.traces) == 1


def test_a_replay_repeats_writes_and_draws_and_reads_closures_afresh(device):
    total, scale, generator = np.zeros(2), np.ones(()), np.random.default_rng(0)

    @counted
    def add(x):
        total[...] += scale * generator.random(2) * generator.random()
        x += device.device_ids
        return x[:1]

    reference, expected = numpy.random.default_rng(0), 0
    for turn in range(1, 4):
        scale[...], x = turn, np.zeros(2)
        view = add(x)
        view += 1
        expected = expected + turn * reference.random(2) * reference.random()
        assert not x.replicated
        assert device.unshard(x[:1]).tolist() == [rank + 1 for rank in range(device.size)]
    assert_same(numpy.asarray(total), expected)
    assert len(add.traces) == 1


def test_a_traced_gradient_of_a_summed_loss_can_be_differentiated(device):
    def loss(w):
        return par.all_reduce((w * (device.device_ids + 1.0)).sum()) ** 2

    def curvature(slope):
        return device.unpack(par.grad(lambda w: (slope(w) ** 2).sum())(w))[0]

    w, traced = device.replicate(values(0, (3, 2))), par.function(par.grad(loss))
    for _ in range(3):
        traced(w)
    assert_same(curvature(traced), to_host(curvature(par.grad(loss))))


def test_a_librarys_attribute_is_guarded(monkeypatch):
    pytest.importorskip("scipy.constants")
    import scipy

    traced = par.function(lambda x: x * scipy.constants.g + len(sys.argv))
    for g, argv in ((9.8, []), (9.8, []), (1.6, []), (1.6, ["a"])):
        monkeypatch.setattr(scipy.constants, "g", g)
        monkeypatch.setattr(sys, "argv", argv)
        assert_same(traced(values(0, 3)), values(0, 3) * g + len(argv))


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda n: (n, 1), lambda: math.setting[0]),
        (lambda n: {"n": n}, lambda: math.setting["n"]),
        (lambda n: numpy.full(3, n), lambda: math.setting),
        (numpy.float32, lambda: math.setting),
        (lambda n: lambda: n, lambda: math.setting()),
        (lambda n: (math.floor, math.ceil)[n % 2], lambda: math.setting(1.5)),
    ],
)
def test_any_kind_of_a_librarys_attribute_is_guarded(monkeypatch, make, read):
    traced = counted(lambda x: x * read())
    for n in (2, 2, 3):
        monkeypatch.setattr(math, "setting", make(n), raising=False)
        for _ in range(2):
            assert_same(traced(values(0, 3)), values(0, 3) * read())
    assert len(traced.traces) <= 3


def test_a_replay_can_be_differentiated(device):
    x = device.shard(values(0, 5))
    traced = counted(lambda w: par.all_reduce(np.sin(x * w).sum()) * par.stop_gradient(w))
    for w in (1.0, 2.0, 3.0):
        assert float(par.grad(traced)(w)) == pytest.approx(
            w * values(0, 5) @ numpy.cos(values(0, 5) * w)
        )
    assert len(traced.traces) == 1


@pytest.mark.parametrize("f", [lambda x: x * 2 if x.sum() > 0 else x, lambda x: x * len(x[x > 0])])
def test_reading_a_value_stays_eager_with_one_warning(f):
    traced = par.function(f)
    with pytest.warns(UserWarning, match=r"test_function.py:\d+") as caught:
        for x in ([1.0, 2.0], [-1.0, -2.0], [3.0, -1.0, 1.0]):
            assert_same(traced(numpy.array(x)), f(numpy.array(x)))
    assert len(caught) == 1


def test_the_same_arguments_again_are_no_new_signature(device):
    x, traced = np.ones(2), counted(lambda a, b: a + b)
    assert [traced(x, x).tolist() for _ in range(3)] == [[2, 2]] * 3 and len(traced.traces) == 1


def test_a_name_that_gets_another_tensor_is_seen(device):
    class Model:
        @par.function
        def __call__(self):
            return self.weights[0] * scale

    model = Model()
    for weight, factor in ((1, 2), (3, 2), (3, 5)):
        model.weights, scale = [np.array(weight)], np.array(factor)
        assert int(model()) == int(model()) == weight * factor


def test_a_replay_changes_containers_of_host_arrays():
    @counted
    def step(params):
        params["w"][0] = params["w"][0] * 2

    inner = [numpy.ones(2)]
    for _ in range(3):
        step({"w": inner})
    assert inner[0].tolist() == [8, 8] and type(inner[0]) is numpy.ndarray and len(step.traces) == 1


def test_the_signature_and_the_bounded_cache():
    traced = counted(lambda x, k: x * k)
    for k in (1, 1.0, True, 1):
        assert_same(traced(numpy.arange(2), k), numpy.arange(2) * k)
    assert len(traced.traces) == 3
    with pytest.warns(UserWarning, match="traced anew"):
        for k in range(100):
            traced(numpy.arange(2), k)
    assert str(traced).count("def ") == 32


def test_an_error_in_a_replay_names_the_line_and_dead_code_is_dropped():
    @par.function
    def pick(x, i):
        np.tanh(x)
        par.all_reduce(x)
        return x[i]

    with par.ParallelDevice(2) as device:
        pick(np.ones(2), device.pack([0, 1]))
        with pytest.raises(
            IndexError, match=f"(?s)device 1.*py:{pick.__wrapped__.__code__.co_firstlineno + 4}"
        ):
            pick(np.ones(2), device.pack([0, 2]))
    assert "all_reduce" in str(pick) and "tanh" not in str(pick)


@pytest.mark.mpi(min_size=2)
def test_a_loss_travels_with_its_gradient_unless_a_rank_is_eager():
    warnings.resetwarnings()  # under a filter that could raise, replays aren't optimised
    device = par.ParallelDevice(1)
    data, rank = values(0, (4 * device.size, 3)), device.process_index
    x, w = device.shard(data), device.replicate(values(1, 3))

    def step(w, scale):
        return par.value_and_grad(lambda w: par.all_reduce(((x @ w) ** 2).sum()) / scale)(w)

    def collectives_of(call):
        before, (loss, slope) = device.comm.group.lock.calls, call(w, 2)
        assert_same(numpy.asarray(loss), ((data @ values(1, 3)) ** 2).sum() / 2)
        assert_same(numpy.asarray(slope), data.T @ data @ values(1, 3))
        return device.comm.group.lock.calls - before

    traced = par.function(step)
    traced(w, 2), traced(w, 3), str(traced)  # which optimises both
    assert collectives_of(traced) == 1
    assert collectives_of(traced if rank else step) == 2
    with pytest.raises(par.MismatchError, match="the target counts as replicated"):
        traced(w, 2 + (rank == 0))
