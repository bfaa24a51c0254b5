/* table.c: the cpu_kernels table of the ISA being compiled. */
#include "kernels/cpu/simd/bytes.h"

#define X(name) .name = KERNEL(name),

const cpu_kernels KERNEL(kernels) = {
#ifdef __AVX512BF16__
    .bf16_input = INPUT_BF16,
#else
    .bf16_input = INPUT_F32,
#endif
    .byte_code_input = USES_INT16_DOTS ? INPUT_INT8_SPLIT : INPUT_INT8,
    .float_tile_rows = FLOAT_TILE_ROWS,
    CPU_KERNELS(X)};
