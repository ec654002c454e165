"""Shallow water on a staggered grid, with walls."""

import numpy as np

nx, ny, g, depth = 48, 36, 9.81, 10.0
x, y = np.meshgrid(np.linspace(-1, 1, nx), np.linspace(-1, 1, ny), indexing="ij")
eta = 0.1 * np.exp(-30 * ((x - 0.2) ** 2 + y**2))
u, v = np.zeros((nx + 1, ny)), np.zeros((nx, ny + 1))
dx, dy = x[1, 0] - x[0, 0], y[0, 1] - y[0, 0]
for step in range(20):
    dt = 0.4 * min(dx, dy) / np.sqrt(g * (depth + eta.max()))
    u[1:-1] -= g * dt * np.diff(eta, axis=0) / dx
    v[:, 1:-1] -= g * dt * np.diff(eta, axis=1) / dy
    h = np.pad(depth + eta, 1, mode="edge")
    east = u * 0.5 * (h[1:, 1:-1] + h[:-1, 1:-1])
    north = v * 0.5 * (h[1:-1, 1:] + h[1:-1, :-1])
    eta -= dt * ((east[1:] - east[:-1]) / dx + (north[:, 1:] - north[:, :-1]) / dy)
    if step % 5 == 0:
        peak = np.unravel_index(eta.argmax(), eta.shape)
        print(f"{step:3d} mass {eta.sum() * dx * dy:.8f} peak at {peak[0]}, {peak[1]}")
print(np.round(eta[::12, ::9], 5))
