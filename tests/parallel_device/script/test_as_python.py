"""The script does what it does under `python`."""

import signal
import sys
import time

import pytest

from tests.parallel_device.script.support import (
    EVERY_ARRAY,
    ON_DEVICE,
    OPENING,
    assert_runs_alike,
    assert_snippets_run_alike,
)
from tests.support import ROOT, cli, line_with, run, talking_to, write_script

pytestmark = pytest.mark.job

ARRAYS = {
    "it passes for an array": """
        import copy, pickle, sys, weakref
        x = fresh((6, N // 6))
        print(isinstance(x, np.ndarray), type(x) == np.ndarray, type(x), repr(x), {"x": x[0]})
        print(x.flags, x.T.flags, x.base, x[1:].base is x, x[0, :3].base is x, x.nbytes, len(x))
        print(np.asarray(x) is x, np.add(x, 1, out=x) is x, np.sqrt(x * x, out=(x,)) is x)
        print(type(x[0, :3]) is np.ndarray, type(x.sum()), type(x[x > 4.24]) is np.ndarray)
        show(*(pickle.loads(pickle.dumps(x * 2, protocol)) for protocol in (2, 5)))
        show(copy.deepcopy(x))
        print(pickle.dumps(x + 1) == pickle.dumps(np.frombuffer(bytes(x + 1)).reshape(x.shape)))
        print(sys.getsizeof(x), f"{x}", 3 in x, [row[0] for row in x], dir(x) == dir(np.ndarray))
        reference = weakref.ref(y := x * 2)
        z = y + 1
        del y
        print(reference(), z[0, 0])
    """,
    "attributes that are set": """
        x, y = fresh() * 2, fresh() * 3
        x.shape = (2, -1)
        x += 1
        view = y[1:]
        view.flags.writeable = False
        try:
            view += 1
        except ValueError as error:
            print(error)
        y.dtype = np.int64
        z = fresh(dtype=complex)
        z.imag = x.ravel() * 2
        grown = np.ones(N) * 2
        grown.resize(N + 5, refcheck=sys.version_info < (3, 14))
        show(x, y + 1, z, grown)
    """,
    "lent memory": """
        import ctypes
        x = fresh()
        buffer, small, other = memoryview(x), x[:3], np.from_dlpack(x)
        y = x + 1
        other = other if other.flags.writeable else np.asarray(x)
        buffer[0], small[1], other[2] = 7, 8, 9
        x *= 2
        print(buffer[0], small, other[:3], y[:3])
        del buffer, small, other
        for address in (lambda x: x.ctypes.data, lambda x: x[:2].__array_interface__["data"][0]):
            first = ctypes.c_double.from_address(address(x := fresh()))
            x += 1
            seen, y = first.value, x * 2
            first.value = 5
            print(seen, x[0], y[0])
        mapped = np.memmap("mapped", float, "w+", shape=N)
        np.asarray(mapped)[:] = fresh() * 2
        show(np.fromfile("mapped"))
    """,
    "a library's first look": """
        library = {"__file__": "/site-packages/library.py", "np": np}
        looks = ["isinstance(x, np.ndarray)", "isinstance(x, (list, np.ndarray))"]
        for look in [*looks, "x.__class__ is np.ndarray", "x.flags.owndata"]:
            look = eval(f"lambda x: {look}", library)
            for x in (root := fresh() * 2, (fresh() * 2)[1:]):
                print(look(x), type(x) is np.ndarray, x.base is None, root[1:].base is root)
    """,
    "records": """
        x = np.zeros(N, [("id", "i4"), ("u", "f4"), ("v", "f8", 2)])
        x["u"] = fresh()
        x["v"][:, 1] += x["u"] * 2
        record = x[1:][3]
        x["id"] += 5
        y = x["id"] * 2
        record["id"] = 9
        print(record, x.dtype, np.concatenate([x, x]).dtype, y[4])
        show(x, np.sort(x, order="u"))
    """,
    "operands with rules of their own": """
        class Field(np.ndarray):
            pass
        class Own:
            __array_ufunc__ = None
            def __radd__(self, other):
                return type(other) is np.ndarray
        masked = np.ma.masked_less(fresh(), 0)
        print((fresh() * masked).count(), (masked + fresh()).count())
        print(np.add(fresh(), masked).count())
        field = (x := fresh()).view(Field)
        x += 1
        field[0] = 5
        print(type(x * field), x[0], field[1], fresh() + Own())
    """,
    "a class that wraps an array": """
        class Wrapper:
            def __init__(self):
                self.values = fresh() * 2
            def __array__(self, dtype=None, copy=None):
                return self.values
        show(np.sqrt(abs(np.asarray(Wrapper()))), fresh() + Wrapper(), np.mean(Wrapper()))
    """,
    "generators": """
        rng, x = np.random.default_rng(1), fresh((N // 2, 2))
        shuffle = rng.shuffle
        shuffle(x), np.random.RandomState(1).shuffle(x), np.random.seed(3), np.random.shuffle(x)
        rng.random(out=(y := fresh() * 2))
        show(x, y, rng.permutation(x * 2), np.random.randn(N) * 2, rng.choice(fresh(), 5))
    """,
    "large results of small arrays": """
        x = np.linspace(0, 1, 300)
        distances = x[:, None] - x
        x += 1
        labels = np.arange(N) % 300
        show(distances * 2, x[labels] + 1, np.add.outer(x, x), *np.meshgrid(x, x))
        show(np.mgrid[:200, :300] * 2, np.r_[x, fresh()] + 1)
    """,
    "iterators that write": """
        x = fresh() * 2
        for block in np.nditer(x, ["external_loop"], ["readwrite"]):
            block[...] += 1
        x.flat[::2] = 3
        show(x)
    """,
    "temporaries keep NumPy's layout": """
        x, y = fresh((300, 400)), fresh((400, 300))
        for z in (x.T * 2 + y, y + x.T * 2, (x.T * 2) ** 2 - y):
            print(z.strides, z.sum())
    """,
    "threads": """
        from concurrent.futures import ThreadPoolExecutor
        x, rows = fresh(), np.zeros((8, N))
        def work(k):
            for step in range(20):
                rows[k] += np.exp(x * k / 9)
            return (rows[k] * x).max()
        with ThreadPoolExecutor(4) as pool:
            print(list(pool.map(work, range(8))))
    """,
    "threads that reduce": """
        def total(k):
            return [(np.full(N + 16 * step, k + 0.5) * 2).sum() for step in range(40)]
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(4) as pool:
            print(list(pool.map(total, range(4))))
        sys.setswitchinterval(5e-3)
    """,
    "loans that hold no handle": """
        def lending(kept):
            x = fresh()
            kept += [x[:3], weakref.ref(x)]
            return x
        y = lending(kept := []) + np.frombuffer(bytes(fresh()))
        print(kept[0], kept[1]()[0])
        class Eager(np.ndarray):
            def __array_finalize__(self, source):
                self.first = float(source[0])
        other = np.ndarray(N, float, buffer=(x := fresh()))
        x += 1
        y += 5
        print(other[0], y.view(Eager).first, np.atleast_1d(x, y)[1] is y, y.view(type(y))[0])
    """,
    "a signal's exception": """
        import signal
        def ring(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, ring)
        for _ in range(20):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                while True:
                    (x * 2).sum()
            except TimeoutError:
                pass
    """,
    "arguments that NumPy refuses": """
        x = fresh((6, N // 6))
        for call in ("x.sum(range(2))", "x.argmax(True)", "np.roll(x, 1, 0.0)", "x.max((0, 0))"):
            try:
                show(eval(call))
            except (TypeError, ValueError) as error:
                print(error)
    """,
    "forks": """
        import os, sys
        x = fresh((1000, 1000))
        x += np.exp(x).sum()
        x *= 2
        sys.stdout.flush()
        if not (child := os.fork()):
            print(np.exp(x / 1e9).sum(), flush=True)
            os._exit(0)
        print(os.wait() == (child, 0), (x * x).max())
    """,
    "warnings": """
        import sys, warnings
        x = fresh()
        for _ in range(2):
            y = np.log(x) + 1 / (x * 0)
            np.sqrt(x)
        sys.stderr.write("after them")
        np.sum(np.full(N, 1e308) * 1), np.var(x * 1e200), (x * 1e300).astype("f4")
        import contextlib
        with contextlib.redirect_stderr(sys.stdout):
            y = x / 0
        y = x / 0
        with warnings.catch_warnings(record=True) as caught:
            y = x * 1e308
            print([str(each.message) for each in caught])
        with np.errstate(divide="ignore"):
            y = x / 0
        for strict in (np.errstate(all="raise"), warnings.catch_warnings(action="error")):
            with strict:
                try:
                    x /= 0
                except (FloatingPointError, RuntimeWarning) as error:
                    print(repr(error), x[0])
                x = fresh()
    """,
    "a pending array's elements": """
        print([*getattr(np, "unstack", list)(fresh() * 2)][-1])
    """,
    "deep recursion": """
        def down(x):
            try:
                return down(x)
            except RecursionError:
                return x.astype("i2") % 7 + 1
        show(down(fresh()))
    """,
    "par": """
        import parallel_device as par
        weights, x = fresh() * 2, fresh() + 1
        step = par.function(lambda x: x * weights)
        for _ in range(3):
            weights += 1
            show(step(x * 2), par.grad(lambda x: (x * weights).sum())(x + 1))
    """,
}


