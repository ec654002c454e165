/* The Board type: one call from Python for a whole collective.
 *
 * A fast path returns its result; or None, having done nothing, if it doesn't take these
 * arguments; or False if some rank posted another key. After False the first round is spent and
 * the caller still holds the board, to go on in Python and then `release` it. */
#include "shm.h"

#include <structmember.h>
#include <unistd.h>

enum {
    ALL_REDUCE = 1,
    BROADCAST,
    ALL_GATHER,
    REDUCE_SCATTER,
    ALL_TO_ALL,
    BARRIER,
    GATHER,
    SCATTER
};

#define ARRAY(object) ((PyArrayObject *)(object))
#define EXPECT(count) \
    if (given != count) return PyErr_Format(PyExc_TypeError, "expected %d arguments", count)

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9E3779B97F4A7C15u;
    return hash ^ (hash >> 29);
}

static uint64_t form_of(unsigned code, int ndim, const npy_intp *shape) {
    uint64_t hash = mix(mix(1, code), (uint64_t)ndim);
    for (int axis = 0; axis < ndim; axis++) hash = mix(hash, (uint64_t)shape[axis]);
    return hash | 1;
}

static uint64_t key_of(int collective, int op, unsigned code, PyObject *x) {
    return mix(form_of(code, PyArray_NDIM(ARRAY(x)), PyArray_DIMS(ARRAY(x))),
               collective * OPS + op);
}

static int op_of(PyObject *name) {
    static const char *const NAMES[OPS] = {"sum", "prod", "min", "max", "mean"};
    if (PyUnicode_CheckExact(name))
        for (int op = 0; op < OPS; op++)
            if (PyUnicode_CompareWithASCIIString(name, NAMES[op]) == 0) return op;
    return -1;
}

static int is_zero(PyObject *object) {
    long value;
    return small_int(object, 1, &value);
}

static int available(Board *board) { return board->open && !board->busy; }

/* A new reference to `out` or to a new array; NULL, with no exception, to decline. */
static PyObject *result_for(PyObject *out, unsigned code, int ndim, const npy_intp *shape) {
    if (out != Py_None) return fits(out, code, ndim, shape) ? Py_NewRef(out) : NULL;
    PyObject *result = new_array(code, ndim, shape);
    if (!result) PyErr_Clear();
    return result;
}

/* Like x, but with `rows` rows. An `out` that overlaps x is declined. */
static PyObject *rows_for(PyObject *out, PyObject *x, unsigned code, npy_intp rows) {
    npy_intp shape[NPY_MAXDIMS];
    int ndim = PyArray_NDIM(ARRAY(x));
    copy(shape, PyArray_DIMS(ARRAY(x)), ndim * sizeof *shape);
    shape[0] = rows;
    PyObject *result = result_for(out, code, ndim ? ndim : 1, shape);
    if (result && result == out && overlap(x, out)) Py_CLEAR(result);
    return result;
}

/* Allocating the result may have let another thread in, so the board is claimed last. */
static int enter(Board *board, PyObject *result, size_t bytes) {
    if (!available(board)) {
        Py_XDECREF(result);
        return 0;
    }
    board->busy = 1;
    board->calls++;
    if (bytes >= WORTH_RELEASING) release_gil(&board->patience);
    return 1;
}

static PyObject *leave(Board *board, int outcome, PyObject *result) {
    hold_gil(&board->patience);
    if (outcome != DISAGREED) board->busy = 0;
    if (outcome == DONE) return result;
    Py_XDECREF(result);
    if (outcome == DISAGREED) Py_RETURN_FALSE;
    board->open = 0;
    return NULL;
}

/* np.array_split's pieces of the rows of x. */
static void split_rows(Board *board, PyObject *x, Span *pieces) {
    Span whole = span_of(x);
    size_t rows = (size_t)PyArray_DIM(ARRAY(x), 0), row = rows ? whole.size / rows : 0;
    for (int rank = 0; rank < board->size; rank++) {
        size_t bytes = (rows / board->size + ((size_t)rank < rows % board->size)) * row;
        pieces[rank] = (Span){whole.data, bytes};
        whole.data += bytes;
    }
}

