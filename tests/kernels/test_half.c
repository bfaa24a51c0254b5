/* Exhaustive tests of the BF16 and F16 conversions against the definitions of the formats. */
#include "tests/support/testing.h"

#include "kernels/quantization/half.h"

typedef struct {
    int fraction_bits, bias;
    uint16_t infinity;
    float (*to_float)(uint16_t);
    uint16_t (*from_float)(float);
} format;

/* Treats infinity's code as the next power of two, as IEEE 754 does when rounding. */
static double get_defined_value(const format *f, uint16_t code) {
    int exponent = code >> f->fraction_bits, fraction = code & ((1 << f->fraction_bits) - 1);
    if (exponent == 0) return ldexp(fraction, 1 - f->bias - f->fraction_bits);
    return ldexp(fraction + (1 << f->fraction_bits), exponent - f->bias - f->fraction_bits);
}

static void check_format(const format *f) {
    for (uint16_t code = 0; code < f->infinity; code++) {
        float value = (float)get_defined_value(f, code);
        assert_int_equal(float_to_bits(f->to_float(code)), float_to_bits(value));
        assert_int_equal(float_to_bits(f->to_float(code | 0x8000)), float_to_bits(-value));
        assert_int_equal(f->from_float(value), code);
        assert_int_equal(f->from_float(-value), code | 0x8000);
        float midpoint = (float)((value + get_defined_value(f, code + 1)) / 2);
        assert_int_equal(f->from_float(midpoint), code + code % 2);
        assert_int_equal(f->from_float(nextafterf(midpoint, 0)), code);
        assert_int_equal(f->from_float(nextafterf(midpoint, INFINITY)), code + 1);
    }
    assert_true(f->to_float(f->infinity) == INFINITY && isnan(f->to_float(f->infinity + 1)));
    assert_int_equal(f->from_float(-INFINITY), f->infinity | 0x8000);
    assert_true(isnan(f->to_float(f->from_float(float_from_bits(0x7f800001)))));
    assert_true(isnan(f->to_float(f->from_float(float_from_bits(0xffffffff)))));
}

TEST(bf16_is_exact_and_rounds_to_even) {
    check_format(&(format){7, 127, 0x7f80, bf16_to_float, bf16_from_float});
}

TEST(f16_is_exact_and_rounds_to_even) {
    check_format(&(format){10, 15, 0x7c00, f16_to_float, f16_from_float});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bf16_is_exact_and_rounds_to_even),
        cmocka_unit_test(f16_is_exact_and_rounds_to_even),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
