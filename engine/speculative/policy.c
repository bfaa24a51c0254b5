#include "engine/speculative/policy.h"

#include <math.h>

/* The target samples by the Gumbel-max trick with seeded noise, so the draft can add the same noise
 * when it ranks candidates. Its logits are less certain than the target's, so it scales the noise
 * by this weight. */
constexpr float GUMBEL_NOISE_WEIGHT = 0.5f;
/* The fraction of step time spent on exploration, which runs the draft model although
 * that is predicted not to be beneficial, to detect when it becomes so. */
constexpr double EXPLORATION_TIME_FRACTION = 0.01;
constexpr int WARMUP_STEP_COUNT = 18;    /* samples before the latency model is trusted */
constexpr int MAX_COLD_START_DRAFTS = 4; /* per step, until the first sample */
/* Window sizes of the accept_length_averages moving averages, in samples. */
constexpr int GLOBAL_ACCEPT_LENGTH_WINDOW = 16;
constexpr int SEQUENCE_ACCEPT_LENGTH_WINDOW = 8;
constexpr int SHORT_ACCEPT_LENGTH_WINDOW = 3;
constexpr int MIN_SAMPLE_DEPTH = 4; /* A tree with a lower depth limit gives no sample. */

typedef struct {
    float acceptance_probability;
    int32_t sequence_index, node;
} candidate_node;

struct speculation_policy {
    speculation_config config;
    calibration calibration;
    latency_model verify_latency, draft_latency;
    accept_length_averages
        accept_length_average; /* over all sequences: the prior for a new sequence */
    /* drafts in this step that were requested before accept_length_average had a sample */
    int32_t cold_start_draft_count;
    int64_t step;
    VEC(candidate_node) candidates;

    /* Predicted latencies at the current load if all sequences made the same choice: a step without
     * speculation, a step with 2^size_index draft tokens per sequence, and the draft pass. */
    double baseline_step_s, tree_step_s[TREE_SIZE_COUNT], draft_s;
    /* Nodes at or below this threshold are not candidates for verification. */
    double min_acceptance_probability;
    double exploration_budget_s,
        exploration_cost_s; /* time accrued for exploration, and the time of one draft */
    /* Only sequences with last_draft_step <= this may explore, which gives round-robin order. */
    int64_t oldest_draft_step;
};

int32_t speculation_config_get_block_rows(const speculation_config *config) {
    return MIN(config->block_size, BATCH_MAX_TREE_DEPTH + 1);
}

speculation_policy *speculation_policy_create(const speculation_config *config) {
    speculation_policy *policy = mem_alloc(1, sizeof *policy);
    policy->config = *config;
    latency_model_init(&policy->verify_latency, config->verify_s, config->row_cost_fraction,
                       config->kv_token_cost_fraction);
    latency_model_add_moe_prior(&policy->verify_latency, config->expert_cost_fraction,
                                config->expert_selection_probability);
    latency_model_init(&policy->draft_latency, config->draft_s, config->row_cost_fraction,
                       config->kv_token_cost_fraction);
    return policy;
}

void speculation_policy_destroy(speculation_policy *policy) {
    if (!policy) return;
    vec_free(&policy->candidates);
    free(policy);
}

void sequence_draft_state_free(sequence_draft_state *state) {
    ngram_proposer_free(&state->ngram);
}

/* Selecting the rows to verify */

static int compare_candidates(const void *a, const void *b) {
    const candidate_node *x = a, *y = b;
    if (x->acceptance_probability != y->acceptance_probability)
        return x->acceptance_probability < y->acceptance_probability ? 1 : -1;
    return x->node != y->node ? x->node - y->node : x->sequence_index - y->sequence_index;
}

/* Exploration for the latency model, which can learn the per-row cost only if the row count varies.
 * Returns a multiplier for the predicted cost of draft rows: below 1 on one step and above 1 on the
 * next, in every 3 steps during warm-up and in every 16 afterwards. Throughput is flat near the
 * optimal row count, so this costs little. Only decode-only steps give a sample and advance the
 * phase. */
static double get_exploration_multiplier(const speculation_policy *policy) {
    int64_t sample_count = policy->verify_latency.sample_count;
    bool is_warmup = sample_count < WARMUP_STEP_COUNT;
    int64_t phase = sample_count % (is_warmup ? 3 : 16);
    return phase == 1 ? (is_warmup ? 0.3 : 0.6) : phase == 2 ? 1.6 : 1;
}

/* Sorts the draft tokens of all sequences by acceptance probability, and selects the prefix that
 * maximizes expected tokens per second. On entry, each state's row_count is at most its equal share
 * of load.max_rows. */
