"""A small classifier with hand-written gradients."""

import numpy as np


class Dense:
    def __init__(self, rng, inputs, outputs):
        self.w = (rng.standard_normal((inputs, outputs)) / np.sqrt(inputs)).astype(np.float64)
        self.b = np.zeros(outputs)

    def __call__(self, x):
        self.x = x
        return x @ self.w + self.b

    def backward(self, g, rate):
        below = g @ self.w.T
        self.w -= rate * self.x.T @ g
        self.b -= rate * g.sum(axis=0)
        return below


rng = np.random.default_rng(0)
x = rng.normal(size=(200, 8))
y = (x[:, 0] * x[:, 1] > 0).astype(int) + (x[:, 2] > 1)
first, second = Dense(rng, 8, 24), Dense(rng, 24, 3)
for step in range(12):
    hidden = np.maximum(first(x), 0)
    logits = second(hidden)
    p = np.exp(logits - logits.max(axis=1, keepdims=True))
    p /= p.sum(axis=1, keepdims=True)
    loss = -np.log(p[np.arange(len(y)), y]).mean()
    p[range(len(y)), y] -= 1
    g = second.backward(p / len(y), 0.5)
    g[hidden <= 0] = 0
    first.backward(g, 0.5)
    if step % 4 == 3:
        print(f"{loss:.6f} {(logits.argmax(1) == y).mean():.1%}")
print(np.eye(3, dtype=int)[y].T @ np.eye(3, dtype=int)[logits.argmax(1)])
