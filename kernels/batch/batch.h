/* batch.h: the input and the result of one step.
 *
 * Prefill, decode and tree verification are one operation on a ragged batch of rows. A batch is a
 * header followed by flat arrays, with no pointers, so its byte_count bytes can be copied unchanged
 * to a device or another process. builder.h builds one.
 *
 * KV addressing: a sequence's key i is in slot page_table[i / page_size] * page_size + i %
 * page_size. Its context_length committed keys come first, then this step's rows in row order. In a
 * draft tree, a row's KV index (context_length + row) therefore differs from its position
 * (context_length + depth). */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "kernels/portable.h"

constexpr int BATCH_MAX_TREE_ROWS =
    64; /* including the root, so that an ancestor mask fits 64 bits */
constexpr int BATCH_MAX_TREE_DEPTH = 16;   /* excluding the root */
constexpr int BATCH_MAX_TOP_LOGPROBS = 20; /* per token */
constexpr int BATCH_DRAFT_CANDIDATES = 16; /* top-k draft tokens per position */

typedef enum {
    PASS_TARGET, /* the target model's rows */
    PASS_DRAFT,  /* one block of draft rows per sequence that requests a proposal */
} batch_pass;

typedef enum {
    SEQ_DECODE,  /* A draft tree to verify, whose root is the last output token. Plain decode has
                    only the root. */
    SEQ_PREFILL, /* A prefill chunk of any length. */
    SEQ_DRAFT_BLOCK, /* The draft model's input: an anchor token, then placeholder tokens. */
} batch_sequence_kind;

typedef struct {
    uint64_t ancestors; /* SEQ_DECODE: bit i is set if row i of the sequence is this row or an
                           ancestor */
    int32_t token;
    int32_t position;      /* the token's index in its sequence, for the causal mask and sampling */
    int32_t rope_position; /* the position that RoPE encodes */
    uint16_t seq;          /* index into the pass's sequences */
    int16_t parent;        /* SEQ_DECODE: row of the sequence; -1 for the root and in other kinds */
    int32_t slot;          /* the KV slot that this row writes */
    int32_t draft_kv_slot; /* PASS_TARGET, after verify_tree: its final slot, or -1 if rejected */
} batch_row;

/* A target sequence's recurrent state, in a hybrid model. A slot holds the state after a prefill
 * chunk or a tree's root, and the inputs needed to replay that tree's other rows. A slot that one
 * sequence of a batch writes is not accessed by any other. */
typedef struct {
    uint64_t
        accepted_row_mask; /* the accepted rows of the slot's previous tree, excluding the root */
    int32_t slot;
    int32_t source_slot; /* the initial state: `slot` (required for a replay), a checkpoint's slot,
                            or -1 for zeros */
    /* The slot for a state checkpoint, or -1. It receives the state after save_after_count
     * timesteps, counting the replayed rows and then the chunk's rows or the root. */
    int32_t save_slot, save_after_count;
} batch_state;

typedef struct {
    int32_t kind; /* batch_sequence_kind */
    int32_t first_row, row_count;
    int32_t context_length;
    int32_t
        first_page; /* start of its page table in batch_get_page_tables(); both passes share it */
    /* PASS_TARGET only. A tree has one output per row, in row order. */
    int32_t first_output, output_count;
    int32_t draft; /* index of its block in PASS_DRAFT and batch_get_drafts(), or -1 */
    batch_state state;
} batch_sequence;

/* One target sequence's sampling parameters; sampling.h defines their meaning. */
typedef struct {
    uint64_t seed;
    float temperature; /* 0 is greedy */
    float top_p, min_p;
    int32_t top_k; /* 0 is off */
    float frequency_penalty, presence_penalty, repetition_penalty;
    int32_t top_logprob_count; /* -1 if not even the sampled token's logprob is requested */
    int32_t first_bias_entry, bias_entry_count;
} sampling_params;

/* The penalty inputs, bias and ban for one token of a sequence. A sequence's entries are sorted by
 * token, without duplicates. */
typedef struct {
    int32_t token;
    int32_t emitted_count; /* occurrences in the output so far, including the root row */
    int32_t in_prompt;
    int32_t min_position; /* the token is banned at earlier positions (min_tokens) */
    float bias;
} logit_bias_entry;

/* A target row whose logits are requested. */
typedef struct {
    int32_t row;
    int32_t logprob_token; /* if >= 0, return this token's logprob instead of sampling (prompt
                             logprobs) */
    int32_t mask; /* if >= 0, the offset in batch_get_masks() of a bitmask of the allowed tokens */
} batch_output;

