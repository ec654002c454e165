"""The backend interface, and the backend that works on any arrays, over a transport."""

from collections import defaultdict
from typing import NamedTuple, Protocol

import numpy as np

from collectives.arrays import dtypes
from collectives.arrays.devices import Array, assign, device_of_array, on_gpu, to_host
from collectives.progress.group import ProcessGroup
from collectives.transports.base import Transport


class Piece(NamedTuple):
    """What one rank gives another, or the place where that goes."""

    source: int
    dest: int
    array: Array  # a view, in any layout


class Transfer(NamedTuple):
    """This process's side of a collective. Both lists are ordered by source, then destination."""

    sends: list[Piece]
    receives: list[Piece]
    whole: bool  # every piece is all of its source's array
    # Patterns for which a library may have a call of its own. They are the same on every rank.
    broadcast_root: int | None = None
    even_all_gather: bool = False  # of equal shapes, along the first axis, among all ranks


class Backend(Protocol):
    """Moves and reduces the arrays of all local ranks at once."""

    def all_reduce(
        self, xs: list[Array], outs: list[Array], op: str, call_hash: int | None
    ) -> bool:
        """Reduce the local ranks' arrays, with everyone's, into `outs`. They are contiguous, of
        one dtype, and each out is its x or apart from it. A hash is that of a header that has
        not been compared yet: if the ranks' hashes differ, write nothing and return False."""

    def move(self, transfer: Transfer) -> None:
        """Fill its `receives`."""


PieceId = tuple[int, int]  # the source, and the dest unless all dests get the same


class HostBackend:
    """Copies between local ranks, and sends one buffer to each other process. GPU arrays bound
    for another process are staged in pinned memory."""

    def __init__(self, group: ProcessGroup, transport: Transport) -> None:
        self._group, self._transport = group, transport

    def all_reduce(
        self, xs: list[Array], outs: list[Array], op: str, call_hash: int | None
    ) -> bool:
        first, total, alone = outs[0], xs[0], self._transport.size == 1
        device = device_of_array(first)
        if len(xs) > 1:
            # Not into `first` before the processes have agreed: it may be the caller's.
            target = first if alone else device.empty(first.shape, first.dtype)
            total = dtypes.fold([device.put(x) for x in xs], op, target)
        if not alone:
            source = to_host(total, pinned=True)
            total = source if device.gpu else first
            if not self._transport.all_reduce(
                source.reshape(-1), total.reshape(-1), op, call_hash or 0
            ):
                return False
        for out in outs:
            if out is not total:
                assign(out, total)
        return True

    def move(self, transfer: Transfer) -> None:
        own, process_of = self._group.process_index, self._group.process_of
        local: dict[tuple[int, int], Array] = {}
        staged: dict[PieceId, np.ndarray] = {}
        outgoing: dict[int, dict[PieceId, np.ndarray]] = defaultdict(dict)  # by process
        incoming: dict[int, dict[PieceId, list[Array]]] = defaultdict(dict)
        for source, dest, array in transfer.sends:
            if process_of[dest] == own:
                local[source, dest] = array
                continue
            piece = (source, -1 if transfer.whole else dest)
            if piece not in staged:
                staged[piece] = dtypes.as_bytes(to_host(array, pinned=True))
            outgoing[process_of[dest]][piece] = staged[piece]
        for source, dest, array in transfer.receives:
            if process_of[source] == own:
                assign(array, local[source, dest])
            else:
                piece = (source, -1 if transfer.whole else dest)
                incoming[process_of[source]].setdefault(piece, []).append(array)
        if self._transport.size > 1:
            self._exchange(
                {process: list(pieces.values()) for process, pieces in outgoing.items()},
                {process: list(targets.values()) for process, targets in incoming.items()},
            )

    def _exchange(
        self, outgoing: dict[int, list[np.ndarray]], incoming: dict[int, list[list[Array]]]
    ) -> None:
        """`incoming` has, for each piece from a process, the local arrays that it goes into."""
        buffers = {process: _receive_buffer(pieces) for process, pieces in incoming.items()}
        self._transport.exchange(
            {p: own[0] if len(own) == 1 else np.concatenate(own) for p, own in outgoing.items()},
            {process: buffer for process, (buffer, _) in buffers.items()},
        )
        for process, (buffer, in_place) in buffers.items():
            offset = 0
            for first, *others in incoming[process]:
                data = buffer[offset : (offset := offset + first.nbytes)]
                for target in others if in_place else (first, *others):
                    assign(target, data.view(first.dtype).reshape(first.shape))


def _receive_buffer(pieces: list[list[Array]]) -> tuple[np.ndarray, bool]:
    """The buffer for one process's pieces, and whether it is the only piece's first target."""
    first = pieces[0][0]
    if len(pieces) == 1 and not on_gpu(first) and first.flags.c_contiguous:
        return dtypes.as_bytes(first), True
    return np.empty(sum(targets[0].nbytes for targets in pieces), np.uint8), False