static void select_rows(speculation_policy *policy, const speculation_input *inputs,
                        int32_t sequence_count, scheduler_load load, double draft_s) {
    /* Include the prefill rows: they move the pass from memory-bound towards compute-bound, which
     * raises the marginal cost of a draft row. */
    pass_shape shape = {.row_count = sequence_count + load.prefill_row_count};
    double root_only_s = latency_model_predict(&policy->verify_latency, shape),
           cost_multiplier = load.prefill_row_count ? 1 : get_exploration_multiplier(policy);
    double expected_tokens = 0;
    int32_t min_rows = policy->config.always_draft
                           ? MAX(speculation_config_get_block_rows(&policy->config), 1)
                           : 1;
    int32_t row_budget = load.max_rows;
    policy->candidates.n = 0;
    for (int32_t i = 0; i < sequence_count; i++) {
        sequence_draft_state *state = inputs[i].state;
        const draft_tree *tree = &state->tree;
        int32_t node_count = MIN(tree->node_count, policy->config.tree_rows);
        state->row_count = MIN(state->row_count, MIN(min_rows, node_count));
        row_budget -= state->row_count;
        shape.row_count += state->row_count - 1;
        shape.query_key_pair_count += (state->row_count - 1.0) * inputs[i].token_count;
        for (int32_t node = 0; node < state->row_count; node++)
            expected_tokens += tree->nodes[node].acceptance_probability;
        for (int32_t node = state->row_count;
             node < node_count &&
             tree->nodes[node].acceptance_probability > policy->min_acceptance_probability;
             node++) {
            vec_push(&policy->candidates,
                     (candidate_node){tree->nodes[node].acceptance_probability, i, node});
        }
    }
    if (!policy->candidates.n) return;
    qsort(policy->candidates.items, policy->candidates.n, sizeof(candidate_node),
          compare_candidates);
    /* fixed_step_s is the latency that does not depend on the selection. An accepted token saves a
     * later step, so it is these sequences' share of a step at the predicted load. */
    double fixed_step_s =
        policy->baseline_step_s * sequence_count / load.expected_batch_size + draft_s;
    double best_throughput =
        expected_tokens /
        (fixed_step_s +
         cost_multiplier * (latency_model_predict(&policy->verify_latency, shape) - root_only_s));
    size_t selected_count = 0;
    for (size_t i = 0; i < MIN(policy->candidates.n, (size_t)row_budget); i++) {
        expected_tokens += policy->candidates.items[i].acceptance_probability;
        shape.row_count++;
        shape.query_key_pair_count +=
            inputs[policy->candidates.items[i].sequence_index].token_count;
        double draft_rows_s = latency_model_predict(&policy->verify_latency, shape) - root_only_s;
        double throughput = expected_tokens / (fixed_step_s + cost_multiplier * draft_rows_s);
        if (throughput <= best_throughput) continue;
        best_throughput = throughput;
        selected_count = i + 1;
    }
    for (size_t i = 0; i < selected_count; i++)
        inputs[policy->candidates.items[i].sequence_index].state->row_count++;
}

/* Deciding whether to run the draft model */

static int32_t get_draft_token_count(const speculation_policy *policy, int size_index) {
    return MIN(1 << size_index, policy->config.tree_rows - 1);
}

/* `baseline` has one row per sequence. */
static pass_shape scale_rows(pass_shape baseline, double rows_per_sequence) {
    return (pass_shape){baseline.row_count * rows_per_sequence, baseline.kv_token_count,
                        baseline.kv_token_count * rows_per_sequence};
}

/* The latency of a draft pass over draft_count sequences of the mean length. */
static double predict_draft_latency(const speculation_policy *policy, pass_shape baseline,
                                    int32_t draft_count) {
    pass_shape drafted_subset = {.row_count = draft_count,
                                 .kv_token_count =
                                     baseline.kv_token_count / baseline.row_count * draft_count};
    return draft_count
               ? latency_model_predict(&policy->draft_latency,
                                       scale_rows(drafted_subset, policy->config.block_size))
               : 0;
}

