/* draft.h: the interface between the target and a draft model.
 *
 * A draft reads the target's hidden states through BUFFER_AUX_HIDDEN. After the target has sampled,
 * it verifies the step's trees and proposes the next ones, in the same backend step. Each type of
 * draft is in drafts/, listed in draft.c. */
#pragma once
#include "models/config.h"
#include "models/weight_loader.h"

typedef struct draft_type draft_type;
typedef struct draft_model draft_model; /* defined by each type */

/* The fields of a draft's config that the target and the engine read. All zeros means no draft. */
typedef struct {
    const draft_type *type;
    model_config layers; /* the shape of its own decoder layers */
    /* Rows per draft block: the anchor token, then placeholder_token in every other row. */
    int32_t block_size, placeholder_token;
    int32_t first_aux_layer; /* the first target layer after which BUFFER_AUX_HIDDEN holds data */
    bool has_own_lm_head;
    void *config; /* specific to the draft type; released with free() */
} draft_source;

/* The part of the target that shares a pipeline stage with the draft. */
typedef struct {
    int32_t first_layer, end_layer;
    bool is_last_stage;
    const backend_matrix *embedding, *lm_head; /* on the last stage */
    /* The type for the draft's decoder layers; other matrices use the loader's quantize_to. */
    weight_type layer_weight_type;
} draft_target;

struct draft_type {
    const char *name;
    bool (*matches)(const cJSON *json);
    /* Reads the config into *out, and checks that the draft is compatible with `target`. */
    bool (*configure)(const checkpoint *files, const model_config *target, draft_source *out,
                      error_msg *err);
    /* Declares the draft's buffers on a stage, and raises the other limits as it requires. */
    void (*extend_limits)(const draft_source *source, bool is_last_stage, backend_limits *limits);
    /* Never nullptr; a failure sets loader->failed. The result does not borrow `source`. */
    draft_model *(*load)(weight_loader *loader, const draft_source *source,
                         const draft_target *target);
    void (*destroy)(draft_model *draft);

    /* Called after each target layer, whose output is in BUFFER_HIDDEN. */
    void (*read_target_layer)(const draft_model *draft, compute_backend *backend, int32_t layer);
    /* Called on the last stage after verify_tree. Updates the draft's KV cache, and builds the
     * batch's draft trees. */
    void (*propose)(const draft_model *draft, compute_backend *backend, const batch_header *batch);
};

extern const draft_type draft_dflash;

/* The type that a config.json describes, or nullptr. */
const draft_type *draft_find_type(const cJSON *json);
/* Fails if `files` is not a draft for `target`. The caller frees out->config, even on failure. */
bool draft_configure(const checkpoint *files, const model_config *target, draft_source *out,
                     error_msg *err);
