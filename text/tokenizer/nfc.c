#include "text/tokenizer/nfc.h"

#include <utf8proc.h>

#include "base/mem.h"

constexpr utf8proc_option_t OPTIONS = UTF8PROC_STABLE | UTF8PROC_COMPOSE;
constexpr int MAX_DECOMPOSITION = 4;

static int compare_keys(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static uint64_t get_combining_class(int32_t code_point) {
    return (uint64_t)utf8proc_get_property(code_point)->combining_class;
}

/* Canonical ordering: stable-sorts each run of combining marks by combining class. utf8proc's
 * sort is quadratic. */
static void sort_combining_marks(int32_t *code_points, size_t n) {
    for (size_t start = 0, end; start < n; start = end + 1) {
        for (end = start; end < n && get_combining_class(code_points[end]);) end++;
        if (end - start < 2) continue;
        uint64_t *keys = mem_alloc(end - start, sizeof *keys); /* class, position, code point */
        for (size_t i = start; i < end; i++) {
            keys[i - start] =
                get_combining_class(code_points[i]) << 56 | i << 21 | (uint64_t)code_points[i];
        }
        qsort(keys, end - start, sizeof *keys, compare_keys);
        for (size_t i = start; i < end; i++) code_points[i] = (int32_t)(keys[i - start] & 0x1fffff);
        free(keys);
    }
}

static void append_composed(bytes *out, int_vec *code_points) {
    vec_reserve(code_points, code_points->n + 1);
    sort_combining_marks(code_points->items, code_points->n);
    utf8proc_ssize_t n =
        utf8proc_reencode(code_points->items, (utf8proc_ssize_t)code_points->n, OPTIONS);
    bytes_append(out, code_points->items, (size_t)n);
    code_points->n = 0;
}

void nfc_append(bytes *out, const char *text, size_t n) {
    const uint8_t *in = (const uint8_t *)text;
    int_vec code_points = {};
    for (size_t at = 0; at < n;) {
        /* Code points below U+0300 are already in NFC, but the last may combine with a following
         * mark. */
        size_t end = at;
        while (end < n && in[end] < 0xcc) end++;
        size_t last = end;
        if (end < n && end > at) last -= in[end - 1] < 0x80 ? 1 : 2;
        bytes_append(out, text + at, last - at);
        for (at = last; at < n && (at < end || in[at] >= 0xcc);) {
            int32_t code_point;
            at += (size_t)utf8proc_iterate(in + at, (utf8proc_ssize_t)(n - at), &code_point);
            /* utf8proc treats U+11A7, a Hangul vowel, as an empty trailing consonant and drops
             * it. */
            if (code_point == 0x11a7) append_composed(out, &code_points);
            vec_reserve(&code_points, code_points.n + MAX_DECOMPOSITION);
            code_points.n += (size_t)utf8proc_decompose_char(
                code_point, code_points.items + code_points.n, MAX_DECOMPOSITION, OPTIONS, nullptr);
        }
        append_composed(out, &code_points);
    }
    vec_free(&code_points);
}
