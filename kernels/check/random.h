/* random.h: seeded numbers and weights. A state is a counter, which each draw advances. */
#pragma once
#include "kernels/quantization/weights.h"

int32_t check_random_below(uint64_t *state, int32_t n);
float check_random_unit(uint64_t *state); /* Mean 0, variance 1, within 3 of 0. */

typedef struct {
    weight_view view; /* misaligned and with gaps between rows, as a checkpoint's may be */
    uint8_t *memory;  /* for the caller to free */
} check_weights;

typedef float check_weight_fn(uint64_t *state, int32_t column, int32_t column_count);

/* `type` is BF16, F16 or F32. */
check_weights check_float_weights(uint64_t *state, weight_type type, int32_t row_count,
                                  int32_t column_count, check_weight_fn *weight);
/* Unit-gain weights. If the shape is invalid for a quantized `type`, they are Q5_0. */
check_weights check_unit_weights(uint64_t *state, weight_type type, int32_t row_count,
                                 int32_t column_count);
