"""A thread for each component but the first, for ops that are large enough to need them."""

import contextvars
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

Outcome = tuple[Any, BaseException | None]


def attempt(job: Callable[[int], Any], index: int) -> Outcome:
    try:
        return job(index), None
    except BaseException as error:
        return None, error


def _serve(inbox: SimpleQueue[Any], index: int) -> None:
    while (order := inbox.get()) is not None:
        context, job, outbox = order
        outbox.put((index, context.run(attempt, job, index)))
        del order, context, job, outbox  # they hold the op's arrays


class Workers:
    def __init__(self, count: int) -> None:
        self._count = count
        self._busy = threading.Lock()
        self._inboxes: list[SimpleQueue[Any]] = []
        self._threads: list[threading.Thread] = []
        self._pid = 0

    def run(self, job: Callable[[int], Any]) -> list[Outcome]:
        """`job(index)` for every component, each in the caller's context (np.errstate is there)."""
        if not self._busy.acquire(blocking=False):
            return [attempt(job, index) for index in range(self._count)]
        try:
            if self._pid != os.getpid():  # the first time, or in a forked child
                self._start()
            outbox: SimpleQueue[tuple[int, Outcome]] = SimpleQueue()
            for inbox in self._inboxes:
                inbox.put((contextvars.copy_context(), job, outbox))
            outcomes = {0: attempt(job, 0)}
            outcomes.update(outbox.get() for _ in self._inboxes)
            return [outcomes[index] for index in range(self._count)]
        finally:
            self._busy.release()

    def _start(self) -> None:
        self._pid = os.getpid()
        self._inboxes = [SimpleQueue() for _ in range(1, self._count)]
        self._threads = [
            threading.Thread(None, _serve, f"parallel-device-{i}", (inbox, i), daemon=True)
            for i, inbox in enumerate(self._inboxes, 1)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self, wait: bool = False) -> None:
        for inbox in self._inboxes:
            inbox.put(None)
        for thread in self._threads if wait else ():
            thread.join()
        self._inboxes, self._threads, self._pid = [], [], 0
