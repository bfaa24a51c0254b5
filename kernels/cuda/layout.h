/* layout.h: the device memory layouts and sizes of weights, the KV cache and the workspace. Plain
 * C, so that a build without CUDA can still plan memory.
 *
 * GEMM dimensions: M is token rows, N is output features (weight rows), K is input features (weight
 * columns). */
#pragma once
#include "kernels/delta_net.h"

C_LINKAGE_BEGIN

#ifdef __cplusplus
#define HOST_DEVICE_CONSTEXPR constexpr HOST_DEVICE
#else
#define HOST_DEVICE_CONSTEXPR HOST_DEVICE
#endif

enum {
    BLOCK_N = 128,            /* output features per GEMM block; 4 per lane in the epilogue */
    BLOCK_M = 64,             /* maximum token rows per GEMM block */
    MIN_BLOCK_M = 8,          /* the smallest M tile */
    MAX_K_SPLITS = 8,         /* maximum split-K factor */
    MAX_SPLIT_K_BLOCKS = 512, /* per split-K GEMM launch */
    MAX_LOGIT_ROWS = 128,     /* rows that the logits buffer holds */
    N_FRAG_ROWS = 16,         /* weight rows per N fragment and per quantized tile */
    QUANT_TILE_COLS = 128,
    K_SLICE_COLS = 64, /* half a quantized tile: 32 codes per lane */
};

/* X(name, bits, zero_code, group_cols, scale_cols, flags) for each quantized weight format. weight
 * = scale * sub_scale * quantized_value - min * sub_min. group_cols columns share a sub-scale, and
 * scale_cols columns share a scale, min or zero point. */
#define CUDA_QUANT_FORMATS(X)                                                                      \
    X(CUDA_BLOCK32_8, 8, 128, 32, 32, 0)                                                           \
    X(CUDA_BLOCK32_5, 5, 16, 32, 32, 0)                                                            \
    X(CUDA_BLOCK32_4, 4, 8, 32, 32, 0)                                                             \
    X(CUDA_BLOCK32_5_MINS, 5, 0, 32, 32, QUANT_MINS)                                               \
    X(CUDA_BLOCK32_4_MINS, 4, 0, 32, 32, QUANT_MINS)                                               \
    X(CUDA_BLOCK32_4_CODEBOOK, 4, 0, 32, 32, QUANT_CODEBOOK)                                       \
    X(CUDA_BLOCK128_4_ZEROS, 4, 0, 32, 128, QUANT_ZEROS)                                           \
    X(CUDA_BLOCK32_4_ZEROS, 4, 0, 32, 32, QUANT_ZEROS)                                             \
    X(CUDA_SUPER_BLOCK_6, 6, 32, 16, 128, QUANT_SUB_SCALES)                                        \
    X(CUDA_SUPER_BLOCK_5_MINS, 5, 0, 32, 128, QUANT_SUB_SCALES | QUANT_MINS)                       \
    X(CUDA_SUPER_BLOCK_4_MINS, 4, 0, 32, 128, QUANT_SUB_SCALES | QUANT_MINS)                       \
    X(CUDA_SUPER_BLOCK_4_CODEBOOK, 4, 0, 32, 128, QUANT_SUB_SCALES | QUANT_CODEBOOK)               \
    X(CUDA_SUPER_BLOCK_3, 3, 4, 16, 128, QUANT_SUB_SCALES)                                         \
    X(CUDA_SUPER_BLOCK_2_MINS, 2, 0, 16, 128, QUANT_SUB_SCALES | QUANT_MINS)                       \
    X(CUDA_FP8, 8, 0, 32, 128, QUANT_FP8 | QUANT_F32_SCALES)                                       \
    X(CUDA_BLOCK32_4_CODEBOOK_BF16, 4, 0, 32, 32, QUANT_CODEBOOK | QUANT_BF16_SCALES)              \
    X(CUDA_BLOCK32_4_ZEROS_BF16, 4, 0, 32, 32, QUANT_ZEROS | QUANT_BF16_SCALES)                    \
    X(CUDA_BLOCK128_4_ZEROS_F32, 4, 0, 32, 128, QUANT_ZEROS | QUANT_F32_SCALES)                    \
    X(CUDA_BLOCK128_8_ZEROS_F32, 8, 128, 32, 128, QUANT_ZEROS | QUANT_F32_SCALES)                  \
    X(CUDA_BLOCK32_8_ZEROS_F32, 8, 128, 32, 32, QUANT_ZEROS | QUANT_F32_SCALES)                    \
    X(CUDA_SUPER_BLOCK_4_CODEBOOK_F32, 4, 0, 16, 128,                                              \
      QUANT_SUB_SCALES | QUANT_FLOAT_SUB_SCALES | QUANT_CODEBOOK | QUANT_F32_SCALES)

