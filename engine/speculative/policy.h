/* policy.h: adaptive speculative decoding.
 *
 * At each step the policy selects the draft tokens to verify, and the sequences for which to run
 * the draft model. SPECULATE_AUTO maximizes expected tokens per second, from calibrated acceptance
 * probabilities (draft_tree.h) and online latency models (latency_model.h). The other modes use a
 * fixed chain or tree size. These choices affect only speed, never the output. Not thread-safe.
 *
 * A row is one token of a forward pass. Names that end in _s are in seconds. */
#pragma once
#include "engine/config.h"
#include "engine/speculative/draft_tree.h"
#include "engine/speculative/latency_model.h"

typedef struct {
    speculate_mode mode;
    /* rows per forward pass of the block draft model; 0 without a draft model */
    int32_t block_size;
    int32_t tree_rows; /* maximum rows verified per sequence, including the root */
    /* SPECULATE_AUTO drafts at every step and verifies at least one draft block */
    bool always_draft;
    /* Priors for the latency models; see latency_model_init. verify_s and draft_s are the latencies
     * of a one-row pass of the target and of the draft model. */
    double verify_s, draft_s, row_cost_fraction, kv_token_cost_fraction;
    /* see latency_model_add_moe_prior; zeros for a dense model */
    double expert_cost_fraction, expert_selection_probability;
} speculation_config;

/* The policy evaluates tree sizes of 1, 2, 4, ... draft tokens (2^size_index). */
constexpr int TREE_SIZE_COUNT = 7;

/* accept_length[use_draft][i]: moving average of the expected accepted tokens per step when the top
 * 2^i draft tokens are verified. use_draft is 0 for n-gram proposals alone, and 1 with the draft
 * model's proposal too. It contains no latencies, so it remains valid when the batch size or the
 * device's speed changes. */
typedef struct {
    float accept_length[2][TREE_SIZE_COUNT];
    int32_t sample_count; /* effective window: a new sample has weight 1 / sample_count */
} accept_length_averages;

/* Per-sequence state. Zero-initialize it, and release it with sequence_draft_state_free. */
typedef struct {
    proposal last_proposal; /* the draft model's output in the previous step, if has_proposal */
    bool has_proposal;
    ngram_proposer ngram;
    draft_tree tree;
    bool includes_proposal; /* `tree` contains the draft model's proposal */
    int32_t row_count;      /* this step verifies the first row_count nodes of `tree` */
    accept_length_averages accept_length_average;
    int64_t last_draft_step; /* the step in which the draft model last ran for this sequence */
} sequence_draft_state;

/* A sequence that decodes in this step. */
typedef struct {
    sequence_draft_state *state;
    const int32_t *tokens;
    int32_t token_count;
    int32_t remaining_token_count; /* output tokens left before max_tokens */
    bool do_sample;                /* temperature > 0 */
} speculation_input;

/* The scheduler's current and predicted load. */
typedef struct {
    int32_t max_rows; /* row budget of all decoding sequences together; at least one each */
    int32_t prefill_row_count; /* prefill rows expected in the same batch */
    /* The predicted number of sequences per batch once pending prefills finish, and their mean
     * length in tokens. */
    int32_t expected_batch_size, mean_sequence_length;
} scheduler_load;

typedef struct speculation_policy speculation_policy;

/* The rows needed to verify one whole draft block, including the root. */
int32_t speculation_config_get_block_rows(const speculation_config *config);

speculation_policy *speculation_policy_create(const speculation_config *config);
void speculation_policy_destroy(speculation_policy *policy); /* Accepts nullptr. */
void sequence_draft_state_free(sequence_draft_state *state);

/* Builds each sequence's draft tree and sets its row_count. Call it once per step, even if
 * sequence_count is 0. */
void speculation_policy_select_rows(speculation_policy *policy, const speculation_input *inputs,
                                    int32_t sequence_count, scheduler_load load);
/* Call it after speculation_policy_select_rows for each sequence that samples a token in this step.
 * Returns the proposal to request from the draft model; node_count is 0 to skip drafting. */
batch_draft speculation_policy_select_draft(speculation_policy *policy, sequence_draft_state *state,
                                            int32_t remaining_token_count);

/* Updates the calibration with the tokens that were emitted after the root of state->tree. */
void speculation_policy_record_tokens(speculation_policy *policy, const sequence_draft_state *state,
                                      const int32_t *tokens, int32_t token_count);
/* Updates the latency models with the measured times of a decode-only step. */
void speculation_policy_record_latency(speculation_policy *policy, pass_shape target_shape,
                                       pass_shape draft_shape, double verify_s, double draft_s);
