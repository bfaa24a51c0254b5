#include "checkpoint/gguf.h"

#include <math.h>
#include <stdio.h>

#include "base/file.h"
#include "checkpoint/file_names.h"

#define MAGIC "GGUF"
constexpr int MAX_DIMS = 4;
constexpr int MAX_KEYS = 4096;
constexpr int MAX_TENSORS = 65536;
constexpr int MAX_VALUES = 1 << 22; /* over all arrays; a large vocabulary has a million */

typedef enum {
    VALUE_U8,
    VALUE_I8,
    VALUE_U16,
    VALUE_I16,
    VALUE_U32,
    VALUE_I32,
    VALUE_F32,
    VALUE_BOOL,
    VALUE_STRING,
    VALUE_ARRAY,
    VALUE_U64,
    VALUE_I64,
    VALUE_F64,
    VALUE_TYPE_COUNT,
} value_type;

static const uint8_t value_bytes[VALUE_TYPE_COUNT] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

/* Indexed by ggml's type ID. gallop reads the types that weight_get_type_name also names. */
static const char *const type_names[] = {
    "F32",     "F16",          "Q4_0",    "Q4_1",         [6] = "Q5_0", "Q5_1",  "Q8_0",
    "Q8_1",    "Q2_K",         "Q3_K",    "Q4_K",         "Q5_K",       "Q6_K",  "Q8_K",
    "IQ2_XXS", "IQ2_XS",       "IQ3_XXS", "IQ1_S",        "IQ4_NL",     "IQ3_S", "IQ2_S",
    "IQ4_XS",  "I8",           "I16",     "I32",          "I64",        "F64",   "IQ1_M",
    "BF16",    [34] = "TQ1_0", "TQ2_0",   [39] = "MXFP4", "NVFP4",      "Q1_0",  "Q2_0",
};

/* After the first failure, reads return zeros. */
typedef struct {
    mapped_file file;
    size_t position;
    size_t value_count;
    bool with_vocabulary;
    bytes text; /* the last string read */
    bool failed, is_truncated;
    error_msg *err;
} reader;

static void set_error(reader *r, const char *cause) {
    if (!r->failed) error_format(r->err, "%s; download it again", cause);
    r->failed = true;
}

static const uint8_t *read_bytes(reader *r, uint64_t n) {
    if (n > r->file.n - r->position && !r->failed) {
        r->is_truncated = true;
        set_error(r, "is truncated, inside its header");
    }
    if (r->failed) return nullptr;
    r->position += n;
    return r->file.data + r->position - n;
}

static uint64_t read_uint(reader *r, size_t byte_count) {
    uint64_t value = 0;
    const uint8_t *data = read_bytes(r, byte_count);
    if (data) memcpy(&value, data, byte_count);
    return value;
}

static const char *read_string(reader *r) {
    uint64_t n = read_uint(r, 8);
    const uint8_t *data = read_bytes(r, n);
    bytes_truncate(&r->text, 0);
    if (data) bytes_append(&r->text, data, n);
    return bytes_text(&r->text);
}

static cJSON *read_scalar(reader *r, uint64_t type) {
    if (type == VALUE_STRING) return cJSON_CreateString(read_string(r));
    if (type >= VALUE_TYPE_COUNT || type == VALUE_ARRAY) {
        set_error(r, "its header has a value of unknown type");
        return cJSON_CreateNull();
    }
    union {
        uint64_t u64;
        int8_t i8;
        int16_t i16;
        int32_t i32;
        int64_t i64;
        float f32;
        double f64;
    } value = {read_uint(r, value_bytes[type])};
    switch (type) {
    case VALUE_BOOL: return cJSON_CreateBool(value.u64 != 0);
    case VALUE_I8: return cJSON_CreateNumber(value.i8);
    case VALUE_I16: return cJSON_CreateNumber(value.i16);
    case VALUE_I32: return cJSON_CreateNumber(value.i32);
    case VALUE_I64: return cJSON_CreateNumber((double)value.i64);
    case VALUE_F32: return isnan(value.f32) ? cJSON_CreateNull() : cJSON_CreateNumber(value.f32);
    case VALUE_F64: return isnan(value.f64) ? cJSON_CreateNull() : cJSON_CreateNumber(value.f64);
    default: return cJSON_CreateNumber((double)value.u64);
    }
}

