#include "checkpoint/hub/gguf_preview.h"

#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <unistd.h>

#include "base/file.h"
#include "checkpoint/gguf.h"

/* The range doubles until it covers the header; a vocabulary of 250,000 tokens takes 11 MB. */
constexpr size_t FIRST_RANGE_BYTES = 1 << 20;
constexpr size_t MAX_HEADER_BYTES = 256 << 20;

char *gguf_preview_create_directory(error_msg *err) {
    const char *parent = getenv("TMPDIR");
    char *directory = mem_format("%s/gallop-XXXXXX", parent && *parent ? parent : "/tmp");
    if (mkdtemp(directory)) return directory;
    error_format(err, "cannot create %s: %s", directory, strerror(errno));
    free(directory);
    return nullptr;
}

static int remove_entry(const char *path, const struct stat *, int, struct FTW *) {
    return remove(path);
}

void gguf_preview_remove_directory(char *directory) {
    if (directory) nftw(directory, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    free(directory);
}

static bool download_header(const hub_snapshot *s, const hub_blob *blob, bytes *header,
                            error_msg *err) {
    size_t file_bytes = (size_t)blob->byte_count;
    for (size_t end = FIRST_RANGE_BYTES;
         header->n < file_bytes && gguf_is_header_truncated(bytes_text(header), header->n);
         end *= 2) {
        if (end > MAX_HEADER_BYTES) return error_set(err, "its header is over 256 MiB");
        if (!hub_download_prefix(s->repo, s->commit, blob, MIN(end, file_bytes), header, err))
            return false;
    }
    return true;
}

bool gguf_preview_write(const hub_snapshot *s, const char *name, const char *directory,
                        error_msg *err) {
    hub_blob blob;
    bytes header = {};
    char *path = mem_format("%s/%s", directory, name);
    bool ok =
        hub_find_blob(s->repo, s->files, name, &blob, err) &&
        (download_header(s, &blob, &header, err) || error_prefix(err, "%s", name)) &&
        file_make_parents(path, err) && file_write(path, bytes_text(&header), header.n, err) &&
        (truncate(path, blob.byte_count) == 0 || error_set(err, "%s: %s", path, strerror(errno)));
    bytes_free(&header);
    free(blob.path);
    free(path);
    return ok;
}
