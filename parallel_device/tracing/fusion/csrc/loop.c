/* Loop: takes arrays through a list of stages, one tile at a time, so that what lies between the
 * stages stays in the first cache. A stage is generated code, or an inner loop of NumPy's own.
 * stages.py describes the arguments. */
#include "driver.h"

#include <fenv.h>

enum { MOST_AXES = 8, MOST_SLOTS = 256, LINE = 64, RELEASES_GIL_FROM = 1 << 13 };
enum { MOST_FETCHED = 6, FETCHED_FROM = 1 << 19, CHUNK = 256 };
enum { LOAD, STORE, BUFFER };
enum { GENERATED, CALLED, REDUCED };

typedef struct { /* one slot's part of the current tile; the steps are in bytes */
    char *data;
    npy_intp row, step;
} Tile;

typedef uint64_t (*Generated)(const Tile *tiles, npy_intp rows, npy_intp n);

typedef struct { /* an array that is read or written, or room for one tile of a value */
    int role, type, per_row, time, ndim;
    npy_intp itemsize, shape[MOST_AXES], strides[MOST_AXES]; /* that the array must have */
    npy_intp steps[MOST_AXES];                               /* along the loop's axes */
    npy_intp low, high; /* its bytes lie from data + low to before data + high */
    bool ascends;       /* the loop never goes back to a lower address */
} Slot;

typedef struct {
    int kind, per_row, count, slots[MOST_SLOTS];
    Generated generated;
    PyUFuncGenericFunction function;
    void *data;
    int has_initial;
    npy_uint64 initial;
} Stage;

typedef struct {
    PyObject_HEAD
    int ndim, slot_count, array_count, stage_count; /* arrays come first among the slots */
    npy_intp shape[MOST_AXES], rows, n, tile_count; /* a tile has up to `rows` by `n` elements */
    Slot *slots;
    Stage *stages;
} Loop;

/* ---- Tiles, in the order in which they are computed ---- */

typedef struct {
    npy_intp index[MOST_AXES], rows, n;
} Place;

static void measure(const Loop *loop, Place *place) {
    int last = loop->ndim - 1;
    place->rows = Py_MIN(loop->rows, loop->shape[last - 1] - place->index[last - 1]);
    place->n = Py_MIN(loop->n, loop->shape[last] - place->index[last]);
}

static Place first_place(const Loop *loop) {
    Place place = {{0}};
    measure(loop, &place);
    return place;
}

static void advance(const Loop *loop, Place *place) {
    for (int last = loop->ndim - 1, axis = last; axis >= 0; axis--) {
        place->index[axis] += axis == last ? loop->n : axis == last - 1 ? loop->rows : 1;
        if (place->index[axis] < loop->shape[axis]) break;
        place->index[axis] = 0;
    }
    measure(loop, place);
}

static Tile tile_at(const Loop *loop, const Slot *slot, char *data, const Place *place) {
    for (int axis = 0; axis < loop->ndim; axis++) data += place->index[axis] * slot->steps[axis];
    return (Tile){data, slot->steps[loop->ndim - 2], slot->steps[loop->ndim - 1]};
}

static Tile dense_tile(const Slot *slot, char *data, const Place *place) {
    if (slot->per_row) return (Tile){data, slot->itemsize, 0};
    return (Tile){data, place->n * slot->itemsize, slot->itemsize};
}

/* With a gap, since some of NumPy's loops take neighbours for overlapping. */
static size_t tile_bytes(const Loop *loop, const Slot *slot) {
    size_t bytes = (size_t)(loop->rows * (slot->per_row ? 1 : loop->n) * slot->itemsize);
    return (bytes + 2 * LINE - 1) / LINE * LINE;
}

/* The next tile of the arrays that are dense there. It is fetched bit by bit during this one, as
 * memory would be idle while the stages compute on what is in the cache. */
typedef struct {
    int count;
    npy_intp done, elements;
    Tile tiles[MOST_FETCHED];
} Ahead;

