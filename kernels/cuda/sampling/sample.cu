/* sample.cu: kernels/batch/sampling.h on the device, one block per output. Every sum has a fixed
 * order, so equal logits give equal tokens. */
#include "kernels/batch/sampling.h"
#include "kernels/cuda/sampling/logits.cuh"

struct sample_args {
    cuda_logits logits;
    sample_output *outputs;
};

DEVICE bool has_bias_entry(const batch_header *batch, const sampling_params &s, int token) {
    const logit_bias_entry *bias_entries = batch_get_bias_entries(batch) + s.first_bias_entry;
    int low = 0;
    for (int n = s.bias_entry_count; n > 1; n -= n / 2) {
        if (bias_entries[low + n / 2].token <= token) low += n / 2;
    }
    return s.bias_entry_count > 0 && bias_entries[low].token == token;
}

DEVICE bool is_penalized_on_path(const batch_header *batch, const sampling_params &s, int row,
                                 int token) {
    return sampling_has_penalty(&s) && sampling_count_on_path(batch, row, token);
}

/* The token of the ancestor ancestor_distance levels above `row`. -1 if that is the root or beyond,
 * or if the same token also occurs closer to the root. */
DEVICE int get_path_token(const batch_header *batch, int row, int ancestor_distance) {
    const batch_row *rows = batch_get_rows(batch, PASS_TARGET);
    const batch_sequence &seq = batch_get_sequences(batch, PASS_TARGET)[rows[row].seq];
    if (seq.kind != SEQ_DECODE) return -1;
    for (; ancestor_distance > 0 && row > seq.first_row; ancestor_distance--)
        row = seq.first_row + rows[row].parent;
    return sampling_count_on_path(batch, row, rows[row].token) == 1 && row > seq.first_row
               ? rows[row].token
               : -1;
}

/* Applies logit biases, penalties and the token mask in place. Copies each logit that a
 * bias or penalty overwrites to `saved`. */
DEVICE void adjust_scores(const batch_header *batch, const batch_output &output,
                          const sampling_params &s, const logits_row &row, float *saved) {
    constexpr float STALE = INFINITY; /* Rows with a +inf logit do not reach this function. */
    auto adjust = [&](logit_bias_entry bias_entry) {
        if (bias_entry.token >= row.token_count) return;
        saved[bias_entry.token] = row.scores[bias_entry.token];
        row.scores[bias_entry.token] =
            sampling_apply_bias_entry(batch, output.row, bias_entry, saved[bias_entry.token]);
        atomicExch(&row.tile_max[bias_entry.token / BLOCK_N], STALE);
    };
    for (int i = thread_index(); i < s.bias_entry_count; i += LOGIT_THREADS) {
        adjust(batch_get_bias_entries(batch)[s.first_bias_entry + i]);
    }
    if (sampling_has_penalty(&s) && thread_index() < BATCH_MAX_TREE_DEPTH) {
        int token = get_path_token(batch, output.row, thread_index());
        if (token >= 0 && !has_bias_entry(batch, s, token)) adjust({token, 0, 0, 0, 0});
    }
    __syncthreads();
    for_each_tile(
        row, [&](int tile) { return output.mask >= 0 || row.tile_max[tile] == STALE; },
        [&](int tile, vec4 scores) {
            int token = tile * BLOCK_N + lane_index() * 4;
            if (output.mask >= 0 && token < row.token_count) {
                uint32_t allowed = batch_get_masks(batch)[output.mask + token / 32] >> token % 32;
                UNROLL_4(c) scores.at[c] = allowed >> c & 1 ? scores.at[c] : -INFINITY;
                vec4_store(row.scores + token, scores);
            }
            float tile_max = warp_reduce_max(vec4_max(scores));
            __syncwarp(); /* is_selected has read tile_max before it is overwritten. */
            if (lane_index() == 0) row.tile_max[tile] = tile_max;
        });
    __syncthreads();
}

/* The k-th largest score, or a lower value if fewer than k tokens are allowed. */
DEVICE float find_kth_score(const logits_row &row, int k) {
    if (k > 0 && k <= MAX_TOP_K) {
        select_top_k_tokens(row, k);
        return get_key_score(row.shared->best[k - 1]);
    }
    uint32_t found = 0; /* Radix select: the highest value that k scores reach. */
    for (uint32_t bit = 0x80000000; bit; bit >>= 1) {
        int count = 0;
        if ((found | bit) > float_to_ordered(INFINITY)) continue;
        for_each_score(row, ordered_to_float(found | bit), [&](int, float) { count++; });
        if (block_reduce_sum(row, count) >= k) found |= bit;
    }
    return found > float_to_ordered(-INFINITY) ? ordered_to_float(found) : -INFINITY;
}

