/* multiply_floats.c: the GEMM microkernel for floating-point weights. The panel is divided along K
 * into slabs. A tile of rows keeps its accumulators in registers while it reads a slab, and
 * subsequent tiles find that slab in L1. */
#include "kernels/cpu/simd/bytes.h"

constexpr int K_SLAB_BYTES = LANES == 8 ? 8192 : 16384;

constexpr int FP8_TO_F16_RATIO = 256;

typedef struct {
    const uint8_t *weights, *scales, *x;
    size_t stream_bytes;
    int32_t block_count;
    bool is_first;
    float *out;
    /* Each pass over a slab prefetches an equal fraction of the next, to keep the memory bus
     * busy. */
    size_t prefetch_offset, prefetch_step; /* byte offsets within each stream */
} slab_pass;

INLINE int get_step_cols(weight_type type) {
    return type == WEIGHT_F32 ? 1 : type == WEIGHT_FP8 ? 4 : 2;
}

INLINE bool uses_bf16_dot([[maybe_unused]] weight_type type) {
#ifdef __AVX512BF16__
    return type == WEIGHT_BF16;
#else
    return false;
#endif
}

INLINE int get_input_bytes(weight_type type) {
    return uses_bf16_dot(type) ? 2 : 4;
}

INLINE int get_tile_vectors(int row_count) {
    /* Each output vector needs row_count accumulator registers and one for its weights. */
    int max_vectors = (REGISTER_COUNT - 2) / (row_count + 1);
    return MIN(PANEL_ROWS / LANES, max_vectors >= 8 ? 8 : max_vectors >= 4 ? 4 : 2);
}

/* Rows [row, row + LANES) of one column of a step. */
INLINE floats load_weights(weight_type type, const uint8_t *step, int row, int col) {
    if (type == WEIGHT_F16) return load_f16(step + 2 * (col * PANEL_ROWS + row));
    if (type == WEIGHT_FP8) { /* As float16, the shifted bits are the value / FP8_TO_F16_RATIO. */
        return convert_f16(load_int8_as_int16(step + col * PANEL_ROWS + row) * 128 & ~0x4000);
    }
    words column_pair = (words)load_ints(step + 4 * row);
    if (type == WEIGHT_F32 || uses_bf16_dot(type)) return (floats)column_pair;
    /* A memory operand: AVX2 has no free register. */
    static const volatile uint32_t high_half = 0xffff0000;
    return (floats)(col ? column_pair & high_half : column_pair << 16);
}

INLINE floats accumulate_product([[maybe_unused]] weight_type type, floats sum, floats weights,
                                 floats x) {
#ifdef __AVX512BF16__
    if (uses_bf16_dot(type)) return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)x);
#endif
#if IS_AVX2 /* Without the asm, GCC reorders the FMAs and spills accumulators, which costs 25%. */
    __asm__ volatile("vfmadd231ps %1, %2, %0" : "+x"(sum) : "x"(weights), "x"(x));
    return sum;
#else
    return multiply_add(weights, x, sum);
#endif
}

INLINE void accumulate_step(weight_type type, int row_count, int first_lane, const uint8_t *step,
                            const uint8_t *x, floats (*sums)[PANEL_ROWS / LANES]) {
    int vector_count = get_tile_vectors(row_count),
        column_count = uses_bf16_dot(type) ? 1 : get_step_cols(type);
    UNROLLED for (int col = 0; col < column_count; col++, x += 4) {
        floats weights[PANEL_ROWS / LANES];
        UNROLLED for (int v = 0; v < vector_count; v++) {
            weights[v] = (floats)pin_to_register(
                (ints)load_weights(type, step, first_lane + v * LANES, col));
        }
        UNROLLED for (int row = 0; row < row_count; row++) {
            floats input = (floats)broadcast(x + row * BLOCK_COLS * get_input_bytes(type));
            UNROLLED for (int v = 0; v < vector_count; v++) {
                sums[row][v] = accumulate_product(type, sums[row][v], weights[v], input);
            }
        }
        __asm__("" : "+r"(step)); /* Forces a reload: no register is free to hold a column pair. */
    }
}

