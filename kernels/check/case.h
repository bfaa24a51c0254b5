/* case.h: one shape and a few batches, on which every operation is compared with the reference.
 * The self-check runs a few cases; the test suite runs many. */
#pragma once
#include "kernels/check/model.h"

constexpr int CHECK_MAX_SEQS = 8;
constexpr int CHECK_MAX_BATCHES = 4;

typedef struct {
    batch_sequence_kind kind;
    int32_t context_length, row_count;
} check_seq;

/* Pages, tokens, tree shapes and inputs are random. Each list ends at its first all-zero entry. */
typedef struct {
    check_seq seqs[CHECK_MAX_SEQS]; /* trees first */
    int32_t block_size;             /* of each sequence's draft block; at least 2 */
} check_batch;

typedef struct {
    check_shape shape;
    check_batch batches[CHECK_MAX_BATCHES]; /* run in order on one backend */
    int32_t sampling_case_count; /* additional random sets of sampling parameters per batch */
    uint64_t seed;
} check_case;
