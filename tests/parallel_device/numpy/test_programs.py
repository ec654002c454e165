"""Ordinary NumPy programs, run unchanged."""

import numpy
import pytest

import parallel_device.numpy
from tests.support import assert_holds, spread, values


def stencil(np, x):
    u = np.pad(x, 1)
    for _ in range(5):
        u[1:-1, 1:-1] += 0.1 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )
    return u


def conjugate_gradients(np, x):
    a, b = x.T @ x + np.eye(x.shape[1]), x.sum(axis=0)
    solution, residual = np.zeros_like(b), b.copy()
    direction = residual.copy()
    for _ in range(3):
        old = residual.dot(residual)
        step = old / (direction @ a @ direction)
        solution += step * direction
        residual -= step * (a @ direction)
        direction = residual + residual @ residual / old * direction
    return solution


def clustering(np, x):
    centres = x[:3].copy()
    for _ in range(4):
        labels = np.argmin(np.linalg.norm(x[:, None] - centres, axis=2), axis=1)
        centres = np.array([x[labels == k].mean(0) for k in range(3)])
    return centres


def statistics_with_nans(np, x):
    x = np.where(x > 1.2, np.nan, x)
    z = (x - np.nanmean(x, 0)) / np.nanstd(x, 0)
    complete = z[~np.isnan(z).any(1)]
    return np.hstack(
        [np.nanpercentile(z, [10, 90]), np.corrcoef(complete.T).ravel(), complete.shape[0]]
    )


def filtering(np, x):
    signal = x.ravel() * np.hanning(x.size)
    spectrum = np.fft.rfft(signal)
    spectrum[np.fft.rfftfreq(x.size) > 0.2] = 0
    return np.convolve(np.fft.irfft(spectrum, x.size), np.ones(3) / 3, "same")


def elimination(np, x):
    a = x[:4].copy()
    for k in range(3):
        pivot = k + np.abs(a[k:, k]).argmax()
        a[[k, pivot]] = a[[pivot, k]]
        a[k + 1 :] -= np.outer(a[k + 1 :, k] / a[k, k], a[k])
    return a


def life(np, x):
    board = (x > 0).astype(np.uint8)
    for _ in range(3):
        around = sum(np.roll(board, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) - board
        board = ((around == 3) | (board == 1) & (around == 2)).astype(np.uint8)
    return board


def mandelbrot(np, x):
    rows, columns = np.mgrid[-1:1:5j, -2:1:6j]
    c = columns + 1j * rows + x[0, 0] / 10
    z, steps = np.zeros_like(c), np.zeros(c.shape, dtype=int)
    for _ in range(6):
        alive = abs(z) < 2
        z[alive] = z[alive] ** 2 + c[alive]
        steps += alive
    return steps


def group_by(np, x):
    keys, inverse, counts = np.unique(
        x[:, 0].round().astype(int), return_inverse=True, return_counts=True
    )
    sums = np.zeros(keys.size)
    np.add.at(sums, inverse, x[:, 1])
    return np.column_stack([keys, sums / counts])[np.argsort(-counts, kind="stable")]


def principal_components(np, x):
    u, s, vt = np.linalg.svd(x - x.mean(0), full_matrices=False)
    fit, *_ = np.linalg.lstsq(x[:, :2], x[:, 2], rcond=None)
    return np.append((u[:, :2] * s[:2]) @ vt[:2], fit)


def bootstrap(np, x):
    rng = np.random.default_rng(4)
    means = [x[rng.integers(0, 10, 10), 0].mean() for _ in range(8)]
    counts, edges = np.histogram(means, bins=3)
    return np.interp(0.5, np.cumsum(counts) / 8, edges[1:]) + max(round(float(np.sqrt(2))), 0)


def gravity(np, x):
    position, velocity = x[:, :3].copy(), np.zeros((x.shape[0], 3))
    for _ in range(3):
        offsets = position[None] - position[:, None]
        cubes = np.einsum("ijk,ijk->ij", offsets, offsets) ** 1.5
        np.fill_diagonal(cubes, np.inf)
        velocity += 0.01 * (offsets / cubes[..., None]).sum(axis=1)
        position += 0.01 * velocity
    return position


PROGRAMS = [
    value for value in list(globals().values()) if getattr(value, "__module__", "") == __name__
]


@pytest.mark.filterwarnings("ignore:CuPy")
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_runs_unchanged(device, program):
    xs = [values(rank, (20 + 3 * rank, 4)) for rank in range(device.size)]
    result = program(parallel_device.numpy, spread(device, xs))
    assert_holds(device, result, [program(numpy, x) for x in xs])
