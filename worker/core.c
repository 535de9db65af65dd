#include "worker/core.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

enum stage { WAITING, RUNNING, DYING, ENDED };

struct task {
    Mn__TaskOrder *order;
    Mn__TaskState state;
    enum stage stage;
    uint32_t slot;
    bool is_wanted;
};

struct mn_worker {
    struct mn_worker_config config;
    bool *is_slot_taken;
    struct task *tasks;
    size_t task_count;
    char *fault;
};

struct mn_worker *mn_worker_new(const struct mn_worker_config *config) {
    struct mn_worker *worker = mn_alloc(1, sizeof *worker);
    worker->config = *config;
    Mn__Resources *capacity = &worker->config.capacity;
    *capacity = mn_resources(capacity->gpus, capacity->cores, capacity->memory_bytes);
    worker->is_slot_taken = mn_alloc(config->slots, sizeof *worker->is_slot_taken);
    return worker;
}

static void forget(struct mn_worker *worker, size_t index) {
    mn_message_free(worker->tasks[index].order);
    mn_message_free(worker->tasks[index].state.end);
    free(worker->tasks[index].state.address);
    free(worker->tasks[index].state.save_failure);
    worker->tasks[index] = worker->tasks[--worker->task_count];
}

void mn_worker_free(struct mn_worker *worker) {
    if (!worker) return;
    while (worker->task_count > 0) forget(worker, worker->task_count - 1);
    free(worker->tasks);
    free(worker->is_slot_taken);
    free(worker->fault);
    free(worker);
}

int64_t mn_worker_deadline_ms(const struct mn_worker *worker) {
    return worker->config.membership.next_report_ms;
}

static void update(struct task *task, const Mn__TaskOrder *latest) {
    Mn__TaskOrder *order = task->order;
    if (latest->saves > order->saves) {
        order->saves = latest->saves;
        order->has_saves = true;
    }
    if (task->state.knows_addresses || latest->n_addresses == 0) return;
    for (size_t i = order->n_addresses; i < latest->n_addresses; i++)
        MN_APPEND(order->addresses, order->n_addresses, mn_copy_text(latest->addresses[i]));
    task->state.has_knows_addresses = task->state.knows_addresses = true;
}

static void want(struct mn_worker *worker, const Mn__TaskOrder *order, struct mn_outbox *outbox) {
    for (size_t i = 0; i < worker->task_count; i++) {
        if (worker->tasks[i].state.task != order->task) continue;
        worker->tasks[i].is_wanted = true;
        update(&worker->tasks[i], order);
        return;
    }
    if (!order->spec || order->spec->n_command == 0) return;
    Mn__TaskState state = {MN_MESSAGE(task_state), .task = order->task, .has_job = true,
                           .job = order->job,      .has_saves = true,   .saves = order->saves};
    MN_APPEND(worker->tasks, worker->task_count,
              (struct task){mn_message_copy(order), state, .is_wanted = true});
    mn_outbox_log(outbox, "job %" PRIu64 ": starting rank %" PRIu32, order->job, order->rank);
}

static void obey(struct mn_worker *worker, const struct mn_event *event, struct mn_outbox *outbox) {
    const Mn__WorkerOrders *orders = event->message->worker_orders;
    if (!mn_membership_accept(&worker->config.membership, event, orders->sequence, outbox)) return;
    worker->config.membership.is_draining |= orders->is_draining != 0;
    for (size_t i = 0; i < worker->task_count; i++) worker->tasks[i].is_wanted = false;
    for (size_t i = 0; i < orders->n_tasks; i++) want(worker, orders->tasks[i], outbox);
    /* An ended task is reported until the scheduler stops listing it, so that the news cannot be
     * lost and the task is never started twice. */
    for (size_t i = worker->task_count; i-- > 0;) {
        const struct task *task = &worker->tasks[i];
        if (!task->is_wanted && (task->stage == WAITING || task->stage == ENDED)) forget(worker, i);
    }
}

static void report_if_due(struct mn_worker *worker, int64_t now_ms, struct mn_outbox *outbox) {
    Mn__Node node;
    if (!mn_membership_report(&worker->config.membership, now_ms, &node, outbox)) return;
    Mn__WorkerReport report = {MN_MESSAGE(worker_report),
                               .node = &node,
                               .slots = worker->config.slots,
                               .n_tasks = worker->task_count,
                               .tasks = mn_alloc(worker->task_count, sizeof *report.tasks),
                               .capacity = &worker->config.capacity,
                               .fault = worker->fault,
                               .sole_user = (char *)worker->config.sole_user};
    for (size_t i = 0; i < worker->task_count; i++) report.tasks[i] = &worker->tasks[i].state;
    mn_outbox_send(outbox, MN_SCHEDULER, MN_ENVELOPE(WORKER_REPORT, worker_report, &report));
    free(report.tasks);
}

