"""On several ranks the script runs once, and does what it does under `python`."""

import json
import re
import sys

import numpy as np
import pytest

import parallel_device as par
from tests.parallel_device.script.support import ON_DEVICE, OPENING, assert_runs_alike
from tests.support import TWO_HOSTS, cli, line_with, mpirun, run, write_script

pytestmark = pytest.mark.job

EFFECTS = f"""{OPENING}
import os, sys, time
os.mkdir("made"), os.rmdir("made")
with open("log", "a") as log:
    print("once", file=log)
u, steps, began = np.zeros(N), 0, time.monotonic()
while time.monotonic() < began + 0.05:
    u += 1
    steps += 1
print(u.min() == u.max() == steps)
seed = time.time_ns()
x, rng = np.random.default_rng(seed).normal(size=N), np.random.default_rng(seed)
print(np.array_equal(x, np.hstack([rng.normal(size=N // 6) for _ in range(6)])))
print(sys.stdin.read().split(), {{"u": fresh((6, N // 6))}}, end="")
"""


def test_side_effects_happen_once_under_run(tmp_path):
    script = write_script(tmp_path, EFFECTS)
    found = []
    for start in ([], ["-P", "-m", "launch", "run", "-n", 3, "--distribute"]):
        command = ["sh", "-c", 'echo a b | "$@"', "sh", sys.executable, *start, script]
        found.append(run(command, ON_DEVICE, cwd=tmp_path)[:3])
    assert found[1] == found[0] and found[0][1].startswith("True\nTrue\n['a', 'b']")
    assert (tmp_path / "log").read_text() == "once\n" * 2


@pytest.mark.parametrize("hosts", [{}, TWO_HOSTS], ids=["one-host", "two-hosts"])
def test_side_effects_happen_once_under_mpiexec(tmp_path, hosts):
    script = write_script(tmp_path, EFFECTS.replace("sys.stdin.read()", "''"))
    command = ("-m", "launch", "run", "--distribute", script)
    job = mpirun(3, *command, environment=ON_DEVICE | hosts, cwd=tmp_path)
    assert (tmp_path / "log").read_text() == "once\n"
    assert job[:3] == run([sys.executable, script], cwd=tmp_path)[:3]


def test_files_and_elements(tmp_path):
    code = f"""{OPENING}
from pathlib import Path
for order in "CF":
    x = np.zeros((1500, 1500), order=order)
    x += np.arange(1500) * 2 + np.arange(1500)[:, None] ** 2
    np.save(order, x), np.save(Path(order + "-view.npy"), x[::-1])
    y = np.load(order + ".npy")
    print(y.flags.f_contiguous, (x == y).all())
    for k in range(150):
        y[k, 3] = y[-k, k] + 1
    show(y[:200, 3])
"""
    assert_runs_alike(tmp_path, code, ON_DEVICE, flags=("-n", 2))


STEPS = """
    import numpy as np
    u = np.arange(600 * 500.0).reshape(600, 500) % 7
    for step in range(100):
        u[1:-1] = (u[2:] + u[:-2]) * 0.5 + u[1:-1] / (step + 9) - np.sqrt(abs(u[1:-1]))  # FUSED
        u[0], u[:, 0] = 1, np.arange(600)
    print(u[300, 7], u[::100, 2].tolist())  # PROBE
    memoryview(u)  # WHOLE
"""


def test_the_report_says_what_was_fused_and_what_moved(tmp_path):
    script = write_script(tmp_path, STEPS)
    job = cli("run", "-n", 2, "--distribute", "--report", script, environment=ON_DEVICE)
    assert job.out == run([sys.executable, script]).out
    costs, moves = job.errors.split("between the host and the device")
    assert int(re.search(rf"(\d+)% .* {line_with(script, 'FUSED')} ", costs)[1]) > 50
    assert [line.split(maxsplit=3) for line in moves.strip().splitlines()] == [
        [
            "1",
            "2.4",
            line_with(script, "WHOLE"),
            "moved to the host, since other code asked for its memory",
        ],
        [
            "1",
            "0.0",
            line_with(script, "PROBE"),
            "copied to the host, since tolist can't run on pieces",
        ],
    ]


