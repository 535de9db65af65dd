/* The task's state, the calls that the application may make in each, and its leases.
 *
 * A step of training reads from the top: mn_task_push and mn_task_finish queue the gradient,
 * mn_task_step sends it and takes the replies, and mn_task_next waits for them.
 *
 * The exchange does one thing at a time: it fetches weights for a lease, carries a push, or moves a
 * plane of a tensor transfer. Rows travel beside it. */
#include "client/task/task.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "client/task/barrier.h"
#include "client/task/convert.h"
#include "client/task/push.h"
#include "client/task/row_requests.h"
#include "client/task/tensor_transfer.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/model/plan.h"

enum state {
    SEEKING,   /* for a lease, and the weights that it needs */
    WORKING,   /* the application has the arrays */
    WITHDRAWN, /* it still has them, but the work is no longer ours */
    FINISHING, /* the servers have yet to acknowledge */
};

/* What the application has begun to compute from, ahead of mn_task_next. */
struct early_start {
    uint64_t operation; /* of the exchange; 0 for no early start */
    uint64_t ticket, array_renewals;
};

struct mn_task {
    struct mn_task_config config;
    enum state state;
    Mn__Work work;           /* the latest that was begun or sent */
    struct mn_error failure; /* once it is set, calls fail and nothing goes to the servers */
    bool is_dismissed;       /* nor to the scheduler */
    enum mn_task_stop stop;
    bool is_asking;           /* the application is waiting for what a lease would bring */
    bool wants_ticket;        /* for the push, if that is held */
    bool has_paused_noop;     /* a no-op lease is ready to be sent, but for a pause */
    bool has_paused_addition; /* likewise */
    bool is_storing_rows;
    uint64_t shown_renewals;                 /* of the arrays, as of the latest work */
    uint64_t latest_request, tensor_request; /* as the application knows them */

    struct early_start early;
    struct mn_reporter reporter;
    struct mn_view view;
    struct mn_rebuild *rebuild;
    struct mn_task_push *push;
    struct mn_rounds *rounds; /* NULL without local steps */
    struct mn_tensor_transfer transfer;
    struct mn_row_requests requests;
    struct mn_barrier barrier;
};

/* The one place where the state changes. */
static void enter(struct mn_task *task, enum state state) {
    static const unsigned sources[] = {
        [SEEKING] = 1 << WORKING | 1 << WITHDRAWN | 1 << FINISHING,
        [WORKING] = 1 << SEEKING,
        [WITHDRAWN] = 1 << WORKING,
        [FINISHING] = 1 << SEEKING | 1 << WORKING,
    };
    assert(sources[state] >> task->state & 1);
    assert(task->view.map);
    /* Half a gradient exists only while the application is in its ticket. */
    assert(state == WITHDRAWN || !mn_push_is_begun(task->push) || mn_push_is_held(task->push));
    task->state = state;
}

static void withdraw(struct mn_task *task) {
    if (task->state == WORKING) enter(task, WITHDRAWN);
}

static bool is_cut(const Mn__Work *work) {
    return work->kind == MN__WORK__KIND__CUT || work->kind == MN__WORK__KIND__LAST_CUT ||
           work->kind == MN__WORK__KIND__COPY;
}

static bool is_ticket(const Mn__Work *work) {
    return work->kind == MN__WORK__KIND__TICKET;
}

static bool is_load(const Mn__Work *work) {
    return work->kind == MN__WORK__KIND__LOAD;
}

static bool is_real_ticket(const Mn__Work *work) {
    return is_ticket(work) && !work->is_noop;
}

static bool has_work(const struct mn_task *task) {
    return task->state == WORKING || task->state == WITHDRAWN;
}

static bool is_in_cut(const struct mn_task *task) {
    return has_work(task) && is_cut(&task->work);
}

static bool is_in_ticket(const struct mn_task *task) {
    return has_work(task) && is_ticket(&task->work);
}

static bool is_before_push(const struct mn_task *task) {
    return is_in_ticket(task) && !mn_push_is_begun(task->push);
}

static bool is_sync(const struct mn_task *task) {
    return mn_view_is_sync(&task->view);
}

static bool has_own_data(const struct mn_task *task) {
    return task->view.layout->model->has_own_data;
}

static const Mn__Work *first_lease(const struct mn_task *task) {
    return task->reporter.lease_count ? &task->reporter.leases[0] : NULL;
}

static int check_health(const struct mn_task *task, struct mn_error *err) {
    if (task->failure.code != MN_OK) *err = task->failure;
    return task->failure.code;
}

/* Fails unless the task is healthy and `is_in_place`; `place` is where the call belongs. */
static int check_call(const struct mn_task *task, bool is_in_place, const char *call,
                      const char *place, struct mn_error *err) {
    MN_TRY(check_health(task, err));
    return is_in_place ? MN_OK : mn_fail(err, MN_EINVAL, "%s belongs %s", call, place);
}

/* Frees the exchange for another use. A pull is broken off, but a store has to be complete. */
static int end_transfer(struct mn_task *task, const char *call, struct mn_error *err) {
    if (task->is_storing_rows || (mn_tensor_transfer_is_store(&task->transfer) &&
                                  mn_tensor_transfer_is_under_way(&task->transfer)))
        return mn_fail(err, MN_EINVAL, "%s came before a store had completed", call);
    mn_tensor_transfer_end(&task->transfer);
    return MN_OK;
}

/* Local steps */

int mn_task_set_rounds(struct mn_task *task, const struct monsoon_rounds *rounds,
                       struct mn_error *err) {
    MN_TRY(check_call(task, task->rounds || !task->view.layout, "the first monsoon_set_rounds",
                      "before monsoon_start", err));
    if (task->rounds) return mn_rounds_set(task->rounds, rounds, err);
    MN_TRY(mn_rounds_new(&task->view, &task->reporter, rounds, &task->rounds, err));
    mn_push_leave_tensors_to(task->push, task->rounds);
    return MN_OK;
}

static int check_rounds(const struct mn_task *task, const char *call, struct mn_error *err) {
    bool is_in_place = task->rounds && task->view.map && (!has_work(task) || is_in_ticket(task));
    return check_call(task, is_in_place, call,
                      "in a job with local steps, in a ticket or between pieces of work", err);
}

/* For a call that is about the servers' weights, which lack this task's latest steps. */
static int check_settled(const struct mn_task *task, const char *call, struct mn_error *err) {
    return check_call(task, !task->rounds || mn_rounds_are_settled(task->rounds), call,
                      "after monsoon_exchange has sent this task's steps", err);
}

static int take_arrays(struct mn_task *task, const char *call, struct mn_error *err) {
    if (!task->rounds) return MN_OK;
    if (!task->reporter.is_job_finished && !task->reporter.report.has_left)
        MN_TRY(check_settled(task, call, err));
    mn_rounds_cede_arrays(task->rounds);
    return MN_OK;
}

int mn_task_stepped(struct mn_task *task, struct mn_error *err) {
    MN_TRY(check_rounds(task, "monsoon_stepped", err));
    mn_rounds_stepped(task->rounds);
    return MN_OK;
}

int mn_task_exchange(struct mn_task *task, enum monsoon_urgency urgency, struct monsoon_turn *turn,
                     struct mn_error *err) {
    MN_TRY(check_rounds(task, "monsoon_exchange", err));
    if ((unsigned)urgency > MONSOON_SEND_AND_FETCH)
        return mn_fail(err, MN_EINVAL, "monsoon_exchange got an unknown urgency");
    if (task->transfer.kind != MN_TENSORS_NONE && mn_tensor_transfer_is_under_way(&task->transfer))
        return mn_fail(err, MN_EINVAL,
                       "monsoon_exchange came before a pull or store had completed");
    /* A ticket is stepped only once its rows have been taken. */
    if (urgency != MONSOON_IF_DUE && is_ticket(&task->work) &&
        (task->state == FINISHING || (mn_push_is_held(task->push) && task->reporter.pause)))
        return MN_ETIMEOUT;
    return mn_rounds_exchange(task->rounds, urgency, turn);
}

