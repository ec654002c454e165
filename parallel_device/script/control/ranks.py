"""How each rank follows an instruction, and how all learn what came of it."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

import collectives
from collectives.backend import ON_BEHALF_OF, blas, procfs, settings, user_line
from parallel_device.core.context import setting
from parallel_device.core.pytree import BARE
from parallel_device.device import ParallelDevice
from parallel_device.distributed import dispatch
from parallel_device.distributed.agreement import WARNINGS_ARE_KEPT
from parallel_device.distributed.gather_warning import GatherWarning
from parallel_device.fusion.extension import driver
from parallel_device.fusion.loops import ERRORS
from parallel_device.script.compiling import COMPILER
from parallel_device.script.control import tree
from parallel_device.script.control.instructions import Holdings, Instruction
from parallel_device.spmd.bucketing import all_reduce_rows

MOST_GAIN = 0.5  # of an op's cost, by running it on many more cores, or on a GPU
# Ranks that have no more cores than the script's process can only spare its memory. That matters
# from this many elements, which take about as much as a rank's Python and MPI do.
FOR_MEMORY_FROM = 10_000_000
# NumPy's bit for each floating-point error, by its warning's first words. It warns in this order.
ERROR_BITS = {
    "divide by zero": ERRORS["divide"],
    "overflow": ERRORS["over"],
    "underflow": ERRORS["under"],
    "invalid value": ERRORS["invalid"],
}

Errstate = Mapping[str, object]


class Message(NamedTuple):
    """An instruction, and what goes with it. With none, the job ends."""

    instruction: Instruction | None
    line: str = ""  # of the script
    errstate: Errstate | None = None  # if it has changed
    released: tuple[int, ...] = ()  # the roots that the script has let go of
    forgets_windows: bool = False


class Complaint(NamedTuple):
    """A warning that a rank has kept back."""

    category: type[Warning]
    text: str
    op: int  # of a window

    def error_and_ufunc(self) -> tuple[int, str]:
        """Returns a floating-point warning's bit and its ufunc's name; for any other, 0 first."""
        words, _, ufunc = self.text.partition(" encountered in ")
        return ERROR_BITS.get(words, 0), ufunc


class Outcome(NamedTuple):
    """What came of an instruction, on any rank."""

    result: object
    error: Exception | None
    complaints: list[Complaint]


class Share(NamedTuple):
    """What a process brings to the job."""

    cores: float
    cores_alone: float  # that it could use while the other ranks are idle
    bytes: float
    large_from: int


class WhileKeeping:
    """A filter's pattern that fits every warning of an instruction's, and none of the script's."""

    def match(self, text: str) -> bool:
        return WARNINGS_ARE_KEPT.get()


_FILTER = ("always", WhileKeeping(), Warning, None, 0)


@contextmanager
def keeping_warnings(complaints: list[Complaint]) -> Iterator[None]:
    """Collects warnings in `complaints`. `catch_warnings` would make the script's warnings forget
    that they have been shown, and would undo what its other threads do to the filters."""
    module = vars(warnings)
    filters, usual = module["filters"], module["_showwarnmsg"]

    def keep(message: warnings.WarningMessage) -> None:
        if not WARNINGS_ARE_KEPT.get():
            return usual(message)
        if isinstance(message.message, GatherWarning):  # no call may gather onto every rank
            raise message.message
        op = getattr(user_line(), "op", 0)
        complaints.append(Complaint(message.category, str(message.message), op))

    filters.insert(0, _FILTER)
    module["_showwarnmsg"] = keep
    try:
        with setting(WARNINGS_ARE_KEPT, True):
            yield
    finally:
        module["_showwarnmsg"] = usual
        with suppress(ValueError):
            filters.remove(_FILTER)


