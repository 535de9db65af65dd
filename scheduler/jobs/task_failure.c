#include "scheduler/jobs/task_failure.h"

#include <assert.h>
#include <stdlib.h>

#include "lib/base/text.h"

enum { MEMORY_GRAIN_BYTES = 1 << 20 };

struct mn_amount_text mn_memory_limit_text(const struct mn_attempt *attempt, size_t kind) {
    return mn_amount_text(mn_attempt_size(attempt, kind), (struct mn_amount){.of[MN_MEMORY] = 1});
}

/* Twice as much, or the most with which the job still fits. Returns whether that is more. */
static bool raise_memory(struct mn_attempt *attempt, size_t kind, const struct mn_roster *roster) {
    struct mn_demands demands = mn_attempt_minimum(attempt);
    int64_t *bytes = &demands.kinds[kind].size.of[MN_MEMORY], before = *bytes, fitting = before;
    /* Some workers must be away just now, and the others tell nothing of what will fit. */
    if (!mn_demands_can_fit(&demands, roster)) fitting = 2 * before;
    for (int64_t step = before; step >= MEMORY_GRAIN_BYTES && fitting < 2 * before; step /= 2) {
        *bytes = fitting + step;
        if (mn_demands_can_fit(&demands, roster)) fitting = *bytes;
    }
    attempt->needs[kind].memory_bytes = (uint64_t)fitting;
    return fitting > before;
}

/* If the task lacked memory, the next attempt gives it more. */
static void end_attempt(struct mn_job *job, const struct mn_slot *slot,
                        const struct mn_job_context *context) {
    struct mn_attempt *attempt = &job->attempt;
    size_t kind = mn_attempt_kind(attempt, slot->order.rank);
    bool was_over_memory = slot->failure.was_over_memory;
    char *cause = mn_copy_text(slot->failure.cause);
    if (slot->failure.exit_status) attempt->exit_status = slot->failure.exit_status;
    mn_recovery_drop_task(&job->recovery, slot->order.rank, MN__TASK_STATUS__STATE__FAILED,
                          slot->failure.how, context->time_ms);
    mn_job_fail_attempt(job, context, "%s", cause);
    if (was_over_memory && mn_job_is_running(job)) {
        if (raise_memory(attempt, kind, context->roster)) {
            mn_job_note(&job->info, context, "Such tasks now get %s",
                        mn_memory_limit_text(attempt, kind).text);
        } else {
            attempt->number--;
            mn_job_fail(job, context, "%s; the workers have no more to give it", cause);
        }
    }
    free(cause);
}

void mn_job_supervise_failures(struct mn_job *job, const struct mn_job_context *context) {
    const struct mn_slot *first = NULL;
    MN_EACH_SLOT (slot, &job->attempt)
        if (mn_slot_has_failed(slot) && (!first || slot->failure.at_ms < first->failure.at_ms))
            first = slot;
    if (first && mn_stopping_is_safe(&job->stopping, false, context))
        end_attempt(job, first, context);
}

void mn_job_fail_task(struct mn_job *job, uint32_t rank, struct mn_task_failure failure,
                      const struct mn_job_context *context) {
    struct mn_slot *slot = &job->attempt.slots[rank];
    assert(slot->worker && !mn_slot_has_failed(slot));
    slot->failure = failure;
    slot->failure.how = mn_copy_text(failure.how);
    slot->failure.cause = mn_copy_text(failure.cause);
    slot->failure.at_ms = context->now_ms;
    mn_job_supervise_failures(job, context);
}
