"""One rank's part in a collective: its checked arguments, and the header that others compare."""

import hashlib
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from collectives.arrays import dtypes
from collectives.arrays.devices import CPU, Array, Device, device_of_array, on_gpu

FROM_ROOT = ("broadcast", "scatter")
WITHOUT_DATA = ("barrier", "share", "finish")


class Header(NamedTuple):
    kind: str  # what is done
    name: str  # what the user called; a device builds several calls on one kind
    dtype: Any = None
    shape: Any = None
    gpu: bool = False
    note: str = ""  # whatever else the ranks must agree on: phrases joined by "; "
    op: Any = None
    root: Any = None
    axis: Any = None
    concat_axis: Any = None
    groups: Any = None
    pairs: Any = None
    sizes: Any = None  # of the pieces of a split, in place of np.array_split's


@lru_cache(maxsize=4096)
def key_of(header: Header) -> int:
    text = repr(header._replace(dtype=str(header.dtype))).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


@dataclass(slots=True)
class Call:
    header: Header
    x: Any = None  # for "share", any value that JSON can hold
    out: Array = None
    device: Device | None = None  # of the result; None to follow the root's array
    error: Exception | None = None  # the arguments were bad; the others must still be told
    origin: FrameType | str | None = None  # the user's line, if another thread runs the call


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None


def rank_in(value: Any, size: int, name: str) -> int:
    rank = integer(value, name)
    if not 0 <= rank < size:
        raise ValueError(f"{name} is {rank}, but the ranks are 0 to {size - 1}.")
    return rank


def axis_in(value: Any, ndim: int | None, name: str) -> int:
    axis = integer(value, name)
    if ndim is None:
        return axis
    if not -ndim <= axis < ndim:
        advice = "" if ndim else " Give the value an axis first, as in x[None]."
        raise ValueError(f"{name} {axis} is out of bounds for {ndim} dimensions.{advice}")
    return axis % ndim


def _rank_lists(lists: Any, size: int, name: str, example: str) -> tuple[tuple[int, ...], ...]:
    try:
        rows = [list(row) for row in lists]
    except TypeError:
        raise TypeError(f"{name} must be like {example}, not {lists!r}.") from None
    return tuple(tuple(rank_in(rank, size, f"a rank in {name}") for rank in row) for row in rows)


def partition(groups: Any, size: int) -> tuple[tuple[int, ...], ...]:
    rows = _rank_lists(groups, size, "groups", "[[0, 1], [2, 3]]")
    if sorted(rank for row in rows for rank in row) != list(range(size)) or not all(rows):
        raise ValueError(f"groups must hold each of 0 to {size - 1} exactly once, not {groups!r}.")
    return tuple(sorted(rows))


def permutation(pairs: Iterable[Any], size: int) -> tuple[tuple[int, ...], ...]:
    rows = _rank_lists(pairs, size, "pairs", "[(0, 1), (1, 0)]")
    if any(len(row) != 2 for row in rows):
        raise ValueError(f"pairs must be (source, dest) pairs, not {pairs!r}.")
    if len({dest for _, dest in rows}) < len(rows):
        raise ValueError(f"in pairs, each rank may be the dest only once: {list(rows)}.")
    return tuple(sorted(rows))


def check_out(out: Any) -> None:
    if not isinstance(out, np.ndarray) and not on_gpu(out):
        raise TypeError(f"out must be an array, not {type(out).__name__}.")
    if not on_gpu(out) and not out.flags.writeable:
        raise ValueError("out is read-only. Pass a writable array, or leave out away.")


def out_problem(out: tuple[Any, Any], shape: tuple[int, ...], dtype: np.dtype) -> Exception | None:
    """What is wrong with an `out` of this (shape, dtype name) for such a result."""
    if tuple(out[0]) == shape and out[1] == dtype.name:
        return None
    return ValueError(
        f"out has shape {tuple(out[0])} and dtype {out[1]}, but the result has shape {shape} and "
        f"dtype {dtype.name}. Pass such an array, or leave out away."
    )


def _settings(kind: str, size: int, ndim: int | None, given: dict[str, Any]) -> dict[str, Any]:
    if "op" in given and not (isinstance(given["op"], str) and given["op"] in dtypes.UFUNCS):
        raise ValueError(f"op must be one of {', '.join(dtypes.UFUNCS)}, not {given['op']!r}.")
    if ndim == 0 and kind in ("all_gather", "gather"):
        ndim = 1  # they stack
    for name in ("axis", "concat_axis"):
        if name in given:
            given[name] = axis_in(given[name], ndim, name)
    if given.get("groups") is not None:
        given["groups"] = partition(given["groups"], size)
    if "pairs" in given:
        given["pairs"] = permutation(given["pairs"], size)
    return given


def make_call(
    kind: str,
    rank: int,
    size: int,
    x: Any = None,
    out: Any = None,
    *,
    name: str = "",
    note: str = "",
    device: Device | None = None,
    **given: Any,
) -> Call:
    """Check the arguments. Bad ones make a call that carries the error, and don't raise here."""
    name = name or kind
    if kind in WITHOUT_DATA:
        return Call(Header(kind, name, note=note), x)
    try:
        if out is not None:
            check_out(out)
        if "root" in given:
            given["root"] = rank_in(given["root"], size, "root")
        if kind in FROM_ROOT and rank != given["root"]:
            # An array here is only a guess at the root's, which saves a step when it is right.
            model, x = x if out is None else out, None
            if type(model) is not np.ndarray and not on_gpu(model):
                model = None
            ndim = None
        else:
            model = x = dtypes.as_array(x)
            ndim = x.ndim
        given = _settings(kind, size, ndim, given)
    except (TypeError, ValueError, OverflowError) as error:
        return bad_call(name, error)
    if model is None or not dtypes.is_numeric(model.dtype):
        return Call(Header(kind, name, note=note, **given), None, out, device)
    if device is None and (x is not None or out is not None):
        device = CPU if type(model) is np.ndarray else device_of_array(model)
    header = Header(
        kind, name, model.dtype, model.shape, bool(device and device.gpu), note, **given
    )
    return Call(header, x, out, device)


def bad_call(name: str, error: Exception) -> Call:
    if type(error) in (TypeError, ValueError):
        error.args = (f"{name}: {error}",)
    return Call(Header("bad", name), error=error)
