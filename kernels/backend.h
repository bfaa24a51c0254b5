/* backend.h: the operations that a device provides to run a model.
 *
 * A backend is a table of coarse operations with explicit operands; there is no tensor graph. An
 * operation reads and writes activation buffers, with one row per token of a ragged batch. The
 * backend chooses the layout and precision of weights, KV cache and buffers. reference/ defines
 * each operation in plain loops.
 *
 * Batch invariance: the bits of a PASS_TARGET row depend only on its sequence's tokens and
 * positions. They do not depend on the other rows of the step, the thread count, the page size, or
 * on whether an earlier key is already cached or is an ancestor in this step. PASS_DRAFT rows and
 * non-causal attention are exempt. No activation may pass through float16, which drafts overflow.
 *
 * One thread at a time uses a backend. It owns everything that it creates, until `destroy`. */
#pragma once
#include "kernels/batch/batch.h"
#include "kernels/quantization/weights.h"

C_LINKAGE_BEGIN
#include "base/error.h"

typedef struct backend_matrix backend_matrix;
typedef struct backend_vector backend_vector;
typedef struct backend_kv_cache backend_kv_cache;
typedef struct backend_experts backend_experts;
typedef struct backend_recurrent_state backend_recurrent_state;

constexpr int BACKEND_MAX_EXPERTS = 512;
constexpr int BACKEND_MAX_ACTIVE_EXPERTS = 16;
constexpr int DELTA_HEAD_DIM = 128; /* also the maximum number of value heads */
constexpr int DELTA_CONV_WIDTH = 4;

constexpr int BACKEND_MAX_BUFFERS = 8;

/* An activation buffer, [max_rows, width]: an index into backend_limits.buffers. The model assigns
 * the indices. Both passes use a buffer from row 0, and it keeps its contents between steps. */
typedef int32_t backend_buffer;

typedef enum {
    BUFFER_TYPE_FLOAT32, /* on every backend; for the residual stream */
    BUFFER_TYPE_HEADS,   /* the backend's attention precision; for queries and attention output */
} backend_buffer_type;

typedef struct {
    int32_t width; /* 0 if the index is unused */
    backend_buffer_type type;
} backend_buffer_shape;

/* Upper bounds over the target and the draft. They alone determine the workspace size. */
typedef struct {
    int32_t hidden_size, intermediate_size, vocab_size; /* the first two are multiples of 32 */
    int32_t q_size, kv_size; /* heads x head_dim; head_dim is 64, 128 or 256 */
    backend_buffer_shape buffers[BACKEND_MAX_BUFFERS]; /* BUFFER_TYPE_HEADS are q_size wide */
    int32_t max_rows;                                  /* in either pass; also bounds outputs */
    int32_t max_sequences;                             /* also bounds drafts */
    int32_t max_kv_length;                             /* of one sequence */
    int32_t max_batch_bytes;
    int32_t page_count, page_size; /* page_size is 16, 32, 64, 128 or 256 */
    bool has_lm_head;              /* sample, verify_tree or build_draft_tree will be called */
    bool has_edge_scores;          /* build_draft_tree will have `predecessors` */
    bool has_output_gate;          /* output_gate will be called */
    /* K and V are INT8, with scales computed per token and head. */
    bool kv_8bit;
    /* Zeros for a dense model. expert_size is an expert's intermediate size, a multiple of 32. */
    int32_t expert_count, active_expert_count, expert_size;
    /* Zeros without a gated delta net. The value head count is a multiple of the key head count,
     * and q_size covers the value heads. */
    int32_t delta_key_heads, delta_value_heads;
    int32_t state_count, state_tree_rows; /* recurrent state slots; maximum rows per tree */
} backend_limits;

typedef struct {
    backend_limits limits;
    int32_t device_index; /* CUDA */
    int32_t thread_count; /* CPU: compute threads. CUDA: threads that pack weights */
    bool no_graphs;       /* CUDA */
} backend_config;

/* RMSNorm: x / sqrt(mean(x^2) + epsilon) * weight. The identity if `weight` is nullptr. */
typedef struct {
    const backend_vector *weight;
    float epsilon;
} rms_norm;

/* An operation's input: x = norm(buffer), fused into the operation. A float32 buffer is at most
 * hidden_size wide. Only `linear` takes a BUFFER_TYPE_HEADS buffer, and without a norm. */
typedef struct {
    backend_buffer buffer;
    rms_norm norm;
} backend_input;

typedef enum {
    OUTPUT_STORE, /* buffer = result */
    OUTPUT_ADD,   /* buffer += result: the residual connection */
} backend_output_mode;

