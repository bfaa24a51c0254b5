#include "base/file.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/mem.h"

bool file_read(const char *path, bytes *out, error_msg *err) {
    FILE *file = fopen(path, "rbe");
    /* Some callers treat an unreadable file as absent, which would hide ENOMEM. */
    if (!file && errno == ENOMEM) mem_exit_out_of_memory();
    if (!file) return error_set(err, "%s: %s", path, strerror(errno));
    char chunk[1 << 16];
    size_t n;
    do {
        n = fread(chunk, 1, sizeof chunk, file);
        bytes_append(out, chunk, n);
    } while (n == sizeof chunk);
    bool ok = !ferror(file) || error_set(err, "%s: %s", path, strerror(errno));
    fclose(file);
    return ok;
}

bool file_write(const char *path, const void *data, size_t n, error_msg *err) {
    FILE *file = fopen(path, "wbe");
    if (!file) return error_set(err, "%s: %s", path, strerror(errno));
    bool written = fwrite(data, 1, n, file) == n;
    return (fclose(file) == 0 && written) || error_set(err, "%s: %s", path, strerror(errno));
}

bool file_exists(const char *path) {
    struct stat info;
    return stat(path, &info) == 0;
}

bool file_is_directory(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool file_make_parents(const char *path, error_msg *err) {
    char *directory = mem_strdup(path);
    bool ok = true;
    for (char *slash = directory; ok && *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        ok = mkdir(directory, 0777) == 0 || errno == EEXIST ||
             error_set(err, "cannot make %s: %s", directory, strerror(errno));
        *slash = '/';
    }
    free(directory);
    return ok;
}
