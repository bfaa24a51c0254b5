/* attention.h: launch arguments for paged attention and KV cache copies. */
#pragma once
#include "kernels/cuda/launch.h"

C_LINKAGE_BEGIN

/* Applies the batch's KV copies to an array [plane_count][slot_count][slot_bytes]. */
typedef struct {
    const batch_header *device_batch;
    void *values;
    int32_t plane_count, slot_count, slot_bytes;
} cuda_kv_copy_args;
void cuda_launch_kv_copy(cuda_stream *stream, const cuda_kv_copy_args *args);

typedef struct {
    const batch_header *device_batch;
    int32_t pass;
    cuda_range rows, sequences;
    int32_t max_sequence_rows, max_kv_chunks;
    bool is_batch_invariant; /* the summation order depends only on position; implies is_causal */
    int32_t window;
    bool is_causal;
    float scale_log2; /* the softmax scale times log2(e) */
    cuda_kv_layer kv;
    int32_t head_count, stride;
    const uint16_t *query;
    uint16_t *attention_output;
    float *partial_outputs, *softmax_stats;
    int32_t partial_capacity; /* (row, KV split) pairs that those two buffers hold */
} attention_params;
void cuda_launch_attention(cuda_stream *stream, const attention_params *attention);

C_LINKAGE_END
