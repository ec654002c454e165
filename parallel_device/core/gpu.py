"""Runs one op on a GPU component: CuPy's version of it if there is one, else through the host."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

import numpy as np

from collectives.backend import Device, GpuArray, assign, on_gpu, to_host, warn
from parallel_device.core.arguments import substitute
from parallel_device.core.op import Op
from parallel_device.core.types import WEAK, Args, Kwargs, Part, PyTree, Row

_warned: set[str] = set()
_cupy_functions: dict[Op, Callable[..., PyTree] | None] = {}


class GpuScalar:
    """A 0-d GPU array where NumPy would give a scalar, on its way to becoming a tensor."""

    ndim = 0

    def __init__(self, array: GpuArray) -> None:
        self.array, self.dtype = array, array.dtype


def unwrapped(result: PyTree) -> PyTree:
    return substitute(result, lambda x: x.array if type(x) is GpuScalar else x)


def _cupy_function(op: Op, xp: ModuleType) -> Callable[..., PyTree] | None:
    """CuPy's function of the same name, or None."""
    if op.ours or op.rule_key is not op.function and not isinstance(op.rule_key, tuple):
        return op.function
    if isinstance(op.rule_key, tuple):
        return getattr(getattr(xp, op.rule_key[0].__name__, None), op.rule_key[1], None)
    if op.method:
        return op.function
    module = getattr(op.function, "__module__", None) or "numpy"
    if module.partition(".")[0] != "numpy":
        return None
    try:
        home = importlib.import_module(xp.__name__ + module.removeprefix("numpy"))
    except ImportError:
        return None
    function_on_gpu = getattr(home, op.function.__name__, None)
    return None if function_on_gpu is op.function else function_on_gpu


def _moved(local: Device, value: Part) -> Part:
    return local.put(value) if isinstance(value, np.ndarray) or on_gpu(value) else value


def _with_host_integers(op: Op, args: Row) -> Args:
    """Slice bounds and shapes must be known on the host, so a GPU's integer there is fetched."""

    def fetch(value: Part) -> Part:
        return int(to_host(value)) if on_gpu(value) and not value.ndim else value

    if op.indexes:
        items = args[1] if isinstance(args[1], tuple) else (args[1],)
        index = tuple(substitute(item, fetch) if type(item) is slice else item for item in items)
        return (args[0], index, *args[2:])
    fetched = list(args)
    if op.shape_arguments:
        fetched[op.shape_arguments] = substitute(args[op.shape_arguments], fetch)
    return tuple(fetched)


def _with_array_operands(op: Op, local: Device, args: Row) -> Row:
    """NumPy takes a list where CuPy needs an array, and outside ufuncs a number too."""

    def is_host_operand(position: int, arg: object) -> bool:
        number = not op.ufunc and position == 0 and np.isscalar(arg)
        return position in op.array_operands and (number or isinstance(arg, list | tuple | range))

    return tuple(
        local.put(np.asarray(arg)) if is_host_operand(position, arg) else arg
        for position, arg in enumerate(args)
    )


def compute(op: Op, local: Device, args: Row, kwargs: Kwargs) -> PyTree:
    """The op's result on this GPU. Scalars come wrapped in `GpuScalar`."""
    if op.opaque or op.raw or op.ufunc and all(type(arg) in WEAK for arg in args) and op.method:
        return op.function(*args, **kwargs)  # lengths and shapes stay on the host
    if op.metadata and not op.reads_addresses:
        return op.function(*substitute(args, _without_data), **kwargs)
    if op not in _cupy_functions:
        _cupy_functions[op] = None if op.on_host else _cupy_function(op, local.xp)
    with local.scope():
        if (function := _cupy_functions[op]) is not None:
            try:
                given = _with_host_integers(op, args)
                moved, named = substitute((given, kwargs), lambda value: _moved(local, value))
                result = function(*_with_array_operands(op, local, moved), **named)
            except (TypeError, NotImplementedError, AttributeError, ValueError) as error:
                # CuPy lacks this argument or dtype; or the call is wrong, and NumPy will say so.
                result = _through_host(op, local, args, kwargs, error)
            else:
                return _mark_scalars(op, args, result)
        else:
            result = _through_host(op, local, args, kwargs, None)
    return result


def _without_data(value: Part) -> Part:
    """A host array of the same shape and dtype, with no memory behind it."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if on_gpu(value) else value


def _mark_scalars(op: Op, args: Row, result: PyTree) -> PyTree:
    def node(array: Part) -> Part:
        if not on_gpu(array) or array.ndim or any(array is arg for arg in args):
            return array
        if op.indexes:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            # CuPy gives a view of one element, which a later write would change.
            return array if any(item is ... for item in index) else GpuScalar(array.copy())
        return array if op.keeps_0d or not op.no_alias and op.ours else GpuScalar(array)

    return substitute(result, node)


def _through_host(
    op: Op, local: Device, args: Row, kwargs: Kwargs, why: Exception | None
) -> PyTree:
    copies: dict[int, np.ndarray] = {}

    def fetch(value: Part) -> Part:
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

    def store(value: Part) -> Part:
        if id(value) in written:
            return written[id(value)]
        if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in "OSUMm":
            return value
        array = local.put(value)
        return GpuScalar(array) if isinstance(value, np.generic) else array

    return substitute(result, store)


def module_of(value: object) -> ModuleType:
    """NumPy, or CuPy for an array on a GPU."""
    return np if type(value) is np.ndarray or not on_gpu(value) else sys.modules["cupy"]
