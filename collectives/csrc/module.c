/* collectives._native: what the transports can't do fast or safely in Python. */
#define NATIVE_MODULE
#include "native.h"

#ifdef __linux__
#include <sys/uio.h>
#endif

int read_cross_memory(int64_t pid, Span to, uint64_t address) {
#ifdef __linux__
    while (to.size) { /* one call moves less than 2 GiB */
        struct iovec here = {to.data, to.size}, there = {(void *)(uintptr_t)address, to.size};
        ssize_t count = process_vm_readv((pid_t)pid, &here, 1, &there, 1, 0);
        if (count <= 0) return -1;
        to = (Span){to.data + count, to.size - (size_t)count};
        address += (uint64_t)count;
    }
#endif
    return to.size ? -1 : 0;
}

PyObject *Stalled;

static PyObject *sizes(PyObject *Py_UNUSED(module), PyObject *ranks) {
    long size;
    if (!small_int(ranks, 1 << 16, &size) || size < 2)
        return PyErr_Format(PyExc_ValueError, "expected a number of ranks");
    return Py_BuildValue("nn", (Py_ssize_t)shm_bytes((int)size),
                         (Py_ssize_t)rings_bytes((int)size));
}

static PyMethodDef functions[] = {METHOD("sizes", sizes, METH_O), {NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "collectives._native",
                                        .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    import_array();
    if (!(Stalled = PyErr_NewException("collectives._native.Stalled", NULL, NULL))) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddObjectRef(module, "Stalled", Stalled) < 0 ||
                   PyModule_AddType(module, &ShmCommunicatorType) < 0 ||
                   PyModule_AddType(module, &MpiCommunicatorType) < 0 ||
                   PyModule_AddType(module, &MpiTransfersType) < 0 ||
                   PyModule_AddType(module, &RingsType) < 0))
        Py_CLEAR(module);
    return module;
}
