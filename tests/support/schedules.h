/* schedules.h: a batch invariance test. Runs one token sequence through two whole layers under
 * different schedules, and compares every bit that the backend computed for it. */
#pragma once
#include "kernels/check/case.h"

enum { VARIANT_NO_HINTS = 1 << 16, VARIANT_WRONG_HINTS = 1 << 17 };

typedef struct {
    int32_t prompt_token_count,
        chunk_rows;    /* the first tokens run as a prompt, the rest as trees */
    int32_t tree_rows; /* per tree; the rows off the true path are random */
    bool has_other_sequences;
    int32_t page_size;
    backend_config config;
    uint32_t flags;
} schedule;

/* A model with capacity for four sequences of max_kv_length. */
check_model *schedules_create_model(const backend_platform *platform, const check_shape *shape,
                                    backend_config config, int32_t max_kv_length);
void assert_same_bits(const backend_platform *platform, const check_shape *shape,
                      int32_t token_count, const schedule *schedules, size_t n);
