"""Helpers that several test files share."""

import contextlib
import ctypes
import functools
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from collectives import procfs
from collectives.arrays.devices import to_host
from collectives.runtime import launchers
from launch import mpiexec
from parallel_device.distributed import redistribute, specs

ROOT = Path(__file__).parent.parent
DTYPES = [*map(np.dtype, "?bBhHiIlLefdFD"), np.dtype(ml_dtypes.bfloat16)]
IS_NUMPY_2_0 = np.__version__.startswith("2.0.")
LAUNCHER_SECONDS = 10
TWO_HOSTS = {
    "MPIR_CVAR_NUM_CLIQUES": "2",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}
# How a script starts that has a device, and a tensor `x`.
OPENING = """
import numpy, parallel_device as par, parallel_device.numpy as np
with par.ParallelDevice() as device:
    x = device.shard(numpy.arange(10.0) ** 2)
"""


def values(seed, shape, dtype=float):
    """Different in every element and for every seed."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype))
    imaginary = 1j * rng.normal(size=shape) if dtype.kind == "c" else 0
    return np.asarray(rng.normal(size=shape) + imaginary).astype(dtype)


def assert_same(actual, expected, exact=False):
    actual, expected = np.asarray(to_host(actual)), np.asarray(expected)
    assert (actual.shape, actual.dtype.name) == (expected.shape, expected.dtype.name)
    if expected.dtype.kind not in "fcV" or expected.dtype.names:
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = 0 if exact else 30 * float(ml_dtypes.finfo(expected.dtype.newbyteorder("=")).eps)
    tolerance = min(max(tolerance, 1e-11 * (not exact)), 0.02)
    wide = (array.astype(np.complex128) for array in (actual, expected))
    np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance)


def spread(device, arrays):
    """A varying tensor from every device's array."""
    return device.pack([arrays[rank] for rank in device.local_ids])


def assert_holds(device, tensor, arrays, **options):
    """Each local component equals its own of every device's arrays."""
    for rank, part in zip(device.local_ids, device.unpack(tensor), strict=True):
        assert_same(part, arrays[rank], **options)


class Runs:
    """Counts how often a function's Python code runs, where no guard of `par.function` looks."""

    def __init__(self):
        self._counter = ctypes.c_long()

    def note(self):
        self._counter.value += 1

    def __len__(self):
        return self._counter.value


class Job(NamedTuple):
    status: int
    out: str
    errors: str
    seconds: float


class LauncherHung(AssertionError):
    """mpiexec went on after all its ranks had ended. Rarely, Open MPI's does."""


def run(command, environment=None, seconds=90, is_launcher=False, **options):
    """A command's outcome. Whatever happens, this returns in time and leaves no process."""
    began = seen_ranks = time.monotonic()
    environment = {**os.environ, **(environment or {})}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        streams = {"stdout": out, "stderr": errors, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(list(map(str, command)), env=environment, **streams, **options)

        def output():
            return [(file.seek(0), file.read())[1] for file in (out, errors)]

        try:
            while not has_ended(process, 0.5):
                now = time.monotonic()
                if not is_launcher or any(map(is_rank, procfs.descendants(process.pid))):
                    seen_ranks = now
                if now - seen_ranks > LAUNCHER_SECONDS:
                    raise LauncherHung(f"the launcher outlived its ranks: {output()}")
                assert now - began < seconds, f"the job hung for {seconds} s: {output()}"
        finally:
            kill_tree(process)
        return Job(process.returncode, *output(), time.monotonic() - began)


@contextlib.contextmanager
def talking_to(command, seconds=90, **options):
    """A running command whose output is a pipe. It is killed after the block, or the deadline."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        (deadline := threading.Timer(seconds, kill_tree, [process])).start()
        try:
            yield process
        finally:
            deadline.cancel()
            deadline.join()
            kill_tree(process)


def has_ended(process, seconds):
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def is_rank(pid):
    return procfs.program_name(pid) not in launchers.DAEMONS


def kill_tree(process):
    """End a process that is still running, and all that it has started."""
    if process.poll() is None:
        for pid in (*procfs.descendants(process.pid), process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()


def write_script(folder, code):
    path = Path(folder) / "script.py"
    path.write_text(textwrap.dedent(code))
    return path


def line_with(path, text):
    """`file:line` of the line of a script that has this text."""
    (number,) = [n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line]
    return f"{path}:{number}"


def mpirun(processes, *arguments, environment=None, **options):
    """`python arguments` under the bare launcher."""
    command, defaults = mpiexec.command(processes, [sys.executable, *map(str, arguments)])
    attempt = partial(
        run, command, {**defaults, **(environment or {})}, is_launcher=True, **options
    )
    try:
        return attempt()
    except LauncherHung:  # its own race, which says nothing about us
        return attempt()


def cli(*arguments, **options):
    return run([sys.executable, "-P", "-m", "launch", *arguments], **options)


def in_this_numpy(code):
    """Whether the installed NumPy has all that an expression uses."""
    return not (IS_NUMPY_2_0 and re.search(r"unstack|cumulative_|\b(min|max)=|35, copy=", code))


def patch_everything(change):
    """Pieces of any size are cut in patches. `change` is a `setattr`; new specs get new plans."""
    change(redistribute, "PATCHWORK_FROM", 1)
    change(specs, "_interned", functools.cache(specs.Spec))
