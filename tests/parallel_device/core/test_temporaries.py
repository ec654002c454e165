"""Operators write over operands that nothing else can see, and over no others."""

import tracemalloc

import numpy as np
import pytest

import parallel_device as par
from parallel_device.core import temporaries
from tests.support import assert_same, values

X = values(0, (40, 30))


@pytest.fixture(params=["shard", "distribute"])
def spread(device, request, monkeypatch):
    monkeypatch.setattr(temporaries, "REUSE_FROM", 1)
    return getattr(device, request.param)


@pytest.mark.host_only
def test_a_chain_needs_one_temporary(device, spread):
    x = spread(values(0, (2000, 100)))
    tracemalloc.start()
    y = 2 * (np.exp(x) + x - x + 1) / 4
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * 2000 * 100 * 8 * device.count / device.size
    assert_same(device.unshard(y), (np.exp(values(0, (2000, 100))) + 1) / 2)


@pytest.mark.host_only
def test_results_are_numpys_and_nothing_named_changes(device, spread):
    def program(x, unpack):
        kept, ints = [], x.astype(int)

        def remembered(value):
            kept.append(value)
            return value

        def lent(value):
            kept.append(unpack(value))
            return value

        named = x + 1
        results = [
            *(named + 1, named[...] * 2, named.T.T - x, remembered(x * 2) + 1, lent(x * 3) + 1),
            *(1 - x * 2, x / (x + 9), (ints + 1) / 2, (ints + 1) * 0.5, x[:, :1] * 2 + x),
            *(x.astype("f4") * 2 + x, (x * 1) ** 2, (x if kept else x * 2) + 1, x * 2 + X[0]),
            (x > 0) * (x < 1) + (x > 0),
        ]
        return [x, named, kept[0], *results], kept[1]

    ours, lent = program(spread(X), lambda x: getattr(x, "_local", x)._parts[0][...])
    for a, b in zip(ours, program(X, np.copy)[0], strict=True):
        assert_same(device.unshard(a), b)
    assert_same(lent, np.array_split(X * 3, device.size)[device.local_ids[0]])


def test_a_replicated_temporary_that_meets_a_varying_tensor_varies(device, monkeypatch):
    monkeypatch.setattr(temporaries, "REUSE_FROM", 1)
    x = device.replicate(X)
    assert (x * 2 + 1).replicated and not (x * 2 + device.device_ids).replicated
    assert type(x * 2 + device.distribute(X)) is par.DistributedArray
