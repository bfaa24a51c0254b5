/* attention.c: integer attention of a group of queries over one tile of keys. kv.h defines the
 * layout. */

#include "kernels/cpu/simd/bytes.h"

/* the quantized value of a tile's largest softmax weight */
constexpr int MAX_QUANTIZED_WEIGHT = 5792;
static_assert(1LL * TILE_KEYS * KV_MAX_VALUE * MAX_QUANTIZED_WEIGHT <= INT32_MAX,
              "a tile's sums fit 32 bits");
constexpr float ROW_SUM_UNIT = 0x1p-23f; /* fixed-point unit of the softmax denominator */

constexpr int MAX_TILE_SLOTS = MAX_SUBTILES * SUBTILE_SLOTS;
constexpr int LINE_VECTORS = 16 / LANES;
constexpr int GROUP_QUERIES = 6;
constexpr int GROUP_COLUMNS = LINE_VECTORS == 1 ? 4 : 1;
constexpr int MAX_STREAMING_QUERIES = 8;
constexpr int STREAMING_GROUP_QUERIES = 4; /* queries per register tile in multiply_streaming */
constexpr int SEGMENT_ELEMENTS = 256;
constexpr int KV_PREFETCH_BYTES = 1024; /* at most the size of the smallest subtile */

/* The QK GEMM (is_scores) or the PV GEMM. A subtile is a series of segments, each 16 inputs deep
 * and 16 outputs wide. In QK, a subtile's segments accumulate into the same 16 outputs; in PV, each
 * segment accumulates into its own 16. */
typedef struct {
    const uint8_t *const *subtiles; /* subtile_count entries, then the prefetch targets */
    int32_t subtile_count, segment_count, query_count;
    bool is_scores;
    const int16_t *x;
    int32_t *out;
    ptrdiff_t x_stride, out_stride;
} gemm_params;

typedef ints query_accumulators[GROUP_COLUMNS * LINE_VECTORS];

INLINE ints load_elements(int element_bytes, const uint8_t *segment, int line, int vector) {
    const uint8_t *from = segment + (32 * line + 2 * LANES * vector) * element_bytes;
    return pin_to_register(element_bytes == 1 ? load_int8_pairs(from) : load_ints(from));
}

/* Accumulates one line of each segment in `from` times each query's pair of inputs. */
INLINE void accumulate_line(int element_bytes, int query_count, int vector_count,
                            const uint8_t *const *from, int line, const int16_t *x,
                            ptrdiff_t x_stride, query_accumulators *sums) {
    ints elements[GROUP_COLUMNS * LINE_VECTORS];
    UNROLLED for (int v = 0; v < vector_count; v++) {
        elements[v] = load_elements(element_bytes, from[v / LINE_VECTORS], line, v % LINE_VECTORS);
    }
    UNROLLED for (int q = 0; q < query_count; q++) {
        ints pair = broadcast(x + q * x_stride);
        UNROLLED for (int v = 0; v < vector_count; v++) {
            sums[q][v] = dot_int16(sums[q][v], elements[v], pair);
        }
    }
}

/* Accumulates one segment into the outputs of query_count queries; is_first starts them from
 * zero. */
INLINE void accumulate_segment(int element_bytes, int query_count, const gemm_params *p,
                               const uint8_t *segment, const int16_t *x, bool is_first,
                               int32_t *out) {
    query_accumulators sums[STREAMING_GROUP_QUERIES];
    UNROLLED for (int q = 0; q < query_count; q++) {
        UNROLLED for (int v = 0; v < LINE_VECTORS; v++) {
            sums[q][v] = is_first ? (ints){} : load_ints(out + q * p->out_stride + v * LANES);
        }
    }
    UNROLLED for (int line = 0; line < 8; line++) {
        accumulate_line(element_bytes, query_count, LINE_VECTORS, &segment, line, x + 2 * line,
                        p->x_stride, sums);
    }
    UNROLLED for (int q = 0; q < query_count; q++) {
        UNROLLED for (int v = 0; v < LINE_VECTORS; v++)
            store(out + q * p->out_stride + v * LANES, (floats)sums[q][v]);
    }
}

