#include "kernels/cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "base/mem.h"
#include "kernels/cpu/memory.h"

constexpr int MIN_PARALLEL_CYCLES = 16000;
/* An idle thread spins for SPIN_S, then calls sched_yield between polls, and sleeps after
 * SLEEP_AFTER_S. */
constexpr double SPIN_S = 30e-6;
constexpr double SLEEP_AFTER_S = 2e-3;
/* Fields that different threads write are two cache lines apart. */
constexpr int FALSE_SHARING_BYTES = 128;
constexpr int PREDICTOR_BITS = 12;
constexpr int MAX_PREFETCH_BYTES = 128 << 10;

typedef struct {
    uintptr_t first;
    size_t stride;
    int32_t n;
} stream_set;

/* Moving a cache line between cores can take 200 ns, and a job may take only 10 us. So the fields
 * needed to start a job share one line, and done_count has a line that only this worker writes. */
typedef struct {
    /* Unclaimed tasks: the first index in the low 32 bits, the end index in the high 32 bits. */
    alignas(FALSE_SHARING_BYTES) _Atomic uint64_t task_range;
    thread_pool_task *task; /* Read only after claiming a task, so it cannot change concurrently. */
    _Atomic(void *) context;
    atomic_bool is_stopping;

    alignas(FALSE_SHARING_BYTES) atomic_uint done_count; /* cumulative over all jobs */

    alignas(FALSE_SHARING_BYTES) thread_pool *owner;
    pthread_t thread;
    bool has_recorded_streams; /* in this job */
    stream_set *last_entry;    /* the entry of `successors` for the previous job's streams */
    stream_set prefetch_streams;
    int32_t prefetched_bytes;
    stream_set successors[1 << PREDICTOR_BITS]; /* indexed by the hash of the preceding streams */
} worker;

struct thread_pool {
    int32_t thread_count, started_count; /* both include the calling thread */
    worker *workers;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    atomic_int sleeping_count;
    char padding[FALSE_SHARING_BYTES];
    unsigned issued_count;
};

static thread_local worker *current_worker;

void thread_pool_record_streams(const void *first, size_t stride, int32_t n) {
    worker *self = current_worker;
    if (!self || self->has_recorded_streams) return;
    self->has_recorded_streams = true;
    if (self->last_entry) *self->last_entry = (stream_set){(uintptr_t)first, stride, n};
    self->last_entry =
        &self->successors[(uint64_t)(uintptr_t)first * 0x9e3779b97f4a7c15 >> (64 - PREDICTOR_BITS)];
    self->prefetch_streams = *self->last_entry;
    self->prefetched_bytes = 0;
}

static int32_t count_remaining_tasks(uint64_t task_range) {
    return (int32_t)(task_range >> 32) - (int32_t)(uint32_t)task_range;
}

/* Runs the tasks in source's range until it is empty, claiming half of the remainder at a time. */
static void drain_tasks(worker *self, worker *source) {
    unsigned done_count = 0;
    for (uint64_t task_range;
         count_remaining_tasks(task_range = atomic_load(&source->task_range)) > 0;) {
        char *context = atomic_load_explicit(&source->context, memory_order_relaxed);
        __builtin_prefetch(context);
        __builtin_prefetch(context + 64);
        uint64_t n = (uint64_t)CEIL_DIV(count_remaining_tasks(task_range), 2);
        if (!atomic_compare_exchange_weak(&source->task_range, &task_range,
                                          source == self ? task_range + n : task_range - (n << 32)))
            continue;
        context = atomic_load_explicit(&source->context, memory_order_relaxed);
        thread_pool_task *task = source->task;
        uint32_t first = source == self ? (uint32_t)task_range : (uint32_t)((task_range >> 32) - n);
        for (uint32_t i = 0; i < n; i++) task(context, (int32_t)(first + i));
        done_count += (unsigned)n;
    }
    if (!done_count) return;
    done_count += atomic_load_explicit(&self->done_count, memory_order_relaxed);
    atomic_store_explicit(&self->done_count, done_count, memory_order_release);
}

static void run_job(worker *self) {
    const thread_pool *pool = self->owner;
    current_worker = self;
    self->has_recorded_streams = false;
    for (int32_t i = 0, first = (int32_t)(self - pool->workers); i < pool->thread_count; i++) {
        drain_tasks(self, &pool->workers[(first + i) % pool->thread_count]);
    }
    current_worker = nullptr;
}

typedef struct {
    uint32_t poll_count;
    double start_s;
} backoff_state;

/* One backoff iteration: prefetches, pauses or yields. Returns false after SLEEP_AFTER_S of
 * waiting. */
