"""What our code adds, on the host, to a call of CuPy or NCCL. It needs no GPU, and times none.

parallel-device run -n 2 benchmarks/gpu_overhead.py

A module whose kernels and collectives do nothing takes CuPy's place. Each figure is the time of our
call, less that of the calls to this module that a user would make without us.
"""

import os
import statistics
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy

import collectives
import parallel_device as par
import parallel_device.numpy as np
from launch.bench.timing import alternate

RANK = collectives.world().rank


def nothing(*_: object, **__: object) -> None:
    pass


class Array:
    """Eight floats on this rank's GPU, of which every op gives the same again."""

    dtype, shape, ndim, size, nbytes = numpy.dtype("f4"), (8,), 1, 8, 32
    device, flags = SimpleNamespace(id=RANK), SimpleNamespace(c_contiguous=True)
    data = SimpleNamespace(ptr=0, device_id=RANK, mem=None)

    def same(self, *_: object, **__: object) -> "Array":
        return RESULT

    __add__ = __getitem__ = __setitem__ = sum = same

    def __len__(self) -> int:
        return 8


RESULT = Array()


class Communicator:
    """NCCL's."""

    __init__ = allReduce = allGather = broadcast = send = recv = destroy = abort = nothing


def install_idle_cupy(x: Array) -> Any:
    names = "INT8 UINT8 INT32 UINT32 INT64 UINT64 FLOAT32 FLOAT64 SUM PROD MIN MAX".split()
    nccl = SimpleNamespace(**{f"NCCL_{name}": 0 for name in names}, NcclCommunicator=Communicator)
    vars(nccl).update(available=True, groupStart=nothing, groupEnd=nothing, get_unique_id=bytes)
    runtime = SimpleNamespace(getDevice=RANK.__int__, getDeviceCount=os.cpu_count)
    runtime.deviceGetPCIBusId, stream = str, SimpleNamespace(ptr=0)
    cupy: Any = ModuleType("cupy")
    cupy.cuda = SimpleNamespace(nccl=nccl, runtime=runtime, get_current_stream=lambda *_: stream)
    cupy.may_share_memory = nothing
    cupy.ndarray, cupy.array, cupy.empty, cupy.tanh = Array, x.same, x.same, x.same
    sys.modules.update({"cupy": cupy, "cupy.cuda": cupy.cuda})
    return cupy


def main() -> None:
    x, comm, nccl = Array(), collectives.world(), Communicator()
    cupy = install_idle_cupy(x)

    def raw() -> None:
        out, stream = cupy.empty(x.shape, x.dtype), cupy.cuda.get_current_stream()
        nccl.allReduce(x.data.ptr, out.data.ptr, x.size, 0, 0, stream.ptr)

    with par.ParallelDevice([f"cuda:{RANK}"]) as device:
        t = device.pack([x])
        pairs: dict[str, list[Callable[[], object]]] = {
            "t + t": [lambda: t + t, lambda: x + x],
            "np.tanh(t)": [lambda: np.tanh(t), lambda: cupy.tanh(x)],
            "t.sum(0)": [lambda: t.sum(0), lambda: x.sum(0)],
            "t[1:]": [lambda: t[1:], lambda: x[1:]],
            "comm.all_reduce": [lambda: comm.all_reduce(x), raw],
            "par.broadcast": [lambda: par.broadcast(t), raw],
            "par.all_reduce": [lambda: par.all_reduce(t), raw],
            "par.all_gather": [lambda: par.all_gather(t), raw],
            "par.all_to_all": [lambda: par.all_to_all(t), raw],
            "par.shift": [lambda: par.shift(t), raw],
        }
        for name, calls in pairs.items():
            ours, theirs = map(statistics.median, alternate(comm, calls, rounds=21))
            if RANK == 0:
                print(f"{name:16} adds {(ours - theirs) * 1e6:5.1f} us")


if __name__ == "__main__":
    main()
