"""`--distribute`: runs a script that has never heard of us on a device with `distribute=True`."""

import builtins
import importlib
import io
import os
import random
import secrets
import shutil
import sys
import tempfile
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import collectives
import parallel_device as par
from collectives.backend import LIBRARIES
from launch.output import INPUT_PIPE
from parallel_device.core.context import CURRENT
from parallel_device.spmd.generators import GLOBAL_STREAMS

WRAPPED = ("", ".fft", ".lib", ".lib.stride_tricks", ".linalg", ".random", ".testing", ".typing")
INSTALLED = {"site-packages", "dist-packages"}


def _is_the_scripts(namespace: Mapping[str, Any], folder: Path) -> bool:
    """Whether a module is the script, or lies in its folder and isn't an installed library."""
    name, path = str(namespace.get("__name__")), Path(namespace.get("__file__") or "/").resolve()
    if name.partition(".")[0] in LIBRARIES or not path.is_relative_to(folder):
        return name == "__main__" and INSTALLED.isdisjoint(path.parts)
    is_python = path.is_relative_to(Path(os.__file__).resolve().parent)
    return INSTALLED.isdisjoint(path.relative_to(folder).parts) and not is_python


def _give_our_numpy(folder: Path) -> None:
    """Only an import statement knows whose module it is in."""
    usual = builtins.__import__

    def import_(
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        module = usual(name, globals, locals, fromlist, level)
        if level or name.partition(".")[0] != "numpy" or not _is_the_scripts(globals or {}, folder):
            return module
        inner = module.__name__.removeprefix("numpy")
        return (
            importlib.import_module(f"parallel_device.numpy{inner}") if inner in WRAPPED else module
        )

    builtins.__import__ = import_


def _map_files_once(comm: collectives.Communicator) -> None:
    """Ranks that wrote to one mapped file would each add to what the others had added. So all but
    the first map a copy of their own."""
    usual = np.memmap.__new__

    def new(
        cls: type, filename: Any, dtype: Any = np.uint8, mode: str = "r+", *args: Any, **kwargs: Any
    ) -> Any:
        path = os.path.realpath(os.fsdecode(getattr(filename, "name", filename)))
        digests = comm.all_gather(np.array([zlib.crc32(os.fsencode(path))])).tolist()
        with ExitStack() as files:
            if mode[:1] == "w" or mode in ("r+", "readwrite"):
                if digests.index(digests[comm.rank]) < comm.rank:
                    filename = files.enter_context(tempfile.TemporaryFile())
                    if mode[0] == "r":
                        shutil.copyfileobj(files.enter_context(open(path, "rb")), filename)
                comm.barrier()
            return usual(cls, filename, dtype, mode, *args, **kwargs)  # type: ignore[call-overload]

    np.memmap.__new__ = new  # type: ignore[assignment, method-assign]


class SharedInput(io.RawIOBase):
    """Standard input, which the first rank reads for all. Each read is collective."""

    def __init__(self, comm: collectives.Communicator, pipe: Path) -> None:
        self._comm, self._pipe, self._descriptor = comm, pipe, -1

    def readable(self) -> bool:
        return True

    def _read(self, count: int) -> bytes:
        if self._descriptor < 0:
            self._descriptor = os.open(self._pipe, os.O_RDONLY) if self._pipe.is_fifo() else 0
        return os.read(self._descriptor, count)

    def readinto(self, buffer: Any) -> int:
        own = None if self._comm.rank else np.frombuffer(self._read(len(buffer)), np.uint8)
        data = self._comm.broadcast(own).tobytes()
        buffer[: len(data)] = data
        return len(data)


def _speak_once() -> None:
    """On every rank but the first. Other warnings may be about this rank's own piece."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    show = warnings.showwarning

    def show_own(message: Any, category: type[Warning], *where: Any, **options: Any) -> None:
        if category is not par.GatherWarning:
            show(message, category, *where, **options)

    warnings.showwarning = show_own


def _act_as_one(comm: collectives.Communicator, pipes: str) -> None:
    seed = comm.broadcast(np.frombuffer(secrets.token_bytes(32), np.uint8)).tobytes()
    random.seed(seed)
    # Where NumPy's unseeded generators get their seeds, also inside installed libraries.
    np.random.bit_generator.randbits = random.Random(seed[::-1]).getrandbits  # type: ignore[attr-defined]
    shared = io.BufferedReader(SharedInput(comm, Path(pipes or "/", INPUT_PIPE)), 1 << 16)
    sys.stdin = io.TextIOWrapper(shared, sys.stdin.encoding, sys.stdin.errors)
    _map_files_once(comm)
    if comm.rank:
        _speak_once()


@contextmanager
def distributing(script_folder: str, pipes: str) -> Iterator[None]:
    comm = collectives.world()
    if comm.size > 1:
        _act_as_one(comm, pipes)
    _give_our_numpy(Path(script_folder).resolve())
    os.register_at_fork(after_in_child=lambda: CURRENT.set(None))  # a child is no rank
    with par.ParallelDevice(distribute=True) as device:
        device.gives_plain_scalars = True
        GLOBAL_STREAMS[device].use_hosts()
        yield
