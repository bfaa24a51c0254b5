#include "server/protocols/openai.h"

#include <math.h>
#include <stdio.h>

#include "base/json_printf.h"
#include "server/protocols/meta_info.h"

bool openai_read_options(response *res, openai_stream *stream, error_msg *err) {
    const cJSON *body = res->request.body, *options = json_get(body, "stream_options");
    if (options && !cJSON_IsObject(options))
        return error_set(err, "stream_options must be an object");
    res->request.sends_keep_alive = res->model->sends_keep_alive;
    sampling_options *s = request_add_sampling_options(&res->request, res->model, true);
    return sampling_options_read(s, res->model, body, err) &&
           json_read_int(body, "max_tokens", 0, INT32_MAX, &s->settings.max_tokens, err) &&
           json_read_int(body, "max_completion_tokens", 0, INT32_MAX, &s->settings.max_tokens,
                         err) &&
           json_read_bool(body, "return_meta_info", &stream->includes_meta_info, err) &&
           json_read_bool(options, "include_usage", &stream->includes_usage, err) &&
           json_read_bool(options, "continuous_usage_stats", &stream->has_continuous_usage, err) &&
           json_read_bool(options, "keep_alive", &res->request.sends_keep_alive, err);
}

static const cJSON *get_tool_function(const cJSON *tool) {
    const cJSON *function = json_get(tool, "function");
    return function ? function : tool;
}

static bool read_tool_choice(conversation *c, const cJSON *choice_json, error_msg *err) {
    const char *mode = choice_json ? cJSON_GetStringValue(choice_json) : "auto";
    if (!mode) c->required_tool = json_get_text(get_tool_function(choice_json), "name");
    if (c->required_tool || (mode && !strcmp(mode, "required"))) {
        c->tool_choice = TOOL_CHOICE_REQUIRED;
    } else if (mode && !strcmp(mode, "none")) {
        c->tool_choice = TOOL_CHOICE_NONE;
    } else if (!mode || strcmp(mode, "auto") != 0) {
        return error_set(err, "tool_choice must be auto, none, required or a named function");
    }
    return true;
}

bool openai_read_tools(conversation *c, const cJSON *body, error_msg *err) {
    const cJSON *tools = json_get(body, "tools"), *tool;
    if (tools && !cJSON_IsArray(tools)) return error_set(err, "tools must be a list");
    cJSON_ArrayForEach (tool, tools) {
        const char *type = json_get_text(tool, "type");
        /* Skip OpenAI's hosted tools, such as web search: agents list them but work without them.
         */
        if (type && strcmp(type, "function") != 0) continue;
        if (!conversation_add_tool(c, get_tool_function(tool), "parameters", err)) return false;
    }
    bool is_parallel = true;
    if (!json_read_bool(body, "parallel_tool_calls", &is_parallel, err)) return false;
    c->has_one_call = !is_parallel;
    return read_tool_choice(c, json_get(body, "tool_choice"), err);
}

static void write_response_prefix(const response *res, const char *object, bytes *out) {
    json_printf(out, "{'id':%s,'object':%s,'created':%ld,'model':%s,'choices':[", res->id, object,
                res->created, res->model->name);
}

static void write_usage(token_usage u, bytes *out) {
    json_printf(out,
                ",'usage':{'prompt_tokens':%ld,'completion_tokens':%ld,'total_tokens':%ld,"
                "'prompt_tokens_details':{'cached_tokens':%ld},"
                "'completion_tokens_details':{'reasoning_tokens':%ld}}",
                u.prompt_token_count, u.output_token_count,
                u.prompt_token_count + u.output_token_count, u.cached_token_count,
                u.reasoning_token_count);
}

static void write_meta_info(const response *res, const openai_stream *stream, const choice *c,
                            bytes *out) {
    if (!stream->includes_meta_info) return;
    json_printf(out, ",'meta_info':{");
    meta_info_write(res, c, out);
    json_printf(out, "}");
}