static void look_ahead(const Loop *loop, char **data, const Place *next, Ahead *ahead) {
    ahead->elements = next->rows * next->n;
    for (int s = 0; s < loop->array_count && ahead->count < MOST_FETCHED; s++) {
        const Slot *slot = loop->slots + s;
        if (slot->high - slot->low < FETCHED_FROM) continue;
        Tile tile = tile_at(loop, slot, data[s], next);
        if (tile.step == slot->itemsize && (next->rows == 1 || tile.row == next->n * tile.step))
            ahead->tiles[ahead->count++] = tile;
    }
}

static inline void fetch(Ahead *ahead, npy_intp elements) {
    npy_intp start = ahead->done, stop = Py_MIN(start + elements, ahead->elements);
    for (const Tile *tile = ahead->tiles; tile < ahead->tiles + ahead->count; tile++)
        for (npy_intp byte = start * tile->step; byte < stop * tile->step; byte += LINE)
            __builtin_prefetch(tile->data + byte, 0, 2);
    ahead->done = stop;
}

/* ---- Overlap. A store onto something that is loaded waits until that has been read. ---- */

static npy_intp lag_between(const Loop *loop, const Slot *store, char *to, const Slot *load,
                            char *from) {
    if (to == from && store->itemsize == load->itemsize &&
        !memcmp(store->steps, load->steps, (size_t)loop->ndim * sizeof(npy_intp)))
        return 0;
    if (!load->ascends) return loop->tile_count - 1;
    Place next = first_place(loop), waiting = next;
    npy_intp written = 0, lag = 0;
    for (npy_intp computed = 1; computed < loop->tile_count; computed++) {
        advance(loop, &next);
        char *unread = tile_at(loop, load, from, &next).data;
        for (; written < computed; written++, advance(loop, &waiting)) {
            Tile tile = tile_at(loop, store, to, &waiting);
            npy_intp reach = Py_MAX(tile.row, 0) * (waiting.rows - 1) +
                             Py_MAX(tile.step, 0) * (waiting.n - 1) + store->itemsize;
            if (tile.data + reach > unread) break;
        }
        lag = Py_MAX(lag, computed - written);
    }
    return lag;
}

/* By how many tiles the `delayed` stores wait; -1 if no delay gives the result of separate ops. */
static npy_intp plan_delays(const Loop *loop, char **data, bool *delayed) {
    npy_intp lag = 0;
    for (int s = 0; s < loop->array_count; s++) {
        const Slot *store = loop->slots + s;
        for (int o = 0; store->role == STORE && o < loop->array_count; o++) {
            const Slot *other = loop->slots + o;
            if (o == s || data[s] + store->high <= data[o] + other->low ||
                data[o] + other->high <= data[s] + store->low)
                continue;
            if (other->role == STORE || other->time > store->time) return -1;
            npy_intp own = lag_between(loop, store, data[s], other, data[o]);
            delayed[s] = true;
            lag = Py_MAX(lag, own);
        }
    }
    return lag;
}

#define COPY_ITEMS(type)             \
    for (npy_intp i = 0; i < n; i++) \
    memcpy(to + i * target.step, from + i * sizeof(type), sizeof(type))

static void write_tile(const Slot *slot, Tile target, const char *from, const Place *place) {
    npy_intp n = slot->per_row ? 1 : place->n, size = slot->itemsize;
    for (npy_intp row = 0; row < place->rows; row++, from += n * size) {
        char *to = target.data + row * target.row;
        if (target.step == size)
            memcpy(to, from, (size_t)(n * size));
        else if (size == 8)
            COPY_ITEMS(int64_t);
        else if (size == 4)
            COPY_ITEMS(int32_t);
        else if (size == 2)
            COPY_ITEMS(int16_t);
        else
            COPY_ITEMS(int8_t);
    }
}

/* ---- Stages ---- */

