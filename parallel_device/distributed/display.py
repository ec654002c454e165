"""How a distributed array looks."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from collectives.backend import along
from parallel_device.core.context import LAYERS, LOCAL_VIEW, setting
from parallel_device.distributed.mirrors import bring_up_to_date

if TYPE_CHECKING:
    from parallel_device.distributed.array import DistributedArray


def as_repr(x: DistributedArray) -> str:
    """It never communicates, so a debugger on one rank can call it."""
    axes, count = sorted(x._layout.split), x._device.size
    along_axes = f"split along ax{'e' if len(axes) > 1 else 'i'}s {', '.join(map(str, axes))} "
    where = f"{along_axes * bool(axes)}over {count} device{'s' * (count > 1)}"
    return f"DistributedArray(shape={x.shape}, dtype={x.dtype}, {where})"


def as_str(x: DistributedArray) -> str:
    """NumPy's text. Of a large array, only the corners that it shows are fetched."""
    if LOCAL_VIEW.get() is not None:
        return str(x._on_host("printing"))
    options = np.get_printoptions()
    edge, summarised = options["edgeitems"], x.size > options["threshold"]
    bring_up_to_date(x._memory)
    with setting(LAYERS, ()):  # neither a tape nor a trace has any use for these ops
        for axis, length in enumerate(x.shape if summarised and edge > 0 else ()):
            if length > 2 * edge + 1:  # one more, to stand for those that are left out
                ends = [x[along(axis, 0, edge + 1)], x[along(axis, length - edge, length)]]
                x = np.concatenate(ends, axis)  # type: ignore[assignment]
        corners = x._gathered()
    with np.printoptions(threshold=0 if summarised else options["threshold"]):
        return str(corners)


def as_format(x: DistributedArray, spec: str) -> str:
    if spec and x.ndim:
        raise TypeError("unsupported format string passed to numpy.ndarray.__format__")
    return format(x._gathered(), spec) if spec else as_str(x)
