#include "client/session/private_cluster.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"

enum { START_MS = 60000, LINE_BYTES = PATH_MAX + 128 };

/* Beside the library in a build, and under the same prefix once installed. */
static const char *find_program(char path[PATH_MAX]) {
    static const char *const places[] = {"monsoon", "../bin/monsoon", "../../bin/monsoon"};
    Dl_info library;
    const char *slash = dladdr(places, &library) ? strrchr(library.dli_fname, '/') : NULL;
    for (size_t i = 0; slash && i < MN_COUNT(places); i++) {
        snprintf(path, PATH_MAX, "%.*s/%s", (int)(slash - library.dli_fname), library.dli_fname,
                 places[i]);
        struct stat file;
        if (stat(path, &file) == 0 && S_ISREG(file.st_mode) && access(path, X_OK) == 0) return path;
    }
    return "monsoon";
}

/* Not by fork, which a large process may be refused. In a session of its own, so that a terminal's
 * Ctrl-C and Ctrl-Z reach only the application. Returns an errno. */
static int spawn(const char *program, int output, pid_t *pid) {
    char flag[32];
    snprintf(flag, sizeof flag, "--embedded=%d", (int)getpid());
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int cause = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    if (!cause) cause = posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
    if (!cause)
        cause = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (!cause)
        cause = posix_spawnp(pid, program, &actions, &attributes,
                             (char *[]){"monsoon", "run", flag, NULL}, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return cause;
}

/* Returns false at the end of the output, or of the time. */
static bool read_line(int fd, int64_t deadline_ms, char line[LINE_BYTES]) {
    for (size_t used = 0; mn_now_ms() < deadline_ms;) {
        if (poll(&(struct pollfd){fd, POLLIN, 0}, 1, (int)MN_MAX(deadline_ms - mn_now_ms(), 0)) <=
            0)
            continue;
        if (read(fd, &line[used], 1) != 1) return false;
        if (line[used] != '\n' && ++used < LINE_BYTES - 1) continue;
        line[used] = '\0';
        return true;
    }
    return false;
}

static int await_greeting(int fd, const char *program, struct mn_task_config *config,
                          struct mn_cluster *cluster, struct mn_error *err) {
    char line[LINE_BYTES], last_words[400] = "it said nothing";
    for (int64_t deadline_ms = mn_now_ms() + START_MS; read_line(fd, deadline_ms, line);) {
        if (strncmp(line, MN_PRIVATE_CLUSTER_GREETING, strlen(MN_PRIVATE_CLUSTER_GREETING)) == 0) {
            char *rest = line + strlen(MN_PRIVATE_CLUSTER_GREETING);
            config->job = strtoull(rest, &rest, 10);
            config->task = strtoull(rest, &rest, 10);
            return mn_cluster_read(rest + (*rest == ' '), cluster, err);
        }
        if (strstr(line, " lends "))
            return mn_fail(err, MN_EINVAL, "%s is not version %s, as the library is", program,
                           MN_VERSION);
        snprintf(last_words, sizeof last_words, "%s", line);
    }
    return mn_fail(err, MN_EIO, "%s did not start a cluster: %s", program, last_words);
}

int mn_private_cluster_start(const char *program, pid_t *child, struct mn_task_config *config,
                             struct mn_cluster *cluster, struct mn_error *err) {
    char path[PATH_MAX];
    if (!program) program = find_program(path);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return mn_fail_errno(err, "cannot start %s", program);
    pid_t pid;
    int cause = spawn(program, ends[1], &pid);
    close(ends[1]);
    if (!cause) *child = pid;
    errno = cause;
    int code = cause ? mn_fail_errno(err, "cannot start %s", program)
                     : await_greeting(ends[0], program, config, cluster, err);
    close(ends[0]);
    return code;
}

/* The application may have waited for it, and then its id is no longer ours to signal. */
bool mn_private_cluster_has_ended(pid_t *child) {
    if (*child && waitpid(*child, NULL, WNOHANG) != 0) *child = 0;
    return *child == 0;
}

void mn_private_cluster_stop(pid_t child) {
    if (mn_private_cluster_has_ended(&child)) return;
    kill(child, SIGTERM);
    kill(child, SIGCONT);
    while (waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
}
