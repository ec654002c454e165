"""Pieces of any operand, new layouts, and assignment."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from collectives.backend import Shape, dtypes
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.context import LAYERS
from parallel_device.core.dispatch import apply
from parallel_device.core.numpy_ops import GETITEM, SETITEM
from parallel_device.core.primitives import stopped
from parallel_device.core.state import PerDevice
from parallel_device.core.tensor import ParallelTensor, new_tensor
from parallel_device.distributed import strides
from parallel_device.distributed.agreement import agreed
from parallel_device.distributed.array import DistributedArray, new_array
from parallel_device.distributed.boxes import as_slices, intersection, surround, volume, whole_box
from parallel_device.distributed.exchange import fetch, route_of
from parallel_device.distributed.layout import Layout, default_layout, layout_of
from parallel_device.distributed.primitives import allocate, own_box
from parallel_device.distributed.strides import Order

# A distributed array, a replicated tensor, a host array or a number: all mix freely.
Operand: TypeAlias = Any

PATCHWORK_FROM = 1 << 14  # elements of a piece; a smaller one is as cheap to copy


def shape_of(x: Operand) -> Shape:
    return x._layout.shape if type(x) is DistributedArray else getattr(x, "shape", ())


def order_of(x: Operand) -> Order:
    """That of its axes in memory."""
    if type(x) is DistributedArray:
        return strides.memory_order(x.shape, x.strides)
    part = x._parts[0] if type(x) is ParallelTensor else x
    return strides.memory_order(part.shape, part.strides) if getattr(part, "ndim", 0) else ()


def can_travel(dtype: np.dtype, device: BaseParallelDevice | None = None) -> bool:
    """Python objects, and strings that point into a heap, can't be sent as their bytes. A GPU
    holds only numbers."""
    if device is not None and device.gpus:
        return dtypes.is_numeric(dtype)
    return not dtype.hasobject and dtype.kind != "T" and dtype.itemsize > 0


def can_be_split(x: ParallelTensor) -> bool:
    """Pieces are plain arrays, and would lose a subclass's meaning."""
    part = x._parts[0]
    is_subclass = isinstance(part, np.ndarray) and type(part) is not np.ndarray
    return x.ndim > 0 and not is_subclass and can_travel(x.dtype, x._device)


def is_numeric(x: Operand) -> bool:
    return type(x) in (int, float, complex, bool) or dtypes.is_numeric(getattr(x, "dtype", _OBJECT))


_OBJECT = np.dtype(object)


def is_differentiated(*values: Operand) -> bool:
    """Whether gradients may have to flow through an op on these."""
    if not (layers := LAYERS.get()):
        return False
    own = [x for x in map(local_of, values) if type(x) is ParallelTensor]
    return sum(layer.differentiates(x) for layer in layers for x in own) > 0  # each must be asked


def piece(device: BaseParallelDevice, x: Operand, region: Layout, copy: bool = False) -> Operand:
    """Each device's box of an operand. Without `copy` it is only for reading."""
    if type(x) is DistributedArray:
        return fetch(x._local, x._layout, region, copy=copy)
    whole = whole_box(region.shape)
    if not copy and device.size > 1 and all(box == whole for box in region.boxes):
        return x
    index = PerDevice([as_slices(box) for box in region.local_boxes(device)], varying=True)
    if not copy and type(x) is ParallelTensor:
        return apply(GETITEM, (x, index))
    if not copy and type(x) is np.ndarray and not LAYERS.get() and not device.gpus:
        return new_tensor(device, [x[own] for own in index.values], True)
    return apply(own_box, (x, index, PerDevice(device.local_devices)), device=device)


def laid_out(
    device: BaseParallelDevice, x: Operand, layout: Layout | None = None
) -> DistributedArray:
    """A copy, with this layout or the default one."""
    layout = layout or default_layout(shape_of(x), device.size)
    access = strides.in_order(layout.shape, x.dtype.itemsize, order_of(x))
    return new_array(piece(device, x, layout, copy=True), layout, access)


def in_layout(device: BaseParallelDevice, x: Operand, layout: Layout) -> DistributedArray:
    """For reading: `x` itself, if it has this layout."""
    if type(x) is DistributedArray and x._layout is layout:
        return x
    return laid_out(device, x, layout)


