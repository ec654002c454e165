"""NumPy's own files, where every process makes the same call.

Each file is written once. Of a .npy file, each process reads or writes only its own bytes.
"""

import contextlib
import io
import math
import os
import secrets
import shutil
import sys
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from collectives.backend import dtypes, to_host
from parallel_device.core.arguments import arrays_in, substitute
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.gpu.checks import run_deferred_checks
from parallel_device.core.host_transfer import escape, to_host_value
from parallel_device.core.tensor import ParallelTensor, new_tensor
from parallel_device.distributed import strides
from parallel_device.distributed.agreement import agreed
from parallel_device.distributed.array import DistributedArray, new_array
from parallel_device.distributed.automatic import placed
from parallel_device.distributed.boxes import Box, as_slices, lengths, slabs
from parallel_device.distributed.fallback import warn_of_gather
from parallel_device.distributed.layout import balanced, default_axis, default_layout
from parallel_device.distributed.redistribute import can_travel, in_layout
from parallel_device.distributed.table import Call, Given, Lowered, rule
from parallel_device.storage import npy
from parallel_device.storage.access import BLOCK_BYTES
from parallel_device.storage.reading import read_part
from parallel_device.storage.storing import slabs_on

SHORTEST_RUN = 1 << 16  # bytes; pieces whose rows are shorter in the file are first laid out anew


def path_of(file: object) -> str | None:
    if isinstance(file, str | bytes | os.PathLike):
        return os.path.realpath(os.fsdecode(file))
    return None


def everyones(device: BaseParallelDevice, name: str, value: object) -> list[Any]:
    """Each process's value. Collective."""
    found = device.comm.all_gather_json(name, [value] * device.count)
    return [found[rank] for rank in device.comm.first_ranks]


def _writes_here(call: Call, file: object) -> bool:
    """A path is written by the first process that names it. A file that is open already is each
    process's own, with its own position; unless it appends."""
    appends = "a" in str(getattr(file, "mode", ""))
    path = path_of(getattr(file, "name", None) if appends else file)
    paths = everyones(call.device, f"np.{call.op.bare_name}", path)
    return path is None or paths.index(path) == call.device.comm.process_index


@rule("save", "savez", "savez_compressed", "savetxt", ".tofile", ".dump", grows=True)
def _write_once(call: Call, *args: object, **kwargs: object) -> None:
    how, rest = f"np.{call.op.bare_name}", args[call.op.method :]
    warn_of_gather(call, [x for x in arrays_in((args, kwargs), []) if type(x) is DistributedArray])

    def on_host(x: Given) -> object:
        if type(x) is DistributedArray:
            return x._on_host(how)
        return to_host_value(x, how) if type(x) is ParallelTensor else x

    values, named = substitute((args, kwargs), on_host)
    here = _writes_here(call, rest[0] if rest else kwargs.get("file", kwargs.get("fname")))
    with agreed(call.device, may_fail=True):  # so the others also wait until it is there
        if here:
            call.op.function(*values, **named)


def _header_of(x: DistributedArray, fortran: bool) -> bytes | None:
    """None if it needs more than version 1 of the format."""
    facts = {
        "descr": npy_format.dtype_to_descr(x.dtype),
        "fortran_order": fortran,
        "shape": x.shape,
    }
    try:
        npy_format.write_array_header_1_0(header := io.BytesIO(), facts)
    except ValueError:
        return None
    return header.getvalue()


