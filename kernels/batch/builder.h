/* builder.h: builds a batch. A zero-initialized builder is valid. Not thread-safe. */
#pragma once

#include "base/mem.h"
#include "kernels/batch/batch.h"

typedef struct {
    batch_header header;
    VEC(batch_row) rows[2];
    VEC(batch_sequence) seqs[2];
    VEC(sampling_params) samplers;
    VEC(logit_bias_entry) bias_entries;
    VEC(batch_output) outputs;
    VEC(uint32_t) masks;
    VEC(batch_draft) drafts;
    VEC(kv_copy) kv_copies;
    int_vec pages;
    VEC(uint64_t) packed;
} batch_builder;

typedef struct {
    batch_sequence_kind kind; /* SEQ_DECODE or SEQ_PREFILL; all trees must be added first */
    int32_t context_length, row_count;
    const int32_t *tokens;
    const int32_t *parents; /* nullptr for a chain */
    const int32_t *pages;   /* page table; must cover the rows and any draft block after them */
    int32_t page_count;
    sampling_params sampler; /* the builder sets first_bias_entry */
    const logit_bias_entry *bias_entries;
    batch_state state;
    int32_t rope_offset; /* rope_position - position, for every row */
} batch_sequence_input;

void batch_builder_begin(batch_builder *builder, int32_t page_size);
void batch_builder_add_kv_copy(batch_builder *builder, kv_copy copy);
void batch_builder_add_sequence(batch_builder *builder, const batch_sequence_input *input);

/* These add to the last sequence. `row` counts from its first row; `mask` may be nullptr. */
void batch_builder_add_output(batch_builder *builder, int32_t row, int32_t logprob_token,
                              const uint32_t *mask, int32_t mask_word_count);
/* The block starts as mask tokens after the sequence's last row; tree_verify repositions it after
 * the accepted rows and sets the anchor token. The builder sets draft.seq. */
void batch_builder_add_draft(batch_builder *builder, batch_draft draft, int32_t block_size,
                             int32_t mask_token);

/* Valid until the builder is next used. */
const batch_header *batch_builder_end(batch_builder *builder);
void batch_builder_free(batch_builder *builder);
