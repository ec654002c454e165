"""Builds the C extension. It is optional: without a compiler, ranks on one host use MPI."""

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
            "collectives.runtime._libmpi_name",
            sources=["collectives/runtime/libmpi_name.c"],
            extra_link_args=["-Wl,-soname,libmpi.so.12"],
            optional=True,
        ),
    ]
)
