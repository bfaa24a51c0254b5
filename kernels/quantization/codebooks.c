/* Unpacks GGUF's IQ1, IQ2 and IQ3 blocks, in which an index selects 4 or 8 magnitudes from a
 * codebook. A code is the magnitude's rank, with the sign in bit 3; weights.c has the value
 * tables. */
#include <assert.h>
#include <pthread.h>

#include "base/mem.h"
#include "kernels/quantization/codebook_sets.h"
#include "kernels/quantization/codecs.h"

static uint8_t iq1[2048][8], iq2_xxs[256][8], iq2_xs[512][8], iq2_s[1024][8];
static uint8_t iq3_xxs[256][4], iq3_s[512][4];

static void expand_codebook(const uint64_t *set, size_t word_count, size_t radix,
                            size_t digit_count, uint8_t *digits) {
    for (size_t number = 0; number < 64 * word_count; number++) {
        if (!(set[number / 64] >> number % 64 & 1)) continue;
        for (size_t i = 0, quotient = number; i < digit_count; i++, quotient /= radix)
            *digits++ = (uint8_t)(quotient % radix);
    }
}

static void expand_codebooks(void) {
    expand_codebook(IQ1_SET, COUNT_OF(IQ1_SET), 3, 8, (uint8_t *)iq1);
    expand_codebook(IQ2_XXS_SET, COUNT_OF(IQ2_XXS_SET), 3, 8, (uint8_t *)iq2_xxs);
    expand_codebook(IQ2_XS_SET, COUNT_OF(IQ2_XS_SET), 3, 8, (uint8_t *)iq2_xs);
    expand_codebook(IQ2_S_SET, COUNT_OF(IQ2_S_SET), 3, 8, (uint8_t *)iq2_s);
    expand_codebook(IQ3_XXS_SET, COUNT_OF(IQ3_XXS_SET), 8, 4, (uint8_t *)iq3_xxs);
    expand_codebook(IQ3_S_SET, COUNT_OF(IQ3_S_SET), 8, 4, (uint8_t *)iq3_s);
}

/* Eight columns: their magnitudes in two halves, a sign bit for each, and their sub-scale. */
typedef struct {
    const uint8_t *low, *high;
    uint32_t signs, sub_scale;
} codeword;

static codeword make_codeword(const uint8_t *magnitudes, uint32_t signs, uint32_t sub_scale) {
    return (codeword){magnitudes, magnitudes + 4, signs, sub_scale};
}

/* Field `index` of `bits` bits, which divides 8, counted from the lowest bits of data[0]. */
static uint32_t read_field(const uint8_t *data, size_t bits, size_t index) {
    return data[index * bits / 8] >> index * bits % 8 & ((1U << bits) - 1);
}

/* The eighth sign makes the count of negative signs even. */
static uint32_t add_parity_sign(uint32_t signs) {
    return (signs & 127) | (uint32_t)__builtin_parity(signs & 127) << 7;
}

/* Columns [8 * i, 8 * i + 8) of a block. */
static codeword read_codeword(weight_type type, const uint8_t *in, size_t i) {
    uint32_t bits;
    switch (type) {
    case WEIGHT_IQ3_S:
        return (codeword){iq3_s[in[2 + 2 * i] | read_field(in + 66, 1, 2 * i) << 8],
                          iq3_s[in[3 + 2 * i] | read_field(in + 66, 1, 2 * i + 1) << 8], in[74 + i],
                          read_field(in + 106, 4, i / 4)};
    case WEIGHT_IQ3_XXS:
        bits = load_word(in + 66, i / 4);
        return (codeword){iq3_xxs[in[2 + 2 * i]], iq3_xxs[in[3 + 2 * i]],
                          add_parity_sign(bits >> i % 4 * 7), bits >> 28};
    case WEIGHT_IQ2_S:
        return make_codeword(iq2_s[in[2 + i] | read_field(in + 66, 2, i) << 8], in[34 + i],
                             read_field(in + 74, 4, i / 2));
    case WEIGHT_IQ2_XS:
        bits = load_half(in + 2 + 2 * i);
        return make_codeword(iq2_xs[bits & 511], add_parity_sign(bits >> 9),
                             read_field(in + 66, 4, i / 2));
    case WEIGHT_IQ2_XXS:
        bits = load_word(in + 2, i / 4 * 2 + 1);
        return make_codeword(iq2_xxs[in[2 + i / 4 * 8 + i % 4]], add_parity_sign(bits >> i % 4 * 7),
                             bits >> 28);
    case WEIGHT_IQ1_M:
        bits = read_field(in + 32, 4, i);
        return make_codeword(iq1[in[i] | (bits & 7) << 8], bits & 8 ? 255 : 0,
                             load_half(in + 48 + i / 8 * 2) >> i / 2 % 4 * 3 & 7);
    default:
        assert(type == WEIGHT_IQ1_S);
        bits = load_half(in + 34 + i / 4 * 2);
        return make_codeword(iq1[in[2 + i] | (bits >> i % 4 * 3 & 7) << 8], bits >> 15 ? 255 : 0,
                             bits >> 12 & 7);
    }
}

/* IQ1_M spreads its float16 scale over the top four bits of its last four 16-bit words. */
static uint16_t read_block_scale(weight_type type, const uint8_t *in) {
    if (type != WEIGHT_IQ1_M) return load_half(in);
    return (uint16_t)(in[49] >> 4 | (in[51] & 0xf0) | in[53] >> 4 << 8 | in[55] >> 4 << 12);
}

/* A weight is d * (2 * sub_scale + 1) * quantized value, divided by 4 for IQ3_XXS and by 8 for IQ1
 * and IQ2. */
void weight_unpack_codebook_block(weight_type type, const uint8_t *block, unpacked_block *out) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, expand_codebooks);
    for (size_t i = 0; i < WEIGHT_SUPER_BLOCK_COLS / 8; i++) {
        codeword word = read_codeword(type, block, i);
        for (size_t j = 0; j < 4; j++) {
            out->codes[8 * i + j] = (uint8_t)(word.low[j] | (word.signs >> j & 1) << 3);
            out->codes[8 * i + 4 + j] = (uint8_t)(word.high[j] | (word.signs >> (4 + j) & 1) << 3);
        }
        uint32_t multiplier = 2 * word.sub_scale + 1;
        if (type == WEIGHT_IQ3_S) {
            out->sub_scales[i / 4] = (int8_t)multiplier;
        } else {
            uint16_t half = f16_from_float((float)multiplier / WEIGHT_SUB_SCALE_DIVISOR);
            out->sub_scales[i / 2] = (int8_t)(half >> WEIGHT_SUB_SCALE_SHIFT);
        }
    }
    uint16_t scale = read_block_scale(type, block);
    if (type == WEIGHT_IQ3_S)
        out->scales[0] = scale;
    else /* Kept as float32: dividing a subnormal float16 would round it. */
        out->float_scales[0] =
            f16_to_float(scale) * WEIGHT_SUB_SCALE_DIVISOR / (type == WEIGHT_IQ3_XXS ? 4 : 8);
}
