/* What the files of the extension share. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL fusion_array_api
#define PY_UFUNC_UNIQUE_SYMBOL fusion_ufunc_api
#ifndef DRIVER_MODULE
#define NO_IMPORT_ARRAY
#define NO_IMPORT_UFUNC
#endif
#include <numpy/arrayobject.h>
#include <numpy/ufuncobject.h>
#include <stdbool.h>

extern PyTypeObject LoopType;

/* For dense rows of this length: our own inner loop of add.reduce, if on trial rows it gives the
 * bits of NumPy's; else that one. */
PyUFuncGenericFunction faster_sum(PyUFuncGenericFunction numpys, void *data, int type, npy_intp n);

int pool_init(void);
PyObject *pool_enter(PyObject *module, PyObject *unused);
PyObject *pool_leave(PyObject *module, PyObject *previous);
PyObject *pool_empty(PyObject *module, PyObject *unused);
