#include "checkpoint/quantization_config.h"

#include <fnmatch.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "checkpoint/file_names.h"

/* In order of precedence, as in compressed-tensors. */
typedef enum {
    MATCH_NAME,
    MATCH_SUBTREE, /* a module and all that it contains */
    MATCH_REGEX,
    MATCH_GLOB,
    MATCH_CLASS,
} match_kind;

constexpr int UNQUANTIZED = -1;

struct quantization_rule {
    match_kind kind;
    int32_t scheme_index; /* or UNQUANTIZED, which takes precedence */
    char *pattern;
    pcre2_code *regex;
};

static const quantization_scheme NVFP4_SCHEME = {WEIGHT_NVFP4_PLANAR, 1, 16};
static const quantization_scheme FP8_TENSOR_SCHEME = {WEIGHT_FP8, QUANTIZATION_WHOLE_AXIS,
                                                      QUANTIZATION_WHOLE_AXIS};

/* Whether `word` is one of the nullptr-terminated `words`, in either case. */
static bool is_one_of(const char *word, const char *const *words) {
    while (*words && strcasecmp(word, *words) != 0) words++;
    return *words != nullptr;
}

#define IS_ONE_OF(word, ...) is_one_of(word, (const char *const[]){__VA_ARGS__, nullptr})

/* Returns the scheme's index. */
static int32_t add_scheme(quantization_config *config, quantization_scheme scheme) {
    for (size_t i = 0; i < config->schemes.n; i++) {
        const quantization_scheme *s = &config->schemes.items[i];
        if (s->type == scheme.type && s->group_rows == scheme.group_rows &&
            s->group_cols == scheme.group_cols && s->has_zero_points == scheme.has_zero_points)
            return (int32_t)i;
    }
    vec_push(&config->schemes, scheme);
    return (int32_t)config->schemes.n - 1;
}

static void add_rule(quantization_config *config, match_kind kind, const char *pattern,
                     int32_t scheme_index) {
    vec_push(&config->rules, (quantization_rule){kind, scheme_index, mem_strdup(pattern)});
}

static bool add_regex_rule(quantization_config *config, const char *pattern, int32_t scheme_index,
                           error_msg *err) {
    int code;
    size_t offset;
    pcre2_code *regex = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED,
                                      &code, &offset, nullptr);
    if (!regex) {
        if (code == PCRE2_ERROR_HEAP_FAILED) mem_exit_out_of_memory();
        PCRE2_UCHAR cause[256];
        pcre2_get_error_message(code, cause, sizeof cause);
        return error_set(err, "the pattern re:%s is invalid: %s", pattern, (char *)cause);
    }
    vec_push(&config->rules, (quantization_rule){MATCH_REGEX, scheme_index, nullptr, regex});
    return true;
}

/* Adds a rule per pattern in the list `key`. A pattern without special syntax has `plain_kind`. */
static bool add_rules(quantization_config *config, const cJSON *json, const char *key,
                      match_kind plain_kind, int32_t scheme_index, error_msg *err) {
    const cJSON *item, *list = json_get(json, key);
    if (list && !cJSON_IsArray(list)) return error_set(err, "%s must be a list of strings", key);
    cJSON_ArrayForEach (item, list) {
        const char *pattern = cJSON_GetStringValue(item);
        if (!pattern) return error_set(err, "%s must be a list of strings", key);
        if (strncmp(pattern, "re:", 3) == 0) {
            if (!add_regex_rule(config, pattern + 3, scheme_index, err)) return false;
            continue;
        }
        match_kind kind = strchr(pattern, '*') ? MATCH_GLOB : plain_kind;
        if (strcmp(pattern, "Linear") == 0 || strcmp(pattern, "Embedding") == 0) kind = MATCH_CLASS;
        add_rule(config, kind, pattern, scheme_index);
    }
    return true;
}

/* The fp8, awq and gptq methods quantize the projections inside the layers. */
static bool add_projection_rules(const cJSON *json, quantization_scheme scheme,
                                 quantization_config *out, error_msg *err) {
    add_rule(out, MATCH_GLOB, "*_proj*", add_scheme(out, scheme));
    return add_rules(out, json, "modules_to_not_convert", MATCH_SUBTREE, UNQUANTIZED, err);
}

static bool read_block_shape(const cJSON *json, const char *key, quantization_scheme *scheme,
                             error_msg *err) {
    const cJSON *block = json_get(json, key);
    int64_t row_count, col_count;
    if (!json_as_int(cJSON_GetArrayItem(block, 0), 1, 1 << 20, &row_count) ||
        !json_as_int(cJSON_GetArrayItem(block, 1), 1, 1 << 20, &col_count) || col_count % 128)
        return error_set(err, "%s must be [rows, a multiple of 128 columns]", key);
    scheme->group_rows = (int32_t)row_count;
    scheme->group_cols = (int32_t)col_count;
    return true;
}

