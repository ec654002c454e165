"""The stand-in against the real CuPy, which imports without a GPU. Run by `make test-long`."""

import json
import sys

import pytest

from tests.support import ROOT, run

SURVEY = """
import inspect, json, re, cupy, cupyx
from cupy.cuda import nccl, runtime

def parameters(thing):
    try:
        return [name for name in inspect.signature(thing).parameters if name != "self"]
    except (TypeError, ValueError):  # compiled: the signature is the docstring's first line
        match = re.search(r"\\((.*)\\)", (thing.__doc__ or "").partition("\\n")[0])
        words = [part.partition("=")[0].split() for part in match[1].split(",")] if match else []
        return [word[-1] for word in words if word and word[-1] not in ("self", "*")]

def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]

comm = nccl.NcclCommunicator
calls = {name: getattr(comm, name) for name in public(comm) if callable(getattr(comm, name))}
calls.update(init=comm, get=cupy.ndarray.get, pinned=cupyx.empty_pinned, array=cupy.array)
calls.update(stream=cupy.cuda.get_current_stream, bus=runtime.deviceGetPCIBusId)
spaces = (cupy, cupy.linalg, cupy.fft, cupy.ndarray)
print(json.dumps({
    "calls": {name: parameters(call) for name, call in calls.items()},
    "constants": {name: getattr(nccl, name) for name in public(nccl) if name.startswith("NCCL_")},
    "names": [f"{m.__name__}.{n}" for m in spaces for n in public(m)],
}))
"""


@pytest.mark.long
def test_the_stand_in_has_the_real_bindings_signatures():
    jobs = [
        run([sys.executable, "-c", SURVEY], {"PYTHONPATH": path})
        for path in ("", str(ROOT / "tests/fake_gpu"))
    ]
    real, ours = (json.loads(job.out or job.errors) for job in jobs)
    assert len(real["constants"]) > len(ours["constants"]) > 10
    for table in ("calls", "constants"):
        assert ours[table] == {name: real[table][name] for name in ours[table]}
    extra = {
        name for name in set(ours["names"]) - set(real["names"]) if name.split(".")[-1] not in OWN
    }
    assert not extra


OWN = ("IS_STAND_IN", "LACKING", "forward", "numpy", "sys", "types")
