#include "checkpoint/checkpoint.h"

#include <libgen.h>
#include <malloc.h>

#include "base/file.h"
#include "checkpoint/file_names.h"
#include "checkpoint/gguf.h"
#include "checkpoint/gguf_model.h"
#include "checkpoint/quantization.h"
#include "checkpoint/random_weights.h"
#include "checkpoint/safetensors.h"

struct checkpoint {
    checkpoint_mode mode;
    char *directory, *config_path;
    cJSON *config, *gguf_metadata;
    quantization_config quantization;
    tensor_table table;
    bytes storage; /* the data of the last view, in CHECKPOINT_RANDOM */
};

static char *get_parent_directory(const char *path) {
    char *copy = mem_strdup(path), *directory = mem_strdup(dirname(copy));
    free(copy);
    return directory;
}

static bool read_quantization(checkpoint *c, error_msg *err) {
    const cJSON *json = quantization_config_find(c->config);
    if (json)
        return quantization_config_read(json, &c->quantization, err) ||
               error_prefix(err, "%s: quantization_config", c->config_path);
    char *path = mem_format("%s/" MODELOPT_CONFIG_FILE, c->directory);
    bool ok = true;
    if (file_exists(path)) {
        cJSON *file = json_read_file(path, err);
        ok = file && (quantization_config_read(file, &c->quantization, err) ||
                      error_prefix(err, "%s", path));
        cJSON_Delete(file);
    }
    free(path);
    return ok;
}

static bool open_transformers(checkpoint *c, const char *path, error_msg *err) {
    bool is_config = file_name_has_suffix(path, ".json") && !file_is_directory(path);
    c->config_path = is_config ? mem_strdup(path) : mem_format("%s/config.json", c->directory);
    if (!file_exists(c->config_path))
        return error_set(err, "%s: has no config.json; pass a model directory or a .gguf file",
                         c->directory);
    c->config = json_read_file(c->config_path, err);
    if (!c->config) return false;
    if (!cJSON_IsObject(c->config))
        return error_set(err, "%s: is not a JSON object", c->config_path);
    if (!read_quantization(c, err)) return false;
    if (c->mode != CHECKPOINT_WEIGHTS) return true;
    /* If `path` is a safetensors file, read only that file, unless it is a shard. */
    bool is_single_file = file_name_has_suffix(path, ".safetensors") && !file_is_directory(path) &&
                          !strstr(strrchr(path, '/') ? strrchr(path, '/') : path, "-of-");
    return (is_single_file ? safetensors_read_file(path, &c->table, err)
                           : safetensors_read_directory(c->directory, &c->table, err)) &&
           tensor_table_sort(&c->table, err);
}

static bool open_gguf(checkpoint *c, const char *path, error_msg *err) {
    if (c->mode == CHECKPOINT_RANDOM)
        return error_set(err,
                         "%s: --random-weights cannot replace a GGUF file's weights; leave it out, "
                         "or name the model's config.json",
                         path);
    c->config_path = mem_strdup(path);
    c->gguf_metadata = gguf_read(path, c->mode == CHECKPOINT_SHAPES, &c->table, err);
    c->mode = CHECKPOINT_WEIGHTS;
    if (!c->gguf_metadata) return false;
    c->config = gguf_model_translate(c->gguf_metadata, &c->table, err);
    return c->config || error_prefix(err, "%s", path);
}

checkpoint *checkpoint_open(const char *path, checkpoint_mode mode, error_msg *err) {
    checkpoint *c = mem_alloc(1, sizeof *c);
    c->mode = mode;
    c->directory = file_is_directory(path) ? mem_strdup(path) : get_parent_directory(path);
    bool ok = file_exists(path) || error_set(err, "%s: no such file or directory", path);
    if (ok && (gguf_is_file(path) ? open_gguf : open_transformers)(c, path, err)) return c;
    checkpoint_close(c);
    return nullptr;
}

void checkpoint_close(checkpoint *c) {
    if (!c) return;
    tensor_table_free(&c->table);
    quantization_config_free(&c->quantization);
    bytes_free(&c->storage);
    cJSON_Delete(c->config);
    cJSON_Delete(c->gguf_metadata);
    free(c->config_path);
    free(c->directory);
    free(c);
    malloc_trim(0); /* Otherwise the vocabulary's many small allocations stay resident. */
}

const cJSON *checkpoint_get_config(const checkpoint *c) {
    return c->config;
}

const char *checkpoint_get_config_path(const checkpoint *c) {
    return c->config_path;
}

const char *checkpoint_get_directory(const checkpoint *c) {
    return c->directory;
}

const cJSON *checkpoint_get_gguf_metadata(const checkpoint *c) {
    return c->gguf_metadata;
}

bool checkpoint_has_tensor(const checkpoint *c, const char *name) {
    return tensor_table_find(&c->table, name) ||
           quantization_find_codes(&c->quantization, &c->table, name);
}