/* The sum of exp((score - best) / temperature) over scores >= threshold. */
DEVICE float sum_exp_above(const logits_row &row, float threshold, float best, float temperature) {
    float total = 0, scale = LOG2_E / fmaxf(temperature, 1e-30f);
    for_each_score(
        row,
        fmaxf(threshold, best - 40 * temperature), /* Smaller terms are below FP32 precision. */
        [&](int, float score) { total += exp2_fast((score - best) * scale); });
    return block_reduce_sum(row, total);
}

DEVICE int sample_gumbel(const logits_row &row, const sampling_params &s, int position) {
    float best = get_max_score(row), t = s.temperature;
    if (best == -INFINITY) return -1;
    uint64_t max_key = 0, noise_key = sampling_make_key(s.seed, position);
    if (t == 0 || best == INFINITY) {
        for_each_score(row, best, [&](int token, float score) {
            max_key = make_sort_key(score, token) > max_key ? make_sort_key(score, token) : max_key;
        });
        return get_key_index(block_reduce_max(row, max_key));
    }
    float threshold =
        s.top_k > 0 && s.top_k < row.token_count ? find_kth_score(row, s.top_k) : -INFINITY;
    float top_p_mass = s.top_p < 1 ? s.top_p * sum_exp_above(row, threshold, best, t) : 0;
    if (s.min_p > 0) threshold = fmaxf(threshold, best + t * logf(fminf(s.min_p, 1)));
    /* Gumbel noise is in [-3, SAMPLING_MAX_GUMBEL], so tokens further below the maximum cannot be
     * sampled. */
    threshold = fmaxf(threshold, best - t * (SAMPLING_MAX_GUMBEL + 3));
    /* Top-p by rejection sampling, which avoids computing the cutoff score. If the sampled token is
     * outside the nucleus, so is every token with an equal or lower score, so resample among the
     * higher ones. */
    for (;;) {
        max_key = 0;
        for_each_score(row, threshold, [&](int token, float score) {
            uint64_t sort_key =
                make_sort_key((score - best) / t + sampling_gumbel(noise_key, token), token);
            max_key = sort_key > max_key ? sort_key : max_key;
        });
        int token = get_key_index(block_reduce_max(row, max_key));
        if (s.top_p >= 1 || row.scores[token] == best) return token;
        threshold = ordered_to_float(float_to_ordered(row.scores[token]) + 1);
        if (sum_exp_above(row, threshold, best, t) < top_p_mass) return token;
    }
}

KERNEL __launch_bounds__(LOGIT_THREADS) sample_kernel(ARGS(sample_args) args) {
    pdl_launch_dependents_and_wait();
    const batch_header *batch = args.logits.device_batch;
    int index = args.logits.rows.first + (int)blockIdx.x;
    if (index >= load_range_end(args.logits.rows)) return;
    const batch_output output = batch_get_outputs(batch)[index];
    const batch_row &r = batch_get_rows(batch, PASS_TARGET)[output.row];
    const sampling_params s = batch_get_sampling_params(batch)[r.seq];
    logits_row row = load_logits_row(args.logits);
    float *saved = args.logits.saved + (row.scores - args.logits.logits);
    sample_output *result = &args.outputs[index];
    if (s.top_logprob_count > 0) store_top_logprobs(row, s.top_logprob_count, result->top);

    int token = isnan(row.log_sum_exp) ? -1 : output.logprob_token;
    bool should_sample = !isnan(row.log_sum_exp) && output.logprob_token < 0;
    if (should_sample) {
        if (s.bias_entry_count || output.mask >= 0 || sampling_has_penalty(&s)) {
            adjust_scores(batch, output, s, row, saved);
        }
        token = sample_gumbel(row, s, r.position + 1);
    }
    if (thread_index() != 0) return;
    result->chosen = {token, NAN};
    if (token < 0) return;
    bool was_replaced = should_sample && (has_bias_entry(batch, s, token) ||
                                          is_penalized_on_path(batch, s, output.row, token));
    result->chosen.logprob = (was_replaced ? saved : row.scores)[token] - row.log_sum_exp;
}

void cuda_launch_sample(cuda_stream *stream, const cuda_logits *logits, sample_output *outputs) {
    launch(stream, "sample", sample_kernel, get_logits_launch_config(*logits),
           sample_args{*logits, outputs});
}