/* An operation's output, a float32 buffer. It may be the input's buffer, except in `conv1d`. */
typedef struct {
    backend_buffer buffer;
    backend_output_mode mode;
    /* A fusion hint that never changes any bits: the norm (possibly the identity) with which the
     * buffer is read next, or nullptr if that is unknown. */
    const rms_norm *next_norm;
} backend_output;

/* One layer of a paged KV cache. */
typedef struct {
    backend_kv_cache *cache;
    int32_t layer;
    int32_t head_count, head_dim;
} backend_kv_layer;

typedef struct {
    const backend_matrix *q, *k, *v;                /* q may be nullptr */
    const backend_vector *q_bias, *k_bias, *v_bias; /* each may be nullptr */
    rms_norm q_norm, k_norm;                        /* per head, before RoPE */
    /* [head_dim / 2]: dimensions i and i + head_dim / 2 rotate by float(rope_position) * this[i] */
    const backend_vector *rope_frequencies;
    float rope_scale; /* multiplies cos and sin */
    backend_kv_layer kv;
    /* Write K and V at each row's draft_kv_slot instead of its slot, and skip rejected rows. For
     * PASS_TARGET after verify_tree, with no q. */
    bool uses_draft_kv_slots;
} qkv_op;

typedef struct {
    backend_kv_layer kv;
    int32_t head_count; /* query heads; a multiple of kv.head_count */
    float scale;        /* of the scores; positive */
    int32_t window; /* a row sees only keys less than this many positions away; 0 for no limit */
    /* If false, a row also sees the later rows of its sequence in this step. A tree's rows see only
     * their ancestors in either case. */
    bool is_causal;
} attention_op;

/* down(silu(gate(x)) * up(x)) */
typedef struct {
    const backend_matrix *gate, *up, *down;
} mlp_weights;

/* With p = softmax(router(x)): the sum of p[e] * mlp_e(x) over the active_expert_count
 * experts with the largest p, the lower id on a tie. */
typedef struct {
    const backend_matrix *router;
    const backend_experts *experts;
    int32_t active_expert_count;
    bool renormalizes; /* scale the selected p to sum to 1 */
    /* Optional shared expert: a set of one, whose result is weighted by sigmoid(shared_gate(x)). */
    const backend_experts *shared;
    const backend_matrix *shared_gate;
} moe_op;

/* A gated delta net. qkv(x) is every q head, then every k, then every v. It
 * passes through a causal convolution of each channel and SiLU; k heads are then divided by
 * sqrt(sum of squares + 1e-6), and q heads by that and sqrt(DELTA_HEAD_DIM). For each value head:
 *   S = exp(rate * softplus(a(x) + a_bias)) * S
 *   S += outer(k, sigmoid(b(x)) * (v - transpose(S) k))
 *   result = head_norm(transpose(S) q) * silu(z(x)) */
typedef struct {
    const backend_matrix *qkv, *z, *a, *b;
    const backend_vector *conv; /* [DELTA_CONV_WIDTH, channels], oldest row first */
    const backend_vector *rates, *a_bias;
    rms_norm head_norm;
    bool tiles_key_heads; /* value head h uses key head h % key_heads, instead of h / (value_heads /
                             key_heads) */
    backend_recurrent_state *states;
    int32_t state_layer;
} delta_net_op;

/* A causal depthwise convolution along each sequence's rows of this step, whose kernel has a static
 * part and a part that varies by row. With j = first_tap + o and t counting the sequence's rows:
 * y[t, c] = sum over o <= min(t, kernel_size - 1) of
 *           (base[j, c] + dynamic[t][j, c / group_size]) * x[t - o, c] */
typedef struct {
    const backend_vector *base; /* [taps, width] */
    backend_buffer dynamic;     /* float32; each row is [taps, width / group_size] */
    int32_t width, first_tap, kernel_size, group_size;
} conv1d_op;

typedef struct {
    const backend_matrix *lm_head;
    float multiplier, soft_cap; /* logit * multiplier, then cap * tanh(x / cap) if cap > 0 */
    int32_t candidate_count;    /* per row; at most BATCH_DRAFT_CANDIDATES */
    /* Optional parent-dependent scores. With e = the row of edge_features, the edge from token a to
     * token b adds the sum over r of predecessors[a, r] * e[r] * successors[b, r]. */
    const backend_matrix *predecessors, *successors;
    backend_buffer edge_features; /* float32; read only with `predecessors` */
    /* The token id of each row of the LM head; nullptr if it is the row index, as it must be with
     * edge scores. It applies before candidates are ranked, since the noise is keyed by token. */
    const backend_vector *row_tokens;
} draft_tree_op;

typedef struct compute_backend compute_backend;
typedef struct backend_platform backend_platform;
typedef struct communicator_interface communicator_interface;

