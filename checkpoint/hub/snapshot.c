#include "checkpoint/hub/snapshot.h"

#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/mem.h"
#include "checkpoint/file_names.h"
#include "checkpoint/hub/download.h"

char *snapshot_get_path(const hub_snapshot *s, const char *name) {
    return mem_format("%s/snapshots/%s%s%s", s->repo->directory, s->commit, *name ? "/" : "", name);
}

static char *get_ref_path(const hub_snapshot *s, const char *revision) {
    return mem_format("%s/refs/%s", s->repo->directory, revision);
}

static char *get_listing_path(const hub_snapshot *s) {
    return mem_format("%s/trees/%s.json", s->repo->directory, s->commit);
}

bool snapshot_read_ref(hub_snapshot *s, const char *revision) {
    char *path = get_ref_path(s, revision);
    bytes ref = {};
    if (hub_is_hash(revision, HUB_COMMIT_DIGITS))
        bytes_add(&ref, revision);
    else
        file_read(path, &ref, &(error_msg){});
    snprintf(s->commit, sizeof s->commit, "%s", bytes_text(&ref));
    bytes_free(&ref);
    free(path);
    return hub_is_hash(s->commit, HUB_COMMIT_DIGITS);
}

bool snapshot_read_listing(hub_snapshot *s) {
    char *path = get_listing_path(s);
    cJSON *tree = json_read_file(path, &(error_msg){});
    const cJSON *files = json_get(tree, "files");
    s->files = cJSON_IsObject(files) ? cJSON_Duplicate(files, true) : nullptr;
    cJSON_Delete(tree);
    free(path);
    s->is_listing_cached = s->files != nullptr;
    return s->is_listing_cached;
}

void snapshot_scan_files(hub_snapshot *s) {
    char *directory = snapshot_get_path(s, "");
    bytes pattern = {};
    for (const char *c = directory; *c; c++)
        bytes_printf(&pattern, strchr("*?[]{},\\", *c) ? "\\%c" : "%c", *c);
    bytes_add(&pattern, "/{*,*/*}");
    glob_t found = {};
    if (glob(pattern.data, GLOB_BRACE, nullptr, &found) == GLOB_NOSPACE) mem_exit_out_of_memory();
    s->files = cJSON_CreateObject();
    for (size_t i = 0; i < found.gl_pathc; i++)
        cJSON_AddObjectToObject(s->files, found.gl_pathv[i] + strlen(directory) + 1);
    globfree(&found);
    bytes_free(&pattern);
    free(directory);
}

/* Replaces the file atomically. Frees `path`. */
static bool replace_file(char *path, const char *text, error_msg *err) {
    char *partial = mem_format("%s.%d.incomplete", path, (int)getpid());
    bool ok = file_make_parents(path, err) && file_write(partial, text, strlen(text), err) &&
              (rename(partial, path) == 0 || error_set(err, "%s: %s", path, strerror(errno)));
    if (!ok) unlink(partial);
    free(partial);
    free(path);
    return ok;
}

void snapshot_write_records(const hub_snapshot *s, const char *revision) {
    char *files = cJSON_PrintUnformatted(s->files);
    char *tree = mem_format("{\"format_version\":1,\"files\":%s}", files);
    hub_snapshot recorded = {s->repo};
    bool writes_ref = revision && (!snapshot_read_ref(&recorded, revision) ||
                                   strcmp(recorded.commit, s->commit) != 0);
    error_msg err;
    if ((!s->is_listing_cached && !replace_file(get_listing_path(s), tree, &err)) ||
        (writes_ref && !replace_file(get_ref_path(s, revision), s->commit, &err)))
        log_info("cannot record the revision in the cache: %s", err.text);
    free(tree);
    cJSON_free(files);
}

