/* The Rings type: ordered messages between the processes of one host.
 *
 * Each direction of each pair has a ring of frames. The writer fills a frame and then stamps it
 * with its number (release); the reader waits for that stamp (acquire), copies the frame out, and
 * advances its count. A message is a head, its shape and its body, in as many frames as it takes.
 * The stamp, the head and a small body share one cache line. Callers hold the post office's lock.
 *
 * In a sendrecv, a large body is first only offered: one frame has its head and its address, and a
 * reader who expects it copies it straight from the writer's memory. An offer that is declined or
 * withdrawn counts for nothing, and the message then goes in frames. Between cores that share a
 * cache, frames are faster than pulls, and between others slower; a process may be moved at any
 * time. So each way's copying is timed, the cheaper is used, and now and then the other is tried. */
#include "native.h"

#include <structmember.h>
#include <unistd.h>

#define FRAMES 16
#define RING_BUDGET (1024 * 1024) /* per rank, whatever the number of peers */
#define OFFER_FROM (48 * 1024)    /* bytes; below this a system call costs more than it saves */
#define TRY_OTHER_EVERY 32
#define OFFER UINT32_MAX          /* in place of a frame's size */
#define LONGEST_PULL_NS 120e9
#define GIVE_UP_NS 2000000        /* then Python takes over, and watches the wait */

typedef struct {
    _Atomic uint32_t stamp;
    uint32_t size;
    char bytes[];
} Frame;

enum { OFFERED, TAKING, TAKEN, VOID, STATES };

typedef struct {
    int64_t pid;
    uint64_t address;
} Origin;

typedef struct { /* written by the reader */
    _Atomic uint64_t read;  /* frames */
    _Atomic uint64_t taken; /* bytes that the program has received */
    _Alignas(64) _Atomic uint64_t offer; /* the last one's frame number and state; by both */
} Receipt;

typedef struct { /* the layout of collectives.post.letter.HEAD */
    uint8_t kind, ndim;
    uint16_t code;
    uint32_t source, dest, context;
    int64_t tag;
    int64_t shape[NPY_MAXDIMS];
} Head;

#define HEAD_SIZE(ndim) (offsetof(Head, shape) + sizeof(int64_t) * (size_t)(ndim))

typedef struct {
    uint64_t written, freed, read; /* frames; `freed` is the peer's count when last seen */
    uint64_t sent, arrived, bytes; /* the fast path's messages, and the bytes that it has sent */
} Peer;

typedef struct {
    PyObject_HEAD
    Py_buffer memory;
    int rank, size, crowded, refused; /* the kernel forbids pulling */
    size_t frame_size;
    long long allowance; /* bytes that the fast path may send before Python checks the limit */
    double frame_cost, pull_cost; /* recent nanoseconds per byte */
    unsigned choices;
    Peer *peers;
} Rings;

static size_t frame_size(int size) {
    size_t share = RING_BUDGET / FRAMES / (size_t)(size > 1 ? size - 1 : 1) / LINE * LINE;
    return share < 1024 ? 1024 : LEAST(share, 32 * 1024);
}

size_t rings_bytes(int size) {
    return (size_t)size * (size - 1) * (LINE + FRAMES * frame_size(size));
}

static Receipt *receipt(Rings *rings, int from, int to) {
    size_t index = (size_t)from * (rings->size - 1) + to - (to > from);
    return (Receipt *)((char *)rings->memory.buf + index * (LINE + FRAMES * rings->frame_size));
}

static Frame *frame(Rings *rings, int from, int to, uint64_t number) {
    return (Frame *)((char *)receipt(rings, from, to) + LINE + number % FRAMES * rings->frame_size);
}

static void note_cost(double *cost, int64_t began, size_t bytes) {
    double latest = (double)(now() - began) / (double)bytes;
    *cost = *cost ? (*cost + LEAST(latest, 4 * *cost)) / 2 : latest; /* it may have been preempted */
}

static int should_offer(Rings *rings) {
    int cheaper = rings->pull_cost <= 2 * rings->frame_cost; /* a frame is copied in, and out */
    return ++rings->choices % TRY_OTHER_EVERY == 2 ? !cheaper : cheaper;
}

static Frame *free_frame(Rings *rings, int to) {
    Peer *peer = &rings->peers[to];
    if (peer->written - peer->freed >= FRAMES)
        peer->freed = atomic_load_explicit(&receipt(rings, rings->rank, to)->read, memory_order_acquire);
    return peer->written - peer->freed < FRAMES ? frame(rings, rings->rank, to, peer->written) : NULL;
}

