/* ptx.cuh: all inline PTX. tests/cuda_sim has a host implementation of this file, and the two must
 * change together. Everything here assembles for sm_80 and later. */
#pragma once
#include <cuda_runtime.h>
#include <stdint.h>

#define DEVICE static __device__ __forceinline__

/* The block's dynamic shared memory; no kernel declares any other. */
DEVICE uint8_t *get_shared_memory() {
    extern __shared__ __align__(1024) uint8_t dynamic_shared[];
    return dynamic_shared;
}

DEVICE uint32_t get_shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Asynchronous copy from global to shared memory; zero-fills if is_valid is false. There is no L2
 * evict-first hint: vLLM removed the same hint after illegal instruction errors on H100. */
DEVICE void cp_async_16(void *to, const void *from, bool is_valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(get_shared_address(to)),
                 "l"(from), "r"(is_valid ? 16 : 0)
                 : "memory");
}

DEVICE void cp_async_4(void *to, const void *from, bool is_valid) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(get_shared_address(to)),
                 "l"(from), "r"(is_valid ? 4 : 0)
                 : "memory");
}

/* Commits this thread's outstanding copies as one group, which may be empty. */
DEVICE void cp_async_commit_group() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most PENDING of this thread's most recent groups are incomplete. */
template <int PENDING> DEVICE void cp_async_wait_group() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Loads four 8x8 matrices of 16-bit values. Lane 8m + r supplies the address of row r of matrix m,
 * and lane 4r + c receives columns 2c and 2c + 1 of row r of each matrix. */
DEVICE void ldmatrix_x4(uint32_t (&out)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(get_shared_address(row)));
}

DEVICE void ldmatrix_x4_trans(uint32_t (&out)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(get_shared_address(row)));
}

/* c [16x8] += a [16x16] * b [16x8], in bf16 with float32 sums. Lane 4g + q holds pairs of columns:
 * a at (g, 2q), (g + 8, 2q), (g, 2q + 8), (g + 8, 2q + 8); c at (g, 2q), (g + 8, 2q); and pairs of
 * rows of b at (2q, g), (2q + 8, g). */
DEVICE void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, "
                 "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE uint32_t pack_bf16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* a * b + c on packed BF16 pairs. */
DEVICE uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

DEVICE float2 unpack_f16(uint32_t pair) {
    float2 values;
    asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; "
        "cvt.f32.f16 %1, high;}"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
}

/* (a & mask) | bits in one LOP3; the compiler emits two instructions when both are constants. */
DEVICE uint32_t lop3_and_or(uint32_t a, uint32_t mask, uint32_t bits) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(mask), "r"(bits));
    return result;
}

/* Exactly 1 at 0, and 0 at -inf. */
DEVICE float exp2_fast(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

/* Within 2^-21 for angles in [-pi, pi]. */
DEVICE void sincos_fast(float angle, float *sine, float *cosine) {
    __sincosf(angle, sine, cosine);
}

/* Programmatic dependent launch (PDL), sm_90 and later. The preceding kernel may still be running
 * until pdl_wait returns. The dependent kernel may start once every block of this one has called
 * pdl_launch_dependents. */
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* Lets a block without work exit and free its SM. The dependent kernel requires this grid to
 * complete after the preceding one, and one waiting block guarantees that. */
DEVICE void pdl_exit_early() {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) pdl_wait();
}

/* Bypasses L1 and is never hoisted: for memory that another block writes concurrently. */
DEVICE uint4 load_relaxed(const uint4 *from) {
    uint4 v;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from)
                 : "memory");
    return v;
}

DEVICE void store_relaxed(uint4 *to, uint4 v) {
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.x),
                 "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}

/* Called by the whole warp between iterations of a spin wait. Traps after several seconds, so that
 * a violated scheduling assumption causes an error instead of a deadlock. */
DEVICE void check_spin_timeout(int poll_count) {
    if (poll_count > 1 << 24) __trap();
}

/* Declares that no running kernel writes the memory that this thread copies before pdl_wait.
 * Without it, the simulator allows only weights to be copied before pdl_wait. */
DEVICE void allow_reads_before_pdl_wait() {}

