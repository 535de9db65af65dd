#include "cli/jobs/git_ignores.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/words.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"

enum { NOT_IGNORED = 1, NO_GIT = -1 }; /* beside git's other exit statuses */

bool mn_folder_has(const char *folder, const char *name) {
    char *path = mn_format("%s/%s", folder, name);
    bool is_there = access(path, F_OK) == 0;
    free(path);
    return is_there;
}

bool mn_git_has_repository(const char *folder) {
    char *real = realpath(folder, NULL);
    bool is_found = false;
    for (char *end = real ? real + strlen(real) : NULL; end && !is_found;
         end = strrchr(real, '/')) {
        *end = '\0';
        is_found = mn_folder_has(real, ".git");
    }
    free(real);
    return is_found;
}

/* Returns its exit status. `repository` may be NULL, and `output` -1. */
static int run_git(const char *folder, const char *repository, const char *const *command,
                   int output) {
    struct mn_words words = {0};
    const char *const start[] = {"git",       "-c",       "core.fsmonitor=false",
                                 "--git-dir", repository, "--work-tree=."};
    for (size_t i = 0; i < (repository ? MN_COUNT(start) : 3); i++) mn_words_add(&words, start[i]);
    for (; *command; command++) mn_words_add(&words, *command);
    int nothing = open("/dev/null", O_WRONLY | O_CLOEXEC), status = 0;
    struct mn_process_spec spec = {
        "git", .folder = folder, .orphan_signal = SIGKILL,
        .descriptors = (int[]){-1, output < 0 ? nothing : output, nothing}, .descriptor_count = 3};
    pid_t pid;
    bool has_run =
        mn_words_start(spec, &words, &(struct mn_words){0}, &pid, &(struct mn_error){0}) == MN_OK &&
        waitpid(pid, &status, 0) == pid && WIFEXITED(status);
    if (nothing >= 0) close(nothing);
    return has_run ? WEXITSTATUS(status) : NO_GIT;
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

/* Returns whether git has answered. */
static bool list(struct mn_git_ignores *ignores, const char *folder, const char *repository) {
    static const char *const command[] = {
        "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory", NULL};
    int fd = memfd_create("ignored", MFD_CLOEXEC);
    FILE *names = fd >= 0 ? fdopen(fd, "r") : NULL;
    if (!names) return false;
    bool has_answered =
        run_git(folder, repository, command, fd) == 0 && fseek(names, 0, SEEK_SET) == 0;
    char *name = NULL;
    for (size_t room = 0; has_answered && getdelim(&name, &room, '\0', names) > 1;) {
        int bytes = (int)strlen(name);
        MN_APPEND(ignores->paths, ignores->count,
                  mn_format("%s/%.*s", folder, bytes - (name[bytes - 1] == '/'), name));
    }
    free(name);
    fclose(names);
    if (ignores->count) qsort(ignores->paths, ignores->count, sizeof(char *), compare_paths);
    return has_answered;
}

/* git reads .gitignore files only for a repository, so an empty one stands in. */
static bool list_outside_repository(struct mn_git_ignores *ignores, const char *folder) {
    char *made;
    if (mn_make_temporary_folder("monsoon-git", &made, &(struct mn_error){0}) != MN_OK)
        return false;
    char *repository = realpath(made, NULL);
    bool has_answered = repository &&
                        run_git(made, NULL, (const char *[]){"init", "--bare", NULL}, -1) == 0 &&
                        list(ignores, folder, repository);
    mn_remove_tree(made);
    free(repository);
    free(made);
    return has_answered;
}

int mn_git_ignores_add(struct mn_git_ignores *ignores, const char *folder, struct mn_error *err) {
    /* A repository's top is never ignored, although a pattern such as "*" matches it. */
    int status = mn_folder_has(folder, ".git")
                     ? NOT_IGNORED
                     : run_git(folder, NULL, (const char *[]){"check-ignore", ".", NULL}, -1);
    if (status == 0 || (status == NOT_IGNORED && list(ignores, folder, NULL)) ||
        list_outside_repository(ignores, folder))
        return MN_OK;
    return mn_fail(err, MN_EIO,
                   "cannot run git to learn which files of %s it ignores, which must not be sent; "
                   "install git, or name the files, or an archive of them",
                   folder);
}

bool mn_git_ignores_has(const struct mn_git_ignores *ignores, const char *path) {
    return ignores->count &&
           bsearch(&path, ignores->paths, ignores->count, sizeof(char *), compare_paths);
}

void mn_git_ignores_release(struct mn_git_ignores *ignores) {
    while (ignores->count > 0) free(ignores->paths[--ignores->count]);
    free(ignores->paths);
    ignores->paths = NULL;
}
