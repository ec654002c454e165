"""Cleaning and summarising a table."""

import numpy as np

rng = np.random.default_rng(3)
n = 300
table = rng.lognormal(size=(n, 4))
table[rng.random(table.shape) < 0.05] = np.nan
city = np.array(["Oslo", "Lima", "Pune"])[rng.integers(3, size=n)]
day = np.datetime64("2020-01-01") + np.sort(rng.integers(0, 90, n))
print(np.isnan(table).sum(0), np.nanmedian(table, axis=0).round(4), day.max() - day.min())
rows, columns = np.where(np.isnan(table))
table[rows, columns] = np.take(np.nanmean(table, 0), columns)
for name in np.unique(city):
    chosen = table[city == name]
    print(name.upper(), len(chosen), chosen.max(0).round(3), day[city == name][-1])
scores = (table - table.mean(0)) / table.std(0)
clean = table[(abs(scores) < 3).all(axis=1)]
print(clean.shape, np.corrcoef(clean, rowvar=False).round(3), np.argsort(-clean[:, 0])[:5])
print(np.convolve(clean[:, 1], np.ones(7) / 7, "valid")[::60].round(4))
