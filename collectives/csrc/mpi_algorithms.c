/* The MpiCommunicator type: collectives over nonblocking MPI messages.
 *
 * A round is Bruck's all-gather of one block from each rank: its hash, and its data if that is
 * small. It takes log n steps whose peers don't depend on the call, so ranks that disagree still
 * meet. Larger data goes straight to where it is needed, once the hashes have matched. */
#include "communicator.h"
#include "mpi_library.h"

#define STRETCH_BYTES (2 << 20) /* bounds the scratch memory of a reduction */
#define TICK_EVERY 256 /* rounds; control messages must not pile up at a rank that never waits */
#define PADDED(bytes) (((bytes) + 15) / 16 * 16)

typedef struct { /* followed by a Slot if `described`, and then by the data */
    uint64_t key;
    uint32_t bytes;
    uint16_t rides; /* the data is all that this rank sends in the call */
    uint16_t described;
} Block;

typedef struct { /* in a block's data, before the piece for one rank */
    uint64_t dest, bytes;
} Label;

typedef struct {
    MpiRequest handle;
    int receives;
} Request;

typedef struct Mpi {
    MpiLibrary library;
    int tag, error;
    int *world_ranks;
    size_t block_bytes, stretch; /* of each rank */
    char *gathered, *scratch;
    Block **blocks; /* of the last round, by rank */
    Request *requests;
    size_t started, capacity;
} Mpi;

static void start(Comm *comm, int receives, int peer, Span piece) {
    Mpi *mpi = comm->mpi;
    unsigned long function = receives ? mpi->library.irecv : mpi->library.isend;
    for (size_t done = 0; done < piece.size && !mpi->error; done += MESSAGE_BYTES) {
        if (mpi->started == mpi->capacity) {
            Request *more = realloc(mpi->requests, (2 * mpi->capacity + 8) * sizeof *more);
            if (!more) {
                mpi->error = -1;
                return;
            }
            mpi->requests = more;
            mpi->capacity = 2 * mpi->capacity + 8;
        }
        Request *request = &mpi->requests[mpi->started];
        *request = (Request){.receives = receives};
        Span chunk = part(piece, done, MESSAGE_BYTES);
        mpi->error = mpi_start(&mpi->library, function, chunk, mpi->world_ranks[peer], mpi->tag,
                               &request->handle);
        mpi->started += !mpi->error;
    }
}

static void start_send(Comm *comm, int peer, Span piece) { start(comm, 0, peer, piece); }

static void start_receive(Comm *comm, int peer, Span piece) { start(comm, 1, peer, piece); }

/* Wait for all that was started. `busy` says that every rank is known to be in the call. */
static int complete(Comm *comm, int busy) {
    Mpi *mpi = comm->mpi;
    size_t done = 0;
    comm->backoff.busy = busy;
    progressed(&comm->backoff);
    while (done < mpi->started && !mpi->error) {
        int finished = 0;
        mpi->error = mpi_test(&mpi->library, &mpi->requests[done].handle, &finished);
        if (finished) {
            done++;
            continue;
        }
        back_off(&comm->backoff);
        if (tick_if_due(&comm->backoff, comm->tick) < 0) break;
    }
    if (done == mpi->started && !mpi->error) {
        mpi->started = 0;
        return DONE;
    }
    hold_gil(&comm->backoff);
    if (mpi->error) mpi_failure(mpi->error);
    for (; done < mpi->started && !mpi->error; done++)
        if (mpi->requests[done].receives) mpi_cancel(&mpi->library, &mpi->requests[done].handle);
    comm->abandoned = 1;
    return FAILED;
}

static Span data_of(Block *block) {
    return (Span){(char *)(block + 1) + (block->described ? sizeof(Slot) : 0), block->bytes};
}

static char *end_of(Block *block) { return data_of(block).data + PADDED(block->bytes); }

/* Begin this rank's block of the next round, with no data. */
static Block *new_block(Comm *comm, uint64_t key, int rides) {
    Slot *mine = slot(comm, comm->rank, comm->round + 1);
    Block *block = (Block *)comm->mpi->gathered;
    *block = (Block){key, 0, (uint16_t)rides, mine->form != 0};
    if (block->described) memcpy(block + 1, mine, sizeof *mine);
    return block;
}

