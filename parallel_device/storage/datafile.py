"""A checkpoint's data file: an uncompressed .npz, written and read in one pass, without copies.

Two kinds of CRC-32 cover every byte: the zip format's own for each member, and one for the framing
around the members. The manifest keeps both, with each member's place, so no zip is ever parsed.
"""

import ast
import io
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from collectives.backend import dtypes, to_host
from parallel_device.core.types import Json, Part
from parallel_device.distributed.boxes import as_slices, slabs
from parallel_device.storage import npy
from parallel_device.storage.access import BLOCK_BYTES, Location, fill, size_of, start_write_back

WRITE_BACK_BYTES = 8 << 20


class _CountingWriter(io.RawIOBase):
    """Counts what zipfile writes. It can't seek, so nothing is written twice."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.position = self.framing = self._started = 0
        self.in_member = False

    def write(self, data: Any) -> int:
        self._file.write(data)
        self.position += (count := memoryview(data).nbytes)
        if self.position - self._started >= WRITE_BACK_BYTES:
            start_write_back(self._file, self._started, self.position)
            self._started = self.position
        if not self.in_member:
            self.framing = zlib.crc32(data, self.framing)
        return count

    def tell(self) -> int:
        return self.position


def can_hold(dtype: np.dtype) -> bool:
    """Whether a .npy header gives this dtype back, with nothing pickled."""
    if dtype.name == "bfloat16":  # it is stored as uint16
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            text = repr(npy_format.dtype_to_descr(dtype))
        with npy.PARSING:
            again = npy_format.descr_to_dtype(ast.literal_eval(text))
    except (ValueError, TypeError, SyntaxError):
        return False
    return again == dtype and not dtype.hasobject and len(text) < npy.LONGEST_HEADER // 2


def _write_array(member: IO[bytes], array: np.ndarray, most: int | None) -> list[int]:
    """Write a .npy file. Given `most`, do so in C-order slabs that long, and return their CRCs."""
    if array.dtype.name == "bfloat16":
        array = array.view(np.uint16)
    header = npy_format.header_data_from_array_1_0(array)
    header["fortran_order"] &= not most
    text = repr(header).encode()
    version = 1 if len(text) < 60000 and text.isascii() else 3
    width = 2 if version == 1 else 4
    text += b" " * (-(len(text) + 9 + width) % 64) + b"\n"
    member.write(npy.MAGIC + bytes([version, 0]) + len(text).to_bytes(width, "little") + text)
    if not most:
        for block in blocks(array.T if header["fortran_order"] else array):
            member.write(block)
        return []
    checksums = []
    for slab in slabs(array.shape, most):
        # Of the very bytes that are written: each copy of a record has other bytes in its padding.
        member.write(data := dtypes.as_bytes(array[as_slices(slab)]).data)
        checksums.append(zlib.crc32(data))
    return checksums


def slab_length(dtype: np.dtype) -> int:
    """Return the most elements that a slab of a distributed array's piece may have."""
    return max(BLOCK_BYTES // max(dtype.itemsize, 1), 1)


def blocks(array: np.ndarray) -> Iterator[memoryview]:
    """Yield an array's bytes in C order. Of a strided one, only a block at a time is copied."""
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    step = slab_length(array.dtype)
    for start in range(0, array.size if array.itemsize else 0, step):
        yield dtypes.as_bytes(flat[start : start + step]).data


def write(file: IO[bytes], arrays: Iterable[tuple[str, Part]], in_slabs: bool = False) -> Json:
    """Write the arrays as an .npz file, and return its entry for the manifest."""
    tally, members = _CountingWriter(file), {}
    with zipfile.ZipFile(tally, "w") as archive:
        for name, value in arrays:
            array, info = np.asarray(to_host(value)), zipfile.ZipInfo(f"{name}.npy")
            with archive.open(info, "w", force_zip64=True) as member:
                start, tally.in_member = tally.position, True
                most = slab_length(array.dtype) if in_slabs else None
                checksums = _write_array(member, array, most)
                tally.in_member = False
            place = {"offset": start, "size": info.file_size, "crc32": info.CRC}
            members[name] = {**place, "shape": list(array.shape)}
            members[name] |= {"slab_crc32": checksums} if in_slabs else {}
    return {"size": tally.position, "framing_crc32": tally.framing, "members": members}


class _Checksum:
    """Reads from a file, and keeps the CRC-32 of what it has read."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.value = file, 0

    def add(self, data: bytes | memoryview) -> None:
        self.value = zlib.crc32(data, self.value)

    def read(self, count: int) -> bytes:
        data = bytearray(count)
        fill(self._file, data, self.add)
        return bytes(data)


def _read_member(file: IO[bytes], name: str, entry: Json) -> np.ndarray:
    checksum = _Checksum(file)
    header = npy.read_header(checksum.read, entry["size"])
    if list(header.shape) != entry["shape"] or header.size + header.nbytes != entry["size"]:
        raise ValueError(f"{name} has another shape than the manifest says")
    array = np.empty(header.shape, header.dtype, "F" if header.fortran else "C")
    if array.nbytes:
        fill(file, dtypes.as_bytes(array.T if header.fortran else array), checksum.add)
    if checksum.value != entry["crc32"]:
        raise ValueError(f"the checksum of {name} is wrong")
    return array


def is_whole(file: IO[bytes], member: Json) -> bool:
    """Whether a member's bytes have its checksum."""
    checksum = _Checksum(file)
    file.seek(member["offset"])
    for start in range(0, member["size"], BLOCK_BYTES):
        checksum.read(min(BLOCK_BYTES, member["size"] - start))
    return checksum.value == member["crc32"]


@contextmanager
def opened(folder: Location, name: str, entry: Json) -> Iterator[IO[bytes]]:
    """Open a data file and check its size. A ValueError in the block is reported as damage."""
    try:
        held = folder.held.get(name)
        with nullcontext(held) if held else folder.reader(folder.inside(name)) as file:
            if (size := size_of(file)) != entry["size"]:
                raise ValueError(f"it has {size} bytes, and should have {entry['size']}")
            file.seek(0)
            yield file
    except FileNotFoundError:
        raise FileNotFoundError(
            f"The checkpoint's file {folder.shown(name)} is missing. Restore it from a copy, and "
            "check that all processes share the folder."
        ) from None
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"The checkpoint's file {folder.shown(name)} is damaged: {error}. "
            "Restore it from a copy."
        ) from None


def read(folder: Location, name: str, entry: Json) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each member in turn. The file is known to be whole only once this has ended."""
    with opened(folder, name, entry) as file:
        framing, position, size = _Checksum(file), 0, entry["size"]
        for key, member in sorted(entry["members"].items(), key=lambda item: item[1]["offset"]):
            if not position <= member["offset"] <= size - member["size"]:
                raise ValueError(f"{key} lies outside it")
            framing.read(member["offset"] - position)
            yield key, _read_member(file, key, member)
            position = member["offset"] + member["size"]
        framing.read(size - position)
        if framing.value != entry["framing_crc32"]:
            raise ValueError("the checksum of its zip directory is wrong")
