/* stream.c: stream creation, error tracking, copies and events. */
#include "kernels/cuda/device.h"

/* A larger shared memory carveout leaves too little L1 for in-flight copies. */
constexpr int MAX_CARVEOUT_BYTES = 196 << 10;

bool cuda_stream_check_status(cuda_stream *stream, cudaError_t status, const char *operation) {
    if (status != cudaSuccess && !stream->has_failed) {
        error_format(&stream->failure, "CUDA: %.*s: %s", (int)strcspn(operation, "("), operation,
                     cudaGetErrorString(status));
        stream->has_failed = true;
    }
    return !stream->has_failed;
}

bool cuda_stream_report_error(const cuda_stream *stream, error_msg *err) {
    if (stream->has_failed) *err = stream->failure;
    return !stream->has_failed;
}

static int32_t get_device_attribute(cuda_stream *stream, enum cudaDeviceAttr attribute,
                                    int32_t device_index) {
    int value = 0;
    CUDA_TRY(stream, cudaDeviceGetAttribute(&value, attribute, device_index));
    return value;
}

/* CUDA graphs preserve PDL edges from CUDA 12.3 on. */
static bool should_use_pdl(cuda_stream *stream) {
    const char *setting = getenv("GALLOP_CUDA_OVERLAP");
    int driver_version = 0;
    CUDA_TRY(stream, cudaDriverGetVersion(&driver_version));
    return cuda_kernels_support_pdl(stream) && MIN(driver_version, CUDART_VERSION) >= 12030 &&
           !(setting && strcmp(setting, "0") == 0);
}

bool cuda_stream_init(cuda_stream *stream, int32_t device_index) {
    *stream = (cuda_stream){};
    if (!CUDA_TRY(stream, cudaSetDevice(device_index))) return false;
    int32_t major = get_device_attribute(stream, cudaDevAttrComputeCapabilityMajor, device_index);
    int32_t minor = get_device_attribute(stream, cudaDevAttrComputeCapabilityMinor, device_index);
    int32_t sm_limit =
        get_device_attribute(stream, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device_index);
    int32_t block_limit =
        get_device_attribute(stream, cudaDevAttrMaxSharedMemoryPerBlockOptin, device_index);
    int32_t reserved =
        get_device_attribute(stream, cudaDevAttrReservedSharedMemoryPerBlock, device_index);
    stream->has_memory_pool =
        get_device_attribute(stream, cudaDevAttrMemoryPoolsSupported, device_index);
    stream->sm_count = get_device_attribute(stream, cudaDevAttrMultiProcessorCount, device_index);
    if (stream->has_failed) return false;
    if (major < 8) {
        stream->has_failed = true;
        return error_set(&stream->failure,
                         "GPU %d has compute capability %d.%d, and gallop needs 8.0 or later; use "
                         "--device cpu",
                         device_index, major, minor);
    }
    stream->sm_shared_bytes = MIN(sm_limit, MAX_CARVEOUT_BYTES);
    stream->carveout_percent =
        100 * stream->sm_shared_bytes / sm_limit; /* The driver rounds it up. */
    stream->max_block_shared_bytes = MIN(block_limit, stream->sm_shared_bytes - reserved);
    stream->reserved_shared_bytes = reserved;
    stream->use_pdl = should_use_pdl(stream);
    if (stream->has_failed) {
        return error_prefix(&stream->failure,
                            "GPU %d cannot run this build; build again with "
                            "-DCMAKE_CUDA_ARCHITECTURES=%d%d",
                            device_index, major, minor);
    }
    return CUDA_TRY(stream, cudaStreamCreateWithFlags(&stream->handle, cudaStreamNonBlocking));
}

void cuda_stream_destroy(cuda_stream *stream) {
    if (stream->handle) cudaStreamDestroy(stream->handle);
}

bool cuda_stream_synchronize(cuda_stream *stream) {
    stream->last_was_kernel = false;
    return CUDA_TRY(stream, cudaStreamSynchronize(stream->handle));
}

void cuda_stream_memcpy(cuda_stream *stream, void *to, const void *from, size_t byte_count,
                        enum cudaMemcpyKind kind) {
    if (stream->has_failed || !byte_count) return;
    stream->last_was_kernel = false;
    CUDA_TRY(stream, cudaMemcpyAsync(to, from, byte_count, kind, stream->handle));
}

void cuda_stream_record_event(cuda_stream *stream, cudaEvent_t event, bool is_capturing) {
    if (stream->has_failed) return;
    stream->last_was_kernel = false;
    /* During capture, only cudaEventRecordExternal creates a node that records a timestamp on each
     * graph launch. */
    unsigned flags = is_capturing ? cudaEventRecordExternal : cudaEventRecordDefault;
    CUDA_TRY(stream, cudaEventRecordWithFlags(event, stream->handle, flags));
}

double cuda_stream_get_elapsed_s(cuda_stream *stream, cudaEvent_t from, cudaEvent_t to) {
    float ms = 0;
    CUDA_TRY(stream, cudaEventElapsedTime(&ms, from, to));
    return ms * 1e-3;
}
