/* What every backend must do: agree with the reference on ragged shapes, and give a row the same
 * bits however it is scheduled. GALLOP_TEST_BACKEND names the backend (cpu by default), and an
 * argument selects tests by a pattern. Sizes are small enough for the CUDA simulator. */
#include "tests/support/testing.h"

#include <stdio.h>

#include "kernels/batch/builder.h"
#include "kernels/check/check.h"
#include "kernels/check/runner.h"
#include "tests/support/schedules.h"

static const backend_platform *platform;
static check_summary summary;

static const check_shape small = {
    WEIGHT_BF16,     .hidden_size = 64,  .intermediate_size = 96, .vocab_size = 77,
    .head_count = 2, .kv_head_count = 1, .head_dim = 64,          .page_size = 16,
    .window = 7,     .has_biases = true, .has_head_norms = true};

static void run_with(const check_case *c, backend_config config) {
    error_msg err;
    const check_shape *s = &c->shape;
    if (check_case_run(platform, &config, c, &summary, &err)) return;
    fail_msg("%s, hidden %d, %d/%d heads of %d, pages of %d, first sequence %d+%d: %s",
             weight_get_type_name(s->type), s->hidden_size, s->head_count, s->kv_head_count,
             s->head_dim, s->page_size, c->batches[0].seqs[0].context_length,
             c->batches[0].seqs[0].row_count, err.text);
}

static void run(const check_case *c) {
    run_with(c, (backend_config){.thread_count = 2});
}

TEST(self_check_passes) {
    error_msg err;
    assert_ok(backend_run_self_check(platform, &(backend_config){.thread_count = 2}, nullptr,
                                     nullptr, &err),
              &err);
}

TEST(any_number_of_generated_rows_matches) {
    static const int32_t counts[] = {1, 2, 3, 4, 7, 8, 9, 16, 17, 33, 64, 65, 130};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        check_case c = {small, .batches = {{.block_size = 2 + (int32_t)i}}, .seed = i};
        for (int32_t left = counts[i], seq = 0; left > 0; left -= BATCH_MAX_TREE_ROWS, seq++) {
            int32_t context_length = 5 * (int32_t)i + 3 * seq;
            c.batches[0].seqs[seq] =
                (check_seq){SEQ_DECODE, context_length, MIN(left, BATCH_MAX_TREE_ROWS)};
        }
        run(&c);
    }
}

TEST(any_number_of_prompt_rows_matches) {
    static const int32_t counts[] = {1, 5, 31, 64, 130};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        check_batch batch = {{{SEQ_PREFILL, i % 2 ? 0 : 27, counts[i]}}, .block_size = 4};
        run(&(check_case){small, {batch}, .seed = i});
    }
}

static const check_batch mixed = {
    {{SEQ_DECODE, 83, 11}, {SEQ_DECODE, 0, 1}, {SEQ_PREFILL, 30, 19}, {SEQ_PREFILL, 0, 2}},
    .block_size = 5};

TEST(mixed_batches_match_in_every_mode) {
    check_case c = {small, {mixed}};
    run_with(&c, (backend_config){.thread_count = 1});
    run_with(&c, (backend_config){.thread_count = 5, .no_graphs = true});
}

TEST(every_head_layout_matches) {
    static const int32_t layouts[][3] = {{2, 2, 64},  {1, 1, 128}, {4, 2, 128},
                                         {9, 3, 64},  {4, 1, 128}, {5, 1, 64},
                                         {7, 1, 128}, {8, 1, 64},  {16, 1, 64}};
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        check_case c = {small, {mixed}, .seed = i};
        c.shape.head_count = layouts[i][0];
        c.shape.kv_head_count = layouts[i][1];
        c.shape.head_dim = layouts[i][2];
        c.shape.has_biases = i % 2;
        c.shape.has_head_norms = i % 3;
        run(&c);
    }
}

TEST(every_page_size_matches) {
    for (int32_t page_size = 32; page_size <= 256; page_size *= 2) {
        check_batch batch = {{{SEQ_DECODE, page_size - 3, 9}, {SEQ_PREFILL, page_size - 20, 37}},
                             .block_size = 17};
        check_case c = {small, {batch}};
        c.shape.page_size = page_size;
        run(&c);
    }
}

