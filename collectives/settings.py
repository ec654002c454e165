"""The environment variables. Each is read when it is needed, and nowhere else."""

import numbers
import os

TRANSPORTS = ("auto", "mpi", "nccl")
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
MOST_THREADS = 256
DISTRIBUTE_FROM = 250_000  # elements; docs/performance.md has the measurement


def _read(name: str) -> str:
    return os.environ.get(f"PARALLEL_DEVICE_{name}", "").strip()


def _invalid(name: str, wanted: str) -> ValueError:
    return ValueError(f"PARALLEL_DEVICE_{name} is {_read(name)!r}. Set it to {wanted}.")


def components() -> int | list[str] | None:
    if not (text := _read("COMPONENTS")):
        return None
    names = [name.strip().lower() for name in text.split(",")]
    if text.isdecimal() and int(text) > 0:
        return int(text)
    if all(name.partition(":")[0] in ("cpu", "cuda") for name in names):
        return names
    wanted = "a count of CPU devices, such as 3, or to device names, such as cuda:0,cuda:1"
    raise _invalid("COMPONENTS", wanted)


def threads_alone() -> int:
    """The threads of fused loops in a process that has its cores to itself."""
    return threads() or len(cores())


def distribute_from() -> int:
    text = _read("DISTRIBUTE_FROM") or str(DISTRIBUTE_FROM)
    if not text.isdecimal() or int(text) < 1:
        wanted = "a count of elements, such as 100000; 1 distributes every array"
        raise _invalid("DISTRIBUTE_FROM", wanted)
    return int(text)


def cores() -> list[int]:
    """Returns the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def threads() -> int | None:
    """Return the count of threads that the user has chosen for fused loops, or else for BLAS."""
    if not (text := _read("THREADS")):
        chosen = (os.environ.get(name, "").strip() for name in THREAD_VARIABLES)
        counts = [int(text) for text in chosen if text.isdecimal() and int(text)]
        return min(*counts, len(cores())) if counts else None
    if not text.isdecimal() or not 0 < int(text) <= MOST_THREADS:
        raise _invalid("THREADS", f"a count from 1 to {MOST_THREADS}")
    return int(text)


def seconds(value: object, name: str = "timeout") -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}.")
    if not float(value) > 0:
        raise ValueError(f"{name} must be above 0 seconds (inf for no deadline), not {value!r}.")
    return float(value)


def timeout() -> float:
    try:
        return seconds(float(_read("TIMEOUT") or "1800"))
    except ValueError:
        raise _invalid("TIMEOUT", "a number of seconds above 0") from None


def transport() -> str:
    text = _read("TRANSPORT").lower() or "auto"
    if text not in TRANSPORTS:
        raise _invalid("TRANSPORT", f"one of {', '.join(TRANSPORTS)}")
    return text


def profile() -> str | None:
    if not (text := _read("PROFILE")):
        return None
    path = os.path.realpath(os.path.expanduser(text))
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path)):
        raise _invalid("PROFILE", "a file in a folder that exists")
    return path


def validate() -> None:
    """Raise ValueError for the first setting that is wrong."""
    for setting in (components, distribute_from, threads, timeout, transport, profile):
        setting()
