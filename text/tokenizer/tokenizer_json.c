/* Reads tokenizer.json. model.vocab and model.merges are nearly all of the file, and building a
 * cJSON tree for them would dominate startup time, so they are parsed in place. */
#include "base/file.h"
#include "base/json.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/tokenizer_internal.h"

typedef struct {
    const char *at; /* points into NUL-terminated text */
    bytes unescaped[2];
} cursor;

static bool consume_char(cursor *c, char expected) {
    while (*c->at == ' ' || *c->at == '\n' || *c->at == '\r' || *c->at == '\t') c->at++;
    if (*c->at != expected) return false;
    c->at++;
    return true;
}

/* The result is valid until the next string read into the same `slot`. */
static bool consume_string(cursor *c, int slot, span *out) {
    if (!consume_char(c, '"')) return false;
    const char *start = c->at, *end = start;
    bool escaped = false;
    for (; *end != '"'; end++) {
        if (*end == '\\') escaped = true, end++;
        if (!*end) return false;
    }
    c->at = end + 1;
    *out = (span){start, (size_t)(end - start)};
    if (!escaped) return true;
    cJSON *string = json_parse(start - 1, out->n + 2, &(error_msg){});
    if (!string) return false;
    bytes_truncate(&c->unescaped[slot], 0);
    bytes_add(&c->unescaped[slot], string->valuestring);
    cJSON_Delete(string);
    *out = (span){c->unescaped[slot].data, c->unescaped[slot].n};
    return true;
}

/* Moves to the comma or bracket that ends the value at the cursor. */
static void skip_value(cursor *c) {
    const char *at = c->at;
    for (size_t depth = 0; *at && (depth || !strchr(",]}", *at)); at++) {
        if (*at == '"') {
            for (at++; *at && *at != '"'; at++) at += *at == '\\' && at[1];
            if (!*at) break;
        }
        depth += (size_t)((*at == '[' || *at == '{') - (*at == ']' || *at == '}'));
    }
    c->at = at;
}

static bool consume_key(cursor *c, span *key) {
    consume_char(c, ',');
    return consume_string(c, 0, key) && consume_char(c, ':');
}

static bool key_equals(span key, const char *name) {
    return key.n == strlen(name) && memcmp(key.data, name, key.n) == 0;
}

/* Parses `file` with model.vocab and model.merges replaced by null, and sets *vocab and *merges
 * to their positions. */
static cJSON *parse_without_tables(const bytes *file, const char **vocab, const char **merges,
                                   error_msg *err) {
    const char *copied = bytes_text(file);
    cursor c = {copied + strcspn(copied, "{")};
    bytes stripped = {};
    span key;
    for (consume_char(&c, '{'); consume_key(&c, &key); skip_value(&c)) {
        if (!key_equals(key, "model") || !consume_char(&c, '{')) continue;
        while (consume_key(&c, &key)) {
            const char **table = key_equals(key, "vocab")    ? vocab
                                 : key_equals(key, "merges") ? merges
                                                             : nullptr;
            const char *start = c.at;
            skip_value(&c);
            if (!table) continue;
            *table = start;
            bytes_append(&stripped, copied, (size_t)(start - copied));
            bytes_add(&stripped, "null");
            copied = c.at;
        }
        break;
    }
    bytes_append(&stripped, copied, file->n - (size_t)(copied - bytes_text(file)));
    cJSON *root = json_parse(stripped.data, stripped.n, err);
    /* Parse the whole file so that the error has the correct line number. */
    if (!root) cJSON_Delete(json_parse(bytes_text(file), file->n, err));
    bytes_free(&stripped);
    bytes_free(&c.unescaped[0]);
    return root;
}

static bool read_vocab(tokenizer *t, cursor *c, error_msg *err) {
    bool ok = c->at && consume_char(c, '{');
    while (ok && !consume_char(c, '}')) {
        span encoded;
        char *end;
        ok = consume_key(c, &encoded);
        if (!ok) break;
        int64_t id = strtoll(c->at, &end, 10);
        ok = end > c->at;
        c->at = end;
        if (ok && !bpe_add_token(&t->bpe, id, encoded, err)) return false;
    }
    return ok || error_set(err, "model.vocab must map tokens to ids");
}

