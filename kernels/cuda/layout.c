#include "kernels/cuda/layout.h"

#include <assert.h>

#include "base/mem.h"
#include "kernels/batch/tree.h"

static cuda_format find_quant_format(const weight_layout *layout) {
    int32_t flags = (layout->has_mins ? QUANT_MINS : 0) | (layout->has_zeros ? QUANT_ZEROS : 0) |
                    (layout->value_table ? QUANT_CODEBOOK : 0) |
                    (layout->kind == WEIGHT_LAYOUT_SUPER_BLOCK ? QUANT_SUB_SCALES : 0) |
                    (layout->kind == WEIGHT_LAYOUT_FP8 ? QUANT_FP8 : 0) |
                    (layout->scale_type == WEIGHT_SCALE_BF16 ? QUANT_BF16_SCALES : 0) |
                    (layout->scale_type == WEIGHT_SCALE_F32 ? QUANT_F32_SCALES : 0) |
                    (layout->has_float_sub_scales ? QUANT_FLOAT_SUB_SCALES : 0);
    for (cuda_format format = CUDA_F16 + 1;; format++) {
        cuda_quant_format p = cuda_get_quant_format(format);
        assert(p.bits && "every weight layout has a packing");
        int32_t shared_cols = flags & QUANT_SUB_SCALES ? p.group_cols : p.scale_cols;
        if (p.bits == layout->bits && p.zero_code == layout->zero_code && p.flags == flags &&
            layout->group_cols % shared_cols == 0) {
            return format;
        }
    }
}

cuda_matrix cuda_get_matrix_layout(const weight_view *w) {
    cuda_matrix m = {.row_count = w->row_count, .column_count = w->column_count};
    weight_layout layout = weight_get_layout(w);
    if (layout.kind == WEIGHT_LAYOUT_FLOAT) {
        m.format = w->type == WEIGHT_F16 ? CUDA_F16 : CUDA_BF16;
        return m;
    }
    m.format = find_quant_format(&layout);
    m.quant_tile_bytes = cuda_get_quant_format(m.format).quant_tile_bytes;
    if (layout.value_table) memcpy(m.codebook, layout.value_table, sizeof m.codebook);
    return m;
}

size_t cuda_get_n_frag_bytes(const cuda_matrix *m) {
    if (!cuda_is_quantized(m->format)) return (size_t)N_FRAG_ROWS * m->column_count * 2;
    return (size_t)CEIL_DIV(m->column_count, QUANT_TILE_COLS) * m->quant_tile_bytes;
}

size_t cuda_get_matrix_bytes(const weight_view *w) {
    cuda_matrix m = cuda_get_matrix_layout(w);
    if (!cuda_is_quantized(m.format)) return (size_t)m.row_count * m.column_count * 2;
    return CEIL_DIV(m.row_count, N_FRAG_ROWS) * cuda_get_n_frag_bytes(&m);
}

size_t cuda_get_vector_bytes(int32_t count) {
    return (size_t)count * sizeof(float);
}

size_t cuda_get_experts_bytes(int32_t count) {
    return (size_t)count * 3 * sizeof(void *);
}

size_t cuda_get_kv_token_bytes(int32_t kv_head_count, int32_t head_dim) {
    return (size_t)2 * kv_head_count * head_dim * 2;
}

size_t cuda_get_kv_8bit_token_bytes(int32_t kv_head_count, int32_t head_dim) {
    return (size_t)2 * kv_head_count * (head_dim + sizeof(float));
}

static size_t count_tiles(int32_t column_count) {
    return (size_t)CEIL_DIV(column_count, BLOCK_N);
}

