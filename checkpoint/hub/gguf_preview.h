/* gguf_preview.h: a GGUF file on the hub as a local sparse file, with its real header and size and
 * zeros for its weights. It can be opened, checked and sized without downloading the weights. */
#pragma once
#include "checkpoint/hub/snapshot.h"

/* An empty directory under TMPDIR, for gguf_preview_remove_directory. */
char *gguf_preview_create_directory(error_msg *err);
/* Deletes the directory with its files, and frees `directory`. Accepts nullptr. */
void gguf_preview_remove_directory(char *directory);
/* Writes `directory`/`name`, from range requests for the start of that file in the snapshot. */
bool gguf_preview_write(const hub_snapshot *s, const char *name, const char *directory,
                        error_msg *err);
