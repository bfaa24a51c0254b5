/* json_printf.h: writes JSON from a format string, so that the source shows its structure. */
#pragma once
#include "base/json.h"

/* Appends `format` with each ' replaced by ", and expands these conversions:
 *   %s    a quoted, escaped string; null for nullptr      %.*s  the same, with a length
 *   %d    int       %ld  long       %g  a float; null if it is not finite
 *   %p    a `const bytes *` of serialized JSON, copied verbatim */
[[gnu::format(printf, 2, 3)]] void json_printf(bytes *out, const char *format, ...);

/* Appends a comma unless `out` is empty or ends with '[' or '{'. */
void json_write_comma(bytes *out);
void json_write_bool(bytes *out, bool value);
/* Appends `n` bytes of `text`, escaped but not quoted, to continue an open JSON string. */
void json_write_unquoted(bytes *out, const char *text, size_t n);
/* Appends a parsed value, keeping the source text of its numbers; null for nullptr. */
void json_write_value(bytes *out, const cJSON *value);
