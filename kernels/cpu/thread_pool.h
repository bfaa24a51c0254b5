/* thread_pool.h: a work-stealing thread pool for short parallel-for jobs.
 *
 * Each thread starts on its own range of consecutive tasks, so it reads consecutive weights, then
 * steals from the end of the other threads' ranges. A job ends when its tasks are done, without a
 * barrier, so a descheduled thread delays it only while inside a task. One thread at a time calls
 * thread_pool_run, and it also executes tasks. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef struct thread_pool thread_pool;
typedef void thread_pool_task(void *context, int32_t index);

thread_pool *thread_pool_create(int32_t thread_count, error_msg *err);
void thread_pool_destroy(thread_pool *pool); /* Accepts nullptr. */
int32_t thread_pool_get_thread_count(const thread_pool *pool);

/* Runs task(context, i) for every i in [0, task_count), and waits. `cycles` estimates the whole
 * job's single-core cost; a job too short to parallelize runs on the calling thread. */
void thread_pool_run(thread_pool *pool, int32_t task_count, int64_t cycles, thread_pool_task *task,
                     void *context);

/* Prefetch hint, called from a task: it is about to read n sequential streams that start at
 * `first`, `stride` bytes apart. Every step runs its jobs in the same order, so an idle thread
 * prefetches the streams that followed these last time. */
void thread_pool_record_streams(const void *first, size_t stride, int32_t n);
