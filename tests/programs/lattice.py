"""Lattice Boltzmann flow past a cylinder, and an Ising model."""

import numpy as np

steps = np.array([(i, j) for i in (0, 1, -1) for j in (0, 1, -1)])
weights = np.array([4 / 9, 1 / 9, 1 / 36])[np.abs(steps).sum(1)]
opposite = [steps.tolist().index((-step).tolist()) for step in steps]
x, y = np.indices((36, 14))
solid = (x - 9) ** 2 + (y - 6.6) ** 2 < 7


def equilibrium(density, u):
    along = 3 * np.tensordot(steps, u, 1)
    return weights[:, None, None] * density * (1 + along + along**2 / 2 - 1.5 * (u**2).sum(0))


f = equilibrium(1.0, np.stack([np.full(x.shape, 0.05), np.zeros(x.shape)]))
for _ in range(4):
    density = f.sum(axis=0)
    u = np.einsum("qd,qxy->dxy", steps, f) / density
    after = f - 1.2 * (f - equilibrium(density, u))
    after[:, solid] = f[opposite][:, solid]
    for q, step in enumerate(steps):
        f[q] = np.roll(after[q], step, axis=(0, 1))
curl = np.gradient(u[1], axis=0) - np.gradient(u[0], axis=1)
print(f"{f.sum():.6f} {abs(curl).max():.6f}")

rng = np.random.default_rng(9)
spins = rng.choice([-1, 1], size=(20, 20))
black = np.add.outer(np.arange(20), np.arange(20)) % 2 == 0
for colour in (black, ~black) * 4:
    field = sum(np.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1))
    spins[colour & (rng.random(spins.shape) < np.exp(-spins * field))] *= -1
print(spins.mean(), spins.reshape(5, 4, 5, 4).sum(axis=(1, 3)))
