/* gguf.h: reads the headers of GGUF files, versions 2 and 3. Every error names the file. */
#pragma once
#include "base/json.h"
#include "checkpoint/tensor_table.h"

/* Whether the file has the GGUF magic number or the .gguf extension. */
bool gguf_is_file(const char *path);
/* Whether this prefix of a file is valid so far but ends inside the header. */
bool gguf_is_header_truncated(const void *data, size_t byte_count);
/* Adds the tensors of the file, or of all parts if it is split, under their GGUF names. Returns the
 * metadata as one flat object, which the caller frees. The tokenizer's arrays take tens of
 * megabytes, so unless `with_vocabulary` each is replaced with its length. */
cJSON *gguf_read(const char *path, bool with_vocabulary, tensor_table *table, error_msg *err);
