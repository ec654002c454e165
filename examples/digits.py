"""Trains a small classifier on scikit-learn's handwritten digits, data-parallel.

python examples/digits.py
mpiexec -n 2 python examples/digits.py --checkpoint digits.ckpt
"""

import argparse
import os
from collections.abc import Iterable
from typing import Any

import numpy
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import collectives
import parallel_device as par
import parallel_device.numpy as np
from parallel_device import nn

DIGITS = load_digits()
X, X_TEST, Y, Y_TEST = train_test_split(DIGITS.data / 16, DIGITS.target, random_state=0)


def logits(params: dict[str, Any], x: Any) -> Any:
    return nn.relu(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


def loss_fn(params: dict[str, Any], x: Any, y: Any) -> Any:
    return par.all_reduce(nn.cross_entropy(logits(params, x), y).sum()) / len(Y)


@par.function
def step(params: dict[str, Any], x: Any, y: Any) -> tuple[Any, dict[str, Any]]:
    loss, grads = par.value_and_grad(loss_fn)(params, x, y)
    return loss, {name: value - 0.5 * grads[name] for name, value in params.items()}


def train(device: par.ParallelDevice, steps: int, checkpoint: str | None, bar: bool) -> Any:
    with device:
        x, y = device.shard((X, Y))
        rng = np.random.default_rng(0)
        weights = {"w1": rng.normal(0, 0.2, (64, 64)), "w2": rng.normal(0, 0.2, (64, 10))}
        state = {"done": 0, "params": {**weights, "b1": np.zeros(64), "b2": np.zeros(10)}}
        if checkpoint and os.path.exists(os.path.join(checkpoint, "manifest.json")):
            state = device.load(checkpoint)
        params = state["params"]
        todo: Iterable[int] = range(state["done"] + 1, steps + 1)
        for done in track(todo, "training") if bar else todo:
            _, params = step(params, x, y)
            if checkpoint and (done % 50 == 0 or done == steps):
                par.save(checkpoint, {"done": done, "params": params})
    return {name: numpy.asarray(value) for name, value in params.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300, help="train up to this step")
    parser.add_argument("--checkpoint", help="a folder to resume from and save to")
    options = parser.parse_args()
    device = par.ParallelDevice()
    first = device.process_index == 0
    params = train(device, options.steps, options.checkpoint, bar=first)
    alone = collectives.world().split(0 if first else None)
    if first:
        serial = train(par.ParallelDevice(1, comm=alone), options.steps, None, bar=False)
        distance = max(abs(params[name] - serial[name]).max() for name in params)
        print(f"held-out accuracy: {(logits(params, X_TEST).argmax(1) == Y_TEST).mean():.1%}")
        print(f"transport: {collectives.world().transport}; {device}")
        print(f"largest difference from one device's weights: {distance:.1e}")


if __name__ == "__main__":
    main()
