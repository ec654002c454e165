"""What `run` does with signals, and with processes that stay."""

import os
import re
import signal
import sys
import time
from contextlib import contextmanager

import pytest

import parallel_device as par
from collectives import procfs
from tests.support import ROOT, run, talking_to, write_script

pytestmark = pytest.mark.job

READY = "\n    par.barrier(); open('ready', 'w').close()\n"


@contextmanager
def started(folder, code, environment=None):
    """`run -n 2`, once its script has made the file `ready`. All its processes must end."""
    command = [sys.executable, "-P", "-m", "launch", "run", "-n", "2", write_script(folder, code)]
    options = {"cwd": folder, "env": {**os.environ, **(environment or {})}}
    with talking_to(command, **options) as job:
        wait_until((folder / "ready").exists)
        family = list(procfs.descendants(job.pid))
        yield job
        wait_until(lambda: not any(map(procfs.is_running, family)))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2"])
def test_each_rank_gets_a_signal_once_and_has_time_to_save(tmp_path, name):
    code = f"""
import signal, time, parallel_device as par
got = []
signal.signal(signal.{name}, lambda *_: got.append(1))
with par.ParallelDevice():{READY}
    while not par.all_reduce(len(got), "max"):
        time.sleep(0.01)
    time.sleep({2.5 if name == "SIGTERM" else 0.2})
    print(len(got))
"""
    with started(tmp_path, code) as job:
        job.send_signal(getattr(signal, name))
        assert (job.communicate(timeout=30)[0], job.returncode) == ("1\n1\n", 0)


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGKILL])
def test_a_signal_that_nobody_handles_leaves_no_orphans(tmp_path, number):
    code = f"import time, parallel_device as par\nwith par.ParallelDevice():{READY}time.sleep(99)"
    with started(tmp_path, code) as job:
        job.send_signal(number)
        assert job.wait(30) in (128 + number, -number)


def test_the_manuals_recipe_for_pre_emption(tmp_path):
    manual = (ROOT / "docs/tools.md").read_text()
    recipe = re.search(r"### Pre-emption.*?```python\n(.*?)```", manual, re.DOTALL)[1]
    code = recipe.replace("range(state", "open('ready', 'w').close() or range(state")
    steps = [0]
    for _ in range(2):
        with started(tmp_path, code.replace("STEPS = 100", "STEPS = 10**9")) as job:
            job.terminate()
            assert job.wait(30) == 0
        (tmp_path / "ready").unlink()
        state = par.ParallelDevice(2).load(tmp_path / "job.ckpt")
        assert state["step"] > steps[-1] and float(state["w"]) == state["step"]
        steps.append(state["step"])


def test_a_launcher_that_outlives_its_ranks_is_ended(tmp_path):
    code = """
        import os, signal, time, collectives
        from collectives import procfs
        from mpi4py import MPI
        comm = collectives.world()
        time.sleep(1)
        MPI.Finalize()
        launcher = [pid for pid in procfs.ancestors() if "mpiexec" in procfs.program_name(pid)]
        os.kill(launcher[0], signal.SIGSTOP)
    """
    job = run([sys.executable, "-P", "-m", "launch", "run", "-n", 2, write_script(tmp_path, code)])
    assert job.status == 0 and 5 < job.seconds < 30, job
