"""Collectives for a team whose local ranks each run on a thread of their own."""

import copy
import sys
import threading
from typing import Any

from collectives.arrays.devices import CPU, entered
from collectives.core.call import Call
from collectives.core.executor import Executor, Rejected
from collectives.errors import CollectiveError
from collectives.progress.watchdog import Wait


class LocalRendezvous:
    """Each rank brings its call, and the last to come makes the collective for all."""

    def __init__(self, team: Executor) -> None:
        self._team = team
        self._lock = threading.Lock()
        self._calls: dict[int, Call] = {}
        self._absent = list(team.ranks)
        self._outcomes: list[Any] = []

    def execute(self, rank: int, call: Call) -> Any:
        team = self._team
        team.group.require_usable()
        call.origin = call.origin or sys._getframe(1)
        call.device = call.device and call.device.pinned()
        with self._lock:
            calls, absent, outcomes = self._calls, self._absent, self._outcomes
            calls[rank] = call
            absent.remove(rank)
            if last := not absent:
                self._calls, self._absent, self._outcomes = {}, list(team.ranks), []
        engine = team.group.engine
        if last:
            outcomes += self._make([calls[rank] for rank in team.ranks])
            engine.bell.ring()
        else:
            wait = Wait("meeting", lambda: not absent, team.group, [rank], call.header.name)
            wait.awaited, wait.origin = absent, call.origin
            if call.header.kind == "finish":  # the others may take as long as they need
                wait.patient = True
            engine.wait(wait)
            engine.wait(Wait("parked", lambda: outcomes))
        outcome = outcomes[rank - team.ranks.start]
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _make(self, calls: list[Call]) -> list[Any]:
        group = self._team.group
        try:
            group.claim()
            try:
                with entered(call.device or CPU for call in calls):
                    return self._team.attempt(calls)
            finally:
                group.release()
        except Rejected as refusal:
            return list(refusal.errors)
        except BaseException as error:
            shareable = isinstance(error, CollectiveError)
            return [copy.copy(error) if shareable else error for _ in calls]
