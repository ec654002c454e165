"""One message: a head that says what it is, and the bytes of an array."""

import json
import math
import struct
from typing import Any, NamedTuple

import numpy as np

from collectives.arrays import dtypes
from collectives.errors import CollectiveError

# kind, ndim, dtype code, source rank, destination rank, context, tag; the shape follows.
HEAD = struct.Struct("=BBHIIIq")
ARRAY, GPU_ARRAY, NEWS = range(3)

Box = tuple[int, int, int, int]  # source, destination, context, tag


class Message(NamedTuple):
    kind: int
    box: Box
    array: Any  # its own: C-ordered, and shared with nothing of the user's once posted

    def head(self) -> bytes:
        shape = self.array.shape
        fixed = HEAD.pack(self.kind, len(shape), dtypes.code_of(self.array.dtype), *self.box)
        return fixed + struct.pack(f"={len(shape)}q", *shape)

    def body(self) -> np.ndarray:
        return dtypes.as_bytes(self.array)

    @property
    def charge(self) -> int:
        """What it counts towards the limit on pending sends."""
        return 0 if self.kind == NEWS else self.array.nbytes


def blank_letter(head: Any) -> tuple[Message, int]:
    """The letter that `head` announces, with its array still to be filled; and the head's size."""
    try:
        kind, ndim, code, *box = HEAD.unpack_from(head)
        shape = struct.unpack_from(f"={ndim}q", head, HEAD.size)
        dtype = dtypes.from_code(code)
        if kind > NEWS or min(shape, default=0) < 0 or math.prod(shape) >= 1 << 48:
            raise ValueError(f"kind {kind}, shape {shape}")
        array = np.empty(shape, dtype)
    except (struct.error, TypeError, ValueError) as error:
        raise CollectiveError(f"A message arrived with a damaged header ({error}).") from None
    return Message(kind, (box[0], box[1], box[2], box[3]), array), HEAD.size + 8 * ndim


def news_letter(news: dict[str, Any]) -> Message:
    return Message(NEWS, (0, 0, 0, 0), np.frombuffer(json.dumps(news).encode(), np.uint8))


def read_news(letter: Message) -> dict[str, Any]:
    return json.loads(letter.array.tobytes())