static void call_on_tiles(const Stage *stage, const Tile *tiles, npy_intp rows, npy_intp n,
                          Ahead *ahead) {
    char *args[3];
    npy_intp steps[3];
    bool flat = true;
    for (int i = 0; i < stage->count; i++) {
        steps[i] = stage->per_row ? tiles[i].row : tiles[i].step;
        flat = flat && (stage->per_row || tiles[i].row == n * tiles[i].step);
    }
    if (flat) n *= rows, rows = 1;
    for (npy_intp row = 0; row < rows; row++)
        for (npy_intp start = 0, count; start < n; start += count) {
            count = ahead->count && n - start >= 2 * CHUNK ? CHUNK : n - start;
            fetch(ahead, count);
            for (int i = 0; i < stage->count; i++)
                args[i] = tiles[i].data + row * tiles[i].row + start * steps[i];
            stage->function(args, &count, steps, stage->data);
        }
}

static void run_generated(const Stage *stage, Tile *tiles, npy_intp rows, npy_intp n,
                          Ahead *ahead) {
    if (rows == 1 && ahead) {
        for (; ahead->count && n >= 2 * CHUNK; n -= CHUNK) {
            fetch(ahead, CHUNK);
            stage->generated(tiles, 1, CHUNK);
            for (int i = 0; i < stage->count; i++) tiles[i].data += CHUNK * tiles[i].step;
        }
        fetch(ahead, n);
    }
    if (n > 2 * CHUNK && n % LINE) { /* whole vectors again at the end beat single elements */
        stage->generated(tiles, rows, n - n % LINE);
        for (int i = 0; i < stage->count; i++) tiles[i].data += (n - LINE) * tiles[i].step;
        n = LINE;
    }
    stage->generated(tiles, rows, n);
}

/* As ufunc.reduce calls its loop: from the identity, or else from the first element. */
static void reduce_rows(const Stage *stage, const Tile *tiles, npy_intp rows, npy_intp n,
                        npy_intp itemsize, Ahead *ahead) {
    npy_intp skipped = !stage->has_initial, rest = n - skipped, steps[3] = {0, tiles[0].step, 0};
    for (npy_intp row = 0; row < rows; row++) {
        char *values = tiles[0].data + row * tiles[0].row;
        char *total = tiles[1].data + row * tiles[1].row;
        char *args[3] = {total, values + skipped * steps[1], total};
        const void *start = skipped ? values : (const char *)&stage->initial;
        if (itemsize == 4)
            memcpy(total, start, 4);
        else
            memcpy(total, start, (size_t)itemsize);
        fetch(ahead, n / 2);
        stage->function(args, &rest, steps, stage->data);
    }
}

/* Whether one of the `watched` floating-point flags was raised. NumPy's loops may clear them. */
static bool run_stages(const Loop *loop, const Tile *every, const Place *place, int watched,
                       Ahead *ahead) {
    bool raised = false;
    Tile tiles[MOST_SLOTS];
    for (const Stage *stage = loop->stages; stage < loop->stages + loop->stage_count; stage++) {
        for (int i = 0; i < stage->count; i++) tiles[i] = every[stage->slots[i]];
        npy_intp n = stage->per_row ? 1 : place->n;
        if (stage->kind == GENERATED)
            run_generated(stage, tiles, place->rows, n, loop->stage_count == 1 ? ahead : NULL);
        else if (stage->kind == CALLED)
            call_on_tiles(stage, tiles, place->rows, n, ahead);
        else
            reduce_rows(stage, tiles, place->rows, n, loop->slots[stage->slots[1]].itemsize, ahead);
        raised = raised || (watched && fetestexcept(watched));
    }
    return raised;
}

/* Calls `explain` with the loads' tiles, as arrays that are valid only during that call, and adds
 * its result to `found`. */
static bool explain_tile(const Loop *loop, const Tile *tiles, const Place *place, PyObject *explain,
                         PyObject *found) {
    PyObject *arrays = PyList_New(0), *result = NULL;
    for (int s = 0; arrays && loop->slots[s].role == LOAD; s++) {
        npy_intp shape[2] = {place->rows, place->n}, strides[2] = {tiles[s].row, tiles[s].step};
        PyObject *array = PyArray_New(&PyArray_Type, 2, shape, loop->slots[s].type, strides,
                                      tiles[s].data, 0, 0, NULL);
        if (!array || PyList_Append(arrays, array) < 0) Py_CLEAR(arrays);
        Py_XDECREF(array);
    }
    if (arrays) result = PyObject_CallOneArg(explain, arrays);
    Py_XDECREF(arrays);
    bool added = result && PyList_Append(found, result) == 0;
    Py_XDECREF(result);
    return added;
}