TEST(wide_layers_match) {
    check_batch few = {{{SEQ_DECODE, 2, 3}}, .block_size = 2};
    check_batch many = {{{SEQ_DECODE, 2, 9}, {SEQ_PREFILL, 0, 9}}, .block_size = 3};
    check_case c = {small, {few, many}};
    c.shape.hidden_size = 1056;
    run(&c);
    c.shape.hidden_size = 32;
    c.shape.intermediate_size = 4192;
    run(&c);
}

TEST(every_float_type_matches) {
    for (weight_type type = WEIGHT_F16; type <= WEIGHT_F32; type++) {
        check_case c = {small, {mixed, {{{SEQ_DECODE, 9, 1}}, .block_size = 2}}};
        c.shape.type = type;
        run(&c);
    }
}

/* Every matrix has whole blocks of any type. */
static check_shape make_quantized_shape(weight_type type) {
    check_shape shape = small;
    shape.type = type;
    shape.hidden_size = 256;
    shape.intermediate_size = 512;
    shape.vocab_size = 72;
    shape.head_count = 4;
    return shape;
}

static const check_batch one_row = {{{SEQ_DECODE, 3, 1}}, .block_size = 2};
static const check_batch few_rows = {{{SEQ_DECODE, 0, 5}, {SEQ_PREFILL, 0, 13}}, .block_size = 2};

TEST(every_quantized_type_matches) {
    for (weight_type type = WEIGHT_Q8_0; type < WEIGHT_TYPE_COUNT; type++) {
        run(&(check_case){make_quantized_shape(type), {one_row, few_rows}, .seed = type});
    }
}

TEST(quantized_types_match_in_odd_shapes_and_mixed) {
    static const weight_type types[] = {WEIGHT_Q8_0, WEIGHT_Q4_1, WEIGHT_FP8, WEIGHT_AWQ,
                                        WEIGHT_NVFP4_PLANAR};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        check_case c = {small, {{{{SEQ_DECODE, 7, 35}, {SEQ_PREFILL, 0, 70}}, .block_size = 3}}};
        c.shape.type = types[i];
        c.shape.hidden_size = 160;
        run(&c);
    }
    for (weight_type type = WEIGHT_F16; type < WEIGHT_TYPE_COUNT; type += 5) {
        check_case c = {make_quantized_shape(type), {few_rows}};
        c.shape.mixes_types = true;
        run(&c);
    }
}

/* Each of these and the next type share a packing, but not a table of levels. */
TEST(gate_and_up_with_different_levels_match) {
    constexpr int GATE_INDEX = 6; /* after q, k, v, o, the embedding and fc */
    static const weight_type gate_types[] = {WEIGHT_IQ4_XS, WEIGHT_IQ3_XXS};
    for (size_t i = 0; i < COUNT_OF(gate_types); i++) {
        check_case c = {make_quantized_shape(gate_types[i] - GATE_INDEX), {one_row}};
        c.shape.mixes_types = true;
        run(&c);
    }
}

static check_shape make_moe_shape(check_shape shape, int32_t n, int32_t active_expert_count,
                                  int32_t size) {
    shape.expert_count = n;
    shape.active_expert_count = active_expert_count;
    shape.expert_size = size;
    return shape;
}

TEST(experts_match) {
    check_batch skewed = {{{SEQ_DECODE, 0, 20}, {SEQ_PREFILL, 0, 170}}, .block_size = 2};
    run(&(check_case){make_moe_shape(small, 3, 1, 96), {one_row, skewed}});
    run(&(check_case){make_moe_shape(small, 4, 4, 32), {few_rows}});
    check_case many = {make_moe_shape(small, 150, 8, 32), {one_row, few_rows}};
    many.shape.hidden_size = 160;
    run(&many);
}

