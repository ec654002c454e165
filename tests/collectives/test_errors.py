"""Mistakes give the right error, with the ranks and the line."""

import inspect
import time
import warnings

import numpy as np
import pytest

import collectives
from collectives import CollectiveError, CollectiveTimeout, DeadlockError, MismatchError, PeerError
from tests.support import assert_same

pytestmark = pytest.mark.host_only

MISMATCHES = {
    "length": lambda comm, odd, n: comm.all_reduce(np.ones(n + odd)),
    "shape": lambda comm, odd, n: comm.all_reduce(np.ones((n, 2) if odd else (2, n))),
    "dtype": lambda comm, odd, n: comm.all_reduce(np.ones(n, "i8" if odd else "f8")),
    "op": lambda comm, odd, n: comm.all_reduce(np.ones(n), "max" if odd else "sum"),
    "root": lambda comm, odd, n: comm.broadcast(np.ones(n), int(odd)),
    "axis": lambda comm, odd, n: comm.all_gather(np.ones((n, 2)), int(odd)),
    "width": lambda comm, odd, n: comm.all_gather(np.ones((n, 2 + odd))),
    "collective": lambda comm, odd, n: comm.barrier() if odd else comm.reduce_scatter(np.ones(n)),
    "async": lambda comm, odd, n: comm.all_reduce_async(np.ones(n + odd)).wait(),
}
BAD_ARGUMENTS = {
    "op": lambda comm, x: comm.all_reduce(x, "median"),
    "objects": lambda comm, x: comm.all_reduce(x.astype(object)),
    "ragged": lambda comm, x: comm.all_reduce([[1], [1, 2]]),
    "out": lambda comm, x: comm.all_reduce(x, out=np.ones(9)),
    "read-only": lambda comm, x: comm.all_reduce(x, out=np.broadcast_to(x, x.shape)),
}


def last(comm):
    return comm.rank == comm.size - 1


@pytest.mark.parametrize("what", MISMATCHES)
def test_a_mismatch_raises_on_every_rank_and_the_next_call_works(ranks, what):
    call = MISMATCHES[what]

    def check(comm):
        for length in (3, 300_000) if comm.size > 1 else ():
            with pytest.raises(MismatchError, match=f"rank {comm.size - 1} passed") as raised:
                call(comm, last(comm), length)
            assert f"{__file__}:{inspect.getsourcelines(call)[1]}" in str(raised.value)
        assert_same(comm.all_reduce(np.arange(40_000.0)), np.arange(40_000.0) * comm.size)

    ranks(check)


@pytest.mark.parametrize("what", BAD_ARGUMENTS)
def test_a_bad_argument_is_a_mismatch_for_the_others(ranks, what):
    def check(comm):
        x = np.ones(3)
        with pytest.raises((TypeError, ValueError) if last(comm) else MismatchError):
            BAD_ARGUMENTS[what](comm, x) if last(comm) else comm.all_reduce(x, out=x)
        assert_same(comm.all_reduce(x), np.full(3, float(comm.size)))

    ranks(check)


def test_many_ranks_are_named_together():
    with pytest.raises(MismatchError, match=r"(?s)ranks 0-6 passed .* rank 7 passed"):
        collectives.run_threads(8, lambda comm: comm.all_reduce(np.ones(2 + last(comm))))


DEADLOCKS = {
    "cycle": lambda comm: comm.recv((comm.rank + 1) % comm.size),
    "recv and collective": lambda comm: comm.recv(0) if last(comm) else comm.all_reduce(np.ones(2)),
    "tags": lambda comm: (
        comm.send(1, comm.size - 1 - comm.rank, 1),
        comm.recv(comm.size - 1 - comm.rank, 2),
    ),
    "async": lambda comm: comm.recv(0) if last(comm) else comm.all_reduce_async(1).wait(),
}


@pytest.mark.parametrize("what", DEADLOCKS)
def test_a_deadlock_is_found_and_later_calls_raise_at_once(ranks, what):
    def check(comm):
        with pytest.raises(
            DeadlockError, match=r"rank \d waits in .* at .*test_errors.py:\d+ for rank"
        ):
            DEADLOCKS[what](comm)
        with pytest.raises(CollectiveError):
            comm.barrier()

    ranks(check)


def test_a_slow_rank_is_no_deadlock(ranks):
    def check(comm):
        time.sleep(0.6 * (comm.rank == 0))
        token = comm.recv(comm.rank - 1) if comm.rank else 0
        if not last(comm):
            comm.send(token + 1, comm.rank + 1)
        assert comm.all_reduce(token, "max") == comm.size - 1

    ranks(check)


def test_a_late_rank_is_warned_of_and_then_times_out(ranks):
    def check(comm):
        comm.timeout = 1.2  # a pause of half that, as for a collection, would skip the warning
        comm.barrier()
        if last(comm):
            time.sleep(1.8 * (comm.size > 1))
            return
        with pytest.raises(CollectiveTimeout, match=f"rank {comm.size - 1} is still missing"):
            comm.all_reduce(np.ones(3))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ranks(check)
    assert all("is still to come" in str(warning.message) for warning in caught)
    assert ranks.count == "world" or len(caught) == ranks.count - 1


def test_a_rank_that_closes_releases_those_who_wait(ranks):
    def check(comm):
        if last(comm):
            comm.close()
        with pytest.raises(CollectiveError if last(comm) else PeerError, match="closed"):
            comm.barrier()

    ranks(check)


def test_run_threads_raises_the_first_cause():
    def work(comm):
        if comm.rank == 2:
            raise KeyError("mine")
        comm.barrier()

    with pytest.raises(KeyError, match="rank 2"):
        collectives.run_threads(4, work)


def test_a_rank_that_returns_early_is_named():
    with pytest.raises(PeerError, match="rank 1 has returned"):
        collectives.run_threads(2, lambda comm: comm.rank or comm.barrier())


def test_a_message_never_received_is_warned_of():
    with pytest.warns(RuntimeWarning, match="tag 5 was never received"):
        collectives.run_threads(2, lambda comm: comm.rank or comm.send(1, 1, 5))


@pytest.mark.parametrize("name", ["TIMEOUT", "TRANSPORT", "COMPONENTS", "PROFILE"])
def test_a_wrong_setting_is_named(monkeypatch, name):
    monkeypatch.setenv(f"PARALLEL_DEVICE_{name}", "no/such/thing")
    with pytest.raises(ValueError, match=f"PARALLEL_DEVICE_{name}"):
        collectives.run_threads(1, print)
