#include "bench/serving/load.h"

#include "base/clock.h"
#include "base/web.h"

typedef struct {
    int32_t index, turn; /* the prompt's index; the turn of the next or running request */
    size_t first_reply_index;
    cJSON *messages; /* the history; nullptr for a token id prompt */
} conversation;

typedef struct {
    http_request http;
    stream stream;
    conversation **conversations; /* one per reply in `stream` */
    bool failed;
    error_msg err;
} transfer;

typedef struct {
    const load *load;
    load_result *result;
    CURLM *multi;
    conversation *conversations;
    VEC(conversation *) waiting; /* a stack */
    VEC(transfer *) running;
    int32_t in_flight_count; /* conversations */
} load_generator;

static bool uses_chat(const load *l) {
    bool needs_generate = l->settings.uses_batches || l->settings.needs_token_ids;
    return l->prompts[0].messages && l->text->chat && !(needs_generate && l->server->has_generate);
}

static cJSON *create_prompt_ids(const load *l, const conversation *c, error_msg *err) {
    const int_vec *prompt_ids = &l->prompts[c->index].ids;
    if (!c->messages) return cJSON_CreateIntArray(prompt_ids->items, (int)prompt_ids->n);
    int_vec ids = {};
    bool ok = prompt_encode(l->text, c->messages, l->settings.thinking, &ids, err);
    cJSON *list = ok ? cJSON_CreateIntArray(ids.items, (int)ids.n) : nullptr;
    vec_free(&ids);
    return list;
}

/* Sets every sampling parameter explicitly, because servers' defaults differ. */
static void add_sampling(cJSON *object, const load *l, const conversation *c, bool is_generate) {
    int32_t token_count = l->settings.max_new_tokens;
    if (l->ramp_start_tokens) token_count = MIN(token_count, l->ramp_start_tokens + c->index);
    cJSON_AddNumberToObject(object, is_generate ? "max_new_tokens" : "max_tokens", token_count);
    cJSON_AddNumberToObject(object, is_generate ? "sampling_seed" : "seed", c->index + 1);
    cJSON_AddNumberToObject(object, "temperature", l->settings.temperature);
    cJSON_AddNumberToObject(object, "repetition_penalty", 1);
    if (l->settings.temperature > 0) {
        cJSON_AddNumberToObject(object, "top_p", 1);
        cJSON_AddNumberToObject(object, "top_k", -1);
        cJSON_AddNumberToObject(object, "min_p", 0);
    }
    if (l->settings.ignore_eos) cJSON_AddTrueToObject(object, "ignore_eos");
}

static bool fill_generate_body(cJSON *body, const load *l, const transfer *t, error_msg *err) {
    cJSON *inputs = cJSON_AddArrayToObject(body, "input_ids");
    cJSON *parameters = cJSON_AddArrayToObject(body, "sampling_params");
    for (int32_t i = 0; i < t->stream.reply_count; i++) {
        if (!cJSON_AddItemToArray(inputs, create_prompt_ids(l, t->conversations[i], err)))
            return false;
        cJSON *sampling = cJSON_CreateObject();
        add_sampling(sampling, l, t->conversations[i], true);
        cJSON_AddItemToArray(parameters, sampling);
    }
    return true;
}

static bool fill_openai_body(cJSON *body, const load *l, const conversation *c, error_msg *err) {
    cJSON_AddStringToObject(body, "model", l->server->model ? l->server->model : "default");
    add_sampling(body, l, c, false);
    cJSON_AddTrueToObject(cJSON_AddObjectToObject(body, "stream_options"), "include_usage");
    if (l->server->has_generate) cJSON_AddTrueToObject(body, "return_meta_info");
    if (l->server->logit_bias)
        cJSON_AddItemReferenceToObject(body, "logit_bias", l->server->logit_bias);
    if (!uses_chat(l)) return cJSON_AddItemToObject(body, "prompt", create_prompt_ids(l, c, err));
    cJSON_AddItemReferenceToObject(body, "messages", c->messages);
    cJSON_AddBoolToObject(cJSON_AddObjectToObject(body, "chat_template_kwargs"), "enable_thinking",
                          l->settings.thinking);
    return true;
}

