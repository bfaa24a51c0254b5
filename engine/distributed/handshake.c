#include "engine/distributed/handshake.h"

#include <assert.h>
#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "base/system.h"
#include "engine/device.h"
#include "kernels/check/check.h"

constexpr int CONNECT_TIMEOUT_S = 180;

static bool open_worker_model(worker *w, const handshake *h, error_msg *err) {
    engine_config options = h->options;
    options.model_path = w->local_options ? w->local_options->model_path : h->model_path;
    options.draft_path = w->local_options ? w->local_options->draft_path
                         : *h->draft_path ? h->draft_path
                                          : nullptr;
    return worker_open_model(w, &options, err);
}

/* The stages on one host take GPUs round-robin from options.first_gpu. */
static bool open_device(worker *w, const handshake *h, error_msg *err) {
    w->platform = device_select_platform(h->options.device, err);
    if (!w->platform) return false;
    if (w->platform->is_accelerator) {
        int32_t first = h->options.first_gpu, gpu_count = w->platform->get_device_count(err),
                local_rank = 0;
        if (first >= gpu_count)
            return error_set(err, "--base-gpu-id %d is out of range: %d GPUs found", first,
                             gpu_count);
        for (int32_t i = 0; i < w->index; i++) {
            local_rank += !strcmp(h->stages[i].host, h->stages[w->index].host);
        }
        w->device_index = first + local_rank % (gpu_count - first);
    }
    return w->platform->describe(w->device_index, &w->device, err);
}

/* Under MPI each host reads its own copy of the checkpoints. Detects a different model or draft by
 * comparing the sizes for w->layers with those that stage 0 planned. */
static bool check_model_size(const worker *w, const stage_memory *planned, error_msg *err) {
    model_bytes measured = {};
    if (w->layers.end > w->source.config.layer_count) {
        return error_set(err, "checkpoint %s does not match stage 0: it has only %d layers",
                         checkpoint_get_config_path(w->source.files), w->source.config.layer_count);
    }
    if (!model_measure(&w->source, w->layers, w->platform, &measured, err)) return false;
    return (measured.weights == planned->weights_bytes && measured.draft == planned->draft_bytes) ||
           error_set(err,
                     "checkpoint %s does not match stage 0: weights_bytes is %zu (expected %zu), "
                     "draft_bytes is %zu (expected %zu)",
                     checkpoint_get_config_path(w->source.files), measured.weights,
                     planned->weights_bytes, measured.draft, planned->draft_bytes);
}

static bool should_abort(void *context) {
    return ((heartbeat *)context)->is_shutting_down;
}

static communicator_config make_communicator_config(worker *w, const handshake *h) {
    return (communicator_config){w->index,      h->stage_count, h->is_local,  h->shares_gpu,
                                 BUFFER_HIDDEN, should_abort,   &w->heartbeat};
}

/* Stage 0 creates the id with which every stage joins the communicator (NCCL's unique id). */
static void create_communicator_id(worker *w, handshake *h) {
    communicator_config config = make_communicator_config(w, h);
    error_msg create_error;
    h->has_communicator_id =
        w->platform->communicator->create_id(&config, &h->communicator_id, &create_error);
    if (!h->has_communicator_id) {
        log_info("activations will pass between stages through host memory: %s", create_error.text);
    }
}

static bool create_communicator(worker *w, const handshake *h, error_msg *err) {
    communicator_config config = make_communicator_config(w, h);
    w->heartbeat.step_timeout_s = CONNECT_TIMEOUT_S;
    heartbeat_toggle_step_timer(&w->heartbeat);
    w->communicator =
        w->platform->communicator->create(w->backend, &config, &h->communicator_id, err);
    heartbeat_toggle_step_timer(&w->heartbeat);
    return w->communicator != nullptr;
}

static bool load_layers(worker *w, const handshake *h, error_msg *err) {
    assert(w->index || w->is_source_released);
    const handshake_entry *entry = &h->stages[w->index];
    w->layers = (layer_range){entry->memory.first_layer, entry->memory.end_layer};
    backend_config config = {.limits = entry->limits,
                             .device_index = w->device_index,
                             .thread_count = entry->thread_count,
                             .no_graphs = h->options.no_cuda_graphs};
    if (w->local_options && !check_model_size(w, &entry->memory, err)) return false;
    if (w->platform->requires_self_check &&
        !backend_run_self_check(w->platform, &config, nullptr, nullptr, err))
        return false;
    w->backend = w->platform->create(&config, err);
    if (!w->backend || (h->has_communicator_id && !create_communicator(w, h, err))) return false;
    w->model = model_load(&w->source, w->layers, w->backend, err);
    model_source_close(&w->source);
    double default_timeout_s = w->platform->defaults.step_timeout_s;
    w->heartbeat.step_timeout_s =
        h->options.watchdog_s > 0 ? h->options.watchdog_s : default_timeout_s;
    return w->model != nullptr;
}

/* The part of `phase` that runs before the message is forwarded. */
static void fill_entry(worker *w, handshake *h, handshake_phase phase) {
    handshake_entry *entry = &h->stages[w->index];
    if (phase == HANDSHAKE_HOSTS) {
        gethostname(entry->host, sizeof entry->host - 1);
        sched_getaffinity(0, sizeof entry->affinity, &entry->affinity);
        entry->core_count = system_get_core_count();
    } else if (phase == HANDSHAKE_DEVICES) {
        snprintf(entry->platform_name, sizeof entry->platform_name, "%s", w->platform->name);
        entry->device = w->device;
    } else if (phase == HANDSHAKE_LOAD && !w->index && h->stage_count > 1 &&
               w->platform->communicator) {
        create_communicator_id(w, h);
    }
}

/* The part of `phase` that runs after the message is forwarded. */
static bool apply_phase(worker *w, const handshake *h, handshake_phase phase, error_msg *err) {
    if (phase == HANDSHAKE_HOSTS)
        return open_device(w, h, err) && (!w->index || open_worker_model(w, h, err));
    return phase != HANDSHAKE_LOAD || load_layers(w, h, err);
}

bool handshake_run_local_phase(worker *w, handshake *h, handshake_phase phase, error_msg *err) {
    fill_entry(w, h, phase);
    return apply_phase(w, h, phase, err);
}

bool handshake_run_ring(worker *w, error_msg *err) {
    handshake *h = mem_alloc(1, sizeof *h);
    bool ok = true;
    for (handshake_phase phase = 0; ok && phase < HANDSHAKE_PHASE_COUNT; phase++) {
        *err = (error_msg){};
        ok = channel_receive(w->channels.input_fd, h->version, sizeof h->version) &&
             (!strncmp(h->version, GALLOP_VERSION, sizeof h->version) ||
              error_set(err, "gallop version " GALLOP_VERSION " does not match stage 0 (%.*s)",
                        (int)sizeof h->version, h->version)) &&
             channel_receive(w->channels.input_fd, (char *)h + sizeof h->version,
                             sizeof *h - sizeof h->version);
        if (ok) fill_entry(w, h, phase);
        ok = ok && channel_send(w->channels.output_fd, h, sizeof *h) &&
             apply_phase(w, h, phase, err);
    }
    free(h);
    return ok;
}
