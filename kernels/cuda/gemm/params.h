/* params.h: GEMM parameters and launch functions. layout.h defines M, N and K. */
#pragma once
#include "kernels/cuda/launch.h"

C_LINKAGE_BEGIN

typedef enum {
    EPILOGUE_STORE_F32, /* out = y, in FP32, with N padded to BLOCK_N */
    EPILOGUE_UNFUSED,   /* out = y, in BF16, padded, without the inverse RMS factor */
    EPILOGUE_RESIDUAL,  /* out += y; also writes the next GEMM's input */
    EPILOGUE_SWIGLU,    /* out = silu(y of matrix 0) * y of matrix 1, in BF16 */
    EPILOGUE_QKV,       /* bias, QK RMSNorm and RoPE; q to out, k and v to the KV cache */
    EPILOGUE_LOGITS,    /* out[row - rows.first] = y, and softmax statistics per tile */
} cuda_epilogue_kind;

/* y = x * transpose(W), then an epilogue. W is `matrices` concatenated along N; an unused matrix
 * has row_count 0. */
typedef struct {
    cuda_matrix matrices[3];
    int32_t column_count; /* K */
    gemm_input x;
    const batch_header *device_batch;
    int32_t pass;
    cuda_range rows;
    bool gathers_output_rows; /* `rows` indexes the batch's outputs, which select rows of x */

    /* Grouped GEMM for MoE, if `groups` is set: each group uses its expert's weights, shaped like
     * `matrices`, and row indices are permuted rows. */
    struct {
        const cuda_expert_group *groups;
        const uint8_t *const *weights; /* matrix i of expert e is at 3 * e + i */
        int32_t group_count, group_rows;
        const int32_t *input_rows; /* permuted row -> row of x; nullptr if x is already permuted */
    } experts;

    int32_t epilogue; /* cuda_epilogue_kind */
    void *out;
    int32_t out_stride;
    struct {
        bool overwrites;
        gemm_input next_input; /* values is nullptr if the next GEMM's input is unknown */
    } residual;
    struct {
        const float *biases[3], *norms[2], *frequencies;
        float epsilons[2], rope_scale;
        cuda_kv_layer kv;
        bool uses_draft_kv_slots;
    } qkv;
    struct {
        float multiplier, soft_cap;
        float *tile_stats;
    } logits;

    float *split_k_partials; /* all EMPTY_SENTINEL between kernels; see split_k.cuh */
    int32_t max_split_k_blocks;
} gemm_params;

/* The first output column of a matrix, with each matrix padded to BLOCK_N. Index 3 gives the total
 * padded width. */
HOST_DEVICE int32_t gemm_get_column_offset(const gemm_params *p, int32_t matrix_index) {
    int32_t column = 0;
    for (int32_t i = 0; i < 3; i++) {
        column += i < matrix_index ? cuda_count_tiles(p->matrices[i].row_count) * BLOCK_N : 0;
    }
    return column;
}

/* Whether one block computes all the values that the epilogue combines. */
HOST_DEVICE bool gemm_can_fuse_epilogue(const gemm_params *p) {
    if (p->epilogue == EPILOGUE_SWIGLU)
        return cuda_have_same_encoding(&p->matrices[0], &p->matrices[1]);
    return p->epilogue != EPILOGUE_QKV || p->qkv.kv.head_dim <= BLOCK_N;
}

/* Requires gemm_can_fuse_epilogue. Batch-invariant in the target pass: a row's result does not
 * depend on `rows`. */
void cuda_launch_gemm(cuda_stream *stream, const gemm_params *gemm);
/* Applies EPILOGUE_SWIGLU or EPILOGUE_QKV to the output of an EPILOGUE_UNFUSED GEMM. */
void cuda_launch_epilogue(cuda_stream *stream, const gemm_params *gemm,
                          const uint16_t *gemm_output);

C_LINKAGE_END
