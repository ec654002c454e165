"""Times contenders in turn inside one job, since a machine's speed drifts between jobs."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import repeat

from collectives import Communicator
from collectives.backend import CPU, Device

ROUNDS = 7
ROUND_SECONDS = 0.01


def _round(
    comm: Communicator, call: Callable[[], object], iterations: int, device: Device
) -> float:
    """Seconds for one call: a barrier, all iterations back to back, and the mean over ranks."""
    device.synchronise()
    comm.barrier()
    start = device.xp.cuda.get_current_stream().record() if device.gpu else None
    began = time.perf_counter()
    for _ in repeat(None, iterations):
        call()
    elapsed = time.perf_counter() - began
    if device.gpu:
        end = device.xp.cuda.get_current_stream().record()
        device.synchronise()
        elapsed = device.xp.cuda.get_elapsed_time(start, end) / 1000
    return float(comm.all_reduce(elapsed, "mean")) / iterations


def alternate(
    comm: Communicator,
    calls: Sequence[Callable[[], object]],
    iterations: int | None = None,
    warmup: int = 3,
    device: Device = CPU,
    rounds: int = ROUNDS,
) -> list[list[float]]:
    """For each call, its seconds in each round. By default a round lasts about 10 ms."""
    counts = []
    for call in calls:
        for _ in range(warmup):
            call()
        count = iterations or 1
        while not iterations and count * _round(comm, call, count, device) < ROUND_SECONDS / 2:
            count *= 3
        counts.append(count)
    times = [[_round(comm, c, n, device) for c, n in zip(calls, counts)] for _ in range(rounds)]
    return [list(column) for column in zip(*times)]


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators))
