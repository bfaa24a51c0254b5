/* config.h: the engine's options. A zero selects the default. */
#pragma once

#include "base/mem.h"

typedef enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA } device_choice;
typedef enum { SPECULATE_AUTO, SPECULATE_CHAIN, SPECULATE_TREE, SPECULATE_OFF } speculate_mode;
typedef enum { QUANTIZE_NONE, QUANTIZE_Q8, QUANTIZE_Q4, QUANTIZE_FP8 } quantize_choice;

typedef struct {
    const char *model_path, *draft_path; /* local paths; draft_path may be nullptr */
    bool random_weights;
    int32_t quantize; /* quantize_choice */
    int32_t kv_8bit;  /* nonzero for an INT8 KV cache */

    int32_t device; /* device_choice */
    int32_t thread_count;
    bool no_cuda_graphs;

    int32_t stage_count;
    int_vec stage_layers;    /* layer count of each pipeline stage */
    int32_t first_gpu;       /* Stages on one host use consecutive GPUs from this index. */
    int32_t workers_per_gpu; /* engine processes that share each device's memory */
    double watchdog_s;       /* timeout for one step of a stage */

    int32_t speculate; /* speculate_mode */
    int32_t tree_nodes;
    /* SPECULATE_AUTO drafts at every step and verifies at least one draft block */
    bool always_draft;

    int32_t max_seq_len, max_running, max_batch_tokens, page_size;
    int32_t max_total_tokens;
    int64_t kv_bytes;
    double mem_fraction;
    bool no_prefix_cache;
} engine_config;

/* The value of an integer option, where 0 selects default_value. */
static inline int32_t get_or_default(int32_t value, int32_t default_value) {
    return value ? value : default_value;
}

static inline int32_t engine_config_get_stage_count(const engine_config *options) {
    return get_or_default(options->stage_count,
                          get_or_default((int32_t)options->stage_layers.n, 1));
}
