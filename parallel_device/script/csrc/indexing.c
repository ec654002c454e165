/* Subscripts of handles, and the hooks on ndarray's own. NumPy reads every index, so a view of a
 * handle is a real view inside, and errors are NumPy's. */
#include "script.h"

static PyMappingMethods numpys;

/* Whether the index gives a view, and so reads no element. */
static bool gives_view(PyObject *index, int ndim) {
    bool is_tuple = PyTuple_CheckExact(index);
    PyObject *const *items = is_tuple ? PySequence_Fast_ITEMS(index) : &index;
    Py_ssize_t count = is_tuple ? PyTuple_GET_SIZE(index) : 1, integers = 0;
    for (PyObject *const *item = items; item < items + count; item++)
        if (PyLong_CheckExact(*item) || (!PySlice_Check(*item) && PyArray_IsScalar(*item, Integer)))
            integers++;
        else if (!PySlice_Check(*item) && *item != Py_None && *item != Py_Ellipsis)
            return false;
    return integers < count || integers < ndim;
}

static bool is_element(PyObject *index, int ndim) {
    if (!PyTuple_CheckExact(index)) return ndim == 1 && PyLong_CheckExact(index);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(index); i++)
        if (!PyLong_CheckExact(PyTuple_GET_ITEM(index, i))) return false;
    return PyTuple_GET_SIZE(index) == ndim;
}

/* Sends `x[index]`, or with a value the assignment, to the device, if the script gives it an array
 * that is there; or else records it, if it has a large mask or large index arrays. NotImplemented,
 * with no reference, if NumPy must do it. */
static PyObject *divert_subscript(PyObject *x, PyObject *index, PyObject *value) {
    if (!roots_on_device ||
        !(is_on_device(x) || holds_device_array(index) || (value && holds_device_array(value))))
        return record_picking(x, index, value);
    if (!is_script()) return Py_NotImplemented;
    return divert_operator(value ? "setitem" : "getitem", (PyObject *[]){x, index, value},
                           value ? 3 : 2, MAKES_NONE);
}

/* `real[index]`, where the index may be a handle. */
static PyObject *subscript(PyObject *real, PyObject *index) {
    if (!is_handle(index)) return numpys.mp_subscript(real, index);
    if (!(index = settled(index))) return NULL;
    PyObject *result = numpys.mp_subscript(real, index);
    Py_DECREF(index);
    return result;
}

/* `real[index] = value`. NumPy would cast a handle first, as it does a list, and only then check
 * the index. An array of objects gets the handle itself, since it may keep it. */
static int assign_subscript(PyObject *real, PyObject *index, PyObject *value) {
    if (!value || (!is_handle(index) && !is_handle(value)))
        return numpys.mp_ass_subscript(real, index, value);
    if (!(index = settled(index))) return -1;
    bool may_keep = PyDataType_REFCHK(PyArray_DESCR((PyArrayObject *)real));
    value = may_keep ? Py_NewRef(value) : settled(value);
    int failed = value ? numpys.mp_ass_subscript(real, index, value) : -1;
    Py_DECREF(index);
    Py_XDECREF(value);
    return failed;
}

/* ---- Reading and writing ---- */

/* Whether its real array has its values. */
static bool is_ready(const Handle *handle) {
    return !handle->root->in_window && !handle->root->lost && !handle->root->residence.number;
}

static PyObject *get_item(PyObject *self, PyObject *index) {
    Handle *handle = (Handle *)self;
    /* One record is a view that holds the real array itself, and so must count as a loan. */
    bool is_idle = is_ready(handle) && PyArray_TYPE(handle->array) != NPY_VOID;
    bool is_view =
        !is_idle && (PyUnicode_CheckExact(index) || gives_view(index, layout_of(self).ndim));
    PyObject *result = Py_NotImplemented;
    if (is_on_device(self) && is_element(index, layout_of(self).ndim))
        result = read_ahead(handle, index);
    if (result == Py_NotImplemented && !is_view) result = divert_subscript(self, index, NULL);
    if (result != Py_NotImplemented) return result;
    is_idle = is_idle && is_ready(handle); /* Python code may have run meanwhile. */
    PyObject *real = is_idle ? Py_NewRef(handle->array) : is_view ? unsettled(self) : settled(self);
    if (!real) return NULL;
    double began = begin_charge();
    result = subscript(real, index);
    Py_DECREF(real);
    if (began && !gives_view(index, layout_of(self).ndim)) result = end_charge(began, result);
    if (result && (is_large_real(result) || is_on_device(self)) && is_script())
        result = adopted(result);
    return is_view ? keep_promises(self, result) : result;
}

