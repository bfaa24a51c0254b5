#include "engine/distributed/worker_main.h"

#include "base/log.h"
#include "engine/distributed/handshake.h"
#include "engine/distributed/launcher.h"
#include "engine/distributed/mpi.h"

void worker_main_loop(worker *w, worker_channels *channels) {
    w->channels = *channels;
    error_msg err = {};
    if (heartbeat_start(&w->heartbeat, w->index, channels->control_fd, &err)) {
        bool ok = handshake_run_ring(w, &err);
        while (ok) ok = worker_process_batch(w, &err);
        if (*err.text) heartbeat_report_failure(&w->heartbeat, err.text);
        /* Closing both ring channels propagates end-of-file to the adjacent stages. */
        channel_close(&channels->input_fd);
        channel_close(&channels->output_fd);
        heartbeat_wait_for_shutdown(&w->heartbeat);
    } else {
        heartbeat_report_failure(&w->heartbeat, err.text);
    }
    channel_close_all(channels);
}

static void run_worker(int32_t index, worker_channels *channels,
                       const engine_config *local_options) {
    worker *w = worker_create(index);
    w->local_options = local_options;
    worker_main_loop(w, channels);
    worker_destroy(w);
}

int worker_main_child(int argc, char **argv) {
    worker_channels channels;
    long index = argc == 2 ? strtol(argv[1], nullptr, 10) : 0;
    if (index < 1 || index >= ENGINE_MAX_STAGES || !launcher_get_inherited_channels(&channels)) {
        log_error("%s", "the stage command is internal; use --pp to run pipeline stages");
        return 2;
    }
    run_worker((int32_t)index, &channels, nullptr);
    return EXIT_SUCCESS;
}

bool worker_main_mpi(const engine_config *options, error_msg *err) {
    int32_t stage_count = engine_config_get_stage_count(options);
    worker_channels channels = {};
    mpi_tunnel *tunnel = mpi_connect_worker(stage_count, &channels, err);
    if (!tunnel) return false;
    run_worker(mpi_get_rank(stage_count), &channels, options);
    mpi_disconnect(tunnel, true);
    return true;
}