size_t cuda_get_region_bytes(const backend_limits *limits, cuda_workspace_region region) {
    size_t rows = (size_t)limits->max_rows, hidden = rows * limits->hidden_size;
    size_t deferred_tiles = MAX(2 * count_tiles(limits->intermediate_size),
                                count_tiles(limits->q_size) + 2 * count_tiles(limits->kv_size));
    size_t projected_tiles = 0, buffer_tiles = 0;
    for (backend_buffer buffer = 0; buffer < BACKEND_MAX_BUFFERS; buffer++) {
        buffer_tiles = MAX(buffer_tiles, count_tiles(limits->buffers[buffer].width));
    }
    size_t assignments = rows * limits->active_expert_count,
           permuted_rows = limits->expert_count ? assignments + rows : 0;
    size_t expert_tiles =
        MAX(2 * count_tiles(limits->expert_size), count_tiles(limits->hidden_size));
    if (limits->expert_count)
        projected_tiles = MAX(projected_tiles, count_tiles(limits->expert_count) + 1);
    size_t delta_width =
        (size_t)delta_get_row_floats(limits->delta_key_heads, limits->delta_value_heads);
    if (delta_width || limits->has_output_gate)
        projected_tiles = MAX(projected_tiles, count_tiles(limits->q_size));
    deferred_tiles = MAX(deferred_tiles, delta_width / BLOCK_N);
    size_t vocab_tiles = limits->has_lm_head ? count_tiles(limits->vocab_size) : 0;
    size_t logit_tiles = MIN(rows, MAX_LOGIT_ROWS) * vocab_tiles;
    size_t max_tiles = MAX(MAX(deferred_tiles, vocab_tiles), MAX(projected_tiles, expert_tiles));
    max_tiles = MAX(max_tiles, buffer_tiles);
    size_t split_blocks = MIN(max_tiles * MAX_K_SPLITS, MAX_SPLIT_K_BLOCKS);
    /* Enough for every KV chunk of a full draft tree; more rows than that fill the device without
     * split-KV. */
    size_t partial_count =
        MAX(rows, MIN(rows, BLOCK_M) * cuda_count_kv_chunks(limits->max_kv_length));
    size_t drafts = limits->has_lm_head ? (size_t)limits->max_sequences : 0;
    switch (region) {
    case WORK_BATCH: return (size_t)limits->max_batch_bytes;
    case WORK_NORMED:
    case WORK_UNNORMED: return hidden * 2;
    case WORK_SQUARES: return rows * count_tiles(limits->hidden_size) * 4;
    case WORK_GATED:
        return MAX(rows * limits->intermediate_size, permuted_rows * limits->expert_size) * 2;
    case WORK_GEMM_OUTPUT:
        return MAX(rows * deferred_tiles, permuted_rows * expert_tiles) * BLOCK_N * 2;
    case WORK_PROJECTED: return rows * projected_tiles * BLOCK_N * 4;
    case WORK_SPLIT_K_PARTIALS: return split_blocks * BLOCK_M * BLOCK_N * 4;
    case WORK_ATTENTION_PARTIALS: return partial_count * limits->q_size * 4;
    case WORK_SOFTMAX_STATS: return partial_count * CEIL_DIV(limits->q_size, 64) * 8;
    case WORK_LOGITS:
    case WORK_SAVED_LOGITS: return logit_tiles * BLOCK_N * 4;
    case WORK_LOGIT_TILE_STATS: return logit_tiles * 8;
    case WORK_OUTPUTS: return limits->has_lm_head ? rows * sizeof(sample_output) : 0;
    case WORK_PROPOSALS: return drafts * sizeof(proposal);
    case WORK_EDGES: return limits->has_edge_scores ? drafts * sizeof(tree_edge_scores) : 0;
    case WORK_EXPERT_ASSIGNMENTS: return assignments * sizeof(expert_assignment);
    case WORK_PERMUTATION: return permuted_rows * 4;
    case WORK_EXPERT_GROUPS:
        return (limits->expert_count + assignments / MIN_BLOCK_M) * sizeof(cuda_expert_group);
    case WORK_DELTA_INPUTS: return rows * delta_width * 4;
    case WORK_DELTA_ACTIVATED: return delta_get_activated_row_count(limits) * delta_width * 4;
    case WORK_DELTA_OUTPUTS: return rows * limits->delta_value_heads * DELTA_HEAD_DIM * 4;
    default: return 0;
    }
}

cuda_workspace_region cuda_get_region_owner(cuda_workspace_region region) {
    if (region == WORK_ATTENTION_PARTIALS || region == WORK_LOGITS) return WORK_GEMM_OUTPUT;
    return region == WORK_SAVED_LOGITS ? WORK_GATED : region;
}

size_t cuda_get_region_allocation_bytes(const backend_limits *limits,
                                        cuda_workspace_region region) {
    size_t max_bytes = 0;
    for (cuda_workspace_region alias = 0; alias < WORK_COUNT; alias++) {
        if (cuda_get_region_owner(alias) == region)
            max_bytes = MAX(max_bytes, cuda_get_region_bytes(limits, alias));
    }
    return max_bytes;
}

int32_t cuda_get_buffer_stride(const backend_limits *limits, backend_buffer buffer) {
    return ROUND_UP(limits->buffers[buffer].width, 32);
}

size_t cuda_get_buffer_bytes(const backend_limits *limits, backend_buffer buffer) {
    size_t element_bytes = limits->buffers[buffer].type == BUFFER_TYPE_HEADS ? 2 : 4;
    return (size_t)limits->max_rows * (size_t)cuda_get_buffer_stride(limits, buffer) *
           element_bytes;
}

size_t cuda_get_workspace_bytes(const backend_limits *limits) {
    size_t total = 0;
    for (backend_buffer buffer = 0; buffer < BACKEND_MAX_BUFFERS; buffer++) {
        total += cuda_get_buffer_bytes(limits, buffer);
    }
    for (cuda_workspace_region region = 0; region < WORK_COUNT; region++) {
        total += cuda_get_region_allocation_bytes(limits, region);
    }
    return total;
}
