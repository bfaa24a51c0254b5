/* Batch invariance: speculation, batching, paging, prefix caching and preemption leave every token
 * and logprob bitwise identical. */
#include "tests/support/engine_fixture.h"
#include "tests/support/testing.h"

constexpr int VOCAB_SIZE = 768;
constexpr int MAX_CASES = 32;
constexpr int TURN_COUNT = 2;

/* A request with random options, and a second turn that continues it. */
typedef struct {
    int_vec prompt;
    int32_t stop_ids[2];
    token_bias biases[2];
    generation_request options;
    reply callbacks;
    reply expected[TURN_COUNT];
    int_vec next_prompt;
} test_case;

static float pick_random(uint64_t *random, const float choices[4]) {
    return choices[random_below(random, 4)];
}

static void make_case(test_case *c, const cJSON *golden, uint64_t *random) {
    const cJSON *ids;
    do { /* Short prompts, so that most KV pages hold generated tokens. */
        const cJSON *source =
            cJSON_GetArrayItem(golden, random_below(random, cJSON_GetArraySize(golden)));
        ids = json_get(source, "prompt_ids");
    } while (cJSON_GetArraySize(ids) > 48);
    *c = (test_case){.prompt = engine_fixture_parse_ints(ids)};
    c->stop_ids[0] = random_below(random, 3) ? 0 : 722;
    c->stop_ids[1] = random_below(random, 4) ? 720 : 263;
    for (int i = 0; i < 2; i++)
        c->biases[i] = (token_bias){198 + 65 * i, random_below(random, 9) - 4};
    c->callbacks.stop_after = random_below(random, 200);
    c->callbacks.vocab_size = random_below(random, 6) ? 0 : VOCAB_SIZE;
    generation_request *request = &c->options;
    request->max_tokens = engine_fixture_is_simulated() ? 24 + random_below(random, 24)
                                                        : 1 + random_below(random, 150);
    request->min_tokens = random_below(random, 4) ? 0 : random_below(random, 60);
    request->stop_ids = c->stop_ids;
    request->stop_id_count = 2;
    request->seed = sampling_splitmix64((*random)++);
    request->choice = random_below(random, 2);
    request->temperature = pick_random(random, (float[]){0, 0.6f, 1, 1.5f});
    request->top_p = pick_random(random, (float[]){1, 1, 0.95f, 0.6f});
    request->min_p = pick_random(random, (float[]){0, 0, 0, 0.05f});
    request->top_k = (int32_t)pick_random(random, (float[]){0, 0, 3, 20});
    request->frequency_penalty = pick_random(random, (float[]){0, 0, 0, 1.5f});
    request->presence_penalty = pick_random(random, (float[]){0, 0, -0.5f, 2});
    request->repetition_penalty = pick_random(random, (float[]){1, 1, 1, 1.4f});
    request->biases = c->biases;
    request->bias_count = random_below(random, 3);
    request->top_logprob_count = random_below(random, 4);
    request->prompt_logprobs_start =
        random_below(random, 5) ? 0 : random_below(random, (int32_t)c->prompt.n);
}

static void submit_turn(engine_fixture *fixture, const test_case *c, int turn, reply *out) {
    const int_vec *prompt = turn ? &c->next_prompt : &c->prompt;
    *out = c->callbacks;
    generation_request request = c->options;
    request.callbacks = reply_make_request(out, nullptr, 0, 0).callbacks;
    request.prompt = prompt->items;
    request.prompt_token_count = (int32_t)prompt->n;
    engine_fixture_submit(fixture, request);
}

/* Runs each turn alone, without speculation, prefix caching or chunked prefill. */
static void run_baseline(engine_fixture *baseline, test_case *c) {
    submit_turn(baseline, c, 0, &c->expected[0]);
    engine_fixture_run(baseline);
    vec_append(&c->next_prompt, c->prompt.items, c->prompt.n);
    vec_append(&c->next_prompt, c->expected[0].tokens.items, c->expected[0].tokens.n);
    vec_append(&c->next_prompt, c->prompt.items + c->prompt.n - 12, 12);
    submit_turn(baseline, c, 1, &c->expected[1]);
    engine_fixture_run(baseline);
}

static void assert_replies_equal(const reply *actual, const reply *expected) {
    assert_true(actual->is_finished);
    assert_int_not_equal(actual->summary.reason, FINISH_FAILED);
    assert_int_equal(actual->summary.reason, expected->summary.reason);
    assert_int_equal(actual->scores.n, expected->scores.n);
    assert_memory_equal(actual->scores.items, expected->scores.items,
                        actual->scores.n * sizeof(sample_output));
}

