/* Reads the tokenizer from GGUF metadata, which holds the vocabulary and merges. The rest of the
 * original tokenizer.json is identified only by the name in tokenizer.ggml.pre. */
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/tokenizer_internal.h"

#define SPLIT_PATTERN(letters, digits, others)                                                     \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?" letters "+|" digits "| ?" others         \
    "+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define QWEN2_SPLIT SPLIT_PATTERN("\\p{L}", "\\p{N}", "[^\\s\\p{L}\\p{N}]")
#define QWEN35_SPLIT SPLIT_PATTERN("[\\p{L}\\p{M}]", "\\p{N}", "[^\\s\\p{L}\\p{M}\\p{N}]")
#define LLAMA3_SPLIT SPLIT_PATTERN("\\p{L}", "\\p{N}{1,3}", "[^\\s\\p{L}\\p{N}]")

typedef struct {
    const char *name, *splits[2];
    bool nfc, ignore_merges, adds_bos;
} tokenizer_preset;

static const tokenizer_preset PRESETS[] = {
    {"qwen2", {QWEN2_SPLIT}, .nfc = true},
    {"deepseek-r1-qwen", {QWEN2_SPLIT}, .nfc = true},
    {"qwen35", {QWEN35_SPLIT}, .nfc = true},
    {"llama-bpe", {LLAMA3_SPLIT}, .ignore_merges = true, .adds_bos = true},
    {"llama3", {LLAMA3_SPLIT}, .ignore_merges = true, .adds_bos = true},
    {"smaug-bpe", {LLAMA3_SPLIT}, .ignore_merges = true},
    {"smollm", {"\\p{N}", GPT2_SPLIT}},
    {"gpt-2", {GPT2_SPLIT}},
};

enum { TOKEN_NORMAL = 1, TOKEN_UNKNOWN, TOKEN_CONTROL, TOKEN_USER_DEFINED, TOKEN_UNUSED };

static const tokenizer_preset *find_preset(const cJSON *metadata, error_msg *err) {
    const char *model = json_get_text(metadata, "tokenizer.ggml.model");
    const char *name = json_get_text(metadata, "tokenizer.ggml.pre");
    if (!model || strcmp(model, "gpt2") != 0) {
        error_format(err,
                     "tokenizer.ggml.model \"%.100s\" is not supported: gallop reads byte-level "
                     "BPE tokenizers",
                     model ? model : "");
        return nullptr;
    }
    for (size_t i = 0; name && i < COUNT_OF(PRESETS); i++) {
        if (strcmp(name, PRESETS[i].name) == 0) return &PRESETS[i];
    }
    error_format(err, "tokenizer.ggml.pre \"%.100s\" is not supported", name ? name : "");
    return nullptr;
}

static span get_string_span(const cJSON *string) {
    const char *text = cJSON_IsString(string) ? string->valuestring : "";
    return (span){text, strlen(text)};
}

static bool read_tokens(tokenizer *t, const cJSON *metadata, error_msg *err) {
    const cJSON *tokens = json_get(metadata, "tokenizer.ggml.tokens"), *token;
    const cJSON *type = cJSON_GetArrayItem(json_get(metadata, "tokenizer.ggml.token_type"), 0);
    int32_t id = 0;
    cJSON_ArrayForEach (token, tokens) {
        if (!type)
            return error_set(
                err, "tokenizer.ggml.token_type has fewer entries than tokenizer.ggml.tokens");
        double kind = type->valuedouble;
        added_token added = {get_string_span(token), id,
                             kind == TOKEN_CONTROL || kind == TOKEN_UNKNOWN};
        if (added.special || kind == TOKEN_USER_DEFINED) {
            if (!tokenizer_add_token(t, added, err)) return false;
        } else if (kind != TOKEN_UNUSED && !bpe_add_token(&t->bpe, id, added.text, err)) {
            return false;
        }
        type = type->next;
        id++;
    }
    return id || error_set(err, "tokenizer.ggml.tokens is missing");
}

static bool read_merges(tokenizer *t, const cJSON *metadata, error_msg *err) {
    const cJSON *merges = json_get(metadata, "tokenizer.ggml.merges"), *merge;
    cJSON_ArrayForEach (merge, merges) {
        if (!bpe_add_merge(&t->bpe, get_string_span(merge), (span){}, err)) return false;
    }
    return merges || error_set(err, "tokenizer.ggml.merges is missing");
}

static bool read_affix(const tokenizer *t, const cJSON *metadata, const char *flag_key,
                       bool is_added, const char *id_key, int_vec *affix, error_msg *err) {
    int32_t id = -1;
    if (!json_read_bool(metadata, flag_key, &is_added, err)) return false;
    if (is_added && !json_read_int(metadata, id_key, 0, tokenizer_get_vocab_size(t) - 1, &id, err))
        return false;
    if (id >= 0) vec_push(affix, id);
    return true;
}

tokenizer *tokenizer_create_from_gguf(const cJSON *metadata, error_msg *err) {
    const tokenizer_preset *preset = find_preset(metadata, err);
    if (!preset) return nullptr;
    tokenizer *t = mem_alloc(1, sizeof *t);
    t->nfc = preset->nfc;
    t->bpe.ignore_merges = preset->ignore_merges;
    bool ok = read_tokens(t, metadata, err);
    for (size_t i = 0; ok && i < COUNT_OF(preset->splits) && preset->splits[i]; i++) {
        ok = tokenizer_add_split(t, preset->splits[i], err);
    }
    if (ok) tokenizer_build_index(t);
    if (ok && read_merges(t, metadata, err) &&
        read_affix(t, metadata, "tokenizer.ggml.add_bos_token", preset->adds_bos,
                   "tokenizer.ggml.bos_token_id", &t->prefix, err) &&
        read_affix(t, metadata, "tokenizer.ggml.add_eos_token", false,
                   "tokenizer.ggml.eos_token_id", &t->suffix, err)) {
        return t;
    }
    tokenizer_destroy(t);
    return nullptr;
}
