#include "base/system.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#include "base/file.h"
#include "base/mem.h"

/* The number after `label` in a file; NaN if the file, the label or the number is missing. */
static double read_number(const char *directory, const char *name, const char *label) {
    char *path = mem_format("%s/%s", directory, name), *end = nullptr;
    bytes text = {};
    error_msg ignored;
    const char *match =
        file_read(path, &text, &ignored) ? strstr(bytes_text(&text), label) : nullptr;
    double value = match ? strtod(match + strlen(label), &end) : NAN;
    if (match && end == match + strlen(label)) value = NAN;
    bytes_free(&text);
    free(path);
    return value;
}

/* The files of other controllers or cgroup versions are missing and read as NaN, which fmin
 * ignores. */
static void apply_limits(const char *directory, cgroup_limits *limits) {
    double cores =
        fmin(read_number(directory, "cpu.max", "") / read_number(directory, "cpu.max", " "),
             read_number(directory, "cpu.cfs_quota_us", "") /
                 read_number(directory, "cpu.cfs_period_us", ""));
    double limit = fmin(read_number(directory, "memory.max", ""),
                        read_number(directory, "memory.limit_in_bytes", ""));
    double used = fmin(read_number(directory, "memory.stat", "anon "),
                       read_number(directory, "memory.stat", "total_rss "));
    if (cores > 0) limits->cores = fmin(limits->cores, cores);
    limits->total_bytes = fmin(limits->total_bytes, limit);
    limits->free_bytes = fmin(limits->free_bytes, limit - fmax(used, 0));
}

cgroup_limits system_read_cgroup_limits(const char *membership, const char *mount) {
    cgroup_limits limits = {INFINITY, INFINITY, INFINITY};
    bytes text = {};
    error_msg ignored;
    char *rest = file_read(membership, &text, &ignored) ? text.data : nullptr;
    for (char *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":"); /* empty in version 2 */
        if (!line) continue;
        char *directory = mem_format("%s/%s%s", mount, controllers, line);
        for (char *path_end = strchr(directory, 0); path_end > directory + strlen(mount);
             path_end = strrchr(directory, '/')) {
            *path_end = 0;
            apply_limits(directory, &limits);
        }
        free(directory);
    }
    bytes_free(&text);
    return limits;
}

static cgroup_limits read_own_cgroup_limits(void) {
    return system_read_cgroup_limits("/proc/self/cgroup", "/sys/fs/cgroup");
}

int32_t system_get_core_count(void) {
    cpu_set_t allowed, cores;
    CPU_ZERO(&cores);
    int32_t n = (int32_t)sysconf(_SC_NPROCESSORS_ONLN);
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
            if (!CPU_ISSET(cpu, &allowed)) continue;
            char *directory = mem_format("/sys/devices/system/cpu/cpu%d/topology", cpu);
            int first_sibling = (int)fmin(read_number(directory, "thread_siblings_list", ""), cpu);
            CPU_SET(first_sibling, &cores);
            free(directory);
        }
        n = CPU_COUNT(&cores);
    }
    return (int32_t)fmax(1, fmin(n, read_own_cgroup_limits().cores));
}

bool system_get_memory(size_t *total_bytes, size_t *free_bytes, error_msg *err) {
    double total = 1024 * read_number("/proc", "meminfo", "MemTotal:");
    double available = 1024 * read_number("/proc", "meminfo", "MemAvailable:");
    if (isnan(total + available)) return error_set(err, "/proc/meminfo cannot be read");
    cgroup_limits cgroup = read_own_cgroup_limits();
    *total_bytes = (size_t)fmin(total, cgroup.total_bytes);
    *free_bytes = (size_t)fmax(0, fmin(available, cgroup.free_bytes));
    return true;
}
