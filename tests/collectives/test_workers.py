"""The pool of worker threads."""

import threading

import numpy as np

from collectives.workers import WorkerPool


def test_tasks_run_together_in_the_callers_context_on_threads_that_are_kept():
    pool, barrier, used = WorkerPool("test"), threading.Barrier(3), set()

    def work():
        barrier.wait(10)
        used.add(threading.current_thread())
        return np.geterr()["over"]

    for _ in range(5):
        with np.errstate(over="raise"):
            assert [task.result for task in pool.run(work, work, work)] == ["raise"] * 3
    pool.close(wait=None)
    assert [thread.is_alive() for thread in used - {threading.current_thread()}] == [False] * 2


def test_an_exception_stays_with_its_task():
    pool = WorkerPool("test")
    first, second = pool.run(lambda: 1, lambda: 1 / 0)
    assert (first.result, first.error, type(second.error)) == (1, None, ZeroDivisionError)
    pool.close()