def _write_piece(
    file: IO[bytes], start: int, x: DistributedArray, box: Box, piece: np.ndarray
) -> None:
    """In runs that are contiguous in the file."""
    run = math.prod(lengths(box)[max(x._layout.cut, default=0) :])
    steps = strides.contiguous_strides(x.shape, x.itemsize)
    for slab in slabs(piece.shape, min(run, max(8 * BLOCK_BYTES // x.itemsize, 1))):
        file.seek(start + sum((a + low) * step for (a, _), (low, _), step in zip(slab, box, steps)))
        file.write(dtypes.as_bytes(piece[as_slices(slab)]).data)


def _write_together(call: Call, x: DistributedArray, header: bytes, draft: str) -> None:
    device, last = call.device, max(x._layout.cut, default=0)
    if (
        last
        and max(math.prod(lengths(box)[last:]) for box in x._layout.boxes) * x.itemsize
        < SHORTEST_RUN
    ):
        x = in_layout(device, x, default_layout(x.shape, device.size))
    own = zip(x._layout.owners(device).values, x._layout.local_boxes(device), x._local._parts)
    with agreed(device, may_fail=True), open(draft, "r+b") as file:
        for counts, box, piece in own:
            if counts:
                _write_piece(file, len(header), x, box, to_host(piece))
        file.flush()
        os.fsync(file.fileno())


def _write_in_turn(
    call: Call, x: DistributedArray, header: bytes, file: Given, writers: list[bool]
) -> None:
    """Each process of the `writers` gets the whole array, a slab at a time."""
    ranks = [rank for rank, writes in zip(call.device.comm.first_ranks, writers) if writes]
    with agreed(call.device, may_fail=True):
        if file:
            file.write(header)
    for _, values in slabs_on(x, ranks, "np.save"):
        with agreed(call.device, may_fail=True):
            if file:
                file.write(dtypes.as_bytes(values).data)
                file.flush()


def _replace(call: Call, x: DistributedArray, header: bytes, path: str) -> None:
    """The file is written under another name, and gets its own only when it is whole."""
    device, process = call.device, call.device.comm.process_index
    paths, tokens = zip(*everyones(device, "np.save", [path, secrets.token_hex(8)]))
    writers = [paths.index(each) == index for index, each in enumerate(paths)]
    draft = os.path.join(os.path.dirname(path), f".{tokens[0]}.partial")
    with contextlib.ExitStack() as cleanup:
        with agreed(device, may_fail=True):
            if writers[process]:
                with contextlib.suppress(FileNotFoundError), open(path, "r+b"):
                    pass  # as NumPy does, refuse a file that is protected
                cleanup.callback(Path(draft).unlink, missing_ok=True)
            file = cleanup.enter_context(open(draft, "xb")) if writers[process] else None
        if sum(writers) == 1 and all(everyones(device, "np.save", os.path.exists(draft))):
            _write_together(call, x, header, draft)
            rest = header
        else:
            _write_in_turn(call, x, header, file, writers)
            rest = b""
        with agreed(device, may_fail=True):
            if file:
                file.write(rest)  # last, so that even the draft never looks whole too early
                file.flush()
                os.fsync(file.fileno())
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(path, draft)
                os.replace(draft, path)
                sys.audit("parallel_device.wrote", path)


@rule("save", first=True)
def _save(call: Call, file: Given, arr: object, allow_pickle: bool = True) -> Lowered:
    if type(arr) is not DistributedArray or not (header := _header_of(arr, arr.flags.fnc)):
        return NotImplemented
    escape(arr._local, "np.save")
    run_deferred_checks()
    x = arr.T if arr.flags.fnc else arr
    if hasattr(file, "write"):
        writers = everyones(call.device, "np.save", here := _writes_here(call, file))
        return _write_in_turn(call, x, header, file if here else None, writers)
    name = os.fsdecode(file)
    return _replace(
        call, x, header, os.path.realpath(name if name.endswith(".npy") else f"{name}.npy")
    )


def _peek(file: object) -> npy.Header | None:
    """None for anything but a whole .npy file; NumPy then has its say."""
    with contextlib.suppress(OSError, ValueError):
        if (path := path_of(file)) and os.path.isfile(path):
            with open(path, "rb", buffering=0) as opened:
                return npy.read_header(opened.read, os.path.getsize(path))
    return None


@rule("loadtxt", "genfromtxt", "fromfile", "fromregex", grows=True)
def _read_in_step(call: Call, *_: object, **__: object) -> Lowered:
    """Another process may still be writing the file, or may already be writing it anew."""
    if arrays_in((call.args, call.kwargs), []):
        return NotImplemented
    everyones(call.device, f"np.{call.op.name}", None)
    with agreed(call.device, may_fail=True):
        result = call.op.function(*call.args, **call.kwargs)
    return placed(call, result)


@rule("load", grows=True)
def _load(call: Call, file: Given, mmap_mode: None = None, *_: object, **__: object) -> Lowered:
    device, header = call.device, None if mmap_mode else _peek(file)
    if len(set(everyones(device, "np.load", repr(header)))) > 1 or header is None:
        return NotImplemented
    if not call.is_large(header.shape) or not can_travel(header.dtype, device):
        return NotImplemented
    escape(device.device_ids, "np.load on a device")  # a replay wouldn't read it again
    axis = default_axis(header.shape, device.size)
    layout = balanced(header.shape, axis, device.size)
    with agreed(device, may_fail=True), open(file, "rb", buffering=0) as opened:
        own = zip(device.local_devices, layout.local_boxes(device))
        parts = [local.put(read_part(opened, header, axis, *box[axis])) for local, box in own]
    order = tuple(range(len(header.shape)))[::-1] * header.fortran
    access = strides.in_order(header.shape, header.dtype.itemsize, order)
    return new_array(new_tensor(device, parts, True), layout, access)
