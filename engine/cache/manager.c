#include "engine/cache/manager.h"

/* The next turn of a chat repeats the prompt, except possibly for the generation prompt (the
 * assistant header) that the chat template appended. The prompt's checkpoint is therefore at least
 * this many tokens before its end. */
constexpr int GENERATION_PROMPT_TOKENS = 8;
/* A branch point gets a checkpoint if one would have saved at least this many tokens. */
constexpr int MIN_BRANCH_TOKENS = 32;

static void truncate_page_table(kv_cache_manager *manager, sequence *seq, int32_t page_count) {
    while ((int32_t)seq->page_table.n > page_count)
        kv_pool_release_page(manager->pool, seq->page_table.items[--seq->page_table.n]);
}

bool kv_cache_manager_allocate_pages(kv_cache_manager *manager, sequence *seq, int32_t token_count,
                                     int32_t reserved_page_count) {
    int32_t new_page_count = CEIL_DIV(token_count, manager->page_size) - (int32_t)seq->page_table.n;
    if (new_page_count > 0 &&
        new_page_count + reserved_page_count > kv_pool_get_free_count(manager->pool))
        return false;
    for (; new_page_count > 0; new_page_count--)
        vec_push(&seq->page_table, kv_pool_allocate_page(manager->pool));
    return true;
}

/* The match excludes the last token, whose logits are needed for sampling, and every token whose
 * logits are needed for prompt logprobs. In a hybrid model it ends at a state checkpoint. */
static void match_cached_prefix(kv_cache_manager *manager, sequence *seq) {
    int32_t max_match_length =
        (seq->prompt_logprob_index < seq->prompt_token_count ? seq->prompt_logprob_index
                                                             : (int32_t)seq->tokens.n) -
        1;
    int32_t match_length = 0;
    seq->prefix = seq->computed_token_count = 0;
    seq->recurrent = (sequence_recurrent_state){.slot = -1, .source_slot = -1};
    for (prefix_id prefix = 0; match_length + manager->page_size <= max_match_length;) {
        int32_t page =
            kv_pool_match_prefix(manager->pool, &prefix, seq->tokens.items + match_length);
        if (page < 0) break;
        vec_push(&seq->page_table, page);
        match_length += manager->page_size;
        int32_t checkpoint =
            manager->states ? state_pool_find_checkpoint(manager->states, prefix) : -1;
        if (manager->states && checkpoint < 0) continue;
        seq->recurrent.source_slot = checkpoint;
        seq->recurrent.checkpoint_position = seq->computed_token_count = match_length;
        seq->prefix = prefix;
    }
    if (match_length - seq->computed_token_count >= MIN_BRANCH_TOKENS)
        seq->recurrent.branch_position = match_length;
    seq->cached_page_count = seq->computed_token_count / manager->page_size;
    truncate_page_table(manager, seq, seq->cached_page_count);
}

static void release_checkpoint(kv_cache_manager *manager, sequence *seq) {
    if (seq->recurrent.source_slot >= 0 && seq->recurrent.source_slot != seq->recurrent.slot)
        state_pool_release_slot(manager->states, seq->recurrent.source_slot);
    seq->recurrent.source_slot = seq->recurrent.slot;
}

static bool allocate_state_slot(kv_cache_manager *manager, sequence *seq) {
    if (!manager->states) return true;
    if (seq->recurrent.source_slot >= 0 &&
        !state_pool_retain_checkpoint(manager->states, seq->recurrent.source_slot))
        return false;
    seq->recurrent.slot = state_pool_allocate_slot(manager->states);
    if (seq->recurrent.slot < 0) release_checkpoint(manager, seq);
    return seq->recurrent.slot >= 0;
}

bool kv_cache_manager_allocate_sequence(kv_cache_manager *manager, sequence *seq,
                                        int32_t reserved_page_count) {
    match_cached_prefix(manager, seq);
    if (!kv_cache_manager_allocate_pages(manager, seq, (int32_t)seq->tokens.n,
                                         reserved_page_count) ||
        !allocate_state_slot(manager, seq)) {
        truncate_page_table(manager, seq, 0);
        return false;
    }
    return true;
}

