/* load.h: the closed-loop load generator. It runs on the calling thread, and blocks in poll between
 * chunks. */
#pragma once
#include "bench/datasets/prompts.h"
#include "bench/progress.h"
#include "bench/serving/http.h"
#include "bench/serving/stream.h"

typedef struct {
    int32_t max_new_tokens;
    double temperature, timeout_s;
    bool thinking, ignore_eos;
    bool uses_batches;    /* send `concurrency` prompts together, and wait for all of them */
    bool needs_token_ids; /* tokens may have no text, so use /generate if available */
} request_settings;

typedef struct {
    const endpoint *server;
    const model_text *text;
    request_settings settings;
    const prompt *prompts;
    int32_t prompt_count, concurrency;
    /* If nonzero, prompt i generates at most ramp_start_tokens + i tokens, so that a warm-up covers
     * every batch size. */
    int32_t ramp_start_tokens;
    progress *progress; /* advanced per reply, unless ramp_start_tokens is set */
} load;

typedef struct {
    VEC(timed_reply) replies; /* [prompt][turn] */
    double wall_s, client_cpu_s;
    bool is_counted_locally; /* the server sent no token counts, so the client tokenized the text */
} load_result;

/* Stops at the first failed request, or at an interrupt. The caller frees *out, also on failure. */
bool load_run(const load *l, load_result *out, error_msg *err);
void load_result_free(load_result *r);
