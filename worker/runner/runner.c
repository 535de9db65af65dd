/* The main thread never blocks. The workspace's work, one operation at a time, has a thread of its
 * own. */
#include "worker/runner/runner.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/storage/redact.h"
#include "worker/runner/command.h"
#include "worker/runner/isolation/sandbox.h"
#include "worker/runner/log_filter.h"
#include "worker/runner/sweep.h"
#include "worker/runner/tree.h"

enum {
    LEFTOVERS_MS = 1000,  /* from SIGTERM to SIGKILL, for what a task that has exited leaves */
    UNKILLABLE_MS = 8000, /* after which we leave a process to the kernel */
    LAST_WORDS_MS = 1500, /* for the log of a task that is stopped */
    KILL_MS = 10,
    MEMORY_MS = 50,
    EVENTS_MS = 3000,
    RETRY_MS = 2000,
    SAVE_TRIES = 4,   /* a file may change while it is being sent */
    REST_FACTOR = 20, /* what is done again and again takes a twentieth of the time at most */
};

enum stage { LOCALIZING, MEETING, RUNNING, KILLING, DELIVERING, LEAVING };

struct operation {
    enum { NO_OPERATION, LOCALIZE, DELIVER, STREAM } kind;
    enum mn_delivery what;
    bool is_for_task; /* which waits for the outcome */
    bool concludes;   /* a task that has succeeded */
    uint32_t saves;
    struct runner *runner;
    int64_t started_ms;
    pthread_t thread;
    atomic_bool is_done;
    struct mn_error err;
};

struct runner {
    struct mn_task_setup setup;
    Mn__TaskOrder *order, *latest; /* the latter has no spec */
    int wake_fd, signals, port_holder;
    char **worker_environment;
    struct mn_workspace workspace;
    struct mn_command command;
    struct mn_log_filter output, errors;
    struct operation operation, stream;

    enum stage stage;
    Mn__TaskState state;
    Mn__TaskEnd end;
    struct mn_address_text address;
    bool has_news, is_stopping, task_waits;
    enum mn_delivery task_wants;
    int status, save_tries;
    int64_t wake_ms, kill_ms, memory_ms, events_ms, save_ms, leave_ms;
};

static bool is_due(struct runner *runner, int64_t time_ms) {
    if (mn_now_ms() >= time_ms) return true;
    runner->wake_ms = MN_MIN(runner->wake_ms, time_ms);
    return false;
}

static void end_tree(struct runner *runner, int64_t grace_ms) {
    if (runner->stage == KILLING && grace_ms == 0)
        runner->kill_ms = MN_MIN(runner->kill_ms, mn_now_ms());
    if (runner->stage >= KILLING) return;
    runner->stage = KILLING;
    runner->kill_ms = mn_now_ms() + grace_ms;
    if (grace_ms && mn_tree_reap(&runner->command.pid, &runner->status)) mn_tree_signal(SIGTERM);
}

static void fail(struct runner *runner, const struct mn_error *err) {
    if (!runner->end.failure) runner->end.failure = mn_redact_output(err->text);
    end_tree(runner, 0);
}

static void stop(struct runner *runner, bool is_gentle) {
    runner->workspace.is_stopping = runner->is_stopping = true;
    end_tree(runner, is_gentle ? mn_task_grace_ms(runner->order->spec) : 0);
}

static void *do_operation(void *argument) {
    struct operation *operation = argument;
    struct runner *runner = operation->runner;
    struct mn_error *err = &operation->err;
    err->code = operation->kind == LOCALIZE ? mn_workspace_localize(&runner->workspace, err)
                : operation->kind == DELIVER
                    ? mn_workspace_deliver(&runner->workspace, operation->what, err)
                    : mn_inputs_stream(&runner->workspace.staging, runner->command.input, err);
    if (err->code == MN_OK && operation->concludes)
        err->code = mn_workspace_conclude(&runner->workspace, err);
    atomic_store(&operation->is_done, true);
    eventfd_write(runner->wake_fd, 1);
    return NULL;
}

