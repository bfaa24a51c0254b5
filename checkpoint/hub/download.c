#include "checkpoint/hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/mem.h"
#include "base/web.h"

constexpr int MAX_DOCUMENT_BYTES = 64 << 20;
constexpr int MAX_STALLED_ATTEMPTS = 3; /* consecutive attempts without progress */
constexpr int MAX_RETRIES = 5;
constexpr long MAX_BACKOFF_S = 8;
constexpr long MAX_RETRY_AFTER_S = 600; /* The hub's rate limit window is 300 s. */
constexpr long STALL_TIMEOUT_S = 60;
constexpr int SHA1_DIGITS = 40;

static void copy_header(const char *line, size_t n, const char *name, char *out, size_t capacity) {
    size_t name_length = strlen(name);
    if (n <= name_length || strncasecmp(line, name, name_length) != 0) return;
    snprintf(out, capacity, "%.*s", (int)(n - name_length), line + name_length);
    out[strcspn(out, "\r\n")] = 0;
}

/* The seconds in `Retry-After: 2`, or in `RateLimit: "api";r=0;t=2`, which takes precedence. */
static void read_retry_delay(const char *line, size_t n, http_request *request) {
    char retry_after[32] = "", rate_limit[128] = "", digits[10];
    copy_header(line, n, "Retry-After:", retry_after, sizeof retry_after);
    copy_header(line, n, "RateLimit:", rate_limit, sizeof rate_limit);
    if ((request->retry_after_s < 0 && sscanf(retry_after, " %9[0-9]", digits) == 1) ||
        (request->status == 429 && sscanf(rate_limit, "%*[^;]; r = 0 ; t = %9[0-9]", digits) == 1))
        request->retry_after_s = strtol(digits, nullptr, 10);
}

static size_t on_header(char *line, size_t size, size_t n, void *context) {
    http_request *request = context;
    char status[32] = "";
    copy_header(line, n, "HTTP/", status, sizeof status);
    if (*status) request->status = strtol(status + strcspn(status, " "), nullptr, 10);
    copy_header(line, n, "X-Error-Code: ", request->error_code, sizeof request->error_code);
    copy_header(line, n, "X-Error-Message: ", request->error_message,
                sizeof request->error_message);
    read_retry_delay(line, n, request);
    copy_header(line, n, "Link: ", request->link, sizeof request->link);
    return size * n;
}

typedef struct {
    int64_t first, end; /* the byte range; an `end` of 0 is the end of the file */
    curl_write_callback on_body;
    void *context;
} body_sink;

static bool send_request(http_request *request, const body_sink *sink, error_msg *err) {
    *request =
        (http_request){request->url, request->token, request->timeout_s, .retry_after_s = -1};
    CURL *curl = web_create_handle(request->url, request->token);
    char cause[CURL_ERROR_SIZE] = "", range[48];
    snprintf(range, sizeof range, sink->end ? "%" PRId64 "-%" PRId64 : "%" PRId64 "-", sink->first,
             sink->end - 1);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "gallop");
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, cause);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 15L);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, request->timeout_s);
    /* After a timeout, do not wait for a blocked DNS lookup. */
    curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, STALL_TIMEOUT_S);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 1L << 19);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, request);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, sink->on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, sink->context);
    if (sink->first || sink->end) curl_easy_setopt(curl, CURLOPT_RANGE, range);
    const char *certificates = getenv("SSL_CERT_FILE");
    if (certificates && *certificates) curl_easy_setopt(curl, CURLOPT_CAINFO, certificates);
    CURLcode code = curl_easy_perform(curl);
    curl_easy_cleanup(curl);
    /* libcurl's message for an HTTP error may contain a signed URL. */
    if (request->status >= 400 || (code == CURLE_OK && request->status / 100 != 2))
        return error_set(err, "the server answered with status %ld", request->status);
    return code == CURLE_OK || error_set(err, "%s", *cause ? cause : curl_easy_strerror(code));
}

static bool is_transient(long status) {
    return status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504);
}

