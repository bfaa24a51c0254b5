/* delta_net.c: checks for the operations of a hybrid model. The recurrent state is observed through
 * later rows. */
#include "kernels/check/checker.h"

/* Three each for q, k, v and z, which SiLU can double, and then the result. */
constexpr int DELTA_ROUNDINGS = 4 * 3 * 4 + 1;
constexpr int GATE_ROUNDINGS = 5;

/* Both layers run, to detect interference between them; the flag selects which runs last. */
static void run_delta_net(compute_backend *backend, const batch_header *, void *context) {
    const check_invocation *invocation = context;
    int last = invocation->flags & VARIANT_LAYER_1 ? 1 : 0;
    backend_input input = {CHECK_HIDDEN, invocation->model->delta_norm};
    backend->gated_delta_net(backend, input, &invocation->model->delta[1 - last],
                             CHECK_ATTENTION_OUTPUT);
    backend->gated_delta_net(backend, input, &invocation->model->delta[last],
                             CHECK_ATTENTION_OUTPUT);
}

static void run_gate(compute_backend *backend, const batch_header *, void *context) {
    const check_model *m = ((const check_invocation *)context)->model;
    backend->output_gate(backend, PASS_TARGET, (backend_input){CHECK_HIDDEN, m->attention_norm},
                         m->qkv[0].q, CHECK_ATTENTION_OUTPUT);
}

typedef enum { FROM_ZEROS, FROM_OWN_SLOT, FROM_CHECKPOINT } initial_state;

/* Every step runs the same rows; the previous tree is treated as accepted up to its last row. */
static bool compare_step(kernel_checker *checker, initial_state start, uint32_t flags) {
    const batch_header *p = checker_build_batch(checker);
    for (int32_t i = 0; i < checker->sequence_count; i++) {
        batch_sequence *seq = &batch_get_sequences(p, PASS_TARGET)[i];
        int32_t slot = 2 * i + 1, checkpoint = 2 * i;
        seq->state = (batch_state){.slot = slot, .source_slot = -1, .save_slot = checkpoint};
        if (start == FROM_OWN_SLOT) {
            const batch_row *last =
                &batch_get_rows(p, PASS_TARGET)[seq->first_row + seq->row_count - 1];
            seq->state.source_slot = slot;
            seq->state.accepted_row_mask = last->ancestors & ~1ULL;
        } else if (start == FROM_CHECKPOINT) {
            seq->state.source_slot = checkpoint;
            seq->state.save_slot = -1;
        }
        int32_t own_count = seq->kind == SEQ_DECODE ? 1 : seq->row_count;
        int32_t committed_count = __builtin_popcountll(seq->state.accepted_row_mask) + own_count;
        seq->state.save_after_count = check_random_below(&checker->random, committed_count + 1);
    }
    int32_t row_count = p->passes[PASS_TARGET].row_count;
    static const char *const names[] = {"from zeros", "after a tree", "from a checkpoint"};
    return (checker_write_random(checker, CHECK_HIDDEN, row_count, checker->shape->hidden_size,
                                 1) &&
            checker_run_step(checker, p, run_delta_net, flags) &&
            checker_compare_buffer(checker, CHECK_ATTENTION_OUTPUT, row_count,
                                   checker->shape->delta_value_heads * DELTA_HEAD_DIM, nullptr,
                                   DELTA_ROUNDINGS)) ||
           error_prefix(checker->err, "%s", names[start]);
}

bool check_delta_net(kernel_checker *checker) {
    if (!checker->subject->delta[0].states) return true;
    /* A sequence's first row is proportional to dot(q, k), which may nearly cancel while its error
     * does not. Its tolerance is therefore relative to a typical row: a normalized head times
     * silu(z), about 0.25. */
    checker->min_magnitude = 0.25;
    bool ok = compare_step(checker, FROM_ZEROS, 0) &&
              compare_step(checker, FROM_OWN_SLOT, VARIANT_LAYER_1) &&
              compare_step(checker, FROM_OWN_SLOT, 0) &&
              compare_step(checker, FROM_CHECKPOINT, VARIANT_LAYER_1);
    checker->min_magnitude = 0;
    return ok;
}

bool check_output_gate(kernel_checker *checker) {
    if (!checker->subject->delta[0].states) return true;
    const batch_header *p = checker_build_batch(checker);
    int32_t row_count = p->passes[PASS_TARGET].row_count;
    int32_t width = checker->shape->head_count * checker->shape->head_dim;
    return checker_write_random(checker, CHECK_HIDDEN, row_count, checker->shape->hidden_size, 1) &&
           checker_write_random(checker, CHECK_ATTENTION_OUTPUT, row_count, width, 1) &&
           checker_run_step(checker, p, run_gate, 0) &&
           checker_compare_buffer(checker, CHECK_ATTENTION_OUTPUT, row_count, width, nullptr,
                                  GATE_ROUNDINGS);
}
