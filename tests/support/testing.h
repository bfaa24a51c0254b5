/* testing.h: cmocka with its prerequisite headers, extra assertions and seeded random numbers. */
#pragma once
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>

#include "base/error.h"
#include "kernels/batch/sampling.h"

#ifdef assert_int_in_range /* cmocka 2 deprecates assert_in_range, the only name in cmocka 1. */
#undef assert_in_range
#define assert_in_range assert_int_in_range
#endif

#define DEMO_DIR GALLOP_SOURCE_DIR "/models/demo"

/* Defines a cmocka test that has no fixture. */
#define TEST(name) static void name(void **)

/* Fails with err's message. fail_msg is not declared noreturn, so abort follows it. */
#define assert_ok(condition, err)                                                                  \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fail_msg("%s: %s", #condition, (err)->text);                                           \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

#define assert_contains(text, part)                                                                \
    do {                                                                                           \
        if (!strstr(text, part)) fail_msg("expected \"%s\" in \"%s\"", part, text);                \
    } while (0)

static inline int32_t random_below(uint64_t *state, int32_t n) {
    return (int32_t)(sampling_splitmix64((*state)++) % (uint64_t)n);
}
