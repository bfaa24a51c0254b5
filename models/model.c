#include "models/model.h"

#include "base/mem.h"
#include "models/layers/decoder_layer.h"

struct model {
    compute_backend *backend;
    layer_range range;
    bool is_last_stage;
    const backend_matrix *embedding, *lm_head;
    rms_norm final_norm;
    backend_kv_cache *kv;
    decoder_layer *layers; /* layers[0] is layer range.first */
    typeof(layer_forward) *forward_layer;
    const draft_type *draft_type; /* nullptr without a draft */
    draft_model *draft;
    model_bytes byte_count;
};

static void load_target(model *m, const model_source *source, weight_loader *loader) {
    const model_config *c = &source->config;
    int32_t layer_count = m->range.end - m->range.first;
    loader->norm_offset = c->norm_offset;
    if (m->range.first == 0 || (m->is_last_stage && (c->has_tied_lm_head || source->draft_files))) {
        m->embedding = weight_loader_load_matrix_min_q8(loader, c->names.embedding, c->vocab_size,
                                                        c->hidden_size);
    }
    size_t embedding_only_bytes = m->is_last_stage && c->has_tied_lm_head ? 0 : loader->byte_count;
    if (m->is_last_stage) {
        m->final_norm =
            weight_loader_load_norm(loader, c->names.final_norm, c->hidden_size, c->norm_epsilon);
        m->lm_head = c->has_tied_lm_head
                         ? m->embedding
                         : weight_loader_load_matrix_min_q8(loader, "lm_head.weight", c->vocab_size,
                                                            c->hidden_size);
    }
    layer_stack stack = layer_create_stack(loader, c, m->range.first, m->range.end);
    m->kv = stack.attention.qkv.kv.cache;
    m->forward_layer =
        source->family->forward_layer ? source->family->forward_layer : layer_forward;
    m->layers = mem_alloc((size_t)layer_count, sizeof *m->layers);
    for (int32_t i = 0; i < layer_count; i++) {
        weight_loader_set_prefix(loader, "%s.%d.", c->names.layers, m->range.first + i);
        decoder_layer *layer = &m->layers[i];
        *layer = layer_load(loader, c, &stack, m->range.first + i);
        if (source->family->load_layer)
            layer->family_weights = source->family->load_layer(loader, c);
        /* No draft reads the last layer's output. */
        layer->attention.is_last_layer = m->is_last_stage && i == layer_count - 1;
    }
    m->byte_count.weights = loader->byte_count;
    m->byte_count.experts = loader->expert_bytes;
    size_t inactive_expert_bytes = loader->expert_bytes / (size_t)MAX(c->expert_count, 1) *
                                   (size_t)(c->expert_count - c->active_expert_count);
    m->byte_count.read_per_step = loader->byte_count - embedding_only_bytes - inactive_expert_bytes;
    m->byte_count.kv_per_token = loader->kv_token_bytes;
}

/* The draft reads the whole LM head in every step, so it gets a Q8_0 copy if that is under 60% of
 * the stored size. */
static const backend_matrix *load_draft_lm_head(const model *m, const model_source *source,
                                                weight_loader *loader) {
    const model_config *c = &source->config;
    if (!source->quantize_draft || source->draft.has_own_lm_head ||
        source->quantize_to != WEIGHT_BF16)
        return m->lm_head;
    const char *name = c->has_tied_lm_head ? c->names.embedding : "lm_head.weight";
    weight_view stored;
    loader->failed = loader->failed || !checkpoint_get_tensor(source->files, name, c->vocab_size,
                                                              c->hidden_size, &stored, loader->err);
    if (loader->failed) return nullptr;
    weight_view copy = weight_make_quantized_view(&stored, WEIGHT_Q8_0);
    bool is_smaller = 5 * loader->platform->get_matrix_bytes(&copy) <
                      3 * loader->platform->get_matrix_bytes(&stored);
    return is_smaller ? weight_loader_create_matrix(loader, &copy) : m->lm_head;
}

/* With the demo draft and greedy decoding, a 4-bit LM head needed 5% more verification steps, and
 * 4-bit decoder layers 1.5% more. */
