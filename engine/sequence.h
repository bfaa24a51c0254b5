/* sequence.h: the state of one generation_request from submission until it finishes. */
#pragma once
#include "base/hash_table.h"
#include "engine/cache/kv_pool.h"
#include "engine/generation_request.h"
#include "engine/speculative/policy.h"

/* The recurrent state of a running sequence in a hybrid model. */
typedef struct {
    int32_t slot;
    /* as in batch_state; a checkpoint stays referenced until a batch reads it */
    int32_t source_slot;
    uint64_t accepted_row_mask;  /* accepted tree rows not yet applied to the state in `slot` */
    int32_t checkpoint_position; /* token count at its latest checkpoint */
    /* where it diverges from a cached prefix that has no checkpoint there, or 0 */
    int32_t branch_position;
    prefix_id decode_checkpoint; /* its latest checkpoint within the output, or 0 */
} sequence_recurrent_state;

typedef struct sequence {
    uint64_t id;
    UT_hash_handle hh;            /* for request_queues.by_id */
    struct sequence *prev, *next; /* in one queue at a time */

    generation_callbacks callbacks;
    int32_t prompt_token_count, max_tokens;
    int_vec stop_ids;
    sampling_params sampler;
    VEC(logit_bias_entry) bias_entries;
    int_vec tokens; /* prompt, then output */
    /* index of the next prompt token whose logprob is needed; prompt_token_count if none is */
    int32_t prompt_logprob_index;

    /* Valid while it is running: */
    bool is_running;
    int_vec page_table;
    /* Tokens whose KV is computed or scheduled. Never includes the last emitted token. */
    int32_t computed_token_count;
    int32_t cached_page_count; /* leading pages already added to the prefix cache */
    prefix_id prefix;          /* identifies the tokens of those pages */
    int32_t in_flight_count;   /* in-flight batches that contain this sequence */
    sequence_draft_state *draft_state;
    sequence_recurrent_state recurrent;

    double arrival_time_s;
    bool has_started, is_finished; /* Once is_finished is set, summary.reason is final. */
    generation_summary summary;
} sequence;

sequence *sequence_create(const generation_request *request, uint64_t id);
void sequence_destroy(sequence *seq);

static inline int32_t sequence_get_remaining_token_count(const sequence *seq) {
    return seq->max_tokens - seq->summary.output_token_count;
}

/* Does nothing if it has already finished. `error` must outlive the sequence. */
void sequence_finish(sequence *seq, finish_reason reason, const char *error);
/* These pass the next prompt logprob, or the next output token, to the callbacks. Either may finish
 * the sequence. */
void sequence_emit_prompt_logprob(sequence *seq, const sample_output *output);
void sequence_emit_token(sequence *seq, const sample_output *output);
