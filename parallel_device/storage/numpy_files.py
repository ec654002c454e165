"""NumPy's own writers, where every process calls them: each file is written once."""

import os
from typing import Any

from parallel_device.core.arguments import arrays_in, substitute
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.host_transfer import to_host_value
from parallel_device.core.tensor import ParallelTensor
from parallel_device.distributed.agreement import agreed
from parallel_device.distributed.array import DistributedArray
from parallel_device.distributed.fallback import warn_of_gather
from parallel_device.distributed.table import Call, rule


def path_of(file: object) -> str | None:
    is_path = isinstance(file, str | bytes | os.PathLike)
    return os.path.realpath(os.fsdecode(file)) if is_path else None  # type: ignore[arg-type]


def everyones(device: BaseParallelDevice, name: str, value: object) -> list[Any]:
    """Each process's value. Collective."""
    found = device.comm.all_gather_json(name, [value] * device.count)
    return [found[rank] for rank in device.comm.first_ranks]


def _writes_here(call: Call, file: object) -> bool:
    """A path is written by the first process that names it. A file that is open already is each
    process's own, with its own position; unless it appends."""
    appends = "a" in str(getattr(file, "mode", ""))
    path = path_of(getattr(file, "name", None) if appends else file)
    paths = everyones(call.device, f"np.{call.op.bare_name}", path)
    return path is None or paths.index(path) == call.device.comm.process_index


@rule("save", "savez", "savez_compressed", "savetxt", ".tofile", ".dump", grows=True)
def _write_once(call: Call, *args: object, **kwargs: object) -> None:
    how, rest = f"np.{call.op.bare_name}", args[call.op.method :]
    warn_of_gather(call, [x for x in arrays_in((args, kwargs), []) if type(x) is DistributedArray])

    def on_host(x: Any) -> object:
        if type(x) is DistributedArray:
            return x._on_host(how)
        return to_host_value(x, how) if type(x) is ParallelTensor else x

    values, named = substitute((args, kwargs), on_host)
    here = _writes_here(call, rest[0] if rest else kwargs.get("file", kwargs.get("fname")))
    with agreed(call.device, may_fail=True):  # so the others also wait until it is there
        if here:
            call.op.function(*values, **named)