TEST(quantized_experts_match) {
    check_case c = {make_moe_shape(make_quantized_shape(WEIGHT_Q4_K), 4, 2, 256),
                    {one_row, few_rows}};
    run(&c);
    c.shape.mixes_types = true;
    run(&c);
    run(&(check_case){make_moe_shape(make_quantized_shape(WEIGHT_FP8), 5, 2, 96), {few_rows}});
}

static check_shape make_hybrid_shape(check_shape shape, int32_t key_head_count,
                                     int32_t value_head_count) {
    shape.head_dim = 256;
    shape.delta_key_heads = key_head_count;
    shape.delta_value_heads = value_head_count;
    return shape;
}

TEST(hybrids_match) {
    check_batch long_sequences = {{{SEQ_DECODE, 140, 64}, {SEQ_PREFILL, 0, 70}}, .block_size = 2};
    run(&(check_case){make_hybrid_shape(small, 1, 1), {one_row, long_sequences}});
    check_case c = {make_hybrid_shape(small, 2, 6),
                    {{{{SEQ_DECODE, 9, 4}, {SEQ_PREFILL, 0, 2}}, .block_size = 2}}};
    c.shape.head_count = 6;
    c.shape.kv_8bit = true;
    run(&c);
    c = (check_case){make_hybrid_shape(make_quantized_shape(WEIGHT_F32), 1, 2), {few_rows}};
    c.shape.mixes_types = true;
    run(&c);
}

TEST(eight_bit_kv_matches) {
    check_case c = {small,
                    {mixed, {{{SEQ_DECODE, 300, 9}, {SEQ_PREFILL, 40, 70}}, .block_size = 9}}};
    c.shape.kv_8bit = true;
    run(&c);
    c.shape.head_dim = 128;
    run(&c);
}

/* Trees whose rows lie on both sides of any tile or split boundary, and a window across one. */
TEST(long_contexts_match) {
    static const int32_t context_lengths[][3] = {
        {14, 30, 46}, {62, 78, 126}, {254, 270, 510}, {1020, 2060, 1}};
    for (size_t i = 0; i < COUNT_OF(context_lengths); i++) {
        check_batch batch = {{{SEQ_DECODE, context_lengths[i][0], 14},
                              {SEQ_DECODE, context_lengths[i][1], 9},
                              {SEQ_PREFILL, context_lengths[i][2], 21}},
                             .block_size = 4};
        check_case c = {small, {batch}, .seed = i};
        c.shape.hidden_size = 32;
        c.shape.page_size = 32;
        c.shape.window = i % 2 ? 300 : 33;
        run(&c);
    }
}

TEST(a_block_may_be_longer_than_the_deepest_proposal) {
    run(&(check_case){small, {{{{SEQ_DECODE, 40, 2}, {SEQ_DECODE, 1, 4}}, .block_size = 32}}});
}

/* A backend that replays recorded steps must take everything that varies from the new batch. */
TEST(batches_of_one_shape_can_differ) {
    run(&(check_case){small,
                      {{{{SEQ_DECODE, 3, 6}, {SEQ_DECODE, 20, 2}}, .block_size = 4},
                       {{{SEQ_DECODE, 31, 2}, {SEQ_DECODE, 0, 6}}, .block_size = 4},
                       {{{SEQ_DECODE, 290, 4}, {SEQ_DECODE, 9, 4}}, .block_size = 4},
                       {{{SEQ_DECODE, 5, 7}}, .block_size = 7}}});
}

TEST(every_sampling_option_matches) {
    static const int32_t sizes[][2] = {{21, 30}, {257, 30}, {1000, 12}, {9001, 4}};
    check_batch batch = {{{SEQ_DECODE, 0, 7},
                          {SEQ_DECODE, 9, 1},
                          {SEQ_DECODE, 4, 5},
                          {SEQ_DECODE, 1, 2},
                          {SEQ_PREFILL, 0, 3}},
                         .block_size = 3};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        check_case c = {small, {batch}, .sampling_case_count = sizes[i][1], .seed = i};
        c.shape.hidden_size = 32;
        c.shape.vocab_size = sizes[i][0];
        run(&c);
    }
}

