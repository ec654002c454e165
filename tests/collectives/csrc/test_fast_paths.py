"""On one host, the usual calls really are made in C."""

import numpy as np
import pytest

import collectives
import parallel_device as par
from collectives.core.executor import Executor
from tests.support import assert_same, values

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.fixture
def comm():
    if collectives.world().transport != "shm":
        pytest.skip("the ranks don't all share memory")
    return collectives.world().split(0)


def forbid_the_executor(patch):
    patch.setattr(Executor, "execute", lambda *_: pytest.fail("the call left the fast path"))


@pytest.mark.parametrize("rows", [1, 30_000])
def test_the_communicators_calls(comm, monkeypatch, rows):
    x = values(comm.rank, (rows * comm.size, 3), "f4")
    forbid_the_executor(monkeypatch)
    for name in "all_reduce reduce broadcast all_gather gather scatter all_to_all".split():
        getattr(comm, name)(x)
    comm.barrier()
    total = sum(values(rank, x.shape, "f4") for rank in range(comm.size))
    assert_same(comm.reduce_scatter(x), np.array_split(total, comm.size)[comm.rank])


def test_a_message_that_is_waiting(comm):
    """Only rank 0 sends: a message that had come in first would send it the slow way."""
    if comm.rank == 0:
        comm.send(np.arange(3.0), 1)
        assert comm._group.engine.ring_channel.rings.counts(1)[0] > 0
    if comm.rank == 1:
        assert comm.recv(0).tolist() == [0, 1, 2]


def test_tensors_nests_and_gradients(comm, monkeypatch):
    with par.ParallelDevice(1, comm=comm) as device, monkeypatch.context() as patch:
        x = device.shard(np.arange(7.0))
        forbid_the_executor(patch)
        assert float(par.all_reduce({"a": x.sum(), "b": np.ones(2)})["a"]) == 21
        assert float(par.grad(lambda w: par.all_reduce((x * w).sum()))(1.0)) == 21


@pytest.mark.parametrize("rows", [1, 30_000])
def test_each_collective_on_a_tensor(comm, monkeypatch, rows):
    xs = [values(rank, (rows * comm.size, 3)) for rank in range(comm.size)]
    with par.ParallelDevice(1, comm=comm) as device, monkeypatch.context() as patch:
        x = device.pack([xs[comm.rank]])
        forbid_the_executor(patch)
        patch.setattr(type(device.comm), "try_prepared", None)
        for call in "all_reduce all_gather reduce_scatter all_to_all broadcast".split():
            getattr(par, call)(x)
        for change in (lambda x: x.T, lambda x: x[::2], lambda x: x.astype("f2")):
            assert_same(np.asarray(par.all_reduce(change(x))), change(sum(xs)))
        assert_same(device.unpack(par.shift(x))[0], xs[comm.rank - 1], exact=True)
        assert_same(device.unpack(par.shift(x, 0))[0], xs[comm.rank], exact=True)
        last = device.unpack(par.shift(x, -1, wrap=False))[0]
        assert_same(last, [*xs, 0 * xs[0]][comm.rank + 1], exact=True)


def test_no_lock_is_held_after_the_hashes_differ(comm):
    x = np.ones(1 + comm.rank)
    assert comm._fast.all_reduce(x, "sum", None, 0) is NotImplemented
    assert not comm._fast.locked and comm._fast.hashes_differed
    assert len(comm.all_gather(x)) == comm.size * (comm.size + 1) // 2
    assert not comm._fast.hashes_differed
