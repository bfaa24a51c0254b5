/* runtime.cpp: implements the CUDA runtime calls that gallop uses, as declared by the toolkit's
 * header.
 *
 * It models the worst behavior that CUDA permits: streams execute only when synchronized, new
 * memory holds NaN, and a call that the documentation forbids returns an error. */
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "tests/cuda_sim/machine.h"

using work_list = std::deque<std::function<void()>>;

struct CUgraph_st {
    work_list nodes;
};

struct CUgraphExec_st {
    work_list nodes;
};

struct CUstream_st {
    int device;
    work_list queued;
    CUgraph_st *capture;
    bool last_was_kernel;
};

struct CUevent_st {
    bool has_timing;
    cudaStream_t pending_stream; /* while a record is queued */
    double timestamp_ms;         /* 0 if it has never been recorded */
};

namespace sim {

sim_counts counts;

namespace {

struct gpu_model {
    int architecture, sm_count, shared_kib;
};

/* A100, RTX 3090, RTX 4090, H100 and RTX 5090; and T4, which is too old. */
constexpr gpu_model GPU_MODELS[] = {{80, 108, 164}, {86, 82, 100},   {89, 128, 100},
                                    {90, 132, 228}, {120, 170, 100}, {75, 40, 64}};
constexpr int RESERVED_SHARED_BYTES = 1024;

struct allocation {
    size_t byte_count;
    int device;                 /* -1 for pinned host memory */
    size_t uploaded_bytes;      /* by copies from the host */
    std::vector<uint8_t> reads; /* read count per 16 bytes, if watched */
};

std::recursive_mutex mutex;
std::map<const uint8_t *, allocation> allocations;
std::map<std::pair<int, const void *>, int> allowed_shared_bytes;
const uint8_t *last_allocation;
int watched_count;
thread_local int device, capture_count;

#define LOCK std::lock_guard<std::recursive_mutex> lock(sim::mutex)
#define MAY_FAIL                                                                                   \
    if (sim::should_fail(__func__)) return cudaErrorUnknown

int get_env_int(const char *name, int default_value) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, nullptr, 10) : default_value;
}

gpu_model get_gpu_model() {
    for (gpu_model c : GPU_MODELS) {
        if (c.architecture == get_env_int("GALLOP_SIM_ARCH", 90)) return c;
    }
    fail("GALLOP_SIM_ARCH is not a simulated architecture");
}

int get_block_shared_limit() {
    return (get_gpu_model().shared_kib << 10) - RESERVED_SHARED_BYTES;
}

size_t get_total_bytes() {
    return (size_t)get_env_int("GALLOP_SIM_MEMORY_MIB", 1536) << 20;
}

size_t get_free_bytes() {
    size_t n = get_total_bytes();
    for (auto &[start, a] : allocations) n -= a.device == device ? a.byte_count : 0;
    return n;
}

decltype(allocations)::value_type *find_allocation(const void *first, size_t byte_count) {
    auto found = allocations.upper_bound((const uint8_t *)first);
    if (found == allocations.begin()) return nullptr;
    found--;
    bool fits = (const uint8_t *)first + byte_count <= found->first + found->second.byte_count;
    return fits ? &*found : nullptr;
}

cudaError_t allocate(void **out, size_t byte_count, int owner) {
    LOCK;
    if (capture_count) return cudaErrorStreamCaptureUnsupported;
    if ((owner >= 0 && byte_count > get_free_bytes()) || posix_memalign(out, 256, byte_count)) {
        return cudaErrorMemoryAllocation;
    }
    allocations[(uint8_t *)*out] = {byte_count, owner, 0, {}};
    if (owner >= 0) last_allocation = (uint8_t *)memset(*out, 0xff, byte_count);
    return cudaSuccess;
}

cudaError_t release(void *block, bool is_host) {
    LOCK;
    if (!block) return cudaSuccess;
    auto found = allocations.find((uint8_t *)block);
    if (found == allocations.end() || (found->second.device < 0) != is_host) {
        fail("memory was freed by the wrong call, or twice");
    }
    watched_count -= !found->second.reads.empty();
    allocations.erase(found);
    free(block);
    return cudaSuccess;
}

void run_next_operation(cudaStream_t stream) {
    stream->queued.front()();
    stream->queued.pop_front();
}

} // namespace

bool is_on_device(const void *first, size_t byte_count) {
    LOCK;
    auto *found = find_allocation(first, byte_count);
    return found && found->second.device == device;
}

bool should_fail(const char *call) {
    LOCK;
    static std::string counted_setting;
    static long call_count;
    const char *requested = getenv("GALLOP_SIM_FAIL");
    size_t length = strlen(call);
    if (!requested || strncmp(requested, call, length) != 0 || requested[length] != ':')
        return false;
    if (counted_setting != requested) counted_setting = requested, call_count = 0;
    bool fails = ++call_count == strtol(requested + length + 1, nullptr, 10);
    counts.failure_count += fails;
    return fails;
}

