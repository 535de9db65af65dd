#include "worker/runner/sweep.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/process.h"
#include "lib/base/text.h"
#include "worker/runner/folders.h"
#include "worker/runner/tree.h"

enum { TRIES = 200, PAUSE_US = 10000 };

static void clear(const char *folder) {
    char *mark = mn_format("MONSOON_FOLDER=%s/work", folder);
    for (int tries = 0; tries < TRIES && mn_kill_marked(mark); tries++) usleep(PAUSE_US);
    free(mark);
    mn_remove_tree(folder);
}

/* Root must not walk a tree that someone else can change meanwhile. */
static void clear_as(uid_t owner, const char *folder) {
    pid_t child = fork();
    if (child == 0) {
        if (mn_become_user(owner, &(struct mn_error){0}) == MN_OK) clear(folder);
        _exit(0);
    }
    if (child > 0) waitpid(child, NULL, 0);
    rmdir(folder);
}

void mn_task_sweep(const char *folder) {
    struct stat info;
    if (lstat(folder, &info) != 0 || !S_ISDIR(info.st_mode) ||
        (info.st_uid != geteuid() && geteuid() != 0))
        return;
    char *path = mn_format("%s/" MN_FOLDER_LOCK, folder);
    int lock = open(path, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    free(path);
    bool is_in_use = lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) != 0;
    if (lock >= 0) close(lock); /* NFS cannot remove a file that is open */
    if (is_in_use) return;
    if (info.st_uid == geteuid())
        clear(folder);
    else
        clear_as(info.st_uid, folder);
    if (info.st_uid == geteuid() && rmdir(folder) != 0 && errno == ENOTEMPTY)
        mn_log("cannot remove all of %s", folder);
}

/* A grandchild, so that it is none of the task's processes. */
void mn_task_folder_remove_at_exit(const char *folder) {
    int runner = (int)syscall(SYS_pidfd_open, getpid(), 0);
    if (runner < 0) return;
    pid_t child = fork();
    if (child == 0 && fork() == 0 && dup2(runner, 0) == 0 &&
        syscall(SYS_close_range, 1, ~0U, 0) == 0 &&
        poll(&(struct pollfd){0, POLLIN, 0}, 1, -1) == 1)
        rmdir(folder);
    if (child == 0) _exit(0);
    if (child > 0) waitpid(child, NULL, 0);
    close(runner);
}
