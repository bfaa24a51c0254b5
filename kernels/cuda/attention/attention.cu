/* attention.cu: paged split-KV attention (flash-decoding) in two kernels.
 *
 * attention_prefix_kernel is FlashAttention on tensor cores. A block takes one KV head and packs
 * its GQA query heads, for all rows of a sequence, into the MMA's M dimension, so they share each K
 * and V load. The keys are divided into KV splits, one block each, which store partial attention
 * states (unnormalized output, row_max, row_sum). attention_merge_kernel merges them.
 *
 * With is_batch_invariant, the summation order of a row depends only on its position p, whether it
 * is in a prefill, a decode step or a draft tree. Its prefix is the whole groups of 16 keys that
 * end at least BATCH_MAX_TREE_DEPTH before p, which are always committed tokens. The prefix is
 * divided into KV chunks at cuda_get_kv_chunk_start, and the chunks are merged in ascending order,
 * whether one block processes several or each has its own. The suffix, at most 32 keys, is gathered
 * through the row's tree ancestors into position order and merged last. Masked keys contribute
 * exact zeros. Without is_batch_invariant, the prefix is all visible keys and there is no suffix.
 */
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/kv_tile.cuh"

constexpr int PREFIX_THREADS = 128, BLOCK_Q = PREFIX_THREADS / 2;
constexpr int MAX_SUFFIX_KEYS = 32, MERGE_THREADS = 128;
static_assert(BATCH_MAX_TREE_DEPTH + 16 <= MAX_SUFFIX_KEYS,
              "the suffix must have at most one key per lane");

struct attention_args : attention_params {
    int kv_split_count; /* allocated per row; 0 if the prefix kernel writes the final output */
};

struct key_range {
    int first, end;
};

template <int HEAD_DIM>
constexpr int PREFIX_BLOCK_KV = HEAD_DIM > 128 ? 32 : 64; /* keys per tile */
template <int HEAD_DIM> constexpr int QUERY_BYTES = HEAD_DIM > 128 ? BLOCK_Q * HEAD_DIM * 2 : 0;

/* No kernel writes the target-pass batch fields that attention reads, so the dependent loads that
 * compute KV addresses can run before pdl_wait. Tree verification does update the draft pass's
 * blocks, so that pass waits first. */
DEVICE void run_pdl_prologue(const attention_args &a) {
    pdl_launch_dependents();
    if (a.pass == PASS_DRAFT) pdl_wait();
}

DEVICE int get_prefix_end(int position) {
    return max(position - BATCH_MAX_TREE_DEPTH, 0) / 16 * 16;
}

/* The keys that the prefix kernel processes for a row at `position`. Both bounds are nondecreasing
 * in `position`. */
DEVICE key_range get_prefix_keys(const attention_args &a, const batch_sequence &seq, int position) {
    int first = a.window ? max(position - a.window + 1, 0) : 0;
    if (a.is_batch_invariant) return {first, get_prefix_end(position)};
    int end = a.is_causal ? position + 1 : seq.context_length + seq.row_count;
    return {first, a.window ? min(end, position + a.window) : end};
}

/* A range that covers the prefix keys of rows [first, last] of a sequence. */
DEVICE key_range get_prefix_keys_of_rows(const attention_args &a, const batch_sequence &seq,
                                         int first, int last) {
    if (seq.kind == SEQ_DECODE) { /* Tree rows are not in position order. */
        first = 0;
        last = min(last, BATCH_MAX_TREE_DEPTH);
    }
    return {get_prefix_keys(a, seq, seq.context_length + first).first,
            get_prefix_keys(a, seq, seq.context_length + last).end};
}

DEVICE int count_kv_splits(const attention_args &a, const batch_sequence &seq) {
    if (!a.is_batch_invariant) return max(a.kv_split_count, 1);
    return min(a.kv_split_count,
               cuda_count_kv_chunks(get_prefix_keys_of_rows(a, seq, 0, seq.row_count - 1).end));
}

/* With is_batch_invariant each KV split is one KV chunk, except that split 0 takes all leading
 * chunks when there are more chunks than splits. */
