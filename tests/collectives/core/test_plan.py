"""Plans, carried out by hand on plain arrays: no communicator takes part."""

import numpy as np
import pytest

from collectives.core import kinds
from collectives.core.call import make_call
from collectives.core.plan import Plan, split_bounds
from tests.support import assert_same, values


def carried_out(kind, xs, each=None, **settings):
    """Every rank's result, or its stack of pieces to reduce. `each` adds settings by rank."""
    headers = [
        make_call(kind, rank, len(xs), x, {**settings, **(each[rank] if each else {})}).header
        for rank, x in enumerate(xs)
    ]
    plan, results = Plan(headers[0], headers), []
    sent = {(s, d): x[index] for s, x in enumerate(xs) for d, index in plan.sends(s)}
    for dest in range(len(xs)):
        shape, slots = plan.receives(dest)
        result = np.zeros((len(slots), *shape) if kind.reduces else shape)
        for source, index in slots:
            result[index] = sent.pop((source, dest))
        results.append(result if plan.has_result(dest) else None)
    assert not sent
    return results


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_split_bounds_are_array_splits(count):
    for length in range(10):
        pieces = [range(*split_bounds(length, count, i)) for i in range(count)]
        assert [list(p) for p in pieces] == [list(p) for p in np.array_split(range(length), count)]


def test_an_uneven_gather_reaches_only_the_root():
    xs = [values(rank, (2, length)) for rank, length in enumerate((3, 0, 1))]
    first, second, third = carried_out(kinds.GATHER, xs, root=1, axis=-1)
    assert first is None and third is None
    assert_same(second, np.hstack(xs), exact=True)


def test_scalars_stack():
    xs = [np.array(2.0 + rank) for rank in range(3)]
    assert [r.tolist() for r in carried_out(kinds.ALL_GATHER, xs, axis=0)] == [[2, 3, 4]] * 3


def test_all_to_all_with_each_ranks_own_sizes():
    xs, sizes = [values(0, (4, 3)), values(1, (5, 3))], [{"sizes": (1, 3)}, {"sizes": (5, 0)}]
    first, second = carried_out(kinds.ALL_TO_ALL, xs, sizes, axis=0, concat_axis=0)
    assert_same(first, np.vstack([xs[0][:1], xs[1]]), exact=True)
    assert_same(second, xs[0][1:], exact=True)


def test_groups_keep_their_order_and_stay_apart():
    xs = [values(rank, (3, 2)) for rank in range(3)]
    stacks = carried_out(kinds.REDUCE_SCATTER, xs, op="sum", axis=0, groups=[[2, 0], [1]])
    for stack, expected in zip(stacks, ((xs[0] + xs[2])[2:], xs[1], (xs[0] + xs[2])[:2])):
        assert_same(stack.sum(0), expected)


def test_a_rank_with_no_source_keeps_its_own_shape():
    xs = [values(0, (2, 3)), values(1, (4, 1))]
    first, second = carried_out(kinds.PERMUTE, xs, pairs=[(0, 1)])
    assert_same(first, np.zeros((2, 3)))
    assert_same(second, xs[0], exact=True)
