"""The NCCL communicators over which `send` and `recv` go.

That is the one of the group's collectives. Only a collective can make it, so until then a rank may
have *links* of two ranks each: with its neighbours in a ring, and with two others.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from collectives.arrays.devices import Gpu, GpuArray
from collectives.progress.group import ProcessGroup
from collectives.transports.nccl import NcclBackend
from collectives.transports.nccl_library import (
    NcclCommunicator,
    binding,
    in_order,
    retire,
    together,
)

MOST_FAR_LINKS = 2  # of one rank, with others than its neighbours
# A transfer's `link` is one of these two, or else NCCL's id for a link that is still to be made.
GROUPS_COMMUNICATOR, EXISTING_LINK = "group", "existing"

_ABANDONED: list[GpuArray] = []  # never freed: the kernel of a failed transfer may still be running


class End(NamedTuple):
    """One rank's end of a way between two GPUs."""

    rank: int
    gpu_index: int
    peer: int
    peer_gpu: str


class Transfer:
    """One end of a transfer. `link` says over which communicator it goes."""

    def __init__(self, end: End, link: str, array: GpuArray, stream: Any, sends: bool) -> None:
        self.end, self.link, self.array, self.stream, self.sends = end, link, array, stream, sends
        self._comm: NcclCommunicator | None = None
        self._event: Any = None

    def launch(self, comm: NcclCommunicator, peer: int) -> None:
        self._comm, call = comm, comm.send if self.sends else comm.recv
        stream = in_order(self.end.gpu_index, comm, self.stream)
        call(self.array.data.ptr, self.array.nbytes, binding().NCCL_UINT8, peer, stream)

    def is_done(self) -> bool:
        """Raises NCCL's error, if there has been one."""
        assert self._comm is not None
        with Gpu(self.end.gpu_index).scope():
            self._event = self._event or self.stream.record()
            self._comm.check_async_error()
            return bool(self._event.done)

    def abandon(self) -> None:
        if self._comm is not None:
            _ABANDONED.append(self.array)


class Links:
    """Those of one group's local ranks. `shared` gives the group's backend, once it has one."""

    def __init__(self, group: ProcessGroup, shared: Callable[[], NcclBackend | None]) -> None:
        self._group, self._turn, self._shared = group, group.process.turn, shared
        self._links: dict[End, NcclCommunicator] = {}

    def _of_group(self, end: End) -> NcclCommunicator | None:
        backend = self._shared()
        return backend and backend.communicator_on(end.rank, end.gpu_index)

    def propose(self, end: End) -> str:
        """Returns the `link` that a receiver asks for. Call it with its GPU current."""
        if end not in self._links and self._of_group(end):
            return GROUPS_COMMUNICATOR
        return EXISTING_LINK if end in self._links else binding().get_unique_id().hex()

    def can_use(self, end: End, link: str) -> bool:
        if link == GROUPS_COMMUNICATOR:
            return self._of_group(end) is not None
        is_far = self._is_far(end)
        alike = sum(own.rank == end.rank and self._is_far(own) == is_far for own in self._links)
        return end in self._links or alike < (MOST_FAR_LINKS if is_far else 2)

    def _is_far(self, end: End) -> bool:
        return abs(end.rank - end.peer) not in (1, self._group.size - 1)

    def launch(self, transfers: Sequence[Transfer]) -> None:
        """Queues one end of a transfer, or both if they are local. The other end must be about to
        be queued, since this may block until then."""
        with self._turn.issuing:
            with together():
                for end, link in ((x.end, x.link) for x in transfers):
                    if link != GROUPS_COMMUNICATOR and end not in self._links:
                        with Gpu(end.gpu_index).scope():
                            unique, role = bytes.fromhex(link), int(end.rank > end.peer)
                            self._links[end] = binding().NcclCommunicator(2, unique, role)
            with together():
                for transfer in transfers:
                    with Gpu((end := transfer.end).gpu_index).scope():
                        if transfer.link != GROUPS_COMMUNICATOR:
                            transfer.launch(self._links[end], int(end.peer > end.rank))
                        else:
                            transfer.launch(self._of_group(end), end.peer)

    def close(self, failed: bool) -> None:
        links, self._links = self._links, {}
        if links:
            retire([(Gpu(end.gpu_index), comm) for end, comm in links.items()], failed)
