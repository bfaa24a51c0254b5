#include "engine/distributed/worker.h"

worker *worker_create(int32_t index) {
    worker *w = mem_alloc(1, sizeof *w);
    w->index = index;
    return w;
}

void worker_destroy(worker *w) {
    if (!w) return;
    if (w->communicator) w->platform->communicator->destroy(w->communicator);
    model_destroy(w->model);
    if (w->backend) w->backend->destroy(w->backend);
    model_source_close(&w->source);
    vec_free(&w->batch);
    vec_free(&w->host_activations);
    vec_free(&w->outputs);
    vec_free(&w->proposals);
    free(w);
}

bool worker_open_model(worker *w, const engine_config *options, error_msg *err) {
    return memory_plan_open_model(
        &w->source, options, options->random_weights ? CHECKPOINT_RANDOM : CHECKPOINT_WEIGHTS, err);
}

void worker_release_source(worker *w) {
    w->is_source_released = true;
}

static bool receive_activations(worker *w, int32_t row_count, error_msg *err) {
    buffer_list live = model_source_get_live_buffers(&w->source, w->layers.first);
    if (w->communicator) {
        /* The step timeout applies to a receive, because the sender is already ready. It does not
         * apply to a send, which may wait for the receiver's current step. */
        heartbeat_toggle_step_timer(&w->heartbeat);
        bool ok = w->platform->communicator->receive(w->communicator, row_count, live.items,
                                                     live.count, err);
        heartbeat_toggle_step_timer(&w->heartbeat);
        return ok;
    }
    int32_t width = w->source.config.hidden_size;
    size_t n = (size_t)row_count * (size_t)width;
    vec_reserve(&w->host_activations, n);
    for (int32_t i = 0; i < live.count; i++) {
        if (!channel_receive(w->channels.input_fd, w->host_activations.items, n * sizeof(float)) ||
            !w->backend->write(w->backend, live.items[i], row_count, width,
                               w->host_activations.items, err)) {
            return false;
        }
    }
    return true;
}

static bool send_activations(worker *w, int32_t row_count, error_msg *err) {
    buffer_list live = model_source_get_live_buffers(&w->source, w->layers.end);
    if (w->communicator)
        return w->platform->communicator->send(w->communicator, row_count, live.items, live.count,
                                               err);
    int32_t width = w->source.config.hidden_size;
    size_t n = (size_t)row_count * (size_t)width;
    vec_reserve(&w->host_activations, n);
    for (int32_t i = 0; i < live.count; i++) {
        if (!w->backend->read(w->backend, live.items[i], row_count, width,
                              w->host_activations.items, err) ||
            !channel_send(w->channels.output_fd, w->host_activations.items, n * sizeof(float))) {
            return false;
        }
    }
    return true;
}

bool worker_process_batch(worker *w, error_msg *err) {
    double previous_verify_s;
    if (!ring_receive_batch(w->channels.input_fd, &w->batch, &previous_verify_s)) return false;
    const batch_header *batch = (const batch_header *)w->batch.items;
    int32_t row_count = batch->passes[PASS_TARGET].row_count;
    vec_reserve(&w->outputs, (size_t)batch->output_count);
    vec_reserve(&w->proposals, (size_t)batch_get_draft_count(batch));
    step_result result = {w->outputs.items, w->proposals.items};
    if (w->index && !receive_activations(w, row_count, err)) return false;

    heartbeat_toggle_step_timer(&w->heartbeat);
    bool ok = model_step(w->model, batch, &result, err);
    heartbeat_toggle_step_timer(&w->heartbeat);
    if (!ok) return false;
    result.verify_s += previous_verify_s;
    if (w->layers.end == w->source.config.layer_count)
        return ring_send_result(w->channels.output_fd, batch, &result);
    return ring_send_batch(w->channels.output_fd, batch, result.verify_s) &&
           send_activations(w, row_count, err);
}
