"""One SGD step of a ReLU network: eager, traced, and written by hand on mpi4py.

parallel-device run -n 2 benchmarks/training_step.py
"""

import itertools
import statistics
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

import collectives
import parallel_device as par
from launch.bench.timing import alternate, median_ratio
from parallel_device import nn

RATE = 0.01


def by_hand(params: list[Any], x: Any, y: Any, batch: int) -> list[Any]:
    layers, activations = list(zip(params[::2], params[1::2])), [x]
    for w, b in layers[:-1]:
        activations.append(np.maximum(activations[-1] @ w + b, 0))
    logits = activations[-1] @ layers[-1][0] + layers[-1][1]
    logits -= logits.max(1, keepdims=True)
    powers, rows = np.exp(logits), np.arange(len(y))
    totals = powers.sum(1, keepdims=True)
    loss = (np.log(totals[:, 0]) - logits[rows, y]).sum() / batch
    delta = powers / totals
    delta[rows, y] -= 1
    delta /= batch
    grads: list[Any] = []
    for index in reversed(range(len(layers))):
        grads[:0] = [activations[index].T @ delta, delta.sum(0)]
        if index:
            delta = (delta @ layers[index][0].T) * (activations[index] > 0)
    fused = np.concatenate([g.ravel() for g in grads] + [loss.reshape(1)])
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, fused)
    stops = itertools.accumulate(p.size for p in params)
    return [
        p - RATE * fused[stop - p.size : stop].reshape(p.shape) for p, stop in zip(params, stops)
    ]


def loss_fn(params: list[Any], x: Any, y: Any, batch: int) -> Any:
    for w, b in zip(params[:-2:2], params[1:-2:2]):
        x = nn.relu(x @ w + b)
    return par.all_reduce(nn.cross_entropy(x @ params[-2] + params[-1], y).sum()) / batch


def step(params: list[Any], x: Any, y: Any, batch: int) -> list[Any]:
    return [p - RATE * g for p, g in zip(params, par.grad(loss_fn)(params, x, y, batch))]


def peak_memory(call: Callable[[], Any]) -> int:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def compare(device: par.ParallelDevice, widths: list[int], batch: int) -> None:
    rng, comm = np.random.default_rng(0), collectives.world()
    shapes = [shape for pair in itertools.pairwise(widths) for shape in (pair, pair[1:])]
    host = [rng.normal(0, 0.05, shape).astype(np.float32) for shape in shapes]
    data = rng.normal(size=(batch, widths[0])).astype(np.float32), rng.integers(10, size=batch)
    params, (x, y), traced = device.replicate(host), device.shard(data), par.function(step)
    own_x, own_y = (np.array_split(each, comm.size)[comm.rank] for each in data)
    calls = [
        lambda: by_hand(host, own_x, own_y, batch),
        lambda: step(params, x, y, batch),
        lambda: traced(params, x, y, batch),
    ]
    hand, *others = alternate(comm, calls, rounds=41)
    for call in calls[1:]:
        for ours, right in zip(call(), calls[0]()):
            np.testing.assert_allclose(np.asarray(ours), right, atol=1e-6)
    base, *peaks = map(peak_memory, calls)
    if comm.rank == 0:
        network = "-".join(map(str, widths))
        print(f"{network}, batch {batch}: {statistics.median(hand) * 1e6:.0f} us by hand")
        for name, times, peak in zip(("par.grad", "par.function"), others, peaks):
            ratio = median_ratio(times, hand)
            print(f"  {name:13}{ratio:.2f}x the time, {peak / base:.2f}x the memory")


if __name__ == "__main__":
    with par.ParallelDevice(1) as device:
        compare(device, [64, 128, 10], 128)
        compare(device, [64, 128, 10], 256)
        compare(device, [784, 1024, 1024, 10], 512)
