/* What a container or a service manager allows this process, through control groups of either
 * version. A group's limit holds for all groups beneath it. */
#pragma once

#include <stddef.h>

struct mn_cgroup_limits {
    size_t memory_bytes; /* SIZE_MAX for none */
    int cores;           /* the CPU quota, rounded up; INT_MAX for none */
};

/* `root` is "" but in tests, where it stands before /proc and /sys. */
struct mn_cgroup_limits mn_cgroup_limits(const char *root);
