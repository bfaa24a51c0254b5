/* epilogue.cuh: the fused GEMM epilogues: residual add, SwiGLU, QKV with RoPE and KV cache append,
 * and logits. A warp processes one row of the output tile at a time, 4 columns per lane. */
#pragma once
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/gemm/params.h"

/* An N tile is two subtiles of 64 output features. They are consecutive rows of one weight matrix,
 * except that for EPILOGUE_SWIGLU they are the same rows of the gate and up matrices. */
constexpr int SUBTILE_N = BLOCK_N / 2;

struct n_subtile {
    int matrix_index, first;
};

HOST_DEVICE int count_n_tiles(const gemm_params &p) {
    if (p.epilogue == EPILOGUE_SWIGLU) return ceil_div(p.matrices[0].row_count, SUBTILE_N);
    return gemm_get_column_offset(&p, 3) / BLOCK_N;
}

DEVICE n_subtile get_n_subtile(const gemm_params &p, int tile, int subtile) {
    if (p.epilogue == EPILOGUE_SWIGLU) return {subtile, tile * SUBTILE_N};
    int column = tile * BLOCK_N + subtile * SUBTILE_N;
    int matrix_index =
        (column >= gemm_get_column_offset(&p, 1)) + (column >= gemm_get_column_offset(&p, 2));
    return {matrix_index, column - gemm_get_column_offset(&p, matrix_index)};
}

DEVICE int get_input_row(const gemm_params &p, int row) {
    if (p.experts.input_rows) return p.experts.input_rows[row];
    return p.gathers_output_rows ? batch_get_outputs(p.device_batch)[row].row : row;
}

struct row_metadata {
    float inverse_rms;
    int position, slot;
};

/* All lanes of the warp must call it, 4 lanes per row. */
DEVICE row_metadata load_row_metadata(const gemm_params &p, int row) {
    row_metadata metadata = {};
    if (p.epilogue == EPILOGUE_QKV) {
        const batch_row &r = batch_get_rows(p.device_batch, (batch_pass)p.pass)[row];
        metadata.position = r.rope_position;
        metadata.slot = p.qkv.uses_draft_kv_slots ? r.draft_kv_slot : r.slot;
    }
    metadata.inverse_rms = compute_inverse_rms(p.x, get_input_row(p, row), p.column_count);
    return metadata;
}

/* One lane's 4 columns of ROWS output rows, of which the first row_count are valid. */
template <int ROWS> struct epilogue_fragment {
    vec4 values[ROWS], residuals[ROWS];
    vec4 weight, bias, frequency; /* per column: RMSNorm weight, bias, RoPE frequency */
    const row_metadata *metadata;
    int first_row, row_count;
    int matrix_index, column, width;
};

#define FOR_EACH_ROW(i, y) _Pragma("unroll") for (int i = 0; i < ROWS; i++) if (i < (y).row_count)

template <class Type> DEVICE Type *get_output_row(const gemm_params &p, int row) {
    return (Type *)p.out + (size_t)row * p.out_stride;
}

/* This and load_column_params are separate from apply_epilogue, so that callers can issue the loads
 * early and hide their latency. */
template <int ROWS> DEVICE void load_residuals(const gemm_params &p, epilogue_fragment<ROWS> &y) {
    bool adds_residual =
        p.epilogue == EPILOGUE_RESIDUAL && !p.residual.overwrites && y.column < y.width;
    FOR_EACH_ROW(i, y) {
        y.residuals[i] = adds_residual
                             ? vec4_load(get_output_row<float>(p, y.first_row + i) + y.column)
                             : vec4_splat(0);
    }
}

template <int ROWS>
DEVICE void load_column_params(const gemm_params &p, epilogue_fragment<ROWS> &y) {
    y.weight = vec4_splat(1);
    y.bias = y.frequency = vec4_splat(0);
    if (p.epilogue == EPILOGUE_RESIDUAL)
        y.weight = load_norm_weight(p.residual.next_input, y.column, y.width);
    if (p.epilogue != EPILOGUE_QKV) return;
    int head_dim = p.qkv.kv.head_dim, dim = y.column & (head_dim - 1);
    const float *biases = p.qkv.biases[y.matrix_index],
                *norm = y.matrix_index < 2 ? p.qkv.norms[y.matrix_index] : nullptr;
    if (biases && y.column < y.width) y.bias = vec4_load(biases + y.column);
    if (norm) y.weight = vec4_load(norm + dim);
    y.frequency = vec4_load(p.qkv.frequencies + (dim & (head_dim / 2 - 1)));
}

