/* warp.h: warp-collective instructions, each taking one argument per lane. layouts_test.cu checks
 * their fragment layouts against CuTe's. */
#pragma once
#include "tests/cuda_sim/sim.h"

namespace sim {

extern sim_counts counts;
void check_shared_address(const void *at, int byte_count);

using warp_operation = void(void *const *lane_arguments);

struct shuffle_args {
    uint64_t value, result;
    int lane_mask;
};
struct ldmatrix_args {
    uint32_t *out;
    const void *row;
};
struct mma_args {
    float *c;
    const uint32_t *a;
    uint32_t b[2];
};
/* One warp's 16 rows of a wgmma, over the 64 columns of a shared memory tile. */
struct wgmma_args {
    float (*c)[4];
    int m_frags;
    const uint8_t *a, *b;
};
warp_operation sync_warp, shuffle_xor, ballot, ldmatrix_x4, ldmatrix_x4_trans, mma, wgmma;

} // namespace sim
