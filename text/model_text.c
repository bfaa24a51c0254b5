/* Loads a model's tokenizer, chat template and generation defaults from its files or GGUF keys. */
#include "text/model_text.h"

#include "base/file.h"

typedef struct {
    const char *directory;
    cJSON *tokenizer_config, *special_tokens, *generation, *chat;
    cJSON *tokens;    /* maps bos_token, eos_token and so on to their text */
    cJSON *templates; /* a list of {name, template} from .jinja files */
} text_files;

/* Leaves *out unchanged if the file does not exist. */
static bool read_optional_json(const char *directory, const char *name, cJSON **out,
                               error_msg *err) {
    char *path = mem_format("%s/%s", directory, name);
    bool ok = !file_exists(path) || (*out = json_read_file(path, err));
    free(path);
    return ok;
}

static void add_template(cJSON *templates, const char *name, const char *source) {
    if (!source) return;
    cJSON *entry = cJSON_CreateObject();
    cJSON_AddStringToObject(entry, "name", name);
    cJSON_AddStringToObject(entry, "template", source);
    cJSON_AddItemToArray(templates, entry);
}

static bool read_template(text_files *f, const char *file, const char *name, error_msg *err) {
    char *path = mem_format("%s/%s", f->directory, file);
    bytes source = {};
    bool found = file_exists(path), ok = !found || file_read(path, &source, err);
    if (found && ok) add_template(f->templates, name, bytes_text(&source));
    bytes_free(&source);
    free(path);
    return ok;
}

static void add_token_names(cJSON *tokens, const cJSON *config) {
    const cJSON *member;
    if (!cJSON_IsObject(config)) return;
    cJSON_ArrayForEach (member, config) {
        const char *suffix = strrchr(member->string, '_'), *text = cJSON_GetStringValue(member);
        if (!text) text = json_get_text(member, "content");
        if (text && suffix && strcmp(suffix, "_token") == 0) {
            cJSON_AddStringToObject(tokens, member->string, text);
        }
    }
}

static bool read_files(text_files *f, error_msg *err) {
    if (!read_optional_json(f->directory, "tokenizer_config.json", &f->tokenizer_config, err) ||
        !read_optional_json(f->directory, "special_tokens_map.json", &f->special_tokens, err) ||
        !read_optional_json(f->directory, "generation_config.json", &f->generation, err) ||
        !read_optional_json(f->directory, "chat_template.json", &f->chat, err)) {
        return false;
    }
    add_token_names(f->tokens, f->special_tokens);
    add_token_names(f->tokens, f->tokenizer_config);
    return read_template(f, "chat_template.jinja", "default", err) &&
           read_template(f, "additional_chat_templates/tool_use.jinja", "tool_use", err);
}

static void add_eos_id(model_text *text, int64_t id) {
    for (size_t i = 0; i < text->eos_ids.n; i++) {
        if (text->eos_ids.items[i] == id) return;
    }
    if (id >= 0) vec_push(&text->eos_ids, (int32_t)id);
}

static bool add_eos_ids(model_text *text, const cJSON *config, error_msg *err) {
    const cJSON *ids = json_get(config, "eos_token_id");
    bool is_list = cJSON_IsArray(ids);
    for (const cJSON *item = is_list ? ids->child : ids; item;
         item = is_list ? item->next : nullptr) {
        int64_t id;
        if (!json_as_int(item, -1, INT32_MAX, &id)) {
            return error_set(err, "eos_token_id must be a token id or a list of them");
        }
        add_eos_id(text, id);
    }
    return true;
}

static bool read_defaults(model_text *text, const cJSON *generation, error_msg *err) {
    bool do_sample = true;
    bool ok = json_read_float(generation, "temperature", 0, 100, &text->temperature, err) &&
              json_read_float(generation, "top_p", 0, 1, &text->top_p, err) &&
              json_read_float(generation, "min_p", 0, 1, &text->min_p, err) &&
              json_read_float(generation, "repetition_penalty", 0.01, 100,
                              &text->repetition_penalty, err) &&
              json_read_int(generation, "top_k", -1, INT32_MAX, &text->top_k, err) &&
              json_read_bool(generation, "do_sample", &do_sample, err) &&
              add_eos_ids(text, generation, err);
    text->top_k = MAX(text->top_k, 0);
    if (!do_sample) text->temperature = 0;
    return ok;
}

static bool load_from_directory(model_text *text, const char *directory, error_msg *err) {
    text_files f = {directory, .tokens = cJSON_CreateObject(), .templates = cJSON_CreateArray()};
    char *path = mem_format("%s/tokenizer.json", directory);
    bool ok = read_files(&f, err) &&
              (text->tokenizer = tokenizer_load(path, f.tokenizer_config, err)) &&
              (read_defaults(text, f.generation, err) ||
               error_prefix(err, "%s/generation_config.json", directory));
    if (ok) {
        const cJSON *candidates[] = {f.templates, json_get(f.tokenizer_config, "chat_template"),
                                     json_get(f.chat, "chat_template")};
        for (size_t i = 0; i < COUNT_OF(candidates) && !text->chat; i++) {
            text->chat = chat_template_create(candidates[i], f.tokens);
        }
        const char *eos = json_get_text(f.tokens, "eos_token");
        if (eos) add_eos_id(text, tokenizer_find_token(text->tokenizer, eos));
    }
    cJSON *parsed[] = {f.tokenizer_config, f.special_tokens, f.generation, f.chat,
                       f.tokens,           f.templates};
    for (size_t i = 0; i < COUNT_OF(parsed); i++) cJSON_Delete(parsed[i]);
    free(path);
    return ok;
}

