/* Reading Python's objects, for the short paths of dispatch and of the tape. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <structmember.h>

static inline void release(PyObject **object) { Py_XDECREF(*object); }
/* A variable that owns its reference, and gives it up when it goes out of scope. */
#define OWNED __attribute__((cleanup(release))) PyObject *

/* Each module lists the attributes that it uses in NAMES(X), and interns them once. */
#define DECLARE(name) static PyObject *name_##name;
#define INTERN(name) \
    if (!(name_##name = PyUnicode_InternFromString(#name))) return NULL;

/* Where one place in the code last found its attribute. A slot is then read with no lookup. */
typedef struct {
    PyTypeObject *type;
    Py_ssize_t offset; /* 0 if it is no slot */
} Site;

static inline PyObject **slot_of(Site *site, PyObject *object, PyObject *name) {
    if (!Py_IS_TYPE(object, site->type)) {
        OWNED member =
            PyErr_Occurred() ? NULL : PyObject_GetAttr((PyObject *)Py_TYPE(object), name);
        if (!member && PyErr_ExceptionMatches(PyExc_AttributeError)) PyErr_Clear();
        PyMemberDef *slot = member && Py_IS_TYPE(member, &PyMemberDescr_Type)
                                ? ((PyMemberDescrObject *)member)->d_member
                                : NULL;
        site->offset = slot && slot->type == T_OBJECT_EX ? slot->offset : 0;
        Py_XSETREF(site->type, (PyTypeObject *)Py_NewRef(Py_TYPE(object)));
    }
    return site->offset ? (PyObject **)((char *)object + site->offset) : NULL;
}

static inline PyObject *get(Site *site, PyObject *object, PyObject *name) {
    PyObject **slot = slot_of(site, object, name);
    if (slot && *slot) return Py_NewRef(*slot);
    return PyErr_Occurred() ? NULL : PyObject_GetAttr(object, name);
}

static inline int set(Site *site, PyObject *object, PyObject *name, PyObject *value) {
    PyObject **slot = slot_of(site, object, name);
    if (!slot) return PyObject_SetAttr(object, name, value);
    Py_XSETREF(*slot, Py_NewRef(value));
    return 0;
}

#define SITE              \
    ({                    \
        static Site site; \
        &site;            \
    })
#define GET(object, name) get(SITE, object, name_##name)
#define SET(object, name, value) set(SITE, object, name_##name, value)
#define CALL(function, ...) PyObject_CallFunctionObjArgs(function, __VA_ARGS__, NULL)
#define CALL_METHOD(object, name, ...) \
    PyObject_CallMethodObjArgs(object, name_##name, __VA_ARGS__, NULL)

#define FAST(function) (PyCFunction)(void (*)(void)) function, METH_FASTCALL

/* These two leave an error set if the attribute is missing; callers check before they act. */
#define IS_SET(object, name) is_true(GET(object, name))
static inline bool is_true(PyObject *taken) {
    OWNED value = taken;
    return value && value != Py_False && (value == Py_True || PyObject_IsTrue(value) > 0);
}

#define NUMBER(object, name) as_number(GET(object, name))
static inline double as_number(PyObject *taken) {
    OWNED value = taken;
    return !value ? -1 : PyLong_Check(value) ? PyLong_AsDouble(value) : PyFloat_AsDouble(value);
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
