"""What `distribute=True` does with a call that has no distributed operand.

If a rule can make its large result in pieces, it does. Otherwise the result is made whole, and then
split.
"""

import numpy as np

from parallel_device.core.arguments import substitute
from parallel_device.core.context import CURRENT, setting
from parallel_device.core.dispatch import apply
from parallel_device.core.host_transfer import to_host_value
from parallel_device.core.tensor import ParallelTensor, owner
from parallel_device.core.types import PyTree
from parallel_device.distributed.redistribute import can_travel, laid_out
from parallel_device.distributed.table import GROWING, Call, Given, Lowered, lower
from parallel_device.spmd.sharding import to_device


def _in_pieces(call: Call) -> Lowered:
    return NotImplemented if call.op.written(call.args, call.kwargs) else lower(call, GROWING)


def as_text(x: Given) -> Lowered:
    """A string is of use only as a real one: to join, to split, or to name a file."""
    is_text = type(x) is ParallelTensor and isinstance(x._parts[0], str | bytes) and x.replicated
    return to_host_value(x, "Taking a string from an array") if is_text else x


def from_tensors(call: Call, operands: list[ParallelTensor], always: bool) -> PyTree:
    """A result is large only if it is also larger than each tensor: those were left whole."""
    op, device = call.op, call.device
    sizes = [x._parts[0].size + 1 for x in operands if x.ndim and not op.name.endswith("_like")]
    call = call._replace(large_from=1 if always else max([device.distribute_from or 1, *sizes]))

    def split(x: object) -> object:
        if (
            type(x) is not ParallelTensor
            or not x.replicated
            or not call.is_large(np.shape(x._parts[0]))
        ):
            return x
        is_view = x._storage is not None and any(x._storage is y._storage for y in operands)
        return x if is_view or not can_travel(x.dtype, device) else laid_out(device, x)

    with setting(CURRENT, None):
        if call.is_varying(operands):
            return apply(op, call.args, call.kwargs, device)
        if (result := _in_pieces(call)) is not NotImplemented:
            return result
        result = apply(op, call.args, call.kwargs, device)
        return result if isinstance(result, dict) else as_text(substitute(result, split))


def from_host_values(call: Call) -> PyTree:
    """A view of a host array stays one, whatever its size."""
    given: list[object] = []
    with setting(CURRENT, None):
        if (result := _in_pieces(call)) is not NotImplemented:
            return result
        result = call.op.function(*call.args, **call.kwargs)
        if isinstance(result, dict):
            return result
        for argument in (*call.args, *call.kwargs.values()):
            given += [owner(argument)] if isinstance(argument, np.ndarray) else []

        def place(x: object) -> object:
            if type(x) is np.ndarray and any(owner(x) is each for each in given):
                return x
            if (
                type(x) is np.ndarray
                and call.is_large(x.shape)
                and can_travel(x.dtype, call.device)
            ):
                return laid_out(call.device, x)
            return to_device(call.device, x, [])

        return substitute(result, place)
