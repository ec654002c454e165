"""A replay repeats appends, and never keeps an old answer from outside the program."""

import collections
import datetime
import os
import random
import time
import warnings
from importlib import import_module
from pathlib import Path
from time import perf_counter

import numpy
import pytest

import parallel_device as par
import parallel_device.numpy as np


@pytest.mark.parametrize("kind", [list, collections.deque])
def test_appends_replay(device, kind):
    class Log:
        losses = kind()

    other_name = Log.losses

    @par.function
    def step(w):
        w *= 0.5
        Log.losses.append((w * w).sum())
        other_name.extend([{"w": w + 1, "phase": "train"}])

    w = np.ones(4)
    for _ in range(4):
        step(w)
    assert [float(x) for x in [*other_name][::2]] == [0.25**i for i in range(4)]
    assert other_name[-1]["w"].tolist() == [1.0625] * 4 and str(step).count("def replay") == 1
    Log.losses = kind()
    step(w)
    assert (len(Log.losses), len(other_name)) == (1, 9)


def test_with_no_device_plain_arrays_are_appended():
    seen = []
    step = par.function(lambda x: seen.append(x * 2))
    for k in range(3):
        step(numpy.full(2, k))
    assert [(type(x), x.tolist()) for x in seen] == [(numpy.ndarray, [k, k]) for k in (0, 2, 4)]


def shuffled(rng):
    rng.shuffle(order := [1, 2, 3, 4, 5])
    return order[0]


def imported_inside():
    from os import environ

    return len(environ["SETTING"])


OUTSIDE = {
    "open": lambda path, file, rng: len(open(path).read()),
    "pathlib": lambda path, file, rng: len(Path(path).read_text()),
    "loadtxt": lambda path, file, rng: numpy.loadtxt(path),
    "an open file": lambda path, file, rng: len(file.read()),
    "a file for a library": lambda path, file, rng: len("".join(file)),
    "a module by its name": lambda path, file, rng: len(import_module("os").environ["SETTING"]),
    "a file's status": lambda path, file, rng: os.path.getsize(path),
    "a folder": lambda path, file, rng: len(os.listdir(os.path.dirname(path))),
    "a clock": lambda path, file, rng: time.time(),
    "a clock by its name": lambda path, file, rng: perf_counter(),
    "a date": lambda path, file, rng: datetime.datetime.now().microsecond,
    "the environment": lambda path, file, rng: len(os.environ["SETTING"]),
    "getenv": lambda path, file, rng: len(os.getenv("SETTING")),
    "an import": lambda path, file, rng: imported_inside(),
    "a shuffled list": lambda path, file, rng: shuffled(rng),
    "a bit generator": lambda path, file, rng: rng.bit_generator.random_raw() % 1000,
    "no seed": lambda path, file, rng, seed=None: numpy.random.default_rng(seed).random(),
    "no seed for bits": lambda path, file, rng: numpy.random.PCG64().random_raw() % 10**9,
    "no seed for Python's": lambda path, file, rng: random.Random().random(),
    "a bounded deque": lambda path, file, rng: RECENT.append(1) or rng.random(),
}
RECENT = collections.deque(maxlen=2)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", OUTSIDE)
def test_what_looks_outside_stays_eager(tmp_path, monkeypatch, name):
    (path := tmp_path / "number").touch()
    read, name_of_file, results = OUTSIDE[name], str(path), set()
    with par.ParallelDevice(2), open(path) as file, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        rng = np.random.default_rng(1)
        traced = par.function(lambda x: x + read(name_of_file, file, rng))
        for call in range(1, 6):
            path.write_text("1" * call * call), (tmp_path / str(call)).touch()
            monkeypatch.setenv("SETTING", "x" * call)
            results.add(float(traced(np.zeros(()))))
    assert len(results) > 2
    assert len([each for each in caught if "stays eager" in str(each.message)]) == 1


def test_entropy_is_blamed_on_the_users_line_and_our_generators_draw_it_anew():
    with par.ParallelDevice(2):
        with pytest.warns(UserWarning, match=r"reads entropy.*test_outside\.py:\d+"):
            par.function(lambda: np.ones(1) * numpy.random.default_rng().random())()
        ours = par.function(lambda: np.random.default_rng().random(1))
        assert len({ours().item() for _ in range(4)}) == 4 and "def replay" in str(ours)


def test_an_import_and_a_warning_are_no_reading_of_files(tmp_path, monkeypatch):
    (tmp_path / "lately_imported.py").write_text("FACTOR = 2")
    monkeypatch.syspath_prepend(tmp_path)

    @par.function
    def f(x):
        import lately_imported

        return x * lately_imported.FACTOR / 0

    with pytest.warns(RuntimeWarning):
        f(numpy.ones(3)), f(numpy.ones(3))
    assert "multiply" in str(f)


@pytest.mark.host_only
def test_waiting_for_a_slow_process_keeps_nothing_eager(device):
    x = device.shard(numpy.arange(8.0))
    step = par.function(lambda x: par.all_reduce(x.sum()))
    time.sleep(0.4 * (device.process_index == 1))
    with warnings.catch_warnings(action="error"):
        assert [float(step(x)) for _ in range(2)] == [28, 28]
