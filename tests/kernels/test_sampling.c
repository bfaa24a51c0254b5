/* The reference's sampler draws from the distribution that each option describes. The other
 * backends choose the same tokens as the reference; test_backend.c checks that. */
#include "tests/support/testing.h"

#include "kernels/backend.h"
#include "kernels/batch/builder.h"

constexpr int VOCAB = 8;
constexpr int WIDTH = 32;
constexpr int DRAW_COUNT = 20000;
constexpr int BATCH_COUNT = 500;

static const double model[VOCAB] = {0.05, 0.3, 0.1, 0.02, 0.2, 0.1, 0.15, 0.08};

typedef struct {
    sampling_params sampler;
    const logit_bias_entry *bias_entries;
    const uint32_t *mask;
    int32_t path_count;   /* the row stands below this many rows of token 1 */
    bool varies_position; /* instead of the seed */
} draw_options;

static void run_sample(compute_backend *backend, const batch_header *, void *head) {
    backend->embed(backend, PASS_TARGET, ((const backend_matrix **)head)[0], 1,
                   (backend_output){0, OUTPUT_STORE});
    backend->sample(backend, (backend_input){0}, ((const backend_matrix **)head)[1]);
}

static void add_draw(batch_builder *b, const draw_options *o, int32_t sample_gumbel) {
    static const int32_t tokens[] = {0, 1, 1}, pages[DRAW_COUNT / 256 + 2] = {};
    batch_sequence_input input = {SEQ_DECODE,      0,          1 + o->path_count,
                                  tokens,          nullptr,    pages,
                                  COUNT_OF(pages), o->sampler, o->bias_entries};
    if (o->varies_position) input.context_length = sample_gumbel;
    if (!o->varies_position) input.sampler.seed = (uint64_t)sample_gumbel;
    if (input.sampler.top_p == 0) input.sampler.top_p = 1;
    if (input.sampler.repetition_penalty == 0) input.sampler.repetition_penalty = 1;
    batch_builder_add_sequence(b, &input);
    batch_builder_add_output(b, o->path_count, -1, o->mask, 1);
}

static void count_draws(const draw_options *o, int32_t *counts) {
    backend_config config = {{.hidden_size = WIDTH,
                              .vocab_size = VOCAB,
                              .buffers = {{WIDTH}},
                              .max_rows = 3 * BATCH_COUNT,
                              .max_sequences = BATCH_COUNT,
                              .max_kv_length = 2 * DRAW_COUNT,
                              .max_batch_bytes = 1 << 20,
                              .page_size = 256,
                              .has_lm_head = true}};
    error_msg err;
    compute_backend *backend = backend_reference.create(&config, &err);
    assert_ok(backend, &err);
    float weights[2][VOCAB][WIDTH] = {}; /* Every token embeds as the first unit vector. */
    const backend_matrix *matrices[2];
    for (int32_t token = 0; token < VOCAB; token++) {
        weights[0][token][0] = 1;
        weights[1][token][0] = (float)log(model[token]);
    }
    for (int i = 0; i < 2; i++) {
        weight_view w = {WEIGHT_F32, VOCAB, WIDTH, sizeof weights[i][0], (uint8_t *)weights[i]};
        matrices[i] = backend->create_matrix(backend, &w, &err);
    }
    static sample_output outputs[BATCH_COUNT];
    batch_builder b = {};
    for (int32_t first = 0; first < DRAW_COUNT; first += BATCH_COUNT) {
        batch_builder_begin(&b, 256);
        for (int32_t i = 0; i < BATCH_COUNT; i++) add_draw(&b, o, first + i);
        assert_ok(backend_run_step(backend, batch_builder_end(&b), run_sample, matrices,
                                   &(step_result){outputs}, &err),
                  &err);
        for (int32_t i = 0; i < BATCH_COUNT; i++) {
            token_logprob chosen = outputs[i].chosen;
            assert_in_range(chosen.token, 0, VOCAB - 1);
            assert_float_equal(chosen.logprob, log(model[chosen.token]), 1e-5);
            counts[chosen.token]++;
        }
    }
    batch_builder_free(&b);
    backend->destroy(backend);
}

static double chi_squared(draw_options o, const double *weights) {
    int32_t counts[VOCAB] = {};
    count_draws(&o, counts);
    double total = 0, sum = 0;
    for (int32_t token = 0; token < VOCAB; token++) total += weights[token];
    for (int32_t token = 0; token < VOCAB; token++) {
        double expected = DRAW_COUNT * weights[token] / total;
        if (counts[token] != expected) sum += pow(counts[token] - expected, 2) / expected;
    }
    return sum;
}

