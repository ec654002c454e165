/* `Recorder.handle` for the usual op.
 *
 * That has a rule, writes nothing, gives new floating-point arrays, and has no layer below the
 * tape. Any other goes to `Tracker.handle`, which records the same step for every op.
 */
#define TAPE_MODULE
#include "tape.h"

// clang-format off
#define NAMES(X) \
    X(_derive) X(_entries) X(_parts) X(_scopes) X(_storage) X(_varying) X(_writes) X(edges) \
    X(fixed) X(forms) X(keep) X(lent) X(max_readonly_args) X(no_alias) X(number) X(op) X(ours) \
    X(pullbacks) X(region) X(rule_key) X(savers) X(scope) X(several) X(takes_lists) \
    X(values) X(varying) X(when)
// clang-format on
NAMES(DECLARE)

PyObject *Tensor, *PerDevice;
static PyObject *Step, *RULES, *COMPOSITES, *numbers, *alias, *evaluate, *storage_of;
static PyObject *general_handle, *general_source;

/* Whether it has no tensor or array in it. */
static bool is_plain(PyObject *x, int depth) {
    if (!PyTuple_CheckExact(x))
        return is_atom(x) || PyFunction_Check(x) || Py_IS_TYPE(x, (PyTypeObject *)PerDevice);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(x); i++)
        if (depth > 2 || !is_plain(PyTuple_GET_ITEM(x, i), depth + 1)) return false;
    return true;
}

static bool is_list_of_tensors(PyObject *x) {
    for (Py_ssize_t i = 0; PyList_CheckExact(x) && i < PyList_GET_SIZE(x); i++)
        if (!is_tensor(PyList_GET_ITEM(x, i))) return false;
    return PyList_CheckExact(x);
}

/* The op's rule, borrowed, if this call is a usual one. */
static PyObject *usual_rule(PyObject *recorder, PyObject *op, PyObject *args) {
    if (IS_SET(recorder, _writes) || !IS_SET(op, no_alias) ||
        PyTuple_GET_SIZE(args) > NUMBER(op, max_readonly_args))
        return NULL;
    OWNED key = GET(op, rule_key);
    PyObject *rule = key ? PyDict_GetItemWithError(RULES, key) : NULL;
    if (!rule) return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args); i++) {
        PyObject *x = PyTuple_GET_ITEM(args, i);
        if (!is_tensor(x) && !is_plain(x, 0) &&
            !(is_list_of_tensors(x) && IS_SET(rule, takes_lists) && IS_SET(op, ours)))
            return NULL;
    }
    PyObject *composite = PyDict_GetItemWithError(COMPOSITES, key);
    if (!composite) return rule;
    OWNED when = GET(composite, when);
    OWNED needed = when && when != Py_None ? PyObject_Call(when, args, NULL) : NULL;
    return needed == Py_False ? rule : NULL;
}

/* An argument's node, or for a list its items'; None if nothing in it is followed. Each one that
 * is found also goes into `by_id`, unless that is NULL. */
static PyObject *node_of(PyObject *entries, PyObject *x, PyObject *by_id) {
    if (is_tensor(x)) {
        OWNED key = PyLong_FromVoidPtr(x);
        PyObject *entry = key ? PyDict_GetItemWithError(entries, key) : NULL;
        if (!entry) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
        PyObject *node = PyTuple_GetItem(entry, 1);
        return node && !(by_id && PyDict_SetItem(by_id, key, node) < 0) ? Py_NewRef(node) : NULL;
    }
    if (!PyList_CheckExact(x)) Py_RETURN_NONE;
    OWNED nodes = PyList_New(PyList_GET_SIZE(x));
    bool any = false;
    for (Py_ssize_t i = 0; nodes && i < PyList_GET_SIZE(nodes); i++) {
        PyObject *node = node_of(entries, PyList_GET_ITEM(x, i), by_id);
        if (!node) return NULL;
        PyList_SET_ITEM(nodes, i, node);
        any |= node != Py_None;
    }
    return nodes ? Py_NewRef(any ? nodes : Py_None) : NULL;
}

