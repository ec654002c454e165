/* The threads that share a loop with its caller. They are started when first needed, take no
 * signal, and are ended before a fork.
 *
 * Each member has a range of the parts, so that it meets the same elements in one loop after
 * another, and then helps with the others' ranges. The caller never waits for a member that hasn't
 * joined, so a core that is busy with something else costs nothing. */
#include "driver.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

/* An idle member looks for work for this long before it sleeps: waking takes 50 microseconds. */
static const double SPIN_SECONDS = 3e-4;

static struct {
    _Alignas(LINE) _Atomic npy_intp next;
    npy_intp end;
} ranges[MOST_THREADS];

static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER, bed = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t alarm_bell = PTHREAD_COND_INITIALIZER;
static pthread_t threads[MOST_THREADS];
static long task_ids[MOST_THREADS];
static int started = 1; /* the caller is member 0 */
static atomic_uint round_number;
static atomic_int joined, sleeping;
static atomic_bool is_open, is_ending;
static struct {
    int members;
    Work work;
    void *context;
} job;

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int start_thread(pthread_t *thread, void *(*body)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV), sigdelset(&all, SIGBUS); /* a truncated memmap is reported as usual */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failed = pthread_create(thread, NULL, body, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failed;
}

static inline void relax(unsigned turn) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
    if (turn % 32 == 31) sched_yield();
}

static void take_parts(int member) {
    for (int i = 0; i < job.members; i++) {
        int owner = (member + i) % job.members;
        for (npy_intp part; (part = ranges[owner].next++) < ranges[owner].end;)
            job.work(job.context, member, part);
    }
}

static unsigned await_round(unsigned seen) {
    double until = seconds_now() + SPIN_SECONDS;
    for (unsigned turn = 0; round_number == seen && (turn % 32 || seconds_now() < until); turn++)
        relax(turn);
    if (round_number == seen) {
        pthread_mutex_lock(&bed);
        for (sleeping++; round_number == seen;) pthread_cond_wait(&alarm_bell, &bed);
        sleeping--;
        pthread_mutex_unlock(&bed);
    }
    return round_number;
}

static void *serve(void *argument) {
    int member = (int)(intptr_t)argument;
    task_ids[member] = syscall(SYS_gettid);
    for (unsigned seen = round_number; !is_ending; seen = await_round(seen)) {
        joined++;
        if (is_open && member < job.members) take_parts(member);
        joined--;
    }
    return NULL;
}

static void begin_round(void) {
    round_number++;
    if (sleeping) {
        pthread_mutex_lock(&bed);
        pthread_cond_broadcast(&alarm_bell);
        pthread_mutex_unlock(&bed);
    }
}

/* If another thread has the team, the caller does all the work. */
void team_run(int members, npy_intp parts, Work work, void *context) {
    if (members == 1 || pthread_mutex_trylock(&in_use)) {
        for (npy_intp part = 0; part < parts; part++) work(context, 0, part);
        return;
    }
    while (started < members && !start_thread(threads + started, serve, (void *)(intptr_t)started))
        started++;
    job.members = members, job.work = work, job.context = context;
    for (int member = 0; member < members; member++) {
        ranges[member].next = parts * member / members;
        ranges[member].end = parts * (member + 1) / members;
    }
    is_open = true;
    begin_round();
    take_parts(0);
    is_open = false;
    for (unsigned turn = 0; joined; turn++) relax(turn);
    pthread_mutex_unlock(&in_use);
}

/* Python warns of a fork in a process with threads, so an idle team is ended. A busy one is left
 * alone, since its work may need the GIL. */
static void before_fork(void) {
    if (pthread_mutex_trylock(&in_use)) return;
    is_ending = true;
    begin_round();
    while (started > 1) {
        pthread_join(threads[--started], NULL);
        /* The kernel counts a thread for a moment longer. */
        while (!syscall(SYS_tgkill, getpid(), task_ids[started], 0)) sched_yield();
    }
    is_ending = false;
    pthread_mutex_unlock(&in_use);
}

static void in_child(void) {
    in_use = bed = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    alarm_bell = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    started = 1;
    joined = sleeping = 0;
    is_open = is_ending = false;
}

void team_init(void) { pthread_atfork(before_fork, NULL, in_child); }
