/* /generate. Each stream event repeats the cumulative output, so the serialized JSON is cached and
 * only new tokens are formatted. */
#include "base/json_printf.h"
#include "server/protocols/meta_info.h"
#include "server/protocols/openai.h"

constexpr int DEFAULT_MAX_TOKENS = 128;

/* A choice's serialized output so far: JSON string and list contents, without quotes or brackets.
 */
typedef struct {
    bytes text, ids, logprobs, top, prompt_logprobs, prompt_top;
    int32_t token_count, cached_token_count;
    bool has_prompt_logprobs, has_unsent_output, is_finished;
} choice_buffer;

typedef struct {
    bool is_list, includes_token_text;
    choice_buffer *buffers;
} state;

static bool read_sampling(response *res, const cJSON *object, error_msg *err) {
    if (object && !cJSON_IsObject(object)) {
        return error_set(err,
                         "sampling_params must be an object, or a list with one for each prompt");
    }
    sampling_options *s = request_add_sampling_options(&res->request, res->model, false);
    if (!cJSON_GetObjectItemCaseSensitive(object, "max_new_tokens")) {
        s->settings.max_tokens = DEFAULT_MAX_TOKENS;
        s->clamps_max_tokens = true;
    }
    if (json_as_int(json_get(object, "top_k"), 0, 0, &(int64_t){})) {
        return error_set(err, "top_k must be -1, for no limit, or at least 1");
    }
    if (json_get(object, "max_tokens"))
        return error_set(err, "max_tokens is not supported in sampling_params; use max_new_tokens");
    return sampling_options_read(s, res->model, object, err) &&
           json_read_int(object, "max_new_tokens", 0, INT32_MAX, &s->settings.max_tokens, err) &&
           json_read_int(object, "min_new_tokens", 0, INT32_MAX, &s->settings.min_tokens, err);
}

/* Iterates over a field that is either one value for all prompts or a list with one per prompt. */
typedef struct {
    const cJSON *value;
    bool is_list;
} per_prompt_iterator;

static bool per_prompt_open(const request *res, const char *key, per_prompt_iterator *field,
                            error_msg *err) {
    const cJSON *value = json_get(res->body, key);
    field->is_list = value && cJSON_IsArray(value);
    field->value = field->is_list ? value->child : value;
    return !field->is_list || (size_t)cJSON_GetArraySize(value) == res->prompts.n ||
           error_set(err, "%s must have one item for each of the %zu prompts", key, res->prompts.n);
}

static const cJSON *per_prompt_next(per_prompt_iterator *field) {
    const cJSON *value = field->value;
    if (field->is_list) field->value = value->next;
    return cJSON_IsNull(value) ? nullptr : value;
}

static bool read_logprobs(prompt *p, const cJSON *return_logprob, const cJSON *top,
                          const cJSON *start, error_msg *err) {
    int64_t top_logprob_count = 0, logprobs_start = -1;
    if (return_logprob && !cJSON_IsBool(return_logprob))
        return error_set(err, "return_logprob must be true or false");
    if (top && !json_as_int(top, 0, GENERATION_MAX_TOP_LOGPROBS, &top_logprob_count)) {
        return error_set(err, "top_logprobs_num must be an integer from 0 to %d",
                         GENERATION_MAX_TOP_LOGPROBS);
    }
    if (start && !json_as_int(start, -1, (int64_t)p->ids.n, &logprobs_start)) {
        return error_set(err,
                         "logprob_start_len must be an integer from -1 to the prompt's %zu "
                         "tokens",
                         p->ids.n);
    }
    if (cJSON_IsTrue(return_logprob)) {
        p->top_logprob_count = (int32_t)top_logprob_count;
        p->logprobs_start = (int32_t)logprobs_start;
    }
    return true;
}

static bool read_rid(request *res, size_t index, const cJSON *rid, bool is_shared, error_msg *err) {
    if (!rid) return true;
    const char *id = cJSON_GetStringValue(rid);
    if (!id || strlen(id) > REQUEST_MAX_ID_BYTES) {
        return error_set(err, "rid must be a string of at most %d bytes", REQUEST_MAX_ID_BYTES);
    }
    for (size_t i = 0; i < index && !is_shared; i++) {
        const char *other = res->prompts.items[i].id;
        if (other && !strcmp(other, id))
            return error_set(err, "rid must not contain duplicate ids");
    }
    res->prompts.items[index].id = is_shared ? mem_format("%s_%zu", id, index) : mem_strdup(id);
    return true;
}

