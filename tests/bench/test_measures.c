/* Event stream parsing and benchmark_case statistics, with a simulated clock. */
#include "tests/support/testing.h"

#include <math.h>

#include "base/command_line.h"
#include "bench/serving/benchmark_case.h"

#define DELTA(members) "data: {\"choices\":[{\"delta\":{" members "},\"finish_reason\":null}]}\n\n"
#define FINISH(reason) "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"" reason "\"}]}\n\n"
#define GENERATED(index, ids, count, finish)                                                       \
    "data: {\"index\":" #index ",\"text\":\"\",\"output_ids\":[" ids "],\"meta_info\":{"           \
    "\"completion_tokens\":" #count ",\"finish_reason\":" finish "}}\n\n"
#define assert_near(value, expected) assert_true(fabs((value) - (expected)) < 1e-9)

/* Event i arrives at second i + 1, one byte at a time. */
static bool feed_events(const char *const *events, timed_reply *replies, int32_t n,
                        error_msg *err) {
    stream s = {.replies = mem_alloc(n, sizeof(timed_reply *)), .reply_count = n};
    for (int32_t i = 0; i < n; i++) *(s.replies[i] = &replies[i]) = timed_reply_create();
    bool ok = true;
    for (int i = 0; events[i]; i++)
        for (const char *c = events[i]; ok && *c; c++) ok = stream_feed(&s, c, 1, i + 1, err);
    ok = ok && stream_end(&s, 99, err);
    stream_free(&s);
    return ok;
}

TEST(tpot_counts_tokens_between_the_first_and_last_text) {
    const char *events[] = {DELTA("\"role\":\"assistant\",\"content\":\"\""),
                            DELTA("\"reasoning_content\":\"a\""),
                            DELTA("\"content\":\"many tokens\""),
                            DELTA("\"content\":\"more\""),
                            FINISH("length"),
                            "data: {\"choices\":[],\"usage\":{\"completion_tokens\":11},"
                            "\"meta_info\":{\"spec_verify_ct\":2}}\r\n\r\n",
                            "data: [DONE]\n\n",
                            nullptr};
    timed_reply r;
    error_msg err;
    assert_ok(feed_events(events, &r, 1, &err), &err);
    benchmark_case c = {};
    benchmark_case_add_repeat(&c, &(load_result){.replies = {&r, 1}, .wall_s = 5.5});
    benchmark_summary summary = benchmark_case_summarize(&c);
    assert_near(summary.ttft_ms.mean, 2000);
    assert_near(summary.tpot_ms.mean, 200);
    assert_near(summary.tok_s.value, 2);
    assert_near(summary.accept_length, 5);
    benchmark_case_free(&c);
    timed_reply_free(&r);
}

TEST(eos_token_is_timed_at_the_final_chunk) {
    const char *events[] = {DELTA("\"content\":\"a\""), FINISH("stop"),
                            "data: {\"timings\":{\"draft_n\":16}}\n", nullptr};
    timed_reply r;
    error_msg err;
    assert_ok(feed_events(events, &r, 1, &err), &err);
    assert_near(r.last_token_s, 2);
    assert_true(r.was_drafted);
    timed_reply_free(&r);
}

TEST(batched_replies_have_separate_times_and_hashes) {
    const char *events[] = {GENERATED(1, "5", 1, "null"),   GENERATED(0, "5", 1, "null"),
                            GENERATED(1, "5,6", 2, "null"), GENERATED(0, "5,6,7", 3, "{}"),
                            GENERATED(1, "5,6,8", 3, "{}"), nullptr};
    timed_reply r[2];
    error_msg err;
    assert_ok(feed_events(events, r, 2, &err), &err);
    assert_true(r[0].first_token_s == 2 && r[0].last_token_s == 4 && r[0].output_token_count == 3);
    assert_true(r[1].first_token_s == 1 && r[1].last_token_s == 5 && r[1].output_token_count == 3);
    assert_true(timed_reply_hash(&r[0]) != timed_reply_hash(&r[1]));
    timed_reply_free(&r[0]);
    timed_reply_free(&r[1]);
}

TEST(truncated_aborted_or_malformed_stream_fails) {
    static const char *const CASES[][2] = {
        {"data: [DONE]\n", "ended before"},
        {"data: {\"error\":{\"message\":\"out of pages\"}}\n", "out of pages"},
        {FINISH("abort"), "aborted the request"},
        {GENERATED(0, "1", 1, "{\"type\":\"abort\",\"message\":\"NaN\"}"), "NaN"},
        {"data: {\"choices\n", "not JSON"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        timed_reply r;
        error_msg err;
        assert_false(feed_events((const char *[]){DELTA("\"content\":\"a\""), CASES[i][0], nullptr},
                                 &r, 1, &err));
        assert_contains(err.text, CASES[i][1]);
        timed_reply_free(&r);
    }
}

TEST(quantiles_match_numpy) {
    real_vec samples = {(double[]){40, 10, 30, 20}, 4};
    assert_near(statistics_quantile(&samples, 0.5), 25);
    assert_near(statistics_quantile(&samples, 0.99), 39.7);
}

TEST(ratio_pairs_repeats_and_differing_replies_are_counted) {
    benchmark_case baseline = {.tok_s = {(double[]){100, 50, 80}, 3},
                               .output_hashes = {(uint64_t[]){1, 2, 3}, 3}};
    benchmark_case speculative = {.tok_s = {(double[]){200, 150, 160}, 3},
                                  .output_hashes = {(uint64_t[]){1, 9, 3}, 3}};
    median_range ratio = benchmark_case_compute_ratio(&speculative, &baseline);
    assert_true(ratio.value == 2 && ratio.low == 2 && ratio.high == 3);
    assert_int_equal(benchmark_case_count_differences(&speculative, &baseline), 1);
    baseline.error = "failed";
    assert_true(isnan(benchmark_case_compute_ratio(&speculative, &baseline).value));
    assert_int_equal(benchmark_case_count_differences(&speculative, &baseline), -1);
}

TEST(recorded_command_is_quoted_and_has_no_password) {
    char *line =
        command_line_format((char *[]){"a b", "it's", "p=http://me:secret@host:1/a@b", ""}, 4);
    assert_string_equal(line, "'a b' 'it'\\''s' p=http://host:1/a@b ''");
    free(line);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tpot_counts_tokens_between_the_first_and_last_text),
        cmocka_unit_test(eos_token_is_timed_at_the_final_chunk),
        cmocka_unit_test(batched_replies_have_separate_times_and_hashes),
        cmocka_unit_test(truncated_aborted_or_malformed_stream_fails),
        cmocka_unit_test(quantiles_match_numpy),
        cmocka_unit_test(ratio_pairs_repeats_and_differing_replies_are_counted),
        cmocka_unit_test(recorded_command_is_quoted_and_has_no_password),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
