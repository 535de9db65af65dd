#include "worker/runner/slots.h"

#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "proto/message.h"
#include "worker/runner/folders.h"
#include "worker/runner/gpus.h"
#include "worker/runner/task_setup.h"

enum {
    STOP_MS = 15000,       /* for a runner to end its task and clear up, after the grace time */
    DELIVERY_MS = 3600000, /* and for a command's outputs; the runner gives up if they are stuck */
    LOOK_US = 1000,
    DISK_MS = 1000,
    TURN_MS = 50,    /* of starting or reaping processes, between looks at the heartbeat */
    FAULT_MS = 3000, /* the least that a fault lasts, since no check sees every cause */
};

struct slot {
    pid_t pid;  /* 0 if it is free */
    int socket; /* to the runner, or -1 */
    char *folder;
    uint64_t gpus; /* a bit for each */
    Mn__TaskEnd *end;
    uint32_t saves_told;
    bool knows_addresses;
    struct mn_address_text scheduler_told;
    int64_t stop_ms, kill_ms; /* the first is a duration */
};

struct mn_slots {
    const struct mn_worker_options *options;
    struct mn_worker *worker;
    char *root; /* of the tasks' folders */
    int epoll_fd;
    struct slot *items;
    struct mn_error fault; /* why no task can start, unless its code is MN_OK */
    int64_t check_ms;
    bool has_more_actions, has_more_children; /* a turn was too short for them */
};

static void start_sweeper(const char *const *folders, size_t count) {
    const char **arguments = mn_alloc(count + 4, sizeof *arguments);
    memcpy(arguments, (const char *[]){"monsoon", "runner", "--sweep"}, 3 * sizeof *arguments);
    memcpy(arguments + 3, folders, count * sizeof *arguments);
    struct mn_error err;
    if (mn_process_start(&(struct mn_process_spec){.arguments = arguments}, &(pid_t){0}, &err))
        mn_log("cannot clear away %s: %s", folders[0], err.text);
    free(arguments);
}

static void sweep_leftovers(const char *root) {
    char **folders = mn_task_folders_list(root);
    size_t count = 0;
    while (folders[count]) count++;
    if (count) start_sweeper((const char *const *)folders, count);
    mn_words_free(folders);
}

int mn_slots_new(const struct mn_worker_options *options, struct mn_worker *worker,
                 struct mn_slots **out, struct mn_error *err) {
    int epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (epoll_fd < 0) return mn_fail_errno(err, "cannot watch the tasks");
    struct mn_slots *slots = *out = mn_alloc(1, sizeof *slots);
    *slots = (struct mn_slots){options, worker,
                               mn_task_folders_root(options->state_folder, options->guards),
                               epoll_fd, .items = mn_alloc(options->slots, sizeof *slots->items)};
    sweep_leftovers(slots->root);
    return MN_OK;
}

int mn_slots_descriptor(const struct mn_slots *slots) {
    return slots->epoll_fd;
}

void mn_slots_also_wake_for(struct mn_slots *slots, int fd) {
    epoll_ctl(slots->epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN});
}

/* Any GPU that the worker offers may be reserved a moment later, so a task that reserves none sees
 * none. In a private cluster nothing is reserved, and our own tasks pick by MONSOON_LOCAL_RANK. */
static void choose_gpus(struct mn_slots *slots, const Mn__TaskOrder *order,
                        struct mn_task_setup *setup) {
    const struct mn_worker_options *options = slots->options;
    uint64_t taken = 0;
    for (uint32_t i = 0; i < options->slots; i++) taken |= slots->items[i].gpus;
    /* The core starts no task until there are enough. */
    uint64_t seen = slots->items[setup->slot].gpus =
        mn_gpus_reserve(taken, order->needs ? order->needs->gpus : 0);
    if (!seen && options->is_private && options->slots > 1 && !order->spec->is_builtin)
        seen = mn_gpus_deal(options->capacity.gpus, setup->slot, options->slots);
    setup->limits_gpus = seen || (!options->is_private && options->capacity.gpus > 0);
    mn_gpus_name(seen, setup->gpus, sizeof setup->gpus);
}