static void stamp(Rings *rings, int to, Frame *next, uint32_t size) {
    next->size = size;
    atomic_store_explicit(&next->stamp, (uint32_t)++rings->peers[to].written, memory_order_release);
}

static void pass_frame(Rings *rings, int from) {
    atomic_store_explicit(&receipt(rings, from, rings->rank)->read, ++rings->peers[from].read,
                          memory_order_release);
}

/* Write one frame of a message, of which `*done` bytes have gone. Returns 0 if the ring is full. */
static int write_frame(Rings *rings, int to, Span head, Span body, size_t *done) {
    Frame *next = free_frame(rings, to);
    if (!next) return 0;
    size_t lead = *done ? 0 : head.size, offset = *done ? *done - head.size : 0;
    size_t bytes = LEAST(body.size - offset, rings->frame_size - sizeof(Frame) - lead);
    int64_t began = body.size >= OFFER_FROM && bytes > rings->frame_size / 2 ? now() : 0;
    copy(next->bytes + lead, body.data + offset, bytes);
    if (began) note_cost(&rings->frame_cost, began, bytes);
    copy(next->bytes, head.data, lead);
    stamp(rings, to, next, (uint32_t)(lead + bytes));
    *done += lead + bytes;
    return 1;
}

static Frame *waiting_frame(Rings *rings, int from) {
    uint64_t number = rings->peers[from].read;
    Frame *next = frame(rings, from, rings->rank, number);
    return atomic_load_explicit(&next->stamp, memory_order_acquire) == (uint32_t)(number + 1) ? next : NULL;
}

/* Read one frame of a message, of which `*done` bytes have come. Returns 0 if there is none, and
 * -1 if its size can't be right. */
static int read_frame(Rings *rings, int from, size_t head_size, Span body, size_t *done) {
    Frame *next = waiting_frame(rings, from);
    if (!next) return 0;
    size_t lead = *done ? 0 : head_size, offset = *done ? *done - head_size : 0, size = next->size;
    if (size < lead || size > rings->frame_size - sizeof(Frame) || size - lead > body.size - offset)
        return -1;
    copy(body.data + offset, next->bytes + lead, size - lead);
    pass_frame(rings, from);
    *done += size;
    return 1;
}

static int make_offer(Rings *rings, int to, Span head, Span body) {
    Frame *next = free_frame(rings, to);
    if (!next) return 0;
    Origin origin = {getpid(), (uintptr_t)body.data};
    copy(next->bytes, head.data, head.size);
    copy(next->bytes + head.size, &origin, sizeof origin);
    atomic_store(&receipt(rings, rings->rank, to)->offer, rings->peers[to].written * STATES + OFFERED);
    stamp(rings, to, next, OFFER);
    return 1;
}

/* Move the offer in frame `number` from one state to another, unless the other side was first. */
static int settle(Receipt *ring, uint64_t number, int from, int to) {
    uint64_t expected = number * STATES + from;
    return atomic_compare_exchange_strong(&ring->offer, &expected, number * STATES + to);
}

/* Pull the waiting offer into `body`, or with no head size decline it. Returns whether it came. */
static int answer_offer(Rings *rings, int from, size_t head_size, Span body) {
    Receipt *ring = receipt(rings, from, rings->rank);
    uint64_t number = rings->peers[from].read;
    int wanted = head_size && !rings->refused;
    int came = settle(ring, number, OFFERED, wanted ? TAKING : VOID) && wanted;
    if (came) {
        Origin origin;
        copy(&origin, frame(rings, from, rings->rank, number)->bytes + head_size, sizeof origin);
        int64_t began = now();
        rings->refused = pull(origin.pid, body, origin.address) < 0;
        if (body.size) note_cost(&rings->pull_cost, began, body.size);
        came = settle(ring, number, TAKING, rings->refused ? VOID : TAKEN) && !rings->refused;
    }
    pass_frame(rings, from);
    return came;
}

static void add_taken(Rings *rings, int from, uint64_t bytes) {
    _Atomic uint64_t *taken = &receipt(rings, from, rings->rank)->taken;
    atomic_store_explicit(taken, atomic_load_explicit(taken, memory_order_relaxed) + bytes,
                          memory_order_release);
}

static PyObject *damaged(void) {
    return PyErr_Format(PyExc_RuntimeError, "a message in shared memory is damaged");
}

static int is_peer(Rings *rings, long rank) {
    if (rank >= 0 && rank < rings->size && rank != rings->rank) return 1;
    PyErr_SetString(PyExc_ValueError, "no such peer");
    return 0;
}