static size_t on_data(char *data, size_t item_size, size_t n, void *context) {
    transfer *t = context;
    t->failed = !stream_feed(&t->stream, data, item_size * n, clock_get_seconds(), &t->err);
    return t->failed ? 0 : n;
}

/* Builds one request from the next n waiting conversations. */
static bool prepare_transfer(load_generator *g, int32_t n, error_msg *err) {
    const load *l = g->load;
    transfer *t = mem_alloc(1, sizeof *t);
    vec_push(&g->running, t);
    t->conversations = mem_alloc(n, sizeof *t->conversations);
    t->stream = (stream){.replies = mem_alloc(n, sizeof(timed_reply *)), .reply_count = n};
    for (int32_t i = 0; i < n; i++) {
        conversation *c = t->conversations[i] = g->waiting.items[--g->waiting.n];
        t->stream.replies[i] = &g->result->replies.items[c->first_reply_index + c->turn];
    }
    g->in_flight_count += n;

    bool is_generate = !uses_chat(l) && l->server->has_generate;
    const char *path = is_generate    ? "/generate"
                       : uses_chat(l) ? "/v1/chat/completions"
                                      : "/v1/completions";
    cJSON *body = cJSON_CreateObject();
    cJSON_AddTrueToObject(body, "stream");
    bool ok = is_generate ? fill_generate_body(body, l, t, err)
                          : fill_openai_body(body, l, t->conversations[0], err);
    char *text = cJSON_PrintUnformatted(body);
    http_prepare(&t->http, l->server, path, text, l->settings.timeout_s, on_data, t);
    cJSON_free(text);
    cJSON_Delete(body);
    return ok;
}

static bool start_waiting_conversations(load_generator *g, error_msg *err) {
    const load *l = g->load;
    if (l->settings.uses_batches && g->in_flight_count) return true;
    int32_t n = MIN(l->concurrency - g->in_flight_count, (int32_t)g->waiting.n);
    int32_t request_batch_size = l->settings.uses_batches && l->server->has_generate ? n : 1;
    size_t first = g->running.n;
    for (int32_t i = 0; i < n; i += request_batch_size)
        if (!prepare_transfer(g, request_batch_size, err)) return false;

    double now_s =
        clock_get_seconds(); /* Read after building the bodies, to exclude that from TTFT. */
    for (size_t i = first; i < g->running.n; i++) {
        transfer *t = g->running.items[i];
        for (int32_t j = 0; j < t->stream.reply_count; j++) t->stream.replies[j]->sent_s = now_s;
        curl_multi_add_handle(g->multi, t->http.curl);
    }
    return true;
}

static void remove_transfer(load_generator *g, transfer *t) {
    size_t i = 0;
    while (g->running.items[i] != t) i++;
    g->running.items[i] = g->running.items[--g->running.n];
    g->in_flight_count -= t->stream.reply_count;
    curl_multi_remove_handle(g->multi, t->http.curl);
    http_free(&t->http);
    stream_free(&t->stream);
    free(t->conversations);
    free(t);
}

static void queue_next_turn(load_generator *g, conversation *c, const timed_reply *reply) {
    const cJSON *next = cJSON_GetArrayItem(g->load->prompts[c->index].follow_ups, c->turn++);
    if (!next) return;
    prompt_add_message(c->messages, "assistant", bytes_text(&reply->content));
    prompt_add_message(c->messages, "user", next->valuestring);
    vec_push(&g->waiting, c);
}

