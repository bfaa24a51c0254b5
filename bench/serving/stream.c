#include "bench/serving/stream.h"

#include "base/mem.h"
#include "kernels/batch/sampling.h"

constexpr int MAX_LINE_BYTES = 64 << 20;
constexpr int MAX_NON_EVENT_BYTES = 4096;

uint64_t hash_bytes(uint64_t seed, const void *data, size_t n) {
    for (size_t i = 0; i < n; i++)
        seed = sampling_splitmix64(seed + ((const uint8_t *)data)[i] + 1);
    return sampling_splitmix64(seed);
}

timed_reply timed_reply_create(void) {
    return (timed_reply){
        .prompt_token_count = -1, .cached_token_count = -1, .output_token_count = -1};
}

uint64_t timed_reply_hash(const timed_reply *r) {
    uint64_t hash =
        hash_bytes(r->ids_hash + (uint64_t)r->output_token_count, r->content.data, r->content.n);
    return hash_bytes(hash, r->reasoning.data, r->reasoning.n);
}

void timed_reply_free(timed_reply *r) {
    bytes_free(&r->content);
    bytes_free(&r->reasoning);
}

static void record_token_time(timed_reply *r, double now_s) {
    if (!r->started) r->first_token_s = now_s;
    r->last_token_s = now_s;
    r->started = true;
}

static bool read_count(const cJSON *object, const char *key, int32_t *out) {
    int64_t value;
    if (!json_as_int(json_get(object, key), 0, INT32_MAX, &value)) return false;
    *out = (int32_t)value;
    return true;
}

static bool append_text(bytes *out, const cJSON *object, const char *key) {
    const char *text = json_get_text(object, key);
    if (text) bytes_add(out, text);
    return text && *text;
}

static void read_openai_event(timed_reply *r, const cJSON *event, double now_s) {
    const cJSON *choice = cJSON_GetArrayItem(json_get(event, "choices"), 0);
    const cJSON *delta = json_get(choice, "delta"), *usage = json_get(event, "usage");
    bool has_token = append_text(&r->reasoning, delta, "reasoning_content") ||
                     append_text(&r->reasoning, delta, "reasoning");
    has_token |= append_text(&r->content, delta, "content");
    has_token |= append_text(&r->content, choice, "text");
    has_token |= cJSON_GetArraySize(json_get(delta, "tool_calls")) > 0;

    /* An EOS token counts as output but has no text, so it takes the final chunk's timestamp. */
    const char *reason = json_get_text(choice, "finish_reason");
    if (reason && *reason && !r->finished) {
        has_token |= !r->started || strcmp(reason, "length") != 0;
        r->finished = true;
    }
    if (has_token) record_token_time(r, now_s);

    read_count(usage, "prompt_tokens", &r->prompt_token_count);
    read_count(usage, "completion_tokens", &r->output_token_count);
    read_count(json_get(usage, "prompt_tokens_details"), "cached_tokens", &r->cached_token_count);
    read_count(json_get(event, "meta_info"), "spec_verify_ct", &r->round_count);
    read_count(json_get(choice, "meta_info"), "spec_verify_ct", &r->round_count);
    r->was_drafted |=
        r->round_count || json_get(json_get(event, "timings"), "draft_n"); /* llama.cpp */
}

static void read_generate_event(timed_reply *r, const cJSON *event, double now_s) {
    const cJSON *meta = json_get(event, "meta_info"), *id;
    if (r->finished || !read_count(meta, "completion_tokens", &r->output_token_count)) return;
    if (r->output_token_count) record_token_time(r, now_s);
    if (!json_get(meta, "finish_reason")) return;
    r->finished = true;
    read_count(meta, "prompt_tokens", &r->prompt_token_count);
    read_count(meta, "cached_tokens", &r->cached_token_count);
    read_count(meta, "spec_verify_ct", &r->round_count);
    append_text(&r->content, event, "text");
    cJSON_ArrayForEach (id, json_get(event, "output_ids"))
        r->ids_hash = hash_bytes(r->ids_hash, &id->valueint, sizeof id->valueint);
}

static bool check_for_failure(const cJSON *event, error_msg *err) {
    const cJSON *error = json_get(event, "error");
    const cJSON *finish = json_get(json_get(event, "meta_info"), "finish_reason");
    const char *type = json_get_text(finish, "type");
    if (!type)
        type = json_get_text(cJSON_GetArrayItem(json_get(event, "choices"), 0), "finish_reason");
    if (!error && !(type && (!strcmp(type, "abort") || !strcmp(type, "error")))) return true;
    const char *message = json_get_text(event, "error");
    if (!message) message = json_get_text(error ? error : finish, "message");
    return error_set(err, "the server aborted the request: %.400s",
                     message ? message : "no error message");
}

/* /generate repeats the whole output in each event, so only a reply's first and last events are
 * parsed. */
static bool can_skip_event(const stream *s, const char *data) {
    for (int32_t i = 0; i < s->reply_count; i++)
        if (!s->replies[i]->started) return false;
    return strstr(data, "\"output_ids\":") && strstr(data, "\"finish_reason\":null");
}

static bool read_event(stream *s, const char *data, double now_s, error_msg *err) {
    if (!*data || !strcmp(data, "[DONE]") || can_skip_event(s, data)) return true;
    cJSON *event = cJSON_Parse(data); /* Not json_parse: a peer may send invalid UTF-8. */
    if (!event) return error_set(err, "an event is not JSON: %.200s", data);
    int32_t index = 0;
    if (s->reply_count > 1) read_count(event, "index", &index);
    bool ok = check_for_failure(event, err) &&
              (index < s->reply_count || error_set(err, "an event's index is %d", index));
    if (ok && json_get(event, "output_ids"))
        read_generate_event(s->replies[index], event, now_s);
    else if (ok)
        read_openai_event(s->replies[index], event, now_s);
    cJSON_Delete(event);
    return ok;
}

static bool read_line(stream *s, double now_s, error_msg *err) {
    if (s->line.n && s->line.data[s->line.n - 1] == '\r') bytes_truncate(&s->line, s->line.n - 1);
    const char *line = bytes_text(&s->line);
    bool ok = true;
    if (!strncmp(line, "data:", 5))
        ok = read_event(s, line + 5 + (line[5] == ' '), now_s, err);
    else if (s->non_event_text.n < MAX_NON_EVENT_BYTES)
        bytes_append(&s->non_event_text, line, MIN(s->line.n, (size_t)MAX_NON_EVENT_BYTES));
    bytes_truncate(&s->line, 0);
    return ok;
}

bool stream_feed(stream *s, const char *data, size_t n, double now_s, error_msg *err) {
    for (const char *end; (end = memchr(data, '\n', n)); data = end + 1) {
        bytes_append(&s->line, data, (size_t)(end - data));
        n -= (size_t)(end + 1 - data);
        if (!read_line(s, now_s, err)) return false;
    }
    bytes_append(&s->line, data, n);
    return s->line.n <= MAX_LINE_BYTES || error_set(err, "an event is longer than 64 MiB");
}

bool stream_end(stream *s, double now_s, error_msg *err) {
    if (!stream_feed(s, "\n", 1, now_s, err)) return false;
    for (int32_t i = 0; i < s->reply_count; i++)
        if (!s->replies[i]->finished)
            return error_set(err, "the stream ended before its finish_reason%s%.200s",
                             s->non_event_text.n ? ": " : "", bytes_text(&s->non_event_text));
    return true;
}

void stream_free(stream *s) {
    free(s->replies);
    bytes_free(&s->line);
    bytes_free(&s->non_event_text);
}
