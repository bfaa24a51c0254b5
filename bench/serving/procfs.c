#include "bench/serving/procfs.h"

#include <glob.h>
#include <stdio.h>
#include <unistd.h>

#include "base/file.h"

static pid_t read_parent_pid(const char *stat_path) {
    bytes stat = {};
    error_msg ignored;
    /* The format is "pid (name) state ppid ...", and the name may contain any character. */
    const char *name_end =
        file_read(stat_path, &stat, &ignored) && stat.n ? strrchr(stat.data, ')') : nullptr;
    pid_t parent = name_end ? (pid_t)strtol(name_end + 4, nullptr, 10) : 0;
    bytes_free(&stat);
    return parent;
}

static pid_t parse_pid(const char *proc_path) {
    return (pid_t)strtol(proc_path + strlen("/proc/"), nullptr, 10);
}

static int compare_proc_paths(const void *a, const void *b) {
    return parse_pid(*(char *const *)a) - parse_pid(*(char *const *)b);
}

void procfs_list_process_tree(pid_t root, int_vec *pids) {
    size_t first = pids->n;
    vec_push(pids, root);
    glob_t stats;
    if (glob("/proc/[0-9]*/stat", GLOB_NOSORT, nullptr, &stats)) return;
    qsort(stats.gl_pathv, stats.gl_pathc, sizeof(char *), compare_proc_paths);
    int_vec parents = {};
    for (size_t i = 0; i < stats.gl_pathc; i++)
        vec_push(&parents, read_parent_pid(stats.gl_pathv[i]));
    for (size_t queue_index = first; queue_index < pids->n; queue_index++)
        for (size_t i = 0; i < parents.n; i++)
            if (parents.items[i] == pids->items[queue_index])
                vec_push(pids, parse_pid(stats.gl_pathv[i]));
    vec_free(&parents);
    globfree(&stats);
}

/* Returns "socket:[INODE]" for the listener on `port` in a table such as /proc/net/tcp, or nullptr.
 */
static char *find_listening_socket(const char *table_path, int32_t port) {
    FILE *table = fopen(table_path, "re");
    char line[512], local_port[8], state[4], inode[24], *name = nullptr;
    while (table && !name && fgets(line, sizeof line, table))
        if (sscanf(line, "%*s %*[^:]:%7s %*s %3s %*s %*s %*s %*s %*s %23s", local_port, state,
                   inode) == 3 &&
            strtol(local_port, nullptr, 16) == port && !strcmp(state, "0A"))
            name = mem_format("socket:[%s]", inode);
    if (table) fclose(table);
    return name;
}

pid_t procfs_find_listener(int32_t port) {
    char *name = find_listening_socket("/proc/net/tcp", port);
    if (!name) name = find_listening_socket("/proc/net/tcp6", port);
    pid_t owner = 0;
    glob_t links;
    if (name && !glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, nullptr, &links)) {
        for (size_t i = 0; i < links.gl_pathc; i++) {
            char target[64] = {};
            pid_t pid = parse_pid(links.gl_pathv[i]);
            if (readlink(links.gl_pathv[i], target, sizeof target - 1) > 0 &&
                !strcmp(target, name) && (!owner || pid < owner))
                owner = pid; /* Workers inherit the socket from the lowest pid. */
        }
        globfree(&links);
    }
    free(name);
    return owner;
}