static void clear_spans(Board *board) { memset(board->sends, 0, 2 * board->size * sizeof(Span)); }

static npy_intp own_rows(Board *board, npy_intp rows) {
    return rows / board->size + (board->rank < rows % board->size);
}

static int move(Board *board, uint64_t key, int same) {
    board->one_way = 0;
    int outcome = start_move(board, key, same);
    return outcome == DONE ? finish_move(board, same) : outcome;
}

static PyObject *fast_all_reduce(Board *board, PyObject *const *args, Py_ssize_t given) {
    EXPECT(4);
    PyObject *x = args[0], *out = args[2];
    unsigned code = plain_code(x);
    int op = op_of(args[1]);
    Kernel kernel = code && op >= 0 ? find_kernel(code, op) : NULL;
    if (!kernel) Py_RETURN_NONE;
    uint64_t salt = PyLong_AsUnsignedLongLongMask(args[3]);
    if (salt == (uint64_t)-1 && PyErr_Occurred()) return NULL;
    PyObject *result = result_for(out, code, PyArray_NDIM(ARRAY(x)), PyArray_DIMS(ARRAY(x)));
    if (!result) Py_RETURN_NONE;
    Span from = span_of(x), to = span_of(result);
    if (from.data != to.data && overlap(x, result)) {
        Py_DECREF(result);
        Py_RETURN_NONE;
    }
    uint64_t key = mix(key_of(ALL_REDUCE, op, code, x), salt);
    if (!enter(board, result, from.size)) Py_RETURN_NONE;
    int outcome = all_reduce(board, key, kernel, from, to.data);
    if (outcome == DONE && op == MEAN) divide(code, to, board->size);
    return leave(board, outcome, result);
}

static PyObject *fast_reduce_scatter(Board *board, PyObject *const *args, Py_ssize_t given) {
    EXPECT(4);
    PyObject *x = args[0];
    unsigned code = plain_code(x);
    int op = op_of(args[1]);
    Kernel kernel = code && op >= 0 ? find_kernel(code, op) : NULL;
    if (!kernel || !is_zero(args[2]) || !PyArray_NDIM(ARRAY(x))) Py_RETURN_NONE;
    PyObject *result = rows_for(args[3], x, code, own_rows(board, PyArray_DIM(ARRAY(x), 0)));
    if (!result || !enter(board, result, span_of(x).size)) Py_RETURN_NONE;
    split_rows(board, x, board->sends);
    Span to = span_of(result);
    int outcome = reduce_scatter(board, key_of(REDUCE_SCATTER, op, code, x), kernel, to.data);
    if (outcome == DONE && op == MEAN) divide(code, to, board->size);
    return leave(board, outcome, result);
}

static PyObject *fast_all_gather(Board *board, PyObject *const *args, Py_ssize_t given) {
    EXPECT(3);
    PyObject *x = args[0];
    unsigned code = plain_code(x);
    if (!code || !is_zero(args[1])) Py_RETURN_NONE;
    npy_intp rows = PyArray_NDIM(ARRAY(x)) ? PyArray_DIM(ARRAY(x), 0) : 1;
    if (rows > NPY_MAX_INTP / board->size) Py_RETURN_NONE;
    PyObject *result = rows_for(args[2], x, code, rows * board->size);
    if (!result || !enter(board, result, 0)) Py_RETURN_NONE;
    board->sends[board->rank] = span_of(x);
    split_rows(board, result, board->receives);
    return leave(board, move(board, key_of(ALL_GATHER, 0, code, x), 1), result);
}

static PyObject *fast_all_to_all(Board *board, PyObject *const *args, Py_ssize_t given) {
    EXPECT(4);
    PyObject *x = args[0];
    unsigned code = plain_code(x);
    if (!code || !is_zero(args[1]) || !is_zero(args[2]) || !PyArray_NDIM(ARRAY(x))) Py_RETURN_NONE;
    PyObject *result =
        rows_for(args[3], x, code, own_rows(board, PyArray_DIM(ARRAY(x), 0)) * board->size);
    if (!result || !enter(board, result, 0)) Py_RETURN_NONE;
    split_rows(board, x, board->sends);
    split_rows(board, result, board->receives);
    return leave(board, move(board, key_of(ALL_TO_ALL, 0, code, x), 0), result);
}

