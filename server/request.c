#include "server/request.h"

void served_model_detokenize(const served_model *model, const int_vec *ids, bool keeps_special,
                             bytes *text) {
    const tokenizer *t = model->text->tokenizer;
    output parser = {};
    for (size_t i = 0; i < ids->n; i++) {
        size_t n;
        const char *piece = tokenizer_get_piece(t, ids->items[i], &n);
        if (keeps_special || !tokenizer_is_special(t, ids->items[i]))
            output_feed(&parser, piece, n);
    }
    output_finish(&parser);
    output_join_parts(&parser, PART_TEXT, text);
    output_free(&parser);
}

void request_free(request *req) {
    for (size_t i = 0; i < req->prompts.n; i++) {
        vec_free(&req->prompts.items[i].ids);
        free(req->prompts.items[i].id);
    }
    for (size_t i = 0; i < req->sampling_options.n; i++) {
        sampling_options *s = &req->sampling_options.items[i];
        vec_free(&s->stops);
        vec_free(&s->stop_ids);
        vec_free(&s->biases);
        cJSON_Delete(s->schema);
    }
    vec_free(&req->prompts);
    vec_free(&req->sampling_options);
    cJSON_Delete(req->tools);
    cJSON_Delete(req->body);
    *req = (request){};
}

size_t request_get_overhead_bytes(const request *req) {
    size_t n = json_get_overhead_bytes(req->body) + json_get_overhead_bytes(req->tools);
    for (size_t i = 0; i < req->sampling_options.n; i++) {
        n += json_get_overhead_bytes(req->sampling_options.items[i].schema);
    }
    return n;
}

/* A parsed value takes about 100 bytes, so the body size limit alone does not bound memory tightly
 * enough. */
static bool has_too_many_values(const char *text, size_t n) {
    if (n <= REQUEST_MAX_JSON_VALUES) return false;
    size_t value_count = 0;
    bool in_string = false;
    for (size_t i = 0; i < n; i++) {
        in_string ^= text[i] == '"';
        value_count += !in_string && (text[i] == ',' || text[i] == '[' || text[i] == '{');
        i += text[i] == '\\';
    }
    return value_count > REQUEST_MAX_JSON_VALUES;
}

cJSON *request_parse_body(const char *text, size_t n, error_msg *err) {
    if (n == 0) return cJSON_CreateObject();
    if (has_too_many_values(text, n)) {
        error_format(err, "the body has more than %d JSON values", REQUEST_MAX_JSON_VALUES);
        return nullptr;
    }
    cJSON *body = json_parse(text, n, err);
    if (!body || cJSON_IsObject(body)) return body;
    error_format(err, "the body must be a JSON object");
    cJSON_Delete(body);
    return nullptr;
}

prompt *request_add_prompt(request *req) {
    vec_push(&req->prompts, (prompt){.top_logprob_count = -1, .logprobs_start = -1});
    return &req->prompts.items[req->prompts.n - 1];
}

bool request_read_ids(const served_model *model, const cJSON *list, const char *field, int_vec *ids,
                      error_msg *err) {
    int32_t max_id = model->info->vocab_size - 1;
    const cJSON *item = cJSON_IsArray(list) ? list->child : list;
    for (int64_t id; item && item != list && json_as_int(item, 0, max_id, &id); item = item->next) {
        vec_push(ids, (int32_t)id);
    }
    return !item || error_set(err, "%s must be a list of token ids from 0 to %d", field, max_id);
}

static bool read_prompt(request *req, const served_model *model, cJSON *value, const char *field,
                        error_msg *err) {
    int_vec *ids = &request_add_prompt(req)->ids;
    const char *text = cJSON_GetStringValue(value);
    if (!value || (!text && !cJSON_IsArray(value))) {
        return error_set(err, "%s must be a string, a list of token ids, or a list of those",
                         field);
    }
    if (text && !tokenizer_encode(model->text->tokenizer, text, strlen(text),
                                  TOKENIZE_PARSE_SPECIAL | TOKENIZE_ADD_SPECIAL, ids, err)) {
        return error_prefix(err, "%s", field);
    }
    if (!text && !request_read_ids(model, value, field, ids, err)) return false;
    /* Free the JSON ids: they take about 25 times the memory, and a request may be queued for long.
     */
    cJSON_Delete(value->child);
    value->child = nullptr;
    return ids->n || error_set(err, "%s must not be empty", field);
}

bool request_read_prompts(request *req, const served_model *model, const char *field,
                          bool *is_batch, error_msg *err) {
    cJSON *value = (cJSON *)json_get(req->body, field);
    *is_batch = value && cJSON_IsArray(value) && value->child && !cJSON_IsNumber(value->child);
    if (!*is_batch) return read_prompt(req, model, value, field, err);
    if (cJSON_GetArraySize(value) > REQUEST_MAX_SEQUENCES) {
        return error_set(err, "%s has more than %d prompts", field, REQUEST_MAX_SEQUENCES);
    }
    for (cJSON *item = value->child; item; item = item->next) {
        if (!read_prompt(req, model, item, field, err)) return false;
    }
    return true;
}

sampling_options *request_add_sampling_options(request *req, const served_model *model,
                                               bool from_checkpoint) {
    static const model_text NEUTRAL = {.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    const model_text *defaults = from_checkpoint ? model->text : &NEUTRAL;
    generation_request settings = {.max_tokens = REQUEST_REMAINING_CONTEXT,
                                   .temperature = defaults->temperature,
                                   .top_p = defaults->top_p,
                                   .min_p = defaults->min_p,
                                   .top_k = defaults->top_k,
                                   .repetition_penalty = defaults->repetition_penalty};
    vec_push(&req->sampling_options, (sampling_options){settings, .choice_count = 1});
    return &req->sampling_options.items[req->sampling_options.n - 1];
}

bool request_reject_unsupported(const cJSON *object, const char *const *keys, error_msg *err) {
    for (; *keys; keys++) {
        const cJSON *value = json_get(object, *keys);
        if (!value) continue;
        bool is_set = cJSON_IsString(value)
                          ? *value->valuestring
                          : value->child || cJSON_IsTrue(value) ||
                                (cJSON_IsNumber(value) && value->valuedouble != 0);
        if (is_set) return error_set(err, "%s is not supported", *keys);
    }
    return true;
}
