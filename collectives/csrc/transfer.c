/* The fast path of send, recv and sendrecv: a whole transfer in one call from Python. */
#include "rings.h"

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
static int receive_step(Rings *rings, Half *half, PyObject *out, PyObject **result,
                        Patience *patience) {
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

/* Fill in both halves from the arguments of `transfer`. Returns whether the fast path takes them.
 */
static int prepare(Rings *rings, PyObject *const *args, Half *send, Half *receive) {
    PyObject *places = PyTuple_GET_ITEM(args[0], 2), *x = args[1], *out = args[5];
    long context, own, tag;
    if (!small_int(PyTuple_GET_ITEM(args[0], 0), LONG_MAX, &context) ||
        !small_int(PyTuple_GET_ITEM(args[0], 1), LONG_MAX, &own) ||
        !small_int(args[4], LONG_MAX, &tag))
        return 0;
    Head *head = &send->head, *expected = &receive->head;
    head->context = expected->context = (uint32_t)context;
    head->source = expected->dest = (uint32_t)own;
    head->tag = expected->tag = tag;
    send->active = args[2] != Py_Ellipsis;
    receive->active = args[3] != Py_Ellipsis;
    send->done = receive->done = send->body.size = (size_t)(send->offering = 0);
    if (out != Py_None && (!plain_code(out) || !PyArray_ISWRITEABLE((PyArrayObject *)out)))
        return 0;
    if (receive->active && !find(rings, places, args[3], &expected->source, &receive->peer))
        return 0;
    if (!send->active) return 1;
    if (!(head->code = (uint16_t)plain_code(x)) || rings->allowance <= 0 ||
        !find(rings, places, args[2], &head->dest, &send->peer) ||
        (out != Py_None && overlap(x, out)))
        return 0;
    head->kind = 0;
    head->ndim = (uint8_t)PyArray_NDIM((PyArrayObject *)x);
    for (int axis = 0; axis < head->ndim; axis++)
        head->shape[axis] = PyArray_DIM((PyArrayObject *)x, axis);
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
PyObject *transfer(Rings *rings, PyObject *const *args, Py_ssize_t given) {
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
            status =
                receive.active ? receive_step(rings, &receive, args[5], &result, &patience) : 0;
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