static int resumable(Py_ssize_t done, Py_ssize_t head, Py_ssize_t body) {
    if (head > 0 && (size_t)head <= sizeof(Head) && (!done || (done >= head && done <= head + body)))
        return 1;
    PyErr_SetString(PyExc_ValueError, "no such place in the message");
    return 0;
}

static PyObject *put(Rings *rings, PyObject *args) {
    int to;
    Py_buffer head, body;
    Py_ssize_t start;
    if (!PyArg_ParseTuple(args, "iy*y*n", &to, &head, &body, &start)) return NULL;
    size_t done = (size_t)start;
    int valid = is_peer(rings, to) && resumable(start, head.len, body.len);
    for (int count = 0; valid && count < FRAMES && done < (size_t)(head.len + body.len); count++)
        if (!write_frame(rings, to, (Span){head.buf, head.len}, (Span){body.buf, body.len}, &done))
            break;
    PyBuffer_Release(&head);
    PyBuffer_Release(&body);
    return valid ? PyLong_FromSize_t(done) : NULL;
}

static PyObject *take(Rings *rings, PyObject *args) {
    int from, status = 0;
    Py_buffer body;
    Py_ssize_t head_size, start;
    if (!PyArg_ParseTuple(args, "inw*n", &from, &head_size, &body, &start)) return NULL;
    size_t done = (size_t)start;
    int valid = is_peer(rings, from) && resumable(start, head_size, body.len);
    for (int count = 0; valid && count < FRAMES && done < (size_t)(head_size + body.len); count++)
        if ((status = read_frame(rings, from, head_size, (Span){body.buf, body.len}, &done)) < 1) break;
    PyBuffer_Release(&body);
    return !valid ? NULL : status < 0 ? damaged() : PyLong_FromSize_t(done);
}

static PyObject *peek(Rings *rings, PyObject *rank) {
    long from = PyLong_AsLong(rank);
    if (!is_peer(rings, from)) return NULL;
    Frame *next;
    while ((next = waiting_frame(rings, (int)from)) && next->size == OFFER)
        answer_offer(rings, (int)from, 0, (Span){NULL, 0});
    if (!next) Py_RETURN_NONE;
    unsigned ndim = (uint8_t)next->bytes[offsetof(Head, ndim)];
    return ndim > NPY_MAXDIMS ? damaged() : PyBytes_FromStringAndSize(next->bytes, HEAD_SIZE(ndim));
}

static PyObject *ready(Rings *rings, PyObject *Py_UNUSED(unused)) {
    PyObject *ranks = PyList_New(0);
    for (int rank = 0; ranks && rank < rings->size; rank++) {
        if (rank == rings->rank || !waiting_frame(rings, rank)) continue;
        PyObject *number = PyLong_FromLong(rank);
        if (!number || PyList_Append(ranks, number) < 0) Py_CLEAR(ranks);
        Py_XDECREF(number);
    }
    return ranks;
}

static PyObject *acknowledge(Rings *rings, PyObject *args) {
    int from;
    unsigned long long bytes;
    if (!PyArg_ParseTuple(args, "iK", &from, &bytes) || !is_peer(rings, from)) return NULL;
    add_taken(rings, from, bytes);
    Py_RETURN_NONE;
}

static PyObject *counts(Rings *rings, PyObject *rank) {
    long other = PyLong_AsLong(rank);
    if (!is_peer(rings, other)) return NULL;
    Peer *peer = &rings->peers[other];
    uint64_t taken = atomic_load(&receipt(rings, (int)other, rings->rank)->taken);
    uint64_t acknowledged = atomic_load(&receipt(rings, rings->rank, (int)other)->taken);
    return Py_BuildValue("KKKKK", peer->sent, peer->arrived, peer->bytes, acknowledged, taken);
}

/* The array that receives the message in `next`, if that message is the expected one. */
static PyObject *destination(const Frame *next, const Head *expected, PyObject *out) {
    Head head;
    memcpy(&head, next->bytes, HEAD_SIZE(0));
    if (head.kind || head.ndim > NPY_MAXDIMS || !known_code(head.code) ||
        memcmp(&head.source, &expected->source, HEAD_SIZE(0) - offsetof(Head, source)))
        return NULL;
    npy_intp shape[NPY_MAXDIMS];
    copy(head.shape, next->bytes + HEAD_SIZE(0), head.ndim * sizeof(int64_t));
    for (int axis = 0; axis < head.ndim; axis++) shape[axis] = (npy_intp)head.shape[axis];
    if (out != Py_None) return fits(out, head.code, head.ndim, shape) ? Py_NewRef(out) : NULL;
    PyObject *result = new_array(head.code, head.ndim, shape);
    if (!result) PyErr_Clear();
    return result;
}

