"""When the ranks' keys differ: are their calls still compatible, and if not, what to tell them.

Every rank judges the same gathered records, so all raise or none does.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from collectives.arrays import dtypes
from collectives.core.call import FROM_ROOT, WITHOUT_DATA, Call, Header, out_problem
from collectives.core.plan import Plan
from collectives.errors import name_ranks

SETTINGS = ("op", "root", "axis", "concat_axis", "groups", "pairs")


class Record(NamedTuple):
    header: Header
    out: Any  # (shape, dtype name), if one was given
    error: str


class Disagreement(Exception):
    """`about` says what differs; `faults` are the bad arguments that show only now, by rank."""

    def __init__(self, about: str, advice: str, faults: dict[int, Exception] | None = None) -> None:
        self.about, self.advice, self.faults = about, advice, faults or {}


def encode(call: Call) -> list[Any]:
    header, out = call.header, call.out
    code = None if header.dtype is None else dtypes.code_of(header.dtype)
    error = f"{type(call.error).__name__}: {call.error}" if call.error else ""
    return [
        header._replace(dtype=code),
        None if out is None else [out.shape, out.dtype.name],
        error,
    ]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def decode(encoded: list[Any]) -> Record:
    fields, out, error = encoded
    header = Header(*_tuples(fields))
    return Record(
        header._replace(dtype=header.dtype and dtypes.from_code(header.dtype)), out, error
    )


def _require_equal(about: str, values: Sequence[Any], advice: str = "") -> None:
    if any(value != values[0] for value in values):
        raise Disagreement(
            f"disagree on {about}", advice or f"Pass the same {about} on every rank."
        )


def judge(records: Sequence[Record]) -> Plan | None:
    """The plan for calls that fit together (None if they carry no array), else Disagreement."""
    headers = [record.header for record in records]
    if any(record.error for record in records):
        raise Disagreement("can't go on, because of a bad argument", "")
    same_order = "Every rank must make the same collectives in the same order."
    _require_equal("the collective", [header[:2] for header in headers], same_order)
    notes = [header.note for header in headers]
    _require_equal("what they pass", notes, "Pass the same structure on every rank.")
    first = headers[0]
    if first.kind in WITHOUT_DATA:
        return None
    _require_equal("root", [header.root for header in headers])
    if first.kind in FROM_ROOT:
        first = headers[first.root]
        ndim = len(first.shape)
        headers = [
            first._replace(axis=h.axis + ndim if h.axis and h.axis < 0 else h.axis, gpu=h.gpu)
            for h in headers
        ]
    _require_equal("dtype", [h.dtype for h in headers], "Convert to one dtype first, with astype.")
    _require_equal("the number of dimensions", [len(h.shape) for h in headers], "Reshape first.")
    for setting in SETTINGS:
        _require_equal(setting, [getattr(header, setting) for header in headers])
    plan = Plan(first, headers)
    _require_fitting_shapes(plan)
    faults = {
        rank: problem
        for rank, record in enumerate(records)
        if record.out
        and (problem := out_problem(record.out, plan.arrivals(rank).shape, plan.dtype))
    }
    if faults:
        raise Disagreement("can't go on, because of a bad argument", "", faults)
    return plan


def _require_fitting_shapes(plan: Plan) -> None:
    axis = plan.join_axis
    if axis is not None:
        advice = f"Only the length along axis {axis} may differ."
    elif plan.reduces:
        advice = "Pad the arrays to one shape, or reduce each one locally first."
    else:
        return
    for group in plan.header.groups or [range(plan.size)]:
        shapes = [[n for i, n in enumerate(plan.shapes[rank]) if i != axis] for rank in group]
        _require_equal("shape", shapes, advice)


def _describe(rank: int, record: Record, fault: Exception | None, common: set[str]) -> str:
    header = record.header
    if record.error or fault:
        return f"a bad argument ({(record.error or f'ValueError: {fault}').rstrip('.')})"
    items = header.note.split("; ") if header.note else []
    own = [item for item in items if len(items) <= 4 or item not in common][:6]
    parts = ["[" + ", ".join(own + ["..."] * (len(own) < len(items))) + "]"] if items else []
    if header.dtype is not None and (header.kind not in FROM_ROOT or header.root == rank):
        parts.append(f"{header.dtype.name} of shape {header.shape}")
    for setting in SETTINGS:
        if (value := getattr(header, setting)) is not None:
            split = setting == "axis" and header.kind == "all_to_all"
            parts.append(f"{'split_axis' if split else setting}={value!r}")
    return f"{', '.join(parts) or 'nothing'} to {header.name}"


def explain(problem: Disagreement, records: Sequence[Record], lines: Sequence[str]) -> str:
    """The message, with ranks that did the same thing on the same line named together."""
    alike = defaultdict(list)
    common = set.intersection(*(set(record.header.note.split("; ")) for record in records))
    for rank, (record, line) in enumerate(zip(records, lines)):
        what = _describe(rank, record, problem.faults.get(rank), common)
        alike[f"{what} at {line}"].append(rank)
    rows = ";\n  ".join(f"{name_ranks(ranks)} passed {what}" for what, ranks in alike.items())
    return f"the ranks {problem.about}:\n  {rows}\n{problem.advice}".strip()
