/* generation_request.h: the input for one sequence, and the callbacks that receive its output. */
#pragma once

#include "kernels/batch/batch.h"
#include "text/grammar/token_mask.h"

constexpr int GENERATION_MAX_TOP_LOGPROBS = BATCH_MAX_TOP_LOGPROBS;

typedef struct {
    int32_t token;
    float bias;
} token_bias;

typedef struct {
    int32_t token;
    bool is_prompt; /* a prompt token with its logprob, not an output token */
    bool is_stop;   /* the token is in stop_ids, so it is the last */
    float logprob;  /* if top_logprob_count >= 0 */
    const token_logprob *top;
    int32_t top_logprob_count;
} generation_token;

typedef enum {
    FINISH_STOP_TOKEN,
    FINISH_LENGTH,
    FINISH_STOPPED, /* on_token returned false */
    FINISH_CANCELLED,
    FINISH_FAILED,
} finish_reason;

typedef struct {
    finish_reason reason;
    const char *error; /* FINISH_FAILED: the cause */
    int32_t output_token_count;
    int32_t cached_token_count; /* prompt tokens found in the prefix cache */
    int32_t round_count;        /* decode steps if speculation is enabled; otherwise 0 */
    int32_t proposed_count, accepted_count; /* draft tokens */
    double queued_s;                        /* time from submission to admission */
} generation_summary;

/* The callbacks run on the engine thread and block it, so they must be fast and must not wait for a
 * client. The only engine function that they may call is engine_cancel. Pointer arguments are valid
 * only during the call. */
typedef struct {
    void *context;
    /* Called for each token in order, prompt logprobs first. Returning false finishes the sequence
     * after this token. */
    bool (*on_token)(void *context, const generation_token *token);
    /* Called after the tokens of one step, unless the sequence has finished. May be nullptr. */
    void (*on_step)(void *context, const generation_summary *summary);
    /* Called exactly once, last, after the sequence has released its pages and state. */
    void (*on_finish)(void *context, const generation_summary *summary);
    /* For constrained decoding; may be nullptr. Writes the tokens that are allowed after the output
     * so far plus draft_path, a path from the root of the next draft tree. `mask` has vocab_size
     * bits, and token t is bit t % 32 of mask[t / 32]. A node's parent is queried before the
     * node. */
    mask_status (*fill_token_mask)(void *context, const int32_t *draft_path,
                                   int32_t draft_path_length, uint32_t *mask);
} generation_callbacks;

/* The engine copies the arrays. The caller validates all ranges except those that submit_status
 * lists. */
typedef struct {
    const int32_t *prompt;
    int32_t prompt_token_count;
    int32_t max_tokens; /* may be 0 */
    int32_t min_tokens; /* stop_ids are masked until this many tokens have been emitted */
    int32_t stop_id_count;
    const int32_t *stop_ids; /* must include the EOS ids: the engine adds none */

    uint64_t seed;
    int32_t choice;    /* index among an API request's n choices; mixed into the seed */
    float temperature; /* 0 is greedy */
    float top_p, min_p;
    int32_t top_k; /* 0 disables it */
    float frequency_penalty, presence_penalty;
    float repetition_penalty; /* applies to prompt and output tokens; 1 disables it */
    const token_bias *biases;
    int32_t bias_count;

    int32_t top_logprob_count; /* -1: no logprobs; at most GENERATION_MAX_TOP_LOGPROBS */
    /* >= 1: return logprobs of the prompt tokens from this index; 0: none */
    int32_t prompt_logprobs_start;

    generation_callbacks callbacks;
} generation_request;