def _portable(error: Exception | None) -> Exception | None:
    """Returns a picklable copy of an error, without notes on devices, unknown to the script."""
    if error is None:
        return None
    vars(error).pop("__notes__", None)
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _in_numpys_order(complaints: list[Complaint]) -> list[Complaint]:
    """Sorts the warnings of several ranks as one process would have given those of each ufunc."""
    ufuncs: dict[str, int] = {}

    def place(complaint: Complaint) -> tuple[int, int]:
        error, ufunc = complaint.error_and_ufunc()
        return ufuncs.setdefault(ufunc, len(ufuncs)), error

    return sorted(complaints, key=place)


class Rank:
    """One process of the job. Making one is collective."""

    def __init__(self, comm: collectives.Communicator) -> None:
        self.comm, self.device = comm, ParallelDevice(comm=comm)
        dispatch.enable(self.device)
        self.device.drift = None  # all ranks follow the one controller
        cores, alone = blas.host_share(), len(settings.cores())
        usable, memory = min(alone, settings.threads_alone()), procfs.free_memory()
        own = Share(cores, usable, memory * cores / alone, settings.distribute_from())
        self.shares = [Share(*row) for row in comm.all_gather(np.array([own])).tolist()]
        first, all_cores = self.shares[0], sum(share.cores for share in self.shares)
        # The part of an op's cost that the device saves, over the script's process by itself.
        self.gain = MOST_GAIN * max(round(1 - first.cores_alone / all_cores, 6), 0)
        self.gain = MOST_GAIN if self.device.gpus else self.gain
        large_from = int(first.large_from)
        is_for_memory = not self.gain and large_from == settings.DISTRIBUTE_FROM
        starts_from = FOR_MEMORY_FROM if is_for_memory else large_from
        self.holdings = Holdings(self.device, large_from, starts_from)

    def _has_news(self, has_own: bool) -> bool:
        """Tells whether any rank has an error or a warning. One that failed comes here while the
        others are in some collective. That ends in a MismatchError, and they come here too."""
        flag = int(has_own) if self.device.gpus else np.int64(has_own)
        rows = [([flag], "max", None, BARE.paths, "the end of an instruction")] * self.device.count
        while True:
            try:
                return bool(all_reduce_rows(self.device, rows)[0][0])
            except collectives.MismatchError:
                continue

    def _agree(self, own: Outcome) -> Outcome:
        news = (_portable(own.error), own.complaints) if own.error or own.complaints else None
        reports = [news] if news else []
        if self.comm.size > 1 and self._has_news(bool(news)):
            sent = pickle.dumps(news).hex().encode() + b" " if news else b""
            words = self.comm.all_gather(np.frombuffer(sent, np.uint8)).tobytes().split()
            reports = [pickle.loads(bytes.fromhex(word.decode())) for word in words]
        errors = [error for error, _ in reports if error]
        errors.sort(key=lambda error: isinstance(error, collectives.MismatchError))
        complaints = [*dict.fromkeys(each for _, found in reports for each in found)]
        complaints = _in_numpys_order(complaints) if len(reports) > 1 else complaints
        return Outcome(own.result, next(iter(errors), None), complaints)

    def follow(self, message: Message) -> Outcome:
        """Follows an instruction. All get the first error and everyone's warnings. Collective."""
        assert message.instruction is not None
        for number in message.released:
            self.holdings.release(number)
        if message.forgets_windows:
            self.holdings.windows.clear()
        if message.errstate:
            np.seterr(**message.errstate)  # type: ignore[arg-type]
        result, error, complaints = None, None, list[Complaint]()
        with setting(ON_BEHALF_OF, message.line), keeping_warnings(complaints):
            try:
                result = message.instruction.follow(self.holdings)
            except Exception as raised:
                error = raised.with_traceback(None)
            return self._agree(Outcome(result, error, complaints))

    def serve(self) -> None:
        """Follows instructions, as a worker, until the script has ended."""
        if driver:
            driver.pool_enter()
        while (message := pickle.loads(tree.next_message(self.comm))).instruction is not None:
            self.follow(message)
        COMPILER.finish()
