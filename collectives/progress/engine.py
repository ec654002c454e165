"""A member's post office: it sorts letters into boxes, and is where every wait happens."""

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from collectives.errors import warn_in_passing
from collectives.progress.channels import PENDING_LIMIT, Channel, LocalChannel, RingChannel
from collectives.progress.messages import NEWS, Box, Message, news_letter, read_news
from collectives.progress.watchdog import Wait, Watchdog

if TYPE_CHECKING:
    from collectives.progress.group import ProcessGroup

YIELD_SECONDS = 0.003
LONGEST_SLEEP = 0.005


class ProgressEngine:
    def __init__(self, address: int, size: int, local: LocalChannel) -> None:
        self.address, self.size = address, size
        self.lock = threading.RLock()
        self.bell = local.bell
        self.local = local
        self.links: list[Channel] = [local] * size  # by address
        self.remote: list[Channel] = []  # polling MPI's also advances the user's own requests
        self.ring_link: RingChannel | None = None
        self.threadsafe = True  # whether a thread of ours may use the links
        self.groups: dict[int, ProcessGroup] = {}  # by context
        self.orphans: list[ProcessGroup] = []  # garbage-collected, to be closed at a safe moment
        self.boxes: dict[Box, deque[tuple[int, Message]]] = {}
        self.watchdog = Watchdog(self)
        self.shut = False
        self._allowance = PENDING_LIMIT  # bytes that can surely be sent without counting again
        self._contexts = itertools.count(1)
        self._courier: threading.Thread | None = None

    def connect(self, link: Channel, addresses: Iterable[int]) -> None:
        self.remote.append(link)
        for address in addresses:
            if address != self.address:
                self.links[address] = link
        if isinstance(link, RingChannel):
            self.ring_link = link

    def new_context(self) -> int:
        """A number for a new communicator that no other member can choose."""
        return (next(self._contexts) * self.size + self.address) % (1 << 32)

    def post(self, dest: int, letter: Message, begun: int = 0) -> None:
        """Send a letter without waiting. The fast path may have put `begun` bytes in the ring."""
        with self.lock:
            link = self.links[dest]
            if letter.kind != NEWS:
                link.sent[dest] += 1
                link.posted[dest] += letter.charge
                self._allowance -= letter.charge
            if begun and isinstance(link, RingChannel):
                link.post(dest, letter, begun)
            else:
                link.post(dest, letter)
            if link.backlog() and self.threadsafe and not self._courier:
                self._courier = threading.Thread(None, self._carry, "collectives-courier")
                self._courier.daemon = True
                self._courier.start()

    def tell(self, news: dict[str, Any], addresses: Iterable[int] | None = None) -> None:
        letter = news_letter(news)
        for address in range(self.size) if addresses is None else addresses:
            if address != self.address and not self.shut:
                self.post(address, letter)

    def _carry(self) -> None:
        """Keep the backlog moving while the program computes."""
        idle_since = time.monotonic()
        while True:
            time.sleep(min(max((time.monotonic() - idle_since) / 8, 1e-4), LONGEST_SLEEP))
            with self.lock:
                if self.shut or not self.backlog():
                    self._courier = None
                    return
                if self.poll():
                    idle_since = time.monotonic()

    def backlog(self) -> bool:
        return any(link.backlog() for link in self.remote)

    def pending(self) -> dict[int, int]:
        """The bytes that were sent and not yet received, by destination."""
        tallies = ((address, link.tally(address)) for address, link in enumerate(self.links))
        return {a: t.posted - t.acknowledged for a, t in tallies if t.posted > t.acknowledged}

    def has_room(self) -> bool:
        """Whether another send may start. The fast path gets half of what is left."""
        with self.lock:
            rings = self.ring_link.rings if self.ring_link else None
            if self._allowance <= 0 or (rings and rings.allowance <= 0):
                self._allowance = PENDING_LIMIT - sum(self.pending().values())
                if rings:
                    rings.allowance = self._allowance // 2
                    self._allowance -= rings.allowance
            return self._allowance > 0

    def poll(self) -> bool:
        """Move letters in and out. Returns whether anything moved."""
        moved = False
        with self.lock:
            for link in () if self.shut else (self.local, *self.remote):
                for source, letter in link.collect():
                    self._sort(source, letter)
                    moved = True
                moved, link.moved = moved or link.moved, False
            while self.orphans:
                self.orphans.pop().close()
        if moved and self.watchdog.hands:
            self.bell.ring()
        return moved

    def _sort(self, source: int, letter: Message) -> None:
        if letter.kind == NEWS:
            self.watchdog.hear(source, read_news(letter))
            return
        self.links[source].arrived[source] += 1
        self.boxes.setdefault(letter.box, deque()).append((source, letter))
        if letter.box[2] not in self.groups:
            self.discard(letter.box[2])

    def take(self, box: Box) -> Message:
        with self.lock:
            source, letter = self.boxes[box].popleft()
            if not self.boxes[box]:
                del self.boxes[box]
            if not self.shut:
                self.links[source].acknowledge(source, letter.charge)
            return letter

    def discard(self, context: int, quietly: bool = False) -> None:
        """Drop a communicator's letters that were never received."""
        for box in [box for box in self.boxes if box[2] == context]:
            count = len(self.boxes[box])
            for _ in range(count):
                self.take(box)
            if not quietly:
                warn_in_passing(
                    f"{count} message{'s' * (count > 1)} from rank {box[0]} to rank {box[1]} with "
                    f"tag {box[3]} {'were' if count > 1 else 'was'} never received, and dropped. "
                    "Give every send a recv."
                )

    def wait(self, wait: Wait) -> None:
        """Return once `wait.over()`, or raise once it is clear that it never will be."""
        idle_since = time.monotonic()
        while True:
            seen = self.bell.count
            moved = self.poll()
            if wait.over():
                return
            self.watchdog.check(wait)
            if moved:
                idle_since = time.monotonic()
            self.pause(seen, time.monotonic() - idle_since, wait.polled)

    def pause(self, seen: int, idle: float, polled: bool) -> None:
        """Leave the core to others. What is `polled` rings no bell when it is ready."""
        if not polled:
            self.bell.wait(seen, LONGEST_SLEEP * (1 if self.remote else 4))
        elif idle < YIELD_SECONDS:
            os.sched_yield()
        else:
            self.bell.wait(seen, min(idle / 32, LONGEST_SLEEP))

    def prepare_to_leave(self) -> None:
        """Let async collectives finish."""
        self.orphans.clear()  # that the member has left says more than that they were closed
        gates = [group.gate for group in list(self.groups.values())]
        self.wait(Wait("parked", lambda: not any(g.busy and g.open for g in gates), polled=True))

    def close_groups(self, quietly: bool = False) -> None:
        with self.lock:
            self.poll()
            self.shut = True
            for context, group in list(self.groups.items()):
                self.discard(context, quietly or group.failure is not None)
                group.close()

    def leave(self, how: str, **details: Any) -> None:
        """Tell every member that this one will communicate no more, and `how` that came."""
        with self.lock:
            if (self.address, None) in self.watchdog.gone:
                return
            done = {context: group.completed() for context, group in self.groups.items()}
            self.tell({"gone": None, "how": how, "done": done, **details})
            self.watchdog.gone[self.address, None] = {"how": how, "done": {}, **details}
