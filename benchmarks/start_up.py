"""A job of many ranks that starts, all-reduces and ends: our time over raw mpi4py's.

python benchmarks/start_up.py [RANKS]
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

OURS = "import numpy, collectives; collectives.world().all_reduce(numpy.ones(1))"
RAW = "import numpy; from mpi4py import MPI; MPI.COMM_WORLD.Allreduce(numpy.ones(1), numpy.ones(1))"


def seconds(program: str, ranks: str) -> float:
    mpiexec, began = Path(sys.executable).with_name("mpiexec"), time.monotonic()
    subprocess.run([mpiexec, "-n", ranks, sys.executable, "-c", program], check=True)
    return time.monotonic() - began


if __name__ == "__main__":
    ranks = sys.argv[1] if len(sys.argv) > 1 else "64"
    ratios = [seconds(OURS, ranks) / seconds(RAW, ranks) for _ in range(3)]
    print(f"{ranks} ranks, time over mpi4py's: {statistics.median(ratios):.2f}x")
