/* An allocator for NumPy's arrays that keeps large freed buffers, since touching a fresh page costs
 * more than computing on it. With those in use, they never take over 1.25 times the most that was
 * in use at once. */
#include "driver.h"

#include <pthread.h>

enum { ALIGNMENT = 64, KEPT_FROM = 1 << 16, MOST_KEPT = 512 };

typedef struct { /* just before a buffer's data */
    void *start;
    size_t size;
} Header;

enum { PADDING = sizeof(Header) + ALIGNMENT };

static PyDataMemAllocator *usual;
static PyObject *capsule;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *kept[MOST_KEPT]; /* the oldest first */
static int count;
static size_t kept_bytes, used_bytes, most_used;

static Header *header_of(void *data) { return (Header *)data - 1; }

static void give_back(void *data) {
    usual->free(usual->ctx, header_of(data)->start, header_of(data)->size + PADDING);
}

static void *take(int index) {
    void *data = kept[index];
    memmove(kept + index, kept + index + 1, (size_t)(--count - index) * sizeof *kept);
    kept_bytes -= header_of(data)->size;
    return data;
}

/* Counts a buffer of this size as in use. Returns a kept one, if that is wanted and there is one.
 */
static void *claim(size_t size, bool wanted) {
    void *data = NULL;
    if (size < KEPT_FROM) return NULL;
    pthread_mutex_lock(&lock);
    for (int index = count - 1; wanted && index >= 0 && !data; index--)
        if (header_of(kept[index])->size == size) data = take(index);
    if ((used_bytes += size) > most_used) most_used = used_bytes;
    while (count && used_bytes + kept_bytes > most_used + most_used / 4) give_back(take(0));
    pthread_mutex_unlock(&lock);
    return data;
}

static void *allocate(size_t size, bool zeroed) {
    if (size > PY_SSIZE_T_MAX) return NULL;
    size_t most_before = most_used;
    void *data = claim(size, !zeroed); /* fresh pages are zero, and free until they are touched */
    if (data) return data;
    char *start = zeroed ? usual->calloc(usual->ctx, size + PADDING, 1)
                         : usual->malloc(usual->ctx, size + PADDING);
    if (!start) {
        pthread_mutex_lock(&lock);
        if (size >= KEPT_FROM) used_bytes -= size, most_used = most_before;
        pthread_mutex_unlock(&lock);
        return NULL;
    }
    data = (void *)((uintptr_t)(start + PADDING) & ~(uintptr_t)(ALIGNMENT - 1));
    *header_of(data) = (Header){start, size};
    return data;
}

static void *pool_malloc(void *Py_UNUSED(context), size_t size) { return allocate(size, false); }

static void *pool_calloc(void *Py_UNUSED(context), size_t items, size_t itemsize) {
    size_t size;
    return __builtin_mul_overflow(items, itemsize, &size) ? NULL : allocate(size, true);
}

static void pool_free(void *Py_UNUSED(context), void *data, size_t Py_UNUSED(guess)) {
    if (!data) return;
    size_t size = header_of(data)->size;
    if (size < KEPT_FROM) return give_back(data);
    pthread_mutex_lock(&lock);
    if (count == MOST_KEPT) give_back(take(0));
    kept[count++] = data;
    kept_bytes += size, used_bytes -= size;
    while (count && used_bytes + kept_bytes > most_used + most_used / 4) give_back(take(0));
    pthread_mutex_unlock(&lock);
}

static void *pool_realloc(void *context, void *data, size_t size) {
    void *moved = allocate(size, false);
    if (moved && data) {
        memcpy(moved, data, Py_MIN(size, header_of(data)->size));
        pool_free(context, data, 0);
    }
    return moved;
}

static PyDataMem_Handler handler = {
    "parallel_device", 1, {NULL, pool_malloc, pool_calloc, pool_realloc, pool_free}};

static void hold(void) { pthread_mutex_lock(&lock); }
static void release(void) { pthread_mutex_unlock(&lock); }

int pool_init(void) {
    PyDataMem_Handler *numpys = PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler");
    if (!numpys || !(capsule = PyCapsule_New(&handler, "mem_handler", NULL))) return -1;
    usual = &numpys->allocator;
    pthread_atfork(hold, release, release);
    return 0;
}

/* Returns what pool_leave takes. An allocator that the user has chosen stays. */
PyObject *pool_enter(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    PyObject *current = PyDataMem_GetHandler();
    if (current != PyDataMem_DefaultHandler) return current;
    Py_DECREF(current);
    return PyDataMem_SetHandler(capsule);
}

PyObject *pool_leave(PyObject *Py_UNUSED(module), PyObject *previous) {
    if (!PyCapsule_GetPointer(previous, "mem_handler")) return NULL;
    return PyDataMem_SetHandler(previous);
}

PyObject *pool_empty(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    pthread_mutex_lock(&lock);
    while (count) give_back(take(0));
    most_used = 0;
    pthread_mutex_unlock(&lock);
    Py_RETURN_NONE;
}