DEVICE key_range get_kv_split_keys(const attention_args &a, const batch_sequence &seq, int kv_split,
                                   int tile_keys) {
    key_range sequence_keys = get_prefix_keys_of_rows(a, seq, 0, seq.row_count - 1);
    int kv_split_count = count_kv_splits(a, seq);
    if (a.is_batch_invariant) {
        int kv_chunk = cuda_count_kv_chunks(sequence_keys.end) - kv_split_count + kv_split;
        return {kv_split ? cuda_get_kv_chunk_start(kv_chunk) : 0,
                cuda_get_kv_chunk_start(kv_chunk + 1)};
    }
    int first = sequence_keys.first / tile_keys,
        tile_count = ceil_div(sequence_keys.end, tile_keys) - first;
    return {(first + tile_count * kv_split / kv_split_count) * tile_keys,
            (first + tile_count * (kv_split + 1) / kv_split_count) * tile_keys};
}

DEVICE size_t get_partial_index(const attention_args &a, int row, int kv_split, int head) {
    return ((size_t)(row - a.rows.first) * a.kv_split_count + kv_split) * a.head_count + head;
}

/* Merges two online softmax states, each (row_max, row_sum), with row_max in log2 units. `combine`
 * rescales and adds their unnormalized outputs. */
struct softmax_merge {
    float2 stats;
    float scale_a, scale_b;

    __device__ softmax_merge(float2 a, float2 b) {
        stats.x = fmaxf(a.x, b.x);
        scale_a = exp2_fast(a.x - get_safe_max(stats.x));
        scale_b = exp2_fast(b.x - get_safe_max(stats.x));
        stats.y = combine(a.y, b.y);
    }

    __device__ float combine(float a, float b) const {
        return fmaf(b, scale_b, a * scale_a);
    }
};

/* One lane's registers for a warp's 16 queries. In the MMA fragment layout, a lane holds columns of
 * two of them. */
template <int HEAD_DIM> struct query_fragment {
    int row[2], head[2]; /* row is -1 for a padding query */
    key_range keys[2];
    uint4 registers[HEAD_DIM > 128 ? 1 : HEAD_DIM / 16], *shared; /* see get_query_fragment */
    float row_max[2], row_sum[2], output[HEAD_DIM / 8][4];
};

/* The A fragment of Q for 16 dimensions. With HEAD_DIM > 128 there are too few registers, so each
 * thread keeps its fragments in shared memory. */
template <int HEAD_DIM> DEVICE uint4 &get_query_fragment(query_fragment<HEAD_DIM> &q, int index) {
    if constexpr (HEAD_DIM > 128) return q.shared[index * PREFIX_THREADS];
    return q.registers[index];
}

#define FOR_EACH_QUERY(i) _Pragma("unroll") for (int i = 0; i < 2; i++)
#define UNROLL_N(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

template <int HEAD_DIM> DEVICE void reset_softmax_state(query_fragment<HEAD_DIM> &q) {
    FOR_EACH_QUERY(i) q.row_max[i] = -INFINITY, q.row_sum[i] = 0;
    UNROLL_N(d, HEAD_DIM / 8) UNROLL_4(c) q.output[d][c] = 0;
}

template <int HEAD_DIM>
DEVICE void load_queries(const attention_args &a, const batch_sequence &seq, int kv_head, int first,
                         query_fragment<HEAD_DIM> &q) {
    int gqa_group_size = a.head_count / a.kv.head_count;
    const uint32_t *pairs[2];
    FOR_EACH_QUERY(i) {
        int index = first + lane_index() / 4 + 8 * i;
        int row = seq.first_row + min(index / gqa_group_size, seq.row_count - 1);
        q.row[i] = index < seq.row_count * gqa_group_size ? row : -1;
        q.head[i] = kv_head * gqa_group_size + index % gqa_group_size;
        q.keys[i] = get_prefix_keys(
            a, seq, batch_get_rows(a.device_batch, (batch_pass)a.pass)[row].position);
        const uint16_t *query = a.query + (size_t)row * a.stride + q.head[i] * HEAD_DIM;
        pairs[i] = (const uint32_t *)query + lane_index() % 4;
    }
    q.shared = (uint4 *)get_shared_memory() + thread_index();
    UNROLL_N(d, HEAD_DIM / 16) {
        get_query_fragment(q, d) = {pairs[0][8 * d], pairs[1][8 * d], pairs[0][8 * d + 4],
                                    pairs[1][8 * d + 4]};
    }
    reset_softmax_state(q);
}

