/* backend.c: finds CUDA devices, and creates and destroys a backend on one. */
#include <stdio.h>

#include "base/system.h"
#include "kernels/cuda/device.h"

constexpr int MAX_VOCAB_SIZE = 1 << 20; /* the limit of top-k selection in logits.cuh */

static int32_t get_device_count(error_msg *err) {
    int device_count = 0, driver_version = 0;
    cudaError_t status = cudaGetDeviceCount(&device_count);
    if (status == cudaSuccess) return device_count;
    cudaDriverGetVersion(&driver_version); /* 0 if no driver is installed */
    if (!driver_version || status == cudaErrorNoDevice || status == cudaErrorStubLibrary) {
        error_format(err, "there is no NVIDIA %s", driver_version ? "GPU" : "driver");
        return 0;
    }
    error_format(err, "CUDA: %s (the driver is for CUDA %d.%d, this build for %d.%d)",
                 cudaGetErrorString(status), driver_version / 1000, driver_version % 1000 / 10,
                 CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    return -1;
}

static bool describe(int32_t device_index, backend_device *out, error_msg *err) {
    cuda_stream stream = {};
    int is_integrated = 0;
    struct cudaDeviceProp properties;
    if (CUDA_TRY(&stream, cudaSetDevice(device_index)) &&
        CUDA_TRY(&stream, cudaGetDeviceProperties(&properties, device_index))) {
        snprintf(out->name, sizeof out->name, "%s", properties.name);
        for (size_t i = 0; i < sizeof properties.uuid.bytes; i++) {
            snprintf(out->id + 2 * i, 3, "%02x", (uint8_t)properties.uuid.bytes[i]);
        }
        CUDA_TRY(&stream, cudaMemGetInfo(&out->free_bytes, &out->total_bytes));
        CUDA_TRY(&stream,
                 cudaDeviceGetAttribute(&is_integrated, cudaDevAttrIntegrated, device_index));
    }
    if (!cuda_stream_report_error(&stream, err)) return false;
    if (!is_integrated) return true;
    /* The GPU shares host memory, and cudaMemGetInfo counts the reclaimable page cache as used. */
    size_t host_total_bytes, host_available_bytes;
    if (!system_get_memory(&host_total_bytes, &host_available_bytes, err)) return false;
    out->total_bytes = MIN(out->total_bytes, host_total_bytes);
    out->free_bytes = MIN(out->total_bytes, host_available_bytes);
    return true;
}

static void destroy_event(cudaEvent_t event) {
    if (event) cudaEventDestroy(event);
}

static void destroy(compute_backend *backend) {
    cuda_backend *cb = as_cuda_backend(backend);
    cuda_set_device(cb);
    if (cb->stream.handle) cuda_stream_synchronize(&cb->stream);
    for (size_t i = 0; i < COUNT_OF(cb->graphs); i++) {
        if (cb->graphs[i].graph) cudaGraphExecDestroy(cb->graphs[i].graph);
    }
    for (size_t i = 0; i < cb->device_allocations.n; i++) cudaFree(cb->device_allocations.items[i]);
    if (cb->stream.handle)
        cuda_stream_synchronize(
            &cb->stream); /* The memory pool releases memory on synchronization. */
    for (size_t i = 0; i < cb->host_allocations.n; i++) free(cb->host_allocations.items[i]);
    for (size_t i = 0; i < COUNT_OF(cb->staging_buffers); i++) {
        cudaFreeHost(cb->staging_buffers[i].bytes);
        destroy_event(cb->staging_buffers[i].copy_done);
    }
    cudaFreeHost(cb->pinned_batch);
    cudaFreeHost(cb->outputs);
    cudaFreeHost(cb->proposals);
    destroy_event(cb->started);
    destroy_event(cb->verified);
    destroy_event(cb->ended);
    cuda_stream_destroy(&cb->stream);
    vec_free(&cb->device_allocations);
    vec_free(&cb->host_allocations);
    free(cb);
}

/* Pinned host memory with the size of a workspace region. */
static void *allocate_pinned(cuda_backend *cb, cuda_workspace_region region) {
    size_t byte_count = cuda_get_region_bytes(&cb->config.limits, region);
    void *allocation = nullptr;
    if (byte_count) CUDA_TRY(&cb->stream, cudaMallocHost(&allocation, byte_count));
    return allocation;
}

static void create_workspace(cuda_backend *cb) {
    cuda_stream *stream = &cb->stream;
    const backend_limits *limits = &cb->config.limits;
    for (cuda_workspace_region region = 0; region < WORK_COUNT; region++) {
        cb->workspace[region] = cuda_allocate(cb, cuda_get_region_allocation_bytes(limits, region));
        cb->workspace[region] = cb->workspace[cuda_get_region_owner(region)];
    }
    for (backend_buffer buffer = 0; buffer < BACKEND_MAX_BUFFERS; buffer++) {
        cb->buffers[buffer] =
            (cuda_buffer){cuda_allocate(cb, cuda_get_buffer_bytes(limits, buffer)),
                          cuda_get_buffer_stride(limits, buffer),
                          limits->buffers[buffer].type == BUFFER_TYPE_HEADS};
    }
    cb->pinned_batch = allocate_pinned(cb, WORK_BATCH);
    cb->outputs = allocate_pinned(cb, WORK_OUTPUTS);
    cb->proposals = allocate_pinned(cb, WORK_PROPOSALS);
    CUDA_TRY(stream, cudaEventCreate(&cb->started));
    CUDA_TRY(stream, cudaEventCreate(&cb->verified));
    if (!CUDA_TRY(stream, cudaEventCreate(&cb->ended))) return;
    CUDA_TRY(stream,
             cudaMemsetAsync(cb->workspace[WORK_SPLIT_K_PARTIALS], 0xff,
                             cuda_get_region_bytes(limits, WORK_SPLIT_K_PARTIALS), stream->handle));
}

static bool check_limits(const backend_limits *limits, error_msg *err) {
    int64_t max_width = MAX(MAX(limits->hidden_size, limits->intermediate_size), limits->q_size);
    if (limits->vocab_size > MAX_VOCAB_SIZE) {
        return error_set(err, "the vocabulary has %d tokens; the CUDA backend takes at most %d",
                         limits->vocab_size, MAX_VOCAB_SIZE);
    }
    if (limits->max_rows * max_width > INT32_MAX ||
        limits->max_sequences > UINT16_MAX) { /* int32 offsets; gridDim.z */
        return error_set(err, "the CUDA backend takes at most %d rows and %d sequences per step",
                         (int)(INT32_MAX / max_width), UINT16_MAX);
    }
    return true;
}

static compute_backend *create(const backend_config *config, error_msg *err) {
    if (!check_limits(&config->limits, err)) return nullptr;
    cuda_backend *cb = mem_alloc(1, sizeof *cb);
    cb->base = (compute_backend){
        .platform = &backend_cuda, .destroy = destroy, .submit = cuda_submit, .wait = cuda_wait};
    cuda_set_memory_operations(&cb->base);
    cuda_set_operations(&cb->base);
    cb->config = *config;
    if (cuda_stream_init(&cb->stream, config->device_index)) create_workspace(cb);
    if (cuda_stream_report_error(&cb->stream, err)) return &cb->base;
    destroy(&cb->base);
    return nullptr;
}

const backend_platform backend_cuda = {
    .get_device_count = get_device_count,
    .describe = describe,
    .create = create,
    .communicator = &cuda_communicator,
    .measure = cuda_measure,
    CUDA_DRIVER_PROPERTIES,
};
