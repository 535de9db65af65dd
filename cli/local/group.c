/* `monsoon group P COMMAND...` is a task of P processes, its members, which share out its GPUs and
 * cores. They live and die together: the first to fail has the others killed, and the task ends as
 * it did. So the scheduler replaces the group, or fails the job, as it would for one process.
 *
 * MONSOON_GROUP lists a member's descriptors: a file that all share, and then its sockets. Member 0
 * has one to each of the others, in order. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/daemons/host.h"
#include "cli/local/line_relay.h"
#include "cli/local/torchrun.h"
#include "cli/words.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"
#include "worker/runner/gpus.h"
#include "worker/runner/task_setup.h"

struct group {
    uint32_t size, running;
    uint32_t gpus; /* that the driver has shown, if no variable lists them */
    pid_t pids[MN_MAX_PROCESSES];
    struct mn_line_relay outputs[2 * MN_MAX_PROCESSES];
    size_t output_count;
    int signals, file;
    bool is_stopping, is_killed;
    int status; /* of the first member that failed */
};

/* Above the numbers that mn_process_start arranges, and without close-on-exec. */
static int lend(int fd) {
    int copy = fcntl(fd, F_DUPFD, MN_MAX_DESCRIPTORS);
    close(fd);
    return copy;
}

static void share_cores(const struct group *group, struct mn_words *variables) {
    static const char *const names[] = {"OMP_NUM_THREADS", "MKL_NUM_THREADS",
                                        "OPENBLAS_NUM_THREADS", "MONSOON_CORES"};
    for (size_t i = 0; i < MN_COUNT(names); i++) {
        const char *given = getenv(names[i]);
        int64_t count = mn_core_count();
        if (given ? mn_parse_integer(given, &count) : i == 0)
            mn_words_format(variables, "%s=%" PRId64, names[i], MN_MAX(count / group->size, 1));
    }
}

static void list_variables(const struct group *group, uint32_t member, const int *sockets,
                           size_t socket_count, struct mn_words *variables) {
    char *list = mn_format("MONSOON_GROUP=%d", group->file);
    for (size_t i = 0; i < socket_count; i++)
        mn_replace_text(&list, mn_format("%s %d", list, sockets[i]));
    mn_words_keep(variables, list);
    mn_words_format(variables, "MONSOON_MEMBER=%" PRIu32, member);
    mn_words_format(variables, "MONSOON_MEMBERS=%" PRIu32, group->size);
    char gpus[MN_GPU_LIST_BYTES];
    mn_gpus_name(mn_gpus_deal(group->gpus, member, group->size), gpus, sizeof gpus);
    if (*gpus) mn_words_format(variables, "CUDA_VISIBLE_DEVICES=%s", gpus);
    mn_torchrun_add_member(member, group->size, *gpus != '\0', variables);
    share_cores(group, variables);
}

static bool open_output(struct group *group, int to, int *theirs) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return false;
    group->outputs[group->output_count++] = mn_line_relay_open(ends[0], to);
    *theirs = ends[1];
    return fcntl(ends[0], F_SETFL, O_NONBLOCK) == 0;
}

/* Closes the sockets. */
static int start_member(struct group *group, uint32_t member, char **command, int *sockets,
                        size_t socket_count, struct mn_error *err) {
    int streams[] = {member == 0 ? STDIN_FILENO : -1, -1, -1};
    bool are_open = open_output(group, STDOUT_FILENO, &streams[STDOUT_FILENO]) &&
                    open_output(group, STDERR_FILENO, &streams[STDERR_FILENO]);
    for (size_t i = 0; i < socket_count; i++) are_open &= (sockets[i] = lend(sockets[i])) >= 0;
    if (!are_open) return mn_fail_errno(err, "cannot make pipes for the task's processes");

    struct mn_words variables = {0};
    list_variables(group, member, sockets, socket_count, &variables);
    mn_words_add(&variables, NULL);
    struct mn_process_spec process = {command[0],
                                      (const char *const *)command,
                                      variables.items,
                                      .orphan_signal = SIGKILL,
                                      .descriptors = streams,
                                      .descriptor_count = MN_COUNT(streams)};
    int code = mn_process_start(&process, &group->pids[member], err);
    group->running += code == MN_OK;
    mn_words_release(&variables);
    for (size_t i = 0; i < socket_count; i++) close(sockets[i]);
    close(streams[STDOUT_FILENO]);
    close(streams[STDERR_FILENO]);
    return code;
}

