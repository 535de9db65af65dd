#include "worker/task/sweep.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/process.h"
#include "base/text.h"
#include "worker/task/tree.h"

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
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0) return;
    struct stat info;
    if (fstat(fd, &info) == 0 && (info.st_uid == geteuid() || geteuid() == 0) &&
        flock(fd, LOCK_EX | LOCK_NB) == 0) {
        if (info.st_uid == geteuid())
            clear(folder);
        else
            clear_as(info.st_uid, folder);
        if (access(folder, F_OK) == 0 && info.st_uid == geteuid())
            mn_log("cannot remove all of %s", folder);
    }
    close(fd);
}
