/* common.cuh: launch, warp reduction and vec4 helpers for all kernels.
 *
 * Under programmatic dependent launch (PDL) a kernel overlaps its predecessor. Every thread must
 * therefore call pdl_wait or pdl_exit_early before it exits, and pdl_wait before it accesses memory
 * that a running kernel may write. No pointer is __restrict__, which would let the compiler hoist a
 * load above that wait. FMA contraction is disabled (--fmad=false), so an expression gives
 * bit-identical results in every kernel. */
#pragma once
#include "kernels/cuda/ptx.cuh"

#include "kernels/cuda/launch.h"

#define KERNEL static __global__ void
#define ARGS(type) const __grid_constant__ type

constexpr uint32_t FULL_WARP_MASK = 0xffffffff;
constexpr float LOG2_E = 1.44269504f;

HOST_DEVICE int ceil_div(int a, int b) {
    return (a + b - 1) / b;
}

struct launch_config {
    dim3 grid;
    int thread_count;
    int shared_bytes;
};

template <class Args>
static void launch(cuda_stream *stream, const char *name, void (*kernel)(Args),
                   launch_config dimensions, const Args &args) {
    if (stream->has_failed || !dimensions.grid.x || !dimensions.grid.y) return;
    /* Two kernels can be resident on one SM only if they use the same shared memory carveout. */
    cudaError_t status =
        cudaFuncSetAttribute((const void *)kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             stream->carveout_percent);
    if (status == cudaSuccess && dimensions.shared_bytes > 48 << 10) {
        status =
            cudaFuncSetAttribute((const void *)kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 stream->max_block_shared_bytes);
    }
    cudaLaunchAttribute pdl_attribute = {};
    pdl_attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    pdl_attribute.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {};
    config.gridDim = dimensions.grid;
    config.blockDim = dim3(dimensions.thread_count);
    config.dynamicSmemBytes = dimensions.shared_bytes;
    config.stream = stream->handle;
    config.attrs = &pdl_attribute;
    config.numAttrs = stream->use_pdl && stream->last_was_kernel;
    if (status == cudaSuccess) status = cudaLaunchKernelEx(&config, kernel, args);
    cuda_stream_check_status(stream, status, name);
    stream->last_was_kernel = true;
}

/* The prologue of a short kernel: lets the dependent kernel start prefetching its weights
 * immediately. */
DEVICE void pdl_launch_dependents_and_wait() {
    pdl_launch_dependents();
    pdl_wait();
}

DEVICE int thread_index() {
    return (int)threadIdx.x;
}

DEVICE int lane_index() {
    return (int)(threadIdx.x % 32);
}

DEVICE int warp_index() {
    return (int)(threadIdx.x / 32);
}

/* Safe before pdl_wait: no kernel writes a count, and __ldcg bypasses L1, so no stale adjacent data
 * is cached. */
DEVICE int load_range_end(const cuda_range &range) {
    return min(range.first + range.count, __ldcg(range.end));
}

/* Butterfly reduction over each aligned group of lane_count lanes; all of them get a bit-identical
 * result. */
DEVICE float warp_reduce_sum(float x, int lane_count = 32) {
#pragma unroll
    for (int lane_mask = 1; lane_mask < 32; lane_mask *= 2) {
        if (lane_mask < lane_count) x += __shfl_xor_sync(FULL_WARP_MASK, x, lane_mask);
    }
    return x;
}

DEVICE float warp_reduce_max(float x, int lane_count = 32) {
#pragma unroll
    for (int lane_mask = 1; lane_mask < 32; lane_mask *= 2) {
        if (lane_mask < lane_count) x = fmaxf(x, __shfl_xor_sync(FULL_WARP_MASK, x, lane_mask));
    }
    return x;
}

/* The value to subtract before exp. A row_max of -inf maps to 0, so that a fully masked row gives 0
 * instead of NaN. */
DEVICE float get_safe_max(float row_max) {
    return row_max == -INFINITY ? 0 : row_max;
}

