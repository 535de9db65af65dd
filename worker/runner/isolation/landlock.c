#include "worker/runner/isolation/landlock.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

/* The kernel's interface, since the headers that we build with are older than the kernels that we
 * run on. The calls have these numbers on every architecture. */
enum { CREATE_RULESET = 444, ADD_RULE, RESTRICT_SELF };
enum { ASK_VERSION = 1, RULE_PATH_BENEATH = 1, SCOPE_SIGNAL = 2 };
enum { VERSION_RENAME = 2, VERSION_TRUNCATE = 3, VERSION_SCOPES = 6 };
enum { EXECUTE = 1, WRITE_FILE = 2, READ_FILE = 4, READ_FOLDER = 8, TRUNCATE = 1 << 14 };
enum { ALL_RIGHTS = 2 * TRUNCATE - 1, FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE };
struct ruleset_attributes {
    uint64_t file_rights, network_rights, scopes;
};
struct __attribute__((packed)) path_beneath {
    uint64_t rights;
    int32_t fd;
};

static long version(void) {
    return syscall(CREATE_RULESET, NULL, 0, ASK_VERSION);
}

bool mn_landlock_can_hide_files(void) {
    return version() >= VERSION_RENAME;
}

struct ruleset {
    int fd;
    uint64_t known_rights;
    const struct mn_path_rules *rules;
};

static int grant(const struct ruleset *ruleset, const char *path, enum mn_access access,
                 struct mn_error *err) {
    static const uint64_t rights[] = {[MN_HIDDEN] = READ_FOLDER,
                                      [MN_READ_ONLY] = EXECUTE | READ_FILE | READ_FOLDER,
                                      [MN_OPEN] = ALL_RIGHTS};
    struct path_beneath rule = {rights[access] & ruleset->known_rights,
                                open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC)};
    struct stat info;
    if (rule.fd < 0) return MN_OK;
    bool is_there = fstat(rule.fd, &info) == 0 && !S_ISLNK(info.st_mode);
    if (is_there && !S_ISDIR(info.st_mode)) rule.rights &= FILE_RIGHTS;
    /* EBADFD is for the kernel's own objects, which Landlock does not restrict. */
    int code = !is_there || !rule.rights ||
                       syscall(ADD_RULE, ruleset->fd, RULE_PATH_BENEATH, &rule, 0) == 0 ||
                       errno == EBADFD
                   ? MN_OK
                   : mn_fail_errno(err, "cannot let the task reach %s", path);
    close(rule.fd);
    return code;
}

static int grant_tree(const struct ruleset *ruleset, const char *path, struct mn_error *err) {
    const struct mn_path_rules *rules = ruleset->rules;
    enum mn_access own = mn_path_rules_access(rules, path), least = own;
    for (size_t i = 0; i < rules->count; i++)
        if (mn_path_is_within(rules->items[i].path, path))
            least = MN_MIN(least, rules->items[i].access);
    int code = grant(ruleset, path, least, err);
    DIR *listing = least < own ? opendir(path) : NULL;
    for (const struct dirent *entry; listing && code == MN_OK && (entry = readdir(listing));) {
        if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0) continue;
        char *inner = mn_format("%s/%s", path[1] ? path : "", entry->d_name);
        code = grant_tree(ruleset, inner, err);
        free(inner);
    }
    if (listing) closedir(listing);
    return code;
}

int mn_landlock_make(const struct mn_path_rules *rules, int *fd, struct mn_error *err) {
    long known = version();
    struct ruleset_attributes attributes = {.scopes = known >= VERSION_SCOPES ? SCOPE_SIGNAL : 0};
    if (rules) attributes.file_rights = known >= VERSION_TRUNCATE ? ALL_RIGHTS : TRUNCATE - 1;
    *fd = -1;
    if (!rules && !attributes.scopes) return MN_OK;
    *fd = (int)syscall(CREATE_RULESET, &attributes, sizeof attributes, 0);
    if (*fd < 0) return mn_fail_errno(err, "cannot make a Landlock ruleset");
    if (!rules) return MN_OK;
    struct ruleset ruleset = {*fd, attributes.file_rights, rules};
    MN_TRY(grant_tree(&ruleset, "/", err));
    /* That walk does not go into a hidden folder for what is open within it. */
    for (size_t i = 0; i < rules->count; i++)
        if (rules->items[i].access != MN_HIDDEN)
            MN_TRY(grant_tree(&ruleset, rules->items[i].path, err));
    return MN_OK;
}

bool mn_landlock_enforce(int fd) {
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           (fd < 0 || syscall(RESTRICT_SELF, fd, 0) == 0);
}
