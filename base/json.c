#include "base/json.h"

#include <errno.h>
#include <math.h>
#include <utf8proc.h>

#include "base/file.h"
#include "base/mem.h"

typedef VEC(const char *) number_starts;

/* After a failed allocation, cJSON would omit a member or report invalid JSON. */
[[gnu::constructor]] static void install_allocator_hooks(void) {
    cJSON_InitHooks(&(cJSON_Hooks){mem_alloc_uninitialized, free});
}

static void format_parse_error(error_msg *err, const char *text, const char *cursor,
                               const char *cause) {
    size_t line = 1, column = 1;
    for (const char *c = text; c < cursor; c++) {
        line += *c == '\n';
        column = *c == '\n' ? 1 : column + 1;
    }
    error_format(err, "invalid JSON at line %zu, column %zu: %s", line, column, cause);
}

/* Advances *cursor from a string's opening to its closing quote. Returns an error, or nullptr. */
static const char *scan_string(const char **cursor, const char *end) {
    for (++*cursor; *cursor < end && **cursor != '"'; ++*cursor) {
        const char *c = *cursor;
        if ((unsigned char)*c < ' ') return "a control character in a string must be escaped";
        if (*c != '\\' || c + 1 == end) continue;
        ++*cursor;
        if (c[1] != 'u') continue;
        for (int i = 2; i < 6; i++) {
            if (!c[i] || !strchr("0123456789abcdefABCDEF", c[i])) return "malformed \\u escape";
        }
        if (memcmp(c + 2, "0000", 4) == 0) return "\\u0000 is not supported in a string";
    }
    return *cursor < end ? nullptr : "a string is not closed";
}

static size_t get_number_length(const char *text) {
    return strspn(text, "0123456789+-.eE");
}

/* Rejects the invalid input that cJSON would accept or truncate, and records the start of each
 * number in `numbers`. */
static bool validate_text(const char *text, size_t n, number_starts *numbers, error_msg *err) {
    const char *end = text + n, *cursor = text + utf8_get_valid_length(text, n);
    const char *cause = cursor < end ? "the text is not UTF-8" : nullptr;
    int depth = 0;
    for (const char *c = text; c < end && !cause; cursor = c++) {
        if (*c == '"') {
            cause = scan_string(&c, end);
        } else if (*c == '-' || (*c >= '0' && *c <= '9')) {
            vec_push(numbers, c);
            c += get_number_length(c) - 1;
        } else if (*c == '[' || *c == '{') {
            if (++depth > JSON_MAX_DEPTH) cause = "nested more than 128 deep";
        } else if (*c == ']' || *c == '}') {
            depth--;
        } else if (*c == '\0') {
            cause = "a NUL byte";
        }
    }
    if (cause) format_parse_error(err, text, cursor, cause);
    return !cause;
}

static void store_number_literals(cJSON *item, const number_starts *numbers, size_t *next) {
    for (; item; item = item->next) {
        store_number_literals(item->child, numbers, next);
        if (!cJSON_IsNumber(item) || *next >= numbers->n) continue;
        const char *start = numbers->items[(*next)++];
        size_t n = get_number_length(start);
        item->valuestring = memcpy(mem_alloc(n + 1, 1), start, n);
    }
}

cJSON *json_parse(const char *text, size_t n, error_msg *err) {
    bytes copy = {}; /* cJSON requires the length to include the NUL terminator. */
    bytes_append(&copy, text, n);
    number_starts numbers = {};
    cJSON *root = nullptr;
    if (validate_text(copy.data, n, &numbers, err)) {
        const char *stop = copy.data;
        root = cJSON_ParseWithLengthOpts(copy.data, n + 1, &stop, true);
        if (!root)
            format_parse_error(err, copy.data, stop, n ? "unexpected text or end" : "it is empty");
        store_number_literals(root, &numbers, &(size_t){});
    }
    vec_free(&numbers);
    bytes_free(&copy);
    return root;
}

cJSON *json_read_file(const char *path, error_msg *err) {
    bytes text = {};
    cJSON *root = nullptr;
    if (file_read(path, &text, err) && !(root = json_parse(text.data, text.n, err))) {
        error_prepend(err, "%s", path);
    }
    bytes_free(&text);
    return root;
}

size_t json_get_overhead_bytes(const cJSON *root) {
    constexpr size_t HEADER_BYTES = 16; /* malloc's overhead per allocation */
    constexpr size_t LEAST_BYTES = 32;
    if (!root) return 0;
    size_t n = sizeof *root + HEADER_BYTES + LEAST_BYTES * (!!root->string + !!root->valuestring);
    for (const cJSON *item = root->child; item; item = item->next)
        n += json_get_overhead_bytes(item);
    return n;
}

