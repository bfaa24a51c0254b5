/* operations.c: each operation of backend.h as kernel launches. A decoder layer is six kernels:
 * QKV, attention prefix, attention merge, output projection, gate/up and down. RMSNorm is fused
 * into the adjacent GEMMs. */
#include <assert.h>
#include <math.h>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/elementwise/rows.h"
#include "kernels/cuda/sampling/sampling.h"

static int32_t get_slot_count(const cuda_backend *cb) {
    return cb->config.limits.page_count * cb->config.limits.page_size;
}

static cuda_kv_layer get_kv_layer(const cuda_backend *cb, backend_kv_layer layer) {
    const cuda_kv *kv = (const cuda_kv *)layer.cache;
    assert(kv->head_count == layer.head_count && kv->head_dim == layer.head_dim);
    assert(layer.layer < kv->layer_count);
    size_t first = (size_t)layer.layer * 2 * kv->head_count * get_slot_count(cb);
    return (cuda_kv_layer){kv->values + first * kv->head_dim * (kv->scales ? 1 : 2),
                           kv->scales ? kv->scales + first : nullptr, get_slot_count(cb),
                           kv->head_count, kv->head_dim};
}

static void copy_kv(compute_backend *backend, backend_kv_cache *handle) {
    cuda_backend *cb = as_cuda_backend(backend);
    const cuda_kv *kv = (const cuda_kv *)handle;
    if (!cb->shape.has_kv_copies) return;
    cuda_kv_copy_args args = {cuda_get_batch(cb), kv->values, kv->layer_count * 2 * kv->head_count,
                              get_slot_count(cb), kv->head_dim * (kv->scales ? 1 : 2)};
    cuda_launch_kv_copy(&cb->stream, &args);
    args.values = kv->scales;
    args.slot_bytes = sizeof *kv->scales;
    if (kv->scales) cuda_launch_kv_copy(&cb->stream, &args);
}

static void embed(compute_backend *backend, batch_pass pass, const backend_matrix *table,
                  float scale, backend_output output) {
    cuda_backend *cb = as_cuda_backend(backend);
    const cuda_matrix *m = as_cuda_matrix(table);
    assert(output.mode == OUTPUT_STORE);
    cuda_embed_args args = {cuda_prepare_output_rows(cb, pass, output, m->column_count, nullptr),
                            cuda_get_batch(cb), (int32_t)pass, *m, scale};
    cuda_launch_embed(&cb->stream, &args);
}

static gemm_input prepare_input(cuda_backend *cb, batch_pass pass, backend_input input,
                                const backend_matrix *weight) {
    return cuda_get_gemm_input(cb, pass, input, as_cuda_matrix(weight)->column_count);
}

static void qkv_rope(compute_backend *backend, batch_pass pass, backend_input input,
                     const qkv_op *op, backend_buffer query) {
    cuda_backend *cb = as_cuda_backend(backend);
    gemm_params p =
        cuda_make_gemm_params(cb, pass, prepare_input(cb, pass, input, op->k), op->q, op->k, op->v);
    p.epilogue = EPILOGUE_QKV;
    if (op->q) {
        assert(cb->buffers[query].is_bf16);
        p.out = cb->buffers[query].values;
        p.out_stride = cb->buffers[query].stride;
    }
    p.qkv = (typeof(p.qkv)){
        .biases = {as_device_floats(op->q_bias), as_device_floats(op->k_bias),
                   as_device_floats(op->v_bias)},
        .norms = {as_device_floats(op->q_norm.weight), as_device_floats(op->k_norm.weight)},
        .frequencies = as_device_floats(op->rope_frequencies),
        .epsilons = {op->q_norm.epsilon, op->k_norm.epsilon},
        .rope_scale = op->rope_scale,
        .kv = get_kv_layer(cb, op->kv),
        .uses_draft_kv_slots = op->uses_draft_kv_slots,
    };
    cuda_run_gemm(cb, &p);
}

/* Completes `args` for the sequences of `group`, which follow those of `preceding`, and launches
 * attention. */
static void launch_group_attention(cuda_backend *cb, attention_params args,
                                   const sequence_group *group, sequence_group preceding) {
    const batch_header *batch = args.device_batch;
    bool is_decode = group == &cb->shape.decode;
    if (!group->sequence_count) return;
    args.rows =
        (cuda_range){preceding.row_count, group->row_count,
                     is_decode ? &batch->tree_row_count : &batch->passes[args.pass].row_count};
    args.sequences = (cuda_range){preceding.sequence_count, group->sequence_count,
                                  is_decode ? &batch->tree_sequence_count
                                            : &batch->passes[args.pass].sequence_count};
    args.max_sequence_rows = group->max_sequence_rows;
    args.is_batch_invariant = is_decode || (args.pass == PASS_TARGET && args.is_causal);
    cuda_launch_attention(&cb->stream, &args);
}