INLINE void multiply_segment(int element_bytes, bool is_scores, const gemm_params *p,
                             int32_t subtile, int32_t i) {
    const uint8_t *from = p->subtiles[subtile] + i * SEGMENT_ELEMENTS * element_bytes;
    int32_t input = 16 * (is_scores ? i : subtile), output = 16 * (is_scores ? subtile : i);
    for (int32_t q = 0; q < p->query_count; q += STREAMING_GROUP_QUERIES) {
        const int16_t *x = p->x + q * p->x_stride + input;
        int32_t *out = p->out + q * p->out_stride + output;
        switch (p->query_count - q) {
        case 1: accumulate_segment(element_bytes, 1, p, from, x, !input, out); break;
        case 2: accumulate_segment(element_bytes, 2, p, from, x, !input, out); break;
        case 3: accumulate_segment(element_bytes, 3, p, from, x, !input, out); break;
        default:
            accumulate_segment(element_bytes, STREAMING_GROUP_QUERIES, p, from, x, !input, out);
            break;
        }
    }
}

/* The memory-bound path, for few queries. It reads sequentially as two streams, the first and
 * second halves of the subtiles. On Zen 3, one stream or four were 10% slower. */
INLINE void multiply_streaming(int element_bytes, bool is_scores, gemm_params p) {
    int segment_bytes = SEGMENT_ELEMENTS * element_bytes,
        prefetch_segments = KV_PREFETCH_BYTES / segment_bytes;
    int32_t half = CEIL_DIV(p.subtile_count, 2);
    for (int32_t first = 0; first < half; first++) {
        for (int32_t i = 0; i < p.segment_count; i++) {
            for (int32_t subtile = first; subtile < p.subtile_count; subtile += half) {
                const uint8_t *prefetch_address =
                    p.subtiles[subtile] + (i + prefetch_segments) * segment_bytes;
                if (i + prefetch_segments == p.segment_count)
                    prefetch_l1(prefetch_address); /* its scales */
                if (i + prefetch_segments >= p.segment_count) {
                    int32_t next =
                        first + 1 < half ? subtile + 1 : p.subtile_count + subtile - first;
                    prefetch_address = p.subtiles[next] +
                                       (i + prefetch_segments - p.segment_count) * segment_bytes;
                }
                UNROLLED for (int offset = 0; offset < segment_bytes; offset += 64)
                    prefetch_l1(prefetch_address + offset);
                multiply_segment(element_bytes, is_scores, &p, subtile, i);
            }
        }
    }
}

/* The compute-bound path, for many queries: a group of queries keeps GROUP_COLUMNS * 16 outputs per
 * query in registers. */
INLINE void multiply_group(int element_bytes, int query_count, const gemm_params *p,
                           int32_t first_query, int32_t first_column) {
    query_accumulators sums[GROUP_QUERIES];
    int vector_count = GROUP_COLUMNS * LINE_VECTORS,
        segment_bytes = SEGMENT_ELEMENTS * element_bytes;
    UNROLLED for (int q = 0; q < query_count; q++) {
        UNROLLED for (int v = 0; v < vector_count; v++) sums[q][v] = make_zero_vector();
    }
    ptrdiff_t x_stride = p->x_stride;
    const int16_t *x = p->x + first_query * x_stride;
    int32_t depth = p->is_scores ? p->segment_count : p->subtile_count;
    /* The query groups prefetch the next subtiles round-robin, to spread the memory traffic
     * evenly. */
    int32_t next_prefetch_step = first_query / GROUP_QUERIES,
            group_count = CEIL_DIV(p->query_count, GROUP_QUERIES);
    for (int32_t i = 0; i < depth; i++) {
        const uint8_t *from[GROUP_COLUMNS];
        UNROLLED for (int c = 0; c < GROUP_COLUMNS; c++) {
            from[c] = p->is_scores ? p->subtiles[first_column + c] + i * segment_bytes
                                   : p->subtiles[i] + (first_column + c) * segment_bytes;
        }
        if (i == next_prefetch_step) {
            next_prefetch_step += group_count;
            int32_t index = first_column * depth + i * GROUP_COLUMNS;
            const uint8_t *prefetch_address =
                p->subtiles[p->subtile_count + index / p->segment_count] +
                index % p->segment_count * segment_bytes;
            for (int offset = 0; offset <= GROUP_COLUMNS * segment_bytes; offset += 64)
                prefetch_l2(prefetch_address + offset);
        }
        _Pragma("GCC unroll 1") for (int line = 0; line < 8; line++, x += 2) {
            accumulate_line(element_bytes, query_count, vector_count, from, line, x, x_stride,
                            sums);
        }
    }
    int32_t *out = p->out + first_query * p->out_stride + first_column * 16;
    UNROLLED for (int q = 0; q < query_count; q++, out += p->out_stride) {
        UNROLLED for (int v = 0; v < vector_count; v++) store(out + v * LANES, (floats)sums[q][v]);
    }
}