const cJSON *json_get(const cJSON *object, const char *key) {
    const cJSON *found = nullptr, *member;
    if (!cJSON_IsObject(object)) return nullptr;
    cJSON_ArrayForEach (member, object) {
        if (strcmp(member->string, key) == 0) found = member;
    }
    return cJSON_IsNull(found) ? nullptr : found;
}

const char *json_get_text(const cJSON *object, const char *key) {
    return cJSON_GetStringValue(json_get(object, key));
}

bool json_as_int(const cJSON *item, int64_t min, int64_t max, int64_t *out) {
    if (!item || !cJSON_IsNumber(item)) return false;
    int64_t value;
    if (item->valuestring && !strpbrk(item->valuestring, ".eE")) {
        errno = 0;
        value = strtoll(item->valuestring, nullptr, 10);
        if (errno) return false;
    } else {
        double real = item->valuedouble;
        if (real != floor(real) || fabs(real) > 0x1p53) return false;
        value = (int64_t)real;
    }
    if (value < min || value > max) return false;
    *out = value;
    return true;
}

bool json_read_int(const cJSON *object, const char *key, int32_t min, int32_t max, int32_t *out,
                   error_msg *err) {
    const cJSON *item = json_get(object, key);
    int64_t value;
    if (!item) return true;
    if (!json_as_int(item, min, max, &value)) {
        return error_set(err, "%s must be an integer from %d to %d", key, min, max);
    }
    *out = (int32_t)value;
    return true;
}

bool json_read_float(const cJSON *object, const char *key, double min, double max, float *out,
                     error_msg *err) {
    const cJSON *item = json_get(object, key);
    if (!item) return true;
    if (!cJSON_IsNumber(item) || item->valuedouble < min || item->valuedouble > max) {
        return error_set(err, "%s must be a number from %g to %g", key, min, max);
    }
    *out = (float)item->valuedouble;
    return true;
}

bool json_read_bool(const cJSON *object, const char *key, bool *out, error_msg *err) {
    const cJSON *item = json_get(object, key);
    if (!item) return true;
    if (!cJSON_IsBool(item)) return error_set(err, "%s must be true or false", key);
    *out = cJSON_IsTrue(item);
    return true;
}

bool json_read_text(const cJSON *object, const char *key, const char **out, error_msg *err) {
    const cJSON *item = json_get(object, key);
    if (!item) return true;
    if (!cJSON_IsString(item)) return error_set(err, "%s must be a string", key);
    *out = item->valuestring;
    return true;
}

void json_write_string(bytes *out, const char *text, size_t n) {
    static const char SAFE_CHARACTERS[] = "\"\\\n\r\t\b\f", ESCAPED[] = "\"\\nrtbf";
    bytes_append(out, "\"", 1);
    size_t written = 0;
    for (size_t cursor = 0; cursor < n;) {
        utf8proc_int32_t code_point = (unsigned char)text[cursor];
        utf8proc_ssize_t width = code_point < 0x80
                                     ? 1
                                     : utf8proc_iterate((const uint8_t *)text + cursor,
                                                        (ssize_t)(n - cursor), &code_point);
        if (width < 0 || code_point < ' ' || code_point == '"' || code_point == '\\' ||
            code_point == 0x85 || code_point == 0x2028 || code_point == 0x2029) {
            bytes_append(out, text + written, cursor - written);
            const char *plain =
                width == 1 && code_point ? strchr(SAFE_CHARACTERS, code_point) : nullptr;
            if (plain) {
                bytes_append(out, (char[]){'\\', ESCAPED[plain - SAFE_CHARACTERS]}, 2);
            } else {
                bytes_printf(out, "\\u%04x", width < 0 ? 0xfffd : (unsigned)code_point);
            }
            written = cursor + (size_t)MAX(width, 1);
        }
        cursor += (size_t)MAX(width, 1);
    }
    if (written < n) bytes_append(out, text + written, n - written);
    bytes_append(out, "\"", 1);
}

void json_write_text(bytes *out, const char *text) {
    if (text) {
        json_write_string(out, text, strlen(text));
    } else {
        bytes_add(out, "null");
    }
}

void json_write_float(bytes *out, float value) {
    if (isfinite(value)) {
        bytes_printf(out, "%.9g", (double)value);
    } else {
        bytes_add(out, "null");
    }
}
