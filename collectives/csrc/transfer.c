/* The fast path of send, recv and sendrecv: a whole transfer in one call from Python. */
#include "rings.h"

/* The array that receives the message in `next`, if that message is the expected one. */
static PyObject *destination(const Frame *next, const Header *expected, PyObject *out) {
    Header header;
    memcpy(&header, next->bytes, HEADER_SIZE(0));
    if (header.kind || header.ndim > NPY_MAXDIMS || !known_code(header.code) ||
        memcmp(&header.source, &expected->source, HEADER_SIZE(0) - offsetof(Header, source)))
        return NULL;
    npy_intp shape[NPY_MAXDIMS];
    copy(header.shape, next->bytes + HEADER_SIZE(0), header.ndim * sizeof(int64_t));
    for (int axis = 0; axis < header.ndim; axis++) shape[axis] = (npy_intp)header.shape[axis];
    if (out != Py_None) return fits(out, header.code, header.ndim, shape) ? Py_NewRef(out) : NULL;
    PyObject *result = new_array(header.code, header.ndim, shape);
    if (!result) PyErr_Clear();
    return result;
}

/* The local rank of the communicator's rank `rank`; `local_ranks` has -1 for the others. */
static int find(Rings *rings, PyObject *local_ranks, PyObject *rank, uint32_t *number,
                int *local_rank) {
    long index, found;
    if (!small_int(rank, PyTuple_GET_SIZE(local_ranks), &index) ||
        !small_int(PyTuple_GET_ITEM(local_ranks, index), rings->size, &found) ||
        found == rings->rank)
        return 0;
    *number = (uint32_t)index;
    *local_rank = (int)found;
    return 1;
}

typedef struct {
    int active, peer;
    int offering; /* of the sending half: 1 to make an offer, 2 while it stands */
    size_t done, header_size;
    Header header; /* to send, or expected */
    Span body;
} Half;

/* One step of sending. Returns whether anything moved. */
static int send_step(Rings *rings, Half *half) {
    Span header = {(char *)&half->header, half->header_size};
    Peer *peer = &rings->peers[half->peer];
    if (half->offering == 1) {
        half->offering += make_offer(rings, half->peer, header, half->body);
        return half->offering == 2;
    }
    if (half->offering == 2) {
        uint64_t state = atomic_load(&receipt(rings, rings->rank, half->peer)->offer) % STATES;
        if (state == OFFERED || state == TAKING) return 0;
        half->offering = 0;
        half->done = state == TAKEN ? header.size + half->body.size : 0;
    } else if (!write_frame(rings, half->peer, header, half->body, &half->done)) {
        return 0;
    }
    if (half->done == header.size + half->body.size) {
        half->active = 0;
        peer->sent++;
        peer->bytes += half->body.size;
        rings->allowance -= (long long)half->body.size;
    }
    return 1;
}

/* Whether the sending half may stop here. A reader in the middle of a read is given its time. */
static int may_stop(Rings *rings, Half *half, Backoff *backoff) {
    if (half->offering != 2) return 1;
    Receipt *ring = receipt(rings, rings->rank, half->peer);
    uint64_t number = rings->peers[half->peer].written - 1;
    return settle(ring, number, OFFERED, VOID) ||
           (backoff->waited > LONGEST_READ_NS && settle(ring, number, TAKING, VOID));
}

enum { DAMAGED = -2, STRAY = -1 };

/* One step of receiving into `*result`. Returns whether anything moved, or one of the above. */
static int receive_step(Rings *rings, Half *half, PyObject *out, PyObject **result,
                        Backoff *backoff) {
    Frame *next = waiting_frame(rings, half->peer);
    if (!next) return 0;
    if (!half->done) {
        int released = backoff->saved != NULL;
        hold_gil(backoff);
        Py_XSETREF(*result, destination(next, &half->header, out));
        if (!*result) return STRAY;
        half->body = span_of(*result);
        half->header_size = HEADER_SIZE(PyArray_NDIM((PyArrayObject *)*result));
        if (released || half->body.size >= WORTH_RELEASING) release_gil(backoff);
    }
    if (!half->done && next->size == OFFER) {
        if (answer_offer(rings, half->peer, half->header_size, half->body))
            half->done = half->header_size + half->body.size;
    } else if (read_frame(rings, half->peer, half->header_size, half->body, &half->done) < 0) {
        return DAMAGED;
    }
    if (half->done == half->header_size + half->body.size) {
        half->active = 0;
        rings->peers[half->peer].arrived++;
        add_taken(rings, half->peer, half->body.size);
    }
    return 1;
}

