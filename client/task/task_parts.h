/* What the files behind task.h share.
 *
 * The exchange does one thing at a time: it fetches weights for a lease, carries a push, or runs an
 * errand. Rows travel beside it. */
#pragma once

#include "client/exchange/exchange.h"
#include "client/exchange/rows.h"
#include "client/task/rebuild.h"
#include "client/task/reporter.h"
#include "client/task/task.h"

#define MN_LATEST UINT64_MAX /* as the iteration of a pull */

enum mn_task_phase {
    MN_SEEKING,   /* for a lease, and the weights that it needs */
    MN_WORKING,   /* the application has the arrays */
    MN_FINISHING, /* the servers have yet to acknowledge */
};

/* The gradient of one ticket, from its first push or skip until the servers have it.
 *
 * What is finished during a pause is `unsent` until that is over. With own data the gradient cannot
 * be computed again, so it also outlasts its lease: a task that is slow gives its tickets back when
 * others need them, a new term takes them, and it is then sent under the next. */
struct mn_task_push {
    bool is_begun, is_open, is_unsent;
    bool is_pass; /* what is unsent is a void */
    uint64_t age; /* see row_log.h */
    bool has_tensors, pulls;
    Mn__Step *step;                                     /* NULL until some push brings one */
    enum { MN_AWAITED, MN_PUSHED, MN_SKIPPED } * marks; /* for each tensor */
    size_t awaited;
    uint32_t *missing_pieces; /* for each dense chunk */
    bool has_new_skips;

    /* To be told with it. */
    bool has_result, has_times;
    struct monsoon_result result;
    Mn__StepTimes times;
};

/* A pull or store of all the tensors that the application has asked for. */
struct mn_task_errand {
    enum mn_errand_kind { MN_NO_ERRAND, MN_PULL, MN_PULL_STATE, MN_STORE } kind;
    bool is_begun, is_done, is_storing, overwrites, takes_latest;
    uint32_t plane;
    uint64_t request; /* of a pull */
};

/* What a task keeps so that the job can survive its servers. See task_custody.c. */
struct mn_task_custody {
    Mn__Custody report;
    bool has_stored_rows;
    bool is_waiting; /* a void lease is ready to be sent, but for a pause */
    struct mn_row_log log;

    /* From when a push is sent until the application next has the arrays, its gradient is still in
     * the window, and `push.step` is its step. */
    bool can_repeat, is_repeating;
    uint64_t sent_ticket;

    struct mn_rebuild *rebuild; /* while it is under way */
};

struct mn_row_request {
    uint64_t number;
    uint32_t table;
    uint64_t *ids;
    size_t count;
    float *values;
    Mn__Pull moment;
    struct mn_row_pull *pull; /* NULL while it waits for our own push */
};

struct mn_task {
    struct mn_task_config config;
    struct mn_reporter reporter;
    struct mn_layout *layout;
    struct mn_arrays arrays;
    struct mn_exchange *exchange;
    struct mn_rows *rows;   /* NULL without tables */
    Mn__ShardMap *map;      /* the one in use */
    Mn__ShardMap *next_map; /* adopted once the application is not using the arrays */
    bool were_arrays_renewed;
    uint16_t array_renewals;
    struct mn_error failure;
    bool is_dismissed;
    uint64_t iteration; /* these three as in the latest orders */
    uint32_t starting_workers, missing_workers;

    enum mn_task_phase phase;
    Mn__Work work;
    bool is_withdrawn;    /* the work at hand is no longer ours */
    bool is_asking;       /* the application is waiting for what a lease would bring */
    bool wants_ticket;    /* for an unsent push */
    bool is_at_barrier;   /* until the application has been told that it is over */
    Mn__Offer **gathered; /* at the latest barrier */
    size_t gathered_count;
    uint64_t additions;
    uint64_t adding_in_term; /* while the latest addition is under way; otherwise 0 */
    Mn__Readings readings;
    struct mn_task_push push;
    struct mn_task_errand errand;
    struct mn_task_custody custody;

    /* What the weights are, or will be when the exchange has delivered them. */
    Mn__Pull weights;
    bool has_weights;
    uint64_t pushed_rounds; /* sync: one more than the latest round pushed to in this term, or 0 */

