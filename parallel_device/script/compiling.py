"""Compiles a script's hot loops in the background. Until then, and with no compiler, the driver
interprets them, with the same bits."""

import _thread
import contextlib
import os
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from parallel_device.fusion.graph import Kind
from parallel_device.fusion.library import Building, CompileError
from parallel_device.fusion.loops import FusedLoop, link

EXIT_SECONDS = 0.5  # for which a fork waits for the thread to be gone


class Compiler:
    """A queue of loops, and a thread that runs while there are any. `threading` doesn't know that
    thread, so a script that counts or joins its own doesn't meet it."""

    def __init__(self) -> None:
        self._waiting: deque[FusedLoop] = deque()
        self._running = _thread.allocate_lock()
        self._is_broken = self._has_forked = False
        self._task_id = 0  # the kernel's, of the latest thread

    def request(self, loop: FusedLoop) -> None:
        if self._is_broken:
            return
        self._waiting.append(loop)
        if not self._running.acquire(blocking=False):
            return
        if self._has_forked:  # the script's `os.wait` would take the compiler for its own child
            return self._work()
        try:
            _thread.start_new_thread(self._work_on_thread, ())
        except RuntimeError:  # no thread can be started
            self._running.release()

    def _work_on_thread(self) -> None:
        self._task_id = _thread.get_native_id()
        self._work()

    def _work(self) -> None:
        try:
            with contextlib.suppress(IndexError):
                while True:
                    link([self._waiting.popleft()], Building.IN_SPARE_TIME)
        except CompileError:
            self._is_broken = True
        finally:
            self._running.release()

    def finish(self) -> None:
        """Wait for the loop that is being compiled, which the next run finds in the cache."""
        self._waiting.clear()
        with self._running:
            pass

    def before_fork(self) -> None:
        """End the thread, since Python warns of a fork while the kernel still counts it."""
        self._has_forked = True
        self.finish()
        task, self._task_id = f"/proc/self/task/{self._task_id}", 0
        deadline = time.monotonic() + EXIT_SECONDS
        while os.path.exists(task) and time.monotonic() < deadline:
            os.sched_yield()


COMPILER = Compiler()


def link_or_defer(loop: FusedLoop) -> Callable[[], None] | None:
    """Link a loop whose code is in the cache. Otherwise, if compiling would speed it up, return
    what asks for that."""
    computed = [node.kind for node in loop.graph.nodes if node.is_computed]
    if computed in ([], [Kind.UFUNC], [Kind.CAST]) or not loop.bodies:
        return None
    try:
        link([loop], Building.NEVER)
    except CompileError:
        return partial(COMPILER.request, loop)
    return None