static void append(Block *block, const void *data, size_t bytes) {
    size_t start = PADDED(block->bytes);
    copy(data_of(block).data + start, data, bytes);
    block->bytes = (uint32_t)(start + bytes);
}

static size_t longest_block(Mpi *mpi) { return sizeof(Block) + sizeof(Slot) + mpi->block_bytes; }

/* The blocks lie end to end: this rank's, that of the rank behind it, and so on. In each step a
 * rank sends those that it has to the rank as far ahead. */
static int run_round(Comm *comm) {
    Mpi *mpi = comm->mpi;
    int size = comm->size, rank = comm->rank, outcome = DONE;
    if (++comm->round % TICK_EVERY == 0 && tick_now(&comm->backoff, comm->tick) < 0) return FAILED;
    Block *mine = mpi->blocks[rank] = (Block *)mpi->gathered;
    char *end = end_of(mine);
    for (int have = 1; have < size; have *= 2) {
        int count = LEAST(have, size - have);
        char *sent_end = end_of(mpi->blocks[(rank + size - count + 1) % size]);
        start_send(comm, (rank + have) % size, (Span){mpi->gathered, sent_end - mpi->gathered});
        start_receive(comm, (rank + size - have) % size, (Span){end, count * longest_block(mpi)});
        if (complete(comm, 0) == FAILED) return FAILED;
        for (int behind = have; behind < have + count; behind++) {
            Block *block = mpi->blocks[(rank + size - behind) % size] = (Block *)end;
            if (block->bytes > mpi->block_bytes) {
                hold_gil(&comm->backoff);
                PyErr_SetString(PyExc_RuntimeError, "a message arrived with a damaged header");
                return FAILED;
            }
            end = end_of(block);
        }
    }
    for (int each = 0; each < size; each++) {
        Block *block = mpi->blocks[each];
        Slot *theirs = slot(comm, each, comm->round);
        if (block->key != mine->key) outcome = KEYS_DIFFER;
        theirs->form = 0;
        if (block->described) memcpy(theirs, block + 1, sizeof *theirs);
    }
    slot(comm, rank, comm->round + 1)->form = 0;
    return outcome;
}

static int publish(Comm *comm, uint64_t key, Span block) {
    append(new_block(comm, key, 1), block.data, block.size);
    return run_round(comm);
}

static Span published(Comm *comm, int rank) { return data_of(comm->mpi->blocks[rank]); }

static size_t block_bytes(Comm *comm) { return comm->mpi->block_bytes; }

/* ---- Moves ---- */

static int start_move(Comm *comm, uint64_t key, int same) {
    size_t limit = comm->mpi->block_bytes, bytes = same ? comm->sends[comm->rank].size : 0;
    if (!same) {
        EACH_PEER (peer)
            if (comm->sends[peer].size) bytes += sizeof(Label) + PADDED(comm->sends[peer].size);
        if (comm->size > 2) limit /= 4; /* every rank would get what only one needs */
    }
    Block *block = new_block(comm, key, bytes <= limit);
    if (block->rides && same) append(block, comm->sends[comm->rank].data, bytes);
    if (block->rides && !same) {
        EACH_PEER (peer) {
            Span piece = comm->sends[peer];
            if (!piece.size) continue;
            append(block, &(Label){(uint64_t)peer, piece.size}, sizeof(Label));
            append(block, piece.data, piece.size);
        }
    }
    return run_round(comm);
}

/* The piece for this rank that came in a peer's block. */
static const char *ridden(Comm *comm, int peer, int same) {
    Span data = published(comm, peer);
    for (size_t at = 0; !same && at < data.size;) {
        Label *label = (Label *)(data.data + at);
        if (label->dest == (uint64_t)comm->rank) return (char *)(label + 1);
        at += sizeof *label + PADDED(label->bytes);
    }
    return data.data;
}

static Span slice_of(Comm *comm, Span whole, int rank) {
    size_t bytes =
        (whole.size + (size_t)comm->size * LINE - 1) / ((size_t)comm->size * LINE) * LINE;
    return part(whole, rank * bytes, bytes);
}

