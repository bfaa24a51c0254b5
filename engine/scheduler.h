/* scheduler.h: continuous batching with chunked prefill, prefix caching and preemption.
 *
 * Each step schedules decodes first, then running prefills, then admits waiting sequences in
 * first-come, first-served order. The scheduler needs no model or device. Not thread-safe.
 *
 * A row is one token of a ragged batch. A decode verifies a draft tree whose root is the last
 * emitted token. A draft block is the draft model's input rows for one sequence, from which it
 * computes the proposal (a tree of draft tokens) for the next step.
 *
 * Every pipeline stage must execute batches in the order in which they were built. This allows two
 * things. A page can be shared as soon as the batch that fills it has been built. A page can be
 * reallocated while KV copies into it are pending, because the next batch performs them first. */
#pragma once
#include "engine/sequence.h"
#include "engine/stats.h"

typedef struct {
    int32_t page_count, page_size;
    /* recurrent state slots: 0, or max_running plus extra slots for checkpoints */
    int32_t state_count;
    int32_t max_running;
    int32_t max_batch_tokens; /* token budget: target model rows per batch */
    int32_t max_in_flight;    /* batches in flight: one per pipeline stage */
    int32_t fixed_cost_rows;  /* a prefill pass's fixed cost, expressed in rows */
    int32_t vocab_size;
    int32_t mask_token; /* the placeholder token that fills a draft block */
    bool prefix_cache;
    speculation_config speculation;
} scheduler_config;

/* Upper bounds for any batch that a scheduler with this config builds. */
int32_t scheduler_get_max_sequences(const scheduler_config *config);
int32_t scheduler_get_max_batch_bytes(const scheduler_config *config, int32_t max_seq_len);

typedef struct scheduler scheduler;

scheduler *scheduler_create(const scheduler_config *config);
void scheduler_destroy(scheduler *s); /* Requires empty queues. Accepts nullptr. */

/* Takes ownership of `seq`. Its prompt plus max_tokens must fit in the KV cache. */
void scheduler_add_sequence(scheduler *s, sequence *seq);
void scheduler_cancel_sequence(scheduler *s, uint64_t id);
/* Finishes every sequence and discards the batches in flight. */
void scheduler_finish_all(scheduler *s, finish_reason reason, const char *error);
void scheduler_flush_cache(scheduler *s); /* Requires empty queues. */

/* The next batch, valid until scheduler_complete_batch has processed it. nullptr if nothing can be
 * scheduled until a batch in flight completes. */
const batch_header *scheduler_build_batch(scheduler *s);
int32_t scheduler_get_in_flight_count(const scheduler *s);
/* The buffer that receives the result of the oldest batch in flight. */
step_result *scheduler_get_result_buffer(scheduler *s);
/* Processes that result, and calls the on_token and on_step callbacks. host_s is the step's host
 * overhead in seconds. */
void scheduler_complete_batch(scheduler *s, double host_s);

/* A finished sequence whose pages have been released, or nullptr. The caller calls its on_finish
 * and destroys it. */
sequence *scheduler_pop_finished(scheduler *s);
engine_stats scheduler_get_stats(const scheduler *s);