int mn_task_give(struct mn_task *task, size_t tensor, struct mn_error *err) {
    MN_TRY(check_rounds(task, "monsoon_give", err));
    return mn_rounds_give(task->rounds, tensor, err);
}

/* Pushing a gradient, and finishing work */

static int begin_push(struct mn_task *task, const char *call, struct mn_error *err) {
    if (mn_push_is_begun(task->push)) return MN_OK;
    MN_TRY(check_call(task, !mn_push_is_adding(task->push), call, "after monsoon_add has succeeded",
                      err));
    MN_TRY(end_transfer(task, call, err));
    mn_push_begin(task->push);
    return MN_OK;
}

/* A step that is refused leaves the ticket as it was. */
static int begin_with_step(struct mn_task *task, const struct monsoon_step *step, const char *call,
                           struct mn_error *err) {
    if (mn_push_has_step(task->push)) return MN_OK;
    Mn__Step *message;
    MN_TRY(mn_convert_step(step, task->view.layout->model, &message, err));
    int code = begin_push(task, call, err);
    if (code == MN_OK)
        mn_push_take_step(task->push, message);
    else
        mn_message_free(message);
    return code;
}

/* After this, a tensor that is not awaited is frozen, and to be ignored. */
static int check_tensor(const struct mn_task *task, size_t tensor, const char *call,
                        struct mn_error *err) {
    MN_TRY(check_call(task, is_in_ticket(task), call, "in a ticket", err));
    MN_TRY(check_call(task, !task->rounds, call, "in a job with no local steps", err));
    const Mn__Model *model = task->view.layout->model;
    if (tensor >= model->n_tensors)
        return mn_fail(err, MN_EINVAL, "there is no tensor %zu: the model has %zu", tensor,
                       model->n_tensors);
    if (!mn_push_awaits(task->push, tensor) && model->tensors[tensor]->rule != MONSOON_FROZEN)
        return mn_fail(err, MN_EINVAL, "%s was pushed twice in one ticket",
                       model->tensors[tensor]->name);
    return MN_OK;
}

int mn_task_push(struct mn_task *task, size_t tensor, enum mn_push_kind kind,
                 const struct monsoon_step *step, struct mn_error *err) {
    MN_TRY(check_tensor(task, tensor, "a push", err));
    if (!mn_push_awaits(task->push, tensor)) return MN_OK;
    if (kind == MN_PUSH_ENCODED && step && step->clip_norm > 0 && !is_sync(task))
        return mn_fail(err, MN_EINVAL, "in async mode an encoded gradient must be clipped already");
    MN_TRY(begin_with_step(task, step, "a push", err));
    MN_TRY(mn_push_choose_pull(task->push, kind != MN_PUSH_ALONE, err));
    if (kind != MN_PUSH_ENCODED) mn_arrays_encode(&task->view.arrays, tensor, !is_sync(task));
    mn_push_add_tensor(task->push, task->state == WORKING ? &task->work : NULL, tensor, false);
    return MN_OK;
}

int mn_task_skip(struct mn_task *task, size_t tensor, struct mn_error *err) {
    MN_TRY(check_tensor(task, tensor, "monsoon_skip", err));
    if (!mn_push_awaits(task->push, tensor)) return MN_OK;
    MN_TRY(begin_push(task, "monsoon_skip", err));
    mn_push_add_tensor(task->push, task->state == WORKING ? &task->work : NULL, tensor, true);
    return MN_OK;
}

/* A push that streams already goes on through a pause, which waits for it. That of a withdrawn
 * ticket is dropped, unless nobody could compute it again and none of it has gone out. */
static void send_or_hold(struct mn_task *task) {
    bool is_streaming = mn_push_state(task->push) == MN_PUSH_STREAMING;
    if (task->state == WORKING && (is_streaming || !mn_push_is_paused(task->push))) {
        mn_push_send(task->push, &task->work);
        enter(task, FINISHING);
        return;
    }
    task->wants_ticket = task->state == WORKING || (has_own_data(task) && !is_streaming);
    (task->wants_ticket ? mn_push_hold : mn_push_drop)(task->push);
    enter(task, SEEKING);
}

static int finish_ticket(struct mn_task *task, const struct monsoon_result *result,
                         struct mn_error *err) {
    const Mn__Model *model = task->view.layout->model;
    for (size_t i = 0; i < model->n_tensors; i++)
        if (mn_push_awaits(task->push, i))
            return mn_fail(err, MN_EINVAL, "%s was not pushed", model->tensors[i]->name);
    MN_TRY(begin_push(task, "monsoon_finish", err));
    mn_push_close(task->push, result);
    /* A local step is in the task's weights by now, so a new term has to hear of its ticket. */
    if (task->rounds && task->state == WITHDRAWN && !has_own_data(task) && !task->view.rows)
        mn_push_report(task->push, &task->work);
    send_or_hold(task);
    return MN_OK;
}

int mn_task_finish(struct mn_task *task, const struct monsoon_result *result,
                   struct mn_error *err) {
    MN_TRY(check_call(task, has_work(task), "monsoon_finish", "after monsoon_next has given work",
                      err));
    MN_TRY(end_transfer(task, "monsoon_finish", err));
    mn_task_stop_reading(task);
    if (is_ticket(&task->work)) return finish_ticket(task, result, err);
    mn_view_forget_weights(&task->view);
    if (task->state == WORKING && is_load(&task->work))
        mn_tensor_transfer_begin(&task->transfer, MN_TENSORS_LOAD, false);
    enter(task, task->state == WORKING ? FINISHING : SEEKING);
    return MN_OK;
}

int mn_task_pass(struct mn_task *task, struct mn_error *err) {
    MN_TRY(check_call(task, is_before_push(task), "monsoon_pass", "in a ticket, before any push",
                      err));
    MN_TRY(end_transfer(task, "monsoon_pass", err));
    mn_push_pass(task->push);
    send_or_hold(task);
    return MN_OK;
}

/* Waiting for the replies, and for the next work */

/* Until every chunk has answered the work that was finished last. */
static int await_acknowledgement(const struct mn_task *task) {
    return task->state == FINISHING ? MN_ETIMEOUT : MN_OK;
}

/* The scheduler hears of work only once every chunk has it, so what it counts as done is done. */
static void conclude_if_acknowledged(struct mn_task *task) {
    if (!mn_view_is_acknowledged(&task->view)) return;
    if (is_load(&task->work)) {
        if (task->transfer.state != MN_TENSORS_DONE) return;
        mn_tensor_transfer_end(&task->transfer);
    }
    if (!is_ticket(&task->work)) {
        mn_reporter_tell(&task->reporter, (Mn__Fact){MN_MESSAGE(fact), .finished = &task->work,
                                                     .readings = &task->reporter.readings});
    } else if (!mn_push_report(task->push, &task->work) && has_own_data(task)) {
        /* Its batch will not come again, and some chunks may have taken it. The rest get a no-op.
         */
        mn_push_send_noop(task->push, &task->work);
        return;
    }
    enter(task, SEEKING);
}

/* In a recovery the weights lack pushes that others have yet to repeat. */
static enum mn_rows_progress fetch_weights(struct mn_task *task, Mn__Pull wanted) {
    return task->reporter.is_recovering ? MN_ROWS_WAITING : mn_view_fetch(&task->view, wanted);
}

