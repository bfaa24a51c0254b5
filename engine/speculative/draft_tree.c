#include "engine/speculative/draft_tree.h"

#include <math.h>

constexpr int PROBABILITY_BIN_COUNT = 12;
constexpr int MATCH_BIN_COUNT = 10;
/* Classes of nodes from the draft model alone: [3 depth bins][probability bin]. */
constexpr int FIRST_DRAFT_CLASS = 0;
/* Nodes from both proposers: [5 match length bins][probability bin]. */
constexpr int FIRST_AGREEMENT_CLASS = 3 * PROBABILITY_BIN_COUNT;
/* Nodes from the n-gram proposer alone: [has_siblings][match length bin]. */
constexpr int FIRST_NGRAM_CLASS = FIRST_AGREEMENT_CLASS + 5 * PROBABILITY_BIN_COUNT;
static_assert(FIRST_NGRAM_CLASS + 2 * MATCH_BIN_COUNT <= CALIBRATION_CLASS_COUNT,
              "CALIBRATION_CLASS_COUNT is too small");

/* Additive smoothing: a pseudo-count added to both sums of a class. */
constexpr float PRIOR_COUNT = 1.0f;
constexpr float COUNT_DECAY = 0.985f; /* per update of a class */

static int32_t get_probability_bin(float draft_probability) {
    static const float EDGES[PROBABILITY_BIN_COUNT - 1] = {0.005f, 0.02f, 0.05f, 0.1f,  0.2f, 0.35f,
                                                           0.5f,   0.7f,  0.85f, 0.95f, 0.99f};
    int32_t bin = 0;
    while (bin < PROBABILITY_BIN_COUNT - 1 && draft_probability > EDGES[bin]) bin++;
    return bin;
}

static int32_t get_match_bin(int32_t length) {
    static const int32_t EDGES[MATCH_BIN_COUNT - 1] = {
        1, 2, 3, 4, 6, 8, 12, 20, NGRAM_MAX_MATCH_LENGTH - 1};
    int32_t bin = 0;
    while (bin < MATCH_BIN_COUNT - 1 && length > EDGES[bin]) bin++;
    return bin;
}

void draft_tree_init(draft_tree *tree, int32_t root_token, bool do_sample) {
    tree->node_count = 1;
    tree->do_sample = do_sample;
    tree->nodes[0] = (draft_token){.token = root_token, .parent = -1, .acceptance_probability = 1};
}

void draft_tree_add_proposal(draft_tree *tree, const proposal *source, int32_t max_depth) {
    int32_t node_of_row[BATCH_MAX_TREE_ROWS] = {};
    for (int32_t i = 0; i < source->node_count; i++) {
        const draft_proposal_node *node = &source->nodes[i];
        int32_t parent = node_of_row[node->parent];
        node_of_row[i + 1] = -1;
        if (parent < 0 || tree->nodes[parent].depth >= max_depth) continue;
        int32_t depth = tree->nodes[parent].depth + 1;
        float draft_probability =
            expf(node->logprob - (parent ? source->nodes[node->parent - 1].logprob : 0));
        int32_t depth_bin = (depth > 1) + (depth > 4);
        node_of_row[i + 1] = tree->node_count;
        tree->nodes[tree->node_count++] = (draft_token){
            .token = node->token,
            .parent = parent,
            .depth = depth,
            .calibration_class = FIRST_DRAFT_CLASS + depth_bin * PROBABILITY_BIN_COUNT +
                                 get_probability_bin(draft_probability),
            .draft_probability = draft_probability};
    }
}

/* The index of the child of `parent` that has `token`, or 0. */
static int32_t find_child(const draft_tree *tree, int32_t parent, int32_t token,
                          bool *has_children) {
    *has_children = false;
    for (int32_t i = parent + 1; i < tree->node_count; i++) {
        if (tree->nodes[i].parent != parent) continue;
        *has_children = true;
        if (tree->nodes[i].token == token) return i;
    }
    return 0;
}

