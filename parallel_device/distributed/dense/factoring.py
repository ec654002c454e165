"""Cholesky's factorisation, and Gaussian elimination with partial pivoting, as collective ops.

Both are right-looking: LAPACK factors a panel, and every device then updates its own part of the
rest. Every device gets each diagonal block, so all find a singular or indefinite matrix at once.
As in NumPy, the arithmetic is in double precision.
"""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from collectives.backend import Array, blas, to_host
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.op import primitive
from parallel_device.core.types import Part, Row
from parallel_device.distributed.dense import kernels
from parallel_device.distributed.dense.cyclic import Cyclic
from parallel_device.distributed.dense.grid import grid_for
from parallel_device.distributed.dense.panel import Panel
from parallel_device.distributed.layout import Layout, everywhere, only_on
from parallel_device.spmd.bucketing import like_operand

MOST_BYTES_TO_CONFIRM = 1 << 30  # of a matrix that the first device factors again, whole

_on_pieces = primitive(collective=True, no_alias=True, varying=lambda *_: True)


def result_dtype(*dtypes: np.dtype) -> np.dtype:
    """Returns the dtype that numpy.linalg gives for operands of these."""
    return np.result_type(*(float if dtype.kind in "biu" else dtype.type for dtype in dtypes))


@contextmanager
def _computing(device: BaseParallelDevice) -> Iterator[None]:
    importlib.import_module("scipy.linalg")  # first, so that its BLAS gets its share of the cores
    with blas.Sharing(device.count), np.errstate(all="ignore"):
        yield


def _blank(device: BaseParallelDevice, layout: Layout, dtype: np.dtype) -> Cyclic:
    grid = grid_for(device.size, layout.shape[0])
    return Cyclic(device, grid, layout.shape, np.result_type(dtype, float))


def _keep_factors(a: Cyclic, panel: Panel, diagonal: Array, below: Array, index: int) -> None:
    """Writes a panel of the Cholesky factor, and the zeros above it, where it is held."""
    columns = panel.box[1]
    if a.places[index][1] == a.grid.holder(1, panel.start):
        a.view(index, ((0, panel.start), columns)).fill(0)
        a.view(index, ((panel.stop, a.shape[0]), columns))[...] = below
        if (corner := a.view(index, (columns, columns))).size:
            corner[...] = diagonal


def _cholesky_step(a: Cyclic, start: int) -> None:
    panel = Panel(a, start, kernels.factor_definite)
    failed, diagonals, belows = panel.by_rows()
    if failed.any():
        raise np.linalg.LinAlgError("Matrix is not positive definite")
    mirrored, rest = panel.by_columns(), (panel.stop, a.shape[0])

    def update(index: int) -> None:
        _keep_factors(a, panel, diagonals[index], belows[index], index)
        own, (row, column) = a.view(index, (rest, rest)), a.places[index]
        rows, columns = a.grid.held(0, row, *rest), a.grid.held(1, column, *rest)
        right = (mirrored[index].conj() if a.dtype.kind == "c" else mirrored[index]).T
        for top in range(0, len(rows), step := kernels.tile_rows(len(rows))):
            tile = slice(top, top + step)
            width = int(np.searchsorted(columns, rows[tile][-1], "right"))  # up to the diagonal
            own[tile, :width] -= belows[index][tile] @ right[:, :width]

    a.each(update)


@_on_pieces
def cholesky(device: BaseParallelDevice, rows: Sequence[Row]) -> list[Array]:
    """Each row is (a piece, the layout). The lower factor has that layout too."""
    layout, dtype = rows[0][1], result_dtype(rows[0][0].dtype)
    with _computing(device):
        a = _blank(device, layout, dtype).read([row[0] for row in rows], layout)
        for start in range(0, a.shape[0], a.grid.block):
            _cholesky_step(a, start)
        return a.written(layout, dtype)


class Pivoted(NamedTuple):
    """One step of an elimination."""

    diagonals: list[Array]  # each local device's copy of the factored diagonal block
    pivots: np.ndarray  # the diagonal of its upper factor, on the host
    swaps: int