static bool finish_transfer(load_generator *g, transfer *t, CURLcode code, error_msg *err) {
    bool is_complete = !t->failed && stream_end(&t->stream, clock_get_seconds(), &t->err);
    if (!t->failed &&
        !http_check_status(&t->http, code, bytes_text(&t->stream.non_event_text), err))
        return error_prefix(err, "prompt %d", t->conversations[0]->index + 1);
    if (!is_complete)
        return error_set(err, "prompt %d: %s", t->conversations[0]->index + 1, t->err.text);
    for (int32_t i = t->stream.reply_count - 1; i >= 0; i--)
        queue_next_turn(g, t->conversations[i], t->stream.replies[i]);
    if (!g->load->ramp_start_tokens) progress_advance(g->load->progress, t->stream.reply_count);
    remove_transfer(g, t);
    return true;
}

static bool run_event_loop(load_generator *g, error_msg *err) {
    while (g->waiting.n || g->running.n) {
        if (interrupt_is_requested()) return error_set(err, "interrupted");
        if (!start_waiting_conversations(g, err)) return false;
        int remaining_count;
        CURLMcode code = curl_multi_poll(g->multi, nullptr, 0, 250, nullptr);
        if (code == CURLM_OK) code = curl_multi_perform(g->multi, &remaining_count);
        if (code != CURLM_OK) return error_set(err, "libcurl: %s", curl_multi_strerror(code));
        for (CURLMsg *message; (message = curl_multi_info_read(g->multi, &remaining_count));) {
            char *t;
            curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &t);
            if (!finish_transfer(g, (transfer *)t, message->data.result, err)) return false;
        }
        progress_advance(g->load->progress, 0);
    }
    return true;
}

/* Tokenizes each reply that has no token count. A chunk may hold several tokens, so the chunk count
 * is no substitute. */
static bool count_missing_tokens(const load *l, load_result *result, error_msg *err) {
    int_vec ids = {};
    bool ok = true;
    for (size_t i = 0; ok && i < result->replies.n; i++) {
        timed_reply *r = &result->replies.items[i];
        if (r->output_token_count >= 0) continue;
        ids.n = 0;
        const tokenizer *t = l->text->tokenizer;
        ok = tokenizer_encode(t, bytes_text(&r->reasoning), r->reasoning.n, 0, &ids, err) &&
             tokenizer_encode(t, bytes_text(&r->content), r->content.n, 0, &ids, err);
        r->output_token_count = (int32_t)ids.n;
        result->is_counted_locally = true;
    }
    vec_free(&ids);
    return ok;
}

static double get_thread_cpu_s(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (double)used.tv_sec + 1e-9 * (double)used.tv_nsec;
}

bool load_run(const load *l, load_result *out, error_msg *err) {
    *out = (load_result){};
    web_init();
    load_generator g = {l, out, curl_multi_init(),
                        mem_alloc(l->prompt_count, sizeof(conversation))};
    for (int32_t i = 0; i < l->prompt_count; i++) {
        const prompt *p = &l->prompts[i];
        g.conversations[i] = (conversation){.index = i,
                                            .first_reply_index = out->replies.n,
                                            .messages = cJSON_Duplicate(p->messages, 1)};
        for (int32_t turn = prompt_get_turn_count(p); turn > 0; turn--)
            vec_push(&out->replies, timed_reply_create());
        vec_push(&g.waiting, &g.conversations[l->prompt_count - 1 - i]);
    }

    double cpu_before_s = get_thread_cpu_s();
    bool ok = run_event_loop(&g, err);
    out->wall_s = ok && out->replies.n ? clock_get_seconds() - out->replies.items[0].sent_s : 0;
    out->client_cpu_s = get_thread_cpu_s() - cpu_before_s;

    while (g.running.n) remove_transfer(&g, g.running.items[0]);
    for (int32_t i = 0; i < l->prompt_count; i++) cJSON_Delete(g.conversations[i].messages);
    free(g.conversations);
    vec_free(&g.waiting);
    vec_free(&g.running);
    curl_multi_cleanup(g.multi);
    return ok && count_missing_tokens(l, out, err);
}

void load_result_free(load_result *r) {
    for (size_t i = 0; i < r->replies.n; i++) timed_reply_free(&r->replies.items[i]);
    vec_free(&r->replies);
}
