/* gallop check: compares the kernels on this machine's devices with the reference backend. */
#include "kernels/check/check.h"

#include <stdio.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/system.h"
#include "cli/commands.h"
#include "cli/options.h"
#include "engine/device.h"

#define FIELD(name) offsetof(engine_config, name)

static const option OPTIONS[] = {
    {"--device", OPTION_CHOICE, FIELD(device), "auto|cpu|cuda",
     "Default: every GPU, or the CPU if there is none"},
    {"--threads", OPTION_INT, FIELD(thread_count), "N", "CPU threads", 1, 1024},
    {"--deterministic --enable-deterministic-inference", OPTION_IGNORED},
    {"--no-cuda-graphs --enforce-eager --disable-cuda-graph", OPTION_FLAG, FIELD(no_cuda_graphs),
     nullptr, "Launch kernels individually, without CUDA graphs"},
    {},
};

static void print_operation(void *, const char *operation, double error_ratio) {
    printf("  %-36s", operation);
    if (error_ratio > 1) {
        puts("FAILED");
    } else {
        printf("ok  (error %2.0f%% of the tolerance)\n", 100 * error_ratio);
    }
}

static bool check_device(const backend_platform *platform, const backend_config *config,
                         error_msg *err) {
    backend_device device;
    if (!platform->describe(config->device_index, &device, err)) return false;
    printf("%s %d: %s\n", platform->name, config->device_index, device.name);
    double start_s = clock_get_seconds();
    if (!backend_run_self_check(platform, config, print_operation, nullptr, err)) return false;
    printf("  passed in %.2f s\n", clock_get_seconds() - start_s);
    return true;
}

int command_check(int argc, char **argv) {
    engine_config options = {.thread_count = system_get_core_count()};
    option_group group = {"Options", OPTIONS, &options};
    parse_result parsed =
        options_parse("Compares each kernel with the reference implementation, on this machine.",
                      &group, 1, argc, argv);
    if (parsed != PARSE_OK) return parsed == PARSE_HELP_PRINTED ? EXIT_SUCCESS : EXIT_USAGE;
    error_msg err;
    const backend_platform *platform = device_select_platform(options.device, &err);
    int32_t device_count = platform ? platform->get_device_count(&err) : 0;
    bool ok = device_count > 0;
    for (int32_t i = 0; ok && i < device_count; i++) {
        backend_config config = {.device_index = i,
                                 .thread_count = options.thread_count,
                                 .no_graphs = options.no_cuda_graphs};
        ok = check_device(platform, &config, &err);
    }
    fflush(stdout);
    if (!ok) log_error("%s", err.text);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
