#include "checkpoint/hub/hub.h"

#include "base/file.h"
#include "base/log.h"
#include "checkpoint/file_names.h"
#include "checkpoint/hub/gguf_preview.h"
#include "checkpoint/hub/snapshot.h"
#include "checkpoint/quantization_config.h"
#include "checkpoint/safetensors.h"

/* The first is required. */
static const char *const METADATA_FILES[] = {
    "config.json",           MODELOPT_CONFIG_FILE,      "generation_config.json",
    "tokenizer_config.json", "special_tokens_map.json", "tokenizer.json",
    "chat_template.jinja",   "chat_template.json",      "additional_chat_templates/tool_use.jinja",
    MASK_EMBEDDING_FILE,
};

struct hub_model {
    hub_query query;
    const char *quant; /* or nullptr */
    hub_repo repo;
    hub_snapshot snapshot;
    const char *gguf_name; /* of the first part, in snapshot.files; nullptr for safetensors */
    bool is_complete;      /* Every file in the query's scope is at `path`. */
    char *preview_directory, *path;
};

static bool require_safetensors(const hub_snapshot *s, bool may_download, error_msg *err) {
    if (json_get(s->files, SAFETENSORS_FILE))
        return snapshot_require_file(s, SAFETENSORS_FILE, may_download, err);
    if (!json_get(s->files, SAFETENSORS_INDEX))
        return error_set(err, "has no safetensors or GGUF weights; use a repository that has them");
    if (!snapshot_require_file(s, SAFETENSORS_INDEX, may_download, err)) return false;
    char *path = snapshot_get_path(s, SAFETENSORS_INDEX);
    cJSON *index = json_read_file(path, err);
    shard_names shards = {};
    bool ok =
        index && (safetensors_list_shards(index, &shards, err) || error_prefix(err, "%s", path));
    for (size_t i = 0; ok && i < shards.n; i++)
        ok = snapshot_require_file(s, shards.items[i], may_download, err);
    vec_free(&shards);
    cJSON_Delete(index);
    free(path);
    return ok;
}

typedef enum { PARTS_FIND_CACHED, PARTS_PREVIEW, PARTS_DOWNLOAD } parts_action;

static bool process_gguf_parts(const hub_model *m, parts_action action, error_msg *err) {
    int32_t part_count = MAX(gguf_name_parse(m->gguf_name).part_count, 1);
    bool ok = true;
    for (int32_t part = 1; ok && part <= part_count; part++) {
        char *name =
            part == 1 ? mem_strdup(m->gguf_name) : gguf_name_format_part(m->gguf_name, part);
        ok = action == PARTS_PREVIEW
                 ? gguf_preview_write(&m->snapshot, name, m->preview_directory, err)
                 : snapshot_require_file(&m->snapshot, name, action == PARTS_DOWNLOAD, err);
        free(name);
    }
    return ok;
}

/* On success m->path is in the cache. */
static bool require_weights(hub_model *m, bool may_download, error_msg *err) {
    bool ok = m->gguf_name
                  ? process_gguf_parts(m, may_download ? PARTS_DOWNLOAD : PARTS_FIND_CACHED, err)
                  : require_safetensors(&m->snapshot, may_download, err);
    if (!ok) return false;
    free(m->path);
    m->path = snapshot_get_path(&m->snapshot, m->gguf_name ? m->gguf_name : "");
    return true;
}

static bool has_only_gguf(const cJSON *files) {
    if (json_get(files, SAFETENSORS_FILE) || json_get(files, SAFETENSORS_INDEX)) return false;
    for (const cJSON *file = files->child; file; file = file->next)
        if (gguf_name_parse(file->string).stem_length) return true;
    return false;
}

/* Selects the GGUF file, or makes the METADATA_FILES of a safetensors model present. */
static bool require_metadata(hub_model *m, bool may_download, error_msg *err) {
    const hub_snapshot *s = &m->snapshot;
    m->gguf_name = nullptr;
    if (m->quant || has_only_gguf(s->files)) {
        m->gguf_name = gguf_name_select(s->files, m->quant, m->query.is_draft, err);
        return m->gguf_name != nullptr;
    }
    for (size_t i = 0; i < COUNT_OF(METADATA_FILES); i++) {
        bool is_required = i == 0 || json_get(s->files, METADATA_FILES[i]);
        if (is_required && !snapshot_require_file(s, METADATA_FILES[i], may_download, err))
            return false;
    }
    free(m->path);
    m->path = snapshot_get_path(s, "");
    return true;
}

static void clear_listing(hub_model *m) {
    cJSON_Delete(m->snapshot.files);
    m->snapshot.files = nullptr;
}

/* Opens the revision's cached commit, if every file in the query's scope is present. */
static bool open_cached(hub_model *m) {
    clear_listing(m);
    if (!snapshot_read_ref(&m->snapshot, m->query.revision)) return false;
    if (!snapshot_read_listing(&m->snapshot)) snapshot_scan_files(&m->snapshot);
    error_msg ignored;
    m->is_complete = require_metadata(m, false, &ignored) &&
                     ((m->query.scope == HUB_NO_WEIGHTS && !m->gguf_name) ||
                      require_weights(m, false, &ignored));
    return m->is_complete;
}

/* Resets the snapshot's commit to the cached one if the user edited a metadata file there, because
 * a newer commit's snapshot would not have the edit. */