    struct mn_row_request *requests;
    size_t request_count;
    uint64_t latest_request;
    bool is_storing_rows;
    struct mn_row_scan scan;
    struct mn_row_pull *scan_pull;
    bool is_scanning, is_page_out;
};

static inline bool mn_work_is_cut(const Mn__Work *work) {
    return work->kind == MN__WORK__KIND__CUT || work->kind == MN__WORK__KIND__LAST_CUT ||
           work->kind == MN__WORK__KIND__COPY;
}

static inline bool mn_task_is_in_cut(const struct mn_task *task) {
    return task->phase == MN_WORKING && mn_work_is_cut(&task->work);
}

static inline bool mn_task_is_in_ticket(const struct mn_task *task) {
    return task->phase == MN_WORKING && task->work.kind == MN__WORK__KIND__TICKET;
}

static inline bool mn_task_is_loading(const struct mn_task *task) {
    return task->phase == MN_WORKING && task->work.kind == MN__WORK__KIND__LOAD;
}

static inline bool mn_task_is_sync(const struct mn_task *task) {
    return task->map->policy->is_sync;
}

static inline bool mn_task_takes_any_ticket(const struct mn_task *task) {
    return task->layout->model->has_own_data && !mn_task_is_sync(task);
}

static inline uint64_t mn_task_iteration(const struct mn_task *task, const Mn__Work *work) {
    bool is_in_round = work->kind == MN__WORK__KIND__TICKET && mn_task_is_sync(task);
    return is_in_round ? work->number / task->map->policy->workers : work->number;
}

/* task.c */
int mn_task_check_health(const struct mn_task *task, struct mn_error *err);

/* Fails unless the task is healthy and `is_in_place`; `place` is where the call belongs. */
int mn_task_check_call(const struct mn_task *task, bool is_in_place, const char *call,
                       const char *place, struct mn_error *err);

/* Only while the application is not using the arrays. */
void mn_task_adopt_next_map(struct mn_task *task);

/* What a pull for the application should see. */
Mn__Pull mn_task_moment(const struct mn_task *task);

struct mn_exchange_config mn_task_transport(const struct mn_task *task);

/* task_custody.c */
void mn_task_note_change(struct mn_task *task);

/* Drops an unsent push, if there is one, that stands in the way of a load. The application counts
 * on that step, so the scheduler is told that this task has changed a model that was lost. */
void mn_task_forfeit_push(struct mn_task *task);

/* Whether a push may not be begun just now. */
bool mn_task_is_paused(const struct mn_task *task);

/* Sends the rows of `task->work`, and keeps them for a rebuild. */
void mn_task_send_rows(struct mn_task *task, const Mn__Step *step);

/* The application has written to the weights, and they are not known to be the servers'. */
void mn_task_disown_weights(struct mn_task *task);
void mn_task_begin_rebuild(struct mn_task *task, const Mn__Rebuild *order);

/* After adopting the map of servers that have been rebuilt. */
void mn_task_repeat_push(struct mn_task *task);
void mn_task_advance_custody(struct mn_task *task, int64_t now_ms, struct mn_outbox *outbox);

/* task_work.c */
void mn_task_clear_readings(struct mn_task *task);
void mn_task_advance_work(struct mn_task *task);

/* Replaces what was gathered. */
void mn_task_keep_offers(struct mn_task *task, Mn__Offer *const *offers, size_t count);

/* Does the leases that the application never sees, for a call that waits on their effect. */
void mn_task_serve(struct mn_task *task);

/* task_push.c */
int mn_task_close_push(struct mn_task *task, struct mn_error *err);

/* Sends the closed push, or a void mark, as the ticket in `task->work`. */
void mn_task_send_push(struct mn_task *task);
void mn_task_send_void(struct mn_task *task);
void mn_task_drop_push(struct mn_task *task);

/* task_errand.c */
void mn_task_advance_errand(struct mn_task *task);

/* Fails while a store is under way. A pull is broken off. */
int mn_task_end_errand(struct mn_task *task, const char *call, struct mn_error *err);
int mn_task_await_errand(struct mn_task *task, struct mn_error *err);
int mn_task_check_reading(const struct mn_task *task, const char *call, struct mn_error *err);

/* task_rows.c */
void mn_task_advance_requests(struct mn_task *task);
int mn_task_check_ids(const struct mn_task *task, struct mn_task_ids ids, const void *values,
                      struct mn_error *err);
