#include "tests/support/testing.h"

#include <ftw.h>
#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/mem.h"
#include "base/system.h"

static int remove_entry(const char *path, const struct stat *, int, struct FTW *) {
    return remove(path);
}

/* `files` alternates paths and contents, and ends with nullptr. The first is the membership
 * file. */
static cgroup_limits read_tree(const char *const *files) {
    char root[] = "/tmp/gallop-cgroup-XXXXXX";
    assert_non_null(mkdtemp(root));
    for (const char *const *file = files; *file; file += 2) {
        char *path = mem_format("%s/%s", root, file[0]);
        for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
            *slash = 0;
            mkdir(path, 0700);
        }
        error_msg err;
        assert_ok(file_write(path, file[1], strlen(file[1]), &err), &err);
        free(path);
    }
    char *membership = mem_format("%s/%s", root, files[0]);
    cgroup_limits limits = system_read_cgroup_limits(membership, root);
    free(membership);
    nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    return limits;
}

TEST(lowest_limit_among_ancestor_cgroups_applies) {
    cgroup_limits limits = read_tree((const char *[]){
        "self", "0::/pod/box\n", "pod/cpu.max", "250000 100000\n", "pod/box/cpu.max",
        "max 100000\n", "pod/memory.max", "9000\n", "pod/memory.stat", "anon 7000\nfile 1500\n",
        "pod/box/memory.max", "5000\n", "pod/box/memory.stat", "anon 1000\nfile 1500\n", nullptr});
    assert_true(limits.cores == 2.5 && limits.total_bytes == 5000 && limits.free_bytes == 2000);
}

TEST(container_cgroup_is_read_at_the_mount_point) {
    cgroup_limits limits = read_tree((const char *[]){"self", "0::/\n", "cpu.max", "50000 100000\n",
                                                      "memory.max", "max\n", nullptr});
    assert_true(limits.cores == 0.5 && isinf(limits.total_bytes) && isinf(limits.free_bytes));
}

TEST(cgroup_v1_limits_apply) {
    cgroup_limits limits = read_tree((const char *[]){
        "self", "5:memory:/docker/id\n3:cpu,cpuacct:/job\n0::/\n", "cpu,cpuacct/cpu.cfs_quota_us",
        "-1\n", "cpu,cpuacct/cpu.cfs_period_us", "100000\n", "cpu,cpuacct/job/cpu.cfs_quota_us",
        "300000\n", "cpu,cpuacct/job/cpu.cfs_period_us", "100000\n", "memory/memory.limit_in_bytes",
        "8000\n", "memory/memory.stat", "rss 1\ntotal_rss 3000\ntotal_inactive_anon 3500\n",
        nullptr});
    assert_true(limits.cores == 3 && limits.total_bytes == 8000 && limits.free_bytes == 5000);
}

TEST(core_count_follows_cpu_affinity) {
    cpu_set_t before, one;
    assert_int_equal(sched_getaffinity(0, sizeof before, &before), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(system_get_core_count(), 1);
    assert_int_equal(sched_setaffinity(0, sizeof before, &before), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lowest_limit_among_ancestor_cgroups_applies),
        cmocka_unit_test(container_cgroup_is_read_at_the_mount_point),
        cmocka_unit_test(cgroup_v1_limits_apply),
        cmocka_unit_test(core_count_follows_cpu_affinity),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
