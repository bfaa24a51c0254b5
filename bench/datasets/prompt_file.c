/* Reads prompts from a file. */
#include <errno.h>
#include <strings.h>
#include <zlib.h>

#include "bench/datasets/prompts.h"

static const char BOM[] = "\xEF\xBB\xBF", WHITESPACE[] = " \t\r\n";

static bool is_blank(const char *text) {
    return !text[strspn(text, WHITESPACE)];
}

static bool parse_turns(const cJSON *turns, const char *key, prompt_vec *out, error_msg *err) {
    const cJSON *first = cJSON_IsArray(turns) ? turns->child : turns;
    if (!first) return error_set(err, "\"%s\" is empty", key);
    for (const cJSON *turn = first; turn; turn = first == turns ? nullptr : turn->next) {
        if (!cJSON_IsString(turn))
            return error_set(err, "\"%s\" must be a string, or a list of strings or messages", key);
        if (is_blank(turn->valuestring)) return error_set(err, "\"%s\" is empty", key);
    }
    prompt p = prompt_from_text(first->valuestring);
    if (first != turns) {
        p.follow_ups = cJSON_Duplicate(turns, true);
        cJSON_DeleteItemFromArray(p.follow_ups, 0);
    }
    vec_push(out, p);
    return true;
}

/* Converts the message's "content" to a string: text parts are joined, and null becomes "". */
static bool flatten_content(cJSON *message, error_msg *err) {
    const cJSON *content = json_get(message, "content"), *part;
    if (cJSON_IsString(content)) return true;
    bytes text = {};
    bool ok = !content || cJSON_IsArray(content);
    cJSON_ArrayForEach (part, content) {
        const char *piece = json_get_text(part, "text");
        if (piece) bytes_printf(&text, "%s%s", text.n ? "\n" : "", piece);
        ok = ok && piece;
    }
    cJSON_DeleteItemFromObjectCaseSensitive(message, "content");
    cJSON_AddStringToObject(message, "content", bytes_text(&text));
    bytes_free(&text);
    return ok || error_set(err, "a message's \"content\" must be a string or a list of text parts");
}

/* Drops trailing assistant messages, which in training data are the reference answer. */
static bool parse_messages(const cJSON *messages, prompt_vec *out, error_msg *err) {
    prompt p = {.messages = cJSON_Duplicate(messages, true)};
    vec_push(out, p);
    cJSON *message, *last_non_assistant = nullptr;
    cJSON_ArrayForEach (message, p.messages) {
        const char *role = json_get_text(message, "role");
        if (!role) return error_set(err, "a message has no \"role\"");
        if (!flatten_content(message, err)) return false;
        if (strcmp(role, "assistant") != 0) last_non_assistant = message;
    }
    if (!last_non_assistant) return error_set(err, "\"messages\" has only assistant messages");
    while (last_non_assistant->next)
        cJSON_Delete(cJSON_DetachItemViaPointer(p.messages, last_non_assistant->next));
    return true;
}

bool prompts_parse_row(const cJSON *row, const void *, prompt_vec *out, error_msg *err) {
    static const char *const KEYS[] = {"messages", "turns", "prompt", "question"};
    if (cJSON_IsString(row)) return parse_turns(row, "prompt", out, err);
    for (size_t i = 0; i < COUNT_OF(KEYS); i++) {
        const cJSON *value = json_get(row, KEYS[i]);
        if (cJSON_IsArray(value) && cJSON_IsObject(value->child))
            return parse_messages(value, out, err);
        if (value) return parse_turns(value, KEYS[i], out, err);
    }
    return error_set(err, "expected \"question\", \"prompt\", \"turns\" or \"messages\"");
}

static bool read_content(const char *path, bytes *out, error_msg *err) {
    gzFile file = gzopen(path, "rb"); /* Also reads uncompressed files. */
    if (!file) return error_set(err, "%s", strerror(errno));
    char buffer[1 << 16];
    int n, status;
    do {
        n = gzread(file, buffer, sizeof buffer);
        gzerror(file, &status); /* Since zlib 1.3.2, the next gzread clears a truncation error. */
        if (n > 0) bytes_append(out, buffer, (size_t)n);
    } while (n > 0 && status == Z_OK && out->n <= PROMPT_FILE_MAX_BYTES);
    if (status == Z_MEM_ERROR) mem_exit_out_of_memory();
    if (status != Z_OK)
        error_format(err, "%s", status == Z_ERRNO ? strerror(errno) : "its gzip data is damaged");
    gzclose(file);
    if (out->n > PROMPT_FILE_MAX_BYTES) return error_set(err, "the content is larger than 1 GiB");
    return status == Z_OK;
}

