/* safetensors.h: reads the headers of safetensors files. Every error names the file. */
#pragma once
#include "base/json.h"
#include "checkpoint/tensor_table.h"

#define SAFETENSORS_FILE "model.safetensors"
#define SAFETENSORS_INDEX "model.safetensors.index.json"

typedef VEC(const char *) shard_names;

/* Adds the tensors of SAFETENSORS_FILE or, if that is absent, of the shards in SAFETENSORS_INDEX.
 */
bool safetensors_read_directory(const char *directory, tensor_table *table, error_msg *err);
bool safetensors_read_file(const char *path, tensor_table *table, error_msg *err);
/* Lists the distinct file names in `index`, borrowed from it. Fails if one is outside its
 * directory. */
bool safetensors_list_shards(const cJSON *index, shard_names *out, error_msg *err);
