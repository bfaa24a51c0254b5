/* scan.h: finds tags and stop strings in streamed text. */
#pragma once
#include <stddef.h>
#include <string.h>

#define SCAN_WHITESPACE " \t\r\n"

static inline bool scan_is_space(char c) {
    return c && strchr(SCAN_WHITESPACE, c);
}

typedef enum { PREFIX_MISMATCH, PREFIX_PARTIAL, PREFIX_FULL } prefix_match;

/* PREFIX_FULL if `text` starts with `tag`; PREFIX_PARTIAL if `text` is a proper prefix of `tag`. */
static inline prefix_match scan_match_prefix(const char *text, size_t n, const char *tag) {
    size_t tag_length = strlen(tag);
    if (memcmp(text, tag, n < tag_length ? n : tag_length) != 0) return PREFIX_MISMATCH;
    return n < tag_length ? PREFIX_PARTIAL : PREFIX_FULL;
}

typedef struct {
    size_t safe_length; /* bytes before the match, or before the first partial match */
    const char *found;  /* the needle that matched, or nullptr */
} scan_result;

/* Finds the match that ends first, and among those the longest, so that the result is
 * independent of chunk boundaries. Needles must not be empty. */
scan_result scan_find_first(const char *text, size_t n, const char *const *needles,
                            size_t needle_count);
