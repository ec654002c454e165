"""How a process leaves the job: normally, by an uncaught exception, or as a forked child."""

import atexit
import os
import sys
import threading
import time
import traceback
from types import TracebackType
from typing import Any, NoReturn

from collectives import profile
from collectives.errors import CollectiveError, is_ours, summarise
from collectives.progress.engine import ProgressEngine
from collectives.runtime import launchers
from collectives.runtime.bootstrap import ProcessBootstrap
from collectives.runtime.threads import LEFT_EARLY, secondariness

owns_mpi = False  # MPI was started by us, so it is ours to finalise
forked = False

_members: list[tuple[ProgressEngine, ProcessBootstrap | None]] = []
_exit: dict[str, Any] = {"how": "has exited"}
_finalize_key: Any = None
_previous_hook = sys.__excepthook__


def install_hooks() -> None:
    """Starts nothing. The excepthook is installed only under a launcher."""
    global _previous_hook
    atexit.register(_at_exit)
    os.register_at_fork(after_in_child=_disown)
    found = launchers.detect()
    if found and found.size > 1:
        launchers.claim_rank()
        _previous_hook, sys.excepthook = sys.excepthook, _excepthook


def note_exit(status: int, where: str) -> None:
    """For a wrapper that sees SystemExit, which no hook does: what to tell waiting ranks."""
    _exit.update(how=f"has exited, with sys.exit({status}) at {where}", status=status)


def enrol(engine: ProgressEngine, fabric: ProcessBootstrap | None) -> None:
    global _finalize_key
    retire_unused()
    _members.append((engine, fabric))
    if fabric and _finalize_key is None:
        # MPI_Finalize deletes COMM_SELF's attributes first, while MPI still works.
        mpi = launchers.running_mpi()
        _finalize_key = mpi.Comm.Create_keyval(delete_fn=_on_finalize)
        mpi.COMM_SELF.Set_attr(_finalize_key, True)


def retire_unused() -> None:
    """Leave the offices whose communicators are all closed, and free those that all have left."""
    for engine, fabric in list(_members) if profile.timeline is None else ():
        engine.poll()
        if not engine.groups:
            engine.leave("has closed this communicator")
            if fabric is None or fabric.finished():
                _members.remove((engine, fabric))
                if fabric:
                    fabric.close()


def _on_finalize(*_: object) -> None:
    if _members and not forked:
        _leave({"how": "has called MPI.Finalize()"})


def _leave(notice: dict[str, Any]) -> None:
    """Tell the others, then sleep until all have left: MPI_Finalize would keep a core busy, and
    letters may still have to be delivered."""
    members, _members[:] = list(_members), []
    for engine, _ in members:
        engine.prepare_to_leave()
    widest = max((engine for engine, _ in members), key=lambda engine: engine.size, default=None)
    if widest and profile.timeline is not None:
        widest.tell({"timeline": profile.export()}, [0])
    for engine, _ in members:
        engine.leave(**notice, advice=LEFT_EARLY)
    idle_since = time.monotonic()
    while not all(fabric.finished() for _, fabric in members if fabric):
        if sum(engine.poll() for engine, _ in members):
            idle_since = time.monotonic()
        time.sleep(min((time.monotonic() - idle_since) / 16, 0.01))
    for engine, fabric in members:
        engine.close_groups()
        if fabric:
            fabric.close()
    if widest is None or widest.address == 0:
        profile.write(widest.watchdog.timelines if widest else [])
    profile.stop()


def _at_exit() -> None:
    if forked:
        return
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    if error and trace and trace.tb_frame.f_back is None and _job_size() > 1:
        _end_job(error, "")  # the user's own excepthook took the place of ours, and has spoken
    _flush()
    try:
        _leave(_exit)
    except KeyboardInterrupt:
        _abort(130)
    if mpi := launchers.running_mpi():
        if _finalize_key is not None:
            mpi.COMM_SELF.Delete_attr(_finalize_key)
        if owns_mpi:
            mpi.Finalize()


def _disown() -> None:
    """A forked child is no rank. It keeps what is its own, and must not touch what is shared."""
    global forked
    forked = True
    for engine, fabric in _members:
        engine.lock = threading.RLock()  # another thread may have held it
        if fabric:
            engine.shut = True
            for group in engine.groups.values():
                group.gate.open = False
                group.failure = CollectiveError(
                    "This is a forked child of a rank, and can't use the rank's communicator or "
                    "device. Return the value to the rank, and communicate there."
                )
    _members.clear()


def _job_size() -> int:
    if forked:
        return 1
    found, mpi = launchers.detect(), launchers.running_mpi()
    return found.size if found else mpi.COMM_WORLD.size if mpi and _members else 1


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass


def _abort(status: int) -> NoReturn:
    _flush()
    time.sleep(0.05)  # the launcher forwards output more slowly than it kills
    if mpi := launchers.running_mpi():
        mpi.COMM_WORLD.Abort(status)
    launchers.abort_without_mpi(status)
    os._exit(status)


def _wait_for_turn(error: BaseException, rank: int) -> None:
    """Return if this rank is the one to speak. If another has the better cause, or the same kind
    and a lower rank, that one ends the job meanwhile."""
    order = secondariness(error)
    offices = [engine for engine, fabric in _members if fabric]
    if not offices:
        time.sleep(min(rank, 4) * 0.25)
    for engine in offices:
        engine.leave(f"raised {summarise(error)}", claim=[order, rank])
    began = time.monotonic()
    patience = 0.15 + 0.1 * order
    while offices and time.monotonic() - began < patience:
        time.sleep(0.01)
        for engine in offices:
            engine.poll()
            claims = (notice.get("claim") for notice in engine.watchdog.gone.values())
            if any(claim and claim < [order, rank] for claim in claims):
                patience = 3


def _end_job(error: BaseException, report: str | None) -> NoReturn:
    """`report` is the traceback to print, or None to leave that to the user's earlier hook."""
    found = launchers.detect()
    rank = found.rank if found else launchers.running_mpi().COMM_WORLD.rank
    interrupted = isinstance(error, KeyboardInterrupt)
    status = 130 if interrupted else getattr(error, "exit_status", None) or 1
    try:
        _flush()
        if report is None:
            _previous_hook(type(error), error, error.__traceback__)
        _wait_for_turn(error, rank)
        verb = "was interrupted" if interrupted else f"raised {type(error).__name__}"
        sys.stderr.write(f"{report or ''}rank {rank} of {_job_size()} {verb}; ending the job.\n")
    finally:
        _abort(status)


def _report(error: BaseException) -> str:
    """The traceback. For our own errors it stops at the user's line: the rest is only waiting."""
    report = traceback.TracebackException.from_exception(error)
    if isinstance(error, CollectiveError | KeyboardInterrupt):
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        while frames and report.stack and is_ours(frames.pop()):
            report.stack.pop()
    return "".join(report.format())


def _excepthook(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    if _job_size() == 1:
        _previous_hook(kind, error, trace)
        return
    _end_job(error, _report(error) if _previous_hook is sys.__excepthook__ else None)


def give_up(error: Exception) -> NoReturn:
    """End the job from a thread, while the main one is stuck where it can't raise."""
    sys.stderr.write(f"collectives.{type(error).__name__}: {error}\n")
    _flush()
    time.sleep(0.05)
    launchers.abort_without_mpi(1)
    os._exit(1)