@pytest.mark.parametrize("environment", [{}, EVERY_ARRAY], ids=["large", "every array"])
def test_arrays(tmp_path, environment):
    snippets = dict(ARRAYS)
    if environment:  # then small arrays are handles too
        snippets["it passes for an array"] = ARRAYS["it passes for an array"].replace(
            " is np.", " == np."
        )
    assert_snippets_run_alike(tmp_path, snippets, environment)


def test_arrays_on_ranks(tmp_path):
    assert_snippets_run_alike(tmp_path, ARRAYS, ON_DEVICE, ("-n", 2))


@pytest.mark.parametrize(
    ("flags", "size"), [((), 1), (("-n", 3), 1), (("-n", 2), 100), (("--components", 3), 40)]
)
def test_serial_programs(tmp_path, flags, size):
    paths = sorted(map(str, (ROOT / "tests/programs").glob("*.py")))
    code = f"import runpy\nfor path in {paths}: runpy.run_path(path, run_name='__main__')"
    environment = ON_DEVICE | {"PARALLEL_DEVICE_DISTRIBUTE_FROM": str(size)}
    assert assert_runs_alike(tmp_path, code, environment, flags=flags).out


SURROUNDINGS = """
import os, subprocess, sys, threading, traceback
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import signal
import numpy as np
import launch, threadpoolctl, tempfile
print(__file__, __name__, sys.argv, sys.path, len(traceback.extract_stack()), sorted(globals()))
print(launch.NAME, tempfile.NAME, [pool["num_threads"] for pool in threadpoolctl.threadpool_info()])
print(sorted(subprocess.check_output(["env"], text=True).splitlines()), threading.enumerate()[1:])
print(hasattr(sys, "was_customised"), [name for name in sys.modules if "mpi4py" in name])
print("collectives.communicator" in sys.modules)  # which would double the time to start
"""