static enum mn_rows_progress fetch_for_lease(struct mn_task *task, const Mn__Work *lease) {
    if (task->rounds && is_ticket(lease)) /* even a no-op is done only through a contribution */
        return mn_rounds_fetch(task->rounds) ? MN_ROWS_DONE : MN_ROWS_WAITING;
    if (is_load(lease) || (lease->is_noop && !is_sync(task))) return MN_ROWS_DONE;
    if (task->rounds && !mn_rounds_are_settled(task->rounds)) return MN_ROWS_WAITING;
    if (task->rounds) mn_rounds_cede_arrays(task->rounds);
    Mn__Pull wanted = {MN_MESSAGE(pull), .is_cut = is_cut(lease)};
    if (wanted.is_cut || is_sync(task)) wanted.iteration = mn_view_iteration(&task->view, lease);
    return fetch_weights(task, wanted);
}

/* Does the leases that the application never sees. Returns whether the first is one that it should
 * see, and its weights are here. If it cannot be shown one, a cut that holds up our own push is
 * done unseen. */
static bool work_through_leases(struct mn_task *task, bool can_show) {
    task->has_paused_noop = false;
    if (!task->view.map || task->state != SEEKING ||
        mn_tensor_transfer_is_under_way(&task->transfer) ||
        !mn_exchange_is_attached(task->view.exchange))
        return false;
    while (first_lease(task)) {
        Mn__Work lease = *first_lease(task);
        if (is_load(&lease) && !can_show) mn_push_forfeit(task->push);
        bool is_shown = lease.kind == MN__WORK__KIND__COPY ? lease.has_save : !lease.is_noop;
        if (mn_push_is_held(task->push) ? is_real_ticket(&lease) : is_shown && !can_show)
            return false;
        enum mn_rows_progress progress = fetch_for_lease(task, &lease);
        if (progress == MN_ROWS_WAITING) return false;
        if (progress == MN_ROWS_DONE && is_shown && can_show) return true;
        if (progress == MN_ROWS_DONE && lease.is_noop) {
            task->has_paused_noop = task->reporter.pause != 0;
            if (task->has_paused_noop) return false;
            task->work = lease;
            mn_push_send_noop(task->push, &task->work);
            enter(task, FINISHING);
            return false;
        }
        /* The pull has made a cut's copies, or else found the weights obsolete. A chunk moves so
         * far on only after every chunk has had this work from someone else. */
        mn_reporter_tell(&task->reporter, (Mn__Fact){MN_MESSAGE(fact), .finished = &lease});
        mn_view_forget_weights(&task->view);
    }
    if (!is_sync(task)) mn_view_forget_weights(&task->view); /* they grow stale while we wait */
    return false;
}

/* For a call that waits on our pushes, and so on the leases that stand before them. */
static void work_unseen(struct mn_task *task) {
    task->wants_ticket = true;
    work_through_leases(task, false);
}

static struct monsoon_totals job_totals(const Mn__Totals *totals) {
    return (struct monsoon_totals){.tickets = totals->tickets,
                                   .samples = totals->samples,
                                   .refused_tickets = totals->refused_tickets,
                                   .seconds = (double)totals->elapsed_ms / 1000,
                                   .mean_staleness = (double)totals->staleness_sum /
                                                     (double)MN_MAX(totals->updates, 1),
                                   .max_staleness = totals->staleness_max};
}

static bool is_early_start_good(const struct mn_task *task, uint64_t ticket) {
    return task->early.operation == mn_exchange_progress(task->view.exchange)->operations &&
           task->early.ticket == ticket && task->early.array_renewals == task->view.array_renewals;
}

/* NULL unless the next work is a ticket whose weights are on their way. The wait for those cannot
 * then hold up a round: if that needs a ticket from us, its lease comes first. */
static const Mn__Work *early_ticket(const struct mn_task *task) {
    const struct mn_view *view = &task->view;
    if (!view->map || view->next_map || has_own_data(task) || task->reporter.is_recovering ||
        !view->has_weights || view->weights.is_cut ||
        mn_exchange_progress(view->exchange)->undelivered == 0)
        return NULL;
    for (size_t i = 0; i < task->reporter.lease_count; i++) {
        const Mn__Work *lease = &task->reporter.leases[i];
        if (task->state == FINISHING && mn_work_equal(lease, &task->work)) continue;
        bool fits = !is_sync(task) || mn_view_iteration(view, lease) == view->weights.iteration;
        return is_real_ticket(lease) && fits ? lease : NULL;
    }
    return NULL;
}

int mn_task_await_early(struct mn_task *task, size_t tensor, uint64_t *ticket,
                        struct mn_error *err) {
    MN_TRY(check_call(task, task->view.layout && !has_work(task), "monsoon_await_early",
                      "between monsoon_finish and monsoon_next", err));
    if (tensor >= task->view.layout->model->n_tensors)
        return mn_fail(err, MN_EINVAL, "there is no tensor %zu", tensor);
    const Mn__Work *lease = early_ticket(task);
    if (!lease || (task->early.operation && !is_early_start_good(task, lease->number)))
        return mn_fail(err, MN_EWITHDRAWN, "there is nothing to begin before monsoon_next");
    if (!mn_exchange_has_tensor(task->view.exchange, tensor)) return MN_ETIMEOUT;
    task->early = (struct early_start){mn_exchange_progress(task->view.exchange)->operations,
                                       lease->number, task->view.array_renewals};
    *ticket = lease->number;
    return MN_OK;
}

static void begin_work(struct mn_task *task, struct monsoon_work *work) {
    task->work = *first_lease(task);
    /* No server may still be writing to the arrays that the application gets. */
    assert(is_load(&task->work) || task->work.is_noop ||
           mn_exchange_progress(task->view.exchange)->undelivered == 0);
    enter(task, WORKING);
    task->is_asking = false;
    mn_push_begin_work(task->push, &task->work);
    if (task->rounds && is_load(&task->work)) mn_rounds_cede_arrays(task->rounds);
    if (task->rounds) mn_rounds_begin_ticket(task->rounds);
    mn_reporter_clear_readings(&task->reporter);
    *work = (struct monsoon_work){.kind = MONSOON_LOAD,
                                  .iteration = mn_view_iteration(&task->view, &task->work),
                                  .were_arrays_renewed =
                                      task->view.array_renewals > task->shown_renewals};
    task->shown_renewals = task->view.array_renewals;
    work->confirms_early_start =
        is_ticket(&task->work) && is_early_start_good(task, task->work.number);
    task->early = (struct early_start){0};
    if (is_ticket(&task->work)) {
        work->kind = MONSOON_TICKET;
        work->ticket = work->upcoming_ticket = task->work.number;
        work->has_upcoming_ticket = mn_task_upcoming(task, &work->upcoming_ticket, 1) > 0;
        if (has_own_data(task)) work->totals = job_totals(&task->reporter.totals);
        work->round_tickets = mn_exchange_progress(task->view.exchange)->round_tickets;
    } else if (is_cut(&task->work)) {
        work->kind = MONSOON_CUT;
        work->is_last_cut = task->work.kind == MN__WORK__KIND__LAST_CUT;
        work->is_save_requested = task->work.has_save;
        work->totals = job_totals(&task->reporter.totals);
        mn_reporter_tell(&task->reporter, (Mn__Fact){MN_MESSAGE(fact), .has_copied_cut = true,
                                                     .copied_cut = task->work.number});
    }
}

