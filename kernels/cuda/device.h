/* device.h: the CUDA backend's state, shared by its host files. Operations only enqueue work; the
 * stream records the first error, and `wait` reports it. */
#pragma once
#include "base/mem.h"
#include "kernels/cuda/gemm/params.h"

#define CUDA_TRY(stream, call) cuda_stream_check_status(stream, call, #call)

/* Upper bounds for one kind of sequence. */
typedef struct {
    int32_t row_count, sequence_count, max_sequence_rows;
} sequence_group;

/* The CUDA graph key: everything about a batch that affects launches. Steps of equal shape launch
 * the same kernels with the same arguments. With prefill sequences, the decode counts are exact
 * instead of rounded up. */
typedef struct {
    sequence_group decode, prefill, draft;
    int32_t output_count, max_kv_chunks, has_kv_copies;
} cuda_step_shape;

/* The host-side effects of a forward function, saved so that a graph replay can reproduce them. */
typedef struct {
    bool has_sampled, has_verified, has_proposed;
} cuda_step_effects;

typedef struct {
    forward_fn *forward;
    void *context;
    cuda_step_shape shape;
    cuda_step_effects effects;
    cudaGraphExec_t graph; /* nullptr until the shape occurs a second time */
    uint64_t last_used_step;
} cuda_graph;

/* Identifies the current contents of a GEMM input buffer. */
typedef struct {
    const float *source, *weight;
    int32_t pass, width;
} prepared_input;

typedef struct {
    uint8_t *values;
    float *scales;
    int32_t layer_count, head_count, head_dim;
} cuda_kv;

/* An activation buffer. BUFFER_TYPE_HEADS is BF16. */
typedef struct {
    void *values;
    int32_t stride;
    bool is_bf16;
} cuda_buffer;

/* Pinned host memory for uploading weights. */
typedef struct {
    uint8_t *bytes;
    size_t capacity;
    cudaEvent_t copy_done;
} cuda_staging_buffer;

enum { CUDA_MAX_GRAPHS = 64 };

typedef struct {
    compute_backend base;
    backend_config config;
    cuda_stream stream;

    cuda_buffer buffers[BACKEND_MAX_BUFFERS];
    void *workspace[WORK_COUNT];
    VEC(void *) device_allocations;
    VEC(void *) host_allocations;
    size_t allocated_bytes;

    /* Pinned host memory. */
    batch_header *pinned_batch;
    sample_output *outputs;
    proposal *proposals;
    cuda_staging_buffer staging_buffers[2];
    int32_t next_staging_buffer;

    cudaEvent_t started, verified, ended;
    cuda_graph graphs[CUDA_MAX_GRAPHS];
    uint64_t step_count;

    /* The step in progress. */
    step_result *result;
    size_t output_bytes, proposal_bytes; /* to copy into `result` */
    bool is_capturing;
    cuda_step_shape shape;
    cuda_step_effects effects;
    prepared_input normed, unnormed;
} cuda_backend;

static inline cuda_backend *as_cuda_backend(compute_backend *backend) {
    return (cuda_backend *)backend;
}

static inline const cuda_matrix *as_cuda_matrix(const backend_matrix *m) {
    return (const cuda_matrix *)m;
}

/* A vector's handle is its address on the device. */
static inline const float *as_device_floats(const backend_vector *v) {
    return (const float *)v;
}

/* runtime/stream.c */
/* Makes the device current on this thread and creates a stream for it. */
bool cuda_stream_init(cuda_stream *stream, int32_t device_index);
void cuda_stream_destroy(cuda_stream *stream);
/* Returns true if no call has failed; otherwise copies the first error to *err. */
bool cuda_stream_report_error(const cuda_stream *stream, error_msg *err);
bool cuda_stream_synchronize(cuda_stream *stream);
void cuda_stream_memcpy(cuda_stream *stream, void *to, const void *from, size_t byte_count,
                        enum cudaMemcpyKind kind);
void cuda_stream_record_event(cuda_stream *stream, cudaEvent_t event, bool is_capturing);
double cuda_stream_get_elapsed_s(cuda_stream *stream, cudaEvent_t from, cudaEvent_t to);

/* runtime/memory.c */
/* Makes the device current, since any thread may be the caller. Returns false after any error. */
bool cuda_set_device(cuda_backend *cb);
/* Device memory that the backend frees in `destroy`. nullptr if byte_count is 0, or on error. */
void *cuda_allocate(cuda_backend *cb, size_t byte_count);
/* A host copy of `source` that the backend frees in `destroy`. After any stream error, returns
 * nullptr and sets *err. */
void *cuda_copy_to_host_heap(cuda_backend *cb, const void *source, size_t byte_count,
                             error_msg *err);
void cuda_set_memory_operations(compute_backend *backend);

/* runtime/step.c */
void cuda_submit(compute_backend *backend, const batch_header *batch, forward_fn *forward,
                 void *context, step_result *result);
bool cuda_wait(compute_backend *backend, error_msg *err);

/* runtime/operations.c */
void cuda_set_operations(compute_backend *backend);

/* gemm/operands.c */
batch_header *cuda_get_batch(const cuda_backend *cb);
cuda_range cuda_get_pass_rows(const cuda_backend *cb, batch_pass pass);
/* Returns `input` as a GEMM operand. Launches a conversion kernel unless an earlier epilogue has
 * already written it. */
gemm_input cuda_get_gemm_input(cuda_backend *cb, batch_pass pass, backend_input input,
                               int32_t width);
/* Returns the rows of `output` for a kernel to write, including the next GEMM's input if
 * output.next_norm allows fusing it. `in_use` is the GEMM input that this kernel reads, or
 * nullptr. */
cuda_rows cuda_prepare_output_rows(cuda_backend *cb, batch_pass pass, backend_output output,
                                   int32_t width, const gemm_input *in_use);
/* GEMM parameters for all rows of `pass`; the caller sets the epilogue. a, b and c may be
 * nullptr. */
gemm_params cuda_make_gemm_params(const cuda_backend *cb, batch_pass pass, gemm_input x,
                                  const backend_matrix *a, const backend_matrix *b,
                                  const backend_matrix *c);
/* Launches the GEMM, and its epilogue as a second kernel if it cannot be fused. */
void cuda_run_gemm(cuda_backend *cb, const gemm_params *gemm);

/* delta_net/delta_net.c */
backend_recurrent_state *cuda_create_recurrent_state(compute_backend *backend, int32_t layer_count,
                                                     error_msg *err);
void cuda_output_gate(compute_backend *backend, batch_pass pass, backend_input input,
                      const backend_matrix *gate, backend_buffer heads);
void cuda_gated_delta_net(compute_backend *backend, backend_input input, const delta_net_op *op,
                          backend_buffer output);

/* moe/moe.c */
backend_experts *cuda_create_experts(compute_backend *backend, const mlp_weights *experts,
                                     int32_t expert_count, error_msg *err);
void cuda_moe(compute_backend *backend, batch_pass pass, backend_input input, const moe_op *op,
              backend_output output);

/* runtime/nccl.c */
extern const communicator_interface cuda_communicator;

/* runtime/measure.c */
bool cuda_measure(int32_t device_index, int32_t thread_count, double *read_bytes_per_s,
                  double *flops_per_s, error_msg *err);
