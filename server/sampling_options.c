/* Parses a request's sampling, stop and structured output options. */
#include <errno.h>

#include "server/request.h"

bool sampling_options_read_stops(sampling_options *s, const cJSON *object, const char *key,
                                 error_msg *err) {
    const cJSON *value = json_get(object, key);
    bool is_list = value && cJSON_IsArray(value);
    for (const cJSON *item = is_list ? value->child : value; item;
         item = is_list ? item->next : nullptr) {
        const char *stop = cJSON_GetStringValue(item);
        if (!stop) return error_set(err, "%s must be a string or a list of strings", key);
        if (s->stops.n == REQUEST_MAX_STOPS || strlen(stop) > REQUEST_MAX_STOP_BYTES) {
            return error_set(err, "%s may have at most %d strings of %d bytes", key,
                             REQUEST_MAX_STOPS, REQUEST_MAX_STOP_BYTES);
        }
        if (*stop) vec_push(&s->stops, stop);
    }
    return true;
}

/* Accepts signed and unsigned 64-bit seeds. As in vLLM and llama.cpp, -1 selects a random seed. */
static bool read_seed(sampling_options *s, const cJSON *object, const char *key, error_msg *err) {
    const cJSON *item = json_get(object, key);
    int64_t value;
    if (!item) return true;
    if (json_as_int(item, INT64_MIN, INT64_MAX, &value)) {
        s->settings.seed = (uint64_t)value;
        s->has_seed = value != -1;
        return true;
    }
    if (cJSON_IsNumber(item) && !strpbrk(item->valuestring, "-.eE")) {
        errno = 0;
        s->settings.seed = strtoull(item->valuestring, nullptr, 10);
        s->has_seed = errno == 0;
        if (s->has_seed) return true;
    }
    return error_set(err, "%s must be a 64-bit integer", key);
}

static bool read_biases(sampling_options *s, const served_model *model, const cJSON *map,
                        error_msg *err) {
    if (!map) return true;
    if (!cJSON_IsObject(map) || cJSON_GetArraySize(map) > REQUEST_MAX_TOKEN_LIST) {
        return error_set(err, "logit_bias must be an object of at most %d token ids",
                         REQUEST_MAX_TOKEN_LIST);
    }
    for (const cJSON *item = map->child; item; item = item->next) {
        char *end;
        long token = strtol(item->string, &end, 10);
        if (*end || end == item->string || token < 0 || token >= model->info->vocab_size) {
            return error_set(err, "logit_bias keys must be token ids from 0 to %d",
                             model->info->vocab_size - 1);
        }
        if (!cJSON_IsNumber(item) || item->valuedouble < -100 || item->valuedouble > 100) {
            return error_set(err, "logit_bias values must be numbers from -100 to 100");
        }
        size_t index = 0; /* For a duplicate key, the last value is used. */
        while (index < s->biases.n && s->biases.items[index].token != token) index++;
        if (index == s->biases.n) vec_push(&s->biases, (token_bias){(int32_t)token});
        s->biases.items[index].bias = (float)item->valuedouble;
    }
    return true;
}

static bool read_stop_ids(sampling_options *s, const served_model *model, const cJSON *object,
                          error_msg *err) {
    bool ignores_eos = false;
    if (!json_read_bool(object, "ignore_eos", &ignores_eos, err) ||
        !request_read_ids(model, json_get(object, "stop_token_ids"), "stop_token_ids", &s->stop_ids,
                          err)) {
        return false;
    }
    if (s->stop_ids.n > REQUEST_MAX_TOKEN_LIST) {
        return error_set(err, "stop_token_ids may have at most %d ids", REQUEST_MAX_TOKEN_LIST);
    }
    const int_vec *eos = &model->text->eos_ids;
    for (size_t i = 0; i < eos->n && !ignores_eos; i++) {
        if (eos->items[i] < model->info->vocab_size) vec_push(&s->stop_ids, eos->items[i]);
    }
    return true;
}

