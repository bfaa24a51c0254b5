/* gemm.cu: tensor core GEMM with fused weight dequantization, designed for the memory-bound case of
 * small M.
 *
 * A block reads one N tile's weights through a multistage cp.async pipeline. If there are too few
 * tiles to fill the device, it uses split-K, and the splits then divide the rows among themselves
 * for the reduction and the epilogue.
 *
 * Batch invariance: the split count depends on the matrix and the device but not on M, and each
 * token row accumulates in its own column of every MMA. A row's result is therefore bit-identical
 * alone, in a batch or in a draft tree. */
#include "kernels/cuda/gemm/mainloop.cuh"
#include "kernels/cuda/gemm/split_k.cuh"

constexpr int MIN_STAGES = 3, MAX_STAGES = 6;

struct gemm_args {
    gemm_params gemm;
    int first_row; /* of this launch */
    int stage_count, stage_bytes;
};

/* Shared memory holds this, then the pipeline stages, which are reused for the accumulators. */
struct alignas(SMEM_TILE_ALIGNMENT) gemm_shared {
    row_metadata metadata[BLOCK_M];
};

/* cp.async.wait_group requires an immediate operand. */
template <int PENDING = MAX_STAGES - 2> DEVICE void cp_async_wait_dynamic(int pending_count) {
    if (PENDING == 0 || pending_count >= PENDING) return cp_async_wait_group<PENDING>();
    if constexpr (PENDING > 0) cp_async_wait_dynamic<PENDING - 1>(pending_count);
}

/* A block's K range, and each thread's source addresses. */
struct mainloop_state {
    weight_iterator w;
    input_iterator x;
    int k_begin, row_count;
    uint8_t *stages;
};

/* On entry, copies into stage_count - 1 stages are in flight. On return, s.stages holds the
 * accumulators. ALLOW_WGMMA: the stages have wgmma's alignment, which holds only if all matrices
 * are BF16. */
template <int M_FRAGS, int FORMAT, bool ALLOW_WGMMA>
DEVICE void run_mainloop(const gemm_args &args, const mainloop_state &s, const cuda_matrix &m) {
    warp_accumulator<M_FRAGS> accumulator = {};
    constexpr int QUANT_TILE_BYTES =
        cuda_is_quantized(FORMAT) ? cuda_get_quant_format(FORMAT).quant_tile_bytes : 0;
    constexpr int BLOCK_K = get_block_k(QUANT_TILE_BYTES, M_FRAGS);
    const uint32_t codebook[4] = {m.codebook[0], m.codebook[1], m.codebook[2], m.codebook[3]};
    bool uses_wgmma = ALLOW_WGMMA && has_wgmma();
    int prefetch_depth = args.stage_count - 1,
        input_offset = get_stage_weight_bytes(QUANT_TILE_BYTES, M_FRAGS);
    int read_offset = 0, write_offset = prefetch_depth * args.stage_bytes;
#pragma unroll 1
    for (int k = s.k_begin; k < s.w.k_end; k += BLOCK_K) {
        const uint8_t *read_stage = s.stages + read_offset;
        cp_async_wait_dynamic(prefetch_depth - 1);
        if (uses_wgmma) fence_proxy_async();
        __syncthreads(); /* read_stage is ready, and no warp still reads the previous one. */
        if (uses_wgmma) wgmma_unquantized(accumulator[0], read_stage, read_stage + input_offset);
        if (int prefetch_k = k + prefetch_depth * BLOCK_K; prefetch_k < s.w.k_end) {
            copy_weights_async<M_FRAGS>(s.w, QUANT_TILE_BYTES, prefetch_k, s.stages + write_offset);
            copy_input_async<M_FRAGS>(s.x, s.w.k_end, QUANT_TILE_BYTES, prefetch_k,
                                      s.stages + write_offset + input_offset);
        } else {
            /* All loads are issued, so the dependent kernel can use the memory bandwidth.
             * Attention's KV prefetch requires this call to come after pdl_wait. */
            pdl_launch_dependents();
        }
        cp_async_commit_group();
        if (uses_wgmma) {
            wgmma_wait(accumulator[0]);
        } else {
            mma_stage<M_FRAGS, FORMAT>(accumulator, read_stage, read_stage + input_offset, codebook,
                                       s.row_count);
        }
        write_offset = read_offset;
        read_offset =
            read_offset == prefetch_depth * args.stage_bytes ? 0 : read_offset + args.stage_bytes;
    }
    __syncthreads();
    store_accumulator<M_FRAGS, QUANT_TILE_BYTES != 0>(accumulator, (float *)s.stages);
}

