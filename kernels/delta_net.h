/* delta_net.h: the memory layout and evaluation order of a gated delta net, shared by the CPU and
 * CUDA backends.
 *
 * A recurrent state cannot be rolled back, so after a draft tree the slot holds the state after the
 * root, and the inputs of the other rows. The next step replays the accepted ones. A sequence's
 * timesteps are those replayed rows followed by its own rows; timesteps -3 to -1 are the
 * convolution's history. Prefill, replay and tree branches all apply the same recurrence one
 * timestep at a time, so they give the same bits. */
#pragma once
#include <math.h>

#include "kernels/backend.h"

constexpr int DELTA_CONV_HISTORY = DELTA_CONV_WIDTH - 1;
constexpr int DELTA_HEAD_FLOATS = DELTA_HEAD_DIM * DELTA_HEAD_DIM;

/* An input row consists of heads of DELTA_HEAD_DIM floats: the q heads, the k heads, the v heads,
 * one head with every value head's `a`, and one with `b`. An activated row (after convolution, SiLU
 * and L2 normalization) has the same shape, with the decays and betas in the last two heads. A slot
 * holds each value head's state S, the convolution history, and the input rows of the last tree. */
typedef struct {
    const batch_header *p;
    int32_t key_head_count, value_head_count;
    float *slots; /* of one layer */
    size_t slot_floats;
    float *inputs;
    float *activated; /* max_rows, then BATCH_MAX_TREE_DEPTH for each sequence's replayed rows */
    size_t stride;    /* of `inputs` and `activated`, in floats */
    int32_t max_rows;
} delta_net_memory;

HOST_DEVICE int32_t delta_get_conv_head_count(int32_t key_head_count, int32_t value_head_count) {
    return 2 * key_head_count + value_head_count;
}

HOST_DEVICE int32_t delta_get_row_floats(int32_t key_head_count, int32_t value_head_count) {
    return value_head_count
               ? (delta_get_conv_head_count(key_head_count, value_head_count) + 2) * DELTA_HEAD_DIM
               : 0;
}

HOST_DEVICE size_t delta_get_slot_floats(const backend_limits *limits) {
    size_t row_floats =
        (size_t)delta_get_row_floats(limits->delta_key_heads, limits->delta_value_heads);
    return (size_t)limits->delta_value_heads * DELTA_HEAD_FLOATS +
           (size_t)(DELTA_CONV_HISTORY + limits->state_tree_rows - 1) * row_floats;
}

HOST_DEVICE size_t delta_get_slot_bytes(const backend_limits *limits) {
    return delta_get_slot_floats(limits) * sizeof(float);
}

/* For backends whose backend_recurrent_state is the address of [layer][slot] floats. */
HOST_DEVICE delta_net_memory delta_make_memory(const backend_limits *limits, const batch_header *p,
                                               const delta_net_op *op, float *inputs,
                                               float *activated, size_t stride) {
    size_t slot_floats = delta_get_slot_floats(limits);
    float *slots =
        (float *)op->states + (size_t)op->state_layer * (size_t)limits->state_count * slot_floats;
    delta_net_memory memory = {p,
                               limits->delta_key_heads,
                               limits->delta_value_heads,
                               slots,
                               slot_floats,
                               inputs,
                               activated,
                               stride,
                               limits->max_rows};
    return memory;
}

HOST_DEVICE size_t delta_get_activated_row_count(const backend_limits *limits) {
    return (size_t)limits->max_rows + (size_t)limits->max_sequences * BATCH_MAX_TREE_DEPTH;
}

/* Offset in a row of `a` or the decays; `b` or the betas follow one head later. */
HOST_DEVICE int32_t delta_get_gates_offset(const delta_net_memory *memory) {
    return delta_get_conv_head_count(memory->key_head_count, memory->value_head_count) *
           DELTA_HEAD_DIM;
}

HOST_DEVICE float *delta_get_state(const delta_net_memory *memory, int32_t slot, int32_t head) {
    /* NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): slots is never nullptr here. */
    return memory->slots + (size_t)slot * memory->slot_floats + (size_t)head * DELTA_HEAD_FLOATS;
}

/* Rows -3 to -1 are the convolution history, and row i - 1 is row i of the last tree. */
HOST_DEVICE float *delta_get_saved_input(const delta_net_memory *memory, int32_t slot,
                                         int32_t row) {
    size_t row_floats =
        (size_t)delta_get_row_floats(memory->key_head_count, memory->value_head_count);
    return delta_get_state(memory, slot, memory->value_head_count) +
           (size_t)(DELTA_CONV_HISTORY + row) * row_floats;
}