static bool read_numeric_options(generation_request *g, const cJSON *object, error_msg *err) {
    if (!json_read_float(object, "temperature", 0, 1000, &g->temperature, err) ||
        !json_read_float(object, "top_p", 0, 1, &g->top_p, err) ||
        !json_read_float(object, "min_p", 0, 1, &g->min_p, err) ||
        !json_read_int(object, "top_k", -1, INT32_MAX, &g->top_k, err) ||
        !json_read_float(object, "frequency_penalty", -2, 2, &g->frequency_penalty, err) ||
        !json_read_float(object, "presence_penalty", -2, 2, &g->presence_penalty, err) ||
        !json_read_float(object, "repetition_penalty", 0, 2, &g->repetition_penalty, err) ||
        !json_read_int(object, "min_tokens", 0, INT32_MAX, &g->min_tokens, err)) {
        return false;
    }
    if (g->top_p == 0) return error_set(err, "top_p must be above 0 and at most 1");
    if (g->repetition_penalty < 1e-6) return error_set(err, "repetition_penalty must be above 0");
    if (g->temperature < 1e-6 || g->top_k == 1) g->temperature = 0;
    g->top_k = MAX(g->top_k, 0);
    return true;
}

/* `schema` is a JSON value, or a string that encodes one. */
static bool read_schema(sampling_options *s, const cJSON *schema, const char *field,
                        error_msg *err) {
    if (!schema) return true;
    if (s->schema) return error_set(err, "%s cannot be used with %s", field, s->schema_field);
    const char *text = cJSON_GetStringValue(schema);
    s->schema_field = field;
    s->schema = text ? request_parse_body(text, strlen(text), err) : cJSON_Duplicate(schema, true);
    return s->schema || error_prefix(err, "%s", field);
}

bool sampling_options_read_format(sampling_options *s, const cJSON *format, const char *field,
                                  error_msg *err) {
    const char *type = json_get_text(format, "type");
    if (!format || (type && !strcmp(type, "text"))) return true;
    const cJSON *nested = json_get(format, "json_schema");
    const cJSON *schema = json_get(nested ? nested : format, "schema");
    if (type && !strcmp(type, "json_object")) {
        cJSON any_object = {.type = cJSON_String, .valuestring = "{\"type\": \"object\"}"};
        return read_schema(s, schema ? schema : &any_object, field, err);
    }
    if (type && !strcmp(type, "json_schema") && schema) return read_schema(s, schema, field, err);
    return error_set(err, "%s must have the type text, json_object, or json_schema with a schema",
                     field);
}

/* Reads the structured output fields of OpenAI, SGLang and vLLM. */
static bool read_structured_output(sampling_options *s, const cJSON *object, error_msg *err) {
    static const char *const UNSUPPORTED_FORMATS[] = {"regex",          "choice",      "grammar",
                                                      "structural_tag", "json_object", nullptr};
    const cJSON *outputs = json_get(object, "structured_outputs");
    return sampling_options_read_format(s, json_get(object, "response_format"), "response_format",
                                        err) &&
           read_schema(s, json_get(object, "json_schema"), "json_schema", err) &&
           read_schema(s, json_get(object, "guided_json"), "guided_json", err) &&
           read_schema(s, json_get(outputs, "json"), "structured_outputs", err) &&
           (request_reject_unsupported(outputs, UNSUPPORTED_FORMATS, err) ||
            error_prefix(err, "structured_outputs"));
}

bool sampling_options_read(sampling_options *s, const served_model *model, const cJSON *object,
                           error_msg *err) {
    static const char *const UNSUPPORTED[] = {"regex",
                                              "ebnf",
                                              "stop_regex",
                                              "structural_tag",
                                              "grammar",
                                              "guided_regex",
                                              "guided_choice",
                                              "guided_grammar",
                                              "use_beam_search",
                                              "allowed_token_ids",
                                              "bad_words",
                                              "prompt_logprobs",
                                              nullptr};
    bool skips_special = true;
    bool ok = read_numeric_options(&s->settings, object, err) &&
              read_seed(s, object, "seed", err) && read_seed(s, object, "sampling_seed", err) &&
              json_read_int(object, "n", 1, REQUEST_MAX_CHOICES, &s->choice_count, err) &&
              sampling_options_read_stops(s, object, "stop", err) &&
              read_stop_ids(s, model, object, err) &&
              read_biases(s, model, json_get(object, "logit_bias"), err) &&
              json_read_bool(object, "skip_special_tokens", &skips_special, err) &&
              json_read_bool(object, "no_stop_trim", &s->keeps_stop, err) &&
              json_read_bool(object, "include_stop_str_in_output", &s->keeps_stop, err) &&
              request_reject_unsupported(object, UNSUPPORTED, err) &&
              read_structured_output(s, object, err);
    s->keeps_special = !skips_special;
    return ok;
}
