"""The game of life, and the Mandelbrot set."""

import numpy as np

board = np.random.default_rng(2).integers(0, 2, (24, 31), dtype=np.uint8)
for _ in range(8):
    wide = np.pad(board, 1, "wrap")
    around = sum(wide[i : i + 24, j : j + 31] for i in range(3) for j in range(3)) - board
    board = ((around == 3) | (board.astype(bool) & (around == 2))).astype(np.uint8)
print(board.sum(), np.argwhere(board)[:3].tolist())
print("\n".join("".join(".#"[cell] for cell in row) for row in board[:3]))

im, re = np.ogrid[-1.2:1.2:21j, -2:0.6:33j]
c = re + 1j * im
z, counts, alive = np.zeros_like(c), np.zeros(c.shape, int), np.ones(c.shape, bool)
for step in range(15):
    z[alive] = z[alive] ** 2 + c[alive]
    alive &= np.abs(z) < 2
    counts[alive] = step
print(counts[10], alive.mean())
