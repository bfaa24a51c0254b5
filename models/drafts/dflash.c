/* dflash.c: the DFlash block-diffusion draft. Its KV cache holds projections of the target's hidden
 * states, and one pass over a block of mask tokens gives a distribution for every position. DFlash2
 * adds a convolution before and after each sublayer, and a selector that scores token pairs. */
#include "base/file.h"
#include "base/mem.h"
#include "checkpoint/file_names.h"
#include "models/draft.h"
#include "models/drafts/dflash_config.h"
#include "models/layers/decoder_layer.h"

enum { BUFFER_CONV_KERNELS = BUFFER_FIRST_CUSTOM, BUFFER_SELECTOR_FEATURES };

/* DFlash2's two convolutions around a sublayer. One projection gives both dynamic kernels. */
typedef struct {
    const backend_matrix *kernel_projection;
    conv1d_op pre_conv, post_conv;
} sublayer_convs;

typedef struct {
    decoder_layer decoder;
    qkv_op context_kv; /* the layer's K and V projections, applied to the target's rows */
    sublayer_convs attention_convs, mlp_convs;
} draft_layer;

struct draft_model {
    dflash_config config;
    /* fc.weight's [hidden, hidden] slice per auxiliary layer; nullptr if another stage has the
     * layer */
    const backend_matrix *aux_projections[DFLASH_MAX_AUX_LAYERS];
    int32_t first_aux_index; /* the projection that runs first */
    rms_norm context_norm, final_norm;
    const backend_matrix *embedding, *selector_projection;
    draft_layer *layers;
    draft_tree_op tree;
};

/* fc is linear over the concatenated hidden states, so each layer adds its own term. */
static void read_target_layer(const draft_model *d, compute_backend *backend, int32_t layer) {
    for (int32_t i = 0; i < d->config.aux_layer_count; i++) {
        if (d->config.aux_layers[i] != layer) continue;
        backend_output sum = {BUFFER_AUX_HIDDEN,
                              i == d->first_aux_index ? OUTPUT_STORE : OUTPUT_ADD};
        backend->linear(backend, PASS_TARGET, (backend_input){BUFFER_HIDDEN}, d->aux_projections[i],
                        sum);
    }
}

/* hidden += post_conv(sublayer(pre_conv(norm(hidden)))) */
static void forward_with_convs(compute_backend *backend, const decoder_layer *layer,
                               typeof(layer_forward_mlp) *sublayer, rms_norm norm,
                               const sublayer_convs *convs) {
    static const rms_norm identity = {};
    const backend_input normed = {BUFFER_HIDDEN, norm}, sublayer_input = {BUFFER_SUBLAYER};
    backend->linear(backend, PASS_DRAFT, normed, convs->kernel_projection,
                    (backend_output){BUFFER_CONV_KERNELS, OUTPUT_STORE});
    backend->conv1d(backend, PASS_DRAFT, normed, &convs->pre_conv,
                    (backend_output){BUFFER_SUBLAYER, OUTPUT_STORE, &identity});
    sublayer(backend, PASS_DRAFT, layer, sublayer_input,
             (backend_output){BUFFER_SUBLAYER, OUTPUT_STORE});
    backend->conv1d(backend, PASS_DRAFT, sublayer_input, &convs->post_conv,
                    (backend_output){BUFFER_HIDDEN, OUTPUT_ADD});
}

static void propose(const draft_model *d, compute_backend *backend, const batch_header *batch) {
    int32_t layer_count = d->config.layers.layer_count;
    const backend_input context = {BUFFER_AUX_HIDDEN, d->context_norm};
    for (int32_t i = 0; i < layer_count; i++)
        backend->qkv_rope(backend, PASS_TARGET, context, &d->layers[i].context_kv, BUFFER_QUERY);
    if (!batch_get_draft_count(batch)) return;

    backend_output hidden = {BUFFER_HIDDEN, OUTPUT_STORE, &d->layers[0].decoder.input_norm};
    backend->embed(backend, PASS_DRAFT, d->embedding, d->config.embedding_scale, hidden);
    for (int32_t i = 0; i < layer_count; i++) {
        const draft_layer *dflash_layer = &d->layers[i];
        const decoder_layer *layer = &dflash_layer->decoder;
        if (d->config.conv_kernel_size) {
            forward_with_convs(backend, layer, layer_forward_attention, layer->input_norm,
                               &dflash_layer->attention_convs);
            forward_with_convs(backend, layer, layer_forward_mlp, layer->post_attention_norm,
                               &dflash_layer->mlp_convs);
        } else {
            layer_forward(backend, PASS_DRAFT, layer,
                          i + 1 < layer_count ? &dflash_layer[1].decoder.input_norm
                                              : &d->final_norm);
        }
    }
    const backend_input normed = {BUFFER_HIDDEN, d->final_norm};
    if (d->selector_projection)
        backend->linear(backend, PASS_DRAFT, normed, d->selector_projection,
                        (backend_output){BUFFER_SELECTOR_FEATURES, OUTPUT_STORE});
    backend->build_draft_tree(backend, normed, &d->tree);
}

