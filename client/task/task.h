/* What a task decides, with no I/O: which lease to run next, which weights that needs, and when a
 * piece of work is done. monsoon.h is a blocking shell around this, and has the contracts.
 *
 * The calls only change state. Follow them with mn_task_step, which does the sending. Those that
 * wait in monsoon.h return MN_ETIMEOUT here until they can go on, without touching `err`. */
#pragma once

#include "client/exchange/peers.h"
#include "client/monsoon.h"
#include "client/task/arrays.h"
#include "lib/model/row_format.h"

struct mn_task;

struct mn_task_config {
    uint64_t job, task;
    uint32_t rank, pid;
    uint32_t workers; /* these two only until there is a shard map */
    bool is_sync;
    uint64_t session;
    size_t row_log_bytes; /* 0 for the default */
    struct mn_link_probe probe;
};

struct mn_task *mn_task_new(const struct mn_task_config *config);
void mn_task_free(struct mn_task *task);

int64_t mn_task_deadline_ms(const struct mn_task *task);
void mn_task_step(struct mn_task *task, const struct mn_event *event, struct mn_outbox *outbox);

/* Rises whenever a step ends some work or a transfer of all the tensors. */
uint64_t mn_task_completions(const struct mn_task *task);

/* Sends only a report, if one is due. It may be called from within any of the others. */
void mn_task_heartbeat(struct mn_task *task, int64_t now_ms, struct mn_outbox *outbox);

/* Whether transfers would go faster if answers were handled promptly. */
bool mn_task_is_backed_up(const struct mn_task *task);

/* Whether the scheduler has acknowledged all that the task has to say, or will hear no more. */
bool mn_task_has_reported(const struct mn_task *task);

/* NULL, or why the model can no longer be read now that the job has finished. */
const char *mn_task_final_loss(const struct mn_task *task);

/* For how long the scheduler has not answered; always 0 in a job that is to wait for it. */
int64_t mn_task_silence_ms(const struct mn_task *task);

/* With local steps, the scheduler allows a longer silence to a task whose link is slow. */
void mn_task_note_round_trip(struct mn_task *task, uint32_t round_trip_ms);

int mn_task_start(struct mn_task *task, const Mn__Model *model, struct mn_error *err);

/* NULL before mn_task_start. */
struct mn_arrays *mn_task_arrays(struct mn_task *task);

/* Sets `err` to a timeout that says what the task is waiting for. */
void mn_task_explain_wait(const struct mn_task *task, struct mn_error *err);

/* Whether it waits for the servers, rather than for the scheduler to give it work. */
bool mn_task_awaits_servers(const struct mn_task *task);

struct monsoon_job mn_task_job(const struct mn_task *task);

/* For tests to check against. Either map may be NULL. */
struct mn_task_inspection {
    const struct mn_task_config *config;
    const Mn__TaskReport *report;
    const Mn__ShardMap *map, *next_map;
};
struct mn_task_inspection mn_task_inspect(const struct mn_task *task);

/* Asks for the job's chart, should the scheduler choose this task. Taking news gives NULL, or what
 * has come since the last call; release it with mn_message_free. */
void mn_task_follow_chart(struct mn_task *task);
Mn__ChartNews *mn_task_take_chart_news(struct mn_task *task);

void mn_task_note(struct mn_task *task, const char *line);
void mn_task_abort(struct mn_task *task, const char *reason);

/* Makes every later call fail in this way, and tells nobody. */
void mn_task_give_up(struct mn_task *task, const struct mn_error *failure);

/* Work, barriers and leaving */

int mn_task_next(struct mn_task *task, struct monsoon_work *work, struct mn_error *err);
int mn_task_await_early(struct mn_task *task, size_t tensor, uint64_t *ticket,
                        struct mn_error *err);
int mn_task_finish(struct mn_task *task, const struct monsoon_result *result, struct mn_error *err);
int mn_task_pass(struct mn_task *task, struct mn_error *err);
size_t mn_task_upcoming(struct mn_task *task, uint64_t *tickets, size_t capacity);
int mn_task_barrier(struct mn_task *task, struct mn_error *err);
int mn_task_gather(struct mn_task *task, const struct monsoon_gathering *gathering,
                   struct mn_error *err);
