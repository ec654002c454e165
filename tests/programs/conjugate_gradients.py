"""Conjugate gradients for a screened Poisson problem on a torus."""

import numpy as np


def operator(p):
    return 4.5 * p - sum(np.roll(p, shift, axis) for shift in (1, -1) for axis in (0, 1))


b = np.fromfunction(lambda i, j: np.sin(i / 3) * np.cos(j / 5) + (i == j), (30, 41))
x = np.zeros_like(b)
r = b - operator(x)
p, rho, steps = r.copy(), np.vdot(r, r), 0
while np.sqrt(rho) > 1e-6:
    q = operator(p)
    alpha = rho / np.sum(p * q)
    x += alpha * p
    r -= alpha * q
    rho, previous = r.ravel() @ r.ravel(), rho
    p = r + (rho / previous) * p
    steps += 1
print(steps, "steps;", np.allclose(operator(x), b, atol=1e-5), f"{np.linalg.norm(x):.6f}")