static void load_aux_projections(draft_model *d, weight_loader *loader,
                                 const draft_target *target) {
    const dflash_config *c = &d->config;
    int32_t hidden = c->layers.hidden_size;
    weight_view fc;
    if (!weight_loader_get_view(loader, "fc.weight", hidden, c->aux_layer_count * hidden, &fc))
        return;
    for (int32_t i = 0; i < c->aux_layer_count; i++) {
        if (c->aux_layers[i] < c->aux_layers[d->first_aux_index]) d->first_aux_index = i;
        if (c->aux_layers[i] < target->first_layer || c->aux_layers[i] >= target->end_layer)
            continue;
        weight_view columns = weight_slice_columns(&fc, i * hidden, hidden);
        d->aux_projections[i] = weight_loader_create_matrix(loader, &columns);
    }
}

static sublayer_convs load_convs(weight_loader *loader, const dflash_config *c, int32_t index,
                                 const char *name) {
    int32_t hidden = c->layers.hidden_size;
    weight_loader_set_prefix(loader, "layers.%d.%s.", index, name);
    sublayer_convs convs = {weight_loader_load_matrix_min_q8(
        loader, "kernel_projection.weight", dflash_config_get_conv_size(c), hidden)};
    convs.pre_conv = convs.post_conv = (conv1d_op){
        .base = weight_loader_load_vector(loader, "base_kernel", 2 * c->conv_kernel_size, hidden),
        .dynamic = BUFFER_CONV_KERNELS,
        .width = hidden,
        .kernel_size = c->conv_kernel_size,
        .group_size = c->conv_group_size};
    convs.post_conv.first_tap = c->conv_kernel_size;
    return convs;
}

static draft_layer load_layer(weight_loader *loader, const dflash_config *c,
                              const layer_stack *stack, int32_t index) {
    weight_loader_set_prefix(loader, "layers.%d.", index);
    draft_layer layer = {layer_load(loader, &c->layers, stack, index)};
    attention_layer *attention = &layer.decoder.attention;
    attention->attention.window = c->window[index];
    attention->attention.is_causal = !c->is_non_causal_layer[index];
    layer.context_kv = attention->qkv;
    layer.context_kv.q = nullptr;
    layer.context_kv.uses_draft_kv_slots = true;
    if (c->conv_kernel_size) {
        layer.attention_convs = load_convs(loader, c, index, "attention_conv");
        layer.mlp_convs = load_convs(loader, c, index, "mlp_conv");
    }
    return layer;
}

/* Published checkpoints name the codebooks with or without the .weight suffix. */
static const backend_matrix *load_codebook(weight_loader *loader, const dflash_config *c,
                                           const char *name) {
    weight_loader_set_prefix(loader, "candidate_selector.%s", name);
    return weight_loader_load_matrix_min_q8(
        loader, weight_loader_has_tensor(loader, ".weight") ? ".weight" : "", c->layers.vocab_size,
        c->selector_rank);
}

static void load_selector(draft_model *d, weight_loader *loader) {
    const dflash_config *c = &d->config;
    d->tree.candidate_count = c->selector_top_k;
    d->selector_projection =
        weight_loader_load_matrix_min_q8(loader, "candidate_selector.hidden_projection.weight",
                                         c->selector_rank, c->layers.hidden_size);
    d->tree.predecessors = load_codebook(loader, c, "predecessor_codebook");
    d->tree.successors = load_codebook(loader, c, "successor_codebook");
}

/* d2t maps draft to target tokens: row i of the LM head is target token i + d2t[i]. */
static void load_token_map(draft_model *d, weight_loader *loader) {
    int32_t row_count = d->config.lm_head_row_count, vocab_size = d->config.layers.vocab_size;
    if (!weight_loader_has_tensor(loader, "d2t") && row_count == vocab_size) return;
    int32_t *offsets = mem_alloc((size_t)row_count, sizeof *offsets);
    float *tokens = mem_alloc((size_t)row_count, sizeof *tokens); /* Exact: ids are below 2^24. */
    loader->failed = loader->failed || !checkpoint_read_integers(loader->files, "d2t", row_count,
                                                                 offsets, loader->err);
    for (int32_t row = 0; row < row_count && !loader->failed; row++) {
        int64_t token = (int64_t)row + offsets[row];
        tokens[row] = (float)token;
        if (token >= 0 && token < vocab_size) continue;
        error_format(loader->err, "%s: d2t[%d] is outside the vocabulary",
                     checkpoint_get_directory(loader->files), row);
        loader->failed = true;
    }
    d->tree.row_tokens = weight_loader_create_vector(loader, tokens, row_count);
    free(tokens);
    free(offsets);
}

