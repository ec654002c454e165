/* How a call waits: it spins, then yields with the GIL released, then sleeps ever longer. */
#include "native.h"

#include <sched.h>
#include <time.h>

#define SPINS 512        /* about 10 us */
#define YIELD_NS 3000000 /* ranks in step are seldom further apart; a sleep costs 60 us */
#define BUSY_NS 250000000
#define LONGEST_SLEEP_NS 5000000
#define TICK_NS 300000

int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

void release_gil(Backoff *backoff) {
    if (!backoff->saved) backoff->saved = PyEval_SaveThread();
}

void hold_gil(Backoff *backoff) {
    if (backoff->saved) PyEval_RestoreThread(backoff->saved);
    backoff->saved = NULL;
}

void back_off(Backoff *backoff) {
    if (!backoff->oversubscribed && backoff->spins < SPINS) {
        backoff->spins++;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
        return;
    }
    release_gil(backoff);
    if (!backoff->began) backoff->began = backoff->ticked = now();
    if (backoff->waited < (backoff->busy ? BUSY_NS : YIELD_NS)) {
        sched_yield();
    } else {
        /* Oversubscribed waiters must leave the cores to those they wait for. */
        struct timespec nap = {
            0, (long)(backoff->oversubscribed ? LEAST(backoff->waited / 8, 10 * LONGEST_SLEEP_NS)
                                              : LEAST(backoff->waited / 32, LONGEST_SLEEP_NS))};
        nanosleep(&nap, NULL);
    }
    backoff->waited = now() - backoff->began;
}

/* Now and then, run signal handlers and `tick`, which raises if the wait is hopeless. */
int tick_if_due(Backoff *backoff, PyObject *tick) {
    /* An oversubscribed rank waits for its turn on a core; ticking then would only lengthen the
     * queue. */
    int64_t interval = backoff->oversubscribed || backoff->busy ? YIELD_NS : TICK_NS;
    if (!backoff->began || backoff->began + backoff->waited - backoff->ticked < interval) return 0;
    return tick_now(backoff, tick);
}

int tick_now(Backoff *backoff, PyObject *tick) {
    hold_gil(backoff);
    if (PyErr_CheckSignals() < 0) return -1;
    PyObject *result = PyObject_CallNoArgs(tick);
    if (!result) return -1;
    Py_DECREF(result);
    release_gil(backoff);
    backoff->ticked = now();
    return 0;
}
