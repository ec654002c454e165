"""Trains a character-level transformer on Python's own help texts, in any of four layouts.

python examples/transformer.py
parallel-device run -n 4 examples/transformer.py --layout mesh --remat --checkpoint model.ckpt

The model and the optimizer are serial code. A layout only says where the arrays are.
"""

import argparse
import os
import tracemalloc
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import numpy

import parallel_device as par
import parallel_device.numpy as np
from parallel_device import nn

TEXT = numpy.frombuffer("".join(topics.values()).encode("ascii", "ignore"), numpy.uint8)
LETTERS, HEADS = 128, 4
RATE, DECAY = 3e-3, 0.01

# For the batch and for each kind of weight, the mesh axis of each array axis; None to replicate it.
LAYOUTS: dict[str, dict[str, Any]] = {
    "data": {"batch": "data"},
    "sharded": {"batch": "data", "table": "data", "widening": "data", "narrowing": "data"},
    "tensor": {"widening": (None, "model"), "narrowing": "model"},
    "mesh": {"batch": "data", "widening": (None, "model"), "narrowing": "model"},
}


@dataclass
class Block:
    """One layer's weights."""

    query: Any
    key: Any
    value: Any
    mix: Any
    up: Any
    down: Any


@dataclass
class Model:
    """The weights; also their gradients, and the optimizer's running means."""

    letters: Any
    places: Any
    blocks: list[Block]

    def arrays(self) -> list[Any]:
        return [self.letters, self.places, *(x for b in self.blocks for x in vars(b).values())]


@dataclass
class State:
    """What a checkpoint holds."""

    model: Model
    means: Model
    squares: Model
    steps: Any


def normed(x: Any) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def layer(block: Block, x: Any) -> Any:
    batch, length, width = x.shape
    h = normed(x)
    q, k, v = (
        (h @ w).reshape(batch, length, HEADS, -1).transpose(0, 2, 1, 3)
        for w in (block.query, block.key, block.value)
    )
    scores = np.where(np.tri(length, dtype=bool), q @ k.mT * (width // HEADS) ** -0.5, -np.inf)
    x = x + (nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape) @ block.mix
    return x + nn.relu(normed(x) @ block.up) @ block.down


def loss_fn(model: Model, tokens: Any, remat: bool) -> Any:
    x = model.letters[tokens[:, :-1]] + model.places
    for block in model.blocks:
        x = (par.remat(layer) if remat else layer)(block, x)
    return nn.cross_entropy(normed(x) @ model.letters.T, tokens[:, 1:]).mean()


@par.function
def step(state: State, tokens: Any, remat: bool) -> Any:
    """AdamW, in place."""
    loss, grads = par.value_and_grad(loss_fn)(state.model, tokens, remat)
    state.steps += 1
    first, second = 1 - 0.9**state.steps, 1 - 0.999**state.steps
    every = (x.arrays() for x in (state.model, state.means, state.squares, grads))
    for weight, mean, square, g in zip(*every):
        mean += 0.1 * (g - mean)
        square += 0.001 * (g * g - square)
        weight -= RATE * (mean / first / (np.sqrt(square / second) + 1e-8) + DECAY * weight)
    return loss


def train(device: par.ParallelDevice, options: argparse.Namespace) -> None:
    columns = {"tensor": device.size, "mesh": 2 - device.size % 2}.get(options.layout, 1)
    mesh, axes = device.mesh(data=-1, model=columns), LAYOUTS[options.layout]
    rng, width = numpy.random.default_rng(0), options.width

    def placed(x: Any, kind: str) -> Any:
        return mesh.distribute(x, axes[kind]) if kind in axes else device.replicate(x)

    def new_model(spread: float) -> Model:
        def weights(kind: str, *shape: int) -> Any:
            return placed(rng.normal(0, spread, shape).astype(options.dtype), kind)

        def block() -> Block:
            attention = [weights("widening", width, width) for _ in range(3)]
            mix, up = weights("narrowing", width, width), weights("widening", width, 4 * width)
            return Block(*attention, mix, up, weights("narrowing", 4 * width, width))

        tables = weights("table", LETTERS, width), weights("table", options.length, width)
        return Model(*tables, [block() for _ in range(options.layers)])

    state = State(new_model(0.05), new_model(0), new_model(0), np.zeros((), options.dtype))
    if options.checkpoint and os.path.exists(os.path.join(options.checkpoint, "manifest.json")):
        state = device.load(options.checkpoint, like=state)
    for done in range(int(state.steps), options.steps):
        last = len(TEXT) - options.length
        starts = numpy.random.default_rng(done).integers(last, size=(options.batch, 1))
        tokens = placed(TEXT[starts + numpy.arange(options.length + 1)], "batch")
        loss = float(step(state, tokens, options.remat))
        if device.process_index == 0 and (done + 1) % options.every == 0:
            print(f"step {done + 1}: loss {loss:.8f}")
    if options.checkpoint:
        par.save(options.checkpoint, state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layout", choices=LAYOUTS, default="data")
    parser.add_argument("--remat", action="store_true", help="recompute each layer's activations")
    parser.add_argument("--steps", type=int, default=200, help="train up to this step")
    parser.add_argument("--every", type=int, default=20, help="steps between printed losses")
    parser.add_argument("--checkpoint", help="a folder to resume from and save to")
    parser.add_argument("--memory", action="store_true", help="print a process's peak on the host")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    for name, default in {"layers": 2, "width": 64, "batch": 16, "length": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.width % HEADS:
        parser.error(f"--width must be a multiple of {HEADS}, the number of heads")
    with par.ParallelDevice() as device:
        if options.memory:
            tracemalloc.start()
        train(device, options)
        peak = int(par.all_reduce(tracemalloc.get_traced_memory()[1], "max"))
        if options.memory and device.process_index == 0:
            print(f"peak memory: {peak / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
