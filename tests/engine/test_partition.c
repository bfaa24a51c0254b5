/* Compares partition_layers with exhaustive search. */
#include <math.h>

#include "base/mem.h"
#include "engine/distributed/partition.h"
#include "tests/support/testing.h"

constexpr int MAX_LAYERS = 10;

typedef struct {
    double token_capacity, load; /* minimum and maximum over the stages */
} partition_score;

/* Bit i of `boundary_mask` is set if a stage ends after layer i. */
static partition_score score_partition(const partition_problem *p, unsigned boundary_mask) {
    double decode_time = 0, prefill_time = 0;
    for (int32_t i = 0; i < p->layer_count; i++) {
        decode_time += p->layers[i].decode_time;
        prefill_time += p->layers[i].prefill_time;
    }
    partition_score worst = {INFINITY, 0};
    layer_cost stage_cost = {};
    for (int32_t i = 0, stage = 0; i < p->layer_count; i++) {
        stage_cost.fixed_bytes += p->layers[i].fixed_bytes;
        stage_cost.token_bytes += p->layers[i].token_bytes;
        stage_cost.decode_time += p->layers[i].decode_time;
        stage_cost.prefill_time += p->layers[i].prefill_time;
        if (!(boundary_mask >> i & 1)) continue;
        double token_capacity =
            (p->available_bytes[stage++] - stage_cost.fixed_bytes) / stage_cost.token_bytes;
        worst.token_capacity = fmin(worst.token_capacity, fmin(token_capacity, p->token_count));
        worst.load = fmax(worst.load, stage_cost.decode_time / decode_time);
        worst.load = fmax(worst.load, stage_cost.prefill_time / prefill_time);
        stage_cost = (layer_cost){};
    }
    return worst;
}

TEST(partition_is_optimal_in_capacity_then_load) {
    uint64_t random = 1;
    int32_t insufficient_count = 0, case_count = 2000;
    for (int32_t trial = 0; trial < case_count; trial++) {
        layer_cost layers[MAX_LAYERS];
        double available_bytes[MAX_LAYERS];
        int32_t layer_count = 1 + random_below(&random, MAX_LAYERS), ends[MAX_LAYERS];
        partition_problem p = {layers, layer_count, 1 + random_below(&random, layer_count),
                               available_bytes, 50};
        for (int32_t i = 0; i < layer_count; i++) {
            layers[i] = (layer_cost){random_below(&random, 200), 1 + random_below(&random, 3),
                                     1 + random_below(&random, 9), 1 + random_below(&random, 9)};
            available_bytes[i] = 200 + random_below(&random, 900);
        }
        partition_layers(&p, ends);
        unsigned chosen = 0;
        for (int32_t i = 0; i < p.stage_count; i++) {
            assert_true(ends[i] > (i ? ends[i - 1] : 0));
            chosen |= 1U << (ends[i] - 1);
        }
        assert_int_equal(ends[p.stage_count - 1], layer_count);
        partition_score actual = score_partition(&p, chosen);
        insufficient_count += actual.token_capacity < p.token_count;
        for (unsigned boundary_mask = 1U << (layer_count - 1); boundary_mask < 1U << layer_count;
             boundary_mask++) {
            if (__builtin_popcount(boundary_mask) != p.stage_count) continue;
            partition_score alternative = score_partition(&p, boundary_mask);
            assert_true(alternative.token_capacity <= actual.token_capacity + 1e-9);
            if (alternative.token_capacity == p.token_count)
                assert_true(alternative.load >= actual.load - 1e-9);
        }
    }
    assert_in_range(insufficient_count, case_count / 10,
                    case_count * 9 / 10); /* Covers sufficient and insufficient memory. */
}

TEST(stages_other_than_the_bottleneck_are_balanced) {
    layer_cost layers[10];
    for (int32_t i = 0; i < 10; i++) layers[i] = (layer_cost){1, 1, i == 9 ? 100 : 1, 1};
    const double available_bytes[] = {INFINITY, INFINITY, INFINITY, INFINITY};
    int32_t ends[4];
    partition_layers(&(partition_problem){layers, 10, 4, available_bytes, 1}, ends);
    assert_memory_equal(ends, ((int32_t[]){3, 6, 9, 10}), sizeof ends);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(partition_is_optimal_in_capacity_then_load),
        cmocka_unit_test(stages_other_than_the_bottleneck_are_balanced)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
