"""What a rank sends, and to how many peers, in large jobs."""

import time

import numpy as np
import pytest

import collectives
from collectives.transports.mpi import ROUND_BYTES, block_bytes, bruck_steps


@pytest.mark.parametrize("size", [2, 3, 9, 64, 1000])
def test_a_round_reaches_everyone_in_log_n_steps(size):
    schedules = [bruck_steps(rank, size) for rank in range(size)]
    assert {len(steps) for steps in schedules} == {(size - 1).bit_length()}
    known = [[rank] for rank in range(size)]
    for steps in zip(*schedules):
        assert all(steps[step.ahead].behind == rank for rank, step in enumerate(steps))
        known = [own + known[step.behind][: step.blocks] for own, step in zip(known, steps)]
    assert known == [[(rank - i) % size for i in range(size)] for rank in range(size)]
    sent = sum(step.blocks for step in schedules[0]) * block_bytes(size)
    assert sent <= max(ROUND_BYTES, 1024 * size)


def test_a_wait_for_a_slow_rank_is_told_to_few_peers():
    def work(comm):
        time.sleep(1.0 * (comm.rank == 0))
        comm.barrier()
        return len(comm._group.process.watchdog._announced)

    assert 0 < max(collectives.run_threads(32, work)) <= 2 * 5


def test_a_deadlock_between_ranks_that_are_no_neighbours_is_found():
    def work(comm):
        return comm.recv(21) if comm.rank == 10 else comm.all_reduce(np.ones(1))

    began = time.monotonic()
    with pytest.raises(collectives.DeadlockError, match=r"rank 10 waits in recv.*test_many_ranks"):
        collectives.run_threads(32, work)
    assert time.monotonic() - began < 10
