/* isa.h: the SIMD microkernels. simd/ is compiled once per instruction set (ISA), and each build
 * defines one cpu_kernels table. Every microkernel is single-threaded and independent of the batch
 * layout. */
#pragma once
#include "base/error.h"
#include "kernels/cpu/kv.h"
#include "kernels/cpu/matrix.h"

/* The format to which a GEMM's activations are converted; it depends on the weight type and ISA. */
typedef enum {
    INPUT_F32,
    INPUT_BF16,
    INPUT_INT8,
    INPUT_INT8_SPLIT,
    INPUT_FORMAT_COUNT
} cpu_input_format;

/* 32 activations quantized to int8. In arrays of three, index 0 covers the whole block, and 1 and 2
 * its halves. */
typedef struct {
    int8_t values[BLOCK_COLS]; /* never -128 */
    float scale;
    int32_t biases[3]; /* zero-point correction for a dot product; see simd/bytes.h */
    union {
        float negated_sums[3]; /* of the scaled values */
        /* INPUT_INT8_SPLIT: the sum of each pair of values is within [-128, 128], so that 16-bit
         * dot products cannot saturate. To limit the precision loss, the 4-value word with the
         * largest pair sum, split_word, moves half of each value to `remainders`. */
        struct {
            int8_t remainders[4];
            uint32_t split_word;
        };
    };
} cpu_int8_block;

static inline size_t cpu_get_input_block_bytes(cpu_input_format format) {
    if (format >= INPUT_INT8) return sizeof(cpu_int8_block);
    return format == INPUT_F32 ? 4 * BLOCK_COLS : 2 * BLOCK_COLS;
}

/* Input rows in tiles of tile_rows; the last tile may be shorter. Each tile is [block][row]. */
typedef struct {
    uint8_t *data;
    int32_t row_count, tile_rows;
} cpu_tiles;

/* out[row][PANEL_ROWS] = x times one panel. Prefetches the weights that follow the panel. */
typedef void cpu_multiply_floats_fn(const cpu_matrix *m, int32_t panel, cpu_tiles x, float *out);
typedef cpu_multiply_floats_fn cpu_multiply_codes_fn; /* x must be a single tile. */
/* Converts block_count consecutive blocks of x to `format`, and stores them `stride` bytes
 * apart. */
typedef void cpu_pack_input_fn(cpu_input_format format, const float *x, int32_t block_count,
                               uint8_t *to, size_t stride);
/* In the next four kernels, n is a multiple of 32. */
typedef void cpu_apply_rmsnorm_fn(const float *x, int32_t n, const float *weight, float epsilon,
                                  float *out);
typedef void cpu_apply_swiglu_fn(float *gate, const float *up,
                                 int32_t n); /* gate = silu(gate) * up */
typedef void cpu_scale_row_fn(const float *x, int32_t n, float factor, float *out);
typedef void cpu_apply_soft_cap_fn(float *x, int32_t n, float cap); /* x = cap * tanh(x / cap) */
/* to[row * stride + i] = from[row][i] for i < PANEL_ROWS, or += unless `overwrites`. */
typedef void cpu_store_output_fn(const float *from, int32_t row_count, float *to, size_t stride,
                                 bool overwrites);

/* rope_cos_sin holds head_dim / 2 cosines, then the sines. */
typedef void cpu_apply_rope_fn(float *head, int32_t head_dim, const float *rope_cos_sin);
/* Quantizes a query head to int16, and returns its scale. */
typedef float cpu_quantize_query_fn(const cpu_kv *kv, const float *head, int16_t *out);
typedef void cpu_store_kv_head_fn(const cpu_kv *kv, uint8_t *subtile, int32_t slot, bool is_key,
                                  const float *head);

constexpr int MAX_TILE_QUERIES = 48;

/* One tile of keys, against queries that share their KV head. */
typedef struct {
    const cpu_kv *kv;
    int32_t query_count, subtile_count, next_subtile_count;
    const int16_t *queries; /* [query_count][head_dim] */
    /* converts an integer QK product to a base-2 exponent */
    const float *query_scales;
    const uint8_t *subtiles[MAX_SUBTILES];      /* of keys */
    const uint8_t *next_subtiles[MAX_SUBTILES]; /* only prefetched */
    /* Attention mask: one bit per slot, with at most TILE_KEYS bits set per query. Ignored unless
     * is_masked; every query then attends to the whole tile. */
    bool is_masked;
    uint16_t visible[MAX_TILE_QUERIES][MAX_SUBTILES];
} cpu_key_tile;

/* Online softmax state of one query over a set of keys. The denominator is row_sum * 2^exponent,
 * and the numerator is the query's head_dim accumulators times scale * 2^exponent. With no keys,
 * `exponent` is -inf. */