static bool send_with_retries(http_request *request, const body_sink *sink, error_msg *err) {
    for (int32_t retry = 0; !send_request(request, sink, err); retry++) {
        if (!is_transient(request->status) || request->timeout_s || retry == MAX_RETRIES)
            return false;
        if (request->retry_after_s > MAX_RETRY_AFTER_S)
            return error_set(err, "%s; run again in %ld s", err->text, request->retry_after_s);
        /* The server rounds its delay to whole seconds. */
        long delay_s = request->retry_after_s >= 0 ? request->retry_after_s + 1
                                                   : MIN(1L << retry, MAX_BACKOFF_S);
        log_info("%s; retry %d of %d in %ld s", err->text, retry + 1, MAX_RETRIES, delay_s);
        sleep((unsigned)delay_s);
    }
    return true;
}

/* The hub answers 401 to an expired token even for a public model. */
static bool http_get(http_request *request, const body_sink *sink, error_msg *err) {
    bool ok = send_with_retries(request, sink, err);
    if (request->status != 401 || !request->token) return ok;
    http_request rejected = *request;
    request->token = nullptr;
    ok = send_with_retries(request, sink, err);
    if (request->status == 401)
        *request = rejected;
    else
        log_info("continuing without the token, which the hub rejected: %s",
                 *rejected.error_message ? rejected.error_message : "status 401");
    return ok;
}

static size_t on_document(char *data, size_t size, size_t n, void *context) {
    bytes *out = context;
    if (out->n + n > MAX_DOCUMENT_BYTES) return 0;
    bytes_append(out, data, n);
    return size * n;
}

bool download_bytes(http_request *request, bytes *out, error_msg *err) {
    return http_get(request, &(body_sink){.on_body = on_document, .context = out}, err);
}

typedef struct {
    const http_request *request;
    bytes *out;
    size_t end;
    bool has_started;
} prefix_transfer;

static size_t on_prefix(char *data, size_t size, size_t n, void *context) {
    prefix_transfer *t = context;
    if (t->request->status / 100 != 2) return size * n;
    /* A server that ignores the range sends the whole file; a short count aborts that at `end`. */
    if (!t->has_started && t->request->status != 206) bytes_truncate(t->out, 0);
    t->has_started = true;
    size_t accepted_bytes = MIN(size * n, t->end - t->out->n);
    bytes_append(t->out, data, accepted_bytes);
    return accepted_bytes;
}

bool download_prefix(http_request *request, size_t end, bytes *out, error_msg *err) {
    for (size_t first; (first = out->n) < end;) {
        prefix_transfer t = {request, out, end};
        if (http_get(request, &(body_sink){(int64_t)first, (int64_t)end, on_prefix, &t}, err))
            error_format(err, "the response is truncated");
        if (out->n <= first) return false;
    }
    return true;
}

typedef struct {
    http_request *request;
    const download_target *target;
    int fd; /* of the partial file */
    EVP_MD_CTX *digest;
    int64_t received_bytes; /* bytes in the file and the digest */
    int64_t resume_offset;  /* received_bytes at the start of this attempt */
    bool is_too_long;
    int write_errno;
    double start_s, last_progress_s;
} file_transfer;

static void show_progress(file_transfer *t, bool is_last) {
    bool is_terminal = isatty(STDERR_FILENO);
    double now = clock_get_seconds();
    if (!(is_last && is_terminal) && now - t->last_progress_s < (is_terminal ? 0.1 : 10)) return;
    t->last_progress_s = now;
    double fraction = t->target->byte_count > 0
                          ? (double)t->received_bytes / (double)t->target->byte_count
                          : is_last;
    char line[128];
    snprintf(line, sizeof line, "[%-30.*s] %3.0f%% %.1f MB, %.1f MB/s", (int)(30 * fraction),
             "##############################", 100 * fraction, 1e-6 * (double)t->received_bytes,
             1e-6 * (double)(t->received_bytes - t->resume_offset) / (now - t->start_s));
    if (is_terminal)
        fprintf(stderr, "\r%s\033[K%s", line, is_last ? "\n" : "");
    else
        log_info("%s", line);
}