def _after_swaps(pivots: np.ndarray, start: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows that LAPACK's swaps fill, beginning with the panel's top, and their
    sources."""
    sources = {row: row for row in range(len(pivots))}
    for row, other in enumerate(pivots.tolist()):
        sources[row], sources[other] = sources.get(other, other), sources[row]
    return start + np.array([*sources]), start + np.array([*sources.values()])


def _elimination_step(a: Cyclic, b: Cyclic | None, start: int) -> Pivoted:
    """Eliminates one panel from the rest of `a`, and from all of `b`. The multipliers aren't
    kept."""
    panel, grid = Panel(a, start, kernels.factor_with_pivots), a.grid
    pivots, diagonals, belows = panel.by_rows()
    filled, sources = _after_swaps(pivots, start)
    lower, width = filled[panel.width :], panel.width
    holders = lower // grid.block % grid.shape[0]

    def update(x: Cyclic, first_column: int, found: list[Array], index: int) -> None:
        columns, row = (first_column, x.shape[1]), x.places[index][0]
        rest, local = (
            x.view(index, ((panel.stop, x.shape[0]), columns)),
            x.device.local_devices[index],
        )
        own = np.flatnonzero(holders == row)
        places = np.searchsorted(grid.held(0, row, panel.stop, x.shape[0]), lower[own])
        rest[local.put(places)] = found[index][local.put(width + own)]
        top = kernels.solved(diagonals[index], found[index][:width], lower=True, unit=True)
        if row == grid.holder(0, start):
            x.view(index, (panel.box[1], columns))[...] = top
        kernels.add_product(rest, belows[index], top, -1)

    for x, first_column in ((a, panel.stop), (b, 0)):
        if x is not None and first_column < x.shape[1]:
            x.each(partial(update, x, first_column, x.rows(sources, first_column)))
    kept = a.each(lambda index: diagonals[index].copy())
    return Pivoted(kept, to_host(kept[0]).diagonal(), int((pivots != np.arange(width)).sum()))


def _substitution_step(a: Cyclic, b: Cyclic, start: int, step: Pivoted) -> None:
    block, columns = (start, start + len(step.pivots)), (0, b.shape[1])
    found, above = b.rows(np.arange(*block), 0), a.columns(((0, start), block))

    def update(index: int) -> None:
        solution = kernels.solved(step.diagonals[index], found[index], lower=False)
        if b.places[index][0] == b.grid.holder(0, start):
            b.view(index, (block, columns))[...] = solution
        kernels.add_product(b.view(index, ((0, start), columns)), above[index], solution, -1)

    b.each(update)


def _is_singular_to_numpy(
    a: Cyclic, pivots: Sequence[np.ndarray], pieces: Sequence[Array], layout: Layout
) -> bool:
    """Tells whether NumPy finds a zero pivot in these pieces, where eliminating `a` found none.

    Two equal rows leave a zero or a rounding error, as the order of the sums has it. A program that
    catches the serial error must not get a solution that is made of such noise.
    """
    device, sizes = a.device, abs(np.concatenate(pivots))
    is_noise = sizes.min() <= len(sizes) * np.finfo(float).eps * sizes.max()
    if not is_noise or len(sizes) ** 2 * a.dtype.itemsize > MOST_BYTES_TO_CONFIRM:
        return False
    on_the_first = only_on(everywhere(a.shape, device.size), (0,))
    wholes = _blank(device, layout, a.dtype).read(pieces, layout).written(on_the_first, a.dtype)
    own = [bool(x.size and np.linalg.slogdet(to_host(x)).sign == 0) for x in wholes]
    return device.comm.all_gather_json("a nearly singular matrix", own)[0]


def _solve_in_place(pieces: Sequence[Array], layout: Layout, a: Cyclic, b: Cyclic) -> Cyclic:
    """Returns `b`, which then holds the solution. `a` is a copy of the pieces, and is used up."""
    steps = {}
    for start in range(0, a.shape[0], a.grid.block):
        steps[start] = _elimination_step(a, b, start)
        if not steps[start].pivots.all():
            raise np.linalg.LinAlgError("Singular matrix")
    if _is_singular_to_numpy(a, [step.pivots for step in steps.values()], pieces, layout):
        raise np.linalg.LinAlgError("Singular matrix")
    while steps:
        _substitution_step(a, b, *steps.popitem())
    a.parts.clear()
    return b


@_on_pieces
def solve(device: BaseParallelDevice, rows: Sequence[Row]) -> list[Array]:
    """Each row is (a piece of a, a piece of b, their layouts). The solution has that of b."""
    (a, b, of_a, of_b), pieces = rows[0], list(zip(*rows))
    dtype = result_dtype(a.dtype, b.dtype)
    with _computing(device):
        matrix = _blank(device, of_a, dtype).read(pieces[0], of_a)
        right = _blank(device, of_b, dtype).read(pieces[1], of_b)
        return _solve_in_place(pieces[0], of_a, matrix, right).written(of_b, dtype)


@_on_pieces
def inverse(device: BaseParallelDevice, rows: Sequence[Row]) -> list[Array]:
    """Each row is (a piece, the layout). The inverse has that layout too."""
    layout, dtype = rows[0][1], result_dtype(rows[0][0].dtype)
    with _computing(device):
        a = _blank(device, layout, dtype).read(pieces := [row[0] for row in rows], layout)
        identity = _blank(device, layout, dtype).set_identity()
        return _solve_in_place(pieces, layout, a, identity).written(layout, dtype)


@primitive(collective=True, no_alias=True, varying=lambda *_: False)
def log_determinant(device: BaseParallelDevice, rows: Sequence[Row]) -> list[list[Part]]:
    """Each row is (a piece, the layout). Gives the sign and the logarithm, in double precision."""
    layout, pieces = rows[0][1], [row[0] for row in rows]
    with _computing(device):
        a = _blank(device, layout, pieces[0].dtype).read(pieces, layout)
        sign, total, found = a.dtype.type(1), np.float64(0), []
        for start in range(0, a.shape[0], a.grid.block):
            _, pivots, swaps = _elimination_step(a, None, start)
            found.append(pivots.copy())
            if not pivots.all():
                break
            signs = pivots / abs(pivots) if a.dtype.kind == "c" else np.where(pivots < 0, -1.0, 1.0)
            sign, total = sign * signs.prod() * (-1) ** swaps, total + np.log(abs(pivots)).sum()
        if not found[-1].all() or _is_singular_to_numpy(a, found, pieces, layout):
            sign, total = a.dtype.type(0), np.float64(-np.inf)
    devices = device.local_devices
    return [
        [like_operand(local.put(np.array(x)), None) for x in (sign, total)] for local in devices
    ]
