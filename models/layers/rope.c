#include "models/layers/rope.h"

#include <math.h>

#include "base/mem.h"

typedef struct {
    const cJSON *json;
    float theta, factor;
    int32_t original_max_positions;
    int32_t *max_positions;
} rope_settings;

static float clamp_unit(float x) {
    return fminf(fmaxf(x, 0), 1);
}

static bool scale_linear(const rope_settings *s, rope_config *c, error_msg *) {
    for (int32_t i = 0; i < c->rotary_dim / 2; i++) c->frequencies[i] /= s->factor;
    return true;
}

static bool scale_llama3(const rope_settings *s, rope_config *c, error_msg *err) {
    float low = 1, high = 4;
    if (!json_read_float(s->json, "low_freq_factor", 0, 1e6, &low, err) ||
        !json_read_float(s->json, "high_freq_factor", low + 1e-6, 1e6, &high, err)) {
        return false;
    }
    for (int32_t i = 0; i < c->rotary_dim / 2; i++) {
        float f = c->frequencies[i];
        float smooth_factor =
            clamp_unit((s->original_max_positions * f / (2 * (float)M_PI) - low) / (high - low));
        c->frequencies[i] = (1 - smooth_factor) * f / s->factor + smooth_factor * f;
    }
    return true;
}

/* The frequency index that completes rotation_count rotations over original_max_positions. */
static float find_yarn_correction_dim(const rope_settings *s, int32_t rotary_dim,
                                      float rotation_count) {
    return (float)(rotary_dim * log(s->original_max_positions / (2 * M_PI * rotation_count)) /
                   (2 * log((double)s->theta)));
}

/* The default of attention_factor. As in transformers, mscale and mscale_all_dim apply only
 * together. */
static bool read_yarn_default_scale(const rope_settings *s, float *scale, error_msg *err) {
    float mscale = 0, mscale_all_dim = 0, slope = 0.1f * logf(s->factor);
    if (!json_read_float(s->json, "mscale", 0, 1e3, &mscale, err) ||
        !json_read_float(s->json, "mscale_all_dim", 0, 1e3, &mscale_all_dim, err)) {
        return false;
    }
    bool has_both = mscale > 0 && mscale_all_dim > 0;
    *scale = has_both ? (1 + mscale * slope) / (1 + mscale_all_dim * slope) : 1 + slope;
    return true;
}

static bool scale_yarn(const rope_settings *s, rope_config *c, error_msg *err) {
    float beta_fast = 32, beta_slow = 1, scale_multiplier = 1;
    bool truncate = true;
    if (!read_yarn_default_scale(s, &c->scale, err) ||
        !json_read_float(s->json, "beta_fast", 1e-6, 1e6, &beta_fast, err) ||
        !json_read_float(s->json, "beta_slow", 1e-6, 1e6, &beta_slow, err) ||
        !json_read_float(s->json, "attention_factor", 0, 1e3, &c->scale, err) ||
        !json_read_float(s->json, "attn_factor", 0, 1e3, &scale_multiplier, err) ||
        !json_read_bool(s->json, "truncate", &truncate, err)) {
        return false;
    }
    c->scale *= scale_multiplier; /* As in SGLang; transformers ignores attn_factor. */
    float low = find_yarn_correction_dim(s, c->rotary_dim, beta_fast),
          high = find_yarn_correction_dim(s, c->rotary_dim, beta_slow);
    low = fmaxf(truncate ? floorf(low) : low, 0);
    high = fminf(truncate ? ceilf(high) : high, c->rotary_dim - 1);
    for (int32_t i = 0; i < c->rotary_dim / 2; i++) {
        float ramp = clamp_unit((i - low) / fmaxf(high - low, 0.001f));
        c->frequencies[i] *= 1 - ramp + ramp / s->factor;
    }
    *s->max_positions =
        (int32_t)fminf(fmaxf(*s->max_positions, s->original_max_positions * s->factor), 1 << 24);
    return true;
}

/* For text tokens all three axes of multimodal RoPE have the same position, so mrope_section has no
 * effect. The keys that end in _attention give parameters per layer type. */
#define ROPE_KEYS                                                                                  \
    "type rope_type rope_theta original_max_position_embeddings partial_rotary_factor "            \
    "mrope_section mrope_interleaved use_fope=false rope_dim= full_attention= "                    \
    "sliding_attention= linear_attention= "

