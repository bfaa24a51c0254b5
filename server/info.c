#include "server/info.h"

#include "base/json_printf.h"
#include "server/metrics.h"
#include "server/request_context.h"

#define INFALLIBLE_WRITER(name)                                                                    \
    bool name([[maybe_unused]] const info_query *query, bytes *out, [[maybe_unused]] error_msg *err)

INFALLIBLE_WRITER(info_write_model) {
    json_printf(
        out,
        "{'id':%s,'object':'model','created':%ld,'owned_by':'gallop','root':%s,'max_model_len':%d}",
        query->model->name, query->start_time, query->options->model_path,
        query->model->info->max_seq_len);
    return true;
}

bool info_write_models(const info_query *query, bytes *out, error_msg *err) {
    json_printf(out, "{'object':'list','data':[");
    info_write_model(query, out, err);
    json_printf(out, "]}");
    return true;
}

static void write_identity(const info_query *query, bytes *out) {
    const char *path = query->options->model_path;
    json_printf(out, "'model_path':%s,'tokenizer_path':%s,'served_model_name':%s,'model_type':%s",
                path, path, query->model->name, query->model->info->model_type);
}

INFALLIBLE_WRITER(info_write_model_details) {
    json_printf(out, "{");
    write_identity(query, out);
    json_printf(out, ",'is_generation':true,'architectures':[%s]}",
                query->model->info->architecture);
    return true;
}

static void write_settings(const engine_info *i, bytes *out) {
    json_printf(out,
                ",'architecture':%s,'device':%s,'device_name':%s,'speculation':%s,'has_draft':",
                i->architecture, i->device, i->device_name, i->speculation);
    json_write_bool(out, i->has_draft);
    json_printf(out, ",'random_weights':");
    json_write_bool(out, i->random_weights);
    json_printf(out,
                ",'vocab_size':%d,'max_seq_len':%d,'max_total_tokens':%d,'max_running':%d,"
                "'max_batch_tokens':%d,'page_tokens':%d,'n_threads':%d,'step_weight_bytes':%ld,"
                "'kv_bytes_per_token':%ld,'n_stages':%d,'stages':[",
                i->vocab_size, i->max_seq_len, i->max_total_tokens, i->max_running,
                i->max_batch_tokens, i->page_size, i->thread_count, (long)i->step_weight_bytes,
                (long)i->kv_bytes_per_token, i->stage_count);
    for (const stage_memory *s = i->stages; s < i->stages + i->stage_count; s++) {
        json_write_comma(out);
        json_printf(out,
                    "{'first_layer':%d,'end_layer':%d,'weights_bytes':%ld,'draft_bytes':%ld,"
                    "'kv_bytes':%ld,'overhead_bytes':%ld}",
                    s->first_layer, s->end_layer, (long)s->weights_bytes, (long)s->draft_bytes,
                    (long)s->kv_bytes, (long)s->overhead_bytes);
    }
    /* The same values under SGLang's field names, for its router and scripts. */
    json_printf(out,
                "],'dp_size':1,'tp_size':1,'pp_size':%d,'context_length':%d,'max_req_input_len':%d,"
                "'max_total_num_tokens':%d,'max_running_requests':%d,'chunked_prefill_size':%d,"
                "'page_size':%d,'speculative_algorithm':%s",
                i->stage_count, i->max_seq_len, i->max_seq_len - 1, i->max_total_tokens,
                i->max_running, i->max_batch_tokens, i->page_size,
                !strcmp(i->speculation, "off") ? nullptr
                : i->has_draft                 ? "DFLASH"
                                               : "NGRAM");
}

static void write_by_depth(const char *key, const int64_t *counts, bytes *out) {
    json_printf(out, ",%s:[", key);
    for (int32_t i = 0; i < BATCH_MAX_TREE_DEPTH; i++)
        json_printf(out, i ? ",%ld" : "%ld", counts[i]);
    json_printf(out, "]");
}

static void write_stats(const engine_stats *s, bytes *out) {
    json_printf(
        out,
        "{'n_running':%d,'n_waiting':%d,'n_used_tokens':%d,'n_waiting_tokens':%ld,'n_steps':%ld,"
        "'n_preemptions':%ld,'n_prompt_tokens':%ld,'n_cached_tokens':%ld,'n_output_tokens':%ld,"
        "'n_rounds':%ld,'n_proposed':%ld,'n_accepted':%ld,'n_decode_steps':%ld,'n_decode_keys':%ld",
        s->running_count, s->waiting_count, s->used_token_count, s->waiting_token_count,
        s->step_count, s->preemption_count, s->total_prompt_token_count,
        s->total_cached_token_count, s->total_output_token_count, s->round_count, s->proposed_count,
        s->accepted_count, s->decode_step_count, s->decode_kv_token_count);
    json_printf(out, ",'n_drafted_rounds':%ld", s->drafted_round_count);
    write_by_depth("n_offered_at", s->proposed_count_by_depth, out);
    write_by_depth("n_accepted_at", s->accepted_count_by_depth, out);
    bytes_printf(out, ",\"verify_s\":%.9f,\"draft_s\":%.9f,\"host_s\":%.9f", s->verify_s,
                 s->draft_s, s->host_s);
    if (s->round_count)
        json_printf(out, ",'avg_spec_accept_length':%g", metrics_get_accept_length(s));
    json_printf(out, "}");
}

INFALLIBLE_WRITER(info_write_server) {
    engine_stats stats = engine_get_stats(query->engine);
    json_printf(out, "{'version':%s,'host':%s,'port':%d,", GALLOP_VERSION, query->options->host,
                query->options->port);
    write_identity(query, out);
    write_settings(query->model->info, out);
    json_printf(out, ",'internal_states':[");
    write_stats(&stats, out);
    json_printf(out, "]}");
    return true;
}

