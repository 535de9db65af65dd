#include "worker/daemon.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/process.h"
#include "base/text.h"
#include "client/gauge.h"
#include "proto/channel.h"
#include "worker/core.h"

struct shell {
    const struct mn_worker_options *options;
    struct mn_worker *worker;
    pid_t *pids; /* for each slot; 0 if it is free */
};

static int start_task(struct shell *shell, const struct mn_worker_action *action,
                      struct mn_error *err) {
    const Mn__TaskOrder *order = action->order;
    const Mn__JobSpec *spec = order->spec;
    const char **arguments = mn_alloc(spec->n_command + 2, sizeof *arguments);
    arguments[0] = "monsoon";
    for (size_t i = 0; i < spec->n_command; i++) arguments[i + 1] = spec->command[i];
    char *variables[] = {mn_format("MONSOON_CLUSTER=%s", shell->options->cluster_path),
                         mn_format("MONSOON_JOB=%" PRIu64, order->job),
                         mn_format("MONSOON_TASK=%" PRIu64, order->task),
                         mn_format("MONSOON_RANK=%" PRIu32, order->rank),
                         mn_format("MONSOON_LOCAL_RANK=%" PRIu32, action->slot),
                         mn_format("MONSOON_WORKERS=%" PRIu32, spec->workers),
                         NULL};
    struct mn_process_spec process = {.program = spec->is_builtin ? NULL : spec->command[0],
                                      .arguments = spec->is_builtin ? arguments : arguments + 1,
                                      .variables = (const char *const *)variables,
                                      .folder = *spec->folder ? spec->folder : NULL,
                                      .orphan_signal = SIGKILL};
    int code = mn_process_start(&process, &shell->pids[action->slot], err);
    for (size_t i = 0; i < MN_COUNT(variables); i++) free(variables[i]);
    free(arguments);
    return code;
}

static void act(struct shell *shell) {
    for (struct mn_worker_action action; mn_worker_next_action(shell->worker, &action);) {
        struct mn_error err;
        if (!action.order)
            kill(-shell->pids[action.slot], SIGKILL);
        else if (start_task(shell, &action, &err) != MN_OK)
            mn_worker_task_ended(shell->worker, action.slot,
                                 &(Mn__TaskEnd){MN_MESSAGE(task_end), .failure = err.text});
    }
}

static void reap(struct shell *shell) {
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        for (uint32_t slot = 0; slot < shell->options->slots; slot++) {
            if (shell->pids[slot] != pid) continue;
            shell->pids[slot] = 0;
            Mn__TaskEnd end = {MN_MESSAGE(task_end),
                               .exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : 0,
                               .signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0};
            mn_worker_task_ended(shell->worker, slot, &end);
        }
    }
}

/* Returns whether the worker was told to stop. */
static bool handle_signals(struct shell *shell, int signals) {
    bool is_stopping = false;
    for (int number; (number = mn_signals_next(signals));) is_stopping |= number != SIGCHLD;
    reap(shell);
    return is_stopping;
}

static void kill_tasks(struct shell *shell) {
    for (uint32_t slot = 0; slot < shell->options->slots; slot++)
        if (shell->pids[slot]) kill(-shell->pids[slot], SIGKILL);
    for (uint32_t slot = 0; slot < shell->options->slots; slot++)
        if (shell->pids[slot]) waitpid(shell->pids[slot], NULL, 0);
}

static void serve(const struct mn_worker_options *options, struct mn_channel *channel,
                  int signals) {
    struct mn_address here;
    mn_address_of_this_host(&here);
    struct mn_address_text scheduler = mn_address_text(&options->cluster->scheduler_address);
    struct mn_worker_config config = {
        {.host = here.host, .pid = (uint32_t)getpid(), .scheduler_address = scheduler.text},
        options->slots,
        options->capacity};
    struct mn_gauge *gauge = mn_gauge_new(true);
    config.membership.usage = mn_gauge_usage(gauge);
    struct shell shell = {options, mn_worker_new(&config), mn_alloc(options->slots, sizeof(pid_t))};
    struct mn_outbox outbox = {0};
    for (;;) {
        struct mn_event event;
        if (mn_channel_receive(channel, mn_worker_deadline_ms(shell.worker), signals, &event) &&
            handle_signals(&shell, signals))
            break;
        mn_gauge_update(gauge, event.now_ms);
        mn_worker_step(shell.worker, &event, &outbox);
        mn_channel_send(channel, &outbox, !options->quiet);
        act(&shell);
    }
    mn_worker_leave(shell.worker, mn_now_ms(), &outbox);
    mn_channel_send(channel, &outbox, !options->quiet);
    kill_tasks(&shell);
    mn_outbox_release(&outbox);
    mn_worker_free(shell.worker);
    mn_gauge_free(gauge);
    free(shell.pids);
}

int mn_worker_run(const struct mn_worker_options *options, struct mn_error *err) {
    int signals;
    MN_TRY(mn_signals_open(true, &signals, err));
    struct mn_channel *channel = NULL;
    int code = mn_channel_new(options->cluster, &channel, err);
    if (code == MN_OK) serve(options, channel, signals);
    mn_channel_free(channel);
    close(signals);
    return code;
}
