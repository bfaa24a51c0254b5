/* Tests the scheduler with a fake model that checks every KV slot that a row reads. */
#include "tests/support/scheduler_fixture.h"
#include "tests/support/testing.h"

static void assert_output_matches_model(const scheduler_fixture *fixture, const int_vec *prompt,
                                        const reply *r) {
    int_vec expected = {};
    vec_append(&expected, prompt->items, prompt->n);
    fake_model_generate(&fixture->model, &expected, (int32_t)r->tokens.n);
    assert_true(r->is_finished);
    if (r->tokens.n) {
        assert_memory_equal(r->tokens.items, expected.items + prompt->n,
                            r->tokens.n * sizeof(int32_t));
    }
    vec_free(&expected);
}

/* Runs one request to completion, and returns its cached_token_count. */
static int32_t run_and_count_cached_tokens(scheduler_fixture *fixture, const int_vec *prompt,
                                           int32_t max_tokens) {
    reply r = {};
    scheduler_fixture_submit(fixture,
                             reply_make_request(&r, prompt->items, (int32_t)prompt->n, max_tokens));
    scheduler_fixture_run(fixture);
    assert_output_matches_model(fixture, prompt, &r);
    assert_int_equal(r.tokens.n, max_tokens);
    reply_free(&r);
    return r.summary.cached_token_count;
}

TEST(next_turn_reuses_prompt_and_output_until_a_flush) {
    scheduler_fixture fixture =
        scheduler_fixture_create(scheduler_fixture_make_config(SPECULATE_TREE, 16));
    int_vec tokens = make_random_tokens(&(uint64_t){1}, 40);
    assert_int_equal(run_and_count_cached_tokens(&fixture, &tokens, 41), 0);
    fake_model_generate(&fixture.model, &tokens, 41);
    assert_int_equal(run_and_count_cached_tokens(&fixture, &tokens, 5), 80);
    tokens.n = 80; /* The last token is always computed, for its logits. */
    assert_int_equal(run_and_count_cached_tokens(&fixture, &tokens, 5), 64);
    scheduler_flush_cache(fixture.scheduler);
    assert_int_equal(run_and_count_cached_tokens(&fixture, &tokens, 5), 0);
    vec_free(&tokens);
    scheduler_fixture_free(&fixture);
}

TEST(eviction_removes_the_tail_of_the_lru_prefix) {
    scheduler_fixture fixture =
        scheduler_fixture_create(scheduler_fixture_make_config(SPECULATE_OFF, 6));
    int_vec old = make_random_tokens(&(uint64_t){1}, 49),
            new = make_random_tokens(&(uint64_t){100}, 49);
    run_and_count_cached_tokens(&fixture, &old, 1);
    run_and_count_cached_tokens(&fixture, &new, 1);
    assert_int_equal(run_and_count_cached_tokens(&fixture, &new, 1), 48);
    assert_int_equal(run_and_count_cached_tokens(&fixture, &old, 1), 32);
    vec_free(&old);
    vec_free(&new);
    scheduler_fixture_free(&fixture);
}

TEST(choices_submitted_together_share_their_prompt) {
    scheduler_fixture fixture =
        scheduler_fixture_create(scheduler_fixture_make_config(SPECULATE_CHAIN, 64));
    int_vec prompt = make_random_tokens(&(uint64_t){1}, 100);
    reply replies[3] = {};
    for (int i = 0; i < 3; i++)
        scheduler_fixture_submit(&fixture, reply_make_request(&replies[i], prompt.items, 100, 9));
    scheduler_fixture_run(&fixture);
    for (int i = 0; i < 3; i++) {
        assert_output_matches_model(&fixture, &prompt, &replies[i]);
        assert_int_equal(replies[i].summary.cached_token_count, i ? 96 : 0);
        reply_free(&replies[i]);
    }
    vec_free(&prompt);
    scheduler_fixture_free(&fixture);
}

TEST(one_request_may_fill_the_whole_pool) {
    scheduler_fixture fixture =
        scheduler_fixture_create(scheduler_fixture_make_config(SPECULATE_TREE, 4));
    int_vec prompt = make_random_tokens(&(uint64_t){1}, 3);
    run_and_count_cached_tokens(&fixture, &prompt, 61);
    vec_free(&prompt);
    scheduler_fixture_free(&fixture);
}

