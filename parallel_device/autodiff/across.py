"""The one rule for gradients across devices: the first and last step of a backward pass.

A replicated target is one number held `size` times, so each copy is seeded with 1/size, and the
shares of a replicated source are summed. A varying target seeds each device's own loss with 1.
A distributed target is one array, so one copy of each piece is seeded, with 1.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache, partial

import numpy as np

from collectives import MismatchError
from collectives.backend import Array, Device, name_ranks, on_gpu, user_line
from parallel_device.autodiff.backward import Cotangents, backward
from parallel_device.autodiff.primitives import accumulator, full, shapes_of
from parallel_device.autodiff.rules.table import CONSTANT, Pullback, conj, rule
from parallel_device.autodiff.shares import Followed, as_shares, is_one_value, summed_shares
from parallel_device.autodiff.tape import Node
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.context import setting
from parallel_device.core.dispatch import apply
from parallel_device.core.host_transfer import check_when_read
from parallel_device.core.op import primitive
from parallel_device.core.primitives import marked
from parallel_device.core.state import PerDevice
from parallel_device.core.tensor import ParallelTensor
from parallel_device.core.types import Part, Row
from parallel_device.distributed.array import DistributedArray
from parallel_device.distributed.redistribute import local_of
from parallel_device.spmd.communication import ALL_REDUCE

MOST_SAMPLED = 12  # tensors
PICKS = 4  # values from each

REPLICATED_TARGET: ContextVar[bool] = ContextVar("a replicated target's pass", default=False)

Target = tuple[Followed, Node | None, ParallelTensor | None]  # and its cotangent; None for ones
Source = tuple[Followed, Node | None]


@primitive(no_alias=True, raw=True, varying=lambda *_: True)
def sample(values: list[Part], dtype: np.dtype, rank: int, size: int, local: Device) -> Array:
    """A table with a few elements of each value in this device's row. Summed over the devices, it
    shows every device all the rows, so that all reach the same verdict."""
    if local.gpu:
        with local.scope():
            table = local.xp.zeros((size, len(values), PICKS), dtype)
            for column, x in enumerate(values):
                flat = local.put(x).real.ravel()
                picks = flat[:: max(flat.size // PICKS, 1)][:PICKS]
                table[rank, column, : picks.size] = picks
            return table.reshape(size, -1)
    row: list[float] = []
    for x in values:
        x = x.real
        if (last := getattr(x, "size", 1) - 1) > 0:
            item = x.item
            row += (item(0), item(last // 3), item(last - last // 3), item(last))
        else:
            row += (0.0 if last else x.item() if hasattr(x, "item") else x, 0.0, 0.0, 0.0)
    table = np.zeros((size, len(row)), dtype)
    table[rank] = row
    return table


@rule(sample, lists=True)
def _sample_rule(*_: object) -> list[Pullback | None]:
    return [CONSTANT]


def _compare_rows(names: tuple[str, ...], precision: float, line: str, table: np.ndarray) -> None:
    picks = table.reshape(len(table), len(names), PICKS).astype(np.float64)
    with np.errstate(all="ignore"):
        scale = np.where(np.isfinite(picks), np.abs(picks), 0).max((0, 2), keepdims=True)
        close = np.abs(picks - picks[0]) <= np.sqrt(precision) * scale
    agree = (close | (picks == picks[0]) | (np.isnan(picks) & np.isnan(picks[0]))).all(2)
    if not agree.all():
        column = int(np.argmin(agree.all(0)))
        ranks = np.flatnonzero(~agree[:, column]).tolist()
        raise MismatchError(
            f"In the gradient at {line or user_line()}, {names[column]} counts as replicated, but "
            f"has other values on {name_ranks(ranks)} than on rank 0. A host value differs between "
            "the processes: an unseeded generator, a local length or a rank. Seed it, all_reduce "
            "it, or pass it through device.replicate."
        )


@primitive(collective=True)
def verify_sample(device: BaseParallelDevice, rows: Sequence[Row]) -> list[None]:
    table, names, precision = rows[0]
    if device.gpus and on_gpu(table):
        check_when_read(partial(_compare_rows, names, precision, user_line()), table)
    elif (bits := table.tobytes()) != bits[: len(bits) // len(table)] * len(table):
        _compare_rows(names, precision, "", table)
    return [None] * len(rows)


@cache
def _precision(dtype: np.dtype) -> float:
    return 2.0**-7 if dtype.kind == "V" else float(np.finfo(dtype).eps)


def _summed(
    device: BaseParallelDevice,
    targets: Sequence[Target],
    sources: Sequence[Source],
    shares: Cotangents,
) -> Cotangents:
    """Sum the replicated sources' shares, in one message that also carries the sample."""
    replicated = {i: x for i, (x, _) in enumerate(sources) if local_of(x).replicated}
    chosen = [i for i in replicated if shares[i] is not None]
    leaves = [share for i in chosen if (share := shares[i]) is not None]
    paths = [f"source {i}" for i in chosen]
    named = [("the target", y) for y, _, _ in targets[:1] if local_of(y).replicated]
    named += [(f"source {i}", x) for i, x in replicated.items()]
    guarded = named and device.comm.process_count > 1  # in one process, a host value is one object
    if guarded:
        if len(named) > MOST_SAMPLED:
            named = [named[i * (len(named) - 1) // (MOST_SAMPLED - 1)] for i in range(MOST_SAMPLED)]
        names, values = zip(*named)
        dtype = np.dtype(np.float32 if leaves and leaves[0].dtype.itemsize <= 4 else np.float64)
        where = PerDevice(list(device.local_ids)), device.size, PerDevice(device.local_devices)
        leaves.append(apply(sample, (list(values), dtype, *where)))
        paths.append("a sample")
    totals = apply(ALL_REDUCE, (leaves, "sum", None, tuple(paths), "a gradient")) if leaves else []
    if guarded:
        precision = max(_precision(x) for x in {dtype, *(value.dtype for value in values)})
        apply(verify_sample, (totals[-1], names, precision))
    summed = dict(zip(chosen, totals))
    return [summed[i] if i in summed else _own(g, True) for i, g in enumerate(shares)]


def _own(g: ParallelTensor | None, varying: bool) -> ParallelTensor | None:
    return None if g is None else apply(marked, (g, varying))


def _seed(y: Followed, g: ParallelTensor | None) -> ParallelTensor:
    local = local_of(y)
    weight = 1 / y._device.size if local.replicated else 1
    seed = (
        full(y._device, shapes_of(local), weight, accumulator(y.dtype))
        if g is None
        else conj(g) * weight
    )
    return as_shares(seed, y) if type(y) is DistributedArray else seed


def _finished(g: ParallelTensor, x: Followed) -> Followed:
    total = summed_shares(g, x) if type(x) is DistributedArray else g
    return conj(total) if total.dtype == x.dtype else total.astype(x.dtype)


def gradients(
    targets: Sequence[Target], sources: Sequence[Source], last: bool
) -> list[Followed | None]:
    """Each source's gradient, None if it is unconnected. `last` lets the tape be freed."""
    totals: Cotangents = [None] * len(sources)
    kinds = [[t for t in targets if is_one_value(t[0]) is flag] for flag in (True, False)]
    for replicated, group in zip((True, False), kinds):
        if not group:
            continue
        seeds = [(node, _seed(y, g)) for y, node, g in group if node]
        with setting(REPLICATED_TARGET, replicated):
            shares = backward(seeds, [node for _, node in sources], last and not all(kinds))
        if replicated:
            shares = _summed(group[0][0]._device, group, sources, shares)
        else:
            shares = [_own(g, True) for g in shares]
        totals = [a if b is None else b if a is None else a + b for a, b in zip(totals, shares)]
    return [g if g is None else _finished(g, x) for g, (x, _) in zip(totals, sources)]
