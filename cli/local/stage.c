#include "cli/local/stage.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/local/line_relay.h"
#include "cli/local/torchrun.h"
#include "cli/words.h"
#include "client/session/private_cluster.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"

/* MONSOON_STAGE lists descriptors: these two, then each rank's standard output and error. */
enum { INPUT, ROLL, FIRST_OUTPUT };
enum { LOOK_MS = 2, NOTICE_MS = 2000 };

/* Variables that the daemons change. The stand-in finds the caller's under this prefix. */
static const char *const kept_names[] = {"TMPDIR", "HOME", "PWD"};
#define KEPT "MONSOON_STAGE_"

struct arrival {
    uint32_t rank;
    pid_t pid, runner;
};

struct player {
    pid_t pid;
    int pidfd; /* which tells whether the id is still its own */
    int runner_pidfd;
    bool was_interrupted;
};

struct mn_stage {
    struct mn_words variables;
    int *lent; /* as in MONSOON_STAGE */
    size_t lent_count;
    int roll, stop[2];
    int port_holder, port; /* for torch.distributed */
    uint32_t workers;
    struct player *players; /* by rank, under the lock */
    struct mn_line_relay *streams;
    size_t stream_count;
    pthread_mutex_t lock;
    pthread_t relay;
    bool has_relay;
};

static void call_roll(struct mn_stage *stage) {
    pthread_mutex_lock(&stage->lock);
    for (struct arrival arrival; read(stage->roll, &arrival, sizeof arrival) == sizeof arrival;) {
        if (arrival.rank >= stage->workers) continue;
        struct player *player = &stage->players[arrival.rank];
        if (player->pid && player->pidfd >= 0) close(player->pidfd);
        if (player->pid && player->runner_pidfd >= 0) close(player->runner_pidfd);
        *player = (struct player){arrival.pid, (int)syscall(SYS_pidfd_open, arrival.pid, 0),
                                  (int)syscall(SYS_pidfd_open, arrival.runner, 0), false};
    }
    pthread_mutex_unlock(&stage->lock);
}

static void *relay(void *context) {
    struct mn_stage *stage = context;
    size_t count = stage->stream_count;
    struct pollfd *fds = mn_alloc(count + 2, sizeof *fds);
    for (size_t i = 0; i < count; i++) fds[i] = (struct pollfd){stage->streams[i].from, POLLIN, 0};
    fds[count] = (struct pollfd){stage->roll, POLLIN, 0};
    fds[count + 1] = (struct pollfd){stage->stop[0], POLLIN, 0};
    while (!fds[count + 1].revents) {
        if (poll(fds, count + 2, -1) < 0) continue;
        if (fds[count].revents) call_roll(stage);
        for (size_t i = 0; i < count; i++)
            if (fds[i].revents) mn_line_relay_read(&stage->streams[i]);
    }
    for (size_t i = 0; i < count; i++) mn_line_relay_finish(&stage->streams[i]);
    free(fds);
    return NULL;
}

/* Above the numbers that the daemons give meanings to, and without close-on-exec. */
static bool lend(struct mn_stage *stage, int fd) {
    int copy = fcntl(fd, F_DUPFD, MN_MAX_DESCRIPTORS);
    MN_APPEND(stage->lent, stage->lent_count, copy);
    return copy >= 0;
}

static bool lend_pipe(struct mn_stage *stage, int *ours) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return false;
    *ours = ends[0];
    bool is_lent = fcntl(ends[0], F_SETFL, O_NONBLOCK) == 0 && lend(stage, ends[1]);
    close(ends[1]);
    return is_lent;
}

static bool open_descriptors(struct mn_stage *stage) {
    /* A task is not in the terminal's foreground, and would be stopped if it read from there. */
    if (isatty(STDIN_FILENO))
        MN_APPEND(stage->lent, stage->lent_count, -1);
    else
        lend(stage, STDIN_FILENO);
    if (!lend_pipe(stage, &stage->roll) || pipe2(stage->stop, O_CLOEXEC) != 0) return false;
    if (stage->workers == 1) return lend(stage, STDOUT_FILENO) && lend(stage, STDERR_FILENO);
    for (size_t i = 0; i < 2 * (size_t)stage->workers; i++) {
        int from;
        if (!lend_pipe(stage, &from)) return false;
        struct mn_line_relay stream =
            mn_line_relay_open(from, i % 2 ? STDERR_FILENO : STDOUT_FILENO);
        MN_APPEND(stage->streams, stage->stream_count, stream);
    }
    return true;
}

