"""ElementwiseKernel, for a body that is also C. The host's compiler builds it."""

import ctypes
import functools
import subprocess
import tempfile

import numpy

from cupy import _array

C_TYPES = {"bool": "bool", "float32": "float", "float64": "double"}
launches = []  # the kernels' bodies, for tests to look at


def _parameters(text):
    return [
        (numpy.dtype(kind), name) for kind, name in map(str.split, filter(None, text.split(",")))
    ]


@functools.cache
def _built(source):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-shared", "-fPIC", "-O2", "-ffp-contract=off", "-o", f"{folder}/kernel.so"]
        subprocess.run(["cc", *flags, "-xc", "-", "-lm"], input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernel.so").run


class ElementwiseKernel:
    def __init__(self, in_params, out_params, operation, name="kernel", **kwargs):
        self._inputs, self._outputs = _parameters(in_params), _parameters(out_params)
        self._body, every = operation, [*self._inputs, *self._outputs]
        kinds = [C_TYPES.get(dtype.name, f"{dtype.name}_t") for dtype, _ in every]
        self._source = "\n".join(
            [
                *(f"#include <{header}.h>" for header in ("math", "stdbool", "stdint")),
                *(f"#define {n} ((({kinds[i]} *)p[{i}])[i])" for i, (_, n) in enumerate(every)),
                f"void run(void **p, long n) {{ for (long i = 0; i < n; i++) {{ {operation} }} }}",
            ]
        )

    def __call__(self, *args):
        launches.append(self._body)
        arrays = _array._unwrap(args, [])
        inputs, outputs = arrays[: len(self._inputs)], arrays[len(self._inputs) :]
        for x, (dtype, _) in zip(arrays, [*self._inputs, *self._outputs], strict=True):
            assert x.dtype == dtype, "Type is mismatched"
        for out in outputs:
            for x in inputs:
                if isinstance(x, numpy.ndarray) and numpy.shares_memory(x, out):
                    assert x.__array_interface__ == out.__array_interface__, (
                        "its threads would race"
                    )
        shape = outputs[0].shape
        own = [numpy.broadcast_to(x, shape).copy() for x in (*inputs, *outputs)]
        pointers = (ctypes.c_void_p * len(own))(*(x.ctypes.data for x in own))
        _built(self._source)(pointers, ctypes.c_long(outputs[0].size))
        for out, values in zip(outputs, own[len(inputs) :]):
            out[...] = values
