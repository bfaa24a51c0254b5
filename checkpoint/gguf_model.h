/* gguf_model.h: presents a GGUF model as transformers would have saved it. */
#pragma once
#include "base/json.h"
#include "checkpoint/tensor_table.h"

/* Renames the table's tensors to their transformers names, and returns the matching config, which
 * the caller frees. An unknown architecture, or a key whose value gallop does not implement, is an
 * error; an unknown key or tensor keeps its name. Qwen3.5's tensors keep GGUF's conventions: norm
 * weights plus 1, -exp(A_log), and reordered value heads. */
cJSON *gguf_model_translate(const cJSON *metadata, tensor_table *table, error_msg *err);
