"""Process groups: who is behind a communicator, whether it still works, and how its calls wait."""

import contextlib
import copy
import sys
import threading
import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from types import FrameType

from collectives.errors import CollectiveError, MismatchError, PeerError, name_ranks
from collectives.progress.call_lock import CallLock, PythonCallLock
from collectives.progress.channels import LocalChannel
from collectives.progress.control import Cause, Departure
from collectives.progress.engine import ProgressEngine
from collectives.progress.history import History
from collectives.progress.turn import Turn
from collectives.progress.waits import Wait, WaitKind
from collectives.progress.watchdog import Watchdog
from collectives.source import Origin, summarise, user_frame, user_line

POLL_EVERY = 64  # calls; control messages must not pile up at a rank that never has to wait
NO_CAUSE = Cause()


class Process:
    """This process's part in a job: its progress engine, its watchdog and its open groups."""

    def __init__(self, local: LocalChannel, world_size: int, gpu_owners: dict[int, Turn]) -> None:
        self.engine = ProgressEngine(local, world_size)
        self.turn = Turn(gpu_owners)
        self.groups: dict[int, ProcessGroup] = {}  # by context
        self.watchdog = Watchdog(self.engine, self._entered)
        self._at_timeout: dict[int, int] | None = None  # the counts of calls at the last one

    def collectives_entered(self) -> dict[int, int]:
        """Returns how many collectives this process has entered, by context."""
        return {context: group.lock.calls for context, group in list(self.groups.items())}

    def _entered(self) -> dict[int, int]:
        groups = list(self.groups.items())
        meetings = {~context: g.history.posted for context, g in groups if g.history.posted}
        return self.collectives_entered() | meetings

    def note_timeout(self) -> None:
        self._at_timeout = self._entered()

    @property
    def has_stuck_peer(self) -> bool:
        """Whether a call has timed out, and no collective of the whole job has succeeded since."""
        return self._at_timeout is not None and not any(
            group.process_count == self.engine.world_size
            and group.completed() > self._at_timeout.get(context, 1)
            for context, group in self.groups.items()
        )

    def wait(self, wait: Wait, check: Callable[[Wait], None] | None = None) -> None:
        """Poll until the wait is over. `check` is called on each turn, and may raise."""
        engine, thread, idle_since = self.engine, threading.current_thread(), time.monotonic()
        try:
            while True:
                seen = engine.notifier.count
                if engine.poll():
                    idle_since = time.monotonic()
                may_leave = not self.turn.servers or self.turn.serve()
                if may_leave and wait.is_over():
                    return
                engine.threads.waits[thread] = wait
                if check:
                    check(wait)
                engine.pause(seen, time.monotonic() - idle_since, wait.polled or not may_leave)
        finally:
            engine.threads.waits.pop(thread, None)

    def wait_for_own_threads(self, is_over: Callable[[], object], polled: bool = False) -> None:
        """Waits for other threads of this process. Their waits have deadlines, so it has none."""
        self.wait(Wait(WaitKind.OWN_THREADS, is_over, polled=polled))

    def serve_transfers(self) -> None:
        """Sees through the transfers of GPU arrays for which a receiver is already waiting."""
        if self.turn.servers:
            self.wait_for_own_threads(lambda: True)

    def finish_async_calls(self) -> None:
        # That the process has left will say more than that these were closed.
        self.engine.pending_closes.clear()
        groups = list(self.groups.values())
        self.wait_for_own_threads(lambda: not any(group.busy for group in groups), polled=True)
        for group in groups:
            group.finish_sends()

    def leave(self, how: str, cause: Cause = NO_CAUSE, priority: list[int] | None = None) -> None:
        """Tell every process that this one will communicate no more. See `Departure`."""
        engine = self.engine
        with engine.lock:
            if (engine.world_rank, None) in engine.departures:
                return
            completed = {context: group.completed() for context, group in self.groups.items()}
            departure = Departure(None, how, completed, cause, priority=priority)
            engine.announce(departure)
            engine.departures[engine.world_rank, None] = departure._replace(completed={})

    def close_groups(self, quietly: bool = False) -> None:
        """Closes every group. With `quietly`, messages never received give no warning."""
        with self.engine.lock:
            self.engine.poll()
            self.engine.stop()
            for context, group in list(self.groups.items()):
                self.engine.discard(context, quietly or group.failure is not None)
                group.close()