static bool check_utf8(const bytes *content, error_msg *err) {
    const char *text = bytes_text(content);
    size_t valid_length = strnlen(text, utf8_get_valid_length(text, content->n)), line = 1;
    if (valid_length == content->n) return true;
    for (size_t i = 0; i < valid_length; i++) line += text[i] == '\n';
    return error_set(err, "line %zu is not UTF-8 text; save the file as UTF-8", line);
}

static bool has_extension(const char *path, const char *extension) {
    size_t n = strlen(path), extension_length = strlen(extension);
    if (n > 3 && !strcasecmp(path + n - 3, ".gz")) n -= 3;
    return n > extension_length &&
           !strncasecmp(path + n - extension_length, extension, extension_length);
}

/* Whether `text` starts with `bracket`, followed by a string or an object. */
static bool starts_with_json(const char *text, char bracket) {
    if (*text != bracket) return false;
    char next = text[1 + strspn(text + 1, WHITESPACE)];
    return next == '"' || next == '{';
}

typedef struct {
    row_parser *parse_row;
    const void *context;
    prompt_vec *out;
} row_sink;

static bool read_lines(char *text, bool is_json, row_sink callbacks, error_msg *err) {
    for (size_t position = 1; *text; position++) {
        char *line = text + (strncmp(text, BOM, 3) ? 0 : 3); /* One BOM per concatenated file. */
        line += strspn(line, " \t");
        char *end = line + strcspn(line, "\r\n");
        text = end + (end[0] == '\r' && end[1] == '\n' ? 2 : *end != 0);
        while (end > line && strchr(" \t", end[-1])) end--;
        if (end == line) continue;
        *end = 0;
        cJSON *row =
            is_json ? json_parse(line, (size_t)(end - line), err) : cJSON_CreateString(line);
        bool ok = row && callbacks.parse_row(row, callbacks.context, callbacks.out, err);
        cJSON_Delete(row);
        if (!ok) return error_prefix(err, "line %zu", position);
    }
    return true;
}

static bool read_array(const cJSON *rows, row_sink callbacks, error_msg *err) {
    size_t position = 1;
    for (const cJSON *row = rows->child; row; row = row->next, position++)
        if (!callbacks.parse_row(row, callbacks.context, callbacks.out, err))
            return error_prefix(err, "item %zu", position);
    return true;
}

static bool read_rows(const char *path, bytes *content, row_sink callbacks, error_msg *err) {
    if (has_extension(path, ".csv") || has_extension(path, ".tsv"))
        return error_set(err,
                         "CSV and TSV are not supported; use JSON Lines, or one prompt per line");
    if (!read_content(path, content, err) || !check_utf8(content, err)) return false;
    if (!content->n) return true;

    const char *start = content->data + (strncmp(content->data, BOM, 3) ? 0 : 3);
    start += strspn(start, WHITESPACE);
    bool is_json = has_extension(path, ".jsonl") || has_extension(path, ".ndjson") ||
                   has_extension(path, ".json") || starts_with_json(start, '{') ||
                   starts_with_json(start, '[');
    if (!is_json) return read_lines(content->data, false, callbacks, err);

    cJSON *root = json_parse(content->data, content->n, err);
    if (!root) return *start != '[' && read_lines(content->data, true, callbacks, err);
    bool ok = cJSON_IsArray(root)
                  ? read_array(root, callbacks, err)
                  : callbacks.parse_row(root, callbacks.context, callbacks.out, err);
    cJSON_Delete(root);
    return ok;
}

bool prompts_read_rows(const char *path, row_parser *parse_row, const void *context,
                       prompt_vec *out, error_msg *err) {
    bytes content = {};
    size_t initial_count = out->n;
    bool ok = read_rows(path, &content, (row_sink){parse_row, context, out}, err) &&
              (out->n > initial_count || error_set(err, "the file has no prompts"));
    bytes_free(&content);
    return ok || error_prefix(err, "%s", path);
}

bool prompts_read_file(const char *path, prompt_vec *out, error_msg *err) {
    return prompts_read_rows(path, prompts_parse_row, nullptr, out, err);
}
