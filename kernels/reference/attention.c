/* attention.c: the reference operations that read or write KV. */
#include <math.h>

#include "kernels/reference/reference.h"

void reference_copy_kv(compute_backend *backend, backend_kv_cache *kv) {
    reference *ref = reference_get_running(backend);
    const reference_kv *cache = (const reference_kv *)kv;
    size_t byte_count = backend_reference.get_kv_token_bytes(cache->kv_head_count, cache->head_dim);
    for (int32_t i = 0; i < ref->batch->kv_copy_count; i++) {
        kv_copy copy = batch_get_kv_copies(ref->batch)[i];
        for (int32_t layer = 0; layer < cache->layer_count; layer++) {
            memmove(reference_get_kv(ref, kv, layer, copy.destination_slot),
                    reference_get_kv(ref, kv, layer, copy.source_slot), byte_count);
        }
    }
}

static void rotate(float *head, int32_t position, const qkv_op *op) {
    int32_t half = op->kv.head_dim / 2;
    const float *frequencies = reference_get_values(op->rope_frequencies, half);
    for (int32_t i = 0; i < half; i++) {
        double angle = (float)position * frequencies[i]; /* A float product, as in training. */
        double cosine = cos(angle) * op->rope_scale, sine = sin(angle) * op->rope_scale;
        double a = head[i], b = head[i + half];
        head[i] = (float)(a * cosine - b * sine);
        head[i + half] = (float)(b * cosine + a * sine);
    }
}

static void norm_and_rotate(reference_rows heads, const batch_row *rows, rms_norm norm,
                            const qkv_op *op) {
    for (int32_t row = 0; row < heads.n; row++) {
        for (int32_t at = 0; at < heads.width; at += op->kv.head_dim) {
            reference_normalize(rows_get_row(heads, row) + at, op->kv.head_dim, norm);
            rotate(rows_get_row(heads, row) + at, rows[row].rope_position, op);
        }
    }
}

static void write_kv(reference *ref, reference_rows x, const batch_row *rows, const qkv_op *op) {
    const reference_kv *cache = (const reference_kv *)op->kv.cache;
    reference_rows k = rows_multiply(x, op->k, op->k_bias), v = rows_multiply(x, op->v, op->v_bias);
    assert(cache->kv_head_count == op->kv.head_count && cache->head_dim == op->kv.head_dim);
    assert(k.width == op->kv.head_count * op->kv.head_dim && v.width == k.width);
    norm_and_rotate(k, rows, op->k_norm, op);
    for (int32_t row = 0; row < x.n; row++) {
        if (op->uses_draft_kv_slots && rows[row].draft_kv_slot < 0) continue;
        int32_t slot = op->uses_draft_kv_slots ? rows[row].draft_kv_slot : rows[row].slot;
        float *to = reference_get_kv(ref, op->kv.cache, op->kv.layer, slot);
        memcpy(to, rows_get_row(k, row), (size_t)k.width * sizeof *to);
        memcpy(to + k.width, rows_get_row(v, row), (size_t)v.width * sizeof *to);
    }
    free(k.values);
    free(v.values);
}

void reference_qkv_rope(compute_backend *backend, batch_pass pass, backend_input input,
                        const qkv_op *op, backend_buffer query) {
    reference *ref = reference_get_running(backend);
    const batch_row *rows = batch_get_rows(ref->batch, pass);
    assert(!op->uses_draft_kv_slots || (pass == PASS_TARGET && !op->q));
    reference_rows x = rows_load(ref, pass, input, reference_get_matrix(op->k)->column_count);
    if (op->q) {
        reference_rows q = rows_multiply(x, op->q, op->q_bias);
        norm_and_rotate(q, rows, op->q_norm, op);
        rows_store(ref, (backend_output){query, OUTPUT_STORE}, q);
    }
    write_kv(ref, x, rows, op);
    free(x.values);
}

static bool sees_key(const batch_header *p, const batch_sequence *seq, const batch_row *row,
                     int32_t key, const attention_op *op) {
    int32_t position = key;
    if (seq->kind == SEQ_DECODE && key >= seq->context_length) {
        if (!(row->ancestors >> (key - seq->context_length) & 1)) return false;
        position =
            batch_get_rows(p, PASS_TARGET)[seq->first_row + key - seq->context_length].position;
    }
    if (op->window && abs(row->position - position) >= op->window) return false;
    return !op->is_causal || position <= row->position;
}

/* `keys` holds the slot of each key that the row sees, in position order. */
static void attend_head(const reference *ref, const attention_op *op, const int_vec *keys,
                        int32_t head, const float *query, float *out) {
    int32_t n = op->kv.head_dim, k_offset = head / (op->head_count / op->kv.head_count) * n;
    int32_t v_offset = op->kv.head_count * n + k_offset;
    double *scores = mem_alloc(keys->n, sizeof *scores), *sums = mem_alloc((size_t)n, sizeof *sums);
    double best = -INFINITY, total = 0;
    for (size_t key = 0; key < keys->n; key++) {
        const float *k =
            reference_get_kv(ref, op->kv.cache, op->kv.layer, keys->items[key]) + k_offset;
        double dot = 0;
        for (int32_t i = 0; i < n; i++) dot += (double)query[i] * k[i];
        scores[key] = dot * op->scale;
        best = fmax(best, scores[key]);
    }
    for (size_t key = 0; key < keys->n; key++) {
        const float *v =
            reference_get_kv(ref, op->kv.cache, op->kv.layer, keys->items[key]) + v_offset;
        double weight = exp(scores[key] - best);
        for (int32_t i = 0; i < n; i++) sums[i] += weight * v[i];
        total += weight;
    }
    for (int32_t i = 0; i < n; i++) out[i] = (float)(sums[i] / total);
    free(scores);
    free(sums);
}

void reference_attention(compute_backend *backend, batch_pass pass, backend_buffer query,
                         const attention_op *op, backend_buffer output) {
    reference *ref = reference_get_running(backend);
    const batch_header *p = ref->batch;
    int32_t width = op->head_count * op->kv.head_dim;
    assert(op->head_count % op->kv.head_count == 0);
    int_vec keys = {};
    for (int32_t i = 0; i < p->passes[pass].row_count; i++) {
        const batch_row *row = &batch_get_rows(p, pass)[i];
        const batch_sequence *seq = &batch_get_sequences(p, pass)[row->seq];
        keys.n = 0;
        for (int32_t key = 0; key < seq->context_length + seq->row_count; key++) {
            if (sees_key(p, seq, row, key, op)) vec_push(&keys, batch_get_slot(p, seq, key));
        }
        const float *queries = reference_get_row(ref, query, i, width);
        float *out = reference_get_row(ref, output, i, width);
        for (int32_t head = 0; head < op->head_count; head++) {
            int32_t at = head * op->kv.head_dim;
            attend_head(ref, op, &keys, head, queries + at, out + at);
        }
    }
    vec_free(&keys);
}
