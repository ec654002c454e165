/* A tensor's arithmetic operator. With small operands that are tensors or numbers it applies its
 * op at once; any other call goes to the method that it wraps. */
#include "dispatch.h"

#define NAMES(X) X(_device) X(_parts) X(apply) X(REUSE_FROM)
NAMES(DECLARE)

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *method, *op, *attributes;
    PyObject *temporaries; /* the module, which says from what size the method may reuse one */
    int reflected;
} Operator;

static bool is_small(PyObject *x, PyTypeObject *tensor, double large) {
    if (!Py_IS_TYPE(x, tensor)) return PyFloat_CheckExact(x) || PyLong_CheckExact(x);
    OWNED parts = GET(x, _parts);
    if (!parts || PyList_Size(parts) < 1) return false;
    PyObject *first = PyList_GET_ITEM(parts, 0);
    return !PyArray_Check(first) || PyArray_SIZE((PyArrayObject *)first) < large;
}

static PyObject *call(PyObject *callable, PyObject *const *given, size_t flags, PyObject *names) {
    Operator *self = (Operator *)callable;
    PyTypeObject *tensor = (PyTypeObject *)Tensor;
    double large = NUMBER(self->temporaries, REUSE_FROM);
    if (names || PyVectorcall_NARGS(flags) != 2 || !tensor || !Py_IS_TYPE(given[0], tensor) ||
        !is_small(given[0], tensor, large) || !is_small(given[1], tensor, large))
        return PyErr_Occurred() ? NULL : PyObject_Vectorcall(self->method, given, flags, names);
    OWNED device = GET(given[0], _device);
    OWNED args = device ? PyTuple_Pack(2, given[self->reflected], given[!self->reflected]) : NULL;
    OWNED apply = args ? GET(device, apply) : NULL;
    return apply ? CALL(apply, self->op, args) : NULL;
}

static PyObject *bound(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(owner)) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

/* Operator(method, op, reflected, temporaries). They live as long as the process. */
static PyObject *made(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    NAMES(INTERN)
    Operator *self = (Operator *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->call = call;
    if (PyArg_ParseTuple(args, "OOpO", &self->method, &self->op, &self->reflected,
                         &self->temporaries))
        return Py_INCREF(args), (PyObject *)self;
    Py_DECREF(self);
    return NULL;
}

PyTypeObject OperatorType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "parallel_device.core._dispatch.Operator",
    .tp_basicsize = sizeof(Operator),
    /* As a method descriptor it is called unbound, so counts of references are a function's. */
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_vectorcall_offset = offsetof(Operator, call),
    .tp_dictoffset = offsetof(Operator, attributes),
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = bound,
    .tp_new = made,
};
