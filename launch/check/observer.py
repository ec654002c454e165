"""Runs the user's script under a layer that logs what leaves the device, and what is replicated."""

import hashlib
import json
import os
import sys
import weakref
from collections import Counter
from pathlib import Path
from typing import IO, Any

import numpy as np

from collectives.backend import distance_from_cause, is_ours, launchers, line_of, summarise, to_host
from launch.rank import run_program
from parallel_device.core.arguments import substitute, tensors_in
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.context import LAYERS, Layer, Stack
from parallel_device.core.dispatch import descend
from parallel_device.core.op import Op
from parallel_device.core.primitives import copied_in
from parallel_device.core.state import Storage
from parallel_device.core.tensor import ParallelTensor
from parallel_device.core.types import Args, Json, Kwargs

SAMPLES = 64
# From each line, this many values are logged; after that, those whose number is a power of two.
LOGGED = {"read": 4096, "replica": 32}


def summary(value: object) -> Json:
    """Samples from all over a value, and two sums that any element moves."""
    array = np.asarray(to_host(value))
    facts: Json = {"shape": list(array.shape)}
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        return {**facts, "digest": hashlib.sha256(repr(array.tolist()).encode()).hexdigest()}
    if array.dtype.kind in "biu":
        facts["digest"] = hashlib.sha256(array.astype(np.int64).tobytes()).hexdigest()
    flat = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64).ravel()
    flat = flat.view(np.float64)
    picks = flat[np.linspace(0, flat.size - 1, min(flat.size, SAMPLES)).astype(np.intp)].tolist()
    if flat.size > SAMPLES:
        with np.errstate(all="ignore"):
            finite = np.where(np.isfinite(flat), flat, 0)
            wave = np.cos(np.arange(flat.size))
            picks += [float(np.abs(finite).max()), float(finite @ wave / np.sqrt(flat.size))]
    return {**facts, "values": picks}


class Observer(Layer):
    """Writes a line of JSON for each value that leaves the device, or counts as replicated."""

    def __init__(self, log: IO[str]) -> None:
        self._log = log
        self._seen: Counter[tuple[str, ...]] = Counter()
        self._random: dict[int, bool] = {}  # tensors that depend on a device's own random stream
        self._random_storages: set[Storage | None] = set()
        self._has_own_streams = False
        self._single = False  # whether anything was computed in less than float64

    def _is_random(self, tensor: ParallelTensor) -> bool:
        return id(tensor) in self._random or tensor._storage in self._random_storages

    def _record(self, kind: str, what: str, value: object, excuse: str = "") -> None:
        """`excuse` says why the value needn't equal the serial run's."""
        lines, frame = [], sys._getframe(1)
        while frame.f_back is not None:
            if not is_ours(frame) and frame.f_globals is not globals():
                lines.append(line_of(frame, frame.f_lineno))
            frame = frame.f_back
        key = (kind, what, *lines)
        self._seen[key] += 1
        if (count := self._seen[key]) <= LOGGED[kind] or count.bit_count() == 1:
            event = {"key": [*key, count], "excuse": excuse, "single": self._single}
            self._log.write(json.dumps({**event, **summary(value)}) + "\n")

    def handle(
        self, below: Stack, device: BaseParallelDevice | None, op: Op, args: Args, kwargs: Kwargs
    ) -> Any:
        operands: list[object] = []
        substitute((args, kwargs), operands.append)
        for host in () if op.collective else operands:
            if isinstance(host, np.ndarray | np.floating):
                self._record("replica", f"the host value given to {op.bare_name}", host)
        result = descend(below, device, op, args, kwargs)
        inputs, targets = tensors_in(operands), tensors_in(op.written(args, kwargs))
        outputs = tensors_in(result) + targets
        own_stream = op.stateful and getattr(result if op.opaque else args[0], "varying", False)
        self._has_own_streams |= own_stream
        # What `device.run` and `pack` give arrives as this op; no layer saw how it was made.
        unseen = op is copied_in and bool(inputs) and self._has_own_streams
        random = own_stream or unseen or any(map(self._is_random, inputs))
        if random:
            self._random_storages.update(target._storage for target in targets)
        for tensor in outputs:
            self._single |= tensor.dtype.name in ("float32", "complex64", "float16", "bfloat16")
            if random:
                weakref.finalize(tensor, self._random.pop, id(tensor), None).atexit = False
                self._random[id(tensor)] = True
            if tensor.replicated and not op.collective:
                self._record("replica", f"the result of {op.bare_name}", tensor._parts[0])
        return result

    def read(self, tensor: ParallelTensor, how: str, value: object) -> None:
        excuse = "it depends on device.rng, whose numbers depend on the devices"
        self._record("read", how, value, excuse * self._is_random(tensor))

    def shown(self, tensor: ParallelTensor) -> None:
        self.read(tensor, "printing", tensor._parts[0])

    def escape(self, tensor: ParallelTensor, how: str) -> None:
        if tensor.replicated and how in ("device.unpack", "par.save"):
            self.read(tensor, how, tensor._parts[0])
        elif how in ("device.unpack", "par.save"):
            self._record("read", how, 0, "it is a device's own value")


def main(folder: str, program: str) -> None:
    found = launchers.detect()
    rank = found.rank if found else 0
    np.random.seed(rank)  # unseeded, it differs between ranks; but rank 0 repeats the serial run
    log = open(os.path.join(folder, f"{rank}.jsonl"), "w", buffering=1)
    LAYERS.set((Observer(log),))
    try:
        run_program(folder, program)
    except Exception as error:
        Path(folder, f"{distance_from_cause(error)}-{rank}.error").write_text(summarise(error))
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
