"""The all-reduce of a nest: its leaves travel in one message for each dtype."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from collectives.arrays import dtypes
from collectives.arrays.devices import CPU, Device, on_gpu
from collectives.core.call import Header, bad_call, key_of, make_call
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.context import Args
from parallel_device.core.gpu import GpuScalar
from parallel_device.core.pytree import BARE
from parallel_device.core.tensor import WEAK

_USUAL = frozenset((np.ndarray, np.float32, np.float64, np.int64))
_form = operator.attrgetter("dtype", "shape")

Slots = list[tuple[int, slice, tuple[int, ...]]]  # each leaf of a message, its place and its shape


class Layout(NamedTuple):
    note: str  # every leaf's path, dtype and shape, so that the first message checks them all
    salt: int
    messages: list[Slots]


@lru_cache(maxsize=256)
def _layout(label: str, paths: tuple[str, ...], forms: tuple[Any, ...]) -> Layout:
    items = [label] * bool(label)
    if paths != BARE.paths:
        items += [f"{path} {dtype.name} {shape}" for path, (dtype, shape) in zip(paths, forms)]
    messages = []
    for name in sorted({dtype.name for dtype, _ in forms}):
        slots, start = [], 0
        for leaf, (dtype, shape) in enumerate(forms):
            if dtype.name == name:
                slots.append((leaf, slice(start, start := start + math.prod(shape)), shape))
        messages.append(slots)
    note = "; ".join(items)
    return Layout(note, key_of(Header("all_reduce", "all_reduce", note=note)), messages)


def as_operand(value: Any, local: Device) -> Any:
    """A component of a collective's argument, as an array on its place."""
    return local.put(dtypes.as_array(value))


def like_operand(result: Any, operand: Any) -> Any:
    """A 0-d result is a scalar, and a Python number's is a Python number, so it stays weak."""
    if result.ndim:
        return result
    if on_gpu(result):
        return GpuScalar(result)
    return result.item() if type(operand) in WEAK else result[()]


def _reduce(
    device: BaseParallelDevice,
    buffers: Sequence[Any],
    spare: bool,
    op: Any,
    groups: Any,
    layout: Layout,
) -> list[Any]:
    """`spare` buffers are ours, and may take the result."""
    verdict = None
    if groups is None and device.direct:
        x = buffers[0]
        verdict = device.team.group.gate.all_reduce(x, op, x if spare else None, layout.salt)
        if verdict is not None and verdict is not False:
            return [verdict]
    calls = [
        make_call("all_reduce", rank, device.size, x, op=op, groups=groups, note=layout.note)
        for rank, x in zip(device.local_ids, buffers)
    ]
    return device.execute(calls, verdict is False)


def _unfuse(total: Any, slots: Slots, leaves: list[Any], results: list[Any]) -> None:
    for leaf, stretch, shape in slots:
        piece = total[stretch] if len(shape) == 1 else total[stretch].reshape(shape)
        results[leaf] = piece if shape else like_operand(piece, leaves[leaf])


def prepared_all_reduce(
    device: BaseParallelDevice, forms: tuple[Any, ...], row: Args
) -> Callable[..., Any]:
    """The all-reduce of leaves that have these (dtype, shape), for a process whose one component
    holds NumPy's own arrays and scalars. A replay keeps it, and so works the layout out once."""
    _, op, groups, paths, label = row
    layout, count = _layout(label, paths, forms), len(forms)

    def single(leaves: list[Any]) -> list[Any]:
        (total,) = _reduce(device, [np.asarray(leaves[0])], False, op, groups, layout)
        return [total if total.ndim else total[()]]

    def fused(leaves: list[Any]) -> list[Any]:
        results = [None] * count
        for slots in layout.messages:
            buffer = np.concatenate([leaves[slot[0]].ravel() for slot in slots])
            _unfuse(_reduce(device, [buffer], True, op, groups, layout)[0], slots, leaves, results)
        return results

    return single if count == 1 else fused


def all_reduce_rows(device: BaseParallelDevice, rows: Sequence[Args]) -> list[list[Any]]:
    """Each row is (leaves, op, groups, paths, label). Returns each component's reduced leaves."""
    leaves, op, groups, paths, label = rows[0]
    if device.direct and leaves and _USUAL.issuperset(map(type, leaves)):
        return [prepared_all_reduce(device, tuple(map(_form, leaves)), rows[0])(leaves)]
    # Lengths are summed on the host, where using them doesn't wait for a GPU.
    numbers = device.gpus and all(type(leaf) in WEAK for leaf in leaves)
    local_devices = [CPU] * len(rows) if numbers else device.local_devices
    try:
        arrays = [
            [x if type(x) is np.ndarray and not local.gpu else as_operand(x, local) for x in row[0]]
            for row, local in zip(rows, local_devices)
        ]
        layouts = [_layout(label, paths, tuple(map(_form, xs))) for xs in arrays]
    except (TypeError, ValueError, OverflowError) as error:
        return device.execute([bad_call("all_reduce", error)] * len(rows))
    layout = layouts[0]
    if not leaves or layouts.count(layout) < len(rows):  # only the notes are left to compare
        device.execute(
            [make_call("barrier", 0, 1, name="all_reduce", note=x.note) for x in layouts]
        )
    if len(leaves) == 1:
        totals = _reduce(device, [xs[0] for xs in arrays], False, op, groups, layout)
        return [[like_operand(total, row[0][0])] for total, row in zip(totals, rows)]
    results: list[list[Any]] = [[None] * len(leaves) for _ in rows]
    for slots in layout.messages:
        buffers = []
        for xs, local in zip(arrays, local_devices):
            with local.scope():
                buffers.append(local.xp.concatenate([xs[slot[0]].ravel() for slot in slots]))
        totals = _reduce(device, buffers, True, op, groups, layout)
        for result, total, row, local in zip(results, totals, rows, local_devices):
            with local.scope():
                _unfuse(total, slots, row[0], result)
    return results
