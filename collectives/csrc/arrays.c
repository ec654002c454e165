/* Which arrays the fast paths take. Whatever they decline goes the general way, in Python. */
#include "native.h"

static const struct {
    unsigned code;
    int type;
} TYPES[] = {
    {CODE('f', 4), NPY_FLOAT32},   {CODE('f', 8), NPY_FLOAT64},     {CODE('i', 8), NPY_INT64},
    {CODE('i', 4), NPY_INT32},     {CODE('i', 2), NPY_INT16},       {CODE('i', 1), NPY_INT8},
    {CODE('u', 8), NPY_UINT64},    {CODE('u', 4), NPY_UINT32},      {CODE('u', 2), NPY_UINT16},
    {CODE('u', 1), NPY_UINT8},     {CODE('b', 1), NPY_BOOL},        {CODE('f', 2), NPY_FLOAT16},
    {CODE('c', 8), NPY_COMPLEX64}, {CODE('c', 16), NPY_COMPLEX128},
};

static int type_of(unsigned code) {
    for (size_t i = 0; i < sizeof TYPES / sizeof *TYPES; i++)
        if (TYPES[i].code == code) return TYPES[i].type;
    return -1;
}

int known_code(unsigned code) { return type_of(code) >= 0; }

unsigned fast_dtype_code(PyObject *object) {
    if (!PyArray_CheckExact(object)) return 0;
    PyArrayObject *array = (PyArrayObject *)object;
    if (!PyArray_ISCARRAY_RO(array) || !PyTypeNum_ISNUMBER(PyArray_TYPE(array))) return 0;
    unsigned code = CODE(PyArray_DESCR(array)->kind, PyArray_ITEMSIZE(array));
    return known_code(code) ? code : 0;
}

int fits(PyObject *out, unsigned code, int ndim, const npy_intp *shape) {
    PyArrayObject *array = (PyArrayObject *)out;
    if (fast_dtype_code(out) != code || !PyArray_ISWRITEABLE(array) || PyArray_NDIM(array) != ndim)
        return 0;
    for (int axis = 0; axis < ndim; axis++)
        if (PyArray_DIM(array, axis) != shape[axis]) return 0;
    return 1;
}

int overlap(PyObject *a, PyObject *b) {
    Span one = span_of(a), other = span_of(b);
    return one.data < other.data + other.size && other.data < one.data + one.size;
}

PyObject *new_array(unsigned code, int ndim, const npy_intp *shape) {
    return PyArray_SimpleNew(ndim, shape, type_of(code));
}

int small_int(PyObject *object, long limit, long *value) {
    int overflow;
    if (!PyLong_CheckExact(object)) return 0;
    *value = PyLong_AsLongAndOverflow(object, &overflow);
    return !overflow && *value >= 0 && *value < limit;
}