INFALLIBLE_WRITER(info_write_load) {
    engine_stats s = engine_get_stats(query->engine);
    json_printf(out, "[{'dp_rank':0,'num_reqs':%d,'num_waiting_reqs':%d,'num_tokens':%ld}]",
                s.running_count + s.waiting_count, s.waiting_count,
                s.used_token_count + s.waiting_token_count);
    return true;
}

INFALLIBLE_WRITER(info_write_loads) {
    engine_stats s = engine_get_stats(query->engine);
    int32_t capacity = query->model->info->max_total_tokens;
    long token_count = s.used_token_count + s.waiting_token_count;
    json_printf(
        out,
        "{'dp_rank_count':1,'loads':[{'dp_rank':0,'num_running_reqs':%d,'num_waiting_reqs':%d,"
        "'num_used_tokens':%d,'num_total_tokens':%ld,'max_total_num_tokens':%d,'token_usage':%g}],"
        "'aggregate':{'total_running_reqs':%d,'total_waiting_reqs':%d,'total_tokens':%ld}}",
        s.running_count, s.waiting_count, s.used_token_count, token_count, capacity,
        (double)s.used_token_count / capacity, s.running_count, s.waiting_count, token_count);
    return true;
}

INFALLIBLE_WRITER(info_write_version) {
    json_printf(out, "{'version':%s}", GALLOP_VERSION);
    return true;
}

static void write_ids(const int_vec *ids, bytes *out) {
    json_printf(out, "[");
    for (size_t i = 0; i < ids->n; i++) json_printf(out, i ? ",%d" : "%d", ids->items[i]);
    json_printf(out, "]");
}

static bool tokenize_messages(const info_query *query, bytes *tokens, bytes *counts,
                              error_msg *err) {
    response res = {query->model,
                    {cJSON_Duplicate(query->body, true)},
                    .state = mem_alloc(1, OPENAI_CHAT.state_bytes)};
    bool ok = OPENAI_CHAT.read(&res, err);
    if (ok) write_ids(&res.request.prompts.items[0].ids, tokens);
    if (ok) json_printf(counts, "%ld", (long)res.request.prompts.items[0].ids.n);
    request_free(&res.request);
    free(res.state);
    return ok;
}

static bool tokenize_text(const info_query *query, const cJSON *value, bytes *tokens, bytes *counts,
                          error_msg *err) {
    const char *text = cJSON_GetStringValue(value);
    if (!text) return error_set(err, "prompt must be a string or a list of strings");
    bool adds_special = true;
    int_vec ids = {};
    bool ok = json_read_bool(query->body, "add_special_tokens", &adds_special, err) &&
              tokenizer_encode(query->model->text->tokenizer, text, strlen(text),
                               TOKENIZE_PARSE_SPECIAL | (adds_special ? TOKENIZE_ADD_SPECIAL : 0),
                               &ids, err);
    json_write_comma(tokens);
    write_ids(&ids, tokens);
    json_printf(counts, counts->n ? ",%ld" : "%ld", (long)ids.n);
    vec_free(&ids);
    return ok;
}

bool info_tokenize(const info_query *query, bytes *out, error_msg *err) {
    const cJSON *value =
        json_get(query->body, json_get(query->body, "content") ? "content" : "prompt");
    bool is_batch = value && cJSON_IsArray(value), ok = true;
    bytes tokens = {}, counts = {};
    if (json_get(query->body, "messages")) {
        ok = tokenize_messages(query, &tokens, &counts, err);
    } else if (!is_batch) {
        ok = tokenize_text(query, value, &tokens, &counts, err);
    } else {
        for (const cJSON *item = value->child; item && ok; item = item->next) {
            ok = tokenize_text(query, item, &tokens, &counts, err);
        }
    }
    json_printf(out, is_batch ? "{'tokens':[%p],'count':[%p]" : "{'tokens':%p,'count':%p", &tokens,
                &counts);
    json_printf(out, ",'max_model_len':%d}", query->model->info->max_seq_len);
    bytes_free(&tokens);
    bytes_free(&counts);
    return ok;
}

static bool detokenize(const info_query *query, const cJSON *list, bytes *texts, error_msg *err) {
    bool skips_special = false;
    int_vec ids = {};
    bytes text = {};
    bool ok = json_read_bool(query->body, "skip_special_tokens", &skips_special, err) &&
              request_read_ids(query->model, list, "tokens", &ids, err);
    served_model_detokenize(query->model, &ids, !skips_special, &text);
    json_printf(texts, texts->n ? ",%.*s" : "%.*s", (int)text.n, bytes_text(&text));
    bytes_free(&text);
    vec_free(&ids);
    return ok;
}

bool info_detokenize(const info_query *query, bytes *out, error_msg *err) {
    const cJSON *value = json_get(query->body, "tokens");
    if (!value) return error_set(err, "tokens is required");
    bool is_batch = cJSON_IsArray(value) && cJSON_IsArray(value->child), ok = true;
    bytes texts = {};
    if (!is_batch) ok = detokenize(query, value, &texts, err);
    for (const cJSON *item = value->child; is_batch && item && ok; item = item->next) {
        ok = detokenize(query, item, &texts, err);
    }
    /* The field names of SGLang, vLLM and llama.cpp, respectively. */
    json_printf(out, is_batch ? "{'text':[%p]}" : "{'text':%p", &texts);
    if (!is_batch) json_printf(out, ",'prompt':%p,'content':%p}", &texts, &texts);
    bytes_free(&texts);
    return ok;
}