static int start_members(struct group *group, char **command, struct mn_error *err) {
    int leaders_ends[MN_MAX_PROCESSES] = {0};
    group->file = lend(memfd_create("monsoon group", MFD_CLOEXEC));
    if (group->file < 0) return mn_fail_errno(err, "cannot make a file for the task's processes");
    for (uint32_t member = 1; member < group->size; member++) {
        int ends[2];
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
            return mn_fail_errno(err, "cannot make sockets for the task's processes");
        leaders_ends[member - 1] = ends[0];
        MN_TRY(start_member(group, member, command, &ends[1], 1, err));
    }
    return start_member(group, 0, command, leaders_ends, group->size - 1, err);
}

static void signal_members(const struct group *group, int number) {
    for (uint32_t member = 0; member < group->size; member++)
        if (group->pids[member]) kill(-group->pids[member], number);
}

/* A member that finds another gone fails too, so among those that are found ended together, a
 * signal is the likelier cause. While the task is being stopped, member 0 may be saving its work,
 * and is left to finish. */
static void reap(struct group *group) {
    bool has_failed = false;
    for (uint32_t member = 0; member < group->size; member++) {
        int status;
        if (!group->pids[member] || waitpid(group->pids[member], &status, WNOHANG) <= 0) continue;
        group->pids[member] = 0;
        group->running--;
        if (status == 0 || group->is_killed) continue;
        if (WIFSIGNALED(status) && !group->is_stopping)
            mn_log("Process %" PRIu32 " of this task was killed by signal %d", member,
                   WTERMSIG(status));
        if (!group->status || (WIFSIGNALED(status) && !WIFSIGNALED(group->status)))
            group->status = status;
        has_failed |= member == 0 || !group->is_stopping;
    }
    if (has_failed) signal_members(group, SIGKILL);
    group->is_killed |= has_failed;
}

static void take_signals(struct group *group) {
    for (struct signalfd_siginfo info; read(group->signals, &info, sizeof info) == sizeof info;) {
        if (info.ssi_signo == SIGCHLD) continue;
        group->is_stopping = true;
        /* The runner, our parent, signals all of a task's processes itself. */
        if ((pid_t)info.ssi_pid != getppid()) signal_members(group, (int)info.ssi_signo);
    }
    reap(group);
}

static void follow_members(struct group *group) {
    size_t count = group->output_count;
    struct pollfd fds[MN_COUNT(group->outputs) + 1];
    for (size_t i = 0; i < count; i++) fds[i] = (struct pollfd){group->outputs[i].from, POLLIN, 0};
    fds[count] = (struct pollfd){group->signals, POLLIN, 0};
    while (group->running > 0) {
        if (poll(fds, count + 1, -1) < 0) continue;
        for (size_t i = 0; i < count; i++)
            if (fds[i].revents && !mn_line_relay_read(&group->outputs[i]) &&
                fds[i].revents & POLLHUP)
                fds[i].fd = -1;
        if (fds[count].revents) take_signals(group);
    }
}

static _Noreturn void die_by(int number) {
    sigset_t none;
    sigemptyset(&none);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}); /* the member's is the one to keep */
    signal(number, SIG_DFL);
    sigprocmask(SIG_SETMASK, &none, NULL);
    raise(number);
    _exit(128 + number);
}

int mn_command_group(int argc, char **argv, struct mn_error *err) {
    int64_t size;
    if (argc < 2 || !mn_parse_integer(argv[0], &size) || size < 2 || size > MN_MAX_PROCESSES)
        return mn_fail(err, MN_EUSAGE, "only a task with --processes starts `monsoon group`");
    struct group group = {(uint32_t)size,
                          .gpus = getenv("CUDA_VISIBLE_DEVICES") ? 0 : (uint32_t)mn_host_gpus()};
    MN_TRY(mn_signals_open(true, &group.signals, err));
    int code = start_members(&group, argv + 1, err);
    if (code == MN_OK) follow_members(&group);
    for (size_t i = 0; i < group.output_count; i++) {
        mn_line_relay_finish(&group.outputs[i]);
        mn_line_relay_release(&group.outputs[i]);
    }
    if (code != MN_OK || group.status == 0) return code;
    if (WIFSIGNALED(group.status)) die_by(WTERMSIG(group.status));
    return MN_EXIT_WITH(WEXITSTATUS(group.status));
}