/* A small table can have a large result, as in `table[labels]`. */
static PyObject *get_real_item(PyObject *self, PyObject *index) {
    PyObject *result = divert_subscript(self, index, NULL);
    if (result != Py_NotImplemented) return result;
    result = subscript(self, index);
    if (!result || !is_large_real(result) || gives_view(index, PyArray_NDIM((PyArrayObject *)self)))
        return result;
    return is_script() && comes_from_python() ? adopted(result) : result;
}

static bool is_same_view(PyObject *a, PyObject *b) {
    if (!is_handle(a) || !is_handle(b) || ((Handle *)a)->root != ((Handle *)b)->root) return false;
    PyArrayObject *first = ((Handle *)a)->array, *second = ((Handle *)b)->array;
    return first && second && PyArray_DATA(first) == PyArray_DATA(second) &&
           PyArray_DESCR(first) == PyArray_DESCR(second) && PyArray_SAMESHAPE(first, second) &&
           PyArray_ISWRITEABLE(first) &&
           PyArray_CompareLists(PyArray_STRIDES(first), PyArray_STRIDES(second),
                                PyArray_NDIM(first));
}

/* Leaves it to NumPy. With no index, `self` is a view that gets the whole value. */
static int assign_real(PyObject *self, PyObject *index, PyObject *value) {
    PyObject *sent =
        value ? divert_subscript(self, index ? index : Py_Ellipsis, value) : Py_NotImplemented;
    if (sent != Py_NotImplemented) return sent ? (Py_DECREF(sent), 0) : -1;
    PyObject *real = settled(self), *given = real && value ? settled(value) : NULL;
    double began = begin_charge();
    int failed = !real || (value && !given) ||
                 (index ? assign_subscript(real, index, given)
                        : PyArray_CopyObject((PyArrayObject *)real, given)) < 0;
    if (began && !failed) {
        PyObject *done = end_charge(began, Py_NewRef(Py_None));
        failed = !done;
        Py_XDECREF(done);
    }
    Py_XDECREF(real);
    Py_XDECREF(given);
    return -failed;
}

/* 1 if it is recorded, and 0 if NumPy must do it. */
static int try_to_record(const Request *request) {
    PyObject *result = record(request);
    if (!result || result == Py_NotImplemented) return result ? 0 : -1;
    return Py_DECREF(result), 1;
}

static int assign_to_view(PyObject *view, PyObject *value) {
    int recorded = is_same_view(view, value); /* the end of `x[1:] += y` */
    if (!recorded && (is_handle(view) || is_large_real(view)) && is_script())
        recorded = try_to_record(&(Request){names.copy, 1, {value}, view});
    return recorded ? Py_MIN(recorded, 0) : assign_real(view, NULL, value);
}

static bool is_mask_of(PyObject *index, Layout layout) {
    if (!is_handle(index) && !is_large_real(index)) return false;
    Layout mask = layout_of(index);
    return mask.type == NPY_BOOL && mask.ndim == layout.ndim &&
           PyArray_CompareLists(mask.dims, layout.dims, mask.ndim);
}

static int set_item(PyObject *self, PyObject *index, PyObject *value) {
    Layout layout = layout_of(self);
    PyArrayObject *array = is_handle(self) ? ((Handle *)self)->array : (PyArrayObject *)self;
    if (!value || (array && !PyArray_ISWRITEABLE(array))) return assign_real(self, index, value);
    if (gives_view(index, layout.ndim) ||
        (layout.type == NPY_VOID && PyUnicode_CheckExact(index))) {
        PyObject *view = is_handle(self) ? get_item(self, index) : numpys.mp_subscript(self, index);
        int failed = view ? assign_to_view(view, value) : -1;
        Py_XDECREF(view);
        return failed;
    }
    int recorded = 0;
    /* A loop writes every element, which costs nothing only if the window does so anyway. */
    if ((is_pending(self) || is_pending(index) || is_on_device(self)) &&
        is_mask_of(index, layout) && PyArray_IsAnyScalar(value) && is_script())
        recorded = try_to_record(&(Request){names.put_where, 3, {index, value, self}, self});
    return recorded ? Py_MIN(recorded, 0) : assign_real(self, index, value);
}

