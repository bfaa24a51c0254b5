/* download.h: files and small documents over HTTP. Progress goes to stderr.
 * As in huggingface_hub, status 408, 429, 500, 502, 503 and 504 are retried five times, after the
 * delay that the response names or else with exponential backoff. */
#pragma once
#include <stdint.h>

#include "base/bytes.h"
#include "base/error.h"

typedef struct {
    const char *url;
    /* Or nullptr. Sent only to the URL's host, port and scheme. After a 401 the request is repeated
     * without it, and if that succeeds this is set to nullptr. */
    const char *token;
    long timeout_s; /* unless 0: limits the whole request, and disables retries */

    /* Set from the last response. */
    long status;             /* 0 if there was no response */
    long retry_after_s;      /* -1 if the response specifies no delay */
    char error_code[64];     /* the hub's X-Error-Code */
    char error_message[256]; /* the hub's X-Error-Message */
    char link[2048];
} http_request;

typedef struct {
    const char *path, *lock_path;
    const char *label;    /* for progress and errors */
    int64_t byte_count;   /* or -1 */
    const char *checksum; /* SHA-256, or with byte_count a Git blob's SHA-1, in hex; or nullptr */
} download_target;

/* Appends a body of at most 64 MiB to *out. Any status but 200 fails. */
bool download_bytes(http_request *request, bytes *out, error_msg *err);
/* Extends *out, a prefix of the file, to `end` bytes with range requests. */
bool download_prefix(http_request *request, size_t end, bytes *out, error_msg *err);

/* Downloads to target->path unless it exists, creating parent directories. The partial file is
 * renamed only when it is complete and verified; with a checksum, a later call resumes a failed
 * one. A file lock serializes processes. */
bool download_to_target(http_request *request, const download_target *target, error_msg *err);
/* Whether the file at target->path matches target->checksum, which must be set. */
bool download_verify_file(const download_target *target);
/* As download_to_target, for a public URL. `sha256` may be nullptr. */
bool download_file(const char *url, const char *path, const char *sha256, error_msg *err);
