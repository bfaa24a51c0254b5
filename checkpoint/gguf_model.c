#include "checkpoint/gguf_model.h"

#include <stdio.h>

#include "checkpoint/config_keys.h"
#include "checkpoint/file_names.h"

constexpr int MAX_EXPERT_TENSORS = 1 << 18;
constexpr int MAX_BLOCKS = 512;

typedef struct {
    const char *gguf, *transformers;
} name_mapping;

typedef struct {
    const char *name, *class_name, *model_type;
    const char *keys; /* read by llama.cpp and not in a name_mapping table; see config_keys.h */
    bool has_interleaved_rope; /* Q and K rows are permuted for interleaved (GPT-J) RoPE */
    bool is_draft;
} architecture;

/* Code below translates the keys that have no listed values, or they do not affect the logits. */
#define SHARED_KEYS                                                                                \
    "nextn_predict_layers rope.dimension_count rope.dimension_sections rope.scaling.finetuned "    \
    "expert_group_used_count expert_group_count=0|1 pooling_type=0 rope.section_order=tyxz "       \
    "rope.scaling.attn_factor=1 rope.scaling.alpha=0 embedding_length_out=0 "                      \
    "classifier.output_labels= decision.labels= "
#define DENSE_KEYS SHARED_KEYS "expert_count=0 "
#define HYBRID_KEYS "ssm.inner_size attention.recurrent_layers "
#define DRAFT_KEYS                                                                                 \
    DENSE_KEYS "target_layers attention.sliding_window_pattern has_confidence_head "               \
               "attention.scale=0 attention.value_scale=0|1 hyper_connection.count=0 "             \
               "attention.key_length_swa= attention.value_length_swa= rope.dimension_count_swa= "

/* Keys without an architecture prefix. */
static const char GLOBAL_KEYS[] = "prism.hadamard.version= lilicorr.hidden_size= ";

static const architecture architectures[] = {
    {"llama", "LlamaForCausalLM", "llama", DENSE_KEYS, .has_interleaved_rope = true},
    {"qwen2", "Qwen2ForCausalLM", "qwen2", DENSE_KEYS},
    {"qwen3", "Qwen3ForCausalLM", "qwen3", DENSE_KEYS},
    {"qwen3moe", "Qwen3MoeForCausalLM", "qwen3_moe", SHARED_KEYS},
    {"qwen35", "Qwen3_5ForCausalLM", "qwen3_5_text", DENSE_KEYS HYBRID_KEYS},
    {"qwen35moe", "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", SHARED_KEYS HYBRID_KEYS},
    {"dflash", "DFlashDraftModel", "qwen3", DRAFT_KEYS, .is_draft = true},
};