void kv_cache_manager_free_sequence(kv_cache_manager *manager, sequence *seq) {
    truncate_page_table(manager, seq, 0);
    release_checkpoint(manager, seq);
    if (manager->states) state_pool_release_slot(manager->states, seq->recurrent.slot);
}

static void cache_pages_until(kv_cache_manager *manager, sequence *seq, int32_t token_count) {
    for (; manager->prefix_cache && seq->cached_page_count < token_count / manager->page_size;
         seq->cached_page_count++) {
        kv_pool_cache_page(manager->pool, seq->page_table.items[seq->cached_page_count],
                           &seq->prefix,
                           seq->tokens.items + seq->cached_page_count * manager->page_size);
    }
}

void kv_cache_manager_cache_full_pages(kv_cache_manager *manager, sequence *seq) {
    cache_pages_until(manager, seq, seq->computed_token_count);
}

/* The first position after token_count at which prefill should write a checkpoint, or INT32_MAX if
 * there is none. */
static int32_t find_next_prompt_checkpoint(const kv_cache_manager *manager, const sequence *seq,
                                           int32_t token_count) {
    int32_t next_turn_position = (seq->prompt_token_count - GENERATION_PROMPT_TOKENS) /
                                 manager->page_size * manager->page_size;
    if (!manager->states || !manager->prefix_cache) return INT32_MAX;
    return MIN(seq->recurrent.branch_position > token_count ? seq->recurrent.branch_position
                                                            : INT32_MAX,
               next_turn_position > token_count ? next_turn_position : INT32_MAX);
}

int32_t kv_cache_manager_limit_chunk_rows(const kv_cache_manager *manager, const sequence *seq,
                                          int32_t row_count) {
    int32_t first_checkpoint = find_next_prompt_checkpoint(manager, seq, seq->computed_token_count);
    return find_next_prompt_checkpoint(manager, seq, first_checkpoint) <=
                   seq->computed_token_count + row_count
               ? first_checkpoint - seq->computed_token_count
               : row_count;
}

/* During decode, a sequence keeps one checkpoint and advances it at each page boundary. It serves a
 * next turn that repeats the output, and the sequence itself after a preemption. */
batch_state kv_cache_manager_prepare_state(kv_cache_manager *manager, sequence *seq,
                                           int32_t chunk_row_count) {
    sequence_recurrent_state *recurrent = &seq->recurrent;
    batch_state state = {recurrent->accepted_row_mask, recurrent->slot, recurrent->source_slot,
                         .save_slot = -1};
    if (!manager->states) return state;
    int32_t state_token_count =
        seq->computed_token_count - __builtin_popcountll(recurrent->accepted_row_mask);
    int32_t position = chunk_row_count
                           ? find_next_prompt_checkpoint(manager, seq, seq->computed_token_count)
                           : seq->cached_page_count * manager->page_size;
    if (position > recurrent->checkpoint_position && position >= state_token_count &&
        position <= seq->computed_token_count + chunk_row_count) {
        cache_pages_until(manager, seq, position);
        state.save_slot = state_pool_allocate_checkpoint(manager->states, seq->prefix,
                                                         recurrent->decode_checkpoint);
        state.save_after_count = position - state_token_count;
        recurrent->checkpoint_position = position;
        recurrent->decode_checkpoint = chunk_row_count || state.save_slot < 0 ? 0 : seq->prefix;
    }
    release_checkpoint(manager, seq);
    recurrent->accepted_row_mask = 0;
    return state;
}

void kv_cache_manager_free_speculative_pages(kv_cache_manager *manager, sequence *seq) {
    truncate_page_table(manager, seq, CEIL_DIV((int32_t)seq->tokens.n, manager->page_size));
}