/* A loop over elements comes here, so a number that no op waits for goes straight to NumPy. */
static int set_handle_item(PyObject *self, PyObject *index, PyObject *value) {
    Handle *handle = (Handle *)self;
    if (!is_ready(handle) || !value || is_handle(value) ||
        !is_element(index, PyArray_NDIM(handle->array)))
        return set_item(self, index, value);
    PyObject *real = Py_NewRef(handle->array);
    int failed = numpys.mp_ass_subscript(real, index, value);
    Py_DECREF(real);
    return failed;
}

static int set_real_item(PyObject *self, PyObject *index, PyObject *value) {
    if (value && is_handle(value) && is_large_real(self) && has_known_dtype((PyArrayObject *)self))
        return set_item(self, index, value);
    PyObject *sent = value ? divert_subscript(self, index, value) : Py_NotImplemented;
    if (sent != Py_NotImplemented) return sent ? (Py_DECREF(sent), 0) : -1;
    return assign_subscript(self, index, value);
}

/* ---- As a sequence ---- */

static Py_ssize_t length(PyObject *self) {
    Layout layout = layout_of(self);
    return layout.ndim ? layout.dims[0] : numpys.mp_length((PyObject *)((Handle *)self)->array);
}

static PyObject *item_at(PyObject *self, Py_ssize_t at) {
    PyObject *index = PyLong_FromSsize_t(at), *result = index ? get_item(self, index) : NULL;
    Py_XDECREF(index);
    return result;
}

static int set_item_at(PyObject *self, Py_ssize_t at, PyObject *value) {
    PyObject *index = PyLong_FromSsize_t(at);
    int failed = index ? set_item(self, index, value) : -1;
    Py_XDECREF(index);
    return failed;
}

static int contains(PyObject *self, PyObject *value) {
    PyObject *answer = divert_operator("contains", (PyObject *[]){self, value}, 2, MAKES_NONE);
    if (answer != Py_NotImplemented) return truth_of(answer);
    PyObject *real = settled(self);
    int found = real ? PySequence_Contains(real, value) : -1;
    Py_XDECREF(real);
    return found;
}

void indexing_init(void) {
    static PyMappingMethods mapping = {length, get_item, set_handle_item};
    static PySequenceMethods sequence = {.sq_length = length,
                                         .sq_item = item_at,
                                         .sq_ass_item = set_item_at,
                                         .sq_contains = contains};
    numpys = *PyArray_Type.tp_as_mapping;
    HandleType.tp_as_mapping = &mapping, HandleType.tp_as_sequence = &sequence;
    HandleType.tp_iter = PySeqIter_New;
}

/* ---- `x.flat[index]`, which before NumPy 2.4 takes only a real array for its index ---- */

static PyMappingMethods numpys_flat;

static PyObject *get_flat_item(PyObject *flat, PyObject *index) {
    if (!is_handle(index)) return numpys_flat.mp_subscript(flat, index);
    if (!(index = settled(index))) return NULL;
    PyObject *result = numpys_flat.mp_subscript(flat, index);
    Py_DECREF(index);
    return result;
}

static int set_flat_item(PyObject *flat, PyObject *index, PyObject *value) {
    if (!is_handle(index)) return numpys_flat.mp_ass_subscript(flat, index, value);
    if (!(index = settled(index))) return -1;
    int failed = numpys_flat.mp_ass_subscript(flat, index, value);
    Py_DECREF(index);
    return failed;
}

void hook_indexing(void) {
    numpys_flat = *PyArrayIter_Type.tp_as_mapping;
    PyArrayIter_Type.tp_as_mapping->mp_subscript = get_flat_item;
    PyArrayIter_Type.tp_as_mapping->mp_ass_subscript = set_flat_item;
    PyArray_Type.tp_as_mapping->mp_subscript = get_real_item;
    PyArray_Type.tp_as_mapping->mp_ass_subscript = set_real_item;
}
