"""Linear and logistic regression."""

import json

import numpy as np

np.random.seed(0)
X = np.random.randn(400, 5) * [1, 2, 3, 4, 5] + 1
y = X @ np.array([1.5, -2, 0, 0.5, 1]) + 0.3 * np.random.randn(len(X))
X = np.c_[np.ones(len(X)), (X - X.mean(axis=0)) / X.std(axis=0)]
order = np.random.permutation(len(X))
train, test = order[:300], order[300:]
normal = np.linalg.solve(X[train].T @ X[train], X[train].T @ y[train])
fitted, residual, rank, _ = np.linalg.lstsq(X[train], y[train], rcond=None)
print(np.allclose(normal, fitted), rank, np.round(fitted, 4), np.round(residual, 4))

labels, w = (y > np.median(y)).astype(float), np.zeros(6)
for _ in range(4):
    for start in range(0, 300, 100):
        batch = train[start : start + 100]
        p = 1 / (1 + np.exp(-X[batch].dot(w)))
        w -= 0.5 * X[batch].T.dot(p - labels[batch]) / len(batch)
scores = {"accuracy": np.mean((X[test] @ w > 0) == labels[test]), "bias": round(w[0], 6)}
print(json.dumps(scores, indent=1))
