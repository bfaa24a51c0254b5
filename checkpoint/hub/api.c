#include "checkpoint/hub/api.h"

#include <ctype.h>
#include <pwd.h>
#include <unistd.h>

#include "base/file.h"
#include "base/mem.h"
#include "checkpoint/file_names.h"
#include "checkpoint/hub/download.h"

constexpr int MAX_PAGES = 100;                /* of 1,000 files each */
constexpr long DEFAULT_CACHED_TIMEOUT_S = 10; /* as in huggingface_hub */

static const char *get_env(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : nullptr;
}

static bool is_env_true(const char *name) {
    static const char *const words[] = {"1", "on", "yes", "true"};
    const char *value = get_env(name);
    for (size_t i = 0; value && i < COUNT_OF(words); i++)
        if (strcasecmp(value, words[i]) == 0) return true;
    return false;
}

/* The path in the environment variable, or else parent/child. As in huggingface_hub, a leading ~ is
 * expanded. */
static char *get_env_path(const char *name, const char *parent, const char *child) {
    const char *value = get_env(name), *home = get_env("HOME");
    char *path = value ? mem_strdup(value) : mem_format("%s/%s", parent, child);
    if (path[0] != '~' || (path[1] && path[1] != '/')) return path;
    const struct passwd *user = home ? nullptr : getpwuid(getuid());
    if (user) home = user->pw_dir;
    char *full = mem_format("%s%s", home ? home : "~", path + 1);
    free(path);
    return full;
}

static char *read_token(const char *hub_home) {
    const char *text = get_env("HF_TOKEN");
    char *path = get_env_path("HF_TOKEN_PATH", hub_home, "token");
    bytes stored = {};
    if (!text) text = file_read(path, &stored, &(error_msg){}) ? bytes_text(&stored) : "";
    if (strncmp(text, "\xef\xbb\xbf", 3) == 0) text += 3;
    text += strspn(text, " \t\r\n");
    int n = (int)strcspn(text, " \t\r\n"); /* Stop at whitespace, to prevent header injection. */
    char *token = n ? mem_format("%.*s", n, text) : nullptr;
    bytes_free(&stored);
    free(path);
    return token;
}

