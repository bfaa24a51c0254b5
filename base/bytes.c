#include "base/bytes.h"

#include <stdarg.h>
#include <stdio.h>
#include <utf8proc.h>

#include "base/mem.h"

static char *reserve_tail(bytes *b, size_t n) {
    b->data = mem_grow(b->data, &b->capacity, b->n + n + 1, 1);
    return b->data + b->n;
}

void bytes_append(bytes *b, const void *data, size_t n) {
    char *end = reserve_tail(b, n);
    if (n) memcpy(end, data, n);
    end[n] = '\0';
    b->n += n;
}

void bytes_add(bytes *b, const char *text) {
    bytes_append(b, text, strlen(text));
}

void bytes_printf(bytes *b, const char *format, ...) {
    for (size_t available_bytes = 64;;) {
        char *end = reserve_tail(b, available_bytes);
        available_bytes = b->capacity - b->n - 1;
        va_list args;
        va_start(args, format);
        int length = vsnprintf(end, available_bytes + 1, format, args);
        va_end(args);
        if (length < 0) return;
        if ((size_t)length <= available_bytes) {
            b->n += (size_t)length;
            return;
        }
        available_bytes = (size_t)length;
    }
}

void bytes_truncate(bytes *b, size_t n) {
    b->n = n;
    if (b->data) b->data[n] = '\0';
}

const char *bytes_text(const bytes *b) {
    return b->data ? b->data : "";
}

void bytes_free(bytes *b) {
    free(b->data);
    *b = (bytes){};
}

size_t utf8_get_valid_length(const char *data, size_t n) {
    const utf8proc_uint8_t *text = (const utf8proc_uint8_t *)data;
    size_t offset = 0;
    while (offset < n) {
        utf8proc_int32_t code_point;
        utf8proc_ssize_t width =
            text[offset] < 0x80
                ? 1
                : utf8proc_iterate(text + offset, (utf8proc_ssize_t)(n - offset), &code_point);
        if (width < 0) break;
        offset += (size_t)width;
    }
    return offset;
}
