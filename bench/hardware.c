#include "bench/hardware.h"

#include <math.h>
#include <pthread.h>
#include <sys/utsname.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "base/clock.h"
#include "base/log.h"
#include "base/system.h"
#include "bench/progress.h"
#include "bench/serving/nvml.h"
#include "bench/statistics.h"
#include "kernels/backend.h"
#include "kernels/cpu/memory.h"

constexpr int TRIAL_COUNT = 4;
constexpr int STREAM_COUNT = 4;
constexpr int ACCUMULATOR_COUNT = 12;
constexpr int MULTIPLY_LOOP_COUNT = 4000000;
constexpr size_t READ_BYTES = 1 << 30; /* Much larger than any cache. */

/* Each kernel returns the bytes read or the FLOPs executed. STREAM_COUNT sequential streams per
 * thread read faster than one, and ACCUMULATOR_COUNT independent accumulators saturate the FMA
 * units. */
#define DEFINE_KERNELS(name, attribute, type, multiply_add, flops_per_op)                          \
    attribute static double read_##name(const void *data, size_t byte_count) {                     \
        const type *items = data;                                                                  \
        size_t n = byte_count / STREAM_COUNT / sizeof(type);                                       \
        type sums[STREAM_COUNT] = {};                                                              \
        for (size_t i = 0; i < n; i++)                                                             \
            _Pragma("GCC unroll 4") for (size_t s = 0; s < STREAM_COUNT; s++) sums[s] +=           \
                items[s * n + i];                                                                  \
        [[maybe_unused]] volatile type callbacks = sums[0] + sums[1] + sums[2] + sums[3];          \
        return (double)(n * STREAM_COUNT * sizeof(type));                                          \
    }                                                                                              \
    attribute static double multiply_##name(const void *data, size_t) {                            \
        type x = *(const type *)data, sums[ACCUMULATOR_COUNT];                                     \
        _Pragma("GCC unroll 12") for (int s = 0; s < ACCUMULATOR_COUNT; s++) sums[s] =             \
            x + (float)s;                                                                          \
        for (int i = 0; i < MULTIPLY_LOOP_COUNT; i++)                                              \
            _Pragma("GCC unroll 12") for (int s = 0; s < ACCUMULATOR_COUNT; s++) sums[s] =         \
                multiply_add(x, sums[s]);                                                          \
        _Pragma("GCC unroll 12") for (int s = 0; s < ACCUMULATOR_COUNT; s++) x += sums[s];         \
        [[maybe_unused]] volatile type callbacks = x;                                              \
        return (double)MULTIPLY_LOOP_COUNT * ACCUMULATOR_COUNT * (flops_per_op);                   \
    }

typedef float float4 [[gnu::vector_size(16)]];
#define PORTABLE_FMA(x, sum) ((sum) * (x) + (x))
DEFINE_KERNELS(portable, , float4, PORTABLE_FMA, 8)
#ifdef __x86_64__
#define AVX2_FMA(x, sum) _mm256_fmadd_ps(x, x, sum)
#define AVX512_FMA(x, sum) _mm512_fmadd_ps(x, x, sum)
#define BF16_FMA(x, sum) _mm512_dpbf16_ps(sum, (__m512bh)(x), (__m512bh)(x))
DEFINE_KERNELS(avx2, [[gnu::target("avx2,fma")]], __m256, AVX2_FMA, 16)
DEFINE_KERNELS(avx512, [[gnu::target("avx512f")]], __m512, AVX512_FMA, 32)
DEFINE_KERNELS(bf16, [[gnu::target("avx512f,avx512bf16")]], __m512, BF16_FMA, 64)
#endif

typedef double kernel_fn(const void *data, size_t byte_count);

typedef struct {
    kernel_fn *run;
    void *data;
    size_t byte_count;
    double work_done;
    pthread_t thread;
} thread_task;

static double initialize_pages(const void *data, size_t byte_count) {
    memset((void *)data, 0x3C, byte_count); /* A normal value in float32 and in BF16. */
    return 0;
}

static void *run_thread_task(void *context) {
    thread_task *s = context;
    s->work_done = s->run(s->data, s->byte_count);
    return nullptr;
}

