/* The input is a GGUF file. */
#include "checkpoint/gguf.h"
#include "checkpoint/gguf_model.h"
#include "models/model_source.h"
#include "tests/fuzz/checkpoint_fuzzing.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t n) {
    const char *path = fuzz_write_file("model.gguf", data, n);
    error_msg err;
    tensor_table table = {};
    cJSON *metadata = gguf_read(path, true, &table, &err);
    cJSON *config = metadata ? gguf_model_translate(metadata, &table, &err) : nullptr;
    if (config) {
        model_source source;
        model_source_open(&source, path, nullptr, CHECKPOINT_WEIGHTS, &err);
        if (!source.files) abort();
        for (size_t i = 0; i < MIN(table.tensors.n, 64); i++) {
            const stored_tensor *tensor = &table.tensors.items[i];
            fuzz_read_tensor(source.files, tensor->name, tensor_get_row_count(tensor),
                             tensor_get_column_count(tensor));
        }
        checkpoint_check_unused_tensors(source.files, &err);
        model_config target = {.layer_count = 4, .hidden_size = 128, .vocab_size = 2};
        draft_configure(source.files, &target, &source.draft, &err);
        model_source_close(&source);
    }
    cJSON_Delete(config);
    cJSON_Delete(metadata);
    tensor_table_free(&table);
    return 0;
}
