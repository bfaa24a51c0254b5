#include "engine/distributed/executor.h"

#include <stdio.h>

#include "base/log.h"
#include "engine/device.h"
#include "engine/distributed/handshake.h"
#include "engine/distributed/launcher.h"
#include "engine/distributed/mpi.h"
#include "engine/distributed/ring.h"
#include "engine/distributed/worker_main.h"

constexpr int SHUTDOWN_GRACE_S = 5; /* for workers to free their memory */
constexpr int FAILURE_GRACE_S = 1;  /* for workers to log the failure */

/* Stage 0 runs on its own thread in the executor's process, so that a long or hung step does not
 * delay the delivery of results and errors. A single stage without a watchdog is called directly,
 * with no thread and no channels. */
typedef struct {
    worker *worker;
    worker_channels channels;
} local_worker;

struct executor {
    memory_plan memory;
    handshake handshake;
    local_worker *local;

    executor_channels channels;
    mpi_tunnel *tunnel;
    watchdog *watchdog;
    pthread_t thread;
    bool has_thread;
};

static void *run_local_worker(void *context) {
    local_worker *local = context;
    worker_main_loop(local->worker, &local->channels);
    return nullptr;
}

static bool start_workers(executor *e, error_msg *err) {
    bool ok = mpi_get_rank(e->channels.stage_count) == 0
                  ? (e->tunnel = mpi_connect_executor(&e->channels, err)) != nullptr
                  : launcher_start_workers(&e->channels, err);
    e->local->channels = e->channels.local_worker;
    e->handshake.is_local = !e->tunnel;
    if (!ok || !(e->watchdog = watchdog_start(&e->channels, err))) return false;
    int error_code = pthread_create(&e->thread, nullptr, run_local_worker, e->local);
    e->has_thread = !error_code;
    return !error_code || error_set(err, "cannot start stage 0's thread: %s", strerror(error_code));
}

static bool run_handshake_phase(executor *e, handshake_phase phase, error_msg *err) {
    if (!e->watchdog) return handshake_run_local_phase(e->local->worker, &e->handshake, phase, err);
    return (channel_send(e->channels.to_first_stage, &e->handshake, sizeof e->handshake) &&
            channel_receive(e->channels.from_last_stage, &e->handshake, sizeof e->handshake)) ||
           watchdog_wait_for_failure(e->watchdog, err);
}

static void init_handshake(handshake *h, const engine_config *options) {
    *h = (handshake){GALLOP_VERSION, engine_config_get_stage_count(options), *options};
    h->options.stage_layers = (int_vec){};
    snprintf(h->model_path, sizeof h->model_path, "%s", options->model_path);
    if (options->draft_path) {
        snprintf(h->draft_path, sizeof h->draft_path, "%s", options->draft_path);
    }
}

/* Divides the cores evenly among the stages that have the same host and CPU affinity. The last
 * stages get the remainder. */
static int32_t get_default_thread_count(const handshake *h, int32_t index) {
    const handshake_entry *entry = &h->stages[index];
    int32_t sharing_count = 0, local_rank = 0;
    for (int32_t i = 0; i < h->stage_count; i++) {
        const handshake_entry *other = &h->stages[i];
        bool is_same_cpu_set =
            !strcmp(other->host, entry->host) && CPU_EQUAL(&other->affinity, &entry->affinity);
        sharing_count += is_same_cpu_set;
        local_rank += is_same_cpu_set && i < index;
    }
    int32_t core_count = entry->core_count / MAX(h->options.workers_per_gpu, 1);
    return MAX(1, core_count / sharing_count +
                      (sharing_count - local_rank <= core_count % sharing_count));
}

/* Sets devices[i].owner to the first stage with the same host and device id. Fails if the stages
 * use different platforms. */
static bool list_devices(const handshake *h, stage_device *devices, error_msg *err) {
    for (int32_t i = 0; i < h->stage_count; i++) {
        const handshake_entry *entry = &h->stages[i], *owner = h->stages;
        if (strcmp(entry->platform_name, owner->platform_name) != 0) {
            return error_set(err, "stage %d, on %s, has %s GPU, unlike stage 0", i, entry->host,
                             device_find_platform(entry->platform_name)->is_accelerator ? "a"
                                                                                        : "no");
        }
        while (strcmp(owner->host, entry->host) != 0 ||
               strcmp(owner->device.id, entry->device.id) != 0) {
            owner++;
        }
        devices[i] = (stage_device){entry->device, (int32_t)(owner - h->stages)};
    }
    return true;
}