/* A model's forward pass: calls the operations for one batch. A backend may capture the calls in a
 * graph and replay it for later batches. For a given `context` the calls may therefore depend on
 * the batch only through whether output_count, batch_get_draft_count and kv_copy_count are zero. */
typedef void forward_fn(compute_backend *backend, const batch_header *batch, void *context);

struct compute_backend {
    const backend_platform *platform;
    void (*destroy)(compute_backend *backend);

    /* These copy their input, and return nullptr if memory runs out or the device fails. A matrix
     * has any number of rows and a multiple of 16 columns. A KV cache has limits.page_count pages;
     * a slot that was never written may hold any bits, including NaN. */
    backend_matrix *(*create_matrix)(compute_backend *backend, const weight_view *w,
                                     error_msg *err);
    backend_vector *(*create_vector)(compute_backend *backend, const float *values, int32_t count,
                                     error_msg *err);
    backend_kv_cache *(*create_kv_cache)(compute_backend *backend, int32_t layer_count,
                                         int32_t kv_head_count, int32_t head_dim, error_msg *err);
    /* A set of expert MLPs of one shape, from matrices created earlier. */
    backend_experts *(*create_experts)(compute_backend *backend, const mlp_weights *experts,
                                       int32_t count, error_msg *err);
    backend_recurrent_state *(*create_recurrent_state)(compute_backend *backend,
                                                       int32_t layer_count, error_msg *err);
    size_t (*get_allocated_bytes)(
        const compute_backend *backend); /* device memory allocated so far */

    /* Copies the batch and starts a step, in which `forward` calls the operations. `batch` and
     * `result` are borrowed until `wait` returns, which must precede the next `submit`. */
    void (*submit)(compute_backend *backend, const batch_header *batch, forward_fn *forward,
                   void *context, step_result *result);
    /* Blocks until the step has ended and `result` holds what `sample` and `build_draft_tree`
     * produced. Reports any failure of the step, after which the backend can only be destroyed. */
    bool (*wait)(compute_backend *backend, error_msg *err);
    /* Between steps: copy the first row_count rows of a buffer, each `width` wide, to or from the
     * host. */
    bool (*read)(compute_backend *backend, backend_buffer buffer, int32_t row_count, int32_t width,
                 float *out, error_msg *err);
    bool (*write)(compute_backend *backend, backend_buffer buffer, int32_t row_count, int32_t width,
                  const float *values, error_msg *err);

    /* Operations, which only a forward_fn may call. Each applies to the rows of one pass. */

    /* output = table[token] * scale, with OUTPUT_STORE. The table may also serve as an LM head. */
    void (*embed)(compute_backend *backend, batch_pass pass, const backend_matrix *table,
                  float scale, backend_output output);
    /* weight(x) */
    void (*linear)(compute_backend *backend, batch_pass pass, backend_input input,
                   const backend_matrix *weight, backend_output output);
    void (*gated_mlp)(compute_backend *backend, batch_pass pass, backend_input input,
                      const mlp_weights *mlp, backend_output output);
    /* A mixture of experts. The input's norm must have a weight. */
    void (*moe)(compute_backend *backend, batch_pass pass, backend_input input, const moe_op *op,
                backend_output output);
    /* x itself, hidden_size wide: the unfused path, for a norm between a sublayer and its residual
     * connection. */
    void (*add_rmsnorm)(compute_backend *backend, batch_pass pass, backend_input input,
                        backend_output output);
    void (*conv1d)(compute_backend *backend, batch_pass pass, backend_input input,
                   const conv1d_op *op, backend_output output);

    /* Projects x, applies biases, head norms and RoPE, and writes K and V to the cache. With op->q,
     * writes the queries to `query`. */
    void (*qkv_rope)(compute_backend *backend, batch_pass pass, backend_input input,
                     const qkv_op *op, backend_buffer query);
    /* output = softmax(scale * query K) V over the keys that each row sees. */
    void (*attention)(compute_backend *backend, batch_pass pass, backend_buffer query,
                      const attention_op *op, backend_buffer output);
    /* heads *= sigmoid(gate(x)) */
    void (*output_gate)(compute_backend *backend, batch_pass pass, backend_input input,
                        const backend_matrix *gate, backend_buffer heads);
    /* For PASS_TARGET, following each sequence's batch_state. `output` is BUFFER_TYPE_HEADS. */
    void (*gated_delta_net)(compute_backend *backend, backend_input input, const delta_net_op *op,
                            backend_buffer output);
    /* Applies the batch's KV copies to every layer of the cache. */
    void (*copy_kv)(compute_backend *backend, backend_kv_cache *kv);