static void start_digest(file_transfer *t) {
    bool is_git = t->target->checksum && strlen(t->target->checksum) == SHA1_DIGITS;
    EVP_DigestInit_ex(t->digest, is_git ? EVP_sha1() : EVP_sha256(), nullptr);
    char git_header[32];
    int n = snprintf(git_header, sizeof git_header, "blob %" PRId64, t->target->byte_count);
    if (is_git) EVP_DigestUpdate(t->digest, git_header, (size_t)n + 1);
    t->received_bytes = t->resume_offset = 0;
}

static void restart_transfer(file_transfer *t) {
    start_digest(t);
    if (ftruncate(t->fd, 0) != 0) t->write_errno = errno;
}

static void hash_partial_file(file_transfer *t) {
    start_digest(t);
    char chunk[1 << 16];
    for (ssize_t n; (n = pread(t->fd, chunk, sizeof chunk, t->received_bytes)) > 0;
         t->received_bytes += n)
        EVP_DigestUpdate(t->digest, chunk, (size_t)n);
}

static size_t on_content(char *data, size_t size, size_t n, void *context) {
    file_transfer *t = context;
    if (t->request->status / 100 != 2) return size * n;
    if (t->resume_offset && t->request->status != 206)
        restart_transfer(t); /* The server ignored the Range header. */
    t->is_too_long =
        t->target->byte_count >= 0 && t->received_bytes + (int64_t)n > t->target->byte_count;
    for (size_t done = 0; done < n;) {
        if (t->is_too_long || t->write_errno) return 0;
        ssize_t written = pwrite(t->fd, data + done, n - done, t->received_bytes);
        if (written < 0) {
            t->write_errno = errno;
            return 0;
        }
        EVP_DigestUpdate(t->digest, data + done, (size_t)written);
        t->received_bytes += written;
        done += (size_t)written;
    }
    show_progress(t, false);
    return size * n;
}

/* Repeats the request until the file is complete or MAX_STALLED_ATTEMPTS attempts make no progress.
 */
static bool receive_body(file_transfer *t, error_msg *err) {
    int64_t max_received_bytes = t->received_bytes;
    for (int32_t stalled_count = 0;;) {
        if (t->target->byte_count >= 0 && t->received_bytes >= t->target->byte_count) return true;
        if (!t->target->checksum)
            restart_transfer(t); /* Only a checksum detects a mix of versions. */
        t->resume_offset = t->received_bytes;
        t->start_s = t->last_progress_s = clock_get_seconds();
        bool ok = http_get(t->request, &(body_sink){t->received_bytes, 0, on_content, t}, err);
        if (t->received_bytes > t->resume_offset) show_progress(t, true);
        long status = t->request->status;
        if (t->write_errno) return false;
        if (t->is_too_long || status == 416 || (ok && t->target->byte_count < 0)) return true;
        if (ok && t->received_bytes == t->target->byte_count) return true;
        if (ok) error_format(err, "the response is truncated");
        if (status >= 400) return false; /* http_get has done any retries. */
        stalled_count = t->received_bytes > max_received_bytes ? 0 : stalled_count + 1;
        max_received_bytes = MAX(max_received_bytes, t->received_bytes);
        if (stalled_count == MAX_STALLED_ATTEMPTS) return false;
        usleep(300000U * (unsigned)stalled_count);
    }
}

static bool verify_checksum(file_transfer *t) {
    uint8_t digest[EVP_MAX_MD_SIZE];
    char hex[2 * EVP_MAX_MD_SIZE + 1] = "";
    unsigned n = 0;
    EVP_DigestFinal_ex(t->digest, digest, &n);
    for (size_t i = 0; i < n; i++) snprintf(hex + 2 * i, 3, "%02x", digest[i]);
    if (t->is_too_long) return false;
    return t->target->checksum ? strcasecmp(hex, t->target->checksum) == 0
                               : t->request->status != 416;
}

