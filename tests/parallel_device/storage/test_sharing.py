"""Savers and loaders that share a folder, and ranks that only think that they do."""

import gc
import io
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

import collectives
import parallel_device as par
from parallel_device.storage import npy
from parallel_device.storage.access import Location
from tests.support import run, write_script


def save_step(device, url, step):
    par.save(url, {"step": step, "x": device.shard(np.arange(7) + step)})


def load_step(device, url):
    state = device.load(url)
    assert device.unshard(state["x"]).tolist() == (np.arange(7) + state["step"]).tolist()
    return state["step"]


def overlap(url, rounds):
    """Three jobs save at once, and a fourth loads. Then the folder holds one of their states."""
    devices = [par.ParallelDevice(2) for _ in range(4)]
    save_step(devices[0], url, 0)

    def job(number, turn):
        gate.wait(30)
        if number:
            return save_step(devices[number], url, 10 * turn + number)
        return [load_step(devices[0], url) for _ in range(3)]

    with ThreadPoolExecutor(4) as pool:
        for turn in range(1, rounds):
            gate = threading.Barrier(4)
            list(pool.map(job, range(4), [turn] * 4))
            assert load_step(devices[0], url) // 10 == turn
    save_step(devices[0], url, 0)
    assert len(Location(str(url)).names()) == 3


def make_each_request_atomic(monkeypatch):
    """As an object store's are. fsspec's store in memory isn't meant for threads."""
    lock = threading.RLock()

    def atomic(method):
        def call(*args, **kwargs):
            with lock:
                return method(*args, **kwargs)

        return call

    for name in "ls info mkdir rm_file _rm pipe_file cat_file cp_file _open modified".split():
        monkeypatch.setattr(MemoryFileSystem, name, atomic(getattr(MemoryFileSystem, name)))
    for name in ("write", "commit"):
        monkeypatch.setattr(MemoryFile, name, atomic(getattr(MemoryFile, name)))


@pytest.mark.slow
@pytest.mark.parametrize("store", ["disk", "memory"])
def test_whatever_overlaps_a_whole_checkpoint_loads(tmp_path, monkeypatch, store):
    make_each_request_atomic(monkeypatch)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        overlap(tmp_path if store == "disk" else f"memory://{tmp_path.name}", rounds=40)
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.job
def test_a_killed_saver_leaves_nothing_that_blocks_or_stays(tmp_path):
    code = """
        import os, parallel_device as par
        os.replace = lambda *_: os.kill(os.getpid(), 9)
        par.save("run", {"x": par.ParallelDevice(2).device_ids})
    """
    save_step(device := par.ParallelDevice(2), folder := tmp_path / "run", 1)
    assert run([sys.executable, write_script(tmp_path, code)], cwd=tmp_path).status == -9
    assert len(os.listdir(folder)) > 3 and load_step(device, folder) == 1
    save_step(device, folder, 2)
    assert len(os.listdir(folder)) == 3 and load_step(device, folder) == 2


def test_read_refuses_ranks_whose_files_differ(tmp_path):
    def rank(comm):
        np.save(path := tmp_path / f"{comm.rank}.npy", np.full(4, comm.rank))
        with pytest.raises(collectives.MismatchError, match="differ"):
            par.ParallelDevice(comm=comm).read(path)

    collectives.run_threads(2, rank)


@pytest.mark.parametrize(
    ("folders", "values", "words"), [("aa", [0, 1], "position"), ("ab", [0, 0], "share")]
)
def test_save_warns_of_what_only_the_first_rank_stores(tmp_path, folders, values, words):
    def rank(comm):
        with par.ParallelDevice(comm=comm):
            par.save(tmp_path / folders[comm.rank], {"position": np.array(values[comm.rank])})

    with pytest.warns(RuntimeWarning, match=words):
        collectives.run_threads(2, rank)


def test_a_path_is_resolved_as_the_os_does(tmp_path):
    (tmp_path / "scratch/data").mkdir(parents=True)
    (tmp_path / "data").symlink_to("scratch/data")
    np.save(tmp_path / "scratch/x.npy", np.ones(2))
    np.save(tmp_path / "x.npy", np.zeros(2))
    device = par.ParallelDevice(2)
    assert device.unshard(device.read(f"{tmp_path}/data/../x.npy")).tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:Reading")
def test_a_header_that_python_2_wrote(tmp_path):
    np.save(path := tmp_path / "old.npy", np.arange(2.0))
    path.write_bytes(path.read_bytes().replace(b"(2,), } ", b"(2L,), }"))
    device = par.ParallelDevice(2)
    assert device.unshard(device.read(path)).tolist() == [0, 1]


def test_threads_read_headers_while_finalizers_run():
    def let_others_run(*_):
        time.sleep(0)

    def read(depth):
        if depth:
            return read(depth - 1)
        shapes = set()
        for _ in range(300):
            shapes.add(npy.read_header(io.BytesIO(data).read, len(data)).shape)
            let_others_run()
        return shapes

    np.save(file := io.BytesIO(), np.zeros((3, 4)))
    data, thresholds = file.getvalue(), gc.get_threshold()
    gc.callbacks.append(let_others_run)
    gc.set_threshold(3, 10**6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(read, range(4))) == [{(3, 4)}] * 4
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(let_others_run)