static int run_tiles(const Loop *loop, char **data, const bool *delayed, npy_intp lag, int watched,
                     PyObject *explain, PyObject *found) {
    char *room[MOST_SLOTS];
    size_t each[MOST_SLOTS], total = 0;
    for (int s = 0; s < loop->slot_count; s++) {
        bool needs_room = delayed[s] || loop->slots[s].role == BUFFER;
        each[s] = needs_room ? tile_bytes(loop, loop->slots + s) : 0;
        total += each[s] * (delayed[s] ? (size_t)lag + 1 : 1);
    }
    char *scratch = PyMem_RawMalloc(total + LINE);
    if (!scratch) return PyErr_NoMemory(), -1;
    char *free_from = (char *)(((uintptr_t)scratch + LINE) & ~(uintptr_t)(LINE - 1));
    for (int s = 0; s < loop->slot_count; s++)
        room[s] = free_from, free_from += each[s] * (delayed[s] ? (size_t)lag + 1 : 1);

    bool large = loop->tile_count * loop->rows * loop->n >= RELEASES_GIL_FROM, failed = false;
    PyThreadState *thread = large ? PyEval_SaveThread() : NULL;
    Place place = first_place(loop), waiting = place;
    Tile tiles[MOST_SLOTS];
    if (fetestexcept(watched)) feclearexcept(watched);
    for (npy_intp t = 0; t < loop->tile_count + lag; t++) {
        if (t < loop->tile_count) {
            size_t turn = lag ? (size_t)(t % (lag + 1)) : 0;
            for (int s = 0; s < loop->slot_count; s++)
                tiles[s] = each[s] ? dense_tile(loop->slots + s,
                                                room[s] + delayed[s] * turn * each[s], &place)
                                   : tile_at(loop, loop->slots + s, data[s], &place);
            Place next = place;
            Ahead ahead = {0};
            advance(loop, &next);
            look_ahead(loop, data, &next, &ahead);
            if (run_stages(loop, tiles, &place, watched, &ahead) && !failed) {
                if (thread) PyEval_RestoreThread(thread);
                failed = !explain_tile(loop, tiles, &place, explain,
                                       found); /* the writes still finish */
                if (thread) thread = PyEval_SaveThread();
                feclearexcept(FE_ALL_EXCEPT);
            }
            place = next;
        }
        if (t >= lag) {
            size_t turn = lag ? (size_t)((t - lag) % (lag + 1)) : 0;
            for (int s = 0; s < loop->array_count; s++)
                if (delayed[s])
                    write_tile(loop->slots + s, tile_at(loop, loop->slots + s, data[s], &waiting),
                               room[s] + turn * each[s], &waiting);
            advance(loop, &waiting);
        }
    }
    if (thread) PyEval_RestoreThread(thread);
    PyMem_RawFree(scratch);
    return -failed;
}

/* ---- From Python ---- */

static bool is_type(const PyArray_Descr *descr, int type) {
    return PyArray_ISNBO(descr->byteorder) && descr->type_num <= NPY_DOUBLE &&
           (descr->type_num == type || PyArray_EquivTypenums(descr->type_num, type));
}

/* Its data, if it is what the slot was planned for; else NULL. A scalar is copied to `spare`. */
static char *data_of(const Slot *slot, PyObject *object, npy_uint64 *spare) {
    if (!PyArray_CheckExact(object)) {
        if (slot->ndim || slot->role != LOAD || !PyArray_IsScalar(object, Generic)) return NULL;
        PyArray_Descr *descr = PyArray_DescrFromScalar(object);
        bool fits = descr && is_type(descr, slot->type);
        Py_XDECREF(descr);
        if (fits) PyArray_ScalarAsCtype(object, spare);
        return fits ? (char *)spare : NULL;
    }
    PyArrayObject *array = (PyArrayObject *)object;
    if (PyArray_NDIM(array) != slot->ndim || !is_type(PyArray_DESCR(array), slot->type) ||
        !PyArray_ISALIGNED(array) || (slot->role == STORE && !PyArray_ISWRITEABLE(array)))
        return NULL;
    for (int axis = 0; axis < slot->ndim; axis++)
        if (PyArray_DIM(array, axis) != slot->shape[axis] ||
            (slot->shape[axis] > 1 && PyArray_STRIDE(array, axis) != slot->strides[axis]))
            return NULL;
    return PyArray_BYTES(array);
}

