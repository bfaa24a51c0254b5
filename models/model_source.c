#include "models/model_source.h"

#include "base/log.h"
#include "base/mem.h"

static const model_family *find_family(const cJSON *json, error_msg *err) {
    if (!draft_find_type(json)) return family_find(json, err);
    error_format(err, "this is a draft; pass it as --draft, with its target model as MODEL");
    return nullptr;
}

/* Some checkpoints set tie_word_embeddings but store a different lm_head.weight; transformers then
 * uses the stored tensor. */
static bool untie_lm_head_if_different(model_source *source, error_msg *err) {
    model_config *c = &source->config;
    if (!c->has_tied_lm_head || !checkpoint_has_tensor(source->files, "lm_head.weight"))
        return true;
    const char *const names[] = {"lm_head.weight", c->names.embedding};
    size_t width = (size_t)c->hidden_size;
    float *rows = mem_alloc(2 * width, sizeof *rows);
    weight_view views[2];
    bool ok = true;
    /* Compare every row: fine-tuning a few added tokens changes only their rows. */
    for (int32_t row = 0; row < c->vocab_size && c->has_tied_lm_head && ok; row++) {
        for (size_t i = 0; i < 2 && ok; i++) {
            /* Getting the views again every 4096 rows releases the file pages read so far. */
            ok = row % 4096 || checkpoint_get_tensor(source->files, names[i], c->vocab_size,
                                                     c->hidden_size, &views[i], err);
            if (ok) weight_read_row(&views[i], row, rows + i * width);
        }
        c->has_tied_lm_head = memcmp(rows, rows + width, width * sizeof *rows) == 0;
    }
    free(rows);
    return ok;
}

/* A GGUF file stores Llama 3's RoPE scaling as one divisor per frequency. */
static bool apply_rope_frequency_divisors(model_source *source, error_msg *err) {
    const char *name = "model.rope_freqs.weight";
    model_config *c = &source->config;
    weight_view view;
    float divisors[COUNT_OF(c->rope.frequencies)];
    if (!checkpoint_has_tensor(source->files, name)) return true;
    if (!checkpoint_get_tensor(source->files, name, 1, c->head_dim / 2, &view, err)) return false;
    weight_read_row(&view, 0, divisors);
    for (int32_t i = 0; i < c->head_dim / 2; i++) c->rope.frequencies[i] /= divisors[i];
    return true;
}

bool model_source_open(model_source *source, const char *path, const char *draft_path,
                       checkpoint_mode mode, error_msg *err) {
    *source = (model_source){.files = checkpoint_open(path, mode, err)};
    if (!source->files) return false;
    const cJSON *json = checkpoint_get_config(source->files);
    source->family = find_family(json, err);
    if (!source->family || !source->family->configure(json, &source->config, err)) {
        return error_prefix(err, "%s", checkpoint_get_config_path(source->files));
    }
    if (source->family->adapt) source->family->adapt(source->files, &source->config);
    if (!untie_lm_head_if_different(source, err) || !apply_rope_frequency_divisors(source, err))
        return false;
    if (!draft_path) return true;
    source->draft_files = checkpoint_open(draft_path, mode, err);
    return source->draft_files &&
           draft_configure(source->draft_files, &source->config, &source->draft, err);
}

static void log_ignored_keys(const checkpoint *files, const model_config *config) {
    if (!*config->ignored.text) return;
    log_info("%s: ignoring unknown keys: %s", checkpoint_get_config_path(files),
             config->ignored.text);
}

void model_source_log_ignored_keys(const model_source *source) {
    log_ignored_keys(source->files, &source->config);
    log_ignored_keys(source->draft_files, &source->draft.layers);
}

void model_source_close(model_source *source) {
    checkpoint_close(source->files);
    checkpoint_close(source->draft_files);
    source->files = source->draft_files = nullptr;
    free(source->draft.config);
    source->draft.config = nullptr;
}

backend_limits model_source_get_limits(const model_source *source, int32_t end_layer) {
    backend_limits limits = {.hidden_size = source->config.hidden_size,
                             .vocab_size = source->config.vocab_size,
                             .has_lm_head = end_layer == source->config.layer_count,
                             .kv_8bit = source->kv_8bit,
                             .delta_key_heads = source->config.delta_key_heads,
                             .delta_value_heads = source->config.delta_value_heads};
    layer_extend_limits(&source->config, &limits);
    if (source->family->declare_buffers) source->family->declare_buffers(&source->config, &limits);
    if (source->draft.type)
        source->draft.type->extend_limits(&source->draft, limits.has_lm_head, &limits);
    limits.buffers[BUFFER_HIDDEN].width = limits.hidden_size;
    limits.buffers[BUFFER_QUERY] = limits.buffers[BUFFER_ATTENTION_OUTPUT] =
        (backend_buffer_shape){limits.q_size, BUFFER_TYPE_HEADS};
    return limits;
}

buffer_list model_source_get_live_buffers(const model_source *source, int32_t layer) {
    bool has_aux_hidden = source->draft.type && source->draft.first_aux_layer < layer;
    return (buffer_list){{BUFFER_HIDDEN, BUFFER_AUX_HIDDEN}, has_aux_hidden ? 2 : 1};
}