static void skip_array(reader *r, uint64_t type, uint64_t n) {
    if (type != VALUE_STRING) read_bytes(r, n * value_bytes[type]);
    for (uint64_t i = 0; type == VALUE_STRING && i < n && !r->failed; i++)
        read_bytes(r, read_uint(r, 8));
}

static cJSON *read_value(reader *r, const char *key) {
    uint64_t type = read_uint(r, 4);
    if (type != VALUE_ARRAY) return read_scalar(r, type);
    type = read_uint(r, 4);
    uint64_t n = read_uint(r, 8);
    if (n > MAX_VALUES - r->value_count)
        set_error(r, "its header has over 4,194,304 values");
    else
        r->value_count += n;
    if (!r->with_vocabulary && strncmp(key, "tokenizer.", 10) == 0 && type < VALUE_TYPE_COUNT &&
        type != VALUE_ARRAY) {
        skip_array(r, type, n);
        return cJSON_CreateNumber((double)n);
    }
    cJSON *array = cJSON_CreateArray();
    for (uint64_t i = 0; i < n && !r->failed; i++)
        cJSON_AddItemToArray(array, read_scalar(r, type));
    return array;
}

/* byte_count holds the tensor's offset until resolve_tensor_data. */
static stored_tensor read_tensor(reader *r) {
    stored_tensor tensor = {.name = mem_strdup(read_string(r)), .path = r->file.path};
    uint64_t dim_count = read_uint(r, 4);
    if (dim_count > MAX_DIMS)
        set_error(r, "its header has a tensor of over 4 dimensions");
    else
        tensor.dim_count = (int32_t)dim_count;
    for (int32_t i = tensor.dim_count - 1; i >= 0; i--) {
        uint64_t size = read_uint(r, 8);
        if (size > INT32_MAX)
            set_error(r, "its header has a tensor of impossible size");
        else
            tensor.shape[i] = (int64_t)size;
    }
    if (tensor_get_row_count(&tensor) < 0)
        set_error(r, "its header has a tensor of impossible size");

    uint32_t id = (uint32_t)read_uint(r, 4);
    const char *name = id < COUNT_OF(type_names) ? type_names[id] : nullptr;
    if (name)
        snprintf(tensor.type_name, sizeof tensor.type_name, "%s", name);
    else
        snprintf(tensor.type_name, sizeof tensor.type_name, "#%u", id);
    for (weight_type type = 0; type < WEIGHT_TYPE_COUNT; type++) {
        if (strcmp(weight_get_type_name(type), tensor.type_name) != 0) continue;
        tensor.is_weight = true;
        tensor.type = type;
    }
    tensor.byte_count = read_uint(r, 8);
    return tensor;
}

static bool resolve_tensor_data(stored_tensor *tensor, mapped_file body, error_msg *err) {
    size_t offset = tensor->byte_count, byte_count = 0;
    if (tensor->is_weight) {
        int32_t column_count = (int32_t)tensor_get_column_count(tensor);
        if (column_count % weight_get_block_cols(tensor->type))
            return error_set(err, "the rows of %s are not whole %s blocks; download it again",
                             tensor->name, tensor->type_name);
        byte_count =
            weight_get_bytes(tensor->type, column_count) * (size_t)tensor_get_row_count(tensor);
    }
    if (offset > body.n || byte_count > body.n - offset)
        return error_set(err, "is truncated, inside or before %s; download it again", tensor->name);
    tensor->data = body.data + offset;
    tensor->byte_count = byte_count;
    return true;
}

static bool read_header(reader *r, cJSON *metadata, tensor_table *table) {
    const uint8_t *magic = read_bytes(r, 4);
    if (!magic || memcmp(magic, MAGIC, 4) != 0)
        return error_set(r->err, "is not a GGUF file; download it again");
    uint32_t version = (uint32_t)read_uint(r, 4);
    if (!r->failed && version != 2 && version != 3)
        return error_set(r->err, "is GGUF version %u; gallop reads 2 and 3, little-endian",
                         version);
    uint64_t tensor_count = read_uint(r, 8), key_count = read_uint(r, 8);
    if (tensor_count > MAX_TENSORS || key_count > MAX_KEYS)
        set_error(r, "its header has over 65,536 tensors or 4,096 keys");
    for (uint64_t i = 0; i < key_count && !r->failed; i++) {
        char *key = mem_strdup(read_string(r));
        cJSON_AddItemToObject(metadata, key, read_value(r, key));
        free(key);
    }
    for (uint64_t i = 0; i < tensor_count && !r->failed; i++)
        vec_push(&table->tensors, read_tensor(r));
    return !r->failed;
}

