#include "lib/base/process.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/cgroup.h"
#include "lib/base/memory.h"

static struct rlimit first_file_limit; /* zero unless it has been raised */

void mn_raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur == limit.rlim_max) return;
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0)
        first_file_limit = limit;
}

static size_t count_words(const char *const *words) {
    size_t count = 0;
    while (words && words[count]) count++;
    return count;
}

static bool is_named_in(const char *variable, const char *const *others, size_t count) {
    size_t bytes = strcspn(variable, "=");
    for (size_t i = 0; i < count; i++)
        if (strncmp(others[i], variable, bytes) == 0 && strchr("=", others[i][bytes])) return true;
    return false;
}

/* Of two with one name, the later holds. */
static const char **merge_environment(const char *const *variables) {
    size_t added = count_words(variables), inherited = count_words((const char *const *)environ);
    const char **merged = mn_alloc(added + inherited + 1, sizeof *merged);
    size_t count = 0;
    for (size_t i = 0; i < added; i++)
        if (strchr(variables[i], '=') &&
            !is_named_in(variables[i], variables + i + 1, added - i - 1))
            merged[count++] = variables[i];
    for (size_t i = 0; i < inherited; i++)
        if (!is_named_in(environ[i], variables, added)) merged[count++] = environ[i];
    return merged;
}

/* Each is first moved out of the way, since one may have the number that another is to get. */
static bool arrange_descriptors(const struct mn_process_spec *spec, int *error_pipe) {
    int moved[MN_MAX_DESCRIPTORS];
    if (spec->descriptor_count)
        *error_pipe = fcntl(*error_pipe, F_DUPFD_CLOEXEC, MN_MAX_DESCRIPTORS);
    for (size_t i = 0; i < spec->descriptor_count; i++)
        moved[i] = fcntl(spec->descriptors[i], F_DUPFD_CLOEXEC, MN_MAX_DESCRIPTORS);
    int nothing = open("/dev/null", O_RDONLY);
    if (nothing > STDIN_FILENO && dup2(nothing, STDIN_FILENO) >= 0) close(nothing);
    for (size_t i = 0; i < spec->descriptor_count; i++)
        if (spec->descriptors[i] >= 0 && dup2(moved[i], (int)i) < 0) return false;
    return true;
}

/* The parent has threads, so nothing here may allocate or lock. */
static _Noreturn void become_child(const struct mn_process_spec *spec, const char *program,
                                   const char **environment, pid_t parent, int error_pipe) {
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, spec->orphan_signal);
    if (getppid() != parent) _exit(1);
    signal(SIGPIPE, SIG_DFL);
    signal(SIGXFSZ, SIG_DFL);
    signal(SIGTERM, spec->ignores_sigterm ? SIG_IGN : SIG_DFL);
    signal(SIGTTOU, SIG_IGN); /* it writes to the terminal from outside the foreground group */
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    environ = (char **)environment;
    if (arrange_descriptors(spec, &error_pipe) && (!spec->prepare || spec->prepare()) &&
        (!spec->folder || chdir(spec->folder) == 0)) {
        if (first_file_limit.rlim_max) setrlimit(RLIMIT_NOFILE, &first_file_limit);
        execvp(program, (char *const *)spec->arguments);
    }
    int cause = errno;
    _exit(write(error_pipe, &cause, sizeof cause) < 0 ? 126 : 127);
}

int mn_process_start(const struct mn_process_spec *spec, pid_t *pid, struct mn_error *err) {
    /* By its real path where that still works, so that `ps` shows our name. */
    char own_path[PATH_MAX] = "";
    const char *program = spec->program ? spec->program : "/proc/self/exe";
    if (!spec->program && readlink(program, own_path, sizeof own_path - 1) > 0 &&
        access(own_path, X_OK) == 0)
        program = own_path;

    int error_pipe[2], cause = 0;
    if (pipe2(error_pipe, O_CLOEXEC) != 0) return mn_fail_errno(err, "cannot start %s", program);
    const char **environment = merge_environment(spec->variables);
    pid_t parent = getpid();
    *pid = fork();
    if (*pid == 0) become_child(spec, program, environment, parent, error_pipe[1]);
    if (*pid < 0) cause = errno;
    free(environment);
    close(error_pipe[1]);
    while (read(error_pipe[0], &cause, sizeof cause) < 0 && errno == EINTR) continue;
    close(error_pipe[0]);
    if (cause == 0) return MN_OK;
    if (*pid > 0) waitpid(*pid, NULL, 0);
    *pid = 0;
    errno = cause;
    if (!spec->folder) return mn_fail_errno(err, "cannot start %s", program);
    return mn_fail_errno(err, "cannot start %s in %s", program, spec->folder);
}

int mn_become_user(uid_t user, struct mn_error *err) {
    const struct passwd *entry = getpwuid(user);
    if (!entry) return mn_fail(err, MN_EINVAL, "there is no user %u", (unsigned)user);
    if (setgroups(0, NULL) != 0 || setgid(entry->pw_gid) != 0 || setuid(user) != 0)
        return mn_fail_errno(err, "cannot become the user %s", entry->pw_name);
    prctl(PR_SET_DUMPABLE, 0);
    setenv("HOME", entry->pw_dir, 1);
    setenv("USER", entry->pw_name, 1);
    setenv("LOGNAME", entry->pw_name, 1);
    return MN_OK;
}

int mn_signals_open(bool children, int *fd, struct mn_error *err) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGTERM);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN)
        sigaddset(&set, SIGHUP);
    if (children) {
        signal(SIGCHLD, SIG_DFL); /* if it was inherited as ignored, no child could be waited for */
        sigaddset(&set, SIGCHLD);
    }
    sigprocmask(SIG_BLOCK, &set, NULL);
    *fd = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    return *fd >= 0 ? MN_OK : mn_fail_errno(err, "cannot watch for signals");
}

int mn_signals_next(int fd) {
    struct signalfd_siginfo info;
    return read(fd, &info, sizeof info) == sizeof info ? (int)info.ssi_signo : 0;
}

static int allowed_cores(void) {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
    return (int)MN_MAX(sysconf(_SC_NPROCESSORS_ONLN), 1);
}

/* Threads beyond a quota would all be stopped for the rest of each period. */
int mn_core_count(void) {
    int allowed = allowed_cores(), quota = mn_cgroup_limits("").cores;
    return MN_MIN(allowed, quota);
}