static void begin(struct runner *runner, struct operation *operation, int kind,
                  enum mn_delivery what) {
    if (kind == DELIVER) mn_workspace_expect(&runner->workspace, 0);
    *operation = (struct operation){kind,
                                    what,
                                    .saves = runner->latest->saves,
                                    .runner = runner,
                                    .started_ms = mn_now_ms(),
                                    .concludes = what == MN_DELIVER_ALL && runner->status == 0 &&
                                                 !runner->is_stopping};
    if (pthread_create(&operation->thread, NULL, do_operation, operation) == 0) return;
    operation->kind = NO_OPERATION;
    fail(runner, &(struct mn_error){MN_EIO, "cannot start a thread for the task"});
}

static bool has_finished(struct operation *operation) {
    if (operation->kind == NO_OPERATION || !atomic_load(&operation->is_done)) return false;
    pthread_join(operation->thread, NULL);
    operation->kind = NO_OPERATION;
    return true;
}

static void answer_save(struct runner *runner, const char *failure) {
    if (runner->operation.saves <= runner->state.saves) return;
    free(runner->state.save_failure);
    runner->state.save_failure = failure ? mn_redact_output(failure) : NULL;
    runner->state.saves = runner->operation.saves;
    runner->state.has_saves = runner->has_news = true;
    runner->save_tries = 0;
}

static void after_delivery(struct runner *runner) {
    const struct operation *operation = &runner->operation;
    int64_t now_ms = mn_now_ms();
    if (operation->what == MN_DELIVER_EVENTS) {
        runner->events_ms =
            now_ms + MN_MAX(EVENTS_MS, REST_FACTOR * (now_ms - operation->started_ms));
    } else if (operation->is_for_task) {
        send(runner->command.delivery, &operation->err, sizeof operation->err,
             MSG_DONTWAIT | MSG_NOSIGNAL);
    } else if (operation->err.code == MN_OK) {
        answer_save(runner, NULL);
    } else if (operation->what == MN_DELIVER_SAVE) {
        /* A store that refuses has been given its retries already. */
        bool gives_up = runner->workspace.was_refused || ++runner->save_tries == SAVE_TRIES;
        mn_log_sender_note(runner->workspace.log_sender, "%s%s", operation->err.text,
                           gives_up ? "" : "; trying again");
        if (gives_up) answer_save(runner, operation->err.text);
        runner->save_ms = now_ms + (gives_up ? 0 : RETRY_MS);
    } else if (runner->status == 0 && !runner->is_stopping) {
        fail(runner, &operation->err);
    } else {
        mn_log_sender_note(runner->workspace.log_sender, "%s", operation->err.text);
    }
    if (operation->what == MN_DELIVER_ALL) runner->stage = LEAVING;
}

static void take_results(struct runner *runner) {
    bool was_providing = runner->operation.kind == LOCALIZE;
    if (has_finished(&runner->operation)) {
        struct mn_error *err = &runner->operation.err;
        if (!was_providing) after_delivery(runner);
        if (was_providing && err->code == MN_OK && runner->order->spec->framework) {
            err->code = mn_command_reserve_address(&runner->setup.cluster, &runner->address,
                                                   &runner->port_holder, err);
            if (err->code == MN_OK) runner->state.address = runner->address.text;
            runner->has_news = true;
        }
        if (was_providing && err->code != MN_OK) fail(runner, err);
        if (was_providing && runner->stage == LOCALIZING) runner->stage = MEETING;
    }
    if (has_finished(&runner->stream)) {
        /* A command must not take a part of its input for the whole, so then the pipe stays open.
         */
        if (runner->stream.err.code != MN_OK)
            fail(runner, &runner->stream.err);
        else
            close(runner->command.input);
    }
}

static void start_task(struct runner *runner) {
    Mn__TaskOrder order = *runner->order;
    order.n_addresses = runner->latest->n_addresses;
    order.addresses = runner->latest->addresses;
    if (order.spec->framework && order.n_addresses == 0) return;
    if (runner->port_holder >= 0) close(runner->port_holder);
    runner->stage = RUNNING;
    runner->events_ms = mn_now_ms() + EVENTS_MS;
    struct mn_error err;
    if (mn_command_start(&runner->workspace, &order, &runner->command, &err) != MN_OK)
        fail(runner, &err);
    else if (runner->command.input >= 0)
        begin(runner, &runner->stream, STREAM, 0);
}