/* Call after read_header, which added the tensors from index `first`. */
static bool locate_tensors(const reader *r, const cJSON *metadata, tensor_table *table,
                           size_t first) {
    int32_t alignment = 32;
    if (!json_read_int(metadata, "general.alignment", 1, 1 << 30, &alignment, r->err)) return false;
    size_t start = MIN(ROUND_UP(r->position, (size_t)alignment), r->file.n);
    mapped_file body = {r->file.path, r->file.data + start, r->file.n - start};
    for (size_t i = first; i < table->tensors.n; i++)
        if (!resolve_tensor_data(&table->tensors.items[i], body, r->err)) return false;
    mapped_file_release_pages(&r->file, 0, start);
    return tensor_table_check_layout(table, first, body, (size_t)alignment, r->err);
}

bool gguf_is_header_truncated(const void *data, size_t byte_count) {
    reader r = {.file = {"", data, byte_count}, .err = &(error_msg){}};
    tensor_table table = {};
    cJSON *metadata = cJSON_CreateObject();
    read_header(&r, metadata, &table);
    cJSON_Delete(metadata);
    tensor_table_free(&table);
    bytes_free(&r.text);
    return r.is_truncated;
}

static cJSON *read_file(const char *path, bool with_vocabulary, tensor_table *table,
                        error_msg *err) {
    reader r = {.with_vocabulary = with_vocabulary, .err = err};
    if (!tensor_table_map_file(table, path, &r.file, err)) return nullptr;
    cJSON *metadata = cJSON_CreateObject();
    size_t first = table->tensors.n;
    bool ok = (read_header(&r, metadata, table) && locate_tensors(&r, metadata, table, first)) ||
              error_prefix(err, "%s", path);
    bytes_free(&r.text);
    if (ok) return metadata;
    cJSON_Delete(metadata);
    return nullptr;
}

static cJSON *read_part(const char *any_path, int32_t part, bool with_vocabulary,
                        tensor_table *table, error_msg *err) {
    char *path = gguf_name_format_part(any_path, part);
    bool ok = file_exists(path) || error_set(err, "%s: this part is missing; download it", path);
    cJSON *metadata = ok ? read_file(path, with_vocabulary, table, err) : nullptr;
    free(path);
    return metadata;
}

cJSON *gguf_read(const char *path, bool with_vocabulary, tensor_table *table, error_msg *err) {
    int32_t named_count = gguf_name_parse(path).part_count, part_count = 0;
    cJSON *metadata = named_count ? read_part(path, 1, with_vocabulary, table, err)
                                  : read_file(path, with_vocabulary, table, err);
    bool ok = metadata && (json_read_int(metadata, "split.count", 0, 99999, &part_count, err) ||
                           error_prefix(err, "%s", path));
    if (ok && part_count > 1 && part_count != named_count)
        ok = error_set(err, "%s: is one of %d parts; name them NAME-00001-of-%05d.gguf and so on",
                       path, part_count, part_count);
    for (int32_t part = 2; ok && part <= part_count; part++) {
        cJSON *part_metadata = read_part(path, part, false, table, err);
        ok = part_metadata != nullptr;
        cJSON_Delete(part_metadata);
    }
    if (ok) return metadata;
    cJSON_Delete(metadata);
    return nullptr;
}

bool gguf_is_file(const char *path) {
    if (file_is_directory(path)) return false;
    if (gguf_name_parse(path).stem_length) return true;
    tensor_table probe = {};
    mapped_file file;
    bool is_gguf = tensor_table_map_file(&probe, path, &file, &(error_msg){}) && file.n >= 4 &&
                   memcmp(file.data, MAGIC, 4) == 0;
    tensor_table_free(&probe);
    return is_gguf;
}
