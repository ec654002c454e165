"""Prepared calls: they are really taken, and what is kept never stands in for a check."""

import numpy as np
import pytest

import collectives
from collectives import MismatchError
from collectives.core import consistency
from tests.support import assert_same, values

pytestmark = pytest.mark.host_only


def test_uneven_strided_and_half_precision_calls_exchange_no_headers(ranks, monkeypatch):
    monkeypatch.setattr(consistency, "encode", None)

    def work(comm):
        n, rank = comm.size, comm.rank
        for rows in (2, 2, 40_000):
            xs = [values(r, (rows + r, 3)) for r in range(n)]
            assert_same(comm.all_gather(xs[rank]), np.vstack(xs), exact=True)
            own = np.asfortranarray(xs[0]) if rank == 0 else xs[0]
            assert_same(comm.all_reduce(own), xs[0] * n)
            assert_same(comm.all_reduce(np.ones(rows, "f2")), np.full(rows, n, "f2"))

    ranks(work)


def test_sizes_may_differ_and_receivers_neednt_know_them(ranks):
    def work(comm):
        n, rank = comm.size, comm.rank
        for scale in (1, 20_000):
            sizes = np.random.default_rng(0).integers(4, size=(n, n)) * scale
            xs = [values(r, (sizes[r].sum(), 2)) for r in range(n)]
            pieces = [np.split(x, own.cumsum()[:-1])[rank] for x, own in zip(xs, sizes)]
            assert_same(comm.all_to_all(xs[rank], sizes=sizes[rank]), np.vstack(pieces), exact=True)
        for bad in ([1] * (n + 1), [-1] * n, 3, [0.5] * n):
            with pytest.raises((TypeError, ValueError), match="sizes"):
                comm.all_to_all(np.ones(n), sizes=bad)
        if n > 1:
            with pytest.raises(MismatchError, match="disagree on sizes"):
                comm.all_to_all(np.ones((2, 1)), 1, 0, sizes=np.eye(n, dtype=int)[rank])

    ranks(work)


def test_a_call_that_has_been_made_before_is_still_checked(ranks):
    def work(comm):
        x, last = values(0, (2, 3)), comm.rank == comm.size - 1
        comm.all_gather(x, 1)
        with pytest.raises(TypeError, match="axis"):
            comm.all_gather(x, 1.0)
        for other in (x[:1], x.astype("f4"), x[None]) if comm.size > 1 else ():
            with pytest.raises(MismatchError):
                comm.all_gather(other if last else x, 1)
        assert_same(comm.all_gather(x, 1), np.tile(x, comm.size), exact=True)

    ranks(work)


def test_text_of_any_length_is_gathered():
    def work(comm):
        transport = comm._executor.transport
        texts = ["é" * 20_000, "", "x" * (transport.block_bytes - 2)]
        assert transport.gather_json(texts[comm.rank]) == texts

    collectives.run_threads(3, work)