int mn_task_next(struct mn_task *task, struct monsoon_work *work, struct mn_error *err) {
    struct mn_reporter *reporter = &task->reporter;
    if (task->state == WITHDRAWN && is_in_cut(task)) MN_TRY(mn_task_finish(task, NULL, err));
    if (!has_work(task) && (reporter->is_job_finished || reporter->report.has_left)) {
        *work = (struct monsoon_work){.kind = MONSOON_END};
        return MN_OK;
    }
    MN_TRY(check_call(task, task->view.layout && !has_work(task), "monsoon_next",
                      "after monsoon_start or monsoon_finish", err));
    MN_TRY(check_call(task, !task->barrier.is_waiting, "monsoon_next",
                      "after monsoon_barrier has succeeded", err));
    if (!reporter->report.is_ready) mn_reporter_hurry(reporter);
    reporter->report.is_ready = task->is_asking = true;

    MN_TRY(await_acknowledgement(task));
    MN_TRY(end_transfer(task, "monsoon_next", err));
    mn_task_stop_reading(task);
    mn_arrays_drop_state(&task->view.arrays);
    if (task->rounds && task->view.map && mn_rounds_hold_up_job(task->rounds)) {
        *work = (struct monsoon_work){.kind = MONSOON_EXCHANGE};
        return MN_OK;
    }
    if (!work_through_leases(task, true)) return MN_ETIMEOUT;
    begin_work(task, work);
    return MN_OK;
}

size_t mn_task_upcoming(struct mn_task *task, uint64_t *tickets, size_t capacity) {
    struct mn_reporter *reporter = &task->reporter;
    uint32_t wanted = (uint32_t)MN_MIN(capacity, MN_MAX_LOOK_AHEAD);
    if (wanted > MN_MAX(reporter->report.look_ahead, 1)) {
        reporter->report.look_ahead = wanted;
        mn_reporter_hurry(reporter);
    }
    size_t count = 0;
    for (size_t i = 0; i < reporter->lease_count && count < capacity; i++) {
        const Mn__Work *lease = &reporter->leases[i];
        bool is_at_hand = task->state != SEEKING && mn_work_equal(lease, &task->work);
        if (is_real_ticket(lease) && !is_at_hand) tickets[count++] = lease->number;
    }
    return count;
}

static bool holds_lease(const struct mn_task *task, const Mn__Work *work) {
    for (size_t i = 0; i < task->reporter.lease_count; i++)
        if (mn_work_equal(&task->reporter.leases[i], work)) return true;
    return false;
}

/* Where the ticket fixes the data, the gradient is good for that ticket alone. With own data in
 * sync mode, its round cannot close without it, and so is the one that is leased next. */
static void send_held(struct mn_task *task) {
    if (!has_own_data(task) && !holds_lease(task, &task->work)) {
        mn_push_drop(task->push);
        return;
    }
    if (!first_lease(task) || mn_push_is_paused(task->push)) return;
    Mn__Work lease = has_own_data(task) ? *first_lease(task) : task->work;
    if (!is_real_ticket(&lease) ||
        (has_own_data(task) && is_sync(task) && fetch_for_lease(task, &lease) == MN_ROWS_WAITING))
        return;
    task->work = lease;
    mn_push_send(task->push, &task->work);
    enter(task, FINISHING);
}

/* No chunk has had any of these tickets from us, so others may fill them with other data. The
 * reporter heeds no lease until this is acknowledged, so late orders cannot bring one back. */
static void give_back_leases(struct mn_task *task) {
    assert(task->state != FINISHING && mn_push_state(task->push) != MN_PUSH_STREAMING);
    mn_reporter_tell(&task->reporter,
                     (Mn__Fact){MN_MESSAGE(fact), .has_gives_back = true, .gives_back = true});
    withdraw(task);
    task->is_asking = task->wants_ticket = task->reporter.is_recalled = false;
}

static void advance_work(struct mn_task *task) {
    mn_push_advance(task->push);
    if (task->state == FINISHING) conclude_if_acknowledged(task);
    if (mn_push_is_held(task->push) && task->reporter.is_job_finished) mn_push_drop(task->push);
    if (task->state == SEEKING && mn_push_is_held(task->push) &&
        !mn_tensor_transfer_is_under_way(&task->transfer))
        send_held(task);
    if (!task->reporter.is_recalled || !first_lease(task)) return;
    /* The ticket at hand can be spared only if the gradient is as good under any other. */
    if (task->state == SEEKING ? !task->is_asking
                               : is_in_ticket(task) && has_own_data(task) && !is_sync(task) &&
                                     mn_push_state(task->push) != MN_PUSH_STREAMING)
        give_back_leases(task);
}

/* Shard maps */

/* A new term cancels the work at hand at once, though the arrays have to wait for the new map. */
static void keep_map(struct mn_task *task, const Mn__ShardMap *map) {
    if (!task->view.layout || task->failure.code || !mn_view_is_later(&task->view, map)) return;
    const Mn__ShardMap *latest = mn_view_latest_map(&task->view);
    if (latest && latest->term != map->term) withdraw(task);
    struct mn_error err;
    if (mn_view_keep_map(&task->view, map, &err) != MN_OK) mn_task_abort(task, err.text);
}

/* The scheduler asks the servers which tickets they have, and leases the rest again. With own data,
 * a new term begins only once no push is under way. */
static void withdraw_work(struct mn_task *task) {
    mn_reporter_withdraw_work(&task->reporter);
    if (mn_push_is_held(task->push) && !has_own_data(task)) mn_push_drop(task->push);
    if (task->state != FINISHING) return;
    if (is_load(&task->work)) mn_tensor_transfer_end(&task->transfer);
    enter(task, SEEKING);
}

/* Only while the application is not using the arrays. */
static void adopt_next_map(struct mn_task *task) {
    struct mn_reporter *reporter = &task->reporter;
    if (!task->view.next_map || task->failure.code) return;
    assert(mn_push_state(task->push) != MN_PUSH_STREAMING);
    struct mn_map_change change;
    struct mn_error err;
    if (mn_view_adopt_next_map(&task->view, reporter->is_recovering, &change, &err) != MN_OK) {
        mn_task_abort(task, err.text);
        return;
    }
    if (change.is_new_term || change.is_rebuilt) mn_tensor_transfer_restart(&task->transfer);
    if (change.is_new_term) withdraw_work(task);
    if (change.is_rebuilt) {
        /* Only a gradient need be repeated. The scheduler leases anything else again. */
        if (task->state == FINISHING && !is_real_ticket(&task->work)) enter(task, SEEKING);
        mn_push_repeat(task->push);
    }
    reporter->report.model = NULL;
    reporter->report.generation = task->view.map->generation;
    mn_reporter_hurry(reporter);
}

/* Pulling and storing all the tensors */

/* What a pull for the application should see. */
static Mn__Pull moment_of_work(const struct mn_task *task) {
    Mn__Pull moment = {MN_MESSAGE(pull), .is_cut = is_in_cut(task), .iteration = MN_LATEST};
    if (moment.is_cut || (is_sync(task) && task->state == WORKING && is_ticket(&task->work)))
        moment.iteration = mn_view_iteration(&task->view, &task->work);
    return moment;
}

static int check_cut(const struct mn_task *task, struct mn_error *err) {
    if (task->state != WITHDRAWN || !is_in_cut(task)) return MN_OK;
    return mn_fail(err, MN_EWITHDRAWN, "this cut has been withdrawn");
}

static int check_reading(const struct mn_task *task, const char *call, struct mn_error *err) {
    bool is_in_place = task->view.map && !(has_work(task) && is_load(&task->work)) &&
                       (!is_in_ticket(task) || is_before_push(task));
    return check_call(task, is_in_place, call,
                      "in a cut, in a ticket before any push, or after the end", err);
}

