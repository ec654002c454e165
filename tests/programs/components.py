"""Principal components, and a page rank by power iteration."""

import numpy as np
import numpy.linalg as la

rng = np.random.RandomState(5)
data = rng.multivariate_normal([1, 2, 3], [[4, 1, 0], [1, 2, 0.5], [0, 0.5, 1]], 250)
centred = data - data.mean(0)
u, s, vt = la.svd(centred, full_matrices=False)
variances = la.eigvalsh(np.cov(data.T))[::-1]
print(np.allclose(s**2 / 249, variances), np.allclose((u * s) @ vt, centred), abs(vt).round(4))

links = (rng.rand(40, 40) < 0.15) * 1.0
links[:, links.sum(0) == 0] = 1
links /= links.sum(0)
rank = np.full(40, 1 / 40)
while True:
    rank, before = 0.85 * links @ rank + 0.15 / 40, rank
    if abs(rank - before).max() < 1e-7:
        break
print(rank.argsort()[::-1][:4], f"{rank.max():.6f}")