/* Fill in both halves from the arguments of `transfer`. Returns whether the fast path takes them.
 */
static int prepare(Rings *rings, PyObject *const *args, Half *send, Half *receive) {
    PyObject *local_ranks = PyTuple_GET_ITEM(args[0], 2), *x = args[1], *out = args[5];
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
    if (receive->active && !find(rings, local_ranks, args[3], &expected->source, &receive->peer))
        return 0;
    if (!send->active) return 1;
    if (!(header->code = (uint16_t)fast_dtype_code(x)) || rings->allowance <= 0 ||
        !find(rings, local_ranks, args[2], &header->dest, &send->peer) ||
        (out != Py_None && overlap(x, out)))
        return 0;
    header->kind = 0;
    header->ndim = (uint8_t)PyArray_NDIM((PyArrayObject *)x);
    for (int axis = 0; axis < header->ndim; axis++)
        header->shape[axis] = PyArray_DIM((PyArrayObject *)x, axis);
    send->header_size = HEADER_SIZE(header->ndim);
    send->body = span_of(x);
    send->offering =
        receive->active && !rings->refused && send->body.size >= OFFER_FROM && should_offer(rings);
    return 1;
}

/* transfer(route, x, dest, source, tag, out): send and receive at once; `...` for dest or source
 * leaves that half out. `route` is (context, own rank, each rank's local rank). Returns the
 * received array, if one was asked for; or NotImplemented, having done nothing. When the other side
 * is late, or another message comes first, it raises Stalled with what Python needs to go on from
 * there. */
PyObject *transfer(Rings *rings, PyObject *const *args, Py_ssize_t given) {
    if (given != 6 || !PyTuple_Check(args[0]) || PyTuple_GET_SIZE(args[0]) != 3 ||
        !PyTuple_Check(PyTuple_GET_ITEM(args[0], 2)))
        return PyErr_Format(PyExc_TypeError, "expected a route and five arguments");
    Half send, receive;
    if (!prepare(rings, args, &send, &receive)) Py_RETURN_NOTIMPLEMENTED;
    Backoff backoff = {.oversubscribed = rings->oversubscribed};
    PyObject *result = NULL;
    int status = 0, lone_send = !receive.active;
    /* Giving up costs a copy of the body, at about a nanosecond a byte. */
    int64_t worth_waiting = GIVE_UP_NS + (int64_t)LEAST(send.body.size, (size_t)200000000);
    if (send.body.size >= WORTH_RELEASING) release_gil(&backoff);
    while (send.active || receive.active) {
        int moved = send.active && send_step(rings, &send);
        if (status >= 0)
            status = receive.active ? receive_step(rings, &receive, args[5], &result, &backoff) : 0;
        int late = status < 0 || backoff.waited > worth_waiting || (lone_send && backoff.began);
        if (moved || status > 0)
            progressed(&backoff);
        else if (late && may_stop(rings, &send, &backoff))
            break;
        else
            back_off(&backoff);
    }
    hold_gil(&backoff);
    if (status == DAMAGED) {
        Py_XDECREF(result);
        return damaged();
    }
    if (!send.active && !receive.active) return result ? result : Py_NewRef(Py_None);
    PyObject *progress = Py_BuildValue("nnN", (Py_ssize_t)send.done, (Py_ssize_t)receive.done,
                                       result ? result : Py_NewRef(Py_None));
    if (progress) PyErr_SetObject(Stalled, progress);
    Py_XDECREF(progress);
    return NULL;
}
