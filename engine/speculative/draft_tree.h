/* draft_tree.h: a sequence's tree of draft tokens, merged from the draft model and the n-gram
 * proposer, with a calibrated acceptance probability for each node. */
#pragma once

#include "engine/speculative/ngram_proposer.h"
#include "kernels/batch/batch.h"

constexpr int DRAFT_TREE_MAX_NODES = BATCH_MAX_TREE_ROWS + BATCH_MAX_TREE_DEPTH;
constexpr int CALIBRATION_CLASS_COUNT = 160;

typedef struct {
    int32_t token, parent, depth; /* node 0 is the root: the last emitted token */
    int32_t calibration_class;    /* nodes of one class share a calibration factor */
    float draft_probability; /* the proposer's uncalibrated P(accepted given parent accepted) */
    float acceptance_probability; /* calibrated P(the whole path to this node is accepted) */
} draft_token;

/* Parents come before their children. */
typedef struct {
    int32_t node_count; /* root included */
    bool do_sample;     /* temperature > 0 */
    draft_token nodes[DRAFT_TREE_MAX_NODES];
} draft_tree;

/* Online calibration. For each class, exponentially decayed sums of draft_probability
 * (predicted_count) and of matches with the target's token (accepted_count). Their ratio scales
 * draft_probability. All zeros gives a ratio of 1. */
typedef struct {
    /* [do_sample][calibration_class] */
    float predicted_count[2][CALIBRATION_CLASS_COUNT], accepted_count[2][CALIBRATION_CLASS_COUNT];
} calibration;

void draft_tree_init(draft_tree *tree, int32_t root_token, bool do_sample);
/* These add nodes down to max_depth. Add the proposal first; its nodes keep their order. */
void draft_tree_add_proposal(draft_tree *tree, const proposal *source, int32_t max_depth);
void draft_tree_add_ngram_match(draft_tree *tree, ngram_match match, const int32_t *tokens,
                                int32_t token_count, int32_t max_depth);
/* Sets each node's acceptance_probability, sorts the nodes by it in descending order, and keeps at
 * most BATCH_MAX_TREE_ROWS. Every prefix of the result is a tree. */
void draft_tree_rank_nodes(draft_tree *tree, const calibration *c);

/* Compares the nodes with the tokens that were emitted after the root. This needs no logits, so
 * nodes that were not verified also update the calibration. */
void calibration_update(calibration *c, const draft_tree *tree, const int32_t *tokens,
                        int32_t token_count);