static void update_latency_estimates(speculation_policy *policy, pass_shape baseline,
                                     int32_t max_rows) {
    policy->baseline_step_s = latency_model_predict(&policy->verify_latency, baseline);
    policy->min_acceptance_probability = 1;
    /* During warm-up, halve the predicted cost of draft rows. Otherwise a pessimistic prior could
     * disable drafting, and the latency model would never get the samples that correct it. */
    double cost_multiplier = policy->verify_latency.sample_count < WARMUP_STEP_COUNT ? 0.5 : 1;
    for (int size_index = 0; size_index < TREE_SIZE_COUNT; size_index++) {
        pass_shape shape = scale_rows(baseline, 1 + get_draft_token_count(policy, size_index));
        double draft_rows_s =
            cost_multiplier *
            (latency_model_predict(&policy->verify_latency, shape) - policy->baseline_step_s);
        policy->tree_step_s[size_index] =
            shape.row_count > max_rows ? INFINITY : policy->baseline_step_s + draft_rows_s;
        /* The threshold is a quarter of the lowest break-even probability: the latency of one draft
         * row per sequence, divided by baseline_step_s. */
        policy->min_acceptance_probability =
            fmin(policy->min_acceptance_probability, 0.25 * draft_rows_s / policy->baseline_step_s /
                                                         get_draft_token_count(policy, size_index));
    }
    policy->draft_s = predict_draft_latency(policy, baseline, (int32_t)baseline.row_count);
    policy->exploration_cost_s = predict_draft_latency(policy, baseline, 1);
    policy->exploration_budget_s =
        fmin(policy->exploration_budget_s + EXPLORATION_TIME_FRACTION * policy->baseline_step_s,
             2 * policy->exploration_cost_s);
}

/* Compares tokens per second with and without the draft model, each at its best tree size. */
static bool is_drafting_beneficial(const speculation_policy *policy,
                                   const accept_length_averages *accept_length_average) {
    double throughput_with_draft = 0, throughput_without_draft = 1 / policy->baseline_step_s;
    for (int size_index = 0; size_index < TREE_SIZE_COUNT; size_index++) {
        throughput_with_draft =
            fmax(throughput_with_draft, (1 + accept_length_average->accept_length[1][size_index]) /
                                            (policy->tree_step_s[size_index] + policy->draft_s));
        throughput_without_draft = fmax(throughput_without_draft,
                                        (1 + accept_length_average->accept_length[0][size_index]) /
                                            policy->tree_step_s[size_index]);
    }
    return throughput_with_draft > throughput_without_draft;
}

/* trees[0] has only the n-gram proposal; trees[1] also has the draft model's. */
static void update_accept_length_average(const speculation_policy *policy,
                                         accept_length_averages *accept_length_average,
                                         const draft_tree *const trees[2], int32_t window_size) {
    /* While drafting is not beneficial, samples come only from exploration, so use a short
     * window. */
    accept_length_average->sample_count =
        MIN(accept_length_average->sample_count + 1,
            is_drafting_beneficial(policy, accept_length_average) ? window_size
                                                                  : SHORT_ACCEPT_LENGTH_WINDOW);
    for (int use_draft = 0; use_draft < 2; use_draft++) {
        float accept_length = 0;
        for (int32_t size_index = 0, node = 1; size_index < TREE_SIZE_COUNT; size_index++) {
            for (; node <= get_draft_token_count(policy, size_index) &&
                   node < trees[use_draft]->node_count;
                 node++) {
                accept_length += trees[use_draft]->nodes[node].acceptance_probability;
            }
            accept_length_average->accept_length[use_draft][size_index] +=
                (accept_length - accept_length_average->accept_length[use_draft][size_index]) /
                (float)accept_length_average->sample_count;
        }
    }
}

static bool should_draft(speculation_policy *policy, const sequence_draft_state *state) {
    if (policy->config.always_draft) return true;
    if (!policy->accept_length_average.sample_count)
        return policy->cold_start_draft_count++ < MAX_COLD_START_DRAFTS;
    if (is_drafting_beneficial(policy, state->accept_length_average.sample_count
                                           ? &state->accept_length_average
                                           : &policy->accept_length_average))
        return true;
    /* Explore, if this sequence has gone longest without a draft and the budget allows it. */
    if (state->last_draft_step > policy->oldest_draft_step ||
        policy->exploration_budget_s < policy->exploration_cost_s)
        return false;
    policy->exploration_budget_s -= policy->exploration_cost_s;
    return true;
}

/* Adds the n-gram proposal to the tree, ranks all nodes, and updates the acceptance length averages
 * if the tree includes a proposal from the draft model. */
static void finalize_tree(speculation_policy *policy, const speculation_input *input) {
    sequence_draft_state *state = input->state;
    int32_t max_depth = MIN(input->remaining_token_count - 1, BATCH_MAX_TREE_DEPTH);
    ngram_match match = ngram_proposer_find_match(&state->ngram, input->tokens, input->token_count);
    draft_tree_add_ngram_match(&state->tree, match, input->tokens, input->token_count, max_depth);
    draft_tree_rank_nodes(&state->tree, &policy->calibration);
    /* Near max_tokens the depth limit caps the acceptance length, which would bias the averages. */
    if (!state->has_proposal || max_depth < MIN_SAMPLE_DEPTH) return;
    draft_tree ngram_only_tree;
    draft_tree_init(&ngram_only_tree, state->tree.nodes[0].token, input->do_sample);
    draft_tree_add_ngram_match(&ngram_only_tree, match, input->tokens, input->token_count,
                               max_depth);
    draft_tree_rank_nodes(&ngram_only_tree, &policy->calibration);
    if (!state->accept_length_average.sample_count) {
        state->accept_length_average = policy->accept_length_average;
        state->accept_length_average.sample_count =
            MIN(policy->accept_length_average.sample_count, SHORT_ACCEPT_LENGTH_WINDOW);
    }
    const draft_tree *const trees[] = {&ngram_only_tree, &state->tree};
    update_accept_length_average(policy, &state->accept_length_average, trees,
                                 SEQUENCE_ACCEPT_LENGTH_WINDOW);
    update_accept_length_average(policy, &policy->accept_length_average, trees,
                                 GLOBAL_ACCEPT_LENGTH_WINDOW);
}