static bool read_request(response *res, error_msg *err) {
    static const char *const UNSUPPORTED[] = {
        "image_data", "audio_data",        "video_data",           "input_embeds",
        "lora_path",  "token_ids_logprob", "return_hidden_states", nullptr};
    state *s = res->state;
    request *req = &res->request;
    const cJSON *text = json_get(req->body, "text"), *ids = json_get(req->body, "input_ids");
    if (!text == !ids) return error_set(err, "text or input_ids is required, and not both");
    if (ids && (cJSON_IsString(ids) || cJSON_IsString(ids->child))) {
        return error_set(err, "input_ids must be a list of token ids, or a list of such lists");
    }
    if (text && !cJSON_IsString(text) && !cJSON_IsString(text->child)) {
        return error_set(err, "text must be a string or a list of strings");
    }
    per_prompt_iterator options, rid, return_logprob, top, start;
    bool is_batch;
    if (!request_reject_unsupported(req->body, UNSUPPORTED, err) ||
        !json_read_bool(req->body, "return_text_in_logprobs", &s->includes_token_text, err) ||
        !request_read_prompts(req, res->model, text ? "text" : "input_ids", &is_batch, err) ||
        !per_prompt_open(req, "sampling_params", &options, err) ||
        !per_prompt_open(req, "rid", &rid, err) ||
        !per_prompt_open(req, "return_logprob", &return_logprob, err) ||
        !per_prompt_open(req, "top_logprobs_num", &top, err) ||
        !per_prompt_open(req, "logprob_start_len", &start, err)) {
        return false;
    }
    for (size_t i = 0; i < req->prompts.n; i++) {
        if (((i == 0 || options.is_list) && !read_sampling(res, per_prompt_next(&options), err)) ||
            !read_rid(req, i, per_prompt_next(&rid), is_batch && !rid.is_list, err) ||
            !read_logprobs(&req->prompts.items[i], per_prompt_next(&return_logprob),
                           per_prompt_next(&top), per_prompt_next(&start), err)) {
            return false;
        }
    }
    s->is_list = is_batch || req->sampling_options.items[0].choice_count > 1;
    return true;
}

static void write_logprob_entry(const response *res, token_logprob entry, bool has_logprob,
                                bytes *out) {
    json_write_comma(out);
    if (has_logprob) json_printf(out, "[%g,%d,", openai_clamp_logprob(entry.logprob), entry.token);
    if (!has_logprob) json_printf(out, "[null,%d,", entry.token);
    if (((const state *)res->state)->includes_token_text) {
        int n;
        const char *piece = response_get_token_bytes(res, entry.token, &n);
        json_printf(out, "%.*s]", n, piece);
    } else {
        json_printf(out, "null]");
    }
}

static void append_logprobs(const response *res, const logprob_list *scores, int32_t first,
                            int32_t end, bytes *logprobs, bytes *top) {
    for (int32_t i = first; i < end; i++) {
        write_logprob_entry(res, scores->tokens.items[i], true, logprobs);
        if (!scores->top_logprob_count) continue;
        json_printf(top, top->n ? ",[" : "[");
        for (int32_t k = i * scores->top_logprob_count; k < (i + 1) * scores->top_logprob_count;
             k++) {
            if (scores->top.items[k].token >= 0)
                write_logprob_entry(res, scores->top.items[k], true, top);
        }
        json_printf(top, "]");
    }
}

static choice_buffer *get_buffer(const response *res, const choice *c) {
    state *s = res->state;
    if (!s->buffers) s->buffers = mem_alloc((size_t)res->choice_count, sizeof(choice_buffer));
    return &s->buffers[c->index];
}

static void append_output(const response *res, const choice *c, const char *text, size_t n,
                          int32_t end_token) {
    choice_buffer *buffer = get_buffer(res, c);
    json_write_unquoted(&buffer->text, text, n);
    for (int32_t i = buffer->token_count; i < end_token; i++) {
        json_printf(&buffer->ids, i ? ",%d" : "%d", c->generated.tokens.items[i].token);
    }
    if (c->prompt->top_logprob_count >= 0) {
        append_logprobs(res, &c->generated, buffer->token_count, end_token, &buffer->logprobs,
                        &buffer->top);
    }
    buffer->token_count = end_token;
    buffer->cached_token_count = c->summary.cached_token_count;
    buffer->has_unsent_output = true;
}