static void watch_memory(struct runner *runner) {
    uint64_t limit_bytes = runner->order->needs ? runner->order->needs->memory_bytes : 0;
    if (limit_bytes == 0 || !is_due(runner, runner->memory_ms)) return;
    int64_t start_us = mn_now_us();
    uint64_t bytes = mn_tree_memory_over(limit_bytes);
    runner->memory_ms =
        mn_now_ms() + MN_MAX(MEMORY_MS, REST_FACTOR * (mn_now_us() - start_us) / 1000);
    is_due(runner, runner->memory_ms);
    if (bytes == 0) return;
    end_tree(runner, 0);
    runner->end.has_was_over_memory = runner->end.was_over_memory = true;
    mn_log_sender_note(runner->workspace.log_sender,
                       "killed for using %.0f MiB of memory, over its limit of %.0f MiB",
                       (double)bytes / (1 << 20), (double)limit_bytes / (1 << 20));
}

/* The task reads its own file again when the scheduler is silent, and so do our own lines. */
static void follow_scheduler(struct runner *runner, const Mn__TaskOrder *news) {
    struct mn_cluster moved = runner->setup.cluster;
    struct mn_error err;
    if (news->n_addresses == 1 &&
        (mn_address_parse(news->addresses[0], &moved.scheduler_address, &err) != MN_OK ||
         mn_workspace_write_cluster_file(&moved, runner->order->job, runner->setup.folder, &err) !=
             MN_OK))
        mn_log_sender_note(runner->workspace.log_sender, "%s", err.text);
}

static void deliver_if_wanted(struct runner *runner) {
    if (runner->operation.kind != NO_OPERATION) return;
    if (runner->task_waits) {
        begin(runner, &runner->operation, DELIVER, runner->task_wants);
        runner->operation.is_for_task = true;
        runner->task_waits = false;
    } else if (runner->order->spec->is_builtin && is_due(runner, runner->events_ms)) {
        begin(runner, &runner->operation, DELIVER, MN_DELIVER_EVENTS);
    } else if (runner->latest->saves > runner->state.saves && is_due(runner, runner->save_ms)) {
        begin(runner, &runner->operation, DELIVER, MN_DELIVER_SAVE);
    }
}

/* Returns whether there may be more. */
static bool read_stream(struct runner *runner, int *fd, struct mn_log_filter *filter) {
    char bytes[64 << 10];
    ssize_t count = *fd < 0 ? -1 : read(*fd, bytes, sizeof bytes);
    if (count > 0) mn_log_filter_feed(filter, bytes, (size_t)count, mn_now_ms());
    if (count == 0) {
        close(*fd);
        *fd = -1;
    }
    if (filter->has_progress) {
        runner->state.progress = filter->progress;
        runner->state.has_progress = runner->has_news = true;
        filter->has_progress = false;
    }
    return count > 0;
}

static void drain(struct runner *runner, int *fd, struct mn_log_filter *filter) {
    /* More than a pipe holds; a process that we could not kill may go on. */
    enum { PIPE_READS = 32 };
    for (int i = 0; i < PIPE_READS && read_stream(runner, fd, filter); i++) continue;
    mn_log_filter_end(filter);
}

static void after_tree(struct runner *runner) {
    drain(runner, &runner->command.output, &runner->output);
    drain(runner, &runner->command.errors, &runner->errors);
    /* What a failed command has made may be worth having. A killed trainer is better replaced. */
    bool was_killed = runner->order->spec->is_builtin && !WIFEXITED(runner->status);
    runner->stage =
        runner->end.failure || !runner->workspace.outputs || was_killed ? LEAVING : DELIVERING;
}

