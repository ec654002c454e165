"""Runs one op on a GPU component: CuPy's version of it if there is one, else through the host."""

import importlib
import sys
from typing import Any

import numpy as np

from collectives.arrays.devices import Device, assign, on_gpu, to_host
from collectives.errors import warn
from parallel_device.core.context import Args, Kwargs
from parallel_device.core.ops import KEEP_0D, METADATA, Op
from parallel_device.core.tensor import WEAK, substitute

# CuPy takes only arrays as operands, where NumPy also takes lists and numbers. These functions'
# leading arguments are not operands, or are sequences of them.
OWN_ARGUMENTS = frozenset(
    "zeros ones empty full arange eye identity linspace logspace tri indices concatenate stack "
    "vstack hstack dstack column_stack block einsum array asarray asanyarray".split()
)

_warned: set[str] = set()
_twins: dict[Op, Any] = {}


class GpuScalar:
    """A 0-d GPU array where NumPy would give a scalar, on its way to becoming a tensor."""

    ndim = 0

    def __init__(self, array: Any) -> None:
        self.array, self.dtype = array, array.dtype


def unwrapped(result: Any) -> Any:
    return substitute(result, lambda x: x.array if type(x) is GpuScalar else x)


def _twin(op: Op, xp: Any) -> Any:
    """CuPy's function of the same name, or None."""
    if op.ours or op.key is not op.function and not isinstance(op.key, tuple):
        return op.function
    if isinstance(op.key, tuple):
        return getattr(getattr(xp, op.key[0].__name__, None), op.key[1], None)
    if op.method:
        return op.function
    module = getattr(op.function, "__module__", None) or "numpy"
    if module.partition(".")[0] != "numpy":
        return None
    try:
        home = importlib.import_module(xp.__name__ + module.removeprefix("numpy"))
    except ImportError:
        return None
    twin = getattr(home, op.function.__name__, None)
    return None if twin is op.function else twin


def _moved(local: Device, value: Any) -> Any:
    return local.put(value) if isinstance(value, np.ndarray) or on_gpu(value) else value


def _with_host_integers(op: Op, args: Args) -> Args:
    """Slice bounds and shapes must be known on the host, so a GPU's integer there is fetched."""

    def fetch(value: Any) -> Any:
        return int(to_host(value)) if on_gpu(value) and not value.ndim else value

    if op.name in ("getitem", "setitem"):
        items = args[1] if isinstance(args[1], tuple) else (args[1],)
        index = tuple(substitute(item, fetch) if type(item) is slice else item for item in items)
        return (args[0], index, *args[2:])
    if op.name in ("zeros", "ones", "empty", "full", "eye", "identity") and args:
        return (substitute(args[0], fetch), *args[1:])
    return (args[0], *substitute(args[1:], fetch)) if op.bare_name == "reshape" else args


def _operands(op: Op, local: Device, args: Args) -> Args:
    count = op.ufunc.nin if op.ufunc else 0 if op.ours or op.name in OWN_ARGUMENTS else 1
    return tuple(
        local.put(np.asarray(arg))
        if (position < count or op.name == "setitem" and position == 2)
        and (
            isinstance(arg, list | tuple | range)
            or not op.ufunc
            and not position
            and np.isscalar(arg)
        )
        else arg
        for position, arg in enumerate(args)
    )


def compute(op: Op, local: Device, args: Args, kwargs: Kwargs) -> Any:
    """The op's result on this GPU. Scalars come wrapped in `GpuScalar`."""
    if op.opaque or op.raw or op.ufunc and all(type(arg) in WEAK for arg in args) and op.method:
        return op.function(*args, **kwargs)  # lengths and shapes stay on the host
    if op.name in METADATA and op.name not in ("may_share_memory", "shares_memory"):
        return op.function(*substitute(args, _hollow), **kwargs)
    if op not in _twins:
        _twins[op] = None if op.on_host else _twin(op, local.xp)
    with local.scope():
        if _twins[op] is not None:
            try:
                given = _with_host_integers(op, args)
                moved, named = substitute((given, kwargs), lambda value: _moved(local, value))
                result = _twins[op](*_operands(op, local, moved), **named)
            except (TypeError, NotImplementedError, AttributeError, ValueError) as error:
                # CuPy lacks this argument or dtype; or the call is wrong, and NumPy will say so.
                result = _through_host(op, local, args, kwargs, error)
            else:
                return _mark_scalars(op, args, result)
        else:
            result = _through_host(op, local, args, kwargs, None)
    return result


def _hollow(value: Any) -> Any:
    """A host array of the same shape and dtype, with no memory behind it."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if on_gpu(value) else value


def _mark_scalars(op: Op, args: Args, result: Any) -> Any:
    def node(array: Any) -> Any:
        if not on_gpu(array) or array.ndim or any(array is arg for arg in args):
            return array
        if op.name == "getitem":
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            # CuPy gives a view of one element, which a later write would change.
            return array if any(item is ... for item in index) else GpuScalar(array.copy())
        return array if op.bare_name in KEEP_0D or not op.no_alias and op.ours else GpuScalar(array)

    return substitute(result, node)


def _through_host(op: Op, local: Device, args: Args, kwargs: Kwargs, why: Exception | None) -> Any:
    copies: dict[int, Any] = {}

    def fetch(value: Any) -> Any:
        if on_gpu(value) and id(value) not in copies:
            copies[id(value)] = to_host(value)
        return copies.get(id(value), value)

    host_args, host_kwargs = substitute((args, kwargs), fetch)
    result = op.function(*host_args, **host_kwargs)
    written = {id(copies[id(t)]): t for t in op.written(args, kwargs) if id(t) in copies}
    for target in written.values():
        assign(target, copies[id(target)])
    if copies and not op.on_host and op.name not in _warned:
        _warned.add(op.name)
        reason = (
            f"can't run this call of {op.bare_name} ({why})" if why else f"has no {op.bare_name}"
        )
        warn(f"CuPy {reason}, so it goes through the host, which waits for the GPU.")

    def store(value: Any) -> Any:
        if id(value) in written:
            return written[id(value)]
        if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in "OSUMm":
            return value
        array = local.put(value)
        return GpuScalar(array) if isinstance(value, np.generic) else array

    return substitute(result, store)


def module_of(value: Any) -> Any:
    """NumPy, or CuPy for an array on a GPU."""
    return np if type(value) is np.ndarray or not on_gpu(value) else sys.modules["cupy"]
