/* The self-check passes a backend that rounds as much as it may, and names each broken operation.
 * The subjects are the reference with one operation wrapped. */
#include "tests/support/testing.h"

#include "kernels/check/check.h"
#include "kernels/check/model.h"
#include "kernels/quantization/half.h"
#include "kernels/reference/reference.h"

typedef enum {
    NO_FAULT,
    EMBED_IGNORES_SCALE,
    LINEAR_ALWAYS_ADDS,
    LINEAR_USES_FLOAT16,
    LINEAR_SKIPS_NORM,
    MLP_IGNORES_EPSILON,
    MLP_SWAPS_GATE_AND_UP,
    EXPERTS_NEVER_RENORMALIZE,
    EXPERTS_LOSE_THE_SHARED,
    EXPERTS_ONE_TOO_FEW,
    RMSNORM_ALWAYS_STORES,
    CONV_SKIPS_NORM,
    CONV_IGNORES_FIRST_TAP,
    QUERY_USES_KEY_NORM,
    QUERY_LACKS_BIAS,
    ROPE_USES_KEY_INDEX,
    ROPE_IGNORES_OFFSET,
    ROPE_IGNORES_SCALE,
    KEY_USES_QUERY_NORM,
    VALUE_LACKS_BIAS,
    TREE_SEES_ONE_SIBLING,
    PROMPT_SEES_NEXT_ROW,
    ATTENTION_DOUBLES_SCALE,
    ATTEND_READS_FIRST_LAYER,
    WINDOW_ONE_TOO_WIDE,
    TARGET_IGNORES_WINDOW,
    BLOCK_NEVER_CAUSAL,
    KV_COPY_SKIPS_THE_LAST,
    KV_COPIES_RUN_BACKWARDS,
    GATE_SKIPS_NORM,
    DELTA_SKIPS_THE_REPLAY,
    DELTA_SAVES_ONE_ROW_EARLY,
    DELTA_LAYERS_SHARE_STATE,
    DELTA_TREE_IS_A_CHAIN,
    HEAD_SKIPS_NORM,
    TOP_K_ONE_TOO_MANY,
    TOP_P_IGNORED,
    MIN_P_IGNORED,
    SEED_IGNORED,
    MASK_IGNORED,
    BIAS_ENTRIES_IGNORED,
    PRESENCE_IGNORED,
    ACCEPT_DOES_NOTHING,
    ACCEPTED_KV_KEEPS_REJECTED,
    ACCEPTED_KV_READS_HIDDEN,
    PROPOSE_IGNORES_CAP,
    PROPOSE_IGNORES_SELECTOR,
    PROPOSE_IGNORES_NOISE,
} injected_fault;

static injected_fault fault;
static compute_backend correct; /* the reference's own operations */

static batch_header *get_batch(compute_backend *backend) {
    return ((reference *)backend)->batch;
}

static void round_rows(compute_backend *backend, batch_pass pass, int buffer, bool to_float16) {
    reference *ref = (reference *)backend;
    int32_t width = ref->limits.buffers[buffer].width;
    for (int32_t row = 0; row < ref->batch->passes[pass].row_count; row++) {
        float *x = reference_get_row(ref, buffer, row, width);
        for (int32_t i = 0; i < width; i++) {
            x[i] = to_float16 ? f16_to_float(f16_from_float(x[i]))
                              : bf16_to_float(bf16_from_float(x[i]));
        }
    }
}

static void embed(compute_backend *backend, batch_pass pass, const backend_matrix *table,
                  float scale, backend_output output) {
    correct.embed(backend, pass, table, fault == EMBED_IGNORES_SCALE ? 1 : scale, output);
}

static void linear(compute_backend *backend, batch_pass pass, backend_input input,
                   const backend_matrix *weight, backend_output output) {
    if (fault == LINEAR_ALWAYS_ADDS) output.mode = OUTPUT_ADD;
    if (fault == LINEAR_SKIPS_NORM) input.norm = (rms_norm){};
    if (input.buffer == CHECK_ATTENTION_OUTPUT)
        round_rows(backend, pass, input.buffer, fault == LINEAR_USES_FLOAT16);
    correct.linear(backend, pass, input, weight, output);
}