static PyObject *fast_gather(Board *board, PyObject *const *args, Py_ssize_t given) {
    EXPECT(3);
    PyObject *x = args[0];
    unsigned code = plain_code(x);
    long root;
    if (!code || !small_int(args[1], board->size, &root) || !is_zero(args[2])) Py_RETURN_NONE;
    npy_intp rows = PyArray_NDIM(ARRAY(x)) ? PyArray_DIM(ARRAY(x), 0) : 1;
    if (rows > NPY_MAX_INTP / board->size) Py_RETURN_NONE;
    int receiving = root == board->rank;
    PyObject *result =
        receiving ? rows_for(Py_None, x, code, rows * board->size) : Py_NewRef(Py_True);
    if (!result || !enter(board, result, 0)) Py_RETURN_NONE;
    clear_spans(board);
    board->sends[root] = span_of(x);
    if (receiving) split_rows(board, result, board->receives);
    return leave(board, move(board, mix(key_of(GATHER, 0, code, x), (uint64_t)root), 0), result);
}

static void describe(Slot *mine, PyObject *x, unsigned code) {
    int ndim = PyArray_NDIM(ARRAY(x));
    mine->code = code;
    mine->ndim = (uint32_t)ndim;
    for (int axis = 0; axis < ndim; axis++) mine->shape[axis] = PyArray_DIM(ARRAY(x), axis);
    mine->form = form_of(code, ndim, PyArray_DIMS(ARRAY(x)));
}

/* The array that the root's slot describes, or with `scattered` this rank's piece of it. The slot
 * is checked: it is another process's word. */
static PyObject *described_array(Board *board, const Slot *shared, int scattered) {
    Slot root;
    memcpy(&root, shared, sizeof root);
    npy_intp shape[SLOT_DIMS];
    for (int axis = 0; axis < SLOT_DIMS; axis++) shape[axis] = (npy_intp)root.shape[axis];
    if (root.ndim > SLOT_DIMS || !known_code(root.code) ||
        form_of(root.code, (int)root.ndim, shape) != root.form)
        return PyErr_Format(PyExc_RuntimeError, "the header in shared memory is damaged");
    if (scattered) shape[0] = own_rows(board, shape[0]);
    return new_array(root.code, (int)root.ndim, shape);
}

static PyObject *fast_scatter(Board *board, PyObject *const *args, Py_ssize_t given) {
    EXPECT(3);
    PyObject *x = args[0], *result = NULL;
    long root;
    if (!small_int(args[1], board->size, &root) || !is_zero(args[2])) Py_RETURN_NONE;
    int sending = root == board->rank;
    unsigned code = sending ? plain_code(x) : 0;
    if (sending && (!code || !PyArray_NDIM(ARRAY(x)) || PyArray_NDIM(ARRAY(x)) > SLOT_DIMS))
        Py_RETURN_NONE;
    if (!enter(board, NULL, 0)) Py_RETURN_NONE;
    clear_spans(board);
    if (sending) {
        split_rows(board, x, board->sends);
        describe(slot(board, board->rank, board->round + 1), x, code);
    }
    board->one_way = 1;
    int outcome = start_move(board, mix(mix(1, SCATTER), (uint64_t)root), 0);
    if (outcome == DONE) {
        hold_gil(&board->patience);
        result = described_array(board, slot(board, (int)root, board->round), 1);
        if (result) board->receives[root] = span_of(result);
        outcome = result ? finish_move(board, 0) : FAILED;
    }
    return leave(board, outcome, result);
}