@pytest.mark.parametrize("arguments", [("script.py", "-n", "a b"), ("-m", "script", "--help")])
def test_its_surroundings(tmp_path, arguments):
    for name in ("launch", "tempfile"):
        (tmp_path / f"{name}.py").write_text(f"NAME = 'its own {name}'")
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.was_customised = True")
    job = assert_runs_alike(tmp_path, SURROUNDINGS, {"PYTHONPATH": str(site)}, arguments)
    assert "its own launch its own tempfile [1]" in job.out and "True []" in job.out


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("y + np.ones(3)", 1),
        ("np.roll(y, 1, axis=3)", 1),
        ("y.astype(int).__iadd__(0.5)", 1),
        ("np.ones((10**7, 1)) * np.ones(10**7)", 1),
        ("simplefilter('error'); y = fresh() / 0", 1),
        ("raise SystemExit(3)", 3),
        ("import os; os.abort()", -signal.SIGABRT),
    ],
)
def test_how_it_ends(tmp_path, line, status):
    code = f"""from warnings import simplefilter
{OPENING}
out = np.asarray(np.memmap("out", float, "w+", shape=N))
out[:] = fresh() * 2
y = fresh() / 0
{line}
"""
    assert "divide by zero" in assert_runs_alike(tmp_path, code, status=status).errors


