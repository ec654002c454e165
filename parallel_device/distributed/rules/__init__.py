"""Importing this fills the table of rules."""

from parallel_device.distributed.rules import (  # noqa: F401
    axes,
    contractions,
    conversions,
    creation,
    diagonals,
    differences,
    elementwise,
    indexing,
    joins,
    random,
    reductions,
    reshape,
    statistics,
    views,
)
