#include "cli/jobs/job_status.h"

#include <inttypes.h>
#include <time.h>

#include "cli/jobs/remote.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "scheduler/cluster/amount.h"

enum { SHOWN_TASKS = 32 };

struct mn_time_text mn_time_text(uint64_t time_ms) {
    struct mn_time_text out = {"-"};
    struct tm parts;
    if (time_ms && localtime_r(&(time_t){(time_t)(time_ms / 1000)}, &parts))
        strftime(out.text, sizeof out.text, "%Y-%m-%d %H:%M", &parts);
    return out;
}

struct mn_time_text mn_run_time_text(uint64_t started_ms, uint64_t ended_ms) {
    if (!started_ms) return (struct mn_time_text){"-"};
    if (!ended_ms) ended_ms = (uint64_t)time(NULL) * 1000;
    return mn_duration_text((ended_ms - MN_MIN(started_ms, ended_ms)) / 1000);
}

bool mn_job_is_held_up(const Mn__JobStatus *status, int64_t *due_ms, int64_t period_ms) {
    bool is_waiting = *status->reason && !mn_job_has_ended(status);
    if (is_waiting && mn_now_ms() < *due_ms) return false;
    *due_ms = mn_now_ms() + period_ms;
    return is_waiting;
}

static void print_tasks(const Mn__JobStatus *status) {
    size_t first = status->n_tasks - MN_MIN(status->n_tasks, SHOWN_TASKS);
    if (status->n_tasks) putchar('\n');
    if (first) mn_print_line("The latest tasks; --json has %zu more:", first);
    if (status->n_tasks)
        mn_print_line("%4s  %-9s  %7s  %-9s  %7s  %s", "RANK", "ROLE", "ATTEMPT", "STATE", "TIME",
                      "HOST");
    for (size_t i = first; i < status->n_tasks; i++) {
        const Mn__TaskStatus *task = status->tasks[i];
        mn_print_line("%4" PRIu32 "  %-9s  %7" PRIu32 "  %-9s  %7s  %s%s%s", task->rank, task->role,
                      task->attempt, mn_task_state_name(task->state),
                      mn_run_time_text(task->started_ms, task->ended_ms).text, task->host,
                      task->reason ? "  " : "", task->reason ? task->reason : "");
    }
}

static void print_training(const Mn__JobStatus *status) {
    if (status->end_iteration)
        mn_print_line("Iteration:   %" PRIu64 " of %" PRIu64 ", at %.0f samples/s",
                      status->iteration, status->end_iteration, mn_job_samples_per_second(status));
    else if (status->iteration)
        mn_print_line("Iteration:   %" PRIu64, status->iteration);
    if (status->has_loss) mn_print_line("Loss:        %.5g", status->loss);
    if (status->servers)
        mn_print_line("Runs on:     workers %" PRIu32 ", servers %" PRIu32
                      ", complete replicas %" PRIu32,
                      status->workers, status->servers, status->copies);
    if (status->has_checkpoint)
        mn_print_line("Checkpoint:  iteration %" PRIu64, status->checkpoint);
    if (status->model_loss)
        mn_print_line("Not kept:    its last weights, as %s", status->model_loss);
    if (status->has_saved_iteration)
        mn_print_line("Saved:       iteration %" PRIu64, status->saved_iteration);
    if (status->redone_iterations)
        mn_print_line("Redone:      %" PRIu64 " iterations", status->redone_iterations);
}

void mn_job_status_print(const Mn__JobStatus *status, bool as_json) {
    if (as_json) {
        mn_print_json(mn_job_json(status));
        return;
    }
    mn_print_line("Job %" PRIu64 " (%s), of %s: %s", status->id, status->name, status->user,
                  mn_job_state_name(status->state));
    if (*status->reason) mn_print_line("Reason:      %s", status->reason);
    if (status->queue)
        mn_print_line("Queue:       %s, priority %" PRId32, status->queue, status->priority);
    if (status->submitted_ms)
        mn_print_line("Submitted:   %s", mn_time_text(status->submitted_ms).text);
    if (status->started_ms)
        mn_print_line("Run time:    %s",
                      mn_run_time_text(status->started_ms, status->ended_ms).text);
    struct mn_amount size = mn_amount_of(1, status->needs);
    if (*mn_amount_text(size, size).text)
        mn_print_line("Each task:   %s", mn_amount_text(size, size).text);
    if (status->attempts > 1)
        mn_print_line("Attempt:     %" PRIu32 " of %" PRIu32, status->attempt, status->attempts);
    print_training(status);
    if (!status->end_iteration && status->has_progress)
        mn_print_line("Progress:    %.0f%%", 100 * status->progress);
    if (status->kept_bytes)
        mn_print_line("Keeps:       %.1f MB of checkpoint and files",
                      (double)status->kept_bytes / 1e6);
    print_tasks(status);
}
