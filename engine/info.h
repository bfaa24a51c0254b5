/* info.h: the engine's compile-time limits, and the sizes that are fixed when a model loads. */
#pragma once
#include <stddef.h>
#include <stdint.h>

constexpr int ENGINE_MAX_STAGES = 128;
constexpr int ENGINE_MAX_WAITING = 8192;

typedef struct {
    int32_t first_layer, end_layer;
    size_t weights_bytes, draft_bytes, kv_bytes, overhead_bytes;
    size_t state_bytes; /* the part of overhead_bytes that is recurrent state */
} stage_memory;

static inline size_t stage_memory_get_total_bytes(const stage_memory *s) {
    return s->weights_bytes + s->draft_bytes + s->kv_bytes + s->overhead_bytes;
}

/* Constant after loading. */
typedef struct {
    const char *architecture, *model_type; /* as in config.json */
    const char *device;                    /* "cpu" or "cuda" */
    const char *device_name;
    const char *speculation; /* "off", "auto", "chain" or "tree" */
    bool has_draft, random_weights;
    int32_t vocab_size;
    int32_t max_seq_len; /* prompt and output together */
    int32_t max_total_tokens, max_running, max_batch_tokens, page_size, thread_count;
    size_t step_weight_bytes; /* weight bytes that one target forward pass reads */
    size_t kv_bytes_per_token;
    int32_t stage_count;
    stage_memory stages[ENGINE_MAX_STAGES];
} engine_info;
