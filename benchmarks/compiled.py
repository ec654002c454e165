"""`par.function` on one core, beside NumPy, `jax.jit` and eager PyTorch.

python benchmarks/compiled.py [program ...]    # needs jax and torch
"""

import os
import statistics
import sys
from collections.abc import Callable
from typing import Any

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # before any library counts the cores

import jax  # noqa: E402
import numpy  # noqa: E402
import torch  # noqa: E402
import transformer  # noqa: E402

import collectives  # noqa: E402
import parallel_device as par  # noqa: E402
from launch.bench.timing import alternate, median_ratio  # noqa: E402

N = 2000
RNG = numpy.random.default_rng(0)

# Each takes a module like NumPy and its arrays, and returns the arrays for its next call.


def stencil(np: Any, u: Any) -> Any:
    inner = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    if np is jax.numpy:
        return (u.at[1:-1, 1:-1].set(inner),)
    u[1:-1, 1:-1] = inner
    return (u,)


def adam(np: Any, w: Any, g: Any, m: Any, v: Any) -> Any:
    m *= 0.9
    m += 0.1 * g
    v *= 0.999
    v += 0.001 * g * g
    w -= 0.001 * (m / 0.5) / (np.sqrt(v / 0.5) + 1e-8)
    return w, g, m, v


def gelu(np: Any, x: Any, _: Any) -> Any:
    return x, 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def layer_norm(np: Any, x: Any, gain: Any, bias: Any, _: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    spread = np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    return x, gain, bias, centred / spread * gain + bias


def game_of_life(np: Any, cells: Any) -> Any:
    shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
    count = sum(np.roll(cells, shift, (0, 1)) for shift in shifts)
    alive = (count == 3) | ((cells == 1) & (count == 2))
    return (alive.to(torch.uint8) if np is torch else alive.astype(np.uint8),)


def normal(*shape: int) -> numpy.ndarray:
    return RNG.standard_normal(shape, numpy.float32)


PROGRAMS = {
    stencil: [RNG.random((N, N))],
    adam: [normal(N, N), normal(N, N), normal(N, N), normal(N, N) ** 2],
    gelu: [normal(N, N), normal(N, N)],
    layer_norm: [normal(4 * N, N // 4), normal(N // 4), normal(N // 4), normal(4 * N, N // 4)],
    game_of_life: [RNG.integers(2, size=(N, N), dtype=numpy.uint8)],
}


def stepper(step: Callable[..., Any], arrays: list[Any]) -> Callable[[], None]:
    def call() -> None:
        arrays[:] = jax.block_until_ready(step(*arrays))

    return call


def compare(device: par.ParallelDevice, program: Callable[..., Any]) -> list[float]:
    """The speed-up of ours, JAX's and PyTorch's."""
    start = PROGRAMS[program]
    plain, ours = [x.copy() for x in start], device.replicate(start)
    jitted = jax.jit(lambda *x: program(jax.numpy, *x), donate_argnums=range(len(start)))
    calls = [
        stepper(lambda *x: program(numpy, *x), plain),
        stepper(par.function(lambda *x: program(numpy, *x)), ours),
        stepper(jitted, [jax.numpy.array(x) for x in start]),
        stepper(lambda *x: program(torch, *x), [torch.tensor(x) for x in start]),
    ]
    base, *others = alternate(collectives.world(), calls, iterations=10, rounds=9)
    assert all(numpy.asarray(a).tobytes() == b.tobytes() for a, b in zip(ours, plain))
    ratios = [median_ratio(base, times) for times in others]
    cells = "".join(f"{ratio:10.2f}" for ratio in ratios)
    print(f"{program.__name__:16}{statistics.median(base) * 1000:7.1f} ms{cells}", flush=True)
    return ratios


def compare_transformers(device: par.ParallelDevice) -> None:
    steps = transformer.in_pytorch(), transformer.traced(device), transformer.jitted()
    for losses in zip(*([step() for _ in range(3)] for step in steps)):
        numpy.testing.assert_allclose(losses, losses[0], rtol=1e-4)
    base, ours, theirs = alternate(collectives.world(), steps, iterations=2, rounds=21)
    print(
        f"transformer: {statistics.median(base) * 1000:.0f} ms in eager PyTorch; ours takes "
        f"{median_ratio(ours, base):.2f}x that, and jax.jit {median_ratio(theirs, base):.2f}x"
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    torch.set_num_threads(1)
    names = sys.argv[1:] or [*(program.__name__ for program in PROGRAMS), "transformer"]
    with par.ParallelDevice(1) as device:
        print(f"{'speed-up over':16}{'NumPy':>10}{'ours':>10}{'jax.jit':>10}{'PyTorch':>10}")
        rows = [compare(device, program) for program in PROGRAMS if program.__name__ in names]
        means = "".join(f"{statistics.geometric_mean(column):10.2f}" for column in zip(*rows))
        print(f"{'geometric mean':26}{means}")
        if "transformer" in names:
            compare_transformers(device)
