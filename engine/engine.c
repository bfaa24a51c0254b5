#include "engine/engine.h"

#include <pthread.h>
#include <utlist.h>

#include "base/clock.h"
#include "engine/distributed/executor.h"

/* Commands from other threads that the engine thread has not processed yet. */
typedef struct {
    sequence *submitted;
    int32_t submitted_count;
    VEC(uint64_t) cancelled;
    bool should_flush_cache, should_stop;
} input_queue;

struct engine {
    executor *executor;
    scheduler *scheduler; /* Only `thread` uses this field and the one above. */
    const engine_info *info;
    pthread_t thread;

    pthread_mutex_t lock; /* guards the fields below */
    pthread_cond_t input_available;
    input_queue input_queue;
    uint64_t last_id;
    engine_stats stats; /* excludes sequences that are still in input_queue */
    bool has_failed;
    error_msg failure;
};

/* Passes the queued commands to the scheduler. If should_block, first waits for a submission or a
 * stop. Returns false if the thread should stop. */
static bool process_input_queue(engine *e, bool should_block) {
    input_queue *queue = &e->input_queue;
    pthread_mutex_lock(&e->lock);
    while (should_block && !queue->submitted && !queue->should_stop)
        pthread_cond_wait(&e->input_available, &e->lock);
    if (queue->should_flush_cache) scheduler_flush_cache(e->scheduler);
    sequence *seq, *next;
    DL_FOREACH_SAFE (queue->submitted, seq, next) scheduler_add_sequence(e->scheduler, seq);
    for (size_t i = 0; i < queue->cancelled.n; i++)
        scheduler_cancel_sequence(e->scheduler, queue->cancelled.items[i]);
    queue->submitted = nullptr;
    queue->submitted_count = 0;
    queue->cancelled.n = 0;
    queue->should_flush_cache = false;
    e->stats = scheduler_get_stats(e->scheduler);
    bool should_continue = !queue->should_stop;
    pthread_mutex_unlock(&e->lock);
    return should_continue;
}

/* Calls on_finish for the finished sequences, and returns whether any sequence remains. It updates
 * the stats first, so that a client that has its response never sees it counted as running. */
static bool report_finished(engine *e) {
    engine_stats stats = scheduler_get_stats(e->scheduler);
    pthread_mutex_lock(&e->lock);
    e->stats = stats;
    pthread_mutex_unlock(&e->lock);
    for (sequence *seq; (seq = scheduler_pop_finished(e->scheduler));) {
        seq->callbacks.on_finish(seq->callbacks.context, &seq->summary);
        sequence_destroy(seq);
    }
    return stats.running_count || stats.waiting_count;
}

/* Submits a batch if one can be built, and otherwise completes the oldest batch in flight. */
static bool run_step(engine *e, double *host_s, double *host_start_s, error_msg *err) {
    const batch_header *next = scheduler_build_batch(e->scheduler);
    if (!next && !scheduler_get_in_flight_count(e->scheduler)) return true;
    step_result *result = scheduler_get_result_buffer(e->scheduler);
    *host_s += clock_get_seconds() - *host_start_s;
    if (!(next ? executor_submit(e->executor, next, result, err)
               : executor_collect(e->executor, result, err))) {
        return false;
    }
    *host_start_s = clock_get_seconds();
    if (next) return true;
    scheduler_complete_batch(e->scheduler, *host_s);
    *host_s = 0;
    return true;
}

static void *run_engine_loop(void *context) {
    engine *e = context;
    double host_s = 0, host_start_s = 0;
    error_msg err;
    bool has_work = false, is_healthy = true;
    while (is_healthy && process_input_queue(e, !has_work)) {
        if (!has_work) host_start_s = clock_get_seconds();
        is_healthy = run_step(e, &host_s, &host_start_s, &err);
        has_work = report_finished(e);
    }
    if (!is_healthy) {
        pthread_mutex_lock(&e->lock);
        e->has_failed = true;
        e->failure = err;
        pthread_mutex_unlock(&e->lock);
        process_input_queue(e, false);
    }
    scheduler_finish_all(e->scheduler, is_healthy ? FINISH_CANCELLED : FINISH_FAILED,
                         is_healthy ? nullptr : e->failure.text);
    report_finished(e);
    return nullptr;
}

static void free_engine(engine *e) {
    scheduler_destroy(e->scheduler);
    executor_destroy(e->executor);
    vec_free(&e->input_queue.cancelled);
    free(e);
}

engine *engine_create(const engine_config *options, error_msg *err) {
    engine *e = mem_alloc(1, sizeof *e);
    *e = (engine){.lock = PTHREAD_MUTEX_INITIALIZER, .input_available = PTHREAD_COND_INITIALIZER};
    e->executor = executor_create(options, err);
    if (e->executor) {
        const memory_plan *memory = executor_get_memory_plan(e->executor);
        e->info = &memory->info;
        e->scheduler = scheduler_create(&memory->scheduler);
        int status = pthread_create(&e->thread, nullptr, run_engine_loop, e);
        if (!status) return e;
        error_format(err, "cannot start the engine thread: %s", strerror(status));
    }
    free_engine(e);
    return nullptr;
}