static bool read_fp8(const cJSON *json, quantization_config *out, error_msg *err) {
    quantization_scheme scheme = FP8_TENSOR_SCHEME;
    return (!json_get(json, "weight_block_size") ||
            read_block_shape(json, "weight_block_size", &scheme, err)) &&
           add_projection_rules(json, scheme, out, err);
}

static bool check_group_size(int32_t group_cols, int32_t multiple, error_msg *err) {
    return group_cols == QUANTIZATION_WHOLE_AXIS || (group_cols && group_cols % multiple == 0) ||
           error_set(err, "group_size is %d; gallop reads multiples of %d", group_cols, multiple);
}

/* desc_act scatters each group's columns, unless groups are static or span the whole row. */
static bool check_gptq_column_order(const cJSON *json, int32_t group_cols, error_msg *err) {
    bool desc_act = false, has_static_groups = false;
    if (!json_read_bool(json, "desc_act", &desc_act, err) ||
        !json_read_bool(json, "static_groups", &has_static_groups, err))
        return false;
    return !desc_act || has_static_groups || group_cols == QUANTIZATION_WHOLE_AXIS ||
           error_set(err, "desc_act is true and static_groups is not, which reorders columns; "
                          "gallop does not implement that, so use an AWQ or GGUF copy");
}

static bool read_awq_or_gptq(const cJSON *json, weight_type type, quantization_config *out,
                             error_msg *err) {
    quantization_scheme scheme = {type, 1, 128, .has_zero_points = true};
    int32_t bits = 4;
    const char *format = type == WEIGHT_AWQ ? "gemm" : "gptq";
    if (!json_read_int(json, "bits", 1, 64, &bits, err) ||
        !json_read_int(json, "group_size", -1, 1 << 20, &scheme.group_cols, err) ||
        !json_read_text(json, "format", &format, err) ||
        !json_read_text(json, type == WEIGHT_AWQ ? "version" : "checkpoint_format", &format, err))
        return false;
    if (bits != 4) return error_set(err, "bits is %d; gallop reads 4-bit AWQ and GPTQ", bits);
    if (type == WEIGHT_GPTQ && IS_ONE_OF(format, "gptq"))
        scheme.zeros_format = WEIGHT_ZEROS_PACKED_MINUS_ONE;
    else if (!IS_ONE_OF(format, type == WEIGHT_AWQ ? "gemm" : "gptq_v2"))
        return error_set(err, "the packing is %s; gallop reads AWQ's gemm, and gptq and gptq_v2",
                         format);
    return check_group_size(scheme.group_cols, 32, err) &&
           (type != WEIGHT_GPTQ || check_gptq_column_order(json, scheme.group_cols, err)) &&
           add_projection_rules(json, scheme, out, err);
}

/* compressed-tensors: sets the group shape from `strategy`, which group_size may imply. */
static bool read_strategy(const cJSON *weights, quantization_scheme *scheme, error_msg *err) {
    int32_t group_size = 0;
    if (!json_read_int(weights, "group_size", -1, 1 << 20, &group_size, err)) return false;
    const char *strategy = group_size > 0 ? "group" : group_size < 0 ? "channel" : "tensor";
    if (!json_read_text(weights, "strategy", &strategy, err)) return false;
    if (IS_ONE_OF(strategy, "block"))
        return read_block_shape(weights, "block_structure", scheme, err);
    bool is_grouped = IS_ONE_OF(strategy, "group", "tensor_group");
    scheme->group_rows = IS_ONE_OF(strategy, "tensor") ? QUANTIZATION_WHOLE_AXIS : 1;
    scheme->group_cols = is_grouped ? group_size : QUANTIZATION_WHOLE_AXIS;
    return is_grouped || IS_ONE_OF(strategy, "tensor", "channel") ||
           error_set(err,
                     "strategy is %s; gallop reads tensor, channel, group, tensor_group and block",
                     strategy);
}

