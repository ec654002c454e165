/* The shared memory on which the ranks of one host run collectives.
 *
 * A collective is a series of rounds. In a round each rank fills its outgoing buffers, posts the
 * round's number in its slot (release), waits for that number in every other slot (acquire), and
 * reads its incoming buffers. Slots and public buffers come in twos, used in turn: nobody posts
 * round r + 1 before it has read round r, so round r + 2 may overwrite it.
 *
 * Each pair of ranks has two cells, and swaps them every round, so that a rank writes next into
 * the cell that it has just read. Its cache already holds those lines; between cores that share
 * no cache, that is more than twice as fast as always writing the same cell. */
#pragma once
#include "native.h"

#define CHUNK (64 * 1024) /* source, cell and result stay in a core's own cache */
#define TINY 32
#define SLOT_DIMS 7

typedef struct {
    _Atomic uint64_t round;
    uint64_t key;     /* hash of the call's header; ranks go on only if all keys are equal */
    uint64_t longest; /* the most bytes that this rank sends to one peer */
    uint64_t form;    /* broadcast: hash of dtype and shape, or 0 to take the root's */
    char tiny[TINY];  /* a payload that shares the flag's cache line */
    uint32_t code, ndim;
    int64_t shape[SLOT_DIMS];
} Slot;

typedef struct {
    Slot slots[2];
    int64_t pid;
    _Atomic uint64_t gave_up; /* its arrays may be freed: what was read from them is void */
    char padding[LINE - 16];
} RankState;

_Static_assert(sizeof(Slot) == LINE && sizeof(RankState) == 3 * LINE, "slots must not share lines");

typedef struct {
    PyObject_HEAD
    Py_buffer memory;
    RankState *states;
    char *publics, *cells;
    size_t cell_size;
    Py_ssize_t
        cross_memory_from; /* pieces this large are read from the peer's own memory; 0 for never */
    int rank, size;
    char locked, open, hashes_differed; /* as in progress/call_lock.py */
    unsigned long owner;
    char one_way;  /* in this call, data only leaves the root */
    char *scratch; /* private, of CHUNK bytes */
    uint64_t round;
    unsigned long long calls; /* collectives entered so far */
    Span *sends, *receives;   /* by peer */
    PyObject *tick;
    Backoff backoff;
} ShmComm;

enum { FAILED = -1, KEYS_DIFFER = 0, DONE = 1 };

static inline Slot *slot(ShmComm *comm, int rank, uint64_t round) {
    return &comm->states[rank].slots[round & 1];
}

void lay_out(ShmComm *comm);
int run_round(ShmComm *comm, uint64_t key);
/* One round, after which every other rank finds the block, of at most CHUNK bytes, `published`. */
int publish(ShmComm *comm, uint64_t key, Span block);
Span published(ShmComm *comm, int rank);
int all_reduce(ShmComm *comm, uint64_t key, Kernel kernel, Span x, char *out);
/* These read `sends` and `receives`. With `same`, every peer is sent sends[rank]. */
int reduce_scatter(ShmComm *comm, uint64_t key, Kernel kernel, char *out);
int start_move(ShmComm *comm, uint64_t key, int same);
int finish_move(ShmComm *comm, int same);
