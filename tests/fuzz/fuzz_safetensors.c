/* The input is config.json, a NUL, a header, a NUL and the tensor data. Any other input is parsed
 * as a complete safetensors file, and as a shard index. */
#include "checkpoint/safetensors.h"
#include "tests/fuzz/checkpoint_fuzzing.h"

static void read_tensor(checkpoint *c, const stored_tensor *tensor) {
    int64_t row_count = MIN(tensor_get_row_count(tensor), INT32_MAX),
            column_count = MIN(tensor_get_column_count(tensor), INT32_MAX);
    fuzz_read_tensor(c, tensor->name, row_count, column_count);
    fuzz_read_tensor(c, "m.weight", 8 * column_count, row_count); /* AWQ's packed shape */
    fuzz_read_tensor(c, "m.weight", column_count, 8 * row_count); /* GPTQ's packed shape */
    int32_t integers[64];
    checkpoint_read_integers(c, tensor->name, (int32_t)MIN(column_count, 64), integers,
                             &(error_msg){});
}

static const char *write_files(const uint8_t *data, size_t n) {
    const uint8_t *end = data + n, *header = memchr(data, 0, n);
    const uint8_t *body = header ? memchr(header + 1, 0, (size_t)(end - header - 1)) : nullptr;
    if (!body || *data != '{' || header - data < 2) {
        fuzz_write_file("config.json", "{}", 2);
        return fuzz_write_file(SAFETENSORS_FILE, data, n);
    }
    fuzz_write_file("config.json", data, (size_t)(header - data));
    uint64_t header_bytes = (uint64_t)(body - header - 1);
    bytes file = {};
    bytes_append(&file, &header_bytes, sizeof header_bytes);
    bytes_append(&file, header + 1, header_bytes);
    bytes_append(&file, body + 1, (size_t)(end - body - 1));
    const char *path = fuzz_write_file(SAFETENSORS_FILE, file.data, file.n);
    bytes_free(&file);
    return path;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t n) {
    error_msg err;
    cJSON *index = json_parse((const char *)data, n, &err);
    shard_names shards = {};
    safetensors_list_shards(index, &shards, &err);
    vec_free(&shards);
    cJSON_Delete(index);

    const char *path = write_files(data, n);
    checkpoint *c = checkpoint_open(path, CHECKPOINT_WEIGHTS, &err);
    tensor_table table = {};
    if (c && !safetensors_read_file(path, &table, &err)) abort();
    for (size_t i = 0; i < table.tensors.n; i++) read_tensor(c, &table.tensors.items[i]);
    if (c) checkpoint_check_unused_tensors(c, &err);
    tensor_table_free(&table);
    checkpoint_close(c);
    return 0;
}