static PyObject *fast_broadcast(Board *board, PyObject *const *args, Py_ssize_t given) {
    EXPECT(3);
    PyObject *x = args[0], *out = args[2], *result = NULL;
    long root;
    if (!small_int(args[1], board->size, &root)) Py_RETURN_NONE;
    int sending = root == board->rank, ndim = 0;
    PyObject *model = sending ? x : out;
    unsigned code = 0;
    if (sending || out != Py_None) {
        if (!(code = plain_code(model))) Py_RETURN_NONE;
        if ((ndim = PyArray_NDIM(ARRAY(model))) > SLOT_DIMS) Py_RETURN_NONE;
        if (!(result = result_for(out, code, ndim, PyArray_DIMS(ARRAY(model))))) Py_RETURN_NONE;
        if (result != model && overlap(model, result)) {
            Py_DECREF(result);
            Py_RETURN_NONE;
        }
    }
    if (!enter(board, result, 0)) Py_RETURN_NONE;
    Slot *mine = slot(board, board->rank, board->round + 1);
    clear_spans(board);
    if (sending) board->sends[root] = span_of(x);
    mine->form = 0;
    if (result) describe(mine, result, code);
    board->one_way = 1;
    int outcome = start_move(board, mix(mix(1, BROADCAST), (uint64_t)root), 1);
    Slot *roots = slot(board, (int)root, board->round);
    for (int rank = 0; outcome == DONE && rank < board->size; rank++) {
        uint64_t form = slot(board, rank, board->round)->form;
        if (form && form != roots->form) outcome = DISAGREED;
    }
    if (outcome == DONE && !result) {
        hold_gil(&board->patience);
        if (!(result = described_array(board, roots, 0))) outcome = FAILED;
    }
    if (outcome == DONE) {
        board->receives[root] = span_of(result);
        outcome = finish_move(board, 1);
    }
    return leave(board, outcome, result);
}

static PyObject *fast_barrier(Board *board, PyObject *Py_UNUSED(unused)) {
    if (!enter(board, NULL, 0)) Py_RETURN_NONE;
    PyObject *result = Py_NewRef(Py_True);
    return leave(board, meet(board, mix(1, BARRIER)), result);
}

/* ---- The transport's steps. Their caller has claimed the board. ---- */

static PyObject *verdict(Board *board, int outcome) {
    hold_gil(&board->patience);
    return outcome == FAILED ? NULL : PyBool_FromLong(outcome);
}

static PyObject *agree(Board *board, PyObject *key) {
    uint64_t value = PyLong_AsUnsignedLongLongMask(key);
    return PyErr_Occurred() ? NULL : verdict(board, meet(board, value));
}

static PyObject *reduce(Board *board, PyObject *const *args, Py_ssize_t given) {
    EXPECT(4);
    PyObject *x = args[0], *out = args[1];
    unsigned code = plain_code(x);
    int op = op_of(args[2]);
    Kernel kernel = code && op >= 0 ? find_kernel(code, op) : NULL;
    if (!kernel) Py_RETURN_NONE;
    if (!fits(out, code, PyArray_NDIM(ARRAY(x)), PyArray_DIMS(ARRAY(x))))
        return PyErr_Format(PyExc_ValueError, "the result must be laid out like the input");
    uint64_t key = PyLong_AsUnsignedLongLongMask(args[3]);
    if (PyErr_Occurred()) return NULL;
    Span from = span_of(x);
    if (from.size >= WORTH_RELEASING) release_gil(&board->patience);
    return verdict(board, all_reduce(board, key, kernel, from, span_of(out).data));
}

static int read_spans(Board *board, PyObject *pieces, Span *spans, int flags) {
    PyObject *peer, *piece;
    Py_ssize_t position = 0;
    long rank;
    if (!PyDict_Check(pieces)) return 0;
    memset(spans, 0, board->size * sizeof *spans);
    while (PyDict_Next(pieces, &position, &peer, &piece)) {
        if (!small_int(peer, board->size, &rank) || rank == board->rank || !PyArray_Check(piece) ||
            !PyArray_CHKFLAGS(ARRAY(piece), flags))
            return 0;
        spans[rank] = span_of(piece);
    }
    return 1;
}

static PyObject *exchange(Board *board, PyObject *const *args, Py_ssize_t given) {
    EXPECT(2);
    if (!read_spans(board, args[0], board->sends, NPY_ARRAY_C_CONTIGUOUS) ||
        !read_spans(board, args[1], board->receives, NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_WRITEABLE))
        return PyErr_Format(PyExc_ValueError, "expected contiguous arrays, by peer");
    return verdict(board, move(board, 0, 0));
}