/* The root scatters, and the others gather among themselves: nobody sends much more than the
 * array's size, however many ranks there are. */
static int broadcast_in_slices(Comm *comm, int root) {
    Span whole = comm->receives[root];
    if (comm->rank == root) {
        EACH_PEER (peer) {
            start_send(comm, peer, slice_of(comm, comm->sends[root], peer));
            start_send(comm, peer, slice_of(comm, comm->sends[root], root));
        }
        if (whole.data != comm->sends[root].data)
            copy(whole.data, comm->sends[root].data, whole.size);
        return complete(comm, 1);
    }
    start_receive(comm, root, slice_of(comm, whole, comm->rank));
    if (complete(comm, 1) == FAILED) return FAILED;
    EACH_PEER (peer) {
        start_receive(comm, peer, slice_of(comm, whole, peer));
        if (peer != root) start_send(comm, peer, slice_of(comm, whole, comm->rank));
    }
    return complete(comm, 1);
}

static int finish_move(Comm *comm, int same) {
    Block **blocks = comm->mpi->blocks;
    for (int rank = 0; same && comm->one_way && comm->size > 2 && rank < comm->size; rank++)
        if (!blocks[rank]->rides) return broadcast_in_slices(comm, rank);
    EACH_PEER (peer) {
        Span piece = comm->receives[peer];
        if (blocks[peer]->rides)
            copy(piece.data, ridden(comm, peer, same), piece.size);
        else
            start_receive(comm, peer, piece);
    }
    if (!blocks[comm->rank]->rides)
        EACH_PEER (peer) start_send(comm, peer, comm->sends[same ? comm->rank : peer]);
    Span kept = comm->receives[comm->rank];
    if (kept.size >= WORTH_RELEASING) release_gil(&comm->backoff);
    if (kept.data != comm->sends[comm->rank].data)
        copy(kept.data, comm->sends[comm->rank].data, kept.size);
    return complete(comm, 1);
}

static int exchange(Comm *comm) {
    EACH_PEER (peer) start_receive(comm, peer, comm->receives[peer]);
    EACH_PEER (peer) start_send(comm, peer, comm->sends[peer]);
    return complete(comm, 1);
}

/* ---- Reductions: always in rank order, so that every rank computes the same bits ---- */

/* Of the pieces that start at `offset` in every rank's block. */
static void fold_blocks(Comm *comm, Kernel kernel, Span to, size_t offset) {
    for (int rank = 1; rank < comm->size; rank++)
        kernel(to.data, rank == 1 ? published(comm, 0).data + offset : to.data,
               published(comm, rank).data + offset, to.size);
}

/* Send each peer its piece of `sends`, a stretch from `done` on, and reduce this rank's pieces. */
static int reduce_stretch(Comm *comm, Kernel kernel, size_t done, char *to) {
    Mpi *mpi = comm->mpi;
    Span own = part(comm->sends[comm->rank], done, mpi->stretch);
    EACH_PEER (peer)
        start_receive(comm, peer, (Span){mpi->scratch + peer * mpi->stretch, own.size});
    EACH_PEER (peer) start_send(comm, peer, part(comm->sends[peer], done, mpi->stretch));
    if (own.data == to && comm->rank > 1) { /* the first addition would overwrite it */
        copy(mpi->scratch + comm->rank * mpi->stretch, own.data, own.size);
        own.data = mpi->scratch + comm->rank * mpi->stretch;
    }
    if (complete(comm, 1) == FAILED) return FAILED;
    const char *sum = NULL;
    for (int rank = 0; rank < comm->size && own.size; rank++) {
        const char *piece = rank == comm->rank ? own.data : mpi->scratch + rank * mpi->stretch;
        if (sum) kernel(to, sum, piece, own.size);
        sum = sum ? to : piece;
    }
    return DONE;
}

