"""Values on their way onto a device, and NumPy's odd corners: its answer, or a refusal."""

import gc
import tracemalloc

import numpy
import pytest

import parallel_device as par
import parallel_device.numpy as np
from tests.support import assert_holds

MASKED = numpy.ma.masked_equal([1.0, 2, -999, 4], -999)
WAYS_ON = """
device.shard(m) | device.replicate(m) | device.pack([m, m]) | device.shard({'a': [m]}) | x + m
np.add(x, m) | np.concatenate([x, m]) | x.__setitem__(..., m) | par.all_reduce(m)
device.run(lambda: m) | next(iter(device.prefetch([m]))) | par.grad(np.sum)(m)
par.save('unused', {'m': m})
"""


@pytest.mark.parametrize("code", WAYS_ON.strip().replace("\n", " | ").split(" | "))
def test_no_way_onto_a_device_drops_a_mask(code):
    with par.ParallelDevice(2) as device, pytest.raises(TypeError, match="(?i)mask"):
        eval(code, {"par": par, "np": np, "device": device, "m": MASKED, "x": np.ones(4)})


@pytest.mark.host_only
@pytest.mark.parametrize(
    "code",
    [
        "np.apply_along_axis(rng.permutation, 1, rows)",
        "np.apply_over_axes(lambda a, axis: rng.permutation(a).max(axis), rows[:, :2], [1])",
        "np.piecewise(rows, [rows > 3], [rng.permutation, 0])",
    ],
)
def test_a_callback_with_state_runs_once_for_replicated_input(device, code):
    ours, serial = (
        eval(
            code, {"np": m, "rng": numpy.random.default_rng(0), "rows": m.arange(12).reshape(2, 6)}
        )
        for m in (np, numpy)
    )
    assert ours.replicated
    assert_holds(device, ours, [serial] * device.size)


def test_nditer_reads_but_refuses_to_write_into_a_copy():
    with par.ParallelDevice(2):
        a = np.arange(3.0)
        assert [float(item) for item in np.nditer(a)] == [0, 1, 2]
        with pytest.raises(TypeError, match="nditer"):
            np.nditer(a, op_flags=["readwrite"])


@pytest.mark.host_only
def test_flat_and_scalars_and_broadcasts_are_as_in_numpy(device):
    assert (np.array([[0, 1], [1, 2]]).flat == 1).tolist() == [False, True, True, False]
    assert isinstance(np.arange(3)[0], np.integer) and isinstance(np.arange(3).mean(), np.floating)
    assert not isinstance(np.arange(3), np.generic) and not isinstance(np.array(1), np.generic)
    assert np.broadcast_to(0.0, (1000, 1000)).strides == (0, 0)


@pytest.mark.slow
def test_run_keeps_nothing():
    device = par.ParallelDevice(2)
    x = device.shard(numpy.ones(2**18))
    tracemalloc.start()
    for _ in range(50):
        device.run(lambda x: par.all_reduce(x).sum(), x)
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 8 << 20


@pytest.mark.host_only
def test_a_generators_state_can_be_restored_and_advanced(device):
    draws = []
    for rng in (np.random.default_rng(0), numpy.random.default_rng(0)):
        state = rng.bit_generator.state
        rng.random()
        rng.bit_generator.state = state
        rng.bit_generator.advance(5)
        draws.append(rng.random(3))
    assert_holds(device, draws[0], [draws[1]] * device.size)


def test_an_integer_scalar_repeats_a_list(device):
    count = device.replicate(np.array([1, 2])).sum()
    assert [0] * count == [0, 0, 0] and count * ("a",) == ("a", "a", "a")
    assert (device.replicate(np.array([3])) * [2]).tolist() == [6]