/* Returns whether it is time to leave. */
static bool advance(struct runner *runner) {
    runner->wake_ms = MN_NEVER;
    take_results(runner);
    if (runner->stage == MEETING) start_task(runner);
    bool is_any_left = mn_tree_reap(&runner->command.pid, &runner->status);
    if (runner->stage == RUNNING && runner->command.pid == 0)
        end_tree(runner, runner->order->spec->is_builtin ? 0 : LEFTOVERS_MS);
    if (runner->stage == RUNNING) watch_memory(runner);
    if (runner->stage == RUNNING) deliver_if_wanted(runner);
    if (runner->stage == KILLING) {
        if (!is_any_left || is_due(runner, runner->kill_ms + UNKILLABLE_MS))
            after_tree(runner);
        else if (is_due(runner, runner->kill_ms))
            mn_tree_signal(SIGKILL);
        is_due(runner, mn_now_ms() + KILL_MS);
    }
    /* Our own tasks have delivered all that counts. A command's go on while they get anywhere. */
    if (runner->stage == DELIVERING && runner->is_stopping && runner->order->spec->is_builtin)
        runner->stage = LEAVING;
    if (runner->stage == DELIVERING && runner->operation.kind == NO_OPERATION)
        begin(runner, &runner->operation, DELIVER, MN_DELIVER_ALL);
    if (runner->stage == DELIVERING && runner->operation.kind == NO_OPERATION)
        runner->stage = LEAVING;
    if (runner->stage == DELIVERING && runner->is_stopping &&
        is_due(runner, runner->workspace.due_ms)) {
        mn_log_sender_note(runner->workspace.log_sender,
                           "the stopped task's outputs are not getting through; some are lost");
        runner->stage = LEAVING;
    }
    if (runner->has_news) runner->has_news = !mn_runner_send(MN_WORKER_FD, &runner->state);
    if (runner->stage != LEAVING) return false;
    if (runner->is_stopping)
        runner->leave_ms = MN_MIN(runner->leave_ms, mn_now_ms() + LAST_WORDS_MS);
    return mn_log_sender_finish(runner->workspace.log_sender) || is_due(runner, runner->leave_ms);
}

static void hear_worker(struct runner *runner) {
    bool is_over;
    for (Mn__TaskOrder *order;
         (order = mn_runner_receive(MN_WORKER_FD, &mn__task_order__descriptor, &is_over));) {
        if (order->task == 0) {
            follow_scheduler(runner, order);
            mn_message_free(order);
            continue;
        }
        if (runner->latest != runner->order) mn_message_free(runner->latest);
        runner->latest = order;
    }
    if (is_over) stop(runner, true);
}

static void await_events(struct runner *runner) {
    enum { WORKER, SIGNALS, WAKE, OUTPUT, ERRORS, DELIVERY };
    struct mn_command *command = &runner->command;
    bool listens = runner->stage <= KILLING &&
                   is_due(runner, mn_log_sender_ready_ms(runner->workspace.log_sender));
    struct pollfd fds[] = {
        [WORKER] = {runner->is_stopping ? -1 : MN_WORKER_FD,
                    .events = POLLIN | (runner->has_news ? POLLOUT : 0)},
        [SIGNALS] = {runner->signals, .events = POLLIN},
        [WAKE] = {runner->wake_fd, .events = POLLIN},
        [OUTPUT] = {listens ? command->output : -1, .events = POLLIN},
        [ERRORS] = {listens ? command->errors : -1, .events = POLLIN},
        [DELIVERY] = {runner->stage == RUNNING ? command->delivery : -1, .events = POLLIN}};
    poll(fds, MN_COUNT(fds), (int)MN_MIN(MN_MAX(runner->wake_ms - mn_now_ms(), 0), INT32_MAX));
    if (fds[WAKE].revents) eventfd_read(runner->wake_fd, &(eventfd_t){0});
    if (fds[WORKER].revents) hear_worker(runner);
    for (int number; fds[SIGNALS].revents && (number = mn_signals_next(runner->signals));)
        if (number != SIGCHLD) stop(runner, number != SIGINT);
    if (fds[OUTPUT].revents) read_stream(runner, &command->output, &runner->output);
    if (fds[ERRORS].revents) read_stream(runner, &command->errors, &runner->errors);
    if (fds[DELIVERY].revents) {
        char is_last = 0;
        runner->task_waits = read(command->delivery, &is_last, 1) == 1;
        runner->task_wants = is_last ? MN_DELIVER_SAVE : MN_DELIVER_SO_FAR;
        if (!runner->task_waits) command->delivery = -1;
    }
}

static _Noreturn void leave(struct runner *runner) {
    Mn__TaskEnd *end = runner->state.end = &runner->end;
    end->exit_status = WIFEXITED(runner->status) ? WEXITSTATUS(runner->status) : 0;
    end->signal = WIFSIGNALED(runner->status) ? WTERMSIG(runner->status) : 0;
    /* Whatever the task itself made of it, its outputs may not be safe. */
    if (!end->signal && (runner->is_stopping || end->was_over_memory))
        end->signal = end->was_over_memory ? SIGKILL : SIGTERM;
    if (*runner->errors.last_words) end->last_words = runner->errors.last_words;
    poll(&(struct pollfd){MN_WORKER_FD, POLLOUT, 0}, 1, UNKILLABLE_MS);
    mn_runner_send(MN_WORKER_FD, &runner->state);
    close(MN_LOCK_FD); /* NFS cannot remove a file that is open */
    /* Only an exec stops a thread that is still filling the folder. */
    if (runner->operation.kind != NO_OPERATION && chdir("/") == 0)
        execle("/proc/self/exe", "monsoon", "runner", "--sweep", runner->setup.folder, NULL,
               runner->worker_environment);
    mn_remove_tree(runner->setup.folder);
    _exit(0);
}

