#include "models/layers/gated_attention.h"

#include "base/mem.h"

/* The index, within a stored head, of dimension i of the permuted head. */
static int32_t get_stored_dimension(const model_config *c, int32_t i) {
    int32_t half = i / (c->head_dim / 2), offset = i % (c->head_dim / 2),
            pair_count = c->rope.rotary_dim / 2;
    if (offset < pair_count) return half * pair_count + offset;
    return c->rope.rotary_dim + half * (c->head_dim / 2 - pair_count) + offset - pair_count;
}

/* The tensor has slice_count slices of head_dim rows per head. Slice 0 is the query or key, which
 * is permuted for RoPE; slice 1 is the gate. */
static const backend_matrix *load_head_slice(weight_loader *loader, const model_config *c,
                                             const char *name, int32_t head_count,
                                             int32_t slice_count, int32_t slice) {
    int32_t dim = c->head_dim, row_count = head_count * dim;
    weight_view view;
    if (!weight_loader_get_view(loader, name, slice_count * row_count, c->hidden_size, &view))
        return nullptr;
    int32_t *rows = mem_alloc((size_t)row_count, sizeof *rows);
    for (int32_t i = 0; i < row_count; i++) {
        rows[i] = (i / dim * slice_count + slice) * dim +
                  (slice ? i % dim : get_stored_dimension(c, i % dim));
    }
    view = weight_select_rows(&view, rows, row_count);
    const backend_matrix *matrix = weight_loader_create_matrix(loader, &view);
    free(rows);
    return matrix;
}

/* The kernel multiplies every dimension by rope_scale, but YaRN scales only the rotary ones, so the
 * other dimensions' weights are divided by it. */
static rms_norm load_head_norm(weight_loader *loader, const model_config *c, const char *name) {
    float *stored = weight_loader_read_floats(loader, name, 1, c->head_dim),
          weights[CONFIG_MAX_HEAD_DIM];
    for (int32_t i = 0; i < c->head_dim; i++) {
        int32_t stored_index = get_stored_dimension(c, i);
        weights[i] = (stored[stored_index] + loader->norm_offset) /
                     (stored_index < c->rope.rotary_dim ? 1 : c->rope.scale);
    }
    free(stored);
    return (rms_norm){weight_loader_create_vector(loader, weights, c->head_dim), c->norm_epsilon};
}

const backend_matrix *gated_attention_load(weight_loader *loader, const model_config *c,
                                           qkv_op *op) {
    op->q = load_head_slice(loader, c, "self_attn.q_proj.weight", c->head_count, 2, 0);
    op->k = load_head_slice(loader, c, "self_attn.k_proj.weight", c->kv_head_count, 1, 0);
    op->q_norm = load_head_norm(loader, c, "self_attn.q_norm.weight");
    op->k_norm = load_head_norm(loader, c, "self_attn.k_norm.weight");
    return load_head_slice(loader, c, "self_attn.q_proj.weight", c->head_count, 2, 1);
}
