/* Compares the demo target and draft models with float32 reference outputs from transformers and
 * from the DFlash authors' package. */
#include <math.h>

#include "tests/support/engine_fixture.h"
#include "tests/support/testing.h"

/* In BF16, transformers itself is within 0.1 of the reference above MIN_COMPARED_LOGPROB. */
constexpr double LOGPROB_TOLERANCE = 0.15;
constexpr int MIN_COMPARED_LOGPROB = -6;
constexpr double ROUNDS_TOLERANCE = 0.03;

static const int32_t STOP_IDS[] = {722, 720};

/* `expected` is a list of [token, logprob]. Returns the maximum absolute error over its entries
 * with a logprob of at least MIN_COMPARED_LOGPROB. */
static double compare_top_logprobs(const cJSON *expected, const token_logprob *top,
                                   int32_t top_logprob_count) {
    double max_error = 0;
    const cJSON *pair;
    cJSON_ArrayForEach (pair, expected) {
        double logprob = pair->child->next->valuedouble, found = -INFINITY;
        for (int32_t i = 0; i < top_logprob_count; i++) {
            if (top[i].token == pair->child->valueint) found = top[i].logprob;
        }
        if (logprob < MIN_COMPARED_LOGPROB) continue;
        if (!(fabs(found - logprob) <= LOGPROB_TOLERANCE)) {
            fail_msg("token %d: logprob %g, expected %g", pair->child->valueint, found, logprob);
        }
        max_error = fmax(max_error, fabs(found - logprob));
    }
    return max_error;
}

typedef struct {
    int32_t round_count, expected_round_count;
    double target_error, draft_error;
} golden_summary;

static void compare_case(const cJSON *c, const reply *r, golden_summary *total) {
    int_vec expected = engine_fixture_parse_ints(json_get(c, "output_ids"));
    assert_int_equal(r->tokens.n, expected.n);
    assert_memory_equal(r->tokens.items, expected.items, expected.n * sizeof *expected.items);
    const sample_output *score = r->scores.items;
    const cJSON *top;
    cJSON_ArrayForEach (top, json_get(c, "top5")) {
        total->target_error = fmax(total->target_error,
                                   compare_top_logprobs(top, score++->top, BATCH_MAX_TOP_LOGPROBS));
    }
    total->round_count += r->summary.round_count;
    vec_free(&expected);
}

static void compare_first_draft(const cJSON *record, const proposal *first, golden_summary *total) {
    int32_t depth = 0;
    const cJSON *top;
    cJSON_ArrayForEach (top, json_get(record, "first_two_rounds_top3")->child) {
        double error =
            compare_top_logprobs(top, first->candidates[depth++], BATCH_DRAFT_CANDIDATES);
        total->draft_error = fmax(total->draft_error, error);
    }
}

/* Runs all cases concurrently. The first proposals are in submission order. */
static golden_summary run_cases(const char *draft, engine_config options) {
    cJSON *cases = engine_fixture_read_golden();
    int32_t case_count = cJSON_GetArraySize(cases);
    options.max_batch_tokens = 4096;
    engine_fixture *r = engine_fixture_create(draft, options);
    reply *replies = mem_alloc((size_t)case_count, sizeof *replies);
    for (int32_t i = 0; i < case_count; i++) {
        const cJSON *c = cJSON_GetArrayItem(cases, i);
        int_vec prompt = engine_fixture_parse_ints(json_get(c, "prompt_ids"));
        generation_request request = reply_make_request(
            &replies[i], prompt.items, (int32_t)prompt.n, json_get(c, "max_new_tokens")->valueint);
        request.stop_ids = STOP_IDS;
        request.stop_id_count = COUNT_OF(STOP_IDS);
        request.top_logprob_count = BATCH_MAX_TOP_LOGPROBS;
        engine_fixture_submit(r, request);
        vec_free(&prompt);
    }
    engine_fixture_run(r);
    golden_summary total = {};
    for (int32_t i = 0; i < case_count; i++) {
        const cJSON *c = cJSON_GetArrayItem(cases, i);
        compare_case(c, &replies[i], &total);
        reply_free(&replies[i]);
        if (options.speculate != SPECULATE_CHAIN) continue;
        const cJSON *record = json_get(json_get(c, "drafts"), draft);
        total.expected_round_count += cJSON_GetArraySize(json_get(record, "tokens_per_round"));
        compare_first_draft(record, &r->proposals.items[i], &total);
    }
    print_message("%d cases; largest logprob error %.3f, the draft's %.3f; %d rounds\n", case_count,
                  total.target_error, total.draft_error, total.round_count);
    free(replies);
    engine_fixture_destroy(r);
    cJSON_Delete(cases);
    return total;
}

static void check_chain(const char *draft) {
    golden_summary total = run_cases(draft, (engine_config){.speculate = SPECULATE_CHAIN});
    print_message("the reference has %d rounds\n", total.expected_round_count);
    assert_true(abs(total.round_count - total.expected_round_count) <=
                ROUNDS_TOLERANCE * total.expected_round_count);
}

/* round_count is the expected value, from a float32 reference run with best-first trees. */
static void check_tree(int32_t row_count, int32_t round_count) {
    golden_summary total =
        run_cases("dflash", (engine_config){.speculate = SPECULATE_TREE, .tree_nodes = row_count});
    assert_true(total.round_count <= (1 + ROUNDS_TOLERANCE) * round_count);
}

TEST(target_matches_golden) {
    assert_int_equal(run_cases(nullptr, (engine_config){.speculate = SPECULATE_OFF}).round_count,
                     0);
}

TEST(dflash_chain_matches_golden) {
    check_chain("dflash");
}

TEST(sliding_dflash_chain_matches_golden) {
    check_chain("dflash-sliding");
}

TEST(dflash2_chain_matches_golden) {
    check_chain("dflash2");
}

TEST(tree_of_16_rows_matches_golden) {
    check_tree(16, 218);
}

TEST(tree_of_64_rows_matches_golden) {
    check_tree(64, 179);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(target_matches_golden),
        cmocka_unit_test(dflash_chain_matches_golden),
        cmocka_unit_test(sliding_dflash_chain_matches_golden),
        cmocka_unit_test(dflash2_chain_matches_golden),
        cmocka_unit_test(tree_of_16_rows_matches_golden),
        cmocka_unit_test(tree_of_64_rows_matches_golden),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