/* Otherwise each command on the host would start a thread for every core. */
static uint32_t share_cores(const struct mn_slots *slots, const Mn__TaskOrder *order) {
    uint32_t tasks = mn_worker_wanted_tasks(slots->worker);
    if (order->spec->is_builtin || tasks < 2 || getenv("OMP_NUM_THREADS")) return 0;
    return MN_MAX(slots->options->capacity.cores / tasks, 1);
}

static int start_directly(const struct mn_slots *slots, const Mn__TaskOrder *order,
                          const struct mn_task_setup *setup, struct mn_error *err) {
    const Mn__JobSpec *spec = order->spec;
    const char **arguments = mn_alloc(spec->n_command + 2, sizeof *arguments);
    arguments[0] = "monsoon";
    for (size_t i = 0; i < spec->n_command; i++) arguments[i + 1] = spec->command[i];
    char **variables = mn_task_variables(order, setup, slots->options->cluster_path);
    struct mn_process_spec process = {
        .program = spec->is_builtin ? NULL : spec->command[0],
        .arguments = spec->is_builtin ? arguments : arguments + 1,
        .variables = (const char *const *)variables,
        .folder = *spec->folder ? spec->folder : NULL,
        .orphan_signal = SIGKILL,
        .ignores_sigterm = spec->is_builtin && slots->options->lifecycle->ignores_sigterm};
    int code = mn_process_start(&process, &slots->items[setup->slot].pid, err);
    mn_words_free(variables);
    free(arguments);
    return code;
}

static int write_setup(const struct mn_task_setup *setup, const Mn__TaskOrder *order, int *fd,
                       struct mn_error *err) {
    size_t bytes = sizeof *setup + mn__task_order__get_packed_size(order);
    uint8_t *all = memcpy(mn_alloc(bytes, 1), setup, sizeof *setup);
    mn__task_order__pack(order, all + sizeof *setup);
    *fd = memfd_create("setup", MFD_CLOEXEC);
    int code = *fd >= 0 && pwrite(*fd, all, bytes, 0) == (ssize_t)bytes
                   ? MN_OK
                   : mn_fail_errno(err, "cannot brief the task's runner");
    free(all);
    return code;
}

static int start_runner(struct mn_slots *slots, const Mn__TaskOrder *order,
                        struct mn_task_setup *setup, struct mn_error *err) {
    struct slot *slot = &slots->items[setup->slot];
    int fds[] = {-1, -1, -1, [MN_WORKER_FD] = -1, [MN_SETUP_FD] = -1, [MN_LOCK_FD] = -1};
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) != 0)
        return mn_fail_errno(err, "cannot start the task's runner");
    slot->socket = pair[0];
    fds[MN_WORKER_FD] = pair[1];
    mn_slots_also_wake_for(slots, slot->socket);
    int code = mn_task_folder_make(slots->root, setup->user, &slot->folder, &fds[MN_LOCK_FD], err);
    if (code == MN_OK) {
        setup->cluster = *slots->options->cluster;
        setup->guards = slots->options->guards;
        setup->isolation = slots->options->isolation;
        memcpy(setup->exceptions, slots->options->exceptions, sizeof setup->exceptions);
        slot->scheduler_told = mn_address_text(&setup->cluster.scheduler_address);
        snprintf(setup->folder, sizeof setup->folder, "%s", slot->folder);
        code = write_setup(setup, order, &fds[MN_SETUP_FD], err);
    }
    /* If we die it must live on, to end the task's processes; SIGCONT wakes it if need be. */
    struct mn_process_spec process = {.arguments = (const char *[]){"monsoon", "runner", NULL},
                                      .orphan_signal = SIGCONT,
                                      .descriptors = fds,
                                      .descriptor_count = MN_COUNT(fds)};
    if (code == MN_OK) code = mn_process_start(&process, &slot->pid, err);
    for (size_t i = 0; i < MN_COUNT(fds); i++)
        if (fds[i] >= 0) close(fds[i]);
    return code;
}

static void close_socket(struct mn_slots *slots, struct slot *slot) {
    if (slot->socket < 0) return;
    epoll_ctl(slots->epoll_fd, EPOLL_CTL_DEL, slot->socket, NULL);
    close(slot->socket);
    slot->socket = -1;
}

