"""The progress engine: it moves a process's messages, and keeps them until they are received."""

import contextlib
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from collectives.profile import Event
from collectives.progress import control
from collectives.progress.channels import PENDING_LIMIT, Channel, LocalChannel, RingChannel
from collectives.progress.messages import Envelope, Message, MessageKind
from collectives.progress.mpi_channel import MpiChannel
from collectives.progress.threads import ThreadCensus
from collectives.source import warn_without_raising
from collectives.workers import WorkerPool

FOR_MEETINGS = 1 << 31  # set in the context of messages between neighbours
YIELD_SECONDS = 0.003
LONGEST_SLEEP = 0.005
LONGEST_ALLOWANCE = 1 << 20  # bytes; so late, at most, are acknowledgements over MPI


class ProgressEngine:
    """One process's end of all channels. Nothing moves unless someone calls `poll`: every wait
    does, and so does a progress thread while large sends are still leaving."""

    def __init__(self, local: LocalChannel, world_size: int) -> None:
        self.world_rank, self.world_size = local.world_rank, world_size
        self.lock = threading.RLock()
        self.notifier = local.notifier
        self.threads = ThreadCensus(local.notifier)
        self.local = local
        self.channels: list[Channel] = [local] * world_size  # by world rank
        self.remote: list[Channel] = []  # polling MPI's also advances the user's own requests
        self.ring_channel: RingChannel | None = None
        self.mpi_channel: MpiChannel | None = None
        self.threadsafe = True  # whether a thread of ours may use the channels
        self.core_share = 1.0  # under 1 if the host has more ranks than cores
        self.stopped = False
        self.contexts: set[int] = set()  # of the open communicators
        self.pending_closes: list[Callable[[], None]] = []  # of garbage-collected communicators
        # Called at every poll, for as long as they have sends to see through.
        self.services: set[Callable[[], bool]] = set()
        self.unreceived: dict[Envelope, deque[tuple[int, Message]]] = {}  # each with its sender
        # What the other processes have said, by world rank.
        self.statuses: dict[int, control.Status] = {}
        self.departures: dict[tuple[int, int | None], control.Departure] = {}  # and by context
        self.notices: dict[int, control.Notice] = {}  # the latest, by context
        self.timelines: list[list[Event]] = []
        self.allowance = PENDING_LIMIT  # bytes that can surely be sent without counting again
        self._context_numbers = itertools.count(1)
        self._progress_pool = WorkerPool("collectives-progress")
        self._progress_thread_runs = False

    def connect(self, channel: Channel, world_ranks: Iterable[int]) -> None:
        """From now on, reach these processes through this channel."""
        self.remote.append(channel)
        for peer in world_ranks:
            if peer != self.world_rank:
                self.channels[peer] = channel
        if isinstance(channel, RingChannel):
            self.ring_channel = channel
        elif isinstance(channel, MpiChannel):
            self.mpi_channel = channel

    def disconnect(self) -> None:
        self.stop()
        self.remote, self.ring_channel, self.mpi_channel = [], None, None
        self.channels = [self.local] * self.world_size

    def stop(self) -> None:
        self.stopped = True
        self._progress_pool.close()

    def new_context(self) -> int:
        """Returns a number for a new communicator that no other process can choose."""
        return (next(self._context_numbers) * self.world_size + self.world_rank) % FOR_MEETINGS

    def post(self, dest: int, message: Message, begun: int = 0) -> None:
        """Send a message without waiting. The fast path may have put `begun` bytes in the ring."""
        with self.lock:
            channel = self.channels[dest]
            if message.kind != MessageKind.CONTROL:
                channel.sent[dest] += 1
                channel.bytes_sent[dest] += message.array.nbytes
                self.allowance -= message.array.nbytes
            if begun and isinstance(channel, RingChannel):
                channel.post(dest, message, begun)
            else:
                channel.post(dest, message)
            if channel.has_backlog() or self.services:
                self.keep_sending()

    def keep_sending(self) -> None:
        """Start the progress thread."""
        if self.threadsafe and not self._progress_thread_runs:
            with contextlib.suppress(RuntimeError):  # with no thread, later polls move it
                self._progress_pool.start([self._drain_backlog])
                self._progress_thread_runs = True

    def announce(self, content: control.Control, world_ranks: Iterable[int] | None = None) -> None:
        """Send a control message to these processes; by default, to all."""
        message = control.encode(content)
        for peer in range(self.world_size) if world_ranks is None else world_ranks:
            if peer != self.world_rank and not self.stopped:
                self.post(peer, message)

    def _drain_backlog(self) -> None:
        """Runs on the progress thread, and keeps sends moving while the program computes."""
        idle_since = time.monotonic()
        while True:
            time.sleep(min(max((time.monotonic() - idle_since) / 8, 1e-4), LONGEST_SLEEP))
            with self.lock:
                if self.stopped or not (self.has_backlog() or self.services):
                    self._progress_thread_runs = False
                    return
                if self.poll():
                    idle_since = time.monotonic()

    def has_backlog(self) -> bool:
        return any(channel.has_backlog() for channel in self.remote)

    def unreceived_bytes(self) -> dict[int, int]:
        """Returns, by world rank, the bytes sent that the peer's program has not received."""
        counts = ((peer, channel.traffic(peer)) for peer, channel in enumerate(self.channels))
        sizes = ((peer, each.bytes_sent - each.bytes_acknowledged) for peer, each in counts)
        return {peer: size for peer, size in sizes if size > 0}

    def may_send(self) -> bool:
        """Tells whether another send stays under the limit. C's fast path gets half the rest."""
        with self.lock:
            rings = self.ring_channel.rings if self.ring_channel else None
            if self.allowance <= 0 or (rings and rings.allowance <= 0):
                self.allowance = PENDING_LIMIT - sum(self.unreceived_bytes().values())
                if rings:
                    rings.allowance = self.allowance // 2
                    self.allowance -= rings.allowance
            return self.allowance > 0

    def renew_allowance(self, channel: MpiChannel, receiving: bool) -> None:
        """Let the channel's fast path go on for a while, unless the limit has been reached. A poll
        would take the next message away from it, so one that is `receiving` reads only its own."""
        for source, message in channel.set_aside():
            self._deliver(source, message)
        if not receiving:
            self.poll()
        channel.settle()
        if channel.has_backlog():
            self.keep_sending()
        self.allowance += channel.transfers.allowance
        channel.transfers.allowance = 0
        if self.may_send():
            channel.transfers.allowance = min(self.allowance, LONGEST_ALLOWANCE)
            self.allowance -= channel.transfers.allowance

    def poll(self) -> bool:
        """Move messages in and out. Returns whether anything moved."""
        moved = False
        with self.lock:
            for channel in () if self.stopped else (self.local, *self.remote):
                for source, message in channel.poll():
                    self._deliver(source, message)
                    moved = True
                moved, channel.progressed = moved or channel.progressed, False
            for service in list(self.services) if self.services else ():
                moved |= service()
            while self.pending_closes:
                self.pending_closes.pop()()
        if moved and self.threads.workers:
            self.notifier.notify()
        return moved

    def _deliver(self, source: int, message: Message) -> None:
        if message.kind == MessageKind.CONTROL:
            self._note(source, control.decode(message))
            return
        self.channels[source].arrived[source] += 1
        self.unreceived.setdefault(message.envelope, deque()).append((source, message))
        if message.envelope.context % FOR_MEETINGS not in self.contexts:
            self.discard(message.envelope.context % FOR_MEETINGS)

    def _note(self, source: int, content: control.Control) -> None:
        match content:
            case control.Status():
                self.statuses[source] = content
            case control.Departure():
                self.statuses.pop(source, None)
                if content.context is None or content.context in self.contexts:
                    self.departures.setdefault((source, content.context), content)
            case control.Notice():
                known = self.notices.get(content.context, content)
                latest = max(known, content, key=lambda notice: notice.epoch)
                summons = max(known.summons, content.summons)
                self.notices[content.context] = latest._replace(summons=summons)
            case control.Acknowledgement():
                self.channels[source].bytes_acknowledged[source] = content.bytes_received
            case control.Timeline():
                self.timelines.append(content.events)

    def take(self, envelope: Envelope) -> Message:
        """Removes and returns the oldest message with this envelope. There must be one."""
        with self.lock:
            source, message = self.unreceived[envelope].popleft()
            if not self.unreceived[envelope]:
                del self.unreceived[envelope]
            if not self.stopped:
                self.channels[source].acknowledge(source, message.array.nbytes)
            return message

    def discard(self, context: int, quietly: bool = False) -> None:
        """Drop a communicator's messages that were never received."""
        dropped = [each for each in self.unreceived if each.context % FOR_MEETINGS == context]
        for envelope in dropped:
            count = len(self.unreceived[envelope])
            for _ in range(count):
                self.take(envelope)
            is_users = envelope.tag >= 0 and envelope.context == context  # the others are ours
            if is_users and not quietly:
                warn_without_raising(
                    f"{count} message{'s' * (count > 1)} from rank {envelope.source} to rank "
                    f"{envelope.dest} with tag {envelope.tag} {'were' if count > 1 else 'was'} "
                    "never received, and dropped. Give every send a recv."
                )

    def departure_of(self, peer: int, context: int) -> control.Departure | None:
        """Returns how a process has left this context, or the whole job, if it has."""
        return self.departures.get((peer, context)) or self.departures.get((peer, None))

    def close_context(self, context: int, quietly: bool) -> None:
        self.contexts.discard(context)
        self.notices.pop(context, None)
        self.discard(context, quietly)
        for key in [key for key in self.departures if key[1] == context]:
            del self.departures[key]

    def pause(self, seen: int, idle: float, polled: bool) -> None:
        """Leave the core to others, after `idle` seconds in which nothing moved. `seen` is the
        notifier's count; what is `polled` notifies nobody when it is ready."""
        if not polled:
            self.notifier.wait(seen, LONGEST_SLEEP * (1 if self.remote else 4))
        elif idle < YIELD_SECONDS:
            os.sched_yield()
        elif self.core_share < 1:  # waiters must leave the cores to those they wait for
            self.notifier.wait(seen, min(idle / 8, 10 * LONGEST_SLEEP))
        else:
            self.notifier.wait(seen, min(idle / 32, LONGEST_SLEEP))
