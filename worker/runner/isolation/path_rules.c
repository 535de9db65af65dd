#include "worker/runner/isolation/path_rules.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "lib/base/memory.h"

void mn_path_rules_set(struct mn_path_rules *rules, const char *path, enum mn_access access) {
    char *real = realpath(path, NULL);
    struct stat info;
    if (!real || stat(real, &info) != 0) {
        free(real);
        return;
    }
    size_t at = 0;
    while (at < rules->count && strcmp(rules->items[at].path, real) < 0) at++;
    if (at < rules->count && strcmp(rules->items[at].path, real) == 0) {
        free(rules->items[at].path);
    } else {
        MN_APPEND(rules->items, rules->count, (struct mn_path_rule){0});
        memmove(rules->items + at + 1, rules->items + at,
                (rules->count - 1 - at) * sizeof *rules->items);
    }
    rules->items[at] = (struct mn_path_rule){real, access, S_ISDIR(info.st_mode)};
}

void mn_path_rules_release(struct mn_path_rules *rules) {
    for (size_t i = 0; i < rules->count; i++) free(rules->items[i].path);
    free(rules->items);
    *rules = (struct mn_path_rules){0};
}

enum mn_access mn_path_rules_access(const struct mn_path_rules *rules, const char *path) {
    for (size_t i = rules->count; i-- > 0;)
        if (mn_path_is_within(path, rules->items[i].path)) return rules->items[i].access;
    return MN_OPEN;
}

bool mn_path_is_within(const char *path, const char *folder) {
    size_t bytes = strcmp(folder, "/") == 0 ? 0 : strlen(folder);
    return strncmp(path, folder, bytes) == 0 && (path[bytes] == '/' || path[bytes] == '\0');
}
