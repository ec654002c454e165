"""Collectives for local ranks that each run on a thread of their own, as in `device.run`."""

import copy
import sys
import threading
from dataclasses import dataclass, field

from collectives.arrays.devices import CPU, entered
from collectives.core.call import Call
from collectives.core.executor import Executor, Rejected, Results
from collectives.core.kinds import END_OF_RUN
from collectives.errors import CollectiveError
from collectives.progress.waits import WaitKind


@dataclass(slots=True)
class _Round:
    """One collective, as the ranks come to it."""

    absent: set[int]
    calls: dict[int, Call] = field(default_factory=dict)
    outcomes: Results = field(default_factory=list)  # each rank's result, or its exception


class LocalRendezvous:
    """Each rank brings its call, and the last to come executes the collective for all."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._group = executor, executor.group
        self._lock = threading.Lock()
        self._round = _Round(set(self._group.local_ranks))

    def execute(self, rank: int, call: Call) -> object:
        group, ranks = self._group, self._group.local_ranks
        group.require_usable()
        call.origin = call.origin or sys._getframe(1)
        call.device = call.device and call.device.on_current_stream()
        with self._lock:
            current = self._round
            current.calls[rank] = call
            current.absent.remove(rank)
            if last := not current.absent:
                self._round = _Round(set(ranks))
        if last:
            current.outcomes = self._execute_for_all([current.calls[each] for each in ranks])
            group.engine.notifier.notify()
        else:
            name = call.header.name
            wait = group.new_wait(WaitKind.LOCAL_RANKS, lambda: not current.absent, [rank], name)
            wait.local_ranks, wait.origin = current.absent, call.origin
            wait.has_deadline = call.header.kind is not END_OF_RUN  # the others may compute on
            group.wait(wait)
            group.process.wait_for_own_threads(lambda: current.outcomes)
        outcome = current.outcomes[rank - ranks.start]
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _execute_for_all(self, calls: list[Call]) -> Results:
        try:
            self._group.acquire(sys._getframe())
            try:
                with entered(call.device or CPU for call in calls):
                    return self._executor.execute_locked(calls)
            finally:
                self._group.release()
        except Rejected as rejection:
            return list(rejection.errors)
        except BaseException as error:
            shareable = isinstance(error, CollectiveError)
            return [copy.copy(error) if shareable else error for _ in calls]
