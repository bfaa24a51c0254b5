/* model_source.h: the checkpoints and parsed configs of a target and its draft, before loading. */
#pragma once
#include "checkpoint/checkpoint.h"
#include "kernels/backend.h"
#include "models/draft.h"
#include "models/family.h"

typedef struct {
    checkpoint *files;
    const model_family *family;
    model_config config;
    checkpoint *draft_files; /* nullptr without a draft */
    draft_source draft;

    /* The caller may set these after opening; see weight_loader.h. */
    weight_type quantize_to;
    bool quantize_draft; /* layers to Q4_0; the input projection and an LM head copy to Q8_0 */
    bool kv_8bit;
} model_source;

/* `draft_path` may be nullptr. Close *source whether or not this succeeds. */
bool model_source_open(model_source *source, const char *path, const char *draft_path,
                       checkpoint_mode mode, error_msg *err);
/* Logs one line for each config that has ignored keys. The files must be open. */
void model_source_log_ignored_keys(const model_source *source);
/* Closes the files; the target's config and the draft's common fields stay readable. */
void model_source_close(model_source *source);

/* The backend limits that the model's shapes determine, for the stage that ends at end_layer. */
backend_limits model_source_get_limits(const model_source *source, int32_t end_layer);

typedef struct {
    backend_buffer items[BACKEND_MAX_BUFFERS];
    int32_t count;
} buffer_list;

/* The float32 buffers, each hidden_size wide, that cross a stage boundary before `layer`. */
buffer_list model_source_get_live_buffers(const model_source *source, int32_t layer);
