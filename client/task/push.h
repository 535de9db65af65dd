/* The gradient of one ticket, from its first tensor until the servers have it. No I/O.
 *
 * Each dense chunk is queued as soon as all its tensors have come, and the rows when the ticket is
 * finished. Every ticket goes to every chunk, if only as a no-op, since a chunk waits for them all.
 *
 * With own data nobody else could send the rest of it. So it is first staged at every chunk, and
 * only then committed: see server/staging.h.
 *
 * A gradient that is finished during a pause is held until that is over. With own data it cannot be
 * computed again, so it also outlasts its lease: a slow task gives its tickets back when others
 * need them, a new term takes them, and it is then sent under the next. That is safe only because
 * none of it has gone out. One that has begun to stream is never given another ticket. */
#pragma once

#include "client/task/rebuild.h"
#include "client/task/rounds.h"

enum mn_push_state {
    MN_PUSH_EMPTY,
    MN_PUSH_COLLECTING, /* tensors and rows are coming, and nothing has gone out */
    MN_PUSH_STREAMING,  /* likewise, but whole chunks go out */
    MN_PUSH_HELD,       /* finished, and waiting for a ticket or for a pause to end */
    MN_PUSH_HELD_PASS,  /* the same for a ticket with no gradient */
    MN_PUSH_SENT,       /* all has gone, and is still in the region for a rebuild */
};

struct mn_task_push;

/* The three outlive the result. */
struct mn_task_push *mn_push_new(struct mn_view *view, struct mn_reporter *reporter,
                                 struct mn_rebuild *rebuild);

/* From now on it carries only rows, and its tickets go to these. */
void mn_push_leave_tensors_to(struct mn_task_push *push, struct mn_rounds *rounds);
void mn_push_free(struct mn_task_push *push);

enum mn_push_state mn_push_state(const struct mn_task_push *push);
bool mn_push_is_begun(const struct mn_task_push *push); /* it has a gradient that is not all sent */
bool mn_push_is_held(const struct mn_task_push *push);  /* a gradient or a pass */
bool mn_push_has_step(const struct mn_task_push *push);

/* Whether one may not begin to stream just now: for a snapshot, a recovery or a full log. */
bool mn_push_is_paused(const struct mn_task_push *push);

/* The application gets the arrays again, and will overwrite what was sent. */
void mn_push_begin_work(struct mn_task_push *push, const Mn__Work *work);

void mn_push_begin(struct mn_task_push *push);
void mn_push_take_step(struct mn_task_push *push, Mn__Step *step);

/* Whether this tensor is yet to be pushed or skipped in the ticket at hand. */
bool mn_push_awaits(const struct mn_task_push *push, size_t tensor);

/* Fails unless the ticket's earlier tensors chose the same. */
int mn_push_choose_pull(struct mn_task_push *push, bool pulls, struct mn_error *err);

/* Takes an awaited tensor, and queues the chunks that it completes. `ticket` is NULL once it has
 * been withdrawn. */
void mn_push_add_tensor(struct mn_task_push *push, const Mn__Work *ticket, size_t tensor,
                        bool is_skipped);

/* For the report. `result` may be NULL. */
void mn_push_set_times(struct mn_task_push *push, const Mn__StepTimes *times);
void mn_push_close(struct mn_task_push *push, const struct monsoon_result *result);
void mn_push_pass(struct mn_task_push *push);

/* One of these three follows a close or a pass. A pass makes the ticket a no-op. */
void mn_push_send(struct mn_task_push *push, Mn__Work *ticket);
void mn_push_hold(struct mn_task_push *push);
void mn_push_drop(struct mn_task_push *push);

/* Sends the ticket with no gradient, and leaves any that is held as it is. */
void mn_push_send_noop(struct mn_task_push *push, Mn__Work *ticket);

/* Commits a push or an addition once all of it is staged. Call it after every event. */
void mn_push_advance(struct mn_task_push *push);

/* Drops a held push, if there is one, that stands in the way of a load. */
void mn_push_forfeit(struct mn_task_push *push);

/* Sends the latest gradient again, if it is still here, to servers that have been rebuilt. */
void mn_push_repeat(struct mn_task_push *push);

/* Tells the scheduler of a ticket that has been acknowledged. Returns false if it was too stale. */
bool mn_push_report(struct mn_task_push *push, Mn__Work *ticket);

/* An addition (see monsoon_add) is a push that takes no ticket. The second gives MN_ETIMEOUT until
 * it has been acknowledged; the third is true until the second has said that. */
void mn_push_begin_addition(struct mn_task_push *push);
int mn_push_await_addition(struct mn_task_push *push, const Mn__Work *ticket, const size_t *tensors,
                           size_t count, struct mn_error *err);
bool mn_push_is_adding(const struct mn_task_push *push);