/* The draft tree requested from one draft block. */
typedef struct {
    int32_t seq;        /* in PASS_TARGET */
    int32_t node_count; /* at most BATCH_MAX_TREE_ROWS - 1 */
    int32_t is_chain;
    float noise_weight; /* weight of the target's Gumbel noise in the candidates' ranking */
} batch_draft;

/* Copies one slot of the target's KV cache, in every layer. The copies run in order, before the
 * step's rows. Those of one sequence are adjacent, and different sequences never access the same
 * slot. */
typedef struct {
    int32_t source_slot, destination_slot;
} kv_copy;

typedef struct {
    int32_t row_count, sequence_count;
    int32_t rows_offset, sequences_offset; /* in bytes from the header, as is every *_offset */
} batch_pass_layout;

typedef struct {
    int32_t byte_count;
    int32_t page_size;
    batch_pass_layout passes[2];
    int32_t tree_row_count, tree_sequence_count; /* in PASS_TARGET, trees precede prefill chunks */
    int32_t max_kv_length;                       /* upper bound over the rows of both passes */
    int32_t output_count, kv_copy_count;
    int32_t sampling_params_offset, bias_entries_offset, outputs_offset, masks_offset,
        drafts_offset, kv_copies_offset, page_tables_offset;
} batch_header;

/* Like strchr, these return a non-const pointer; only tree_verify writes through one. */
#define BATCH_ARRAY(type, name, offset)                                                            \
    HOST_DEVICE type *name(const batch_header *batch) {                                            \
        return (type *)((char *)batch + batch->offset);                                            \
    }
BATCH_ARRAY(sampling_params, batch_get_sampling_params,
            sampling_params_offset) /* one for each target sequence */
BATCH_ARRAY(logit_bias_entry, batch_get_bias_entries, bias_entries_offset)
BATCH_ARRAY(batch_output, batch_get_outputs, outputs_offset)
BATCH_ARRAY(uint32_t, batch_get_masks, masks_offset)
BATCH_ARRAY(batch_draft, batch_get_drafts, drafts_offset)
BATCH_ARRAY(kv_copy, batch_get_kv_copies, kv_copies_offset)
BATCH_ARRAY(int32_t, batch_get_page_tables, page_tables_offset)
#undef BATCH_ARRAY

HOST_DEVICE batch_row *batch_get_rows(const batch_header *batch, batch_pass pass) {
    return (batch_row *)((char *)batch + batch->passes[pass].rows_offset);
}

HOST_DEVICE batch_sequence *batch_get_sequences(const batch_header *batch, batch_pass pass) {
    return (batch_sequence *)((char *)batch + batch->passes[pass].sequences_offset);
}

HOST_DEVICE int32_t batch_get_draft_count(const batch_header *batch) {
    return batch->passes[PASS_DRAFT].sequence_count;
}

HOST_DEVICE int32_t batch_get_slot(const batch_header *batch, const batch_sequence *seq,
                                   int32_t key) {
    int32_t page = batch_get_page_tables(batch)[seq->first_page + key / batch->page_size];
    return page * batch->page_size + key % batch->page_size;
}

typedef struct {
    int32_t token;
    float logprob;
} token_logprob;

/* The result for one batch_output. Logprobs are the model's raw ones, before any sampling parameter
 * applies. */
typedef struct {
    /* The token is -1 if a logit is NaN or +inf, or no token is allowed. The logprob is
     * unspecified if top_logprob_count is -1. */
    token_logprob chosen;
    token_logprob top[BATCH_MAX_TOP_LOGPROBS]; /* top_logprob_count entries, in descending order,
                                                  lower id first on a tie */
} sample_output;

typedef struct {
    int32_t token;
    int32_t parent; /* row of the tree: 0 is the root, node i is row i + 1 */
    float logprob;  /* log of the draft's probability for the path from the root to this node */
} draft_proposal_node;

/* The result for one batch_draft. Nodes are in descending probability, so every prefix of them is a
 * tree. */
typedef struct {
    int32_t node_count;
    draft_proposal_node nodes[BATCH_MAX_TREE_ROWS - 1];
    token_logprob candidates[BATCH_MAX_TREE_DEPTH]
                            [BATCH_DRAFT_CANDIDATES]; /* by depth - 1; ordered as `top` */
} proposal;

/* The caller provides the arrays, with capacity for the batch's outputs and drafts. */
typedef struct {
    sample_output *outputs;
    proposal *proposals;
    double verify_s, draft_s; /* device time before and after verify_tree */
} step_result;