void record_read(const void *from, int byte_count, bool is_before_pdl_wait) {
    if (!watched_count && !is_before_pdl_wait) return;
    auto *found = find_allocation(from, byte_count);
    if (!found) fail("a copy reads outside device memory");
    allocation &a = found->second;
    if (is_before_pdl_wait && a.uploaded_bytes < a.byte_count) {
        fail("a copy before pdl_wait reads memory that is not an uploaded weight");
    }
    if (!a.reads.empty()) a.reads[((const uint8_t *)from - found->first) / 16]++;
}

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
    LOCK;
    if (!stream || stream->device != device) return cudaErrorInvalidResourceHandle;
    (stream->capture ? stream->capture->nodes : stream->queued).push_back(std::move(work));
    stream->last_was_kernel = false;
    return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel, size_t argument_bytes,
                   std::function<void()> thread) {
    MAY_FAIL;
    LOCK;
    grid g = {config.gridDim,
              config.blockDim,
              config.dynamicSmemBytes,
              get_gpu_model().architecture,
              config.numAttrs && config.attrs->val.programmaticStreamSerializationAllowed,
              get_env_int("GALLOP_SIM_REVERSE", 0) != 0,
              std::move(thread)};
    if (!g.blocks.x || !g.blocks.y || !g.blocks.z || g.blocks.x > INT32_MAX ||
        std::max(g.blocks.y, g.blocks.z) > 65535 || !g.threads.x || g.threads.x > 1024) {
        return cudaErrorInvalidConfiguration;
    }
    size_t allowed = std::max(48 << 10, allowed_shared_bytes[{device, kernel}]);
    if (g.shared_bytes > allowed || argument_bytes > 4096) return cudaErrorInvalidValue;
    if (g.use_pdl && (get_gpu_model().architecture < 90 || !config.stream->last_was_kernel)) {
        return cudaErrorNotSupported;
    }
    counts.host_launch_count++;
    auto blocks_per_sm =
        (int64_t)((get_gpu_model().shared_kib << 10) / (g.shared_bytes + RESERVED_SHARED_BYTES));
    bool exceeds_sm_count =
        (int64_t)g.blocks.x * g.blocks.y * g.blocks.z > get_gpu_model().sm_count;
    cudaError_t status = enqueue(config.stream, [g, blocks_per_sm, exceeds_sm_count] {
        int64_t &minimum = counts.min_blocks_per_sm;
        if (exceeds_sm_count) minimum = minimum ? std::min(minimum, blocks_per_sm) : blocks_per_sm;
        counts.kernel_count++;
        counts.pdl_launch_count += g.use_pdl;
        run(g);
    });
    if (status == cudaSuccess) config.stream->last_was_kernel = true;
    return status;
}

} // namespace sim

using namespace sim;

sim_counts sim_read_and_reset_counts() {
    LOCK;
    sim_counts snapshot = counts;
    counts = {};
    return snapshot;
}

const void *sim_watch_last_allocation() {
    LOCK;
    allocation &a = allocations.at(last_allocation);
    watched_count += a.reads.empty();
    a.reads.assign((a.byte_count + 15) / 16, 0);
    return last_allocation;
}

sim_traffic sim_read_and_reset_traffic(const void *block) {
    LOCK;
    allocation &a = allocations.at((const uint8_t *)block);
    sim_traffic traffic = {a.byte_count, 0, 0};
    for (uint8_t &n : a.reads) {
        traffic.unique_read_bytes += n ? 16 : 0;
        traffic.repeated_read_bytes += n ? 16 * (n - 1) : 0;
        n = 0;
    }
    return traffic;
}

const char *cudaGetErrorString(cudaError_t error) {
    thread_local char text[32];
    snprintf(text, sizeof text, "simulated error %d", (int)error);
    return error == cudaErrorMemoryAllocation ? "out of memory" : text;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = get_env_int("GALLOP_SIM_DRIVER", CUDART_VERSION);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = get_env_int("GALLOP_SIM_DEVICES", 1);
    if (get_env_int("GALLOP_SIM_DRIVER", CUDART_VERSION) / 1000 < CUDART_VERSION / 1000) {
        return cudaErrorInsufficientDriver;
    }
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int index) {
    if (index < 0 || index >= get_env_int("GALLOP_SIM_DEVICES", 1)) return cudaErrorInvalidDevice;
    device = index;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *index) {
    *index = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int index) {
    *properties = {};
    properties->uuid.bytes[0] = (char)index;
    snprintf(properties->name, sizeof properties->name, "simulated sm_%d",
             get_gpu_model().architecture);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
    MAY_FAIL;
    gpu_model c = get_gpu_model();
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = c.architecture / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = c.architecture % 10; break;
    case cudaDevAttrMultiProcessorCount: *value = c.sm_count; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = c.shared_kib << 10; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = get_block_shared_limit(); break;
    case cudaDevAttrReservedSharedMemoryPerBlock: *value = RESERVED_SHARED_BYTES; break;
    case cudaDevAttrMemoryPoolsSupported: *value = 1; break;
    case cudaDevAttrIntegrated: *value = get_env_int("GALLOP_SIM_INTEGRATED", 0); break;
    default: return cudaErrorInvalidValue;
    }
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    MAY_FAIL;
    *attributes = {};
    attributes->ptxVersion = attributes->binaryVersion = get_gpu_model().architecture;
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value) {
    MAY_FAIL;
    LOCK;
    bool is_size = attribute == cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (value < 0 || value > (is_size ? get_block_shared_limit() : 100))
        return cudaErrorInvalidValue;
    if (is_size) allowed_shared_bytes[{device, kernel}] = value;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_count, size_t *total_count) {
    LOCK;
    /* On an integrated GPU the page cache counts as used, and here it fills the memory. */
    *free_count = get_env_int("GALLOP_SIM_INTEGRATED", 0) ? 0 : get_free_bytes();
    *total_count = get_total_bytes();
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **out, size_t byte_count) {
    return allocate(out, byte_count, device);
}

