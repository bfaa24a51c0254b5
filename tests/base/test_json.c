#include "tests/support/testing.h"

#include "base/json.h"
#include "base/mem.h"
#include "kernels/quantization/half.h"

static cJSON *parse(const char *text) {
    error_msg err;
    cJSON *root = json_parse(text, strlen(text), &err);
    assert_ok(root, &err);
    return root;
}

static void assert_rejected(const char *text, size_t n, const char *cause) {
    error_msg err;
    if (json_parse(text, n, &err)) fail_msg("accepted: %s", text);
    assert_contains(err.text, cause);
}

TEST(invalid_documents_are_rejected_with_line_and_column) {
    static const char *const cases[][2] = {
        {"", "empty"},
        {"{\"a\": 1,\n \"b\": }", "line 2, column 7"},
        {"[1] 2", "line 1, column 5"},
        {"[\"\xff\"]", "column 3: the text is not UTF-8"},
        {"[\"a\\u0000b\"]", "\\u0000"},
        {"[\"\\u12\"]", "malformed \\u"},
        {"[\"\\u12", "malformed \\u"},
        {"[\"\\ud83d\"]", "line 1"},
        {"[\"\\udc0e\"]", "line 1"},
        {"[\"a\tb\"]", "column 4: a control character"},
        {"[\"abc", "not closed"},
        {"[\"abc\\", "not closed"},
        {"[1,]", "line 1"},
        {"[1-2]", "line 1"},
        {"[NaN]", "line 1"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_rejected(cases[i][0], strlen(cases[i][0]), cases[i][1]);
    }
    assert_rejected("[1]\0[2]", 7, "NUL");
}

TEST(nesting_stops_at_the_limit) {
    char text[2 * (JSON_MAX_DEPTH + 1) + 1] = {};
    memset(text, '[', JSON_MAX_DEPTH + 1);
    memset(text + JSON_MAX_DEPTH + 1, ']', JSON_MAX_DEPTH + 1);
    assert_rejected(text, strlen(text), "nested");
    text[strlen(text) - 1] = '\0';
    cJSON_Delete(parse(text + 1));
}

TEST(a_byte_order_mark_and_escapes_are_read) {
    cJSON *root = parse("\xef\xbb\xbf{\"a\": \"\\ud83d\\udc0e \\\\u0000 \\\" [\"}\r\n");
    assert_string_equal(json_get_text(root, "a"), "\xf0\x9f\x90\x8e \\u0000 \" [");
    cJSON_Delete(root);
}

TEST(numbers_keep_their_source_literal) {
    cJSON *root = parse("{\"7\": [true, \"-3\", {\"x\": 1.0}, false], \"b\": -2E+3}");
    assert_string_equal(json_get(cJSON_GetArrayItem(json_get(root, "7"), 2), "x")->valuestring,
                        "1.0");
    assert_string_equal(json_get(root, "b")->valuestring, "-2E+3");
    assert_null(json_get_text(root, "b"));
    cJSON_Delete(root);
}

TEST(integers_are_exact_or_rejected) {
    static const struct {
        const char *text;
        bool ok;
        int64_t value;
    } cases[] = {
        {"9007199254740993", true, 9007199254740993},
        {"9223372036854775807", true, INT64_MAX},
        {"-9223372036854775808", true, INT64_MIN},
        {"1e3", true, 1000},
        {"4.0", true, 4},
        {"9223372036854775808"},
        {"1.5"},
        {"1e999"},
        {"\"1\""},
        {"true"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cJSON *item = parse(cases[i].text);
        int64_t value = 0;
        assert_int_equal(json_as_int(item, INT64_MIN, INT64_MAX, &value), cases[i].ok);
        assert_int_equal(value, cases[i].value);
        cJSON_Delete(item);
    }
}

TEST(members_are_case_sensitive_and_the_last_wins) {
    cJSON *root = parse("{\"a\": 1, \"A\": 2, \"a\": 3, \"b\": 4, \"b\": null, \"c\": [5]}");
    assert_int_equal(json_get(root, "a")->valueint, 3);
    assert_null(json_get(root, "b"));
    assert_null(json_get(json_get(root, "c"), "a"));
    assert_null(json_get(nullptr, "a"));
    cJSON_Delete(root);
}

TEST(typed_members_keep_defaults_and_name_the_key) {
    cJSON *root =
        parse("{\"count\": 5, \"none\": null, \"flag\": true, \"word\": \"w\", \"huge\": 1e999}");
    error_msg err;
    int32_t count = 9;
    float real = 0;
    bool flag = false;
    const char *word = nullptr;
    assert_true(json_read_int(root, "none", 0, 1, &count, &err) && count == 9);
    assert_true(json_read_int(root, "count", 5, 5, &count, &err) && count == 5);
    assert_true(json_read_float(root, "count", 0, 5, &real, &err) && real == 5);
    assert_true(json_read_bool(root, "flag", &flag, &err) && flag);
    assert_true(json_read_text(root, "word", &word, &err));
    assert_string_equal(word, "w");
    assert_false(json_read_int(root, "count", 0, 4, &count, &err));
    assert_string_equal(err.text, "count must be an integer from 0 to 4");
    assert_false(json_read_float(root, "huge", 0, 1e30, &real, &err));
    assert_contains(err.text, "huge");
    assert_false(json_read_bool(root, "word", &flag, &err));
    assert_contains(err.text, "word");
    assert_false(json_read_text(root, "flag", &word, &err));
    assert_contains(err.text, "flag");
    cJSON_Delete(root);
}

TEST(written_strings_are_escaped_and_valid) {
    static const char text[] = "q\"\\\n\x01\0\xc3\xa9\xff\xe2\x80\xa8\xc2\x85z\xe2";
    bytes out = {};
    json_write_string(&out, text, sizeof text - 1);
    json_write_text(&out, nullptr);
    assert_string_equal(out.data,
                        "\"q\\\"\\\\\\n\\u0001\\u0000\xc3\xa9\\ufffd\\u2028\\u0085z\\ufffd\"null");
    bytes_free(&out);
}

TEST(written_floats_round_trip) {
    for (uint64_t i = 0; i < 5000; i++) {
        float value = float_from_bits((uint32_t)sampling_splitmix64(i));
        bytes out = {};
        json_write_float(&out, value);
        cJSON *item = parse(out.data);
        assert_true(isfinite(value) ? (float)item->valuedouble == value : cJSON_IsNull(item));
        cJSON_Delete(item);
        bytes_free(&out);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(invalid_documents_are_rejected_with_line_and_column),
        cmocka_unit_test(nesting_stops_at_the_limit),
        cmocka_unit_test(a_byte_order_mark_and_escapes_are_read),
        cmocka_unit_test(numbers_keep_their_source_literal),
        cmocka_unit_test(integers_are_exact_or_rejected),
        cmocka_unit_test(members_are_case_sensitive_and_the_last_wins),
        cmocka_unit_test(typed_members_keep_defaults_and_name_the_key),
        cmocka_unit_test(written_strings_are_escaped_and_valid),
        cmocka_unit_test(written_floats_round_trip),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