static void list_variables(struct mn_stage *stage, const char *folder) {
    char *list = mn_format("MONSOON_STAGE=");
    for (size_t i = 0; i < stage->lent_count; i++) {
        char *longer = mn_format("%s %d", list, stage->lent[i]);
        free(list);
        list = longer;
    }
    struct mn_words *variables = &stage->variables;
    mn_words_keep(variables, list);
    mn_words_format(variables, KEPT "FOLDER=%s", folder);
    mn_words_format(variables, KEPT "PORT=%d", stage->port);
    for (size_t i = 0; i < MN_COUNT(kept_names); i++)
        if (getenv(kept_names[i]))
            mn_words_format(variables, KEPT "%s=%s", kept_names[i], getenv(kept_names[i]));
    /* Otherwise each task would start a thread for every core. */
    if (stage->workers > 1 && !getenv("OMP_NUM_THREADS"))
        mn_words_format(variables, "OMP_NUM_THREADS=%d",
                        MN_MAX(mn_core_count() / (int)stage->workers, 1));
    mn_words_add(variables, NULL);
}

int mn_stage_new(uint32_t workers, struct mn_stage **out, struct mn_error *err) {
    struct mn_stage *stage = *out = mn_alloc(1, sizeof *stage);
    *stage = (struct mn_stage){.roll = -1,
                               .port_holder = -1,
                               .stop = {-1, -1},
                               .workers = workers,
                               .players = mn_alloc(workers, sizeof *stage->players)};
    pthread_mutex_init(&stage->lock, NULL);
    if (!open_descriptors(stage))
        return mn_fail_errno(err, "cannot make pipes for %" PRIu32 " tasks", workers);
    MN_TRY(mn_torchrun_reserve_port(&stage->port_holder, &stage->port, err));
    char *folder = getcwd(NULL, 0);
    if (!folder) return mn_fail_errno(err, "cannot find the working directory");
    list_variables(stage, folder);
    free(folder);
    stage->has_relay = pthread_create(&stage->relay, NULL, relay, stage) == 0;
    return stage->has_relay ? MN_OK : mn_fail(err, MN_EIO, "cannot start a thread");
}

const char *const *mn_stage_variables(const struct mn_stage *stage) {
    return stage->variables.items;
}

size_t mn_stage_interrupt(struct mn_stage *stage) {
    call_roll(stage);
    size_t count = 0;
    pthread_mutex_lock(&stage->lock);
    for (struct player *player = stage->players; player < stage->players + stage->workers;
         player++) {
        if (!player->pid || player->pidfd < 0 || player->was_interrupted) continue;
        player->was_interrupted = true;
        if (poll(&(struct pollfd){player->pidfd, POLLIN, 0}, 1, 0) == 0)
            count += kill(-player->pid, SIGINT) == 0;
    }
    pthread_mutex_unlock(&stage->lock);
    return count;
}

/* Returns how many runners are left. A `number` of 0 sends nothing. */
static size_t signal_runners(struct mn_stage *stage, int number) {
    call_roll(stage);
    size_t count = 0;
    pthread_mutex_lock(&stage->lock);
    for (const struct player *player = stage->players; player < stage->players + stage->workers;
         player++) {
        int fd = player->pid ? player->runner_pidfd : -1;
        if (fd < 0 || poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) != 0) continue;
        if (number) syscall(SYS_pidfd_send_signal, fd, number, NULL, 0);
        count++;
    }
    pthread_mutex_unlock(&stage->lock);
    return count;
}

void mn_stage_kill(struct mn_stage *stage) {
    signal_runners(stage, SIGINT);
}

