/* gated_attention.h: loads Qwen3.5's gated attention as standard attention plus an output gate.
 *
 * q_proj holds a query and a gate per head, and RoPE applies only to a head's first rotary_dim
 * dimensions. Permuting the dimensions of Q and K identically preserves their dot products, so the
 * rotary pairs are moved to the indices that full RoPE pairs, and the others get frequency 0. */
#pragma once
#include "models/config.h"
#include "models/weight_loader.h"

/* Sets q, k and their norms from under the loader's prefix, and returns the gate. */
const backend_matrix *gated_attention_load(weight_loader *loader, const model_config *c,
                                           qkv_op *op);