static int reduce_scatter(Comm *comm, uint64_t key, Kernel kernel, char *out) {
    Span own = comm->sends[comm->rank], first = comm->sends[0], last = comm->sends[comm->size - 1];
    Span whole = {first.data, (size_t)(last.data - first.data) + last.size};
    int rides = whole.size <= comm->mpi->block_bytes / 4;
    int outcome = publish(comm, key, part(whole, 0, rides ? SIZE_MAX : 0));
    if (outcome == DONE && rides)
        fold_blocks(comm, kernel, (Span){out, own.size}, own.data - whole.data);
    for (size_t done = 0; outcome == DONE && !rides && done < first.size;
         done += comm->mpi->stretch)
        outcome = reduce_stretch(comm, kernel, done, out + LEAST(done, own.size));
    return outcome;
}

/* A key of 0 says that the ranks have agreed already. */
static int all_reduce(Comm *comm, uint64_t key, Kernel kernel, Span x, char *out) {
    int rides = x.size <= comm->mpi->block_bytes;
    int outcome = rides || key ? publish(comm, key, part(x, 0, rides ? SIZE_MAX : 0)) : DONE;
    if (outcome == DONE && rides) fold_blocks(comm, kernel, (Span){out, x.size}, 0);
    size_t step = comm->mpi->stretch * comm->size;
    for (size_t done = 0; outcome == DONE && !rides && done < x.size; done += step) {
        Span stretch = part(x, done, step), result = {out + done, stretch.size};
        for (int rank = 0; rank < comm->size; rank++)
            comm->sends[rank] = slice_of(comm, stretch, rank);
        Span own = slice_of(comm, result, comm->rank);
        if (reduce_stretch(comm, kernel, 0, own.data) == FAILED) return FAILED;
        EACH_PEER (peer) start_receive(comm, peer, slice_of(comm, result, peer));
        EACH_PEER (peer) start_send(comm, peer, own);
        outcome = complete(comm, 1);
    }
    return outcome;
}

static void destroy(Comm *comm) {
    Mpi *mpi = comm->mpi;
    void *owned[] = {mpi->world_ranks, mpi->gathered, mpi->scratch, mpi->blocks,
                     mpi->requests,    comm->states,  mpi};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free(owned[i]);
}

static const Algorithms OVER_MPI = {publish,     published,      block_bytes,
                                    all_reduce,  reduce_scatter, start_move,
                                    finish_move, exchange,       destroy};

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Comm *comm = (Comm *)type->tp_alloc(type, 0);
    if (!comm) return NULL;
    Mpi given = {0}, *mpi;
    PyObject *world_ranks, *tick;
    if (!PyArg_ParseTuple(args, "O&iO!inpO", read_library, &given.library, &given.tag, &PyList_Type,
                          &world_ranks, &comm->rank, &given.block_bytes,
                          &comm->backoff.oversubscribed, &tick))
        goto fail;
    size_t size = (size_t)(comm->size = (int)PyList_GET_SIZE(world_ranks));
    if (!(mpi = comm->mpi = malloc(sizeof *mpi))) goto no_memory;
    *mpi = given;
    if (set_up(comm, &OVER_MPI, tick) < 0) {
        free(mpi);
        goto fail;
    }
    mpi->block_bytes = PADDED(mpi->block_bytes);
    mpi->stretch = (STRETCH_BYTES / size / LINE + 1) * LINE;
    /* Their pages take no memory until they are used. */
    mpi->gathered = calloc(size, longest_block(mpi));
    mpi->scratch = calloc(size, mpi->stretch);
    mpi->blocks = calloc(size, sizeof *mpi->blocks);
    mpi->world_ranks = calloc(size, sizeof *mpi->world_ranks);
    comm->states = calloc(size, sizeof *comm->states);
    if (!mpi->gathered || !mpi->scratch || !mpi->blocks || !mpi->world_ranks || !comm->states)
        goto no_memory;
    for (size_t rank = 0; rank < size; rank++)
        mpi->world_ranks[rank] = (int)PyLong_AsLong(PyList_GET_ITEM(world_ranks, rank));
    if (!PyErr_Occurred()) return (PyObject *)comm;
    goto fail;
no_memory:
    PyErr_NoMemory();
fail:
    Py_DECREF(comm);
    return NULL;
}

PyTypeObject MpiCommunicatorType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "collectives._native.MpiCommunicator",
    .tp_base = &CommunicatorType,
    .tp_new = create,
};
