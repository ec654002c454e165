"""Random programs give NumPy's bits, layouts, warnings and errors."""

import signal
import sys
from functools import partial
from pathlib import Path

import numpy
import pytest

from tests.parallel_device.script.support import EVERY_ARRAY, ON_DEVICE
from tests.support import TWO_HOSTS, cli, mpirun, run

pytestmark = pytest.mark.job
PROGRAMS = Path(__file__).with_name("random_programs.py")
THREE_THREADS = {"PARALLEL_DEVICE_THREADS": "3"}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def alone(*arguments, **options):
    return cli("run", "--distribute", *arguments, **options)


def on_ranks(count):
    return partial(alone, "-n", count)


def on_components(*arguments, **options):
    return alone("--components", 3, *arguments, **options)


def under_mpiexec(*arguments, **options):
    return mpirun(3, "-m", "launch", "run", "--distribute", *arguments, **options)


@pytest.mark.deadline(1500)
@pytest.mark.parametrize(
    ("start", "arguments", "environment"),
    [
        (alone, "0 600 small", EVERY_ARRAY),
        (alone, "600 30 small --compile", EVERY_ARRAY),
        (alone, "0 120 large", THREE_THREADS),
        (alone, "120 15 large --compile", EVERY_ARRAY | THREE_THREADS),
        (on_ranks(2), "0 60 small --near", ON_DEVICE | EVERY_ARRAY),
        (on_ranks(3), "0 20 large --near", ON_DEVICE),
        (on_components, "150 100 small --near", ON_DEVICE | EVERY_ARRAY),
        (under_mpiexec, "250 20 small --near", ON_DEVICE | EVERY_ARRAY | TWO_HOSTS),
        long(alone, "1000 20000 small", EVERY_ARRAY),
        long(alone, "30000 1000 small --compile", EVERY_ARRAY),
        long(alone, "1000 2000 large", THREE_THREADS),
        long(alone, "5000 400 large --compile", EVERY_ARRAY),
        long(on_ranks(2), "1000 3000 small --near", ON_DEVICE | EVERY_ARRAY),
        long(under_mpiexec, "4000 200 small --near", ON_DEVICE | EVERY_ARRAY | TWO_HOSTS),
        long(on_ranks(3), "1000 500 large --near", ON_DEVICE),
    ],
)
def test_random_programs(start, arguments, environment):
    """To see a program's text, run it by its seed with `--show`."""

    def outputs(*words):
        plain = run([sys.executable, PROGRAMS, *words], seconds=700)
        if plain.status == -signal.SIGSEGV and numpy.__version__.startswith("2.0."):
            pytest.skip(
                "NumPy 2.0 itself crashes when it compares a strided unsigned array with -1"
            )
        ours = start(PROGRAMS, *words, environment=environment, seconds=700)
        assert (plain.status, ours.status, ours.errors) == (0, 0, "")
        return zip(ours.out.split("program "), plain.out.split("program "), strict=True)

    first, count, *options = arguments.split()
    different = [(found, own) for found, own in outputs(first, count, *options) if found != own]
    # NumPy's last bit can depend on strides, and a piece has its own. That must stay rare.
    for found, expected in different[int(count) // 500 if "--near" in options else 0 :]:
        assert found == expected
    for _, text in different:
        for found, expected in outputs(text.split()[0], "1", *options, "--rounded"):
            assert found == expected


@pytest.mark.parametrize(
    "environment",
    [pytest.param({}, marks=pytest.mark.long), EVERY_ARRAY | THREE_THREADS],
    ids=["large", "all"],
)
def test_calls_that_are_recorded_or_split(environment):
    script = PROGRAMS.with_name("special_calls.py")
    plain, ours = run([sys.executable, script]), alone(script, environment=environment)
    assert (plain.status, ours.status, ours.errors) == (0, 0, "")
    for found, expected in zip(ours.out.split("call "), plain.out.split("call "), strict=True):
        assert found == expected