static bool read_weight_args(const cJSON *weights, const char *format, quantization_scheme *scheme,
                             error_msg *err) {
    if (!IS_ONE_OF(format, "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
                   "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"))
        return error_set(err, "format is %s, which gallop does not implement", format);
    int32_t bits = 8;
    const char *type = "int", *actorder = json_get_text(weights, "actorder");
    bool is_symmetric = true;
    if (!json_read_int(weights, "num_bits", 1, 64, &bits, err) ||
        !json_read_text(weights, "type", &type, err) ||
        !json_read_bool(weights, "symmetric", &is_symmetric, err) ||
        !read_strategy(weights, scheme, err))
        return false;
    if (cJSON_IsTrue(json_get(weights, "actorder")) ||
        (actorder && IS_ONE_OF(actorder, "group", "dynamic")))
        return error_set(
            err, "actorder is group, which reorders columns; gallop reads weight, static or none");
    if (!IS_ONE_OF(type, "int", "float") || (bits != 4 && bits != 8))
        return error_set(err,
                         "type is %s and num_bits is %d; gallop reads int and float of 4 or 8 bits",
                         type, bits);
    if (IS_ONE_OF(type, "int")) {
        bool has_byte_codes = bits == 8 || IS_ONE_OF(format, "int-quantized", "naive-quantized");
        scheme->type = has_byte_codes ? WEIGHT_INT8 : WEIGHT_INT4;
        scheme->has_zero_points = !is_symmetric;
        return check_group_size(scheme->group_cols, 32, err);
    }
    if (!is_symmetric)
        return error_set(err, "symmetric is false; gallop reads that for type int only");
    scheme->type = bits == 8                  ? WEIGHT_FP8
                   : scheme->group_cols == 16 ? WEIGHT_NVFP4_PLANAR
                                              : WEIGHT_MXFP4_PLANAR;
    if (bits == 8) return check_group_size(scheme->group_cols, 128, err);
    return scheme->group_cols == 16 || scheme->group_cols == 32 ||
           error_set(err, "group_size is %d; 4-bit floats need 16 (NVFP4) or 32 (MXFP4)",
                     scheme->group_cols);
}

static bool read_config_group(const cJSON *group, const char *format, quantization_config *out,
                              error_msg *err) {
    if (!cJSON_IsObject(group)) return error_set(err, "must be an object with weights and targets");
    const cJSON *weights = json_get(group, "weights");
    if (!weights) return true; /* It quantizes only activations. */
    quantization_scheme scheme = {};
    return json_read_text(group, "format", &format, err) &&
           read_weight_args(weights, format, &scheme, err) &&
           add_rules(out, group, "targets", MATCH_NAME, add_scheme(out, scheme), err);
}

static bool read_compressed_tensors(const cJSON *json, quantization_config *out, error_msg *err) {
    if (cJSON_GetArraySize(json_get(json_get(json, "transform_config"), "config_groups")))
        return error_set(err, "transform_config rotates weights, which gallop does not implement");
    const char *sparsity = json_get_text(json_get(json, "sparsity_config"), "format");
    if (sparsity && !IS_ONE_OF(sparsity, "dense"))
        return error_set(err, "sparsity_config has the format %s; gallop reads dense", sparsity);
    const char *format = "dense";
    if (!json_read_text(json, "format", &format, err)) return false;
    const cJSON *group, *groups = json_get(json, "config_groups");
    if (groups && !cJSON_IsObject(groups)) return error_set(err, "config_groups must be an object");
    cJSON_ArrayForEach (group, groups)
        if (!read_config_group(group, format, out, err))
            return error_prefix(err, "config_groups.%s", group->string);
    return add_rules(out, json, "ignore", MATCH_NAME, UNQUANTIZED, err);
}

/* ModelOpt: a rule for the quant_algo in `json`. */
static bool add_algorithm_rule(const cJSON *json, match_kind kind, const char *pattern,
                               quantization_config *out, error_msg *err) {
    const char *algorithm = "NO_QUANT";
    int32_t group_size = 16;
    if (!json_read_text(json, "quant_algo", &algorithm, err)) return false;
    if (IS_ONE_OF(algorithm, "NO_QUANT")) return true; /* It quantizes only the KV cache. */
    quantization_scheme scheme = FP8_TENSOR_SCHEME;
    if (IS_ONE_OF(algorithm, "NVFP4", "W4A16_NVFP4")) {
        scheme = NVFP4_SCHEME;
        if (!json_read_int(json, "group_size", 16, 16, &group_size, err)) return false;
    } else if (IS_ONE_OF(algorithm, "FP8_PER_CHANNEL_PER_TOKEN")) {
        scheme.group_rows = 1;
    } else if (IS_ONE_OF(algorithm, "FP8_PB_WO")) {
        scheme.group_rows = scheme.group_cols = 128;
    } else if (!IS_ONE_OF(algorithm, "FP8")) {
        return error_set(err,
                         "quant_algo is %s; gallop reads NVFP4, W4A16_NVFP4, FP8, "
                         "FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO and MIXED_PRECISION",
                         algorithm);
    }
    add_rule(out, kind, pattern, add_scheme(out, scheme));
    return true;
}

