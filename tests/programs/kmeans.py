"""k-means, seeded by k-means++."""

import numpy as np

rng = np.random.default_rng(4)
points = np.vstack([rng.normal(centre, 0.6, (120, 2)) for centre in ([0, 0], [4, 1], [1, 5])])
rng.shuffle(points)
centres = points[[rng.integers(len(points))]]
while len(centres) < 3:
    nearest = ((points[:, None] - centres) ** 2).sum(-1).min(1)
    centres = np.vstack([centres, points[rng.choice(len(points), p=nearest / nearest.sum())]])
for _ in range(6):
    labels = np.linalg.norm(points[:, np.newaxis, :] - centres[np.newaxis], axis=2).argmin(axis=1)
    centres = np.array([points[labels == k].mean(axis=0) for k in range(3)])
print(np.round(centres, 5), *np.unique(labels, return_counts=True))
print(f"inertia {((points - centres[labels]) ** 2).sum():.5f}")
