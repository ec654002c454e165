/* The MpiTransfers type: the fast path of send, recv and sendrecv on the MPI channel, whose
 * messages progress/mpi_channel.py describes. Its caller holds the progress engine's lock, and has
 * nothing else on that channel in flight. */
#include "messages.h"
#include "mpi_library.h"

#include <structmember.h>

enum { HEADER_TAG, BODY_TAG };
#define KEPT_BYTES (32 << 20) /* the longest outbox that is kept */
#define CONTROL 2             /* a MessageKind */
#define SHORT_CONTROL 256
#define PAGE 4096        /* a long copy is fastest to half a page from its source */
#define CALL_CHARGE 4096 /* against the allowance, so that Python gets its turn */

typedef struct {
    Py_ssize_t sent, bytes_sent, arrived, bytes_arrived;
} Counts;

typedef struct {
    PyObject_HEAD
    MpiLibrary mpi;
    int size;
    Py_ssize_t inline_bytes;
    long long allowance;      /* bytes that may pass before Python counts them */
    PyObject *inbox, *outbox; /* arrays of bytes */
    PyObject *controls;       /* a list of sources and messages */
    Counts *counts;           /* since the last `settle`, by world rank */
} Transfers;

typedef struct {
    Backoff backoff;
    int error, sending;
    size_t bytes_sent;
    MpiRequest sends[2], receive;
} Progress;

static int reserve(PyObject **box, size_t bytes) {
    if (*box && span_of(*box).size >= bytes) return 1;
    Py_XSETREF(*box, new_array(CODE('u', 1), 1, &(npy_intp){(npy_intp)bytes}));
    return *box != NULL;
}

static void send_copy(Transfers *self, Half *send, Progress *progress) {
    Span header = {span_of(self->outbox).data, send->header_size};
    Span body = {header.data + header.size, send->body.size};
    copy(header.data, &send->header, header.size);
    int apart = body.size > (size_t)self->inline_bytes;
    MpiLibrary *mpi = &self->mpi;
    if (!apart) {
        copy(body.data, send->body.data, body.size);
        header.size += body.size;
    }
    progress->error = mpi_start(mpi, mpi->isend, header, send->peer, HEADER_TAG,
                                &progress->sends[progress->sending++]);
    if (apart && !progress->error) {
        release_gil(&progress->backoff);
        body.data += ((uintptr_t)send->body.data - (uintptr_t)body.data + PAGE / 2) % PAGE;
        copy(body.data, send->body.data, body.size);
        progress->error = mpi_start(mpi, mpi->isend, body, send->peer, BODY_TAG,
                                    &progress->sends[progress->sending++]);
    }
    self->counts[send->peer].sent++;
    self->counts[send->peer].bytes_sent += (Py_ssize_t)body.size;
    self->allowance -= (long long)body.size;
}

/* Whether to wait on, for this many bytes over a network of a gigabit a second. */
static int patient(Progress *progress, size_t bytes) {
    if (progress->error ||
        progress->backoff.waited > GIVE_UP_NS + (int64_t)LEAST(8 * bytes, (size_t)200000000))
        return 0;
    back_off(&progress->backoff);
    return 1;
}

static int finish(Transfers *self, Progress *progress, MpiRequest *request, size_t bytes) {
    int finished = 0;
    progress->backoff.busy = 1;
    progressed(&progress->backoff);
    while (!progress->error && !(progress->error = mpi_test(&self->mpi, request, &finished)) &&
           !finished && patient(progress, bytes)) {
    }
    return finished;
}

/* Keep the inbox's message for Python's next poll, if it is a short control message. */
static int set_aside(Transfers *self, int source) {
    Header *header = (Header *)span_of(self->inbox).data;
    if (header->kind != CONTROL || header->shape[0] > SHORT_CONTROL ||
        PyList_GET_SIZE(self->controls) > 8)
        return 0;
    PyObject *entry =
        Py_BuildValue("iy#", source, (char *)header, (Py_ssize_t)HEADER_SIZE(1) + header->shape[0]);
    int kept = entry && PyList_Append(self->controls, entry) == 0;
    Py_XDECREF(entry);
    PyErr_Clear();
    self->allowance = LEAST(self->allowance, 0);
    return kept;
}

enum { NOTHING, PART_OF_FIRST, FIRST, PART_OF_BODY, WHOLE }; /* how much has arrived */

static int receive_into(Transfers *self, Half *receive, PyObject *out, PyObject **result,
                        Progress *progress) {
    MpiLibrary *mpi = &self->mpi;
    Span inbox = span_of(self->inbox);
    int found = 0;
    while (!(progress->error = mpi_probe(mpi, receive->peer, HEADER_TAG, &found)) && !found &&
           patient(progress, progress->bytes_sent)) {
    }
    if (!found) return NOTHING;
    progress->error =
        mpi_start(mpi, mpi->irecv, inbox, receive->peer, HEADER_TAG, &progress->receive);
    if (!finish(self, progress, &progress->receive, 0)) return PART_OF_FIRST;
    hold_gil(&progress->backoff);
    if (set_aside(self, receive->peer)) return receive_into(self, receive, out, result, progress);
    if (!(*result = destination(inbox.data, &receive->header, out))) return FIRST;
    Span body = span_of(*result);
    if (body.size > MESSAGE_BYTES) return FIRST;
    if (body.size <= (size_t)self->inline_bytes) {
        copy(body.data, inbox.data + HEADER_SIZE(PyArray_NDIM((PyArrayObject *)*result)),
             body.size);
    } else {
        release_gil(&progress->backoff);
        progress->error =
            mpi_start(mpi, mpi->irecv, body, receive->peer, BODY_TAG, &progress->receive);
        if (!finish(self, progress, &progress->receive, body.size)) return PART_OF_BODY;
    }
    self->counts[receive->peer].arrived++;
    self->counts[receive->peer].bytes_arrived += (Py_ssize_t)body.size;
    self->allowance -= (long long)body.size;
    return WHOLE;
}