    /* Optional; may be nullptr. Declares that until verify_tree only the PASS_TARGET rows that have
     * an output matter: the backend may drop the others, and compacts `buffers` to match. No
     * qkv_rope follows meanwhile, and no other buffer is read before it is written. */
    void (*gather_output_rows)(compute_backend *backend, const backend_buffer *buffers,
                               int32_t buffer_count);
    /* Computes the batch's outputs from lm_head(x), by the rule in sampling.h. */
    void (*sample)(compute_backend *backend, backend_input input, const backend_matrix *lm_head);
    /* tree_verify for every target sequence. */
    void (*verify_tree)(compute_backend *backend);
    /* Takes each draft block's top candidates from the logits of its rows 1 to tree_get_max_depth,
     * then runs tree_build. */
    void (*build_draft_tree)(compute_backend *backend, backend_input input,
                             const draft_tree_op *op);
};

/* `submit`, then `wait`. */
static inline bool backend_run_step(compute_backend *backend, const batch_header *batch,
                                    forward_fn *forward, void *context, step_result *result,
                                    error_msg *err) {
    backend->submit(backend, batch, forward, context, result);
    return backend->wait(backend, err);
}

typedef struct {
    char name[256];
    char id[64];                    /* unique per host, whatever index a process gives the device */
    size_t total_bytes, free_bytes; /* on the CPU, within the process's cgroup limit */
} backend_device;

/* Engine settings for this kind of device, used when no option overrides them. */
typedef struct {
    int32_t max_running, max_batch_tokens, tree_rows;
    double mem_fraction;
    int32_t max_kv_tokens;    /* cap on the KV pool, which the prefix cache fills */
    double state_bytes;       /* cap on recurrent state, checkpoints included */
    double bytes_per_s;       /* prior for the latency model: the rate at which weights are read */
    double row_cost_fraction; /* prior: the cost of one more row, as a fraction of a step */
    int32_t fixed_cost_rows;  /* a step's fixed cost, in rows */
    double step_timeout_s;    /* for the watchdog; 0 for none */
} backend_defaults;

/* For backends that run on the host, whose memory other programs need too. A step there may take
 * many minutes. */
#define BACKEND_HOST_DEFAULTS                                                                      \
    {.max_running = 64,                                                                            \
     .max_batch_tokens = 512,                                                                      \
     .tree_rows = 16,                                                                              \
     .mem_fraction = 0.9,                                                                          \
     .max_kv_tokens = 32768,                                                                       \
     .state_bytes = 0x1p32,                                                                        \
     .bytes_per_s = 40e9,                                                                          \
     .row_cost_fraction = 0.04,                                                                    \
     .fixed_cost_rows = 1}

/* Describes a backend and creates instances of it. The size functions need no device, so a memory
 * plan can be made on any machine. */
struct backend_platform {
    const char *name;
    /* Each stage has a device of its own, with its own memory; otherwise stages share the host. */
    bool is_accelerator;
    bool requires_self_check;  /* backend_run_self_check must pass before it serves */
    int32_t warmup_step_count; /* steps of one shape before its time is representative */
    backend_defaults defaults;
    /* The number of devices: 0 if there is no device driver or this build has no support, and -1 if
     * a device is present but unusable. */
    int32_t (*get_device_count)(error_msg *err);
    bool (*describe)(int32_t device_index, backend_device *out, error_msg *err);
    compute_backend *(*create)(const backend_config *config, error_msg *err);
    const communicator_interface
        *communicator; /* nullptr if stages exchange rows through `read` and `write` */
    /* Optional. Measures the device's peak rates, with a streaming read and a large BF16 GEMM. */
    bool (*measure)(int32_t device_index, int32_t thread_count, double *read_bytes_per_s,
                    double *flops_per_s, error_msg *err);

    size_t (*get_workspace_bytes)(const backend_limits *limits); /* what `create` allocates */
    size_t (*get_matrix_bytes)(const weight_view *w);            /* ignores w->data */
    size_t (*get_vector_bytes)(int32_t count);
    size_t (*get_experts_bytes)(int32_t count); /* excluding their matrices */
    size_t (*get_kv_token_bytes)(int32_t kv_head_count, int32_t head_dim); /* K and V, one layer */
    /* The same with limits.kv_8bit; nullptr if the backend has no INT8 KV cache. */
    size_t (*get_int8_kv_token_bytes)(int32_t kv_head_count, int32_t head_dim);
    size_t (*get_state_slot_bytes)(const backend_limits *limits); /* one slot, one layer */
    size_t runtime_bytes;      /* estimate for the device driver's context and libraries */
    size_t communicator_bytes; /* estimate for the communicator, with several stages */
};

extern const backend_platform backend_reference, backend_cpu, backend_cuda;

C_LINKAGE_END