/* Uses the target's embedding and LM head unless the draft's checkpoint has them. */
static void load_decoder(draft_model *d, weight_loader *loader, const draft_target *target) {
    const dflash_config *c = &d->config;
    int32_t hidden = c->layers.hidden_size;
    loader->quantize_to = target->layer_weight_type;
    d->embedding = target->embedding;
    d->tree = (draft_tree_op){.lm_head = target->lm_head,
                              .multiplier = c->logit_multiplier,
                              .soft_cap = c->soft_cap,
                              .candidate_count = MIN(BATCH_DRAFT_CANDIDATES, c->layers.vocab_size),
                              .edge_features = BUFFER_SELECTOR_FEATURES};
    d->context_norm =
        weight_loader_load_norm(loader, "hidden_norm.weight", hidden, c->layers.norm_epsilon);
    d->final_norm = weight_loader_load_norm(loader, "norm.weight", hidden, c->layers.norm_epsilon);
    if (c->lm_head_row_count) {
        d->tree.lm_head = weight_loader_load_matrix_min_q8(loader, "lm_head.weight",
                                                           c->lm_head_row_count, hidden);
        load_token_map(d, loader);
    }
    if (weight_loader_has_tensor(loader, "embed_tokens.weight"))
        d->embedding = weight_loader_load_matrix_min_q8(loader, "embed_tokens.weight",
                                                        c->layers.vocab_size, hidden);
    /* Used only in training: the inverse of d2t, and copies of the target's tensors. */
    checkpoint_ignore_tensors(loader->files, "t2d");
    checkpoint_ignore_tensors(loader->files, "verifier_");
    if (c->selector_rank) load_selector(d, loader);
    layer_stack stack = layer_create_stack(loader, &c->layers, 0, c->layers.layer_count);
    d->layers = mem_alloc((size_t)c->layers.layer_count, sizeof *d->layers);
    for (int32_t i = 0; i < c->layers.layer_count; i++)
        d->layers[i] = load_layer(loader, c, &stack, i);
}

static draft_model *load(weight_loader *loader, const draft_source *source,
                         const draft_target *target) {
    draft_model *d = mem_alloc(1, sizeof *d);
    d->config = *(const dflash_config *)source->config;
    load_aux_projections(d, loader, target);
    if (target->is_last_stage) load_decoder(d, loader, target);
    return d;
}

static void destroy(draft_model *d) {
    free(d->layers);
    free(d);
}

/* Such a draft would run with the wrong embedding of its mask token, and accept fewer tokens. */
static bool reject_mask_embedding(const checkpoint *files, error_msg *err) {
    char *path = mem_format("%s/" MASK_EMBEDDING_FILE, checkpoint_get_directory(files));
    bool has_file = !checkpoint_get_gguf_metadata(files) && file_exists(path);
    free(path);
    return !has_file ||
           error_set(err, "the draft has a " MASK_EMBEDDING_FILE ", which gallop does not read");
}

static bool configure(const checkpoint *files, const model_config *target, draft_source *out,
                      error_msg *err) {
    dflash_config *c = out->config = mem_alloc(1, sizeof *c);
    if (!reject_mask_embedding(files, err) ||
        !dflash_config_read(checkpoint_get_config(files), target, c, err))
        return false;
    /* At the full vocabulary, a draft may store an LM head or rely on the target's. */
    if (!c->lm_head_row_count && checkpoint_has_tensor(files, "lm_head.weight"))
        c->lm_head_row_count = target->vocab_size;
    out->layers = c->layers;
    out->block_size = c->block_size;
    out->placeholder_token = c->mask_token;
    out->has_own_lm_head = c->lm_head_row_count > 0;
    out->first_aux_layer = c->aux_layers[0];
    for (int32_t i = 1; i < c->aux_layer_count; i++)
        out->first_aux_layer = MIN(out->first_aux_layer, c->aux_layers[i]);
    return true;
}

static void extend_limits(const draft_source *source, bool is_last_stage, backend_limits *limits) {
    const dflash_config *c = source->config;
    limits->buffers[BUFFER_AUX_HIDDEN].width = c->layers.hidden_size;
    if (!is_last_stage) return;
    layer_extend_limits(&c->layers, limits);
    if (c->conv_kernel_size) limits->buffers[BUFFER_SUBLAYER].width = c->layers.hidden_size;
    limits->buffers[BUFFER_CONV_KERNELS].width = dflash_config_get_conv_size(c);
    limits->buffers[BUFFER_SELECTOR_FEATURES].width = c->selector_rank;
    limits->has_edge_scores = c->selector_rank > 0;
}

const draft_type draft_dflash = {
    .name = "DFlash",
    .matches = dflash_config_is_draft,
    .configure = configure,
    .extend_limits = extend_limits,
    .load = load,
    .destroy = destroy,
    .read_target_layer = read_target_layer,
    .propose = propose,
};
