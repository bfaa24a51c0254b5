/* Overflow tests for the CPU kernels' 16- and 32-bit integer accumulators. Random inputs stay far
 * from the limits; these inputs reach them, on every ISA that this machine supports. */
#include "tests/support/testing.h"

#include "base/mem.h"
#include "kernels/cpu/isa.h"

static const cpu_kernels *kernels;

static void assert_near(double actual, double expected, const char *label) {
    if (fabs(actual - expected) <= 1e-3 * fabs(expected)) return;
    fail_msg("%s: %g, expected %g", label, actual, expected);
}

constexpr int N = WEIGHT_SUPER_BLOCK_COLS;

/* Quantizes `inputs` into x, checks the quantization error, and replaces `inputs` with the
 * dequantized values. */
static void quantize_inputs(cpu_input_format format, float *inputs, cpu_int8_block *x) {
    kernels->pack_input(format, inputs, N / BLOCK_COLS, (uint8_t *)x, sizeof *x);
    for (const float *end = inputs + N; inputs < end; inputs += BLOCK_COLS, x++) {
        float abs_max = 0;
        for (int i = 0; i < BLOCK_COLS; i++) abs_max = fmaxf(abs_max, fabsf(inputs[i]));
        /* With INPUT_INT8_SPLIT, the scale derives from the largest pair sum. */
        assert_true(x->scale <= (format == INPUT_INT8_SPLIT ? 2 : 1) * abs_max / 126.99);
        for (uint32_t i = 0; i < BLOCK_COLS; i++) {
            bool has_remainder = format == INPUT_INT8_SPLIT && i / 4 == x->split_word;
            float dequantized =
                x->scale * (float)(x->values[i] + (has_remainder ? x->remainders[i % 4] : 0));
            assert_true(fabsf(dequantized - inputs[i]) <= 0.5001 * x->scale);
            if (format != INPUT_INT8_SPLIT && fabsf(inputs[i]) == abs_max)
                assert_near(dequantized, inputs[i], "the largest input");
            inputs[i] = dequantized;
        }
    }
}

/* Checks the GEMM for one weight row whose bytes are all `fill`, except for a float16 scale of 1 at
 * scale_offset in each block. */
static void check_product(weight_type type, size_t scale_offset, uint8_t fill,
                          const float *source_inputs) {
    uint8_t row[2 * N];
    alignas(64) uint8_t packed[2 * N * PANEL_ROWS] = {};
    weight_view w = {type, 1, N, weight_get_bytes(type, N), memset(row, fill, sizeof row)};
    size_t block_bytes = weight_get_bytes(type, weight_get_block_cols(type));
    for (; scale_offset < w.row_bytes; scale_offset += block_bytes) {
        row[scale_offset] = 0;
        row[scale_offset + 1] = 0x3c;
    }
    if (type == WEIGHT_Q6_K) memset(row + 192, 0xff, 16); /* Sub-scales must be nonzero. */
    for (size_t offset = 2; weight_get_layout(&w).has_mins && offset < w.row_bytes;
         offset += block_bytes) {
        row[offset] = row[offset + 1] = 0; /* The min follows the scale. */
    }
    cpu_matrix m = cpu_matrix_compute_layout(&w);
    m.data = packed;
    cpu_matrix_pack(&m, &w, 0);

    float values[N], inputs[N], out[PANEL_ROWS];
    cpu_int8_block x[N / BLOCK_COLS];
    weight_read_row(&w, 0, values);
    quantize_inputs(cpu_select_input_format(kernels, &m),
                    memcpy(inputs, source_inputs, sizeof inputs), x);
    kernels->multiply_codes(&m, 0, (cpu_tiles){(uint8_t *)x, 1, 1}, out);
    double expected = 0, abs_sum = 0;
    for (int i = 0; i < N; i++) {
        expected += (double)values[i] * inputs[i];
        abs_sum += fabsf(values[i] * inputs[i]);
    }
    if (abs_sum > 0 && fabs(out[0] - expected) <= 1e-6 * abs_sum) return; /* float32 sums */
    fail_msg("%s: %.9g, expected %.9g", weight_get_type_name(type), out[0], expected);
}

static void check_extreme_codes(const float *inputs) {
    check_product(WEIGHT_Q8_0, 0, 0x80, inputs);
    check_product(WEIGHT_Q8_0, 0, 0x7f, inputs);
    check_product(WEIGHT_Q4_1, 0, 0xff, inputs);
    check_product(WEIGHT_Q5_1, 0, 0xff, inputs);
    check_product(WEIGHT_Q4_K, 0, 0xff, inputs);
    check_product(WEIGHT_Q5_K, 0, 0xff, inputs);
    for (int fill = 0; fill <= 0xff; fill += 0xff) {
        check_product(WEIGHT_Q3_K, 108, fill, inputs);
        check_product(WEIGHT_Q4_0, 0, fill, inputs);
        check_product(WEIGHT_Q5_0, 0, fill, inputs);
        check_product(WEIGHT_IQ4_NL, 0, fill, inputs);
        check_product(WEIGHT_Q6_K, 208, fill, inputs);
    }
}

