"""Links carry letters in order, and never block. Their caller holds the office's lock."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from collectives.progress.messages import NEWS, Message, blank_letter, news_letter, read_news

PENDING_LIMIT = 256 << 20


class Tally(NamedTuple):
    """The traffic with one peer, news aside."""

    sent: int  # letters
    arrived: int
    posted: int  # bytes sent
    acknowledged: int  # those of them that the peer's program is known to have received
    taken: int  # bytes that this member has acknowledged in turn


class Notifier:
    """Wakes a member's waiting threads. A waiter reads `count` before it looks for work."""

    def __init__(self) -> None:
        self._condition = threading.Condition(threading.Lock())
        self.count = 0

    def ring(self) -> None:
        with self._condition:
            self.count += 1
            self._condition.notify_all()

    def wait(self, seen: int, seconds: float) -> None:
        with self._condition:
            if self.count == seen:
                self._condition.wait(seconds)


class Channel:
    def __init__(self) -> None:
        self.sent: Counter[int] = Counter()
        self.arrived: Counter[int] = Counter()
        self.posted: Counter[int] = Counter()
        self.acknowledged: Counter[int] = Counter()
        self.taken: Counter[int] = Counter()
        self.moved = False  # set by any progress; the office clears it

    def post(self, dest: int, letter: Message) -> None:
        raise NotImplementedError

    def collect(self) -> Iterator[tuple[int, Message]]:
        """Push what is waiting to go, and yield the letters that have fully arrived."""
        raise NotImplementedError

    def acknowledge(self, source: int, size: int) -> None:
        """The program has received `size` bytes from `source`."""
        raise NotImplementedError

    def settle(self) -> None:
        """Send the acknowledgements that were being saved up."""

    def backlog(self, dest: int | None = None) -> bool:
        """Whether something to `dest` (or to anyone) needs more calls of `collect` to leave."""
        return False

    def tally(self, peer: int) -> Tally:
        counters = (self.sent, self.arrived, self.posted, self.acknowledged, self.taken)
        return Tally(*(counter[peer] for counter in counters))


class LocalChannel(Channel):
    """Between members of one process. `peers` is their common list of links, by address."""

    def __init__(self, address: int, peers: dict[int, "LocalChannel"]) -> None:
        super().__init__()
        self.bell = Notifier()
        self._address = address
        self._peers = peers
        self._inbox: deque[tuple[int, Message]] = deque()
        peers[address] = self

    def post(self, dest: int, letter: Message) -> None:
        self._peers[dest]._inbox.append((self._address, letter))
        self._peers[dest].bell.ring()

    def collect(self) -> Iterator[tuple[int, Message]]:
        while self._inbox:
            yield self._inbox.popleft()

    def acknowledge(self, source: int, size: int) -> None:
        self.taken[source] += size
        self._peers[source].acknowledged[self._address] += size
        self._peers[source].bell.ring()


class RingChannel(Channel):
    """Between processes of one host, through the rings. `addresses` lists them in ring order."""

    def __init__(self, rings: Any, addresses: list[int]) -> None:
        super().__init__()
        self.rings = rings
        self.addresses = addresses
        self.places = {address: place for place, address in enumerate(addresses)}
        self.outgoing: dict[int, deque[list[Any]]] = {}  # [head, body, bytes done], by place
        self.incoming: dict[int, tuple[Message, int, int]] = {}  # head size, bytes done

    def post(self, dest: int, letter: Message, done: int = 0) -> None:
        place = self.places[dest]
        self.outgoing.setdefault(place, deque()).append([letter.head(), letter.body(), done])
        self._push(place)

    def _push(self, place: int) -> None:
        queue = self.outgoing[place]
        while queue:
            head, body, done = entry = queue[0]
            entry[2] = self.rings.put(place, head, body, done)
            self.moved |= entry[2] > done
            if entry[2] < len(head) + body.size:
                return
            queue.popleft()
        del self.outgoing[place]

    def collect(self) -> Iterator[tuple[int, Message]]:
        for place in list(self.outgoing):
            self._push(place)
        for place in self.rings.ready():
            self.moved = True
            while place in self.incoming or (head := self.rings.peek(place)):
                begun = place in self.incoming
                letter, size, done = self.incoming.pop(place) if begun else (*blank_letter(head), 0)
                done = self.rings.take(place, size, letter.body(), done)
                if done < size + letter.array.nbytes:
                    self.incoming[place] = (letter, size, done)
                    break
                yield self.addresses[place], letter

    def acknowledge(self, source: int, size: int) -> None:
        self.rings.acknowledge(self.places[source], size)

    def backlog(self, dest: int | None = None) -> bool:
        return bool(self.outgoing) if dest is None else self.places[dest] in self.outgoing

    def tally(self, peer: int) -> Tally:
        fast = self.rings.counts(self.places[peer])
        return Tally(*(a + b for a, b in zip(super().tally(peer), fast)))


