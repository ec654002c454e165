"""Decides whether a wait can still end: it finds departed peers, deadlocks and deadlines.

A process that has waited a moment announces its `Status`, and one that leaves or fails announces a
`Departure`. Every verdict comes from those, so a call that needn't wait pays nothing.

In an ordinary wait for a slow rank, a status goes to O(log n) processes. It goes to all once there
is a sign of trouble: someone waits for this process while it waits itself, as in every deadlock; or
the wait has grown so long that the missing ranks must soon be named. Those who wait then answer.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from collectives import errors, procfs
from collectives.errors import CollectiveError, CollectiveTimeout, DeadlockError, PeerError
from collectives.progress.control import BlockedThread, Cause, Departure, Status
from collectives.progress.deadlock import find_deadlock, is_waited_for
from collectives.progress.engine import ProgressEngine
from collectives.progress.waits import Wait, WaitKind
from collectives.source import warn_without_raising

ANNOUNCE_AFTER = 0.25  # seconds
CHECK_EVERY = 0.02
SEARCH_SHARE = 0.1  # of a process's time, at most, goes to looking for deadlocks
WARN_AFTER = 60.0


class Verdict(NamedTuple):
    """A wait is hopeless: what to raise here, and what to tell the other processes."""

    error: CollectiveError
    cause: Cause


class Watchdog:
    """Judges the waits of one process. `entered` counts its collectives, by context."""

    def __init__(self, engine: ProgressEngine, entered: Callable[[], dict[int, int]]) -> None:
        self._engine, self._entered = engine, entered
        self.pids: dict[int, int] = {}  # of the processes on this host, by world rank
        self._next_search = 0.0
        self._announced: dict[int, Status] = {}  # the last one sent to each process

    def check(self, wait: Wait) -> Verdict | None:
        """Returns a verdict if the wait is hopeless. Its thread calls, with the engine's lock."""
        if self._engine.departures and (verdict := self._check_departures(wait)):
            return verdict
        now = time.monotonic()
        waited = now - wait.began
        if waited < min(ANNOUNCE_AFTER, wait.timeout / 4) or now - wait.last_checked < CHECK_EVERY:
            return None
        wait.last_checked = now
        wait.describe()
        if now >= self._next_search:
            cpu, share = time.thread_time(), SEARCH_SHARE * self._engine.core_share
            self._note_deaths(wait)
            verdict = self._check_deadlock(wait, waited)
            self._next_search = now + (time.thread_time() - cpu) / share
            if verdict:
                return verdict
        if not wait.has_deadline:
            return None
        if waited > wait.timeout:
            return self._timed_out(wait, f"the deadline of {wait.timeout:g} s passed")
        if waited > min(WARN_AFTER, wait.timeout / 2) and not wait.warned:
            wait.warned = True
            warn_without_raising(
                f"{wait.describe()}, and {self._name_missing(wait)} still to come after "
                f"{waited:.3g} s. The deadline is {wait.timeout:g} s."
            )
        return None

    def _check_departures(self, wait: Wait) -> Verdict | None:
        found = {peer: self._engine.departure_of(peer, wait.context) for peer in wait.peers}
        gone = {peer: left for peer, left in found.items() if left}
        if wait.kind is WaitKind.COLLECTIVE:  # one that finished this call first is no obstacle
            counts = {peer: left.completed.get(wait.context, 0) for peer, left in gone.items()}
            gone = {peer: left for peer, left in gone.items() if counts[peer] < wait.call_number}
        if not gone or (wait.kind is WaitKind.SEND_BUFFER and len(gone) < len(wait.peers)):
            return None
        # A process that only passes on another's failure is not the cause.
        peer, departure = min(gone.items(), key=lambda item: bool(item[1].cause.text))
        cause, name = departure.cause, errors.name_ranks(wait.peers[peer])
        if cause.deadlock:
            return Verdict(DeadlockError(cause.text), cause)
        if cause.timed_out_in == wait.call_number and self._missing(wait):
            return self._timed_out(wait, f"{name} gave up")
        text = cause.text or f"{departure.who or name} {departure.how}"
        error = PeerError(f"{wait.describe()}, but {text.rstrip('.')}. {cause.advice}".strip())
        return Verdict(error, cause._replace(text=text, timed_out_in=None))

    def _note_deaths(self, wait: Wait) -> None:
        """Notes a departure for each killed peer on this host, as such a process announces nothing.
        In a collective only its neighbours ask the OS, and they tell the rest."""
        engine = self._engine
        for peer in wait.peers if wait.warned else self._neighbours(wait):
            pid = self.pids.get(peer)
            if pid and (peer, None) not in engine.departures and not procfs.is_running(pid):
                engine.poll()  # it may have announced a departure just before it ended
                engine.departures.setdefault((peer, None), Departure(None, "has died", {}))

    def _has_entered(self, peer: int, wait: Wait) -> bool:
        status = self._engine.statuses.get(peer)
        departure = self._engine.departure_of(peer, wait.context)
        if departure and departure.cause.timed_out_in == wait.call_number:
            return True
        return status is not None and status.entered.get(wait.context, 0) >= wait.call_number

    def _missing(self, wait: Wait) -> list[int]:
        """Returns the ranks that have not done their part."""
        if wait.kind is WaitKind.LOCAL_RANKS:
            return sorted(wait.local_ranks)
        peers = list(wait.absent() if wait.absent else wait.peers)
        if wait.kind is WaitKind.COLLECTIVE and not wait.absent:
            own = self._engine.world_rank
            peers = [peer for peer in peers if peer != own and not self._has_entered(peer, wait)]
        return [rank for peer in peers for rank in wait.peers[peer]]

    def _name_missing(self, wait: Wait) -> str:
        if not (ranks := self._missing(wait)):
            return "although every rank has entered the call, data is"
        return f"{errors.name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'}"

    def _timed_out(self, wait: Wait, when: str) -> Verdict:
        text = f"{wait.describe()}, and {self._name_missing(wait)} still missing: {when}"
        advice = "If that is only slow, raise `timeout` or PARALLEL_DEVICE_TIMEOUT."
        number = wait.call_number if wait.kind is WaitKind.COLLECTIVE else None
        cause = Cause(f"there was a timeout: {text}", advice, timed_out=True, timed_out_in=number)
        return Verdict(CollectiveTimeout(f"{text}. {advice}"), cause)

    def _status(self, waited: float) -> Status:
        engine = self._engine
        for channel in engine.remote:
            channel.flush_acknowledgements()
        traffic = {peer: channel.traffic(peer) for peer, channel in enumerate(engine.channels)}
        blocked = [
            BlockedThread(
                wait.kind,
                wait.describe(),
                {peer: list(ranks) for peer, ranks in wait.peers.items()},
                sorted(wait.local_ranks),
                wait.context,
                wait.call_number,
                wait.marks,
            )
            for wait in engine.threads.blocked_waits(waited)
        ]
        return Status(self._entered(), {p: t for p, t in traffic.items() if any(t)}, blocked)

    def _neighbours(self, wait: Wait) -> set[int]:
        """Returns the wait's peers; in a collective, only those a power of two away."""
        peers = list(wait.peers)
        if wait.kind is not WaitKind.COLLECTIVE or not peers:
            return set(peers)
        own, steps = peers.index(self._engine.world_rank), range((len(peers) - 1).bit_length())
        return {peers[(own + (sign << step)) % len(peers)] for step in steps for sign in (1, -1)}

    def _check_deadlock(self, wait: Wait, waited: float) -> Verdict | None:
        engine, status = self._engine, self._status(waited)._replace(is_in_meeting=bool(wait.marks))
        statuses = {**engine.statuses, engine.world_rank: status}
        is_overdue = waited > min(WARN_AFTER, wait.timeout / 2) / 2
        if is_overdue or is_waited_for(engine.world_rank, statuses):
            status, peers = status._replace(to_all=True), set(range(engine.world_size))
        else:
            peers = {p for p, theirs in statuses.items() if theirs.to_all or theirs.is_in_meeting}
            waits = wait, *engine.threads.waits.copy().values()
            peers = peers.union(*map(self._neighbours, waits))
        # A peer that isn't polling gets no pile of statuses: only the latest, later.
        readers = [
            peer
            for peer in peers
            if self._announced.get(peer) != status and not engine.channels[peer].has_backlog(peer)
        ]
        engine.announce(status, readers)
        self._announced.update(dict.fromkeys(readers, status))
        lines = find_deadlock(engine.world_rank, statuses)
        if not lines or wait.is_over():
            return None
        text = (
            "ranks wait for each other, and none can go on:\n  "
            + "\n  ".join(lines)
            + "\nEvery recv needs a send with the same tag, and every rank must make the same "
            "collectives in the same order."
        )
        return Verdict(DeadlockError(text), Cause(text, deadlock=True))
