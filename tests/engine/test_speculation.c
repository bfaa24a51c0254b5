/* Tests the choices of SPECULATE_AUTO in simulated time. */
#include "tests/support/scheduler_fixture.h"
#include "tests/support/testing.h"

typedef struct {
    double row_s;
    int32_t stream_count, draft_accuracy_percent;
    double expert_s;
    bool is_gpu; /* use a GPU's prior for row_cost_fraction */
} scenario;

static void run_streams(scheduler_fixture *fixture, int32_t stream_count, int32_t max_tokens) {
    reply *replies = mem_alloc((size_t)stream_count, sizeof *replies);
    for (int32_t i = 0; i < stream_count; i++) {
        int_vec prompt = make_random_tokens(&fixture->model.random, 20);
        scheduler_fixture_submit(fixture,
                                 reply_make_request(&replies[i], prompt.items, 20, max_tokens));
        vec_free(&prompt);
    }
    scheduler_fixture_run(fixture);
    for (int32_t i = 0; i < stream_count; i++) reply_free(&replies[i]);
    free(replies);
}

static scheduler_fixture create_timed_fixture(speculate_mode mode, int32_t tree_rows, scenario s) {
    scheduler_config config = scheduler_fixture_make_config(mode, 1024);
    config.speculation.tree_rows = tree_rows;
    if (s.is_gpu) config.speculation.row_cost_fraction = 0.003;
    config.speculation.expert_cost_fraction = s.expert_s / (1 + s.expert_s);
    config.speculation.expert_selection_probability = FAKE_EXPERT_SELECTION_PROBABILITY;
    scheduler_fixture fixture = scheduler_fixture_create(config);
    fixture.model.expert_s = s.expert_s;
    fixture.model.row_s = s.row_s;
    fixture.model.draft_s = 0.2;
    fixture.model.draft_accuracy_percent = s.draft_accuracy_percent;
    return fixture;
}

static double time_decoding(scheduler_fixture *fixture, int32_t stream_count) {
    fixture->model.elapsed_s = 0;
    for (int32_t i = 0; i < (stream_count == 1 ? 20 : 4); i++)
        run_streams(fixture, stream_count, 200);
    return fixture->model.elapsed_s;
}

static double simulate_decode_seconds(speculate_mode mode, int32_t tree_rows, scenario s) {
    scheduler_fixture fixture = create_timed_fixture(mode, tree_rows, s);
    double seconds = time_decoding(&fixture, s.stream_count);
    scheduler_fixture_free(&fixture);
    return seconds;
}

static double measure_fraction_of_best(scenario s) {
    double best = fmin(simulate_decode_seconds(SPECULATE_OFF, 1, s),
                       simulate_decode_seconds(SPECULATE_CHAIN, 16, s));
    for (int32_t rows = 2; rows <= 64; rows *= 2) {
        best = fmin(best, simulate_decode_seconds(SPECULATE_TREE, rows, s));
    }
    double fraction = best / simulate_decode_seconds(SPECULATE_AUTO, 64, s);
    print_message(
        "row cost %g, expert cost %g, %d streams, draft accuracy %d%%: %.3f of the best speed\n",
        s.row_s, s.expert_s, s.stream_count, s.draft_accuracy_percent, fraction);
    return fraction;
}

static const int32_t STREAM_COUNTS[] = {1, 8, 32}, ACCURACY_PERCENTS[] = {0, 50, 80};

/* Row costs range from a GPU's to a slow CPU's, and draft accuracy from 0 to 80%. */
TEST(auto_is_close_to_the_best_fixed_setting) {
    const double row_costs[] = {0.002, 0.03, 0.3};
    double min_fraction = 1;
    for (int i = 0; i < 27; i++) {
        min_fraction =
            fmin(min_fraction,
                 measure_fraction_of_best((scenario){row_costs[i / 9], STREAM_COUNTS[i / 3 % 3],
                                                     ACCURACY_PERCENTS[i % 3]}));
    }
    assert_true(min_fraction >= 0.95);
}

/* As in Qwen3-30B-A3B: the second row costs over half as much as the first, and the hundredth
 * almost nothing. */
TEST(auto_accounts_for_moe_expert_cost) {
    double min_fraction = 1;
    for (int i = 0; i < 18; i++) {
        min_fraction =
            fmin(min_fraction,
                 measure_fraction_of_best((scenario){i < 9 ? 0.005 : 0.1, STREAM_COUNTS[i / 3 % 3],
                                                     ACCURACY_PERCENTS[i % 3], 1.5, i < 9}));
    }
    assert_true(min_fraction >= 0.95);
}

TEST(auto_resumes_drafting_when_beneficial) {
    scenario s = {0.03, 1, 80};
    scheduler_fixture fixture = create_timed_fixture(SPECULATE_AUTO, 64, s);
    fixture.model.draft_accuracy_percent = 0;
    time_decoding(&fixture, 1);
    fixture.model.draft_accuracy_percent = s.draft_accuracy_percent;
    double slowdown = time_decoding(&fixture, 1) / simulate_decode_seconds(SPECULATE_AUTO, 64, s);
    print_message("%.3f times the time of a fresh start\n", slowdown);
    assert_true(slowdown < 1.2);
    scheduler_fixture_free(&fixture);
}

/* With zero draft accuracy and a high row cost, SPECULATE_AUTO stops drafting unless always_draft
 * is set. */
TEST(always_draft_verifies_a_block_every_round_at_any_cost) {
    for (int always_draft = 0; always_draft < 2; always_draft++) {
        scheduler_config config = scheduler_fixture_make_config(SPECULATE_AUTO, 1024);
        config.speculation.always_draft = always_draft;
        scheduler_fixture fixture = scheduler_fixture_create(config);
        fixture.model.row_s = 0.3;
        fixture.model.draft_s = 0.2;
        fixture.model.draft_accuracy_percent = 0;
        run_streams(&fixture, 8, 200);
        engine_stats stats = scheduler_get_stats(fixture.scheduler);
        if (always_draft) {
            /* max_tokens limits the tree depth in a sequence's last rounds. */
            assert_in_range(stats.drafted_round_count, stats.round_count - 8, stats.round_count);
            assert_true(stats.proposed_count >= 15 * (stats.round_count - 8 * 16));
        } else {
            assert_true(stats.drafted_round_count < stats.round_count / 10);
        }
        scheduler_fixture_free(&fixture);
    }
}

TEST(ngram_proposer_drafts_repeated_text_without_draft_model) {
    scheduler_config config = scheduler_fixture_make_config(SPECULATE_AUTO, 64);
    config.speculation.block_size = 0;
    scheduler_fixture fixture = scheduler_fixture_create(config);
    fixture.model.is_markov = true;
    run_streams(&fixture, 1, 500);
    assert_true(scheduler_get_stats(fixture.scheduler).step_count < 500 / 8);
    scheduler_fixture_free(&fixture);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(auto_is_close_to_the_best_fixed_setting),
        cmocka_unit_test(auto_accounts_for_moe_expert_cost),
        cmocka_unit_test(auto_resumes_drafting_when_beneficial),
        cmocka_unit_test(always_draft_verifies_a_block_every_round_at_any_cost),
        cmocka_unit_test(ngram_proposer_drafts_repeated_text_without_draft_model),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
