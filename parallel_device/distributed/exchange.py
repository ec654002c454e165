"""The one way in which elements move: each device fetches a box, from wherever its parts are.

Halos, new splits and gathers are all `fetch`. Its transpose sends each part back, and adds.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from collectives.backend import (
    Array,
    Device,
    Piece,
    Shape,
    Transfer,
    assign,
    device_of_array,
)
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.context import LAYERS
from parallel_device.core.dispatch import apply
from parallel_device.core.numpy_ops import GETITEM
from parallel_device.core.op import THREADED_FROM, primitive
from parallel_device.core.state import PerDevice
from parallel_device.core.tensor import ParallelTensor
from parallel_device.core.types import Part, Row
from parallel_device.distributed.boxes import Slices, intersection, lengths, slices_within, volume
from parallel_device.distributed.layout import Layout


class Move(NamedTuple):
    """A part of one device's piece, and its place in the box that another wants."""

    source: int
    dest: int
    taken: Slices
    placed: Slices


class Route(NamedTuple):
    """From a layout to a region, as one process sees it."""

    moves: list[Move]  # those that start or end here
    held: list[Slices | None]  # for each local device: where its own piece has all of its box
    all_held: bool  # every device's has
    crosses: bool  # some device needs another's elements


@lru_cache(4096)
def route_of(layout: Layout, region: Layout, ranks: range) -> Route:
    held = [slices_within(want, own) for want, own in zip(region.boxes, layout.boxes)]
    own_cells = [(c, h) for c, h in layout.holders.items() if any(rank in ranks for rank in h)]
    moves = []
    for dest, want in enumerate(region.boxes):
        for cell, holders in layout.holders.items() if dest in ranks else own_cells:
            source = dest if dest in holders else holders[dest % len(holders)]
            if (dest in ranks or source in ranks) and volume(part := intersection(cell, want)):
                taken, placed = slices_within(part, cell), slices_within(part, want)
                assert taken is not None and placed is not None
                moves.append(Move(source, dest, taken, placed))
    return Route(
        moves,
        held[ranks.start : ranks.stop],
        None not in held,
        any(index is None and volume(want) for index, want in zip(held, region.boxes)),
    )


def cut(x: Part, index: Slices) -> Array:
    """A view, also of a 0-d array."""
    with device_of_array(x).scope():
        return x[(*index, ...)]


def carry(
    device: BaseParallelDevice,
    note: str,
    sends: list[Piece],
    receives: list[Piece],
    crosses: bool,
) -> None:
    """Fill `receives`. Pieces between local devices are copied on their threads, unless the
    backend or the profile must see them. `crosses`: any piece in the job changes device."""
    ranks = device.local_ids
    near = ranks if device.calls_numpy_directly else ()
    copied = {(s, d): x for s, d, x in sends if s == d or (s in near and d in near)}
    if crosses and (device.size > device.count or not near):
        transfers = [
            Transfer(
                [piece for piece in sends if piece.source == rank and piece[:2] not in copied],
                [piece for piece in receives if piece.dest == rank and piece[:2] not in copied],
                whole=False,
            )
            for rank in ranks
        ]
        device.comm.exchange("redistribute", note, transfers, device.local_devices)

    def copy(index: int) -> None:
        for source, dest, target in receives:
            if dest == ranks[index] and (source, dest) in copied:
                assign(target, copied[source, dest])

    device.on_each(copy, sum(piece.array.size for piece in receives) >= THREADED_FROM)


def _note(x: Array, layout: Layout, region: Layout) -> str:
    return f"{x.dtype} of shape {layout.shape}; boxes {layout.digest} to {region.digest}"


@primitive(collective=True, no_alias=True, varying=lambda x, a, b, replicated, copy: not replicated)
def exchange(device: BaseParallelDevice, rows: Sequence[Row]) -> list[Array]:
    """Each row is (piece, layout, region, replicated, copy). Without `copy`, a device that holds
    its box gets a view that no Storage knows of; no layer may be watching then."""
    x, layout, region, _, copy = rows[0]
    route, first = route_of(layout, region, device.local_ids), device.local_ids.start
    kept = [None if copy else index for index in route.held]
    results = [
        local.empty(lengths(box), x.dtype) if index is None else cut(row[0], index)
        for row, index, local, box in zip(
            rows, kept, device.local_devices, region.local_boxes(device)
        )
    ]
    sends, receives = [], []
    for source, dest, taken, placed in route.moves:
        if source in device.local_ids:
            sends.append(Piece(source, dest, cut(rows[source - first][0], taken)))
        if dest in device.local_ids and kept[dest - first] is None:
            receives.append(Piece(source, dest, cut(results[dest - first], placed)))
    carry(device, _note(x, layout, region), sends, receives, route.crosses)
    return results


def _zeros(local: Device, shape: Shape, like: Array) -> Array:
    with local.scope():
        return local.xp.zeros(shape, like.dtype)


@primitive(collective=True, no_alias=True, varying=lambda *_: True)
def exchange_back(device: BaseParallelDevice, rows: Sequence[Row]) -> list[Array]:
    """The transpose of `exchange`. Each row is (what was fetched, layout, region)."""
    g, layout, region = rows[0]
    route, first = route_of(layout, region, device.local_ids), device.local_ids.start
    shapes = layout.local_shapes(device).values
    totals = [_zeros(local, shape, g) for local, shape in zip(device.local_devices, shapes)]
    sends, receives, places = [], [], []
    for source, dest, taken, placed in route.moves:
        if dest in device.local_ids:
            sends.append(Piece(dest, source, cut(rows[dest - first][0], placed)))
        if source in device.local_ids:
            places.append(place := cut(totals[source - first], taken))
            arrival = device.local_devices[source - first].empty(place.shape, g.dtype)
            receives.append(Piece(dest, source, arrival))
    carry(device, f"{_note(g, layout, region)}, and back", sends, receives, route.crosses)
    for place, piece in zip(places, receives):
        with device_of_array(place).scope():
            place += piece.array
    return totals


def fetch(
    local: ParallelTensor,
    layout: Layout,
    region: Layout,
    *,
    copy: bool = False,
    replicated: bool = False,
) -> ParallelTensor:
    """Each device's box of `region`, from the pieces `local`. Without `copy` it is only for
    reading: it may be a view on some devices. Ask for `replicated` if all boxes are equal."""
    device = local._device
    if not (copy or replicated):
        if region is layout or region.boxes == layout.boxes:
            return local
        if (route := route_of(layout, region, device.local_ids)).all_held:
            return apply(GETITEM, (local, PerDevice(route.held, varying=True)))
    copy = copy or replicated or bool(LAYERS.get())
    return apply(exchange, (local, layout, region, replicated, copy))
