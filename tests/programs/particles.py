"""Gravitating particles in a box, deposited on a grid."""

import numpy as np

rng = np.random.default_rng(7)
n = 60
position, velocity, mass = rng.random((n, 3)), np.zeros((n, 3)), rng.uniform(1, 2, n) / n
for _ in range(5):
    apart = position[None, :, :] - position[:, None, :]
    distance = np.sqrt(np.einsum("ijk,ijk->ij", apart, apart) + 0.01)
    np.fill_diagonal(distance, np.inf)
    velocity += 0.1 * (apart * (mass / distance**3)[..., None]).sum(axis=1)
    position += 0.1 * velocity
    outside = (position < 0) | (position > 1)
    velocity[outside] *= -1
    np.clip(position, 0, 1, out=position)
density = np.zeros((4, 4))
cells = np.minimum((position[:, :2] * 4).astype(int), 3)
np.add.at(density, (cells[:, 0], cells[:, 1]), mass)
potential = -np.sum(np.triu(np.outer(mass, mass) / distance, 1))
print(f"{0.5 * mass @ (velocity**2).sum(1):.7f} {potential:.7f}\n{density.round(4)}")
