"""The controller's end of the instructions. It knows nothing of handles, and runs on one thread."""

import itertools
import pickle
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from collectives.backend import Shape, procfs
from parallel_device.fusion.loops import ERRORS
from parallel_device.script.control import instructions, tree, views
from parallel_device.script.control.instructions import Instruction, Remote
from parallel_device.script.control.ranks import Complaint, Errstate, Message, Outcome, Rank
from parallel_device.script.control.views import RawView, View
from parallel_device.script.control.windows import NewRoot, Operand, Window, WindowOp
from parallel_device.script.report import Report
from parallel_device.script.signatures import GRAPHS

CHECKED_FROM = 1 << 24  # bytes of a move for which the free memory is looked up first
FILLS = 0.9  # of the free memory, at most
MOST_RESULTS = 64  # of one call, that stay on the device

# A window as the C code describes it.
RawOp = tuple[int, tuple[int, ...], int]  # the number of its graph, its inputs and its target
RawOperand = tuple[int, RawView, tuple[int, ...]]
RawRoot = tuple[Shape, Shape, bool] | None
WindowKey = tuple[tuple[RawOp, ...], tuple[RawOperand, ...], tuple[RawRoot, ...], int]


class Controller:
    """Sends instructions down the tree, and follows them as one of the ranks."""

    def __init__(self, rank: Rank, report: Report | None = None) -> None:
        self.rank, self.holdings, self._report = rank, rank.holdings, report
        self.line = ""  # of the script, that the instructions are for
        self.errstate: Errstate = np.geterr()
        self._sent_errstate: Errstate = self.errstate
        self.released: list[int] = []
        self._numbers = itertools.count(-1, -MOST_RESULTS)  # the C code counts up
        self._windows: dict[WindowKey, tuple[int, Window]] = {}
        self._forgets_windows = False

    def new_numbers(self) -> range:
        return range(first := next(self._numbers), first - MOST_RESULTS, -1)

    def note_move(self, size: int, what: str) -> None:
        if self._report and size:
            self._report.moved(self.line, size, what)

    def attempt(self, instruction: Instruction) -> Outcome:
        errstate = None if self.errstate is self._sent_errstate else self.errstate
        released = tuple(self.released)
        message = Message(instruction, self.line, errstate, released, self._forgets_windows)
        if self.rank.comm.size > 1:
            tree.pass_on(self.rank.comm, pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        self._sent_errstate, self.released, self._forgets_windows = self.errstate, [], False
        return self.rank.follow(message)

    def _order(self, instruction: Instruction) -> Outcome:
        if (outcome := self.attempt(instruction)).error:
            raise outcome.error
        return outcome

    def dismiss(self) -> None:
        tree.pass_on(self.rank.comm, pickle.dumps(Message(None)))

    # ---- Moves ----

    def _spread(self, number: int, values: np.ndarray) -> None:
        self.holdings.outgoing = values
        try:
            self._order(instructions.Put(number, values.shape, values.dtype))
        finally:
            self.holdings.outgoing = None

    def put(self, number: int, values: np.ndarray) -> None:
        """Move a root to the device."""
        stored = values.ravel("K").reshape(views.stored_shape(values.shape, values.strides))
        self._spread(number, stored)
        self.note_move(values.nbytes, "moved to the device, where its ops repay that")

    def lend(self, values: np.ndarray) -> int:
        """Copies a host array to the device. Returns its number, to add to `released` later."""
        self._spread(number := self.new_numbers()[0], values)
        self.note_move(values.nbytes, "copied to the device, to meet an array that is there")
        return number

    def has_room(self, size: int) -> bool:
        return size < CHECKED_FROM or size <= FILLS * procfs.free_memory()

    def shapes_for(self, wanted: Iterable[Remote]) -> dict[int, Shape] | None:
        """Returns the new shapes that roots need to have these views; None if one has none."""
        by_root: dict[int, list[View]] = {}
        for x in wanted:
            by_root.setdefault(x.root, []).append(x.view)
        shapes = {}
        for root, own in by_root.items():
            stored = self.holdings.stored(root)
            if not stored or not (shape := views.shape_for(own, stored)):
                return None
            if shape != stored.shape:
                shapes[root] = shape
        return shapes

    def read(self, wanted: list[Remote], why: str) -> list[np.ndarray] | None:
        """Returns a C-ordered copy of each view, or None if the device can't make one of them."""
        if (shapes := self.shapes_for(wanted)) is None:
            return None
        size = sum(x.view.size * x.view.dtype.itemsize for x in wanted)
        outcome = self.attempt(instructions.Read(shapes, wanted)) if self.has_room(size) else None
        if outcome is None or isinstance(outcome.error, MemoryError):
            raise MemoryError(
                f"At {self.line}, an array of {size} bytes ({size / 1e6:,.0f} MB) must come from "
                f"the devices to the process that runs the script, since {why}. It doesn't fit "
                "there. Pass a copy of a part of it, such as x[::10].copy(); or give rank 0 more "
                "memory."
            )
        if outcome.error:
            raise outcome.error
        return outcome.result  # type: ignore[return-value]

    def bring(self, number: int, why: str) -> np.ndarray:
        """Returns a host copy of a root's elements, in their order in memory."""
        root = self.holdings.roots[number]
        found = self.read([Remote(number, View(0, root.dtype, root.shape, root.strides))], why)
        assert found is not None
        self.note_move(root.nbytes, f"moved to the host, since {why}")
        return found[0]

    def read_ahead(self, number: int, offset: int, count: int, step: int) -> np.ndarray | None:
        """Returns `count` elements of a root, `step` bytes apart; or None, as `read` may."""
        view = View(offset, self.holdings.roots[number].dtype, (count,), (step,))
        found = self.read([Remote(number, view)], why := "a loop reads its elements")
        self.note_move(sum(x.nbytes for x in found or ()), f"copied to the host, since {why}")
        return found[0] if found else None

    # ---- Windows ----

    def _learn(self, key: WindowKey, lines: Sequence[str]) -> tuple[int, Window]:
        if len(self._windows) >= instructions.MOST_WINDOWS:
            self._windows.clear()
            self._forgets_windows = True
        ops, operands, roots, _ = key
        return len(self._windows), Window(
            [WindowOp(GRAPHS[graph], *rest, line) for (graph, *rest), line in zip(ops, lines)],  # type: ignore[call-arg, arg-type]
            [Operand(root, View(*view), shifts) for root, view, shifts in operands],
            [root and NewRoot(*root) for root in roots],
        )

    def window(
        self,
        ops: tuple[RawOp, ...],
        operands: tuple[RawOperand, ...],
        roots: tuple[RawRoot, ...],
        numbers: tuple[int, ...],
        values: Sequence[np.ndarray],
        lines: Sequence[str],
        errors: int,
    ) -> tuple[bytes, float, bool] | None:
        """Run a window, whose roots have these numbers and whose other operands have these values.
        `errors` are the floating-point errors that warned when it was recorded.

        Returns each op's floating-point errors, how many instructions it was worth, and whether it
        was fused; or None if it must run on the host.
        """
        known = self._windows.get(key := (ops, operands, roots, errors))
        index, window = known or self._learn(key, lines)
        if window.reshapes(tuple(map(self.holdings.stored, numbers))) is None:
            return None
        self.line, self.errstate, sent = lines[0], _errstate_for(errors), list[bytes | int]()
        try:
            for x in values:
                is_large = x.ndim and x.size >= self.holdings.large_from
                sent.append(self.lend(x) if is_large else x.tobytes())
            self._windows[key] = index, window
            outcome = self._order(instructions.Run(index, None if known else window, numbers, sent))
        finally:
            self.released += (lent := [x for x in sent if isinstance(x, int)])
        was_replayed = bool(outcome.result)
        cost = len(lent) + (1 if was_replayed else len(ops))
        return _errors_by_op(window, outcome.complaints), cost, was_replayed and len(ops) > 1


@cache
def _errstate_for(errors: int) -> Errstate:
    return {"all": "ignore"} | {name: "warn" for name, bit in ERRORS.items() if errors & bit}


def _errors_by_op(window: Window, complaints: Sequence[Complaint]) -> bytes:
    errors = bytearray(len(window.ops))
    for complaint in complaints:
        errors[complaint.op] |= complaint.error_and_ufunc()[0]
    return bytes(errors)
