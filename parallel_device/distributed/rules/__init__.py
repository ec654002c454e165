"""Importing this fills the table of rules."""

from parallel_device.distributed.rules import (  # noqa: F401
    axes,
    contractions,
    conversions,
    creation,
    diagonals,
    differences,
    elementwise,
    functions,
    grids,
    indexing,
    joins,
    padding,
    random,
    ranges,
    reductions,
    reshape,
    stacks,
    statistics,
    views,
)
