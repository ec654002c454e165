"""A fused group as a function. It gives the bits and the warnings of its steps, or runs those."""

import contextlib
import math
import operator
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from collectives.backend import profile
from parallel_device.core.types import Kwargs, Part
from parallel_device.distributed.agreement import errstate
from parallel_device.tracing.fusion.extension import driver
from parallel_device.tracing.fusion.graph import Graph, Kind, Node
from parallel_device.tracing.fusion.stages import Plan

FLAGS = {"divide": 1, "over": 2, "under": 4, "invalid": 8}  # as NumPy numbers them
Found = dict[Node, int]  # the flags that each has raised


def _watched(modes: Kwargs) -> int:
    return sum(FLAGS[error] for error, mode in modes.items() if mode != "ignore")


def _evaluated(node: Node, args: Sequence[np.ndarray]) -> np.ndarray:
    if node.ufunc and node.kind is Kind.REDUCE:
        return node.ufunc.reduce(args[0], 1, node.dtype, keepdims=True)
    args = [arg[:, :1] for arg in args] if node.per_row else args
    if node.ufunc:
        return node.ufunc(*args)
    return np.where(*args) if node.kind is Kind.WHERE else args[0].astype(node.dtype)


class Kernel:
    """Called with the group's inputs, it returns a list of its new arrays.

    `places` says where each of the plan's arrays is among the inputs, the constants and the new
    arrays, in that order. Each new array is an input that may be written over, by its position, or
    what a function makes. `unfused` runs the steps.
    """

    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        places: list[int],
        constants: list[np.ndarray],
        new: list[int | Callable[[], np.ndarray]],
        unfused: Callable[..., list[Part]],
    ) -> None:
        self.plan, self._constants, self._new = plan, constants, new
        self._pick = operator.itemgetter(*places)
        self._unfused = unfused
        self._nodes = [node for node in graph.nodes if not node.access]
        self._own_modes = [*{repr(node.errors): node.errors for node in self._nodes}.values()]
        self._last_state: tuple[object, int] = (self, 0)
        self._tiles = graph.size / math.prod(plan.tile)
        self._run: Callable[..., list[Found] | None] | None = None

    def link(self, addresses: Mapping[str, int]) -> None:
        plan = self.plan
        stages = [x._replace(function=addresses.get(x.function, x.function)) for x in plan.stages]  # type: ignore[arg-type]
        with contextlib.suppress(LookupError):  # this NumPy keeps an inner loop to itself
            self._run = driver.Loop(plan.shape, plan.tile, plan.slots, stages).run

    def __call__(self, *inputs: Part) -> list[Part]:
        state, watched = self._last_state
        if state is not errstate():
            watched = 0
            for own in self._own_modes:
                watched |= _watched({**np.geterr(), **own})
            self._last_state = (errstate(), watched)
        if self._run is not None:
            new = [inputs[x] if isinstance(x, int) else x() for x in self._new]
            found = self._run(
                watched, self._explain, *self._pick([*inputs, *self._constants, *new])
            )
            if found:
                self._report(found)
            if found is not None:
                return new
            del new
        return self._unfused(*inputs)

    def _explain(self, loads: list[np.ndarray]) -> Found:
        """A tile has raised a floating-point flag. NumPy computes it again, to tell where."""
        values, raised = dict(zip(self.plan.loads, loads)), dict[Node, int]()
        heard: list[int] = []
        with np.errstate(all="call", call=lambda _, flags: heard.append(flags)):
            for node in self._nodes:
                values[node] = _evaluated(node, [values[arg] for arg in node.args])
                if heard:
                    raised[node], heard[:] = heard[0], []
        return raised

    def _report(self, found: list[Found]) -> None:
        if len(found) > max(self._tiles / 2, 8):  # then the steps alone are faster
            self._run = None
        for node in self._nodes:
            flags = 0
            for raised in found:
                flags |= raised.get(node, 0)
            if flags:
                with np.errstate(**node.errors):
                    driver.report(node.name, flags)


def profiled(kernel: Kernel, name: str, rank: int, line: str, /, *inputs: Part) -> list[Part]:
    began, results = time.time_ns(), kernel(*inputs)
    profile.record(name, "op", rank, began, bytes=sum(x.nbytes for x in results), line=line)
    return results