/* A private cluster has no other worker to turn to, so there the task fails with the cause. */
static void set_fault(struct mn_slots *slots, const struct mn_error *fault) {
    if (slots->options->is_private) return;
    if (fault->code && !slots->fault.code) mn_log("taking no tasks for now: %s", fault->text);
    if (!fault->code && slots->fault.code) mn_log("taking tasks again");
    slots->fault = *fault;
    mn_worker_set_fault(slots->worker, fault->code ? fault->text : NULL);
}

/* By now the task's own files are gone, so a disk that is still full is not of its making. */
static void assign_blame(struct mn_slots *slots, Mn__TaskEnd *end) {
    struct mn_error fault = {0};
    if (slots->options->is_private)
        end->is_host_fault = false;
    else if (end->is_host_fault)
        mn_error_set(&fault, MN_EIO, "%s", end->failure ? end->failure : "a task could not start");
    else if ((end->failure || end->exit_status) && !end->was_over_memory)
        fault.code = mn_task_folders_try(slots->root, &fault);
    if (!fault.code) return;
    if (!slots->fault.code) slots->check_ms = mn_now_ms() + FAULT_MS;
    set_fault(slots, &fault);
    end->failure = slots->fault.text;
    end->has_is_host_fault = end->is_host_fault = true;
}

static void vacate(struct mn_slots *slots, uint32_t index, Mn__TaskEnd end) {
    struct slot *slot = &slots->items[index];
    /* An isolated runner can empty its folder, but not remove it. */
    bool is_cleared = slot->folder && (rmdir(slot->folder) == 0 || access(slot->folder, F_OK) != 0);
    if (slot->folder && !is_cleared) start_sweeper((const char *const *)&slot->folder, 1);
    if (is_cleared || end.is_host_fault) assign_blame(slots, &end);
    mn_worker_task_ended(slots->worker, index, &end);
    close_socket(slots, slot);
    mn_message_free(slot->end);
    free(slot->folder);
    *slot = (struct slot){0};
}

static void start(struct mn_slots *slots, uint32_t index, const Mn__TaskOrder *order) {
    const Mn__JobSpec *spec = order->spec;
    slots->items[index] = (struct slot){.socket = -1,
                                        .saves_told = order->saves,
                                        .knows_addresses = order->n_addresses > 0,
                                        .stop_ms = STOP_MS + mn_task_grace_ms(spec) +
                                                   (spec->is_builtin ? 0 : DELIVERY_MS),
                                        .kill_ms = MN_NEVER};
    struct mn_task_setup setup = {
        .user = slots->options->task_user, .slot = index, .threads = share_cores(slots, order)};
    choose_gpus(slots, order, &setup);
    /* Only a member, who has the keys already, can submit a job without JobFiles. */
    bool has_runner = spec->job_files || setup.user;
    struct mn_error err = slots->fault;
    int code = !has_runner ? start_directly(slots, order, &setup, &err)
               : err.code  ? err.code
                           : start_runner(slots, order, &setup, &err);
    if (code != MN_OK)
        vacate(slots, index,
               (Mn__TaskEnd){MN_MESSAGE(task_end), .failure = err.text, .has_is_host_fault = true,
                             .is_host_fault = has_runner});
}

static void stop(struct slot *slot) {
    if (!slot->pid) return;
    if (slot->socket >= 0) shutdown(slot->socket, SHUT_WR);
    kill(-slot->pid, slot->folder ? SIGCONT : SIGKILL);
    slot->kill_ms = MN_MIN(slot->kill_ms, mn_now_ms() + slot->stop_ms);
}

/* What cannot be sent now is sent after the next heartbeat. */
static void pass_on_changes(struct slot *slot, Mn__TaskOrder order) {
    if (order.saves == slot->saves_told && slot->knows_addresses == (order.n_addresses > 0)) return;
    order.spec = NULL;
    if (!mn_runner_send(slot->socket, &order)) return;
    slot->saves_told = order.saves;
    slot->knows_addresses = order.n_addresses > 0;
}

static void pass_on_move(struct slot *slot, struct mn_address_text scheduler) {
    if (strcmp(slot->scheduler_told.text, scheduler.text) == 0) return;
    Mn__TaskOrder news = {MN_MESSAGE(task_order), .n_addresses = 1,
                          .addresses = (char *[]){scheduler.text}};
    if (mn_runner_send(slot->socket, &news)) slot->scheduler_told = scheduler;
}

