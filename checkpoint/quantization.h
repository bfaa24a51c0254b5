/* quantization.h: weights whose scales are in other tensors of the same module. */
#pragma once
#include "checkpoint/quantization_config.h"
#include "checkpoint/tensor_table.h"

/* The tensor with the quantized values (codes) of the weight `name`; nullptr if it is not quantized
 * this way. */
stored_tensor *quantization_find_codes(const quantization_config *config, const tensor_table *table,
                                       const char *name);
/* Completes *w, whose shape is set, from `codes` and the module's scales and zero points, and
 * acquires those tensors. */
bool quantization_make_view(const quantization_config *config, tensor_table *table,
                            const char *name, stored_tensor *codes, weight_view *w, error_msg *err);
/* Sets the global scale of a GGUF NVFP4 matrix: its module's weight_scale_2, or else 1. */
bool quantization_read_gguf_scale(tensor_table *table, const stored_tensor *codes, weight_view *w,
                                  error_msg *err);
/* Whether the tensor only calibrates quantized activations or KV, and so is not needed. */
bool quantization_is_activation_scale(const char *name);
/* Converts the float view *w, which has no data, to the type and scale groups that `config` assigns
 * to `name`. */
weight_view quantization_make_synthetic_view(const quantization_config *config, const char *name,
                                             const weight_view *w);
