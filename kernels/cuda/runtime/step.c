/* step.c: runs one batch. A step without prefill is one host-to-device copy, one CUDA graph launch,
 * and the copies of its results. Graphs are cached by the batch's shape, rounded up to buckets so
 * that few are needed. */
#include <assert.h>

#include "kernels/cuda/device.h"

static int32_t round_up_to_power_of_two(int32_t n) {
    int32_t power = n > 0;
    while (power < n) power *= 2;
    return power;
}

/* Rounds up to a row count that costs the GEMM no extra time. */
static int32_t get_row_bucket(int32_t n, int32_t max_rows) {
    int32_t bucket = n > BLOCK_M ? ROUND_UP(n, BLOCK_M) : round_up_to_power_of_two(ROUND_UP(n, 8));
    return MIN(bucket, max_rows);
}

static sequence_group measure_group(const batch_sequence *sequences, int32_t sequence_count) {
    sequence_group group = {.sequence_count = sequence_count};
    for (int32_t i = 0; i < sequence_count; i++) {
        group.row_count += sequences[i].row_count;
        group.max_sequence_rows = MAX(group.max_sequence_rows, sequences[i].row_count);
    }
    return group;
}

/* An attention block covers about 16 rows, so shorter sequences share one bucket. */
static sequence_group get_group_bucket(sequence_group group, int32_t max_rows) {
    return (sequence_group){get_row_bucket(group.row_count, max_rows),
                            round_up_to_power_of_two(group.sequence_count),
                            round_up_to_power_of_two(ROUND_UP(group.max_sequence_rows, 16))};
}

static cuda_step_shape get_step_shape(const cuda_backend *cb, const batch_header *batch) {
    const batch_sequence *sequences = batch_get_sequences(batch, PASS_TARGET);
    int32_t max_rows = cb->config.limits.max_rows;
    cuda_step_shape shape = {
        .decode = measure_group(sequences, batch->tree_sequence_count),
        .prefill =
            measure_group(sequences + batch->tree_sequence_count,
                          batch->passes[PASS_TARGET].sequence_count - batch->tree_sequence_count),
        .draft = get_group_bucket(
            measure_group(batch_get_sequences(batch, PASS_DRAFT), batch_get_draft_count(batch)),
            max_rows),
        .output_count = get_row_bucket(batch->output_count, max_rows),
        .max_kv_chunks = ROUND_UP(MAX(cuda_count_kv_chunks(batch->max_kv_length), 1), 8),
        .has_kv_copies = batch->kv_copy_count > 0,
    };
    if (!shape.prefill.sequence_count) shape.decode = get_group_bucket(shape.decode, max_rows);
    return shape;
}

static void run_forward(cuda_backend *cb, const batch_header *batch, forward_fn *forward,
                        void *context) {
    cb->effects = (cuda_step_effects){};
    cb->normed = cb->unnormed = (prepared_input){};
    forward(&cb->base, batch, context);
}

static void capture_graph(cuda_backend *cb, const batch_header *batch, cuda_graph *entry) {
    cuda_stream *stream = &cb->stream;
    cudaGraph_t graph = nullptr;
    if (!CUDA_TRY(stream,
                  cudaStreamBeginCapture(stream->handle, cudaStreamCaptureModeThreadLocal))) {
        return;
    }
    cb->is_capturing = true;
    stream->last_was_kernel = false;
    run_forward(cb, batch, entry->forward, entry->context);
    cb->is_capturing = false;
    entry->effects = cb->effects;
    if (CUDA_TRY(stream, cudaStreamEndCapture(stream->handle, &graph))) {
        CUDA_TRY(stream, cudaGraphInstantiateWithFlags(&entry->graph, graph, 0));
    }
    if (graph) cudaGraphDestroy(graph);
}

/* Returns the cache entry if this shape has occurred before. Otherwise replaces the LRU entry and
 * returns nullptr: a shape that occurs only once does not justify a capture, and the eager run
 * loads its kernels outside capture. */