/* A healthy worker only asks for the disk's figures, since a write could hold up its heartbeats. */
static void check_disk(struct mn_slots *slots) {
    if (mn_now_ms() < slots->check_ms) return;
    slots->check_ms = mn_now_ms() + DISK_MS;
    struct mn_error err = {0};
    err.code = slots->fault.code ? mn_task_folders_try(slots->root, &err)
                                 : mn_task_folders_check_room(slots->root, &err);
    set_fault(slots, &err);
}

void mn_slots_act(struct mn_slots *slots) {
    check_disk(slots);
    if (slots->has_more_children) mn_slots_listen(slots);
    int64_t end_ms = mn_now_ms() + TURN_MS;
    slots->has_more_actions = false;
    for (struct mn_worker_action action;
         !slots->has_more_actions && mn_worker_next_action(slots->worker, &action);) {
        if (action.order)
            start(slots, action.slot, action.order);
        else
            stop(&slots->items[action.slot]);
        slots->has_more_actions = mn_now_ms() >= end_ms;
    }
    int64_t now_ms = mn_now_ms();
    for (uint32_t i = 0; i < slots->options->slots; i++) {
        struct slot *slot = &slots->items[i];
        if (slot->pid && now_ms >= slot->kill_ms) kill(slot->pid, SIGKILL);
        const Mn__TaskOrder *order = slot->pid ? mn_worker_order(slots->worker, i) : NULL;
        if (order && slot->socket >= 0) pass_on_changes(slot, *order);
        if (order && slot->socket >= 0)
            pass_on_move(slot, mn_address_text(&slots->options->cluster->scheduler_address));
        /* Without a runner, what a task has written is already where it belongs. */
        if (order && !slot->folder)
            mn_worker_task_told(slots->worker, i,
                                &(Mn__TaskState){MN_MESSAGE(task_state), .saves = order->saves});
    }
}

static void hear(struct mn_slots *slots, uint32_t index) {
    struct slot *slot = &slots->items[index];
    bool is_over = false;
    for (Mn__TaskState *state;
         slot->socket >= 0 &&
         (state = mn_runner_receive(slot->socket, &mn__task_state__descriptor, &is_over));
         mn_message_free(state)) {
        mn_worker_task_told(slots->worker, index, state);
        if (state->end && !slot->end) slot->end = mn_message_copy(state->end);
    }
    if (is_over) close_socket(slots, slot);
}

void mn_slots_listen(struct mn_slots *slots) {
    for (uint32_t i = 0; i < slots->options->slots; i++)
        if (slots->items[i].pid) hear(slots, i);
    int status;
    int64_t end_ms = mn_now_ms() + TURN_MS;
    slots->has_more_children = false;
    for (pid_t pid; !slots->has_more_children && (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        for (uint32_t i = 0; i < slots->options->slots; i++) {
            if (slots->items[i].pid != pid) continue;
            hear(slots, i);
            Mn__TaskEnd own = {MN_MESSAGE(task_end),
                               .exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : 0,
                               .signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0};
            /* The task has had that signal too. A failure would cost its job the checkpoints. */
            if ((own.exit_status || own.signal == SIGTERM) &&
                mn_lifecycle_has_ignored_sigterm(slots->options->lifecycle))
                own = (Mn__TaskEnd){MN_MESSAGE(task_end), .signal = SIGTERM};
            if (slots->items[i].folder && WIFEXITED(status))
                own.failure = "the task's runner failed; the worker's log says why";
            vacate(slots, i, slots->items[i].end ? *slots->items[i].end : own);
        }
        slots->has_more_children = mn_now_ms() >= end_ms;
    }
}

bool mn_slots_have_more(const struct mn_slots *slots) {
    return slots->has_more_actions || slots->has_more_children;
}

void mn_slots_free(struct mn_slots *slots) {
    if (!slots) return;
    for (uint32_t i = 0; i < slots->options->slots; i++) stop(&slots->items[i]);
    for (uint32_t i = 0; i < slots->options->slots; i++) {
        const struct slot *slot = &slots->items[i];
        for (mn_slots_listen(slots); slot->pid; mn_slots_listen(slots)) {
            if (mn_now_ms() >= slot->kill_ms) kill(slot->pid, SIGKILL);
            usleep(LOOK_US);
        }
    }
    close(slots->epoll_fd);
    free(slots->items);
    free(slots->root);
    free(slots);
}
