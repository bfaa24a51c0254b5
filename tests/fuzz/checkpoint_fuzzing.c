#include "tests/fuzz/checkpoint_fuzzing.h"

#include <ftw.h>
#include <stdio.h>
#include <unistd.h>

#include "base/file.h"
#include "base/mem.h"

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap sets these names. */
void *__real_mmap(void *address, size_t n, int protection, int flags, int fd, off_t offset);

void *__wrap_mmap(void *address, size_t n, int protection, int flags, int fd, off_t offset) {
    if (fd < 0) return __real_mmap(address, n, protection, flags, fd, offset);
    void *copy = mem_alloc(n, 1);
    if (pread(fd, copy, n, offset) != (ssize_t)n) abort();
    return copy;
}

int __wrap_munmap(void *address, size_t) {
    free(address);
    return 0;
}

int __wrap_madvise(void *, size_t, int) {
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier) */

static char directory[] = "/tmp/gallop-fuzz-XXXXXX";

static int remove_entry(const char *path, const struct stat *, int, struct FTW *) {
    return remove(path);
}

static void remove_directory(void) {
    nftw(directory, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

const char *fuzz_write_file(const char *name, const void *data, size_t n) {
    static char path[256];
    if (!*path && (!mkdtemp(directory) || atexit(remove_directory) != 0)) abort();
    snprintf(path, sizeof path, "%s/%s", directory, name);
    unlink(path); /* Some file systems flush a file that is overwritten. */
    if (!file_write(path, data, n, &(error_msg){})) abort();
    return path;
}

void fuzz_read_tensor(checkpoint *c, const char *name, int64_t row_count, int64_t column_count) {
    weight_view w;
    if (row_count < 1 || row_count > 1 << 20 || column_count < 1 || column_count > 1 << 20 ||
        !checkpoint_get_tensor(c, name, (int32_t)row_count, (int32_t)column_count, &w,
                               &(error_msg){}))
        return;
    float *row = mem_alloc((size_t)column_count, sizeof *row);
    weight_view quantized =
        weight_make_quantized_view(&w, row_count % 2 ? WEIGHT_FP8 : WEIGHT_Q4_0);
    weight_read_row(&w, 0, row);
    weight_read_row(&w, w.row_count - 1, row);
    weight_read_row(&quantized, w.row_count - 1, row);
    unpacked_block span;
    if (weight_get_layout(&w).kind != WEIGHT_LAYOUT_FLOAT)
        weight_read_blocks(&w, w.row_count - 1, 1, (w.column_count - 1) / WEIGHT_SUPER_BLOCK_COLS,
                           &span);
    free(row);
}
