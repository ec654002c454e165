/* parallel_device.autodiff._tape: short paths for recording a step, and for going back over it. */
#pragma once
#include "../../core/csrc/objects.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tape_array_api
#ifndef TAPE_MODULE
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

extern PyObject *Tensor, *PerDevice;

static inline bool is_tensor(PyObject *x) { return Py_IS_TYPE(x, (PyTypeObject *)Tensor); }

static inline PyObject *as_method(PyMethodDef *definition, PyObject *module) {
    OWNED function = PyCFunction_New(definition, module);
    return function ? PyInstanceMethod_New(function) : NULL;
}

PyObject *pull_method(PyObject *module, PyObject *args);