def test_a_repeated_window_walks_no_rule(tmp_path):
    code = """
        import numpy as np
        from parallel_device.script.control.windows import Window
        walks, usual = [], Window._run_ops
        Window._run_ops = lambda *args: walks.append(usual(*args))
        u = np.ones((600, 500))
        for step in range(60):
            u[1:-1] = (u[2:] + u[:-2]) * 0.5 + step
            u[:, 0] = np.arange(600) * step
            print(len(walks))
    """
    job = cli("run", "-n", 2, "--distribute", write_script(tmp_path, code), environment=ON_DEVICE)
    assert job.out.split()[2:] == ["2"] * 58, job


def test_arrays_move_to_the_side_that_suits_their_ops(tmp_path):
    code = """
        import numpy as np
        from parallel_device.script._window import place_of
        u = np.array([0.5] * 400_000)
        for _ in range(2):
            print(bool(place_of(u)))
            for step in range(100):
                u *= np.cos(u) + 0.1
            print(bool(place_of(u)))
            for k in range(2000):
                u[k] = k
    """
    job = cli("run", "-n", 2, "--distribute", write_script(tmp_path, code), environment=ON_DEVICE)
    assert job.out.split() == ["False", "True"] * 2, job


def test_a_script_has_no_peers(tmp_path):
    code = """
        import importlib, numpy as np, collectives, parallel_device as par
        x = np.arange(70_000.0)
        for call in ("par.ParallelDevice()", "collectives.world()", "from mpi4py import MPI",
                     "import mpi4py.MPI", "importlib.import_module('mpi4py.MPI')"):
            try:
                exec(call)
            except RuntimeError as error:
                print("drop the flag" in str(error))
        print(par.function(lambda x: x * 2)(x)[-1], par.grad(lambda x: (x * x).sum())(x)[-1])
        par.save("checkpoint", {"x": x * 2})
    """
    script = write_script(tmp_path, code)
    job = cli("run", "-n", 2, "--distribute", script, environment=ON_DEVICE, cwd=tmp_path)
    assert job.out.split() == ["True"] * 5 + ["139998.0"] * 2, job
    with par.ParallelDevice(1) as device:
        assert device.load(tmp_path / "checkpoint")["x"].tolist() == [*range(0, 140_000, 2)]


def test_check_compares_with_plain_numpy(tmp_path):
    code = """
        import numpy as np
        x = np.linspace(0, 1, 50_000) ** 2
        print(x.sum(), "on 1 device")
        np.save("x.npy", x)
    """
    script = write_script(tmp_path, code)
    job = cli("check", "--distribute", script, environment=ON_DEVICE, cwd=tmp_path)
    assert job.status == 0 and job.out.startswith("OK: on 3 devices, 2 printed"), job
    script = write_script(tmp_path, code + "    print(type(x) is np.ndarray)  # HERE")
    job = cli("check", "--distribute", script, environment=ON_DEVICE, cwd=tmp_path)
    assert job.status == 1 and f"DIFFERENT at {line_with(script, 'HERE')}" in job.out, job


def test_the_profile_has_the_scripts_lines(tmp_path):
    script, profile = write_script(tmp_path, STEPS), tmp_path / "profile.json"
    environment = ON_DEVICE | {"PARALLEL_DEVICE_PROFILE": str(profile)}
    assert cli("run", "-n", 2, "--distribute", script, environment=environment).status == 0
    events = json.loads(profile.read_text())["traceEvents"]
    own = [x for x in events if x.get("args", {}).get("line") == line_with(script, "FUSED")]
    assert np.array_equal(np.unique([x["pid"] for x in own]), [0, 1])