TEST(cancelled_requests_release_their_pages_immediately) {
    scheduler_config config = scheduler_fixture_make_config(SPECULATE_CHAIN, 32);
    config.max_running = 1;
    scheduler_fixture fixture = scheduler_fixture_create(config);
    const int32_t prompt[] = {1, 2, 3};
    reply running = {}, waiting = {};
    uint64_t first =
        scheduler_fixture_submit(&fixture, reply_make_request(&running, prompt, 3, 300));
    uint64_t second =
        scheduler_fixture_submit(&fixture, reply_make_request(&waiting, prompt, 3, 300));
    for (int i = 0; i < 6; i++) scheduler_fixture_advance(&fixture);
    scheduler_cancel_sequence(fixture.scheduler, second);
    scheduler_cancel_sequence(fixture.scheduler, first);
    scheduler_cancel_sequence(fixture.scheduler, first);
    reply_collect_finished(fixture.scheduler);
    assert_true(running.tokens.n > 0 && waiting.tokens.n == 0);
    assert_int_equal(running.summary.reason, FINISH_CANCELLED);
    assert_int_equal(waiting.summary.reason, FINISH_CANCELLED);
    reply_free(&running);
    scheduler_fixture_free(&fixture);
}

/* The second request's logit biases do not fit in a batch with another request's, so the third
 * request is scheduled before it. */
TEST(deferred_prefill_proceeds_when_pages_are_exhausted) {
    scheduler_config config = scheduler_fixture_make_config(SPECULATE_OFF, 5);
    config.vocab_size = 1 << 20;
    scheduler_fixture fixture = scheduler_fixture_create(config);
    token_bias *biases = mem_alloc((size_t)config.vocab_size, sizeof *biases);
    for (int32_t i = 0; i < config.vocab_size; i++) biases[i].token = i;
    int_vec prompt = make_random_tokens(&(uint64_t){1}, 3);
    reply replies[3] = {};
    for (int i = 0; i < 3; i++) {
        generation_request request =
            reply_make_request(&replies[i], prompt.items, 3, i == 2 ? 77 : 1);
        request.biases = biases;
        request.bias_count = i == 1 ? config.vocab_size : 300000;
        scheduler_fixture_submit(&fixture, request);
    }
    scheduler_fixture_run(&fixture);
    for (int i = 0; i < 3; i++) {
        assert_output_matches_model(&fixture, &prompt, &replies[i]);
        reply_free(&replies[i]);
    }
    free(biases);
    vec_free(&prompt);
    scheduler_fixture_free(&fixture);
}

static scheduler_fixture create_hybrid_fixture(int32_t state_count) {
    scheduler_config config = scheduler_fixture_make_config(SPECULATE_TREE, 64);
    config.max_running = 3;
    config.state_count = state_count;
    return scheduler_fixture_create(config);
}

TEST(hybrid_model_resumes_from_decode_or_prompt_checkpoint) {
    scheduler_fixture fixture = create_hybrid_fixture(5);
    int_vec tokens = make_random_tokens(&(uint64_t){1}, 66);
    assert_int_equal(run_and_count_cached_tokens(&fixture, &tokens, 150), 0);
    fake_model_generate(&fixture.model, &tokens, 150);
    assert_in_range(run_and_count_cached_tokens(&fixture, &tokens, 5), 192, 208);
    tokens.items[62] ^= 1; /* The chat template has removed the generation prompt. */
    assert_int_equal(run_and_count_cached_tokens(&fixture, &tokens, 5), 48);
    vec_free(&tokens);
    scheduler_fixture_free(&fixture);
}

TEST(hybrid_model_checkpoints_at_branch_points) {
    scheduler_fixture fixture = create_hybrid_fixture(8);
    int_vec tokens = make_random_tokens(&(uint64_t){1}, 150);
    const int32_t expected[] = {0, 0, 64, 64};
    for (int32_t i = 0; i < 4; i++) {
        tokens.items[70] = i;
        assert_int_equal(run_and_count_cached_tokens(&fixture, &tokens, 3), expected[i]);
    }
    vec_free(&tokens);
    scheduler_fixture_free(&fixture);
}

TEST(hybrid_model_choices_share_a_checkpoint) {
    scheduler_fixture fixture = create_hybrid_fixture(5);
    int_vec prompt = make_random_tokens(&(uint64_t){1}, 110);
    reply replies[3] = {};
    for (int i = 0; i < 3; i++)
        scheduler_fixture_submit(&fixture, reply_make_request(&replies[i], prompt.items, 110, 9));
    scheduler_fixture_run(&fixture);
    for (int i = 0; i < 3; i++) {
        assert_output_matches_model(&fixture, &prompt, &replies[i]);
        assert_int_equal(replies[i].summary.cached_token_count, i ? 96 : 0);
        reply_free(&replies[i]);
    }
    vec_free(&prompt);
    scheduler_fixture_free(&fixture);
}

constexpr int MIXED_REQUEST_COUNT = 40;