static void advance_transfer(struct mn_task *task) {
    bool is_exchange_busy = task->state == FINISHING && !is_load(&task->work);
    if (!mn_tensor_transfer_is_under_way(&task->transfer) || is_exchange_busy ||
        (task->state == WITHDRAWN && is_in_cut(task)))
        return;
    if (!mn_tensor_transfer_advance(&task->transfer, &task->view, &task->reporter,
                                    moment_of_work(task)))
        withdraw(task);
}

/* The application has given the arrays up for this, so a new map need not wait. */
static int await_transfer(struct mn_task *task, struct mn_error *err) {
    adopt_next_map(task);
    MN_TRY(check_health(task, err));
    advance_transfer(task);
    int code = check_cut(task, err);
    if (code == MN_OK && task->transfer.state != MN_TENSORS_DONE) return MN_ETIMEOUT;
    mn_tensor_transfer_end(&task->transfer);
    return code;
}

int mn_task_pull(struct mn_task *task, uint64_t *request, struct mn_error *err) {
    MN_TRY(check_reading(task, "monsoon_pull", err));
    MN_TRY(end_transfer(task, "monsoon_pull", err));
    MN_TRY(take_arrays(task, "monsoon_pull", err));
    mn_tensor_transfer_begin(&task->transfer, MN_TENSORS_PULL_WEIGHTS, false);
    task->tensor_request = ++task->latest_request;
    if (request) *request = task->tensor_request;
    return MN_OK;
}

float *mn_task_state(struct mn_task *task, size_t index, struct mn_error *err) {
    if (index < mn_layout_planes(task->view.layout) - 1)
        return mn_arrays_plane(&task->view.arrays, (uint32_t)index + 1, err);
    mn_error_set(err, MN_EINVAL, "the optimizer has no state %zu", index);
    return NULL;
}

int mn_task_pull_state(struct mn_task *task, struct mn_error *err) {
    MN_TRY(check_reading(task, "monsoon_pull_state", err));
    if (task->transfer.kind == MN_TENSORS_PULL_WEIGHTS) MN_TRY(await_transfer(task, err));
    if (task->transfer.kind != MN_TENSORS_PULL_STATE) {
        MN_TRY(await_acknowledgement(task));
        MN_TRY(end_transfer(task, "monsoon_pull_state", err));
        if (mn_layout_planes(task->view.layout) > 1 && !mn_task_state(task, 0, err))
            return MN_ENOMEM;
        mn_tensor_transfer_begin(&task->transfer, MN_TENSORS_PULL_STATE, false);
    }
    return await_transfer(task, err);
}

int mn_task_store(struct mn_task *task, bool overwrites, struct mn_error *err) {
    MN_TRY(check_call(task, is_before_push(task), "monsoon_store", "in a ticket, before any push",
                      err));
    if (task->transfer.kind != MN_TENSORS_STORE) {
        MN_TRY(end_transfer(task, "monsoon_store", err));
        MN_TRY(take_arrays(task, "monsoon_store", err));
        mn_tensor_transfer_begin(&task->transfer, MN_TENSORS_STORE, overwrites);
        mn_reporter_note_change(&task->reporter, task->view.map->era);
        if (overwrites)
            mn_reporter_ask_to_store(&task->reporter);
        else
            mn_view_disown_weights(&task->view);
    }
    return await_transfer(task, err);
}

int mn_task_add(struct mn_task *task, const size_t *tensors, size_t count, struct mn_error *err) {
    bool is_in_place = is_before_push(task) && !is_sync(task) && !task->rounds &&
                       task->view.layout->model->codec == MONSOON_F32;
    MN_TRY(check_call(task, is_in_place, "monsoon_add",
                      "in a ticket before any push, in async mode with no codec or local steps",
                      err));
    if (!mn_push_is_adding(task->push)) {
        MN_TRY(end_transfer(task, "monsoon_add", err));
        task->has_paused_addition = task->reporter.pause && task->view.map->policy->stages_pushes;
        if (task->has_paused_addition) return MN_ETIMEOUT;
        mn_push_begin_addition(task->push);
    }
    adopt_next_map(task);
    MN_TRY(check_health(task, err));
    return mn_push_await_addition(task->push, &task->work, tensors, count, err);
}

/* Rows */

const Mn__Table *mn_task_table(const struct mn_task *task, size_t table, struct mn_error *err) {
    if (task->view.layout && table < task->view.layout->model->n_tables)
        return task->view.layout->model->tables[table];
    mn_error_set(err, MN_EINVAL, "no table %zu has been declared and started", table);
    return NULL;
}

static int check_ids(const struct mn_task *task, struct mn_task_ids ids, const void *values,
                     struct mn_error *err) {
    const Mn__Table *table = mn_task_table(task, ids.table, err);
    if (!table) return MN_EINVAL;
    if (ids.count > 0 && (!ids.ids || !values))
        return mn_fail(err, MN_EINVAL, "the ids or values for %s are NULL", table->name);
    if (ids.count > INT32_MAX)
        return mn_fail(err, MN_EINVAL, "%zu ids of %s are too many for one call", ids.count,
                       table->name);
    return MN_OK;
}

int mn_task_push_rows(struct mn_task *task, struct mn_task_ids ids, const float *gradients,
                      const struct monsoon_step *step, struct mn_error *err) {
    MN_TRY(check_call(task, is_in_ticket(task), "a push of rows", "in a ticket", err));
    MN_TRY(check_ids(task, ids, gradients, err));
    MN_TRY(begin_with_step(task, step, "a push of rows", err));
    return mn_rows_add(task->view.rows, (uint32_t)ids.table, ids.count, ids.ids, gradients, err);
}

/* Between tickets in sync mode, our latest push shows only once its round has closed. */
static Mn__Pull moment_of_rows(const struct mn_task *task) {
    Mn__Pull moment = moment_of_work(task);
    if (!has_work(task) && task->view.pushed_rounds) moment.iteration = task->view.pushed_rounds;
    return moment;
}

int mn_task_pull_tables(struct mn_task *task, const struct monsoon_lookup *lookups, size_t count,
                        bool follows_push, uint64_t *number, struct mn_error *err) {
    if (!task->stop)
        MN_TRY(check_call(task, task->view.map, "monsoon_pull_rows",
                          "after monsoon_next has given work", err));
    for (size_t i = 0; i < count; i++) {
        struct mn_task_ids ids = {lookups[i].table, lookups[i].ids, lookups[i].count};
        MN_TRY(check_ids(task, ids, lookups[i].values, err));
    }
    MN_TRY(check_cut(task, err));
    follows_push |= task->stop || (mn_push_is_held(task->push) && !is_in_cut(task));
    Mn__Pull moment = moment_of_rows(task);
    MN_TRY(mn_row_requests_add(&task->requests, ++task->latest_request, lookups, count,
                               follows_push ? NULL : &moment, err));
    if (number) *number = task->latest_request;
    return MN_OK;
}

int mn_task_pull_rows(struct mn_task *task, struct mn_task_ids ids, bool follows_push,
                      float *values, uint64_t *number, struct mn_error *err) {
    struct monsoon_lookup lookup = {ids.table, ids.ids, ids.count, values};
    return mn_task_pull_tables(task, &lookup, 1, follows_push, number, err);
}

static void advance_requests(struct mn_task *task) {
    if (task->requests.count == 0) return;
    const Mn__Work *first = first_lease(task);
    bool holds_round = task->state != FINISHING && first && is_real_ticket(first);
    Mn__Pull moment = moment_of_rows(task);
    struct mn_error err;
    if (mn_row_requests_advance(&task->requests, mn_push_is_begun(task->push) ? NULL : &moment,
                                holds_round ? mn_view_iteration(&task->view, first) : MN_LATEST,
                                &err) != MN_OK)
        mn_task_give_up(task, &err);
}