void draft_tree_add_ngram_match(draft_tree *tree, ngram_match match, const int32_t *tokens,
                                int32_t token_count, int32_t max_depth) {
    /* A continuation that reaches the end of the sequence repeats with this period. */
    int32_t period = token_count - match.continuation;
    for (int32_t depth = 0, parent = 0; match.length && depth < max_depth; depth++) {
        int32_t token = tokens[match.continuation + depth % period];
        int32_t length = MIN(match.length + depth, NGRAM_MAX_MATCH_LENGTH);
        /* A heuristic that grows with the match length; calibration corrects it. */
        float draft_probability = (float)length / (float)(length + 2);
        bool has_siblings;
        int32_t child = find_child(tree, parent, token, &has_siblings);
        if (child) {
            draft_token *shared_node = &tree->nodes[child];
            shared_node->calibration_class = FIRST_AGREEMENT_CLASS +
                                             get_match_bin(length) / 2 * PROBABILITY_BIN_COUNT +
                                             get_probability_bin(shared_node->draft_probability);
            /* Noisy-OR of the two proposers, with the n-gram probability halved. */
            shared_node->draft_probability =
                1 - (1 - shared_node->draft_probability) * (1 - draft_probability / 2);
        } else {
            child = tree->node_count++;
            tree->nodes[child] = (draft_token){
                .token = token,
                .parent = parent,
                .depth = depth + 1,
                .calibration_class =
                    FIRST_NGRAM_CLASS + has_siblings * MATCH_BIN_COUNT + get_match_bin(length),
                .draft_probability = has_siblings ? draft_probability / 4 : draft_probability};
        }
        parent = child;
    }
}

void draft_tree_rank_nodes(draft_tree *tree, const calibration *c) {
    const float *predicted_count = c->predicted_count[tree->do_sample],
                *accepted_count = c->accepted_count[tree->do_sample];
    int32_t order[DRAFT_TREE_MAX_NODES] = {}, sorted_index[DRAFT_TREE_MAX_NODES];
    for (int32_t i = 1; i < tree->node_count; i++) {
        draft_token *node = &tree->nodes[i];
        float conditional_probability = node->draft_probability *
                                        (accepted_count[node->calibration_class] + PRIOR_COUNT) /
                                        (predicted_count[node->calibration_class] + PRIOR_COUNT);
        node->acceptance_probability =
            tree->nodes[node->parent].acceptance_probability * fminf(conditional_probability, 1);
        /* Stable insertion sort. No child's probability exceeds its parent's, so parents stay
         * first. */
        int32_t index = i;
        for (; index > 1 &&
               tree->nodes[order[index - 1]].acceptance_probability < node->acceptance_probability;
             index--)
            order[index] = order[index - 1];
        order[index] = i;
    }
    draft_token unsorted[DRAFT_TREE_MAX_NODES];
    memcpy(unsorted, tree->nodes, (size_t)tree->node_count * sizeof *unsorted);
    tree->node_count = MIN(tree->node_count, BATCH_MAX_TREE_ROWS);
    for (int32_t i = 0; i < tree->node_count; i++) {
        sorted_index[order[i]] = i;
        tree->nodes[i] = unsorted[order[i]];
        if (i) tree->nodes[i].parent = sorted_index[tree->nodes[i].parent];
    }
}

void calibration_update(calibration *c, const draft_tree *tree, const int32_t *tokens,
                        int32_t token_count) {
    float *predicted_count = c->predicted_count[tree->do_sample],
          *accepted_count = c->accepted_count[tree->do_sample];
    bool on_path[DRAFT_TREE_MAX_NODES] = {true};
    for (int32_t i = 1; i < tree->node_count; i++) {
        const draft_token *node = &tree->nodes[i];
        if (!on_path[node->parent] || node->depth > token_count) continue;
        on_path[i] = node->token == tokens[node->depth - 1];
        /* Low-probability nodes are rarely accepted, so their counts decay more slowly. */
        float decay = 1 - (1 - COUNT_DECAY) * fminf(4 * node->draft_probability + 0.02f, 1);
        predicted_count[node->calibration_class] =
            predicted_count[node->calibration_class] * decay + node->draft_probability;
        accepted_count[node->calibration_class] =
            accepted_count[node->calibration_class] * decay + (float)on_path[i];
    }
}