static const struct {
    const char *type, *keys;
    bool (*scale_frequencies)(const rope_settings *s, rope_config *c, error_msg *err);
} ROPE_TYPES[] = {
    {"default", ROPE_KEYS, nullptr},
    {"mrope", ROPE_KEYS, nullptr},
    {"linear", ROPE_KEYS "factor ", scale_linear},
    {"llama3", ROPE_KEYS "factor low_freq_factor high_freq_factor ", scale_llama3},
    {"yarn",
     ROPE_KEYS "factor beta_fast beta_slow attention_factor attn_factor truncate "
               "extrapolation_factor=1 mscale mscale_all_dim ",
     scale_yarn},
};

static bool read_rotary_dim(const cJSON *const *objects, size_t object_count, int32_t head_dim,
                            rope_config *c, error_msg *err) {
    float fraction = 0.25f;
    for (size_t i = 0; i < object_count; i++) {
        if (!json_read_float(objects[i], "partial_rotary_factor", 0.05, 1, &fraction, err))
            return false;
    }
    c->rotary_dim = (int32_t)((float)head_dim * fraction);
    return c->rotary_dim % 2 == 0 ||
           error_set(err, "partial_rotary_factor * head_dim must be even");
}

/* As in transformers, only YaRN has a default: the ratio of the two context lengths. */
static bool require_factor(rope_settings *s, const char *type, error_msg *err) {
    if (json_get(s->json, "factor")) return true;
    if (strcmp(type, "yarn") != 0)
        return error_set(err, "%s.factor is missing; rope_type %s requires it", s->json->string,
                         type);
    s->factor = (float)*s->max_positions / (float)s->original_max_positions;
    return s->factor >= 1 ||
           error_set(err,
                     "%s.factor is missing, and max_position_embeddings (%d) is less than "
                     "original_max_position_embeddings (%d)",
                     s->json->string, *s->max_positions, s->original_max_positions);
}

bool rope_read_config(const cJSON *json, int32_t head_dim, bool is_partial, int32_t *max_positions,
                      ignored_keys *ignored, rope_config *out, error_msg *err) {
    *out = (rope_config){.rotary_dim = head_dim, .scale = 1};
    /* As in transformers, rope_scaling overrides rope_parameters, and a nested rope_theta overrides
     * the top-level one. */
    const cJSON *parameters = json_get(json, "rope_parameters");
    const cJSON *scaling = json_get(json, "rope_scaling");
    if (cJSON_IsObject(scaling) && !scaling->child) scaling = nullptr;
    rope_settings s = {.json = scaling ? scaling : parameters,
                       .theta = 10000,
                       .factor = 1,
                       .original_max_positions = *max_positions,
                       .max_positions = max_positions};
    if (s.json && !cJSON_IsObject(s.json)) {
        return error_set(err, "%s must be an object", s.json->string);
    }
    const char *type = "default";
    const cJSON *const objects[] = {json, parameters, scaling};
    for (size_t i = 0; i < COUNT_OF(objects); i++) {
        if (!json_read_float(objects[i], "rope_theta", 1.001, 1e12, &s.theta, err) ||
            !json_read_int(objects[i], "original_max_position_embeddings", 1, 1 << 24,
                           &s.original_max_positions, err)) {
            return false;
        }
    }
    /* For this key alone, transformers prefers the top level. */
    if (!json_read_int(json, "original_max_position_embeddings", 1, 1 << 24,
                       &s.original_max_positions, err) ||
        !json_read_text(s.json, "type", &type, err) ||
        !json_read_text(s.json, "rope_type", &type, err) ||
        !json_read_float(s.json, "factor", 1, 1e4, &s.factor, err)) {
        return false;
    }
    size_t type_index = 0;
    while (type_index < COUNT_OF(ROPE_TYPES) && strcmp(ROPE_TYPES[type_index].type, type) != 0)
        type_index++;
    if (type_index == COUNT_OF(ROPE_TYPES)) {
        return error_set(err, "rope_type is %s; gallop implements default, linear, llama3 and yarn",
                         type);
    }
    const cJSON *rotary_fraction = is_partial ? nullptr : json_get(s.json, "partial_rotary_factor");
    if (!config_keys_check(s.json, ROPE_TYPES[type_index].keys, ignored, err) ||
        (rotary_fraction &&
         !config_keys_check_value("partial_rotary_factor=1 ", rotary_fraction->string,
                                  rotary_fraction, err))) {
        return false;
    }
    if (is_partial && !read_rotary_dim(objects, COUNT_OF(objects), head_dim, out, err))
        return false;
    for (int32_t i = 0; i < out->rotary_dim / 2; i++) {
        out->frequencies[i] = 1 / powf(s.theta, (float)(2 * i) / (float)out->rotary_dim);
    }
    return !ROPE_TYPES[type_index].scale_frequencies ||
           (require_factor(&s, type, err) &&
            ROPE_TYPES[type_index].scale_frequencies(&s, out, err));
}
