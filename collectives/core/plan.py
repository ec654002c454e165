"""What goes where in a collective, worked out from the ranks' headers alone.

Every collective that moves data is one pattern: each rank has sources; a source gives it the whole
array or its piece of a split; and the pieces are joined, reduced or, if there is one, just kept.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from collectives.arrays import dtypes
from collectives.core.call import FROM_ROOT, Header

Shape = tuple[int, ...]
Index = tuple[Any, ...]

GATHERS = ("all_gather", "gather")


def split_bounds(length: int, count: int, position: int) -> tuple[int, int]:
    """Where np.array_split's piece `position` of `count` starts and stops."""
    base, extra = divmod(length, count)
    start = position * base + min(position, extra)
    return start, start + base + (position < extra)


def along(axis: int, start: int, stop: int) -> Index:
    return (slice(None),) * axis + (slice(start, stop),)


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


class Arrivals(NamedTuple):
    """One rank's side of a plan."""

    shape: Shape  # of its result
    slots: list[tuple[int, Index]]  # by source; to be reduced, they index a stack of pieces


class Plan:
    def __init__(self, header: Header, headers: Sequence[Header]) -> None:
        """`header` speaks for all in what the ranks must agree on; `headers` has each rank's."""
        shapes = [each.shape for each in headers]
        self._sizes = [each.sizes for each in headers]
        self.header, self.kind = header, header.kind
        self.size = len(shapes)
        self.stacks = self.kind in GATHERS and not header.shape
        self.shapes = [(1,)] * self.size if self.stacks else shapes
        self.reduces = header.op is not None
        self.dtype: Any = header.dtype
        self.accumulator: Any = header.dtype
        if self.reduces:
            self.accumulator, self.dtype = dtypes.reduction_dtypes(header.dtype, header.op)
        splits = self.kind in ("scatter", "reduce_scatter", "all_to_all")
        self.split_axis: int | None = header.axis if splits else None
        self.join_axis: int | None = header.axis if self.kind in GATHERS else header.concat_axis
        self.everywhere = self.reduces and not splits and header.groups is None
        self._groups = {rank: group for group in header.groups or () for rank in group}
        self._senders = {dest: (source,) for source, dest in header.pairs or ()}
        self._arrivals: dict[int, Arrivals] = {}
        self._departures: dict[int, list[tuple[int, Index]]] = {}

    def group(self, rank: int) -> Sequence[int]:
        return self._groups.get(rank) or range(self.size)

    def has_result(self, rank: int) -> bool:
        return self.kind not in ("gather", "reduce") or rank == self.header.root

    def _sources(self, dest: int) -> Sequence[int]:
        if self.kind in FROM_ROOT:
            return (self.header.root,)
        if self.kind == "permute":
            return self._senders.get(dest, ())
        return self.group(dest) if self.has_result(dest) else ()

    def _piece(self, source: int, dest: int) -> tuple[Index, Shape]:
        shape, axis = self.shapes[source], self.split_axis
        if axis is None:
            return (None if self.stacks else ...,), shape
        group = self.group(dest)
        position, sizes = group.index(dest), self._sizes[source]
        if sizes is None:
            start, stop = split_bounds(shape[axis], len(group), position)
        else:
            start, stop = sum(sizes[:position]), sum(sizes[: position + 1])
        return along(axis, start, stop), with_length(shape, axis, stop - start)

    def departures(self, source: int) -> list[tuple[int, Index]]:
        """Where each piece of this rank's array goes."""
        if source not in self._departures:
            self._departures[source] = [
                (dest, self._piece(source, dest)[0])
                for dest in range(self.size)
                if source in self._sources(dest)
            ]
        return self._departures[source]

    def arrivals(self, dest: int) -> Arrivals:
        if dest not in self._arrivals:
            self._arrivals[dest] = self._work_out(dest)
        return self._arrivals[dest]

    def _work_out(self, dest: int) -> Arrivals:
        sources, axis = self._sources(dest), self.join_axis
        shapes = [self._piece(source, dest)[1] for source in sources]
        if not sources:
            return Arrivals(self.shapes[dest], [])
        if self.reduces:
            return Arrivals(shapes[0], [(source, (i, ...)) for i, source in enumerate(sources)])
        if axis is None:
            return Arrivals(shapes[0], [(sources[0], (...,))])
        slots, length = [], 0
        for source, shape in zip(sources, shapes):
            slots.append((source, along(axis, length, length + shape[axis])))
            length += shape[axis]
        return Arrivals(with_length(shapes[0], axis, length), slots)


@lru_cache(maxsize=256)
def plan_for_equals(header: Header, size: int) -> Plan:
    """The plan if every rank has this same header."""
    return Plan(header, [header] * size)
