"""A team: the ranks of one member, and the one path that all their collectives take.

A communicator is a team of one local rank. A device has a rank for each component, and one thread
can drive them all, with no hand-off, by passing a call for each.
"""

import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from collectives import profile, settings
from collectives.arrays.devices import CPU, current_gpu
from collectives.core import consistency as agreement
from collectives.core import execution as movers
from collectives.core.call import FROM_ROOT, WITHOUT_DATA, Call, Header, key_of
from collectives.core.execution import Backend, HostBackend
from collectives.core.plan import Plan, plan_for_equals
from collectives.errors import MismatchError, PeerError, name_ranks, user_line
from collectives.progress.group import ProcessGroup
from collectives.transports import nccl

UNLIKE = 1  # the key of a member that needs everyone's headers in any case


class Rejected(Exception):
    """The call was not made, and every rank knows. `errors` has one for each local rank."""

    def __init__(self, errors: Sequence[Exception]) -> None:
        self.errors = errors

    def first_cause(self) -> Exception:
        return min(self.errors, key=lambda error: isinstance(error, MismatchError))


class Executor:
    def __init__(self, group: ProcessGroup, counts: Sequence[int] | None = None) -> None:
        """`counts` says how many ranks each member has; the default is one."""
        counts = counts or [1] * group.size
        group.ranks = [range(stop - n, stop) for n, stop in zip(counts, accumulate(counts))]
        self.group, self.ranks, self.size = group, group.ranks[group.rank], sum(counts)
        self.members = [member for member, count in enumerate(counts) for _ in range(count)]
        self._host = HostBackend(group, self.members)
        self._nccl: Backend | str | None = None  # or why there is none; asked on first use
        self._staged = False

    @property
    def transport(self) -> str:
        if self._staged:
            return f"{self.group.transport.name}+staged"
        return "nccl" if isinstance(self._nccl, nccl.NcclBackend) else self.group.transport.name

    def execute(self, calls: Sequence[Call], spent: bool = False) -> list[Any]:
        """Make a collective, with a call for each local rank, and return their results.

        `spent` means that a fast path has claimed the group, and found that the keys differ.
        """
        if not spent:
            self.group.claim()
        try:
            return self.attempt(calls, spent)
        except Rejected as refusal:
            error = refusal.first_cause()
        finally:
            self.group.release()
        raise error

    def attempt(self, calls: Sequence[Call], spent: bool = False) -> list[Any]:
        """As `execute`, for a caller that has claimed the group. Raises Refusal."""
        group = self.group
        group.require_usable()
        group.doing, group.origin = calls[0].header.name, calls[0].origin
        if not spent:
            group.count_call()
        try:
            if profile.timeline is not None:
                return self._profiled(calls)
            return self._run(calls, spent)
        except Rejected:
            raise
        except BaseException as error:
            if group.size > 1:  # the others may be anywhere in the call
                group.fail(error)
            if bad := next((call.error for call in calls if call.error), None):
                raise bad from None
            raise

    def _run(self, calls: Sequence[Call], spent: bool) -> list[Any]:
        """First suppose that all ranks made the same call, which one key can confirm. Only if
        they didn't are the headers themselves gathered."""
        header, transport = calls[0].header, self.group.transport
        alike, plan = self._suppose_alike(calls)
        if not spent:
            key = key_of(header) if alike else UNLIKE
            if plan and plan.everywhere and (self._nccl or not header.gpu):
                mover = self._mover(calls, header.gpu)
                if results := movers.reduce_everywhere(plan, calls, self.ranks, mover, key):
                    return results
            elif (self.group.size == 1 or transport.agree(key)) and alike:
                return self._carry_out(plan, calls, header.gpu)
        return self._carry_out(*self._compare(calls))

    def _suppose_alike(self, calls: Sequence[Call]) -> tuple[bool, Plan | None]:
        header = calls[0].header
        if header.kind == "bad" or any(call.header != header for call in calls):
            return False, None
        if header.kind in WITHOUT_DATA:
            return True, None
        if header.dtype is None or not header.dtype.isnative:
            return False, None
        if header.kind == "scatter" and not 0 <= header.axis < len(header.shape):
            return False, None
        plan = plan_for_equals(header, self.size)
        for rank, call in zip(self.ranks, calls):
            out = call.out
            if out is not None and (out.shape, out.dtype) != (
                plan.arrivals(rank).shape,
                plan.dtype,
            ):
                return False, None
        return True, plan

    def _gather(self, values: list[Any]) -> list[Any]:
        """Every rank's value, from a list with each local rank's."""
        return [value for member in self.group.transport.gather_json(values) for value in member]

    def _compare(self, calls: Sequence[Call]) -> tuple[Plan | None, Sequence[Call], bool]:
        encoded = self._gather([agreement.encode(call) for call in calls])
        records = [agreement.decode(record) for record in encoded]
        try:
            plan = agreement.judge(records)
        except agreement.Disagreement as problem:
            lines = self._gather([user_line(call.origin) for call in calls])
            self._require_nobody_finished([record.header for record in records], lines)
            text = agreement.explain(problem, records, lines)
            raise Rejected(
                [
                    call.error or problem.faults.get(rank) or MismatchError(text)
                    for rank, call in zip(self.ranks, calls)
                ]
            ) from None
        on_gpus = [record.header.gpu for record in records]
        if plan and plan.kind in FROM_ROOT and plan.header.gpu:
            for call in calls:  # a rank that gave no array receives on its current GPU
                call.device = call.device or current_gpu()
            on_gpus = self._gather([bool(call.device and call.device.gpu) for call in calls])
        if any(on_gpus) and not all(on_gpus):
            self._permit_staging("CPU arrays take part")
            self._staged = True
        return plan, calls, all(on_gpus)

    def _require_nobody_finished(self, headers: list[Header], lines: list[str]) -> None:
        finished = [rank for rank, header in enumerate(headers) if header.kind == "finish"]
        if finished:
            rank = next(rank for rank in range(self.size) if rank not in finished)
            error = PeerError(
                f"rank {rank} waits in {headers[rank].name} at {lines[rank]}, but "
                f"{name_ranks(finished)} returned from the function given to device.run. "
                "Every device must make the same collectives."
            )
            self.group.fail(error, cause=str(error))
            raise error

    def _permit_staging(self, reason: str) -> None:
        if settings.transport() == "nccl":
            text = f"PARALLEL_DEVICE_TRANSPORT is nccl, but {reason}. Set it to auto to stage."
            raise Rejected([RuntimeError(text) for _ in self.ranks])

    def _mover(self, calls: Sequence[Call], on_gpus: bool) -> Backend:
        if not on_gpus:
            return self._host
        if self._nccl is None:
            gpus = [(call.device or CPU).index for call in calls]
            self._nccl = nccl.connect(self.group, self.ranks, gpus)
        self._staged = isinstance(self._nccl, str)
        if isinstance(self._nccl, str):
            self._permit_staging(self._nccl)
            return self._host
        return self._nccl

    def _carry_out(self, plan: Plan | None, calls: Sequence[Call], on_gpus: bool) -> list[Any]:
        if plan is None:
            sharing = calls[0].header.kind == "share"
            return [self._gather([call.x for call in calls]) if sharing else None] * len(calls)
        mover = self._mover(calls, on_gpus)
        if plan.everywhere:
            return movers.reduce_everywhere(plan, calls, self.ranks, mover, None) or []
        return movers.route(plan, calls, self.ranks, mover)

    def _profiled(self, calls: Sequence[Call]) -> list[Any]:
        """Meet first, so that waiting is timed apart from transfer."""
        began = time.time_ns()
        self.group.transport.agree(0)
        met = time.time_ns()
        results = self._run(calls, False)
        profile.record_collective(self.group, calls, results, began, met)
        return results