INLINE void multiply_tile(weight_type type, int row_count, int first_lane, slab_pass *pass) {
    int vector_count = get_tile_vectors(row_count),
        block_bytes = BLOCK_COLS * get_input_bytes(type);
    int slice_steps = FLOAT_SLICE_COLS / get_step_cols(type);
    const uint8_t *slice = pass->weights, *x = pass->x,
                  *prefetch_base = slice + pass->prefetch_offset;
    size_t prefetch_step = pass->prefetch_step, stream_bytes = pass->stream_bytes;
    float *out = pass->out + first_lane;
    floats sums[FLOAT_TILE_ROWS][PANEL_ROWS / LANES];
    UNROLLED for (int row = 0; row < row_count; row++) {
        UNROLLED for (int v = 0; v < vector_count; v++) {
            bool starts_at_zero = pass->is_first || type == WEIGHT_FP8;
            sums[row][v] = starts_at_zero ? splat(0) : load(out + row * PANEL_ROWS + v * LANES);
        }
    }
    for (int32_t block = pass->block_count; block > 0;
         block--, x += (row_count - 1) * block_bytes) {
        for (size_t stream = 0; stream < FLOAT_STREAM_COUNT * stream_bytes;
             stream += stream_bytes) {
            const uint8_t *step = slice + stream, *prefetch_address = prefetch_base + stream;
            UNROLLED for (int i = 0; i < slice_steps; i++, step += LINE_BYTES) {
                prefetch_l1(prefetch_address);
                prefetch_l1(prefetch_address + prefetch_step);
                prefetch_address += 2 * prefetch_step;
                accumulate_step(type, row_count, first_lane, step, x, sums);
                x += get_step_cols(type) * get_input_bytes(type);
            }
        }
        slice += slice_steps * LINE_BYTES;
        prefetch_base += slice_steps * 2 * prefetch_step;
    }
    UNROLLED for (int row = 0; row < row_count; row++) {
        UNROLLED for (int v = 0; v < vector_count; v++) {
            float *to = out + row * PANEL_ROWS + v * LANES;
            if (type == WEIGHT_FP8) { /* An FP8 slab has one scale per output. */
                floats scale = load(pass->scales + 4 * (first_lane + v * LANES));
                sums[row][v] = multiply_add(sums[row][v], scale * FP8_TO_F16_RATIO,
                                            pass->is_first ? splat(0) : load(to));
            }
            store(to, sums[row][v]);
        }
    }
    pass->prefetch_offset = (size_t)(prefetch_base - pass->weights);
}

INLINE void multiply_rows(weight_type type, int row_count, slab_pass *pass) {
#define CASE(n)                                                                                    \
    case n:                                                                                        \
        for (int lane = 0; n <= FLOAT_TILE_ROWS && lane < PANEL_ROWS;                              \
             lane += get_tile_vectors(n) * LANES) {                                                \
            multiply_tile(type, n, lane, pass);                                                    \
        }                                                                                          \
        break
    switch (row_count) {
        CASE(1);
        CASE(2);
        CASE(3);
        CASE(4);
        CASE(5);
        CASE(6);
        CASE(7);
        CASE(8);
        CASE(9);
        CASE(10);
        CASE(11);
        CASE(12);
    default: unreachable();
    }
#undef CASE
}

INLINE void multiply_panel(weight_type type, const cpu_matrix *m, int32_t panel, cpu_tiles x,
                           float *out) {
    int32_t block_count = m->block_count,
            block_bytes = BLOCK_COLS / get_step_cols(type) * LINE_BYTES;
    int32_t pass_count =
        CEIL_DIV(x.row_count, x.tile_rows) * (PANEL_ROWS / LANES) / get_tile_vectors(x.tile_rows);
    int32_t slab_blocks = pass_count == 1 ? block_count : K_SLAB_BYTES / block_bytes;
    if (type == WEIGHT_FP8) slab_blocks = FP8_BLOCKS_PER_HEADER;
    slab_pass pass = {.stream_bytes = m->stream_bytes,
                      .prefetch_step = (size_t)CEIL_DIV(LINE_BYTES / 2, pass_count)};
    for (int32_t first = 0; first < block_count; first += slab_blocks) {
        pass.scales =
            cpu_matrix_get_headers(m, panel) + first / FP8_BLOCKS_PER_HEADER * m->header_bytes;
        pass.weights = cpu_matrix_get_block(m, panel, first);
        pass.prefetch_offset =
            PREFETCH_DISTANCE_BYTES + (pass_count == 1 ? 0 : K_SLAB_BYTES / FLOAT_STREAM_COUNT);
        for (size_t i = 0; i < m->header_bytes; i += 64)
            prefetch_l1(pass.scales + PREFETCH_DISTANCE_BYTES + i);
        pass.block_count = MIN(slab_blocks, block_count - first);
        pass.is_first = first == 0;
        for (int32_t row = 0; row < x.row_count; row += x.tile_rows) {
            int32_t row_count = MIN(x.tile_rows, x.row_count - row);
            pass.x = x.data +
                     (row * block_count + first * row_count) * BLOCK_COLS * get_input_bytes(type);
            pass.out = out + row * PANEL_ROWS;
            multiply_rows(type, row_count, &pass);
        }
    }
}

void KERNEL(multiply_floats)(const cpu_matrix *m, int32_t panel, cpu_tiles x, float *out) {
    switch (m->type) {
    case WEIGHT_BF16: multiply_panel(WEIGHT_BF16, m, panel, x, out); break;
    case WEIGHT_F16: multiply_panel(WEIGHT_F16, m, panel, x, out); break;
    case WEIGHT_FP8: multiply_panel(WEIGHT_FP8, m, panel, x, out); break;
    default: multiply_panel(WEIGHT_F32, m, panel, x, out); break;
    }
}
