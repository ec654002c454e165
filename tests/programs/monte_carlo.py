"""Option prices from simulated paths, and pi."""

import math

import numpy as np

rng = np.random.default_rng(11)
paths, steps, rate, volatility = 500, 12, 0.03, 0.25
shocks = rng.standard_normal((paths, steps))
drift = (rate - volatility**2 / 2) / steps
prices = 100 * np.exp(np.cumsum(drift + volatility * shocks / math.sqrt(steps), axis=1))
prices = np.hstack([np.full((paths, 1), 100.0), prices])
payoffs = {
    "european": np.maximum(prices[:, -1] - 100, 0),
    "asian": np.maximum(prices.mean(axis=1) - 100, 0),
    "barrier": np.where((prices < 85).any(axis=1), 0, np.maximum(prices[:, -1] - 100, 0)),
}
for name in sorted(payoffs):
    error = payoffs[name].std(ddof=1) / math.sqrt(paths)
    print(f"{name:<9} {math.exp(-rate) * payoffs[name].mean():8.4f} +- {error:.4f}")
drawdown = (1 - prices / np.maximum.accumulate(prices, axis=1)).max(axis=1)
print(np.percentile(drawdown, [5, 50, 95]).round(5), np.histogram(drawdown, 5)[0])
x, y = rng.random((2, 900))
print("pi is about", 4 * np.count_nonzero(x * x + y * y < 1) / x.size)