INLINE void dispatch_gemm(int element_bytes, const gemm_params *p) {
    if (p->query_count <= MAX_STREAMING_QUERIES) {
        if (p->is_scores) multiply_streaming(element_bytes, true, *p);
        if (!p->is_scores) multiply_streaming(element_bytes, false, *p);
        return;
    }
    int32_t column_count = p->is_scores ? p->subtile_count : p->segment_count;
    for (int32_t column = 0; column < column_count; column += GROUP_COLUMNS) {
        for (int32_t first = 0; first < p->query_count; first += GROUP_QUERIES) {
            switch (p->query_count - first) {
            case 1: multiply_group(element_bytes, 1, p, first, column); break;
            case 2: multiply_group(element_bytes, 2, p, first, column); break;
            case 3: multiply_group(element_bytes, 3, p, first, column); break;
            case 4: multiply_group(element_bytes, 4, p, first, column); break;
            case 5: multiply_group(element_bytes, 5, p, first, column); break;
            default: multiply_group(element_bytes, GROUP_QUERIES, p, first, column); break;
            }
        }
    }
}

static void run_gemm(const cpu_kv *kv, const gemm_params *p) {
    if (kv->is_8bit) {
        dispatch_gemm(1, p);
    } else {
        dispatch_gemm(2, p);
    }
}

typedef struct {
    float keys[MAX_TILE_SLOTS], values[MAX_TILE_SLOTS];
} tile_scales;

