/* The simulator's host implementation of kernels/cuda/ptx.cuh, and of the CUDA intrinsics that the
 * kernels use. */
#pragma once
#include <math.h>
#include <string.h>

#include "kernels/quantization/half.h"
#include "tests/cuda_sim/machine.h"

#undef __global__
#undef __device__
#undef __grid_constant__
#undef __launch_bounds__
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define DEVICE static inline

/* Copies the arguments at launch time, as a stream or a graph does. */
template <class Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Args),
                               const Args &args) {
    return sim::launch(*config, (const void *)kernel, sizeof args, [=] { kernel(args); });
}

/* Only CUDA's int overloads. Other argument types would select a different overload under nvcc, so
 * they must not convert silently here. */
template <class A, class B> void min(A, B) = delete;
template <class A, class B> void max(A, B) = delete;

DEVICE int min(int a, int b) {
    return a < b ? a : b;
}

DEVICE int max(int a, int b) {
    return a > b ? a : b;
}

DEVICE void __syncthreads() {
    sim::sync_block();
}

DEVICE void __syncwarp() {
    sim::run_warp_operation(sim::sync_warp, nullptr);
}

DEVICE void __threadfence() {}

template <class Value> DEVICE Value __shfl_xor_sync(uint32_t lanes, Value value, int lane_mask) {
    if (lanes != 0xffffffff) sim::fail("only whole warps are simulated");
    sim::shuffle_args lane_argument = {0, 0, lane_mask};
    memcpy(&lane_argument.value, &value, sizeof value);
    sim::run_warp_operation(sim::shuffle_xor, &lane_argument);
    memcpy(&value, &lane_argument.result, sizeof value);
    return value;
}

DEVICE uint32_t __ballot_sync(uint32_t lanes, bool vote) {
    if (lanes != 0xffffffff) sim::fail("only whole warps are simulated");
    sim::shuffle_args lane_argument = {vote, 0, 0};
    sim::run_warp_operation(sim::ballot, &lane_argument);
    return (uint32_t)lane_argument.result;
}

template <class Value> DEVICE Value __ldcg(const Value *from) {
    return *from;
}

template <class Value> DEVICE Value atomicExch(Value *address, Value value) {
    Value old = *address;
    *address = value;
    return old;
}

DEVICE int atomicAdd(int *address, int value) {
    return atomicExch(address, *address + value);
}

DEVICE uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t result = 0;
    if (selector & 0x8888) sim::fail("__byte_perm selector nibbles must be below 8");
    for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
#define __float_as_uint float_to_bits
#define __uint_as_float float_from_bits
#define __float2int_rn(x) ((int)lrintf(x))
#define rsqrtf(x) (1 / sqrtf(x))
#define __fdividef(a, b) ((a) / (b))

using sim::cp_async_commit_group;
using sim::get_shared_memory;
using sim::pdl_exit_early;
using sim::pdl_wait;

DEVICE void pdl_launch_dependents() {}

/* The source is read here, where the sanitizers check it. */
template <class Word> DEVICE void cp_async_word(void *to, const void *from, bool is_valid) {
    Word word = is_valid ? *(const Word *)from : Word{};
    sim::cp_async(to, is_valid ? from : nullptr, &word, sizeof word);
}

DEVICE void cp_async_16(void *to, const void *from, bool is_valid) {
    cp_async_word<uint4>(to, from, is_valid);
}

DEVICE void cp_async_4(void *to, const void *from, bool is_valid) {
    cp_async_word<uint32_t>(to, from, is_valid);
}

template <int PENDING> DEVICE void cp_async_wait_group() {
    sim::cp_async_wait_group(PENDING);
}

DEVICE void ldmatrix_x4(uint32_t (&out)[4], const void *row) {
    sim::ldmatrix_args lane_argument = {out, row};
    sim::run_warp_operation(sim::ldmatrix_x4, &lane_argument);
}

DEVICE void ldmatrix_x4_trans(uint32_t (&out)[4], const void *row) {
    sim::ldmatrix_args lane_argument = {out, row};
    sim::run_warp_operation(sim::ldmatrix_x4_trans, &lane_argument);
}

DEVICE void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    sim::mma_args lane_argument = {c, a, {b0, b1}};
    sim::run_warp_operation(sim::mma, &lane_argument);
}

DEVICE uint32_t pack_bf16(float low, float high) {
    return bf16_from_float(low) | (uint32_t)bf16_from_float(high) << 16;
}

DEVICE uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
    auto half = [&](int shift) {
        return bf16_to_float(a >> shift) * bf16_to_float(b >> shift) + bf16_to_float(c >> shift);
    };
    return pack_bf16(half(0), half(16));
}

DEVICE float2 unpack_f16(uint32_t pair) {
    return {f16_to_float(pair), f16_to_float(pair >> 16)};
}

DEVICE uint32_t lop3_and_or(uint32_t a, uint32_t mask, uint32_t bits) {
    return (a & mask) | bits;
}

DEVICE float exp2_fast(float x) {
    return x < -126 ? 0 : exp2f(x);
}

DEVICE void sincos_fast(float angle, float *sine, float *cosine) {
    if (fabsf(angle) > 4) sim::fail("sincos_fast is inaccurate for |angle| > 4");
    *sine = sinf(angle);
    *cosine = cosf(angle);
}

DEVICE uint4 load_relaxed(const uint4 *from) {
    return *from;
}

DEVICE void store_relaxed(uint4 *to, uint4 v) {
    *to = v;
}

DEVICE void check_spin_timeout(int) {
    sim::poll();
}

DEVICE void allow_reads_before_pdl_wait() {
    sim::allow_reads_before_pdl_wait();
}

DEVICE bool has_wgmma() {
    return sim::get_architecture() == 90;
}

DEVICE void fence_proxy_async() {}
template <int M_FRAGS> DEVICE void wgmma_wait(float (&)[M_FRAGS][4]) {}

template <int M_FRAGS>
DEVICE void wgmma_issue(float (&c)[M_FRAGS][4], const uint8_t *a, const uint8_t *b) {
    sim::wgmma_args lane_argument = {c, M_FRAGS, a + threadIdx.x / 32 % 4 * 16 * 128, b};
    sim::run_warp_operation(sim::wgmma, &lane_argument);
}