static void gated_mlp(compute_backend *backend, batch_pass pass, backend_input input,
                      const mlp_weights *given, backend_output output) {
    mlp_weights mlp = *given;
    if (fault == MLP_IGNORES_EPSILON) input.norm.epsilon = 0;
    if (fault == MLP_SWAPS_GATE_AND_UP) mlp = (mlp_weights){mlp.up, mlp.gate, mlp.down};
    correct.gated_mlp(backend, pass, input, &mlp, output);
}

static void moe(compute_backend *backend, batch_pass pass, backend_input input, const moe_op *given,
                backend_output output) {
    moe_op op = *given;
    if (fault == EXPERTS_NEVER_RENORMALIZE) op.renormalizes = false;
    if (fault == EXPERTS_LOSE_THE_SHARED) op.shared = nullptr;
    if (fault == EXPERTS_ONE_TOO_FEW) op.active_expert_count--;
    correct.moe(backend, pass, input, &op, output);
}

static void add_rmsnorm(compute_backend *backend, batch_pass pass, backend_input input,
                        backend_output output) {
    if (fault == RMSNORM_ALWAYS_STORES) output.mode = OUTPUT_STORE;
    correct.add_rmsnorm(backend, pass, input, output);
}

static void conv1d(compute_backend *backend, batch_pass pass, backend_input input,
                   const conv1d_op *given, backend_output output) {
    conv1d_op op = *given;
    if (fault == CONV_SKIPS_NORM) input.norm = (rms_norm){};
    if (fault == CONV_IGNORES_FIRST_TAP) op.first_tap = 0;
    correct.conv1d(backend, pass, input, &op, output);
}

static void qkv_rope(compute_backend *backend, batch_pass pass, backend_input input,
                     const qkv_op *given, backend_buffer query) {
    qkv_op op = *given;
    batch_header *p = get_batch(backend);
    if (fault == QUERY_USES_KEY_NORM) op.q_norm = op.k_norm;
    if (fault == KEY_USES_QUERY_NORM) op.k_norm = op.q_norm;
    if (fault == QUERY_LACKS_BIAS) op.q_bias = nullptr;
    if (fault == VALUE_LACKS_BIAS) op.v_bias = nullptr;
    if (fault == ROPE_IGNORES_SCALE) op.rope_scale = 1;
    if (fault == ACCEPTED_KV_KEEPS_REJECTED) op.uses_draft_kv_slots = false;
    if (fault == ACCEPTED_KV_READS_HIDDEN) input.buffer = CHECK_HIDDEN;
    for (int32_t i = 0; i < p->passes[pass].row_count; i++) {
        batch_row *row = &batch_get_rows(p, pass)[i];
        const batch_sequence *seq = &batch_get_sequences(p, pass)[row->seq];
        if (fault == ROPE_USES_KEY_INDEX)
            row->rope_position += seq->context_length + i - seq->first_row - row->position;
        if (fault == ROPE_IGNORES_OFFSET) row->rope_position = row->position;
    }
    round_rows(backend, pass, input.buffer, false);
    correct.qkv_rope(backend, pass, input, &op, query);
    round_rows(backend, pass, query, false);
}

static void attention(compute_backend *backend, batch_pass pass, backend_buffer query,
                      const attention_op *given, backend_buffer output) {
    attention_op op = *given;
    batch_header *p = get_batch(backend);
    batch_row *rows = batch_get_rows(p, PASS_TARGET);
    int32_t row_count = p->passes[PASS_TARGET].row_count;
    if (fault == TREE_SEES_ONE_SIBLING && p->tree_row_count > 2) rows[2].ancestors |= 2;
    if (fault == PROMPT_SEES_NEXT_ROW && row_count > p->tree_row_count + 1)
        rows[row_count - 2].position++;
    if (fault == ATTEND_READS_FIRST_LAYER) op.kv.layer = 0;
    if (fault == ATTENTION_DOUBLES_SCALE) op.scale *= 2;
    if (fault == TARGET_IGNORES_WINDOW && pass == PASS_TARGET) op.window = 0;
    if (fault == WINDOW_ONE_TOO_WIDE && op.window) op.window++;
    if (fault == BLOCK_NEVER_CAUSAL && pass == PASS_DRAFT) op.is_causal = false;
    correct.attention(backend, pass, query, &op, output);
    round_rows(backend, pass, output, false);
}

