/* model.h: a contiguous range of the target's layers on one backend. The range that starts at layer
 * 0 has the embedding; the one that ends at the last layer has the LM head and the draft. */
#pragma once
#include "models/model_source.h"

typedef struct model model;

typedef struct {
    int32_t first, end;
} layer_range;

typedef struct {
    size_t weights, draft;
    size_t kv_per_token, draft_kv_per_token;
    /* Parts of `weights`. read_per_step: the bytes that one token reads, which exclude an untied
     * embedding table and inactive experts. experts: the bytes of all routed experts. */
    size_t read_per_step, experts;
    bool draft_shares_lm_head; /* if so, each speculative step reads it twice */
} model_bytes;

/* Computes the bytes that model_load would allocate. Checks tensor shapes; reads no weights. */
bool model_measure(const model_source *source, layer_range layers, const backend_platform *platform,
                   model_bytes *out, error_msg *err);
/* Fails if a tensor of the target or the draft is missing, unknown or of the wrong shape. */
bool model_check(const model_source *source, const backend_platform *platform, error_msg *err);

/* `source` and `backend` must outlive the result, though the source's files may be closed. */
model *model_load(const model_source *source, layer_range layers, compute_backend *backend,
                  error_msg *err);
void model_destroy(model *m); /* Accepts nullptr. */

/* Starts a step, as backend.submit does. If the range starts after layer 0, the buffers of
 * model_source_get_live_buffers must hold the previous stage's output. */
void model_submit(model *m, const batch_header *batch, step_result *result);
bool model_wait(model *m, error_msg *err);
/* model_submit, then model_wait. */
bool model_step(model *m, const batch_header *batch, step_result *result, error_msg *err);
