"""CuPy arrays on distinct GPUs, through NCCL. Calls only queue work on the current streams.

The headers have been compared on the host before anything is queued, so no kernel waits for a
call that will never come. NCCL's results are corrected where they would differ from NumPy's.
"""

import socket
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from collectives import settings
from collectives.arrays import devices as places
from collectives.arrays import dtypes
from collectives.arrays.devices import Array, Gpu, assign
from collectives.core.execution import Piece
from collectives.core.plan import Plan
from collectives.errors import PeerError
from collectives.progress.group import ProcessGroup
from collectives.progress.watchdog import Wait

TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float32", "float64")


def _binding() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # CuPy warns if the library is missing
        from cupy.cuda import nccl
    return nccl if nccl.available else None


def connect(group: ProcessGroup, ranks: range, gpus: Sequence[int]) -> "NcclBackend | str":
    """A mover for these local GPUs, or the reason why there can be none. Collective."""
    nccl, runtime = _binding(), sys.modules["cupy"].cuda.runtime
    wish = settings.transport()
    identities = [f"{socket.gethostname()}/{runtime.deviceGetPCIBusId(gpu)}" for gpu in gpus]
    unique = list(nccl.get_unique_id()) if nccl and group.rank == 0 and wish != "mpi" else None
    everyone = group.transport.gather_json([bool(nccl), wish, identities, unique])
    wishes = {member[1] for member in everyone}
    identities = [identity for member in everyone for identity in member[2]]
    if "mpi" in wishes:
        return "PARALLEL_DEVICE_TRANSPORT is mpi"
    if not all(member[0] for member in everyone):
        return "NCCL is not installed (it comes with the cuda12 and cuda13 extras)"
    if len(set(identities)) < len(identities) and "nccl" not in wishes:
        return "ranks share a GPU"
    return NcclBackend(nccl, group, ranks, len(identities), gpus, bytes(everyone[0][3]))