template <int ROWS>
DEVICE void apply_residual_epilogue(const gemm_params &p, epilogue_fragment<ROWS> &y) {
    FOR_EACH_ROW(i, y) {
        vec4 sum = y.values[i] + y.residuals[i];
        if (y.column < y.width)
            vec4_store(get_output_row<float>(p, y.first_row + i) + y.column, sum);
        if (!p.residual.next_input.values) continue;
        store_gemm_input(p.residual.next_input, y.first_row + i, y.column, y.width, sum, y.weight);
    }
}

template <int ROWS>
DEVICE void apply_swiglu_epilogue(const gemm_params &p, epilogue_fragment<ROWS> &y) {
    FOR_EACH_ROW(i, y) {
        vec4 gate = y.values[i], up = vec4_shuffle_xor(gate, 16);
        if (y.matrix_index != 0 || y.column >= y.width) continue;
        UNROLL_4(c) gate.at[c] = __fdividef(gate.at[c], 1 + exp2_fast(-LOG2_E * gate.at[c]));
        vec4_store(get_output_row<uint16_t>(p, y.first_row + i) + y.column, gate * up);
    }
}

/* Cody-Waite range reduction to [-pi, pi], with 2 pi split into two floats. */
DEVICE void sincos_range_reduced(float angle, float *sine, float *cosine) {
    float periods = rintf(angle * 0.159154943f);
    sincos_fast(fmaf(periods, 1.74845553e-7f, fmaf(periods, -6.28318548f, angle)), sine, cosine);
}

/* rotated_half is rotate_half(v): the elements head_dim / 2 away, with their sign in the
 * rotation. */
DEVICE vec4 apply_rope(const gemm_params &p, vec4 v, vec4 rotated_half, int position,
                       vec4 frequency) {
    UNROLL_4(c) {
        float sine, cosine;
        sincos_range_reduced((float)position * frequency.at[c], &sine, &cosine);
        v.at[c] = fmaf(v.at[c], cosine, rotated_half.at[c] * sine) * p.qkv.rope_scale;
    }
    return v;
}

DEVICE float vec4_abs_max(vec4 v) {
    return fmaxf(vec4_max(v), vec4_max(v * -1.0f));
}

/* Stores 4 columns of q (matrix_index 0) to the output, or of k or v to the KV cache. abs_max, the
 * maximum magnitude in the head, sets the scale for int8 KV. */
DEVICE void store_qkv(const gemm_params &p, int row, int slot, int matrix_index, int column, vec4 v,
                      float abs_max) {
    const cuda_kv_layer &kv = p.qkv.kv;
    if (matrix_index == 0) return vec4_store(get_output_row<uint16_t>(p, row) + column, v);
    if (slot < 0) return;
    int dim = column & (kv.head_dim - 1), head = column >> (__ffs(kv.head_dim) - 1);
    size_t index = (size_t)((matrix_index - 1) * kv.head_count + head) * kv.slot_count + slot;
    if (!kv.scales) return vec4_store((uint16_t *)kv.values + index * kv.head_dim + dim, v);
    float inverse_scale = abs_max > 0 ? 127 / abs_max : 0;
    uint32_t bytes = 0;
    UNROLL_4(c) bytes |= (uint32_t)(__float2int_rn(v.at[c] * inverse_scale) & 0xff) << 8 * c;
    *(uint32_t *)(kv.values + index * kv.head_dim + dim) = bytes;
    if (dim == 0) kv.scales[index] = abs_max * (1.0f / 127);
}