/* run(errors, explain, *arrays). It returns a list of what `explain` has; or None if it can't
 * run, and then nothing has been written. */
static PyObject *loop_run(Loop *loop, PyObject *const *args, Py_ssize_t count) {
    if (count != loop->array_count + 2)
        return PyErr_Format(PyExc_TypeError, "expected %d arrays", loop->array_count);
    long errors = PyLong_AsLong(args[0]);
    if (errors == -1 && PyErr_Occurred()) return NULL;
    char *data[MOST_SLOTS];
    npy_uint64 scalars[MOST_SLOTS];
    bool delayed[MOST_SLOTS] = {false};
    for (int s = 0; s < loop->array_count; s++)
        if (!(data[s] = data_of(loop->slots + s, args[s + 2], scalars + s)))
            return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    npy_intp lag = plan_delays(loop, data, delayed);
    if (lag < 0) Py_RETURN_NONE;
    int watched = (errors & NPY_FPE_DIVIDEBYZERO ? FE_DIVBYZERO : 0) |
                  (errors & NPY_FPE_OVERFLOW ? FE_OVERFLOW : 0) |
                  (errors & NPY_FPE_UNDERFLOW ? FE_UNDERFLOW : 0) |
                  (errors & NPY_FPE_INVALID ? FE_INVALID : 0);
    PyObject *found = PyList_New(0);
    if (found && run_tiles(loop, data, delayed, lag, watched, args[1], found) < 0) Py_CLEAR(found);
    return found;
}

static int read_axes(PyObject *tuple, npy_intp *values) {
    int count = PyArray_IntpFromSequence(tuple, values, MOST_AXES);
    if (count > MOST_AXES) return PyErr_SetString(PyExc_ValueError, "too many axes"), -1;
    return count;
}

static int read_slot(const Loop *loop, Slot *slot, PyObject *given) {
    PyObject *shape, *strides, *steps;
    PyArray_Descr *descr;
    if (!PyArg_ParseTuple(given, "iO!piOOO", &slot->role, &PyArrayDescr_Type, &descr,
                          &slot->per_row, &slot->time, &shape, &strides, &steps) ||
        (slot->ndim = read_axes(shape, slot->shape)) < 0 || read_axes(strides, slot->strides) < 0 ||
        read_axes(steps, slot->steps) < 0)
        return -1;
    slot->type = descr->type_num;
    slot->itemsize = PyDataType_ELSIZE(descr);
    slot->ascends = true;
    for (int axis = loop->ndim - 1; axis >= 0; axis--) {
        npy_intp reach = slot->steps[axis] * (loop->shape[axis] - 1);
        slot->ascends &= loop->shape[axis] == 1 || slot->steps[axis] >= slot->high;
        *(reach < 0 ? &slot->low : &slot->high) += reach;
    }
    slot->high += slot->itemsize;
    return 0;
}

static int find_inner_loop(const Loop *loop, Stage *stage, PyUFuncObject *ufunc) {
    int count = stage->kind == REDUCED ? 3 : stage->count;
    for (int index = 0; index < ufunc->ntypes && ufunc->nargs == count && count <= 3; index++) {
        bool fits = ufunc->functions && ufunc->functions[index];
        for (int i = 0; i < count; i++)
            fits = fits && ufunc->types[index * count + i] ==
                               loop->slots[stage->slots[stage->kind == REDUCED ? 0 : i]].type;
        if (fits) {
            stage->function = ufunc->functions[index];
            stage->data = ufunc->data ? ufunc->data[index] : NULL;
            return 0;
        }
    }
    return PyErr_Format(PyExc_LookupError, "%s has no such inner loop", ufunc->name), -1;
}

