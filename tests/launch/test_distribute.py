"""`--distribute`: scripts that import only numpy give the serial output."""

import sys
import textwrap

import numpy as np
import pytest

from tests.support import ROOT, cli, line_with, run, write_script

pytestmark = pytest.mark.job

PROGRAMS = sorted((ROOT / "tests/programs").glob("*.py"))
ALL_OF_THEM = f"""
import runpy
for path in {list(map(str, PROGRAMS))}:
    print(path)
    runpy.run_path(path, run_name="__main__")
"""


def from_size(count):
    return {"PARALLEL_DEVICE_DISTRIBUTE_FROM": str(count)}


@pytest.mark.deadline(300)
@pytest.mark.parametrize(
    ("devices", "size"), [(("-n", 3), 1), (("-n", 2), 100), (("--components", 3), 40)]
)
def test_serial_programs_run_untouched(tmp_path, devices, size):
    script = write_script(tmp_path, ALL_OF_THEM)
    serial = run([sys.executable, script])
    job = cli("run", *devices, "--distribute", script, environment=from_size(size), seconds=280)
    assert (serial.status, job.status) == (0, 0), job.errors
    assert job.out == serial.out


@pytest.mark.parametrize("devices", [("-n", 3), ("--components", 3)])
def test_the_ranks_act_as_one_script(tmp_path, devices):
    (tmp_path / "helper.py").write_text("from numpy import ones\nmake = lambda: ones(50)\n")
    (library := tmp_path / "venv/site-packages").mkdir(parents=True)
    (library / "installed.py").write_text("import numpy\nmake = lambda: numpy.ones(50)\n")
    script = write_script(
        tmp_path,
        f"""
        import random, sys, tempfile
        import numpy as np
        import numpy.random
        sys.path.append({str(library)!r})
        import helper, installed
        print(type(helper.make()).__name__, type(installed.make()).__name__)
        first, rest = input(), np.loadtxt(sys.stdin)
        print(first, rest.shape, rest.sum())
        fields = {{name: np.full(50, len(name)) for name in "a bb ccc dddd eeeee".split()}}
        print(all(np.ptp(fields[name]) == 0 for name in set(fields)))
        unseeded = random.random(), np.random.Generator(np.random.PCG64()).random()
        unseeded += np.random.rand(), np.random.default_rng().random()
        unseeded += (installed.numpy.random.rand(),)
        print([float(np.ptp(np.ones(50) * number)) for number in unseeded])
        np.save("x", rest)
        np.savez("both.npz", x=rest, small=np.ones(2))
        with open("log.txt", "a") as log:
            np.savetxt(log, rest[:3], "%d")
        with tempfile.TemporaryDirectory() as own:
            rest.tofile(own + "/raw")
            print(np.array_equal(np.fromfile(own + "/raw"), np.load("x.npy")))
        """,
    )
    (numbers := tmp_path / "input").write_text("hello\n" + "\n".join(map(str, range(50_000))))
    command = f'exec "$@" < {numbers}'
    launch = [sys.executable, "-P", "-m", "launch", "run", *devices, "--distribute", script]
    job = run(["sh", "-c", command, "sh", *launch], from_size(10), cwd=tmp_path)
    assert job.out == textwrap.dedent("""\
        DistributedArray ndarray
        hello (50000,) 1249975000.0
        True
        [0.0, 0.0, 0.0, 0.0, 0.0]
        True
        """), job.errors
    assert (tmp_path / "log.txt").read_text() == "0\n1\n2\n"
    assert np.array_equal(np.load(tmp_path / "both.npz")["x"], np.arange(50_000))


def test_check_compares_with_plain_numpy(tmp_path):
    code = """
        import numpy as np
        x = np.linspace(0, 1, 50) ** 2
        print(x.sum(), "on 1 device")
        np.save("x.npy", x)
    """
    script = write_script(tmp_path, code)
    job = cli("check", "--distribute", script, environment=from_size(1), cwd=tmp_path)
    assert job.status == 0 and job.out.startswith("OK: on 3 devices, 2 printed"), job
    script = write_script(tmp_path, code + "    print([x[:2]])  # HERE")
    job = cli("check", "--distribute", script, environment=from_size(1), cwd=tmp_path)
    assert job.status == 1 and f"DIFFERENT at {line_with(script, 'HERE')}" in job.out, job


def test_what_only_real_numpy_objects_can_do(tmp_path):
    script = write_script(
        tmp_path,
        """
        import datetime, fractions, statistics
        import numpy as np
        x = np.linspace(1, 2, 60)
        print([x.sum(), x[3], (x > 0).all() is np.True_], [0] * x.argmax(), statistics.mean(x[:5]))
        print(datetime.timedelta(seconds=x.max()), fractions.Fraction(x.argmax(), 3))
        cells = np.empty(60, object)
        print(cells[0])
        cells[1] = [1]
        cells[1].append(2)
        raw = bytearray(60)
        np.frombuffer(raw, "u1")[:2] = 7
        square = np.asmatrix(x.reshape(6, 10)[:, :6])
        print(cells[1], raw[:3], (square * square).sum().round(6))
        mapped = np.memmap("m.dat", float, "w+", shape=(5000,))
        for _ in range(20):
            mapped += 1
        mapped.flush()
        np.save("m.npy", np.fromfile("m.dat"))
        mapped = np.load("m.npy", mmap_mode="r+")
        mapped *= 2
        mapped.flush()
        print(np.unique(np.load("m.npy")))
        """,
    )
    job = cli("run", "-n", 3, "--distribute", script, environment=from_size(10), cwd=tmp_path)
    assert job.out == run([sys.executable, script], cwd=tmp_path).out != "", job.errors