enum {
    QUANT_MINS = 1,
    QUANT_ZEROS = 2,        /* min = scale * zero point */
    QUANT_SUB_SCALES = 4,   /* and sub-mins, with QUANT_MINS */
    QUANT_CODEBOOK = 8,     /* codes index a 16-entry codebook */
    QUANT_FP8 = 16,         /* quantized values are E4M3 */
    QUANT_BF16_SCALES = 32, /* Scales are FP16 without this flag or the next. */
    QUANT_F32_SCALES = 64,
    QUANT_FLOAT_SUB_SCALES = 128, /* sub-scales are 8-bit floats, not integers */
};

typedef enum {
    CUDA_BF16, /* BF16 and F16 are row-major; the other formats are packed. */
    CUDA_F16,
#define NAME_OF(name, ...) name,
    CUDA_QUANT_FORMATS(NAME_OF)
#undef NAME_OF
} cuda_format;

/* The layout of a quantized tile of N_FRAG_ROWS x QUANT_TILE_COLS weights: two K slices of codes,
 * then the arrays below at these byte offsets. Each array is [column group][8][2], with rows r and
 * r + 8 adjacent because one lane's MMA fragment covers both. The quantized tiles of an N fragment
 * are contiguous along K, so a warp reads consecutive bytes. */
typedef struct {
    int32_t bits, zero_code, group_cols, scale_cols, flags;
    int32_t low_bits; /* a K slice is a plane of the codes' low bits, then one of high bits */
    int32_t k_slice_bytes, quant_tile_bytes;
    int32_t scales_offset, mins_offset;                       /* Mins are FP16. */
    int32_t zeros_offset, sub_scales_offset, sub_mins_offset; /* arrays of 8-bit values */
} cuda_quant_format;

HOST_DEVICE_CONSTEXPR cuda_quant_format cuda_make_quant_format(int32_t bits, int32_t zero_code,
                                                               int32_t group_cols,
                                                               int32_t scale_cols, int32_t flags) {
    int32_t scale_count = N_FRAG_ROWS * QUANT_TILE_COLS / scale_cols;
    int32_t sub_scale_count =
        flags & QUANT_SUB_SCALES ? N_FRAG_ROWS * QUANT_TILE_COLS / group_cols : 0;
    cuda_quant_format p = {bits, zero_code, group_cols, scale_cols, flags, 0, 0, 0, 0, 0, 0, 0, 0};
    p.low_bits = bits == 8 ? 8 : bits >= 4 ? 4 : 2;
    p.k_slice_bytes = N_FRAG_ROWS * K_SLICE_COLS * bits / 8;
    p.scales_offset = 2 * p.k_slice_bytes;
    p.mins_offset = p.scales_offset + scale_count * (flags & QUANT_F32_SCALES ? 4 : 2);
    p.zeros_offset = p.mins_offset + (flags & QUANT_MINS ? 2 * scale_count : 0);
    p.sub_scales_offset = p.zeros_offset + (flags & QUANT_ZEROS ? scale_count : 0);
    p.sub_mins_offset = p.sub_scales_offset + sub_scale_count;
    p.quant_tile_bytes = p.sub_mins_offset + (flags & QUANT_MINS ? sub_scale_count : 0);
    return p;
}

HOST_DEVICE_CONSTEXPR bool cuda_is_quantized(int32_t format) {
    return format > CUDA_F16;
}

HOST_DEVICE_CONSTEXPR cuda_quant_format cuda_get_quant_format(int32_t format) {
    switch (format) {
#define CASE_OF(name, ...)                                                                         \
    case name: return cuda_make_quant_format(__VA_ARGS__);
        CUDA_QUANT_FORMATS(CASE_OF)
#undef CASE_OF
    default: return cuda_make_quant_format(0, 0, 1, 1, 0);
    }
}