void mn_worker_step(struct mn_worker *worker, const struct mn_event *event,
                    struct mn_outbox *outbox) {
    const Mn__Envelope *message = event->message;
    if (message && message->body_case == MN__ENVELOPE__BODY_WORKER_ORDERS)
        obey(worker, event, outbox);
    if (message && message->body_case == MN__ENVELOPE__BODY_REFUSAL)
        mn_outbox_log(outbox, "the scheduler refused a message: %s", message->refusal->reason);
    report_if_due(worker, event->now_ms, outbox);
}

static bool has_room_for(const struct mn_worker *worker, const struct task *newcomer) {
    uint64_t gpus = 0, cores = 0, memory_bytes = 0;
    for (size_t i = 0; i < worker->task_count; i++) {
        const struct task *task = &worker->tasks[i];
        const Mn__Resources *needs = task->order->needs;
        if (!needs || (task != newcomer && task->stage != RUNNING && task->stage != DYING))
            continue;
        gpus += needs->gpus;
        cores += needs->cores;
        memory_bytes += needs->memory_bytes;
    }
    const Mn__Resources *all = &worker->config.capacity;
    return gpus <= all->gpus && cores <= all->cores && memory_bytes <= all->memory_bytes;
}

bool mn_worker_next_action(struct mn_worker *worker, struct mn_worker_action *action) {
    uint32_t free_slot = 0;
    while (free_slot < worker->config.slots && worker->is_slot_taken[free_slot]) free_slot++;
    for (size_t i = 0; i < worker->task_count; i++) {
        struct task *task = &worker->tasks[i];
        if (task->stage == RUNNING && !task->is_wanted) {
            task->stage = DYING;
            *action = (struct mn_worker_action){.slot = task->slot};
            return true;
        }
        /* A replacement waits for its predecessor to be gone, and with it the device's memory. */
        if (task->stage == WAITING && free_slot < worker->config.slots &&
            has_room_for(worker, task)) {
            task->stage = RUNNING;
            task->slot = free_slot;
            worker->is_slot_taken[free_slot] = true;
            *action = (struct mn_worker_action){free_slot, task->order};
            return true;
        }
    }
    return false;
}

static struct task *task_on(const struct mn_worker *worker, uint32_t slot) {
    for (size_t i = 0; i < worker->task_count; i++) {
        struct task *task = &worker->tasks[i];
        if (task->slot == slot && (task->stage == RUNNING || task->stage == DYING)) return task;
    }
    return NULL;
}

void mn_worker_task_ended(struct mn_worker *worker, uint32_t slot, const Mn__TaskEnd *end) {
    struct task *task = task_on(worker, slot);
    if (!task) return;
    task->stage = ENDED;
    task->state.end = mn_message_copy(end);
    worker->is_slot_taken[slot] = false;
    mn_membership_hurry(&worker->config.membership);
}

const Mn__TaskOrder *mn_worker_order(const struct mn_worker *worker, uint32_t slot) {
    const struct task *task = task_on(worker, slot);
    return task ? task->order : NULL;
}

uint32_t mn_worker_wanted_tasks(const struct mn_worker *worker) {
    uint32_t count = 0;
    for (size_t i = 0; i < worker->task_count; i++)
        count += worker->tasks[i].is_wanted && worker->tasks[i].stage != ENDED;
    return count;
}

void mn_worker_task_told(struct mn_worker *worker, uint32_t slot, const Mn__TaskState *told) {
    struct task *task = task_on(worker, slot);
    if (!task) return;
    Mn__TaskState *state = &task->state;
    /* Progress waits for the next heartbeat, since a task may tell it a thousand times a second. */
    if (told->has_progress) state->has_progress = true, state->progress = told->progress;
    if (told->saves > state->saves || (told->address && !state->address))
        mn_membership_hurry(&worker->config.membership);
    if (!state->address) state->address = mn_copy_text(told->address);
    if (told->saves <= state->saves) return;
    state->saves = told->saves;
    free(state->save_failure);
    state->save_failure = mn_copy_text(told->save_failure);
}

void mn_worker_set_fault(struct mn_worker *worker, const char *fault) {
    if (!fault != !worker->fault) mn_membership_hurry(&worker->config.membership);
    free(worker->fault);
    worker->fault = mn_copy_text(fault);
}

void mn_worker_leave(struct mn_worker *worker, int64_t now_ms, struct mn_outbox *outbox) {
    worker->config.membership.is_leaving = true;
    mn_membership_hurry(&worker->config.membership);
    report_if_due(worker, now_ms, outbox);
}