/* The place in the rings of the communicator's rank `rank`; `places` has -1 for the others. */
static int find(Rings *rings, PyObject *places, PyObject *rank, uint32_t *number, int *place) {
    long index, found;
    if (!small_int(rank, PyTuple_GET_SIZE(places), &index) ||
        !small_int(PyTuple_GET_ITEM(places, index), rings->size, &found) || found == rings->rank)
        return 0;
    *number = (uint32_t)index;
    *place = (int)found;
    return 1;
}

typedef struct {
    int active, peer;
    int offering; /* of the sending half: 1 to make an offer, 2 while it stands */
    size_t done, head_size;
    Head head; /* to send, or expected */
    Span body;
} Half;

/* One step of sending. Returns whether anything moved. */
static int send_step(Rings *rings, Half *half) {
    Span head = {(char *)&half->head, half->head_size};
    Peer *peer = &rings->peers[half->peer];
    if (half->offering == 1) {
        half->offering += make_offer(rings, half->peer, head, half->body);
        return half->offering == 2;
    }
    if (half->offering == 2) {
        uint64_t state = atomic_load(&receipt(rings, rings->rank, half->peer)->offer) % STATES;
        if (state == OFFERED || state == TAKING) return 0;
        half->offering = 0;
        half->done = state == TAKEN ? head.size + half->body.size : 0;
    } else if (!write_frame(rings, half->peer, head, half->body, &half->done)) {
        return 0;
    }
    if (half->done == head.size + half->body.size) {
        half->active = 0;
        peer->sent++;
        peer->bytes += half->body.size;
        rings->allowance -= (long long)half->body.size;
    }
    return 1;
}

/* Whether the sending half may stop here. A reader in the middle of a pull is given its time. */
static int may_stop(Rings *rings, Half *half, Patience *patience) {
    if (half->offering != 2) return 1;
    Receipt *ring = receipt(rings, rings->rank, half->peer);
    uint64_t number = rings->peers[half->peer].written - 1;
    return settle(ring, number, OFFERED, VOID) ||
           (patience->waited > LONGEST_PULL_NS && settle(ring, number, TAKING, VOID));
}

enum { DAMAGED = -2, STRAY = -1 };

/* One step of receiving into `*result`. Returns whether anything moved, or one of the above. */
static int receive_step(Rings *rings, Half *half, PyObject *out, PyObject **result, Patience *patience) {
    Frame *next = waiting_frame(rings, half->peer);
    if (!next) return 0;
    if (!half->done) {
        int released = patience->saved != NULL;
        hold_gil(patience);
        Py_XSETREF(*result, destination(next, &half->head, out));
        if (!*result) return STRAY;
        half->body = span_of(*result);
        half->head_size = HEAD_SIZE(PyArray_NDIM((PyArrayObject *)*result));
        if (released || half->body.size >= WORTH_RELEASING) release_gil(patience);
    }
    if (!half->done && next->size == OFFER) {
        if (answer_offer(rings, half->peer, half->head_size, half->body))
            half->done = half->head_size + half->body.size;
    } else if (read_frame(rings, half->peer, half->head_size, half->body, &half->done) < 0) {
        return DAMAGED;
    }
    if (half->done == half->head_size + half->body.size) {
        half->active = 0;
        rings->peers[half->peer].arrived++;
        add_taken(rings, half->peer, half->body.size);
    }
    return 1;
}

/* Fill in both halves from the arguments of `transfer`. Returns whether the fast path takes them. */
static int prepare(Rings *rings, PyObject *const *args, Half *send, Half *receive) {
    PyObject *places = PyTuple_GET_ITEM(args[0], 2), *x = args[1], *out = args[5];
    long context, own, tag;
    if (!small_int(PyTuple_GET_ITEM(args[0], 0), LONG_MAX, &context) ||
        !small_int(PyTuple_GET_ITEM(args[0], 1), LONG_MAX, &own) || !small_int(args[4], LONG_MAX, &tag))
        return 0;
    Head *head = &send->head, *expected = &receive->head;
    head->context = expected->context = (uint32_t)context;
    head->source = expected->dest = (uint32_t)own;
    head->tag = expected->tag = tag;
    send->active = args[2] != Py_Ellipsis;
    receive->active = args[3] != Py_Ellipsis;
    send->done = receive->done = send->body.size = (size_t)(send->offering = 0);
    if (out != Py_None && (!plain_code(out) || !PyArray_ISWRITEABLE((PyArrayObject *)out))) return 0;
    if (receive->active && !find(rings, places, args[3], &expected->source, &receive->peer)) return 0;
    if (!send->active) return 1;
    if (!(head->code = (uint16_t)plain_code(x)) || rings->allowance <= 0 ||
        !find(rings, places, args[2], &head->dest, &send->peer) || (out != Py_None && overlap(x, out)))
        return 0;
    head->kind = 0;
    head->ndim = (uint8_t)PyArray_NDIM((PyArrayObject *)x);
    for (int axis = 0; axis < head->ndim; axis++) head->shape[axis] = PyArray_DIM((PyArrayObject *)x, axis);
    send->head_size = HEAD_SIZE(head->ndim);
    send->body = span_of(x);
    send->offering =
        receive->active && !rings->refused && send->body.size >= OFFER_FROM && should_offer(rings);
    return 1;
}