static bool read_gguf_defaults(model_text *text, const cJSON *metadata, error_msg *err) {
    static const char *const KEY_MAP[][2] = {
        {"general.sampling.temp", "temperature"},
        {"general.sampling.top_p", "top_p"},
        {"general.sampling.min_p", "min_p"},
        {"general.sampling.top_k", "top_k"},
        {"general.sampling.penalty_repeat", "repetition_penalty"},
        {"tokenizer.ggml.eos_token_id", "eos_token_id"},
        {"tokenizer.ggml.eot_token_id", "eos_token_id"},
        {"tokenizer.ggml.eom_token_id", "eos_token_id"}};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(KEY_MAP); i++) {
        cJSON *setting = cJSON_CreateObject();
        cJSON_AddItemReferenceToObject(setting, KEY_MAP[i][1],
                                       (cJSON *)json_get(metadata, KEY_MAP[i][0]));
        ok = read_defaults(text, setting, err) || error_prefix(err, "%s", KEY_MAP[i][0]);
        cJSON_Delete(setting);
    }
    /* GGUF converters keep only one of the stop tokens in generation_config.json. */
    static const char *const STOP_TOKENS[] = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>",
                                              "<|eom_id|>", "<|end_of_text|>"};
    for (size_t i = 0; i < COUNT_OF(STOP_TOKENS); i++) {
        int32_t id = tokenizer_find_token(text->tokenizer, STOP_TOKENS[i]);
        if (tokenizer_is_special(text->tokenizer, id)) add_eos_id(text, id);
    }
    return ok;
}

static bool load_from_gguf(model_text *text, const cJSON *metadata, error_msg *err) {
    static const char *const TOKEN_KEYS[][2] = {{"tokenizer.ggml.bos_token_id", "bos_token"},
                                                {"tokenizer.ggml.eos_token_id", "eos_token"},
                                                {"tokenizer.ggml.unknown_token_id", "unk_token"},
                                                {"tokenizer.ggml.padding_token_id", "pad_token"}};
    if (!(text->tokenizer = tokenizer_create_from_gguf(metadata, err))) return false;
    cJSON *tokens = cJSON_CreateObject(), *templates = cJSON_CreateArray();
    for (size_t i = 0; i < COUNT_OF(TOKEN_KEYS); i++) {
        int64_t id;
        size_t n;
        if (!json_as_int(json_get(metadata, TOKEN_KEYS[i][0]), 0, INT32_MAX, &id)) continue;
        const char *piece = tokenizer_get_piece(text->tokenizer, (int32_t)id, &n);
        char *name = mem_format("%.*s", (int)n, piece);
        cJSON_AddStringToObject(tokens, TOKEN_KEYS[i][1], name);
        free(name);
    }
    add_template(templates, "default", json_get_text(metadata, "tokenizer.chat_template"));
    add_template(templates, "tool_use",
                 json_get_text(metadata, "tokenizer.chat_template.tool_use"));
    text->chat = chat_template_create(templates, tokens);
    cJSON_Delete(tokens);
    cJSON_Delete(templates);
    return read_gguf_defaults(text, metadata, err);
}

static bool load_from_checkpoint(model_text *text, const checkpoint *c,
                                 const char *fallback_directory, error_msg *err) {
    const cJSON *metadata = checkpoint_get_gguf_metadata(c);
    if (json_get(metadata, "tokenizer.ggml.tokens")) {
        return load_from_gguf(text, metadata, err) ||
               error_prefix(err, "%s", checkpoint_get_config_path(c));
    }
    char *path = mem_format("%s/tokenizer.json", checkpoint_get_directory(c));
    bool has_tokenizer = file_exists(path);
    free(path);
    if (!has_tokenizer && fallback_directory)
        return load_from_directory(text, fallback_directory, err);
    const cJSON *config = checkpoint_get_config(c);
    return load_from_directory(text, checkpoint_get_directory(c), err) &&
           ((add_eos_ids(text, config, err) &&
             add_eos_ids(text, json_get(config, "text_config"), err)) ||
            error_prefix(err, "%s", checkpoint_get_config_path(c)));
}

model_text *model_text_load(const checkpoint *c, const char *fallback_directory, error_msg *err) {
    model_text *text = mem_alloc(1, sizeof *text);
    text->temperature = text->top_p = text->repetition_penalty = 1;
    if (load_from_checkpoint(text, c, fallback_directory, err)) return text;
    model_text_destroy(text);
    return nullptr;
}

void model_text_destroy(model_text *text) {
    if (!text) return;
    tokenizer_destroy(text->tokenizer);
    chat_template_destroy(text->chat);
    vec_free(&text->eos_ids);
    free(text);
}

const char *model_text_get_template_source(const model_text *text) {
    return text->chat ? chat_template_get_source(text->chat) : "";
}

bool model_text_encode_chat(const model_text *text, const chat_input *input, bytes *prompt,
                            int_vec *ids, error_msg *err) {
    if (!text->chat) return error_set(err, "the model has no chat template: send a raw prompt");
    return chat_template_encode(text->chat, text->tokenizer, input, prompt, ids, err);
}
