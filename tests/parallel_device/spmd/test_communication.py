"""The collectives on tensors, in lockstep and inside device.run."""

import math
from collections import namedtuple

import numpy as np
import pytest

import collectives
import parallel_device as par
from tests.support import assert_holds, assert_same, spread, values

Pair = namedtuple("Pair", "a b")


@pytest.fixture(params=["lockstep", "run"])
def call(request, device):
    return device.run if request.param == "run" else lambda fn, *args: fn(*args)


def test_each_collective(device, call):
    n = device.size
    even, ragged = ([values(r, (5 + r * step, 3)) for r in range(n)] for step in (0, 1))
    groups = [list(range(n))[start::2][::-1] for start in range(min(n, 2))]
    own = [next(group for group in groups if rank in group) for rank in range(n)]
    zero, ranks = np.zeros((5, 3)), range(n)
    for fn, xs, expected in (
        (lambda x: par.all_reduce(x, "mean"), even, [sum(even) / n] * n),
        (lambda x: par.all_reduce(x, groups=groups), even, [sum(even[r] for r in g) for g in own]),
        (par.all_gather, ragged, [np.concatenate(ragged)] * n),
        (
            lambda x: par.all_gather(x, groups=groups),
            ragged,
            [np.vstack([ragged[r] for r in g]) for g in own],
        ),
        (lambda x: par.reduce_scatter(x, "max", 1), even, np.array_split(np.max(even, 0), n, 1)),
        (lambda x: par.broadcast(x, n - 1), ragged, [ragged[-1]] * n),
        (lambda x: par.all_to_all(x, 1, 0), ragged, np.array_split(np.concatenate(ragged), n, 1)),
        (lambda x: par.broadcast(x, groups=groups), ragged, [ragged[g[0]] for g in own]),
        (
            lambda x: par.all_to_all(x, groups=groups),
            ragged,
            [
                np.vstack([np.array_split(ragged[r], len(g))[g.index(rank)] for r in g])
                for rank, g in enumerate(own)
            ],
        ),
        (lambda x: par.shift(x, 2), even, [even[(r - 2) % n] for r in ranks]),
        (lambda x: par.permute(x, [(0, n - 1)]), even, [zero] * (n - 1) + [even[0]]),
        (lambda x: par.shift(x, -1), ragged, [ragged[(r + 1) % n] for r in ranks]),
        (lambda x: par.shift(x, wrap=False), even, [zero, *even[:-1]]),
    ):
        assert_holds(device, call(fn, spread(device, xs)), expected)


def test_all_to_all_with_sizes_that_differ_between_devices(device, call):
    n = device.size
    sizes = np.random.default_rng(0).integers(4, size=(n, n))
    xs = [values(r, (2, sizes[r].sum())) for r in range(n)]
    pieces = [np.split(x, own.cumsum()[:-1], 1) for x, own in zip(xs, sizes)]
    x, own = spread(device, xs), spread(device, sizes)
    result = call(lambda x, own: par.all_to_all(x, 1, 1, sizes=own), x, own)
    assert_holds(device, result, [np.hstack(column) for column in zip(*pieces)], exact=True)
    with pytest.raises(ValueError, match="sizes must be"):
        par.all_to_all(x, 1, 1, sizes=own + 1)
    with pytest.raises(ValueError, match="positions"):
        par.broadcast(x, n, groups=[range(n)])


@pytest.mark.slow
def test_a_thousand_components():
    device = par.ParallelDevice(1024)
    ids = device.device_ids[None]
    assert device.unshard(par.shift(ids)).tolist() == np.roll(range(1024), 1).tolist()
    assert device.unshard(device.run(np.negative, ids)).tolist() == list(range(0, -1024, -1))
    device.close()


def test_which_results_are_replicated(device):
    x, everyone = device.device_ids[None] * 1.0, [range(device.size)]
    assert all(
        f(x).replicated for f in (par.all_reduce, par.all_gather, par.broadcast, par.exact_sum)
    )
    others = [f(x) for f in (par.reduce_scatter, par.all_to_all, par.shift)]
    assert not any(t.replicated for t in (*others, par.all_reduce(x, groups=everyone)))
    assert int(par.all_reduce(1)) == device.size


