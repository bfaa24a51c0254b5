/* heads.c: per-head microkernels around attention: RoPE, quantization, KV cache writes and output
 * normalization. */
#include "kernels/cpu/simd/vector.h"

void KERNEL(apply_rope)(float *head, int32_t head_dim, const float *rope_cos_sin) {
    for (int32_t i = 0, half = head_dim / 2; i < half; i += LANES) {
        floats a = load(head + i), b = load(head + half + i);
        floats cosine = load(rope_cos_sin + i), sine = load(rope_cos_sin + half + i);
        store(head + i, a * cosine - b * sine);
        store(head + half + i, b * cosine + a * sine);
    }
}

/* A head often has a few outlier dimensions, which int8 quantizes poorly. The normalized Hadamard
 * transform spreads them over all dimensions. It preserves dot products and is its own inverse. */
static void apply_hadamard(const float *head, int32_t n, float *restrict out) {
    float previous[MAX_HEAD_DIM];
    KERNEL(scale_row)(head, n, 1 / sqrtf((float)n), out);
    for (int32_t transformed_size = 1; transformed_size < n; transformed_size *= 2) {
        memcpy(previous, out, (size_t)n * sizeof *out);
        for (int32_t first = 0; first < n; first += 32) {
            const float *from = previous + first;
            float *sums = out + first / 2, *differences = sums + n / 2;
            for (int i = 0; i < 16; i++) sums[i] = from[2 * i] + from[2 * i + 1];
            for (int i = 0; i < 16; i++) differences[i] = from[2 * i] - from[2 * i + 1];
        }
    }
}

static float quantize_by_norm(const float *head, int32_t n, int16_t *out) {
    floats squares = {};
    for (int32_t i = 0; i < n; i += LANES)
        squares = multiply_add(load(head + i), load(head + i), squares);
    float norm_bound = sqrtf(reduce_sum(squares)) * ((float)INT16_MAX / KV_MAX_NORM);
    float abs_max = find_abs_max(head, n);
    return quantize_to_int16(head, n, MAX(norm_bound, abs_max), INT16_MAX, out);
}

float KERNEL(quantize_query)(const cpu_kv *kv, const float *head, int16_t *out) {
    float transformed[MAX_HEAD_DIM];
    if (kv->is_8bit) apply_hadamard(head, kv->head_dim, transformed);
    return quantize_by_norm(kv->is_8bit ? transformed : head, kv->head_dim, out);
}

static float quantize_for_cache(const cpu_kv *kv, bool is_key, const float *head, int16_t *out) {
    int32_t n = kv->head_dim;
    float transformed[MAX_HEAD_DIM], limit = kv->is_8bit ? INT8_MAX : KV_MAX_VALUE;
    if (is_key && !kv->is_8bit) return quantize_by_norm(head, n, out);
    if (kv->is_8bit) {
        apply_hadamard(head, n, transformed);
        head = transformed;
    }
    return quantize_to_int16(head, n, find_abs_max(head, n), limit, out);
}

void KERNEL(normalize_attention)(const cpu_kv *kv, const float *sums, float row_sum, float *out) {
    float mean[MAX_HEAD_DIM];
    KERNEL(scale_row)(sums, kv->head_dim, 1 / row_sum, kv->is_8bit ? mean : out);
    if (kv->is_8bit) apply_hadamard(mean, kv->head_dim, out);
}

INLINE void scatter_head(bool is_key, bool is_8bit, const int16_t *quantized, int32_t n,
                         uint8_t *subtile, int32_t slot) {
    for (int32_t first = 0; first < n; first += 16) {
        size_t offset = cpu_kv_get_element_index(is_key, slot, first);
        UNROLLED for (int i = 0; i < 16; i++) {
            size_t element = offset + cpu_kv_get_element_index(is_key, 0, i);
            if (is_8bit) ((int8_t *)subtile)[element] = (int8_t)quantized[first + i];
            if (!is_8bit) ((int16_t *)subtile)[element] = quantized[first + i];
        }
    }
}

void KERNEL(store_kv_head)(const cpu_kv *kv, uint8_t *subtile, int32_t slot, bool is_key,
                           const float *head) {
    int16_t quantized[MAX_HEAD_DIM];
    int32_t n = kv->head_dim;
    cpu_kv_get_scales(kv, subtile)[slot % SUBTILE_SLOTS] =
        quantize_for_cache(kv, is_key, head, quantized);
    switch (2 * is_key + kv->is_8bit) {
    case 0: scatter_head(false, false, quantized, n, subtile, slot); break;
    case 1: scatter_head(false, true, quantized, n, subtile, slot); break;
    case 2: scatter_head(true, false, quantized, n, subtile, slot); break;
    default: scatter_head(true, true, quantized, n, subtile, slot); break;
    }
}