/* As `tape.form_of`; NULL with no error unless it has single or double precision. */
static PyObject *form_of(PyObject *tensor) {
    OWNED parts = is_tensor(tensor) ? GET(tensor, _parts) : NULL;
    OWNED shapes = parts ? PyList_New(PyList_Size(parts)) : NULL;
    OWNED dtype = NULL;
    for (Py_ssize_t i = 0; shapes && i < PyList_GET_SIZE(shapes); i++) {
        PyArrayObject *part = (PyArrayObject *)PyList_GET_ITEM(parts, i);
        bool has_axes = PyArray_CheckExact(part);
        if (!has_axes && !PyArray_IsScalar(part, Inexact)) return NULL;
        if (!dtype)
            dtype = has_axes ? Py_NewRef(PyArray_DESCR(part))
                             : (PyObject *)PyArray_DescrFromScalar((PyObject *)part);
        PyObject *shape = has_axes
                              ? PyArray_IntTupleFromIntp(PyArray_NDIM(part), PyArray_DIMS(part))
                              : PyTuple_New(0);
        if (!dtype || !shape) return NULL;
        PyList_SET_ITEM(shapes, i, shape);
    }
    int type = dtype ? ((PyArray_Descr *)dtype)->type_num : NPY_NOTYPE;
    if (type != NPY_FLOAT && type != NPY_DOUBLE && type != NPY_CFLOAT && type != NPY_CDOUBLE)
        return NULL;
    OWNED varying = GET(tensor, _varying);
    OWNED each = varying ? allocate(PerDevice) : NULL;
    if (!each || SET(each, values, shapes) < 0 || SET(each, varying, varying) < 0 ||
        SET(each, fixed, Py_True) < 0)
        return NULL;
    return PyTuple_Pack(2, each, dtype);
}

/* Removes a weak reference's key from a dict. `bound` is (dict, key), or (dict,) if it is its own.
 */
static PyObject *forget(PyObject *bound, PyObject *reference) {
    PyObject *key = PyTuple_GET_SIZE(bound) > 1 ? PyTuple_GET_ITEM(bound, 1) : reference;
    if (PyDict_DelItem(PyTuple_GET_ITEM(bound, 0), key) < 0) PyErr_Clear();
    Py_RETURN_NONE;
}

static PyObject *reference_that_leaves(PyObject *object, PyObject *dict, PyObject *key) {
    static PyMethodDef definition = {"forget", forget, METH_O};
    OWNED bound = PyTuple_Pack(key ? 2 : 1, dict, key);
    OWNED callback = bound ? PyCFunction_New(&definition, bound) : NULL;
    return callback ? PyWeakref_NewRef(object, callback) : NULL;
}

/* As `Holder.keep`. */
static PyObject *keep(PyObject *step, PyObject *pullback) {
    for (Py_ssize_t i = 1; i < PyTuple_GET_SIZE(pullback); i++) {
        PyObject *value = PyTuple_GET_ITEM(pullback, i);
        if (is_plain(value, 0)) continue;
        if (!is_tensor(value)) return CALL_METHOD(step, keep, pullback);
        OWNED storage = GET(value, _storage);
        if (storage == Py_None) Py_SETREF(storage, CALL(storage_of, value));
        if (storage && IS_SET(storage, lent)) return CALL_METHOD(step, keep, pullback);
        OWNED savers = PyErr_Occurred() ? NULL : GET(storage, savers);
        OWNED reference = savers ? reference_that_leaves(step, savers, NULL) : NULL;
        if (!reference || PyDict_SetItem(savers, reference, Py_None) < 0) return NULL;
    }
    return Py_NewRef(pullback);
}

static PyObject *new_step(PyObject *op, PyObject *forms, bool several, PyObject *edges) {
    OWNED position = PyIter_Next(numbers);
    OWNED step = position ? allocate(Step) : NULL;
    if (!step || SET(step, op, op) < 0 || SET(step, forms, forms) < 0 ||
        SET(step, several, several ? Py_True : Py_False) < 0 || SET(step, number, position) < 0 ||
        SET(step, edges, edges) < 0 || SET(step, region, Py_None) < 0)
        return NULL;
    return Py_NewRef(step);
}

/* As `Tracker.follow`, for a new tensor. */
static int follow(PyObject *recorder, PyObject *entries, PyObject *tensor, PyObject *step,
                  Py_ssize_t index) {
    OWNED key = PyLong_FromVoidPtr(tensor);
    OWNED reference = key ? reference_that_leaves(tensor, entries, key) : NULL;
    OWNED entry = reference ? Py_BuildValue("O(On)i", reference, step, index, 0) : NULL;
    OWNED scope = entry ? GET(recorder, scope) : NULL;
    OWNED scopes = scope ? PyTuple_Pack(1, scope) : NULL;
    return scopes && SET(tensor, _scopes, scopes) == 0 ? PyDict_SetItem(entries, key, entry) : -1;
}

