"""Runs a job and passes its output on in whole lines.

Launchers cut long lines and mix ranks' halves, so each rank on this host gets pipes of its own.
"""

import contextlib
import os
import select
import selectors
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from launch.supervisor import Supervisor

Command = Callable[[str], tuple[list[str], dict[str, str]]]  # given the folder of pipes

INPUT_PIPE = "input"
MOST_PIPED = 256  # ranks; descriptors are limited, and later ones go through the launcher


class _Lines:
    """Passes one rank's stream on, holding back each line until it is whole."""

    def __init__(self, target: BinaryIO, prefix: bytes) -> None:
        self._target, self._prefix = target, prefix
        self._begun = bytearray()

    def add(self, data: bytes) -> None:
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1  # a progress bar's lines end in \r
        if end:
            lines = (bytes(self._begun) + data[:end]).splitlines(keepends=True)
            self._target.write(b"".join(self._prefix + line for line in lines))
            self._target.flush()
            self._begun.clear()
        self._begun += data[end:]

    def finish(self) -> None:
        if self._begun:
            self.add(b"\n")


def _pass_input_on(pipe: str) -> None:
    """It begins when the first rank opens the pipe, so input that isn't read isn't taken."""
    with contextlib.suppress(OSError), open(pipe, "wb", buffering=0) as target:
        while data := os.read(0, select.PIPE_BUF):
            target.write(data)


def run_job(command: Command, processes: int, prefix: bool, pipes_input: bool = False) -> int:
    """Returns the job's exit status. With `pipes_input`, standard input goes past the launcher:
    MPICH's ends a job that reads it too slowly."""
    with tempfile.TemporaryDirectory(prefix="parallel-device-") as folder:
        stdin = subprocess.DEVNULL if pipes_input else None
        if pipes_input:
            os.mkfifo(pipe := os.path.join(folder, INPUT_PIPE))
            threading.Thread(target=_pass_input_on, args=(pipe,), daemon=True).start()
        with selectors.DefaultSelector() as pipes:
            try:
                for rank in range(min(processes, MOST_PIPED)):
                    for number, stream in ((1, sys.stdout), (2, sys.stderr)):
                        os.mkfifo(path := os.path.join(folder, f"{rank}.{number}"))
                        lines = _Lines(stream.buffer, f"[{rank}] ".encode() * prefix)
                        # Open for writing too, so that it never reads as ended.
                        pipes.register(os.open(path, os.O_RDWR), selectors.EVENT_READ, lines)
                words, environment = command(folder)
                with Supervisor(words, environment, Path(folder), processes, stdin=stdin) as job:
                    while (ready := pipes.select(0.05)) or not job.has_ended():
                        for key, _ in ready:
                            key.data.add(os.read(key.fd, 1 << 16))
                        job.step()
                for key in pipes.get_map().values():
                    key.data.finish()
                return job.status()
            finally:
                for key in pipes.get_map().values():
                    os.close(key.fd)
