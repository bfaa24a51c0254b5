/* The input is a JSON schema, applied to a value and to a tool's arguments. A random walk through
 * the token masks must never reach an empty mask, and must produce valid JSON. */
#include "kernels/batch/sampling.h"
#include "text/grammar/grammar.h"

constexpr int VOCAB_SIZE = 736;
constexpr int MAX_TOKENS = 48;

static tokenizer *demo_tokenizer;
static int32_t eos;

static void run_random_walk(grammar_matcher *m, bool is_json) {
    bytes text = {};
    uint32_t mask[VOCAB_SIZE / 32];
    for (uint64_t i = 0; i < MAX_TOKENS; i++) {
        mask_status status = grammar_matcher_fill_token_mask(m, nullptr, 0, mask);
        if (grammar_matcher_get_error(m)) break;
        int32_t allowed[VOCAB_SIZE], allowed_count = 0;
        for (int32_t token = 0; token < VOCAB_SIZE; token++) {
            if (mask[token / 32] >> token % 32 & 1) allowed[allowed_count++] = token;
        }
        if (status != MASK_WRITTEN || !allowed_count) abort();
        /* Punctuation has the lowest token ids; favouring it closes values sooner. */
        int32_t token = allowed[sampling_splitmix64(i) %
                                (uint64_t)(i % 2 ? allowed_count : MIN(allowed_count, 3))];
        if (token == eos) {
            cJSON *value = json_parse(text.data, text.n, &(error_msg){});
            if (is_json && !value) abort();
            cJSON_Delete(value);
            break;
        }
        if (!grammar_matcher_accept(m, token) && !grammar_matcher_get_error(m)) abort();
        size_t n;
        const char *piece = tokenizer_get_piece(demo_tokenizer, token, &n);
        bytes_append(&text, piece, n);
    }
    bytes_free(&text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t n) {
    static grammar_cache *cache;
    error_msg err;
    if (!cache) {
        demo_tokenizer =
            tokenizer_load(GALLOP_SOURCE_DIR "/models/demo/target/tokenizer.json", nullptr, &err);
        eos = tokenizer_find_token(demo_tokenizer, "<|im_end|>");
        cache = grammar_cache_create(demo_tokenizer, VOCAB_SIZE, &(int_vec){&eos, 1});
    }
    cJSON *schema = json_parse((const char *)data, n, &err);
    if (!schema) return 0;
    cJSON *tools = cJSON_CreateArray(), *tool = cJSON_CreateObject();
    cJSON *function = cJSON_AddObjectToObject(tool, "function");
    cJSON_AddStringToObject(function, "name", "f");
    cJSON_AddItemReferenceToObject(function, "parameters", schema);
    cJSON_AddItemToArray(tools, tool);
    const grammar_spec rules[] = {{schema}, {.tools = tools, .tool_format = TOOLS_XML}};
    for (size_t i = 0; i < COUNT_OF(rules); i++) {
        grammar_matcher *m = grammar_matcher_create(cache, &rules[i], &err);
        if (m) run_random_walk(m, rules[i].schema);
        grammar_matcher_destroy(m);
    }
    cJSON_Delete(tools);
    cJSON_Delete(schema);
    return 0;
}
