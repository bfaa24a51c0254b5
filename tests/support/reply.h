/* reply.h: a generation_callbacks that records all output, for engine tests. */
#pragma once
#include "engine/scheduler.h"

typedef struct {
    int_vec tokens;
    VEC(sample_output) scores; /* prompt logprobs, then output; unused entries are zero */
    generation_summary summary;
    bool is_finished;
    int32_t stop_after; /* if not 0, on_token returns false at this many tokens */
    /* if not 0, a token mask forbids a third of the vocabulary after each token */
    int32_t vocab_size;
} reply;

/* A greedy request, with all other sampling options disabled, that records into `out`. */
generation_request reply_make_request(reply *out, const int32_t *prompt, int32_t prompt_token_count,
                                      int32_t max_tokens);
void reply_free(reply *r);

/* Calls on_finish for each finished sequence, and destroys it. */
void reply_collect_finished(scheduler *s);
