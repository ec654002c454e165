/* Reading Python's objects, for the short paths of dispatch and of the tape. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

static inline void release(PyObject **object) { Py_XDECREF(*object); }
/* A variable that owns its reference, and gives it up when it goes out of scope. */
#define OWNED __attribute__((cleanup(release))) PyObject *

/* Each module lists the attributes that it uses in NAMES(X), and interns them once. */
#define DECLARE(name) static PyObject *name_##name;
#define INTERN(name) \
    if (!(name_##name = PyUnicode_InternFromString(#name))) return NULL;
#define GET(object, name) PyObject_GetAttr(object, name_##name)
#define SET(object, name, value) PyObject_SetAttr(object, name_##name, value)
#define CALL(function, ...) PyObject_CallFunctionObjArgs(function, __VA_ARGS__, NULL)
#define CALL_METHOD(object, name, ...) \
    PyObject_CallMethodObjArgs(object, name_##name, __VA_ARGS__, NULL)

#define FAST(function) (PyCFunction)(void (*)(void)) function, METH_FASTCALL

/* These two leave an error set if the attribute is missing; callers check before they act. */
#define IS_SET(object, name) is_set(object, name_##name)
static inline bool is_set(PyObject *object, PyObject *name) {
    OWNED value = PyErr_Occurred() ? NULL : PyObject_GetAttr(object, name);
    return value && PyObject_IsTrue(value) > 0;
}

#define NUMBER(object, name) number(object, name_##name)
static inline double number(PyObject *object, PyObject *name) {
    OWNED value = PyErr_Occurred() ? NULL : PyObject_GetAttr(object, name);
    return value ? PyFloat_AsDouble(value) : -1;
}

static inline bool is_sequence(PyObject *x) {
    return PyTuple_CheckExact(x) || PyList_CheckExact(x);
}

/* Immutable, and with nothing inside that could be a tensor or an array. */
static inline bool is_atom(PyObject *x) {
    return x == Py_None || x == Py_Ellipsis || PyLong_CheckExact(x) || PyFloat_CheckExact(x) ||
           PyBool_Check(x) || PyComplex_CheckExact(x) || PyUnicode_CheckExact(x) ||
           PyType_CheckExact(x);
}

/* An instance whose slots are still to be set. */
static inline PyObject *allocate(PyObject *type) {
    return ((PyTypeObject *)type)->tp_alloc((PyTypeObject *)type, 0);
}
