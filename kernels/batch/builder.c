#include "kernels/batch/builder.h"

#include <assert.h>

void batch_builder_begin(batch_builder *builder, int32_t page_size) {
    builder->header = (batch_header){.page_size = page_size};
    for (int pass = 0; pass < 2; pass++) builder->rows[pass].n = builder->seqs[pass].n = 0;
    builder->samplers.n = builder->bias_entries.n = builder->outputs.n = builder->masks.n = 0;
    builder->drafts.n = builder->kv_copies.n = builder->pages.n = 0;
}

void batch_builder_add_kv_copy(batch_builder *builder, kv_copy copy) {
    vec_push(&builder->kv_copies, copy);
}

static int32_t get_slot(const batch_builder *builder, const batch_sequence *seq, int32_t key) {
    int32_t page_size = builder->header.page_size;
    size_t page = (size_t)seq->first_page + (size_t)(key / page_size);
    assert(page < builder->pages.n);
    return builder->pages.items[page] * page_size + key % page_size;
}

static void push_sequence(batch_builder *builder, batch_pass pass, const batch_sequence *seq) {
    assert(builder->seqs[pass].n < UINT16_MAX);
    vec_push(&builder->seqs[pass], *seq);
    builder->header.max_kv_length =
        MAX(builder->header.max_kv_length, seq->context_length + seq->row_count);
}

void batch_builder_add_sequence(batch_builder *builder, const batch_sequence_input *input) {
    batch_sequence seq = {.kind = input->kind,
                          .first_row = (int32_t)builder->rows[PASS_TARGET].n,
                          .row_count = input->row_count,
                          .context_length = input->context_length,
                          .first_page = (int32_t)builder->pages.n,
                          .first_output = (int32_t)builder->outputs.n,
                          .draft = -1,
                          .state = input->state};
    vec_append(&builder->pages, input->pages, input->page_count);
    bool is_tree = input->kind == SEQ_DECODE;
    if (is_tree) {
        assert(builder->header.tree_row_count == seq.first_row &&
               seq.row_count <= BATCH_MAX_TREE_ROWS);
        builder->header.tree_row_count += seq.row_count;
        builder->header.tree_sequence_count++;
    }
    for (int32_t i = 0; i < seq.row_count; i++) {
        int32_t parent_row = i && input->parents ? input->parents[i] : i - 1;
        batch_row row = {.ancestors = is_tree ? 1ULL << i : 0,
                         .token = input->tokens[i],
                         .position = seq.context_length,
                         .seq = (uint16_t)builder->seqs[PASS_TARGET].n,
                         .parent = (int16_t)(is_tree ? parent_row : -1),
                         .slot = get_slot(builder, &seq, seq.context_length + i)};
        row.draft_kv_slot = row.slot;
        if (i) {
            assert(parent_row >= 0 && parent_row < i);
            const batch_row *parent = &builder->rows[PASS_TARGET].items[seq.first_row + parent_row];
            row.position = parent->position + 1;
            row.ancestors |= parent->ancestors;
        }
        row.rope_position = row.position + input->rope_offset;
        assert(!is_tree || row.position - seq.context_length <= BATCH_MAX_TREE_DEPTH);
        vec_push(&builder->rows[PASS_TARGET], row);
    }
    push_sequence(builder, PASS_TARGET, &seq);
    sampling_params sampler = input->sampler;
    sampler.first_bias_entry = (int32_t)builder->bias_entries.n;
    vec_push(&builder->samplers, sampler);
    vec_append(&builder->bias_entries, input->bias_entries, sampler.bias_entry_count);
}

static batch_sequence *get_last_sequence(batch_builder *builder) {
    return &builder->seqs[PASS_TARGET].items[builder->seqs[PASS_TARGET].n - 1];
}

void batch_builder_add_output(batch_builder *builder, int32_t row, int32_t logprob_token,
                              const uint32_t *mask, int32_t mask_word_count) {
    batch_sequence *seq = get_last_sequence(builder);
    vec_push(&builder->outputs, (batch_output){.row = seq->first_row + row,
                                               .logprob_token = logprob_token,
                                               .mask = mask ? (int32_t)builder->masks.n : -1});
    if (mask) vec_append(&builder->masks, mask, mask_word_count);
    seq->output_count++;
}

