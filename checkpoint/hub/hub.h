/* hub.h: resolves a model name to a local path, in two steps, so that the caller can reject a
 * config before any weight is downloaded. Hugging Face repositories are stored in the standard hub
 * cache, shared with the Python clients. Progress goes to stderr. */
#pragma once
#include "base/error.h"

typedef enum {
    HUB_ALL_FILES,
    HUB_NO_WEIGHTS, /* config, tokenizer and template only; of a GGUF model, its header */
} hub_scope;

typedef struct {
    const char *name;     /* an existing path, owner/repo or owner/repo:QUANT */
    const char *revision; /* a branch, tag or commit; nullptr means main. A path ignores it. */
    hub_scope scope;
    bool is_draft; /* selects the DFlash file in a repository that also has its target */
} hub_query;

typedef struct hub_model hub_model;

/* Downloads everything but the weights, from the revision's current commit. Uses the cached commit
 * if the hub is unreachable or the user edited a metadata file of that commit. The query's strings
 * must outlive the result. */
hub_model *hub_open(hub_query query, error_msg *err);
/* Whether hub_download_weights has anything to download, or hub_get_path is a temporary file. */
bool hub_is_provisional(const hub_model *m);
/* Does nothing in HUB_NO_WEIGHTS, or if the weights are present. */
bool hub_download_weights(hub_model *m, error_msg *err);
/* The path for checkpoint_open; without the weights, only for CHECKPOINT_SHAPES. It is valid until
 * hub_download_weights or hub_close. */
const char *hub_get_path(const hub_model *m);
/* Replaces a temporary directory in the message by the repository's name. */
void hub_rewrite_error(const hub_model *m, error_msg *err);
void hub_close(hub_model *m); /* Accepts nullptr. */