def blank(
    device: BaseParallelDevice, layout: Layout, dtype: np.dtype, order: Order = ()
) -> DistributedArray:
    """A new array, of which the caller will write every element."""
    local = allocate(device, layout.local_shapes(device), dtype)
    return new_array(local, layout, strides.in_order(layout.shape, dtype.itemsize, order))


def fresh(result: ParallelTensor, pieces: Sequence[Operand]) -> ParallelTensor:
    """What an op made of these pieces; a copy, if NumPy gave one of them back or a view of it."""
    shared = (x._storage for x in pieces if type(x) is ParallelTensor)
    is_view = result._storage is not None and any(result._storage is each for each in shared)
    return result.copy() if is_view or any(result is x for x in pieces) else result


def constant(x: Operand) -> Operand:
    """The same values, through which no gradient flows."""
    if not is_differentiated(x):
        return x
    if type(x) is DistributedArray:
        return new_array(apply(stopped, (x._local,)), x._layout)
    return apply(stopped, (x,))


def local_of(x: Operand) -> Operand:
    return x._local if type(x) is DistributedArray else x


@lru_cache(4096)
def broadcast_region(region: Layout, shape: Shape) -> Layout:
    """What each device needs of an array of this shape, to broadcast it over its box."""
    if shape == region.shape:
        return region
    extra = len(region.shape) - len(shape)
    stretched = [length != region.shape[extra + axis] for axis, length in enumerate(shape)]
    return layout_of(
        shape,
        (
            tuple((0, 1) if flag else own for flag, own in zip(stretched, box[extra:]))
            for box in region.boxes
        ),
    )


class Patchwork(NamedTuple):
    """A layout's boxes, cut into the part for which each device has every operand, and the edges
    around that. A stencil computes the first straight from its views, and fetches only the rest."""

    interior: Layout
    edges: list[Layout]


@lru_cache(4096)
def _patchwork(layout: Layout, others: tuple[Layout, ...], least: int) -> Patchwork | None:
    inner = list(layout.boxes)
    for other in others:
        inner = [intersection(box, theirs) for box, theirs in zip(inner, other.boxes)]
    largest = max(map(volume, layout.boxes))
    fetched = max(volume(box) - volume(own) for box, own in zip(layout.boxes, inner))
    if not fetched or largest < least or fetched > largest * 3 // 4:
        return None
    edges = zip(*map(surround, layout.boxes, inner))
    return Patchwork(
        layout_of(layout.shape, inner),
        [layout_of(layout.shape, boxes) for boxes in edges if any(map(volume, boxes))],
    )


def patchwork_for(layout: Layout, operands: Sequence[Operand]) -> Patchwork | None:
    """None if it is better to fetch whole pieces."""
    spread = [x._layout for x in operands if type(x) is DistributedArray]
    others = tuple(own for own in spread if own is not layout and own.shape == layout.shape)
    if not others or is_differentiated(*operands):
        return None
    return _patchwork(layout, others, PATCHWORK_FROM)


def pieces_over(
    device: BaseParallelDevice, operands: Sequence[Operand], region: Layout, copy: bool = False
) -> list[Operand]:
    """Of operands that broadcast against each other."""
    return [
        piece(device, x, broadcast_region(region, shape), copy) if (shape := shape_of(x)) else x
        for x in operands
    ]


def index_of(x: DistributedArray, region: Layout) -> PerDevice[Any]:
    """Where each device has its box of `region`, which must lie in its piece."""
    return PerDevice(route_of(x._layout, region, x._device.local_ids).held, varying=True)


def require_writeable(x: DistributedArray, role: str = "assignment destination") -> None:
    if not x._access.writeable:
        raise ValueError(f"{role} is read-only")


def assign(target: DistributedArray, value: Operand) -> None:
    """`target[...] = value`, for a value that broadcasts to the target's shape and has no more
    axes. They may overlap: all that comes from other devices arrives before anything is written."""
    device, layout = target._device, target._layout
    if patches := patchwork_for(layout, [value]):
        regions = [patches.interior, *patches.edges]
        values = [piece(device, value, own, copy=own is not regions[0]) for own in regions]
        indices: list[object] = [index_of(target, region) for region in regions]
    else:
        values, indices = pieces_over(device, [value], layout), [...]
    with agreed(device, not is_numeric(value)):
        for index, own in zip(indices, values):
            apply(SETITEM, (target._local, index, own))
