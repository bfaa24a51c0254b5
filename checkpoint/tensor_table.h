/* tensor_table.h: the tensors of a checkpoint's mapped files, by name. The readers of each file
 * format fill one; every tensor's bytes are known to lie inside its file. */
#pragma once
#include "base/error.h"
#include "base/mem.h"
#include "kernels/quantization/weights.h"

constexpr int TENSOR_MAX_DIMS = 8;

typedef struct {
    const char *path;
    const uint8_t *data;
    size_t n;
} mapped_file;

typedef struct {
    char *name;         /* owned by the table */
    const char *path;   /* of its file */
    char type_name[16]; /* the file format's name for the type */
    bool is_weight;     /* false if `type` has no value for that name */
    weight_type type;
    int32_t dim_count;
    int64_t shape[TENSOR_MAX_DIMS]; /* outermost first */
    const uint8_t *data;
    size_t byte_count;
    int32_t interleaved_rows; /* as in weight_view */
    bool is_used;             /* requested, or explicitly ignored */
} stored_tensor;

/* All zeros is empty. */
typedef struct {
    VEC(mapped_file) files;
    VEC(stored_tensor) tensors;
    VEC(const stored_tensor *) acquired; /* since the last release */
} tensor_table;

void tensor_table_free(tensor_table *t);
/* Maps a file until the table is freed. Rejects an empty file and a Git LFS pointer. */
bool tensor_table_map_file(tensor_table *t, const char *path, mapped_file *out, error_msg *err);
/* Fails unless the tensors from `first_index` on cover `body` exactly, with each one padded to
 * `alignment` bytes; the last one's padding is optional. A byte_count of 0 with a nonzero shape is
 * an unknown size, and extends to the next tensor. */
bool tensor_table_check_layout(tensor_table *t, size_t first_index, mapped_file body,
                               size_t alignment, error_msg *err);
/* Call after adding all tensors and before tensor_table_find. Fails on a duplicate name. */
bool tensor_table_sort(tensor_table *t, error_msg *err);
stored_tensor *tensor_table_find(const tensor_table *t, const char *name); /* Or nullptr. */

/* Marks the tensor as used and records it for tensor_table_release. Fails unless its last dimension
 * is column_count and its other dimensions multiply to row_count. */
bool tensor_table_acquire(tensor_table *t, stored_tensor *tensor, int64_t row_count,
                          int64_t column_count, error_msg *err);
/* Releases the pages of the acquired tensors from resident memory. */
void tensor_table_release(tensor_table *t);

/* The product of all dimensions but the last, or -1 if the tensor has over 2^56 values. */
int64_t tensor_get_row_count(const stored_tensor *tensor);
int64_t tensor_get_column_count(const stored_tensor *tensor);
/* One value of an I32 or I64 tensor of a safetensors file. */
int64_t tensor_get_integer(const stored_tensor *tensor, size_t index);

/* Releases n bytes from offset `first`, and the pages that share their page tables, from resident
 * memory. They are faulted in again if read. */
void mapped_file_release_pages(const mapped_file *file, size_t first, size_t n);
