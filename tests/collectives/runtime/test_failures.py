"""Failures in real jobs: each ends soon, with one message that has the rank and the line."""

import os
import signal
import subprocess
import sys
import time

import pytest

import parallel_device as par
from collectives import procfs
from launch import mpiexec
from tests.support import TWO_HOSTS, line_with, mpirun, run, talking_to, write_script

pytestmark = pytest.mark.job

OPENING = """
import os, sys, time, numpy as np, collectives
comm = collectives.world()
last, x = comm.rank == comm.size - 1, np.ones(3)
comm.barrier()
print(time.time(), flush=True)
"""
# The code, and what the message must say. The line marked HERE must be in it too.
FAILURES = {
    "mismatch": (
        "comm.all_reduce(np.ones(300_000 + last))  # HERE",
        "MismatchError",
        "rank 2 passed",
    ),
    "raise": ("if last: {}['key']  # HERE\ncomm.barrier()", "KeyError", "rank 2 of 3"),
    "all raise": ("1 / 0  # HERE", "ZeroDivisionError", "rank 0 of 3"),
    "bad argument": (
        "comm.all_reduce(x, 'add' if last else 'sum')  # HERE",
        "ValueError",
        "rank 2",
    ),
    "exit": ("if last: sys.exit(0)\ncomm.all_reduce(x)  # HERE", "PeerError", "rank 2 has exited"),
    "one batch fewer": (
        "for _ in range(5 - last): comm.all_reduce(x)  # HERE",
        "PeerError",
        "rank 2",
    ),
    "cycle": ("comm.recv((comm.rank + 1) % 3)  # HERE", "DeadlockError", "for rank 2"),
    "inside run": (
        "import parallel_device as par\nd = par.ParallelDevice(2)\n"
        "d.run(lambda i: 1 // 0 if i == 3 else par.barrier(), d.device_ids)  # HERE",
        "ZeroDivisionError",
        "device 3",
    ),
}
WAYS = {"shm": {}, "over-mpi": {"PARALLEL_DEVICE_TRANSPORT": "mpi"}, "two-hosts": TWO_HOSTS}
CASES = [(name, "shm") for name in FAILURES] + [
    (name, way) for way in ("over-mpi", "two-hosts") for name in ("exit", "cycle")
]


@pytest.mark.parametrize(("name", "way"), CASES)
def test_a_failure_ends_the_job_with_one_message(tmp_path, name, way):
    code, *expected = FAILURES[name]
    script = write_script(tmp_path, OPENING + code)
    job = mpirun(3, script, environment=WAYS[way])
    assert job.status and time.time() - float(job.out.split()[0][:13]) < 5
    assert all(text in job.errors for text in expected), job.errors
    assert job.errors.count("Traceback") == 1, job.errors
    path, number = line_with(script, "HERE").split(":")
    assert f"{path}:{number}" in job.errors or f'"{path}", line {number}' in job.errors


@pytest.mark.parametrize("how", ["raise KeyError('early')", "sys.exit(3)"])
def test_a_rank_that_fails_before_world(tmp_path, how):
    code = f"import sys, collectives\nif collectives.runtime.launchers.detect().rank: {how}\n"
    code += "collectives.world().barrier()"
    job = mpirun(2, write_script(tmp_path, code), seconds=20)
    assert job.status and ("sys.exit" in how or ("early" in job.errors and "rank 1" in job.errors))


def test_a_finished_rank_disturbs_nobody_and_waiting_takes_no_core(tmp_path):
    code = """
pair = comm.split(None if last else 0)
if not last:
    time.sleep(2 * (comm.rank == 0))
    before = time.process_time()
    assert pair.all_reduce(1) == 2 and time.process_time() - before < 0.5
else:
    comm.send(x, 0, tag=9)
"""
    job = mpirun(3, write_script(tmp_path, OPENING + code))
    assert job.status == 0 and "tag 9 was never received" in job.errors, job.errors


def test_slow_ranks_under_load_are_no_deadlock(tmp_path):
    code = """
for turn in range(4):
    token = comm.recv(comm.rank - 1) if comm.rank else 0
    end = time.time() + 0.4 * (comm.rank == turn)
    while time.time() < end: pass
    last or comm.send(token + 1, comm.rank + 1)
    assert comm.all_reduce(token, "max") == comm.size - 1
"""
    job = mpirun(8, write_script(tmp_path, OPENING + code))
    assert job.status == 0, job.errors


def test_a_past_wait_on_a_closed_communicator_is_no_deadlock(tmp_path):
    code = """
other = comm.split(0)
time.sleep(0.5 * last)
other.all_reduce(x)
other.close() if last else time.sleep(0.6)
comm.barrier()
"""
    job = mpirun(2, write_script(tmp_path, OPENING + code))
    assert job.status == 0, job.errors


