/* MPI's functions are given by address, so that one build serves every MPI library. A handle is an
 * int in MPICH's family, and a pointer in Open MPI. Each call returns MPI's error code. */
#pragma once
#include "native.h"

#define MESSAGE_BYTES ((size_t)1 << 30) /* MPI's counts are ints */

typedef struct { /* the fields of `Library` in progress/mpi_library.py */
    unsigned long isend, irecv, iprobe, test, cancel, communicator, byte;
    int pointer_handles;
} MpiLibrary;

typedef union {
    int number;
    void *pointer;
} MpiRequest;

typedef int64_t MpiStatus[8]; /* larger than any library's */

/* A converter for PyArg_ParseTuple's "O&". */
static inline int read_library(PyObject *fields, MpiLibrary *mpi) {
    return PyArg_ParseTuple(fields, "kkkkkkkp", &mpi->isend, &mpi->irecv, &mpi->iprobe, &mpi->test,
                            &mpi->cancel, &mpi->communicator, &mpi->byte, &mpi->pointer_handles);
}

/* `function` is isend or irecv. */
static inline int mpi_start(MpiLibrary *mpi, unsigned long function, Span data, int peer, int tag,
                            MpiRequest *request) {
    typedef int (*WithInts)(void *, int, int, int, int, int, void *);
    typedef int (*WithPointers)(void *, int, void *, int, int, void *, void *);
    if (mpi->pointer_handles)
        return ((WithPointers)function)(data.data, (int)data.size, (void *)mpi->byte, peer, tag,
                                        (void *)mpi->communicator, request);
    return ((WithInts)function)(data.data, (int)data.size, (int)mpi->byte, peer, tag,
                                (int)mpi->communicator, request);
}

static inline int mpi_probe(MpiLibrary *mpi, int peer, int tag, int *found) {
    MpiStatus status;
    if (mpi->pointer_handles)
        return ((int (*)(int, int, void *, int *, void *))mpi->iprobe)(
            peer, tag, (void *)mpi->communicator, found, status);
    return ((int (*)(int, int, int, int *, void *))mpi->iprobe)(peer, tag, (int)mpi->communicator,
                                                                found, status);
}

static inline int mpi_test(MpiLibrary *mpi, MpiRequest *request, int *finished) {
    MpiStatus status;
    return ((int (*)(void *, int *, void *))mpi->test)(request, finished, status);
}

static inline int mpi_cancel(MpiLibrary *mpi, MpiRequest *request) {
    return ((int (*)(void *))mpi->cancel)(request);
}

static inline PyObject *mpi_failure(int code) {
    return PyErr_Format(PyExc_RuntimeError, "MPI failed, with error code %d", code);
}
