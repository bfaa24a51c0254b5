/* config.h: the hyperparameters of a stack of decoder layers, from a transformers config. */
#pragma once
#include "checkpoint/config_keys.h"
#include "models/layers/rope.h"

constexpr int CONFIG_MAX_LAYERS = 256;
constexpr int CONFIG_MAX_HEAD_DIM = ROPE_MAX_DIM;

/* The defaults of head_dim in transformers' config classes. */
constexpr int CONFIG_DERIVED_HEAD_DIM = 0; /* hidden_size / num_attention_heads */
constexpr int CONFIG_QWEN3_HEAD_DIM = 128;
constexpr int CONFIG_QWEN3_5_HEAD_DIM = 256;

/* Keys of any transformers config that do not affect the logits, or that the checkpoint reader and
 * the text front end read. For the syntax, see config_keys.h. */
#define CONFIG_METADATA_KEYS                                                                       \
    "architectures model_type auto_map transformers_version dtype torch_dtype "                    \
    "quantization_config compression_config tie_word_embeddings bos_token_id eos_token_id "        \
    "pad_token_id use_cache initializer_range attention_dropout attn_implementation "              \
    "output_attentions output_hidden_states return_dict chunk_size_feed_forward id2label "         \
    "label2id problem_type is_encoder_decoder=false quantization= "

/* Keys common to the Qwen2 and Qwen3 model types. */
#define CONFIG_QWEN_KEYS "use_sliding_window dual_chunk_attention_config= "

/* Names of a target's embedding and final norm tensors, and the prefix of its layers. */
typedef struct {
    const char *embedding, *final_norm, *layers;
} config_tensor_names;
#define CONFIG_TENSOR_NAMES(prefix)                                                                \
    ((config_tensor_names){prefix "embed_tokens.weight", prefix "norm.weight", prefix "layers"})

typedef struct {
    int32_t layer_count, hidden_size, intermediate_size, vocab_size;
    int32_t head_count, kv_head_count, head_dim;
    int32_t max_positions;
    float norm_epsilon;
    rope_config rope;
    bool has_tied_lm_head, has_qk_norm, has_qkv_bias;
    config_tensor_names names;
    ignored_keys ignored;

    /* MoE; all zero in a dense model. */
    int32_t expert_count, active_expert_count, expert_size, shared_expert_size;
    bool renormalizes_routing_weights;
    bool is_moe_layer[CONFIG_MAX_LAYERS];

    /* Gated DeltaNet hybrids; all zero in other models. */
    int32_t delta_key_heads, delta_value_heads;
    bool is_recurrent[CONFIG_MAX_LAYERS];
    bool has_attention_gate;
    float norm_offset;         /* added to the stored RMSNorm weights */
    bool has_gguf_conventions; /* A_log holds -exp(A_log); key heads are tiled over value heads */
} model_config;

/* The number of Gated DeltaNet layers in [first, end). */
int32_t config_count_recurrent_layers(const model_config *c, int32_t first, int32_t end);

/* Reads the keys that all families share. `model_keys` is the key list of the caller's model type,
 * and overrides the shared one. Keys in neither list are appended to out->ignored.
 * `default_head_dim` applies if head_dim is absent. */
bool config_read(const cJSON *json, const char *model_keys, int32_t default_head_dim,
                 model_config *out, error_msg *err);

/* The first entry of `architectures`, or nullptr. */
const char *config_get_architecture(const cJSON *json);
/* Whether `list`, in which every word is followed by a space, contains `word`. */
bool config_list_contains(const char *list, const char *word);
/* Reads the required integer `key`, which must be in [1, max]. */
bool config_require_int(const cJSON *json, const char *key, int32_t max, int32_t *out,
                        error_msg *err);
