"""Builds the C extensions. Without a compiler, ranks on one host use MPI, and nothing is fused."""

from glob import glob

import numpy
from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "collectives._native",
            sources=sorted(glob("collectives/csrc/*.c")),
            depends=sorted(glob("collectives/csrc/*.h")),
            include_dirs=[numpy.get_include()],
            extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-ffp-contract=off"],
            optional=True,
        ),
        Extension(
            "parallel_device.tracing.fusion._driver",
            sources=sorted(glob("parallel_device/tracing/fusion/csrc/*.c")),
            depends=sorted(glob("parallel_device/tracing/fusion/csrc/*.h")),
            include_dirs=[numpy.get_include()],
            libraries=["m"],
            extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden"],
            optional=True,
        ),
        Extension(
            "collectives.runtime._libmpi_name",
            sources=["collectives/runtime/libmpi_name.c"],
            extra_link_args=["-Wl,-soname,libmpi.so.12"],
            optional=True,
        ),
    ]
)