static bool read_merges(tokenizer *t, cursor *c, error_msg *err) {
    bool ok = c->at && consume_char(c, '[');
    while (ok && !consume_char(c, ']')) {
        span left, right = {};
        consume_char(c, ',');
        ok = consume_char(c, '[') ? consume_string(c, 0, &left) && consume_char(c, ',') &&
                                        consume_string(c, 1, &right) && consume_char(c, ']')
                                  : consume_string(c, 0, &left);
        if (ok && !bpe_add_merge(&t->bpe, left, right, err)) return false;
    }
    return ok || error_set(err, "model.merges must be a list of token pairs");
}

static const char *get_text_or_empty(const cJSON *object, const char *key) {
    const char *text = json_get_text(object, key);
    return text ? text : "";
}

static bool member_equals(const cJSON *object, const char *key, const char *text) {
    return strcmp(get_text_or_empty(object, key), text) == 0;
}

static bool get_flag(const cJSON *object, const char *key) {
    return cJSON_IsTrue(json_get(object, key));
}

static bool report_unsupported(const char *part, const cJSON *component, error_msg *err) {
    return error_set(err, "%s \"%s\" is not supported: gallop reads byte-level BPE tokenizers",
                     part, get_text_or_empty(component, "type"));
}

static bool read_model(tokenizer *t, const cJSON *model, error_msg *err) {
    if (!model) return error_set(err, "model is missing");
    if (json_get(model, "type") && !member_equals(model, "type", "BPE")) {
        return report_unsupported("model", model, err);
    }
    const char *unsupported_key =
        cJSON_GetNumberValue(json_get(model, "dropout")) > 0 ? "dropout" : nullptr;
    if (get_flag(model, "byte_fallback")) unsupported_key = "byte_fallback";
    if (*get_text_or_empty(model, "continuing_subword_prefix"))
        unsupported_key = "continuing_subword_prefix";
    if (*get_text_or_empty(model, "end_of_word_suffix")) unsupported_key = "end_of_word_suffix";
    t->bpe.ignore_merges = get_flag(model, "ignore_merges");
    return !unsupported_key ||
           error_set(err, "model.%s is not supported: gallop reads byte-level BPE tokenizers",
                     unsupported_key);
}

typedef struct {
    tokenizer *t;
    bool has_byte_level; /* the ByteLevel pre-tokenizer has been seen */
    error_msg *err;
} reader;

/* Calls `read` on `component` or, if it is a Sequence, on each element of its member `list_key`. */
static bool read_components(reader *r, const cJSON *component, const char *list_key,
                            bool (*read)(reader *, const cJSON *)) {
    if (!component) return true;
    if (!member_equals(component, "type", "Sequence")) return read(r, component);
    const cJSON *components = json_get(component, list_key);
    cJSON_ArrayForEach (component, components) {
        if (!read_components(r, component, list_key, read)) return false;
    }
    return true;
}

static bool read_normalizer(reader *r, const cJSON *component) {
    r->t->nfc = true;
    return member_equals(component, "type", "NFC") ||
           report_unsupported("normalizer", component, r->err);
}

static bool read_pre_tokenizer(reader *r, const cJSON *component) {
    if (r->has_byte_level)
        return report_unsupported("after ByteLevel, pre_tokenizer", component, r->err);
    if (member_equals(component, "type", "Digits")) {
        const char *pattern = get_flag(component, "individual_digits") ? "\\p{N}" : "\\p{N}+";
        return tokenizer_add_split(r->t, pattern, r->err);
    }
    if (member_equals(component, "type", "ByteLevel")) {
        r->has_byte_level = true;
        if (get_flag(component, "add_prefix_space")) {
            return error_set(r->err, "pre_tokenizer.add_prefix_space is not supported");
        }
        return cJSON_IsFalse(json_get(component, "use_regex")) ||
               tokenizer_add_split(r->t, GPT2_SPLIT, r->err);
    }
    if (!member_equals(component, "type", "Split"))
        return report_unsupported("pre_tokenizer", component, r->err);
    const char *pattern = json_get_text(json_get(component, "pattern"), "Regex");
    if (!pattern || !member_equals(component, "behavior", "Isolated")) {
        return error_set(r->err, "pre_tokenizer \"Split\" needs a Regex and the behavior Isolated");
    }
    return tokenizer_add_split(r->t, pattern, r->err);
}