/* A new prompt, or a next turn that extends an earlier request's prompt and output so far. */
static int_vec make_mixed_prompt(uint64_t *random, const int_vec *prompts, const reply *replies,
                                 int32_t previous_count, int32_t max_tokens) {
    int_vec prompt = {}, added = make_random_tokens(random, 1 + random_below(random, 50));
    if (previous_count && random_below(random, 2)) {
        int32_t earlier = random_below(random, previous_count);
        vec_append(&prompt, prompts[earlier].items, prompts[earlier].n);
        vec_append(&prompt, replies[earlier].tokens.items, replies[earlier].tokens.n);
    }
    vec_append(&prompt, added.items, added.n);
    prompt.n = MIN(prompt.n, (size_t)max_tokens);
    vec_free(&added);
    return prompt;
}

static void assert_reply_complete(const generation_request *request, const reply *r) {
    int32_t scored_count = request->prompt_logprobs_start
                               ? request->prompt_token_count - request->prompt_logprobs_start
                               : 0;
    assert_int_equal(r->tokens.n, MIN(request->max_tokens, r->stop_after ? r->stop_after : 999));
    assert_int_equal(r->scores.n, r->tokens.n + (size_t)scored_count);
    for (int32_t i = 0; i < scored_count; i++) {
        assert_int_equal(r->scores.items[i].chosen.token,
                         request->prompt[request->prompt_logprobs_start + i]);
    }
}

static int64_t run_mixed_load(uint64_t random) {
    speculate_mode mode = random_below(&random, 4);
    scheduler_config config = scheduler_fixture_make_config(mode, 9 + random_below(&random, 30));
    config.max_running = 1 + random_below(&random, 12);
    config.max_batch_tokens = config.max_running + random_below(&random, 100);
    config.max_in_flight = 1 + random_below(&random, 4);
    config.prefix_cache = random_below(&random, 4);
    if (random_below(&random, 2)) config.state_count = config.max_running + 2 * config.prefix_cache;
    scheduler_fixture fixture = scheduler_fixture_create(config);
    fixture.model.is_markov = random_below(&random, 4) == 0;
    int_vec prompts[MIXED_REQUEST_COUNT];
    reply replies[MIXED_REQUEST_COUNT] = {};
    generation_request requests[MIXED_REQUEST_COUNT];
    for (int32_t i = 0; i < MIXED_REQUEST_COUNT; i++) {
        int32_t max_tokens = random_below(&random, 90);
        prompts[i] =
            make_mixed_prompt(&random, prompts, replies, i, config.page_count * 16 - max_tokens);
        replies[i].stop_after = random_below(&random, 200);
        requests[i] =
            reply_make_request(&replies[i], prompts[i].items, (int32_t)prompts[i].n, max_tokens);
        if (!random_below(&random, 4))
            requests[i].prompt_logprobs_start =
                random_below(&random, requests[i].prompt_token_count);
        uint64_t id = scheduler_fixture_submit(&fixture, requests[i]);
        for (int32_t n = random_below(&random, 16); n; n--) scheduler_fixture_advance(&fixture);
        if (!random_below(&random, 5))
            scheduler_cancel_sequence(fixture.scheduler, id - random_below(&random, 3));
    }
    scheduler_fixture_run(&fixture);
    for (int32_t i = 0; i < MIXED_REQUEST_COUNT; i++) {
        assert_output_matches_model(&fixture, &prompts[i], &replies[i]);
        if (replies[i].summary.reason != FINISH_CANCELLED)
            assert_reply_complete(&requests[i], &replies[i]);
        reply_free(&replies[i]);
        vec_free(&prompts[i]);
    }
    int64_t preemption_count = scheduler_get_stats(fixture.scheduler).preemption_count;
    scheduler_fixture_free(&fixture);
    return preemption_count;
}

TEST(random_load_gives_each_request_the_expected_output) {
    int64_t preemption_count = 0;
    for (uint64_t seed = 0; seed < 800; seed++) preemption_count += run_mixed_load(seed << 32);
    assert_true(preemption_count > 100);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(next_turn_reuses_prompt_and_output_until_a_flush),
        cmocka_unit_test(eviction_removes_the_tail_of_the_lru_prefix),
        cmocka_unit_test(choices_submitted_together_share_their_prompt),
        cmocka_unit_test(one_request_may_fill_the_whole_pool),
        cmocka_unit_test(cancelled_requests_release_their_pages_immediately),
        cmocka_unit_test(deferred_prefill_proceeds_when_pages_are_exhausted),
        cmocka_unit_test(hybrid_model_resumes_from_decode_or_prompt_checkpoint),
        cmocka_unit_test(hybrid_model_checkpoints_at_branch_points),
        cmocka_unit_test(hybrid_model_choices_share_a_checkpoint),
        cmocka_unit_test(random_load_gives_each_request_the_expected_output),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