class NcclBackend:
    def __init__(
        self,
        nccl: Any,
        group: ProcessGroup,
        ranks: range,
        size: int,
        gpus: Sequence[int],
        unique: bytes,
    ) -> None:
        self._nccl, self._group, self._ranks, self._size = nccl, group, ranks, size
        self._gpus = [Gpu(index) for index in gpus]
        self._types = {np.dtype(name): getattr(nccl, f"NCCL_{name.upper()}") for name in TYPES}
        self._ops = {
            op: getattr(nccl, f"NCCL_{op.upper()}") for op in ("sum", "prod", "min", "max")
        }
        self._comms: list[Any] = []
        self._unfinished = 0  # the number of the last call queued since the host last waited
        with self._together():
            for rank, gpu in zip(ranks, self._gpus):
                with gpu.scope():
                    self._comms.append(nccl.NcclCommunicator(size, unique, rank))
        places.BEFORE_HOST_WAITS.append(self._drain)
        group.on_end.append(self._end)

    @contextmanager
    def _together(self) -> Iterator[None]:
        """One thread's calls for several GPUs, or for several peers, must be launched as one."""
        self._nccl.groupStart()
        try:
            yield
        finally:
            self._nccl.groupEnd()

    def _each(self, launch: Callable[[Any, Array, Array, int], None], *arrays: list[Array]) -> None:
        self._unfinished = self._group.gate.calls
        with self._together():
            for comm, gpu, x, out in zip(self._comms, self._gpus, *arrays):
                with gpu.scope():
                    launch(comm, x, out, gpu.stream().ptr)

    def _map(self, function: Callable[..., Array], *arrays: list[Array]) -> list[Array]:
        results = []
        for gpu, *arguments in zip(self._gpus, *arrays):
            with gpu.scope():
                results.append(function(*arguments))
        return results

    def _reduce(self, xs: list[Array], outs: list[Array], op: str, dtype: np.dtype) -> None:
        kind, code, count = self._types[dtype], self._ops[op], xs[0].nbytes // dtype.itemsize
        self._each(
            lambda comm, x, out, stream: comm.allReduce(
                x.data.ptr, out.data.ptr, count, kind, code, stream
            ),
            xs,
            outs,
        )

    def all_reduce(self, xs: list[Array], outs: list[Array], op: str, key: int | None) -> bool:
        if key is not None and not self._group.transport.agree(key):
            return False
        dtype, xp = xs[0].dtype, self._gpus[0].xp
        # A communicator is tied to the GPUs of its first call; other arrays visit those.
        xs = [gpu.put(x) for gpu, x in zip(self._gpus, xs)]
        totals = [
            out if gpu.holds(out) else gpu.empty(out.shape, dtype)
            for gpu, out in zip(self._gpus, outs)
        ]
        if not xs[0].size:
            return True
        if dtype.kind == "c" and op == "sum":
            self._reduce(xs, totals, op, np.dtype(dtype.char.lower()))
        elif dtype.kind == "c":
            stacks = [gpu.empty((self._size, *xs[0].shape), dtype) for gpu in self._gpus]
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

    def _gather(self, xs: list[Array], outs: list[Array]) -> None:
        self._each(
            lambda comm, x, out, stream: comm.allGather(
                x.data.ptr, out.data.ptr, x.nbytes, self._nccl.NCCL_UINT8, stream
            ),
            xs,
            outs,
        )

    def _contiguous(self, rank: int, array: Array) -> Array:
        gpu = self._gpus[rank - self._ranks.start]
        with gpu.scope():
            array = gpu.put(array)
            return array if array.flags.c_contiguous else array.copy(order="C")

    def _landing(self, rank: int, slot: Array) -> Array:
        gpu = self._gpus[rank - self._ranks.start]
        direct = gpu.holds(slot) and slot.flags.c_contiguous
        return slot if direct else gpu.empty(slot.shape, slot.dtype)

    def move(self, plan: Plan, sends: list[Piece], receives: list[Piece]) -> None:
        """Pieces travel as bytes: in NCCL's own collective where one fits, else pair by pair."""
        kept = {piece.source: piece.array for piece in sends if piece.source == piece.dest}
        landings = [self._landing(dest, slot) for _, dest, slot in receives]
        if plan.kind == "broadcast":
            self._broadcast(plan.header.root, kept, landings)
        elif self._is_even_gather(plan, receives, landings):
            xs = [self._contiguous(rank, kept[rank]) for rank in self._ranks]
            self._gather(xs, landings[: len(self._ranks)])
        else:
            self._pairwise(sends, receives, landings, kept)
        for (_, _, slot), landing in zip(receives, landings):
            if landing is not slot:
                assign(slot, landing)

    def _is_even_gather(self, plan: Plan, receives: list[Piece], landings: list[Array]) -> bool:
        """Decided from the plan alone, so that all ranks take the same way."""
        header = plan.header
        even = header.kind == "all_gather" and not header.axis and len(set(plan.shapes)) == 1
        if not even or header.groups or not landings[0].size:
            return False
        for local, gpu in enumerate(self._gpus):  # NCCL fills one buffer, source after source
            own = landings[local :: len(self._gpus)]
            if own[0] is not receives[local].array or not _adjacent(own):
                whole = gpu.empty((self._size, *own[0].shape), own[0].dtype)
                with gpu.scope():
                    landings[local :: len(self._gpus)] = [whole[row] for row in range(self._size)]
        return True

    def _broadcast(self, root: int, kept: dict[int, Array], landings: list[Array]) -> None:
        xs = [
            self._contiguous(rank, kept[rank]) if rank == root else landing
            for rank, landing in zip(self._ranks, landings)
        ]
        if landings[0].size:
            self._each(
                lambda comm, x, out, stream: comm.broadcast(
                    x.data.ptr, out.data.ptr, out.nbytes, self._nccl.NCCL_UINT8, root, stream
                ),
                xs,
                landings,
            )

    def _pairwise(
        self,
        sends: list[Piece],
        receives: list[Piece],
        landings: list[Array],
        kept: dict[int, Array],
    ) -> None:
        transfers = [
            ("send", source, dest, self._contiguous(source, array))
            for source, dest, array in sends
            if source != dest and array.size
        ]
        for (source, dest, _), landing in zip(receives, landings):
            if source == dest:
                assign(landing, kept[source])
            elif landing.size:
                transfers.append(("recv", dest, source, landing))
        self._unfinished = self._group.gate.calls
        with self._together():
            for method, rank, peer, array in transfers:
                comm, gpu = (items[rank - self._ranks.start] for items in (self._comms, self._gpus))
                with gpu.scope():
                    getattr(comm, method)(
                        array.data.ptr, array.nbytes, self._nccl.NCCL_UINT8, peer, gpu.stream().ptr
                    )

    def _drain(self, index: int) -> None:
        """Before the host blocks on a stream: wait for it here, where there is a deadline."""
        group, number = self._group, self._unfinished
        if not number or all(gpu.index != index for gpu in self._gpus):
            return
        with Gpu(index).scope():
            event = Gpu(index).stream().record()

        def over() -> bool:
            try:
                for comm in self._comms:
                    comm.check_async_error()
            except self._nccl.NcclError as error:
                failure = PeerError(f"{wait.describe()}, but NCCL has failed: {error}.")
                group.fail(failure, cause=f"NCCL has failed: {error}")
                raise failure from None
            return bool(event.done)

        what = "a read of GPU memory, behind a collective"
        wait = Wait("collective", over, group, self._ranks, what, group.addresses, number=number)
        wait.polled = True
        group.engine.wait(wait)

    def _end(self, failed: bool) -> None:
        if self._drain in places.BEFORE_HOST_WAITS:
            places.BEFORE_HOST_WAITS.remove(self._drain)
        while self._comms:
            comm = self._comms.pop()
            comm.abort() if failed else comm.destroy()


def _adjacent(arrays: list[Array]) -> bool:
    start, step = arrays[0].data.ptr, arrays[0].nbytes
    return all(array.data.ptr == start + i * step for i, array in enumerate(arrays))