static void write_logprobs(const response *res, const choice *c, choice_buffer *buffer,
                           bytes *out) {
    if (!buffer->has_prompt_logprobs && c->prompt->logprobs_start == 0) {
        write_logprob_entry(res, (token_logprob){.token = c->prompt->ids.items[0]}, false,
                            &buffer->prompt_logprobs);
        json_printf(&buffer->prompt_top, "null");
    }
    if (!buffer->has_prompt_logprobs) {
        append_logprobs(res, &c->prompt_logprobs, 0, (int32_t)c->prompt_logprobs.tokens.n,
                        &buffer->prompt_logprobs, &buffer->prompt_top);
    }
    buffer->has_prompt_logprobs = true;
    json_printf(out, ",'input_token_logprobs':[%p],'output_token_logprobs':[%p]",
                &buffer->prompt_logprobs, &buffer->logprobs);
    if (c->prompt->top_logprob_count > 0) {
        json_printf(out, ",'input_top_logprobs':[%p],'output_top_logprobs':[%p]",
                    &buffer->prompt_top, &buffer->top);
    }
}

/* Reads no field that the engine thread may still be writing. */
static void write_choice(const response *res, const choice *c, bytes *out) {
    choice_buffer *buffer = get_buffer(res, c);
    json_printf(out, "{'text':'%p','output_ids':[%p],'meta_info':{", &buffer->text, &buffer->ids);
    if (buffer->is_finished) {
        meta_info_write(res, c, out);
    } else {
        meta_info_write_prefix(res, c, buffer->token_count, buffer->cached_token_count, out);
        json_printf(out, "null");
    }
    if (c->prompt->top_logprob_count >= 0) write_logprobs(res, c, buffer, out);
    json_printf(out, "}");
    if (res->request.is_stream && ((const state *)res->state)->is_list) {
        json_printf(out, ",'index':%d", c->index);
    }
    json_printf(out, "}");
    buffer->has_unsent_output = false;
}

static void write_response(response *res, bytes *out) {
    bool is_list = ((const state *)res->state)->is_list;
    if (is_list) json_printf(out, "[");
    for (int32_t i = 0; i < res->choice_count; i++) {
        const choice *c = &res->choices[i];
        const bytes *text = c->output.parts.n ? &c->output.parts.items[0].text : &(bytes){};
        append_output(res, c, bytes_text(text), text->n, (int32_t)c->generated.tokens.n);
        get_buffer(res, c)->is_finished = true;
        json_write_comma(out);
        write_choice(res, c, out);
    }
    if (is_list) json_printf(out, "]");
}

static void send_choice(const response *res, const choice *c, bytes *out) {
    json_printf(out, "data: ");
    write_choice(res, c, out);
    json_printf(out, "\n\n");
}

static void write_event(response *res, const stream_event *e, bytes *out) {
    const choice *c = e->choice;
    if (e->kind == EVENT_DELTA) {
        append_output(res, c, e->text, (size_t)e->text_bytes, e->end_token);
        /* The first step always gets its own event; later pending steps are coalesced. */
        bool is_all = c->finish_reason && e->end_token == (int32_t)c->generated.tokens.n;
        if (e->first_token == 0 && !is_all && c->prompt->logprobs_start < 0)
            send_choice(res, c, out);
    } else if (e->kind == EVENT_FINISH) {
        choice_buffer *buffer = get_buffer(res, c);
        buffer->is_finished = buffer->has_unsent_output = true;
    } else if (!c) {
        for (int32_t i = 0; i < res->choice_count; i++) {
            if (get_buffer(res, &res->choices[i])->has_unsent_output)
                send_choice(res, &res->choices[i], out);
        }
        openai_write_stream_event(res, &(openai_stream){}, e, out);
    }
}

static void free_state(response *res) {
    choice_buffer *buffers = ((state *)res->state)->buffers;
    for (int32_t i = 0; buffers && i < res->choice_count; i++) {
        choice_buffer *buffer = &buffers[i];
        bytes *fields[] = {&buffer->text,
                           &buffer->ids,
                           &buffer->logprobs,
                           &buffer->top,
                           &buffer->prompt_logprobs,
                           &buffer->prompt_top};
        for (size_t k = 0; k < COUNT_OF(fields); k++) bytes_free(fields[k]);
    }
    free(buffers);
}

const protocol SGLANG_GENERATE = {
    "",          sizeof(state),      read_request, write_response,
    write_event, openai_write_error, free_state,   .reports_abort = true};

/* /health_generate: generates one token and returns an empty body. */

static bool read_probe(response *res, error_msg *) {
    int_vec *ids = &request_add_prompt(&res->request)->ids;
    vec_push(ids, 0);
    generation_request *g =
        &request_add_sampling_options(&res->request, res->model, false)->settings;
    g->max_tokens = 1;
    g->temperature = 0;
    res->request.is_health_probe = true;
    return true;
}

static void write_empty_response(response *, bytes *) {}

const protocol HEALTH_PROBE = {
    "", 0, read_probe, write_empty_response, nullptr, openai_write_error};