static weight_type get_config_dtype(const cJSON *config) {
    if (json_get(json_get(config, "text_config"), "dtype"))
        config = json_get(config, "text_config");
    const char *dtype = json_get_text(config, "dtype");
    if (!dtype) dtype = json_get_text(config, "torch_dtype");
    if (dtype && strcmp(dtype, "float32") == 0) return WEIGHT_F32;
    return dtype && strcmp(dtype, "float16") == 0 ? WEIGHT_F16 : WEIGHT_BF16;
}

static stored_tensor *find_tensor(const checkpoint *c, const char *name, error_msg *err) {
    stored_tensor *tensor = tensor_table_find(&c->table, name);
    if (!tensor)
        error_format(err, "%s: the weights have no tensor %s",
                     c->gguf_metadata ? c->config_path : c->directory, name);
    return tensor;
}

static bool reject_tensor_type(const checkpoint *c, const stored_tensor *tensor, error_msg *err) {
    return error_set(err, "%s: %s is of type %s, which gallop cannot read; use %s", tensor->path,
                     tensor->name, tensor->type_name,
                     c->gguf_metadata
                         ? "a Q4_K_M, Q8_0 or BF16 file"
                         : "a BF16 copy of the model, or one whose config states its quantization");
}

static bool view_tensor(checkpoint *c, const char *name, int32_t row_count, int32_t column_count,
                        bool needs_values, weight_view *out, error_msg *err) {
    tensor_table_release(&c->table);
    *out = (weight_view){.row_count = row_count, .column_count = column_count};
    if (c->mode != CHECKPOINT_WEIGHTS) {
        out->type = get_config_dtype(c->config);
        out->row_bytes = weight_get_bytes(out->type, column_count);
        *out = quantization_make_synthetic_view(&c->quantization, name, out);
        if (c->mode == CHECKPOINT_RANDOM && needs_values)
            random_weights_fill(name, out, &c->storage);
        return true;
    }
    stored_tensor *codes = quantization_find_codes(&c->quantization, &c->table, name);
    if (codes) return quantization_make_view(&c->quantization, &c->table, name, codes, out, err);

    stored_tensor *tensor = find_tensor(c, name, err);
    if (!tensor) return false;
    if (!tensor->is_weight) return reject_tensor_type(c, tensor, err);
    if (!tensor_table_acquire(&c->table, tensor, row_count, column_count, err)) return false;
    out->type = tensor->type;
    out->row_bytes = weight_get_bytes(out->type, column_count);
    out->data = tensor->data;
    out->interleaved_rows = tensor->interleaved_rows;
    return out->type != WEIGHT_NVFP4 || quantization_read_gguf_scale(&c->table, tensor, out, err);
}

bool checkpoint_get_tensor(checkpoint *c, const char *name, int32_t row_count, int32_t column_count,
                           weight_view *out, error_msg *err) {
    return view_tensor(c, name, row_count, column_count, true, out, err);
}

bool checkpoint_get_tensor_shape(checkpoint *c, const char *name, int32_t row_count,
                                 int32_t column_count, weight_view *out, error_msg *err) {
    return view_tensor(c, name, row_count, column_count, false, out, err);
}

bool checkpoint_read_integers(checkpoint *c, const char *name, int32_t n, int32_t *out,
                              error_msg *err) {
    if (c->mode != CHECKPOINT_WEIGHTS) {
        if (out) memset(out, 0, (size_t)n * sizeof *out);
        return true;
    }
    stored_tensor *tensor = find_tensor(c, name, err);
    if (!tensor || !tensor_table_acquire(&c->table, tensor, 1, n, err)) return false;
    if (!out) return true;
    if (c->gguf_metadata ||
        (strcmp(tensor->type_name, "I32") != 0 && strcmp(tensor->type_name, "I64") != 0))
        return reject_tensor_type(c, tensor, err);
    for (int32_t i = 0; i < n; i++) {
        int64_t value = tensor_get_integer(tensor, (size_t)i);
        if (value < INT32_MIN || value > INT32_MAX)
            return error_set(err, "%s: %s[%d] is out of range", tensor->path, name, i);
        out[i] = (int32_t)value;
    }
    return true;
}

void checkpoint_ignore_tensors(checkpoint *c, const char *prefix) {
    for (size_t i = 0; i < c->table.tensors.n; i++) {
        stored_tensor *tensor = &c->table.tensors.items[i];
        if (strncmp(tensor->name, prefix, strlen(prefix)) == 0) tensor->is_used = true;
    }
}

bool checkpoint_check_unused_tensors(const checkpoint *c, error_msg *err) {
    for (size_t i = 0; i < c->table.tensors.n; i++) {
        const stored_tensor *tensor = &c->table.tensors.items[i];
        /* Some Llama checkpoints store inv_freq, which transformers also recomputes. */
        if (!tensor->is_used && !file_name_has_suffix(tensor->name, ".rotary_emb.inv_freq") &&
            !quantization_is_activation_scale(tensor->name))
            return error_set(err, "%s: unknown tensor %s; gallop cannot run this kind of model",
                             tensor->path, tensor->name);
    }
    return true;
}