static cuda_graph *find_graph(cuda_backend *cb, forward_fn *forward, void *context) {
    cuda_graph *lru_entry = cb->graphs;
    for (cuda_graph *entry = cb->graphs; entry < cb->graphs + CUDA_MAX_GRAPHS; entry++) {
        if (entry->forward == forward && entry->context == context &&
            memcmp(&entry->shape, &cb->shape, sizeof entry->shape) == 0) {
            entry->last_used_step = ++cb->step_count;
            return entry;
        }
        if (entry->last_used_step < lru_entry->last_used_step) lru_entry = entry;
    }
    if (lru_entry->graph) cudaGraphExecDestroy(lru_entry->graph);
    *lru_entry = (cuda_graph){forward, context, cb->shape, .last_used_step = ++cb->step_count};
    return nullptr;
}

static void launch_step(cuda_backend *cb, const batch_header *batch, forward_fn *forward,
                        void *context) {
    cuda_stream *stream = &cb->stream;
    bool may_replay = !cb->config.no_graphs && !cb->shape.prefill.sequence_count;
    cuda_graph *entry = may_replay ? find_graph(cb, forward, context) : nullptr;
    if (entry && !entry->graph) capture_graph(cb, batch, entry);
    memcpy(cb->pinned_batch, batch, (size_t)batch->byte_count);
    cuda_stream_record_event(stream, cb->started, false);
    cuda_stream_memcpy(stream, cb->workspace[WORK_BATCH], cb->pinned_batch,
                       (size_t)batch->byte_count, cudaMemcpyHostToDevice);
    if (!entry) {
        run_forward(cb, batch, forward, context);
    } else if (!stream->has_failed) {
        CUDA_TRY(stream, cudaGraphLaunch(entry->graph, stream->handle));
        cb->effects = entry->effects;
    }
    cuda_stream_record_event(stream, cb->ended, false);
}

void cuda_submit(compute_backend *backend, const batch_header *batch, forward_fn *forward,
                 void *context, step_result *result) {
    cuda_backend *cb = as_cuda_backend(backend);
    cuda_stream *stream = &cb->stream;
    const backend_limits *limits = &cb->config.limits;
    assert(batch->byte_count <= limits->max_batch_bytes && batch->page_size == limits->page_size);
    assert(MAX(batch->passes[PASS_TARGET].row_count, batch->passes[PASS_DRAFT].row_count) <=
           limits->max_rows);
    for (int32_t i = 0; limits->delta_value_heads && i < batch->tree_sequence_count; i++) {
        assert(batch_get_sequences(batch, PASS_TARGET)[i].row_count <= limits->state_tree_rows);
    }
    assert(batch->output_count <= limits->max_rows &&
           batch_get_draft_count(batch) <= limits->max_sequences);
    cb->shape = get_step_shape(cb, batch);
    if (cuda_set_device(cb)) launch_step(cb, batch, forward, context);

    cb->output_bytes = cb->effects.has_sampled ? batch->output_count * sizeof(sample_output) : 0;
    cb->proposal_bytes =
        cb->effects.has_proposed ? batch_get_draft_count(batch) * sizeof(proposal) : 0;
    cuda_stream_memcpy(stream, cb->outputs, cb->workspace[WORK_OUTPUTS], cb->output_bytes,
                       cudaMemcpyDeviceToHost);
    cuda_stream_memcpy(stream, cb->proposals, cb->workspace[WORK_PROPOSALS], cb->proposal_bytes,
                       cudaMemcpyDeviceToHost);
    cb->result = result;
}

bool cuda_wait(compute_backend *backend, error_msg *err) {
    cuda_backend *cb = as_cuda_backend(backend);
    cuda_stream *stream = &cb->stream;
    step_result *result = cb->result;
    if (!cuda_stream_synchronize(stream)) return cuda_stream_report_error(stream, err);
    if (cb->output_bytes) memcpy(result->outputs, cb->outputs, cb->output_bytes);
    if (cb->proposal_bytes) memcpy(result->proposals, cb->proposals, cb->proposal_bytes);
    bool has_verified = cb->effects.has_verified;
    result->verify_s =
        cuda_stream_get_elapsed_s(stream, cb->started, has_verified ? cb->verified : cb->ended);
    result->draft_s = has_verified ? cuda_stream_get_elapsed_s(stream, cb->verified, cb->ended) : 0;
    return cuda_stream_report_error(stream, err);
}
