"""Decides whether a wait can still end: it finds departed peers, deadlocks and deadlines.

A member that has waited a moment announces a status: what each of its threads waits for, and how
much it has sent, received and entered. A member that leaves or fails announces that. Both travel
behind its letters, so whoever reads one has everything that was sent before it.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from collectives.errors import (
    CollectiveError,
    CollectiveTimeout,
    DeadlockError,
    PeerError,
    name_ranks,
    user_line,
    warn_in_passing,
)
from collectives.progress.deadlock import Status, find_deadlock
from collectives.runtime import launchers

if TYPE_CHECKING:
    from collectives.progress.engine import ProgressEngine
    from collectives.progress.group import ProcessGroup

ANNOUNCE_AFTER = 0.25
UNKNOWN_THREAD_GRACE = 2.5  # a daemon thread of the user's might be about to send
WARN_AFTER = 60.0
OUR_THREADS = ("collectives-", "parallel-device-")


@dataclass(slots=True)
class Wait:
    """One thread's wait. Its kind says who can end it:

    collective: every member of the group, by entering its call `number`
    recv: the member in `on`, by sending; room: any member in `on`, by receiving
    meeting: other local ranks; parked: other threads of this member, with no deadline
    """

    kind: str
    over: Callable[[], object]
    group: "ProcessGroup | None" = None
    ranks: Sequence[int] = ()  # who waits
    what: str = ""
    on: Sequence[int] = ()  # addresses
    awaited: Sequence[int] = ()  # the ranks, if the addresses don't tell
    number: int = 0
    polled: bool = False
    patient: bool = False  # it has no deadline
    origin: FrameType | str | None = None
    began: float = field(default_factory=time.monotonic)
    checked: float = 0.0
    warned: bool = False

    def describe(self) -> str:
        self.origin = user_line(self.origin)
        verb = "wait" if len(self.ranks) > 1 else "waits"
        return f"{name_ranks(self.ranks)} {verb} in {self.what} at {self.origin}"


class Watchdog:
    def __init__(self, engine: "ProgressEngine") -> None:
        self._office = engine
        self.gone: dict[tuple[int, int | None], dict[str, Any]] = {}  # by address and context
        self.pids: dict[int, int] = {}  # of the members on this host
        self.timelines: list[Any] = []  # the other members' profiles
        self.hands = 0  # threads of ours that are working for this member
        self.home: threading.Thread | None = None  # its own thread, under run_threads
        self.bystanders: set[threading.Thread] = set()  # threads that can't communicate for it
        self._waits: dict[threading.Thread, Wait] = {}
        self._statuses: dict[int, Status] = {}
        self._announced: dict[int, Status] = {}  # the last one sent to each member

    def hire(self, count: int) -> None:
        with self._office.lock:
            self.hands += count

    def hear(self, source: int, news: dict[str, Any]) -> None:
        if "timeline" in news:
            self.timelines.append(news["timeline"])
            return
        if "gone" not in news:
            self._statuses[source] = news
            return
        self._statuses.pop(source, None)
        if news["gone"] is None or news["gone"] in self._office.groups:
            self.gone.setdefault((source, news["gone"]), news)

    def forget(self, context: int) -> None:
        for key in [key for key in self.gone if key[1] == context]:
            del self.gone[key]

    def check(self, wait: Wait) -> None:
        """Raise, and fail the wait's group, if there is no more hope for it."""
        now, group = time.monotonic(), wait.group
        with self._office.lock:
            self._waits[threading.current_thread()] = wait
            if group is None or wait.over():
                return
            group.require_usable()
            if self.gone:
                self._check_departures(wait, group)
            waited = now - wait.began
            if waited < min(ANNOUNCE_AFTER, group.timeout / 4) or now - wait.checked < 0.02:
                return
            wait.checked = now
            wait.describe()  # only this thread can find its own line
            self._check_processes(wait, group)
            self._check_deadlock(wait, group, waited)
            if wait.patient:
                return
            if waited > group.timeout:
                self._time_out(wait, group)
            if waited > min(WARN_AFTER, group.timeout / 2) and not wait.warned:
                wait.warned = True
                warn_in_passing(
                    f"{wait.describe()}, and {self._name_missing(wait, group)} still to come after "
                    f"{waited:.3g} s. The deadline is {group.timeout:g} s."
                )

    def _notice(self, address: int, group: "ProcessGroup") -> dict[str, Any] | None:
        return self.gone.get((address, group.context)) or self.gone.get((address, None))

    def _check_departures(self, wait: Wait, group: "ProcessGroup") -> None:
        notices = {a: notice for a in wait.on if (notice := self._notice(a, group))}
        if wait.kind == "collective":
            context = str(group.context)
            notices = {a: n for a, n in notices.items() if n["done"].get(context, 0) < wait.number}
        if not notices or (wait.kind == "room" and len(notices) < len(wait.on)):
            return
        # A member that only passes on another's failure is not the cause.
        address, notice = min(notices.items(), key=lambda item: "cause" in item[1])
        shared = {key: notice[key] for key in ("deadlock", "late", "status") if key in notice}
        if "deadlock" in notice:
            self._fail(group, DeadlockError(notice["cause"]), cause=notice["cause"], **shared)
        if notice.get("late") == wait.number and self._missing(wait, group):
            self._time_out(wait, group, f"{group.name(address)} gave up")
        cause = notice.get("cause") or f"{notice.get('who', group.name(address))} {notice['how']}"
        advice = notice.get("advice", "")
        text = f"{wait.describe()}, but {cause.rstrip('.')}. {advice}".strip()
        shared.pop("late", None)
        self._fail(group, PeerError(text), cause=cause, advice=advice, **shared)

    def _check_processes(self, wait: Wait, group: "ProcessGroup") -> None:
        for address in wait.on:
            pid = self.pids.get(address)
            if pid and (address, None) not in self.gone and not launchers.is_running(pid):
                self._office.poll()  # its last words, if it had any
                self.gone.setdefault((address, None), {"how": "has died", "done": {}})

    def _missing(self, wait: Wait, group: "ProcessGroup") -> list[int]:
        if wait.kind != "collective":
            own = list(wait.awaited)
            return own or [rank for address in wait.on for rank in group.ranks_at(address)]
        members = group.transport.missing()
        if members is None:
            context = str(group.context)
            members = [
                member
                for member, address in enumerate(group.addresses)
                if member != group.rank
                and self._statuses.get(address, {}).get("entered", {}).get(context, 0) < wait.number
                and (self._notice(address, group) or {}).get("late") != wait.number
            ]
        return [rank for member in members for rank in group.ranks_at(group.addresses[member])]

    def _name_missing(self, wait: Wait, group: "ProcessGroup") -> str:
        ranks = self._missing(wait, group)
        if not ranks:
            return "although every rank has entered the call, data is"
        return f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'}"

    def _time_out(self, wait: Wait, group: "ProcessGroup", when: str = "") -> NoReturn:
        when = when or f"the deadline of {group.timeout:g} s passed"
        cause = f"{wait.describe()}, and {self._name_missing(wait, group)} still missing: {when}"
        advice = "If that is only slow, raise `timeout` or PARALLEL_DEVICE_TIMEOUT."
        late = {"late": wait.number} if wait.kind == "collective" else {}
        error = CollectiveTimeout(f"{cause}. {advice}")
        self._fail(group, error, cause=f"there was a timeout: {cause}", advice=advice, **late)

    def _fail(self, group: "ProcessGroup", error: CollectiveError, **details: Any) -> NoReturn:
        error.__dict__["exit_status"] = details.get("status")
        group.fail(error, **details)
        raise error

    def _status(self, waited: float) -> Status:
        engine = self._office
        for link in engine.remote:
            link.settle()
        tallies = [list(link.tally(address)) for address, link in enumerate(engine.links)]
        self._waits = {thread: wait for thread, wait in self._waits.items() if thread.is_alive()}
        waits = {thread: wait for thread, wait in self._waits.items() if not wait.over()}
        users = [
            thread
            for thread in threading.enumerate()
            if thread.is_alive()
            and thread not in self.bystanders
            and (thread is self.home or not thread.name.startswith(OUR_THREADS))
        ]
        actors = [t for t in users if t is self.home or not t.daemon or t in self._waits]
        stuck = (
            len(waits) == len(actors) + self.hands
            and (len(actors) == len(users) or waited > UNKNOWN_THREAD_GRACE)
            and all(wait.checked or wait.group is None for wait in waits.values())
        )
        return {
            "entered": {str(context): group.gate.calls for context, group in engine.groups.items()},
            "tallies": tallies,
            "waits": [
                {
                    "kind": wait.kind,
                    "on": list(wait.on),
                    "context": str(wait.group.context),
                    "number": wait.number,
                    "text": wait.describe(),
                    "awaited": list(wait.awaited),
                    "ranks": {str(a): list(wait.group.ranks_at(a)) for a in wait.on},
                }
                for wait in waits.values()
                if stuck and wait.group is not None
            ],
        }

    def _check_deadlock(self, wait: Wait, group: "ProcessGroup", waited: float) -> None:
        engine, status = self._office, self._status(waited)
        # A peer that isn't reading its post gets no pile of statuses: only the latest, later.
        readers = [
            address
            for address, link in enumerate(engine.links)
            if self._announced.get(address) != status and not link.backlog(address)
        ]
        engine.tell(status, readers)
        self._announced.update(dict.fromkeys(readers, status))
        lines = find_deadlock(engine.address, {**self._statuses, engine.address: status})
        if lines and not wait.over():
            cause = (
                "ranks wait for each other, and none can go on:\n  "
                + "\n  ".join(lines)
                + "\nEvery recv needs a send with the same tag, and every rank must make the same "
                "collectives in the same order."
            )
            self._fail(group, DeadlockError(cause), cause=cause, deadlock=True)
