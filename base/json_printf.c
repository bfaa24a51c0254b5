#include "base/json_printf.h"

#include <assert.h>
#include <stdarg.h>

#include "base/mem.h"

static void write_integer(bytes *out, long value) {
    char digits[24], *end = digits + sizeof digits, *cursor = end;
    unsigned long magnitude = value < 0 ? -(unsigned long)value : (unsigned long)value;
    do *--cursor = (char)('0' + magnitude % 10);
    while (magnitude /= 10);
    if (value < 0) *--cursor = '-';
    bytes_append(out, cursor, (size_t)(end - cursor));
}

void json_printf(bytes *out, const char *format, ...) {
    va_list args;
    va_start(args, format);
    for (const char *cursor = format;; cursor++) {
        size_t n = strcspn(cursor, "%");
        bytes_append(out, cursor, n);
        for (char *c = out->data + out->n - n; *c; c++) *c = *c == '\'' ? '"' : *c;
        cursor += n;
        if (!*cursor) break;
        switch (*++cursor) {
        case 's': json_write_text(out, va_arg(args, const char *)); break;
        case 'd': write_integer(out, va_arg(args, int)); break;
        case 'g': json_write_float(out, (float)va_arg(args, double)); break;
        case 'l':
            write_integer(out, va_arg(args, long));
            cursor += strlen("d");
            break;
        case '.': {
            size_t length = (size_t)va_arg(args, int);
            json_write_string(out, va_arg(args, const char *), length);
            cursor += strlen("*s");
            break;
        }
        default: {
            assert(*cursor == 'p');
            const bytes *json = va_arg(args, const bytes *);
            bytes_append(out, json->data, json->n);
        }
        }
    }
    va_end(args);
}

void json_write_comma(bytes *out) {
    if (out->n && !strchr("[{", out->data[out->n - 1])) bytes_append(out, ",", 1);
}

void json_write_bool(bytes *out, bool value) {
    bytes_add(out, value ? "true" : "false");
}

void json_write_unquoted(bytes *out, const char *text, size_t n) {
    size_t start = out->n;
    json_write_string(out, text, n);
    memmove(out->data + start, out->data + start + 1, out->n - start - 2);
    bytes_truncate(out, out->n - 2);
}

void json_write_value(bytes *out, const cJSON *value) {
    if (!value || cJSON_IsNull(value)) {
        bytes_add(out, "null");
    } else if (cJSON_IsBool(value)) {
        json_write_bool(out, cJSON_IsTrue(value));
    } else if (cJSON_IsString(value)) {
        json_write_text(out, value->valuestring);
    } else if (cJSON_IsNumber(value)) {
        bytes_add(out, value->valuestring);
    } else {
        bool is_object = cJSON_IsObject(value);
        bytes_add(out, is_object ? "{" : "[");
        for (const cJSON *item = value->child; item; item = item->next) {
            json_write_comma(out);
            if (is_object) json_printf(out, "%s:", item->string);
            json_write_value(out, item);
        }
        bytes_add(out, is_object ? "}" : "]");
    }
}
