/* launch.h: the types that all kernel launches share. Each operation's directory has a header with
 * its own arguments.
 *
 * All pointers in launch arguments are device pointers. Grids are sized from upper bounds, and
 * kernels read the actual counts from the device copy of the batch, so one CUDA graph serves many
 * steps. */
#pragma once
#include <cuda_runtime_api.h>

#include "kernels/cuda/layout.h"

C_LINKAGE_BEGIN

/* A CUDA stream, its first error, and the device properties that launches need. */
typedef struct {
    cudaStream_t handle;
    bool has_failed;
    error_msg failure;
    bool use_pdl;         /* programmatic dependent launch (PDL) is enabled */
    bool last_was_kernel; /* the last enqueued operation was one of gallop's kernels */
    bool has_memory_pool; /* cudaMallocAsync is supported */
    int32_t sm_count;
    int32_t sm_shared_bytes, carveout_percent; /* the shared memory carveout per SM */
    int32_t max_block_shared_bytes;            /* the opt-in limit per block */
    int32_t reserved_shared_bytes;             /* reserved by the driver per block */
} cuda_stream;

/* Records `status` if it is the stream's first error. Returns false if any call has failed. */
bool cuda_stream_check_status(cuda_stream *stream, cudaError_t status, const char *operation);

/* Rows or sequences [first, min(first + count, *end)). */
typedef struct {
    int32_t first, count;
    const int32_t *end;
} cuda_range;

/* The activation operand of a GEMM. `values` = x * RMSNorm weight, in BF16. The factor
 * rsqrt(mean(x^2) + epsilon) is a per-row scalar, so the GEMM epilogue applies it, using
 * `squares`. */
typedef struct {
    uint16_t *values; /* bf16 [row][stride] */
    int32_t stride;
    const float *weight; /* the RMSNorm weight, or nullptr */
    float *squares;      /* [row][squares_stride]: sum of x^2 per tile; nullptr without RMSNorm */
    int32_t squares_stride;
    float epsilon;
} gemm_input;

/* One layer of the paged KV cache. */
typedef struct {
    uint8_t *values; /* [K, V][kv_head][slot][head_dim] bf16, or int8 if there are scales */
    float *scales;   /* [K, V][kv_head][slot] */
    int32_t slot_count, head_count, head_dim;
} cuda_kv_layer;

HOST_DEVICE int32_t cuda_count_tiles(int32_t column_count) {
    return (column_count + BLOCK_N - 1) / BLOCK_N;
}

/* Whether the kernels loaded on this device were compiled with PDL instructions (PTX for sm_90 or
 * later). */
bool cuda_kernels_support_pdl(cuda_stream *stream);

/* FP32 activation rows, and the GEMM input to derive from them. */
typedef struct {
    float *values; /* [row][stride] */
    int32_t stride, width;
    cuda_range rows;
    gemm_input next_input;
    bool accumulates; /* add the result to `values` instead of overwriting them */
} cuda_rows;

C_LINKAGE_END