const ProtobufCBinaryData *mn_task_gathered(const struct mn_task *task, uint32_t rank);
int mn_task_leave(struct mn_task *task, struct mn_error *err);
void mn_task_progress(struct mn_task *task, uint64_t steps);
int mn_task_save(struct mn_task *task, struct mn_error *err);
int mn_task_checkpoint(struct mn_task *task, struct mn_error *err);

/* Changes whenever a server answers a part of the finished work. */
size_t mn_task_unanswered(const struct mn_task *task);

/* For a session that is closing: leaves at once, whatever is under way. */
void mn_task_leave_now(struct mn_task *task);

/* What is told with the work at hand when it is finished. */
void mn_task_time(struct mn_task *task, const Mn__StepTimes *times);
int mn_task_score(struct mn_task *task, const char *name, float value, struct mn_error *err);
int mn_task_log(struct mn_task *task, const char *const *names, const float *values, size_t count,
                struct mn_error *err);
int mn_task_saved(struct mn_task *task, const char *path, struct mn_error *err);

/* Pushes */

enum mn_push_kind { MN_PUSH_AND_PULL, MN_PUSH_ENCODED, MN_PUSH_ALONE };
int mn_task_push(struct mn_task *task, size_t tensor, enum mn_push_kind kind,
                 const struct monsoon_step *step, struct mn_error *err);
int mn_task_skip(struct mn_task *task, size_t tensor, struct mn_error *err);
int mn_task_add(struct mn_task *task, const size_t *tensors, size_t count, struct mn_error *err);

/* Some ids of a table. */
struct mn_task_ids {
    size_t table;
    const uint64_t *ids;
    size_t count;
};
int mn_task_push_rows(struct mn_task *task, struct mn_task_ids ids, const float *gradients,
                      const struct monsoon_step *step, struct mn_error *err);

/* Local steps */

int mn_task_set_rounds(struct mn_task *task, const struct monsoon_rounds *rounds,
                       struct mn_error *err);
int mn_task_stepped(struct mn_task *task, struct mn_error *err);
int mn_task_exchange(struct mn_task *task, enum monsoon_urgency urgency, struct monsoon_turn *turn,
                     struct mn_error *err);
int mn_task_give(struct mn_task *task, size_t tensor, struct mn_error *err);

/* All the tensors at once */

int mn_task_pull(struct mn_task *task, uint64_t *request, struct mn_error *err);
int mn_task_pull_state(struct mn_task *task, struct mn_error *err);
int mn_task_store(struct mn_task *task, bool overwrites, struct mn_error *err);
float *mn_task_state(struct mn_task *task, size_t index, struct mn_error *err);

/* Rows */

int mn_task_pull_rows(struct mn_task *task, struct mn_task_ids ids, bool follows_push,
                      float *values, uint64_t *number, struct mn_error *err);
int mn_task_pull_tables(struct mn_task *task, const struct monsoon_lookup *lookups, size_t count,
                        bool follows_push, uint64_t *number, struct mn_error *err);
void mn_task_forget_requests(struct mn_task *task);

/* A task that the scheduler has stopped fails every call but a pull of rows, which it only notes.
 * The shell answers those; see session/last_reads.h. */
enum mn_task_stop { MN_NOT_STOPPED, MN_STOPPED, MN_STOPPED_WITH_JOB };
enum mn_task_stop mn_task_stop(const struct mn_task *task);
struct mn_row_requests *mn_task_row_requests(struct mn_task *task);
int mn_task_wait(struct mn_task *task, uint64_t request, struct mn_error *err);
int mn_task_store_rows(struct mn_task *task, struct mn_task_ids ids, const float *values,
                       bool with_state, struct mn_error *err);
int mn_task_read_rows(struct mn_task *task, size_t table, bool with_state, struct mn_segment *page,
                      struct mn_error *err);
void mn_task_stop_reading(struct mn_task *task);

/* NULL, with an error, unless it has been declared and started. */
const Mn__Table *mn_task_table(const struct mn_task *task, size_t table, struct mn_error *err);