/* One FlashAttention iteration: S = Q K^T, masking, the online softmax update, and O += P V. */
template <int HEAD_DIM>
DEVICE void process_kv_tile(query_fragment<HEAD_DIM> &q, const uint8_t *tile, int first_key,
                            float scale_log2) {
    constexpr int BLOCK_KV = PREFIX_BLOCK_KV<HEAD_DIM>;
    using layout = kv_tile<HEAD_DIM, BLOCK_KV>;
    int lane = lane_index();
    float scores[BLOCK_KV / 8][4] = {};
    UNROLL_N(d, HEAD_DIM / 32) {
        uint4 low = get_query_fragment(q, 2 * d), high = get_query_fragment(q, 2 * d + 1);
        UNROLL_N(k, BLOCK_KV / 8) {
            uint32_t b[4];
            int offset = layout::get_offset(lane % 8, lane / 8, 8 * k, 4 * d);
            ldmatrix_x4(b, tile + offset);
            mma_bf16(scores[k], {low.x, low.y, low.z, low.w}, b[0], b[1]);
            mma_bf16(scores[k], {high.x, high.y, high.z, high.w}, b[2], b[3]);
        }
    }

    uint32_t probabilities[BLOCK_KV / 16][4];
    FOR_EACH_QUERY(i) {
        if (first_key < q.keys[i].first || first_key + BLOCK_KV > q.keys[i].end) {
            UNROLL_N(k, BLOCK_KV / 4) {
                int key = first_key + k / 2 * 8 + lane % 4 * 2 + k % 2;
                if (key >= q.keys[i].first && key < q.keys[i].end) continue;
                scores[k / 2][2 * i + k % 2] = -INFINITY;
            }
        }
        float new_max = -INFINITY;
        UNROLL_N(k, BLOCK_KV / 4) new_max = fmaxf(new_max, scores[k / 2][2 * i + k % 2]);
        new_max = fmaxf(q.row_max[i], warp_reduce_max(new_max, 4) * scale_log2);
        float safe_max = get_safe_max(new_max), rescale = exp2_fast(q.row_max[i] - safe_max);
        q.row_max[i] = new_max;
        q.row_sum[i] *= rescale;
        UNROLL_N(d, HEAD_DIM / 4) q.output[d / 2][2 * i + d % 2] *= rescale;
        UNROLL_N(k, BLOCK_KV / 8) {
            float even = exp2_fast(fmaf(scores[k][2 * i], scale_log2, -safe_max));
            float odd = exp2_fast(fmaf(scores[k][2 * i + 1], scale_log2, -safe_max));
            q.row_sum[i] += even + odd;
            probabilities[k / 2][k % 2 * 2 + i] = pack_bf16(even, odd);
        }
    }

    UNROLL_N(k, BLOCK_KV / 16) UNROLL_N(d, HEAD_DIM / 16) {
        uint32_t b[4];
        int offset = layout::get_offset(lane % 16, lane / 16, 16 * k, 2 * d);
        ldmatrix_x4_trans(b, tile + layout::V_OFFSET + offset);
        mma_bf16(q.output[2 * d], probabilities[k], b[0], b[1]);
        mma_bf16(q.output[2 * d + 1], probabilities[k], b[2], b[3]);
    }
}

