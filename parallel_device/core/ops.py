"""Ops, and the one table of what is special about some of NumPy's.

A function that the table doesn't name is forwarded like any other.
"""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from parallel_device.core.context import Args, Kwargs
from parallel_device.core.tensor import WEAK


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Functions by name; methods with a dot in front.
WRITE_FIRST = _names(
    "copyto put put_along_axis putmask place fill_diagonal setitem .at .sort .partition .fill "
    ".put .resize .setfield"
)
WRITE_FIRST_IF = {  # the argument that decides, its position, and the value that means a write
    "nan_to_num": ("copy", 1, False),
    ".byteswap": ("inplace", 1, True),
    **dict.fromkeys(("median", "nanmedian"), ("overwrite_input", 3, True)),
    **dict.fromkeys(
        ("percentile", "nanpercentile", "quantile", "nanquantile"), ("overwrite_input", 4, True)
    ),
}
# NumPy before 2.4 has no signatures for these.
OUT_POSITIONS = {"dot": 2, ".dot": 2, "concatenate": 2, ".reduce": 3, ".accumulate": 3, ".take": 3}
# They look at no values, so varying arguments may still give a plain answer.
METADATA = _names(
    "shape ndim size result_type can_cast common_type iscomplexobj isrealobj isscalar iterable "
    "isfortran may_share_memory shares_memory einsum_path broadcast_shapes"
)
# They hand the value to the outside world.
FILES = _names("save savez savez_compressed savetxt")
STAND_INS = {"empty": np.zeros, "empty_like": np.zeros_like}
# Run on each component even with no tensor among their arguments: cheaper than copying.
MAKERS = _names("zeros ones empty full arange eye identity linspace")
# Usually views: never worth a thread.
VIEWS = _names(
    "getitem reshape ravel transpose permute_dims matrix_transpose swapaxes moveaxis squeeze "
    "expand_dims broadcast_to asarray asanyarray view real imag T mT flip diagonal split"
)
# Their 0-d results are arrays; the others' are scalars.
KEEP_0D = (
    VIEWS | MAKERS | _names("placed array copy astype zeros_like ones_like full_like empty_like")
)
# The shape of their result depends on values.
VALUE_SHAPED = _names(
    "nonzero flatnonzero argwhere unique unique_all unique_counts unique_inverse unique_values "
    "bincount compress extract trim_zeros intersect1d union1d setdiff1d setxor1d roots lstsq "
    "histogram histogram2d histogramdd histogram_bin_edges polydiv polymul polyfit"
)
# So does theirs, if an integer or bool tensor is among the later arguments.
COUNT_SHAPED = _names("repeat delete insert split array_split hsplit vsplit dsplit pad tile ix_")
# They never give a view, so nothing need look for one.
FRESH = _names(
    "sum mean max min prod var std dot where concatenate stack cumsum argmax argmin copy"
)
HEAVY = _names("matmul dot einsum tensordot inner solve inv svd eigh eig cholesky qr det")

# Elements in the arguments from which a hand-off (about 30 us) pays for itself.
THREADED_FROM = 150_000
HEAVY_THREADED_FROM = 30_000