@pytest.mark.parametrize("stop", ["kill", "interrupt"])
def test_a_kill_or_one_ctrl_c_leaves_nothing(tmp_path, stop):
    code = "import os, time, collectives\ncomm = collectives.world()\n"
    code += "print(f'{os.getpid()} ', flush=True)\n"
    code += "[comm.barrier, lambda: comm.recv(2), lambda: time.sleep(60)][comm.rank]()"
    command, environment = mpiexec.command(3, [sys.executable, str(write_script(tmp_path, code))])
    before, pids = set(os.listdir("/dev/shm")), []
    with talking_to(command, env=environment, stderr=subprocess.DEVNULL) as job:
        while len(pids) < 3:
            pids += map(int, job.stdout.readline().split())
        time.sleep(0.3)
        os.kill(pids[0], signal.SIGKILL) if stop == "kill" else job.send_signal(signal.SIGINT)
        assert job.wait(5)
    time.sleep(0.3)
    assert not any(map(procfs.is_running, pids))
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "parallel" in name]


def test_another_mpis_launcher_is_refused(tmp_path):
    other = {"hydra": "OMPI_COMM_WORLD", "openmpi": "PMI"}[mpiexec.library().family]
    job = run(
        [sys.executable, write_script(tmp_path, OPENING)],
        {f"{other}_RANK": "0", f"{other}_SIZE": "2"},
    )
    assert (
        job.status
        and mpiexec.library().name in job.errors
        and "parallel-device run -n 2" in job.errors
    )


def test_living_with_other_code(tmp_path):
    code = """
        import multiprocessing, os, subprocess, sys, threading
        import collectives, parallel_device, numpy as np
        assert threading.active_count() == 1 and "mpi4py.MPI" not in sys.modules

        def size_in_child(_):
            return collectives.world().size

        if __name__ == "__main__":
            comm = collectives.world()
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.map(size_in_child, [0]) == [1]
            if not (child := os.fork()):
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
            failing = [sys.executable, "-c", "import collectives; 1 / 0"]
            assert subprocess.run(failing, capture_output=True).returncode
            from mpi4py import MPI
            from threadpoolctl import threadpool_info
            assert threadpool_info()[0]["num_threads"] == max(1, len(os.sched_getaffinity(0)) // 2)
            request = MPI.COMM_WORLD.irecv()
            comm.send(1, 1 - comm.rank)
            assert comm.recv(1 - comm.rank) == 1 and comm.all_reduce(1) == 2
            MPI.COMM_WORLD.send("mine", 1 - comm.rank)
            assert request.wait() == "mine"
            for _ in range(3):
                other = collectives.from_mpi(MPI.COMM_WORLD)
                assert other.all_reduce(2) == 4
                other.close()
            MPI.Finalize()
            print("done")
    """
    unset = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "")
    job = mpirun(2, write_script(tmp_path, code), environment=unset)
    assert (job.status, job.out.count("done")) == (0, 2), job.errors


def test_the_users_excepthook_still_speaks(tmp_path):
    code = (
        "sys.excepthook = lambda *_: print('my hook', flush=True)\nlast and 1 / 0\ntime.sleep(60)"
    )
    job = mpirun(2, write_script(tmp_path, OPENING + code), seconds=20)
    assert job.status and "my hook" in job.out


def test_without_room_in_shared_memory_mpi_is_used_with_one_warning(tmp_path):
    code = "import os\ndef full(*_): raise OSError(28, 'No space')\nos.posix_fallocate = full\n"
    job = mpirun(
        2,
        write_script(
            tmp_path, code + OPENING + "print(f'{comm.split(0).transport} {comm.all_reduce(2)}')"
        ),
    )
    assert job.out.count("mpi 4") == 2 and job.errors.count("Shared memory is not available") == 1


@pytest.mark.parametrize("turn", range(4))
def test_a_rank_killed_during_a_save_loses_nothing(tmp_path, turn):
    code = f"""
        import os, numpy as np, parallel_device as par
        device, turns, flush = par.ParallelDevice(), iter(range(9)), os.fsync
        par.save({str(tmp_path)!r}, device.shard(np.zeros(4)))
        if device.process_index == 0:
            os.fsync = lambda fd: os.kill(os.getpid(), 9) if next(turns) == {turn} else flush(fd)
        par.save({str(tmp_path)!r}, device.shard(np.ones(4)))
    """
    assert mpirun(2, write_script(tmp_path, code)).status
    device = par.ParallelDevice(2)
    assert device.unshard(device.load(tmp_path)).tolist() == [turn == 3] * 4


def test_a_test_that_fails_on_one_rank_ends_the_run(tmp_path):
    (tmp_path / "test_one.py").write_text(
        "import collectives\ndef test_it():\n    comm = collectives.world()\n"
        "    assert comm.rank == 0\n    comm.barrier()\n"
    )
    job = mpirun(2, "-m", "pytest", "--with-mpi", "-p", "no:cacheprovider", tmp_path, cwd=tmp_path)
    assert job.status
