"""Random programs with injected faults: the right value or the right error, and never a hang."""

import os
import time

import numpy as np
import pytest

import collectives
from collectives import CollectiveError, DeadlockError, MismatchError, PeerError
from tests.collectives.test_results import random_call
from tests.support import assert_same, values

pytestmark = pytest.mark.host_only


def play(parent, seed, longest=40_000):
    comm, rng = parent.split(0), np.random.default_rng(seed)
    rank, size = comm.rank, comm.size
    for step in range(25):
        action, victim = (
            rng.choice(["call", "call", "ring", "big", "mismatch", "bad"]),
            rng.integers(size),
        )
        length = int(np.exp(rng.uniform(0, np.log(longest))))
        time.sleep(rng.choice([0, 0, 0.001, 0.005]) * (rank == victim))
        if action == "call":
            name, settings, xs, expected = random_call(rng, comm)
            result = getattr(comm, name)(xs[rank], **settings)
            assert result is None if expected is None else assert_same(result, expected) is None
        elif action == "ring":
            x = comm.sendrecv(
                values(step + rank, length), (rank + 1) % size, (rank - 1) % size, step
            )
            assert_same(x, values(step + (rank - 1) % size, length), exact=True)
        elif action == "big":
            assert_same(
                comm.all_reduce(np.arange(length) + rank),
                np.arange(length) * size + sum(range(size)),
            )
        elif size > 1:
            own = ValueError if action == "bad" and rank == victim else MismatchError
            with pytest.raises(own):
                comm.all_reduce(
                    np.ones(length), "sum" if rank != victim else action == "bad" or "min"
                )
    ending, victim = (
        rng.choice(["none", "close", "deadlock"], p=[0.5, 0.4, 0.1]),
        rng.integers(size),
    )
    if ending == "close" and rank == victim:
        comm.close()
    if ending != "none":
        error = (
            DeadlockError
            if ending == "deadlock"
            else CollectiveError
            if rank == victim
            else PeerError
        )
        with pytest.raises(error):
            comm.recv((rank + 1) % size, 99) if rank == victim else comm.all_gather(rank)
    parent.barrier()
    comm.close()


def test_random_programs(ranks):
    ranks(lambda comm: [play(comm, seed) for seed in range(6)])


def test_random_programs_on_five_threads():
    collectives.run_threads(5, lambda comm: [play(comm, seed) for seed in range(6, 10)])


@pytest.mark.long
@pytest.mark.mpi
@pytest.mark.deadline(3600)
def test_soak():
    comm, began, seed = collectives.world(), time.monotonic(), 100
    while comm.broadcast(time.monotonic() - began) < float(os.environ.get("SOAK_SECONDS", "600")):
        play(comm, seed := seed + 1, longest=3_000_000)
    assert seed > 100
