/* settings.h: the configuration of a sweep. All pointers are borrowed. */
#pragma once
#include "bench/serving/load.h"
#include "bench/serving/peer.h"

typedef struct {
    /* gallop */
    const char *const *engine_arguments; /* for `gallop serve` */
    size_t engine_argument_count;
    bool target_only, speculative; /* the modes to measure */
    bool random_weights;
    bool is_demo_drafting_forced;     /* --speculative-algorithm DFLASH was added by default */
    int32_t max_seq_len, max_running; /* from the command line, or 0 */
    int32_t thread_count;             /* per stage, from the command line, or 0 */
    int32_t first_gpu;
    bool kv_is_capped;     /* a command-line option limits the KV cache size */
    int32_t model_context; /* the model's maximum context length, or 0 */

    const peer *peers;
    size_t peer_count;
    const char *llama_server, *gguf, *gguf_draft;

    int_vec concurrencies, stage_counts;
    int32_t repeat_count;
    int32_t prompt_count; /* per case; 0 derives it from the concurrency */
    request_settings request;

    const model_text *text;
    const prompt_vec *prompts; /* nullptr for random prompts */
    int32_t input_len;         /* of random prompts */
} sweep_settings;
