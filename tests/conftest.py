"""One suite for every transport and layout.

A test that takes `ranks` or `device` runs on 1 to 4 threads or components; under
`mpiexec ... --only-mpi` it runs on the job's processes instead; and, marked `gpu`, on GPUs.
"""

import contextlib
import faulthandler
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import collectives
import parallel_device as par
from collectives.arrays import devices as places
from collectives.runtime import launchers

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

with contextlib.suppress(ImportError):
    import cupy  # noqa: F401  (the stand-in has no driver by which to be found)

GPUS = places.gpu_count()
STDERR = pytest.StashKey[int]()

# A shell makes its background commands ignore Ctrl-C, and the tests' jobs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the most telling layouts")


def pytest_configure(config):
    """Output is not being captured at this moment, so this is the real standard error."""
    config.stash[STDERR] = os.dup(2)


def under_mpi(config):
    return config.getoption("--with-mpi") or config.getoption("--only-mpi")


def pytest_generate_tests(metafunc):
    mpi = [pytest.mark.mpi] if under_mpi(metafunc.config) else []
    gpu = [*mpi, pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="there is no GPU")]
    host_only = metafunc.definition.get_closest_marker("host_only")
    is_quick = metafunc.config.getoption("--quick")
    sizes = [3] if is_quick else [1, 2, 3, 4]
    if "ranks" in metafunc.fixturenames:
        counts = ["world"] if mpi else sizes
        layouts = [pytest.param((n, False), marks=mpi, id=f"{n}") for n in counts]
        if not host_only:
            layouts += [pytest.param((n, True), marks=gpu, id=f"{n}-gpu") for n in counts[::2]]
        metafunc.parametrize("ranks", layouts, indirect=True)
    if "device" in metafunc.fixturenames:
        counts = ["one-each", "uneven"][is_quick:] if mpi else list(map(str, sizes))
        layouts = [pytest.param(name, marks=mpi) for name in counts]
        if not host_only:
            names = ["gpu-each"] if mpi else ["gpu-3", "gpu-beside-cpu", "gpu-1", "gpu-shared"]
            layouts += [pytest.param(name, marks=gpu) for name in names[: 1 if is_quick else 4]]
        metafunc.parametrize("device", layouts, indirect=True)


class Ranks:
    """Calls a function with each rank's communicator."""

    def __init__(self, count, gpu):
        self.count, self.gpu = count, gpu

    def place(self, comm):
        return places.open_gpu(comm.rank % GPUS) if self.gpu else places.CPU

    def __call__(self, fn):
        def on_place(comm):
            with self.place(comm).scope():
                fn(comm)

        if self.count != "world":
            collectives.run_threads(self.count, on_place)
            return
        comm = collectives.world().split(0)
        on_place(comm)
        collectives.world().barrier()
        comm.close()


@pytest.fixture
def ranks(request):
    return Ranks(*request.param)


@pytest.fixture
def device(request):
    rank = collectives.world().rank
    components = {
        "one-each": lambda: 1,
        "uneven": lambda: 1 + (rank == 0),
        "gpu-each": lambda: [f"cuda:{rank % GPUS}"],
        "gpu-1": lambda: ["cuda:0"],
        "gpu-3": lambda: [f"cuda:{index % GPUS}" for index in range(3)],
        "gpu-shared": lambda: ["cuda:0", "cuda:0"],
        "gpu-beside-cpu": lambda: [f"cuda:{GPUS - 1}", "cpu"],
    }.get(request.param, lambda: int(request.param))()
    with par.ParallelDevice(components) as made:
        yield made
    made.close()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="session")
def kernels_stay_out_of_the_users_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def deadline(request):
    marker = request.node.get_closest_marker("deadline")
    faulthandler.dump_traceback_later(
        marker.args[0] if marker else 120, exit=True, file=request.config.stash[STDERR]
    )
    yield
    faulthandler.cancel_dump_traceback_later()


def pytest_runtest_logreport(report):
    """A test that fails on one rank ends the job: the others would go on out of step."""
    mpi = launchers.running_mpi()
    if report.failed and mpi and mpi.COMM_WORLD.size > 1:
        text = f"\n{report.longreprtext}\n{report.nodeid} failed on rank {mpi.COMM_WORLD.rank}\n"
        os.write(2, text.encode())
        sys.__stdout__.flush()
        time.sleep(0.5)
        mpi.COMM_WORLD.Abort(1)


@pytest.fixture
def shared_folder(tmp_path):
    """Rank 0's temporary folder, on every rank."""
    name = collectives.world().broadcast(np.frombuffer(bytes(tmp_path), np.uint8))
    return Path(os.fsdecode(name.tobytes()))