/* transfer(route, x, dest, source, tag, out): send and receive at once; `...` for dest or source
 * leaves that half out. `route` is (context, own rank, places). Returns the received array (True
 * if none was asked for); or None, having done nothing; or, when the other side is late or another
 * message comes first, (bytes sent, bytes received, the array so far) for Python to go on from. */
static PyObject *transfer(Rings *rings, PyObject *const *args, Py_ssize_t given) {
    if (given != 6 || !PyTuple_Check(args[0]) || PyTuple_GET_SIZE(args[0]) != 3 ||
        !PyTuple_Check(PyTuple_GET_ITEM(args[0], 2)))
        return PyErr_Format(PyExc_TypeError, "expected a route and five arguments");
    Half send, receive;
    if (!prepare(rings, args, &send, &receive)) Py_RETURN_NONE;
    Patience patience = {.crowded = rings->crowded};
    PyObject *result = NULL;
    int status = 0, lone_send = !receive.active;
    /* Giving up costs a copy of the body, at about a nanosecond a byte. */
    int64_t worth_waiting = GIVE_UP_NS + (int64_t)LEAST(send.body.size, (size_t)200000000);
    if (send.body.size >= WORTH_RELEASING) release_gil(&patience);
    while (send.active || receive.active) {
        int moved = send.active && send_step(rings, &send);
        if (status >= 0)
            status = receive.active ? receive_step(rings, &receive, args[5], &result, &patience) : 0;
        int late = status < 0 || patience.waited > worth_waiting || (lone_send && patience.began);
        if (moved || status > 0)
            progressed(&patience);
        else if (late && may_stop(rings, &send, &patience))
            break;
        else
            relax(&patience);
    }
    hold_gil(&patience);
    if (status == DAMAGED) {
        Py_XDECREF(result);
        return damaged();
    }
    if (!send.active && !receive.active) return result ? result : Py_NewRef(Py_True);
    return Py_BuildValue("nnN", (Py_ssize_t)send.done, (Py_ssize_t)receive.done,
                         result ? result : Py_NewRef(Py_None));
}

static void destroy(Rings *rings) {
    PyBuffer_Release(&rings->memory);
    PyMem_Free(rings->peers);
    Py_TYPE(rings)->tp_free(rings);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Rings *rings = (Rings *)type->tp_alloc(type, 0);
    if (!rings) return NULL;
    if (!PyArg_ParseTuple(args, "w*iip", &rings->memory, &rings->rank, &rings->size, &rings->crowded))
        goto fail;
    if (rings->size < 2 || rings->rank < 0 || rings->rank >= rings->size ||
        (size_t)rings->memory.len < rings_bytes(rings->size) || (uintptr_t)rings->memory.buf % LINE) {
        PyErr_SetString(PyExc_ValueError, "the memory doesn't suit this rank and size");
        goto fail;
    }
    rings->frame_size = frame_size(rings->size);
    if ((rings->peers = PyMem_Calloc((size_t)rings->size, sizeof(Peer)))) return (PyObject *)rings;
    PyErr_NoMemory();
fail:
    Py_DECREF(rings);
    return NULL;
}

static PyMethodDef methods[] = {
    METHOD("put", put, METH_VARARGS),
    METHOD("take", take, METH_VARARGS),
    METHOD("peek", peek, METH_O),
    METHOD("ready", ready, METH_NOARGS),
    METHOD("acknowledge", acknowledge, METH_VARARGS),
    METHOD("counts", counts, METH_O),
    METHOD("transfer", transfer, METH_FASTCALL),
    {NULL},
};

static PyMemberDef members[] = {
    {"allowance", T_LONGLONG, offsetof(Rings, allowance), 0, NULL},
    {NULL},
};

PyTypeObject RingsType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "collectives._native.Rings",
    .tp_basicsize = sizeof(Rings),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_methods = methods,
    .tp_members = members,
};
