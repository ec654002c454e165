"""Derivatives of collectives: each is transposed as the linear map on all devices that it is.

all_reduce      itself                      all_to_all   all_to_all back, at the forward lengths
all_gather      reduce_scatter, at the      permute      the inverse permutation
                forward lengths             broadcast    a sum, kept on the root
reduce_scatter  all_gather
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from collectives.core.call import partition
from collectives.core.plan import along, split_bounds
from parallel_device.autodiff.primitives import Shape, each, full, kept_if, shapes_of
from parallel_device.autodiff.rules.movement import spread_to
from parallel_device.autodiff.rules.reductions import axes_of, unreduced
from parallel_device.autodiff.rules.table import Pullbacks, composite, rule
from parallel_device.core.dispatch import apply
from parallel_device.core.ops import primitive
from parallel_device.core.pytree import BARE
from parallel_device.core.tensor import ParallelTensor, PerDevice, tensors_in
from parallel_device.spmd.communication import ALL_REDUCE, MOVE, move
from parallel_device.spmd.exact_sum import exact_sum_rows

BACKWARD = "in a backward pass"


def sum_over_devices(leaves: list[Any], op: str = "sum", groups: Any = None) -> list[Any]:
    paths = BARE.paths if len(leaves) == 1 else tuple(f"[{i}]" for i in range(len(leaves)))
    return apply(ALL_REDUCE, (leaves, op, groups, paths, BACKWARD))


def _all_reduce_back(g: list[Any], op: str, groups: Any) -> list[Any]:
    totals = iter(sum_over_devices([c for c in g if c is not None], op, groups))
    return [c if c is None else next(totals) for c in g]


@rule(ALL_REDUCE, linear=True, lists=True)
def _all_reduce(out: Any, leaves: Any, op: str, groups: Any, *_: Any) -> Pullbacks:
    return [(_all_reduce_back, op, groups)]


def _reduce_gathered(device: Any, x: Any, op: str, groups: Any) -> Any:
    if type(x) is not ParallelTensor or x.dtype.kind in "biu":
        return apply(ALL_REDUCE, ([x], op, groups, BARE.paths, ""), device=device)[0]
    return getattr(move(device, x[None], "all_gather", axis=0, groups=groups), op)(0)


@composite(ALL_REDUCE)
def _nonlinear_all_reduce(leaves: Any, op: str, groups: Any, *_: Any) -> Any:
    if op not in ("prod", "min", "max"):
        return NotImplemented
    device = tensors_in(leaves)[0]._device
    return [_reduce_gathered(device, x, op, groups) for x in leaves]


def _in_group(device: Any, groups: Any) -> tuple[PerDevice, PerDevice]:
    """Each local device's group size, and its position in its group."""
    rows = partition(groups, device.size) if groups is not None else [range(device.size)]
    own = [next(row for row in rows if rank in row) for rank in device.local_ids]
    positions = [row.index(rank) for row, rank in zip(own, device.local_ids)]
    return PerDevice([len(row) for row in own], True), PerDevice(positions, True)


def _piece(shape: Shape, axis: int, count: int, position: int) -> Any:
    return along(axis % len(shape), *split_bounds(shape[axis], count, position))


@composite(MOVE)
def _nonlinear_reduce_scatter(x: Any, kind: str, settings: dict[str, Any]) -> Any:
    if settings.get("op") not in ("prod", "min", "max"):
        return NotImplemented
    whole = _reduce_gathered(x._device, x, settings["op"], settings["groups"])
    where = _in_group(x._device, settings["groups"])
    return whole[each(x, _piece, shapes_of(x), settings["axis"], *where)].copy()


@primitive(no_alias=True, raw=True, varying=lambda *_: True)
def piece_lengths(shape: Shape, axis: int, count: int, sizes: Any) -> np.ndarray:
    """The lengths of the `count` pieces in which an array of this shape was split; on the host."""
    if sizes is not None:
        return np.array(sizes)
    bounds = [split_bounds(shape[axis] if shape else 1, count, i) for i in range(count)]
    return np.array([stop - start for start, stop in bounds])


def _lengths(g: Any, kind: str, shapes: Any, axis: int, count: int, sizes: Any, **more: Any) -> Any:
    """Tell each device the lengths of the pieces that it was given."""
    own = apply(piece_lengths, (shapes, axis, count, sizes), device=g._device)
    return move(g._device, own, kind, note=BACKWARD, axis=0, on_host=True, **more)


def _keep(g: Any, ranks: Sequence[int], shapes: Any) -> Any:
    return apply(
        kept_if, (g, PerDevice([rank in ranks for rank in g._device.local_ids], True), shapes)
    )


def _move_back(g: Any, kind: str, settings: dict[str, Any], shapes: Any) -> Any:
    device, axis, groups = g._device, settings.get("axis", 0), settings.get("groups")
    if kind == "broadcast":
        return _keep(sum_over_devices([g])[0], [settings["root"]], shapes)
    if kind == "permute":
        return _permute_back(g, settings["pairs"], shapes)
    if kind == "reduce_scatter":
        if settings["op"] == "mean":
            g = g / _in_group(device, groups)[0]
        return move(device, g, "all_gather", note=BACKWARD, axis=axis, groups=groups)
    if kind == "all_gather":
        sizes = _lengths(g, "all_gather", shapes, axis, 1, None, groups=groups)
        back = {"op": "sum", "axis": axis, "groups": groups, "sizes": sizes}
        return move(device, g, "reduce_scatter", note=BACKWARD, **back).reshape(shapes)
    joined = settings["concat_axis"]
    if (axis - joined) % g.ndim:
        sizes = _lengths(g, "all_gather", shapes, joined, 1, None)
    else:
        sizes = _lengths(g, kind, shapes, axis, device.size, settings.get("sizes"), concat_axis=0)
    return move(device, g, kind, note=BACKWARD, axis=joined, concat_axis=axis, sizes=sizes)


def _permute_back(g: Any, pairs: Any, shapes: Any) -> Any:
    """A source may have several dests, and then needs a turn for each."""
    turns: list[dict[int, int]] = []
    for source, dest in sorted(map(tuple, pairs)):
        turn = next((turn for turn in turns if source not in turn), None)
        if turn is None:
            turns.append(turn := {})
        turn[source] = dest
    total = full(g._device, shapes, 0, g.dtype)
    for turn in turns:
        inverse = [(dest, source) for source, dest in turn.items()]
        total = total + _keep(
            move(g._device, g, "permute", note=BACKWARD, pairs=inverse), list(turn), shapes
        )
    return total


@rule(MOVE, linear=True)
def _move(out: Any, x: Any, kind: str, settings: dict[str, Any]) -> Pullbacks:
    return [(_move_back, kind, settings, shapes_of(x))]


def _exact_sum_back(g: Any, shapes: Any, axes: tuple[int, ...]) -> Any:
    return spread_to(unreduced(sum_over_devices([g])[0], axes, False), shapes)


@rule(exact_sum_rows, linear=True)
def _exact_sum(out: Any, x: Any, axis: Any, note: str) -> Pullbacks:
    return [(_exact_sum_back, shapes_of(x), axes_of(x, axis))]
