/* bytes.h: a growable byte string. A zero-initialized value is empty. It may contain NULs, and
 * `data` is NUL-terminated after the first append. */
#pragma once
#include <stddef.h>

typedef struct {
    char *data;
    size_t n, capacity;
} bytes;

void bytes_append(bytes *b, const void *data, size_t n);
void bytes_add(bytes *b, const char *text);
[[gnu::format(printf, 2, 3)]] void bytes_printf(bytes *b, const char *format, ...);
void bytes_truncate(bytes *b, size_t n); /* Keeps the first n <= b->n bytes. */
const char *bytes_text(const bytes *b);  /* Never nullptr; valid until the next change. */
void bytes_free(bytes *b);               /* Leaves it empty and usable. */

/* The length of the longest prefix that is valid UTF-8. */
size_t utf8_get_valid_length(const char *data, size_t n);