static bool read_modelopt(const cJSON *json, quantization_config *out, error_msg *err) {
    if (!add_rules(out, json, "ignore", MATCH_SUBTREE, UNQUANTIZED, err) ||
        !add_rules(out, json, "exclude_modules", MATCH_SUBTREE, UNQUANTIZED, err))
        return false;
    const char *algorithm = json_get_text(json, "quant_algo");
    if (!algorithm || !IS_ONE_OF(algorithm, "MIXED_PRECISION"))
        return add_algorithm_rule(json, MATCH_CLASS, "Linear", out, err);
    const cJSON *layer, *layers = json_get(json, "quantized_layers");
    if (!cJSON_IsObject(layers))
        return error_set(err,
                         "quant_algo is MIXED_PRECISION, but quantized_layers is not an object");
    cJSON_ArrayForEach (layer, layers)
        if (!add_algorithm_rule(layer, MATCH_SUBTREE, layer->string, out, err))
            return error_prefix(err, "quantized_layers.%s", layer->string);
    return true;
}

const cJSON *quantization_config_find(const cJSON *model_config) {
    const cJSON *json = json_get(model_config, "quantization_config");
    if (!json) json = json_get(json_get(model_config, "text_config"), "quantization_config");
    return json ? json : json_get(model_config, "compression_config");
}

bool quantization_config_read(const cJSON *json, quantization_config *out, error_msg *err) {
    if (json_get(json, "quantization"))
        return read_modelopt(json_get(json, "quantization"), out, err);
    const char *method = json_get_text(json, "quant_method");
    if (!method) method = json_get(json, "quant_algo") ? "modelopt" : "not given";
    if (IS_ONE_OF(method, "fp8")) return read_fp8(json, out, err);
    if (IS_ONE_OF(method, "awq")) return read_awq_or_gptq(json, WEIGHT_AWQ, out, err);
    if (IS_ONE_OF(method, "gptq")) return read_awq_or_gptq(json, WEIGHT_GPTQ, out, err);
    if (IS_ONE_OF(method, "compressed-tensors")) return read_compressed_tensors(json, out, err);
    if (IS_ONE_OF(method, "modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"))
        return read_modelopt(json, out, err);
    return error_set(err,
                     "quant_method is %s; gallop reads compressed-tensors, modelopt, fp8, awq and "
                     "gptq, or use the original model with --quantize",
                     method);
}

void quantization_config_free(quantization_config *config) {
    for (size_t i = 0; i < config->rules.n; i++) {
        free(config->rules.items[i].pattern);
        pcre2_code_free(config->rules.items[i].regex);
    }
    vec_free(&config->rules);
    vec_free(&config->schemes);
}

static bool match_regex(const pcre2_code *regex, const char *module) {
    pcre2_match_data *match = mem_require(pcre2_match_data_create(1, nullptr));
    int result =
        pcre2_match(regex, (PCRE2_SPTR)module, PCRE2_ZERO_TERMINATED, 0, 0, match, nullptr);
    pcre2_match_data_free(match);
    if (result == PCRE2_ERROR_NOMEMORY) mem_exit_out_of_memory();
    return result >= 0;
}

/* The module's class in transformers, where a router is not a Linear. */
static const char *get_module_class(const char *module) {
    if (file_name_has_suffix(module, "embed_tokens")) return "Embedding";
    return file_name_has_suffix(module, ".mlp.gate") ? "Router" : "Linear";
}

static bool match_rule(const quantization_rule *rule, const char *module) {
    switch (rule->kind) {
    case MATCH_NAME: return strcmp(module, rule->pattern) == 0;
    case MATCH_REGEX: return match_regex(rule->regex, module);
    case MATCH_GLOB: return fnmatch(rule->pattern, module, 0) == 0;
    case MATCH_CLASS: return strcmp(get_module_class(module), rule->pattern) == 0;
    default:
        size_t length = strlen(rule->pattern);
        return strncmp(module, rule->pattern, length) == 0 &&
               (!module[length] || module[length] == '.');
    }
}

const quantization_scheme *quantization_config_match(const quantization_config *config,
                                                     const char *name) {
    if (!config->schemes.n || !file_name_has_suffix(name, ".weight")) return nullptr;
    char *module = mem_format("%.*s", (int)(strlen(name) - strlen(".weight")), name);
    const quantization_rule *best = nullptr;
    for (size_t i = 0; i < config->rules.n && (!best || best->scheme_index != UNQUANTIZED); i++) {
        const quantization_rule *rule = &config->rules.items[i];
        bool has_precedence = !best || rule->scheme_index == UNQUANTIZED || rule->kind < best->kind;
        if (has_precedence && match_rule(rule, module)) best = rule;
    }
    free(module);
    return best && best->scheme_index != UNQUANTIZED ? &config->schemes.items[best->scheme_index]
                                                     : nullptr;
}