template <int HEAD_DIM>
DEVICE void store_output(const attention_args &a, query_fragment<HEAD_DIM> &q) {
    FOR_EACH_QUERY(i) {
        float inverse_sum = 1 / warp_reduce_sum(q.row_sum[i], 4);
        if (q.row[i] < 0) continue;
        auto *out =
            (uint32_t *)(a.attention_output + (size_t)q.row[i] * a.stride + q.head[i] * HEAD_DIM);
        UNROLL_N(d, HEAD_DIM / 8) {
            out[4 * d + lane_index() % 4] =
                pack_bf16(q.output[d][2 * i] * inverse_sum, q.output[d][2 * i + 1] * inverse_sum);
        }
    }
}

/* Stores the state of one KV chunk to its split, merging it with the stored state unless is_first,
 * and resets q's state. */
template <int HEAD_DIM>
DEVICE void store_partial_state(const attention_args &a, int kv_split, bool is_first,
                                query_fragment<HEAD_DIM> &q) {
    FOR_EACH_QUERY(i) {
        bool is_valid = q.row[i] >= 0, merges = is_valid && !is_first;
        size_t index = is_valid ? get_partial_index(a, q.row[i], kv_split, q.head[i]) : 0;
        float2 *stats = (float2 *)a.softmax_stats + index;
        float2 *partial_output =
            (float2 *)(a.partial_outputs + index * HEAD_DIM) + lane_index() % 4;
        softmax_merge merge(merges ? *stats : float2{-INFINITY, 0},
                            {q.row_max[i], warp_reduce_sum(q.row_sum[i], 4)});
        __syncwarp(); /* All 4 lanes of a quad read *stats before one overwrites it. */
        if (!is_valid) continue;
        if (lane_index() % 4 == 0) *stats = merge.stats;
        UNROLL_N(d, HEAD_DIM / 8) {
            float2 previous = merges ? partial_output[4 * d] : float2{0, 0};
            partial_output[4 * d] = {merge.combine(previous.x, q.output[d][2 * i]),
                                     merge.combine(previous.y, q.output[d][2 * i + 1])};
        }
    }
    reset_softmax_state(q);
}

/* The grid is (query tile, KV split * KV head, sequence). */
template <int HEAD_DIM>
KERNEL __launch_bounds__(PREFIX_THREADS, 2) attention_prefix_kernel(ARGS(attention_args) a) {
    constexpr int BLOCK_KV = PREFIX_BLOCK_KV<HEAD_DIM>;
    using layout = kv_tile<HEAD_DIM, BLOCK_KV>;
    run_pdl_prologue(a);
    int seq_index = a.sequences.first + (int)blockIdx.z;
    if (seq_index >= load_range_end(a.sequences)) return pdl_exit_early();
    const batch_sequence seq = batch_get_sequences(a.device_batch, (batch_pass)a.pass)[seq_index];
    int kv_head = (int)blockIdx.y % a.kv.head_count, kv_split = (int)blockIdx.y / a.kv.head_count;
    int gqa_group_size = a.head_count / a.kv.head_count,
        query_count = seq.row_count * gqa_group_size;
    /* The last rows of a causal prefill have the most keys, so their tiles are dispatched first. */
    int first_query = (int)(gridDim.x - 1 - blockIdx.x) * BLOCK_Q;
    if (first_query >= query_count || kv_split >= count_kv_splits(a, seq)) return pdl_exit_early();
    int last_query = min(first_query + BLOCK_Q, query_count) - 1;
    key_range visible_keys =
        get_prefix_keys_of_rows(a, seq, first_query / gqa_group_size, last_query / gqa_group_size);
    key_range keys = get_kv_split_keys(a, seq, kv_split, BLOCK_KV);
    keys = {max(keys.first, visible_keys.first / BLOCK_KV * BLOCK_KV),
            min(keys.end, visible_keys.end)};

    /* KV is double-buffered. With int8 KV, a dequantized BF16 tile precedes the two buffers. */
    uint8_t *tile = get_shared_memory() + QUERY_BYTES<HEAD_DIM>;
    uint8_t *buffers = tile + (a.kv.scales ? layout::BYTES : 0);
    int buffer_bytes = a.kv.scales ? layout::INT8_BYTES : layout::BYTES;
    const int32_t *page_table = batch_get_page_tables(a.device_batch) + seq.first_page;
    int page_shift = __ffs(a.device_batch->page_size) - 1;
    auto get_buffer = [&](int first) { return buffers + first / BLOCK_KV % 2 * buffer_bytes; };
    auto copy_async = [&](int first) {
        auto get_slot = [&](int i) {
            int key = first + i, page_offset = key & ((1 << page_shift) - 1);
            return key < keys.end ? page_table[key >> page_shift] << page_shift | page_offset : -1;
        };
        if (first < keys.end) layout::copy_async(a.kv, kv_head, get_buffer(first), get_slot);
        cp_async_commit_group();
    };
    /* A decode sequence's prefix KV was written before the QKV GEMM called pdl_launch_dependents,
     * so it can be prefetched. Int8 scales cannot: their copies pass through L1, and share cache
     * lines with scales still being written. */
    if (seq.kind != SEQ_DECODE || a.kv.scales) pdl_wait();
    allow_reads_before_pdl_wait();
    copy_async(keys.first);
    copy_async(keys.first + BLOCK_KV);
    pdl_wait();

    query_fragment<HEAD_DIM> q;
    bool has_queries = first_query + 16 * warp_index() < query_count, is_first = true;
    if (has_queries) load_queries(a, seq, kv_head, first_query + 16 * warp_index(), q);
    int kv_chunk = cuda_count_kv_chunks(keys.first + 1) - 1, first = keys.first;
    do {
        int end =
            a.is_batch_invariant ? min(cuda_get_kv_chunk_start(++kv_chunk), keys.end) : keys.end;
        for (; first < end; first += BLOCK_KV) {
            cp_async_wait_group<1>();
            __syncthreads();
            if (a.kv.scales) {
                layout::dequantize(get_buffer(first), tile);
                __syncthreads();
            }
            if (has_queries)
                process_kv_tile(q, a.kv.scales ? tile : get_buffer(first), first, a.scale_log2);
            __syncthreads();
            copy_async(first + 2 * BLOCK_KV);
        }
        if (has_queries && a.kv_split_count) store_partial_state(a, kv_split, is_first, q);
        is_first = false;
    } while (first < keys.end);
    if (has_queries && !a.kv_split_count) store_output(a, q);
}

