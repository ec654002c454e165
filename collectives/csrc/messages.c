/* The arguments of a transfer, and the array that it fills. */
#include "messages.h"

PyObject *destination(const char *bytes, const Header *expected, PyObject *out) {
    Header header;
    memcpy(&header, bytes, HEADER_SIZE(0));
    if (header.kind || header.ndim > NPY_MAXDIMS || !known_code(header.code) ||
        memcmp(&header.source, &expected->source, HEADER_SIZE(0) - offsetof(Header, source)))
        return NULL;
    npy_intp shape[NPY_MAXDIMS];
    copy(header.shape, bytes + HEADER_SIZE(0), header.ndim * sizeof(int64_t));
    for (int axis = 0; axis < header.ndim; axis++) shape[axis] = (npy_intp)header.shape[axis];
    if (out != Py_None) return fits(out, header.code, header.ndim, shape) ? Py_NewRef(out) : NULL;
    PyObject *result = new_array(header.code, header.ndim, shape);
    if (!result) PyErr_Clear();
    return result;
}

static int find(PyObject *numbers, int peers, PyObject *rank, uint32_t *checked, int *peer) {
    long index, found;
    if (!small_int(rank, PyTuple_GET_SIZE(numbers), &index) ||
        !small_int(PyTuple_GET_ITEM(numbers, index), peers, &found))
        return 0;
    *checked = (uint32_t)index;
    *peer = (int)found;
    return 1;
}

int read_transfer(PyObject *const *args, Py_ssize_t given, int peers, Half *send, Half *receive) {
    if (given != 6 || !PyTuple_Check(args[0]) || PyTuple_GET_SIZE(args[0]) != 3 ||
        !PyTuple_Check(PyTuple_GET_ITEM(args[0], 2))) {
        PyErr_SetString(PyExc_TypeError, "expected a route and five arguments");
        return -1;
    }
    PyObject *numbers = PyTuple_GET_ITEM(args[0], 2), *x = args[1], *out = args[5];
    long context, own, tag;
    if (!small_int(PyTuple_GET_ITEM(args[0], 0), LONG_MAX, &context) ||
        !small_int(PyTuple_GET_ITEM(args[0], 1), LONG_MAX, &own) ||
        !small_int(args[4], LONG_MAX, &tag))
        return 0;
    Header *header = &send->header, *expected = &receive->header;
    header->context = expected->context = (uint32_t)context;
    header->source = expected->dest = (uint32_t)own;
    header->tag = expected->tag = tag;
    send->active = args[2] != Py_Ellipsis;
    receive->active = args[3] != Py_Ellipsis;
    send->done = receive->done = send->body.size = (size_t)(send->offering = 0);
    if (out != Py_None && (!fast_dtype_code(out) || !PyArray_ISWRITEABLE((PyArrayObject *)out)))
        return 0;
    if (receive->active && !find(numbers, peers, args[3], &expected->source, &receive->peer))
        return 0;
    if (!send->active) return 1;
    if (!(header->code = (uint16_t)fast_dtype_code(x)) ||
        !find(numbers, peers, args[2], &header->dest, &send->peer))
        return 0;
    header->kind = 0;
    header->ndim = (uint8_t)PyArray_NDIM((PyArrayObject *)x);
    for (int axis = 0; axis < header->ndim; axis++)
        header->shape[axis] = PyArray_DIM((PyArrayObject *)x, axis);
    send->header_size = HEADER_SIZE(header->ndim);
    send->body = span_of(x);
    return 1;
}
