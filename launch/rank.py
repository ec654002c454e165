"""What `run` and `check` start on each rank: it runs the user's script as `python` would.

Arguments: the folder of output pipes (or ""), then the script or "-m" and a module, as JSON.
"""

import contextlib
import json
import os
import runpy
import socket
import sys
import traceback
from pathlib import Path

from collectives.backend import LIBRARIES, launchers, note_exit

LIBRARIES.add("launch")


def encode(program: list[str]) -> str:
    """Launchers take some arguments as their own (`:` starts another program), so encode them."""
    return json.dumps(program).encode().hex()


def _report(folder: str, suffix: str, number: int) -> None:
    """Tell `run` of this rank's process id or exit status, if it can see the folder."""
    with contextlib.suppress(OSError):
        path = Path(folder, f"{launchers.world_rank()}.{suffix}")
        if folder:
            path.write_text(f"{number}\n")


def _redirect(folder: str) -> None:
    """Write into this rank's own pipes. On another host they don't exist; output stays as it is."""
    found = launchers.detect()
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        path = os.path.join(folder, f"{found.rank if found else 0}.{descriptor}")
        if folder and os.path.exists(path):
            try:
                pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            except OSError:  # a shared folder, with the reader on another host
                continue
            os.set_blocking(pipe, True)
            os.dup2(pipe, descriptor)
            os.close(pipe)
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def run_program(folder: str, encoded: str) -> None:
    _redirect(folder)
    _report(folder, f"pid-{socket.gethostname()}", pid := os.getpid())
    program = json.loads(bytes.fromhex(encoded))
    try:
        if program[0] == "-m":
            sys.argv = program[1:]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(program[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = program
            sys.path.insert(0, os.path.dirname(os.path.realpath(program[0])))
            runpy.run_path(program[0], run_name="__main__")
    except SystemExit as stop:
        last = traceback.extract_tb(stop.__traceback__)[-1]
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        note_exit(status, f"{last.filename}:{last.lineno}")
        if os.getpid() == pid:  # and not a forked child
            _report(folder, "status", status)
        raise
    _report(folder, "status", 0)


if __name__ == "__main__":
    run_program(*sys.argv[1:])
