"""A replay on a GPU is fused, and leaves the host nothing to wait for and little to do."""

import ml_dtypes
import numpy
import pytest

import parallel_device as par
import parallel_device.numpy as np
from collectives.arrays.devices import Gpu, gpu_count
from examples import transformer
from tests.support import assert_same, values

cupy = pytest.importorskip("cupy")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not gpu_count(), reason="there is no GPU")]
stand_in = pytest.mark.skipif(not hasattr(cupy, "IS_STAND_IN"), reason="needs the stand-in")


def stencil(u, v, k):
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def adam(u, v, k):
    v += 0.1 * (u * u - v)
    u -= 0.01 * u / (np.sqrt(abs(v)) + 1e-8)


def mixed(u, v, k):
    gate = np.where((k % 3 == 1) & (u > v[0]), np.tanh(u) ** 2, np.maximum(np.exp(-v), k))
    return (gate * u.sum()).astype("f4").T + 1, (k * k - 3).astype("i1") * 2, ~np.isfinite(u / v)


def aliased(u, v, k):
    u += 1
    return (v * 2 + u,)


def overflowing(u, v, k):
    large = k.astype("i4") | (2**31 - 4)
    return large + 7 < large, np.maximum(large + 7, large), abs(large * large) < 0


PROGRAMS = [stencil, adam, mixed, aliased, overflowing]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_fused_groups_give_the_eager_results(program, dtype):
    host = values(0, (40, 30), dtype), values(1, (40, 30), dtype), values(2, (40, 30), "i2")
    with par.ParallelDevice(["cuda:0"]) as device:
        traced, outcomes = par.function(program), []
        for f in (program, traced, traced):
            u, v, k = device.replicate(host)
            v = u[::-1] if program is aliased else v
            outcomes.append([u, v, *(f(u, v, k) or ())])
            assert f is program or "fused_" in str(traced)
        for ours, right in zip(outcomes[2], outcomes[0], strict=True):
            assert_same(numpy.asarray(ours), numpy.asarray(right))


def moves(x, ids):
    first, second = np.split(np.pad(np.roll(np.take(x, ids, 0), 1, 1), 1), 2)
    half = first.astype(ml_dtypes.bfloat16)[None]
    return (half @ half.mT).sum() + np.tile(np.pad(second, 1, "reflect"), 2).sum()


def transformer_step(device):
    def model():
        block = transformer.Block(*(values(i, (8, 8), "f4") for i in range(6)))
        return transformer.Model(values(6, (128, 8), "f4"), values(7, (9, 8), "f4"), [block])

    state = transformer.State(model(), model(), model(), numpy.zeros((), "f4"))
    state = device.replicate(state)
    tokens = device.distribute(values(8, (16, 10), "u1") % 128)
    return transformer.step, (state, tokens, True)


def moving_step(device):
    return par.function(par.grad(moves)), device.replicate((values(0, (9, 80)), numpy.arange(8)))


@stand_in
@pytest.mark.parametrize("make", [transformer_step, moving_step])
def test_a_replay_waits_for_nothing_and_sends_no_array_from_the_host(make, monkeypatch):
    def put(self, x, copy=False):
        assert isinstance(x, cupy.ndarray) or not numpy.ndim(x)
        return usual(self, x, copy)

    with par.ParallelDevice(["cuda:0", "cuda:1"]) as device:
        step, args = make(device)
        step(*args)
        assert "def replay" in str(step)
        waits, usual = cupy.cuda.synchronisations[0], Gpu.put
        monkeypatch.setattr(Gpu, "put", put)
        step(*args)
        assert cupy.cuda.synchronisations[0] == waits