static PyObject *handle_of(Transfers *self, MpiRequest request) {
    return self->mpi.pointer_handles ? PyLong_FromVoidPtr(request.pointer)
                                     : PyLong_FromUnsignedLong((unsigned)request.number);
}

/* Hand what is in flight to Python, with the buffers that MPI is using. */
static PyObject *stall(Transfers *self, Progress *progress, int arrived, PyObject *result) {
    PyObject *sends = PyTuple_New(progress->sending);
    for (int i = 0; sends && i < progress->sending; i++)
        PyTuple_SET_ITEM(sends, i, handle_of(self, progress->sends[i]));
    PyObject *state =
        Py_BuildValue("NOiNOO", sends, progress->sending ? self->outbox : Py_None, arrived,
                      handle_of(self, progress->receive), self->inbox, result ? result : Py_None);
    if (!state) return NULL; /* and so the buffers are never freed */
    if (progress->sending) Py_CLEAR(self->outbox);
    if (arrived == PART_OF_FIRST || arrived == FIRST) Py_CLEAR(self->inbox);
    PyErr_SetObject(Stalled, state);
    Py_DECREF(state);
    Py_XDECREF(result);
    return NULL;
}

/* As Rings.transfer, with world ranks in the route. */
static PyObject *transfer(Transfers *self, PyObject *const *args, Py_ssize_t given) {
    Half send, receive;
    int taken = read_transfer(args, given, self->size, &send, &receive);
    if (taken < 0) return NULL;
    if (!taken || self->allowance <= 0 || send.body.size > MESSAGE_BYTES) Py_RETURN_NOTIMPLEMENTED;
    if ((send.active && !reserve(&self->outbox, send.header_size + send.body.size + PAGE)) ||
        !reserve(&self->inbox, sizeof(Header) + (size_t)self->inline_bytes))
        return NULL;
    Progress progress = {.bytes_sent = send.body.size};
    PyObject *result = NULL;
    int arrived = WHOLE, finished = 1;
    self->allowance -= CALL_CHARGE;
    if (send.active) send_copy(self, &send, &progress);
    if (receive.active && !progress.error)
        arrived = receive_into(self, &receive, args[5], &result, &progress);
    while (progress.sending && finished && !progress.error) {
        MpiRequest *last = &progress.sends[progress.sending - 1];
        if (receive.active && arrived == WHOLE) /* the ranks are in step */
            finished = finish(self, &progress, last, send.body.size);
        else
            progress.error = mpi_test(&self->mpi, last, &finished);
        progress.sending -= finished != 0;
    }
    hold_gil(&progress.backoff);
    if (progress.error) return mpi_failure(progress.error);
    if (progress.sending || arrived != WHOLE) return stall(self, &progress, arrived, result);
    if (send.body.size > KEPT_BYTES) Py_CLEAR(self->outbox);
    return result ? result : Py_NewRef(Py_None);
}

static PyObject *settle(Transfers *self, PyObject *Py_UNUSED(unused)) {
    PyObject *rows = PyList_New(0);
    for (int peer = 0; rows && peer < self->size; peer++) {
        Counts *each = &self->counts[peer];
        if (!each->sent && !each->arrived) continue;
        PyObject *row = Py_BuildValue("innnn", peer, each->sent, each->bytes_sent, each->arrived,
                                      each->bytes_arrived);
        if (!row || PyList_Append(rows, row) < 0) Py_CLEAR(rows);
        Py_XDECREF(row);
        *each = (Counts){0};
    }
    return rows;
}

static void destroy(Transfers *self) {
    Py_XDECREF(self->inbox);
    Py_XDECREF(self->outbox);
    Py_XDECREF(self->controls);
    PyMem_Free(self->counts);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Transfers *self = (Transfers *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    if (PyArg_ParseTuple(args, "O&in", read_library, &self->mpi, &self->size,
                         &self->inline_bytes) &&
        (self->controls = PyList_New(0))) {
        if ((self->counts = PyMem_Calloc((size_t)self->size, sizeof(Counts))))
            return (PyObject *)self;
        PyErr_NoMemory();
    }
    Py_DECREF(self);
    return NULL;
}

static PyMethodDef methods[] = {
    METHOD("transfer", transfer, METH_FASTCALL),
    METHOD("settle", settle, METH_NOARGS),
    {NULL},
};

static PyMemberDef members[] = {
    {"controls", T_OBJECT, offsetof(Transfers, controls), READONLY, NULL},
    {"allowance", T_LONGLONG, offsetof(Transfers, allowance), 0, NULL},
    {NULL},
};

PyTypeObject MpiTransfersType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "collectives._native.MpiTransfers",
    .tp_basicsize = sizeof(Transfers),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_methods = methods,
    .tp_members = members,
};
