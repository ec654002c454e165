"""The table of derivatives.

A rule is called as `rule(out, *args, **kwargs)` when the op runs. It computes nothing, and returns
a pullback for each positional argument: a tuple `(function, *saved)`, for which
`function(g, *saved)` is the argument's cotangent. Only what the followed arguments' pullbacks save
is kept alive. Rules ignore broadcasting and dtypes: the tape sums each cotangent to its argument's
shape, and casts it to that dtype, or for half precision to float32. A pullback must work on plain
arrays as well as on tensors, unless its op is a collective: when no layer is watching, the backward
pass runs it on each component's own. For a list of arrays one pullback returns a list; an op with
several results gets `g` as a list, with None for those that nothing depends on.

Forward mode needs no rules of its own. A `linear` op is applied to the tangent of its first
argument, a `diagonal` one's pullback also pushes forward, and any other's pullback is transposed.

A composite is an op written in other ops. It may return NotImplemented to leave a call to a rule.
"""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from collectives.backend import dtypes
from parallel_device.autodiff.primitives import Value
from parallel_device.core.arguments import substitute
from parallel_device.core.numpy_ops import keys_of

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


# Their first argument is a sequence of arrays, and not a list that stands for one.
TAKE_SEQUENCES = frozenset(
    keys_of(("concatenate", "stack", "hstack", "vstack", "dstack", "column_stack", "block"))
)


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


def widened(function: Callable[..., Value]) -> Callable[..., Value]:
    """For a composite that sums: with half-precision arguments it works in float32."""

    def wrapper(*args: object, **kwargs: object) -> Value:
        given: list[np.dtype] = []

        def widen(x: Any) -> object:
            if getattr(x, "dtype", None) is None or isinstance(x, type):
                return x
            given.append(x.dtype)
            return x.astype(np.float32) if dtypes.is_half(x.dtype) else x

        wide_args, wide_kwargs = substitute((args, kwargs), widen)
        try:
            result = function(*wide_args, **wide_kwargs)
        except TypeError as error:
            raise misuse(function.__name__.strip("_"), error) from None
        floats = [dtype for dtype in set(given) if dtype.kind not in "biu"]
        if result is NotImplemented or len(floats) != 1 or not dtypes.is_half(floats[0]):
            return result
        asked = inspect.signature(function).bind(*args, **kwargs).arguments.get("dtype")
        return result.astype(floats[0] if asked is None else asked)

    return functools.wraps(function)(wrapper)


def same(g: Value) -> Value:
    return g


def unsupported(what: str) -> GradientError:
    return GradientError(
        f"There is no gradient rule for {what}. Write it with other ops, wrap it in "
        "par.custom_gradient, or, if no gradient should flow there, apply par.stop_gradient first."
    )


def misuse(name: str, error: TypeError) -> TypeError:
    """Python's own complaint about an argument that a rule doesn't take says which it is."""
    if error.__traceback__ and error.__traceback__.tb_next is None:
        return unsupported(f"{name} with these arguments ({str(error).partition(') ')[2]})")
    return error


def operand(x: Value | ArrayLike) -> Value:
    """A list of numbers as an array; anything else as it is."""
    return np.asarray(x) if isinstance(x, (list, tuple)) else x
