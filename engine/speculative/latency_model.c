#include "engine/speculative/latency_model.h"

#include <math.h>

#include "base/mem.h"

constexpr int TERM_COUNT = LATENCY_MODEL_TERM_COUNT;
/* Term 0 is the intercept. Slope j applies to rows 2^j to 2^(j + 1); the last is unbounded. */
constexpr int FIRST_SLOPE_TERM = 1;
constexpr int SLOPE_COUNT = TERM_COUNT - 3;
constexpr int KV_TOKEN_TERM = TERM_COUNT - 2;
constexpr int QUERY_KEY_TERM = TERM_COUNT - 1;

constexpr double MEASUREMENT_NOISE = 0.08; /* relative standard deviation of one measurement */
/* relative drift per step, common to all coefficients */
constexpr double SCALE_PROCESS_NOISE = 0.02;
/* Relative drift per step of each coefficient alone, so that no variance collapses to zero. */
constexpr double TERM_PROCESS_NOISE = 0.01;
/* A measurement is clamped to within this factor of the prediction. */
constexpr double OUTLIER_RATIO = 1.5;

static void compute_features(pass_shape shape, double *x) {
    x[0] = 1;
    for (int j = 0; j < SLOPE_COUNT; j++) {
        double start = 1 << j, rows_past_start = MAX(shape.row_count - start, 0);
        x[FIRST_SLOPE_TERM + j] =
            j + 1 < SLOPE_COUNT ? MIN(rows_past_start, start) : rows_past_start;
    }
    x[KV_TOKEN_TERM] = shape.kv_token_count;
    x[QUERY_KEY_TERM] = shape.query_key_pair_count;
}

static double dot(const double *a, const double *b) {
    double sum = 0;
    for (int i = 0; i < TERM_COUNT; i++) sum += a[i] * b[i];
    return sum;
}

/* The prior covariance has three components: one common to all terms, one common to the terms that
 * grow with row_count, and one independent for each term. */
static void reset_to_prior(latency_model *model) {
    for (int i = 0; i < TERM_COUNT; i++) {
        model->coefficients[i] = model->prior[i];
        for (int j = 0; j < TERM_COUNT; j++) {
            double prior_variance = 0.25 +
                                    (i && j && i != KV_TOKEN_TERM && j != KV_TOKEN_TERM ? 1 : 0) +
                                    (i != j ? 0
                                     : i    ? 0.25
                                            : 4);
            model->covariance[i][j] = prior_variance * model->prior[i] * model->prior[j];
        }
    }
}

void latency_model_init(latency_model *model, double pass_s, double row_cost_fraction,
                        double kv_token_cost_fraction) {
    *model = (latency_model){.prior = {pass_s}};
    for (int j = 0; j < SLOPE_COUNT; j++)
        model->prior[FIRST_SLOPE_TERM + j] = pass_s * row_cost_fraction;
    model->prior[KV_TOKEN_TERM] = pass_s * kv_token_cost_fraction;
    /* With GQA, a KV head serves several query heads. */
    model->prior[QUERY_KEY_TERM] = 4 * pass_s * kv_token_cost_fraction * row_cost_fraction;
    reset_to_prior(model);
}

void latency_model_add_moe_prior(latency_model *model, double cost_fraction,
                                 double selection_probability) {
    for (int j = 0; j < SLOPE_COUNT; j++) {
        model->prior[FIRST_SLOPE_TERM + j] +=
            model->prior[0] * cost_fraction * pow(1 - selection_probability, 1.5 * (1 << j) - 0.5);
    }
    reset_to_prior(model);
}

double latency_model_predict(const latency_model *model, pass_shape shape) {
    double x[TERM_COUNT];
    compute_features(shape, x);
    return dot(model->coefficients, x);
}

void latency_model_update(latency_model *model, pass_shape shape, double seconds) {
    double x[TERM_COUNT], cross_covariance[TERM_COUNT];
    compute_features(shape, x);
    if (!(seconds > 0)) return;
    /* The first samples rescale the prior. The very first may include page faults or CUDA graph
     * capture, so a much faster second or third sample rescales it again. */
    double ratio = seconds / dot(model->prior, x);
    model->sample_count++;
    if (model->sample_count == 1 || (model->sample_count <= 3 && ratio < 1 / OUTLIER_RATIO)) {
        for (int i = 0; i < TERM_COUNT; i++) model->prior[i] *= ratio;
        reset_to_prior(model);
        return;
    }
    /* Kalman predict step: add the process noise. */
    for (int i = 0; i < TERM_COUNT; i++) {
        for (int j = 0; j < TERM_COUNT; j++) {
            model->covariance[i][j] += SCALE_PROCESS_NOISE * SCALE_PROCESS_NOISE *
                                       model->coefficients[i] * model->coefficients[j];
        }
        double noise_stddev = TERM_PROCESS_NOISE * MAX(model->coefficients[i], model->prior[i]);
        model->covariance[i][i] += noise_stddev * noise_stddev;
    }
    /* Kalman update step. The Kalman gain is cross_covariance / innovation_variance. */
    double predicted = dot(model->coefficients, x);
    double max_ratio = model->sample_count < 12 ? 2 * OUTLIER_RATIO : OUTLIER_RATIO;
    double innovation =
        fmin(fmax(seconds, predicted / max_ratio), predicted * max_ratio) - predicted;
    for (int i = 0; i < TERM_COUNT; i++) cross_covariance[i] = dot(model->covariance[i], x);
    double innovation_variance =
        dot(cross_covariance, x) + MEASUREMENT_NOISE * MEASUREMENT_NOISE * predicted * predicted;
    for (int i = 0; i < TERM_COUNT; i++) {
        /* Clamp each coefficient to at least prior / 50. With a zero per-row cost, the policy would
         * verify every draft token regardless of its acceptance probability. */
        model->coefficients[i] =
            MAX(model->coefficients[i] + cross_covariance[i] * innovation / innovation_variance,
                model->prior[i] / 50);
        for (int j = 0; j < TERM_COUNT; j++)
            model->covariance[i][j] -=
                cross_covariance[i] * cross_covariance[j] / innovation_variance;
    }
}
