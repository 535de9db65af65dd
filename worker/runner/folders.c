#include "worker/runner/folders.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/runner/isolation/private_paths.h"

#define FOLDER_STEM "monsoon-task-"
#define ROOT_STEM "monsoon-tasks-"

enum {
    LEAST_BYTES = 64 << 20, /* or on a small disk, this part of it: */
    LEAST_PART = 20,
    LEAST_FILES = 16,
    LOCKING_S = 60, /* from a folder's making to its lock, at the very most */
};

char *mn_task_folders_root(const char *state_folder, bool is_apart) {
    const char *temporary = getenv("TMPDIR");
    const char *base = state_folder ? state_folder : temporary && *temporary ? temporary : "/tmp";
    char *real = realpath(base, NULL);
    if (!real) real = mn_copy_text(base);
    if (!is_apart || (state_folder && !mn_is_common_folder(real))) return real;
    char *root = mn_format("%s/" ROOT_STEM "%u", real, (unsigned)geteuid());
    free(real);
    return root;
}

/* It is made anew each time, since old folders are cleared from /tmp. */
static int make_root(const char *root, struct mn_error *err) {
    if (strncmp(mn_path_name(root), ROOT_STEM, strlen(ROOT_STEM)) != 0)
        return access(root, F_OK) == 0 ? MN_OK : mn_make_writable_folder(root, err);
    struct stat info;
    if (mkdir(root, 0700) == 0) chmod(root, 0711); /* for --task-user */
    if (lstat(root, &info) != 0) return mn_fail_errno(err, "cannot create %s", root);
    if (S_ISDIR(info.st_mode) && info.st_uid == geteuid()) return MN_OK;
    return mn_fail(err, MN_EIO, "%s belongs to another user; give the worker a --state", root);
}

/* The file is empty until it has been locked. */
static bool lock_folder(const char *folder, int *lock) {
    char *path = mn_format("%s/" MN_FOLDER_LOCK, folder);
    *lock = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    free(path);
    if (*lock >= 0) flock(*lock, LOCK_EX | LOCK_NB);
    return *lock >= 0 && dprintf(*lock, "%d\n", (int)getpid()) > 0;
}

int mn_task_folder_make(const char *root, uid_t user, char **folder, int *lock,
                        struct mn_error *err) {
    *folder = NULL;
    *lock = -1;
    MN_TRY(make_root(root, err));
    char *made = mn_format("%s/" FOLDER_STEM "XXXXXX", root);
    bool is_made = mkdtemp(made) != NULL;
    int code = is_made && lock_folder(made, lock) && (!user || chown(made, user, -1) == 0) &&
                       (*folder = realpath(made, NULL))
                   ? MN_OK
                   : mn_fail_errno(err, "cannot make a folder for a task in %s", root);
    if (code != MN_OK && *lock >= 0) close(*lock);
    if (code != MN_OK && is_made) mn_remove_tree(made);
    if (code != MN_OK) *lock = -1;
    free(made);
    return code;
}

int mn_task_folders_check_room(const char *root, struct mn_error *err) {
    struct statvfs disk;
    char *parent = mn_path_folder(root);
    bool is_known = statvfs(root, &disk) == 0 || statvfs(parent, &disk) == 0;
    free(parent);
    if (!is_known) return MN_OK; /* making a folder will tell */
    uint64_t bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    if (bytes < MN_MIN(LEAST_BYTES, (uint64_t)disk.f_blocks * disk.f_frsize / LEAST_PART))
        return mn_fail(err, MN_EIO, "the disk of %s is full", root);
    if (disk.f_files && disk.f_favail < LEAST_FILES)
        return mn_fail(err, MN_EIO, "the disk of %s is full: it can hold no more files", root);
    return MN_OK;
}

int mn_task_folders_try(const char *root, struct mn_error *err) {
    char *folder;
    int lock;
    MN_TRY(mn_task_folders_check_room(root, err));
    MN_TRY(mn_task_folder_make(root, 0, &folder, &lock, err));
    close(lock);
    mn_remove_tree(folder);
    free(folder);
    return MN_OK;
}

/* Another worker may have made it just now, and be about to lock it. */
static bool is_being_made(const char *folder) {
    char *lock = mn_format("%s/" MN_FOLDER_LOCK, folder);
    struct stat info;
    bool was_locked = stat(lock, &info) == 0 && info.st_size > 0;
    free(lock);
    return !was_locked && stat(folder, &info) == 0 && info.st_mtime > time(NULL) - LOCKING_S;
}

char **mn_task_folders_list(const char *root) {
    DIR *listing = opendir(root);
    char **folders = NULL;
    size_t count = 0;
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (fnmatch(FOLDER_STEM "??????", entry->d_name, 0) != 0) continue;
        char *folder = mn_format("%s/%s", root, entry->d_name);
        if (is_being_made(folder))
            free(folder);
        else
            MN_APPEND(folders, count, folder);
    }
    if (listing) closedir(listing);
    MN_APPEND(folders, count, NULL);
    return folders;
}