static int read_setup(struct runner *runner, struct mn_error *err) {
    struct stat info;
    if (fcntl(MN_SETUP_FD, F_GET_SEALS) < 0 || fstat(MN_SETUP_FD, &info) != 0 ||
        (size_t)info.st_size <= sizeof runner->setup)
        return mn_fail(err, MN_EUSAGE, "only a worker starts `monsoon runner`");
    size_t bytes = (size_t)info.st_size;
    uint8_t *all = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, MN_SETUP_FD, 0);
    if (all == MAP_FAILED) return mn_fail_errno(err, "cannot read a task's setup");
    memcpy(&runner->setup, all, sizeof runner->setup);
    runner->latest = runner->order =
        mn__task_order__unpack(NULL, bytes - sizeof runner->setup, all + sizeof runner->setup);
    munmap(all, bytes);
    close(MN_SETUP_FD);
    fcntl(MN_WORKER_FD, F_SETFD, FD_CLOEXEC);
    fcntl(MN_LOCK_FD, F_SETFD, FD_CLOEXEC);
    return runner->order ? MN_OK : mn_fail(err, MN_EINVAL, "a task's setup makes no sense");
}

static void emit(void *workspace, const char *line) {
    mn_log_sender_add(((struct mn_workspace *)workspace)->log_sender, line);
}

static int set_up(struct runner *runner, struct mn_error *err) {
    size_t count = 0;
    for (size_t i = 0; i == 0 || environ[i - 1]; i++)
        MN_APPEND(runner->worker_environment, count, environ[i]);
    runner->workspace = (struct mn_workspace){&runner->setup, .order = runner->order};
    runner->output.emit = runner->errors.emit = emit;
    runner->output.context = runner->errors.context = &runner->workspace;
    runner->command = (struct mn_command){0, -1, -1, -1, -1};
    runner->port_holder = -1;
    runner->leave_ms = MN_NEVER;
    if (!runner->order->spec->job_files)
        runner->order->spec->job_files = mn_message_copy(&(Mn__JobFiles){MN_MESSAGE(job_files)});
    if (runner->setup.isolation != MN_ISOLATION_NONE)
        mn_task_folder_remove_at_exit(runner->setup.folder);
    MN_TRY(mn_sandbox_enter(&runner->setup, runner->order->spec, err));
    /* The worker's file may be out of reach now. Only an address is ever taken from this one. */
    snprintf(runner->setup.cluster.path, PATH_MAX, "%.4000s/cluster.json", runner->setup.folder);
    mn_tree_adopt_orphans();
    MN_TRY(mn_signals_open(true, &runner->signals, err));
    runner->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (runner->wake_fd < 0) return mn_fail_errno(err, "cannot watch the task");
    MN_TRY(mn_workspace_enter(&runner->workspace, err));
    runner->output.secrets = runner->errors.secrets = mn_log_filter_find_secrets();
    return mn_log_sender_start(&runner->setup.cluster, runner->order, runner->wake_fd,
                               &runner->workspace.log_sender, err);
}

int mn_runner_run(struct mn_error *err) {
    static struct runner runner;
    MN_TRY(read_setup(&runner, err));
    runner.state = (Mn__TaskState){MN_MESSAGE(task_state), .task = runner.order->task,
                                   .saves = runner.order->saves};
    runner.end = (Mn__TaskEnd){MN_MESSAGE(task_end)};
    if (set_up(&runner, err) != MN_OK) {
        runner.end.failure = err->text;
        runner.end.has_is_host_fault = runner.end.is_host_fault = true;
        leave(&runner);
    }
    begin(&runner, &runner.operation, LOCALIZE, 0);
    while (!advance(&runner)) await_events(&runner);
    leave(&runner);
}
