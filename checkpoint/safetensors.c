#include "checkpoint/safetensors.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/file.h"
#include "checkpoint/file_names.h"

constexpr int MAX_HEADER_BYTES = 100000000; /* the format's own limit */
constexpr int MAX_SHARDS = 4096;

static const struct {
    const char *name;
    int32_t byte_count;
    bool is_weight;
    weight_type type;
} dtypes[] = {
    {"BF16", 2, true, WEIGHT_BF16},
    {"F16", 2, true, WEIGHT_F16},
    {"F32", 4, true, WEIGHT_F32},
    {"F8_E4M3", 1},
    {"U8", 1},
    {"I8", 1},
    {"I32", 4},
    {"I64", 8},
};

static bool read_shape(const cJSON *shape, stored_tensor *tensor) {
    if (!cJSON_IsArray(shape)) return false;
    for (const cJSON *size = shape->child; size; size = size->next) {
        if (tensor->dim_count == TENSOR_MAX_DIMS) return false;
        if (!json_as_int(size, 0, INT64_MAX, &tensor->shape[tensor->dim_count++])) return false;
    }
    return tensor_get_row_count(tensor) >= 0;
}

/* `body` is the data after the header. A tensor of an unknown dtype is kept: a model may ignore it.
 */
static bool read_entry(const cJSON *entry, mapped_file body, tensor_table *table, error_msg *err) {
    stored_tensor tensor = {.path = body.path};
    const char *dtype = json_get_text(entry, "dtype");
    const cJSON *offsets = json_get(entry, "data_offsets");
    int64_t start, end;
    if (!dtype || !read_shape(json_get(entry, "shape"), &tensor) || !cJSON_IsArray(offsets) ||
        cJSON_GetArraySize(offsets) != 2 || !json_as_int(offsets->child, 0, INT64_MAX, &start) ||
        !json_as_int(offsets->child->next, start, INT64_MAX, &end))
        return error_set(err, "the header's entry for %s is damaged; download the file again",
                         entry->string);
    if ((uint64_t)end > body.n)
        return error_set(err, "is truncated, inside or before %s; download it again",
                         entry->string);
    tensor.data = body.data + start;
    tensor.byte_count = (size_t)(end - start);
    snprintf(tensor.type_name, sizeof tensor.type_name, "%s", dtype);

    for (size_t i = 0; i < COUNT_OF(dtypes); i++) {
        if (strcmp(dtype, dtypes[i].name) != 0) continue;
        int64_t byte_count =
            tensor_get_row_count(&tensor) * tensor_get_column_count(&tensor) * dtypes[i].byte_count;
        if (byte_count != end - start)
            return error_set(
                err, "%s has %zu bytes but its shape requires %" PRId64 "; download the file again",
                entry->string, tensor.byte_count, byte_count);
        tensor.is_weight = dtypes[i].is_weight;
        tensor.type = dtypes[i].type;
    }
    tensor.name = mem_strdup(entry->string);
    vec_push(&table->tensors, tensor);
    return true;
}

static bool read_header(mapped_file file, tensor_table *table, error_msg *err) {
    uint64_t header_bytes = UINT64_MAX;
    if (file.n > sizeof header_bytes) memcpy(&header_bytes, file.data, sizeof header_bytes);
    if (header_bytes > MAX_HEADER_BYTES || file.data[sizeof header_bytes] != '{')
        return error_set(err, "is not a safetensors file; download it again");
    size_t body_start = sizeof header_bytes + header_bytes;
    if (body_start > file.n)
        return error_set(err, "is truncated, inside its header; download it again");

    error_msg cause;
    cJSON *header = json_parse((const char *)file.data + sizeof header_bytes, header_bytes, &cause);
    if (!header) return error_set(err, "its header is damaged (%s); download it again", cause.text);
    mapped_file body = {file.path, file.data + body_start, file.n - body_start};
    size_t first_index = table->tensors.n;
    bool ok = true;
    for (const cJSON *entry = header->child; ok && entry; entry = entry->next)
        if (strcmp(entry->string, "__metadata__") != 0) ok = read_entry(entry, body, table, err);
    cJSON_Delete(header);
    return ok && tensor_table_check_layout(table, first_index, body, 1, err);
}

bool safetensors_read_file(const char *path, tensor_table *table, error_msg *err) {
    mapped_file file;
    if (!tensor_table_map_file(table, path, &file, err)) return false;
    return read_header(file, table, err) || error_prefix(err, "%s", path);
}

bool safetensors_list_shards(const cJSON *index, shard_names *out, error_msg *err) {
    const cJSON *map = json_get(index, "weight_map");
    if (!cJSON_IsObject(map) || !map->child) return error_set(err, "has no weight_map");
    for (const cJSON *item = map->child; item; item = item->next) {
        if (!cJSON_IsString(item)) return error_set(err, "names no file for %s", item->string);
        const char *name = item->valuestring;
        size_t i = out->n;
        while (i > 0 && strcmp(out->items[i - 1], name) != 0) i--;
        if (i > 0) continue;
        if (!file_name_is_safe_relative(name))
            return error_set(
                err, "the shard \"%s\" is outside the model directory; do not trust this model",
                name);
        if (out->n == MAX_SHARDS) return error_set(err, "names over %d shards", MAX_SHARDS);
        vec_push(out, name);
    }
    return true;
}

static bool read_shards(const char *directory, const char *index_path, tensor_table *table,
                        error_msg *err) {
    cJSON *index = json_read_file(index_path, err);
    shard_names shards = {};
    bool ok = index &&
              (safetensors_list_shards(index, &shards, err) || error_prefix(err, "%s", index_path));
    for (size_t i = 0; ok && i < shards.n; i++) {
        char *path = mem_format("%s/%s", directory, shards.items[i]);
        ok = file_exists(path) ? safetensors_read_file(path, table, err)
                               : error_set(err, "%s: this shard is missing; download it", path);
        free(path);
    }
    vec_free(&shards);
    cJSON_Delete(index);
    return ok;
}

bool safetensors_read_directory(const char *directory, tensor_table *table, error_msg *err) {
    char *single = mem_format("%s/" SAFETENSORS_FILE, directory);
    char *index = mem_format("%s/" SAFETENSORS_INDEX, directory);
    bool ok;
    if (file_exists(single))
        ok = safetensors_read_file(single, table, err);
    else if (file_exists(index))
        ok = read_shards(directory, index, table, err);
    else
        ok = error_set(err,
                       "%s: has neither " SAFETENSORS_FILE " nor " SAFETENSORS_INDEX
                       "; download the weights, or benchmark the model with --random-weights",
                       directory);
    free(single);
    free(index);
    return ok;
}