static void load_draft(model *m, const model_source *source, weight_loader *loader) {
    draft_target target = {m->range.first, m->range.end, m->is_last_stage, m->embedding,
                           .layer_weight_type = source->quantize_draft ? WEIGHT_Q4_0 : WEIGHT_BF16};
    if (source->quantize_draft) loader->quantize_to = WEIGHT_Q8_0;
    if (m->is_last_stage) {
        target.lm_head = load_draft_lm_head(m, source, loader);
        m->byte_count.draft_shares_lm_head = !loader->byte_count && !source->draft.has_own_lm_head;
    }
    m->draft_type = source->draft.type;
    m->draft = m->draft_type->load(loader, &source->draft, &target);
    m->byte_count.draft = loader->byte_count;
    m->byte_count.draft_kv_per_token = loader->kv_token_bytes;
}

static model *create_model(const model_source *source, layer_range layers,
                           const backend_platform *platform, compute_backend *backend,
                           error_msg *err) {
    model *m = mem_alloc(1, sizeof *m);
    *m = (model){.backend = backend,
                 .range = layers,
                 .is_last_stage = layers.end == source->config.layer_count};
    const weight_loader initial_loader = {
        .platform = platform, .backend = backend, .err = err, .kv_8bit = source->kv_8bit};
    weight_loader loader = initial_loader;
    loader.files = source->files;
    loader.quantize_to = source->quantize_to;
    load_target(m, source, &loader);
    if (backend && !loader.failed) weight_loader_log_expanded_types(&loader);
    if (source->draft_files && !loader.failed) {
        loader = initial_loader;
        loader.files = source->draft_files;
        load_draft(m, source, &loader);
    }
    if (!loader.failed) return m;
    model_destroy(m);
    return nullptr;
}

bool model_measure(const model_source *source, layer_range layers, const backend_platform *platform,
                   model_bytes *out, error_msg *err) {
    model *m = create_model(source, layers, platform, nullptr, err);
    if (!m) return false;
    *out = m->byte_count;
    model_destroy(m);
    return true;
}

bool model_check(const model_source *source, const backend_platform *platform, error_msg *err) {
    model_bytes unused;
    return model_measure(source, (layer_range){0, source->config.layer_count}, platform, &unused,
                         err) &&
           checkpoint_check_unused_tensors(source->files, err) &&
           (!source->draft_files || checkpoint_check_unused_tensors(source->draft_files, err));
}

model *model_load(const model_source *source, layer_range layers, compute_backend *backend,
                  error_msg *err) {
    return create_model(source, layers, backend->platform, backend, err);
}

void model_destroy(model *m) {
    if (!m) return;
    if (m->draft) m->draft_type->destroy(m->draft);
    for (int32_t i = 0; i < m->range.end - m->range.first; i++) free(m->layers[i].family_weights);
    free(m->layers);
    free(m);
}

static void forward(compute_backend *backend, const batch_header *batch, void *context) {
    const model *m = context;
    int32_t layer_count = m->range.end - m->range.first;
    if (batch->kv_copy_count && m->kv) backend->copy_kv(backend, m->kv);
    if (m->range.first == 0) {
        backend_output hidden = {BUFFER_HIDDEN, OUTPUT_STORE, &m->layers[0].input_norm};
        backend->embed(backend, PASS_TARGET, m->embedding, 1, hidden);
    }
    const rms_norm *final_norm = m->is_last_stage ? &m->final_norm : nullptr;
    for (int32_t i = 0; i < layer_count; i++) {
        const rms_norm *next_norm = i + 1 < layer_count ? &m->layers[i + 1].input_norm : final_norm;
        m->forward_layer(backend, PASS_TARGET, &m->layers[i], next_norm);
        if (m->draft) m->draft_type->read_target_layer(m->draft, backend, m->range.first + i);
    }
    if (!m->is_last_stage) return;
    if (batch->output_count)
        backend->sample(backend, (backend_input){BUFFER_HIDDEN, m->final_norm}, m->lm_head);
    if (!m->draft) return;
    backend->verify_tree(backend);
    m->draft_type->propose(m->draft, backend, batch);
}

void model_submit(model *m, const batch_header *batch, step_result *result) {
    m->backend->submit(m->backend, batch, forward, m, result);
}

bool model_wait(model *m, error_msg *err) {
    return m->backend->wait(m->backend, err);
}

bool model_step(model *m, const batch_header *batch, step_result *result, error_msg *err) {
    model_submit(m, batch, result);
    return model_wait(m, err);
}
