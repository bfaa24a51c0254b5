/* file_names.h: parses and validates the names of a model's files. */
#pragma once
#include "base/json.h"

/* A draft's replacement for the embedding of its mask token. */
#define MASK_EMBEDDING_FILE "mask_embedding.pt"

bool file_name_has_suffix(const char *name, const char *suffix); /* Ignores case. */
/* Whether the untrusted `name` is a relative path with no empty, "." or ".." component. */
bool file_name_is_safe_relative(const char *name);

/* A GGUF model is STEM.gguf, or is split into parts named like STEM-00001-of-00003.gguf. */
typedef struct {
    size_t stem_length;       /* 0 if the name has neither form */
    int32_t part, part_count; /* from 1; both 0 if it is not split */
} gguf_name;

gguf_name gguf_name_parse(const char *name);
/* The name of part `part` of the split model that `name` belongs to; the caller frees it. */
char *gguf_name_format_part(const char *name, int32_t part);
/* Selects the key of `files` that equals `quant` or whose stem ends in it, such as Q4_K_M. If
 * `quant` is nullptr, selects the only model, or else Q4_K_M. Sidecars (mmproj, MTP, drafts) are
 * skipped, except that `is_draft` selects the DFlash files if there are any. Unless exactly one
 * model matches, fails and lists the candidates. */
const char *gguf_name_select(const cJSON *files, const char *quant, bool is_draft, error_msg *err);
