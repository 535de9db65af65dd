#include "cli/jobs/link_targets.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/text.h"

enum { MAX_HOPS = 40 /* as in the kernel */ };

static int ask_once(struct mn_link_targets *targets, const char *folder, struct mn_error *err) {
    for (size_t i = 0; i < targets->asked.count; i++)
        if (strcmp(targets->asked.items[i], folder) == 0) return MN_OK;
    mn_words_format(&targets->asked, "%s", folder);
    int code = mn_git_ignores_add(&targets->ignores, folder, err);
    return targets->is_data && !mn_folder_has(folder, ".git") ? MN_OK : code;
}

/* The length of the folder whose rules decide: the named one, or else the nearest repository's top,
 * or else the file's own. */
static size_t base_bytes(const struct mn_link_targets *targets, const char *real) {
    char *top = realpath(targets->top, NULL);
    size_t bytes = top ? strlen(top) : 0;
    bool is_inside = top && strncmp(real, top, bytes) == 0 && real[bytes] == '/';
    free(top);
    if (is_inside) return bytes;
    char *way = mn_copy_text(real);
    bytes = (size_t)(strrchr(way, '/') - way);
    for (char *end; (end = strrchr(way, '/')) && end > way;) {
        *end = '\0';
        if (!mn_folder_has(way, ".git")) continue;
        bytes = strlen(way);
        break;
    }
    free(way);
    return bytes;
}

/* `real` has no link but perhaps its last name. git-annex keeps tracked files' contents in .git. */
static int judge(struct mn_link_targets *targets, char *real, bool *is_ignored,
                 struct mn_error *err) {
    const char *git = strstr(real, "/.git/");
    *is_ignored = git ? !strstr(git, "/annex/objects/") : strcmp(mn_path_name(real), ".git") == 0;
    if (git || *is_ignored || (targets->is_data && *mn_path_name(real) != '.')) return MN_OK;
    char *first = real + base_bytes(targets, real);
    bool is_asked = false;
    int code = MN_OK;
    for (char *end = first; end && code == MN_OK && !*is_ignored; end = strchr(end + 1, '/')) {
        *end = '\0';
        *is_ignored = end > first && mn_git_ignores_has(&targets->ignores, real);
        bool has_rules =
            end > real && !*is_ignored &&
            (mn_folder_has(real, ".git") || (!is_asked && mn_folder_has(real, ".gitignore")) ||
             (end == first && mn_git_has_repository(real)));
        if (has_rules) code = ask_once(targets, real, err);
        is_asked |= has_rules;
        *end = '/';
    }
    *is_ignored |= mn_git_ignores_has(&targets->ignores, real);
    return code;
}

/* NULL if it leads nowhere. Free it. */
static char *resolve_folder_of(const char *path) {
    const char *name = mn_path_name(path);
    if (!*name || strcmp(name, ".") == 0 || strcmp(name, "..") == 0) return realpath(path, NULL);
    char *folder = mn_path_folder(path), *real = realpath(folder, NULL);
    char *whole = real ? mn_format("%s/%s", real[1] ? real : "", name) : NULL;
    free(real);
    free(folder);
    return whole;
}

/* NULL unless `real` is a link. Free it. */
static char *follow(const char *real) {
    char text[PATH_MAX];
    ssize_t bytes = readlink(real, text, sizeof text - 1);
    if (bytes <= 0) return NULL;
    text[bytes] = '\0';
    int folder_bytes = *text == '/' ? 0 : (int)(mn_path_name(real) - real);
    char *path = mn_format("%.*s%s", folder_bytes, real, text), *next = resolve_folder_of(path);
    free(path);
    return next;
}

int mn_link_leads_to_ignored(struct mn_link_targets *targets, const char *path, bool *is_ignored,
                             struct mn_error *err) {
    *is_ignored = false;
    char *real = resolve_folder_of(path);
    int code = MN_OK;
    for (int hops = 0; real && hops < MAX_HOPS && code == MN_OK && !*is_ignored; hops++) {
        code = judge(targets, real, is_ignored, err);
        char *next = follow(real);
        free(real);
        real = next;
    }
    free(real);
    return code;
}

void mn_link_targets_release(struct mn_link_targets *targets) {
    mn_git_ignores_release(&targets->ignores);
    mn_words_release(&targets->asked);
}