static void copy_kv(compute_backend *backend, backend_kv_cache *kv) {
    batch_header *p = get_batch(backend);
    kv_copy *kv_copies = batch_get_kv_copies(p);
    if (fault == KV_COPY_SKIPS_THE_LAST) p->kv_copy_count--;
    for (int32_t i = 0; fault == KV_COPIES_RUN_BACKWARDS && i < p->kv_copy_count / 2; i++) {
        kv_copy copy = kv_copies[i];
        kv_copies[i] = kv_copies[p->kv_copy_count - 1 - i];
        kv_copies[p->kv_copy_count - 1 - i] = copy;
    }
    correct.copy_kv(backend, kv);
}

static void output_gate(compute_backend *backend, batch_pass pass, backend_input input,
                        const backend_matrix *gate, backend_buffer heads) {
    if (fault == GATE_SKIPS_NORM) input.norm = (rms_norm){};
    correct.output_gate(backend, pass, input, gate, heads);
}

static void gated_delta_net(compute_backend *backend, backend_input input,
                            const delta_net_op *given, backend_buffer output) {
    delta_net_op op = *given;
    batch_header *p = get_batch(backend);
    batch_state *state = &batch_get_sequences(p, PASS_TARGET)[0].state;
    if (fault == DELTA_SKIPS_THE_REPLAY)
        *state = (batch_state){0, state->slot, state->source_slot, state->save_slot};
    for (int32_t i = 0;
         fault == DELTA_SAVES_ONE_ROW_EARLY && i < p->passes[PASS_TARGET].sequence_count; i++) {
        batch_state *own = &batch_get_sequences(p, PASS_TARGET)[i].state;
        own->save_after_count -= own->save_after_count > 0;
    }
    if (fault == DELTA_LAYERS_SHARE_STATE) op.state_layer = 0;
    if (fault == DELTA_TREE_IS_A_CHAIN) batch_get_rows(p, PASS_TARGET)[2].parent = 1;
    correct.gated_delta_net(backend, input, &op, output);
}

static void sample(compute_backend *backend, backend_input input, const backend_matrix *head) {
    batch_header *p = get_batch(backend);
    for (int32_t i = 0; i < p->passes[PASS_TARGET].sequence_count; i++) {
        sampling_params *s = &batch_get_sampling_params(p)[i];
        if (fault == TOP_K_ONE_TOO_MANY && s->top_k) s->top_k++;
        if (fault == TOP_P_IGNORED) s->top_p = 1;
        if (fault == MIN_P_IGNORED) s->min_p = 0;
        if (fault == SEED_IGNORED) s->seed = 0;
        if (fault == BIAS_ENTRIES_IGNORED) s->bias_entry_count = 0;
        if (fault == PRESENCE_IGNORED) s->presence_penalty = 0;
    }
    for (int32_t i = 0; fault == MASK_IGNORED && i < p->output_count; i++)
        batch_get_outputs(p)[i].mask = -1;
    round_rows(backend, PASS_TARGET, input.buffer, false);
    if (fault == HEAD_SKIPS_NORM) input.norm = (rms_norm){};
    correct.sample(backend, input, head);
}

static void verify_tree(compute_backend *backend) {
    if (fault != ACCEPT_DOES_NOTHING) correct.verify_tree(backend);
}

static void build_draft_tree(compute_backend *backend, backend_input input,
                             const draft_tree_op *given) {
    draft_tree_op op = *given;
    if (fault == PROPOSE_IGNORES_CAP) op.soft_cap = 0;
    if (fault == PROPOSE_IGNORES_SELECTOR) op.predecessors = nullptr;
    for (int32_t i = 0;
         fault == PROPOSE_IGNORES_NOISE && i < batch_get_draft_count(get_batch(backend)); i++) {
        batch_get_drafts(get_batch(backend))[i].noise_weight = 0;
    }
    correct.build_draft_tree(backend, input, &op);
}