/* Keys without their architecture prefix. config_read validates the values. */
static const name_mapping config_keys[] = {
    {"block_count", "num_hidden_layers"},
    {"context_length", "max_position_embeddings"},
    {"embedding_length", "hidden_size"},
    {"feed_forward_length", "intermediate_size"},
    {"vocab_size", "vocab_size"},
    {"attention.head_count", "num_attention_heads"},
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.key_length", "head_dim"},
    {"attention.value_length", "v_head_dim"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"attention.causal", "is_causal"},
    {"rope.freq_base", "rope_theta"},
    {"expert_count", "num_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
    {"full_attention_interval", "full_attention_interval"},
    {"ssm.conv_kernel", "linear_conv_kernel_dim"},
    {"ssm.state_size", "linear_key_head_dim"},
    {"ssm.group_count", "linear_num_key_heads"},
    {"ssm.time_step_rank", "linear_num_value_heads"},
};

static const name_mapping draft_keys[] = {
    {"attention.sliding_window", "sliding_window"},
    {"hidden_activation", "hidden_act"},
    {"sample_from_anchor", "sample_from_anchor"},
    {"block_size", "block_size"},
    {"conv_kernel_size", "conv_kernel_size"},
    {"conv_group_size", "conv_group_size"},
    {"selector_rank", "selector_rank"},
    {"selector_top_k", "selector_top_k"},
    {"embedding_scale", "input_embedding_scale"},
    {"logit_scale", "output_multiplier"},
    {"final_logit_softcapping", "final_logit_softcapping"},
};

/* rope.scaling.yarn_attn_factor is omitted: llama.cpp reads it only for Grok. */
static const name_mapping rope_scaling_keys[] = {
    {"rope.scaling.type", "rope_type"},
    {"rope.scaling.factor", "factor"},
    {"rope.scale_linear", "factor"},
    {"rope.scaling.yarn_truncate", "truncate"},
    {"rope.scaling.yarn_ext_factor", "extrapolation_factor"},
    {"rope.scaling.original_context_length", "original_max_position_embeddings"},
    {"rope.scaling.yarn_beta_fast", "beta_fast"},
    {"rope.scaling.yarn_beta_slow", "beta_slow"},
};

/* Tensor names without the ".weight" or ".bias" suffix, which is kept unless the new name ends in
 * '$'. In a target, every name except lm_head gets the prefix "model.". */
static const name_mapping model_tensors[] = {
    {"token_embd", "embed_tokens"},
    {"output_norm", "norm"},
    {"output", "lm_head"},
    {"rope_freqs", "rope_freqs"},
    {"fc", "fc"},
    {"enc.output_norm", "hidden_norm"},
    {"selector_predecessor", "candidate_selector.predecessor_codebook"},
    {"selector_successor", "candidate_selector.successor_codebook"},
    {"selector_hidden", "candidate_selector.hidden_projection"},
};

static const name_mapping layer_tensors[] = {
    {"attn_norm", "input_layernorm"},
    {"attn_q", "self_attn.q_proj"},
    {"attn_k", "self_attn.k_proj"},
    {"attn_v", "self_attn.v_proj"},
    {"attn_output", "self_attn.o_proj"},
    {"attn_q_norm", "self_attn.q_norm"},
    {"attn_k_norm", "self_attn.k_norm"},
    {"ffn_norm", "post_attention_layernorm"},
    {"ffn_gate", "mlp.gate_proj"},
    {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
    {"ffn_gate_inp", "mlp.gate"},
    {"ffn_gate_exps", "mlp.experts.#.gate_proj"},
    {"ffn_up_exps", "mlp.experts.#.up_proj"},
    {"ffn_down_exps", "mlp.experts.#.down_proj"},
    {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
    {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
    {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
    {"ffn_down_shexp", "mlp.shared_expert.down_proj"},
    {"ffn_gate_up_exps", "mlp.experts.gate_up_proj$"},
    {"post_attention_norm", "post_attention_layernorm"},
    {"attn_qkv", "linear_attn.in_proj_qkv"},
    {"attn_gate", "linear_attn.in_proj_z"},
    {"ssm_alpha", "linear_attn.in_proj_a"},
    {"ssm_beta", "linear_attn.in_proj_b"},
    {"ssm_conv1d", "linear_attn.conv1d"},
    {"ssm_norm", "linear_attn.norm"},
    {"ssm_out", "linear_attn.out_proj"},
    {"ssm_dt", "linear_attn.dt_bias$"},
    {"ssm_a", "linear_attn.A_log$"},
    {"attn_conv_base", "attention_conv.base_kernel$"},
    {"attn_conv_proj", "attention_conv.kernel_projection"},
    {"ffn_conv_base", "mlp_conv.base_kernel$"},
    {"ffn_conv_proj", "mlp_conv.kernel_projection"},
};

#define FIND(list, name, n) find_mapping(list, COUNT_OF(list), name, n)

static const name_mapping *find_mapping(const name_mapping *list, size_t count, const char *name,
                                        size_t n) {
    for (size_t i = 0; i < count; i++)
        if (strlen(list[i].gguf) == n && strncmp(list[i].gguf, name, n) == 0) return &list[i];
    return nullptr;
}

static const architecture *find_architecture(const cJSON *metadata, error_msg *err) {
    const char *name = json_get_text(metadata, "general.architecture");
    bytes known = {};
    const architecture *found = nullptr;
    for (size_t i = 0; i < COUNT_OF(architectures); i++) {
        if (name && strcmp(name, architectures[i].name) == 0) found = &architectures[i];
        bytes_printf(&known, "%s%s", i ? ", " : "", architectures[i].name);
    }
    if (!found)
        error_format(err, "the architecture is %s; gallop reads GGUF files of %s",
                     name ? name : "not given", known.data);
    bytes_free(&known);
    return found;
}

static const cJSON *get_architecture_key(const cJSON *metadata, const architecture *arch,
                                         const char *key) {
    char full[128];
    snprintf(full, sizeof full, "%s.%s", arch->name, key);
    return json_get(metadata, full);
}

static void copy_item(cJSON *object, const char *key, const cJSON *item) {
    if (item) cJSON_AddItemToObject(object, key, cJSON_Duplicate(item, true));
}

/* A size may be an array with one entry per layer, and 0 for layers that lack the module. Returns
 * the common nonzero value, or else `item` for config_read to validate. */
static const cJSON *get_uniform_value(const cJSON *item) {
    const cJSON *entry, *value = nullptr;
    cJSON_ArrayForEach (entry, item) {
        if (entry->valuedouble == 0) continue;
        if (value && entry->valuedouble != value->valuedouble) return item;
        value = entry;
    }
    return value ? value : item;
}

static bool copy_keys(const cJSON *metadata, const architecture *arch, cJSON *config,
                      error_msg *err) {
    cJSON *scaling = cJSON_AddObjectToObject(config, "rope_scaling");
    size_t prefix_length = strlen(arch->name);
    for (const cJSON *item = metadata->child; item; item = item->next) {
        if (!config_keys_check_value(GLOBAL_KEYS, item->string, item, err)) return false;
        if (strncmp(item->string, arch->name, prefix_length) != 0 ||
            item->string[prefix_length] != '.')
            continue;
        const char *key = item->string + prefix_length + 1;
        const name_mapping *plain = FIND(config_keys, key, strlen(key));
        const name_mapping *rope = FIND(rope_scaling_keys, key, strlen(key));
        if (!plain && arch->is_draft) plain = FIND(draft_keys, key, strlen(key));
        if (!config_keys_check_value(arch->keys, key, item, err)) return false;
        if (plain) {
            copy_item(config, plain->transformers, get_uniform_value(item));
        } else if (rope) {
            /* llama.cpp takes a factor of 0 to mean no scaling. */
            if (strcmp(rope->transformers, "factor") != 0 || item->valuedouble != 0)
                copy_item(scaling, rope->transformers, item);
        } else if (!config_keys_has_entry(arch->keys, key)) {
            cJSON_AddTrueToObject(config, item->string); /* config_read reports it as ignored. */
        }
    }
    const char *type = json_get_text(scaling, "rope_type");
    if (!type && json_get(scaling, "factor"))
        cJSON_AddStringToObject(scaling, "rope_type", "linear");
    else if (!type || strcmp(type, "none") == 0)
        cJSON_DeleteItemFromObject(config, "rope_scaling");
    else if (!json_get(scaling, "factor"))
        cJSON_AddNumberToObject(scaling, "factor", 1); /* llama.cpp's default */
    return true;
}

static bool is_flag_set(const cJSON *item) {
    return cJSON_IsTrue(item) || item->valuedouble != 0;
}

static void add_draft_keys(const cJSON *metadata, const architecture *arch, cJSON *config) {
    cJSON *draft = cJSON_AddObjectToObject(config, "dflash_config");
    copy_item(draft, "mask_token_id", json_get(metadata, "tokenizer.ggml.mask_token_id"));
    const cJSON *item, *aux_layers = get_architecture_key(metadata, arch, "target_layers");
    cJSON *ids = aux_layers ? cJSON_AddArrayToObject(draft, "target_layer_ids") : nullptr;
    cJSON_ArrayForEach (item, aux_layers)
        cJSON_AddItemToArray(ids, cJSON_CreateNumber(item->valuedouble - 1));

    const cJSON *pattern = get_architecture_key(metadata, arch, "attention.sliding_window_pattern");
    if (!pattern) return;
    cJSON_AddTrueToObject(config, "use_sliding_window");
    cJSON *types = cJSON_AddArrayToObject(config, "layer_types");
    cJSON_ArrayForEach (item, pattern) {
        bool is_sliding = is_flag_set(item);
        cJSON_AddItemToArray(
            types, cJSON_CreateString(is_sliding ? "sliding_attention" : "full_attention"));
    }
}

/* Adds the config keys that must be inferred from the tensors or from other metadata. */
static void add_implied_keys(const cJSON *metadata, const architecture *arch,
                             const tensor_table *table, cJSON *config) {
    bool is_dflash2 = arch->is_draft && json_get(config, "selector_rank");
    const char *class_name = is_dflash2 ? "DFlash2DraftModel" : arch->class_name;
    cJSON_AddItemToObject(config, "architectures", cJSON_CreateStringArray(&class_name, 1));
    cJSON_AddStringToObject(config, "model_type", arch->model_type);

    const stored_tensor *embedding = tensor_table_find(table, "token_embd.weight");
    const cJSON *tokens = json_get(metadata, "tokenizer.ggml.tokens");
    double token_count = cJSON_IsNumber(tokens) ? tokens->valuedouble : cJSON_GetArraySize(tokens);
    if (embedding) token_count = (double)tensor_get_row_count(embedding);
    if (!json_get(config, "vocab_size")) cJSON_AddNumberToObject(config, "vocab_size", token_count);
    copy_item(config, "eos_token_id", json_get(metadata, "tokenizer.ggml.eos_token_id"));
    if (arch->is_draft)
        add_draft_keys(metadata, arch, config);
    else
        cJSON_AddBoolToObject(config, "tie_word_embeddings",
                              !tensor_table_find(table, "output.weight"));
    /* GGUF has no key for this: llama.cpp always renormalizes. */
    if (strcmp(arch->name, "qwen3moe") == 0) cJSON_AddTrueToObject(config, "norm_topk_prob");
    const cJSON *value_size = get_architecture_key(metadata, arch, "ssm.inner_size");
    const cJSON *head_count = json_get(config, "linear_num_value_heads");
    if (value_size && head_count && head_count->valuedouble >= 1)
        cJSON_AddNumberToObject(config, "linear_value_head_dim",
                                value_size->valuedouble / head_count->valuedouble);
}

static bool read_head_dim(const cJSON *metadata, const architecture *arch, cJSON *config,
                          int32_t *head_dim, error_msg *err) {
    int32_t hidden_size = 2, head_count = 1;
    if (!json_read_int(config, "hidden_size", 1, INT32_MAX, &hidden_size, err) ||
        !json_read_int(config, "num_attention_heads", 1, hidden_size, &head_count, err))
        return false;
    *head_dim = hidden_size / head_count;
    if (!json_read_int(config, "head_dim", 1, 4096, head_dim, err)) return false;
    /* GGUF's default is hidden_size / head_count for every architecture, unlike transformers'. */
    if (!json_get(config, "head_dim")) cJSON_AddNumberToObject(config, "head_dim", *head_dim);
    const cJSON *rotary_dim = get_architecture_key(metadata, arch, "rope.dimension_count");
    if (rotary_dim && rotary_dim->valuedouble != *head_dim)
        cJSON_AddNumberToObject(config, "partial_rotary_factor",
                                rotary_dim->valuedouble / *head_dim);
    return true;
}

/* Multi-token prediction (MTP) layers come last and are included in block_count. gallop skips them.
 */
static bool skip_mtp_layers(const cJSON *metadata, const architecture *arch, cJSON *config,
                            tensor_table *table, error_msg *err) {
    const cJSON *mtp_layers = get_architecture_key(metadata, arch, "nextn_predict_layers");
    int64_t layer_count, mtp_layer_count;
    if (!mtp_layers) return true;
    if (!json_as_int(json_get(config, "num_hidden_layers"), 1, INT32_MAX, &layer_count) ||
        !json_as_int(mtp_layers, 0, layer_count - 1, &mtp_layer_count))
        return error_set(err, "%s leaves no layers to run", mtp_layers->string);
    layer_count -= mtp_layer_count;
    cJSON_ReplaceItemInObject(config, "num_hidden_layers", cJSON_CreateNumber((double)layer_count));
    for (size_t i = 0; i < table->tensors.n; i++) {
        stored_tensor *tensor = &table->tensors.items[i];
        tensor->is_used = strncmp(tensor->name, "blk.", 4) == 0 &&
                          strtol(tensor->name + 4, nullptr, 10) >= layer_count;
    }
    return true;
}

/* attention.recurrent_layers has a flag per block, MTP blocks included, or one flag for all. It
 * overrides full_attention_interval. */
static bool add_recurrent_layers(const cJSON *metadata, const architecture *arch, cJSON *config,
                                 error_msg *err) {
    const char *key = "attention.recurrent_layers";
    const cJSON *flags = get_architecture_key(metadata, arch, key);
    int64_t block_count, layer_count;
    if (!flags || !config_keys_has_entry(arch->keys, key)) return true;
    if (!json_as_int(get_architecture_key(metadata, arch, "block_count"), 1, MAX_BLOCKS,
                     &block_count) ||
        !json_as_int(json_get(config, "num_hidden_layers"), 1, block_count, &layer_count) ||
        (cJSON_IsArray(flags) && cJSON_GetArraySize(flags) != block_count))
        return error_set(err, "%s must have block_count entries, at most %d", flags->string,
                         MAX_BLOCKS);
    cJSON *types = cJSON_AddArrayToObject(config, "layer_types");
    for (int i = 0; i < layer_count; i++) {
        bool is_recurrent =
            is_flag_set(cJSON_IsArray(flags) ? cJSON_GetArrayItem(flags, i) : flags);
        cJSON_AddItemToArray(
            types, cJSON_CreateString(is_recurrent ? "linear_attention" : "full_attention"));
    }
    return true;
}

/* nullptr if the tensor is unknown. */
static char *make_transformers_name(const architecture *arch, const char *name) {
    const char *prefix = arch->is_draft ? "" : "model.", *layer = nullptr;
    int digit_count = strncmp(name, "blk.", 4) == 0 ? (int)strspn(name + 4, "0123456789") : 0;
    if (digit_count && name[4 + digit_count] == '.') {
        layer = name + 4;
        name = layer + digit_count + 1;
    }
    /* NVFP4 matrices have a global scale, and an activation scale. */
    static const name_mapping SUFFIXES[] = {{".weight", ".weight"},
                                            {".bias", ".bias"},
                                            {".scale", ".weight_scale_2"},
                                            {".input_scale", ".input_scale"}};
    const char *last_dot = strrchr(name, '.');
    const name_mapping *known_suffix =
        last_dot ? FIND(SUFFIXES, last_dot, strlen(last_dot)) : nullptr;
    const char *suffix = known_suffix ? known_suffix->transformers : "";
    size_t n = known_suffix ? (size_t)(last_dot - name) : strlen(name);
    const name_mapping *known = layer ? FIND(layer_tensors, name, n) : FIND(model_tensors, name, n);
    if (!known) return nullptr;
    int name_length = (int)strcspn(known->transformers, "$");
    if (known->transformers[name_length] && !strstr(suffix, "_scale")) suffix = "";
    if (layer)
        return mem_format("%slayers.%.*s.%.*s%s", prefix, digit_count, layer, name_length,
                          known->transformers, suffix);
    return mem_format("%s%s%s", strcmp(known->gguf, "output") == 0 ? "" : prefix,
                      known->transformers, suffix);
}

/* Splits a stacked expert tensor into one tensor per expert, replacing '#' with the expert's index.
 */
static bool unstack_experts(tensor_table *table, size_t index, error_msg *err) {
    stored_tensor stack = table->tensors.items[index];
    int64_t expert_count = stack.shape[0];
    if (stack.dim_count != (strstr(stack.name, "_scale") ? 1 : 3) || expert_count < 1 ||
        table->tensors.n + (size_t)expert_count > MAX_EXPERT_TENSORS)
        return error_set(err, "%s is not a stacked expert tensor, or has too many experts",
                         stack.name);
    int prefix_length = (int)strcspn(stack.name, "#");
    for (int64_t i = 0; i < expert_count; i++) {
        stored_tensor expert = stack;
        expert.name = mem_format("%.*s%d%s", prefix_length, stack.name, (int)i,
                                 stack.name + prefix_length + 1);
        expert.shape[0] = 1;
        expert.byte_count /= (size_t)expert_count;
        expert.data += expert.byte_count * (size_t)i;
        if (i == 0)
            table->tensors.items[index] = expert;
        else
            vec_push(&table->tensors, expert);
    }
    free(stack.name);
    return true;
}

static bool rename_tensors(const architecture *arch, int32_t head_dim, tensor_table *table,
                           error_msg *err) {
    for (size_t i = 0, n = table->tensors.n; i < n; i++) {
        stored_tensor *tensor = &table->tensors.items[i];
        char *name = make_transformers_name(arch, tensor->name);
        if (!name) continue;
        free(tensor->name);
        tensor->name = name;
        if (arch->has_interleaved_rope && (file_name_has_suffix(name, ".q_proj.weight") ||
                                           file_name_has_suffix(name, ".k_proj.weight"))) {
            if (head_dim % 2 || tensor_get_row_count(tensor) % head_dim)
                return error_set(err, "%s is not whole heads of %d rows", name, head_dim);
            tensor->interleaved_rows = head_dim;
        }
        if (strchr(name, '#') && !unstack_experts(table, i, err)) return false;
    }
    return tensor_table_sort(table, err);
}

cJSON *gguf_model_translate(const cJSON *metadata, tensor_table *table, error_msg *err) {
    const architecture *arch = find_architecture(metadata, err);
    cJSON *config = cJSON_CreateObject();
    int32_t head_dim;
    if (arch && tensor_table_sort(table, err) && copy_keys(metadata, arch, config, err) &&
        read_head_dim(metadata, arch, config, &head_dim, err) &&
        skip_mtp_layers(metadata, arch, config, table, err) &&
        add_recurrent_layers(metadata, arch, config, err)) {
        add_implied_keys(metadata, arch, table, config);
        if (rename_tensors(arch, head_dim, table, err)) return config;
    }
    cJSON_Delete(config);
    return nullptr;
}
