"""From C functions' text to their addresses: the system's compiler, and the cache of its output."""

import contextlib
import ctypes
import hashlib
import os
import platform
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from parallel_device.tracing.fusion.c_source import PRELUDE

CACHE_BYTES = 64 << 20
COMPILER_SECONDS = 120
FLAGS = (
    *("-O3", "-shared", "-fPIC", "-std=gnu11", "-fwrapv"),
    *(
        "-fno-fast-math",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-ffp-contract=off",
    ),  # each op rounds as NumPy's does
)
FOR_THIS_CPU = {
    "x86_64": ("-march=native", "-mprefer-vector-width=512"),
    "aarch64": ("-mcpu=native",),
}.get(platform.machine(), ())
SEAL_BYTES = hashlib.sha256().digest_size

_addresses: dict[str, int] = {}  # by a function's text; a library is never unloaded


class CompileError(Exception):
    """There is no working compiler."""


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CC", "").strip() or "cc")


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "parallel-device", "kernels")


@cache
def _cpu() -> str:
    """Hosts of several kinds may share one home folder."""
    facts = r"(?m)^(?:vendor_id|model|flags|Features|CPU part|cpu)\s*:.*"
    return str(sorted({*re.findall(facts, Path("/proc/cpuinfo").read_text())}))


def build(source: str) -> bytes:
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernels.c").write_text(source)
            command = [*compiler(), *FLAGS, *FOR_THIS_CPU, f"{folder}/kernels.c", "-lm"]
            subprocess.run(
                [*command, "-o", f"{folder}/kernels.so"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=COMPILER_SECONDS,
                check=True,
            )
            return Path(folder, "kernels.so").read_bytes()
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
        raise CompileError(said.rpartition("\n")[2] or str(error)) from error


def load(library: bytes) -> ctypes.CDLL:
    """From a copy in memory, which nothing can change and no `noexec` mount forbids. The loader
    knows a library by its path, so each needs one of its own."""
    with open(os.memfd_create("kernels"), "wb") as copy, tempfile.TemporaryDirectory() as folder:
        copy.write(library)
        copy.flush()
        os.symlink(f"/proc/self/fd/{copy.fileno()}", path := f"{folder}/kernels.so")
        return ctypes.CDLL(path)


def _seal(path: Path, library: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + library).digest()


def _cached(path: Path) -> bytes | None:
    """Only if it is whole, and no other user can have written it."""
    with contextlib.suppress(OSError), open(os.open(path, os.O_NONBLOCK), "rb") as file:
        status, content = os.fstat(file.fileno()), file.read(CACHE_BYTES) or b""
        library, seal = content[:-SEAL_BYTES], content[-SEAL_BYTES:]
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:
            with contextlib.suppress(OSError):
                os.utime(path)
            return library if seal == _seal(path, library) else None
    return None


def _keep(path: Path, library: bytes) -> None:
    """Ranks may race: each renames a whole file into place. The least recently used ones go."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(library + _seal(path, library))
        try:
            os.replace(draft.name, path)
        finally:
            room, files = CACHE_BYTES, {each: each.stat() for each in path.parent.iterdir()}
            for each in sorted(files, key=lambda each: -files[each].st_mtime):
                if (room := room - files[each].st_size) < 0:
                    each.unlink(missing_ok=True)


def addresses_of(bodies: Iterable[str]) -> dict[str, int]:
    """Of the functions with these bodies, and of all earlier ones."""
    if new := sorted({*bodies} - _addresses.keys()):
        source = PRELUDE + "".join(f"\nSTAGE(stage{i}) {body}" for i, body in enumerate(new))
        try:
            key = hashlib.sha256(repr((source, FLAGS, FOR_THIS_CPU, _cpu())).encode())
            path = cache_folder() / key.hexdigest()
            if (library := _cached(path)) is None:
                loaded = load(library := build(source))
                _keep(path, library)
            else:
                loaded = load(library)
            for index, body in enumerate(new):
                _addresses[body] = ctypes.cast(loaded[f"stage{index}"], ctypes.c_void_p).value or 0
        except (OSError, AttributeError) as error:
            raise CompileError(str(error)) from error
    return _addresses
