/* What a task decides, with no I/O: which lease to run next, which weights that needs, and when a
 * piece of work is done. monsoon.h is a blocking shell around this, and has the contracts.
 *
 * The calls only change state. Follow them with mn_task_step, which does the sending. */
#pragma once

#include "client/arrays.h"
#include "client/monsoon.h"

struct mn_task;

struct mn_task_config {
    uint64_t job, task;
    uint32_t rank, pid;
};

struct mn_task *mn_task_new(const struct mn_task_config *config);
void mn_task_free(struct mn_task *task);

int64_t mn_task_deadline_ms(const struct mn_task *task);
void mn_task_step(struct mn_task *task, const struct mn_event *event, struct mn_outbox *outbox);

/* Whether transfers would go faster if answers were handled promptly. */
bool mn_task_is_backed_up(const struct mn_task *task);

/* Whether the scheduler has acknowledged all that the task has to say, or will hear no more. */
bool mn_task_has_reported(const struct mn_task *task);

int mn_task_start(struct mn_task *task, const Mn__Model *model, struct mn_error *err);

/* NULL before mn_task_start. */
struct mn_arrays *mn_task_arrays(struct mn_task *task);

/* These two return MN_ETIMEOUT until they can go on, without touching `err`. */
int mn_task_next(struct mn_task *task, struct monsoon_work *work, struct mn_error *err);
int mn_task_pull_state(struct mn_task *task, struct mn_error *err);

/* Sets `err` to a timeout that says what the task is waiting for. */
void mn_task_explain_wait(const struct mn_task *task, struct mn_error *err);

int mn_task_push(struct mn_task *task, size_t tensor, bool is_encoded,
                 const struct monsoon_step *step, struct mn_error *err);
int mn_task_finish(struct mn_task *task, const struct monsoon_result *result, struct mn_error *err);
float *mn_task_state(struct mn_task *task, size_t index, struct mn_error *err);

int mn_task_job(const struct mn_task *task, struct monsoon_job *job, struct mn_error *err);

/* Whether it waits for the servers, rather than for the scheduler to give it work. */
bool mn_task_awaits_servers(const struct mn_task *task);

/* What is told with the work at hand when it is finished. */
void mn_task_time(struct mn_task *task, const Mn__StepTimes *times);
int mn_task_score(struct mn_task *task, const char *name, float value, struct mn_error *err);
int mn_task_saved(struct mn_task *task, const char *path, struct mn_error *err);

/* Asks for the job's chart, should the scheduler choose this task. Taking news gives NULL, or what
 * has come since the last call; release it with mn_message_free. */
void mn_task_follow_chart(struct mn_task *task);
Mn__ChartNews *mn_task_take_chart_news(struct mn_task *task);

void mn_task_note(struct mn_task *task, const char *line);
void mn_task_abort(struct mn_task *task, const char *reason);
