/* error.h: caller-owned error messages.
 * A function that can fail takes an error_msg as its last parameter. On failure it fills the
 * message and returns false or nullptr. */
#pragma once

typedef struct {
    char text[1024];
} error_msg;

[[gnu::format(printf, 2, 3)]] void error_format(error_msg *err, const char *format, ...);

/* Fills *err and evaluates to false, for `return error_set(...)`. It is a macro so that static
 * analyzers see the value. */
#define error_set(err, ...) (error_format(err, __VA_ARGS__), error_false())

/* Prepends "<context>: " to the message in *err. */
#define error_prefix(err, ...) (error_prepend(err, __VA_ARGS__), error_false())
[[gnu::format(printf, 2, 3)]] void error_prepend(error_msg *err, const char *format, ...);

static inline bool error_false(void) {
    return false;
}