/* Hopper's wgmma. Each of a warpgroup's four warps owns 16 of A's 64 rows, with the accumulator
 * layout of mma_bf16. Both operands are shared memory tiles aligned to 1,024 bytes. The variant
 * with A in registers is not used: ptxas 12.9 and 13.0 can overwrite those registers while a loop
 * still needs them. The functions below may be called only if has_wgmma(). */
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define WARPGROUP_ASM asm volatile
DEVICE bool has_wgmma() {
    return true;
}
#else
#define WARPGROUP_ASM(...) (void)0
DEVICE bool has_wgmma() {
    return false;
}
#endif

DEVICE uint64_t make_smem_descriptor(const void *smem_tile) {
    constexpr uint64_t STRIDE_BYTE_OFFSET = 1024 >> 4, SWIZZLE_128 = 1;
    return (get_shared_address(smem_tile) >> 4 & 0x3fff) | 1 << 16 | STRIDE_BYTE_OFFSET << 32 |
           SWIZZLE_128 << 62;
}

/* Call between a thread's writes to a shared memory tile and the barrier before wgmma reads it. */
DEVICE void fence_proxy_async() {
    WARPGROUP_ASM("fence.proxy.async.shared::cta;" :: : "memory");
}

/* Prevents the compiler from moving a use of c across this point, like CUTLASS's
 * warpgroup_fence_operand. */
template <int M_FRAGS> DEVICE void fence_accumulator(float (&c)[M_FRAGS][4]) {
#pragma unroll
    for (int i = 0; i < 4 * M_FRAGS; i++) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

/* c and the shared memory operands must not be accessed until this returns. */
template <int M_FRAGS> DEVICE void wgmma_wait(float (&c)[M_FRAGS][4]) {
    WARPGROUP_ASM("wgmma.wait_group.sync.aligned 0;" :: : "memory");
    fence_accumulator(c);
}

#define ACCUMULATORS_1(g) "+f"(c[g][0]), "+f"(c[g][1]), "+f"(c[g][2]), "+f"(c[g][3])
#define ACCUMULATORS_2(g) ACCUMULATORS_1(g), ACCUMULATORS_1((g) + 1)
#define ACCUMULATORS_4(g) ACCUMULATORS_2(g), ACCUMULATORS_2((g) + 2)
#define ACCUMULATORS_8(g) ACCUMULATORS_4(g), ACCUMULATORS_4((g) + 4)
#define REGISTERS_1 "%0, %1, %2, %3"
#define REGISTERS_2 REGISTERS_1 ", %4, %5, %6, %7"
#define REGISTERS_4 REGISTERS_2 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define REGISTERS_8                                                                                \
    REGISTERS_4 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA(n, frags, operands)                                                                  \
    WARPGROUP_ASM("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" REGISTERS_##frags   \
                  "}, " operands ", 1, 1, 1, 0, 0;" : ACCUMULATORS_##frags(0) : "l"(desc_a),       \
                  "l"(desc_b) : "memory")

/* Issues c += a * transpose(b) asynchronously, over 64 columns of K. */
template <int M_FRAGS>
DEVICE void wgmma_issue(float (&c)[M_FRAGS][4], const uint8_t *a, const uint8_t *b) {
    fence_accumulator(c);
    WARPGROUP_ASM("wgmma.fence.sync.aligned;" :: : "memory");
#pragma unroll
    for (int k = 0; k < 4; k++) { /* Descriptors count 16-byte units: k16 is 2 units. */
        [[maybe_unused]] uint64_t desc_a = make_smem_descriptor(a) + 2 * k,
                                  desc_b = make_smem_descriptor(b) + 2 * k;
        if constexpr (M_FRAGS == 1) WGMMA(8, 1, "%4, %5");
        if constexpr (M_FRAGS == 2) WGMMA(16, 2, "%8, %9");
        if constexpr (M_FRAGS == 4) WGMMA(32, 4, "%16, %17");
        if constexpr (M_FRAGS == 8) WGMMA(64, 8, "%32, %33");
    }
    WARPGROUP_ASM("wgmma.commit_group.sync.aligned;" :: : "memory");
}
