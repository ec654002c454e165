/* What the fast paths of send, recv and sendrecv share, on rings and over MPI. */
#pragma once
#include "native.h"

#define GIVE_UP_NS 2000000 /* then Python takes over, and watches the wait */

typedef struct { /* the layout of HEADER in progress/messages.py */
    uint8_t kind, ndim;
    uint16_t code;
    uint32_t source, dest, context;
    int64_t tag;
    int64_t shape[NPY_MAXDIMS];
} Header;

#define HEADER_SIZE(ndim) (offsetof(Header, shape) + sizeof(int64_t) * (size_t)(ndim))

typedef struct { /* the send or the receive of a transfer */
    int active, peer;
    int offering; /* of a send on rings: 1 to make an offer, 2 while it stands */
    size_t done, header_size;
    Header header; /* to send, or expected */
    Span body;
} Half;

/* Fill in both halves from the arguments (route, x, dest, source, tag, out). `...` for dest or
 * source leaves that half out. `route` is (context, own rank, each rank's peer number), where those
 * below 0 are out of reach. Returns whether a fast path takes them, or -1 with an exception set. */
int read_transfer(PyObject *const *args, Py_ssize_t given, int peers, Half *send, Half *receive);

/* The array that receives the message which starts with `bytes`, if it is the expected one. */
PyObject *destination(const char *bytes, const Header *expected, PyObject *out);