static void close_finished_choice(const response *res, const openai_stream *stream, const choice *c,
                                  bytes *out) {
    json_printf(out, ",'finish_reason':%s",
                c->finish_reason == CHOICE_LENGTH       ? "length"
                : c->finish_reason == CHOICE_TOOL_CALLS ? "tool_calls"
                                                        : "stop");
    write_meta_info(res, stream, c, out);
    json_printf(out, "}");
}

void openai_write_response(response *res, const openai_stream *stream, const char *object,
                           void (*write_choice)(response *res, const choice *c, bytes *out),
                           bytes *out) {
    write_response_prefix(res, object, out);
    for (int32_t i = 0; i < res->choice_count; i++) {
        json_write_comma(out);
        json_printf(out, "{'index':%d,", i);
        write_choice(res, &res->choices[i], out);
        close_finished_choice(res, stream, &res->choices[i], out);
    }
    json_printf(out, "]");
    write_usage(response_get_usage(res), out);
    write_meta_info(res, stream, &res->choices[0], out);
    json_printf(out, "}");
}

void openai_open_chunk(const response *res, openai_stream *stream, const char *object,
                       const stream_event *e, bytes *out) {
    if (!stream->chunk_prefix.n) write_response_prefix(res, object, &stream->chunk_prefix);
    json_printf(out, "data: %p{'index':%d,", &stream->chunk_prefix, e->choice->index);
}

void openai_close_chunk(const response *res, const openai_stream *stream, const stream_event *e,
                        bytes *out) {
    const choice *c = e->choice;
    if (e->kind == EVENT_FINISH) {
        close_finished_choice(res, stream, c, out);
        json_printf(out, "]");
        write_meta_info(res, stream, c, out);
    } else {
        json_printf(out, ",'finish_reason':null}]");
    }
    if (stream->has_continuous_usage) {
        long prompt_token_count = (long)c->prompt->ids.n;
        json_printf(out, ",'usage':{'prompt_tokens':%ld,'completion_tokens':%d,'total_tokens':%ld}",
                    prompt_token_count, e->end_token, prompt_token_count + e->end_token);
    } else if (stream->includes_usage) {
        json_printf(out, ",'usage':null");
    }
    json_printf(out, "}\n\n");
}

void openai_write_stream_event(const response *res, const openai_stream *stream,
                               const stream_event *e, bytes *out) {
    if (e->kind == EVENT_KEEP_ALIVE) json_printf(out, ": keep-alive\n\n");
    if (e->kind == EVENT_END && stream->includes_usage) {
        json_printf(out, "data: %p]", &stream->chunk_prefix);
        write_usage(response_get_usage(res), out);
        json_printf(out, "}\n\n");
    }
    if (e->kind == EVENT_FAIL) {
        json_printf(out, "data: ");
        openai_write_error(e->error, out);
        json_printf(out, "\n\n");
    }
    if (e->kind == EVENT_END || e->kind == EVENT_FAIL) json_printf(out, "data: [DONE]\n\n");
}

void openai_write_error(const api_error *error, bytes *out) {
    const char *type = error->status >= 500   ? "server_error"
                       : error->status == 429 ? "rate_limit_error"
                       : error->status == 401 ? "authentication_error"
                                              : "invalid_request_error";
    json_printf(out, "{'error':{'message':%s,'type':%s,'param':%s,'code':%s}}", error->cause.text,
                type, error->param[0] ? error->param : nullptr, error->code);
}

double openai_clamp_logprob(float logprob) {
    return fmax(logprob, -9999.0);
}

void openai_make_call_id(const response *res, const choice *c, int32_t call_index,
                         const char *prefix, char id[RANDOM_ID_BYTES]) {
    const char *random_digits = res->id + strlen(res->id) - 16;
    snprintf(id, RANDOM_ID_BYTES, "%s%.16s%03x%05x", prefix, random_digits, (unsigned)c->index,
             (unsigned)call_index);
}
