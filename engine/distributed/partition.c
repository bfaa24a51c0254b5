#include "engine/distributed/partition.h"

#include <math.h>

#include "base/mem.h"

typedef struct {
    const partition_problem *problem;
    layer_cost *prefix_sums; /* [layer_count + 1] exclusive prefix sums of the layer costs */
} partition_solver;

/* The cost of layers [first, end) on `stage`: its load, at most 1, if it has capacity for
 * token_count tokens; otherwise 2 plus the number of missing tokens. */
static double get_stage_cost(const partition_solver *s, int32_t stage, int32_t first, int32_t end) {
    const partition_problem *p = s->problem;
    const layer_cost *a = &s->prefix_sums[first], *b = &s->prefix_sums[end],
                     *total = &s->prefix_sums[p->layer_count];
    double token_capacity = (p->available_bytes[stage] - (b->fixed_bytes - a->fixed_bytes)) /
                            fmax(b->token_bytes - a->token_bytes, 1);
    if (token_capacity < p->token_count) return 2 + p->token_count - token_capacity;
    return fmax((b->decode_time - a->decode_time) / total->decode_time,
                (b->prefill_time - a->prefill_time) / total->prefill_time);
}

/* Dynamic programming. If max_cost is infinite, minimizes the maximum stage cost. Otherwise
 * minimizes the sum of squared costs, which balances the stages, subject to no cost exceeding
 * max_cost. Returns the minimum. */
static double solve(const partition_solver *s, double max_cost, int32_t *ends) {
    int32_t layer_count = s->problem->layer_count, stage_count = s->problem->stage_count,
            width = layer_count + 1;
    /* Both are [stages used][layers covered]. */
    double *best = mem_alloc((size_t)(stage_count + 1) * (size_t)width, sizeof *best);
    int32_t *start = mem_alloc((size_t)(stage_count + 1) * (size_t)width, sizeof *start);
    for (int32_t i = 1; i < (stage_count + 1) * width; i++) best[i] = INFINITY;
    for (int32_t stage = 0; stage < stage_count; stage++) {
        for (int32_t end = stage + 1; end <= layer_count; end++) {
            int32_t offset = (stage + 1) * width + end;
            for (int32_t first = stage; first < end; first++) {
                double stage_cost = get_stage_cost(s, stage, first, end),
                       previous_score = best[stage * width + first];
                double score = isinf(max_cost) ? fmax(previous_score, stage_cost)
                                               : previous_score + stage_cost * stage_cost;
                if (stage_cost > max_cost || score >= best[offset]) continue;
                best[offset] = score;
                start[offset] = first;
            }
        }
    }
    for (int32_t stage = stage_count, end = layer_count; stage > 0; stage--) {
        ends[stage - 1] = end;
        end = start[stage * width + end];
    }
    double score = best[stage_count * width + layer_count];
    free(best);
    free(start);
    return score;
}

void partition_layers(const partition_problem *problem, int32_t *ends) {
    partition_solver s = {problem,
                          mem_alloc((size_t)problem->layer_count + 1, sizeof *s.prefix_sums)};
    for (int32_t i = 0; i < problem->layer_count; i++) {
        layer_cost sum = s.prefix_sums[i], next = problem->layers[i];
        s.prefix_sums[i + 1] =
            (layer_cost){sum.fixed_bytes + next.fixed_bytes, sum.token_bytes + next.token_bytes,
                         sum.decode_time + next.decode_time, sum.prefill_time + next.prefill_time};
    }
    solve(&s, solve(&s, INFINITY, ends), ends);
    free(s.prefix_sums);
}
