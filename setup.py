"""Builds the C extensions. Without a compiler everything works, more slowly."""

from glob import glob

import numpy
from setuptools import Extension, setup


def extension(name: str, *flags: str) -> Extension:
    """From the folder csrc beside it."""
    folder = f"{name.rpartition('.')[0].replace('.', '/')}/csrc"
    return Extension(
        name,
        sources=sorted(glob(f"{folder}/*.c")),
        depends=[*sorted(glob(f"{folder}/*.h")), "parallel_device/fusion/csrc/api.h"],
        include_dirs=[numpy.get_include()],
        libraries=["m"],
        extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", *flags],
        optional=True,
    )


setup(
    ext_modules=[
        extension("collectives._native", "-ffp-contract=off"),
        extension("parallel_device.core._dispatch"),
        extension("parallel_device.autodiff._tape"),
        extension("parallel_device.fusion._driver"),
        extension(
            "parallel_device.script._window",
            "-fasynchronous-unwind-tables",
            "-foptimize-sibling-calls",
        ),
        Extension(
            "collectives.runtime._libmpi_name",
            sources=["collectives/runtime/libmpi_name.c"],
            extra_link_args=["-Wl,-soname,libmpi.so.12"],
            optional=True,
        ),
    ],
    options={"build_ext": {"parallel": True}},
)
