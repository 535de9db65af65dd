/* Limits as hosts and containers show them, in a folder that stands for the root. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/cgroup.h"
#include "lib/base/file.h"
#include "support/unit.h"

/* `files` has each path and then its text, and ends with NULL. */
static void check(const char *const *files, size_t memory_bytes, int cores) {
    char *root;
    struct mn_error err;
    assert_ok(mn_make_temporary_folder("cgroup", &root, &err), &err);
    for (; *files; files += 2) {
        struct mn_path path = mn_path("%s/%s", root, files[0]);
        assert_ok(mn_make_folder_of(path.text, &err), &err);
        assert_ok(mn_file_write(path.text, files[1], strlen(files[1]), 0600, &err), &err);
    }
    struct mn_cgroup_limits limits = mn_cgroup_limits(root);
    mn_remove_tree(root);
    free(root);
    assert_int_equal(limits.memory_bytes, memory_bytes);
    assert_int_equal(limits.cores, cores);
}

static void test_in_version_2_the_lowest_limit_above_counts(void **state) {
    (void)state;
    check((const char *[]){"proc/self/cgroup", "0::/pods/one\n",
                           "sys/fs/cgroup/pods/one/memory.max", "max\n",
                           "sys/fs/cgroup/pods/one/cpu.max", "250000 100000\n",
                           "sys/fs/cgroup/pods/memory.max", "1000000\n",
                           "sys/fs/cgroup/pods/cpu.max", "max 100000\n", NULL},
          1000000, 3);
}

static void test_in_version_1_each_controller_has_its_own_group(void **state) {
    (void)state;
    check((const char *[]){"proc/self/cgroup",
                           "4:memory:/slurm/job\n2:cpu,cpuacct:/docker/x\n0::/\n",
                           "sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n",
                           "sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes", "4096\n",
                           "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n",
                           "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n", NULL},
          4096, 1);
}

static void test_with_no_groups_or_no_quota_there_is_no_limit(void **state) {
    (void)state;
    check((const char *[]){NULL}, SIZE_MAX, INT_MAX);
    check((const char *[]){"proc/self/cgroup", "1:cpu:/\nrubbish\n",
                           "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n",
                           "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n", NULL},
          SIZE_MAX, INT_MAX);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_in_version_2_the_lowest_limit_above_counts),
        cmocka_unit_test(test_in_version_1_each_controller_has_its_own_group),
        cmocka_unit_test(test_with_no_groups_or_no_quota_there_is_no_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