static void attention(compute_backend *backend, batch_pass pass, backend_buffer query,
                      const attention_op *op, backend_buffer output) {
    cuda_backend *cb = as_cuda_backend(backend);
    const backend_limits *limits = &cb->config.limits;
    cuda_buffer queries = cb->buffers[query], outputs = cb->buffers[output];
    assert(queries.is_bf16 && outputs.is_bf16 && queries.stride == outputs.stride);
    attention_params args = {
        .device_batch = cuda_get_batch(cb),
        .pass = (int32_t)pass,
        .max_kv_chunks = cb->shape.max_kv_chunks,
        .window = op->window,
        .is_causal = op->is_causal,
        .scale_log2 = (float)M_LOG2E * op->scale,
        .kv = get_kv_layer(cb, op->kv),
        .head_count = op->head_count,
        .stride = queries.stride,
        .query = queries.values,
        .attention_output = outputs.values,
        .partial_outputs = cb->workspace[WORK_ATTENTION_PARTIALS],
        .softmax_stats = cb->workspace[WORK_SOFTMAX_STATS],
        .partial_capacity =
            (int32_t)(cuda_get_region_bytes(limits, WORK_ATTENTION_PARTIALS) / 4 / limits->q_size),
    };
    if (pass == PASS_DRAFT) {
        launch_group_attention(cb, args, &cb->shape.draft, (sequence_group){});
    } else {
        launch_group_attention(cb, args, &cb->shape.decode, (sequence_group){});
        launch_group_attention(cb, args, &cb->shape.prefill, cb->shape.decode);
    }
}

static void run_output_gemm(cuda_backend *cb, batch_pass pass, gemm_input x,
                            const backend_matrix *weight, backend_output output) {
    gemm_params p = cuda_make_gemm_params(cb, pass, x, weight, nullptr, nullptr);
    cuda_rows rows = cuda_prepare_output_rows(cb, pass, output, p.matrices[0].row_count, &x);
    p.epilogue = EPILOGUE_RESIDUAL;
    p.out = rows.values;
    p.out_stride = rows.stride;
    p.residual.overwrites = !rows.accumulates;
    p.residual.next_input = rows.next_input;
    cuda_run_gemm(cb, &p);
}

static void linear(compute_backend *backend, batch_pass pass, backend_input input,
                   const backend_matrix *weight, backend_output output) {
    cuda_backend *cb = as_cuda_backend(backend);
    run_output_gemm(cb, pass, prepare_input(cb, pass, input, weight), weight, output);
}

static void gated_mlp(compute_backend *backend, batch_pass pass, backend_input input,
                      const mlp_weights *mlp, backend_output output) {
    cuda_backend *cb = as_cuda_backend(backend);
    gemm_input x = prepare_input(cb, pass, input, mlp->gate);
    gemm_input gated = {cb->workspace[WORK_GATED], cb->config.limits.intermediate_size};
    gemm_params p = cuda_make_gemm_params(cb, pass, x, mlp->gate, mlp->up, nullptr);
    p.epilogue = EPILOGUE_SWIGLU;
    p.out = gated.values;
    p.out_stride = gated.stride;
    cuda_run_gemm(cb, &p);
    run_output_gemm(cb, pass, gated, mlp->down, output);
}

static cuda_normed_rows prepare_normed_rows(cuda_backend *cb, batch_pass pass, backend_input input,
                                            int32_t width) {
    cuda_normed_rows rows = {cb->buffers[input.buffer].values, cb->buffers[input.buffer].stride};
    if (input.norm.weight) rows.norm = cuda_get_gemm_input(cb, pass, input, width);
    return rows;
}

static void add_rmsnorm(compute_backend *backend, batch_pass pass, backend_input input,
                        backend_output output) {
    cuda_backend *cb = as_cuda_backend(backend);
    int32_t width = cb->config.limits.hidden_size;
    cuda_normed_rows from = prepare_normed_rows(cb, pass, input, width);
    cuda_rmsnorm_args args = {cuda_prepare_output_rows(cb, pass, output, width, &from.norm), from};
    cuda_launch_rmsnorm(&cb->stream, &args);
}

static void conv1d(compute_backend *backend, batch_pass pass, backend_input input,
                   const conv1d_op *op, backend_output output) {
    cuda_backend *cb = as_cuda_backend(backend);
    assert(input.buffer != output.buffer);
    cuda_normed_rows from = prepare_normed_rows(cb, pass, input, op->width);
    cuda_conv1d_args args = {
        .to = cuda_prepare_output_rows(cb, pass, output, op->width, &from.norm),
        .from = from,
        .device_batch = cuda_get_batch(cb),
        .pass = (int32_t)pass,
        .base = as_device_floats(op->base),
        .dynamic = cb->buffers[op->dynamic].values,
        .dynamic_stride = cb->buffers[op->dynamic].stride,
        .first_tap = op->first_tap,
        .kernel_size = op->kernel_size,
        .group_size = op->group_size,
    };
    cuda_launch_conv1d(&cb->stream, &args);
}

