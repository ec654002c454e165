"""`send` and `recv` of GPU arrays. Three host messages come before the data.

    offer     sender to receiver, under the user's tag: the dtype, the shape and the sender's GPU
    request   back, once `recv` has matched it: over which NCCL link, or through the host
    answer    once the sender's stream has made the array: it is on that link; or the array itself

So `send` waits for nobody, and NCCL is given only transfers whose other end is ready. A sender that
closes answers every offer that is left with the array, which the receiver then finds waiting.
"""

import itertools
import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from collectives import settings
from collectives.arrays import dtypes
from collectives.arrays.devices import Array, Device, Gpu, GpuArray, Shape
from collectives.errors import PeerError
from collectives.progress.channels import PENDING_LIMIT
from collectives.progress.control import Cause
from collectives.progress.group import ProcessGroup
from collectives.progress.messages import Envelope, Message, MessageKind
from collectives.progress.threads import Worker
from collectives.progress.waits import Wait, WaitKind
from collectives.transports.nccl_library import binding, is_allowed, name_of
from collectives.transports.nccl_link import RECEIVER, SENDER, Link, Transfer

REQUEST_TAG = -1  # the user's tags are never negative; the answer to offer n has -2 - n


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


@dataclass
class Offered:
    """The sender's copy of an array."""

    array: GpuArray
    gpu: Gpu
    made: Any  # the event after which it has its values
    envelope: Envelope  # of the answer
    link: str = ""  # as requested; empty for the host
    busy: Worker | None = None  # from the request on, the process doesn't count as stuck


def _text(envelope: Envelope, content: object) -> Message:
    body = np.frombuffer(json.dumps(content).encode(), np.uint8)
    return Message(MessageKind.GPU_ARRAY, envelope, body)


