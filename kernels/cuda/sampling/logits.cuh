/* logits.cuh: block-wide reductions and top-k selection over one row of logits. The LM head's
 * epilogue stores each tile's maximum, so most operations read a few tiles instead of the whole
 * vocabulary. */
#pragma once
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/sampling/sampling.h"

constexpr int LOGIT_THREADS = 256, LOGIT_WARPS = LOGIT_THREADS / 32;
constexpr int MAX_TOP_K = 64;
constexpr int MAX_TOP_K_ITEMS = MAX_TOP_K * BLOCK_N; /* also the maximum tile count */
static_assert(BATCH_MAX_TOP_LOGPROBS <= MAX_TOP_K && BATCH_DRAFT_CANDIDATES <= MAX_TOP_K,
              "MAX_TOP_K must cover top logprobs and draft candidates");

/* Shared memory holds this, then each tile's maximum score. */
struct logits_shared {
    uint64_t thread_values[LOGIT_THREADS], threshold;
    uint64_t candidates[MAX_TOP_K * MAX_TOP_K_ITEMS / LOGIT_THREADS];
    uint64_t best_tiles[MAX_TOP_K], best[MAX_TOP_K];
    int candidate_count;
};

struct logits_row {
    float *scores;
    int token_count, tile_count;
    logits_shared *shared;
    float *tile_max;
    float log_sum_exp; /* of the unadjusted logits; NaN if one is NaN or +inf */
};

static inline launch_config get_logits_launch_config(const cuda_logits &l) {
    int shared_bytes = (int)sizeof(logits_shared) + 4 * cuda_count_tiles(l.vocab_size);
    return {dim3(l.rows.count), LOGIT_THREADS, shared_bytes};
}