TEST(allocations_equal_the_size_functions) {
    check_shape shape = make_hybrid_shape(make_moe_shape(small, 3, 2, 32), 1, 2);
    check_model *model =
        schedules_create_model(platform, &shape, (backend_config){.thread_count = 2}, 100);
    assert_int_equal(model->backend->get_allocated_bytes(model->backend), model->planned_bytes);
    check_model_destroy(model);
}

static void run_last_layer(compute_backend *backend, const batch_header *, void *context) {
    const check_invocation *invocation = context;
    const check_model *m = invocation->model;
    const backend_input normed = {CHECK_HIDDEN, m->attention_norm};
    const backend_output residual = {CHECK_HIDDEN, OUTPUT_ADD};
    backend->embed(backend, PASS_TARGET, m->table, 8, (backend_output){CHECK_HIDDEN, OUTPUT_STORE});
    backend->qkv_rope(backend, PASS_TARGET, normed, &m->qkv[0], CHECK_QUERY);
    if (invocation->flags)
        backend->gather_output_rows(backend, (backend_buffer[]){CHECK_HIDDEN, CHECK_QUERY}, 2);
    invocation_run_attention(backend, PASS_TARGET, invocation, &m->qkv[0]);
    backend->output_gate(backend, PASS_TARGET, normed, m->qkv[0].q, CHECK_ATTENTION_OUTPUT);
    backend->linear(backend, PASS_TARGET, (backend_input){CHECK_ATTENTION_OUTPUT}, m->o, residual);
    backend->moe(backend, PASS_TARGET, (backend_input){CHECK_HIDDEN, m->moe_norm}, &m->experts,
                 residual);
    backend->sample(backend, (backend_input){CHECK_HIDDEN, m->final_norm}, m->table);
}

