/* Quantizes weights at load time. The vector width is 4 on every processor, so all machines produce
 * the same codes. Each pass covers all groups of a super-block, so that their division latencies
 * overlap. A non-finite weight makes its group's scale NaN, so the error propagates. */
#include <assert.h>

#include "base/mem.h"
#include "kernels/quantization/codecs.h"
#include "kernels/quantization/half.h"

constexpr int GROUP_SIZE = 32;
constexpr int MAX_GROUPS = WEIGHT_SUPER_BLOCK_COLS / GROUP_SIZE;
constexpr int LANES = 4;

typedef float floats [[gnu::vector_size(4 * LANES)]];
typedef int32_t ints [[gnu::vector_size(4 * LANES)]];

static floats load_floats(const float *x) {
    floats v;
    memcpy(&v, x, sizeof v);
    return v;
}

static floats splat(float x) {
    return (floats){x, x, x, x};
}

/* min_floats and max_floats return b where a is NaN. GCC does not emit minps or maxps for the
 * generic form. */
#ifdef __SSE__
#define min_floats __builtin_ia32_minps
#define max_floats __builtin_ia32_maxps
#else
static inline floats min_floats(floats a, floats b) {
    return (floats)(((ints)a & (a < b)) | ((ints)b & ~(a < b)));
}

static inline floats max_floats(floats a, floats b) {
    return -min_floats(-a, -b);
}
#endif

static float reduce_sum(floats v) {
    return (v[0] + v[1]) + (v[2] + v[3]);
}

/* value = scale * code - min */
typedef struct {
    float scale, min;
} affine_params;

typedef struct {
    float low, high; /* low <= 0 <= high */
} range;

static range find_range(const float *x, int32_t n) {
    floats low = {}, high = {}, not_finite = {};
    for (int32_t i = 0; i < n; i += LANES) {
        low = min_floats(load_floats(x + i), low);
        high = max_floats(load_floats(x + i), high);
        not_finite += load_floats(x + i) * 0;
    }
    return (range){MIN(MIN(low[0], low[1]), MIN(low[2], low[3])) + reduce_sum(not_finite),
                   MAX(MAX(high[0], high[1]), MAX(high[2], high[3])) + reduce_sum(not_finite)};
}

static float reciprocal_or_zero(float scale) {
    return scale != 0 ? 1 / scale : 0;
}

/* Rounds to the nearest integers in [0, max_code]; NaN becomes 0. */
static inline ints round_and_clamp(floats x, float max_code) {
    return __builtin_convertvector(min_floats(max_floats(x + 0.5f, splat(0)), splat(max_code)),
                                   ints);
}

static void quantize_group(const float *restrict x, affine_params g, float max_code,
                           uint8_t *restrict codes) {
    float inverse_scale = reciprocal_or_zero(g.scale), offset = g.min * inverse_scale;
    int32_t int32_codes[GROUP_SIZE];
    for (int i = 0; i < GROUP_SIZE; i += LANES) {
        ints rounded = round_and_clamp(load_floats(x + i) * inverse_scale + offset, max_code);
        memcpy(int32_codes + i, &rounded, sizeof rounded);
    }
    for (int i = 0; i < GROUP_SIZE; i++) codes[i] = (uint8_t)int32_codes[i];
}

/* Least-squares sums over a group: x is a weight, and c its 4-bit code under an affine_params. */
typedef struct {
    float x, c, cc, xc;
} moments;

static moments compute_moments(const float *x, affine_params g) {
    float inverse_scale = reciprocal_or_zero(g.scale), offset = g.min * inverse_scale;
    floats sx = {}, sc = {}, scc = {}, sxc = {};
    for (int i = 0; i < GROUP_SIZE; i += LANES) {
        floats value = load_floats(x + i);
        floats code =
            __builtin_convertvector(round_and_clamp(value * inverse_scale + offset, 15), floats);
        sx += value;
        sc += code;
        scc += code * code;
        sxc += value * code;
    }
    return (moments){reduce_sum(sx), reduce_sum(sc), reduce_sum(scc), reduce_sum(sxc)};
}

static void quantize_q8_0(const float *x, const range *ranges, size_t group_count,
                          unpacked_block *out) {
    for (size_t g = 0; g < group_count; g++)
        out->scales[g] = f16_from_float(MAX(-ranges[g].low, ranges[g].high) / 127);
    /* Codes start at 1, because kernels that move signs between operands cannot negate the
     * quantized value -128. */
    for (size_t g = 0; g < group_count; g++) {
        float scale = f16_to_float(out->scales[g]);
        quantize_group(x + GROUP_SIZE * g, (affine_params){scale, 127 * scale}, 254,
                       out->codes + GROUP_SIZE * g);
    }
    for (size_t i = 0; i < WEIGHT_SUPER_BLOCK_COLS; i++) out->codes[i]++;
}

/* The weight of largest magnitude maps to the quantized value -8; a least-squares fit then refines
 * the scale. */
static void quantize_q4_0(const float *x, const range *ranges, size_t group_count,
                          unpacked_block *out) {
    moments m[MAX_GROUPS];
    for (size_t g = 0; g < group_count; g++) {
        float low = ranges[g].low, high = ranges[g].high;
        float scale = copysignf(MAX(-low, high), low + high) / -8;
        m[g] = compute_moments(x + GROUP_SIZE * g, (affine_params){scale, 8 * scale});
    }
    for (size_t g = 0; g < group_count; g++)
        out->scales[g] = f16_from_float(
            (m[g].xc - 8 * m[g].x) * reciprocal_or_zero(m[g].cc - 16 * m[g].c + 64 * GROUP_SIZE));
    for (size_t g = 0; g < group_count; g++) {
        float scale = f16_to_float(out->scales[g]);
        quantize_group(x + GROUP_SIZE * g, (affine_params){scale, 8 * scale}, 15,
                       out->codes + GROUP_SIZE * g);
    }
}

static void quantize_fp8(const float *restrict x, int32_t n, float *scale,
                         uint8_t *restrict codes) {
    range r = find_range(x, n);
    *scale = MAX(-r.low, r.high) / FP8_MAX;
    float inverse_scale = *scale > 0x1p-120f ? 1 / *scale : 0;
    for (int32_t g = 0; g < n; g += GROUP_SIZE)
        for (int i = 0; i < GROUP_SIZE; i++)
            codes[g + i] = fp8_from_float(x[g + i] * inverse_scale);
}

void weight_quantize_block(weight_type type, const float *values, int32_t column_count,
                           unpacked_block *out) {
    assert(column_count <= WEIGHT_SUPER_BLOCK_COLS);
    if (type == WEIGHT_FP8) {
        for (int32_t c = 0; c < column_count; c += 128)
            quantize_fp8(values + c, MIN(128, column_count - c), &out->float_scales[c / 32],
                         out->codes + c);
        return;
    }
    size_t group_count = (size_t)column_count / GROUP_SIZE;
    range ranges[MAX_GROUPS] = {};
    for (size_t g = 0; g < group_count; g++)
        ranges[g] = find_range(values + GROUP_SIZE * g, GROUP_SIZE);
    (type == WEIGHT_Q8_0 ? quantize_q8_0 : quantize_q4_0)(values, ranges, group_count, out);
}