/* A lane holds 16 pairs of codes per K slice, in the register order of four MMA A fragments. In a
 * bit plane of width `bits`, a pair's first code is in the low 16 bits of a word and its second
 * code in the high 16 bits. */
HOST_DEVICE_CONSTEXPR int32_t cuda_get_pair_word(int32_t bits, int32_t pair) {
    return pair * bits / 16;
}

HOST_DEVICE_CONSTEXPR int32_t cuda_get_pair_shift(int32_t bits, int32_t pair) {
    return pair * bits % 16;
}

/* The byte offset in a bit plane of a lane's `word`, in [0, bits). Up to four words are adjacent,
 * for one 128-bit load. */
HOST_DEVICE_CONSTEXPR int32_t cuda_get_word_offset(int32_t bits, int32_t lane, int32_t word) {
    return 4 * (word / 4 * 128 + lane * (bits < 4 ? bits : 4) + word % 4);
}

typedef struct {
    const uint8_t *data; /* device */
    int32_t format;      /* cuda_format */
    int32_t row_count, column_count;
    int32_t quant_tile_bytes; /* 0 for BF16 and F16 */
    uint32_t codebook[4];     /* QUANT_CODEBOOK: 16 signed bytes */
} cuda_matrix;

/* Whether one GEMM block can dequantize both. Several weight types share a format but have
 * different codebooks. */
HOST_DEVICE bool cuda_have_same_encoding(const cuda_matrix *a, const cuda_matrix *b) {
    bool is_same = a->format == b->format;
    for (int i = 0; i < 4; i++) is_same = is_same && a->codebook[i] == b->codebook[i];
    return is_same;
}

/* Fills every field except `data`. */
cuda_matrix cuda_get_matrix_layout(const weight_view *w);
size_t cuda_get_n_frag_bytes(const cuda_matrix *m);
/* Writes one N fragment; unquantized formats write only rows below row_count. Returns false if
 * converting FP16 weights to CUDA_BF16 would change a value. */
bool cuda_pack_n_frag(const weight_view *w, const cuda_matrix *m, int32_t n_frag, uint8_t *out);

/* Attention divides the keys into KV chunks at fixed positions, for batch invariance: 16 chunks of
 * 128 keys, then 8 chunks per doubling of the length. A long context thus has few partial results,
 * and no chunk dominates the latency. */
HOST_DEVICE int32_t cuda_get_kv_chunk_start(int32_t kv_chunk) {
    return kv_chunk < 16 ? kv_chunk * 128 : (8 + kv_chunk % 8) << (6 + kv_chunk / 8);
}

HOST_DEVICE int32_t cuda_count_kv_chunks(int32_t key_count) {
    int32_t doublings = 0, last = (key_count - 1) / 128;
    while (last >> doublings >= 16) doublings++;
    return key_count > 0 ? 8 * doublings + (last >> doublings) + 1 : 0;
}

typedef struct {
    int32_t expert;
    float routing_weight;
    int32_t permuted_row;
} expert_assignment;

/* The permuted rows (rows sorted by expert) that one M tile of a grouped GEMM processes. count is 0
 * for an unused group. */
typedef struct {
    int32_t expert, first, count;
} cuda_expert_group;