static bool back_off(worker *self, backoff_state *t) {
    stream_set *s = &self->prefetch_streams;
    if (s->n && self->prefetched_bytes < MAX_PREFETCH_BYTES) {
        for (int line = 0; line < 4; line++, s->first += 64) {
            for (int32_t i = 0; i < s->n; i++, self->prefetched_bytes += 64)
                __builtin_prefetch((void *)(s->first + i * s->stride), 0, 2);
        }
        return true;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
    if (++t->poll_count % 64) return true;
    if (t->poll_count == 64) t->start_s = clock_get_seconds();
    double waited_s = clock_get_seconds() - t->start_s;
    if (waited_s > SPIN_S) sched_yield();
    return waited_s < SLEEP_AFTER_S;
}

static bool should_wake(worker *self) {
    return count_remaining_tasks(atomic_load(&self->task_range)) > 0 ||
           atomic_load(&self->is_stopping);
}

static void wait_for_job(worker *self) {
    thread_pool *pool = self->owner;
    for (backoff_state t = {}; !should_wake(self);) {
        if (back_off(self, &t)) continue;
        pthread_mutex_lock(&pool->mutex);
        atomic_fetch_add(&pool->sleeping_count, 1);
        if (!should_wake(self)) pthread_cond_wait(&pool->wake, &pool->mutex);
        pthread_mutex_unlock(&pool->mutex);
        t = (backoff_state){};
    }
}

static void wake_workers(thread_pool *pool) {
    atomic_thread_fence(memory_order_seq_cst);
    if (!atomic_load(&pool->sleeping_count)) return;
    pthread_mutex_lock(&pool->mutex);
    atomic_store(&pool->sleeping_count, 0);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

static void *run_worker(void *argument) {
    worker *self = argument;
    for (wait_for_job(self); !atomic_load(&self->is_stopping); wait_for_job(self)) run_job(self);
    return nullptr;
}

static unsigned count_done_tasks(const thread_pool *pool) {
    unsigned n = 0;
    for (int32_t i = 0; i < pool->thread_count; i++) n += atomic_load(&pool->workers[i].done_count);
    return n;
}

void thread_pool_run(thread_pool *pool, int32_t task_count, int64_t cycles, thread_pool_task *task,
                     void *context) {
    if (pool->thread_count == 1 || task_count < 2 || cycles < MIN_PARALLEL_CYCLES) {
        for (int32_t i = 0; i < task_count; i++) task(context, i);
        return;
    }
    for (uint64_t i = 0, n = (uint64_t)pool->thread_count, first = 0; i < n; i++) {
        uint64_t end = CEIL_DIV((i + 1) * (uint64_t)task_count, n);
        worker *w = &pool->workers[i];
        w->task = task;
        atomic_store_explicit(&w->context, context, memory_order_relaxed);
        atomic_store_explicit(&w->task_range, end << 32 | first, memory_order_release);
        first = end;
    }
    wake_workers(pool);
    run_job(pool->workers);
    pool->issued_count += (unsigned)task_count;
    for (backoff_state t = {}; count_done_tasks(pool) != pool->issued_count;)
        back_off(pool->workers, &t);
}

thread_pool *thread_pool_create(int32_t thread_count, error_msg *err) {
    worker *workers = cpu_map_memory((size_t)thread_count * sizeof *workers, err);
    if (!workers) return nullptr;
    thread_pool *pool = mem_alloc(1, sizeof *pool);
    pool->thread_count = thread_count;
    pool->workers = workers;
    workers[0].owner = pool;
    pthread_mutex_init(&pool->mutex, nullptr);
    pthread_cond_init(&pool->wake, nullptr);
    for (pool->started_count = 1; pool->started_count < thread_count; pool->started_count++) {
        worker *w = &pool->workers[pool->started_count];
        w->owner = pool;
        int error_code = pthread_create(&w->thread, nullptr, run_worker, w);
        if (!error_code) continue;
        error_format(err, "cannot start %d threads: %s", thread_count, strerror(error_code));
        thread_pool_destroy(pool);
        return nullptr;
    }
    return pool;
}

void thread_pool_destroy(thread_pool *pool) {
    if (!pool) return;
    for (int32_t i = 1; i < pool->started_count; i++)
        atomic_store(&pool->workers[i].is_stopping, true);
    wake_workers(pool);
    for (int32_t i = 1; i < pool->started_count; i++)
        pthread_join(pool->workers[i].thread, nullptr);
    pthread_mutex_destroy(&pool->mutex);
    pthread_cond_destroy(&pool->wake);
    cpu_unmap_memory(pool->workers, (size_t)pool->thread_count * sizeof *pool->workers);
    free(pool);
}

int32_t thread_pool_get_thread_count(const thread_pool *pool) {
    return pool->thread_count;
}