static bool link_blob(const char *path, const char *name, const char *blob, error_msg *err) {
    if (!file_make_parents(path, err)) return false;
    bytes target = {};
    for (const char *c = name; *c; c++) bytes_add(&target, *c == '/' ? "../" : "");
    bytes_printf(&target, "../../blobs/%s", blob);
    if (!file_exists(path)) unlink(path); /* a dangling link */
    bool ok = symlink(target.data, path) == 0 || errno == EEXIST ||
              error_set(err, "cannot link %s: %s", path, strerror(errno));
    bytes_free(&target);
    return ok;
}

/* Whether the cached blob is a proper prefix of the hub's. False if the request for it fails. */
static bool is_blob_truncated(const hub_snapshot *s, const hub_blob *blob) {
    bytes cached = {}, original = {};
    error_msg ignored;
    bool is_truncated =
        file_read(blob->path, &cached, &ignored) && (int64_t)cached.n < blob->byte_count &&
        hub_download_prefix(s->repo, s->commit, blob, cached.n, &original, &ignored) &&
        memcmp(bytes_text(&cached), bytes_text(&original), cached.n) == 0;
    bytes_free(&cached);
    bytes_free(&original);
    return is_truncated;
}

/* Users edit a cached config or template through its link, which changes the blob's size. */
static bool is_blob_usable(const hub_blob *blob, int64_t cached_bytes) {
    bool is_editable =
        file_name_has_suffix(blob->name, ".json") || file_name_has_suffix(blob->name, ".jinja");
    return cached_bytes == blob->byte_count || (is_editable && cached_bytes > 0);
}

/* For a usable blob of the wrong size. It is replaced only if it is truncated: an edit is kept even
 * if it has a syntax error, which the parser then reports. */
static void repair_blob(const hub_snapshot *s, const hub_blob *blob) {
    error_msg err;
    if (!is_blob_truncated(s, blob))
        log_info("%s was edited, and is used as it is; to restore it, delete %s", blob->name,
                 blob->path);
    else if (!hub_download_blob(s->repo, s->commit, blob, &err))
        log_info("cannot replace the truncated %s: %s", blob->path, err.text);
}

static bool require_blob(const hub_snapshot *s, const hub_blob *blob, const char *path,
                         bool may_download, error_msg *err) {
    struct stat file_status, blob_status;
    bool has_file = stat(path, &file_status) == 0, has_blob = stat(blob->path, &blob_status) == 0;
    /* A file that is not a link to the blob was written by the user. */
    if (has_file && (!has_blob || file_status.st_ino != blob_status.st_ino)) return true;
    if (!has_blob || !is_blob_usable(blob, blob_status.st_size)) {
        if (!may_download) return error_set(err, "%s is missing or has the wrong size", path);
        if (!hub_download_blob(s->repo, s->commit, blob, err)) return false;
    } else if (may_download && blob_status.st_size != blob->byte_count) {
        repair_blob(s, blob);
    }
    return has_file || link_blob(path, blob->name, blob->checksum, err);
}

bool snapshot_is_file_edited(const hub_snapshot *s, const char *name) {
    char *path = snapshot_get_path(s, name);
    struct stat status;
    bool exists = file_exists(path) && lstat(path, &status) == 0;
    bool is_regular = exists && S_ISREG(status.st_mode), is_edited = is_regular;
    hub_blob blob = {};
    if (exists && hub_find_blob(s->repo, s->files, name, &blob, &(error_msg){})) {
        download_target file = {path, .byte_count = blob.byte_count, .checksum = blob.checksum};
        is_edited = !download_verify_file(&file) && (is_regular || !is_blob_truncated(s, &blob));
    }
    free(blob.path);
    free(path);
    return is_edited;
}

bool snapshot_require_file(const hub_snapshot *s, const char *name, bool may_download,
                           error_msg *err) {
    char *path = snapshot_get_path(s, name);
    hub_blob blob;
    bool ok = hub_find_blob(s->repo, s->files, name, &blob, err)
                  ? require_blob(s, &blob, path, may_download, err)
                  : file_name_is_safe_relative(name) && file_exists(path);
    free(blob.path);
    free(path);
    return ok;
}