/* The KV slot of the token at position `key` on the tree path to `row`. */
DEVICE int get_ancestor_slot(const batch_header *batch, const batch_sequence &seq,
                             const batch_row &row, int key) {
    if (seq.kind == SEQ_DECODE && key > seq.context_length) {
        uint64_t ancestors = row.ancestors;
        for (int depth = key - seq.context_length; depth > 0; depth--) ancestors &= ancestors - 1;
        key = seq.context_length + __ffsll((long long)ancestors) - 1;
    }
    return batch_get_slot(batch, &seq, key);
}

/* One query's partial attention state, distributed over a warp: HEAD_DIM / 64 pairs of dimensions
 * per lane. */
template <int HEAD_DIM> struct attention_state {
    float2 stats, output[HEAD_DIM / 64]; /* stats is (row_max, row_sum) */
};

template <int HEAD_DIM>
DEVICE void merge_attention_states(attention_state<HEAD_DIM> &merged,
                                   const attention_state<HEAD_DIM> &next) {
    softmax_merge merge(merged.stats, next.stats);
    merged.stats = merge.stats;
    UNROLL_N(d, HEAD_DIM / 64) {
        merged.output[d] = {merge.combine(merged.output[d].x, next.output[d].x),
                            merge.combine(merged.output[d].y, next.output[d].y)};
    }
}

template <int HEAD_DIM>
DEVICE attention_state<HEAD_DIM> merge_kv_splits(const attention_args &a, int row, int head,
                                                 int kv_split_count) {
    attention_state<HEAD_DIM> merged = {{-INFINITY, 0}, {}};
#pragma unroll 8
    for (int kv_split = 0; kv_split < kv_split_count; kv_split++) {
        size_t index = get_partial_index(a, row, kv_split, head);
        attention_state<HEAD_DIM> next;
        next.stats = ((const float2 *)a.softmax_stats)[index];
        UNROLL_N(d, HEAD_DIM / 64) {
            next.output[d] =
                ((const float2 *)(a.partial_outputs + index * HEAD_DIM))[32 * d + lane_index()];
        }
        merge_attention_states(merged, next);
    }
    return merged;
}