static void keep_edited_commit(hub_model *m) {
    hub_snapshot cached = {&m->repo};
    if (!snapshot_read_ref(&cached, m->query.revision) ||
        strcmp(cached.commit, m->snapshot.commit) == 0)
        return;
    snapshot_read_listing(&cached);
    for (size_t i = 0; i < COUNT_OF(METADATA_FILES); i++) {
        if (!snapshot_is_file_edited(&cached, METADATA_FILES[i])) continue;
        log_info("%s: keeping commit %s, because its %s was edited; to use the new commit, pass "
                 "--%srevision %s",
                 m->repo.id, cached.commit, METADATA_FILES[i], m->query.is_draft ? "draft-" : "",
                 m->snapshot.commit);
        memcpy(m->snapshot.commit, cached.commit, sizeof cached.commit);
        break;
    }
    cJSON_Delete(cached.files);
}

/* Sets the snapshot's commit and files to the revision's current ones, unless that drops an edit.
 */
static bool list_current_commit(hub_model *m, bool is_cached, error_msg *err) {
    hub_snapshot *s = &m->snapshot;
    clear_listing(m);
    if (!hub_get_commit(&m->repo, m->query.revision, is_cached, s->commit, err)) return false;
    keep_edited_commit(m);
    if (!snapshot_read_listing(s)) s->files = hub_list_files(&m->repo, s->commit, is_cached, err);
    return s->files != nullptr;
}

static bool write_preview(hub_model *m, error_msg *err) {
    m->preview_directory = gguf_preview_create_directory(err);
    if (!m->preview_directory) return false;
    free(m->path);
    m->path = mem_format("%s/%s", m->preview_directory, m->gguf_name);
    return process_gguf_parts(m, PARTS_PREVIEW, err);
}

static bool open_listed(hub_model *m, error_msg *err) {
    if (!require_metadata(m, true, err)) return false;
    bool has_weights = require_weights(m, false, &(error_msg){});
    m->is_complete = has_weights || (m->query.scope == HUB_NO_WEIGHTS && !m->gguf_name);
    if (!m->is_complete) return !m->gguf_name || write_preview(m, err);
    /* An existing ref moves only to a commit with weights, so that offline starts still work. */
    bool writes_ref =
        has_weights || !snapshot_read_ref(&(hub_snapshot){&m->repo}, m->query.revision);
    snapshot_write_records(&m->snapshot, writes_ref ? m->query.revision : nullptr);
    return true;
}

static bool open_repository(hub_model *m, error_msg *err) {
    if (!file_name_is_safe_relative(m->query.revision))
        return error_set(err, "is not a branch, tag or commit");
    bool is_cached = open_cached(m);
    if (m->repo.is_offline)
        return is_cached ||
               error_set(err,
                         "is not a local directory and is not fully cached (%s); unset "
                         "HF_HUB_OFFLINE to download it",
                         m->repo.directory);
    if (list_current_commit(m, is_cached, err) && open_listed(m, err)) return true;
    if (m->repo.is_revision_missing || !open_cached(m)) return false;
    log_info("using the cached %s: %s", m->repo.id, err->text);
    return true;
}

/* The hub's syntax for IDs, which lets "--" replace the slash in a cache directory's name. */
static bool is_repo_id(const char *id) {
    static const char allowed_characters[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";
    const char *slash = id + strspn(id, allowed_characters);
    return *slash == '/' && !slash[1 + strspn(slash + 1, allowed_characters)] &&
           file_name_is_safe_relative(id) && !strstr(id, "--") && !strstr(id, "..");
}

hub_model *hub_open(hub_query query, error_msg *err) {
    hub_model *m = mem_alloc(1, sizeof *m);
    if (file_exists(query.name)) {
        if (query.revision) log_info("%s is a local path, so its revision is ignored", query.name);
        *m = (hub_model){.is_complete = true, .path = mem_strdup(query.name)};
        return m;
    }
    if (!query.revision) query.revision = "main";
    const char *colon = query.name + strcspn(query.name, ":");
    *m = (hub_model){.query = query,
                     .quant = *colon && colon[1] ? colon + 1 : nullptr,
                     .repo.id = mem_format("%.*s", (int)(colon - query.name), query.name),
                     .snapshot.repo = &m->repo};
    if (is_repo_id(m->repo.id)) {
        m->repo = hub_repo_from_environment(m->repo.id);
        if (open_repository(m, err)) return m;
        if (strcmp(query.revision, "main") != 0) error_prepend(err, "revision %s", query.revision);
        error_prepend(err, "%s", m->repo.id);
    } else {
        error_format(
            err,
            "%s: no such file or directory; a Hugging Face name looks like Qwen/Qwen3-8B or "
            "owner/repo:Q4_K_M",
            query.name);
    }
    hub_close(m);
    return nullptr;
}

bool hub_is_provisional(const hub_model *m) {
    return !m->is_complete;
}

bool hub_download_weights(hub_model *m, error_msg *err) {
    if (m->is_complete || m->query.scope == HUB_NO_WEIGHTS) return true;
    gguf_preview_remove_directory(m->preview_directory);
    m->preview_directory = nullptr;
    m->is_complete = require_weights(m, true, err) || error_prefix(err, "%s", m->repo.id);
    if (m->is_complete) snapshot_write_records(&m->snapshot, m->query.revision);
    return m->is_complete;
}

const char *hub_get_path(const hub_model *m) {
    return m->path;
}

void hub_rewrite_error(const hub_model *m, error_msg *err) {
    const char *found = m->preview_directory ? strstr(err->text, m->preview_directory) : nullptr;
    if (found)
        error_format(err, "%.*s%s%s", (int)(found - err->text), err->text, m->repo.id,
                     found + strlen(m->preview_directory));
}

void hub_close(hub_model *m) {
    if (!m) return;
    gguf_preview_remove_directory(m->preview_directory);
    clear_listing(m);
    hub_repo_free(&m->repo);
    free(m->path);
    free(m);
}
