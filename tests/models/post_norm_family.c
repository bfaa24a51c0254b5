/* A test-only family: Qwen3 with an RMSNorm between each sublayer and its residual connection.
 * Linked into gallop, this one file adds it; test_post_norm_family.py compares it with PyTorch. */
#include "base/mem.h"
#include "models/family.h"

typedef struct {
    rms_norm attention, mlp;
} output_norms;

static bool configure(const cJSON *json, model_config *out, error_msg *err) {
    return family_qwen3.configure(json, out, err);
}

static void declare_buffers(const model_config *config, backend_limits *limits) {
    limits->buffers[BUFFER_SUBLAYER].width = config->hidden_size;
}

static void *load_layer(weight_loader *loader, const model_config *c) {
    output_norms *norms = mem_alloc(1, sizeof *norms);
    norms->attention = weight_loader_load_norm(loader, "attention_output_norm.weight",
                                               c->hidden_size, c->norm_epsilon);
    norms->mlp =
        weight_loader_load_norm(loader, "mlp_output_norm.weight", c->hidden_size, c->norm_epsilon);
    return norms;
}

static void forward_layer(compute_backend *backend, batch_pass pass, const decoder_layer *layer,
                          const rms_norm *next_norm) {
    const output_norms *norms = layer->family_weights;
    const backend_output sublayer = {BUFFER_SUBLAYER, OUTPUT_STORE};

    layer_forward_attention(backend, pass, layer, (backend_input){BUFFER_HIDDEN, layer->input_norm},
                            sublayer);
    backend->add_rmsnorm(backend, pass, (backend_input){BUFFER_SUBLAYER, norms->attention},
                         (backend_output){BUFFER_HIDDEN, OUTPUT_ADD, &layer->post_attention_norm});

    layer_forward_mlp(backend, pass, layer,
                      (backend_input){BUFFER_HIDDEN, layer->post_attention_norm}, sublayer);
    backend->add_rmsnorm(backend, pass, (backend_input){BUFFER_SUBLAYER, norms->mlp},
                         (backend_output){BUFFER_HIDDEN, OUTPUT_ADD, next_norm});
}

[[gnu::constructor]] static void register_family(void) {
    static const model_family family = {"PostNormQwen3ForCausalLM",
                                        "post_norm_qwen3",
                                        configure,
                                        .declare_buffers = declare_buffers,
                                        .load_layer = load_layer,
                                        .forward_layer = forward_layer};
    family_register(&family);
}