int mn_task_wait(struct mn_task *task, uint64_t request, struct mn_error *err) {
    MN_TRY(check_health(task, err));
    if (request > task->latest_request)
        return mn_fail(err, MN_EINVAL, "there has been no request %" PRIu64, request);
    bool is_all = request == MONSOON_EVERYTHING;
    if (task->transfer.kind == MN_TENSORS_PULL_WEIGHTS &&
        (is_all || request == task->tensor_request))
        MN_TRY(await_transfer(task, err));
    advance_requests(task);
    MN_TRY(check_health(task, err));
    int code = mn_row_requests_collect(&task->requests, request, has_work(task), err);
    if (code == MN_EWITHDRAWN) {
        if (is_in_cut(task)) withdraw(task);
        return mn_fail(err, MN_EWITHDRAWN, "this cut has been withdrawn");
    }
    if (code == MN_OK && is_all)
        code = task->state == SEEKING && mn_push_is_held(task->push) ? MN_ETIMEOUT
                                                                     : await_acknowledgement(task);
    if (code == MN_ETIMEOUT) work_unseen(task);
    return code;
}

enum mn_task_stop mn_task_stop(const struct mn_task *task) {
    return task->stop;
}

struct mn_row_requests *mn_task_row_requests(struct mn_task *task) {
    return &task->requests;
}

void mn_task_forget_requests(struct mn_task *task) {
    mn_row_requests_forget(&task->requests);
}

int mn_task_store_rows(struct mn_task *task, struct mn_task_ids ids, const float *values,
                       bool with_state, struct mn_error *err) {
    struct mn_view *view = &task->view;
    bool is_loading = has_work(task) && is_load(&task->work);
    MN_TRY(check_call(task, is_loading || is_before_push(task), "storing rows",
                      "in a load, or in a ticket before any push", err));
    MN_TRY(check_ids(task, ids, values, err));
    if (!task->is_storing_rows) {
        mn_push_forfeit(task->push); /* its rows lie where these must go */
        MN_TRY(mn_rows_set(view->rows, (uint32_t)ids.table, ids.count, ids.ids, values, with_state,
                           err));
        mn_rebuild_note_stored_rows(task->rebuild);
        if (!is_loading) mn_reporter_note_change(&task->reporter, view->map->era);
        mn_rows_store(view->rows, mn_view_latest_map(view)->term);
    }
    task->is_storing_rows = !mn_rows_is_acknowledged(view->rows);
    return task->is_storing_rows ? MN_ETIMEOUT : MN_OK;
}

int mn_task_read_rows(struct mn_task *task, size_t table, bool with_state, struct mn_segment *page,
                      struct mn_error *err) {
    MN_TRY(check_reading(task, "reading a table", err));
    const Mn__Table *declared = mn_task_table(task, table, err);
    if (!declared) return MN_EINVAL;
    MN_TRY(check_cut(task, err));
    MN_TRY(await_acknowledgement(task));
    struct mn_row_scan scan = {.cut = is_in_cut(task) ? task->work.number : MN_LATEST,
                               .table = (uint32_t)table,
                               .with_state = with_state};
    int code = mn_row_requests_read(&task->requests, scan, page);
    if (code != MN_EWITHDRAWN) return code;
    if (is_in_cut(task)) withdraw(task);
    return mn_fail(err, MN_EWITHDRAWN, "the job moved on or rolled back while %s was read",
                   declared->name);
}

void mn_task_stop_reading(struct mn_task *task) {
    mn_row_requests_stop_reading(&task->requests);
}

/* Barriers, and leaving */

/* Waits until our pushes have had their effect, and then gives back all that we hold. In a round
 * of ranks with their own data, we may be the last who can pass the tickets of the absent. */
static int drain(struct mn_task *task, const char *call, struct mn_error *err) {
    struct mn_view *view = &task->view;
    MN_TRY(check_call(task, !has_work(task) || is_before_push(task), call,
                      "between pieces of work, or in a ticket before any push", err));
    MN_TRY(await_acknowledgement(task));
    MN_TRY(end_transfer(task, call, err));
    if (mn_push_is_held(task->push)) {
        work_unseen(task);
        return MN_ETIMEOUT;
    }
    if (task->state == SEEKING && view->pushed_rounds && has_own_data(task) &&
        !task->reporter.is_job_finished) {
        const Mn__Work *first = first_lease(task);
        if (first && first->is_noop && mn_view_iteration(view, first) < view->pushed_rounds) {
            work_through_leases(task, false);
            return MN_ETIMEOUT;
        }
        Mn__Pull next_round = {MN_MESSAGE(pull), .iteration = view->pushed_rounds};
        if (fetch_weights(task, next_round) == MN_ROWS_WAITING) return MN_ETIMEOUT;
    }
    if (has_work(task)) enter(task, SEEKING);
    mn_view_forget_weights(view);
    if (view->map && has_own_data(task)) mn_view_forget_rounds(view);
    give_back_leases(task);
    return MN_OK;
}

int mn_task_gather(struct mn_task *task, const struct monsoon_gathering *gathering,
                   struct mn_error *err) {
    MN_TRY(check_health(task, err));
    if (!task->barrier.is_waiting) {
        MN_TRY(mn_barrier_check(&task->reporter, gathering, mn_task_job(task).workers, err));
        if (!gathering->keeps_ticket && task->view.map && mn_rounds_have_steps(task->rounds))
            MN_TRY(check_settled(task, "monsoon_barrier", err));
        if (!gathering->keeps_ticket) MN_TRY(drain(task, "monsoon_barrier", err));
        mn_barrier_reach(&task->barrier, &task->reporter, gathering, task->config.rank);
    }
    return mn_barrier_await(&task->barrier, &task->reporter);
}

int mn_task_barrier(struct mn_task *task, struct mn_error *err) {
    uint64_t number = task->reporter.report.reached_barriers + 1;
    return mn_task_gather(task, &(struct monsoon_gathering){.number = number}, err);
}

const ProtobufCBinaryData *mn_task_gathered(const struct mn_task *task, uint32_t rank) {
    return mn_barrier_gathered(&task->barrier, rank);
}

int mn_task_leave(struct mn_task *task, struct mn_error *err) {
    struct mn_reporter *reporter = &task->reporter;
    if (reporter->is_known_to_have_left || (reporter->is_job_finished && reporter->is_patient))
        return MN_OK;
    MN_TRY(check_health(task, err));
    if (!reporter->report.has_left) MN_TRY(drain(task, "monsoon_leave", err));
    reporter->report.has_left = true;
    mn_barrier_stop_waiting(&task->barrier);
    return MN_ETIMEOUT;
}

size_t mn_task_unanswered(const struct mn_task *task) {
    if (task->state != FINISHING) return 0;
    const struct mn_exchange_progress *dense = mn_exchange_progress(task->view.exchange);
    return dense->unstaged + dense->unacknowledged +
           (task->view.rows ? mn_rows_unanswered(task->view.rows) : 0);
}

void mn_task_leave_now(struct mn_task *task) {
    task->reporter.report.has_left = true;
    mn_reporter_hurry(&task->reporter);
}

/* Events */

