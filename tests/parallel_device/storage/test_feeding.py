"""device.read and device.prefetch."""

import itertools
import threading
import time
import tracemalloc

import numpy as np
import pytest

import collectives
import parallel_device as par
from tests.support import assert_holds, values


def test_read_equals_shard(device, shared_folder):
    cases = itertools.product([(5, 2, 3), (0, 4), (3, 3000)], "CF", ["<f8", ">i2"])
    for number, (shape, order, dtype) in enumerate(cases):
        whole, path = (
            values(number, shape, dtype[1:]).astype(dtype, order),
            shared_folder / f"{number}",
        )
        if device.process_index == 0:
            with open(path, "wb") as file:
                np.lib.format.write_array(file, whole, version=(1 + number % 3, 0))
        par.barrier()
        for axis in range(-1, len(shape) - 1):
            assert_holds(device, device.read(path, axis), np.array_split(whole, device.size, axis))


@pytest.mark.parametrize("axis", [0, 1])
def test_read_holds_only_its_own_part(tmp_path, axis):
    np.save(path := tmp_path / "x.npy", np.zeros((40_000, 100)))
    par.ParallelDevice(1).read(path)
    tracemalloc.start()
    collectives.run_threads(4, lambda comm: par.ParallelDevice(1, comm=comm).read(path, axis))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * path.stat().st_size


def test_read_says_what_another_file_is(tmp_path):
    np.savez(tmp_path / "a.npz", x=1)
    np.save(tmp_path / "b.npy", np.array([{}]))
    (tmp_path / "c.csv").write_text("1,2\n")
    np.save(tmp_path / "d.npy", np.ones(9))
    (tmp_path / "d.npy").write_bytes((tmp_path / "d.npy").read_bytes()[:-1])
    for name, text in {
        "a.npz": "zip.*shard",
        "b.npy": "pickled",
        "c.csv": "text.*shard",
        "d.npy": "trunc",
    }.items():
        with pytest.raises(ValueError, match=f"{name}.*{text}"):
            par.ParallelDevice(2).read(tmp_path / name)


def test_prefetch_keeps_order_and_passes_on_the_loaders_error(device):
    def loader():
        buffer = np.empty(5)
        for number in range(6):
            buffer[:] = values(number, 5)
            yield {"x": buffer}
        raise KeyError("the loader")

    numbers = itertools.count()
    with pytest.raises(KeyError, match="the loader"):
        for batch in device.prefetch(loader()):
            assert_holds(device, batch["x"], np.array_split(values(next(numbers), 5), device.size))
    assert next(numbers) == 6


def test_prefetch_is_bounded_and_stops_with_the_loop():
    loaded, before = [], threading.active_count()
    for _ in par.ParallelDevice(2).prefetch(
        (loaded.append(i) or np.ones(2) for i in itertools.count()), 3
    ):
        time.sleep(0.1)
        break
    assert len(loaded) == 4 and threading.active_count() <= before
