#include "worker/core.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"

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
};

struct mn_worker *mn_worker_new(const struct mn_worker_config *config) {
    struct mn_worker *worker = mn_alloc(1, sizeof *worker);
    worker->config = *config;
    worker->is_slot_taken = mn_alloc(config->slots, sizeof *worker->is_slot_taken);
    return worker;
}

static void forget(struct mn_worker *worker, size_t index) {
    mn_message_free(worker->tasks[index].order);
    mn_message_free(worker->tasks[index].state.end);
    worker->tasks[index] = worker->tasks[--worker->task_count];
}

void mn_worker_free(struct mn_worker *worker) {
    if (!worker) return;
    while (worker->task_count > 0) forget(worker, worker->task_count - 1);
    free(worker->tasks);
    free(worker->is_slot_taken);
    free(worker);
}

int64_t mn_worker_deadline_ms(const struct mn_worker *worker) {
    return worker->config.membership.next_report_ms;
}

static void want(struct mn_worker *worker, const Mn__TaskOrder *order, struct mn_outbox *outbox) {
    for (size_t i = 0; i < worker->task_count; i++) {
        if (worker->tasks[i].state.task != order->task) continue;
        worker->tasks[i].is_wanted = true;
        return;
    }
    if (!order->spec || order->spec->n_command == 0) return;
    worker->tasks = mn_resize(worker->tasks, worker->task_count + 1, sizeof *worker->tasks);
    worker->tasks[worker->task_count++] = (struct task){
        mn_message_copy(order), {MN_MESSAGE(task_state), order->task, NULL}, .is_wanted = true};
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
    Mn__WorkerReport report = {MN_MESSAGE(worker_report), &node, worker->config.slots,
                               worker->task_count,
                               mn_alloc(worker->task_count, sizeof *report.tasks)};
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

bool mn_worker_next_action(struct mn_worker *worker, struct mn_worker_action *action) {
    uint32_t free_slot = 0;
    while (free_slot < worker->config.slots && worker->is_slot_taken[free_slot]) free_slot++;
    for (size_t i = 0; i < worker->task_count; i++) {
        struct task *task = &worker->tasks[i];
        if (task->stage == RUNNING && !task->is_wanted) {
            task->stage = DYING;
            *action = (struct mn_worker_action){task->slot, NULL};
            return true;
        }
        /* A replacement waits for its predecessor to be gone, and with it the device's memory. */
        if (task->stage == WAITING && free_slot < worker->config.slots) {
            task->stage = RUNNING;
            task->slot = free_slot;
            worker->is_slot_taken[free_slot] = true;
            *action = (struct mn_worker_action){free_slot, task->order};
            return true;
        }
    }
    return false;
}

void mn_worker_task_ended(struct mn_worker *worker, uint32_t slot, const Mn__TaskEnd *end) {
    for (size_t i = 0; i < worker->task_count; i++) {
        struct task *task = &worker->tasks[i];
        if (task->slot != slot || task->stage == WAITING || task->stage == ENDED) continue;
        task->stage = ENDED;
        task->state.end = mn_message_copy(end);
    }
    worker->is_slot_taken[slot] = false;
    mn_membership_hurry(&worker->config.membership);
}

void mn_worker_leave(struct mn_worker *worker, int64_t now_ms, struct mn_outbox *outbox) {
    worker->config.membership.is_leaving = true;
    mn_membership_hurry(&worker->config.membership);
    report_if_due(worker, now_ms, outbox);
}
