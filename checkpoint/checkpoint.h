/* checkpoint.h: presents a model's files as a transformers config and tensors with transformers
 * names. Every error names the file. Only one thread at a time may get tensors. */
#pragma once
#include "base/json.h"
#include "kernels/quantization/weights.h"

typedef struct checkpoint checkpoint;

typedef enum {
    CHECKPOINT_WEIGHTS, /* the stored tensors */
    /* Needs only the config, and `path` may be that file. Every requested tensor is synthesized in
       the config's dtype, with values that are seeded by its name and keep activations finite. */
    CHECKPOINT_RANDOM,
    CHECKPOINT_SHAPES, /* as CHECKPOINT_RANDOM but without data, for memory planning */
} checkpoint_mode;

/* `path` is a local directory or GGUF file; hub.h resolves a hub name to one. Reads headers only. A
 * GGUF file provides its stored tensors in CHECKPOINT_SHAPES too, and fails in CHECKPOINT_RANDOM.
 */
checkpoint *checkpoint_open(const char *path, checkpoint_mode mode, error_msg *err);
void checkpoint_close(checkpoint *c); /* Accepts nullptr. */

const cJSON *checkpoint_get_config(const checkpoint *c);
const char *checkpoint_get_config_path(const checkpoint *c); /* For messages. */
const char *checkpoint_get_directory(const checkpoint *c);   /* For the tokenizer's files. */
/* A GGUF file's metadata as one flat object; nullptr for other formats. The tokenizer's arrays are
 * present only in CHECKPOINT_SHAPES; other modes replace each with its length. */
const cJSON *checkpoint_get_gguf_metadata(const checkpoint *c);

/* Whether the files contain this tensor; false for a synthesized one. */
bool checkpoint_has_tensor(const checkpoint *c, const char *name);
/* Gets a view of the tensor, whose last dimension must be column_count and whose other dimensions
 * must multiply to row_count. The view is valid until the next call of this function or of
 * checkpoint_close, which also releases its pages from this process's resident memory. */
bool checkpoint_get_tensor(checkpoint *c, const char *name, int32_t row_count, int32_t column_count,
                           weight_view *out, error_msg *err);
/* As checkpoint_get_tensor, but skips generating random values, so out->data may be nullptr. */
bool checkpoint_get_tensor_shape(checkpoint *c, const char *name, int32_t row_count,
                                 int32_t column_count, weight_view *out, error_msg *err);
/* Reads a vector of n integers; zeros if it is synthesized. If `out` is nullptr, checks only the
 * shape. */
bool checkpoint_read_integers(checkpoint *c, const char *name, int32_t n, int32_t *out,
                              error_msg *err);
/* Marks every tensor whose name starts with `prefix` as used. */
void checkpoint_ignore_tensors(checkpoint *c, const char *prefix);
/* Fails if a stored tensor was neither requested nor ignored. Requesting a tensor reads no data, so
 * a loader can validate a whole checkpoint before it loads a range of layers. */
bool checkpoint_check_unused_tensors(const checkpoint *c, error_msg *err);
