/* cmocka.h: the subset of cmocka that the conformance tests use, since cross toolchains lack the
 * library. */
#pragma once
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct CMUnitTest {
    const char *name;
    void (*run)(void **state);
};

static const char *test_filter = "*";

#define fail_msg(...) (printf(__VA_ARGS__), exit(1))
#define assert_true(condition) ((condition) ? (void)0 : fail_msg("not true: %s", #condition))
#define assert_int_equal(a, b) assert_true((a) == (b))
#define assert_memory_equal(a, b, n) assert_true(memcmp(a, b, n) == 0)
#define skip() fail_msg("%s", "skip() called: the CPU backend must run every test")
#define cmocka_unit_test(name) ((struct CMUnitTest){#name, name})
#define cmocka_set_test_filter(pattern) (test_filter = (pattern))
#define cmocka_run_group_tests(tests, set_up, tear_down)                                           \
    run_tests(tests, sizeof(tests) / sizeof *(tests))

static inline int run_tests(const struct CMUnitTest *tests, size_t n) {
    for (size_t i = 0; i < n; i++) {
        if (fnmatch(test_filter, tests[i].name, 0)) continue;
        printf("%s\n", tests[i].name);
        tests[i].run(nullptr);
    }
    return 0;
}
