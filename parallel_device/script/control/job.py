"""Starts and ends a script's job, and refuses what a script with no peers can't do."""

import _thread
import atexit
import builtins
import contextlib
import contextvars
import importlib
import math
import os
import signal
import sys
from collections.abc import Callable
from functools import wraps
from typing import NoReturn

import numpy as np

import collectives
from collectives.backend import blas, end_as_controller, reserve_world, settings
from parallel_device.core.types import Args
from parallel_device.fusion import _driver
from parallel_device.script import _window, hooks, modules
from parallel_device.script.control import file_rules
from parallel_device.script.control.calls import Pending
from parallel_device.script.control.controller import Controller
from parallel_device.script.control.operations import OPERATORS
from parallel_device.script.control.ranks import Rank

NO_PEERS = (
    "Under `--distribute` on several ranks the script runs once, and the other ranks serve it, so "
    "it can't use {}. To run it on every rank, drop the flag, and enter "
    "`with par.ParallelDevice(distribute=True):`."
)


def serve() -> None:
    """Be a worker until the script ends. Signals are for the script."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    contextvars.Context().run(lambda: Rank(collectives.world()).serve())


class Desk:
    """Answers the C code's questions, on the controller's thread."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._errstate: object = None  # NumPy's own object, which is quicker to compare
        self._modes = controller.errstate

    def serve(self) -> NoReturn:
        _driver.pool_enter()
        _window.serve(self._answer)

    def _answer(
        self, method: str, line: str, context: contextvars.Context, released: list[int], args: Args
    ) -> object:
        """Calls a controller's method. `context` has the script's errstate and print options."""
        controller = self._controller
        controller.line = line
        controller.released += released
        if (errstate := context.get(hooks.ERRSTATE)) is not self._errstate:
            self._errstate, self._modes = errstate, context.run(np.geterr)
        controller.errstate = self._modes
        if method == "call":
            return Pending(controller, context, *args).answer()
        return getattr(controller, method)(*args)


def _refuse_mpi4py(_: object, name: object) -> None:
    if isinstance(name, str) and name.partition(".")[0] == "mpi4py":
        if modules.classify(sys._getframe(1).f_globals) is modules.Caller.SCRIPT:
            raise RuntimeError(NO_PEERS.format("mpi4py"))


def _have_no_peers() -> None:
    reserve_world(NO_PEERS.format("collectives.world() or ParallelDevice()"))
    for owner, name in ((builtins, "__import__"), (importlib, "import_module")):
        hook = _window.hook(getattr(owner, name), hooks.Mode.FOLLOWED, _refuse_mpi4py)
        setattr(owner, name, hook)


def _bring_what_fits(why: str) -> None:
    for root in sorted(_window.device_roots(), key=lambda root: root.nbytes):
        with contextlib.suppress(MemoryError):
            _window.bring(root, why)


class Ending:
    """Ends the job in good order, once, and never from a forked child."""

    def __init__(self, say_goodbye: Callable[[], None]) -> None:
        self._process: int | None = os.getpid()
        self._say_goodbye, self._leave = say_goodbye, end_as_controller()

    def before_fork(self) -> None:
        if os.getpid() == self._process:
            _bring_what_fits("a forked child has no workers")

    def at_exit(self) -> None:
        if os.getpid() != self._process:
            return
        self._process = None
        try:
            if hooks.HAS_FINALIZER.is_set():
                _bring_what_fits("a finalizer may run after the workers have gone")
        finally:
            _window.ask("dismiss", ())
            _window.detach()
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            _window.exit_with(128 + signal.SIGINT)  # or the launcher would report a crash
        self._say_goodbye()

    def before(self, leave_at_once: Callable[[int], NoReturn]) -> Callable[[int], NoReturn]:
        """Returns `os._exit` wrapped to end the job first, since it calls no exit handler."""

        @wraps(leave_at_once)
        def end_and_leave(status: int) -> NoReturn:
            self.at_exit()
            self._leave()
            leave_at_once(status)

        return end_and_leave


def control(reports: bool, say_goodbye: Callable[[], None]) -> None:
    """Join the job as its controller, and hook NumPy. An orderly end calls `say_goodbye`."""
    rank = Rank(collectives.world())
    ending = Ending(say_goodbye)
    blas.reclaim_host()
    _window.attach(
        large_from=rank.holdings.large_from,
        starts_from=rank.holdings.starts_from,
        gain=rank.gain,
        bytes=math.inf if rank.device.gpus else sum(share.bytes for share in rank.shares),
        operators=OPERATORS,
    )
    report = hooks.install(settings.threads_alone(), reports, file_rules.RULES, rank.device)
    _thread.start_new_thread(Desk(Controller(rank, report)).serve, ())
    hooks.start(settings.distribute_from())
    os.register_at_fork(before=ending.before_fork)
    atexit.register(ending.at_exit)
    if rank.comm.size > 1:
        _have_no_peers()
        os._exit = ending.before(os._exit)  # type: ignore[assignment]
