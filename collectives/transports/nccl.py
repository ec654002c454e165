"""CuPy arrays on distinct GPUs, through NCCL. Calls only queue work on the current streams.

The headers have been compared on the host before anything is queued, so no kernel waits for a
call that will never come. NCCL's results are corrected where they would differ from NumPy's.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from collectives import settings
from collectives.arrays import dtypes
from collectives.arrays.devices import BEFORE_HOST_WAITS, Gpu, GpuArray, assign
from collectives.errors import PeerError
from collectives.progress.control import Cause
from collectives.progress.group import ProcessGroup
from collectives.transports.backends import Piece, Transfer
from collectives.transports.base import Transport
from collectives.transports.nccl_library import (
    NcclCommunicator,
    binding,
    in_order,
    is_allowed,
    name_of,
    retire,
    together,
)

Stretch = tuple[int, int, int]  # a peer, and the offset and length of the bytes for it
Launch = Callable[[int, int, Any], None]  # from the addresses of an array and its result; a stream

TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float32", "float64")


class NcclUnavailable(Exception):
    """These ranks can't use NCCL. The text says why."""


def fail_group(group: ProcessGroup, doing: str, cause: Exception) -> PeerError:
    """Ends the group after an error of NCCL's, and returns the error for the user."""
    error = PeerError(f"{doing}, but NCCL has failed: {cause}.")
    group.fail(error, Cause(f"NCCL has failed: {cause}"))
    return error


def connect(group: ProcessGroup, transport: Transport, gpus: Sequence[int]) -> "NcclBackend":
    """The backend for these local GPUs. Collective: all raise NcclUnavailable, or none does."""
    nccl, choice, own = binding(), settings.transport(), list(map(name_of, gpus))
    with Gpu(gpus[0]).scope():
        unique = list(nccl.get_unique_id()) if is_allowed() and not group.process_index else []
    owns = all(map(group.process.turn.owns, gpus))
    available, choices, names, owners, uniques = zip(
        *transport.gather_json((bool(nccl.available), choice, own, owns, unique))
    )
    if "mpi" in choices:
        raise NcclUnavailable("PARALLEL_DEVICE_TRANSPORT is mpi")
    if not all(available):
        raise NcclUnavailable("NCCL is not installed (it comes with the cuda12 and cuda13 extras)")
    are_apart = all(owners) and len({name for some in names for name in some}) == group.size
    if not are_apart and "nccl" not in choices:
        raise NcclUnavailable("ranks share a GPU")
    return NcclBackend(nccl, group, transport, gpus, bytes(uniques[0]))


