#include "bench/datasets/workload.h"

#include "bench/statistics.h"

constexpr int MIN_DEFAULT_PROMPTS = 16;

static int32_t workload_get_prompt_count(const workload *w, int32_t concurrency) {
    const sweep_settings *s = w->settings;
    if (s->prompt_count) return s->prompt_count;
    int32_t n = MAX(MIN_DEFAULT_PROMPTS, 2 * concurrency);
    return s->prompts ? MAX(concurrency, MIN(n, (int32_t)s->prompts->n)) : n;
}

void workload_get_pass_prompts(const workload *w, int32_t repeat, size_t concurrency_index,
                               prompt_vec *out) {
    const sweep_settings *s = w->settings;
    const int_vec *concurrencies = &s->concurrencies;
    size_t first = 0;
    for (size_t i = 0; w->is_unique_per_pass && i < repeat * concurrencies->n + concurrency_index;
         i++)
        first += workload_get_prompt_count(w, concurrencies->items[i % concurrencies->n]);
    size_t end = first + workload_get_prompt_count(w, concurrencies->items[concurrency_index]);
    for (size_t i = first; i < end; i++) {
        const prompt *p = s->prompts ? &s->prompts->items[i % s->prompts->n] : nullptr;
        vec_push(out, p ? (prompt){cJSON_Duplicate(p->messages, true),
                                   cJSON_Duplicate(p->follow_ups, true)}
                        : prompt_create_random(s->text->tokenizer, s->input_len, i));
    }
}

void workload_get_warmup_prompts(const workload *w, uint32_t warmup_index, int32_t concurrency,
                                 prompt_vec *out) {
    const sweep_settings *s = w->settings;
    for (int32_t i = 0; i < concurrency; i++) {
        uint64_t seed = ((uint64_t)warmup_index + 1) << 32 | (uint64_t)i;
        char *text = mem_format("%u.%d: count from %d to 300.", warmup_index, i, i + 1);
        vec_push(out, s->prompts ? prompt_from_text(text)
                                 : prompt_create_random(s->text->tokenizer, s->input_len, seed));
        free(text);
    }
}

/* Encodes the conversation's last request, with empty assistant messages in its history. */
static bool encode_last_turn(const sweep_settings *s, const prompt *p, int_vec *ids,
                             error_msg *err) {
    vec_append(ids, p->ids.items, p->ids.n);
    if (!p->messages) return true;
    cJSON *messages = cJSON_Duplicate(p->messages, true);
    const cJSON *turn;
    cJSON_ArrayForEach (turn, p->follow_ups) {
        prompt_add_message(messages, "assistant", "");
        prompt_add_message(messages, "user", turn->valuestring);
    }
    bool ok = prompt_encode(s->text, messages, s->request.thinking, ids, err);
    cJSON_Delete(messages);
    return ok;
}

static bool has_duplicates(real_vec *hashes) {
    statistics_sort(hashes);
    for (size_t i = 1; i < hashes->n; i++)
        if (hashes->items[i] == hashes->items[i - 1]) return true;
    return false;
}

static bool inspect_pass(const sweep_settings *s, const prompt_vec *prompts, real_vec *hashes,
                         workload_summary *out, error_msg *err) {
    int_vec ids = {};
    bool ok = true;
    for (size_t i = 0; ok && i < prompts->n; i++) {
        const prompt *p = &prompts->items[i];
        ids.n = 0;
        ok = encode_last_turn(s, p, &ids, err) || error_prefix(err, "prompt %zu", i + 1);
        int64_t token_count =
            (int64_t)ids.n + (int64_t)prompt_get_turn_count(p) * s->request.max_new_tokens;
        out->max_token_count = (int32_t)MIN(INT32_MAX / 2, MAX(out->max_token_count, token_count));
        out->reply_count += prompt_get_turn_count(p);
        /* Keep the upper 53 bits, which a double represents exactly. */
        vec_push(hashes, (double)(hash_bytes(0, ids.items, ids.n * sizeof *ids.items) >> 11));
    }
    vec_free(&ids);
    return ok;
}

bool workload_inspect(const workload *w, workload_summary *out, error_msg *err) {
    const sweep_settings *s = w->settings;
    *out = (workload_summary){};
    real_vec all_hashes = {};
    bool ok = true;
    for (int32_t repeat = 0; repeat < s->repeat_count; repeat++)
        for (size_t i = 0; ok && i < s->concurrencies.n; i++) {
            prompt_vec prompts = {};
            real_vec hashes = {};
            workload_get_pass_prompts(w, repeat, i, &prompts);
            ok = inspect_pass(s, &prompts, &hashes, out, err);
            out->has_duplicates_in_pass |= has_duplicates(&hashes);
            vec_append(&all_hashes, hashes.items, hashes.n);
            vec_free(&hashes);
            prompts_free(&prompts);
        }
    out->has_duplicates_across_passes = has_duplicates(&all_hashes);
    vec_free(&all_hashes);
    return ok;
}
