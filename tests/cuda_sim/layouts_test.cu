/* Checks the simulator's mma, wgmma and ldmatrix against CuTe's layouts, so that the kernels and
 * the simulator cannot share a layout error. .ci/cuda builds and runs this; it needs no GPU. */
#include <cstdio>
#include <cute/tensor.hpp>

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "tests/cuda_sim/warp.h"

sim_counts sim::counts;
void sim::check_shared_address(const void *, int) {}

template <class Lane> static void run(sim::warp_operation *operation, Lane (&lanes)[32]) {
    void *lane_arguments[32];
    for (int lane = 0; lane < 32; lane++) lane_arguments[lane] = &lanes[lane];
    operation(lane_arguments);
}

/* Pseudorandom small integers, which BF16 represents exactly. */
static int make_value(int matrix, int index) {
    return (int)((index + 1000U * matrix) * 2654435761U >> 25) - 64;
}

static int count_mma_errors() {
    using traits = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    /* A layout maps (lane, value) to a column-major index of A [m, k], B [n, k] or C [m, n]. */
    auto pair = [](auto layout, int matrix, int lane, int i) {
        auto bits = [&](int v) {
            return cute::bfloat16_t(make_value(matrix, layout(lane, v))).raw();
        };
        return bits(2 * i) | (uint32_t)bits(2 * i + 1) << 16;
    };
    uint32_t a[32][4];
    float c[32][4];
    sim::mma_args lanes[32];
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < 4; i++) {
            a[lane][i] = pair(traits::ALayout{}, 0, lane, i);
            c[lane][i] = (float)make_value(2, traits::CLayout{}(lane, i));
        }
        lanes[lane] = {c[lane], a[lane], {}};
        for (int i = 0; i < 2; i++) lanes[lane].b[i] = pair(traits::BLayout{}, 1, lane, i);
    }
    run(sim::mma, lanes);
    int error_count = 0;
    for (int i = 0; i < 32 * 4; i++) {
        int index = traits::CLayout{}(i / 4, i % 4), expected = make_value(2, index);
        for (int k = 0; k < 16; k++)
            expected += make_value(0, index % 16 + 16 * k) * make_value(1, index / 16 + 8 * k);
        error_count += c[i / 4][i % 4] != (float)expected;
    }
    return error_count;
}

/* Both layouts map (lane, bit) to a bit of the four matrices. */
template <class Instruction> static int count_load_errors(sim::warp_operation *operation) {
    using traits = cute::Copy_Traits<Instruction>;
    uint16_t rows[32][8];
    uint32_t out[32][4];
    sim::ldmatrix_args lanes[32];
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < 8; i++) rows[lane][i] = typename traits::SrcLayout{}(lane, 16 * i) / 16;
        lanes[lane] = {out[lane], rows[lane]};
    }
    run(operation, lanes);
    int error_count = 0;
    for (int i = 0; i < 32 * 8; i++) {
        int expected = typename traits::DstLayout{}(i / 8, 16 * (i % 8)) / 16;
        error_count += (uint16_t)(out[i / 8][i % 8 / 2] >> i % 2 * 16) != expected;
    }
    return error_count;
}

/* One warpgroup's product of two [64, 64] shared memory tiles. */
static int count_warpgroup_errors() {
    using namespace cute;
    alignas(1024) static bfloat16_t panels[2][64 * 64];
    auto layout = tile_to_shape(GMMA::Layout_K_SW128_Atom<bfloat16_t>{}, Shape<_64, _64>{});
    for (int matrix = 0; matrix < 2; matrix++) {
        auto panel = make_tensor(make_smem_ptr(panels[matrix]), layout);
        for (int i = 0; i < 64 * 64; i++) panel(i % 64, i / 64) = bfloat16_t(make_value(matrix, i));
    }
    int error_count = 0;
    for (int warp = 0; warp < 4; warp++) {
        float c[32][8][4] = {};
        sim::wgmma_args lanes[32];
        for (int lane = 0; lane < 32; lane++) {
            lanes[lane] = {c[lane], 8, (uint8_t *)(panels[0] + 64 * 16 * warp),
                           (uint8_t *)panels[1]};
        }
        run(sim::wgmma, lanes);
        for (int i = 0; i < 32 * 32; i++) {
            int index = GMMA::CLayout_64x64{}(32 * warp + i / 32, i % 32), expected = 0;
            for (int k = 0; k < 64; k++)
                expected += make_value(0, index % 64 + 64 * k) * make_value(1, index / 64 + 64 * k);
            error_count += c[i / 32][i % 32 / 4][i % 4] != (float)expected;
        }
    }
    return error_count;
}

int main() {
    int mma = count_mma_errors();
    int untransposed = count_load_errors<cute::SM75_U32x4_LDSM_N>(sim::ldmatrix_x4);
    int transposed = count_load_errors<cute::SM75_U16x8_LDSM_T>(sim::ldmatrix_x4_trans);
    int wgmma = count_warpgroup_errors();
    printf("values that differ from CuTe's layouts: mma %d, wgmma %d, ldmatrix %d, transposed %d\n",
           mma, wgmma, untransposed, transposed);
    return mma || wgmma || untransposed || transposed;
}