static void hear_scheduler(struct mn_task *task, const Mn__Envelope *message) {
    const char *dismissal = NULL;
    int code = MN_ECLUSTER;
    if (message->body_case == MN__ENVELOPE__BODY_REFUSAL) dismissal = message->refusal->reason;
    if (message->body_case == MN__ENVELOPE__BODY_TASK_ORDERS) {
        const Mn__TaskOrders *orders = message->task_orders;
        if (!mn_reporter_accept(&task->reporter, orders)) return;
        dismissal = orders->dismissal;
        if (orders->do_models_differ) code = MN_EMISMATCH;
        /* A cut must be of its own iteration, which no reader can give. */
        if (orders->is_stopped && task->view.map && !task->failure.code && !is_in_cut(task))
            task->stop = orders->has_job_ended ? MN_STOPPED_WITH_JOB : MN_STOPPED;
        if (orders->map) keep_map(task, orders->map);
        if (task->rounds && !task->failure.code) mn_rounds_take_orders(task->rounds, orders);
        mn_barrier_take_orders(&task->barrier, &task->reporter, orders);
        struct mn_error err;
        if (orders->rebuild && !task->failure.code &&
            mn_rebuild_begin(task->rebuild, orders->rebuild, &err) != MN_OK)
            mn_task_abort(task, err.text);
    }
    task->is_dismissed |= dismissal != NULL;
    if (dismissal && !task->failure.code) mn_error_set(&task->failure, code, "%s", dismissal);
}

/* A rebuild has the servers to itself. */
static struct mn_live_peers live_peers(const struct mn_task *task) {
    if (task->failure.code) return (struct mn_live_peers){0};
    return mn_rebuild_is_under_way(task->rebuild) ? mn_rebuild_peers(task->rebuild)
                                                  : mn_view_peers(&task->view);
}

static void hear_server(struct mn_task *task, const struct mn_event *event) {
    struct mn_live_peers live = live_peers(task);
    struct mn_error err;
    if (mn_peers_receive(live.dense, event, &err) != MN_OK ||
        mn_peers_receive(live.rows, event, &err) != MN_OK ||
        mn_peers_receive(live.rounds, event, &err) != MN_OK)
        mn_task_abort(task, err.text);
}

/* Once a task has reported a pause, no push of its is under way or will begin, so a snapshot has
 * each of them whole or not at all. Pauses are numbered, so a late report confirms no later one. */
static void report_pause(struct mn_task *task) {
    struct mn_reporter *reporter = &task->reporter;
    Mn__Custody *report = &reporter->custody;
    bool is_pushing = mn_push_state(task->push) == MN_PUSH_STREAMING ||
                      (task->state == FINISHING && is_ticket(&task->work)) ||
                      (mn_push_is_adding(task->push) && !mn_view_is_acknowledged(&task->view)) ||
                      (task->view.map && mn_exchange_is_repeating(task->view.exchange));
    task->has_paused_addition &= reporter->pause != 0;
    uint64_t paused = reporter->pause && !is_pushing ? reporter->pause : report->paused;
    bool is_held_up = reporter->pause && (mn_push_is_held(task->push) || task->has_paused_noop ||
                                          task->has_paused_addition);
    is_held_up |= task->view.differences && mn_differences_are_held_up(task->view.differences);
    if (paused != report->paused || (is_held_up && !report->is_held_up))
        mn_reporter_hurry(reporter);
    report->paused = paused;
    report->is_held_up = is_held_up;
    report->has_is_pushing = report->is_pushing = is_pushing;
}

static void report_idleness(struct mn_task *task) {
    bool is_idle = task->state == SEEKING && !first_lease(task) &&
                   (task->is_asking || (task->wants_ticket && mn_push_is_held(task->push)));
    if (is_idle && !task->reporter.report.is_idle) mn_reporter_hurry(&task->reporter);
    task->reporter.report.is_idle = is_idle;
}

void mn_task_step(struct mn_task *task, const struct mn_event *event, struct mn_outbox *outbox) {
    if (event->message && event->from == MN_SCHEDULER)
        hear_scheduler(task, event->message);
    else if (event->message)
        hear_server(task, event);
    if (!has_work(task)) adopt_next_map(task);
    if (task->view.map && !task->failure.code) {
        advance_transfer(task);
        advance_work(task);
        advance_requests(task);
        /* Rows may lack a push that is yet to be settled. But one that streams must be let finish.
         */
        if (task->view.rows)
            mn_rows_hold_pulls(task->view.rows, task->reporter.is_recovering &&
                                                    mn_push_state(task->push) != MN_PUSH_STREAMING);
        if (task->rounds) mn_rounds_advance(task->rounds, event->now_ms);
    }
    if (!task->failure.code) mn_rebuild_advance(task->rebuild);

    struct mn_live_peers live = live_peers(task);
    mn_peers_spare_slow_links(live.dense, task->config.probe, event->now_ms);
    mn_peers_spare_slow_links(live.rows, task->config.probe, event->now_ms);
    mn_peers_flush(live.dense, event->now_ms, outbox);
    mn_peers_flush(live.rows, event->now_ms, outbox);
    mn_peers_flush(live.rounds, event->now_ms, outbox);
    if (!task->failure.code) report_pause(task);
    report_idleness(task);
    mn_task_heartbeat(task, event->now_ms, outbox);
}

void mn_task_heartbeat(struct mn_task *task, int64_t now_ms, struct mn_outbox *outbox) {
    if (!task->is_dismissed) mn_reporter_flush(&task->reporter, now_ms, outbox);
}

int64_t mn_task_deadline_ms(const struct mn_task *task) {
    if (task->is_dismissed) return MN_NEVER;
    struct mn_live_peers live = live_peers(task);
    int64_t dense_ms = mn_peers_deadline_ms(live.dense), rows_ms = mn_peers_deadline_ms(live.rows);
    int64_t rounds_ms = mn_peers_deadline_ms(live.rounds);
    if (live.rounds) rounds_ms = MN_MIN(rounds_ms, mn_rounds_deadline_ms(task->rounds));
    return MN_MIN(MN_MIN(dense_ms, rows_ms), MN_MIN(rounds_ms, task->reporter.next_report_ms));
}

/* The task's life, and what it tells the scheduler */

struct mn_task *mn_task_new(const struct mn_task_config *config) {
    struct mn_task *task = mn_alloc(1, sizeof *task);
    task->config = *config;
    mn_reporter_init(&task->reporter, config->job, config->task, config->session);
    task->rebuild = mn_rebuild_new(&task->view, &task->reporter, config->row_log_bytes);
    task->push = mn_push_new(&task->view, &task->reporter, task->rebuild);
    return task;
}

void mn_task_free(struct mn_task *task) {
    if (!task) return;
    mn_barrier_release(&task->barrier);
    mn_row_requests_forget(&task->requests);
    mn_push_free(task->push);
    mn_rounds_free(task->rounds);
    mn_rebuild_free(task->rebuild);
    mn_view_release(&task->view);
    mn_reporter_release(&task->reporter);
    free(task);
}

int mn_task_start(struct mn_task *task, const Mn__Model *model, struct mn_error *err) {
    const struct mn_task_config *config = &task->config;
    MN_TRY(check_health(task, err));
    if (task->view.layout) return mn_fail(err, MN_EINVAL, "the session has been started already");
    Mn__Sender sender = {MN_MESSAGE(sender), .job = config->job, .task = config->task,
                         .rank = config->rank};
    Mn__Model declared = *model;
    if (task->rounds) {
        declared.has_has_rounds = declared.has_rounds = true;
        declared.method = MONSOON_MOMENTUM_SGD;
    }
    MN_TRY(mn_view_start(&task->view, &declared, sender, config->pid, err));
    task->requests.rows = task->view.rows;
    task->reporter.report.model = task->view.layout->model;
    mn_reporter_hurry(&task->reporter);
    return MN_OK;
}

void mn_task_note(struct mn_task *task, const char *line) {
    mn_reporter_tell(&task->reporter, (Mn__Fact){MN_MESSAGE(fact), .note = (char *)line});
}

void mn_task_abort(struct mn_task *task, const char *reason) {
    if (task->failure.code != MN_OK) return;
    mn_error_set(&task->failure, MN_ECLUSTER, "%s", reason);
    mn_reporter_tell(&task->reporter, (Mn__Fact){MN_MESSAGE(fact), .failure = task->failure.text});
}

