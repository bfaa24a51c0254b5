/* rows.h: launch arguments for the elementwise kernels. */
#pragma once
#include "kernels/cuda/launch.h"

C_LINKAGE_BEGIN

/* Writes rows->next_input, bit-identical to what EPILOGUE_RESIDUAL writes. */
void cuda_prepare_gemm_input(cuda_stream *stream, const cuda_rows *rows);

typedef struct {
    cuda_rows to;
    const batch_header *device_batch;
    int32_t pass;
    cuda_matrix table;
    float scale;
} cuda_embed_args;
void cuda_launch_embed(cuda_stream *stream, const cuda_embed_args *args);

/* FP32 rows and an RMSNorm whose sums of squares have been computed. */
typedef struct {
    const float *values;
    int32_t stride;
    gemm_input norm; /* weight, squares and epsilon; zero-initialized for no normalization */
} cuda_normed_rows;

typedef struct {
    cuda_rows to;
    cuda_normed_rows from;
} cuda_rmsnorm_args;
void cuda_launch_rmsnorm(cuda_stream *stream, const cuda_rmsnorm_args *args);

/* A conv1d_op. */
typedef struct {
    cuda_rows to;
    cuda_normed_rows from;
    const batch_header *device_batch;
    int32_t pass;
    const float *base, *dynamic;
    int32_t dynamic_stride, first_tap, kernel_size, group_size;
} cuda_conv1d_args;
void cuda_launch_conv1d(cuda_stream *stream, const cuda_conv1d_args *args);

C_LINKAGE_END
