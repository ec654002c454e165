"""The table of derivatives.

A rule is called as `rule(out, *args, **kwargs)` when the op runs. It computes nothing, and returns
a pullback for each positional argument: a tuple `(function, *saved)`, for which
`function(g, *saved)` is the argument's cotangent. Only what the followed arguments' pullbacks save
is kept alive. Rules ignore broadcasting and dtypes: the tape sums and casts each cotangent to its
argument's. A pullback must work on plain arrays as well as on tensors, unless its op is a
collective: with no layer watching, the backward pass runs it on each one's own. For a list, one
pullback returns a list; an op with several results gets `g` as a list, with None for those that
nothing depends on.

Forward mode needs no rules of its own. A `linear` op is applied to the tangent of its first
argument, a `diagonal` one's pullback also pushes forward, and any other's pullback is transposed.

A composite is an op written in other ops. It may return NotImplemented to leave a call to a rule.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from parallel_device.autodiff.primitives import Value
from parallel_device.core.op import Op

F = TypeVar("F", bound=Callable[..., Any])
Pullback = tuple[Any, ...]
Pullbacks = list[Pullback | None]

CONSTANT: Pullback = ()  # the result doesn't change with this argument


class GradientError(TypeError, NotImplementedError):
    """The gradient can't be had, and would be wrong if this went on."""


class Rule(NamedTuple):
    """An op's pullbacks, and how forward mode may use them."""

    pullbacks: Callable[..., list[Pullback | None]]
    linear: bool = False
    diagonal: bool = False
    takes_lists: bool = False


RULES: dict[Hashable, Rule] = {}
COMPOSITES: dict[Hashable, Callable[..., Any]] = {}


def keys_of(names: tuple[Hashable, ...]) -> list[Any]:
    """Table keys. A name stands for NumPy's function and for the method; '.name' for the latter."""
    keys = []
    for name in names:
        if not isinstance(name, str):
            keys.append(name.rule_key if isinstance(name, Op) else name)
            continue
        home, _, last = name.rpartition(".")
        if name[0] != "." and (function := getattr(getattr(np, home) if home else np, last, None)):
            keys.append(function)
        if not home and callable(method := getattr(np.ndarray, last, None)):
            keys.append(method)
    return keys


def rule(*names: Hashable, linear: bool = False, lists: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(keys_of(names), Rule(function, linear, takes_lists=lists)))
        return function

    return register


def composite(*names: Hashable) -> Callable[[F], F]:
    def register(function: F) -> F:
        COMPOSITES.update(dict.fromkeys(keys_of(names), function))
        return function

    return register


def same(g: Value) -> Value:
    return g


def unsupported(what: str) -> GradientError:
    return GradientError(
        f"There is no gradient rule for {what}. Write it with other ops, wrap it in "
        "par.custom_gradient, or, if no gradient should flow there, apply par.stop_gradient first."
    )


def operand(x: Value | ArrayLike) -> Value:
    """A list of numbers as an array; anything else as it is."""
    return np.asarray(x) if isinstance(x, (list, tuple)) else x
