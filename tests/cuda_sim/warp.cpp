#include "tests/cuda_sim/warp.h"

#include "kernels/quantization/half.h"

namespace sim {

void sync_warp(void *const *) {}

void shuffle_xor(void *const *lane_arguments) {
    auto lanes = (shuffle_args *const *)lane_arguments;
    for (int lane = 0; lane < 32; lane++) {
        lanes[lane]->result = lanes[(lane ^ lanes[lane]->lane_mask) & 31]->value;
    }
}

void ballot(void *const *lane_arguments) {
    auto lanes = (shuffle_args *const *)lane_arguments;
    uint64_t votes = 0;
    for (int lane = 0; lane < 32; lane++) votes |= lanes[lane]->value << lane;
    for (int lane = 0; lane < 32; lane++) lanes[lane]->result = votes;
}

template <bool IS_TRANSPOSED> static void run_ldmatrix(ldmatrix_args *const *lanes) {
    for (int matrix = 0; matrix < 4; matrix++) {
        uint16_t values[8][8];
        uint32_t banks = 0; /* one bit per 4 banks */
        for (int row = 0; row < 8; row++) {
            const void *from = lanes[8 * matrix + row]->row;
            check_shared_address(from, sizeof values[row]);
            memcpy(values[row], from, sizeof values[row]);
            banks |= 1 << (uintptr_t)from / 16 % 8;
        }
        counts.bank_conflict_count += banks != 0xff;
        for (int lane = 0; lane < 32; lane++) {
            int g = lane / 4, q = 2 * (lane % 4);
            uint32_t low = IS_TRANSPOSED ? values[q][g] : values[g][q];
            uint32_t high = IS_TRANSPOSED ? values[q + 1][g] : values[g][q + 1];
            lanes[lane]->out[matrix] = low | high << 16;
        }
    }
}

void ldmatrix_x4(void *const *lane_arguments) {
    run_ldmatrix<false>((ldmatrix_args *const *)lane_arguments);
}

void ldmatrix_x4_trans(void *const *lane_arguments) {
    run_ldmatrix<true>((ldmatrix_args *const *)lane_arguments);
}

using float_x4 = float __attribute__((vector_size(16)));

static void unpack_a(const uint32_t *registers, int lane, float (&a)[16][16]) {
    int g = lane / 4, q = 2 * (lane % 4);
    for (int i = 0; i < 4; i++) {
        a[g + i % 2 * 8][q + i / 2 * 8] = bf16_to_float(registers[i]);
        a[g + i % 2 * 8][q + i / 2 * 8 + 1] = bf16_to_float(registers[i] >> 16);
    }
}

template <class GetAccumulator>
static void accumulate_product(const float (&a)[16][16], const float_x4 (&b)[16][2],
                               GetAccumulator get_accumulator) {
    for (int g = 0; g < 8; g++) {
        float_x4 sums[2][2] = {}; /* [rows g and g + 8][columns] */
        for (int k = 0; k < 16; k++) {
            for (int i = 0; i < 4; i++) sums[i / 2][i % 2] += a[g + i / 2 * 8][k] * b[k][i % 2];
        }
        for (int column = 0; column < 8; column++) {
            float *c = get_accumulator(4 * g + column / 2) + column % 2;
            c[0] += sums[0][column / 4][column % 4];
            c[2] += sums[1][column / 4][column % 4];
        }
    }
}

void mma(void *const *lane_arguments) {
    auto lanes = (mma_args *const *)lane_arguments;
    float a[16][16];
    float_x4 b[16][2];
    for (int lane = 0; lane < 32; lane++) {
        int g = lane / 4, q = 2 * (lane % 4);
        unpack_a(lanes[lane]->a, lane, a);
        for (int i = 0; i < 2; i++) {
            uint32_t pair = lanes[lane]->b[i];
            b[q + i * 8][g / 4][g % 4] = bf16_to_float(pair);
            b[q + i * 8 + 1][g / 4][g % 4] = bf16_to_float(pair >> 16);
        }
    }
    accumulate_product(a, b, [&](int lane) { return lanes[lane]->c; });
}

/* Calls visit(row, column, value). The swizzle is applied to the address, as in hardware, so a
 * misaligned tile gives wrong values. */
template <class Visit>
static void read_smem_tile(const uint8_t *first, int row_count, Visit visit) {
    for (int row = 0; row < row_count; row++) {
        for (int column = 0; column < 16; column += 8) {
            const uint8_t *from = first + 128 * row + 2 * column;
            auto address = (uintptr_t)from;
            from += (ptrdiff_t)((address ^ (address >> 7 & 7) << 4) - address);
            uint16_t values[8];
            check_shared_address(from, sizeof values);
            memcpy(values, from, sizeof values);
            for (int i = 0; i < 8; i++) visit(row, column + i, bf16_to_float(values[i]));
        }
    }
}

void wgmma(void *const *lane_arguments) {
    auto lanes = (wgmma_args *const *)lane_arguments;
    const wgmma_args &args = *lanes[0];
    float a[16][16];
    float_x4 b[16][2];
    for (int offset = 0; offset < 128; offset += 32) {
        read_smem_tile(args.a + offset, 16, [&](int m, int k, float x) { a[m][k] = x; });
        for (int m_frag = 0; m_frag < args.m_frags; m_frag++) {
            read_smem_tile(args.b + 1024 * m_frag + offset, 8,
                           [&](int n, int k, float x) { b[k][n / 4][n % 4] = x; });
            accumulate_product(a, b, [&](int lane) { return lanes[lane]->c[m_frag]; });
        }
    }
}

} // namespace sim
