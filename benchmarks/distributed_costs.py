"""What distributed arrays cost: an op beside the same on tensors, a stencil beside hand-written
mpi4py, and the size from which distributing pays.

parallel-device run -n 2 benchmarks/distributed_costs.py
"""

import statistics
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

import collectives
import parallel_device as par
from launch.bench.timing import alternate, median_ratio

SIDE = 4000
comm = collectives.world()


def report(
    name: str, ours: Callable[[], object], peer: Callable[[], object], **options: int
) -> None:
    own, theirs = alternate(comm, [ours, peer], **options)
    if comm.rank == 0:
        print(f"{name:44}{statistics.median(own) * 1e6:9.1f} us  {median_ratio(own, theirs):.2f}x")


def step(u: Any) -> None:
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def step_by_hand(u: np.ndarray) -> None:
    """`u` has a row of its neighbour's at each inner end."""
    world = MPI.COMM_WORLD
    above = world.rank - 1 if world.rank else MPI.PROC_NULL
    below = world.rank + 1 if world.rank < world.size - 1 else MPI.PROC_NULL
    world.Sendrecv(u[1], above, recvbuf=u[-1], source=below)
    world.Sendrecv(u[-2], below, recvbuf=u[0], source=above)
    step(u)


def peak_memory(make: Callable[[], Any]) -> int:
    tracemalloc.start()
    step(make())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def stencil(device: par.ParallelDevice) -> None:
    whole = np.random.default_rng(0).random((SIDE, SIDE))
    u = device.distribute(whole)
    rows = u.slices[comm.rank][0]
    own = whole[max(rows.start - 1, 0) : rows.stop + 1].copy()
    options = {"iterations": 2, "rounds": 15}
    report(
        f"stencil, {SIDE} x {SIDE}, beside mpi4py",
        lambda: step(u),
        lambda: step_by_hand(own),
        **options,
    )
    traced = par.function(step)
    report("  traced", lambda: traced(u), lambda: step_by_hand(own), **options)
    np.testing.assert_array_equal(
        device.unpack(u.local)[0], own[comm.rank > 0 :][: rows.stop - rows.start]
    )
    share = peak_memory(lambda: device.distribute(whole)) / peak_memory(whole.copy)
    if comm.rank == 0:
        print(f"  and its peak memory on a rank is {share:.2f}x the serial program's")


def aligned(x: Any) -> object:
    return (np.sqrt(x * x + 1) - x).sum()


def shifted(x: Any) -> object:
    return (np.sqrt(x[1:] * x[:-1] + 1) - x[1:]).sum()


if __name__ == "__main__":
    with par.ParallelDevice(1) as device:
        x, t = device.distribute(np.ones(16)), par.ParallelDevice(1).shard(np.ones(16))
        report("x + x, beside tensors", lambda: x + x, lambda: t + t)
        report("x * 2.0", lambda: x * 2.0, lambda: t * 2.0)
        report("np.exp(x)", lambda: np.exp(x), lambda: np.exp(t))
        report("x *= 1.0", lambda: x.__imul__(1.0), lambda: t.__imul__(1.0))
        report("x.sum(), beside all_reduce(t.sum())", x.sum, lambda: par.all_reduce(t.sum()))
        stencil(device)
        for size in (60_000, 125_000, 250_000, 500_000):
            x, t = device.distribute(np.ones(size)), device.replicate(np.ones(size))
            for chain in (aligned, shifted):
                name = f"{chain.__name__} ops on {size}, beside replicated"
                report(name, partial(chain, x), partial(chain, t))