typedef struct {
    float exponent, row_sum, scale;
} cpu_softmax_stats;

typedef void cpu_compute_attention_tile_fn(const cpu_key_tile *tile,
                                           cpu_softmax_stats *partial_stats,
                                           int32_t *partial_outputs);
/* Merges each query's partial state into merged_stats and `sums`. A merged scale is always 1. */
typedef void cpu_merge_attention_states_fn(const cpu_softmax_stats *partial_stats,
                                           const int32_t *partial_outputs, int32_t query_count,
                                           int32_t head_dim, cpu_softmax_stats *merged_stats,
                                           float *sums);
typedef void cpu_normalize_attention_fn(const cpu_kv *kv, const float *sums, float row_sum,
                                        float *out);

/* A row of scores, padded with -inf to a multiple of 32. Tokens that score at least `threshold` are
 * the candidates. */
typedef struct {
    const float *values;
    int32_t count;
    float threshold;
} cpu_scores;

typedef float cpu_find_max_fn(cpu_scores scores); /* NaN if any score is NaN; ignores `threshold` */
typedef int32_t cpu_count_candidates_fn(cpu_scores scores);
/* Returns the first candidate at or after `first`, or scores.count if there is none. */
typedef int32_t cpu_find_next_candidate_fn(cpu_scores scores, int32_t first);
/* Sums of exp((score - max_score) / temperature): over the candidates, and over the scores above
 * `cutoff`. */
typedef struct {
    float sum, sum_above;
} cpu_exp_sums;
typedef cpu_exp_sums cpu_sum_exp_fn(cpu_scores scores, float max_score, float temperature,
                                    float cutoff);
/* Gumbel-max sampling among the candidates: step 3 of sampling.h. */
typedef int32_t cpu_sample_gumbel_fn(cpu_scores scores, float max_score, float temperature,
                                     uint64_t key);

constexpr int DELTA_TILE_COLS = 32;

typedef void cpu_apply_sigmoid_gate_fn(float *x, const float *gate,
                                       int32_t n); /* x *= sigmoid(gate) */
/* Causal convolution of the head at first_column: out = silu(sum over t of inputs[t] * weights[t *
 * stride]), where a nullptr input is zeros. The result is then scaled to an L2 norm of target_norm,
 * unless that is 0. */
typedef void cpu_convolve_delta_head_fn(const float *const *inputs, int32_t first_column,
                                        const float *weights, int32_t stride, float target_norm,
                                        float *out);

typedef struct {
    const float *q, *k, *v;
    float decay, beta;
} cpu_delta_timestep;

/* One timestep of the recurrence on a [DELTA_HEAD_DIM][DELTA_TILE_COLS] tile of the state S. `to`
 * may equal `from`. */
typedef void cpu_update_delta_state_fn(const cpu_delta_timestep *step, const float *from, float *to,
                                       float *out);

/* clang-format off */
#define CPU_KERNELS(X)                                                                             \
    X(multiply_floats) X(multiply_codes) X(pack_input) X(apply_rmsnorm) X(apply_swiglu)            \
    X(scale_row) X(apply_soft_cap) X(store_output) X(apply_rope) X(quantize_query)                 \
    X(store_kv_head) X(compute_attention_tile) X(merge_attention_states) X(normalize_attention)    \
    X(find_max) X(count_candidates) X(find_next_candidate) X(sum_exp) X(sample_gumbel)             \
    X(apply_sigmoid_gate) X(convolve_delta_head) X(update_delta_state)
/* clang-format on */

typedef struct {
    cpu_input_format bf16_input;      /* for BF16 weights */
    cpu_input_format byte_code_input; /* for codes that unpack to 8 bits */
    int32_t float_tile_rows;          /* the most rows whose accumulators fit in registers */
#define X(name) cpu_##name##_fn *name;
    CPU_KERNELS(X)
#undef X
} cpu_kernels;

typedef struct {
    const char *name;
    const cpu_kernels *kernels; /* nullptr if this processor does not support the ISA */
} cpu_isa;

static inline cpu_input_format cpu_select_input_format(const cpu_kernels *kernels,
                                                       const cpu_matrix *m) {
    if (!cpu_matrix_has_codes(m)) return m->type == WEIGHT_BF16 ? kernels->bf16_input : INPUT_F32;
    return m->layout.bits == 8 || m->layout.value_table ? kernels->byte_code_input : INPUT_INT8;
}

/* Selects the ISA that GALLOP_CPU names, or else the fastest that this processor supports. Fails if
 * the name is unknown. */
bool cpu_isa_select(cpu_isa *out, error_msg *err);