static int read_stage(const Loop *loop, Stage *stage, PyObject *given) {
    PyObject *function, *slots;
    const char *initial;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(given, "ipOO!y#", &stage->kind, &stage->per_row, &function, &PyTuple_Type,
                          &slots, &initial, &size))
        return -1;
    stage->has_initial = size > 0;
    memcpy(&stage->initial, initial, (size_t)Py_MIN(size, 8));
    stage->count = (int)Py_MIN(PyTuple_GET_SIZE(slots), MOST_SLOTS);
    for (int i = 0; i < stage->count; i++) {
        stage->slots[i] = (int)PyLong_AsLong(PyTuple_GET_ITEM(slots, i));
        if (stage->slots[i] < 0 || stage->slots[i] >= loop->slot_count)
            return PyErr_SetString(PyExc_ValueError, "no such slot"), -1;
    }
    if (stage->kind == GENERATED) {
        stage->generated = (Generated)PyLong_AsVoidPtr(function);
        return PyErr_Occurred() ? -1 : 0;
    }
    if (!PyObject_TypeCheck(function, &PyUFunc_Type))
        return PyErr_SetString(PyExc_TypeError, "expected a ufunc"), -1;
    if (find_inner_loop(loop, stage, (PyUFuncObject *)function) < 0) return -1;
    if (stage->kind == REDUCED && !strcmp(((PyUFuncObject *)function)->name, "add"))
        stage->function =
            faster_sum(stage->function, stage->data, loop->slots[stage->slots[0]].type, loop->n);
    return 0;
}

static int read_loop(Loop *loop, PyObject *args) {
    PyObject *shape, *slots, *stages;
    if (!PyArg_ParseTuple(args, "O(nn)O!O!", &shape, &loop->rows, &loop->n, &PyList_Type, &slots,
                          &PyList_Type, &stages) ||
        (loop->ndim = read_axes(shape, loop->shape)) < 0)
        return -1;
    if (loop->ndim < 2 || loop->rows < 1 || loop->n < 1 || PyList_GET_SIZE(slots) > MOST_SLOTS)
        return PyErr_SetString(PyExc_ValueError, "not a loop"), -1;
    npy_intp rows = loop->shape[loop->ndim - 2], n = loop->shape[loop->ndim - 1];
    loop->tile_count = PyArray_MultiplyList(loop->shape, loop->ndim - 2) *
                       ((rows + loop->rows - 1) / loop->rows) * ((n + loop->n - 1) / loop->n);
    loop->slot_count = (int)PyList_GET_SIZE(slots);
    loop->stage_count = (int)PyList_GET_SIZE(stages);
    loop->slots = PyMem_Calloc((size_t)loop->slot_count, sizeof(Slot));
    loop->stages = PyMem_Calloc((size_t)loop->stage_count, sizeof(Stage));
    if (!loop->slots || !loop->stages) return PyErr_NoMemory(), -1;
    for (int s = 0; s < loop->slot_count; s++) {
        if (read_slot(loop, loop->slots + s, PyList_GET_ITEM(slots, s)) < 0) return -1;
        loop->array_count += loop->slots[s].role != BUFFER;
    }
    for (int s = 0; s < loop->stage_count; s++)
        if (read_stage(loop, loop->stages + s, PyList_GET_ITEM(stages, s)) < 0) return -1;
    return 0;
}

static PyObject *loop_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *loop = type->tp_alloc(type, 0);
    if (loop && read_loop((Loop *)loop, args) < 0) Py_CLEAR(loop);
    return loop;
}

static void loop_dealloc(Loop *loop) {
    PyMem_Free(loop->slots);
    PyMem_Free(loop->stages);
    Py_TYPE(loop)->tp_free((PyObject *)loop);
}

static PyMethodDef methods[] = {{"run", (PyCFunction)(void (*)(void))loop_run, METH_FASTCALL},
                                {NULL}};

PyTypeObject LoopType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "parallel_device.tracing.fusion._driver.Loop",
    .tp_basicsize = sizeof(Loop),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = loop_new,
    .tp_dealloc = (destructor)loop_dealloc,
    .tp_methods = methods,
};
