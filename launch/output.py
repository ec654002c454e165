"""Runs a job and passes its output on in whole lines.

Launchers cut long lines and mix ranks' halves, so each rank on this host gets pipes of its own.
"""

import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import BinaryIO

Command = Callable[[str], tuple[list[str], dict[str, str]]]  # given the folder of pipes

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


def _pass_on(job: subprocess.Popen[bytes], pipes: selectors.BaseSelector) -> int:
    received: list[int] = []
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    previous = [signal.signal(s, lambda number, _: received.append(number)) for s in stops]
    nudged = None
    try:
        while (ready := pipes.select(0.05)) or job.poll() is None:
            for key, _ in ready:
                key.data.add(os.read(key.fd, 1 << 16))
            # A terminal's Ctrl-C reaches the launcher too, and a second one makes it hasty.
            if received and time.monotonic() - (nudged := nudged or time.monotonic()) > 1:
                job.send_signal(received[-1])
                nudged = time.monotonic() + 1
    finally:
        for number, handler in zip(stops, previous):
            signal.signal(number, handler)
        if job.poll() is None:
            job.terminate()
    for key in pipes.get_map().values():
        key.data.finish()
    status = job.wait()
    return 128 + received[0] if received else 128 - status if status < 0 else status


def run_job(command: Command, processes: int, prefix: bool) -> int:
    """Returns the job's exit status."""
    with tempfile.TemporaryDirectory(prefix="parallel-device-") as folder:
        with selectors.DefaultSelector() as pipes:
            try:
                for rank in range(min(processes, MOST_PIPED)):
                    for number, stream in ((1, sys.stdout), (2, sys.stderr)):
                        os.mkfifo(path := os.path.join(folder, f"{rank}.{number}"))
                        lines = _Lines(stream.buffer, f"[{rank}] ".encode() * prefix)
                        # Open for writing too, so that it never reads as ended.
                        pipes.register(os.open(path, os.O_RDWR), selectors.EVENT_READ, lines)
                arguments, environment = command(folder)
                return _pass_on(subprocess.Popen(arguments, env=environment), pipes)
            finally:
                for key in pipes.get_map().values():
                    os.close(key.fd)
