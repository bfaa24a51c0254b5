#include "bench/serving/nvml.h"

#include <dlfcn.h>
#include <limits.h>
#include <math.h>

constexpr int MAX_PROCESSES = 1024;

/* nvmlMemory_t and nvmlProcessInfo_t. The versioned symbol names guarantee these layouts. */
typedef struct {
    unsigned long long total, free, used;
} memory_info;
typedef struct {
    unsigned pid;
    unsigned long long used_bytes;
    unsigned gpu_instance, compute_instance;
} process_info;

/* Each returns 0 on success. */
static struct {
    int (*init)(void);
    int (*count)(unsigned *n);
    int (*driver_version)(char *text, unsigned size);
    int (*handle)(unsigned index, void **device);
    int (*name)(void *device, char *text, unsigned size);
    int (*memory)(void *device, memory_info *out);
    int (*processes)(void *device, unsigned *n, process_info *out);
} nvml;

static unsigned load_library_and_count_gpus(void) {
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
#define BIND(field, symbol) (*(void **)&nvml.field = dlsym(library, symbol))
    bool is_bound = library && BIND(init, "nvmlInit_v2") && BIND(count, "nvmlDeviceGetCount_v2") &&
                    BIND(driver_version, "nvmlSystemGetDriverVersion") &&
                    BIND(handle, "nvmlDeviceGetHandleByIndex_v2") &&
                    BIND(name, "nvmlDeviceGetName") && BIND(memory, "nvmlDeviceGetMemoryInfo") &&
                    BIND(processes, "nvmlDeviceGetComputeRunningProcesses_v3");
#undef BIND
    unsigned n = 0;
    return is_bound && !nvml.init() && !nvml.count(&n) ? n : 0;
}

int32_t nvml_get_gpu_count(void) {
    static int32_t n = -1;
    if (n < 0) n = (int32_t)load_library_and_count_gpus();
    return n;
}

static void *get_device_handle(int32_t gpu) {
    void *handle = nullptr;
    return gpu < nvml_get_gpu_count() && !nvml.handle((unsigned)gpu, &handle) ? handle : nullptr;
}

void nvml_get_driver_version(char out[NVML_TEXT_BYTES]) {
    if (!nvml_get_gpu_count() || nvml.driver_version(out, NVML_TEXT_BYTES)) *out = 0;
}

void nvml_get_gpu_name(int32_t gpu, char out[NVML_TEXT_BYTES]) {
    void *handle = get_device_handle(gpu);
    if (!handle || nvml.name(handle, out, NVML_TEXT_BYTES)) *out = 0;
}

double nvml_get_used_mib(int32_t gpu) {
    void *handle = get_device_handle(gpu);
    memory_info memory;
    return handle && !nvml.memory(handle, &memory) ? memory.used / 0x1p20 : NAN;
}

double nvml_get_processes_mib(int32_t gpu, const int_vec *pids) {
    void *handle = get_device_handle(gpu);
    process_info running[MAX_PROCESSES];
    unsigned n = MAX_PROCESSES;
    if (!handle || nvml.processes(handle, &n, running)) return 0;
    double mib = 0;
    for (unsigned i = 0; i < n; i++)
        for (size_t j = 0; j < pids->n; j++)
            if (running[i].pid == (unsigned)pids->items[j] && running[i].used_bytes != ULLONG_MAX)
                mib += running[i].used_bytes / 0x1p20;
    return mib;
}
