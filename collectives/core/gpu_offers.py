"""What the two ends of `send` and `recv` tell each other about an array on a GPU."""

import json
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from collectives.arrays import dtypes
from collectives.arrays.devices import Shape
from collectives.progress.messages import Envelope, Message, MessageKind

REQUEST_TAG = -1  # the user's tags are never negative; the answers to offer n have -2 - n


class Offer(NamedTuple):
    """What the receiver learns of an array that is still on the sender's GPU."""

    number: int
    code: int  # of its dtype
    lengths: list[int]
    gpu: str
    over_nccl: bool  # whether the sender can

    @classmethod
    def read(cls, message: Message) -> "Offer":
        return cls(*json.loads(message.array.tobytes()))

    @property
    def dtype(self) -> np.dtype:
        return dtypes.from_code(self.code)

    @property
    def shape(self) -> Shape:
        return tuple(self.lengths)


class Wish(StrEnum):
    """What a receiver wants of the sender."""

    HOST = "host"  # the array, as an ordinary message
    NCCL = "nccl"  # a transfer, if the sender can agree on one
    GO = "go"  # the sender's end of the transfer, since the receiver is queueing its own


class Request(NamedTuple):
    """What the sender learns once `recv` has matched an offer."""

    number: int
    wish: Wish
    link: str = ""  # see `nccl_links.Transfer`
    gpu: str = ""  # the receiver's
    entered: dict[int, int] = {}  # its counts of collectives, by context

    @classmethod
    def read(cls, message: Message) -> "Request":
        *fields, entered = json.loads(message.array.tobytes())
        return cls(*fields)._replace(entered={int(key): count for key, count in entered.items()})


def as_message(envelope: Envelope, content: Offer | Request | None) -> Message:
    body = np.frombuffer(json.dumps(content).encode(), np.uint8)
    return Message(MessageKind.GPU_ARRAY, envelope, body)


def goes_first(process: int, other: int) -> bool:
    """Tells which of two processes takes its turn first. Any one order would prevent a deadlock.
    With the even world ranks first, the transfers of a ring don't wait for each other all round
    it."""
    return (process % 2, process) < (other % 2, other)
