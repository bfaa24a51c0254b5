/* Records each kernel's start and end through CUPTI, in any CUDA program, graphs included:
 *   KERNEL_TRACE=trace CUDA_INJECTION64_PATH=$PWD/kernel_trace.so PROGRAM
 * Each process writes KERNEL_TRACE.PID, which summarize_trace.py reads. */
#include <cupti.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

constexpr size_t BUFFER_BYTES = 4 << 20;
constexpr int FLUSH_INTERVAL_US = 100'000;

static FILE *output;

static void CUPTIAPI allocate_buffer(uint8_t **buffer, size_t *size, size_t *max_record_count) {
    *buffer = malloc(BUFFER_BYTES);
    *size = *buffer ? BUFFER_BYTES : 0;
    *max_record_count = 0; /* No limit. */
}

static void CUPTIAPI write_buffer(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t valid_size) {
    CUpti_Activity *record = nullptr;
    while (cuptiActivityGetNextRecord(buffer, valid_size, &record) == CUPTI_SUCCESS) {
        /* Later versions of the record keep these fields at the same offsets. */
        const CUpti_ActivityKernel9 *kernel = (const CUpti_ActivityKernel9 *)record;
        if (record->kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL || !kernel->end) continue;
        fprintf(output, "%llu\t%llu\t%u\t%dx%dx%d\t%d\t%s\n", (unsigned long long)kernel->start,
                (unsigned long long)kernel->end, kernel->correlationId, kernel->gridX,
                kernel->gridY, kernel->gridZ, kernel->dynamicSharedMemory, kernel->name);
    }
    fflush(output);
    free(buffer);
}

/* A process that a signal terminates runs no exit handler. */
[[noreturn]] static void *flush_periodically(void *) {
    for (;;) {
        usleep(FLUSH_INTERVAL_US);
        cuptiActivityFlushAll(0);
    }
}

static void flush_at_exit(void) {
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
}

/* The thread blocks all signals, so that the program's own threads receive them. */
static void start_flush_thread(void) {
    sigset_t all_signals, previous_signals;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &previous_signals);
    pthread_t thread;
    if (pthread_create(&thread, nullptr, flush_periodically, nullptr) == 0) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &previous_signals, nullptr);
}

/* The CUDA driver calls this during cuInit. Returns 1 on success. */
[[gnu::visibility("default")]] int InitializeInjection(void);

int InitializeInjection(void) {
    const char *prefix = getenv("KERNEL_TRACE");
    char path[4096];
    snprintf(path, sizeof path, "%s.%d", prefix ? prefix : "trace", getpid());
    if (!(output = fopen(path, "we"))) {
        perror(path);
        return 0;
    }
    CUptiResult result = cuptiActivityRegisterCallbacks(allocate_buffer, write_buffer);
    if (result == CUPTI_SUCCESS)
        result = cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    if (result != CUPTI_SUCCESS) {
        fprintf(stderr, "kernel_trace: cannot enable CUPTI: CUptiResult %d\n", (int)result);
        return 0;
    }
    start_flush_thread();
    atexit(flush_at_exit);
    return 1;
}