/* Attention over the suffix. Each lane computes one key's score, then accumulates its own output
 * dimensions over all keys. */
template <int HEAD_DIM>
DEVICE attention_state<HEAD_DIM> compute_suffix_state(const uint16_t *query, const uint8_t *tile,
                                                      int key_count, float scale_log2,
                                                      float *probabilities) {
    using layout = kv_tile<HEAD_DIM, MAX_SUFFIX_KEYS>;
    int lane = lane_index();
    vec4 dot = vec4_splat(0);
#pragma unroll 8
    for (int d = 0; d < HEAD_DIM / 4; d++) {
        const uint8_t *chunk = tile + get_swizzled_offset(lane, d / 2, layout::ROW_BYTES);
        vec4 k = vec4_load((const uint16_t *)chunk + d % 2 * 4), q = vec4_load(query + 4 * d);
        UNROLL_4(c) dot.at[c] = fmaf(k.at[c], q.at[c], dot.at[c]);
    }
    float score = lane < key_count ? vec4_sum(dot) * scale_log2 : -INFINITY;
    float row_max = warp_reduce_max(score), probability = exp2_fast(score - get_safe_max(row_max));
    attention_state<HEAD_DIM> suffix = {{row_max, warp_reduce_sum(probability)}, {}};
    __syncwarp();
    probabilities[lane] = probability;
    __syncwarp();
#pragma unroll 8
    for (int key = 0; key < key_count; key++) {
        UNROLL_N(d, HEAD_DIM / 64) {
            int offset =
                get_swizzled_offset(key, 8 * d + lane / 4, layout::ROW_BYTES) + lane % 4 * 4;
            float2 v = unpack_bf16(*(const uint32_t *)(tile + layout::V_OFFSET + offset));
            suffix.output[d] = {fmaf(probabilities[key], v.x, suffix.output[d].x),
                                fmaf(probabilities[key], v.y, suffix.output[d].y)};
        }
    }
    return suffix;
}

template <int HEAD_DIM> struct merge_shared {
    uint8_t tile[kv_tile<HEAD_DIM, MAX_SUFFIX_KEYS>::BYTES];
    int slots[MAX_SUFFIX_KEYS];
    float probabilities[MERGE_THREADS / 32][MAX_SUFFIX_KEYS];
    /* The int8 KV staging buffer follows this struct. */
};

/* Merges the KV splits and the suffix, and normalizes. The grid is (row, KV head); a warp processes
 * one query head at a time. */