void mn_stage_await(struct mn_stage *stage, int signals) {
    for (int64_t notice_ms = mn_now_ms() + NOTICE_MS; signal_runners(stage, 0) > 0;) {
        if (mn_now_ms() >= notice_ms) {
            mn_log("Waiting for the tasks to stop, for --grace at most; Ctrl-C kills them");
            notice_ms = MN_NEVER;
        }
        poll(&(struct pollfd){signals, POLLIN, 0}, 1, LOOK_MS);
        for (int number; (number = mn_signals_next(signals));)
            if (number == SIGINT) mn_stage_kill(stage);
    }
}

void mn_stage_free(struct mn_stage *stage) {
    if (!stage) return;
    close(stage->stop[1]);
    if (stage->has_relay) pthread_join(stage->relay, NULL);
    close(stage->stop[0]);
    close(stage->roll);
    close(stage->port_holder);
    for (size_t i = 0; i < stage->lent_count; i++) close(stage->lent[i]);
    for (size_t i = 0; i < stage->stream_count; i++) mn_line_relay_release(&stage->streams[i]);
    for (uint32_t rank = 0; rank < stage->workers; rank++) {
        if (stage->players[rank].pid) close(stage->players[rank].pidfd);
        if (stage->players[rank].pid) close(stage->players[rank].runner_pidfd);
    }
    pthread_mutex_destroy(&stage->lock);
    mn_words_release(&stage->variables);
    free(stage->lent);
    free(stage->streams);
    free(stage->players);
    free(stage);
}

static void take_descriptors(const char *list, uint32_t rank) {
    size_t output = FIRST_OUTPUT + 2 * (size_t)rank;
    char *rest = (char *)list;
    for (size_t i = 0; *rest == ' '; i++) {
        int fd = (int)strtol(rest, &rest, 10);
        if (fd < 0) continue;
        struct arrival arrival = {rank, getpid(), getppid()};
        if (i == INPUT && rank == 0) dup2(fd, STDIN_FILENO);
        if (i == ROLL && write(fd, &arrival, sizeof arrival) < 0)
            mn_log("Ctrl-C will not reach this task");
        if (i == output) dup2(fd, STDOUT_FILENO);
        if (i == output + 1) dup2(fd, STDERR_FILENO);
        close(fd);
    }
}

static int restore_environment(struct mn_error *err) {
    static const char *const folders[] = {"MONSOON_ORIGIN", "MONSOON_OUTPUT"};
    const char *folder = getenv(KEPT "FOLDER");
    if (!folder || chdir(folder) != 0)
        return mn_fail_errno(err, "cannot enter the caller's folder");
    for (size_t i = 0; i < MN_COUNT(folders); i++) setenv(folders[i], folder, 1);
    for (size_t i = 0; i < MN_COUNT(kept_names); i++) {
        char name[32];
        snprintf(name, sizeof name, KEPT "%s", kept_names[i]);
        const char *value = getenv(name);
        if (value)
            setenv(kept_names[i], value, 1);
        else
            unsetenv(kept_names[i]);
        unsetenv(name);
    }
    unsetenv(KEPT "FOLDER");
    unsetenv(KEPT "PORT");
    unsetenv("MONSOON_STAGE");
    return MN_OK;
}

/* With no command, it keeps the task's place for the process that embeds the cluster. */
int mn_command_stand_in(int argc, char **argv, struct mn_error *err) {
    const char *list = getenv("MONSOON_STAGE"), *rank_text = getenv("MONSOON_RANK");
    const char *workers = getenv("MONSOON_WORKERS"), *port = getenv(KEPT "PORT");
    int64_t rank;
    if (!list || !rank_text || !workers || !port || !mn_parse_integer(rank_text, &rank))
        return mn_fail(err, MN_EUSAGE, "only `monsoon run` starts `monsoon stand-in`");
    take_descriptors(list, (uint32_t)rank);
    mn_torchrun_set_variables(rank_text, workers, port);
    MN_TRY(restore_environment(err));
    if (argc == 0) {
        printf(MN_PRIVATE_CLUSTER_GREETING " %s %s %s\n", getenv("MONSOON_JOB"),
               getenv("MONSOON_TASK"), getenv("MONSOON_CLUSTER"));
        fflush(stdout);
        for (;;) pause();
    }
    signal(SIGPIPE, SIG_DFL);
    signal(SIGXFSZ, SIG_DFL);
    execvp(argv[0], argv);
    return mn_fail_errno(err, "cannot start %s", argv[0]);
}