class NcclBackend:
    """An NCCL communicator for each local rank, all driven by the calling thread."""

    def __init__(
        self,
        nccl: ModuleType,
        group: ProcessGroup,
        transport: Transport,
        gpus: Sequence[int],
        unique: bytes,
    ) -> None:
        self._nccl, self._group, self._transport = nccl, group, transport
        self._ranks, self._size = group.local_ranks, group.size
        self.gpus = [Gpu(index) for index in gpus]
        self._types = {np.dtype(name): getattr(nccl, f"NCCL_{name.upper()}") for name in TYPES}
        self._ops = {
            op: getattr(nccl, f"NCCL_{op.upper()}") for op in ("sum", "prod", "min", "max")
        }
        self._comms: list[NcclCommunicator] = []
        self._unfinished = 0  # the number of the last call queued since the host last waited
        with self._group.issuing(), together():
            for rank, gpu in zip(self._ranks, self.gpus):
                with gpu.scope():
                    self._comms.append(nccl.NcclCommunicator(self._size, unique, rank))
        BEFORE_HOST_WAITS.append(self._drain)
        group.on_failure.append(lambda: self._end(failed=True))
        group.on_close.append(lambda: self._end(failed=False))

    def communicator_on(self, rank: int, gpu_index: int) -> NcclCommunicator | None:
        """Returns a local rank's communicator, if that is on this GPU."""
        index = rank - self._ranks.start
        return self._comms[index] if self._comms and self.gpus[index].index == gpu_index else None

    def _each(
        self,
        launch: Callable[[NcclCommunicator, GpuArray, GpuArray, int], None],
        *arrays: list[GpuArray],
    ) -> None:
        self._unfinished = self._group.lock.calls
        with self._group.issuing(), together():
            for comm, gpu, x, out in zip(self._comms, self.gpus, *arrays):
                with gpu.scope():
                    launch(comm, x, out, in_order(gpu.index, comm, gpu.stream()))

    def _map(self, function: Callable[..., GpuArray], *arrays: list[GpuArray]) -> list[GpuArray]:
        results = []
        for gpu, *arguments in zip(self.gpus, *arrays):
            with gpu.scope():
                results.append(function(*arguments))
        return results

    def _reduce(self, xs: list[GpuArray], outs: list[GpuArray], op: str, dtype: np.dtype) -> None:
        kind, code, count = self._types[dtype], self._ops[op], xs[0].nbytes // dtype.itemsize
        self._each(
            lambda comm, x, out, stream: comm.allReduce(
                x.data.ptr, out.data.ptr, count, kind, code, stream
            ),
            xs,
            outs,
        )

    def all_reduce(
        self, xs: list[GpuArray], outs: list[GpuArray], op: str, call_hash: int | None
    ) -> bool:
        if call_hash is not None and not self._transport.agree(call_hash):
            return False
        dtype, xp = xs[0].dtype, self.gpus[0].xp
        # A communicator is tied to the GPUs of its first call; other arrays visit those.
        xs = [gpu.put(x) for gpu, x in zip(self.gpus, xs)]
        totals = [
            out if gpu.holds(out) else gpu.empty(out.shape, dtype)
            for gpu, out in zip(self.gpus, outs)
        ]
        if not xs[0].size:
            return True
        if dtype.kind == "c" and op == "sum":
            self._reduce(xs, totals, op, np.dtype(dtype.char.lower()))
        elif dtype.kind == "c":
            stacks = [gpu.empty((self._size, *xs[0].shape), dtype) for gpu in self.gpus]
            self._gather(xs, stacks)
            rows = self._map(lambda stack: [stack[row, ...] for row in range(self._size)], stacks)
            totals = [dtypes.fold(pieces, op, total) for pieces, total in zip(rows, totals)]
        elif dtype not in self._types:  # 16-bit integers wrap alike when they are cast back
            wide = self._map(lambda x: x.astype(np.int32), xs)
            self._reduce(wide, wide, op, np.dtype(np.int32))
            totals = self._map(lambda x: x.astype(dtype), wide)
        elif dtype.kind == "f" and op in ("min", "max"):  # NCCL drops NaN
            flags = self._map(xp.isnan, xs)
            self._reduce(flags, flags, "max", np.dtype(np.uint8))
            self._reduce(xs, totals, op, dtype)
            self._map(lambda total, nan: xp.copyto(total, np.nan, where=nan), totals, flags)
        else:
            self._reduce(xs, totals, op, dtype)
        for out, total in zip(outs, totals):
            if out is not total:
                assign(out, total)
        return True

    def direct_call(self, name: str, nbytes: int, dtype: np.dtype, setting: Any) -> Launch | None:
        """For a process's only rank: the one call of NCCL's that `all_reduce` or `move` makes for
        this collective, if they make only one. `setting` is its op or its root."""
        comm, byte, group = self._comms[0], self._nccl.NCCL_UINT8, self._group
        options: tuple[int, ...]
        if name == "all_gather":
            call, options = comm.allGather, (nbytes, byte)
        elif name == "broadcast":
            call, options = comm.broadcast, (nbytes, byte, setting)
        elif dtype in self._types and setting in ("sum", "prod"):
            count = nbytes // dtype.itemsize
            call, options = comm.allReduce, (count, self._types[dtype], self._ops[setting])
        else:
            return None

        index = self.gpus[0].index

        def launch(x: int, result: int, stream: Any) -> None:
            self._unfinished = group.lock.calls
            with group.issuing():
                call(x, result, *options, in_order(index, comm, stream))

        return launch

    def direct_pieces(self, sends: list[Stretch], receives: list[Stretch]) -> Launch:
        """Likewise, the calls that `move` makes pair by pair."""
        comm, nccl, group = self._comms[0], self._nccl, self._group

        def launch(x: int, result: int, stream: Any) -> None:
            self._unfinished = group.lock.calls
            with group.issuing(), together():
                stream = in_order(self.gpus[0].index, comm, stream)
                for peer, offset, size in sends:
                    comm.send(x + offset, size, nccl.NCCL_UINT8, peer, stream)
                for peer, offset, size in receives:
                    comm.recv(result + offset, size, nccl.NCCL_UINT8, peer, stream)

        return launch

    def _gather(self, xs: list[GpuArray], outs: list[GpuArray]) -> None:
        self._each(
            lambda comm, x, out, stream: comm.allGather(
                x.data.ptr, out.data.ptr, x.nbytes, self._nccl.NCCL_UINT8, stream
            ),
            xs,
            outs,
        )

    def _contiguous(self, rank: int, array: GpuArray) -> GpuArray:
        gpu = self.gpus[rank - self._ranks.start]
        with gpu.scope():
            array = gpu.put(array)
            return array if array.flags.c_contiguous else array.copy(order="C")

    def _receive_buffer(self, rank: int, slot: GpuArray) -> GpuArray:
        gpu = self.gpus[rank - self._ranks.start]
        direct = gpu.holds(slot) and slot.flags.c_contiguous
        return slot if direct else gpu.empty(slot.shape, slot.dtype)

    def move(self, transfer: Transfer) -> None:
        """Pieces travel as bytes: in NCCL's own collective where one fits, else pair by pair."""
        sends, receives = transfer.sends, transfer.receives
        kept = {piece.source: piece.array for piece in sends if piece.source == piece.dest}
        buffers = [self._receive_buffer(dest, slot) for _, dest, slot in receives]
        if transfer.broadcast_root is not None:
            self._broadcast(transfer.broadcast_root, kept, buffers)
        elif transfer.even_all_gather and buffers[0].size:
            self._make_adjacent(receives, buffers)
            xs = [self._contiguous(rank, kept[rank]) for rank in self._ranks]
            self._gather(xs, buffers[: len(self._ranks)])
        else:
            self._pairwise(sends, receives, buffers, kept)
        for (_, _, slot), buffer in zip(receives, buffers):
            if buffer is not slot:
                assign(slot, buffer)

    def _make_adjacent(self, receives: list[Piece], buffers: list[GpuArray]) -> None:
        """NCCL's all-gather fills one buffer on each GPU, source after source."""
        for local, gpu in enumerate(self.gpus):
            own = buffers[local :: len(self.gpus)]
            if own[0] is not receives[local].array or not _adjacent(own):
                whole = gpu.empty((self._size, *own[0].shape), own[0].dtype)
                with gpu.scope():
                    buffers[local :: len(self.gpus)] = [whole[row] for row in range(self._size)]

    def _broadcast(self, root: int, kept: dict[int, GpuArray], buffers: list[GpuArray]) -> None:
        xs = [
            self._contiguous(rank, kept[rank]) if rank == root else buffer
            for rank, buffer in zip(self._ranks, buffers)
        ]
        if buffers[0].size:
            self._each(
                lambda comm, x, out, stream: comm.broadcast(
                    x.data.ptr, out.data.ptr, out.nbytes, self._nccl.NCCL_UINT8, root, stream
                ),
                xs,
                buffers,
            )

    def _pairwise(
        self,
        sends: list[Piece],
        receives: list[Piece],
        buffers: list[GpuArray],
        kept: dict[int, GpuArray],
    ) -> None:
        transfers = [
            ("send", source, dest, self._contiguous(source, array))
            for source, dest, array in sends
            if source != dest and array.size
        ]
        for (source, dest, _), buffer in zip(receives, buffers):
            if source == dest:
                assign(buffer, kept[source])
            elif buffer.size:
                transfers.append(("recv", dest, source, buffer))
        self._unfinished = self._group.lock.calls
        with self._group.issuing(), together():
            for method, rank, peer, array in transfers:
                comm, gpu = (items[rank - self._ranks.start] for items in (self._comms, self.gpus))
                with gpu.scope():
                    stream = in_order(gpu.index, comm, gpu.stream())
                    getattr(comm, method)(
                        array.data.ptr, array.nbytes, self._nccl.NCCL_UINT8, peer, stream
                    )

    def _drain(self, index: int) -> None:
        """Before the host blocks on the current GPU, wait for it here, with a deadline."""
        group, number = self._group, self._unfinished
        if not number or all(gpu.index != index for gpu in self.gpus):
            return
        event = Gpu(index).stream().record()

        def over() -> bool:
            try:
                for comm in self._comms:
                    comm.check_async_error()
            except self._nccl.NcclError as error:
                raise fail_group(group, wait.describe(), error) from None
            return bool(event.done)

        wait = group.collective_wait(over)
        wait.what, wait.call_number = "a read of GPU memory, behind a collective", number
        wait.polled, wait.origin = True, None
        group.wait(wait)

    def _end(self, failed: bool) -> None:
        if self._drain in BEFORE_HOST_WAITS:
            BEFORE_HOST_WAITS.remove(self._drain)
        comms, self._comms = self._comms, []
        retire(zip(self.gpus, comms), failed)


def _adjacent(arrays: list[GpuArray]) -> bool:
    start, step = arrays[0].data.ptr, arrays[0].nbytes
    return all(array.data.ptr == start + i * step for i, array in enumerate(arrays))
