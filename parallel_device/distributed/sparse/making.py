"""`device.distribute` and `device.assemble` of SciPy's sparse arrays and matrices."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from collectives.backend import name_ranks
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.sparse import is_sparse
from parallel_device.distributed.agreement import agreed
from parallel_device.distributed.algorithms.lines import everyones
from parallel_device.distributed.sparse.array import DistributedSparseArray, even_bounds, from_rows
from parallel_device.distributed.sparse.blocks import Csr


def as_csr(matrix: Any) -> Csr:
    """Returns any SciPy matrix in CSR format. That may share its memory, and have duplicates."""
    from scipy.sparse import csr_array

    if matrix.ndim != 2:
        raise ValueError(
            f"a sparse array needs two axes, but this one has shape {matrix.shape}. Reshape it, or "
            "make it dense with .toarray()."
        )
    rows = csr_array(matrix)
    require_sound(rows)
    if rows.dtype.kind in "biu" and not getattr(matrix, "has_canonical_format", True):
        _require_sums_to_fit(matrix.tocoo())
    return rows


def _require_sums_to_fit(entries: Any) -> None:
    """Raises ValueError if duplicates overflow. SciPy's product adds them in its result's dtype."""
    from scipy.sparse import csr_array

    kind = entries.dtype
    least, most = (0, 1) if kind.kind == "b" else (np.iinfo(kind).min, np.iinfo(kind).max)
    sums = csr_array((entries.data.astype(float), (entries.row, entries.col)), entries.shape)
    # The greatest 64-bit integer rounds up to a float that is past it, and is no overflow alone.
    is_sum = csr_array((np.ones(entries.nnz), (entries.row, entries.col)), entries.shape).data > 1
    if (is_sum & ((sums.data < float(least)) | (sums.data >= float(most + 1)))).any():
        raise ValueError(
            f"this sparse matrix has duplicate entries whose sum doesn't fit {kind}, so "
            "its products differ from those of its own .toarray(). Make it with a wider dtype to "
            "count each entry, or call .sum_duplicates() first."
        )


def require_sound(rows: Csr) -> None:
    """Raises ValueError for indices with which SciPy's loops would read outside their arrays."""
    indices = rows.indices[: rows.indptr[-1]]
    is_outside = indices.size and not 0 <= indices.min() <= indices.max() < rows.shape[1]
    if is_outside or (np.diff(rows.indptr) < 0).any():
        raise ValueError(f"the indices of a sparse matrix don't fit its shape {rows.shape}")


def canonical(rows: Csr, dtype: np.dtype) -> Csr:
    """Returns these rows with sorted indices and no duplicates, and leaves them as they were."""
    if not rows.has_canonical_format:
        (rows := rows.copy()).sum_duplicates()
    return rows.astype(dtype, copy=False)


def distribute(device: BaseParallelDevice, whole: Csr) -> DistributedSparseArray:
    bounds = even_bounds(whole.shape[0], device.size)
    own = [canonical(whole[bounds[i] : bounds[i + 1]], whole.dtype) for i in device.local_ids]
    return from_rows(device, "device.distribute of a sparse matrix", own, bounds)


def are_blocks(given: object) -> bool:
    return isinstance(given, list | tuple) and any(map(is_sparse, given))


def assemble(device: BaseParallelDevice, given: Sequence[Any], axis: int) -> DistributedSparseArray:
    name = "device.assemble of sparse blocks"
    with agreed(device, may_fail=True):
        if len(given) != device.count or not all(map(is_sparse, given)) or axis not in (0, -2):
            raise ValueError(
                f"assemble takes a sparse block of rows for each of this process's {device.count} "
                f"components, along axis 0; but it got {[type(x).__name__ for x in given]} and "
                f"axis={axis}. For blocks of columns, assemble their transposes and take .T."
            )
        own = list(map(as_csr, given))
    facts = everyones(device, name, [[*map(int, x.shape), x.dtype.name] for x in own])
    heights, widths, kinds = zip(*facts)
    if others := [rank for rank, width in enumerate(widths) if width != widths[0]]:
        raise ValueError(
            f"assemble: every block needs all the matrix's columns, but rank 0 has {widths[0]} and "
            f"{name_ranks(others[:1])} has {widths[others[0]]}. Pass shape= when you make them."
        )
    # SciPy gives a block with no rows float64, unless it is told otherwise.
    dtype = np.result_type(*{kind for kind, height in zip(kinds, heights) if height} or {kinds[0]})
    rows = [canonical(x, dtype) for x in own]
    return from_rows(device, name, rows, (0, *itertools.accumulate(heights)))
