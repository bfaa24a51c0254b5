/* delta_net.c: the microkernels of the gated delta net. */
#include "kernels/backend.h"
#include "kernels/cpu/simd/vector.h"

constexpr int DIM = DELTA_HEAD_DIM;

INLINE floats sigmoid(floats x) {
    return 1 / (1 + exp2_floats(min_floats(splat(80), x * (float)-M_LOG2E)));
}

void KERNEL(apply_sigmoid_gate)(float *x, const float *gate, int32_t n) {
    for (int32_t i = 0; i < n; i += LANES) store(x + i, load(x + i) * sigmoid(load(gate + i)));
}

void KERNEL(convolve_delta_head)(const float *const *inputs, int32_t first_column,
                                 const float *weights, int32_t stride, float target_norm,
                                 float *out) {
    floats squares = {};
    for (int32_t i = first_column; i < first_column + DIM; i += LANES) {
        floats sum = {};
        UNROLLED for (int t = 0; t < DELTA_CONV_WIDTH; t++) {
            if (inputs[t])
                sum = multiply_add(load(inputs[t] + i), load(weights + t * stride + i), sum);
        }
        sum *= sigmoid(sum);
        squares = multiply_add(sum, sum, squares);
        store(out + i, sum);
    }
    if (target_norm == 0) return;
    float factor = target_norm / sqrtf(reduce_sum(squares) + 1e-6f);
    for (int32_t i = first_column; i < first_column + DIM; i += LANES)
        store(out + i, load(out + i) * factor);
}

/* Each lane is one column, so there is no horizontal reduction. Each pass uses eight independent
 * accumulators. */
void KERNEL(update_delta_state)(const cpu_delta_timestep *timestep, const float *from, float *to,
                                float *out) {
    constexpr int VECTORS = DELTA_TILE_COLS / LANES;
    constexpr int ACCUMULATOR_SETS = 8 / VECTORS;
    floats sums[ACCUMULATOR_SETS][VECTORS] = {}, delta[VECTORS];
    const float *q = timestep->q, *k = timestep->k;
    for (int32_t i = 0; i < DIM; i += ACCUMULATOR_SETS) {
        UNROLLED for (int n = 0; n < 8; n++) {
            floats s = load(from + i * DELTA_TILE_COLS + n * LANES);
            floats *sum = &sums[n / VECTORS][n % VECTORS];
            *sum = multiply_add(s, splat(k[i + n / VECTORS]), *sum);
        }
    }
    floats decay = splat(timestep->decay);
    UNROLLED for (int c = 0; c < VECTORS; c++) {
        floats prediction = {};
        UNROLLED for (int set = 0; set < ACCUMULATOR_SETS; set++) {
            prediction += sums[set][c];
            sums[set][c] = (floats){};
        }
        delta[c] = (load(timestep->v + c * LANES) - decay * prediction) * timestep->beta;
    }
    for (int32_t i = 0; i < DIM; i += ACCUMULATOR_SETS) {
        UNROLLED for (int n = 0; n < 8; n++) {
            floats s = load(from + i * DELTA_TILE_COLS + n * LANES) * decay;
            s = multiply_add(delta[n % VECTORS], splat(k[i + n / VECTORS]), s);
            store(to + i * DELTA_TILE_COLS + n * LANES, s);
            floats *sum = &sums[n / VECTORS][n % VECTORS];
            *sum = multiply_add(s, splat(q[i + n / VECTORS]), *sum);
        }
    }
    UNROLLED for (int c = 0; c < VECTORS; c++) {
        floats output = {};
        UNROLLED for (int set = 0; set < ACCUMULATOR_SETS; set++) output += sums[set][c];
        store(out + c * LANES, output);
    }
}
