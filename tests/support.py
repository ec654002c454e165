"""Helpers that several test files share."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from collectives.arrays.devices import to_host
from launch import mpiexec

ROOT = Path(__file__).parent.parent
DTYPES = [*map(np.dtype, "?bBhHiIlLefdFD"), np.dtype(ml_dtypes.bfloat16)]
TWO_HOSTS = {
    "MPIR_CVAR_NUM_CLIQUES": "2",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}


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


class Job(NamedTuple):
    status: int
    out: str
    errors: str
    seconds: float


def run(command, environment=None, seconds=90, **options):
    began = time.monotonic()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {**os.environ, **(environment or {})}
    with subprocess.Popen(list(map(str, command)), env=environment, **pipes, **options) as process:
        try:
            out, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            process.terminate()
            raise AssertionError(f"the job hung: {process.communicate(timeout=20)}") from None
    return Job(process.returncode, out, errors, time.monotonic() - began)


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
    return run(command, {**defaults, **(environment or {})}, **options)


def cli(*arguments, **options):
    return run([sys.executable, "-P", "-m", "launch", *arguments], **options)
