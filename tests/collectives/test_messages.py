"""send, recv and sendrecv."""

import threading
import time

import numpy as np
import pytest

from collectives.progress import engine
from tests.support import DTYPES, assert_same, values


def neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


def test_shape_and_dtype_travel_and_order_is_kept_per_tag(ranks):
    def check(comm):
        (after, before), put = neighbours(comm), ranks.place(comm).put
        cases = [(i % 3, shape, d) for i, d in enumerate(DTYPES) for shape in ((), (0, 2), (3, 5))]
        for tag, shape, dtype in cases:
            x = put(values(comm.rank, shape, dtype))
            comm.send(x.T, after, tag * 2**40)
            x[...] = 0
        comm.barrier()
        for tag, shape, dtype in sorted(cases, key=lambda case: -case[0]):
            assert_same(comm.recv(before, tag * 2**40), values(before, shape, dtype).T, exact=True)

    ranks(check)


def test_everyone_sends_16_mib_before_receiving(ranks):
    def check(comm):
        after, before = neighbours(comm)
        comm.send(ranks.place(comm).put(np.arange(2 << 20) + comm.rank), after)
        assert_same(comm.recv(before), np.arange(2 << 20) + before)

    ranks(check)


@pytest.mark.host_only
def test_sendrecv_with_late_ranks_and_other_messages_in_the_way(ranks):
    def check(comm):
        (after, before), rng = neighbours(comm), np.random.default_rng(3)
        for turn in range(60):
            length, late, extra = (
                rng.choice([1, 3000, 20_000, 300_000]),
                rng.integers(8),
                turn % 4 == 0,
            )
            time.sleep(0.006 * (late == comm.rank))
            if extra:
                comm.send(turn, after, tag=1)
            x = np.arange(length) * turn + comm.rank
            out = [None, np.empty_like(x), x][turn % 3]
            assert_same(comm.sendrecv(x, after, before, out=out), np.arange(length) * turn + before)
            assert not extra or comm.recv(before, tag=1) == turn

    ranks(check)


@pytest.mark.host_only
def test_a_bad_argument_loses_no_message(ranks):
    def check(comm):
        after, before = neighbours(comm)
        comm.send(np.arange(4.0), after)
        for error, call in (
            (ValueError, lambda: comm.recv(before, out=np.empty(3))),
            (TypeError, lambda: comm.recv(before, out=[0] * 4)),
            (ValueError, lambda: comm.recv(comm.size)),
            (ValueError, lambda: comm.send(1, after, tag=-1)),
            (TypeError, lambda: comm.send(np.array([{}]), after)),
            (ValueError, lambda: comm.sendrecv(1, after, -1)),
        ):
            with pytest.raises(error):
                call()
        assert_same(comm.recv(before), np.arange(4.0))

    ranks(check)


@pytest.mark.host_only
def test_send_waits_once_the_limit_is_pending(ranks, monkeypatch):
    monkeypatch.setattr(engine, "PENDING_LIMIT", 32 << 20)

    def check(comm):
        own = comm._group.engine
        own.allowance = 0
        if own.ring_channel:
            own.ring_channel.rings.allowance = 0
        block = np.zeros(1 << 20)
        for number in range(12 * (comm.size > 1)):
            if comm.rank == 0:
                comm.send(block + number, 1)
                assert sum(own.unreceived_bytes().values()) <= (32 << 20) + block.nbytes
            elif comm.rank == 1:
                time.sleep(0.02)
                assert comm.recv(0)[-1] == number

    ranks(check)


@pytest.mark.host_only
def test_two_threads_on_one_communicator_take_turns(ranks):
    def check(comm):
        results = []

        def work():
            results.extend(comm.all_reduce(np.full(20_000, 1.0)).tolist() for _ in range(20))

        threads = [threading.Thread(target=work) for _ in range(2)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
        assert results == [[float(comm.size)] * 20_000] * 40

    ranks(check)
