/* measure.c: measures peak memory bandwidth and GEMM throughput, the roofline for benchmarks. */
#include "kernels/cuda/device.h"
#include "kernels/cuda/runtime/bandwidth.h"
#include "kernels/cuda/runtime/blas.h"

constexpr size_t READ_BYTES = 1 << 30; /* much larger than any L2 cache */
constexpr int MAX_GEMM_SIZE = 8192;    /* M = N = K; three such matrices fit in READ_BYTES */
constexpr size_t WORKSPACE_BYTES = 32 << 20;
constexpr int RUN_COUNT = 6;
constexpr double MIN_DURATION_S = 0.02;

/* The best of RUN_COUNT runs: GEMM FLOP/s, or read bytes per second if `blas` is nullptr. */
static double measure_best_rate(cuda_stream *stream, cuda_blas *blas, uint16_t *values,
                                int32_t size, double *seconds_out) {
    size_t element_count = (size_t)size * size,
           read_bytes = element_count * (READ_BYTES / MAX_GEMM_SIZE / MAX_GEMM_SIZE);
    cudaEvent_t start = nullptr, end = nullptr;
    double best_s = 1e9;
    CUDA_TRY(stream, cudaEventCreate(&start));
    CUDA_TRY(stream, cudaEventCreate(&end));
    for (int32_t run = 0; run < RUN_COUNT && !stream->has_failed; run++) {
        cuda_stream_record_event(stream, start, false);
        if (blas) {
            cuda_blas_gemm(blas, values, values + element_count, values + 2 * element_count, size);
        } else {
            cuda_launch_bandwidth_read(stream, values, read_bytes);
        }
        cuda_stream_record_event(stream, end, false);
        cuda_stream_synchronize(stream);
        double seconds = cuda_stream_get_elapsed_s(stream, start, end);
        best_s = MIN(best_s, seconds);
    }
    if (start) cudaEventDestroy(start);
    if (end) cudaEventDestroy(end);
    *seconds_out = best_s;
    return (blas ? 2.0 * size * (double)element_count : (double)read_bytes) / best_s;
}

/* Doubles the problem size up to MAX_GEMM_SIZE, stopping early once a run takes MIN_DURATION_S. */
static double measure_peak_rate(cuda_stream *stream, cuda_blas *blas, uint16_t *values) {
    double result = 0, seconds = 0;
    for (int32_t size = 256; size <= MAX_GEMM_SIZE && seconds < MIN_DURATION_S; size *= 2) {
        result = measure_best_rate(stream, blas, values, size, &seconds);
    }
    return result;
}

bool cuda_measure(int32_t device_index, int32_t, double *read_bytes_per_s, double *flops_per_s,
                  error_msg *err) {
    cuda_stream stream;
    uint8_t *bytes = nullptr;
    cuda_blas *blas = nullptr;
    if (cuda_stream_init(&stream, device_index) &&
        CUDA_TRY(&stream, cudaMalloc((void **)&bytes, READ_BYTES + WORKSPACE_BYTES)) &&
        CUDA_TRY(&stream, cudaMemsetAsync(bytes, 0x3c, READ_BYTES, stream.handle))) {
        blas = cuda_blas_create(&stream, bytes + READ_BYTES, WORKSPACE_BYTES, err);
    }
    bool has_blas = blas != nullptr;
    if (has_blas) {
        *read_bytes_per_s = measure_peak_rate(&stream, nullptr, (uint16_t *)bytes);
        *flops_per_s = measure_peak_rate(&stream, blas, (uint16_t *)bytes);
    }
    if (stream.handle)
        cuda_stream_synchronize(&stream); /* After a failure, the memset may be pending. */
    cuda_blas_destroy(blas);
    cudaFree(bytes);
    cuda_stream_destroy(&stream);
    return cuda_stream_report_error(&stream, err) && has_blas;
}
