"""How a script on several ranks fails, waits and ends."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from collectives import procfs
from tests.parallel_device.script.support import (
    ON_DEVICE,
    OPENING,
    assert_runs_alike,
    without_open_mpis_words,
)
from tests.support import ROOT, cli, talking_to, write_script

pytestmark = pytest.mark.job


@pytest.mark.parametrize(
    ("line", "status"),
    [("y + np.ones(3)", 1), ("raise SystemExit(3)", 3), ("import os; os._exit(4)", 4)],
)
def test_it_ends_as_under_python(tmp_path, line, status):
    code = f"""{OPENING}
import atexit
y = np.ones(N) / 0
atexit.register(lambda: print(y.min()))
{line}
"""
    assert_runs_alike(tmp_path, code, ON_DEVICE, status=status, flags=("-n", 2))


def test_a_workers_exception_is_raised_once_at_its_line(tmp_path):
    """The arrays are too large for NumPy to make the call again."""
    code = """
        import traceback, numpy as np
        x = np.ones(9_000_000, int)
        x[-1] = -1
        for call in (lambda: 2 ** x, lambda: np.ones(3)[x * 2 - 2], lambda: 1 / (x + 1)):
            try:
                with np.errstate(all="raise"):
                    call()
            except Exception:
                traceback.print_exc()
        print(x.sum())
    """
    job = assert_runs_alike(tmp_path, code, ON_DEVICE, flags=("-n", 3))
    assert job.errors.count("Traceback") == 3


@contextmanager
def running(folder, code):
    """The job, once its script has printed its process id; and each rank's."""
    script = write_script(folder, f"import os, numpy as np\nu = np.zeros(2_000_000)\n{code}")
    command = [sys.executable, "-m", "launch", "run", "-n", "3", "--distribute", script]
    pipes = dict.fromkeys(("stdin", "stderr"), subprocess.PIPE)
    with talking_to(command, cwd=ROOT, env=os.environ | ON_DEVICE, **pipes) as job:
        ranks = {0: int(job.stdout.readline())}
        for pid in procfs.descendants(job.pid):
            for rank in (1, 2):
                words = {f"PMI_RANK={rank}", f"PMIX_RANK={rank}"}
                if words & set(procfs.read(pid, "environ").split("\0")):
                    ranks[rank] = pid
        yield job, ranks


def test_ctrl_c_is_a_keyboard_interrupt_between_steps(tmp_path):
    code = """
print(os.getpid(), flush=True)
for _ in range(5):
    try:
        print(flush=True)
        while True:
            u += 1
    except KeyboardInterrupt:
        assert u.min() == u.max()
print(flush=True)
while True:
    u += 1
"""
    with running(tmp_path, code) as (job, _):
        for _ in job.stdout:
            time.sleep(0.02)
            job.send_signal(signal.SIGINT)
        errors = without_open_mpis_words(job.stderr.read())
        assert job.wait() == 130 and errors.endswith("\nKeyboardInterrupt\n"), errors
        assert errors.count("Traceback") == 1 and "parallel_device" not in errors


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("work", ["input()", "while True: u += 1"])
def test_a_killed_rank_ends_the_job_and_is_named(tmp_path, rank, work):
    with running(tmp_path, f"print(os.getpid(), flush=True)\n{work}") as (job, ranks):
        os.kill(ranks[rank], signal.SIGKILL)
        assert job.wait(5) != 0 and f"rank {rank} " in job.stderr.read()
        assert not any(map(procfs.is_running, ranks.values()))


def cpu_seconds(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def test_a_script_that_waits_meets_no_deadline_and_its_workers_sleep(tmp_path, monkeypatch):
    monkeypatch.setenv("PARALLEL_DEVICE_TIMEOUT", "2")
    with running(tmp_path, "print(os.getpid(), flush=True)\ninput()\nprint((u + 1).sum())") as (
        job,
        ranks,
    ):
        time.sleep(1.5)
        before = [cpu_seconds(ranks[rank]) for rank in (1, 2)]
        time.sleep(3)
        assert all(cpu_seconds(ranks[rank]) - was < 0.03 for rank, was in enumerate(before, 1))
        assert job.communicate("\n") == ("2000000.0\n", "") and job.returncode == 0


def test_a_forked_child_has_the_arrays(tmp_path):
    code = """
        import multiprocessing, numpy as np
        u = np.arange(100_000) * 2
        def work(k):
            return int((u + np.ones(100_000, int))[k])
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(work, [5, -1]))
        print((np.arange(100_000) + u).sum())
    """
    job = cli("run", "-n", 2, "--distribute", write_script(tmp_path, code), environment=ON_DEVICE)
    assert job[:3] == (0, "[11, 199999]\n14999850000\n", "")
