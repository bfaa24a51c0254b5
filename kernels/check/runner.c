#include "kernels/check/runner.h"

#include <math.h>

#include "kernels/check/checker.h"

/* Each check depends only on the operations checked before it, so the first failure identifies the
 * faulty one. */
static const struct {
    const char *name;
    bool (*compare)(kernel_checker *checker);
} operations[] = {
    {"embed", check_embed},
    {"linear (attention output)", check_linear_from_heads},
    {"linear (float32)", check_linear_from_float32},
    {"gated_mlp", check_gated_mlp},
    {"moe", check_moe},
    {"add_rmsnorm", check_add_rmsnorm},
    {"conv1d", check_conv1d},
    {"qkv_rope", check_qkv_rope},
    {"attention (causal)", check_attention},
    {"attention (other masks)", check_attention_masks},
    {"copy_kv", check_copy_kv},
    {"output_gate", check_output_gate},
    {"gated_delta_net", check_delta_net},
    {"sample (logits)", check_head},
    {"sample (choice)", check_sample},
    {"verify_tree", check_verify_tree},
    {"qkv_rope (accepted rows)", check_accepted_kv},
    {"build_draft_tree", check_build_draft_tree},
};
static_assert(COUNT_OF(operations) <= CHECK_MAX_OPERATIONS, "the tally has a row for each");

static bool run_batch(kernel_checker *checker, const check_batch *batch, check_summary *summary) {
    checker_set_batch(checker, batch);
    for (size_t i = 0; i < COUNT_OF(operations); i++) {
        checker->error_ratio = summary->operations[i].error_ratio;
        bool ok = operations[i].compare(checker);
        summary->operations[i].name = operations[i].name;
        summary->operations[i].error_ratio =
            ok || checker->error_ratio > 1 ? checker->error_ratio : INFINITY;
        if (!ok) return error_prefix(checker->err, "%s", operations[i].name);
    }
    return true;
}

bool check_case_run(const backend_platform *platform, const backend_config *base_config,
                    const check_case *c, check_summary *summary, error_msg *err) {
    kernel_checker checker;
    bool ok = checker_init(&checker, platform, base_config, c, err);
    for (int32_t i = 0; ok && i < CHECK_MAX_BATCHES && c->batches[i].block_size; i++) {
        ok = run_batch(&checker, &c->batches[i], summary);
    }
    checker_free(&checker);
    return ok;
}
