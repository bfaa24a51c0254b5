#include "bench/report/output_file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/mem.h"

static char *get_parent_directory(const char *path) {
    char *copy = mem_strdup(path), *parent = mem_strdup(dirname(copy));
    free(copy);
    return parent;
}

/* The canonical path to rename over, which the caller frees. nullptr if there is none: for a pipe,
 * a device, a dangling link or a missing directory. */
static char *resolve_destination(const char *path) {
    char resolved[PATH_MAX];
    struct stat info;
    if (!lstat(path, &info)) {
        bool is_regular =
            realpath(path, resolved) && !stat(resolved, &info) && S_ISREG(info.st_mode);
        return is_regular ? mem_strdup(resolved) : nullptr;
    }
    char *parent = get_parent_directory(path);
    bool has_parent = realpath(parent, resolved);
    free(parent);
    const char *slash = strrchr(path, '/');
    return has_parent ? mem_format("%s/%s", resolved, slash ? slash + 1 : path) : nullptr;
}

bool output_file_check(const char *path, error_msg *err) {
    if (file_is_directory(path) || path[strlen(path) - 1] == '/')
        return error_set(err, "%s: it is a directory", path);
    if (file_exists(path) && access(path, W_OK))
        return error_set(err, "cannot write %s: %s", path, strerror(errno));
    char *destination = resolve_destination(path);
    char *parent = get_parent_directory(destination ? destination : path);
    bool ok = (!destination && file_exists(path)) || !access(parent, W_OK | X_OK) ||
              error_set(err, "cannot write %s: %s: %s", path, parent, strerror(errno));
    free(parent);
    free(destination);
    return ok;
}

static mode_t get_permissions(const char *path) {
    struct stat info;
    if (!stat(path, &info)) return info.st_mode & 0777;
    mode_t mask = umask(0);
    umask(mask);
    return 0666 & ~mask;
}

static bool write_all(int fd, const bytes *content) {
    for (size_t offset = 0; offset < content->n;) {
        ssize_t count = write(fd, content->data + offset, content->n - offset);
        if (count < 0) return false;
        offset += (size_t)count;
    }
    return true;
}

bool output_file_write(const char *path, const bytes *content, error_msg *err) {
    char *destination = resolve_destination(path);
    if (!destination) return file_write(path, content->data, content->n, err);
    char *parent = get_parent_directory(destination);
    char *temporary_path = mem_format("%s/.gallop-XXXXXX", parent);
    int fd = mkostemp(temporary_path, O_CLOEXEC);
    /* This fails harmlessly on file systems without permissions, such as FAT. */
    if (fd >= 0) fchmod(fd, get_permissions(destination));
    bool ok =
        (fd >= 0 && write_all(fd, content) && !fsync(fd) && !rename(temporary_path, destination)) ||
        error_set(err, "cannot write %s: %s", path, strerror(errno));
    if (fd >= 0) close(fd);
    if (fd >= 0 && !ok) unlink(temporary_path);
    free(temporary_path);
    free(parent);
    free(destination);
    return ok;
}

bool output_file_is_same(const char *path, const char *other_path) {
    struct stat a, b;
    if (!stat(path, &a) && !stat(other_path, &b))
        return S_ISREG(a.st_mode) && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
    char *first = resolve_destination(path), *second = resolve_destination(other_path);
    bool is_same = first && second && !strcmp(first, second);
    free(first);
    free(second);
    return is_same;
}

/* Only files that match PATTERN are inputs, so a report in a model's directory can be replaced. */
static bool is_checkpoint_file_in(const char *path, const char *directory_path) {
    static const char PATTERN[] =
        "@(?(*_)config.json|tokenizer.*|*_tokens_map.json|added_tokens.json|vocab.json|merges.txt|"
        "chat_template.json|*.jinja|*.safetensors|*.safetensors.index.json|*.gguf)";
    DIR *directory = opendir(directory_path);
    if (!directory) return false;
    bool is_found = false;
    for (const struct dirent *entry; !is_found && (entry = readdir(directory));) {
        if (fnmatch(PATTERN, entry->d_name, FNM_EXTMATCH | FNM_CASEFOLD)) continue;
        char *entry_path = mem_format("%s/%s", directory_path, entry->d_name);
        is_found = output_file_is_same(path, entry_path);
        free(entry_path);
    }
    closedir(directory);
    return is_found;
}

bool output_file_is_in_checkpoint(const char *path, const char *checkpoint_path) {
    char *directory = file_is_directory(checkpoint_path) ? mem_strdup(checkpoint_path)
                                                         : get_parent_directory(checkpoint_path);
    char *templates = mem_format("%s/additional_chat_templates", directory);
    bool is_found = output_file_is_same(path, checkpoint_path) ||
                    is_checkpoint_file_in(path, directory) ||
                    is_checkpoint_file_in(path, templates);
    free(templates);
    free(directory);
    return is_found;
}