/* Regions of the workspace. Row strides are the sizes in backend_limits unless stated. */
typedef enum {
    WORK_BATCH,
    WORK_NORMED,             /* bf16: x * RMSNorm weight, without the inverse RMS factor */
    WORK_UNNORMED,           /* bf16: GEMM input without RMSNorm */
    WORK_SQUARES,            /* f32 [row][tile]: sums of squares for WORK_NORMED */
    WORK_GATED,              /* bf16: the SwiGLU output */
    WORK_GEMM_OUTPUT,        /* bf16 [row][padded N]: output of EPILOGUE_UNFUSED */
    WORK_PROJECTED,          /* f32 [row][padded N]: gate or router projection */
    WORK_SPLIT_K_PARTIALS,   /* f32 [block][row][BLOCK_N]; 0xff bytes between kernels */
    WORK_ATTENTION_PARTIALS, /* f32 [row][kv_split][head][head_dim], unnormalized */
    WORK_SOFTMAX_STATS,      /* f32 [row][kv_split][head][2]: row_max, row_sum */
    WORK_LOGITS,             /* f32 [MAX_LOGIT_ROWS][padded N] */
    WORK_SAVED_LOGITS,       /* same shape: original logits where a penalty or bias applies */
    WORK_LOGIT_TILE_STATS,   /* f32 [MAX_LOGIT_ROWS][tile][2]: max, sum(exp(logit - max)) */
    WORK_OUTPUTS,            /* sample_output */
    WORK_PROPOSALS,          /* proposal */
    WORK_EDGES,              /* tree_edge_scores */
    WORK_EXPERT_ASSIGNMENTS, /* expert_assignment */
    WORK_PERMUTATION,        /* int32: permuted row count, then each one's input row */
    WORK_EXPERT_GROUPS,      /* cuda_expert_group */
    WORK_DELTA_INPUTS,       /* f32; this and the next as in delta_net_memory */
    WORK_DELTA_ACTIVATED,
    WORK_DELTA_OUTPUTS, /* f32: the recurrence's output per row */
    WORK_COUNT,
} cuda_workspace_region;

size_t cuda_get_region_bytes(const backend_limits *limits, cuda_workspace_region region);
/* Regions with disjoint lifetimes alias one allocation. Returns the first region of the group that
 * contains `region`; only that one has a nonzero allocation size. */
cuda_workspace_region cuda_get_region_owner(cuda_workspace_region region);
size_t cuda_get_region_allocation_bytes(const backend_limits *limits, cuda_workspace_region region);

/* The row stride of an activation buffer, in elements, and its size. */
int32_t cuda_get_buffer_stride(const backend_limits *limits, backend_buffer buffer);
size_t cuda_get_buffer_bytes(const backend_limits *limits, backend_buffer buffer);

/* backend_platform's properties and size functions. CUDA_RUNTIME_BYTES is an estimate for the CUDA
 * context, the loaded kernels and the graphs. */
#define CUDA_RUNTIME_BYTES ((size_t)616 << 20)
#define CUDA_NCCL_BYTES ((size_t)128 << 20) /* estimate: NCCL's kernels and two channels */
size_t cuda_get_workspace_bytes(const backend_limits *limits);
size_t cuda_get_matrix_bytes(const weight_view *w);
size_t cuda_get_vector_bytes(int32_t count);
size_t cuda_get_experts_bytes(int32_t count);
size_t cuda_get_kv_token_bytes(int32_t kv_head_count, int32_t head_dim);
size_t cuda_get_kv_8bit_token_bytes(int32_t kv_head_count, int32_t head_dim);
/* A graph is captured the second time that a step shape occurs. */
#define CUDA_DRIVER_PROPERTIES                                                                     \
    .name = "cuda", .is_accelerator = true, .requires_self_check = true, .warmup_step_count = 2,   \
    .defaults = {.max_running = 128,                                                               \
                 .max_batch_tokens = 2048,                                                         \
                 .tree_rows = 64,                                                                  \
                 .mem_fraction = 0.9,                                                              \
                 .max_kv_tokens = INT32_MAX,                                                       \
                 .state_bytes = INFINITY,                                                          \
                 .bytes_per_s = 2e12,                                                              \
                 .row_cost_fraction = 0.003,                                                       \
                 .fixed_cost_rows = 128,                                                           \
                 .step_timeout_s = 30},                                                            \
    .get_workspace_bytes = cuda_get_workspace_bytes, .get_matrix_bytes = cuda_get_matrix_bytes,    \
    .get_state_slot_bytes = delta_get_slot_bytes, .get_experts_bytes = cuda_get_experts_bytes,     \
    .get_vector_bytes = cuda_get_vector_bytes, .get_kv_token_bytes = cuda_get_kv_token_bytes,      \
    .get_int8_kv_token_bytes = cuda_get_kv_8bit_token_bytes, .runtime_bytes = CUDA_RUNTIME_BYTES,  \
    .communicator_bytes = CUDA_NCCL_BYTES

C_LINKAGE_END