def test_a_nest_keeps_its_structure_and_dtypes(device):
    ids, n = device.device_ids, device.size
    nest = {"z": Pair(ids * np.ones(2, "f4"), [1.5, 2]), "a": [ids, None, ids > 0]}
    total = par.all_reduce(nest)
    assert list(total) == ["z", "a"] and type(total["z"]) is Pair and total["a"][1] is None
    assert_same(np.asarray(total["z"].a), np.full(2, n * (n - 1) / 2))
    assert total["z"].b.tolist() == [1.5 * n, 2 * n] and int(total["a"][2]) == n - 1


def test_dicts_are_summed_by_key_and_other_keys_are_named():
    def work(comm):
        with par.ParallelDevice(1, comm=comm):
            items = [(f"key{i}", np.full(2, 10.0**i)) for i in range(9)]
            total = par.all_reduce(dict(items[:: 1 - 2 * comm.rank]))
            assert all(total[key].tolist() == (2 * value).tolist() for key, value in items)
            with pytest.raises(par.MismatchError, match="(?s)'left'.*'right'"):
                par.all_reduce({**dict(items), ("left", "right")[comm.rank]: 1.0})

    collectives.run_threads(2, work)


def test_send_and_recv_take_nests(device):
    ids, n = device.device_ids, device.size
    par.send({"x": ids * 2, "y": (np.arange(2), None)}, (ids + 1) % n, tag=4)
    received = par.recv((ids - 1) % n, tag=4)
    assert_holds(device, received["x"], [np.int64((rank - 1) % n * 2) for rank in range(n)])
    assert received["y"][1] is None


def test_assert_replicated_compares_bits(device):
    par.assert_replicated({"nan": device.device_ids * np.nan})
    if device.size > 1:
        with pytest.raises(par.MismatchError, match="rank 1"):
            par.assert_replicated(np.where(device.device_ids == 1, -0.0, 0.0))


def test_exact_sum_is_fsum(device, rng):
    wide = rng.normal(size=(41, 3)) * 10.0 ** rng.integers(-320, 300, (41, 3))
    for whole in (
        rng.normal(size=70_001),
        np.concatenate([wide.ravel(), -wide.ravel()[1:], [5e-324]]),
        np.array([2.0**53, 1, 2.0**-60]),
        np.array([1.0, np.inf]),
        np.zeros(0),
    ):
        assert float(par.exact_sum(device.shard(whole))) == math.fsum(whole)
    assert par.exact_sum(device.shard(wide), 0).tolist() == [math.fsum(c) for c in wide.T]
    halfway = np.array([2.0**24, 1, 2.0**-60], "f4")  # rounding twice would give 2**24
    assert_same(np.asarray(par.exact_sum(device.shard(halfway))), np.float32(2**24 + 2), exact=True)
    assert complex(par.exact_sum(device.shard(np.array([1e20j, 1 + 1j, -1e20j])))) == 1 + 1j
    assert int(par.exact_sum(device.shard(np.full(5, 100, "i1")))) == 500


@pytest.mark.filterwarnings("ignore:par.function")
def test_a_replay_follows_sizes_that_change():
    def mean(x, sizes):
        y = par.all_to_all(x, sizes=sizes)
        return y.sum() / y.shape[0]

    device = par.ParallelDevice(2)
    x, squares = (
        device.shard(values(0, 8)),
        par.grad(lambda x, s: (par.all_to_all(x, sizes=s) ** 2).sum()),
    )
    for f in (mean, squares):
        traced = par.function(f)
        for rows in ([[2, 2], [2, 2]], [[2, 2], [2, 2]], [[1, 3], [0, 4]]):
            sizes = spread(device, np.array(rows))
            assert_holds(device, traced(x, sizes), device.unpack(f(x, sizes)))


def test_groups_are_checked_at_every_call():
    device = par.ParallelDevice(2)
    x = device.shard(values(0, 4))
    par.all_gather(x, groups=[[0, 1]])
    with pytest.raises(TypeError, match="integer"):
        par.all_gather(x, groups=[[0.0, 1.0]])
    with pytest.raises(collectives.MismatchError, match="groups"):
        par.all_reduce(x, groups=spread(device, [np.array([[0, 1]]), np.array([[0], [1]])]))
