/* An LD_PRELOAD allocator for fault injection: it fails once, at one allocation site. A site is a
 * hash of the innermost SITE_FRAMES return addresses, and is stable across runs of one build.
 *   ALLOCATION_LOG=FILE   receives "SITE CALLER" for each new site, or "SITE" when it fails
 *   ALLOCATION_FAILS=SITE fails the first allocation at SITE */
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTBEGIN(bugprone-reserved-identifier): glibc's internal allocator entry points. */
void *__libc_malloc(size_t n), *__libc_calloc(size_t count, size_t n);
void *__libc_realloc(void *old, size_t n);
/* NOLINTEND(bugprone-reserved-identifier) */

constexpr int SKIPPED_FRAMES = 2;
constexpr int SITE_FRAMES = 4;
constexpr int MAX_SITES = 1 << 16;

static int log_fd = -1;
static uint64_t failing_site;
static _Atomic uint64_t seen_sites[MAX_SITES];
[[gnu::tls_model("initial-exec")]] static thread_local bool is_in_hook;

typedef int main_function(int argument_count, char **arguments, char **environment);
static main_function *real_main;

/* Nothing fails before main: NVIDIA's runtime does not check the allocations in its constructors.
 */
static int run_main(int argument_count, char **arguments, char **environment) {
    backtrace(&(void *){}, 1); /* The first call loads a library. */
    const char *site = getenv("ALLOCATION_FAILS"), *path = getenv("ALLOCATION_LOG");
    if (site) failing_site = strtoull(site, nullptr, 16);
    if (path) log_fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    return real_main(argument_count, arguments, environment);
}

/* NOLINTNEXTLINE(bugprone-reserved-identifier): glibc calls main from this. */
int __libc_start_main(main_function *entry, int argument_count, char **arguments, void *init,
                      void *fini, void *loader_fini, void *stack_end) {
    auto next = (typeof(__libc_start_main) *)dlsym(RTLD_NEXT, "__libc_start_main");
    real_main = entry;
    return next(run_main, argument_count, arguments, init, fini, loader_fini, stack_end);
}

static bool insert_site(uint64_t site) {
    for (uint64_t i = site >> 32;; i++) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&seen_sites[i % MAX_SITES], &found, site)) return true;
        if (found == site) return false;
    }
}

static uint64_t hash_frame(uint64_t hash, char *address) {
    struct dl_find_object object;
    if (_dl_find_object(address, &object)) return hash;
    return (hash ^ (uint64_t)(address - (char *)object.dlfo_map_start)) * 0x9e3779b97f4a7c15;
}

[[gnu::noinline]] static bool should_fail(void) {
    if (log_fd < 0 || is_in_hook) return false;
    is_in_hook = true;
    int saved_errno = errno;
    void *frames[SKIPPED_FRAMES + SITE_FRAMES] = {};
    backtrace(frames, SKIPPED_FRAMES + SITE_FRAMES);
    uint64_t caller = hash_frame(1, frames[SKIPPED_FRAMES]), site = caller;
    for (int i = 1; i < SITE_FRAMES; i++) site = hash_frame(site, frames[SKIPPED_FRAMES + i]);
    bool is_first = insert_site(site), is_failing = is_first && site == failing_site;
    if (is_failing) dprintf(log_fd, "%lx\n", site);
    if (is_first && !failing_site) dprintf(log_fd, "%lx %lx\n", site, caller);
    errno = is_failing ? ENOMEM : saved_errno;
    is_in_hook = false;
    return is_failing;
}

void *malloc(size_t n) {
    return should_fail() ? nullptr : __libc_malloc(n);
}

void *calloc(size_t count, size_t n) {
    return should_fail() ? nullptr : __libc_calloc(count, n);
}

void *realloc(void *old, size_t n) {
    return n && should_fail() ? nullptr : __libc_realloc(old, n);
}

void *mmap(void *address, size_t n, int protection, int flags, int fd, off_t offset) {
    return should_fail() ? MAP_FAILED
                         : (void *)syscall(SYS_mmap, address, n, protection, flags, fd, offset);
}
