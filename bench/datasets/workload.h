/* workload.h: selects the prompts of each pass. A pass is one concurrency in one repeat, and every
 * engine receives the same prompts in it. */
#pragma once
#include "bench/serving/settings.h"

typedef struct {
    const sweep_settings *settings;
    /* Whether each pass uses different prompts, as required if a server's prefix cache cannot be
     * flushed. Otherwise all passes start at the first prompt. */
    bool is_unique_per_pass;
} workload;

/* These fill an empty vector, which the caller frees with prompts_free. */
void workload_get_pass_prompts(const workload *w, int32_t repeat, size_t concurrency_index,
                               prompt_vec *out);
/* Warm-up prompts occur in no pass, and differ for each `warmup_index`. */
void workload_get_warmup_prompts(const workload *w, uint32_t warmup_index, int32_t concurrency,
                                 prompt_vec *out);

typedef struct {
    int32_t max_token_count; /* of any conversation, including its output */
    int64_t reply_count;     /* over all passes */
    bool has_duplicates_in_pass, has_duplicates_across_passes;
} workload_summary;

/* Fails if the chat template rejects a prompt. */
bool workload_inspect(const workload *w, workload_summary *out, error_msg *err);