void engine_destroy(engine *e) {
    if (!e) return;
    pthread_mutex_lock(&e->lock);
    e->input_queue.should_stop = true;
    pthread_cond_signal(&e->input_available);
    pthread_mutex_unlock(&e->lock);
    pthread_join(e->thread, nullptr);
    free_engine(e);
}

const engine_info *engine_get_info(const engine *e) {
    return e->info;
}

static bool check_token_id(const engine_info *info, const char *field, int32_t token,
                           error_msg *err) {
    return (token >= 0 && token < info->vocab_size) ||
           error_set(err, "%s: token id %d is outside the vocabulary of %d", field, token,
                     info->vocab_size);
}

static submit_status validate_request(const engine_info *info, const generation_request *request,
                                      error_msg *err) {
    bool ok = request->prompt_token_count > 0 || error_set(err, "the prompt is empty");
    for (int32_t i = 0; ok && i < request->prompt_token_count; i++)
        ok = check_token_id(info, "prompt", request->prompt[i], err);
    for (int32_t i = 0; ok && i < request->stop_id_count; i++) {
        ok = check_token_id(info, "stop_token_ids", request->stop_ids[i], err);
    }
    for (int32_t i = 0; ok && i < request->bias_count; i++) {
        ok = check_token_id(info, "logit_bias", request->biases[i].token, err);
    }
    if (!ok) return SUBMIT_INVALID;
    if (request->max_tokens <= info->max_seq_len - request->prompt_token_count) return SUBMIT_OK;
    error_format(err,
                 "this model's maximum context length is %d tokens, and the request needs %lld: %d "
                 "in the prompt and %d for the output",
                 info->max_seq_len, (long long)request->prompt_token_count + request->max_tokens,
                 request->prompt_token_count, request->max_tokens);
    return SUBMIT_TOO_LONG;
}

static submit_status enqueue_sequences(engine *e, sequence *sequences, int32_t count, uint64_t *ids,
                                       error_msg *err) {
    if (e->has_failed) *err = e->failure;
    if (e->has_failed || !executor_is_healthy(e->executor, err)) return SUBMIT_ENGINE_FAILED;
    if (e->stats.waiting_count + e->input_queue.submitted_count + count > ENGINE_MAX_WAITING) {
        error_format(err, "the queue is full: at most %d sequences may wait", ENGINE_MAX_WAITING);
        return SUBMIT_BUSY;
    }
    sequence *seq;
    DL_FOREACH (sequences, seq) *ids++ = seq->id = ++e->last_id;
    DL_CONCAT(e->input_queue.submitted, sequences);
    e->input_queue.submitted_count += count;
    pthread_cond_signal(&e->input_available);
    return SUBMIT_OK;
}

submit_status engine_submit(engine *e, const generation_request *requests, int32_t count,
                            uint64_t *ids, error_msg *err) {
    submit_status status = SUBMIT_OK;
    sequence *sequences = nullptr, *seq, *next;
    for (int32_t i = 0;
         i < count && (status = validate_request(e->info, &requests[i], err)) == SUBMIT_OK; i++) {
        seq = sequence_create(&requests[i], 0);
        DL_APPEND(sequences, seq);
    }
    if (status == SUBMIT_OK) {
        pthread_mutex_lock(&e->lock);
        status = enqueue_sequences(e, sequences, count, ids, err);
        pthread_mutex_unlock(&e->lock);
    }
    if (status != SUBMIT_OK) {
        DL_FOREACH_SAFE (sequences, seq, next) sequence_destroy(seq);
    }
    return status;
}

void engine_cancel(engine *e, uint64_t id) {
    pthread_mutex_lock(&e->lock);
    if (!e->has_failed) vec_push(&e->input_queue.cancelled, id);
    pthread_mutex_unlock(&e->lock);
}

bool engine_flush_cache(engine *e) {
    pthread_mutex_lock(&e->lock);
    /* The engine thread flushes the cache before it adds any later submission. */
    bool is_idle = !e->stats.running_count && !e->stats.waiting_count && !e->input_queue.submitted;
    e->input_queue.should_flush_cache |= is_idle;
    pthread_mutex_unlock(&e->lock);
    return is_idle;
}

bool engine_is_healthy(engine *e, error_msg *err) {
    pthread_mutex_lock(&e->lock);
    bool has_failed = e->has_failed;
    if (has_failed) *err = e->failure;
    pthread_mutex_unlock(&e->lock);
    return !has_failed && executor_is_healthy(e->executor, err);
}

engine_stats engine_get_stats(engine *e) {
    pthread_mutex_lock(&e->lock);
    engine_stats stats = e->stats;
    stats.waiting_count += e->input_queue.submitted_count;
    pthread_mutex_unlock(&e->lock);
    return stats;
}
