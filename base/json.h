/* json.h: a stricter cJSON parser, typed accessors, and lossless writers for strings and numbers.
 * cJSON uses mem.h's allocator, so its functions never return an allocation failure. */
#pragma once
#include <cjson/cJSON.h>
#include <stdint.h>

#include "base/bytes.h"
#include "base/error.h"

constexpr int JSON_MAX_DEPTH = 128;

/* Parses one document; the caller frees it with cJSON_Delete. Skips a leading BOM. Rejects, with
 * the line and column: invalid UTF-8, \u0000, lone surrogates, unescaped control characters,
 * trailing text, and nesting deeper than JSON_MAX_DEPTH. Every number keeps its source literal in
 * `valuestring`, which preserves 1.0 and 64-bit integers. */
cJSON *json_parse(const char *text, size_t n, error_msg *err);
cJSON *json_read_file(const char *path, error_msg *err);

/* Estimates the memory that a parsed tree uses in addition to its text. Accepts nullptr. */
size_t json_get_overhead_bytes(const cJSON *root);

/* Returns the member `key` (case-sensitive; the last one if duplicated). Returns nullptr if it is
 * absent or null, or if `object` is nullptr or not an object. */
const cJSON *json_get(const cJSON *object, const char *key);
/* Returns the member's string value, or nullptr if it is not a string. */
const char *json_get_text(const cJSON *object, const char *key);

/* Returns false unless `item` is an integer in [min, max]. Exact for all 64-bit values. */
bool json_as_int(const cJSON *item, int64_t min, int64_t max, int64_t *out);

/* Typed members. An absent or null member leaves *out as it is and succeeds; a wrong type or range
 * fails with a message that names the key. */
bool json_read_int(const cJSON *object, const char *key, int32_t min, int32_t max, int32_t *out,
                   error_msg *err);
bool json_read_float(const cJSON *object, const char *key, double min, double max, float *out,
                     error_msg *err);
bool json_read_bool(const cJSON *object, const char *key, bool *out, error_msg *err);
bool json_read_text(const cJSON *object, const char *key, const char **out, error_msg *err);

/* Appends a quoted string. Invalid UTF-8 becomes U+FFFD; U+0085, U+2028 and U+2029 are escaped,
 * as some stream readers split lines on them. */
void json_write_string(bytes *out, const char *text, size_t n);
void json_write_text(bytes *out, const char *text); /* nullptr writes null. */
/* Appends a decimal that round-trips to the same float, or null if `value` is not finite. */
void json_write_float(bytes *out, float value);
