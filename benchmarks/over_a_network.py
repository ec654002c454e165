"""Our time over raw mpi4py's, as rows of a Markdown table. two_hosts.sh runs it on two hosts."""

import statistics

import numpy as np
from mpi4py import MPI

import collectives
from collectives.backend import CPU
from launch.bench.cases import Case, raw_mpi
from launch.bench.timing import alternate, median_ratio

SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20]

if __name__ == "__main__":
    comm = collectives.world()
    for name in ("all_reduce", "broadcast", "all_gather", "sendrecv"):
        ratios = []
        for size in SIZES:
            case = Case(name, comm, size, np.dtype(np.float32), "sum", CPU)
            raw = raw_mpi(case, MPI)
            assert raw is not None and case.count_wrong() == 0
            ratios.append(median_ratio(*alternate(comm, [case.ours(), raw], rounds=15)))
        if comm.rank == 0:
            cells = " | ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"| `{name}` | {cells} | **{statistics.geometric_mean(ratios):.2f}** |")
