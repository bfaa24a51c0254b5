/* The integer logic of a speculative step: the batch that the builder lays out, the result of
 * tree_verify, and the trees that tree_build constructs. */
#include "tests/support/testing.h"

#include "kernels/batch/builder.h"
#include "kernels/batch/tree.h"

#define INTS(...) ((const int32_t[]){__VA_ARGS__})
#define assert_rows(rows, field, ...)                                                              \
    for (size_t i = 0; i < COUNT_OF(INTS(__VA_ARGS__)); i++)                                       \
    assert_int_equal((rows)[i].field, INTS(__VA_ARGS__)[i])

/* A tree across the boundary of pages 7 and 2, then a prompt chunk on page 5.
 *   10 -+- 11 --- 13
 *       +- 12 -+- 14
 *              +- 15 */
static batch_header *build_example_batch(batch_builder *b) {
    batch_builder_begin(b, 16);
    batch_builder_add_kv_copy(b, (kv_copy){120, 118});
    batch_builder_add_sequence(
        b, &(batch_sequence_input){SEQ_DECODE,
                                   14,
                                   6,
                                   INTS(10, 11, 12, 13, 14, 15),
                                   INTS(-1, 0, 0, 1, 2, 2),
                                   INTS(7, 2),
                                   2,
                                   {.bias_entry_count = 1},
                                   &(logit_bias_entry){.token = 12, .emitted_count = 2}});
    for (int32_t row = 0; row < 6; row++) batch_builder_add_output(b, row, -1, nullptr, 0);
    batch_builder_add_draft(b, (batch_draft){.node_count = 4}, 3, 99);
    batch_builder_add_sequence(
        b, &(batch_sequence_input){SEQ_PREFILL,
                                   1,
                                   3,
                                   INTS(20, 21, 22),
                                   nullptr,
                                   INTS(5),
                                   1,
                                   {.bias_entry_count = 1},
                                   &(logit_bias_entry){.token = 21, .bias = 1}});
    batch_builder_add_output(b, 0, 21, nullptr, 0);
    batch_builder_add_output(b, 2, -1, (const uint32_t[]){5, 6, 7}, 3);
    batch_builder_add_draft(b, (batch_draft){.node_count = 2}, 3, 99);
    return (batch_header *)batch_builder_end(b);
}

TEST(rows_get_positions_slots_and_ancestors) {
    batch_builder b = {};
    const batch_header *p = build_example_batch(&b);
    const batch_row *rows = batch_get_rows(p, PASS_TARGET);
    assert_rows(rows, position, 14, 15, 15, 16, 16, 16, 1, 2, 3);
    assert_rows(rows, slot, 126, 127, 32, 33, 34, 35, 81, 82, 83);
    assert_rows(rows, ancestors, 0x1, 0x3, 0x5, 0xb, 0x15, 0x25);
    assert_rows(rows, parent, -1, 0, 0, 1, 2, 2, -1, -1, -1);
    assert_rows(rows, seq, 0, 0, 0, 0, 0, 0, 1, 1, 1);
    assert_rows(batch_get_rows(p, PASS_DRAFT), position, 20, 21, 22, 4, 5, 6);
    assert_true(p->tree_row_count == 6 && p->tree_sequence_count == 1 && p->max_kv_length == 23);
    batch_builder_free(&b);
}

TEST(a_batch_survives_a_copy_and_builder_reuse) {
    batch_builder b = {};
    const batch_header *first = build_example_batch(&b);
    batch_header *p = mem_copy(first, (size_t)first->byte_count, 1);
    assert_memory_equal(build_example_batch(&b), p, (size_t)p->byte_count);
    batch_builder_free(&b);
    assert_rows(batch_get_outputs(p), row, 0, 1, 2, 3, 4, 5, 6, 8);
    assert_rows(batch_get_outputs(p) + 5, logprob_token, -1, 21, -1);
    assert_rows(batch_get_drafts(p), seq, 0, 1);
    assert_int_equal(batch_get_masks(p)[batch_get_outputs(p)[7].mask + 2], 7);
    assert_int_equal(batch_get_kv_copies(p)[0].destination_slot, 118);
    assert_int_equal(
        sampling_find_bias_entry(p, &batch_get_sampling_params(p)[0], 12).emitted_count, 2);
    assert_int_equal(
        sampling_find_bias_entry(p, &batch_get_sampling_params(p)[1], 12).emitted_count, 0);
    assert_true(sampling_find_bias_entry(p, &batch_get_sampling_params(p)[1], 21).bias == 1);
    free(p);
}

