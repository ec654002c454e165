"""Carries out a plan: cuts the local arrays, has the pieces moved, joins or reduces them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from collectives.arrays import dtypes
from collectives.arrays.devices import (
    CPU,
    Array,
    Device,
    assign,
    device_of_array,
    may_overlap,
    on_gpu,
    to_host,
)
from collectives.core.call import Call
from collectives.core.plan import Plan
from collectives.progress.group import ProcessGroup


class Piece(NamedTuple):
    source: int
    dest: int
    array: Array  # a view, in any layout


class Backend(Protocol):
    def all_reduce(self, xs: list[Array], outs: list[Array], op: str, key: int | None) -> bool:
        """Reduce the local ranks' arrays, with everyone's, into `outs`. They are contiguous, of
        one dtype, and each out is its x or apart from it. With a key, the ranks have not yet
        agreed: if they don't, write nothing and return False."""

    def move(self, plan: Plan, sends: list[Piece], receives: list[Piece]) -> None:
        """Fill `receives`. Both lists are ordered by source, then destination."""


class HostBackend:
    """Copies between local ranks, and sends one buffer to each other member. GPU arrays bound
    for another member are staged in pinned memory."""

    def __init__(self, group: ProcessGroup, members: Sequence[int]) -> None:
        self._group = group
        self._members = members  # by rank

    def all_reduce(self, xs: list[Array], outs: list[Array], op: str, key: int | None) -> bool:
        group, first, total = self._group, outs[0], xs[0]
        device = device_of_array(first)
        if len(xs) > 1:
            # Not into `first` before the members have agreed: it may be the caller's.
            target = first if group.size == 1 else device.empty(first.shape, first.dtype)
            total = dtypes.fold([device.put(x) for x in xs], op, target)
        if group.size > 1:
            source = to_host(total, pinned=True)
            total = source if device.gpu else first
            if not group.transport.all_reduce(source.reshape(-1), total.reshape(-1), op, key or 0):
                return False
        for out in outs:
            if out is not total:
                assign(out, total)
        return True

    def move(self, plan: Plan, sends: list[Piece], receives: list[Piece]) -> None:
        own, members = self._group.rank, self._members
        whole = plan.split_axis is None  # then a member needs a source's array only once
        local: dict[tuple[int, int], Array] = {}
        outgoing: dict[int, dict[tuple[int, int], Array]] = defaultdict(dict)
        incoming: dict[int, dict[tuple[int, int], list[Array]]] = defaultdict(dict)
        staged: dict[tuple[int, int], np.ndarray] = {}
        for source, dest, array in sends:
            name = (source, -1 if whole else dest)
            if members[dest] == own:
                local[source, dest] = array
                continue
            if name not in staged:
                staged[name] = dtypes.as_bytes(to_host(array, pinned=True))
            outgoing[members[dest]][name] = staged[name]
        for source, dest, array in receives:
            if members[source] == own:
                assign(array, local[source, dest])
            else:
                name = (source, -1 if whole else dest)
                incoming[members[source]].setdefault(name, []).append(array)
        if self._group.size == 1:
            return
        buffers = {member: _landing(list(slots.values())) for member, slots in incoming.items()}
        self._group.transport.exchange(
            {member: _joined(list(pieces.values())) for member, pieces in outgoing.items()},
            {member: buffer for member, (buffer, _) in buffers.items()},
        )
        for member, (buffer, in_place) in buffers.items():
            offset = 0
            for model, *copies in incoming[member].values():
                value = (
                    buffer[offset : offset + model.nbytes].view(model.dtype).reshape(model.shape)
                )
                offset += model.nbytes
                for target in copies if in_place else (model, *copies):
                    assign(target, value)


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _landing(slots: list[list[Array]]) -> tuple[np.ndarray, bool]:
    """The buffer for one member's pieces, and whether it is the only piece's own slot."""
    first = slots[0][0]
    if len(slots) == 1 and not on_gpu(first) and first.flags.c_contiguous:
        return dtypes.as_bytes(first), True
    return np.empty(sum(targets[0].nbytes for targets in slots), np.uint8), False


def _usable_out(call: Call, device: Device, dtype: np.dtype, may_be_x: bool) -> bool:
    """Whether the result can be made directly in the caller's `out`."""
    out, x = call.out, call.x
    if out is None or out.dtype != dtype or not device.holds(out):
        return False
    if not device.gpu and (type(out) is not np.ndarray or not out.flags.aligned):
        return False
    return x is None or (may_be_x and out is x) or not may_overlap(out, x)


def _deliver(call: Call, result: Array) -> Array:
    if call.out is not None and call.out is not result:
        assign(call.out, result)
    return result if call.out is None else call.out


def reduce_everywhere(
    plan: Plan, calls: Sequence[Call], ranks: range, mover: Backend, key: int | None
) -> list[Array] | None:
    """`all_reduce` and `reduce` over all ranks. None if `key` was given and the ranks disagree."""
    xs, outs, dtype, op = [], [], plan.accumulator, plan.header.op
    for call in calls:
        x, device = call.x, call.device or CPU
        if x.dtype != dtype or not x.flags.c_contiguous or not (device.gpu or x.flags.aligned):
            with device.scope():
                x = x.astype(dtype, order="C")
        if _usable_out(call, device, dtype, True) and call.out.flags.c_contiguous:
            outs.append(call.out)
        else:
            outs.append(device.empty(x.shape, dtype) if x is call.x else x)
        xs.append(x)
    if not mover.all_reduce(xs, outs, "sum" if op == "mean" else op, key):
        return None
    return [
        _deliver(call, dtypes.finish(out, op, plan.size, plan.dtype))
        if plan.has_result(rank)
        else None
        for rank, call, out in zip(ranks, calls, outs)
    ]


def route(plan: Plan, calls: Sequence[Call], ranks: range, mover: Backend) -> list[Array]:
    """Any other collective that moves data."""
    sends, receives = [], []
    landed: list[Array] = []
    for rank, call in zip(ranks, calls):
        device, (shape, slots) = call.device or CPU, plan.arrivals(rank)
        if call.x is not None:
            with device.scope():
                sends += [Piece(rank, dest, call.x[index]) for dest, index in plan.departures(rank)]
        if not plan.has_result(rank):
            landed.append(None)
            continue
        if plan.reduces:
            target = device.empty((len(slots), *shape), plan.header.dtype)
        elif _usable_out(call, device, plan.dtype, plan.kind == "broadcast"):
            target = call.out
        else:
            target = device.empty(shape, plan.dtype)
        with device.scope():
            if not slots:
                target.fill(0)
            receives += [Piece(source, rank, target[index]) for source, index in slots]
        landed.append(target)
    mover.move(plan, sends, sorted(receives, key=lambda piece: piece[:2]))
    return [
        None
        if target is None
        else _deliver(call, _reduced(plan, target) if plan.reduces else target)
        for call, target in zip(calls, landed)
    ]


def _reduced(plan: Plan, stack: Array) -> Array:
    device, op = device_of_array(stack), plan.header.op
    with device.scope():
        rows = [stack[row, ...] for row in range(len(stack))]
    total = dtypes.fold(rows, op, device.empty(stack.shape[1:], plan.accumulator))
    return dtypes.finish(total, op, len(rows), plan.dtype)
