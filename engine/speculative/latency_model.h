/* latency_model.h: an online model of a forward pass's latency, fitted to measured steps.
 *
 * Latency is piecewise linear in row_count, plus linear terms for KV reads and attention FLOPs. A
 * Kalman filter estimates the coefficients. It starts from a rough prior, needs no profiling run at
 * start-up, and tracks changes in the machine's speed. */
#pragma once
#include <stdint.h>

constexpr int LATENCY_MODEL_TERM_COUNT = 13;

typedef struct {
    double row_count;
    double kv_token_count;       /* KV length summed over sequences: memory traffic */
    double query_key_pair_count; /* KV length summed over rows: attention FLOPs */
} pass_shape;

typedef struct {
    double coefficients[LATENCY_MODEL_TERM_COUNT]; /* seconds per unit of each feature */
    double covariance[LATENCY_MODEL_TERM_COUNT][LATENCY_MODEL_TERM_COUNT];
    double prior[LATENCY_MODEL_TERM_COUNT];
    int64_t sample_count;
} latency_model;

/* Sets the prior. pass_s is the latency of a one-row pass. The fractions are the cost of one more
 * row and of one KV token, relative to pass_s. */
void latency_model_init(latency_model *model, double pass_s, double row_cost_fraction,
                        double kv_token_cost_fraction);
/* For an MoE model, call it after latency_model_init. cost_fraction of a one-row pass is spent
 * reading expert weights, and a row selects each expert with selection_probability. An additional
 * row costs only the experts that no other row has selected. */
void latency_model_add_moe_prior(latency_model *model, double cost_fraction,
                                 double selection_probability);
double latency_model_predict(const latency_model *model, pass_shape shape);
void latency_model_update(latency_model *model, pass_shape shape, double seconds);