static gemm_params make_lm_head_gemm(cuda_backend *cb, batch_pass pass, backend_input input,
                                     const backend_matrix *head, float multiplier, float soft_cap) {
    gemm_params p = cuda_make_gemm_params(cb, pass, prepare_input(cb, pass, input, head), head,
                                          nullptr, nullptr);
    assert(cb->config.limits.has_lm_head &&
           p.matrices[0].row_count <= cb->config.limits.vocab_size);
    p.epilogue = EPILOGUE_LOGITS;
    p.out = cb->workspace[WORK_LOGITS];
    p.out_stride = gemm_get_column_offset(&p, 3);
    p.logits = (typeof(p.logits)){multiplier, soft_cap, cb->workspace[WORK_LOGIT_TILE_STATS]};
    return p;
}

/* Computes logits for up to MAX_LOGIT_ROWS of p's rows, starting at `first`. */
static cuda_logits compute_logits(cuda_backend *cb, gemm_params p, int32_t first) {
    p.rows.count = MIN(p.rows.count - first, MAX_LOGIT_ROWS);
    p.rows.first = first;
    cuda_launch_gemm(&cb->stream, &p);
    return (cuda_logits){p.device_batch,
                         p.rows,
                         p.out,
                         cb->workspace[WORK_SAVED_LOGITS],
                         p.logits.tile_stats,
                         p.matrices[0].row_count};
}

static void sample(compute_backend *backend, backend_input input, const backend_matrix *lm_head) {
    cuda_backend *cb = as_cuda_backend(backend);
    if (!cb->shape.output_count) return;
    gemm_params p = make_lm_head_gemm(cb, PASS_TARGET, input, lm_head, 1, 0);
    p.rows = (cuda_range){0, cb->shape.output_count, &cuda_get_batch(cb)->output_count};
    p.gathers_output_rows = true;
    for (int32_t first = 0; first < p.rows.count; first += MAX_LOGIT_ROWS) {
        cuda_logits logits = compute_logits(cb, p, first);
        cuda_launch_sample(&cb->stream, &logits, cb->workspace[WORK_OUTPUTS]);
    }
    cb->effects.has_sampled = true;
}

static void verify_tree(compute_backend *backend) {
    cuda_backend *cb = as_cuda_backend(backend);
    cuda_stream_record_event(&cb->stream, cb->verified, cb->is_capturing);
    cuda_launch_verify_tree(&cb->stream, cuda_get_batch(cb),
                            cb->shape.decode.sequence_count + cb->shape.prefill.sequence_count,
                            cb->workspace[WORK_OUTPUTS]);
    cb->effects.has_verified = true;
}

static void build_draft_tree(compute_backend *backend, backend_input input,
                             const draft_tree_op *op) {
    cuda_backend *cb = as_cuda_backend(backend);
    gemm_params p =
        make_lm_head_gemm(cb, PASS_DRAFT, input, op->lm_head, op->multiplier, op->soft_cap);
    cuda_draft_tree_args args = {cuda_get_batch(cb), cb->shape.draft.sequence_count,
                                 op->candidate_count, cb->workspace[WORK_PROPOSALS]};
    args.row_tokens = as_device_floats(op->row_tokens);
    if (op->predecessors) {
        args.edges = cb->workspace[WORK_EDGES];
        args.predecessors = *as_cuda_matrix(op->predecessors);
        args.successors = *as_cuda_matrix(op->successors);
        args.projected = cb->buffers[op->edge_features].values;
        args.projected_stride = cb->buffers[op->edge_features].stride;
    }
    for (int32_t first = 0; first < p.rows.count; first += MAX_LOGIT_ROWS) {
        cuda_logits logits = compute_logits(cb, p, first);
        cuda_launch_draft_top_k(&cb->stream, &logits, op->candidate_count, args.proposals);
    }
    cuda_launch_build_draft_tree(&cb->stream, &args);
    cb->effects.has_proposed = true;
}

void cuda_set_operations(compute_backend *backend) {
    backend->embed = embed;
    backend->linear = linear;
    backend->gated_mlp = gated_mlp;
    backend->moe = cuda_moe;
    backend->add_rmsnorm = add_rmsnorm;
    backend->conv1d = conv1d;
    backend->qkv_rope = qkv_rope;
    backend->attention = attention;
    backend->output_gate = cuda_output_gate;
    backend->gated_delta_net = cuda_gated_delta_net;
    backend->copy_kv = copy_kv;
    backend->sample = sample;
    backend->verify_tree = verify_tree;
    backend->build_draft_tree = build_draft_tree;
}
