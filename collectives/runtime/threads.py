"""`run_threads`: ranks that are threads of this process."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from collectives import profile, settings
from collectives.arrays import blas
from collectives.communicator import Communicator
from collectives.core.arguments import integer
from collectives.core.executor import Executor
from collectives.errors import first_cause
from collectives.progress.control import LEFT_EARLY
from collectives.runtime import launchers
from collectives.runtime.bootstrap import ThreadBootstrap
from collectives.source import summarise
from collectives.workers import WorkerPool

T = TypeVar("T")


def run_threads(n: int, fn: Callable[[Communicator], T], timeout: float | None = None) -> list[T]:
    """Call `fn(comm)` on `n` threads, one for each rank, and return the results in rank order.

    If a call raises, the ranks that wait for it are released, and its exception comes out here.
    """
    if integer(n, "n") < 1:
        raise ValueError(f"n must be at least 1, not {n}.")
    settings.validate()
    profile.start(launchers.world_rank())
    seconds = settings.timeout() if timeout is None else settings.seconds(timeout)
    bootstraps = ThreadBootstrap.for_job(n)
    context, outsiders = bootstraps[0].process.engine.new_context(), set(threading.enumerate())
    failures: list[tuple[int, BaseException]] = []

    def work(rank: int) -> T:
        process = bootstraps[rank].process
        process.engine.threads.main = threading.current_thread()
        process.engine.threads.outsiders = outsiders
        try:
            result = fn(Communicator(Executor(bootstraps[rank], context, range(n), seconds)))
            process.finish_async_calls()
            process.leave("has returned", LEFT_EARLY)
        except BaseException as error:
            failures.append((rank, error))
            process.leave(f"raised {summarise(error)}")
            raise
        return result

    pool = WorkerPool("collectives-rank")
    try:
        with blas.Sharing(n):
            tasks = pool.start(partial(work, rank) for rank in range(n))
            for task in tasks:
                task.join()
    except BaseException as error:  # Ctrl-C: the ranks raise at their next call or wait
        pool.close()
        for bootstrap in bootstraps:
            for group in list(bootstrap.process.groups.values()):
                group.fail(error)
        raise
    pool.close(wait=None)
    for bootstrap in bootstraps:
        bootstrap.process.close_groups(quietly=bool(failures))
    if failures:
        rank, cause = first_cause(failures)
        cause.add_note(f"Raised on rank {rank} of {n}.")
        raise cause
    return [task.result for task in tasks]