static void fill_info_names(executor *e, const model_source *source,
                            const backend_platform *platform) {
    static const char *const MODES[] = {"auto", "chain", "tree", "off"};
    engine_info *info = &e->memory.info;
    info->architecture = source->family->architecture;
    info->model_type = source->family->model_type;
    info->device = platform->name;
    info->device_name = e->handshake.stages[0].device.name;
    info->speculation = MODES[e->handshake.options.speculate];
    info->random_weights = e->handshake.options.random_weights;
    info->thread_count = e->handshake.stages[0].thread_count;
}

/* Computes the memory plan, and writes each stage's assignment to its handshake entry. */
static bool plan_memory(executor *e, const engine_config *options, error_msg *err) {
    handshake *h = &e->handshake;
    const model_source *source = &e->local->worker->source;
    const backend_platform *platform = device_find_platform(h->stages[0].platform_name);
    stage_device devices[ENGINE_MAX_STAGES];
    if (!list_devices(h, devices, err) || !model_check(source, platform, err) ||
        !memory_plan_compute(source, options, platform, devices, &e->memory, err)) {
        return false;
    }
    if (!e->memory.fits) return error_set(err, "%s", e->memory.error.text);
    for (int32_t i = 0; i < h->stage_count; i++) {
        h->stages[i].memory = e->memory.info.stages[i];
        h->stages[i].limits = e->memory.limits[i];
        h->stages[i].thread_count =
            options->thread_count ? options->thread_count : get_default_thread_count(h, i);
        h->shares_gpu |= platform->is_accelerator && devices[i].owner != i;
    }
    if (h->shares_gpu) log_info("there are more stages than GPUs, which is slow: only for testing");
    fill_info_names(e, source, platform);
    worker_release_source(e->local->worker);
    return true;
}

executor *executor_create(const engine_config *options, error_msg *err) {
    executor *e = mem_alloc(1, sizeof *e);
    e->local = mem_alloc(1, sizeof *e->local);
    e->local->worker = worker_create(0);
    init_handshake(&e->handshake, options);
    bool ok = worker_open_model(e->local->worker, options, err);
    if (ok) model_source_log_ignored_keys(&e->local->worker->source);
    if (ok && (e->handshake.stage_count > 1 || options->watchdog_s > 0)) {
        e->channels.stage_count = e->handshake.stage_count;
        ok = start_workers(e, err);
    }
    for (handshake_phase phase = 0; ok && phase < HANDSHAKE_PHASE_COUNT; phase++) {
        ok = (phase != HANDSHAKE_LOAD || plan_memory(e, options, err)) &&
             run_handshake_phase(e, phase, err);
    }
    if (ok) return e;
    executor_destroy(e);
    return nullptr;
}

void executor_destroy(executor *e) {
    if (!e) return;
    error_msg ignored;
    bool is_clean = e->has_thread && executor_is_healthy(e, &ignored);
    int grace_s = is_clean ? SHUTDOWN_GRACE_S : FAILURE_GRACE_S;
    watchdog_stop(e->watchdog);
    channel_close(&e->channels.to_first_stage);
    channel_close(&e->channels.from_last_stage);
    /* A thread that is still loading, in a long step or hung is detached; it ends with the
     * process. */
    struct timespec deadline = {time(nullptr) + grace_s + 1};
    bool is_running = e->has_thread && pthread_timedjoin_np(e->thread, nullptr, &deadline);
    if (is_running) {
        pthread_detach(e->thread);
    } else {
        channel_close_all(&e->local->channels);
        worker_destroy(e->local->worker);
        free(e->local);
    }
    launcher_stop_workers(&e->channels, grace_s);
    mpi_disconnect(e->tunnel, is_clean && !is_running);
    free(e);
}

const memory_plan *executor_get_memory_plan(const executor *e) {
    return &e->memory;
}

bool executor_submit(executor *e, const batch_header *batch, step_result *result, error_msg *err) {
    if (e->watchdog)
        return ring_send_batch(e->channels.to_first_stage, batch, 0) ||
               watchdog_wait_for_failure(e->watchdog, err);
    model_submit(e->local->worker->model, batch, result);
    return true;
}

bool executor_collect(executor *e, step_result *result, error_msg *err) {
    if (!e->watchdog) return model_wait(e->local->worker->model, err);
    return ring_receive_result(e->channels.from_last_stage, result) ||
           watchdog_wait_for_failure(e->watchdog, err);
}

bool executor_is_healthy(executor *e, error_msg *err) {
    return !e->watchdog || watchdog_is_healthy(e->watchdog, err);
}
