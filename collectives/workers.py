"""The pool of worker threads, on which large ops, `device.run`, `run_threads`, async collectives
and prefetching all run."""

import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class Task(Generic[T]):
    """One call of a function, made in a copy of its creator's context (np.errstate is there)."""

    __slots__ = ("_context", "_function", "_running", "done", "error", "result")

    result: T

    def __init__(self, function: Callable[[], T]) -> None:
        self._function, self._context = function, contextvars.copy_context()
        self._running = threading.Lock()
        self._running.acquire()
        self.done = False
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            self.result = self._context.run(self._function)
        except BaseException as error:
            self.error = error
        del self._function, self._context  # they hold the call's arrays

    def finish(self) -> None:
        self.done = True
        self._running.release()

    def join(self) -> None:
        """Return once the call has ended. Its exception stays in `error`."""
        if not self.done:
            self._running.acquire()


class WorkerThread(threading.Thread):
    """A thread of a pool. The watchdog knows by this class that it isn't one of the user's."""

    def __init__(self, name: str, idle: "deque[WorkerThread]") -> None:
        super().__init__(name=name, daemon=True)
        self.inbox: SimpleQueue[Task | None] = SimpleQueue()
        self._idle = idle

    def run(self) -> None:
        while (task := self.inbox.get()) is not None:
            task.run()
            self._idle.append(self)  # first, so that the caller's next task finds this thread
            task.finish()
            del task


class WorkerPool:
    """Threads that are started when they are first needed, and kept until `close`.

    A task never queues behind another, so tasks may wait for each other.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._threads: list[WorkerThread] = []
        self._idle: deque[WorkerThread] = deque()

    def _take_thread(self) -> WorkerThread:
        try:
            return self._idle.pop()
        except IndexError:
            thread = WorkerThread(f"{self._name}-{len(self._threads)}", self._idle)
            self._threads.append(thread)
            thread.start()
            return thread

    def start(self, functions: Iterable[Callable[[], T]]) -> list[Task[T]]:
        """Call each function on a thread of its own. If a thread can't be had, none is called."""
        if self._pid != os.getpid():  # a forked child has none of its parent's threads
            self._reset()
        tasks, threads = [Task(function) for function in functions], []
        try:
            for _ in tasks:
                threads.append(self._take_thread())
        except BaseException:
            self._idle.extend(threads)
            raise
        for thread, task in zip(threads, tasks):
            thread.inbox.put(task)
        return tasks

    def run(self, first: Callable[[], T], *others: Callable[[], T]) -> list[Task[T]]:
        """Call `first` on this thread and the others beside it, and return once all have ended."""
        tasks = [Task(first), *self.start(others)]
        try:
            tasks[0].run()
            tasks[0].finish()
            for task in tasks:
                task.join()
        except BaseException:  # Ctrl-C: the others may still be writing into the caller's arrays
            for task in tasks[1:]:
                task.join()
            raise
        return tasks

    def close(self, wait: float | None = 0) -> None:
        """End each thread after its task, waiting up to `wait` seconds for it (None: for ever)."""
        threads = self._threads
        self._reset()
        for thread in threads:
            thread.inbox.put(None)
        for thread in threads if wait != 0 else ():
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(wait)
