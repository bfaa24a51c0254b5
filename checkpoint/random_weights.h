/* random_weights.h: synthetic tensors, for benchmarking a model from its config alone. */
#pragma once
#include "base/bytes.h"
#include "kernels/quantization/weights.h"

/* Points w, whose type, shape and scale groups are set, at values in *storage that depend only on
 * `name`. Norm weights are near 1; other rows have about unit length. AWQ and GPTQ become INT4,
 * which has their layout. */
void random_weights_fill(const char *name, weight_view *w, bytes *storage);
