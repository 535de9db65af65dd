#include "lib/storage/cache_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/settings.h"

enum { KEY_DIGITS = 32, BLOCK_BYTES = 4096, LOCK_TRIES = 60000, LOCK_PAUSE_US = 1000 };

#define DEFAULT_LIMIT_BYTES (UINT64_C(20) << 30)

/* It holds what needed credentials to fetch, and what it holds is trusted. */
static int make_private(const char *root, char **path, struct mn_error *err) {
    *path = mn_format("%s/v1", root);
    struct stat info;
    int code = access(*path, F_OK) == 0 ? MN_OK : mn_make_writable_folder(root, err);
    if (code == MN_OK) mkdir(*path, 0700);
    if (code == MN_OK && (lstat(*path, &info) != 0 || access(*path, W_OK) != 0))
        code = mn_fail_errno(err, "cannot write in %s", *path);
    if (code == MN_OK && info.st_uid != geteuid())
        code = mn_fail(err, MN_EIO, "%s belongs to another user", *path);
    if (code == MN_OK) return MN_OK;
    free(*path);
    *path = NULL;
    mn_error_prefix(err, "no cache for remote data (MONSOON_CACHE names its folder)");
    return code;
}

int mn_cache_folder_find(char **path, struct mn_error *err) {
    const char *named = mn_setting("MONSOON_CACHE"), *caches = mn_setting("XDG_CACHE_HOME");
    const char *home = mn_setting("HOME");
    if (named) return make_private(named, path, err);
    struct mn_path root =
        caches ? mn_path("%s/monsoon", caches) : mn_path("%s/.cache/monsoon", home ? home : "");
    if ((caches || home) && make_private(root.text, path, err) == MN_OK) return MN_OK;
    /* A service's user often has no home. */
    root = mn_path("/var/tmp/monsoon-cache-%u", (unsigned)geteuid());
    struct stat info;
    mkdir(root.text, 0700);
    if (lstat(root.text, &info) == 0 && info.st_uid == geteuid())
        return make_private(root.text, path, err);
    return mn_fail(err, MN_EIO, "set MONSOON_CACHE to a folder for copies of remote data");
}

void mn_cache_folder_fix(void) {
    char *path;
    if (mn_cache_folder_find(&path, &(struct mn_error){0}) != MN_OK) return;
    *strrchr(path, '/') = '\0';
    setenv("MONSOON_CACHE", path, 1);
    free(path);
}

int mn_cache_folder_open_locks(const char *path, int *fd, struct mn_error *err) {
    *fd = open(mn_path("%s/.locks", path).text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    return *fd >= 0 ? MN_OK : mn_fail_errno(err, "cannot write in the cache %s", path);
}

bool mn_cache_folder_lock(int fd, const char *name, short kind) {
    char digits[16]; /* 60 bits of the key, which any offset can hold */
    snprintf(digits, sizeof digits, "%s", name);
    struct flock range = {.l_type = kind, .l_start = strtoll(digits, NULL, 16), .l_len = 1};
    if (fcntl(fd, F_OFD_SETLK, &range) == 0) return true;
    if (errno == EACCES) errno = EAGAIN;
    return false;
}

/* With its folder, in whole blocks. */
static uint64_t weight_of(uint64_t bytes) {
    return mn_round_up(bytes, BLOCK_BYTES) + BLOCK_BYTES;
}

struct entry {
    char name[KEY_DIGITS + 24];
    uint64_t weight;
    int64_t used_us;
};

/* For an entry whose size was not known when it was named. */
static uint64_t measure(int root, const char *name) {
    int fd = openat(root, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *folder = fd >= 0 ? fdopendir(fd) : NULL;
    uint64_t bytes = 0;
    struct stat info;
    for (struct dirent *file; folder && (file = readdir(folder));)
        if (fstatat(fd, file->d_name, &info, 0) == 0 && S_ISREG(info.st_mode))
            bytes += (uint64_t)info.st_size;
    if (folder) closedir(folder);
    return bytes;
}

static bool read_entry(int root, const char *name, struct entry *entry) {
    struct stat info;
    int64_t bytes;
    if (strspn(name, "0123456789abcdef") != KEY_DIGITS || name[KEY_DIGITS] != '-' ||
        strlen(name) >= sizeof entry->name || fstatat(root, name, &info, 0) != 0)
        return false;
    snprintf(entry->name, sizeof entry->name, "%s", name);
    bool is_sized = mn_parse_integer(name + KEY_DIGITS + 1, &bytes);
    entry->weight = weight_of(is_sized ? (uint64_t)bytes : measure(root, name));
    entry->used_us = info.st_mtim.tv_sec * 1000000 + info.st_mtim.tv_nsec / 1000;
    return true;
}

static int compare_use(const void *a, const void *b) {
    int64_t first = ((const struct entry *)a)->used_us, second = ((const struct entry *)b)->used_us;
    return (first > second) - (first < second);
}

static bool evict(const char *root, const struct entry *entry) {
    int fd;
    if (mn_cache_folder_open_locks(root, &fd, &(struct mn_error){0}) != MN_OK) return false;
    struct mn_path path = mn_path("%s/%s", root, entry->name);
    bool is_gone = mn_cache_folder_lock(fd, entry->name, F_WRLCK) && mn_remove_tree(path.text);
    close(fd);
    return is_gone;
}

/* Returns the bytes that are left. */
static uint64_t shrink(const char *root, uint64_t goal_bytes) {
    DIR *folder = opendir(root);
    struct entry *entries = NULL, entry;
    size_t count = 0;
    uint64_t total = 0;
    for (struct dirent *found; folder && (found = readdir(folder));) {
        if (!read_entry(dirfd(folder), found->d_name, &entry)) continue;
        MN_APPEND(entries, count, entry);
        total += entry.weight;
    }
    if (folder) closedir(folder);
    if (count) qsort(entries, count, sizeof *entries, compare_use);
    for (size_t i = 0; i < count && total > goal_bytes; i++)
        if (evict(root, &entries[i])) total -= entries[i].weight;
    free(entries);
    return total;
}

static int update_usage(const char *root, int fd, uint64_t bytes, struct mn_error *err) {
    uint64_t limit_bytes = DEFAULT_LIMIT_BYTES;
    MN_TRY(mn_setting_size("MONSOON_CACHE_SIZE", &limit_bytes, err));
    for (int tries = 0; flock(fd, LOCK_EX | LOCK_NB) != 0; tries++, usleep(LOCK_PAUSE_US))
        if (tries == LOCK_TRIES) return mn_fail_errno(err, "cannot lock the cache %s", root);
    char text[24] = "";
    bool is_known = pread(fd, text, sizeof text - 1, 0) > 0;
    uint64_t usage = strtoull(text, NULL, 10) + weight_of(bytes);
    /* To a tenth below the limit, so that the next additions need no count. */
    if (!is_known || usage > limit_bytes) usage = shrink(root, limit_bytes - limit_bytes / 10);
    int length = snprintf(text, sizeof text, "%20" PRIu64 "\n", usage);
    return pwrite(fd, text, (size_t)length, 0) == length
               ? MN_OK
               : mn_fail_errno(err, "cannot write in the cache %s", root);
}

int mn_cache_folder_admit(const char *path, uint64_t bytes, struct mn_error *err) {
    struct mn_path usage = mn_path("%s/.usage", path);
    int fd = open(usage.text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0) return mn_fail_errno(err, "cannot write %s", usage.text);
    int code = update_usage(path, fd, bytes, err);
    close(fd);
    return code;
}
