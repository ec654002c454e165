"""A group: the members behind one communicator, their transport, and whether it still works."""

import copy
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Protocol

from collectives.errors import (
    CollectiveError,
    MismatchError,
    PeerError,
    name_ranks,
    summarise,
    user_frame,
)
from collectives.progress.engine import ProgressEngine
from collectives.progress.watchdog import Wait
from collectives.transports.base import CallLock, Transport
from collectives.transports.threads import Table, ThreadsTransport

PUMP_EVERY = 64  # calls; news must not pile up at a rank that never has to wait


class Bootstrap(Protocol):
    def connect(self, group: "ProcessGroup") -> None:
        """Give the group its transport. Returns once every member has its group."""


class ProcessGroup:
    """Making one is a collective of its members, which are given by their offices' addresses."""

    transport: Transport

    def __init__(
        self,
        engine: ProgressEngine,
        fabric: Bootstrap | None,
        context: int,
        addresses: Sequence[int],
        timeout: float,
    ) -> None:
        self.engine, self.fabric, self.context = engine, fabric, context
        self.addresses = list(addresses)
        self.rank, self.size = self.addresses.index(engine.address), len(addresses)
        self.timeout = timeout
        self.crowded = False
        self.gate: Any = CallLock()
        self.failure: CollectiveError | None = None
        self.on_end: list[Callable[[bool], None]] = []  # told whether it failed, or was closed
        # The ranks of each member. A device has several, and numbers them through.
        self.ranks = [range(member, member + 1) for member in range(self.size)]
        self.doing = "a new communicator"  # the call in progress, unless it is a fast path
        self.origin: FrameType | str | None = None
        self._wait: Wait | None = None
        engine.groups[context] = self
        self.claim()
        try:
            self.gate.calls = 1
            if self.size == 1 or fabric is None:
                self.transport = ThreadsTransport(self, Table([engine.bell]))
            else:
                fabric.connect(self)
        finally:
            self.release()

    def use_board(self, transport: Transport, board: Any) -> None:
        board.claim()
        board.calls = self.gate.calls
        self.transport, self.gate = transport, board

    def ranks_at(self, address: int) -> Sequence[int]:
        return self.ranks[self.addresses.index(address)] if address in self.addresses else ()

    def name(self, address: int) -> str:
        ranks = self.ranks_at(address)
        return name_ranks(ranks) if ranks else f"process {address}"

    def require_usable(self) -> None:
        if self.failure is None and not self.gate.open:
            self.fail(KeyboardInterrupt())  # only a signal handler closes the gate unannounced
        if self.failure is not None:
            raise copy.copy(self.failure)

    def claim(self) -> None:
        """Become the one thread that is in a collective of this group."""
        self.require_usable()
        while not self.gate.claim():
            self.engine.wait(Wait("parked", lambda: not self.gate.busy, polled=True))
            self.require_usable()

    def release(self) -> None:
        self.doing, self.origin = "", None
        self.gate.release()

    def count_call(self) -> None:
        self.gate.calls += 1
        if self.gate.calls % PUMP_EVERY == 0:
            self.engine.poll()

    def completed(self) -> int:
        return self.gate.calls - (self.gate.busy or not self.gate.open)

    def _new_wait(self, over: Callable[[], object]) -> Wait:
        wait = Wait("collective", over, self, self.ranks[self.rank], self.doing, self.addresses)
        wait.number, wait.origin = self.gate.calls, self.origin
        return wait

    def wait(self, over: Callable[[], object]) -> None:
        """Wait, inside a collective, for something that rings this member's bell."""
        self.engine.wait(self._new_wait(over))

    def tick(self) -> None:
        """Called now and then by a transport that does its own waiting."""
        number = self.gate.calls
        if self._wait is None or self._wait.number != number:
            self._wait = self._new_wait(lambda: self.gate.calls != number or not self.gate.busy)
            self._wait.what = self.doing or _fast_path_name()
        self.engine.poll()
        self.engine.watchdog.check(self._wait)

    def fail(self, error: BaseException, **details: Any) -> None:
        """From now on calls raise at once, and members that wait for this one are released."""
        with self.engine.lock:
            if self.failure is not None:
                return
            how = f"raised {summarise(error)}"
            culprit = details.pop("culprit", None)
            own = self.name(self.engine.address) if culprit is None else f"rank {culprit}"
            details.setdefault("who", own)
            if isinstance(error, MismatchError) or not isinstance(error, CollectiveError):
                error = PeerError(f"This call can't go on, because {own} {how}.")
            self._end(copy.copy(error), how, details, None)

    def _end(
        self, error: CollectiveError, how: str, details: dict[str, Any], hearers: list[int] | None
    ) -> None:
        done = {self.context: self.completed()}
        self.failure, self.gate.open = error, False
        self.engine.tell({"gone": self.context, "how": how, "done": done, **details}, hearers)
        self.engine.bell.ring()
        for callback in self.on_end:
            callback(hearers is None)

    def revive(self) -> None:
        """Start afresh after a failure. Only a group of one member can."""
        with self.engine.lock:
            self.engine.poll()
            self.engine.discard(self.context, quietly=True)
            self.failure, self.gate.open = None, True

    @property
    def closed(self) -> bool:
        return self.engine.groups.get(self.context) is not self

    def close(self) -> None:
        engine = self.engine
        with engine.lock:
            if self.closed:
                return
            failed = self.failure is not None
            closed = CollectiveError("This communicator, or its device, has been closed.")
            if not failed:
                self._end(closed, "has closed this communicator", {}, self.addresses)
            engine.poll()
            engine.groups.pop(self.context, None)
            engine.discard(self.context, quietly=failed)
            engine.watchdog.forget(self.context)
            if not self.gate.busy:  # drop the shared memory now, not at a later collection
                self.gate, self.transport, self._wait = CallLock(), _closed(self.transport), None
                self.gate.open = False


def _closed(transport: Transport) -> Transport:
    husk = Transport(transport.rank, transport.size)
    husk.name = transport.name
    return husk


def _fast_path_name() -> str:
    """The name of the method that the user called: the fast paths spend no time recording it."""
    frame, user = sys._getframe(1), user_frame()
    while frame.f_back is not None and frame.f_back is not user:
        frame = frame.f_back
    return frame.f_code.co_name
