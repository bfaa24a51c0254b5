/* A fake libnvidia-ml with three GPUs, on each of which another process uses 500 MiB. Once
 * SERVER_STARTED is set, this process uses 2000 MiB on GPU 2, and grows to 3000 MiB on GPU 0. With
 * HIDE_PROCESSES, the driver lists no processes, as in a container. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    unsigned pid;
    unsigned long long used;
    unsigned gpu_instance, compute_instance;
} process_info;

static const unsigned long long MIB = 1 << 20;

static unsigned long long get_process_bytes(const void *device) {
    static unsigned long long allocated_mib;
    intptr_t gpu = (intptr_t)device - 1;
    if (!getenv("SERVER_STARTED") || gpu == 1) return 0;
    if (gpu == 0 && allocated_mib < 3000) allocated_mib += 1000;
    return (gpu ? 2000 : allocated_mib) * MIB;
}

int nvmlInit_v2(void) {
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *n) {
    *n = 3;
    return 0;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    return snprintf(text, size, "1.2") < 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
    *device = (void *)(intptr_t)(index + 1);
    return 0;
}

int nvmlDeviceGetName(void *device, char *text, unsigned size) {
    return snprintf(text, size, "Card %d", (int)(intptr_t)device) < 0;
}

int nvmlDeviceGetMemoryInfo(void *device, unsigned long long total_free_used[3]) {
    total_free_used[2] = 500 * MIB + get_process_bytes(device);
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *n, process_info *out) {
    *n = 0;
    if (getenv("HIDE_PROCESSES")) return 0;
    out[(*n)++] = (process_info){.pid = 0x7FFFFFF0, .used = 500 * MIB};
    out[(*n)++] = (process_info){.pid = (unsigned)getpid(), .used = get_process_bytes(device)};
    return 0;
}