TEST(gathering_output_rows_changes_no_output) {
    check_shape shape = make_hybrid_shape(make_moe_shape(small, 3, 2, 32), 1, 2);
    check_model *model =
        schedules_create_model(platform, &shape, (backend_config){.thread_count = 2}, 48);
    batch_builder builder = {};
    for (uint64_t seed = 0; model->backend->gather_output_rows && seed < 40; seed++) {
        uint64_t random = seed << 32;
        batch_builder_begin(&builder, shape.page_size);
        for (int32_t seq = 0; seq < 4; seq++) {
            bool is_tree = seq < (int32_t)(seed % 3);
            int32_t tokens[40], pages[] = {3 * seq, 3 * seq + 1, 3 * seq + 2};
            int32_t row_count = 1 + random_below(&random, is_tree ? BATCH_MAX_TREE_DEPTH : 40);
            for (int32_t row = 0; row < row_count; row++) tokens[row] = random_below(&random, 77);
            batch_sequence_input input = {is_tree ? SEQ_DECODE : SEQ_PREFILL, 0, row_count, tokens};
            input.pages = pages;
            input.page_count = COUNT_OF(pages);
            input.sampler =
                (sampling_params){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
            batch_builder_add_sequence(&builder, &input);
            for (int32_t row = 0; row < row_count; row++) {
                if (is_tree || !random_below(&random, 12))
                    batch_builder_add_output(&builder, row, -1, nullptr, 0);
            }
        }
        const batch_header *p = batch_builder_end(&builder);
        token_logprob chosen[2][160];
        for (uint32_t gathers = 0; gathers < 2; gathers++) {
            error_msg err;
            assert_ok(check_model_run(model, p, run_last_layer, gathers, &err), &err);
            for (int32_t i = 0; i < p->output_count; i++)
                chosen[gathers][i] = model->result.outputs[i].chosen;
        }
        assert_memory_equal(chosen[0], chosen[1], (size_t)p->output_count * sizeof(token_logprob));
    }
    bool has_run = model->backend->gather_output_rows;
    batch_builder_free(&builder);
    check_model_destroy(model);
    if (!has_run) skip();
}

#define THREADS(threads) {.thread_count = (threads)}

TEST(bits_ignore_chunks_threads_pages_and_hints) {
    static const schedule schedules[] = {
        {100, 100, 0, false, 16, THREADS(1)},
        {100, 37, 0, false, 64, THREADS(2), VARIANT_NO_HINTS},
        {100, 7, 0, false, 256, THREADS(3), VARIANT_WRONG_HINTS},
        {100, 64, 0, true, 32, THREADS(7)},
    };
    assert_same_bits(platform, &small, 100, schedules, COUNT_OF(schedules));
}

TEST(bits_are_the_same_in_a_prompt_in_decode_and_in_trees) {
    static const schedule schedules[] = {
        {100, 100, 0, false, 16, THREADS(2)},
        {70, 100, 1, false, 16, THREADS(2)},
        {0, 0, 13, false, 32, THREADS(1)},
        {30, 100, 64, true, 16, THREADS(3)},
    };
    check_shape shape = small;
    assert_same_bits(platform, &shape, 100, schedules, COUNT_OF(schedules));
    shape.head_count = 4;
    shape.head_dim = 128;
    assert_same_bits(platform, &shape, 100, schedules, COUNT_OF(schedules) - 1);
}

TEST(bits_are_the_same_in_wide_layers) {
    static const schedule schedules[] = {
        {20, 20, 0, false, 16, THREADS(1)},
        {17, 5, 1, false, 16, THREADS(4)},
        {14, 20, 12, true, 16, THREADS(2), VARIANT_NO_HINTS},
    };
    check_shape shape = small;
    shape.hidden_size = 1056;
    assert_same_bits(platform, &shape, 20, schedules, COUNT_OF(schedules));
}

TEST(bits_are_the_same_with_quantized_weights) {
    static const schedule schedules[] = {
        {20, 20, 0, false, 16, THREADS(1)},
        {12, 12, 1, false, 16, THREADS(2)},
        {12, 5, 7, true, 16, THREADS(3), VARIANT_NO_HINTS},
    };
    for (weight_type type = WEIGHT_Q8_0; type < WEIGHT_TYPE_COUNT; type += 7) {
        check_shape shape = make_quantized_shape(type);
        shape.mixes_types = true;
        assert_same_bits(platform, &shape, 20, schedules, COUNT_OF(schedules));
    }
}

TEST(bits_are_the_same_with_experts) {
    static const schedule schedules[] = {
        {90, 90, 0, false, 16, THREADS(1)},
        {80, 33, 1, false, 16, THREADS(2), VARIANT_NO_HINTS},
        {40, 40, 21, true, 16, THREADS(3)},
    };
    check_shape shape = make_moe_shape(small, 7, 3, 64);
    assert_same_bits(platform, &shape, 90, schedules, COUNT_OF(schedules));
}

TEST(bits_are_the_same_with_recurrent_state) {
    static const schedule schedules[] = {
        {40, 40, 0, false, 16, THREADS(1)},
        {33, 2, 1, false, 16, THREADS(2), VARIANT_NO_HINTS},
        {7, 7, 14, true, 16, THREADS(3)},
    };
    check_shape shape = make_hybrid_shape(small, 1, 2);
    assert_same_bits(platform, &shape, 40, schedules, COUNT_OF(schedules));
}

TEST(bits_are_the_same_with_eight_bit_kv) {
    static const schedule schedules[] = {
        {100, 100, 0, false, 16, THREADS(1)},
        {20, 7, 19, true, 32, THREADS(2)},
    };
    check_shape shape = small;
    shape.kv_8bit = true;
    assert_same_bits(platform, &shape, 100, schedules, COUNT_OF(schedules));
}

TEST(bits_are_the_same_across_long_splits) {
    static const schedule schedules[] = {
        {550, 128, 0, false, 16, THREADS(2)},
        {500, 100, 20, true, 64, THREADS(3)},
    };
    check_shape shape = small;
    shape.hidden_size = 32;
    assert_same_bits(platform, &shape, 550, schedules, COUNT_OF(schedules));
}

/* The windows end inside the last 32 keys, and beyond a key tile and a split. */
TEST(bits_are_the_same_with_a_sliding_window) {
    static const schedule schedules[] = {
        {330, 128, 0, false, 16, THREADS(2), VARIANT_WINDOW},
        {290, 37, 20, true, 32, THREADS(3), VARIANT_WINDOW},
    };
    check_shape shape = small;
    shape.hidden_size = 32;
    for (shape.window = 7; shape.window < 200; shape.window += 143) {
        assert_same_bits(platform, &shape, 330, schedules, COUNT_OF(schedules));
    }
}

TEST(generated_rows_ignore_speculation_and_graphs) {
    static const schedule schedules[] = {
        {50, 50, 1, false, 16, {.thread_count = 2}},
        {50, 50, 24, false, 16, {.thread_count = 2, .no_graphs = true}},
        {50, 50, 5, false, 16, {.thread_count = 2}},
    };
    assert_same_bits(platform, &small, 85, schedules, COUNT_OF(schedules));
    static const schedule with_prompts_beside[] = {
        {0, 0, 1, false, 16, {.thread_count = 2}},
        {0, 0, 6, true, 16, {.thread_count = 2}},
    };
    assert_same_bits(platform, &small, 24, with_prompts_beside, COUNT_OF(with_prompts_beside));
}

static const backend_platform *find_platform(const char *name) {
    const backend_platform *kinds[] = {&backend_cpu, &backend_cuda, &backend_reference};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (!name || strcmp(kinds[i]->name, name) == 0) return kinds[i];
    }
    return nullptr;
}