class MpiChannel(Channel):
    """Between any processes. A head goes as one MPI message, with the body if that is small."""

    HEADS, BODIES = 0, 1
    INLINE = 2048  # below every MPI's eager limit, so receiving a probed head never waits

    def __init__(self, mpi: Any, comm: Any, chunks: Callable[[np.ndarray], list[Any]]) -> None:
        super().__init__()
        self._mpi, self._comm, self._chunks = mpi, comm, chunks
        self._status = mpi.Status()
        self._sending: dict[int, deque[Any]] = defaultdict(deque)
        self._receiving: dict[int, deque[tuple[Message, list[Any]]]] = defaultdict(deque)
        self._owed: Counter[int] = Counter()

    def post(self, dest: int, letter: Message) -> None:
        head, body, requests = letter.head(), letter.body(), self._sending[dest]
        inline = body.size <= self.INLINE
        first = head + body.tobytes() if inline else head
        requests.append(self._comm.Isend([first, self._mpi.BYTE], dest, self.HEADS))
        if not inline:
            requests.extend(self._comm.Isend(c, dest, self.BODIES) for c in self._chunks(body))
        self._retire(dest)

    def _retire(self, dest: int) -> None:
        requests = self._sending[dest]
        while requests and requests[0].Test():
            requests.popleft()
            self.moved = True
        if not requests:
            del self._sending[dest]

    def collect(self) -> Iterator[tuple[int, Message]]:
        for dest in list(self._sending):
            self._retire(dest)
        while self._comm.Iprobe(self._mpi.ANY_SOURCE, self.HEADS, self._status):
            source, first = self._status.source, np.empty(self._status.count, np.uint8)
            self._comm.Recv([first, self._mpi.BYTE], source, self.HEADS)
            letter, size = blank_letter(first)
            body, requests = letter.body(), []
            if body.size <= self.INLINE:
                body[:] = first[size:]
            else:
                requests = [self._comm.Irecv(c, source, self.BODIES) for c in self._chunks(body)]
            self._receiving[source].append((letter, requests))
        for source, queue in list(self._receiving.items()):
            while queue and self._mpi.Request.Testall(queue[0][1]):
                letter, _ = queue.popleft()
                if letter.kind == NEWS and "taken" in (news := read_news(letter)):
                    self.acknowledged[source] = news["taken"]
                else:
                    yield source, letter
            if not queue:
                del self._receiving[source]
        # MPI moves a large message only while both sides keep calling it.
        self.moved |= bool(self._receiving)

    def acknowledge(self, source: int, size: int) -> None:
        self._owed[source] += size
        if self._owed[source] >= PENDING_LIMIT // 16 // self._comm.size:
            self.settle()

    def settle(self) -> None:
        while self._owed:
            source, size = self._owed.popitem()
            self.taken[source] += size
            self.post(source, news_letter({"taken": self.taken[source]}))

    def backlog(self, dest: int | None = None) -> bool:
        return bool(self._sending) if dest is None else dest in self._sending