/* With seven degrees of freedom, chance passes this once in a thousand times. */
constexpr double CHI_SQUARED_LIMIT = 24.3;
#define assert_follows(options, ...)                                                               \
    assert_true(chi_squared(options, (const double[VOCAB]){__VA_ARGS__}) < CHI_SQUARED_LIMIT)
#define WITH(...) ((draw_options){__VA_ARGS__})

TEST(draws_follow_the_model_over_seeds_and_over_positions) {
    assert_true(chi_squared(WITH({.temperature = 1}), model) < CHI_SQUARED_LIMIT);
    assert_true(chi_squared(WITH({.temperature = 1}, .varies_position = true), model) <
                CHI_SQUARED_LIMIT);
    assert_true(chi_squared(WITH({.temperature = 1.1f}), model) > CHI_SQUARED_LIMIT);
}

TEST(temperature_is_a_power) {
    assert_follows(WITH({.temperature = 0.5f}), 25, 900, 100, 4, 400, 100, 225, 64);
    assert_follows(WITH({.temperature = 0}), 0, 1);
}

TEST(filters_keep_the_best_and_their_ties) {
    assert_follows(WITH({.temperature = 1, .top_k = 3}), 0, 30, 0, 0, 20, 0, 15);
    assert_follows(WITH({.temperature = 1, .top_k = 4}), 0, 30, 10, 0, 20, 10, 15);
    assert_follows(WITH({.temperature = 1, .top_p = 0.51f}), 0, 30, 0, 0, 20, 0, 15);
    assert_follows(WITH({.temperature = 1, .top_p = 0.66f}), 0, 30, 10, 0, 20, 10, 15);
    assert_follows(WITH({.temperature = 1, .min_p = 0.25f}), 0, 30, 10, 0, 20, 10, 15, 8);
}

TEST(filters_apply_after_temperature_and_top_p_after_top_k) {
    assert_follows(WITH({.temperature = 1, .top_k = 3, .top_p = 0.7f}), 0, 30, 0, 0, 20);
    assert_follows(WITH({.temperature = 0.5f, .top_p = 0.7f}), 0, 9, 0, 0, 4);
    assert_follows(WITH({.temperature = 0.5f, .min_p = 0.3f}), 0, 9, 0, 0, 4);
}

TEST(masks_and_bans_apply_before_filters) {
    static const uint32_t odd_tokens = 0xaa;
    static const logit_bias_entry bans[] = {{.token = 1, .min_position = 2},
                                            {.token = 4, .min_position = 1}};
    assert_follows(WITH({.temperature = 1, .top_k = 3}, .mask = &odd_tokens), 0, 30, 0, 0, 0, 10, 0,
                   8);
    assert_follows(WITH({.temperature = 1, .top_k = 2, .bias_entry_count = 2}, bans), 0, 0, 0, 0,
                   20, 0, 15);
}

/* Logits here are negative, so a repetition penalty of 2 squares a probability. */
TEST(penalties_count_the_history_and_the_path) {
    float halves = logf(2);
    logit_bias_entry bias_entries[] = {{.token = 1, .emitted_count = 1},
                                       {.token = 3, .bias = logf(5)},
                                       {.token = 4, .in_prompt = true}};
    sampling_params s = {.temperature = 1, .frequency_penalty = halves, .bias_entry_count = 3};
    assert_follows(WITH(s, bias_entries), 5, 15, 10, 10, 20, 10, 15, 8);
    assert_follows(WITH(s, bias_entries, .path_count = 2), 5, 3.75, 10, 10, 20, 10, 15, 8);
    s = (sampling_params){.temperature = 1, .presence_penalty = halves};
    assert_follows(WITH(s, .path_count = 2), 5, 15, 10, 2, 20, 10, 15, 8);
    s = (sampling_params){.temperature = 1, .repetition_penalty = 2, .bias_entry_count = 3};
    assert_follows(WITH(s, bias_entries), 5, 9, 10, 10, 4, 10, 15, 8);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_follow_the_model_over_seeds_and_over_positions),
        cmocka_unit_test(temperature_is_a_power),
        cmocka_unit_test(filters_keep_the_best_and_their_ties),
        cmocka_unit_test(filters_apply_after_temperature_and_top_p_after_top_k),
        cmocka_unit_test(masks_and_bans_apply_before_filters),
        cmocka_unit_test(penalties_count_the_history_and_the_path),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
