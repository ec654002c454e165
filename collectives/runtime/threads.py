"""`run_threads`: ranks that are threads of this process."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from collectives import profile, settings
from collectives.arrays import blas
from collectives.communicator import Communicator
from collectives.core.call import integer
from collectives.errors import CollectiveError, MismatchError, PeerError, summarise
from collectives.progress.channels import LocalChannel
from collectives.progress.engine import ProgressEngine
from collectives.progress.group import ProcessGroup
from collectives.transports.threads import ThreadBootstrap

T = TypeVar("T")

LEFT_EARLY = "Every rank must make the same calls; did it have fewer batches, or return early?"


def secondariness(error: BaseException) -> int:
    """How likely an error is only the echo of another rank's: 0 for a rank's own."""
    if isinstance(error, PeerError):
        return 3
    return 1 if isinstance(error, MismatchError) else 2 * isinstance(error, CollectiveError)


def first_cause(failures: Sequence[tuple[int, BaseException]]) -> tuple[int, BaseException]:
    """Of (rank, error) in the order in which they were raised, the one to show."""
    return min(failures, key=lambda failure: secondariness(failure[1]))


def run_threads(n: int, fn: Callable[[Communicator], T], timeout: float | None = None) -> list[T]:
    """Call `fn(comm)` on `n` threads, one for each rank, and return the results in rank order.

    If a call raises, the ranks that wait for it are released, and its exception comes out here.
    """
    if integer(n, "n") < 1:
        raise ValueError(f"n must be at least 1, not {n}.")
    settings.validate()
    profile.start()
    seconds = settings.timeout() if timeout is None else settings.seconds(timeout)
    links: dict[int, LocalChannel] = {}
    offices = [ProgressEngine(rank, n, LocalChannel(rank, links)) for rank in range(n)]
    fabric, context = ThreadBootstrap([engine.bell for engine in offices]), offices[0].new_context()
    results: list[Any] = [None] * n
    failures: list[tuple[int, BaseException]] = []

    def work(engine: ProgressEngine) -> None:
        try:
            comm = Communicator(ProcessGroup(engine, fabric, context, range(n), seconds))
            results[engine.address] = fn(comm)
            engine.prepare_to_leave()
            engine.leave("has returned", advice=LEFT_EARLY)
        except BaseException as error:
            failures.append((engine.address, error))
            engine.leave(f"raised {summarise(error)}")

    bystanders = set(threading.enumerate())
    threads = []
    for engine in offices:
        run, name = contextvars.copy_context().run, f"collectives-rank-{engine.address}"
        threads.append(threading.Thread(None, run, name, (work, engine), daemon=True))
        engine.watchdog.home, engine.watchdog.bystanders = threads[-1], bystanders
    try:
        with blas.Sharing(n):
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    except BaseException as error:  # Ctrl-C: the ranks raise at their next call or wait
        for engine in offices:
            for group in list(engine.groups.values()):
                group.fail(error)
        raise
    for engine in offices:
        engine.close_groups(quietly=bool(failures))
    if failures:
        rank, cause = first_cause(failures)
        cause.add_note(f"Raised on rank {rank} of {n}.")
        raise cause
    return results