static PyObject *missing(Board *board, PyObject *Py_UNUSED(unused)) {
    PyObject *ranks = PyList_New(0);
    for (int rank = 0; ranks && rank < board->size; rank++) {
        if (atomic_load(&slot(board, rank, board->round)->round) == board->round) continue;
        PyObject *number = PyLong_FromLong(rank);
        if (!number || PyList_Append(ranks, number) < 0) Py_CLEAR(ranks);
        Py_XDECREF(number);
    }
    return ranks;
}

static PyObject *claim(Board *board, PyObject *Py_UNUSED(unused)) {
    if (board->busy) Py_RETURN_FALSE;
    board->busy = 1;
    Py_RETURN_TRUE;
}

static PyObject *release(Board *board, PyObject *Py_UNUSED(unused)) {
    board->busy = 0;
    Py_RETURN_NONE;
}

static int traverse(Board *board, visitproc visit, void *arg) {
    Py_VISIT(board->tick);
    return 0;
}

static int clear(Board *board) {
    Py_XSETREF(board->tick, Py_NewRef(Py_None));
    return 0;
}

static void destroy(Board *board) {
    PyObject_GC_UnTrack(board);
    Py_XDECREF(board->tick);
    PyBuffer_Release(&board->memory);
    PyMem_Free(board->sends);
    free(board->scratch);
    Py_TYPE(board)->tp_free(board);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Board *board = (Board *)type->tp_alloc(type, 0);
    PyObject *tick;
    if (!board) return NULL;
    if (!PyArg_ParseTuple(args, "w*iipO", &board->memory, &board->rank, &board->size,
                          &board->patience.crowded, &tick))
        goto fail;
    if (board->size < 2 || board->rank < 0 || board->rank >= board->size ||
        (size_t)board->memory.len < board_bytes(board->size) ||
        (uintptr_t)board->memory.buf % LINE) {
        PyErr_SetString(PyExc_ValueError, "the memory doesn't suit this rank and size");
        goto fail;
    }
    board->sends = PyMem_Calloc(2 * (size_t)board->size, sizeof(Span));
    if (!board->sends || posix_memalign((void **)&board->scratch, LINE, CHUNK)) {
        PyErr_NoMemory();
        goto fail;
    }
    board->receives = board->sends + board->size;
    board->tick = Py_NewRef(tick);
    board->open = 1;
    lay_out(board);
    board->seats[board->rank].pid = getpid();
    return (PyObject *)board;
fail:
    Py_DECREF(board);
    return NULL;
}

static PyMethodDef methods[] = {
    METHOD("all_reduce", fast_all_reduce, METH_FASTCALL),
    METHOD("reduce_scatter", fast_reduce_scatter, METH_FASTCALL),
    METHOD("all_gather", fast_all_gather, METH_FASTCALL),
    METHOD("all_to_all", fast_all_to_all, METH_FASTCALL),
    METHOD("broadcast", fast_broadcast, METH_FASTCALL),
    METHOD("gather", fast_gather, METH_FASTCALL),
    METHOD("scatter", fast_scatter, METH_FASTCALL),
    METHOD("barrier", fast_barrier, METH_NOARGS),
    METHOD("agree", agree, METH_O),
    METHOD("reduce", reduce, METH_FASTCALL),
    METHOD("exchange", exchange, METH_FASTCALL),
    METHOD("missing", missing, METH_NOARGS),
    METHOD("claim", claim, METH_NOARGS),
    METHOD("release", release, METH_NOARGS),
    {NULL},
};

static PyMemberDef members[] = {
    {"open", T_BOOL, offsetof(Board, open), 0, NULL},
    {"busy", T_BOOL, offsetof(Board, busy), READONLY, NULL},
    {"calls", T_ULONGLONG, offsetof(Board, calls), 0, NULL},
    {"pull_from", T_PYSSIZET, offsetof(Board, pull_from), 0, NULL},
    {NULL},
};

PyTypeObject BoardType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "collectives._native.Board",
    .tp_basicsize = sizeof(Board),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_traverse = (traverseproc)traverse,
    .tp_clear = (inquiry)clear,
    .tp_methods = methods,
    .tp_members = members,
};
