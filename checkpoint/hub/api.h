/* api.h: a client for one repository on a Hugging Face hub, configured from the environment. */
#pragma once
#include "base/json.h"

constexpr int HUB_COMMIT_DIGITS = 40;

typedef struct {
    char *id; /* owner/repo */
    char *endpoint;
    char *token;             /* or nullptr; dropped once the hub rejects it */
    char *directory, *locks; /* its paths in the cache */
    long cached_timeout_s;   /* of an API request, when a cached copy can be used instead */
    bool is_offline;
    bool is_revision_missing; /* The hub answered RevisionNotFound. */
} hub_repo;

/* Reads the environment. Takes ownership of `id`, which hub_repo_free releases. */
hub_repo hub_repo_from_environment(char *id);
void hub_repo_free(hub_repo *repo);

/* Whether `text` is exactly digit_count lower-case hex digits; false for nullptr. */
bool hub_is_hash(const char *text, size_t digit_count);

/* In the next two functions, `is_cached` means that the caller has a cached fallback: the request
 * then times out after cached_timeout_s and is not retried. */
bool hub_get_commit(hub_repo *repo, const char *revision, bool is_cached,
                    char commit[HUB_COMMIT_DIGITS + 1], error_msg *err);
/* The commit's files, in the form of huggingface_hub's cached trees:
 * {name: {size, blob_id, lfs_sha256 if it has one}}. The caller frees the result. */
cJSON *hub_list_files(hub_repo *repo, const char *commit, bool is_cached, error_msg *err);

typedef struct {
    const char *name, *checksum; /* borrowed from the listing */
    int64_t byte_count;
    char *path; /* in the cache's blobs; the caller frees it */
} hub_blob;

/* Looks `name` up in a listing. On failure out->path is nullptr. */
bool hub_find_blob(const hub_repo *repo, const cJSON *files, const char *name, hub_blob *out,
                   error_msg *err);
/* Downloads the blob to its path, replacing a file of another size. */
bool hub_download_blob(hub_repo *repo, const char *commit, const hub_blob *blob, error_msg *err);
/* Extends *out, a prefix of the blob, to `end` bytes. */
bool hub_download_prefix(hub_repo *repo, const char *commit, const hub_blob *blob, size_t end,
                         bytes *out, error_msg *err);
