"""Collectives that go on while the caller does something else."""

import threading
from collections import deque
from typing import Any

from collectives.arrays.devices import CPU
from collectives.core.call import Call
from collectives.core.executor import Executor, Rejected
from collectives.errors import user_line
from collectives.progress.watchdog import Wait


class Pending:
    """A collective in progress."""

    def __init__(self, team: Executor) -> None:
        self._office = team.group.engine
        self._outcome: list[Any] = []

    def wait(self) -> Any:
        """The result, or the call's error. It may be asked for again."""
        if not self._outcome:
            self._office.wait(Wait("parked", lambda: self._outcome))
        if isinstance(self._outcome[0], BaseException):
            raise self._outcome[0]
        return self._outcome[0]


class Background:
    """Runs calls in order on a thread, which holds the group for as long as it has any. So an
    ordinary collective that follows waits its turn, and the order is the program's."""

    def __init__(self, team: Executor) -> None:
        self._team = team
        self._queue: deque[tuple[Call, Pending]] = deque()
        self._lock = threading.Lock()

    def submit(self, call: Call) -> Pending:
        team, pending = self._team, Pending(self._team)
        group = team.group
        if call.error or not group.engine.threadsafe:
            pending._outcome += team.execute([call])
            return pending
        call.origin, call.device = user_line(), call.device and call.device.pinned()
        with self._lock:
            if self._queue:
                self._queue.append((call, pending))
                return pending
            group.claim()
            self._queue.append((call, pending))
            group.engine.watchdog.hire(1)
        threading.Thread(None, self._work, "collectives-background", daemon=True).start()
        return pending

    def _work(self) -> None:
        group, more = self._team.group, True
        while more:
            call, pending = self._queue[0]
            try:
                with (call.device or CPU).scope():
                    (outcome,) = self._team.attempt([call])
            except Rejected as refusal:
                outcome = refusal.first_cause()
            except BaseException as error:
                outcome = error
            pending._outcome.append(outcome)
            with self._lock:
                self._queue.popleft()
                if not (more := bool(self._queue)):
                    group.engine.watchdog.hire(-1)
                    group.release()
            group.engine.bell.ring()