@dataclass(slots=True, eq=False)
class Op:
    name: str
    function: Callable[..., Any]  # takes one component's arguments
    key: Any = None  # the function that it is another spelling of; rules are found by this
    ufunc: Any = None
    no_alias: bool = False  # its results never share memory with its arguments
    simple: bool = False  # also, it gives one array or scalar, and writes only into `out`
    transparent: bool = False  # its result is its argument
    writes: int | None = None  # the position of an argument that it always writes
    out_position: int | None = None
    pure: "Op | None" = None  # of an in-place operator: the plain one
    threaded_from: float = THREADED_FROM
    method: bool = False
    direct: str = ""  # as source, with {0} for its first argument and {1} for the others
    ours: bool = False  # written here, for NumPy and CuPy arrays alike
    on_host: bool = False  # computed on the host for a GPU too; the result is moved there
    raw: bool = False  # gets its arguments wherever they are, and puts its result in place itself
    opaque: bool = False  # gives an `Each` of Python values
    stateful: bool = False  # has effects, so it is never dropped or computed ahead
    # A joint op is called once, as function(device, rows), with each component's arguments as a
    # row, and returns each one's result.
    collective: bool = False
    varying: Callable[..., bool] | None = None  # marks the results, in place of the usual rule
    # From the device, its first argument's (dtype, shape)s and its row: a quicker function.
    prepare: Callable[..., Any] | None = None
    exports: bool = False  # its arguments' values go where no gradient can follow
    keeps_shapes: bool = True  # of a joint op: its shapes follow from the local ones

    harmless: int = -1  # up to this many positional arguments, a call is an ordinary read

    def __post_init__(self) -> None:
        self.key = self.key or self.function
        special = (
            self.collective or self.stateful or self.on_host or self.varying or self.name in FILES
        )
        if not (special or self.writes is not None or self.name in WRITE_FIRST_IF):
            self.harmless = 64 if self.out_position is None else self.out_position

    @property
    def bare_name(self) -> str:
        return self.name.lstrip(".")

    def written(self, args: Args, kwargs: Kwargs) -> list[Any]:
        """The arguments that this call writes into."""
        if not kwargs and len(args) <= self.harmless:
            return []
        targets = []
        if self.writes is not None:
            keyword = next(iter(kwargs.values()), None)
            targets.append(args[self.writes] if len(args) > self.writes else keyword)
        elif self.name in WRITE_FIRST_IF:
            name, position, value = WRITE_FIRST_IF[self.name]
            if (
                bool(kwargs.get(name, args[position] if len(args) > position else not value))
                is value
            ):
                targets.append(args[0])
        out = kwargs.get("out")
        if out is None and self.out_position is not None and len(args) > self.out_position:
            out = args[self.out_position :] if self.ufunc else args[self.out_position]
        targets += out if isinstance(out, tuple) else [out]
        return [target for target in targets if target is not None]


def _out_position(name: str, function: Any) -> int | None:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    for position, parameter in enumerate(parameters):
        if parameter.name == "out" and parameter.kind is not parameter.KEYWORD_ONLY:
            return position
    return OUT_POSITIONS.get(name)


def _threshold(name: str) -> float:
    if name in VIEWS or name in METADATA:
        return float("inf")
    return HEAVY_THREADED_FROM if name in HEAVY else THREADED_FROM


def _describe(name: str, function: Any, model: Any, **facts: Any) -> Op:
    return Op(
        name,
        function,
        writes=0 if name in WRITE_FIRST else None,
        out_position=_out_position(name, model),
        threaded_from=_threshold(name.lstrip(".")),
        **{"no_alias": name.lstrip(".") in FRESH, **facts},
    )


_known: dict[Any, Op] = {}


def function_op(function: Any) -> Op:
    if (op := _known.get(function)) is None:
        name = function.__name__
        if isinstance(function, np.ufunc):
            op = Op(name, function, ufunc=function, no_alias=True, out_position=function.nin)
            op.simple, op.threaded_from = function.nout == 1, _threshold(name)
            if getattr(np, name, None) is not function:
                return op  # made by the user, perhaps in a loop: not kept
        else:
            op = _describe(name, STAND_INS.get(name, function), function)
        _known[function] = op
    return op


def ufunc_method_op(ufunc: np.ufunc, name: str) -> Op:
    if (op := _known.get((ufunc, name))) is None:
        bound = getattr(ufunc, name)
        op = _known[ufunc, name] = _describe(
            f".{name}", bound, None, key=(ufunc, name), no_alias=True
        )
    return op


def _as_array(part: Any) -> Any:
    return np.asarray(part)[()] if type(part) in WEAK else part


def method_op(name: str) -> Op:
    def call(part: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(_as_array(part), name)(*args, **kwargs)

    model = getattr(np.ndarray, name)
    return _describe(f".{name}", call, model, key=model, method=True, direct=f"{{0}}.{name}({{1}})")


def attribute_op(name: str, key: Any) -> Op:
    return _describe(
        f".{name}",
        lambda part: getattr(_as_array(part), name),
        None,
        key=key,
        direct=f"{{0}}.{name}",
    )


def operator_op(function: Any, ufunc: np.ufunc) -> Op:
    """Python's operator, and not the ufunc, is what keeps a Python number weakly typed."""
    name = ufunc.__name__
    op = Op(name, function, ufunc, ufunc, no_alias=True, simple=ufunc.nout == 1, method=True)
    op.threaded_from = _threshold(name)
    return op


def primitive(**facts: Any) -> Callable[[Callable[..., Any]], Op]:
    """Makes an op of a function of ours."""
    return lambda function: Op(function.__name__.strip("_"), function, ours=True, **facts)


def _getitem(part: Any, index: Any) -> Any:
    return _as_array(part)[index]


GETITEM = _describe("getitem", _getitem, None, key=operator.getitem, method=True, direct="{0}[{1}]")
SETITEM = _describe("setitem", operator.setitem, None, method=True)