/* Returns the highest rate of `trial_count` trials. Each thread gets its own slice of `data`. */
static double measure_best_rate(kernel_fn *run, char *data, int32_t thread_count, int trial_count) {
    thread_task *tasks = mem_alloc(thread_count, sizeof *tasks);
    size_t byte_count = READ_BYTES / thread_count / 4096 * 4096;
    double best = NAN;
    for (int i = 0; i < trial_count; i++) {
        double start_s = clock_get_seconds(), work_done = 0;
        int32_t n = 0;
        for (; n < thread_count; n++) {
            tasks[n] = (thread_task){run, data + n * byte_count, byte_count};
            if (pthread_create(&tasks[n].thread, nullptr, run_thread_task, &tasks[n])) break;
        }
        for (int32_t t = 0; t < n; t++) {
            pthread_join(tasks[t].thread, nullptr);
            work_done += tasks[t].work_done;
        }
        if (n == thread_count) best = fmax(best, work_done / (clock_get_seconds() - start_s));
    }
    free(tasks);
    return best;
}

static hardware_peaks measure_cpu(int32_t thread_count) {
    kernel_fn *read_kernel = read_portable, *multiply_kernel = multiply_portable;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bf16"))
        read_kernel = read_bf16, multiply_kernel = multiply_bf16;
    else if (__builtin_cpu_supports("avx512f"))
        read_kernel = read_avx512, multiply_kernel = multiply_avx512;
    else if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        read_kernel = read_avx2, multiply_kernel = multiply_avx2;
#endif
    backend_device host;
    error_msg ignored;
    bool has_free_memory =
        backend_cpu.describe(0, &host, &ignored) && host.free_bytes > 2 * READ_BYTES;
    char *data = has_free_memory ? cpu_map_memory(READ_BYTES, &ignored) : nullptr;
    if (!data) return (hardware_peaks){NAN, NAN};
    measure_best_rate(initialize_pages, data, thread_count, 1);
    hardware_peaks peaks = {measure_best_rate(read_kernel, data, thread_count, TRIAL_COUNT),
                            measure_best_rate(multiply_kernel, data, thread_count, TRIAL_COUNT)};
    cpu_unmap_memory(data, READ_BYTES);
    return peaks;
}

hardware_peaks hardware_measure_peaks(bool on_gpu, int32_t gpu, int32_t thread_count) {
    if (interrupt_is_requested()) return (hardware_peaks){NAN, NAN};
    if (!on_gpu) return measure_cpu(MAX(1, thread_count));
    hardware_peaks peaks;
    error_msg err;
    if (!backend_cuda.measure) return (hardware_peaks){NAN, NAN};
    if (backend_cuda.measure(gpu, thread_count, &peaks.read_bytes_per_s, &peaks.flops_per_s, &err))
        return peaks;
    log_info("cannot measure the GPU's limits: %s", err.text);
    return (hardware_peaks){NAN, NAN};
}

cJSON *hardware_describe(const hardware_peaks *peaks) {
    cJSON *machine = cJSON_CreateObject();
    backend_device host;
    error_msg ignored;
    if (backend_cpu.describe(0, &host, &ignored)) {
        cJSON_AddStringToObject(machine, "cpu", host.name);
        json_add_measurement(machine, "memory_gib", host.total_bytes / 0x1p30);
    }
    cJSON_AddNumberToObject(machine, "cores", system_get_core_count());

    char text[NVML_TEXT_BYTES];
    cJSON *gpus = cJSON_AddArrayToObject(machine, "gpus");
    for (int32_t gpu = 0; gpu < nvml_get_gpu_count(); gpu++) {
        nvml_get_gpu_name(gpu, text);
        cJSON_AddItemToArray(gpus, cJSON_CreateString(text));
    }
    nvml_get_driver_version(text);
    if (*text) cJSON_AddStringToObject(machine, "gpu_driver", text);

    struct utsname system;
    uname(&system);
    char *name = mem_format("%s %s %s", system.sysname, system.release, system.machine);
    cJSON_AddStringToObject(machine, "system", name);
    free(name);
    json_add_measurement(machine, "read_bandwidth_gb_s", peaks->read_bytes_per_s / 1e9);
    json_add_measurement(machine, "peak_gflop_s", peaks->flops_per_s / 1e9);
    return machine;
}
