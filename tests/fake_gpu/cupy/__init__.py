"""A strict stand-in for CuPy, on NumPy. Put its parent folder on PYTHONPATH to use it.

It has only names that CuPy has, and fails where CuPy on a GPU would. FAKE_GPU_COUNT sets the number
of GPUs (4; 0 means no driver), and FAKE_GPU_NCCL=0 takes NCCL away.
"""

import sys
import types

import numpy

from cupy import cuda  # noqa: F401
from cupy._array import array, asarray, forward, ndarray, ufunc  # noqa: F401
from cupy._kernel import ElementwiseKernel  # noqa: F401

__version__ = "14.2.0"
IS_STAND_IN = True

LACKING = {
    "": "vecdot show_runtime geomspace geterrcall einsum_path matvec isnat block polyint "
    "nested_iters nanquantile spacing get_include unstack nanpercentile test frompyfunc "
    "busday_count vecmat seterr polydiv getbufsize asmatrix datetime_as_string setbufsize polyder "
    "bmat info seterrcall histogram_bin_edges datetime_data is_busday busday_offset insert "
    "fromregex geterr",
    "linalg": "svdvals multi_dot trace diagonal outer tensordot matrix_norm vector_norm vecdot",
    "fft": "test",
}


def _fill(namespace, original, lacking):
    for name in set(original.__all__) - set(lacking.split()) - set(namespace):
        value = getattr(original, name)
        if isinstance(value, numpy.ufunc):
            namespace[name] = ufunc(value)
        elif callable(value) and not isinstance(value, type):
            namespace[name] = forward(value)


asanyarray = asarray
_fill(globals(), numpy, LACKING[""])
for _name in ("linalg", "fft"):
    globals()[_name] = sys.modules[f"cupy.{_name}"] = _module = types.ModuleType(f"cupy.{_name}")
    _fill(vars(_module), getattr(numpy, _name), LACKING[_name])
lib = sys.modules["cupy.lib"] = types.ModuleType("cupy.lib")
lib.stride_tricks = sys.modules["cupy.lib.stride_tricks"] = types.ModuleType("stride_tricks")
for _name in ("as_strided", "sliding_window_view"):
    setattr(lib.stride_tricks, _name, forward(getattr(numpy.lib.stride_tricks, _name)))
