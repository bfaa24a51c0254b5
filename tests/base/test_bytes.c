#include "tests/support/testing.h"

#include "base/bytes.h"
#include "base/mem.h"

TEST(zero_initialized_is_an_empty_string) {
    bytes b = {};
    assert_string_equal(bytes_text(&b), "");
    bytes_truncate(&b, 0);
    bytes_append(&b, nullptr, 0);
    assert_string_equal(b.data, "");
    bytes_free(&b);
    bytes_add(&b, "usable");
    assert_string_equal(bytes_text(&b), "usable");
    bytes_free(&b);
}

TEST(embedded_nuls_are_kept_and_data_is_nul_terminated) {
    bytes b = {};
    bytes_append(&b, "a\0b", 3);
    bytes_add(&b, "cd");
    assert_int_equal(b.n, 5);
    assert_memory_equal(b.data, "a\0bcd", 6);
    bytes_truncate(&b, 3);
    assert_memory_equal(b.data, "a\0b", 4);
    bytes_free(&b);
}

TEST(printf_grows_at_every_length) {
    for (int width = 1; width < 300; width++) {
        bytes b = {};
        bytes_add(&b, "x");
        bytes_printf(&b, "%*d", width, 7);
        assert_int_equal(b.n, width + 1);
        assert_int_equal(strspn(b.data + 1, " "), width - 1);
        assert_string_equal(b.data + width, "7");
        bytes_free(&b);
    }
}

TEST(valid_prefix_stops_at_the_first_bad_sequence) {
    static const struct {
        const char *text;
        size_t valid_count;
    } cases[] = {
        {"a\xc3\xa9\xe2\x82\xac\xf0\x9f\x90\x8e", 10},
        {"ab\xe2\x82", 2},        /* truncated */
        {"a\x80z", 1},            /* unexpected continuation byte */
        {"a\xc0\xaf", 1},         /* overlong */
        {"a\xed\xa0\x80", 1},     /* a surrogate */
        {"a\xf4\x90\x80\x80", 1}, /* above U+10FFFF */
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_int_equal(utf8_get_valid_length(cases[i].text, strlen(cases[i].text)),
                         cases[i].valid_count);
    }
    assert_int_equal(utf8_get_valid_length("a\0b", 3), 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(zero_initialized_is_an_empty_string),
        cmocka_unit_test(embedded_nuls_are_kept_and_data_is_nul_terminated),
        cmocka_unit_test(printf_grows_at_every_length),
        cmocka_unit_test(valid_prefix_stops_at_the_first_bad_sequence),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