void batch_builder_add_draft(batch_builder *builder, batch_draft draft, int32_t block_size,
                             int32_t mask_token) {
    batch_sequence *target = get_last_sequence(builder);
    target->draft = (int32_t)builder->drafts.n;
    draft.seq = (int32_t)builder->seqs[PASS_TARGET].n - 1;
    vec_push(&builder->drafts, draft);
    batch_sequence block = {.kind = SEQ_DRAFT_BLOCK,
                            .first_row = (int32_t)builder->rows[PASS_DRAFT].n,
                            .row_count = block_size,
                            .context_length = target->context_length + target->row_count,
                            .first_page = target->first_page,
                            .draft = -1};
    const batch_row *root = &builder->rows[PASS_TARGET].items[target->first_row];
    int32_t rope_start = block.context_length + root->rope_position - root->position;
    for (int32_t i = 0; i < block_size; i++) {
        vec_push(&builder->rows[PASS_DRAFT],
                 (batch_row){.token = mask_token,
                             .position = block.context_length + i,
                             .rope_position = rope_start + i,
                             .seq = (uint16_t)target->draft,
                             .parent = -1,
                             .slot = get_slot(builder, &block, block.context_length + i),
                             .draft_kv_slot = -1});
    }
    push_sequence(builder, PASS_DRAFT, &block);
}

/* Appends an array on an 8-byte boundary and returns its offset. */
static int32_t append_array(batch_builder *builder, const void *items, size_t byte_count) {
    size_t first = builder->packed.n, word_count = CEIL_DIV(byte_count, 8);
    vec_reserve(&builder->packed, first + word_count);
    if (word_count) {
        builder->packed.items[first + word_count - 1] = 0;
        memcpy(builder->packed.items + first, items, byte_count);
    }
    builder->packed.n += word_count;
    return (int32_t)(first * 8);
}
#define APPEND_ARRAY(array) append_array(builder, (array).items, (array).n * sizeof *(array).items)

const batch_header *batch_builder_end(batch_builder *builder) {
    batch_header *header = &builder->header;
    builder->packed.n = 0;
    append_array(builder, header, sizeof *header);
    for (int pass = 0; pass < 2; pass++) {
        header->passes[pass].row_count = (int32_t)builder->rows[pass].n;
        header->passes[pass].sequence_count = (int32_t)builder->seqs[pass].n;
        header->passes[pass].rows_offset = APPEND_ARRAY(builder->rows[pass]);
        header->passes[pass].sequences_offset = APPEND_ARRAY(builder->seqs[pass]);
    }
    header->output_count = (int32_t)builder->outputs.n;
    header->kv_copy_count = (int32_t)builder->kv_copies.n;
    header->sampling_params_offset = APPEND_ARRAY(builder->samplers);
    header->bias_entries_offset = APPEND_ARRAY(builder->bias_entries);
    header->outputs_offset = APPEND_ARRAY(builder->outputs);
    header->masks_offset = APPEND_ARRAY(builder->masks);
    header->drafts_offset = APPEND_ARRAY(builder->drafts);
    header->kv_copies_offset = APPEND_ARRAY(builder->kv_copies);
    header->page_tables_offset = APPEND_ARRAY(builder->pages);
    header->byte_count = (int32_t)(builder->packed.n * 8);
    return memcpy(builder->packed.items, header, sizeof *header);
}

void batch_builder_free(batch_builder *builder) {
    for (int pass = 0; pass < 2; pass++) {
        vec_free(&builder->rows[pass]);
        vec_free(&builder->seqs[pass]);
    }
    vec_free(&builder->samplers);
    vec_free(&builder->bias_entries);
    vec_free(&builder->outputs);
    vec_free(&builder->masks);
    vec_free(&builder->drafts);
    vec_free(&builder->kv_copies);
    vec_free(&builder->pages);
    vec_free(&builder->packed);
}
