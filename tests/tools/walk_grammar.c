/* walk_grammar TOKENIZER_JSON: prints one line of JSON per input line. An input line is a
 * grammar_spec {schema, tools, tool_name, tool_format, has_one_call} plus:
 * texts: strings; "accepts" tells whether each is a complete match, and "mask_us" has the
 * timing;
 * walks: a count; "replies" has the text of each random walk over the masks, null if too long;
 * audit: true to check each mask of a walk by trying every token.
 * The EOS token is <|im_end|>. */
#include <stdio.h>

#include "base/clock.h"
#include "kernels/batch/sampling.h"
#include "text/grammar/grammar.h"

constexpr int MAX_WALK_TOKENS = 600;

typedef struct {
    tokenizer *tokenizer;
    int32_t eos, vocab_size;
    uint32_t *mask;
    uint64_t seed;
    double mask_s, max_mask_s;
    int32_t mask_count;
} walker;

static bool is_allowed(const walker *w, int32_t token) {
    return token >= 0 && w->mask[token / 32] >> token % 32 & 1;
}

static void require(bool condition, const char *message) {
    if (condition) return;
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static bool accepts_text(walker *w, grammar_matcher *m, const char *text) {
    int_vec ids = {};
    bool ok = tokenizer_encode(w->tokenizer, text, strlen(text), 0, &ids, &(error_msg){});
    vec_push(&ids, w->eos);
    for (size_t i = 0; ok && i < ids.n; i++) {
        /* Pass the previous three tokens as an unverified draft path. */
        int32_t draft_path_length = (int32_t)MIN(i, 3);
        double start = clock_get_seconds();
        ok = grammar_matcher_fill_token_mask(m, ids.items + i - draft_path_length,
                                             draft_path_length, w->mask) == MASK_WRITTEN;
        double elapsed_s = clock_get_seconds() - start;
        w->mask_s += elapsed_s;
        w->max_mask_s = MAX(w->max_mask_s, elapsed_s);
        w->mask_count++;
        ok = ok && is_allowed(w, ids.items[i]);
        if (ok && i >= 3) {
            ok = grammar_matcher_accept(m, ids.items[i - 3]);
            require(ok || grammar_matcher_get_error(m),
                    "grammar_matcher_accept rejected a token that the mask allows");
        }
    }
    vec_free(&ids);
    return ok;
}

static void verify_mask(const walker *w, const grammar_matcher *m) {
    for (int32_t token = 0; token < w->vocab_size; token++) {
        grammar_matcher *trial = grammar_matcher_copy(m);
        require(grammar_matcher_accept(trial, token) == is_allowed(w, token),
                "the mask disagrees with grammar_matcher_accept");
        grammar_matcher_destroy(trial);
    }
}

static int32_t random_below(walker *w, size_t n) {
    return (int32_t)(sampling_splitmix64(w->seed++) % n);
}

/* Biased towards closing tokens; otherwise few walks would terminate. */
static int32_t sample_token(walker *w, int_vec *allowed) {
    static const char *const CLOSERS[] = {"\"", "}", "]", ",", "@", ".", "\n", "<", "/", ">", ":"};
    if (is_allowed(w, w->eos) && random_below(w, 3) == 0) return w->eos;
    for (int i = 0; i < 3; i++) {
        int32_t closer =
            tokenizer_find_token(w->tokenizer, CLOSERS[random_below(w, COUNT_OF(CLOSERS))]);
        if (is_allowed(w, closer)) return closer;
    }
    allowed->n = 0;
    for (int32_t token = 0; token < w->vocab_size; token++) {
        if (is_allowed(w, token)) vec_push(allowed, token);
    }
    require(allowed->n, "the mask allows no token");
    return allowed->items[random_below(w, allowed->n)];
}

static void run_random_walk(walker *w, grammar_matcher *m, bool verifies_masks, bytes *response) {
    bytes text = {};
    int_vec allowed = {};
    int32_t token = -1;
    for (int i = 0; i < MAX_WALK_TOKENS; i++) {
        mask_status status = grammar_matcher_fill_token_mask(m, nullptr, 0, w->mask);
        if (grammar_matcher_get_error(m)) break;
        require(status == MASK_WRITTEN, "MASK_REJECTED after an allowed token");
        if (verifies_masks) verify_mask(w, m);
        if ((token = sample_token(w, &allowed)) == w->eos) break;
        grammar_matcher_accept(m, token);
        size_t n;
        const char *piece = tokenizer_get_piece(w->tokenizer, token, &n);
        bytes_append(&text, piece, n);
    }
    require(token != w->eos || utf8_get_valid_length(text.data, text.n) == text.n, "not UTF-8");
    json_write_text(response, token == w->eos ? bytes_text(&text) : nullptr);
    bytes_free(&text);
    vec_free(&allowed);
}

static void handle_request(walker *w, const grammar_matcher *start, const cJSON *request,
                           bytes *response) {
    const cJSON *texts = json_get(request, "texts"), *text, *walks = json_get(request, "walks");
    w->mask_s = w->max_mask_s = w->mask_count = 0;
    bytes_add(response, "\"accepts\": [");
    cJSON_ArrayForEach (text, texts) {
        grammar_matcher *m = grammar_matcher_copy(start);
        bool ok = accepts_text(w, m, text->valuestring);
        const char *failure = grammar_matcher_get_error(m);
        failure ? json_write_text(response, failure) : bytes_add(response, ok ? "true" : "false");
        bytes_add(response, text->next ? ", " : "");
        grammar_matcher_destroy(m);
    }
    bytes_printf(response, "], \"mask_us\": {\"mean\": %.1f, \"max\": %.0f}, \"replies\": [",
                 1e6 * w->mask_s / MAX(w->mask_count, 1), 1e6 * w->max_mask_s);
    for (int i = 0; walks && i < walks->valueint; i++) {
        grammar_matcher *m = grammar_matcher_copy(start);
        bytes_add(response, i ? ", " : "");
        run_random_walk(w, m, json_get(request, "audit"), response);
        grammar_matcher_destroy(m);
    }
    bytes_add(response, "]");
}

int main(int argc, char **argv) {
    error_msg err;
    walker w = {argc == 2 ? tokenizer_load(argv[1], nullptr, &err) : nullptr};
    require(w.tokenizer, "cannot load the tokenizer");
    w.eos = tokenizer_find_token(w.tokenizer, "<|im_end|>");
    w.vocab_size = tokenizer_get_vocab_size(w.tokenizer) + 7; /* Models pad the vocabulary. */
    w.mask = mem_alloc(CEIL_DIV((size_t)w.vocab_size, 32), sizeof *w.mask);
    grammar_cache *cache = grammar_cache_create(w.tokenizer, w.vocab_size, &(int_vec){&w.eos, 1});
    char *line = nullptr;
    for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0;) {
        cJSON *request = json_parse(line, strlen(line), &err);
        require(request, err.text);
        const cJSON *format = json_get(request, "tool_format");
        grammar_spec spec = {json_get(request, "schema"), json_get(request, "tools"),
                             json_get_text(request, "tool_name"), format ? format->valueint : 0,
                             json_get(request, "has_one_call")};
        double start = clock_get_seconds();
        grammar_matcher *m = grammar_matcher_create(cache, &spec, &err);
        bytes response = {};
        bytes_printf(&response, "{\"compile_ms\": %.2f, %s", 1e3 * (clock_get_seconds() - start),
                     m ? "" : "\"error\": ");
        m ? handle_request(&w, m, request, &response) : json_write_text(&response, err.text);
        printf("%s}\n", response.data);
        bytes_free(&response);
        grammar_matcher_destroy(m);
        cJSON_Delete(request);
    }
    free(line);
    free(w.mask);
    grammar_cache_destroy(cache);
    tokenizer_destroy(w.tokenizer);
    return 0;
}