/* Runs the pipeline prologue and the mainloop, leaving the block's accumulators in shared memory.
 * Returns whether they are two warp K slices that must still be added. */
template <int M_FRAGS, bool RUNTIME_FORMAT>
DEVICE bool accumulate_tile(const gemm_args &args, int first_row, int end_row, int expert,
                            gemm_shared *shared) {
    const gemm_params &p = args.gemm;
    int n_tile = (int)blockIdx.z, split = (int)blockIdx.x,
        k_unit_count = ceil_div(p.column_count, SPLIT_K_ALIGNMENT);
    mainloop_state s = {make_weight_iterator<RUNTIME_FORMAT>(p, n_tile, expert),
                        {},
                        k_unit_count * split / (int)gridDim.x * SPLIT_K_ALIGNMENT,
                        end_row - first_row,
                        (uint8_t *)(shared + 1)};
    s.w.k_end =
        min(k_unit_count * (split + 1) / (int)gridDim.x * SPLIT_K_ALIGNMENT, p.column_count);
    int quant_tile_bytes = s.w.quant_tile_bytes, block_k = get_block_k(quant_tile_bytes, M_FRAGS);

    /* Prefetch weights before pdl_wait, while the preceding kernel is still running. */
#pragma unroll 1
    for (int i = 0; i < args.stage_count - 1 && s.k_begin + i * block_k < s.w.k_end; i++) {
        copy_weights_async<M_FRAGS>(s.w, quant_tile_bytes, s.k_begin + i * block_k,
                                    s.stages + i * args.stage_bytes);
    }
    /* Reading the batch's outputs before the wait would leave stale data in L1. */
    if (p.gathers_output_rows) pdl_wait();
    s.x = make_input_iterator(p, first_row, end_row);
    uint8_t *input_tiles = s.stages + get_stage_weight_bytes(quant_tile_bytes, M_FRAGS);
    pdl_wait();
#pragma unroll 1
    for (int i = 0; i < args.stage_count - 1; i++, input_tiles += args.stage_bytes) {
        int k = s.k_begin + i * block_k;
        if (k < s.w.k_end)
            copy_input_async<M_FRAGS>(s.x, s.w.k_end, quant_tile_bytes, k, input_tiles);
        cp_async_commit_group();
    }
    if (p.epilogue != EPILOGUE_UNFUSED && first_row + warp_index() * 8 < end_row) {
        int row = thread_index() / 4;
        row_metadata metadata = load_row_metadata(p, min(first_row + row, end_row - 1));
        if (thread_index() % 4 == 0) shared->metadata[row] = metadata;
    }

    const cuda_matrix &m =
        p.matrices[RUNTIME_FORMAT ? get_n_subtile(p, n_tile, 0).matrix_index : 0];
    if constexpr (RUNTIME_FORMAT) {
        switch (m.format) {
#define CASE_OF(name, ...)                                                                         \
    case name: run_mainloop<M_FRAGS, name, false>(args, s, m); break;
            CASE_OF(CUDA_F16, )
            CUDA_QUANT_FORMATS(CASE_OF)
#undef CASE_OF
        default: run_mainloop<M_FRAGS, CUDA_BF16, false>(args, s, m);
        }
    } else {
        run_mainloop<M_FRAGS, CUDA_BF16, true>(args, s, m);
    }
    __syncthreads();
    return quant_tile_bytes != 0;
}

