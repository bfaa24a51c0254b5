/* snapshot.h: one commit of a repository in huggingface_hub's cache, which has blobs/HASH,
 * snapshots/COMMIT/NAME linking to them, the listing trees/COMMIT.json, and refs/REVISION. */
#pragma once
#include "checkpoint/hub/api.h"

typedef struct {
    hub_repo *repo;
    char commit[HUB_COMMIT_DIGITS + 1];
    cJSON *files; /* as hub_list_files returns them; owned, or nullptr */
    bool is_listing_cached;
} hub_snapshot;

/* Sets s->commit from the cached ref of `revision`. False if there is none. */
bool snapshot_read_ref(hub_snapshot *s, const char *revision);
/* Sets s->files from the cached listing. False if there is none. */
bool snapshot_read_listing(hub_snapshot *s);
/* Sets s->files to the names that are present, without sizes or checksums. */
void snapshot_scan_files(hub_snapshot *s);
/* Caches the listing and, unless `revision` is nullptr, its ref. A failure is only logged. */
void snapshot_write_records(const hub_snapshot *s, const char *revision);

/* The path of the file `name`, or of the snapshot's directory for "". The caller frees it. */
char *snapshot_get_path(const hub_snapshot *s, const char *name);
/* Whether the file differs from the hub's, other than by a truncated blob. If s->files has no
 * checksum for it, a regular file counts as edited and a link does not. */
bool snapshot_is_file_edited(const hub_snapshot *s, const char *name);
/* Makes the file present at its path, from a cached blob or, if `may_download`, from the hub. */
bool snapshot_require_file(const hub_snapshot *s, const char *name, bool may_download,
                           error_msg *err);