static compute_backend *create_wrapped(const backend_config *config, error_msg *err) {
    compute_backend *backend = backend_reference.create(config, err);
    assert_ok(backend, err);
    correct = *backend;
    backend->embed = embed;
    backend->linear = linear;
    backend->gated_mlp = gated_mlp;
    backend->moe = moe;
    backend->add_rmsnorm = add_rmsnorm;
    backend->conv1d = conv1d;
    backend->qkv_rope = qkv_rope;
    backend->attention = attention;
    backend->output_gate = output_gate;
    backend->gated_delta_net = gated_delta_net;
    backend->copy_kv = copy_kv;
    backend->sample = sample;
    backend->verify_tree = verify_tree;
    backend->build_draft_tree = build_draft_tree;
    return backend;
}

typedef struct {
    int32_t passed_count, failed_count;
} report_counts;

static void count_report(void *context, const char *, double error_ratio) {
    report_counts *counts = context;
    ++*(error_ratio <= 1 ? &counts->passed_count : &counts->failed_count);
}

static bool check_with(injected_fault which, report_counts *counts, error_msg *err) {
    backend_platform platform = backend_reference;
    platform.name = "wrapped";
    platform.create = create_wrapped;
    fault = which;
    return backend_run_self_check(&platform, &(backend_config){}, count_report, counts, err);
}

TEST(rounding_to_bf16_passes) {
    error_msg err;
    report_counts counts = {};
    assert_ok(check_with(NO_FAULT, &counts, &err), &err);
    assert_true(counts.passed_count >= 13); /* at least one for each operation */
    assert_int_equal(counts.failed_count, 0);
}

TEST(each_fault_is_attributed_to_its_operation) {
    static const struct {
        injected_fault first, last;
        const char *expected_prefix;
    } groups[] = {
        {EMBED_IGNORES_SCALE, EMBED_IGNORES_SCALE, "self-check: embed:"},
        {LINEAR_ALWAYS_ADDS, LINEAR_USES_FLOAT16, "self-check: linear (attention output):"},
        {LINEAR_SKIPS_NORM, LINEAR_SKIPS_NORM, "self-check: linear (float32):"},
        {MLP_IGNORES_EPSILON, MLP_SWAPS_GATE_AND_UP, "self-check: gated_mlp:"},
        {EXPERTS_NEVER_RENORMALIZE, EXPERTS_ONE_TOO_FEW, "self-check: moe:"},
        {RMSNORM_ALWAYS_STORES, RMSNORM_ALWAYS_STORES, "self-check: add_rmsnorm:"},
        {CONV_SKIPS_NORM, CONV_IGNORES_FIRST_TAP, "self-check: conv1d:"},
        {QUERY_USES_KEY_NORM, ROPE_IGNORES_SCALE, "self-check: qkv_rope:"},
        {KEY_USES_QUERY_NORM, ATTEND_READS_FIRST_LAYER, "self-check: attention (causal)"},
        {WINDOW_ONE_TOO_WIDE, BLOCK_NEVER_CAUSAL, "self-check: attention (other masks)"},
        {KV_COPY_SKIPS_THE_LAST, KV_COPIES_RUN_BACKWARDS, "self-check: copy_kv:"},
        {GATE_SKIPS_NORM, GATE_SKIPS_NORM, "self-check: output_gate:"},
        {DELTA_SKIPS_THE_REPLAY, DELTA_TREE_IS_A_CHAIN, "self-check: gated_delta_net:"},
        {HEAD_SKIPS_NORM, HEAD_SKIPS_NORM, "self-check: sample (logits):"},
        {TOP_K_ONE_TOO_MANY, PRESENCE_IGNORED, "self-check: sample (choice):"},
        {ACCEPT_DOES_NOTHING, ACCEPT_DOES_NOTHING, "self-check: verify_tree:"},
        {ACCEPTED_KV_KEEPS_REJECTED, ACCEPTED_KV_READS_HIDDEN,
         "self-check: qkv_rope (accepted rows):"},
        {PROPOSE_IGNORES_CAP, PROPOSE_IGNORES_NOISE, "self-check: build_draft_tree:"},
    };
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        for (injected_fault which = groups[i].first; which <= groups[i].last; which++) {
            error_msg err;
            report_counts counts = {};
            if (check_with(which, &counts, &err)) fail_msg("fault %d went unnoticed", which);
            assert_contains(err.text, groups[i].expected_prefix);
            assert_int_equal(counts.failed_count, 1);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rounding_to_bf16_passes),
        cmocka_unit_test(each_fault_is_attributed_to_its_operation),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