/* The grid is (K split, M tile, N tile). An N tile's splits are dispatched together, and its M
 * tiles reuse each other's weights from L2.
 *
 * Registers allow 2 blocks per SM, except for M_FRAGS == 8 with RUNTIME_FORMAT. */
template <int M_FRAGS, bool RUNTIME_FORMAT>
KERNEL __launch_bounds__(GEMM_THREADS, (M_FRAGS == 8) && RUNTIME_FORMAT ? 1 : 2)
    gemm_kernel(ARGS(gemm_args) args) {
    constexpr int ROWS = M_FRAGS == 8 ? 2 : 1; /* per warp per epilogue iteration */
    const gemm_params &p = args.gemm;
    int first_row = args.first_row + (int)blockIdx.y * 8 * M_FRAGS;
    int end_row = first_row + 8 * M_FRAGS, expert = 0;
    if (p.experts.groups) {
        pdl_wait(); /* The preceding kernel selects the expert, so weights cannot be prefetched. */
        cuda_expert_group group = p.experts.groups[blockIdx.y];
        expert = group.expert;
        first_row = group.first;
        end_row = group.first + group.count;
    } else {
        end_row = min(end_row, load_range_end(p.rows));
    }
    if (first_row >= end_row) return pdl_wait();
    auto *shared = (gemm_shared *)get_shared_memory();
    epilogue_fragment<ROWS> y;
    init_fragment_columns(p, (int)blockIdx.z, y);
    bool has_two_slices =
        accumulate_tile<M_FRAGS, RUNTIME_FORMAT>(args, first_row, end_row, expert, shared);

    int row_count = end_row - first_row, split_count = (int)gridDim.x;
    split_k_buffers buffers = {(const float *)(shared + 1), has_two_slices ? 8 * M_FRAGS : 0,
                               p.split_k_partials + (blockIdx.z * gridDim.y + blockIdx.y) *
                                                        split_count * 8 * M_FRAGS * BLOCK_N};
    if (split_count > 1) store_partials<M_FRAGS>(buffers, row_count);
    int row = (warp_index() * split_count + (int)blockIdx.x) * ROWS;
    if (row < row_count) load_column_params(p, y);
#pragma unroll 1
    for (; row < row_count; row += 8 * split_count * ROWS) {
        y.metadata = shared->metadata + row;
        y.first_row = first_row + row;
        y.row_count = row_count - row;
        load_residuals(p, y);
        if (split_count > 1) {
            reduce_partials(buffers, row, y);
        } else {
            FOR_EACH_ROW(i, y) y.values[i] = load_block_accumulator(buffers, row + i);
        }
        apply_epilogue(p, y);
    }
}

/* The maximum stage count at which two blocks fit in an SM's shared memory. */
static int count_stages_for_two_blocks(const cuda_stream *stream, int stage_bytes) {
    int available_bytes = stream->sm_shared_bytes / 2 - stream->reserved_shared_bytes;
    return (available_bytes - (int)sizeof(gemm_shared)) / stage_bytes;
}

/* The split-K factor. It targets one block per SM, or two if the weights need dequantization and
 * two fit. The split count fixes the summation order, so in the target pass it must not depend on
 * the row count or on the workspace, whose size varies with the draft and the pipeline-parallel
 * rank. */
static int choose_split_count(const cuda_stream *stream, const gemm_params &p) {
    int m_tile_count = p.pass == PASS_DRAFT ? ceil_div(p.rows.count, BLOCK_M) : 1;
    int n_tile_count = max(count_n_tiles(p) * m_tile_count, 1), block_count = stream->sm_count;
    for (const cuda_matrix &m : p.matrices) {
        bool fits_two_blocks =
            count_stages_for_two_blocks(stream, get_stage_bytes(m, 2)) >= MIN_STAGES;
        if (m.quant_tile_bytes && fits_two_blocks) block_count = 2 * stream->sm_count;
    }
    int max_splits =
        min(min((int)MAX_K_SPLITS, stream->sm_count), p.column_count / SPLIT_K_ALIGNMENT);
    return max(min(min(block_count, (int)MAX_SPLIT_K_BLOCKS) / n_tile_count, max_splits), 1);
}