def test_ctrl_c_leaves_whole_steps(tmp_path):
    code = """
        import numpy as np
        u = np.zeros(2_000_000)
        for _ in range(20):
            try:
                print(flush=True)
                while True:
                    u += 1
            except KeyboardInterrupt:
                assert u.min() == u.max()
    """
    command = [sys.executable, "-m", "launch", "run", "--distribute", write_script(tmp_path, code)]
    with talking_to(command, cwd=ROOT) as job:
        for turn, _ in enumerate(job.stdout):
            time.sleep(0.002 * turn)
            job.send_signal(signal.SIGINT)
        assert (job.wait(), turn) == (0, 19)


STENCIL = """
    import numpy as np
    u = np.sin(np.arange(1500 * 1400.0)).reshape(1500, 1400)
    for _ in range(10):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])  # FUSED
    np.cumsum(u)  # ALONE
    print(repr(u.sum()))
"""


def test_kernels_are_compiled_once_and_needn_t_be(tmp_path):
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert_runs_alike(tmp_path, STENCIL, cache | {"CC": "no-such-compiler"})
    assert not (tmp_path / "cache").exists()
    assert_runs_alike(tmp_path, STENCIL, cache)
    kernels = {x: x.stat().st_ino for x in tmp_path.glob("cache/*/*/*")}
    assert_runs_alike(tmp_path, STENCIL, cache)
    assert kernels and kernels == {x: x.stat().st_ino for x in tmp_path.glob("cache/*/*/*")}


def test_with_no_c_extension(tmp_path):
    (site := tmp_path / "site").mkdir()
    blocked = "import sys; sys.modules['parallel_device.script._window'] = None"
    (site / "sitecustomize.py").write_text(blocked)
    code = f"{STENCIL}    print(type(u) is np.ndarray)"
    assert assert_runs_alike(tmp_path, code, {"PYTHONPATH": str(site)}).out.endswith("True\n")


@pytest.mark.parametrize("flags", [(), ("--prefix",)])
def test_the_report(tmp_path, flags):
    script = write_script(tmp_path, STENCIL)
    job = cli("run", "--distribute", "--report", *flags, script)
    assert job.out == "[0] " * len(flags) + run([sys.executable, script]).out
    rows = {
        row[3]: row[:3] for row in (x.split()[len(flags) :] for x in job.errors.splitlines()[2:])
    }
    fused, alone = (rows[line_with(script, word)] for word in ("FUSED", "ALONE"))
    assert fused[1] == "100%" and float(fused[2]) > 10 * 2 * 16 and alone[1:] == ["0%", "16.8"]


def test_bad_settings_are_refused(tmp_path):
    script = write_script(tmp_path, "")
    job = cli("run", "--distribute", script, environment={"PARALLEL_DEVICE_THREADS": "0"})
    assert job.status == 2 and "Set it to a count from 1" in job.errors
    assert "--report needs --distribute" in cli("run", "--report", script).errors


MEMORY = """
    import numpy as np
    def peak():
        return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def test_the_peak_is_near_numpys(tmp_path):
    code = f"""{MEMORY}
    fields = [np.full((1000, 1000), k + 1.0) for k in range(8)]
    for _ in range(3):
        a, b, c, d, e, f, g, h = fields
        del fields
        a = np.roll(a, 1, 0) + b; b = np.roll(b, 1, 0) + c; c = np.roll(c, 1, 0) + d
        d = np.roll(d, 1, 0) + e; e = np.roll(e, 1, 0) + f; f = np.roll(f, 1, 0) + g
        fields = [a, b, c, d, e, f, g, h]
    del fields, a, b, c, d, e, f, g, h
    a = np.random.rand(8_000_000) > 0.5; b = np.random.rand(8_000_000) > 0.5
    del a, b
    text = bytes(60_000_000).replace(b"\\0", b"x")
    print(peak())
    """
    script = write_script(tmp_path, code)
    plain, ours = run([sys.executable, script]), cli("run", "--distribute", script)
    assert int(ours.out) <= 1.2 * int(plain.out)


def test_memory_is_flat_over_many_steps(tmp_path):
    code = f"""{MEMORY}
    u, peaks = np.ones((130, 130)), []
    for step in range(100_000):
        k = step % 3
        u[k:] = u[k:] * 0.5 + np.roll(u, 1, 0)[k:] * u[0, :1] / (step + 2)
        if step % 20_000 == 19_999:
            peaks.append(peak())
    print(peaks[-1] - peaks[0])
    """
    assert int(cli("run", "--distribute", write_script(tmp_path, code)).out) < 1000
