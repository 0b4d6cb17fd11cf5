/* Each thread gets a run of neighbouring tasks, so that it streams through memory, and then steals from the far end
 * of the others' runs. There is no barrier: a job waits only for tasks that were begun, never for a thread that is
 * asleep or has lost its core. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

enum {
    MAX_THREADS = 256,
    SPIN_NS = 3000000, /* spans the pause between two steps, since a virtual core that halts is slow to wake */
    SPINS = 256,       /* between reads of the clock */
};

typedef struct {
    char *data;
    size_t bytes;
} Buffer;

typedef struct {
    _Alignas(64) _Atomic uint64_t run; /* the unclaimed tasks: next in the low half, end in the high half */
    _Alignas(64) atomic_bool asleep;
    pthread_mutex_t mutex;
    pthread_cond_t wakeup;
    Buffer scratch;
} Worker;

static Worker workers[MAX_THREADS]; /* worker 0 is the calling thread */
static int started;
static Buffer shared;
static _Alignas(64) atomic_int active;
static _Alignas(64) atomic_int unfinished;
static _Alignas(64) struct {
    atomic_uint serial;
    Task *task; /* this and `job` may be read only while holding a task, which keeps the job from ending */
    const void *job;
} current;

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void wake(Worker *worker) {
    if (!worker->asleep) return;
    pthread_mutex_lock(&worker->mutex);
    worker->asleep = 0;
    pthread_mutex_unlock(&worker->mutex);
    pthread_cond_signal(&worker->wakeup);
}

static int wait_is_over(int self, unsigned seen) {
    return self ? current.serial != seen && self < active : unfinished == 0;
}

/* Spin for a while, then sleep. A worker waits for a new job, and the caller for the end of this one. */
static void await(int self, unsigned seen) {
    int64_t deadline = 0;
    for (;;) {
        for (int spin = 0; spin < SPINS; spin++) {
            if (wait_is_over(self, seen)) return;
            __builtin_ia32_pause();
        }
        if (!deadline) deadline = now_ns() + SPIN_NS;
        else if (now_ns() > deadline) break;
        sched_yield(); /* this thread holds no task, so yielding delays no job */
    }
    Worker *worker = &workers[self];
    pthread_mutex_lock(&worker->mutex);
    for (worker->asleep = 1; !wait_is_over(self, seen); worker->asleep = 1)
        pthread_cond_wait(&worker->wakeup, &worker->mutex);
    worker->asleep = 0;
    pthread_mutex_unlock(&worker->mutex);
}

static int claim(Worker *worker, int own) {
    uint64_t run = worker->run;
    for (;;) {
        uint32_t next = (uint32_t)run, end = run >> 32;
        if (next >= end) return -1;
        if (atomic_compare_exchange_weak(&worker->run, &run, own ? run + 1 : run - (1ULL << 32)))
            return own ? next : end - 1;
    }
}

static void work(int self) {
    int done = 0, threads = active;
    for (int turn = 0; turn < threads; turn++)
        for (int index; (index = claim(&workers[(self + turn) % threads], turn == 0)) >= 0; done++)
            current.task(current.job, index, workers[self].scratch.data);
    if (done && atomic_fetch_sub(&unfinished, done) == done && self) wake(&workers[0]);
}

static void *serve(void *worker) {
    int self = (Worker *)worker - workers;
    for (unsigned seen = 0;;) {
        await(self, seen);
        seen = current.serial;
        work(self);
    }
    return NULL;
}

static int start(Worker *worker) {
    pthread_mutex_init(&worker->mutex, NULL);
    pthread_cond_init(&worker->wakeup, NULL);
    if (worker == workers) return 0;
    sigset_t all, before; /* signals are for Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int failed = pthread_create(&thread, NULL, serve, worker);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!failed) pthread_detach(thread);
    return failed;
}

void pool_resize(int threads) {
    while (started < threads && started < MAX_THREADS && !start(&workers[started])) started++;
    active = threads < started ? threads : started;
}

static char *grow(Buffer *buffer, size_t bytes) {
    if (buffer->bytes < bytes) {
        free(buffer->data);
        bytes = (bytes + bytes / 2 + 63) / 64 * 64;
        buffer->data = aligned_alloc(64, bytes);
        buffer->bytes = buffer->data ? bytes : 0;
    }
    return buffer->data;
}

char *pool_shared(size_t bytes) { return grow(&shared, bytes); }

int pool_reserve(size_t bytes) {
    /* Every started thread needs scratch: a worker that has not yet seen a resize may still take a task. */
    for (int worker = 0; worker < started; worker++)
        if (!grow(&workers[worker].scratch, bytes)) return -1;
    return 0;
}

void pool_run(Task *task, const void *job, int count) {
    uint64_t threads = active < count ? active : count;
    if (threads <= 1) {
        for (int index = 0; index < count; index++) task(job, index, workers[0].scratch.data);
        return;
    }
    current.task = task;
    current.job = job;
    unfinished = count;
    for (uint64_t worker = 0; worker < threads; worker++)
        workers[worker].run = worker * count / threads | (worker + 1) * count / threads << 32;
    current.serial++;
    for (uint64_t worker = 1; worker < threads; worker++) wake(&workers[worker]);
    work(0);
    await(0, 0);
}
