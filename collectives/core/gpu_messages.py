"""`send` and `recv` of GPU arrays.

`send` copies its array and posts an *offer*. Once `recv` has matched that, it posts a *request*.
NCCL needs all ranks to queue their calls in one order, so the two then agree on a place in it:

1. The one that `goes_first` takes its process's `Turn`, and tells the other.
2. The other takes its own turn, says so, and queues its end.
3. The first queues its end, and both give their turns back.

So there is a moment when both hold their turns, and every process queues its transfers and its
collectives in the order of those moments. The sender takes part only from inside one of our calls,
and inside a collective only if that is still waiting for the receiver. If it can't for a while, or
has closed, it answers with the array, through the host.
"""

import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from collectives import settings
from collectives.arrays import dtypes
from collectives.arrays.devices import Array, Device, Gpu, GpuArray
from collectives.core.gpu_offers import REQUEST_TAG, Offer, Request, Wish, as_message, goes_first
from collectives.errors import CollectiveError
from collectives.progress.channels import PENDING_LIMIT
from collectives.progress.group import ProcessGroup
from collectives.progress.messages import Envelope, Message, MessageKind
from collectives.progress.threads import Worker
from collectives.progress.waits import Wait, WaitKind
from collectives.transports.nccl import NcclBackend, fail_group
from collectives.transports.nccl_library import is_allowed, name_of
from collectives.transports.nccl_links import End, Links, Transfer

GRACE = 0.02  # seconds for which a request waits for its sender to come into one of our calls
Counts = Mapping[int, int]  # of the collectives that a process has entered, by context
NO_COUNTS: Counts = {}


@dataclass(eq=False)
class Offered:
    """The sender's copy of an array."""

    array: GpuArray
    gpu: Gpu
    made: Any  # the event after which it has its values
    envelope: Envelope  # of the answer
    request: Request | None = None
    since: float = 0  # when the request last had a reason to wait
    busy: Worker | None = None  # from the request on, the process doesn't count as stuck

    def is_made(self) -> bool:
        with self.gpu.scope():
            return bool(self.made.done)

    def end_for(self, request: Request) -> End:
        return End(self.envelope.source, self.gpu.index, self.envelope.dest, request.gpu)