/* Requires head_dim <= BLOCK_N. */
template <int ROWS>
DEVICE void apply_qkv_epilogue(const gemm_params &p, epilogue_fragment<ROWS> &y) {
    int head_dim = p.qkv.kv.head_dim, dim = y.column & (head_dim - 1), half_dim = head_dim / 2;
    bool is_valid = y.column < y.width, applies_rope = y.matrix_index < 2;
    float inverse_head_dim = 1 / (float)head_dim;
    FOR_EACH_ROW(i, y) {
        vec4 v = y.values[i] + y.bias;
        if (applies_rope && p.qkv.norms[y.matrix_index]) {
            float mean_square = warp_reduce_sum(vec4_sum(v * v), head_dim / 4) * inverse_head_dim;
            v = v * rsqrtf(mean_square + p.qkv.epsilons[y.matrix_index]) * y.weight;
        }
        if (applies_rope) {
            vec4 rotated_half = vec4_shuffle_xor(v, half_dim / 4) * (dim < half_dim ? -1.0f : 1.0f);
            v = apply_rope(p, v, rotated_half, y.metadata[i].position, y.frequency);
        }
        float abs_max = p.qkv.kv.scales ? warp_reduce_max(vec4_abs_max(v), head_dim / 4) : 0;
        if (is_valid)
            store_qkv(p, y.first_row + i, y.metadata[i].slot, y.matrix_index, y.column, v, abs_max);
    }
}

/* A tile's sum of exponentials is NaN if a logit is NaN or +inf. Padding columns beyond the
 * vocabulary become -inf. */
template <int ROWS>
DEVICE void apply_logits_epilogue(const gemm_params &p, epilogue_fragment<ROWS> &y) {
    float soft_cap = p.logits.soft_cap;
    FOR_EACH_ROW(i, y) {
        int row = y.first_row + i - p.rows.first;
        vec4 v = y.values[i] * p.logits.multiplier, exponentials;
        if (soft_cap > 0) UNROLL_4(c) v.at[c] = soft_cap * tanhf(v.at[c] / soft_cap);
        UNROLL_4(c) v.at[c] = y.column + c < y.width ? v.at[c] : -INFINITY;
        vec4_store(get_output_row<float>(p, row) + y.column, v);
        float tile_max = warp_reduce_max(vec4_max(v));
        UNROLL_4(c) exponentials.at[c] = exp2_fast((v.at[c] - get_safe_max(tile_max)) * LOG2_E);
        float2 stats = {tile_max, warp_reduce_sum(vec4_sum(exponentials))};
        int stats_index = row * cuda_count_tiles(y.width) + y.column / BLOCK_N;
        if (lane_index() == 0) ((float2 *)p.logits.tile_stats)[stats_index] = stats;
    }
}

template <int ROWS>
DEVICE void init_fragment_columns(const gemm_params &p, int tile, epilogue_fragment<ROWS> &y) {
    n_subtile subtile = get_n_subtile(p, tile, lane_index() / 16);
    y.matrix_index = subtile.matrix_index;
    y.column = subtile.first + lane_index() % 16 * 4;
    y.width = p.matrices[subtile.matrix_index].row_count;
}

template <int ROWS> DEVICE void apply_epilogue(const gemm_params &p, epilogue_fragment<ROWS> &y) {
    if (p.epilogue == EPILOGUE_UNFUSED) {
        int column = gemm_get_column_offset(&p, y.matrix_index) + y.column;
        FOR_EACH_ROW(i, y)
        vec4_store(get_output_row<uint16_t>(p, y.first_row + i) + column, y.values[i]);
        return;
    }
    FOR_EACH_ROW(i, y) y.values[i] = y.values[i] * y.metadata[i].inverse_rms;
    switch (p.epilogue) {
    case EPILOGUE_RESIDUAL: apply_residual_epilogue(p, y); break;
    case EPILOGUE_SWIGLU: apply_swiglu_epilogue(p, y); break;
    case EPILOGUE_QKV: apply_qkv_epilogue(p, y); break;
    case EPILOGUE_LOGITS: apply_logits_epilogue(p, y); break;
    default:
        int column = gemm_get_column_offset(&p, y.matrix_index) + y.column;
        FOR_EACH_ROW(i, y)
        vec4_store(get_output_row<float>(p, y.first_row + i) + column, y.values[i]);
    }
}