/* The largest stage count that leaves shared memory for a second block, of this kernel or the
 * dependent one. A grid with at most one block per SM takes one more stage: its blocks would
 * otherwise be scheduled in pairs on the SMs that the preceding kernel frees first, and one SM
 * cannot reach the bandwidth of two. If the result is too small to hide latency (below MIN_STAGES),
 * use the largest count that fits. */
static int choose_stage_count(const cuda_stream *stream, int stage_bytes, bool may_share_sm,
                              int block_count) {
    int stage_count = count_stages_for_two_blocks(stream, stage_bytes);
    int max_stages = (stream->max_block_shared_bytes - (int)sizeof(gemm_shared)) / stage_bytes;
    stage_count = stage_count < MIN_STAGES || !may_share_sm
                      ? max_stages
                      : stage_count + (block_count <= stream->sm_count);
    return min(stage_count, MAX_STAGES);
}

template <int M_FRAGS> static void launch_gemm(cuda_stream *stream, const gemm_params &p) {
    gemm_args args = {p, 0, 0, 0};
    bool is_bf16 = true;
    for (const cuda_matrix &m : p.matrices) {
        if (m.row_count) args.stage_bytes = max(args.stage_bytes, get_stage_bytes(m, M_FRAGS));
        is_bf16 &= m.format == CUDA_BF16;
    }
    int n_tile_count = count_n_tiles(p);
    if (!args.stage_bytes || !n_tile_count) return;
    int split_count = p.experts.groups ? 1 : choose_split_count(stream, p);
    int m_tile_count =
        p.experts.groups ? p.experts.group_count : ceil_div(p.rows.count, 8 * M_FRAGS);
    args.stage_count = choose_stage_count(stream, args.stage_bytes, is_bf16 || M_FRAGS < 8,
                                          split_count * m_tile_count * n_tile_count);
    int pipeline_bytes =
        max(args.stage_count * args.stage_bytes, 2 * 8 * M_FRAGS * ACCUMULATOR_STRIDE * 4);
    int m_tiles_per_launch =
        split_count > 1 ? p.max_split_k_blocks / n_tile_count / split_count : m_tile_count;
    for (int m_tile = 0; m_tile < m_tile_count; m_tile += m_tiles_per_launch) {
        args.first_row = p.rows.first + m_tile * 8 * M_FRAGS;
        dim3 grid(split_count, min(m_tiles_per_launch, m_tile_count - m_tile), n_tile_count);
        launch(stream, "gemm", is_bf16 ? gemm_kernel<M_FRAGS, false> : gemm_kernel<M_FRAGS, true>,
               {grid, GEMM_THREADS, (int)sizeof(gemm_shared) + pipeline_bytes}, args);
    }
}

void cuda_launch_gemm(cuda_stream *stream, const gemm_params *gemm) {
    int row_count = gemm->experts.groups ? gemm->experts.group_rows : gemm->rows.count;
    if (row_count <= 8) return launch_gemm<1>(stream, *gemm);
    if (row_count <= 16) return launch_gemm<2>(stream, *gemm);
    if (row_count <= 32) return launch_gemm<4>(stream, *gemm);
    launch_gemm<8>(stream, *gemm);
}

bool cuda_kernels_support_pdl(cuda_stream *stream) {
    cudaFuncAttributes attributes = {};
    cudaError_t status = cudaFuncGetAttributes(&attributes, (const void *)gemm_kernel<1, false>);
    return cuda_stream_check_status(stream, status, "loading kernels") &&
           attributes.ptxVersion >= 90;
}
