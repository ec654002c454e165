"""Compares the observer's logs."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Event = dict[str, Any]
Key = tuple[Any, ...]  # kind, what, the user's lines from the innermost out, and a count
Log = dict[Key, Event]


class Difference(NamedTuple):
    """A value that isn't what it should be, and what to tell the user."""

    key: Key
    text: str


def read_logs(folder: Path) -> list[Log]:
    logs = []
    for path in sorted(folder.glob("*.jsonl"), key=lambda path: int(path.stem)):
        lines = path.read_text().split("\n")[:-1]  # a killed rank may leave half a line
        logs.append({tuple(event["key"]): event for event in map(json.loads, lines)})
    return logs


def line_of(key: Key) -> str:
    return key[2] if len(key) > 3 else "an unknown line"


def contrast(a: Event, b: Event, scale: float = 0) -> tuple[str, str] | None:
    """How two values differ beyond rounding; `scale` is the size of others from the same line."""
    if a["shape"] != b["shape"]:
        return f"shape {tuple(a['shape'])}", f"shape {tuple(b['shape'])}"
    left, right = (np.array(event.get("values", [])) for event in (a, b))
    if left.shape != right.shape:
        return "one dtype", "another"
    if "digest" in a and "digest" in b:
        if a["digest"] == b["digest"]:
            return None
        wrong = left != right
    else:
        eps = np.finfo(np.float32 if a["single"] or b["single"] else np.float64).eps
        size = np.abs(left[np.isfinite(left)]).max(initial=0)
        tolerance = np.sqrt(eps) * size + 64 * eps * max(scale, 1)
        if not (wrong := ~np.isclose(right, left, rtol=0, atol=tolerance, equal_nan=True)).any():
            return None
    index = int(np.argmax(wrong)) if wrong.any() else None
    if index is None or (index >= len(left) - 2 and np.prod(a["shape"]) > len(left) - 2 > 60):
        return "some values", "others"
    among = " among its values" * bool(a["shape"])
    return f"{left[index]:.9g}{among}", f"{right[index]:.9g}"


def _grows_with_devices(serial: Event, parallel: Event, devices: int) -> bool:
    shapes = serial["shape"], parallel["shape"]
    return len(shapes[0]) == len(shapes[1]) and any(b == a * devices != 0 for a, b in zip(*shapes))


class Comparison:
    """The log of the run on one device, against those of the ranks of the run on several."""

    def __init__(self, serial: Log, ranks: list[Log], devices: int) -> None:
        self._serial, self._ranks, self._devices = serial, ranks, devices
        self.compared: set[Key] = set()
        self.skipped: dict[str, dict[str, None]] = defaultdict(dict)  # lines, by reason
        self._scales: dict[Key, float] = defaultdict(float)
        for key, event in serial.items():
            finite = [abs(value) for value in event.get("values", []) if np.isfinite(value)]
            self._scales[key[:-1]] = max([self._scales[key[:-1]], *finite])

    def skip(self, key: Key, reason: str) -> None:
        self.compared.discard(key)
        self.skipped[reason][line_of(key)] = None

    def differences(self) -> Iterator[Difference]:
        """In the order of the program."""
        for key in dict.fromkeys(key for log in self._ranks for key in log):
            events = [(rank, log[key]) for rank, log in enumerate(self._ranks) if key in log]
            text = self._read(key, events) if key[0] == "read" else self._replica(key, events)
            if text:
                yield Difference(key, text)
        for key in self._serial:
            if key[0] == "read" and not any(key in log for log in self._ranks):
                self.skip(key, "only the run on one device got there that often")

    def _replica(self, key: Key, events: list[tuple[int, Event]]) -> str:
        (first, model), *others = events
        for rank, event in others:
            if found := contrast(model, event):
                return (
                    f"{key[1]} counts as replicated, but has {found[0]} on rank {first} and "
                    f"{found[1]} on rank {rank}.\nA host value differs between the processes. Seed "
                    "host generators, use par.all_reduce(x.shape[0]) for a length, and make arrays "
                    "of a local length from the data, as in np.zeros_like(x)."
                )
        return ""

    def _read(self, key: Key, events: list[tuple[int, Event]]) -> str:
        serial = self._serial.get(key)
        for _, event in events:
            if serial is None:
                self.skip(key, "the run on one device didn't get there that often")
            elif event["excuse"]:
                self.skip(key, event["excuse"])
            elif _grows_with_devices(serial, event, self._devices):
                self.skip(key, "it has an entry for each device")
            elif found := contrast(serial, event, self._scales[key[:-1]]):
                turn = f" (pass {key[-1]} through this line)" * (key[-1] > 1)
                return (
                    f"the value that leaves the device{turn} differs: {found[0]} on one device, "
                    f"and {found[1]} on {self._devices}.\nLook before this line for a forgotten or "
                    "doubled all_reduce, a mean of the devices' means, or a division by a local "
                    "length."
                )
            else:
                self.compared.add(key)
        return ""
