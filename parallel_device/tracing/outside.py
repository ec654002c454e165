"""What a traced function can learn from outside the program: files, clocks and the environment.

A replay would keep the old answer, so such a function stays eager. Python announces the opening of
a file, a socket or a process to an audit hook. NumPy takes its entropy from a function of
`random`, which we wrap. Nothing announces the rest, so the walk in `reach.py` asks here about each
value and each name that it meets.
"""

import datetime
import importlib
import io
import os
import pathlib
import random
import secrets
import sys
import time
import uuid
from collections.abc import Container
from functools import cache
from types import FrameType, ModuleType
from typing import Any

from collectives.backend import ON_BEHALF_OF, is_ours
from parallel_device.core.context import LAYERS, note_host_effect
from parallel_device.core.libraries import package_of

_EVENTS = {
    **dict.fromkeys("open os.listdir os.scandir glob.glob sqlite3.connect".split(), "uses a file"),
    **dict.fromkeys("os.remove os.rename os.mkdir shutil.copyfile".split(), "changes a file"),
    **dict.fromkeys("subprocess.Popen os.system os.posix_spawn".split(), "starts a process"),
    **dict.fromkeys("socket.connect socket.sendto".split(), "uses the network"),
    "builtins.input": "reads standard input",
    "exec": "calls eval or exec, whose text may name anything,",
    "entropy": "reads entropy, as NumPy does for any RandomState or unseeded generator,",
}
# These read source files, libraries and the state of the job on the program's behalf. A replay
# seeds our generators anew, and a copy of a generator discards the entropy that it is made with.
_LOADERS = (
    *("importlib.", "linecache", "threadpoolctl", "parallel_device.fusion.", "cupy"),
    *("collectives.procfs", "collectives.progress.", "collectives.transports.", "cuda.pathfinder"),
    *("parallel_device.spmd.generators", "numpy.random._pickle"),
)

_CLOCKS = "time perf_counter monotonic process_time thread_time clock_gettime"
_FILE_FACTS = "exists isfile isdir is_file is_dir getsize getmtime stat lstat access"
# For each module and class, the names of its members that look outside.
_LOOKING: dict[object, list[str]] = {
    time: [f"{name}{unit}" for name in _CLOCKS.split() for unit in ("", "_ns")]
    + "localtime gmtime ctime asctime strftime".split(),
    os: f"environ environb getenv getcwd urandom times read {_FILE_FACTS}".split(),
    os.path: f"expandvars {_FILE_FACTS}".split(),
    sys: ["stdin"],
    importlib: ["import_module"],
    secrets: secrets.__all__,
    uuid: ["uuid1", "uuid4"],
    random: ["Random", "SystemRandom"],
    pathlib.Path: _FILE_FACTS.split(),
    datetime.datetime: ["now", "utcnow", "today"],
    datetime.date: ["today"],
    io.IOBase: ["getvalue", "tell"],
}
_MEMBERS = [
    getattr(owner, name)
    for owner, names in _LOOKING.items()
    for name in names
    if isinstance(owner, ModuleType) and hasattr(owner, name)
]
_REACHED_THROUGH: dict[object, list[object]] = {
    os: [os.path],
    datetime: [datetime.datetime, datetime.date],
    pathlib: [pathlib.Path],
}


def _can_be_read(file: Any) -> bool:
    is_output = file is sys.stdout or file is sys.stderr  # which a test runner may have replaced
    return not (is_output or file.closed) and file.readable()


def look_outside(value: object, attributes: Container[str]) -> str:
    """Return the name by which code that holds this value, and names these attributes, can look
    outside; or "" if it can't."""
    if any(value is member for member in _MEMBERS):
        return getattr(value, "__name__", type(value).__name__)
    if issubclass(type(value), io.IOBase) and _can_be_read(value):
        return "read"  # also by a library that it is passed to
    if type(value).__name__ in ("builtin_function_or_method", "method"):  # such as `datetime.now`
        value, attributes = value.__self__, [getattr(value, "__name__", "")]  # type: ignore[attr-defined]
    owners = _REACHED_THROUGH.get(value, []) if type(value) is ModuleType else []
    kind = value if isinstance(value, type) else type(value)
    for owner, names in _LOOKING.items():
        is_base = isinstance(owner, type) and issubclass(kind, owner)
        if owner is value or owner in owners or is_base:
            if found := [name for name in names if name in attributes]:
                return found[0]
    return ""


def _is_loading(frame: FrameType | None) -> bool:
    """Whether a loader lies between this frame and the traced function."""
    while frame and (module := str(frame.f_globals.get("__name__"))) != f"{__package__}.function":
        if module.startswith(_LOADERS):
            return True
        frame = frame.f_back
    return False


def _caller(frame: FrameType) -> FrameType:
    """Return the innermost frame that is not ours, SciPy's or the standard library's."""
    package = package_of(frame)
    is_library = is_ours(frame) or package in sys.stdlib_module_names or package == "scipy"
    return _caller(frame.f_back) if is_library and frame.f_back else frame


def _hear(event: str, _: tuple[object, ...]) -> None:
    if event in _EVENTS and LAYERS.get() and not _is_loading(frame := sys._getframe(1)):
        caller = _caller(frame)
        if event == "exec" and caller is not frame:  # such code names nothing of the user's
            return
        token = ON_BEHALF_OF.set(caller)
        try:
            note_host_effect(_EVENTS[event])
        finally:
            ON_BEHALF_OF.reset(token)


def _urandom(size: int) -> bytes:
    _hear("entropy", ())
    return os.urandom(size)


@cache
def listen() -> None:
    """Add the hooks. They are never removed, so this waits until a function is first traced."""
    sys.addaudithook(_hear)
    random._urandom = _urandom  # type: ignore[attr-defined]