class ProcessGroup:
    """The processes behind one communicator, as this one sees them.

    A process's position in `world_ranks` is its *process index*. Each holds one rank of the
    communicator, or for a device with several components one for each of those.
    """

    def __init__(
        self, process: Process, context: int, world_ranks: Sequence[int], timeout: float
    ) -> None:
        self.process, self.engine, self.context = process, process.engine, context
        self.world_ranks = list(world_ranks)
        self.process_index = self.world_ranks.index(self.engine.world_rank)
        self.process_count = len(world_ranks)
        self.timeout = timeout
        self.lock: CallLock = PythonCallLock()
        self.history = History(self.engine, context, self.lock)
        self.number_ranks([1] * self.process_count)
        self.failure: CollectiveError | None = None
        self.before_close: list[Callable[[], None]] = []  # these may wait
        self.on_failure: list[Callable[[], None]] = []
        self.on_close: list[Callable[[], None]] = []
        self.call_name = ""  # of the collective in progress, unless that is on a fast path
        self.call_origin: Origin = None
        self._ticking: Wait | None = None
        process.groups[context] = self
        self.engine.contexts.add(context)

    def number_ranks(self, counts: Sequence[int]) -> None:
        """Give each process as many consecutive ranks as it has in `counts`."""
        spans = [range(stop - count, stop) for count, stop in zip(counts, accumulate(counts))]
        self.ranks_of = dict(zip(self.world_ranks, spans))  # by world rank
        self.local_ranks, self.size = spans[self.process_index], spans[-1].stop
        self.process_of = [index for index, span in enumerate(spans) for _ in span]  # by rank
        self.names, self.history.ranks = self.ranks_of, self.local_ranks  # as messages call them

    def make_subgroup_of(self, whole: "ProcessGroup") -> None:
        """Makes this group's calls meetings of `whole`, whose names for the ranks they use."""
        self.history, self.names = whole.history, {r: whole.names[r] for r in self.world_ranks}

    @property
    def is_subgroup(self) -> bool:
        return self.history.context != self.context

    def salted(self, call_hash: int) -> int:
        """Returns a call's hash as the ranks compare it, with their history."""
        return (call_hash ^ self.lock.history) % (1 << 64)

    def require_usable(self) -> None:
        if self.failure is None and not self.lock.open:
            self.fail(KeyboardInterrupt())  # a signal handler raised inside a C fast path
        if self.failure is not None:
            raise copy.copy(self.failure)

    def acquire(self, frame: FrameType | None) -> None:
        """Become the one thread that is in a collective of this group. See `CallLock.acquire`."""
        self.require_usable()
        if (turn := self.process.turn).servers:
            self.process.serve_transfers()
        while not self.lock.acquire(frame):
            if self._abandoned():
                if self.process_count > 1:  # the others may be anywhere in that call
                    self.fail(KeyboardInterrupt())
                self.release()
            elif self.lock.owner == threading.get_ident():
                raise nested_call_error(self.call_name)
            else:
                self.process.wait_for_own_threads(lambda: not self.busy, polled=True)
            self.require_usable()
        if turn.holder is not None:  # another thread's transfer comes first
            try:
                self.process.wait_for_own_threads(lambda: turn.holder is None, polled=True)
            except BaseException:
                self.release()
                raise

    def issuing(self) -> contextlib.AbstractContextManager[bool]:
        """Returns the lock under which a collective calls NCCL. It first waits for the earlier
        async calls of other groups, since all ranks must use their communicators in one order."""
        if order := self.process.turn.async_order:
            self.process.wait_for_own_threads(lambda: [*order][:1] in ([], [self.context]))
        return self.process.turn.issuing

    def _abandoned(self) -> bool:
        return isinstance(self.lock, PythonCallLock) and self.lock.abandoned

    @property
    def busy(self) -> bool:
        """Whether another thread is in a collective of this group, which it can still finish."""
        lock = self.lock
        elsewhere = lock.locked and lock.open and lock.owner != threading.get_ident()
        return elsewhere and not self._abandoned()

    def release(self) -> None:
        self.call_name, self.call_origin, self._ticking = "", None, None
        self.lock.release()

    def replace_lock(self, lock: CallLock) -> None:
        """Hand over, in the middle of a call, to a transport's own lock."""
        lock.acquire(sys._getframe(1))
        lock.calls, self.lock, self.history.lock = self.lock.calls, lock, lock

    def count_call(self) -> None:
        self.lock.calls += 1
        if self.lock.calls % POLL_EVERY == 0:
            self.engine.poll()

    def completed(self) -> int:
        lock = self.lock
        return lock.calls - (lock.locked or lock.hashes_differed or not lock.open)

    def new_wait(
        self, kind: WaitKind, is_over: Callable[[], object], ranks: Sequence[int], what: str
    ) -> Wait:
        return Wait(kind, is_over, ranks, what, context=self.context, timeout=self.timeout)

    def collective_wait(
        self, is_over: Callable[[], object], absent: Callable[[], list[int]] | None = None
    ) -> Wait:
        """Returns a wait in the current collective. `absent` gives the late processes' indices."""
        wait = self.new_wait(WaitKind.COLLECTIVE, is_over, self.history.ranks, self.call_name)
        wait.peers, wait.call_number, wait.origin = self.names, self.lock.calls, self.call_origin
        wait.marks = self.history.marks() if self.is_subgroup else ()
        if absent:
            wait.absent = lambda: [self.world_ranks[index] for index in absent()]
        return wait

    def wait(self, wait: Wait) -> None:
        """Return once the wait is over; or fail the group and raise, once it never will be."""
        self.process.wait(wait, self._check)

    def tick(self, absent: Callable[[], list[int]] | None = None) -> None:
        """Makes one turn of `wait`, for a transport that has a waiting loop of its own."""
        number = self.lock.calls
        if self._ticking is None or self._ticking.call_number != number:
            self._ticking = self.collective_wait(
                lambda: self.lock.calls != number or not self.lock.locked, absent
            )
            self._ticking.what = self.call_name or _called_by_user()
        wait = self._ticking
        self.engine.poll()
        self.process.turn.serve()
        self.engine.threads.waits[threading.current_thread()] = wait
        self._check(wait)

    def _check(self, wait: Wait) -> None:
        with self.engine.lock:
            if wait.is_over():
                return
            self.require_usable()
            self._refuse_nested_wait()
            if wait.marks:
                self.history.check(wait)
            if verdict := self.process.watchdog.check(wait):
                verdict.error.exit_status = verdict.cause.exit_status
                if verdict.cause.timed_out:
                    self.process.note_timeout()
                self.fail(verdict.error, verdict.cause)
                raise verdict.error

    def _refuse_nested_wait(self) -> None:
        """Raises if this thread is also in another group's call, which a signal interrupted."""
        me = threading.get_ident()
        for other in self.process.groups.values() if self.lock.owner == me else ():
            if other is not self and other.lock.owner == me and not other._abandoned():
                error = nested_call_error(other.call_name)
                self.fail(error)
                raise error

    def fail(self, error: BaseException, cause: Cause = NO_CAUSE, rank: int | None = None) -> None:
        """Makes later calls raise at once, and releases the processes that wait for this one.
        `rank` is the one that raised, if not all the local ones did."""
        with self.engine.lock:
            if self.failure is not None:
                return
            who = name_ranks(self.history.ranks if rank is None else [rank])
            how = f"raised {summarise(error)}"
            if isinstance(error, MismatchError) or not isinstance(error, CollectiveError):
                error = PeerError(f"This call can't go on, because {who} {how}.")
            departure = Departure(self.context, how, {self.context: self.completed()}, cause, who)
            self._end(copy.copy(error), departure, None)
            for callback in self.on_failure:
                callback()

    def _end(self, error: CollectiveError, departure: Departure, to: list[int] | None) -> None:
        self.failure, self.lock.open = error, False
        self.engine.announce(departure, to)
        self.engine.notifier.notify()

    @property
    def closed(self) -> bool:
        return self.process.groups.get(self.context) is not self

    def finish_sends(self) -> None:
        """Let what has been sent reach its receivers without this process's further help."""
        with contextlib.suppress(CollectiveError):  # it has failed, and the receivers will say why
            for callback in self.before_close if self.failure is None else ():
                callback()

    def close(self) -> None:
        if not self.engine.stopped:
            self.finish_sends()
        with self.engine.lock:
            if self.closed:
                return
            if not (failed := self.failure is not None):
                completed = {self.context: self.completed()}
                departure = Departure(self.context, "has closed this communicator", completed)
                error = CollectiveError("This communicator, or its device, has been closed.")
                self._end(error, departure, self.world_ranks)
            self.engine.poll()
            self.process.groups.pop(self.context, None)
            self.engine.close_context(self.context, quietly=failed)
            for callback in self.on_close:
                callback()
            if not self.lock.locked:  # unmap the shared memory now, not at a later collection
                self.lock, self._ticking = PythonCallLock(), None
                self.lock.open = False
                if not self.is_subgroup:
                    self.history.lock = self.lock
                waits = self.engine.threads.waits
                for thread, wait in waits.copy().items():
                    if wait.context == self.context and wait.kind is WaitKind.COLLECTIVE:
                        waits.pop(thread, None)


def nested_call_error(outer: str) -> CollectiveError:
    return CollectiveError(
        f"The call at {user_line()} was made from a signal handler, inside "
        f"{outer or 'another collective'}, and the ranks can't be in both. Have the handler only "
        "set a flag, and act on par.all_reduce(flag, 'max') between steps."
    )


def _called_by_user() -> str:
    """Returns the name of the method that the user called, which the fast paths don't record."""
    frame, user = sys._getframe(1), user_frame()
    while frame.f_back is not None and frame.f_back is not user:
        frame = frame.f_back
    return frame.f_code.co_name