HOST_DEVICE int32_t delta_count_bits(uint64_t bits) {
#ifdef __CUDA_ARCH__
    return __popcll(bits);
#else
    return __builtin_popcountll(bits);
#endif
}

HOST_DEVICE int32_t delta_find_lowest_bit(uint64_t bits) {
    return delta_count_bits(~bits & (bits - 1));
}

HOST_DEVICE int32_t delta_get_replayed_count(const batch_sequence *seq) {
    return delta_count_bits(seq->state.accepted_row_mask);
}

/* The number of timesteps by which this step advances the slot's state. */
HOST_DEVICE int32_t delta_get_committed_count(const batch_sequence *seq) {
    return delta_get_replayed_count(seq) + (seq->kind == SEQ_DECODE ? 1 : seq->row_count);
}

HOST_DEVICE int32_t delta_get_previous_timestep(const delta_net_memory *memory,
                                                const batch_sequence *seq, int32_t timestep) {
    int32_t row = timestep - delta_get_replayed_count(seq);
    if (row <= 0 || seq->kind != SEQ_DECODE) return timestep - 1;
    return timestep - row + batch_get_rows(memory->p, PASS_TARGET)[seq->first_row + row].parent;
}

/* nullptr for the zeros before a sequence's start. */
HOST_DEVICE const float *delta_get_input(const delta_net_memory *memory, const batch_sequence *seq,
                                         int32_t timestep) {
    if (timestep < 0)
        return seq->state.source_slot < 0
                   ? nullptr
                   : delta_get_saved_input(memory, seq->state.source_slot, timestep);
    int32_t row = timestep - delta_get_replayed_count(seq);
    if (row >= 0) return memory->inputs + (size_t)(seq->first_row + row) * memory->stride;
    uint64_t remaining = seq->state.accepted_row_mask;
    for (; timestep > 0; timestep--) remaining &= remaining - 1;
    return delta_get_saved_input(memory, seq->state.slot, delta_find_lowest_bit(remaining) - 1);
}

HOST_DEVICE float *delta_get_activated(const delta_net_memory *memory, const batch_sequence *seq,
                                       int32_t timestep) {
    int32_t row = timestep - delta_get_replayed_count(seq),
            index = (int32_t)(seq - batch_get_sequences(memory->p, PASS_TARGET));
    row = row >= 0 ? seq->first_row + row
                   : memory->max_rows + index * BATCH_MAX_TREE_DEPTH + timestep;
    return memory->activated + (size_t)row * memory->stride;
}

/* Offset in a row of a value head's q; its k follows key_head_count heads later. */
HOST_DEVICE int32_t delta_get_query_offset(const delta_net_memory *memory, int32_t head,
                                           bool tiles_key_heads) {
    int32_t key_head = tiles_key_heads ? head % memory->key_head_count
                                       : head * memory->key_head_count / memory->value_head_count;
    return key_head * DELTA_HEAD_DIM;
}

/* Computes one value head's decay and beta from `a` and `b`. A decay small enough to produce
 * subnormals is flushed to 0. */
HOST_DEVICE void delta_activate_gates(const float *input, float rate, float bias,
                                      float *activated) {
    float a = input[0] + bias, exponent = rate * (a > 20 ? a : log1pf(expf(a)));
    activated[0] = exponent < -40 ? 0 : expf(exponent);
    activated[DELTA_HEAD_DIM] = 1 / (1 + expf(-input[DELTA_HEAD_DIM]));
}

/* Returns the mask of rows on the path from the root (exclusive) to the last row not in *visited,
 * and adds them to *visited; 0 if all are visited. Evaluating each such path from the root's state
 * covers every row. */
HOST_DEVICE uint64_t delta_find_next_branch(const batch_header *p, const batch_sequence *seq,
                                            uint64_t *visited) {
    for (int32_t row = seq->kind == SEQ_DECODE ? seq->row_count - 1 : 0; row > 0; row--) {
        if (*visited >> row & 1) continue;
        uint64_t path = batch_get_rows(p, PASS_TARGET)[seq->first_row + row].ancestors & ~1ULL;
        *visited |= path;
        return path;
    }
    return 0;
}