typedef struct {
    test_case cases[MAX_CASES];
    int32_t case_count;
} case_set;

static int make_cases(void **state) {
    case_set *set = *state = mem_alloc(1, sizeof *set);
    set->case_count = engine_fixture_is_simulated() ? 6 : MAX_CASES;
    cJSON *golden = engine_fixture_read_golden();
    engine_fixture *baseline = engine_fixture_create(
        nullptr, (engine_config){.speculate = SPECULATE_OFF, .no_prefix_cache = true});
    uint64_t random = 1;
    for (int32_t i = 0; i < set->case_count; i++) {
        make_case(&set->cases[i], golden, &random);
        run_baseline(baseline, &set->cases[i]);
    }
    engine_fixture_destroy(baseline);
    cJSON_Delete(golden);
    return 0;
}

static int free_cases(void **state) {
    case_set *set = *state;
    for (int32_t i = 0; i < set->case_count; i++) {
        vec_free(&set->cases[i].prompt);
        vec_free(&set->cases[i].next_prompt);
        for (int turn = 0; turn < TURN_COUNT; turn++) reply_free(&set->cases[i].expected[turn]);
    }
    free(set);
    return 0;
}

/* Runs all first turns concurrently, then all second turns. */
static engine_stats run_batched(const case_set *set, const char *draft, engine_config options) {
    engine_fixture *fixture = engine_fixture_create(draft, options);
    for (int turn = 0; turn < TURN_COUNT; turn++) {
        reply replies[MAX_CASES];
        for (int32_t i = 0; i < set->case_count; i++)
            submit_turn(fixture, &set->cases[i], turn, &replies[i]);
        engine_fixture_run(fixture);
        for (int32_t i = 0; i < set->case_count; i++) {
            assert_replies_equal(&replies[i], &set->cases[i].expected[turn]);
            reply_free(&replies[i]);
        }
    }
    engine_stats stats = scheduler_get_stats(fixture->scheduler);
    engine_fixture_destroy(fixture);
    assert_true(stats.total_cached_token_count > 0);
    assert_true(options.speculate == SPECULATE_OFF || stats.accepted_count > 0);
    return stats;
}

static void batching_and_chunked_prefill_match_baseline(void **state) {
    run_batched(
        *state, nullptr,
        (engine_config){.speculate = SPECULATE_OFF, .max_batch_tokens = 37, .thread_count = 3});
}

static void chain_speculation_matches_baseline(void **state) {
    run_batched(*state, "dflash-sliding",
                (engine_config){.speculate = SPECULATE_CHAIN, .page_size = 32});
}

static void tree_speculation_matches_baseline(void **state) {
    run_batched(*state, "dflash",
                (engine_config){.speculate = SPECULATE_TREE,
                                .tree_nodes = 64,
                                .max_batch_tokens = 2048,
                                .thread_count = 2});
}

static void auto_with_dflash2_matches_baseline(void **state) {
    run_batched(*state, "dflash2", (engine_config){.speculate = SPECULATE_AUTO, .page_size = 64});
}

static void auto_with_ngram_only_matches_baseline(void **state) {
    run_batched(*state, nullptr, (engine_config){.speculate = SPECULATE_AUTO});
}

static void preemption_matches_baseline(void **state) {
    const case_set *set = *state;
    size_t max_length = 0;
    for (int32_t i = 0; i < set->case_count; i++) {
        max_length =
            MAX(max_length, set->cases[i].next_prompt.n + (size_t)set->cases[i].options.max_tokens);
    }
    engine_config options = {.speculate = SPECULATE_TREE,
                             .tree_nodes = 9,
                             .max_total_tokens =
                                 (int32_t)max_length + (engine_fixture_is_simulated() ? 0 : 100)};
    int64_t preemption_count = run_batched(set, "dflash", options).preemption_count;
    print_message("%d preemptions\n", (int)preemption_count);
    assert_true(preemption_count > 0);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(batching_and_chunked_prefill_match_baseline),
        cmocka_unit_test(chain_speculation_matches_baseline),
        cmocka_unit_test(tree_speculation_matches_baseline),
        cmocka_unit_test(auto_with_dflash2_matches_baseline),
        cmocka_unit_test(auto_with_ngram_only_matches_baseline),
        cmocka_unit_test(preemption_matches_baseline),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, make_cases, free_cases);
}
