#include "lib/base/cgroup.h"

#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"

enum { MOST_BYTES = 1 << 16 };

/* The file's first two numbers. One that is missing, "max" or negative comes as 0. */
static void read_numbers(const char *folder, const char *name, uint64_t numbers[2]) {
    char line[128] = "", *next = line;
    FILE *file = fopen(mn_path("%s/%s", folder, name).text, "re");
    if (file && !fgets(line, sizeof line, file)) *line = '\0';
    if (file) fclose(file);
    for (size_t i = 0; i < 2; i++) {
        long long number = strtoll(next, &next, 10);
        numbers[i] = number > 0 ? (uint64_t)number : 0;
    }
}

static void lower_to_group(struct mn_cgroup_limits *limits, const char *folder) {
    uint64_t memory[2], quota[2], period[2];
    read_numbers(folder, "memory.max", memory);
    if (!memory[0]) read_numbers(folder, "memory.limit_in_bytes", memory);
    if (memory[0]) limits->memory_bytes = MN_MIN(limits->memory_bytes, memory[0]);

    read_numbers(folder, "cpu.max", quota);
    period[0] = quota[1];
    if (!quota[0]) read_numbers(folder, "cpu.cfs_quota_us", quota);
    if (quota[0] && !period[0]) read_numbers(folder, "cpu.cfs_period_us", period);
    if (quota[0] && period[0])
        limits->cores = (int)MN_MIN((uint64_t)limits->cores, (quota[0] - 1) / period[0] + 1);
}

/* A container may see its own group as the top, under a path that it does not have. So the top is
 * read too, whatever is missing on the way. */
static void lower_to_groups(struct mn_cgroup_limits *limits, const char *root,
                            const char *controllers, char *group) {
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = '\0';
        lower_to_group(limits, mn_path("%s/sys/fs/cgroup/%s%s", root, controllers, group).text);
    }
}

/* Each line is "ID:CONTROLLERS:GROUP", with no controllers in version 2. */
struct mn_cgroup_limits mn_cgroup_limits(const char *root) {
    struct mn_cgroup_limits limits = {SIZE_MAX, INT_MAX};
    char *text;
    struct mn_error ignored;
    if (mn_file_read(mn_path("%s/proc/self/cgroup", root).text, MOST_BYTES, &text, &(size_t){0},
                     &ignored) != MN_OK)
        return limits;
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        if (line && (!*controllers || strstr(controllers, "memory") || strstr(controllers, "cpu")))
            lower_to_groups(&limits, root, controllers, line);
    }
    free(text);
    return limits;
}