static bool read_post_processor(reader *r, const cJSON *component) {
    if (member_equals(component, "type", "ByteLevel")) return true;
    if (!member_equals(component, "type", "TemplateProcessing")) {
        return report_unsupported("post_processor", component, r->err);
    }
    int_vec *affix = &r->t->prefix;
    const cJSON *parts = json_get(component, "single"), *part, *item;
    cJSON_ArrayForEach (part, parts) {
        if (json_get(part, "Sequence")) affix = &r->t->suffix;
        const char *name = get_text_or_empty(json_get(part, "SpecialToken"), "id");
        const cJSON *ids = json_get(json_get(json_get(component, "special_tokens"), name), "ids");
        cJSON_ArrayForEach (item, ids) {
            int64_t id;
            if (!json_as_int(item, 0, tokenizer_get_vocab_size(r->t) - 1, &id)) {
                return error_set(r->err, "post_processor: %s is not in the vocabulary", name);
            }
            vec_push(affix, (int32_t)id);
        }
    }
    return true;
}

static bool read_added_token(tokenizer *t, const cJSON *item, int64_t id, error_msg *err) {
    const char *content = json_get_text(item, "content");
    if (!content || id < 0 || id >= BPE_MAX_TOKENS) {
        return error_set(err, "an added token needs content, and an id below %d", BPE_MAX_TOKENS);
    }
    added_token token = {.text = {content, strlen(content)},
                         .id = (int32_t)id,
                         .special = get_flag(item, "special"),
                         .single_word = get_flag(item, "single_word"),
                         .lstrip = get_flag(item, "lstrip"),
                         .rstrip = get_flag(item, "rstrip"),
                         .normalized = get_flag(item, "normalized")};
    return tokenizer_add_token(t, token, err);
}

static bool read_added_tokens(tokenizer *t, const cJSON *root, const cJSON *config,
                              error_msg *err) {
    const cJSON *list = json_get(root, "added_tokens"), *item;
    cJSON_ArrayForEach (item, list) {
        int64_t id = -1;
        json_as_int(json_get(item, "id"), 0, INT32_MAX, &id);
        if (!read_added_token(t, item, id, err)) return false;
    }
    /* transformers also adds the tokens that only the config lists. */
    int32_t known_count = tokenizer_get_vocab_size(t);
    list = json_get(config, "added_tokens_decoder");
    cJSON_ArrayForEach (item, list) {
        int64_t id = item->string ? strtoll(item->string, nullptr, 10) : 0;
        if (id >= known_count && !read_added_token(t, item, id, err)) return false;
    }
    return true;
}

static bool has_every_byte(const tokenizer *t) {
    for (int i = 0; i < 256; i++) {
        if (t->bpe.byte_tokens[i] < 0) return false;
    }
    return true;
}

tokenizer *tokenizer_parse(const bytes *json, const cJSON *config, error_msg *err) {
    tokenizer *t = mem_alloc(1, sizeof *t);
    reader r = {t, .err = err};
    cursor c = {};
    const char *merges = nullptr;
    cJSON *root = parse_without_tables(json, &c.at, &merges, err);
    const cJSON *model = json_get(root, "model");
    bool ok =
        root && read_model(t, model, err) &&
        read_components(&r, json_get(root, "normalizer"), "normalizers", read_normalizer) &&
        read_components(&r, json_get(root, "pre_tokenizer"), "pretokenizers", read_pre_tokenizer) &&
        (r.has_byte_level || error_set(err, "pre_tokenizer has no ByteLevel step")) &&
        read_vocab(t, &c, err) && read_added_tokens(t, root, config, err) &&
        read_components(&r, json_get(root, "post_processor"), "processors", read_post_processor);
    if (ok) {
        tokenizer_build_index(t);
        c.at = merges;
        ok = read_merges(t, &c, err) &&
             (!json_get(model, "unk_token") || has_every_byte(t) ||
              error_set(err, "model.unk_token is not supported while a byte has no token"));
    }
    cJSON_Delete(root);
    bytes_free(&c.unescaped[0]);
    bytes_free(&c.unescaped[1]);
    if (ok) return t;
    tokenizer_destroy(t);
    return nullptr;
}

tokenizer *tokenizer_load(const char *path, const cJSON *config, error_msg *err) {
    bytes file = {};
    tokenizer *t = nullptr;
    if (file_read(path, &file, err) && !(t = tokenizer_parse(&file, config, err))) {
        error_prepend(err, "%s", path);
    }
    bytes_free(&file);
    return t;
}
