/* At temperature 1, the acceptance length exceeds that of the DFlash authors' rejection
 * sampling. */
#include "tests/support/engine_fixture.h"
#include "tests/support/testing.h"

static double measure_tokens_per_round(const cJSON *record, speculate_mode mode) {
    static const int32_t STOP_IDS[] = {722, 720};
    const cJSON *prompts = json_get(record, "prompts");
    int32_t reply_count = json_get(record, "replies")->valueint;
    engine_fixture *fixture =
        engine_fixture_create("dflash", (engine_config){.speculate = mode, .tree_nodes = 16});
    reply *replies = mem_alloc((size_t)reply_count, sizeof *replies);
    for (int32_t i = 0; i < reply_count; i++) {
        int_vec prompt =
            engine_fixture_parse_ints(cJSON_GetArrayItem(prompts, i % cJSON_GetArraySize(prompts)));
        generation_request request =
            reply_make_request(&replies[i], prompt.items, (int32_t)prompt.n,
                               json_get(record, "max_new_tokens")->valueint);
        request.stop_ids = STOP_IDS;
        request.stop_id_count = COUNT_OF(STOP_IDS);
        request.temperature = 1;
        request.seed = (uint64_t)i;
        engine_fixture_submit(fixture, request);
        vec_free(&prompt);
    }
    engine_fixture_run(fixture);
    for (int32_t i = 0; i < reply_count; i++) reply_free(&replies[i]);
    free(replies);
    engine_stats stats = scheduler_get_stats(fixture->scheduler);
    engine_fixture_destroy(fixture);
    return (double)(stats.total_output_token_count - reply_count) / (double)stats.round_count;
}

TEST(chains_beat_rejection_sampling_and_trees_beat_chains) {
    error_msg err;
    cJSON *records = json_read_file(DEMO_DIR "/acceptance.json", &err), *record;
    assert_ok(records, &err);
    assert_int_equal(cJSON_GetArraySize(records), 2);
    cJSON_ArrayForEach (record, records) {
        double reference =
            json_get(record, "tokens")->valuedouble / json_get(record, "rounds")->valuedouble;
        double chain = measure_tokens_per_round(record, SPECULATE_CHAIN);
        double tree = measure_tokens_per_round(record, SPECULATE_TREE);
        print_message(
            "%s: tokens per round: rejection sampling %.2f, chain %.2f, 16-row tree %.2f\n",
            record->string, reference, chain, tree);
        assert_true(chain >= 1.05 * reference);
        assert_true(tree > chain);
    }
    cJSON_Delete(records);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(chains_beat_rejection_sampling_and_trees_beat_chains),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
