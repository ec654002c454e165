"""Errors are NumPy's, on every rank, and leave the device usable."""

import warnings

import numpy as np
import pytest

import parallel_device as par
from tests.parallel_device.distributed.layouts import assert_matches, cases
from tests.support import values

X = values(0, (7, 5))

WRONG = """
x + x.T | x[7] | x[0, 0, 0] | x[1.5] | x[::0] | x.sum(2) | x.reshape(4, -1) | x @ x | x.transpose(0)
x.__setitem__(0, x[:, 0]) | x.__setitem__((0, 0), x[0]) | x[0].__iadd__(x) | i.__iadd__(x) | x & x
np.add(x, 1, out=x[:3]) | np.concatenate([x, x.T]) | np.stack([x, x[1:]]) | x[:0].max() | float(x)
np.broadcast_to(x, (7, 6)) | np.einsum('ij,ij', x, x.T) | x.dot(x) | np.sort(x, 3) | x.argmax(2)
np.broadcast_to(x, (2, 7, 5)).fill(0) | x.diagonal().__iadd__(1) | x.squeeze(0) | x.item() | hash(x)
np.tensordot(x, x, 1) | np.where(x > 0, x, x.T) | x.mean((0, 0)) | np.pad(x, -1) | np.split(x, 2)
np.average(x, weights=x[0]) | x.T.reshape(35, copy=False) | i.astype('u1').__setitem__(0, 300)
"""
# Only some devices can see these.
WRONG_VALUES = """
i ** (5 - i) | np.take_along_axis(x, i[:, :1] * 2, 1) | np.linalg.inv((30 - i)[:, :1, None] * 1.0)
np.choose(i // 30, [x]) | np.nanargmax(np.where(i > 29, np.nan, x), 1)
i.astype('U2').astype('?')[9] | np.average(x, 1, i < 30)
np.asarray_chkfinite(np.where(i > 33, np.inf, 0))
np.where(i > 33, 'é', 'e').astype('S')
"""


@pytest.mark.host_only
def test_numpys_errors_on_every_rank(device):
    theirs = {"x": X.copy(), "i": np.arange(35).reshape(7, 5)}
    ours = device.distribute(theirs)
    for code in (*cases(WRONG), *cases(WRONG_VALUES)):
        with pytest.raises(Exception) as expected:
            eval(code, {"np": np, **theirs})
        with pytest.raises(expected.type):
            eval(code, {"np": np, **ours})
            pytest.fail(f"{code} didn't raise")
        assert_matches(ours["x"], X)


@pytest.mark.host_only
@pytest.mark.parametrize("traced", [False, True])
def test_floating_point_errors_reach_every_rank(device, traced):
    def step(x):
        return (1 / x + 1).sum()

    step = par.function(step) if traced else step
    good, bad = (device.distribute(np.arange(9.0) - offset) for offset in (0.5, 8))
    with np.errstate(divide="raise"):
        for _ in range(2):
            assert float(step(good)) == pytest.approx((1 / (np.arange(9) - 0.5) + 1).sum())
            with pytest.raises(FloatingPointError, match="divide by zero"):
                step(bad)
        with pytest.raises(FloatingPointError):
            good /= bad
    assert np.isinf(good[8]) and good[0] == 0.0625  # NumPy writes before it raises
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(RuntimeWarning, match="divide by zero"):
            step(bad)
    assert float(bad.sum()) == -36


@pytest.mark.host_only
def test_an_error_in_a_backward_pass_reaches_every_rank(device):
    x = device.distribute(np.arange(9.0))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        par.grad(lambda x: np.sqrt(x).sum())(x)
    assert float(x.sum()) == 36


def test_what_does_not_mix(device):
    x, t = device.distribute(X), device.shard(X)
    for mistake in (
        lambda: x + t,
        lambda: t * x,
        lambda: x[device.device_ids],
        lambda: np.concatenate([x, t]),
        lambda: x.__setitem__(..., t.sum()),
        lambda: par.all_reduce({"x": x}),
        lambda: par.shift(x),
        lambda: par.all_gather(x),
        lambda: par.exact_sum(x),
        lambda: par.send(x, 0),
        lambda: device.unpack(x),
        lambda: device.shard(x),
        lambda: device.run(np.sum, x),
        lambda: device.run(lambda: x + 1),
    ):
        if "run" in mistake.__code__.co_names and device.process_count > 1:
            continue  # a failed run ends a job
        with pytest.raises(TypeError, match=r"\.local.*assemble"):
            mistake()
    with pytest.raises(TypeError, match="assemble"):
        device.distribute(t)
    with pytest.raises(TypeError, match="distribute"):
        device.assemble(X)
    with pytest.raises(ValueError, match="axis"):
        device.distribute(X, 2)
    with pytest.raises(TypeError, match="object"):
        device.distribute(X.astype(object))
    if device.size > 1:
        with pytest.raises(ValueError, match="one shape, but for axis 1"):
            device.assemble(t, 1)
    assert_matches(x + 1, X + 1)


@pytest.mark.mpi(min_size=2)
def test_processes_that_differ_are_told():
    device = par.ParallelDevice(1)
    rank = device.process_index
    with pytest.raises(par.MismatchError, match="distribute: x has other values"):
        device.distribute(X + rank)
    x = device.distribute(X)
    with pytest.raises(par.MismatchError, match=r"test_errors\.py:\d+"):
        x[rank, 0]
    with pytest.raises(par.MismatchError, match=r"test_errors\.py:\d+"):
        x.sum() if rank else x + x[::-1]
    assert_matches(x, X)
