/* The algorithms on a board. They touch Python only to wait. */
#include "shm.h"

#define STREAM_FROM \
    (12 << 20)            /* a result this large would only push everything else out of cache */
#define ONE_WAY_FACTOR 16 /* cells beat pulls for longer where a pull leaves the root idle */
#define CELL_BUDGET (1024 * 1024) /* per rank, whatever the number of peers */

static size_t cell_size(int size) {
    size_t share = CELL_BUDGET / (size_t)(size > 1 ? size - 1 : 1) / LINE * LINE;
    return share < LINE ? LINE : LEAST(share, CHUNK);
}

/* Buffers start in the middle of a page, away from large arrays, which start near its beginning. */
static size_t seat_bytes(int size) {
    return ((size_t)size * sizeof(Seat) + 2047) / 4096 * 4096 + 2048;
}

static size_t public_bytes(int size) { return size == 2 ? 0 : (size_t)size * 2 * CHUNK; }

size_t board_bytes(int size) {
    return seat_bytes(size) + public_bytes(size) + (size_t)size * (size - 1) * cell_size(size);
}

void lay_out(Board *board) {
    board->seats = board->memory.buf;
    board->publics = (char *)board->memory.buf + seat_bytes(board->size);
    board->cells = board->publics + public_bytes(board->size);
    board->cell_size = cell_size(board->size);
}

static char *cell(Board *board, int from, int to, uint64_t round) {
    size_t low = LEAST(from, to), high = from + to - low;
    size_t pair = high * (high - 1) / 2 + low;
    return board->cells + (2 * pair + ((round + (from < to)) & 1)) * board->cell_size;
}

/* Where `from` puts what all its peers read. With one peer, their cell is the better place. */
static char *public(Board *board, int from, uint64_t round) {
    if (board->size == 2) return cell(board, from, 1 - from, round);
    return board->publics + (2 * (size_t)from + (round & 1)) * CHUNK;
}

/* The buffer that carries a piece of `bytes` bytes in all. */
static char *carrier(Board *board, int from, int to, uint64_t round, int same, size_t bytes) {
    if (bytes <= TINY && (same || board->size == 2)) return slot(board, from, round)->tiny;
    return same ? public(board, from, round) : cell(board, from, to, round);
}

static Span part(Span whole, size_t offset, size_t limit) {
    if (offset >= whole.size) return (Span){whole.data, 0};
    return (Span){whole.data + offset, LEAST(whole.size - offset, limit)};
}

#define EACH_PEER(peer)                                                                        \
    for (int peer = board->rank + 1 == board->size ? 0 : board->rank + 1; peer != board->rank; \
         peer = peer + 1 == board->size ? 0 : peer + 1)

int meet(Board *board, uint64_t key) {
    uint64_t round = ++board->round;
    Slot *mine = slot(board, board->rank, round);
    int outcome = DONE;
    mine->key = key;
    atomic_store_explicit(&mine->round, round, memory_order_release);
    progressed(&board->patience);
    EACH_PEER (peer) {
        Slot *theirs = slot(board, peer, round);
        while (atomic_load_explicit(&theirs->round, memory_order_acquire) != round) {
            relax(&board->patience);
            if (check_in(&board->patience, board->tick) < 0) {
                atomic_store(&board->seats[board->rank].gave_up, 1);
                return FAILED;
            }
        }
        if (theirs->key != key) outcome = DISAGREED;
    }
    return outcome;
}

/* Reduce this round's pieces in rank order, so that every rank computes the same bits. */
static void fold(Board *board, Kernel kernel, char *to, const char *mine, size_t bytes, int same,
                 size_t whole) {
    const char *sum = NULL;
    for (int rank = 0; rank < board->size; rank++) {
        const char *piece = rank == board->rank
                                ? mine
                                : carrier(board, rank, board->rank, board->round, same, whole);
        if (sum) kernel(to, sum, piece, bytes);
        sum = sum ? to : piece;
    }
}

/* One round: everyone publishes its array, and reduces all of them. */
static int all_reduce_whole(Board *board, uint64_t key, Kernel kernel, Span x, char *out) {
    char *published = carrier(board, board->rank, 0, board->round + 1, 1, x.size);
    copy(published, x.data, x.size);
    int outcome = meet(board, key);
    /* `out` may be `x`. Of two ranks, the published copy already belongs to the other. */
    if (outcome == DONE)
        fold(board, kernel, out, board->size == 2 ? x.data : published, x.size, 1, x.size);
    return outcome;
}

static void deliver(int streamed, char *to, const char *from, size_t size) {
    if (streamed)
        stream(to, from, size);
    else
        copy(to, from, size);
}

/* Two rounds for each stretch of the array. The stretch is cut in one slice per rank; a rank
 * collects its slice from everyone, reduces it, and publishes the result. */