/* An order-preserving map from float to uint32; -0 and +0 map to the same value. */
DEVICE uint32_t float_to_ordered(float x) {
    uint32_t bits = __float_as_uint(x + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float ordered_to_float(uint32_t ordered) {
    return __uint_as_float(ordered >> 31 ? ordered & 0x7fffffff : ~ordered);
}

/* Packs a score and an index into a key that is larger for a higher score, with ties going to the
 * lower index. No valid key is 0, which denotes an empty entry. */
DEVICE uint64_t make_sort_key(float score, int index) {
    return (uint64_t)float_to_ordered(score) << 32 | ~(uint32_t)index;
}

DEVICE int get_key_index(uint64_t key) {
    return (int)~(uint32_t)key;
}

DEVICE float get_key_score(uint64_t key) {
    return ordered_to_float((uint32_t)(key >> 32));
}

/* Reduces all threads' values in a fixed order, and returns the result to every thread. */
template <class Value, class Combine>
DEVICE Value block_reduce(const logits_row &row, Value value, Combine combine) {
    auto *warp_values = (Value *)row.shared->thread_values;
#pragma unroll
    for (int lane_mask = 1; lane_mask < 32; lane_mask *= 2) {
        value = combine(value, __shfl_xor_sync(FULL_WARP_MASK, value, lane_mask));
    }
    if (lane_index() == 0) warp_values[warp_index()] = value;
    __syncthreads();
    value = warp_values[0];
    for (int warp = 1; warp < LOGIT_WARPS; warp++) value = combine(value, warp_values[warp]);
    __syncthreads();
    return value;
}

template <class Value> DEVICE Value block_reduce_sum(const logits_row &row, Value value) {
    return block_reduce(row, value, [](Value a, Value b) { return a + b; });
}

template <class Value> DEVICE Value block_reduce_max(const logits_row &row, Value value) {
    return block_reduce(row, value, [](Value a, Value b) { return a > b ? a : b; });
}

DEVICE float get_max_score(const logits_row &row) {
    float best = -INFINITY;
    for (int tile = thread_index(); tile < row.tile_count; tile += LOGIT_THREADS) {
        best = fmaxf(best, row.tile_max[tile]);
    }
    return block_reduce_max(row, best);
}

DEVICE logits_row load_logits_row(const cuda_logits &l) {
    logits_row row = {};
    row.token_count = l.vocab_size;
    row.tile_count = cuda_count_tiles(l.vocab_size);
    row.scores = l.logits + (size_t)blockIdx.x * row.tile_count * BLOCK_N;
    row.shared = (logits_shared *)get_shared_memory();
    row.tile_max = (float *)(row.shared + 1);
    const float2 *tile_stats = (const float2 *)l.tile_stats + (size_t)blockIdx.x * row.tile_count;
#pragma unroll 4
    for (int tile = thread_index(); tile < row.tile_count; tile += LOGIT_THREADS) {
        row.tile_max[tile] = tile_stats[tile].x;
    }
    float best = get_max_score(row), sum_exp = 0;
    for (int tile = thread_index(); tile < row.tile_count; tile += LOGIT_THREADS) {
        sum_exp += tile_stats[tile].y * expf(tile_stats[tile].x - best);
    }
    row.log_sum_exp = best + logf(block_reduce_sum(row, sum_exp));
    return row;
}

/* Calls visit(tile, this lane's scores) in one warp for each tile with is_selected(tile). A warp
 * loads four tiles before visiting any, to hide latency. */
template <class Predicate, class Visit>
DEVICE void for_each_tile(const logits_row &row, Predicate is_selected, Visit visit) {
    for (int first = warp_index(); first < row.tile_count; first += LOGIT_THREADS) {
        int lane_tile = first + lane_index() * LOGIT_WARPS;
        uint32_t pending_mask =
            __ballot_sync(FULL_WARP_MASK, lane_tile < row.tile_count && is_selected(lane_tile));
        while (pending_mask) {
            int tiles[4];
            vec4 scores[4];
            UNROLL_4(i) {
                tiles[i] = pending_mask ? first + (__ffs((int)pending_mask) - 1) * LOGIT_WARPS : -1;
                scores[i] = pending_mask
                                ? vec4_load(row.scores + tiles[i] * BLOCK_N + lane_index() * 4)
                                : vec4_splat(0);
                pending_mask &= pending_mask - 1;
            }
            UNROLL_4(i) if (tiles[i] >= 0) visit(tiles[i], scores[i]);
        }
    }
}

/* Calls visit(token, score) in one thread for each score that is at least `threshold` and not
 * -inf. */
template <class Visit>
DEVICE void for_each_score(const logits_row &row, float threshold, Visit visit) {
    threshold = fmaxf(threshold, -3.40282347e38f);
    for_each_tile(
        row, [&](int tile) { return row.tile_max[tile] >= threshold; },
        [&](int tile, vec4 scores) {
            int token = tile * BLOCK_N + lane_index() * 4;
            UNROLL_4(c) if (scores.at[c] >= threshold) visit(token + c, scores.at[c]);
        });
}

DEVICE int count_above(const uint64_t *keys, int key_count, uint64_t key) {
    int count = 0;
#pragma unroll 8
    for (int i = 0; i < key_count; i++) count += keys[i] > key;
    return count;
}

/* out = the k largest of get_key(0..item_count) in descending order, padded with zeros. Only keys
 * at least as large as the k-th largest per-thread maximum qualify, and those are few enough to
 * sort by counting. */
template <class GetKey>
DEVICE void select_top_k(logits_shared *s, int k, int item_count, GetKey get_key, uint64_t *out) {
    uint64_t thread_max = 0;
#pragma unroll 4
    for (int i = thread_index(); i < item_count; i += LOGIT_THREADS) {
        uint64_t key = get_key(i);
        thread_max = key > thread_max ? key : thread_max;
    }
    s->thread_values[thread_index()] = thread_max;
    if (thread_index() == 0) s->threshold = 1, s->candidate_count = 0;
    __syncthreads();
    if (thread_index() < k) out[thread_index()] = 0;
    if (thread_max && count_above(s->thread_values, LOGIT_THREADS, thread_max) == k - 1)
        s->threshold = thread_max;
    __syncthreads();
    for (int i = thread_index(); thread_max >= s->threshold && i < item_count; i += LOGIT_THREADS) {
        uint64_t key = get_key(i);
        if (key >= s->threshold) s->candidates[atomicAdd(&s->candidate_count, 1)] = key;
    }
    __syncthreads();
    for (int i = thread_index(); i < s->candidate_count; i += LOGIT_THREADS) {
        int index = count_above(s->candidates, s->candidate_count, s->candidates[i]);
        if (index < k) out[index] = s->candidates[i];
    }
    __syncthreads();
}

/* Stores the keys of the top k tokens in shared->best. They all lie in the k tiles with the largest
 * maxima. */
DEVICE void select_top_k_tokens(const logits_row &row, int k) {
    logits_shared *s = row.shared;
    auto get_tile_key = [&](int tile) { return make_sort_key(row.tile_max[tile], tile); };
    select_top_k(s, k, row.tile_count, get_tile_key, s->best_tiles);
    auto get_token_key = [&](int i) {
        int token = get_key_index(s->best_tiles[i / BLOCK_N]) * BLOCK_N + i % BLOCK_N;
        return token < row.token_count ? make_sort_key(row.scores[token], token) : 0;
    };
    select_top_k(s, k, min(k, row.tile_count) * BLOCK_N, get_token_key, s->best);
}

/* If log_sum_exp is NaN, stores valid token IDs with NaN logprobs. */
DEVICE void store_top_logprobs(const logits_row &row, int k, token_logprob *top) {
    bool has_nan = isnan(row.log_sum_exp);
    if (!has_nan) select_top_k_tokens(row, k);
    int i = thread_index();
    if (i >= k) return;
    uint64_t key = has_nan ? 0 : row.shared->best[i];
    top[i] = key ? token_logprob{get_key_index(key), get_key_score(key) - row.log_sum_exp}
                 : token_logprob{i % row.token_count, NAN};
}
