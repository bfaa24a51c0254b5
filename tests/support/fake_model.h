/* fake_model.h: executes batches without weights, and fails the test if a row would read the wrong
 * KV or recurrent state. A KV slot holds a hash of all tokens up to and including its own, and the
 * next token is a function of that hash. */
#pragma once
#include "engine/scheduler.h"

constexpr int FAKE_VOCAB_SIZE = 64;
constexpr double FAKE_EXPERT_SELECTION_PROBABILITY = 8.0 / 128;

typedef struct {
    scheduler_config config;
    uint64_t *kv, *draft_kv; /* one hash per KV slot */
    /* per state slot: the hash after each row of its last tree */
    uint64_t (*states)[BATCH_MAX_TREE_ROWS];
    uint64_t random;
    int32_t draft_accuracy_percent;   /* how often the draft's top candidate is correct */
    int32_t draft_confidence_percent; /* the probability that the draft reports for it */
    bool is_markov; /* the next token depends only on the previous one, so the output cycles */
    /* a target pass takes 1 + row_s * rows; a draft pass, draft_s times that */
    double row_s, draft_s;
    double expert_s; /* added per active expert, in units of the experts that one row selects */
    double elapsed_s;
} fake_model;

fake_model fake_model_create(const scheduler_config *config);
void fake_model_free(fake_model *m);
void fake_model_run(fake_model *m, const batch_header *p, step_result *result);
/* Appends the model's next n tokens to `tokens`. */
void fake_model_generate(const fake_model *m, int_vec *tokens, int32_t n);
