/* scores.c: linear scans over a row of logits. The sampler is composed of these and never sorts. */
#include <float.h>

#include "kernels/batch/sampling.h"
#include "kernels/cpu/simd/vector.h"

float KERNEL(find_max)(cpu_scores scores) {
    floats even = splat(-INFINITY), odd = even;
    ints max_bits = {};
    for (int32_t i = 0; i < scores.count; i += 2 * LANES) {
        floats a = load(scores.values + i), b = load(scores.values + i + LANES);
        even = max_floats(even, a);
        odd = max_floats(odd, b);
        max_bits = max_ints(max_bits, max_ints(get_abs_bits(a), get_abs_bits(b)));
    }
    return isnan(reduce_abs_max(max_bits)) ? NAN : reduce_max(max_floats(even, odd));
}

int32_t KERNEL(count_candidates)(cpu_scores scores) {
    ints count = {};
    for (int32_t i = 0; i < scores.count; i += LANES)
        count -= load(scores.values + i) >= scores.threshold;
    return reduce_sum_ints(count);
}

int32_t KERNEL(find_next_candidate)(cpu_scores scores, int32_t first) {
    for (int32_t offset = first / LANES * LANES; offset < scores.count; offset += LANES) {
        if (!any_at_least(load(scores.values + offset), splat(scores.threshold))) continue;
        for (int32_t i = MAX(offset, first); i < offset + LANES; i++) {
            if (scores.values[i] >= scores.threshold) return i;
        }
    }
    return scores.count;
}

INLINE float get_log2_scale(float temperature) {
    return fminf((float)M_LOG2E / temperature, FLT_MAX);
}

cpu_exp_sums KERNEL(sum_exp)(cpu_scores scores, float max_score, float temperature, float cutoff) {
    float log2_scale = get_log2_scale(temperature);
    double total = 0, total_above = 0;
    /* Blocked summation, so that small terms are not lost when added to a large float32 sum. */
    for (int32_t first = 0; first < scores.count; first += 64 * LANES) {
        floats sum = {}, sum_above = {};
        for (int32_t i = first; i < MIN(scores.count, first + 64 * LANES); i += LANES) {
            floats score = load(scores.values + i);
            if (!any_at_least(score, splat(scores.threshold))) continue;
            ints weight = (ints)exp2_floats((score - max_score) * log2_scale);
            sum += (floats)(weight & (score >= scores.threshold));
            sum_above += (floats)(weight & (score > cutoff));
        }
        total += reduce_sum(sum);
        total_above += reduce_sum(sum_above);
    }
    return (cpu_exp_sums){(float)total, (float)total_above};
}

constexpr int NOISE_CHUNK = 32;

/* The top 31 random bits that sampling_uniform uses, for NOISE_CHUNK tokens from `first`. */
static void fill_noise(uint64_t key, int32_t first, int32_t *bits) {
    uint64_t counter = key + (uint64_t)first * 0x9e3779b97f4a7c15ULL;
    for (int i = 0; i < NOISE_CHUNK; i++, counter += 0x9e3779b97f4a7c15ULL) {
        bits[i] = (int32_t)(sampling_splitmix64(counter) >> 33);
    }
}

/* Between 1 and 1.07 times 2^x: a float's bit pattern interpolates linearly between powers of
 * two. */
INLINE floats approximate_exp2(floats x) {
    return (floats)round_to_ints(
        multiply_add(max_floats(splat(-80), x), splat(0x1p23f), splat(127 * 0x1p23f)));
}

/* A token's Gumbel noise is at most -log(uniform), so it can exceed best_value only if uniform <
 * exp(scaled score - best_value). This test needs no logarithm, and it rejects all but a few
 * tokens. */
int32_t KERNEL(sample_gumbel)(cpu_scores scores, float max_score, float temperature, uint64_t key) {
    float log2_scale = get_log2_scale(temperature), uniform_scale = INFINITY;
    float threshold = fmaxf(scores.threshold, max_score - (SAMPLING_MAX_GUMBEL + 4) * temperature);
    double best_value = -INFINITY;
    int32_t best_token = -1, noise[NOISE_CHUNK] = {}, noise_first = -NOISE_CHUNK;
    for (int32_t offset = 0; offset < scores.count; offset += LANES) {
        floats score = load(scores.values + offset);
        if (offset >= noise_first + NOISE_CHUNK) {
            if (!any_at_least(score, splat(threshold))) continue;
            fill_noise(key, noise_first = offset, noise);
        }
        floats limit = approximate_exp2((score - max_score) * log2_scale) * uniform_scale;
        floats uniform = to_floats(load_ints(noise + offset - noise_first));
        if (!any_at_least(limit, uniform)) continue;
        for (int32_t i = 0; i < LANES; i++) {
            if (score[i] < threshold || limit[i] < uniform[i]) continue;
            double value =
                ((double)score[i] - max_score) / temperature + sampling_gumbel(key, offset + i);
            if (value <= best_value) continue;
            best_value = value;
            best_token = offset + i;
            uniform_scale = (float)(0x1.01p31 * exp(-best_value));
        }
    }
    return best_token;
}