void mn_task_give_up(struct mn_task *task, const struct mn_error *failure) {
    if (task->failure.code == MN_OK) task->failure = *failure;
    task->is_dismissed = true;
}

int mn_task_save(struct mn_task *task, struct mn_error *err) {
    MN_TRY(check_call(task, task->view.layout, "monsoon_save", "after monsoon_start", err));
    mn_reporter_tell(&task->reporter, (Mn__Fact){MN_MESSAGE(fact), .has_asks_for_save = true,
                                                 .asks_for_save = true});
    return MN_OK;
}

int mn_task_checkpoint(struct mn_task *task, struct mn_error *err) {
    MN_TRY(check_call(task, task->view.layout, "monsoon_checkpoint", "after monsoon_start", err));
    task->reporter.report.asked_checkpoints++;
    mn_reporter_hurry(&task->reporter);
    return MN_OK;
}

void mn_task_progress(struct mn_task *task, uint64_t steps) {
    mn_reporter_progress(&task->reporter, steps);
}

void mn_task_time(struct mn_task *task, const Mn__StepTimes *times) {
    if (is_in_ticket(task)) mn_push_set_times(task->push, times);
}

int mn_task_score(struct mn_task *task, const char *name, float value, struct mn_error *err) {
    MN_TRY(check_call(task, is_in_cut(task), "monsoon_score", "in a cut", err));
    return mn_reporter_score(&task->reporter, name, value, err);
}

int mn_task_saved(struct mn_task *task, const char *path, struct mn_error *err) {
    MN_TRY(check_call(task, is_in_cut(task), "monsoon_saved", "in a cut", err));
    mn_reporter_saved(&task->reporter, path);
    return MN_OK;
}

int mn_task_log(struct mn_task *task, const char *const *names, const float *values, size_t count,
                struct mn_error *err) {
    MN_TRY(
        check_call(task, task->view.map, "monsoon_log", "after monsoon_next has given work", err));
    return mn_reporter_log(&task->reporter, names, values, count, err);
}

void mn_task_follow_chart(struct mn_task *task) {
    mn_reporter_follow_chart(&task->reporter);
}

Mn__ChartNews *mn_task_take_chart_news(struct mn_task *task) {
    Mn__ChartNews *news = task->reporter.chart_news;
    task->reporter.chart_news = NULL;
    return news;
}

/* What the shell asks */

struct mn_arrays *mn_task_arrays(struct mn_task *task) {
    return task->view.layout ? &task->view.arrays : NULL;
}

struct mn_task_inspection mn_task_inspect(const struct mn_task *task) {
    return (struct mn_task_inspection){&task->config, &task->reporter.report, task->view.map,
                                       task->view.next_map};
}

uint64_t mn_task_completions(const struct mn_task *task) {
    return task->reporter.latest_fact + mn_rounds_tickets(task->rounds) +
           (task->transfer.state == MN_TENSORS_DONE);
}

bool mn_task_is_backed_up(const struct mn_task *task) {
    return !task->failure.code &&
           (mn_rebuild_is_under_way(task->rebuild) || mn_view_is_backed_up(&task->view));
}

bool mn_task_has_reported(const struct mn_task *task) {
    const struct mn_reporter *reporter = &task->reporter;
    if (task->is_dismissed || (reporter->is_job_finished && reporter->is_patient)) return true;
    return reporter->report.n_facts == 0 &&
           (task->failure.code || (task->state != FINISHING &&
                                   reporter->is_known_to_have_left == reporter->report.has_left));
}

const char *mn_task_final_loss(const struct mn_task *task) {
    bool is_reading = task->transfer.kind != MN_TENSORS_NONE || task->requests.count > 0 ||
                      task->requests.scan_pull;
    return task->reporter.is_model_lost && is_reading ? task->reporter.hindrance : NULL;
}

void mn_task_note_round_trip(struct mn_task *task, uint32_t round_trip_ms) {
    mn_rounds_note_round_trip(task->rounds, round_trip_ms);
}

int64_t mn_task_silence_ms(const struct mn_task *task) {
    uint64_t beats = task->reporter.is_patient ? 0 : task->reporter.unanswered_beats;
    return (int64_t)(beats - (beats > 0)) * MN_HEARTBEAT_MS;
}

bool mn_task_awaits_servers(const struct mn_task *task) {
    const Mn__Work *work = task->state == SEEKING ? first_lease(task) : &task->work;
    return (work && is_ticket(work)) || (task->rounds && !task->barrier.is_waiting);
}

void mn_task_explain_wait(const struct mn_task *task, struct mn_error *err) {
    const struct mn_reporter *reporter = &task->reporter;
    const char *server = mn_view_awaited_server(&task->view);
    if (reporter->unanswered_beats > 2)
        mn_error_set(err, MN_ETIMEOUT, "waiting for the scheduler, which does not answer");
    else if (reporter->hindrance)
        mn_error_set(err, MN_ETIMEOUT, "the job is held up: %s", reporter->hindrance);
    else if (reporter->report.has_left && !reporter->is_known_to_have_left)
        mn_error_set(err, MN_ETIMEOUT, "waiting for a checkpoint of this task's last steps");
    else if (mn_push_is_held(task->push) && mn_push_is_paused(task->push))
        mn_error_set(err, MN_ETIMEOUT, "waiting for the servers to take a checkpoint");
    else if (task->barrier.is_waiting)
        mn_error_set(err, MN_ETIMEOUT, "waiting for other tasks at barrier %" PRIu64,
                     reporter->report.reached_barriers);
    else if (server)
        mn_error_set(err, MN_ETIMEOUT, "waiting for the server at %s%s", server,
                     is_sync(task) ? ", which may be waiting for other tasks" : "");
    else
        mn_error_set(err, MN_ETIMEOUT, "waiting for %s from the scheduler",
                     task->view.map ? "work" : "the shard map");
}

/* A program may save, and then wait until there is a checkpoint. The one that was taken before its
 * first push is not what it waits for. */
static bool shows_checkpoint(const struct mn_task *task) {
    return task->reporter.has_checkpoint &&
           (task->reporter.checkpoint.iteration > task->view.layout->model->first_iteration ||
            !task->reporter.custody.has_pushed);
}

struct monsoon_job mn_task_job(const struct mn_task *task) {
    const struct mn_task_config *config = &task->config;
    if (!task->view.map)
        return (struct monsoon_job){
            .rank = config->rank, .workers = config->workers, .is_sync = config->is_sync};
    const Mn__Policy *policy = task->view.map->policy;
    return (struct monsoon_job){.rank = config->rank,
                                .workers = policy->workers,
                                .is_sync = policy->is_sync,
                                .servers = (uint32_t)task->view.map->n_servers,
                                .local_servers = mn_exchange_local_servers(task->view.exchange),
                                .staleness_bound = policy->staleness_bound,
                                .momentum_per_worker = policy->slot_momentum,
                                .warm_up_iterations = policy->warm_up_updates,
                                .spike_limit = policy->spike_limit,
                                .has_checkpoint = shows_checkpoint(task),
                                .checkpoint_iteration = task->reporter.checkpoint.iteration,
                                .iteration = task->reporter.iteration,
                                .starting_workers = task->reporter.starting_workers,
                                .main_rank = task->reporter.report.main_rank,
                                .missing_workers = task->reporter.missing_workers,
                                .stored_steps = task->reporter.store_orders.stored_steps,
                                .is_store_wanted = task->reporter.store_orders.is_wanted,
                                .awaits_checkpoint = task->reporter.answered_checkpoints <
                                                     task->reporter.report.asked_checkpoints,
                                .array_renewals = (uint16_t)task->view.array_renewals,
                                .era = (uint32_t)task->view.map->era};
}