static batch_header *accept_example(batch_builder *b, const int32_t *chosen, int32_t lane_count) {
    batch_header *p = build_example_batch(b);
    sample_output outputs[8] = {};
    for (int32_t i = 0; i < 8; i++) outputs[i].chosen.token = chosen[i];
    for (int32_t seq = 0; seq < 2; seq++) {
        for (int32_t lane = 0; lane < lane_count; lane++)
            tree_verify(p, seq, outputs, lane, lane_count);
    }
    return p;
}

TEST(the_block_moves_behind_the_accepted_path) {
    for (int32_t lane_count = 1; lane_count <= 4; lane_count++) {
        batch_builder b = {};
        const batch_header *p = accept_example(&b, INTS(12, 13, 15, 0, 0, 42, 21, 43), lane_count);
        assert_rows(batch_get_rows(p, PASS_TARGET), draft_kv_slot, 126, -1, 127, -1, -1, 32, 81, 82,
                    83);
        assert_rows(batch_get_rows(p, PASS_DRAFT), token, 42, 99, 99, 43, 99, 99);
        assert_rows(batch_get_rows(p, PASS_DRAFT), position, 17, 18, 19, 4, 5, 6);
        assert_rows(batch_get_rows(p, PASS_DRAFT), slot, 33, 34, 35, 84, 85, 86);
        assert_rows(batch_get_sequences(p, PASS_DRAFT), context_length, 17, 4);
        batch_builder_free(&b);
    }
}

TEST(only_a_child_can_be_accepted) {
    batch_builder b = {};
    const batch_header *p = accept_example(&b, INTS(13, 13, 15, 0, 0, 0, 21, -1), 1);
    assert_rows(batch_get_rows(p, PASS_TARGET), draft_kv_slot, 126, -1, -1, -1, -1, -1);
    assert_rows(batch_get_rows(p, PASS_DRAFT), token, 13, 99, 99, 0);
    batch_builder_free(&b);
}

constexpr int DEPTH = 4;
constexpr int WIDTH = 5;

typedef struct {
    proposal out;
    tree_edge_scores edges;
    bool has_edges;
} offer;

/* A candidate's token is 100 * depth + its rank. Each depth's candidates cover 90% or less. */
static void draw_offer(offer *o, uint64_t seed, bool has_edges) {
    *o = (offer){.has_edges = has_edges};
    for (int32_t d = 0; d < DEPTH; d++) {
        double left = 0.9, routing_weight = 0.5 + random_below(&seed, 400) / 1000.0;
        for (int32_t c = 0; c < WIDTH; c++, left *= 1 - routing_weight) {
            o->out.candidates[d][c] =
                (token_logprob){100 * d + c, (float)log(left * routing_weight)};
            for (int32_t previous = 0; has_edges && previous < WIDTH; previous++) {
                o->edges[d][previous][c] = (float)random_below(&seed, 4000) / 1000 - 2;
            }
        }
    }
}

static void propose(offer *o, batch_draft draft, sampling_params sampler) {
    batch_builder b = {};
    batch_builder_begin(&b, 16);
    batch_builder_add_sequence(
        &b, &(batch_sequence_input){SEQ_DECODE, 3, 1, INTS(1), nullptr, INTS(0), 1, sampler});
    batch_builder_add_draft(&b, draft, DEPTH + 1, 0);
    tree_builder scratch = {};
    const tree_edge_scores *edges = o->has_edges ? (const tree_edge_scores *)&o->edges : nullptr;
    tree_build(batch_builder_end(&b), 0, edges, nullptr, WIDTH, &scratch, &o->out);
    batch_builder_free(&b);
}

/* Edge scores redistribute the candidates' total probability. */
static double step_logprob(const offer *o, int32_t depth, int32_t previous, int32_t c) {
    const token_logprob *candidates = o->out.candidates[depth];
    double covered = 0, total = 0;
    for (int32_t i = 0; i < WIDTH; i++) {
        covered += exp((double)candidates[i].logprob);
        total += exp((double)candidates[i].logprob + o->edges[depth][previous][i]);
    }
    return candidates[c].logprob + o->edges[depth][previous][c] + log(covered / total);
}

typedef VEC(double) double_vec;

