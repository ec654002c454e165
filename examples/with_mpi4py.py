"""`collectives` alone, inside a program that already uses mpi4py."""

import numpy as np
from mpi4py import MPI

import collectives

mpi = MPI.COMM_WORLD
settings = mpi.bcast({"steps": 100_001} if mpi.rank == 0 else None)  # its own calls go on working

comm = collectives.from_mpi(mpi)
midpoints = (np.arange(mpi.rank, settings["steps"], mpi.size) + 0.5) / settings["steps"]
pi = comm.all_reduce(np.sum(4 / (1 + midpoints**2))) / settings["steps"]
everything = comm.gather(midpoints)  # of different lengths, with no counts to work out
if comm.rank == 0:
    print(f"pi: {pi:.9f}, from {len(everything)} points")
