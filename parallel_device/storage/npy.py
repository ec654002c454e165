"""The header of a .npy file, read without trusting it."""

import io
import math
import os
import threading
from collections.abc import Callable
from tokenize import TokenError
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy_format

MAGIC = b"\x93NUMPY"
LONGEST_HEADER = 1 << 20
PARSER_ERRORS = (SyntaxError, TokenError, RecursionError, MemoryError)  # a header is Python text
# On Python 3.11, `ast` can raise SystemError if two threads are in it at once.
PARSING = threading.RLock()
os.register_at_fork(
    before=PARSING.acquire, after_in_parent=PARSING.release, after_in_child=PARSING.release
)


class Header(NamedTuple):
    """What a .npy file says about its array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool
    size: int  # of the header itself

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(read: Callable[[int], bytes], available: int) -> Header:
    """Read a header. Raises ValueError if it is bad, or claims more than `available` bytes."""
    start = read(8)
    if start[:6] != MAGIC or len(start) < 8 or start[6] not in (1, 2, 3):
        raise ValueError("it has no .npy header of version 1, 2 or 3")
    width = 2 if start[6] == 1 else 4
    length = int.from_bytes(read(width), "little")
    if length > min(LONGEST_HEADER, available):
        raise ValueError(f"its header claims to be {length} bytes long")
    text = read(length)
    try:
        # Version 3 is version 2 in UTF-8, and NumPy's reader for that is not public.
        text = text.decode().encode("ascii", "backslashreplace") if start[6] == 3 else text
        file = io.BytesIO(len(text).to_bytes(4, "little") + text)
        with PARSING:
            shape, fortran, dtype = npy_format.read_array_header_2_0(file, len(text))
        if not all(type(n) is int and n >= 0 for n in shape) or len(shape) > 64:
            raise ValueError(f"the shape is {shape}")
    except (*PARSER_ERRORS, TypeError, ValueError, IndexError) as error:
        raise ValueError(f"its header is malformed ({error})") from None
    header = Header(shape, dtype, fortran, 8 + width + length)
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded")
    if header.size + header.nbytes > available:
        raise ValueError(
            f"its header claims {header.nbytes} bytes of data, but only "
            f"{max(available - header.size, 0)} follow, so it is truncated or damaged"
        )
    return header
