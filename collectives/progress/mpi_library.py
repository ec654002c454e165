"""The MPI that mpi4py has loaded, as the C extension calls it."""

import ctypes
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mpi4py import MPI


class Library(NamedTuple):
    """The addresses of some functions, and some handles. csrc/mpi_library.h has the same fields."""

    isend: int
    irecv: int
    iprobe: int
    test: int
    cancel: int
    communicator: int
    byte: int
    pointer_handles: bool


def c_functions(mpi: ModuleType) -> ctypes.CDLL:
    """With Debian's MPICH, mpi4py is linked to a stub, and they are in the global namespace."""
    linked = ctypes.CDLL(mpi.__file__)
    return linked if hasattr(linked, "MPI_Init_thread") else ctypes.CDLL(None)


def library_of(mpi: ModuleType, comm: "MPI.Intracomm") -> Library:
    loaded = c_functions(mpi)

    def address(name: str) -> int:
        return ctypes.cast(loaded[f"MPI_{name}"], ctypes.c_void_p).value or 0

    return Library(
        address("Isend"),
        address("Irecv"),
        address("Iprobe"),
        address("Test"),
        address("Cancel"),
        comm.handle,
        mpi.BYTE.handle,
        mpi._sizeof(mpi.Comm) > ctypes.sizeof(ctypes.c_int),
    )