TEST(extreme_codes_times_extreme_inputs_do_not_overflow) {
    for (int input = -1; input <= 1; input += 2) {
        float inputs[N];
        for (int i = 0; i < N; i++) inputs[i] = (float)input;
        check_extreme_codes(inputs);
    }
}

/* Input pairs sum to 127, or to 254 in one word, and their values are multiples of 0.5. */
TEST(extreme_codes_times_pairs_rounded_away_from_zero_do_not_overflow) {
    for (uint64_t seed = 0; seed < 300; seed++) {
        uint64_t random = seed << 32;
        float inputs[N], sign = seed % 2 ? 1 : -1;
        for (int i = 0; i < N; i += 2) {
            int sum = i % BLOCK_COLS / 4 == (int)(seed / 2 % 9) ? 254 : 127;
            inputs[i] = sign * (float)random_below(&random, 2 * sum + 1) / 2;
            inputs[i + 1] = sign * (float)sum - inputs[i];
        }
        check_extreme_codes(inputs);
    }
}

TEST(non_finite_input_gives_non_finite_scale) {
    for (int i = 0; i < 2 * BLOCK_COLS; i++) {
        float inputs[BLOCK_COLS] = {1, -2, 3};
        inputs[i / 2] = i % 2 ? NAN : -INFINITY;
        cpu_int8_block x;
        kernels->pack_input(kernels->byte_code_input, inputs, 1, (uint8_t *)&x, sizeof x);
        assert_false(isfinite(x.scale));
        kernels->pack_input(INPUT_INT8, inputs, 1, (uint8_t *)&x, sizeof x);
        assert_false(isfinite(x.scale));
    }
}

/* Checks a full tile of identical keys, parallel to the queries, and identical values. */
static void check_uniform_tile(cpu_kv kv, int32_t query_count) {
    static int16_t queries[MAX_TILE_QUERIES * MAX_HEAD_DIM];
    static int32_t sums[MAX_TILE_QUERIES * MAX_HEAD_DIM];
    float head[MAX_HEAD_DIM], query_scales[MAX_TILE_QUERIES];
    for (int32_t i = 0; i < kv.head_dim; i++) head[i] = -0.5f;
    kv.data = mem_alloc(2, cpu_kv_get_values_offset(&kv));
    cpu_key_tile tile = {&kv, query_count, TILE_KEYS / SUBTILE_SLOTS, 0, queries, query_scales};
    for (int32_t slot = 0; slot < TILE_KEYS; slot++) {
        uint8_t *subtile = cpu_kv_get_keys(&kv, 0, 0, slot);
        kernels->store_kv_head(&kv, subtile, slot, true, head);
        kernels->store_kv_head(&kv, subtile + cpu_kv_get_values_offset(&kv), slot, false, head);
        tile.subtiles[slot / SUBTILE_SLOTS] = subtile;
    }
    for (int32_t q = 0; q < query_count; q++) {
        query_scales[q] = kernels->quantize_query(&kv, head, queries + q * kv.head_dim);
    }
    cpu_softmax_stats partial_stats[MAX_TILE_QUERIES];
    kernels->compute_attention_tile(&tile, partial_stats, sums);
    assert_near(partial_stats[0].exponent + log2f(partial_stats[0].row_sum / TILE_KEYS),
                0.25 * kv.head_dim, "score");
    float scaled[MAX_HEAD_DIM];
    for (int32_t i = 0; i < kv.head_dim; i++) scaled[i] = (float)sums[i] * partial_stats[0].scale;
    kernels->normalize_attention(&kv, scaled, partial_stats[0].row_sum, head);
    assert_near(head[0], -0.5, "mean value");
    free(kv.data);
}

TEST(attention_tile_with_extreme_values_does_not_overflow) {
    for (int32_t head_dim = 64; head_dim <= MAX_HEAD_DIM; head_dim *= 2) {
        for (int is_8bit = 0; is_8bit < 2; is_8bit++) {
            check_uniform_tile((cpu_kv){1, 1, head_dim, is_8bit}, 1);
            check_uniform_tile((cpu_kv){1, 1, head_dim, is_8bit}, MAX_TILE_QUERIES);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(extreme_codes_times_extreme_inputs_do_not_overflow),
        cmocka_unit_test(extreme_codes_times_pairs_rounded_away_from_zero_do_not_overflow),
        cmocka_unit_test(non_finite_input_gives_non_finite_scale),
        cmocka_unit_test(attention_tile_with_extreme_values_does_not_overflow),
    };
    const char *names[] = {"portable", "neon", "avx2", "avx-vnni", "avx512-vnni", "avx512"};
    int failed_count = 0;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        cpu_isa isa;
        error_msg err;
        setenv("GALLOP_CPU", names[i], 1);
        if (!cpu_isa_select(&isa, &err)) return 1;
        kernels = isa.kernels;
        if (kernels) failed_count += cmocka_run_group_tests_name(names[i], tests, nullptr, nullptr);
    }
    return failed_count;
}