static void select_rows_adaptively(speculation_policy *policy, const speculation_input *inputs,
                                   int32_t sequence_count, scheduler_load load) {
    double kv_token_count = (double)load.expected_batch_size * load.mean_sequence_length;
    pass_shape baseline = {load.expected_batch_size, kv_token_count, kv_token_count};
    update_latency_estimates(policy, baseline, MAX(load.max_rows, load.expected_batch_size));
    int32_t drafted_count = 0;
    policy->oldest_draft_step = policy->step;
    for (int32_t i = 0; i < sequence_count; i++) {
        drafted_count += inputs[i].state->has_proposal;
        policy->oldest_draft_step =
            MIN(policy->oldest_draft_step, inputs[i].state->last_draft_step);
        finalize_tree(policy, &inputs[i]);
    }
    select_rows(policy, inputs, sequence_count, load,
                predict_draft_latency(policy, baseline, drafted_count));
}

void speculation_policy_select_rows(speculation_policy *policy, const speculation_input *inputs,
                                    int32_t sequence_count, scheduler_load load) {
    policy->step++;
    policy->cold_start_draft_count = 0;
    int32_t extra_row_count = load.max_rows - sequence_count;
    for (int32_t i = 0; i < sequence_count; i++) {
        sequence_draft_state *state = inputs[i].state;
        draft_tree_init(&state->tree, inputs[i].tokens[inputs[i].token_count - 1],
                        inputs[i].do_sample);
        state->includes_proposal = state->has_proposal;
        if (state->has_proposal) {
            draft_tree_add_proposal(&state->tree, &state->last_proposal,
                                    inputs[i].remaining_token_count - 1);
        }
        /* SPECULATE_CHAIN and SPECULATE_TREE verify the whole proposal, up to an equal share of the
         * row budget. SPECULATE_AUTO revises row_count below. */
        state->row_count = MIN(state->tree.node_count, 1 + extra_row_count / (sequence_count - i));
        extra_row_count -= state->row_count - 1;
    }
    if (policy->config.mode == SPECULATE_AUTO && load.expected_batch_size)
        select_rows_adaptively(policy, inputs, sequence_count, load);
    for (int32_t i = 0; i < sequence_count; i++) inputs[i].state->has_proposal = false;
}

batch_draft speculation_policy_select_draft(speculation_policy *policy, sequence_draft_state *state,
                                            int32_t remaining_token_count) {
    const speculation_config *config = &policy->config;
    batch_draft draft = {.is_chain = config->mode == SPECULATE_CHAIN,
                         .noise_weight = GUMBEL_NOISE_WEIGHT};
    /* This step and the next each emit at least one token, so a proposal helps only if three or
     * more remain. */
    if (!config->block_size || remaining_token_count < 3) return draft;
    if (config->mode == SPECULATE_AUTO && !should_draft(policy, state)) return draft;
    state->last_draft_step = policy->step;
    draft.node_count =
        (draft.is_chain ? speculation_config_get_block_rows(config) : config->tree_rows) - 1;
    return draft;
}

void speculation_policy_record_tokens(speculation_policy *policy, const sequence_draft_state *state,
                                      const int32_t *tokens, int32_t token_count) {
    if (policy->config.mode == SPECULATE_AUTO)
        calibration_update(&policy->calibration, &state->tree, tokens, token_count);
}

void speculation_policy_record_latency(speculation_policy *policy, pass_shape target_shape,
                                       pass_shape draft_shape, double verify_s, double draft_s) {
    if (policy->config.mode != SPECULATE_AUTO) return;
    /* draft_s includes writing the draft model's KV cache from the target's hidden states, which
     * happens in every step. Without a draft pass, attribute it to verification. */
    latency_model_update(&policy->verify_latency, target_shape,
                         verify_s + (draft_shape.row_count > 0 ? 0 : draft_s));
    if (draft_shape.row_count > 0)
        latency_model_update(&policy->draft_latency, draft_shape, draft_s);
}