int main(int argc, char **argv) {
    const char *name = getenv("GALLOP_TEST_BACKEND");
    platform = find_platform(name);
    if (!platform) {
        fprintf(stderr, "GALLOP_TEST_BACKEND must be cpu, cuda or reference\n");
        return 2;
    }
    error_msg err;
    if (platform->get_device_count(&err) == 0) return 77; /* ctest reports a skip. */
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(self_check_passes),
        cmocka_unit_test(any_number_of_generated_rows_matches),
        cmocka_unit_test(any_number_of_prompt_rows_matches),
        cmocka_unit_test(mixed_batches_match_in_every_mode),
        cmocka_unit_test(every_head_layout_matches),
        cmocka_unit_test(every_page_size_matches),
        cmocka_unit_test(wide_layers_match),
        cmocka_unit_test(every_float_type_matches),
        cmocka_unit_test(every_quantized_type_matches),
        cmocka_unit_test(quantized_types_match_in_odd_shapes_and_mixed),
        cmocka_unit_test(gate_and_up_with_different_levels_match),
        cmocka_unit_test(experts_match),
        cmocka_unit_test(quantized_experts_match),
        cmocka_unit_test(hybrids_match),
        cmocka_unit_test(eight_bit_kv_matches),
        cmocka_unit_test(long_contexts_match),
        cmocka_unit_test(a_block_may_be_longer_than_the_deepest_proposal),
        cmocka_unit_test(batches_of_one_shape_can_differ),
        cmocka_unit_test(every_sampling_option_matches),
        cmocka_unit_test(allocations_equal_the_size_functions),
        cmocka_unit_test(gathering_output_rows_changes_no_output),
        cmocka_unit_test(bits_ignore_chunks_threads_pages_and_hints),
        cmocka_unit_test(bits_are_the_same_in_a_prompt_in_decode_and_in_trees),
        cmocka_unit_test(bits_are_the_same_in_wide_layers),
        cmocka_unit_test(bits_are_the_same_with_quantized_weights),
        cmocka_unit_test(bits_are_the_same_with_experts),
        cmocka_unit_test(bits_are_the_same_with_recurrent_state),
        cmocka_unit_test(bits_are_the_same_with_eight_bit_kv),
        cmocka_unit_test(bits_are_the_same_across_long_splits),
        cmocka_unit_test(bits_are_the_same_with_a_sliding_window),
        cmocka_unit_test(generated_rows_ignore_speculation_and_graphs),
    };
    int failed_count = cmocka_run_group_tests(tests, nullptr, nullptr);
    for (size_t i = 0; i < CHECK_MAX_OPERATIONS && summary.operations[i].name; i++) {
        printf("%-36s worst error %3.0f%% of its tolerance\n", summary.operations[i].name,
               100 * summary.operations[i].error_ratio);
    }
    return failed_count;
}