int all_reduce(Board *board, uint64_t key, Kernel kernel, Span x, char *out) {
    size_t size = (size_t)board->size;
    if (x.size <= (size == 2 ? CHUNK / 4 : CHUNK / 2 / size) || x.size <= TINY)
        return all_reduce_whole(board, key, kernel, x, out);
    int streamed = x.size >= STREAM_FROM && out != x.data;
    for (size_t done = 0; done < x.size;) {
        Span stretch = part(x, done, size * board->cell_size);
        size_t slice = (stretch.size + size * LINE - 1) / (size * LINE) * LINE;
        EACH_PEER (peer) {
            Span piece = part(stretch, peer * slice, slice);
            copy(cell(board, board->rank, peer, board->round + 1), piece.data, piece.size);
        }
        int outcome = meet(board, key);
        if (outcome != DONE) return outcome;
        Span mine = part(stretch, board->rank * slice, slice);
        /* Reducing straight into shared lines is five times slower than copying whole lines there.
         * So reduce into `out`, unless that is streamed, or is `x` and still has its turn to come.
         */
        char *own = out + (mine.data - x.data);
        char *total = streamed || (own == mine.data && board->rank > 1) ? board->scratch : own;
        fold(board, kernel, total, mine.data, mine.size, 0, SIZE_MAX);
        copy(public(board, board->rank, board->round + 1), total, mine.size);
        if (total != own) deliver(streamed, own, total, mine.size);
        if ((outcome = meet(board, key)) != DONE) return outcome;
        EACH_PEER (peer) {
            Span piece = part(stretch, peer * slice, slice);
            deliver(streamed, out + (piece.data - x.data), public(board, peer, board->round),
                    piece.size);
        }
        done += stretch.size;
    }
    return DONE;
}

int reduce_scatter(Board *board, uint64_t key, Kernel kernel, char *out) {
    Span own = board->sends[board->rank];
    size_t longest = board->sends[0].size, done = 0;
    do {
        EACH_PEER (peer) {
            Span piece = part(board->sends[peer], done, board->cell_size);
            copy(carrier(board, board->rank, peer, board->round + 1, 0, longest), piece.data,
                 piece.size);
        }
        int outcome = meet(board, key);
        if (outcome != DONE) return outcome;
        Span mine = part(own, done, board->cell_size);
        if (mine.size) fold(board, kernel, out + done, mine.data, mine.size, 0, longest);
        done += board->cell_size;
    } while (done < longest);
    return DONE;
}

/* A move sends each piece a chunk per round. If any piece is large, all are pulled instead: their
 * addresses travel, each receiver reads the sender's own memory, and a last round lets the senders
 * go. The first round carries both a chunk and, in `longest`, what the ranks need to choose. */

static int pulled(Board *board, size_t bytes) {
    size_t factor = board->one_way ? ONE_WAY_FACTOR : 1;
    return board->pull_from > TINY && bytes >= (size_t)board->pull_from * factor;
}

static size_t step(Board *board, int same) { return same ? CHUNK : board->cell_size; }

static void put_chunks(Board *board, int same, size_t done) {
    EACH_PEER (peer) {
        Span whole = board->sends[same ? board->rank : peer];
        Span piece = part(whole, done, step(board, same));
        copy(carrier(board, board->rank, peer, board->round + 1, same, whole.size), piece.data,
             piece.size);
        if (same) break;
    }
}

static int push_all(Board *board, int same, size_t longest, Span kept) {
    for (size_t done = 0;;) {
        EACH_PEER (peer) {
            Span whole = board->receives[peer], piece = part(whole, done, step(board, same));
            copy(piece.data, carrier(board, peer, board->rank, board->round, same, whole.size),
                 piece.size);
        }
        /* The own piece is copied in step, while the chunk just sent is still in the cache. */
        size_t next = done + step(board, same);
        Span piece = part(kept, done, next >= longest ? SIZE_MAX : step(board, same));
        if (piece.size) copy(piece.data, board->sends[board->rank].data + done, piece.size);
        if (next >= longest) return DONE;
        put_chunks(board, same, done = next);
        if (meet(board, 0) == FAILED) return FAILED;
    }
}

/* DISAGREED, on every rank, if the kernel refused any of them. */
static int pull_all(Board *board, int same, Span kept) {
    EACH_PEER (peer) {
        uint64_t address = (uintptr_t)board->sends[same ? board->rank : peer].data;
        copy(carrier(board, board->rank, peer, board->round + 1, 0, 8), &address, 8);
    }
    if (meet(board, 0) == FAILED) return FAILED;
    uint64_t refused = 0;
    EACH_PEER (peer) {
        uint64_t address;
        copy(&address, carrier(board, peer, board->rank, board->round, 0, 8), 8);
        int status = pull(board->seats[peer].pid, board->receives[peer], address);
        atomic_thread_fence(memory_order_seq_cst);
        if (status < 0 || atomic_load(&board->seats[peer].gave_up)) refused = board->rank + 1;
    }
    copy(kept.data, board->sends[board->rank].data, kept.size);
    return meet(board, refused);
}

int start_move(Board *board, uint64_t key, int same) {
    size_t longest = 0;
    EACH_PEER (peer) {
        size_t bytes = board->sends[same ? board->rank : peer].size;
        if (bytes > longest) longest = bytes;
    }
    if (!pulled(board, longest)) put_chunks(board, same, 0);
    slot(board, board->rank, board->round + 1)->longest = longest;
    return meet(board, key);
}

int finish_move(Board *board, int same) {
    size_t longest = 0;
    for (int rank = 0; rank < board->size; rank++) {
        size_t bytes = slot(board, rank, board->round)->longest;
        if (bytes > longest) longest = bytes;
    }
    if (longest >= WORTH_RELEASING) release_gil(&board->patience);
    Span kept = board->receives[board->rank];
    if (kept.data == board->sends[board->rank].data) kept.size = 0;
    if (!pulled(board, longest)) return push_all(board, same, longest, kept);
    int outcome = pull_all(board, same, kept);
    if (outcome != DISAGREED) return outcome;
    board->pull_from = 0;
    return start_move(board, 0, same) == FAILED ? FAILED : finish_move(board, same);
}
