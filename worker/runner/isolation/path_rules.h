/* What a process may do with the files under each of some paths. The longest path that matches
 * decides, and a file that none matches is open. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum mn_access { MN_HIDDEN, MN_READ_ONLY, MN_OPEN };

struct mn_path_rule {
    char *path; /* absolute, and through no link */
    enum mn_access access;
    bool is_folder;
};

/* Starts zeroed. Sorted by path, so a folder's rule comes before those within it. */
struct mn_path_rules {
    struct mn_path_rule *items;
    size_t count;
};

/* Follows links, and ignores a path that does not exist. It replaces an earlier rule for the same
 * path. */
void mn_path_rules_set(struct mn_path_rules *rules, const char *path, enum mn_access access);
void mn_path_rules_release(struct mn_path_rules *rules);

/* For an absolute path through no link. */
enum mn_access mn_path_rules_access(const struct mn_path_rules *rules, const char *path);

/* Whether `path` is `folder`, or lies under it. */
bool mn_path_is_within(const char *path, const char *folder);
