/* draft_tree.cu: kernels/batch/tree.h on the device: verifying a draft tree and building the next
 * one. */
#include "kernels/batch/tree.h"
#include "kernels/cuda/dequantize.cuh"
#include "kernels/cuda/sampling/logits.cuh"

struct verify_tree_args {
    batch_header *device_batch;
    const sample_output *outputs;
};

KERNEL verify_tree_kernel(ARGS(verify_tree_args) args) {
    pdl_launch_dependents_and_wait();
    if ((int)blockIdx.x >= args.device_batch->passes[PASS_TARGET].sequence_count) return;
    tree_verify(args.device_batch, (int)blockIdx.x, args.outputs, lane_index(), 32);
}

void cuda_launch_verify_tree(cuda_stream *stream, batch_header *device_batch, int32_t max_sequences,
                             const sample_output *outputs) {
    launch(stream, "verify_tree", verify_tree_kernel, {dim3(max_sequences), 32, 0},
           verify_tree_args{device_batch, outputs});
}

struct draft_top_k_args {
    cuda_logits logits;
    int candidate_count;
    proposal *proposals;
};

KERNEL __launch_bounds__(LOGIT_THREADS) draft_top_k_kernel(ARGS(draft_top_k_args) args) {
    pdl_launch_dependents_and_wait();
    const batch_header *batch = args.logits.device_batch;
    int row = args.logits.rows.first + (int)blockIdx.x;
    if (row >= load_range_end(args.logits.rows)) return;
    int draft = batch_get_rows(batch, PASS_DRAFT)[row].seq;
    const batch_sequence *block = &batch_get_sequences(batch, PASS_DRAFT)[draft];
    int depth = row - block->first_row;
    if (depth == 0 || depth > tree_get_max_depth(block)) return;
    store_top_logprobs(load_logits_row(args.logits), args.candidate_count,
                       args.proposals[draft].candidates[depth - 1]);
}

void cuda_launch_draft_top_k(cuda_stream *stream, const cuda_logits *logits,
                             int32_t candidate_count, proposal *proposals) {
    launch(stream, "draft_top_k", draft_top_k_kernel, get_logits_launch_config(*logits),
           draft_top_k_args{*logits, candidate_count, proposals});
}

constexpr int PAIR_THREADS = BATCH_DRAFT_CANDIDATES * BATCH_DRAFT_CANDIDATES;
constexpr int EDGE_COLS = 128; /* columns of the selector's rank per iteration */

struct edges_shared { /* The odd row length avoids bank conflicts. */
    float predecessor[BATCH_DRAFT_CANDIDATES][EDGE_COLS + 1],
        successor[BATCH_DRAFT_CANDIDATES][EDGE_COLS + 1];
};

/* The grid is (draft, depth), with one thread per (previous candidate, next candidate) pair. */
KERNEL __launch_bounds__(PAIR_THREADS) edge_scores_kernel(ARGS(cuda_draft_tree_args) args) {
    pdl_launch_dependents_and_wait();
    const batch_header *batch = args.device_batch;
    int draft = (int)blockIdx.x, depth = (int)blockIdx.y;
    if (draft >= batch_get_draft_count(batch)) return;
    const batch_sequence *block = &batch_get_sequences(batch, PASS_DRAFT)[draft];
    if (depth >= tree_get_max_depth(block)) return;
    auto *shared = (edges_shared *)get_shared_memory();
    int previous = thread_index() / BATCH_DRAFT_CANDIDATES,
        next = thread_index() % BATCH_DRAFT_CANDIDATES;
    const proposal &out = args.proposals[draft];
    int candidate = min(previous, args.candidate_count - 1), rank = args.successors.column_count;
    int predecessor = depth ? out.candidates[depth - 1][candidate].token
                            : batch_get_rows(batch, PASS_DRAFT)[block->first_row].token;
    int successor = out.candidates[depth][candidate].token;
    const float *features =
        args.projected + (size_t)(block->first_row + 1 + depth) * args.projected_stride;
    float sum = 0;
    for (int first = 0; first < rank; first += EDGE_COLS) {
        int column_count = min(EDGE_COLS, rank - first);
        for (int i = 2 * next; i < column_count; i += 2 * BATCH_DRAFT_CANDIDATES) {
            float2 a = dequantize_matrix_pair(args.predecessors, predecessor, first + i);
            float2 b = dequantize_matrix_pair(args.successors, successor, first + i);
            shared->predecessor[previous][i] = a.x * features[first + i];
            shared->predecessor[previous][i + 1] = a.y * features[first + i + 1];
            shared->successor[previous][i] = b.x;
            shared->successor[previous][i + 1] = b.y;
        }
        __syncthreads();
        for (int i = 0; i < column_count; i++)
            sum = fmaf(shared->predecessor[previous][i], shared->successor[next][i], sum);
        __syncthreads();
    }
    ((tree_edge_scores *)args.edges)[draft][depth][previous][next] = sum;
}

struct draft_tree_shared {
    tree_builder scratch;
    proposal out; /* One thread expands the tree, so this avoids global memory latency. */
};

KERNEL __launch_bounds__(PAIR_THREADS) build_draft_tree_kernel(ARGS(cuda_draft_tree_args) args) {
    static_assert(BATCH_MAX_TREE_DEPTH == BATCH_DRAFT_CANDIDATES,
                  "one thread for each depth and candidate");
    pdl_launch_dependents_and_wait();
    const batch_header *batch = args.device_batch;
    int draft = (int)blockIdx.x, n = args.candidate_count;
    if (draft >= batch_get_draft_count(batch)) return;
    auto *shared = (draft_tree_shared *)get_shared_memory();
    proposal *out = &args.proposals[draft];
    const tree_edge_scores *edges =
        args.edges ? (const tree_edge_scores *)args.edges + draft : nullptr;
    int depth = thread_index() / BATCH_DRAFT_CANDIDATES,
        c = thread_index() % BATCH_DRAFT_CANDIDATES;
    bool is_valid =
        depth < tree_get_max_depth(&batch_get_sequences(batch, PASS_DRAFT)[draft]) && c < n;
    if (is_valid) {
        token_logprob candidate = tree_map_draft_token(out->candidates[depth][c], args.row_tokens);
        shared->out.candidates[depth][c] = out->candidates[depth][c] = candidate;
    }
    __syncthreads();
    if (is_valid && (c == 0 || (edges && depth))) {
        tree_score_candidates(batch, draft, &shared->out, edges, n, depth, c, &shared->scratch);
    }
    __syncthreads();
    if (thread_index() == 0) {
        tree_expand(batch, draft, edges != nullptr, n, &shared->scratch, &shared->out);
        out->node_count = shared->out.node_count;
    }
    __syncthreads();
    int node = thread_index();
    if (node < shared->out.node_count) out->nodes[node] = shared->out.nodes[node];
}

void cuda_launch_build_draft_tree(cuda_stream *stream, const cuda_draft_tree_args *args) {
    if (args->edges) {
        launch(stream, "edge_scores", edge_scores_kernel,
               {dim3(args->max_drafts, BATCH_MAX_TREE_DEPTH), PAIR_THREADS, sizeof(edges_shared)},
               *args);
    }
    launch(stream, "build_draft_tree", build_draft_tree_kernel,
           {dim3(args->max_drafts), PAIR_THREADS, sizeof(draft_tree_shared)}, *args);
}