template <int HEAD_DIM>
KERNEL __launch_bounds__(MERGE_THREADS, 4) attention_merge_kernel(ARGS(attention_args) a) {
    using layout = kv_tile<HEAD_DIM, MAX_SUFFIX_KEYS>;
    run_pdl_prologue(a);
    int row = a.rows.first + (int)blockIdx.x, kv_head = (int)blockIdx.y;
    if (row >= load_range_end(a.rows)) return pdl_wait();
    const batch_row r = batch_get_rows(a.device_batch, (batch_pass)a.pass)[row];
    const batch_sequence seq = batch_get_sequences(a.device_batch, (batch_pass)a.pass)[r.seq];
    auto *shared = (merge_shared<HEAD_DIM> *)get_shared_memory();
    uint8_t *int8_buffer = (uint8_t *)(shared + 1);
    int first_key = max(get_prefix_end(r.position), get_prefix_keys(a, seq, r.position).first),
        key_count = r.position + 1 - first_key;
    if (int i = thread_index(); a.is_batch_invariant && i < MAX_SUFFIX_KEYS) {
        shared->slots[i] =
            i < key_count ? get_ancestor_slot(a.device_batch, seq, r, first_key + i) : -1;
    }
    pdl_wait();
    if (a.is_batch_invariant) {
        __syncthreads();
        layout::copy_async(a.kv, kv_head, a.kv.scales ? int8_buffer : shared->tile,
                           [&](int key) { return shared->slots[key]; });
        cp_async_commit_group();
    }
    int gqa_group_size = a.head_count / a.kv.head_count, kv_split_count = count_kv_splits(a, seq);
    for (int first_head = 0; first_head < gqa_group_size; first_head += MERGE_THREADS / 32) {
        int head = kv_head * gqa_group_size + first_head + warp_index();
        bool is_valid = first_head + warp_index() < gqa_group_size;
        attention_state<HEAD_DIM> merged =
            merge_kv_splits<HEAD_DIM>(a, row, head, is_valid ? kv_split_count : 0);
        /* The suffix copy overlapped the merge above. */
        if (a.is_batch_invariant && first_head == 0) {
            cp_async_wait_group<0>();
            __syncthreads();
            if (a.kv.scales) layout::dequantize(int8_buffer, shared->tile);
            if (a.kv.scales) __syncthreads();
        }
        if (!is_valid) break;
        size_t offset = (size_t)row * a.stride + head * HEAD_DIM;
        float *probabilities = shared->probabilities[warp_index()];
        if (a.is_batch_invariant)
            merge_attention_states(
                merged, compute_suffix_state<HEAD_DIM>(a.query + offset, shared->tile, key_count,
                                                       a.scale_log2, probabilities));
        float inverse_sum = 1 / merged.stats.y;
        UNROLL_N(d, HEAD_DIM / 64) {
            ((uint32_t *)(a.attention_output + offset))[32 * d + lane_index()] =
                pack_bf16(merged.output[d].x * inverse_sum, merged.output[d].y * inverse_sum);
        }
    }
}

template <int HEAD_DIM>
static void launch_attention(cuda_stream *stream, const attention_params &params) {
    using prefix_tile = kv_tile<HEAD_DIM, PREFIX_BLOCK_KV<HEAD_DIM>>;
    attention_args a = {params,
                        min(params.max_kv_chunks, params.partial_capacity / params.rows.count)};
    int gqa_group_size = a.head_count / a.kv.head_count;
    int query_block_count = ceil_div(a.max_sequence_rows * gqa_group_size, BLOCK_Q);
    if (!a.is_batch_invariant) { /* Use only enough KV splits to fill the device. */
        int block_count = max(ceil_div(a.rows.count * gqa_group_size, BLOCK_Q), a.sequences.count) *
                          a.kv.head_count;
        a.kv_split_count = min(a.kv_split_count, 2 * stream->sm_count / block_count);
        if (a.kv_split_count == 1) a.kv_split_count = 0;
    }
    dim3 grid(query_block_count, max(a.kv_split_count, 1) * a.kv.head_count, a.sequences.count);
    int kv_shared_bytes =
        a.kv.scales ? prefix_tile::BYTES + 2 * prefix_tile::INT8_BYTES : 2 * prefix_tile::BYTES;
    launch(stream, "attention prefix", attention_prefix_kernel<HEAD_DIM>,
           {grid, PREFIX_THREADS, QUERY_BYTES<HEAD_DIM> + kv_shared_bytes}, a);
    if (!a.kv_split_count) return;
    int merge_shared_bytes = (int)sizeof(merge_shared<HEAD_DIM>) +
                             (a.kv.scales ? kv_tile<HEAD_DIM, MAX_SUFFIX_KEYS>::INT8_BYTES : 0);
    launch(stream, "attention merge", attention_merge_kernel<HEAD_DIM>,
           {dim3(a.rows.count, a.kv.head_count), MERGE_THREADS, merge_shared_bytes}, a);
}

void cuda_launch_attention(cuda_stream *stream, const attention_params *attention) {
    switch (attention->kv.head_dim) {
    case 64: return launch_attention<64>(stream, *attention);
    case 128: return launch_attention<128>(stream, *attention);
    case 256: return launch_attention<256>(stream, *attention);
    default:
        cuda_stream_check_status(stream, cudaErrorNotSupported, "attention with this head_dim");
    }
}