class GpuMessages:
    """Both ends of the protocol, for the local ranks of one group."""

    def __init__(
        self, group: ProcessGroup, world_ranks: list[int], shared: Callable[[], NcclBackend | None]
    ) -> None:
        """`world_ranks` has each rank's process. See `Links` for `shared`."""
        self._group, self._engine, self._world_ranks = group, group.engine, world_ranks
        self._process, self._turn = group.process, group.process.turn
        self._links = Links(group, shared)
        self._numbers = itertools.count()
        self._offered: dict[int, Offered] = {}
        self._leaving: list[Transfer] = []
        self._side_streams: dict[tuple[int, Wish], Any] = {}
        group.before_close.append(self._answer_all)
        group.on_failure.append(lambda: self._end(failed=True))
        group.on_close.append(lambda: self._end(failed=False))

    def _end(self, failed: bool) -> None:
        for number in list(self._offered):
            self._forget(number)
        while self._leaving:
            self._leaving.pop().abandon()
        self._engine.services.discard(self.advance)
        self._turn.servers.discard(self.serve)
        self._links.close(failed)

    def _take_turn(self, holder: object, waiting: int = -1, entered: Counts = NO_COUNTS) -> bool:
        """Takes the turn, unless a collective may have been agreed and not yet queued. One of this
        thread's can't have been, if the process that is `waiting` is still to enter it."""
        if self._turn.holder is not None:
            return False
        self._turn.holder = holder  # first, since `ProcessGroup.acquire` locks and then looks here
        for context, group in list(self._process.groups.items()):
            lock, is_member = group.lock, waiting in group.world_ranks
            is_early = is_member and entered.get(context, lock.calls) < lock.calls
            if lock.locked and lock.open and not (is_early and lock.owner == threading.get_ident()):
                self._turn.give_back(holder)
                return False
        return True

    def _post_now(self, peer: int, message: Message) -> None:
        """Posts a message that must have left before this thread blocks in NCCL."""
        self._engine.post(peer, message)
        while self._engine.channels[peer].has_backlog(peer) and not self._has_left(peer):
            self._engine.poll()

    def _has_left(self, peer: int) -> bool:
        return self._engine.departure_of(peer, self._group.context) is not None

    def _may_use_nccl(self, gpu: Gpu) -> bool:
        return is_allowed() and (self._turn.owns(gpu.index) or settings.transport() == "nccl")

    def _wait(self, is_over: Callable[[], object], ranks: Sequence[int], what: str) -> None:
        """Waits for a GPU or for the turn. There is a deadline, but no rank that could be
        blamed."""
        wait = self._group.new_wait(WaitKind.OWN_THREADS, is_over, ranks, what)
        wait.polled = True
        self._group.wait(wait)

    # ---- The sender ----

    def may_offer(self) -> bool:
        return sum(each.array.nbytes for each in list(self._offered.values())) < PENDING_LIMIT

    def receivers(self) -> set[int]:
        """Returns the processes that have an offer to take, by world rank."""
        return {self._world_ranks[each.envelope.dest] for each in list(self._offered.values())}

    def offer(self, envelope: Envelope, x: GpuArray) -> None:
        gpu, number = Gpu(x.device.id), next(self._numbers)
        with gpu.scope():
            array, made = x.copy(order="C"), gpu.stream().record()
        offer = Offer(
            number, dtypes.code_of(x.dtype), [*x.shape], name_of(gpu.index), self._may_use_nccl(gpu)
        )
        with self._engine.lock:
            self._offered[number] = Offered(array, gpu, made, envelope._replace(tag=-2 - number))
            self._engine.services.add(self.advance)
            self._turn.servers.add(self.serve)
            self._engine.post(self._world_ranks[envelope.dest], as_message(envelope, offer))

    def _forget(self, number: int) -> None:
        self._turn.give_back(offered := self._offered.pop(number))
        if offered.busy:
            offered.busy.dismiss()

    def _note(self, request: Request) -> None:
        if offered := self._offered.get(request.number):
            offered.request, offered.since = request, time.monotonic()
            offered.busy = offered.busy or Worker(self._engine.threads)
            offered.busy.enlist()

    def _side_stream(self, gpu: Gpu, way: Wish) -> Any:
        """Returns a stream beside the user's, which may have more work by now. Copies to the host
        have their own, so that they never wait behind another rank."""
        if (key := (gpu.index, way)) not in self._side_streams:
            with gpu.scope():
                self._side_streams[key] = gpu.xp.cuda.Stream(non_blocking=True)
        return self._side_streams[key]

    def advance(self) -> bool:
        """Reads requests, and answers through the host. Any poll calls it, on any thread. Returns
        whether anything moved."""
        engine, own, moved = self._engine, (self._group.context, REQUEST_TAG), False
        for envelope in [each for each in engine.unreceived if each[2:] == own]:
            while envelope in engine.unreceived:
                self._note(Request.read(engine.take(envelope)))
        for number, offered in list(self._offered.items()):
            if offered.request and self._needs_host(offered, offered.request):
                with offered.gpu.scope(), self._side_stream(offered.gpu, Wish.HOST):
                    answer = Message(MessageKind.ARRAY, offered.envelope, offered.array.get())
                engine.post(self._world_ranks[offered.envelope.dest], answer)
                self._forget(number)
                moved = True
        try:
            self._leaving = [each for each in self._leaving if not each.is_done()]
        except RuntimeError as error:
            fail_group(self._group, "An array was being sent", error)
        if not (self._offered or self._leaving):
            engine.services.discard(self.advance)
            self._turn.servers.discard(self.serve)
        return moved

    def _needs_host(self, offered: Offered, request: Request) -> bool:
        now, holder = time.monotonic(), self._turn.holder
        if holder is offered and request.wish != Wish.HOST:  # the receiver has the next word
            is_late = now - offered.since > self._group.timeout
            return is_late or self._has_left(self._world_ranks[offered.envelope.dest])
        if not (is_made := offered.is_made()) or holder is not None:
            offered.since = now
        return is_made and (request.wish == Wish.HOST or now - offered.since > GRACE)

    def _sending(self, offered: Offered, request: Request) -> Transfer:
        (stream := self._side_stream(offered.gpu, Wish.NCCL)).wait_event(offered.made)
        return Transfer(offered.end_for(request), request.link, offered.array, stream, sends=True)

    def serve(self) -> None:
        """Takes the sender's next steps over NCCL. Only a thread inside one of our calls may."""
        with self._engine.lock:
            for number, offered in list(self._offered.items()):
                if number in self._offered and (request := offered.request):
                    if request.wish == Wish.GO or (
                        request.wish == Wish.NCCL and self._agree(offered, request)
                    ):
                        self._launch(number, self._sending(offered, request))

    def _agree(self, offered: Offered, request: Request) -> bool:
        """Takes the turn if it can, and tells the receiver. Returns whether to queue the array
        now."""
        peer = self._world_ranks[offered.envelope.dest]
        if self._engine.channels[peer].has_backlog(peer) or not offered.is_made():
            return False
        if self._has_left(peer) or not self._take_turn(offered, peer, request.entered):
            return False
        if not self._links.can_use(offered.end_for(request), request.link):
            offered.request = request._replace(wish=Wish.HOST)
            return False
        self._turn.waiter, offered.since = threading.get_ident(), time.monotonic()
        self._post_now(peer, as_message(offered.envelope, None))
        is_agreed = self._turn.holder is offered and not self._has_left(peer)
        return is_agreed and goes_first(peer, self._engine.world_rank)

    def _launch(self, number: int, *transfers: Transfer) -> None:
        try:
            self._links.launch(transfers)
        except BaseException as error:
            for transfer in transfers:
                transfer.abandon()
            if not isinstance(error, RuntimeError):
                self._group.fail(error)
                raise
            fail_group(self._group, "An array was being sent", error)
        else:
            self._leaving.append(transfers[0])
            self._forget(number)

    def _answer_all(self) -> None:
        if not (self._offered or self._leaving):
            return
        with self._engine.lock:
            self._engine.poll()
            for number in [n for n, offered in self._offered.items() if not offered.request]:
                self._note(Request(number, Wish.HOST))
        what = "the end of its communicator, for arrays that it has sent from its GPU,"
        self._wait(lambda: not (self._offered or self._leaving), self._group.local_ranks, what)

    # ---- The receiver ----

    def fetch(self, message: Message, device: Device, wait: Wait) -> Array:
        """Returns the offered array, on `device` or on the host. `wait` is the one for its
        sender. That always answers, so the process doesn't count as stuck meanwhile."""
        with (busy := Worker(self._engine.threads)):
            busy.enlist()
            return self._fetch(message, device, wait)

    def _fetch(self, message: Message, device: Device, wait: Wait) -> Array:
        offer, (source, dest, _, _) = Offer.read(message), message.envelope
        if isinstance(device, Gpu) and self._can_use_nccl(offer, device):
            with device.scope():
                link = self._links.propose(end := End(dest, device.index, source, offer.gpu))
                array = device.empty(offer.shape, offer.dtype)
                transfer = Transfer(end, link, array, device.stream(), sends=False)
            try:
                if (found := self._negotiate(message, transfer, wait)) is not None:
                    return self._arrived(transfer, wait) if found is array else found
            except RuntimeError as error:
                transfer.abandon()
                if isinstance(error, CollectiveError):
                    raise
                raise fail_group(self._group, wait.describe(), error) from None
            finally:
                self._turn.give_back(transfer)
        return self._ask(message, Request(offer.number, Wish.HOST), wait).array

    def _can_use_nccl(self, offer: Offer, gpu: Gpu) -> bool:
        apart = offer.gpu != name_of(gpu.index) or settings.transport() == "nccl"
        return offer.over_nccl and apart and self._may_use_nccl(gpu) and 0 not in offer.shape

    def _await_turn(self, transfer: Transfer, wait: Wait) -> bool:
        """Waits for other transfers, and takes the turn. Returns False if this one can't be
        made."""
        while True:
            with self._engine.lock:
                if self._turn.holder is None:
                    return self._links.can_use(transfer.end, transfer.link) and self._take_turn(
                        transfer
                    )
            self._wait(lambda: self._turn.holder is None, wait.ranks, wait.what)

    def _negotiate(self, message: Message, transfer: Transfer, wait: Wait) -> Array | None:
        """Returns the transfer's array once that is queued, or the sender's if it came through the
        host. Returns None if that is still to be asked for."""
        engine, number = self._engine, Offer.read(message).number
        own, peer = engine.world_rank, self._world_ranks[message.envelope.source]
        if not goes_first(peer, own) and not self._await_turn(transfer, wait):
            return None
        gpu = name_of(transfer.end.gpu_index)
        request = Request(
            number, Wish.NCCL, transfer.link, gpu, self._process.collectives_entered()
        )
        if peer == own:
            return self._within_process(request, transfer)
        if (answer := self._ask(message, request, wait)).kind == MessageKind.ARRAY:
            return answer.array
        has_turn = not goes_first(peer, own) or self._await_turn(transfer, wait)
        with engine.lock:
            engine.poll()
            is_on = answer.envelope not in engine.unreceived and not self._has_left(peer)
            if goes_first(peer, own):
                # Another thread may have made a collective since the sender judged by the counts.
                is_on = (
                    is_on and has_turn and self._process.collectives_entered() == request.entered
                )
                if is_on := is_on and not engine.channels[peer].has_backlog(peer):
                    self._post_now(peer, self._addressed(message, request._replace(wish=Wish.GO)))
        if not is_on:
            self._turn.give_back(transfer)
            return None
        self._links.launch([transfer])
        return transfer.array

    def _within_process(self, request: Request, transfer: Transfer) -> Array | None:
        with self._engine.lock:
            if (offered := self._offered.get(request.number)) is None:
                return None
            if not self._links.can_use(offered.end_for(request), request.link):
                return None
            self._launch(request.number, self._sending(offered, request), transfer)
        self._group.require_usable()
        return transfer.array

    def _arrived(self, transfer: Transfer, wait: Wait) -> Array:
        self._turn.give_back(transfer)
        self._wait(lambda: not self._group.failure and transfer.is_done(), wait.ranks, wait.what)
        return transfer.array

    def _addressed(self, offer: Message, request: Request) -> Message:
        source, dest, context, _ = offer.envelope
        return as_message(Envelope(dest, source, context, REQUEST_TAG), request)

    def _ask(self, offer: Message, request: Request, wait: Wait) -> Message:
        """Returns the sender's answer: the array, or word that it has taken its turn."""
        engine, envelope = self._engine, offer.envelope._replace(tag=-2 - request.number)
        if envelope not in engine.unreceived:
            engine.post(self._world_ranks[envelope.source], self._addressed(offer, request))
            wait.is_over, wait.polled = lambda: envelope in engine.unreceived, True
            self._group.wait(wait)
        return engine.take(envelope)