class GpuMessages:
    """Both ends of the protocol, for the local ranks of one group."""

    def __init__(self, group: ProcessGroup, world_ranks: list[int]) -> None:
        """`world_ranks` has each rank's process."""
        self._group, self._engine, self._world_ranks = group, group.engine, world_ranks
        self._numbers = itertools.count()
        self._offered: dict[int, Offered] = {}
        self._leaving: list[Transfer] = []
        self._links: dict[tuple[str, int], Link] = {}  # by NCCL's id, and the role
        self._link_ids: dict[tuple[int, int, str, int], str] = {}  # a receiver's, by their ends
        self._turns: dict[str, threading.Lock] = {}  # a link takes one request at a time
        self._side_streams: dict[int, Any] = {}
        group.before_close.append(self._answer_all)
        group.on_failure.append(lambda: self._end(failed=True))
        group.on_close.append(lambda: self._end(failed=False))

    def _link(self, name: str, gpu: Gpu, role: int) -> Link:
        if (name, role) not in self._links:
            self._links[name, role] = Link(gpu, bytes.fromhex(name), role, self._engine.notifier)
        return self._links[name, role]

    def _end(self, failed: bool) -> None:
        for offered in self._offered.values():
            if offered.busy:
                offered.busy.dismiss()
        self._offered.clear()
        self._engine.services.discard(self.advance)
        while self._links:
            self._links.popitem()[1].close(failed)

    def _fail(self, doing: str, transfer: Transfer) -> PeerError:
        error = PeerError(f"{doing}, but NCCL has failed: {transfer.error}.")
        self._group.fail(error, Cause(f"NCCL has failed: {transfer.error}"))
        return error

    # ---- The sender ----

    def may_offer(self) -> bool:
        return sum(each.array.nbytes for each in list(self._offered.values())) < PENDING_LIMIT

    def receivers(self) -> set[int]:
        """The processes that have an offer to take, by world rank."""
        return {self._world_ranks[each.envelope.dest] for each in list(self._offered.values())}

    def offer(self, envelope: Envelope, x: GpuArray) -> None:
        gpu, number = Gpu(x.device.id), next(self._numbers)
        with gpu.scope():
            array, made = x.copy(order="C"), gpu.stream().record()
        offer = Offer(number, dtypes.code_of(x.dtype), [*x.shape], name_of(gpu.index), is_allowed())
        with self._engine.lock:
            self._offered[number] = Offered(array, gpu, made, envelope._replace(tag=-2 - number))
            self._engine.services.add(self.advance)
            self._engine.post(self._world_ranks[envelope.dest], _text(envelope, offer))

    def advance(self) -> bool:
        """The engine calls this at every poll. Returns whether anything moved."""
        engine, context, moved = self._engine, self._group.context, False
        for envelope in [
            e for e in engine.unreceived if (e.context, e.tag) == (context, REQUEST_TAG)
        ]:
            while envelope in engine.unreceived:
                number, link = json.loads(engine.take(envelope).array.tobytes())
                if offered := self._offered.get(number):
                    offered.link, offered.busy = link, Worker(engine.threads)
                    offered.busy.enlist()
        for number, offered in [each for each in self._offered.items() if each[1].busy]:
            with offered.gpu.scope():
                if offered.made.done:
                    self._answer(self._offered.pop(number))
                    moved = True
        for transfer in [each for each in self._leaving if each.done]:
            self._leaving.remove(transfer)
            if transfer.error is not None:
                self._fail("An array was being sent", transfer)
        if not (self._offered or self._leaving):
            engine.services.discard(self.advance)
        return moved

    def _answer(self, offered: Offered) -> None:
        gpu, envelope = offered.gpu, offered.envelope
        if offered.link:
            self._leaving.append(transfer := Transfer(offered.array, offered.made))
            self._link(offered.link, gpu, SENDER).start(transfer)
            answer = _text(envelope, None)
        else:
            if gpu.index not in self._side_streams:
                self._side_streams[gpu.index] = gpu.xp.cuda.Stream(non_blocking=True)
            with self._side_streams[gpu.index]:  # the user's may have more work by now
                answer = Message(MessageKind.ARRAY, envelope, offered.array.get())
        self._engine.post(self._world_ranks[envelope.dest], answer)
        if offered.busy:
            offered.busy.dismiss()

    def _answer_all(self) -> None:
        if not (self._offered or self._leaving):
            return
        with self._engine.lock:
            for offered in self._offered.values():
                offered.busy = offered.busy or Worker(self._engine.threads)
        what = "the end of its communicator, for arrays that it has sent from its GPU,"
        self._wait(lambda: not (self._offered or self._leaving), self._group.local_ranks, what)

    def _wait(self, is_over: Callable[[], object], ranks: Sequence[int], what: str) -> None:
        """For a GPU or a link: there is a deadline, but no rank that could be blamed."""
        wait = self._group.new_wait(WaitKind.OWN_THREADS, is_over, ranks, what)
        wait.polled = True
        self._group.wait(wait)

    # ---- The receiver ----

    def fetch(self, message: Message, device: Device, wait: Wait) -> Array:
        """The offered array, on `device` or on the host. `wait` is the one for its sender."""
        offer, (source, dest, _, _) = Offer.read(message), message.envelope
        if not isinstance(device, Gpu) or not self._can_link(offer, device):
            return self._request(message, "", wait).array
        ends = (source, dest, offer.gpu, device.index)
        with device.scope():
            if ends not in self._link_ids:
                self._link_ids.setdefault(ends, binding().get_unique_id().hex())
            name = self._link_ids[ends]
            turn = self._turns.setdefault(name, threading.Lock())
            while not turn.acquire(blocking=False):
                self._wait(lambda: not turn.locked(), wait.ranks, wait.what)
            try:
                transfer = Transfer(
                    device.empty(offer.shape, offer.dtype), device.stream().record()
                )
                if (answer := self._request(message, name, wait)).kind == MessageKind.ARRAY:
                    return answer.array
                self._link(name, device, RECEIVER).start(transfer)
                self._wait(lambda: transfer.done, wait.ranks, wait.what)
            finally:
                turn.release()
        if transfer.error is not None:
            raise self._fail(wait.describe(), transfer)
        return transfer.array

    def _can_link(self, offer: Offer, gpu: Gpu) -> bool:
        apart = offer.gpu != name_of(gpu.index) or settings.transport() == "nccl"
        return offer.over_nccl and apart and is_allowed() and 0 not in offer.shape

    def _request(self, message: Message, link: str, wait: Wait) -> Message:
        engine, number = self._engine, Offer.read(message).number
        source, dest, context, _ = message.envelope
        envelope = Envelope(source, dest, context, -2 - number)
        if envelope not in engine.unreceived:
            request = _text(Envelope(dest, source, context, REQUEST_TAG), [number, link])
            engine.post(self._world_ranks[source], request)
            wait.is_over, wait.polled = lambda: envelope in engine.unreceived, True
            self._group.wait(wait)
        return engine.take(envelope)