hub_repo hub_repo_from_environment(char *id) {
    char *caches = get_env_path("XDG_CACHE_HOME", "~", ".cache");
    char *home = get_env_path("HF_HOME", caches, "huggingface");
    char *cache = get_env_path(get_env("HF_HUB_CACHE") ? "HF_HUB_CACHE" : "HUGGINGFACE_HUB_CACHE",
                               home, "hub");
    const char *endpoint = get_env("HF_ENDPOINT"), *timeout = get_env("HF_HUB_ETAG_TIMEOUT");
    long timeout_s = timeout ? strtol(timeout, nullptr, 10) : 0;
    int owner_length = (int)strcspn(id, "/");
    hub_repo repo = {
        .id = id,
        .endpoint = mem_strdup(endpoint ? endpoint : "https://huggingface.co"),
        .token = is_env_true("HF_HUB_DISABLE_IMPLICIT_TOKEN") ? nullptr : read_token(home),
        .directory =
            mem_format("%s/models--%.*s--%s", cache, owner_length, id, id + owner_length + 1),
        .locks = mem_format("%s/.locks/models--%.*s--%s", cache, owner_length, id,
                            id + owner_length + 1),
        .cached_timeout_s = timeout_s > 0 ? MIN(timeout_s, 3600) : DEFAULT_CACHED_TIMEOUT_S,
        .is_offline =
            is_env_true(get_env("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE"),
    };
    for (size_t n = strlen(repo.endpoint); n && repo.endpoint[n - 1] == '/';)
        repo.endpoint[--n] = 0;
    free(caches);
    free(home);
    free(cache);
    return repo;
}

void hub_repo_free(hub_repo *repo) {
    free(repo->id);
    free(repo->endpoint);
    free(repo->token);
    free(repo->directory);
    free(repo->locks);
}

bool hub_is_hash(const char *text, size_t digit_count) {
    return text && strlen(text) == digit_count && strspn(text, "0123456789abcdef") == digit_count;
}

/* Replaces the HTTP status in *err with advice. To an unauthorized client, the hub answers 401 both
 * for a private model and for a nonexistent one. */
static void format_http_error(const hub_repo *repo, const http_request *request, error_msg *err) {
    const char *token_advice = repo->token ? "check that HF_TOKEN or the stored token may read it"
                                           : "set HF_TOKEN to a token that may read it";
    if (strcmp(request->error_code, "GatedRepo") == 0)
        error_format(err, "this model is gated; accept its terms at %s/%s, and %s", repo->endpoint,
                     repo->id, token_advice);
    else if (strcmp(request->error_code, "RevisionNotFound") == 0)
        error_format(err, "has no such revision; name a branch, tag or commit of %s/%s",
                     repo->endpoint, repo->id);
    else if (request->status == 403)
        error_format(err, "%s refused access (403); %s, or pass a local directory", repo->endpoint,
                     token_advice);
    else if (request->status == 401 ||
             (request->status == 404 && strcmp(request->error_code, "EntryNotFound") != 0))
        error_format(
            err,
            "no such local directory, or model at %s; check the spelling or, if it is private, %s",
            repo->endpoint, token_advice);
}

/* Applies the response to `repo`, and completes the error if the request failed. Returns `ok`. */
static bool finish_request(hub_repo *repo, const http_request *request, bool ok, error_msg *err) {
    if (!request->token) {
        free(repo->token);
        repo->token = nullptr;
    }
    if (ok) return true;
    repo->is_revision_missing = strcmp(request->error_code, "RevisionNotFound") == 0;
    format_http_error(repo, request, err);
    if (*request->error_message)
        error_format(err, "%s (the hub says: %s)", err->text, request->error_message);
    return false;
}

/* Percent-encodes all but letters, digits and `safe_characters`. */
static void append_escaped(bytes *url, const char *text, const char *safe_characters) {
    for (const uint8_t *c = (const uint8_t *)text; *c; c++)
        bytes_printf(url, isalnum(*c) || strchr(safe_characters, *c) ? "%c" : "%%%02X", *c);
}

/* `query` holds this page's query string on entry, and the next page's or "" on return. Only the
 * query of the Link header is used, so the token is never sent to another host. */
static cJSON *get_page(hub_repo *repo, const char *route, bool is_cached, bytes *query,
                       error_msg *err) {
    char *url =
        mem_format("%s/api/models/%s/%s%s", repo->endpoint, repo->id, route, bytes_text(query));
    http_request request = {url, repo->token, is_cached ? repo->cached_timeout_s : 0};
    bytes body = {};
    cJSON *page =
        download_bytes(&request, &body, err) ? json_parse(bytes_text(&body), body.n, err) : nullptr;
    if (!page) error_prepend(err, "cannot query %s", repo->endpoint);
    finish_request(repo, &request, page != nullptr, err);
    bytes_truncate(query, 0);
    const char *next = strstr(request.link, "rel=\"next\"") ? strchr(request.link, '?') : nullptr;
    if (next) bytes_append(query, next, strcspn(next, ">"));
    bytes_free(&body);
    free(url);
    return page;
}

static void copy_member(cJSON *to, const char *to_key, const cJSON *from, const char *from_key) {
    const cJSON *item = json_get(from, from_key);
    if (item) cJSON_AddItemToObject(to, to_key, cJSON_Duplicate(item, true));
}

static void add_files(const cJSON *page, cJSON *files) {
    for (const cJSON *entry = page->child; entry; entry = entry->next) {
        const char *type = json_get_text(entry, "type"), *name = json_get_text(entry, "path");
        if (!type || !name || strcmp(type, "file") != 0) continue;
        cJSON *file = cJSON_AddObjectToObject(files, name);
        copy_member(file, "size", entry, "size");
        copy_member(file, "blob_id", entry, "oid");
        copy_member(file, "lfs_sha256", json_get(entry, "lfs"), "oid");
        copy_member(file, "lfs_size", json_get(entry, "lfs"), "size");
        copy_member(file, "xet_hash", entry, "xetHash");
    }
}

bool hub_get_commit(hub_repo *repo, const char *revision, bool is_cached,
                    char commit[HUB_COMMIT_DIGITS + 1], error_msg *err) {
    if (hub_is_hash(revision, HUB_COMMIT_DIGITS)) {
        memcpy(commit, revision, HUB_COMMIT_DIGITS + 1);
        return true;
    }
    bytes route = {}, query = {};
    bytes_add(&route, "revision/");
    append_escaped(&route, revision, "-._");
    cJSON *page = get_page(repo, route.data, is_cached, &query, err);
    const char *sha = json_get_text(page, "sha");
    bool ok = page && (hub_is_hash(sha, HUB_COMMIT_DIGITS) ||
                       error_set(err, "%s returned no commit hash", repo->endpoint));
    if (ok) memcpy(commit, sha, HUB_COMMIT_DIGITS + 1);
    cJSON_Delete(page);
    bytes_free(&route);
    bytes_free(&query);
    return ok;
}

cJSON *hub_list_files(hub_repo *repo, const char *commit, bool is_cached, error_msg *err) {
    cJSON *page = nullptr, *files = cJSON_CreateObject();
    char *route = mem_format("tree/%s", commit);
    bytes query = {};
    bool ok = true;
    bytes_add(&query, "?recursive=true&expand=false");
    for (int32_t page_count = 0; ok && query.n; page_count++) {
        cJSON_Delete(page);
        page = get_page(repo, route, is_cached, &query, err);
        ok = page &&
             (page_count < MAX_PAGES || error_set(err, "has over %d pages of files", MAX_PAGES));
        if (ok) add_files(page, files);
    }
    cJSON_Delete(page);
    free(route);
    bytes_free(&query);
    if (ok) return files;
    cJSON_Delete(files);
    return nullptr;
}

bool hub_find_blob(const hub_repo *repo, const cJSON *files, const char *name, hub_blob *out,
                   error_msg *err) {
    const cJSON *file = json_get(files, name);
    const char *sha256 = json_get_text(file, "lfs_sha256");
    *out = (hub_blob){.checksum = sha256 ? sha256 : json_get_text(file, "blob_id")};
    if (!file_name_is_safe_relative(name))
        return error_set(
            err, "the name \"%s\" is outside the model directory; do not trust this model", name);
    if (!file) return error_set(err, "has no %s", name);
    if (!hub_is_hash(out->checksum, sha256 ? 64 : 40) ||
        !json_as_int(json_get(file, "size"), 0, INT64_MAX, &out->byte_count))
        return error_set(err,
                         "%s gives no checksum or size for %s; if the model is gated, accept its "
                         "terms and set HF_TOKEN",
                         repo->endpoint, name);
    out->name = file->string;
    out->path = mem_format("%s/blobs/%s", repo->directory, out->checksum);
    return true;
}

static char *format_file_url(const hub_repo *repo, const char *commit, const hub_blob *blob) {
    bytes url = {};
    bytes_printf(&url, "%s/%s/resolve/%s/", repo->endpoint, repo->id, commit);
    append_escaped(&url, blob->name, "/-._");
    return url.data;
}

bool hub_download_blob(hub_repo *repo, const char *commit, const hub_blob *blob, error_msg *err) {
    char *url = format_file_url(repo, commit, blob);
    char *lock_path = mem_format("%s/%s.lock", repo->locks, blob->checksum);
    download_target target = {blob->path, lock_path, blob->name, blob->byte_count, blob->checksum};
    http_request request = {url, repo->token};
    bool ok = finish_request(repo, &request, download_to_target(&request, &target, err), err);
    free(lock_path);
    free(url);
    return ok;
}

bool hub_download_prefix(hub_repo *repo, const char *commit, const hub_blob *blob, size_t end,
                         bytes *out, error_msg *err) {
    char *url = format_file_url(repo, commit, blob);
    http_request request = {url, repo->token};
    bool ok = finish_request(repo, &request, download_prefix(&request, end, out, err), err);
    free(url);
    return ok;
}
