"""One AdamW step of a small transformer, three times over. Each function returns the step."""

from collections.abc import Callable
from typing import Any

import numpy

import parallel_device as par
import parallel_device.numpy
from parallel_device import nn

LAYERS, WIDTH, HEADS, BATCH, LENGTH, LETTERS = 2, 128, 4, 32, 64, 96
RATE, DECAY = 1e-3, 0.01
Step = Callable[[], float]
TOKENS = numpy.random.default_rng(1).integers(LETTERS, size=(BATCH, LENGTH + 1))


def initial() -> dict[str, numpy.ndarray]:
    shapes = {"letters": (LETTERS, WIDTH), "places": (LENGTH, WIDTH), "out": (WIDTH, LETTERS)}
    norms = ["last"]
    for i in range(LAYERS):
        shapes |= {f"{name}{i}": (WIDTH, WIDTH) for name in "qkvo"}
        shapes |= {f"up{i}": (WIDTH, 4 * WIDTH), f"down{i}": (4 * WIDTH, WIDTH)}
        norms += [f"attend{i}", f"feed{i}"]
    rng = numpy.random.default_rng(0)
    params = {name: rng.normal(0, 0.05, shape) for name, shape in shapes.items()}
    for name in norms:
        params |= {f"{name} gain": numpy.ones(WIDTH), f"{name} bias": numpy.zeros(WIDTH)}
    return {name: x.astype(numpy.float32) for name, x in params.items()}


def logits_of(np: Any, softmax: Callable[..., Any], p: Any, tokens: Any) -> Any:
    def normed(x: Any, name: str) -> Any:
        centred = x - x.mean(-1, keepdims=True)
        spread = np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
        return centred / spread * p[f"{name} gain"] + p[f"{name} bias"]

    def heads(x: Any) -> Any:
        return x.reshape(BATCH, LENGTH, HEADS, -1).transpose(0, 2, 1, 3)

    x, visible = p["letters"][tokens] + p["places"], np.tril(np.ones((LENGTH, LENGTH), bool))
    for i in range(LAYERS):
        h = normed(x, f"attend{i}")
        q, k, v = (heads(h @ p[f"{name}{i}"]) for name in "qkv")
        weights = softmax(np.where(visible, q @ k.mT * (WIDTH // HEADS) ** -0.5, -np.inf))
        x = x + (weights @ v).transpose(0, 2, 1, 3).reshape(x.shape) @ p[f"o{i}"]
        h = normed(x, f"feed{i}") @ p[f"up{i}"]
        h = 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))
        x = x + h @ p[f"down{i}"]
    return normed(x, "last") @ p["out"]


def adamw(np: Any, state: Any, grads: Any) -> Any:
    params, means, squares, count = dict(state[0]), dict(state[1]), dict(state[2]), state[3] + 1
    first, second = 1 - 0.9**count, 1 - 0.999**count
    for name, g in grads.items():
        means[name] = m = 0.9 * means[name] + 0.1 * g
        squares[name] = v = 0.999 * squares[name] + 0.001 * g * g
        move = m / first / (np.sqrt(v / second) + 1e-8)
        params[name] = params[name] * (1 - RATE * DECAY) - RATE * move
    return params, means, squares, count


def _stepper(update: Callable[..., Any], place: Callable[..., Any]) -> Step:
    zeros = [{name: x * 0 for name, x in initial().items()} for _ in range(2)]
    state, tokens = place(((initial(), *zeros, numpy.zeros((), numpy.float32)), TOKENS))

    def step() -> float:
        nonlocal state
        loss, state = update(state, tokens)
        return float(loss)

    return step


def traced(device: par.ParallelDevice) -> Step:
    np = parallel_device.numpy

    def loss_of(p: Any, tokens: Any) -> Any:
        return nn.cross_entropy(logits_of(np, nn.softmax, p, tokens[:, :-1]), tokens[:, 1:]).mean()

    @par.function
    def update(state: Any, tokens: Any) -> Any:
        loss, grads = par.value_and_grad(loss_of)(state[0], tokens)
        return loss, adamw(np, state, grads)

    return _stepper(update, device.replicate)


def jitted() -> Step:
    import jax

    def loss_of(p: Any, tokens: Any) -> Any:
        logs = jax.nn.log_softmax(logits_of(jax.numpy, jax.nn.softmax, p, tokens[:, :-1]))
        return -jax.numpy.take_along_axis(logs, tokens[:, 1:, None], -1).mean()

    def update(state: Any, tokens: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_of)(state[0], tokens)
        return loss, adamw(jax.numpy, state, grads)

    return _stepper(jax.jit(update, donate_argnums=0), jax.device_put)


def in_pytorch() -> Step:
    """With its fused attention, layer norm, GELU, cross-entropy and AdamW."""
    import torch
    from torch.nn import functional

    p = {name: torch.tensor(x, requires_grad=True) for name, x in initial().items()}
    tokens, optimizer = (
        torch.tensor(TOKENS),
        torch.optim.AdamW(p.values(), RATE, weight_decay=DECAY, fused=True),
    )

    def normed(x: Any, name: str) -> Any:
        return functional.layer_norm(x, (WIDTH,), p[f"{name} gain"], p[f"{name} bias"])

    def step() -> float:
        x = functional.embedding(tokens[:, :-1], p["letters"]) + p["places"]
        for i in range(LAYERS):
            h = normed(x, f"attend{i}")
            q, k, v = (
                (h @ p[f"{n}{i}"]).view(BATCH, LENGTH, HEADS, -1).transpose(1, 2) for n in "qkv"
            )
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + mixed.transpose(1, 2).reshape(x.shape) @ p[f"o{i}"]
            h = functional.gelu(normed(x, f"feed{i}") @ p[f"up{i}"], approximate="tanh")
            x = x + h @ p[f"down{i}"]
        logits = normed(x, "last") @ p["out"]
        loss = functional.cross_entropy(logits.view(-1, LETTERS), tokens[:, 1:].reshape(-1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