cudaError_t cudaMallocAsync(void **out, size_t byte_count, cudaStream_t stream) {
    MAY_FAIL;
    return allocate(out, byte_count, stream->device);
}

cudaError_t cudaMallocHost(void **out, size_t byte_count) {
    MAY_FAIL;
    return allocate(out, byte_count, -1);
}

cudaError_t cudaFree(void *block) {
    return release(block, false);
}

cudaError_t cudaFreeHost(void *block) {
    return release(block, true);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t byte_count, cudaStream_t stream) {
    MAY_FAIL;
    if (!is_on_device(to, byte_count)) return cudaErrorInvalidValue;
    return enqueue(stream, [=] { memset(to, value, byte_count); });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t byte_count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    MAY_FAIL;
    LOCK;
    if (is_on_device(to, byte_count) != (kind != cudaMemcpyDeviceToHost) ||
        is_on_device(from, byte_count) != (kind != cudaMemcpyHostToDevice)) {
        return cudaErrorInvalidValue;
    }
    if (kind == cudaMemcpyHostToDevice)
        find_allocation(to, byte_count)->second.uploaded_bytes += byte_count;
    counts.copy_count++;
    return enqueue(stream, [=] { memcpy(to, from, byte_count); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    MAY_FAIL;
    *stream = new CUstream_st{device, {}, nullptr, false};
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    cudaError_t status = cudaStreamSynchronize(stream);
    delete stream;
    return status;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    LOCK;
    if (stream->capture) return cudaErrorStreamCaptureUnsupported;
    counts.wait_count++;
    while (!stream->queued.empty()) run_next_operation(stream);
    MAY_FAIL;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    LOCK;
    if (stream->queued.empty()) return cudaSuccess;
    run_next_operation(stream);
    return cudaErrorNotReady;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    MAY_FAIL;
    *event = new CUevent_st{!(flags & cudaEventDisableTiming), nullptr, 0};
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    MAY_FAIL;
    LOCK;
    if ((flags == cudaEventRecordExternal) != (stream->capture != nullptr)) {
        return cudaErrorIllegalState; /* A captured non-external record sets no timestamp. */
    }
    if (!stream->capture) event->pending_stream = stream;
    return enqueue(stream, [=] {
        auto now = std::chrono::steady_clock::now().time_since_epoch();
        *event = {event->has_timing, nullptr,
                  std::chrono::duration<double, std::milli>(now).count()};
    });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    MAY_FAIL;
    LOCK;
    if (capture_count) return cudaErrorStreamCaptureUnsupported;
    while (event->pending_stream) run_next_operation(event->pending_stream);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t from, cudaEvent_t to) {
    MAY_FAIL;
    if (from->pending_stream || to->pending_stream) return cudaErrorNotReady;
    if (!from->has_timing || !to->has_timing || from->timestamp_ms == 0 || to->timestamp_ms == 0) {
        return cudaErrorInvalidResourceHandle;
    }
    *ms = (float)(to->timestamp_ms - from->timestamp_ms);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    MAY_FAIL;
    if (stream->capture) return cudaErrorIllegalState;
    stream->capture = new CUgraph_st;
    stream->last_was_kernel = false;
    capture_count++;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    if (!stream->capture) return cudaErrorIllegalState;
    *graph = stream->capture;
    stream->capture = nullptr;
    stream->last_was_kernel = false;
    capture_count--;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph,
                                          unsigned long long) {
    MAY_FAIL;
    *out = new CUgraphExec_st{graph->nodes};
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    MAY_FAIL;
    LOCK;
    counts.graph_launch_count++;
    return enqueue(stream, [=] {
        for (auto &node : graph->nodes) node();
    });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
    delete graph;
    return cudaSuccess;
}