INLINE ints get_lane_mask(const uint16_t *visible, int32_t slot) {
    static const int32_t bits[16] = {1,   2,   4,    8,    16,   32,   64,    128,
                                     256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    return (load_ints(bits + slot % SUBTILE_SLOTS) & visible[slot / SUBTILE_SLOTS]) != 0;
}

/* Converts QK products to quantized softmax weights. The result is independent of a key's slot,
 * because the only cross-lane reductions are maxima and integer sums. Each pass covers every query,
 * so that one query's reduction overlaps the next query's arithmetic. */
INLINE void compute_softmax(bool is_masked, const cpu_key_tile *tile, const tile_scales *scales,
                            float (*scores)[MAX_TILE_SLOTS], int16_t (*weights)[MAX_TILE_SLOTS],
                            cpu_softmax_stats *partial_stats) {
    int32_t slot_count = is_masked ? tile->subtile_count * SUBTILE_SLOTS : TILE_KEYS;
    for (int32_t q = 0; q < tile->query_count; q++) {
        floats row_max = splat(-INFINITY), query_scale = splat(tile->query_scales[q]);
        for (int32_t i = 0; i < slot_count; i += LANES) {
            floats score =
                to_floats(load_ints(scores[q] + i)) * load(scales->keys + i) * query_scale;
            if (is_masked)
                score = select_floats(get_lane_mask(tile->visible[q], i), score, splat(-INFINITY));
            store(scores[q] + i, score);
            row_max = max_floats(row_max, score);
        }
        partial_stats[q].exponent = ceilf(reduce_max(row_max));
    }
    for (int32_t q = 0; q < tile->query_count; q++) {
        ints row_sum = {}, max_bits = {};
        floats exponent = splat(partial_stats[q].exponent);
        for (int32_t i = 0; i < slot_count; i += LANES) {
            floats probability = exp2_floats(load(scores[q] + i) - exponent);
            floats weight = probability * load(scales->values + i);
            if (is_masked) {
                ints is_visible = get_lane_mask(tile->visible[q], i);
                probability = (floats)((ints)probability & is_visible);
                weight = (floats)((ints)weight & is_visible);
            }
            store(scores[q] + i, weight);
            row_sum =
                (ints)((words)row_sum + (words)round_to_ints(probability * (1 / ROW_SUM_UNIT)));
            max_bits = max_ints(max_bits, get_abs_bits(weight));
        }
        partial_stats[q].row_sum = (float)reduce_sum_ints(row_sum) * ROW_SUM_UNIT;
        partial_stats[q].scale = reduce_abs_max(max_bits);
    }
    for (int32_t q = 0; q < tile->query_count; q++) {
        partial_stats[q].scale = quantize_to_int16(scores[q], slot_count, partial_stats[q].scale,
                                                   MAX_QUANTIZED_WEIGHT, weights[q]);
    }
}

void KERNEL(compute_attention_tile)(const cpu_key_tile *tile, cpu_softmax_stats *partial_stats,
                                    int32_t *partial_outputs) {
    alignas(64) float scores[MAX_TILE_QUERIES][MAX_TILE_SLOTS];
    alignas(64) int16_t weights[MAX_TILE_QUERIES][MAX_TILE_SLOTS];
    alignas(64) tile_scales scales;
    const cpu_kv *kv = tile->kv;
    int32_t head_dim = kv->head_dim, subtile_count = tile->subtile_count,
            segment_count = head_dim / 16;

    /* Subtiles in read order: keys, values, the next tile's keys. Padding follows, because entries
     * past the last are prefetched, and multiplied into unused scores. */
    const uint8_t *subtiles[3 * MAX_SUBTILES + 4], **values = subtiles + subtile_count;
    for (int32_t i = 0; i < subtile_count; i++) {
        subtiles[i] = tile->subtiles[i];
        values[i] = subtiles[i] + cpu_kv_get_values_offset(kv);
        prefetch_l1(cpu_kv_get_scales(kv, values[i]));
    }
    for (int32_t i = 0; i < subtile_count + 4; i++) {
        values[subtile_count + i] =
            i < tile->next_subtile_count ? tile->next_subtiles[i] : values[0];
    }

    run_gemm(kv, &(gemm_params){subtiles, subtile_count, segment_count, tile->query_count, true,
                                tile->queries, (int32_t *)scores, head_dim, MAX_TILE_SLOTS});
    for (int32_t i = 0; i < subtile_count; i++) {
        for (int slot = 0; slot < SUBTILE_SLOTS; slot += LANES) {
            store(scales.keys + i * SUBTILE_SLOTS + slot,
                  load(cpu_kv_get_scales(kv, subtiles[i]) + slot));
            store(scales.values + i * SUBTILE_SLOTS + slot,
                  load(cpu_kv_get_scales(kv, values[i]) + slot));
        }
    }
    if (tile->is_masked) {
        compute_softmax(true, tile, &scales, scores, weights, partial_stats);
    } else {
        compute_softmax(false, tile, &scales, scores, weights, partial_stats);
    }
    run_gemm(kv, &(gemm_params){values, subtile_count, segment_count, tile->query_count, false,
                                *weights, partial_outputs, MAX_TILE_SLOTS, head_dim});
}

/* 2^exponent, for an integer exponent <= 0; 0 at -80 and below. */
INLINE float exp2_integer(float exponent) {
    return exponent > -80 ? float_from_bits((uint32_t)(127 + (int32_t)exponent) << 23) : 0;
}

void KERNEL(merge_attention_states)(const cpu_softmax_stats *partial_stats,
                                    const int32_t *partial_outputs, int32_t query_count,
                                    int32_t head_dim, cpu_softmax_stats *merged_stats,
                                    float *sums) {
    for (int32_t q = 0; q < query_count; q++, partial_outputs += head_dim, sums += head_dim) {
        cpu_softmax_stats partial = partial_stats[q], *merged = &merged_stats[q];
        if (partial.exponent == -INFINITY && partial.scale == 0) continue;
        float exponent = MAX(merged->exponent, partial.exponent);
        float merged_factor = exp2_integer(merged->exponent - exponent),
              partial_factor = exp2_integer(partial.exponent - exponent);
        merged->exponent = exponent;
        merged->row_sum = merged->row_sum * merged_factor + partial.row_sum * partial_factor;
        floats scale = splat(partial.scale * partial_factor);
        for (int32_t i = 0; i < head_dim; i += LANES) {
            store(sums + i, multiply_add(to_floats(load_ints(partial_outputs + i)), scale,
                                         load(sums + i) * merged_factor));
        }
    }
}
