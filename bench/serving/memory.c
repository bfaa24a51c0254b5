#include "bench/serving/memory.h"

#include <math.h>
#include <unistd.h>

#include "base/file.h"
#include "bench/progress.h"
#include "bench/serving/nvml.h"
#include "bench/serving/procfs.h"

constexpr int MAX_READING_COUNT = 25;
constexpr int MIN_CUDA_CONTEXT_MIB = 64; /* Any CUDA context uses more than this. */

static double read_rss_mib(pid_t pid) {
    char *path = mem_format("/proc/%d/statm", pid);
    bytes statm = {};
    error_msg ignored;
    const char *rss_field =
        file_read(path, &statm, &ignored) ? strchr(bytes_text(&statm), ' ') : nullptr;
    double page_count = rss_field ? strtod(rss_field, nullptr) : 0;
    bytes_free(&statm);
    free(path);
    return page_count * sysconf(_SC_PAGESIZE) / 0x1p20;
}

static void read_vram(const memory_monitor *monitor, const int_vec *pids, real_vec *mib) {
    for (int32_t gpu = 0; gpu < nvml_get_gpu_count(); gpu++) {
        double used_mib = nvml_get_processes_mib(gpu, pids);
        if (used_mib > 0) vec_push(mib, used_mib);
    }
    if (mib->n) return;
    for (size_t gpu = 0; gpu < monitor->baseline_mib.n; gpu++) {
        double increase_mib = nvml_get_used_mib((int32_t)gpu) - monitor->baseline_mib.items[gpu];
        if (increase_mib > MIN_CUDA_CONTEXT_MIB) vec_push(mib, increase_mib);
    }
}

static void read_once(const memory_monitor *monitor, const int_vec *pids, real_vec *mib) {
    mib->n = 0;
    if (monitor->on_gpu) read_vram(monitor, pids, mib);
    for (size_t i = 0; !monitor->on_gpu && i < pids->n; i++) {
        if (!i || monitor->process_per_stage) vec_push(mib, 0);
        mib->items[mib->n - 1] += read_rss_mib(pids->items[i]);
    }
}

static bool are_readings_equal(const real_vec *a, const real_vec *b) {
    if (a->n != b->n) return false;
    for (size_t i = 0; i < a->n; i++)
        if (fabs(a->items[i] - b->items[i]) > 1) return false;
    return true;
}

static void read_until_stable(const memory_monitor *monitor, const int_vec *pids, real_vec *mib) {
    real_vec previous = {};
    read_once(monitor, pids, mib);
    for (int i = 0; i < MAX_READING_COUNT && !are_readings_equal(mib, &previous); i++) {
        previous.n = 0;
        vec_append(&previous, mib->items, mib->n);
        sleep_seconds(monitor->on_gpu ? 0.2 : 0.02);
        read_once(monitor, pids, mib);
    }
    vec_free(&previous);
}

void memory_record_baseline(memory_monitor *monitor) {
    /* Wait until the previous server's memory has been released. */
    monitor->baseline_mib.n = 0;
    for (int32_t gpu = 0; gpu < nvml_get_gpu_count(); gpu++) vec_push(&monitor->baseline_mib, 0);
    real_vec ignored = {};
    read_until_stable(&(memory_monitor){.on_gpu = true, .baseline_mib = monitor->baseline_mib},
                      &(int_vec){}, &ignored);
    vec_free(&ignored);
    for (size_t gpu = 0; gpu < monitor->baseline_mib.n; gpu++)
        monitor->baseline_mib.items[gpu] = nvml_get_used_mib((int32_t)gpu);
}

void memory_read(const memory_monitor *monitor, real_vec *mib) {
    int_vec pids = {};
    if (monitor->pid) procfs_list_process_tree(monitor->pid, &pids);
    read_until_stable(monitor, &pids, mib);
    vec_free(&pids);
}
