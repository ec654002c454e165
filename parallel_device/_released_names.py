"""A pickle names a function or class by its module, so those that have moved keep old names."""

import importlib
import sys

MOVED = {
    "parallel_device.communication": "parallel_device.spmd.communication",
    "parallel_device.exact": "parallel_device.spmd.exact_sum",
    "parallel_device.mirror": "parallel_device.numpy._wrappers",
    "parallel_device.point_to_point": "parallel_device.spmd.point_to_point",
}

for old, new in MOVED.items():
    sys.modules[old] = importlib.import_module(new)