/* 1 if the step is recorded, 0 if it is an unusual one after all, and -1 for an error. */
static int record(PyObject *recorder, PyObject *entries, PyObject *op, PyObject *rule,
                  PyObject *args, PyObject *nodes, PyObject *out) {
    bool several = is_sequence(out);
    PyObject **outputs = several ? PySequence_Fast_ITEMS(out) : &out;
    Py_ssize_t count = several ? PySequence_Fast_GET_SIZE(out) : 1;
    OWNED forms = PyList_New(count);
    for (Py_ssize_t i = 0; forms && i < count; i++)
        if (!(PySequence_Fast_ITEMS(forms)[i] = form_of(outputs[i])))
            return PyErr_Occurred() ? -1 : 0;
    OWNED edges = forms ? PyList_New(0) : NULL;
    OWNED step = edges ? new_step(op, forms, several, edges) : NULL;
    OWNED first = step ? PyTuple_Pack(1, out) : NULL;
    OWNED given = first ? PySequence_Concat(first, args) : NULL;
    OWNED function = given ? GET(rule, pullbacks) : NULL;
    if (!function) return -1;
    OWNED pullbacks = PyObject_Call(function, given, NULL);
    if (!pullbacks) return PyErr_ExceptionMatches(PyExc_TypeError) ? PyErr_Clear(), 0 : -1;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(nodes); i++) {
        PyObject *node = PyList_GET_ITEM(nodes, i);
        if (node == Py_None) continue;
        if (!PyList_Check(pullbacks) || i >= PyList_GET_SIZE(pullbacks)) return 0;
        PyObject *pullback = PyList_GET_ITEM(pullbacks, i);
        if (!PyTuple_Check(pullback)) return 0;
        if (!PyTuple_GET_SIZE(pullback)) continue; /* CONSTANT */
        OWNED kept = keep(step, pullback);
        OWNED edge = kept ? PyTuple_Pack(2, kept, node) : NULL;
        if (!edge || PyList_Append(edges, edge) < 0) return -1;
    }
    for (Py_ssize_t i = 0; PyList_GET_SIZE(edges) && i < count; i++)
        if (follow(recorder, entries, outputs[i], step, i) < 0) return -1;
    return 1;
}

/* handle(recorder, below, device, op, args, kwargs) */
static PyObject *handle(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) {
    PyObject *rule = NULL;
    if (count == 6 && PyTuple_CheckExact(given[4]) && !PyObject_IsTrue(given[1]) &&
        !PyObject_IsTrue(given[5]))
        rule = usual_rule(given[0], given[3], given[4]);
    if (PyErr_Occurred()) return NULL;
    if (!rule) return PyObject_Vectorcall(general_handle, given, count, NULL);
    PyObject *recorder = given[0], *below = given[1], *op = given[3], *args = given[4];
    OWNED entries = GET(recorder, _entries);
    OWNED arguments = entries ? PySequence_List(args) : NULL;
    OWNED nodes = arguments ? node_of(entries, arguments, NULL) : NULL;
    OWNED out = nodes ? PyObject_Vectorcall(evaluate, given + 2, 4, NULL) : NULL;
    if (!out || nodes == Py_None) return Py_XNewRef(out);
    int done = record(recorder, entries, op, rule, args, nodes, out);
    if (done) return done < 0 ? NULL : Py_NewRef(out);
    OWNED by_id = PyDict_New();
    OWNED again = by_id ? node_of(entries, arguments, by_id) : NULL;
    OWNED none =
        again ? CALL_METHOD(recorder, _derive, below, op, rule, args, given[5], by_id, out) : NULL;
    return none ? Py_NewRef(out) : NULL;
}

/* source(recorder, tensor) */
static PyObject *source(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) {
    OWNED form = count == 2 && !IS_SET(given[0], _writes) && !IS_SET(given[1], _scopes)
                     ? form_of(given[1])
                     : NULL;
    if (!form)
        return PyErr_Occurred() ? NULL : PyObject_Vectorcall(general_source, given, count, NULL);
    OWNED forms = Py_BuildValue("[O]", form);
    OWNED edges = forms ? PyList_New(0) : NULL;
    OWNED step = edges ? new_step(alias, forms, false, edges) : NULL;
    OWNED entries = step ? GET(given[0], _entries) : NULL;
    if (!entries || follow(given[0], entries, given[1], step, 0) < 0) return NULL;
    return Py_BuildValue("Oi", step, 0);
}

/* Takes what the statics at the top of this file name, in order, and gives the two methods. */
static PyObject *recorder_methods(PyObject *module, PyObject *args) {
    static PyMethodDef methods[] = {{"handle", FAST(handle)}, {"source", FAST(source)}};
    if (!PyArg_ParseTuple(args, "O!O!O!O!O!OOOOOO", &PyType_Type, &Tensor, &PyType_Type, &PerDevice,
                          &PyType_Type, &Step, &PyDict_Type, &RULES, &PyDict_Type, &COMPOSITES,
                          &numbers, &alias, &evaluate, &storage_of, &general_handle,
                          &general_source))
        return NULL;
    Py_INCREF(args); /* for good */
    return Py_BuildValue("NN", as_method(methods, module), as_method(methods + 1, module));
}

static PyMethodDef functions[] = {{"recorder_methods", recorder_methods, METH_VARARGS},
                                  {"pull_method", pull_method, METH_VARARGS},
                                  {NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_size = -1, .m_methods = functions,
                                        .m_name = "parallel_device.autodiff._tape"};

PyMODINIT_FUNC PyInit__tape(void) {
    import_array();
    NAMES(INTERN)
    return PyModule_Create(&definition);
}
