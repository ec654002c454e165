"""One rule for the ops that only move elements, writes included: run the op on an array of its
input's positions to see where each element came from, and add each cotangent back to that place."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device.autodiff.primitives import (
    Shape,
    beside,
    each,
    is_basic,
    shapes_of,
)
from parallel_device.autodiff.rules.movement import scatter_back
from parallel_device.autodiff.rules.table import (
    RULES,
    Pullbacks,
    Rule,
    keys_of,
    rule,
    same,
    unsupported,
)
from parallel_device.core import ops
from parallel_device.core.ops import Op, primitive


@primitive(no_alias=True, on_host=True)
def origins(
    function: Callable[..., Any], args: Any, kwargs: Any, data: Sequence[int], traced: int
) -> Any:
    """For each element of the op's results, its flat position in argument `traced`, or -1.
    The arguments at the positions `data` are given by their shapes."""
    stand_ins = list(args)
    for position in data:
        count = math.prod(args[position])
        values = np.arange(1, count + 1) if position == traced else np.zeros(count, np.intp)
        stand_ins[position] = values.reshape(args[position])
    results = function(*stand_ins, **kwargs)
    return [
        np.asarray(r - 1) for r in (results if isinstance(results, list | tuple) else [results])
    ]


def _with_spare(shape: Shape) -> Shape:
    return (math.prod(shape) + 1,)


def _move_back(g: Any, function: Any, args: Any, kwargs: Any, data: Any, traced: int) -> Any:
    cotangents = g if isinstance(g, list) else [g]
    some = next(cotangent for cotangent in cotangents if cotangent is not None)
    maps = beside(some, origins, function, args, kwargs, data, traced)
    flat = each(some, _with_spare, args[traced])  # the last place takes what came from elsewhere
    total, *others = (scatter_back(c, m, flat) for c, m in zip(cotangents, maps) if c is not None)
    return sum(others, total)[:-1].reshape(args[traced])


def moving(function: Any, data: tuple[int, ...], args: Any, kwargs: Any) -> Pullbacks:
    """The pullbacks of a call whose arguments at the positions `data` are moved."""
    data = tuple(position for position in data if position < len(args))
    shaped = tuple(shapes_of(arg) if i in data else arg for i, arg in enumerate(args))
    return [
        (_move_back, function, shaped, kwargs, data, i) if i in data else None
        for i in range(len(args))
    ]


def _moving_rule(function: Any, data: tuple[int, ...]) -> Rule:
    return Rule(lambda out, *args, **kwargs: moving(function, data, args, kwargs), data == (0,))


MOVERS = {
    (
        0,
    ): "tile repeat roll rollaxis flip fliplr flipud rot90 diag diagflat diagonal tril triu take "
    "take_along_axis compress delete split array_split hsplit vsplit dsplit unstack "
    "linalg.diagonal",
    (0, 2): "insert",
}
for _data, _names in MOVERS.items():
    for _key in keys_of(tuple(_names.split())):
        RULES[_key] = _moving_rule(_key, _data)
RULES[np.compress] = _moving_rule(np.compress, (1,))
for _key in (np.resize, np.lib.stride_tricks.sliding_window_view):
    RULES[_key] = _moving_rule(_key, (0,))


@rule("pad")
def _pad(out: Any, array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Pullbacks:
    moves = mode in ("constant", "edge", "wrap", "reflect", "symmetric")
    if not moves or options.get("reflect_type", "even") != "even":
        raise unsupported(f"pad with mode {mode!r} and {options or 'its defaults'}")
    return moving(np.pad, (0,), (array, pad_width, mode), {})


def _blank(g: Any, index: Any) -> Any:
    g = g.copy()
    g[index] = 0
    return g


def _after(write: Callable[..., Any]) -> Callable[..., Any]:
    """A function that writes its first argument, as one that returns it."""

    def returning(target: Any, *args: Any, **kwargs: Any) -> Any:
        write(target, *args, **kwargs)
        return target

    return returning


@rule(ops.SETITEM)
def _setitem(out: Any, target: Any, index: Any, value: Any) -> Pullbacks:
    if is_basic(index):
        return [(_blank, index), None, (operator.getitem, index)]
    return moving(_after(operator.setitem), (0, 2), (target, index, value), {})  # the last one wins


# The ops that move their argument at this position into their first.
WRITERS = {"copyto": 1, ".fill": 1, "fill_diagonal": 1}
WRITERS |= dict.fromkeys(("put", ".put", "putmask", "place", "put_along_axis", "flat"), 2)


def writer_rule(op: Op) -> Rule | None:
    if op is ops.SETITEM:
        return RULES[op.key]
    if op.key in ((np.add, "at"), (np.subtract, "at")):
        take = operator.getitem if op.key[0] is np.add else lambda g, index: -g[index]
        return Rule(lambda out, target, index, value: [(same,), None, (take, index)])
    return _moving_rule(_after(op.function), (0, WRITERS[op.name])) if op.name in WRITERS else None
