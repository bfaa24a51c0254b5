/* check.c: the cases of the self-check. It runs at every start on a GPU, so they are few and small,
 * and chosen to cover each kernel: one row, a draft tree, prefill rows, each head size, and a long
 * context. */
#include "kernels/check/check.h"

#include "kernels/check/runner.h"

static const check_case cases[] = {
    {.shape = {WEIGHT_BF16, .hidden_size = 96, .intermediate_size = 160, .vocab_size = 331,
               .head_count = 2, .kv_head_count = 1, .head_dim = 128, .page_size = 16, .window = 11,
               .has_head_norms = true},
     .batches = {{{{SEQ_DECODE, 3, 21}, {SEQ_DECODE, 70, 5}, {SEQ_PREFILL, 19, 41}},
                  .block_size = 6},
                 {{{SEQ_DECODE, 45, 1}}, .block_size = 16}},
     .sampling_case_count = 5},
    {.shape = {WEIGHT_BF16, .hidden_size = 64, .intermediate_size = 96, .vocab_size = 97,
               .head_count = 3, .kv_head_count = 1, .head_dim = 64, .page_size = 32, .window = 5,
               .has_biases = true, .expert_count = 5, .active_expert_count = 2, .expert_size = 64},
     .batches = {{{{SEQ_DECODE, 530, 7}, {SEQ_DECODE, 0, 33}}, .block_size = 8},
                 {{{SEQ_PREFILL, 0, 70}}, .block_size = 3}},
     .sampling_case_count = 5,
     .seed = 1},
    {.shape = {WEIGHT_BF16, .hidden_size = 32, .intermediate_size = 32, .vocab_size = 40,
               .head_count = 2, .kv_head_count = 1, .head_dim = 256, .delta_key_heads = 1,
               .delta_value_heads = 2, .page_size = 16, .window = 5, .has_head_norms = true},
     .batches = {{{{SEQ_DECODE, 20, 9}, {SEQ_PREFILL, 3, 8}}, .block_size = 2}},
     .seed = 2},
    /* The next three cases together cover every quantized layout. The first has an INT8 KV cache,
       and matrices wide enough for split-K. */
    {.shape = {WEIGHT_Q3_K, .hidden_size = 512, .intermediate_size = 256, .vocab_size = 72,
               .head_count = 2, .kv_head_count = 1, .head_dim = 128, .page_size = 16, .window = 5,
               .kv_8bit = true, .mixes_types = true},
     .batches = {{{{SEQ_DECODE, 5, 9}}, .block_size = 2}},
     .seed = 3},
    {.shape = {WEIGHT_Q8_0, .hidden_size = 256, .intermediate_size = 32, .vocab_size = 40,
               .head_count = 1, .kv_head_count = 1, .head_dim = 64, .page_size = 16, .window = 5,
               .mixes_types = true},
     .batches = {{{{SEQ_DECODE, 3, 3}}, .block_size = 2}},
     .seed = 4},
    {.shape = {WEIGHT_MXFP4, .hidden_size = 256, .intermediate_size = 32, .vocab_size = 40,
               .head_count = 4, .kv_head_count = 1, .head_dim = 64, .page_size = 16, .window = 5,
               .mixes_types = true},
     .batches = {{{{SEQ_DECODE, 3, 3}}, .block_size = 2}},
     .seed = 5},
};

bool backend_run_self_check(const backend_platform *platform, const backend_config *base_config,
                            check_report_fn *report, void *context, error_msg *err) {
    check_summary summary = {};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(cases); i++) {
        ok = check_case_run(platform, base_config, &cases[i], &summary, err);
    }
    for (size_t i = 0; report && i < CHECK_MAX_OPERATIONS && summary.operations[i].name; i++) {
        report(context, summary.operations[i].name, summary.operations[i].error_ratio);
    }
    return ok || error_prefix(err, "the %s backend failed its self-check", platform->name);
}
