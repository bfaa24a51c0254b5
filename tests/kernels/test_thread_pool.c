#include "tests/support/testing.h"

#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "kernels/cpu/thread_pool.h"

constexpr int MAX_TASKS = 100;
constexpr int64_t LONG_JOB_CYCLES = INT64_MAX;

static thread_pool *create_pool(int32_t thread_count) {
    error_msg err;
    thread_pool *pool = thread_pool_create(thread_count, &err);
    assert_ok(pool, &err);
    return pool;
}

static void count_run(void *context, int32_t index) {
    thread_pool_record_streams(context, 4096, 4);
    ((int32_t *)context)[index]++;
}

TEST(every_task_runs_once_before_the_job_ends) {
    uint64_t seed = 1;
    for (int32_t thread_count = 1; thread_count <= 9; thread_count += 2) {
        thread_pool *pool = create_pool(thread_count);
        for (int job = 0; job < 3000; job++) {
            int32_t run_count[MAX_TASKS] = {}, task_count = random_below(&seed, MAX_TASKS);
            thread_pool_run(pool, task_count, LONG_JOB_CYCLES, count_run, run_count);
            for (int32_t i = 0; i < MAX_TASKS; i++) assert_int_equal(run_count[i], i < task_count);
        }
        thread_pool_destroy(pool);
    }
}

/* A barrier: returns only after three threads have entered it. */
static void wait_at_barrier(void *context, int32_t) {
    atomic_int *arrived_count = context;
    for (atomic_fetch_add(arrived_count, 1); atomic_load(arrived_count) < 3;) sched_yield();
}

TEST(sleeping_threads_wake_for_job_and_for_shutdown) {
    alarm(60); /* A lost wake-up would hang. */
    thread_pool *pool = create_pool(3);
    for (useconds_t pause_us = 0; pause_us < 6000; pause_us += 200) {
        atomic_int arrived_count = 0;
        thread_pool_run(pool, 3, LONG_JOB_CYCLES, wait_at_barrier, &arrived_count);
        assert_int_equal(arrived_count, 3);
        usleep(pause_us);
    }
    thread_pool_destroy(pool);
    alarm(0);
}

static void record_thread_id(void *context, int32_t index) {
    usleep(100);
    ((pid_t *)context)[index] = gettid();
}

TEST(short_job_runs_on_calling_thread) {
    thread_pool *pool = create_pool(4);
    pid_t thread_ids[16];
    thread_pool_run(pool, 16, 100, record_thread_id, thread_ids);
    for (int i = 0; i < 16; i++) assert_int_equal(thread_ids[i], gettid());
    thread_pool_destroy(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once_before_the_job_ends),
        cmocka_unit_test(sleeping_threads_wake_for_job_and_for_shutdown),
        cmocka_unit_test(short_job_runs_on_calling_thread),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