static void list_paths(const offer *o, int32_t depth, int32_t previous, double logprob,
                       double_vec *all) {
    for (int32_t c = 0; depth < DEPTH && c < WIDTH; c++) {
        double longer = logprob + step_logprob(o, depth, previous, c);
        vec_push(all, longer);
        list_paths(o, depth + 1, c, longer, all);
    }
}

static int compare_descending(const void *left, const void *right) {
    return (*(const double *)left < *(const double *)right) -
           (*(const double *)left > *(const double *)right);
}

TEST(a_tree_holds_the_likeliest_paths_best_first) {
    for (uint64_t seed = 0; seed < 40; seed++) {
        offer o;
        draw_offer(&o, seed << 32, seed % 2);
        propose(&o, (batch_draft){.node_count = 63}, (sampling_params){});
        double_vec all = {};
        list_paths(&o, 0, 0, 0, &all);
        qsort(all.items, all.n, sizeof *all.items, compare_descending);
        assert_int_equal(o.out.node_count, 63);
        for (int32_t i = 0; i < 63; i++) {
            draft_proposal_node node = o.out.nodes[i];
            assert_in_range(node.parent, 0, i);
            draft_proposal_node parent =
                node.parent ? o.out.nodes[node.parent - 1] : (draft_proposal_node){-100};
            assert_int_equal(node.token / 100, parent.token / 100 + 1);
            double step = step_logprob(&o, node.token / 100, parent.token % 100, node.token % 100);
            assert_float_equal(node.logprob, parent.logprob + step, 1e-4);
            assert_float_equal(node.logprob, all.items[i], 1e-4);
        }
        vec_free(&all);
    }
}

TEST(a_chain_takes_the_best_child_each_time) {
    for (uint64_t seed = 0; seed < 20; seed++) {
        offer o;
        draw_offer(&o, seed << 32, true);
        propose(&o, (batch_draft){.node_count = 63, .is_chain = true}, (sampling_params){});
        assert_int_equal(o.out.node_count, DEPTH);
        for (int32_t d = 0, previous = 0; d < DEPTH; d++) {
            int32_t best = 0;
            for (int32_t c = 1; c < WIDTH; c++) {
                if (step_logprob(&o, d, previous, c) > step_logprob(&o, d, previous, best))
                    best = c;
            }
            assert_true(o.out.nodes[d].parent == d && o.out.nodes[d].token == 100 * d + best);
            previous = best;
        }
    }
}

/* The anchor is at position 4, so depth d + 1 is position 5 + d. */
TEST(with_all_the_noise_a_perfect_draft_proposes_what_the_target_samples) {
    for (uint64_t seed = 0; seed < 50; seed++) {
        offer o;
        draw_offer(&o, seed << 32, false);
        propose(&o, (batch_draft){.node_count = DEPTH, .is_chain = true, .noise_weight = 1},
                (sampling_params){.seed = seed, .temperature = 1});
        for (int32_t d = 0; d < DEPTH; d++) {
            token_logprob best = {-1, -INFINITY};
            for (int32_t c = 0; c < WIDTH; c++) {
                token_logprob drawn = o.out.candidates[d][c];
                drawn.logprob += sampling_gumbel(sampling_make_key(seed, 5 + d), drawn.token);
                if (drawn.logprob > best.logprob) best = drawn;
            }
            assert_int_equal(o.out.nodes[d].token, best.token);
        }
    }
}

TEST(a_nonfinite_row_ends_the_proposal) {
    offer o;
    draw_offer(&o, 1, false);
    for (int32_t c = 0; c < WIDTH; c++) o.out.candidates[1][c].logprob = NAN;
    propose(&o, (batch_draft){.node_count = 63}, (sampling_params){});
    assert_int_equal(o.out.node_count, WIDTH);
    assert_rows(o.out.nodes, token, 0, 1, 2, 3, 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_get_positions_slots_and_ancestors),
        cmocka_unit_test(a_batch_survives_a_copy_and_builder_reuse),
        cmocka_unit_test(the_block_moves_behind_the_accepted_path),
        cmocka_unit_test(only_a_child_can_be_accepted),
        cmocka_unit_test(a_tree_holds_the_likeliest_paths_best_first),
        cmocka_unit_test(a_chain_takes_the_best_child_each_time),
        cmocka_unit_test(with_all_the_noise_a_perfect_draft_proposes_what_the_target_samples),
        cmocka_unit_test(a_nonfinite_row_ends_the_proposal),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