static bool check_free_space(const file_transfer *t, error_msg *err) {
    struct statvfs disk;
    if (fstatvfs(t->fd, &disk) != 0 || !disk.f_blocks)
        return true; /* Some file systems report no size. */
    double needed = (double)(t->target->byte_count - t->received_bytes);
    double available = (double)disk.f_bavail * (double)disk.f_frsize;
    return needed <= available ||
           error_set(err,
                     "needs %.0f MB more, and the disk of %s has %.0f MB free; free disk space",
                     1e-6 * needed, t->target->path, 1e-6 * available);
}

static bool download_and_verify(file_transfer *t, error_msg *err) {
    hash_partial_file(t);
    for (bool is_from_start = t->received_bytes == 0;; is_from_start = true) {
        if (!check_free_space(t, err)) return false;
        bool ok = receive_body(t, err);
        if (ok && fsync(t->fd) != 0) t->write_errno = errno;
        if (t->write_errno)
            return error_set(err, "cannot write %s: %s; free disk space and run again to resume",
                             t->target->path, strerror(t->write_errno));
        if (!ok) {
            error_msg cause = *err;
            return error_set(err, "%s%s", cause.text,
                             t->received_bytes ? "; run again to resume" : "");
        }
        if (verify_checksum(t)) return true;
        restart_transfer(t);
        t->is_too_long = false;
        if (is_from_start)
            return error_set(err, "the downloaded data does not match its checksum; run again");
    }
}

static bool download_locked(http_request *request, const download_target *target, error_msg *err) {
    web_init();
    char *partial = mem_format("%s.incomplete", target->path);
    file_transfer t = {request, target, open(partial, O_RDWR | O_CREAT | O_CLOEXEC, 0666),
                       EVP_MD_CTX_new()};
    bool ok = t.fd >= 0 || error_set(err, "%s: %s", partial, strerror(errno));
    if (ok) log_info("downloading %s", target->label);
    ok = ok && download_and_verify(&t, err) &&
         (rename(partial, target->path) == 0 || error_set(err, "%s: %s", partial, strerror(errno)));
    if (!ok && t.received_bytes == 0) unlink(partial);
    if (t.fd >= 0) close(t.fd);
    EVP_MD_CTX_free(t.digest);
    free(partial);
    return ok;
}

/* The descriptor that holds the lock, or -1. */
static int acquire_lock(const download_target *target, error_msg *err) {
    for (;;) {
        int fd = open(target->lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (fd < 0) {
            error_format(err, "%s: %s", target->lock_path, strerror(errno));
            return -1;
        }
        if (flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
            log_info("waiting for another program to download %s", target->label);
            flock(fd, LOCK_EX);
        }
        struct stat status; /* Python's filelock may unlink the file when it unlocks. */
        if (fstat(fd, &status) != 0 || status.st_nlink > 0) return fd;
        close(fd);
    }
}

static bool is_downloaded(const download_target *target) {
    struct stat status;
    return stat(target->path, &status) == 0 &&
           (target->byte_count < 0 || status.st_size == target->byte_count);
}

bool download_to_target(http_request *request, const download_target *target, error_msg *err) {
    if (is_downloaded(target)) return true;
    if (!file_make_parents(target->path, err) || !file_make_parents(target->lock_path, err))
        return false;
    int lock = acquire_lock(target, err);
    if (lock < 0) return false;
    bool ok = is_downloaded(target) || download_locked(request, target, err);
    close(lock);
    return ok || error_prefix(err, "%s", target->label);
}

bool download_verify_file(const download_target *target) {
    web_init();
    file_transfer t = {&(http_request){}, target, open(target->path, O_RDONLY | O_CLOEXEC),
                       EVP_MD_CTX_new()};
    hash_partial_file(&t);
    bool is_valid = t.fd >= 0 && verify_checksum(&t);
    if (t.fd >= 0) close(t.fd);
    EVP_MD_CTX_free(t.digest);
    return is_valid;
}

bool download_file(const char *url, const char *path, const char *sha256, error_msg *err) {
    char *lock_path = mem_format("%s.lock", path);
    bool ok = download_to_target(&(http_request){url},
                                 &(download_target){path, lock_path, url, -1, sha256}, err);
    free(lock_path);
    return ok;
}
