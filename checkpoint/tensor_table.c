#include "checkpoint/tensor_table.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdckdint.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/bytes.h"

void tensor_table_free(tensor_table *t) {
    for (size_t i = 0; i < t->tensors.n; i++) free(t->tensors.items[i].name);
    for (size_t i = 0; i < t->files.n; i++) {
        munmap((void *)t->files.items[i].data, t->files.items[i].n);
        free((void *)t->files.items[i].path);
    }
    vec_free(&t->tensors);
    vec_free(&t->files);
    vec_free(&t->acquired);
}

static bool map_open_file(int fd, const char *path, mapped_file *out, error_msg *err) {
    struct stat status;
    if (fstat(fd, &status) != 0) return error_set(err, "%s: %s", path, strerror(errno));
    if (!S_ISREG(status.st_mode)) return error_set(err, "%s: not a regular file", path);
    if (status.st_size == 0) return error_set(err, "%s: is empty; download it again", path);
    void *data = mmap(nullptr, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (data == MAP_FAILED) return error_set(err, "%s: cannot map: %s", path, strerror(errno));
    *out = (mapped_file){mem_strdup(path), data, (size_t)status.st_size};
    return true;
}

bool tensor_table_map_file(tensor_table *t, const char *path, mapped_file *out, error_msg *err) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* Do not block on a FIFO. */
    if (fd < 0) return error_set(err, "%s: %s", path, strerror(errno));
    bool ok = map_open_file(fd, path, out, err);
    close(fd);
    if (!ok) return false;
    vec_push(&t->files, *out);

    static const char pointer[] = "version https://git-lfs";
    if (out->n >= sizeof pointer && memcmp(out->data, pointer, sizeof pointer - 1) == 0)
        return error_set(
            err, "%s: is a Git LFS pointer, not the weights; run `git lfs pull` in its directory",
            path);
    return true;
}

static int compare_ranges(const void *a, const void *b) {
    const stored_tensor *left = a, *right = b;
    if (left->data != right->data) return left->data < right->data ? -1 : 1;
    return (left->byte_count > right->byte_count) - (left->byte_count < right->byte_count);
}

bool tensor_table_check_layout(tensor_table *t, size_t first_index, mapped_file body,
                               size_t alignment, error_msg *err) {
    size_t count = t->tensors.n - first_index, end = 0;
    if (count) qsort(t->tensors.items + first_index, count, sizeof(stored_tensor), compare_ranges);
    bool is_end_known = true;
    for (size_t i = first_index; i < t->tensors.n; i++) {
        const stored_tensor *tensor = &t->tensors.items[i];
        size_t start = (size_t)(tensor->data - body.data);
        if (start < end)
            return error_set(err, "%s overlaps %s; download the file again", tensor->name,
                             tensor[-1].name);
        if (is_end_known && start > ROUND_UP(end, alignment))
            return error_set(err, "has %zu unused bytes before %s; download it again",
                             start - ROUND_UP(end, alignment), tensor->name);
        end = start + tensor->byte_count;
        is_end_known =
            tensor->byte_count || !tensor_get_row_count(tensor) || !tensor_get_column_count(tensor);
    }
    return !is_end_known || body.n <= ROUND_UP(end, alignment) ||
           error_set(err, "has %zu unused bytes after its last tensor; download it again",
                     body.n - ROUND_UP(end, alignment));
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const stored_tensor *)a)->name, ((const stored_tensor *)b)->name);
}

bool tensor_table_sort(tensor_table *t, error_msg *err) {
    stored_tensor *tensors = t->tensors.items;
    if (t->tensors.n) qsort(tensors, t->tensors.n, sizeof *tensors, compare_names);
    for (size_t i = 1; i < t->tensors.n; i++)
        if (compare_names(&tensors[i - 1], &tensors[i]) == 0)
            return error_set(err, "%s: tensor %s is also in %s", tensors[i].path, tensors[i].name,
                             tensors[i - 1].path);
    return true;
}

stored_tensor *tensor_table_find(const tensor_table *t, const char *name) {
    if (!t->tensors.n) return nullptr;
    stored_tensor key = {.name = (char *)name};
    return bsearch(&key, t->tensors.items, t->tensors.n, sizeof key, compare_names);
}

int64_t tensor_get_column_count(const stored_tensor *tensor) {
    return tensor->dim_count ? tensor->shape[tensor->dim_count - 1] : 1;
}

int64_t tensor_get_row_count(const stored_tensor *tensor) {
    int64_t row_count = 1, value_count;
    for (int32_t i = 0; i < tensor->dim_count - 1; i++)
        if (ckd_mul(&row_count, row_count, tensor->shape[i])) return -1;
    if (ckd_mul(&value_count, row_count, tensor_get_column_count(tensor))) return -1;
    return value_count >> 56 ? -1 : row_count;
}

bool tensor_table_acquire(tensor_table *t, stored_tensor *tensor, int64_t row_count,
                          int64_t column_count, error_msg *err) {
    if (tensor_get_row_count(tensor) == row_count &&
        tensor_get_column_count(tensor) == column_count) {
        tensor->is_used = true;
        vec_push(&t->acquired, tensor);
        return true;
    }
    bytes shape = {};
    for (int32_t i = 0; i < tensor->dim_count; i++)
        bytes_printf(&shape, "%s%" PRId64, i ? ", " : "", tensor->shape[i]);
    error_format(err, "%s: %s is [%s], but the config requires [%" PRId64 ", %" PRId64 "]",
                 tensor->path, tensor->name, bytes_text(&shape), row_count, column_count);
    bytes_free(&shape);
    return false;
}

void tensor_table_release(tensor_table *t) {
    for (size_t i = 0; i < t->acquired.n; i++) {
        const stored_tensor *tensor = t->acquired.items[i];
        for (const mapped_file *file = t->files.items; file < t->files.items + t->files.n; file++)
            if (file->path == tensor->path)
                mapped_file_release_pages(file, (size_t)(tensor->data - file->data),
                                          tensor->byte_count);
    }
    t->acquired.n = 0;
}

int64_t tensor_get_integer(const stored_tensor *tensor, size_t index) {
    bool is_int64 = strcmp(tensor->type_name, "I64") == 0;
    int64_t value64 = 0;
    int32_t value32 = 0;
    if (is_int64)
        memcpy(&value64, tensor->data + index * sizeof value64, sizeof value64);
    else
        memcpy(&value32, tensor->data + index * sizeof value32, sizeof value32);
    return is_int64 ? value64 : value32;
}

/* A page fault also maps neighboring pages in the same page table (fault-around), including those
 * of a tensor released earlier, so the range is extended to page table boundaries. */
void mapped_file_release_pages(const mapped_file *file, size_t first, size_t n) {
    uintptr_t page_bytes = (uintptr_t)sysconf(_SC_PAGESIZE),
              page_table_span = page_bytes / sizeof(uint64_t) * page_bytes;
    uintptr_t base = (uintptr_t)file->data,
              start = MAX(base, (base + first) / page_table_span * page_table_span);
    uintptr_t end = MIN(base + file->n, ROUND_UP(base + first + n, page_table_span));
    madvise((void *)(file->data + (start - base)), end - start, MADV_DONTNEED);
}
