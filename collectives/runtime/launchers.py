"""Which launcher started this process, and starting MPI under it."""

import contextlib
import ctypes
import os
import stat
import sys
import threading
import time
import warnings
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

from collectives import procfs
from collectives.errors import CollectiveTimeout, PeerError, name_ranks
from collectives.source import user_line
from collectives.workers import WorkerPool

# family: (its name in messages, then the variables for rank, size, local rank and local size)
FAMILIES = {
    "openmpi": (
        "Open MPI's mpirun",
        *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        *("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ),
    "hydra": (
        "MPICH's or Intel MPI's mpiexec (Hydra)",
        *("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ),
    "slurm": ("Slurm's srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
}
DAEMONS = ("hydra_pmi_proxy", "prted", "prterun", "orted", "orterun", "mpirun", "slurmstepd")

# A rank's children inherit the launcher's variables. This one tells them whose those are.
OWNER = "_PARALLEL_DEVICE_RANK_PID"


class Launcher(NamedTuple):
    """What the launcher has told this process through the environment."""

    family: str
    rank: int
    size: int
    local_rank: int
    local_size: int


def _is_rank() -> bool:
    owner = os.environ.get(OWNER, str(os.getpid()))
    if owner == str(os.getpid()):
        return True
    for pid in procfs.ancestors():
        if str(pid) == owner:
            break
        if procfs.program_name(pid) in DAEMONS:
            return True  # a rank has launched a job of its own
    return False


def detect() -> Launcher | None:
    """The launcher of this process; None without one, and in a rank's child processes."""
    for family, (_, *variables) in FAMILIES.items():
        rank, size, local_rank, local_size = (os.environ.get(name, "") for name in variables)
        if not (rank.isdecimal() and size.isdecimal()):
            continue
        if family == "hydra" and not local_rank and "SLURM_STEP_NUM_TASKS" in os.environ:
            continue  # srun sets PMI's variables too
        if not _is_rank():
            return None
        return Launcher(family, int(rank), int(size), int(local_rank or 0), int(local_size or 1))
    return None


def world_rank() -> int:
    """The launcher's number for this process; 0 without one."""
    launcher = detect()
    return launcher.rank if launcher else 0


def claim_rank() -> None:
    os.environ[OWNER] = str(os.getpid())


def abort_without_mpi(status: int) -> None:
    """Ask Hydra to end the job. It ignores the exit of a rank that has not started MPI."""
    descriptor = os.environ.get("PMI_FD", "")
    if descriptor.isdecimal():
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode):
                os.write(int(descriptor), f"cmd=abort exitcode={status}\n".encode())
                time.sleep(1)


def running_mpi() -> ModuleType | None:
    """mpi4py's MPI module if MPI has been started and not yet finalised, else None."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def load_mpi() -> ModuleType:
    """mpi4py's MPI module. If this is its first import, MPI is not started."""
    import mpi4py

    previous = mpi4py.rc.initialize
    mpi4py.rc.initialize = False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "suspicious MPI execution environment")
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "Running on several processes needs an MPI library, and mpi4py found none. Install "
            "one with the extra parallel-device[mpich] or parallel-device[openmpi], or load your "
            f"cluster's MPI module. (mpi4py said: {str(error).splitlines()[0]})"
        ) from None
    finally:
        mpi4py.rc.initialize = previous
    return MPI


def wrong_launcher(launcher: Launcher, mpi: ModuleType) -> RuntimeError:
    vendor, version = mpi.get_vendor()
    remedy = f"`parallel-device run -n {launcher.size} script.py`, which picks the right launcher"
    if launcher.family == "slurm":
        remedy = f"the `srun --mpi=...` that suits {vendor}, or {remedy}"
    return RuntimeError(
        f"This job was started by {FAMILIES[launcher.family][0]}, but mpi4py uses the library "
        f"{vendor} {'.'.join(map(str, version))}, so each of the {launcher.size} processes would "
        f"think it is alone. Start it with {remedy}, or with {vendor}'s own mpiexec."
    )


def _local_ranks_alive() -> set[int] | None:
    """The ranks that Hydra's proxy on this host still has as children, if /proc shows them."""
    proxy = next((pid for pid in procfs.ancestors() if procfs.program_name(pid) == DAEMONS[0]), 0)
    ranks = set()
    for child in procfs.read(proxy, f"task/{proxy}/children").split():
        variables = procfs.read(int(child), "environ").split("\0")
        ranks |= {int(text[9:]) for text in variables if text.startswith("PMI_RANK=")}
    return ranks or None


def _watch_start(
    launcher: Launcher,
    started: threading.Event,
    timeout: float,
    where: str,
    give_up: Callable[[Exception], None],
) -> None:
    """MPI_Init has no deadline, and under Hydra it waits for ever for a rank that has exited."""
    began, suspicions = time.monotonic(), 0
    waiting = f"rank {launcher.rank} waits at {where} for every rank to start MPI"
    while not started.wait(0.5):
        alive = _local_ranks_alive() if launcher.family == "hydra" else None
        short = alive is not None and len(alive) < launcher.local_size
        suspicions = suspicions + 1 if short else 0
        if alive and suspicions > (2 if launcher.rank == min(alive) else 4):
            known = launcher.local_size == launcher.size
            who = name_ranks(set(range(launcher.size)) - alive) if known else "a rank on this host"
            give_up(PeerError(f"{waiting}, but {who} exited without doing so."))
        if time.monotonic() - began > timeout:
            give_up(CollectiveTimeout(f"{waiting}, and some haven't after {timeout:g} s."))


def start_mpi(
    launcher: Launcher, timeout: float, give_up: Callable[[Exception], None]
) -> tuple[ModuleType, bool]:
    """The MPI module, with MPI running, and whether it was started here."""
    mpi = load_mpi()
    ours = not mpi.Is_initialized()
    if launcher.family != "slurm":
        # Checked before MPI_Init, where a wrong pairing may abort without a word of why.
        open_mpi = mpi.get_vendor()[0] == "Open MPI"
        speaks_pmix = open_mpi or "--with-pmix" in mpi.Get_library_version()
        if open_mpi if launcher.family == "hydra" else not speaks_pmix:
            raise wrong_launcher(launcher, mpi)
    if ours:
        started = threading.Event()
        arguments = (launcher, started, max(timeout, 60), user_line(), give_up)
        pool = WorkerPool("collectives-start")
        pool.start([partial(_watch_start, *arguments)])
        try:  # through ctypes, which unlike mpi4py releases the GIL for the watching thread
            provided = ctypes.c_int()
            library = ctypes.CDLL(mpi.__file__)
            library.MPI_Init_thread(None, None, mpi.THREAD_MULTIPLE, ctypes.byref(provided))
        finally:
            started.set()
            pool.close(wait=None)
        for comm in (mpi.COMM_SELF, mpi.COMM_WORLD):
            comm.Set_errhandler(mpi.ERRORS_RETURN)
    if mpi.Is_finalized():
        raise RuntimeError("MPI has been finalised. Call MPI.Finalize() last, or not at all.")
    if mpi.COMM_WORLD.size != launcher.size:
        raise wrong_launcher(launcher, mpi)
    return mpi, ours