DEVICE float sigmoid(float x) {
    return __fdividef(1, 1 + exp2_fast(-LOG2_E * x));
}

DEVICE float2 unpack_bf16(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

/* 128-byte XOR swizzle: a row's 16-byte chunk is stored at index chunk ^ (row % 8), so ldmatrix has
 * no bank conflicts. */
DEVICE int get_swizzled_offset(int row, int chunk, int row_bytes) {
    return row * row_bytes + (chunk ^ (row & 7)) * 16;
}

/* Four adjacent columns of a row. */
struct alignas(16) vec4 {
    float at[4];
};

#define UNROLL_4(i) _Pragma("unroll") for (int i = 0; i < 4; i++)

DEVICE vec4 vec4_splat(float x) {
    return {{x, x, x, x}};
}

DEVICE vec4 vec4_load(const float *from) {
    float4 v = *(const float4 *)from;
    return {{v.x, v.y, v.z, v.w}};
}

DEVICE vec4 vec4_load(const uint16_t *from) {
    uint2 pairs = *(const uint2 *)from;
    float2 low = unpack_bf16(pairs.x), high = unpack_bf16(pairs.y);
    return {{low.x, low.y, high.x, high.y}};
}

DEVICE void vec4_store(float *to, vec4 v) {
    *(float4 *)to = float4{v.at[0], v.at[1], v.at[2], v.at[3]};
}

DEVICE void vec4_store(uint16_t *to, vec4 v) {
    *(uint2 *)to = uint2{pack_bf16(v.at[0], v.at[1]), pack_bf16(v.at[2], v.at[3])};
}

DEVICE vec4 operator+(vec4 a, vec4 b) {
    UNROLL_4(i) a.at[i] += b.at[i];
    return a;
}

DEVICE vec4 operator*(vec4 a, vec4 b) {
    UNROLL_4(i) a.at[i] *= b.at[i];
    return a;
}

DEVICE vec4 operator*(vec4 a, float b) {
    return a * vec4_splat(b);
}

DEVICE float vec4_sum(vec4 v) {
    return (v.at[0] + v.at[1]) + (v.at[2] + v.at[3]);
}

DEVICE float vec4_max(vec4 v) {
    return fmaxf(fmaxf(v.at[0], v.at[1]), fmaxf(v.at[2], v.at[3]));
}

/* Returns v from lane ^ lane_mask. */
DEVICE vec4 vec4_shuffle_xor(vec4 v, int lane_mask) {
    UNROLL_4(i) v.at[i] = __shfl_xor_sync(FULL_WARP_MASK, v.at[i], lane_mask);
    return v;
}

DEVICE vec4 load_norm_weight(const gemm_input &x, int column, int width) {
    return x.weight && column < width ? vec4_load(x.weight + column) : vec4_splat(1);
}

/* Writes BLOCK_N columns of one row of a GEMM input, and their sum of squares. All lanes of the
 * warp must call it. */
DEVICE void store_gemm_input(const gemm_input &x, int row, int column, int width, vec4 v,
                             vec4 weight) {
    if (column < width) vec4_store(x.values + (size_t)row * x.stride + column, v * weight);
    if (!x.squares) return;
    float squares = warp_reduce_sum(column < width ? vec4_sum(v * v) : 0);
    if (lane_index() == 0) x.squares[row * x.squares_stride + column / BLOCK_N] = squares;
}

/* RMSNorm's per-row factor, or 1 without RMSNorm. All lanes of the warp must call it, 4 lanes per
 * row. */
DEVICE float compute_inverse_rms(const gemm_input &x, int row, int width) {
    if (!x.squares) return 1;
    float squares = 0;
#pragma unroll 8
    for (int tile = lane_index() % 4; tile < cuda_count_tiles(width); tile += 4) {
        squares += x.squares[row * x.squares_stride + tile];
    }
    return rsqrtf(warp_reduce_sum(squares, 4) / (float)width + x.epsilon);
}
