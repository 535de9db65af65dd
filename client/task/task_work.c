/* A task's leases: beginning them, concluding them, and giving them back. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "client/task/task_parts.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/model/plan.h"

enum { MAX_SCORES = 32 };

void mn_task_clear_readings(struct mn_task *task) {
    Mn__Readings *readings = &task->readings;
    for (size_t i = 0; i < readings->n_scores; i++) mn_message_free(readings->scores[i]);
    free(readings->scores);
    free(readings->saved_model);
    mn__readings__init(readings);
}

static bool is_real_ticket(const Mn__Work *lease) {
    return lease->kind == MN__WORK__KIND__TICKET && !lease->is_void;
}

/* Only where tickets are mere numbers, and all tasks' together stay well within the span. */
static uint32_t quick_look_ahead(const struct mn_task *task) {
    if (!task->layout->model->has_own_data) return 0;
    return MN_MIN(MN_MAX_LOOK_AHEAD, MN_TICKET_SPAN / 8 / task->map->policy->workers);
}

static void conclude_ticket(struct mn_task *task, const struct mn_exchange_state *state) {
    struct mn_task_push *push = &task->push;
    Mn__Totals totals = state->totals;
    Mn__Readings readings = {MN_MESSAGE(readings), .times = push->has_times ? &push->times : NULL};
    Mn__Fact fact = {MN_MESSAGE(fact), .totals = &totals};
    /* A refused ticket keeps its lease, and comes round again with the weights just pulled. */
    totals.refused_tickets = state->was_too_stale;
    if (!state->was_too_stale) fact.finished = &task->work;
    if (!state->was_too_stale && !task->work.is_void) {
        totals.tickets = 1;
        totals.samples = push->result.samples;
        fact.has_loss = push->has_result && !isnan(push->result.loss);
        fact.loss = push->result.loss;
        fact.readings = &readings;
        readings.has_rate = !push->step->is_void;
        if (readings.has_rate)
            readings.rate = push->step->rate == 0 && push->step->n_groups
                                ? (float)push->step->groups[0]->rate
                                : push->step->rate;
    }
    if (mn_task_is_sync(task))
        mn_reporter_tell(&task->reporter, fact);
    else
        mn_reporter_tell_ticket(&task->reporter, fact, quick_look_ahead(task));
    task->phase = MN_SEEKING;
    /* Its batch will not come again, and some chunks may have taken it. */
    if (state->was_too_stale) task->custody.can_repeat = false;
    if (state->was_too_stale && task->layout->model->has_own_data) mn_task_send_void(task);
}

static void conclude_if_acknowledged(struct mn_task *task) {
    const struct mn_exchange_state *state = mn_exchange_state(task->exchange);
    if (state->unacknowledged > 0 || (task->rows && !mn_rows_is_acknowledged(task->rows))) return;
    if (task->work.kind == MN__WORK__KIND__TICKET) {
        conclude_ticket(task, state);
        return;
    }
    if (task->work.kind == MN__WORK__KIND__LOAD) {
        if (!task->errand.is_done) return;
        task->errand = (struct mn_task_errand){0};
    }
    mn_reporter_tell(&task->reporter, (Mn__Fact){MN_MESSAGE(fact), .finished = &task->work,
                                                 .readings = &task->readings});
    task->phase = MN_SEEKING;
}

static void give_back(struct mn_task *task) {
    mn_reporter_tell(&task->reporter,
                     (Mn__Fact){MN_MESSAGE(fact), .has_gives_back = true, .gives_back = true});
    task->is_withdrawn = true;
    task->is_asking = task->wants_ticket = task->reporter.is_recalled = false;
}

static bool has_errand(const struct mn_task *task) {
    return task->errand.kind != MN_NO_ERRAND && !task->errand.is_done;
}

static enum mn_rows_progress fetch_for_lease(struct mn_task *task, const Mn__Work *lease);

static bool holds_lease(const struct mn_task *task, const Mn__Work *work) {
    for (size_t i = 0; i < task->reporter.lease_count; i++)
        if (mn_work_equal(&task->reporter.leases[i], work)) return true;
    return false;
}

/* Where the ticket fixes the data, the gradient is good for that ticket alone. With own data in
 * sync mode, its round cannot close without it, and so is the one that is leased next. */
static void send_unsent(struct mn_task *task) {
    const struct mn_reporter *reporter = &task->reporter;
    bool has_own_data = task->layout->model->has_own_data;
    if (!has_own_data && !holds_lease(task, &task->work)) mn_task_drop_push(task);
    if (!task->push.is_unsent || reporter->lease_count == 0 || mn_task_is_paused(task)) return;
    Mn__Work lease = has_own_data ? reporter->leases[0] : task->work;
    if (!is_real_ticket(&lease) ||
        (has_own_data && mn_task_is_sync(task) && fetch_for_lease(task, &lease) == MN_ROWS_WAITING))
        return;
    task->work = lease;
    task->is_withdrawn = task->wants_ticket = false;
    mn_task_send_push(task);
}

void mn_task_advance_work(struct mn_task *task) {
    const struct mn_reporter *reporter = &task->reporter;
    if (task->phase == MN_FINISHING) conclude_if_acknowledged(task);
    if (task->push.is_unsent && reporter->is_job_finished) mn_task_drop_push(task);
    if (task->phase == MN_SEEKING && task->push.is_unsent && !has_errand(task)) send_unsent(task);
    if (reporter->lease_count == 0) return;
    bool can_spare =
        task->phase == MN_SEEKING
            ? !task->is_asking
            : mn_task_is_in_ticket(task) && mn_task_takes_any_ticket(task) && !task->push.is_open;
    if (reporter->is_recalled && can_spare) give_back(task);
}

/* Starts the pull, unless that is under way. */
static enum mn_rows_progress fetch_weights(struct mn_task *task, Mn__Pull wanted) {
    if (task->reporter.is_recovering) return MN_ROWS_WAITING;
    if (!task->has_weights || task->weights.is_cut != wanted.is_cut ||
        task->weights.iteration != wanted.iteration) {
        mn_exchange_pull(task->exchange, &wanted, task->arrays.window->weights);
        task->weights = wanted;
        task->has_weights = true;
    }
    enum mn_rows_progress rows = task->rows ? mn_rows_reach(task->rows, &wanted) : MN_ROWS_DONE;
    const struct mn_exchange_state *state = mn_exchange_state(task->exchange);
    if (state->undelivered > 0) return MN_ROWS_WAITING;
    return rows == MN_ROWS_DONE && state->is_obsolete ? MN_ROWS_OBSOLETE : rows;
}

static enum mn_rows_progress fetch_for_lease(struct mn_task *task, const Mn__Work *lease) {
    if (lease->kind == MN__WORK__KIND__LOAD || (lease->is_void && !mn_task_is_sync(task)))
        return MN_ROWS_DONE;
    Mn__Pull wanted = {MN_MESSAGE(pull), .is_cut = mn_work_is_cut(lease)};
    if (wanted.is_cut || mn_task_is_sync(task)) wanted.iteration = mn_task_iteration(task, lease);
    return fetch_weights(task, wanted);
}

/* Does the leases that the application never sees. Returns whether the first is one that it should
 * see, and its weights are here. If it cannot be shown one, a cut that holds up our own push is
 * done unseen. */
static bool serve(struct mn_task *task, bool can_show) {
    struct mn_reporter *reporter = &task->reporter;
    task->custody.is_waiting = false;
    if (!task->map || task->phase != MN_SEEKING || has_errand(task) ||
        !mn_exchange_is_attached(task->exchange))
        return false;
    while (reporter->lease_count > 0) {
        Mn__Work lease = reporter->leases[0];
        if (lease.kind == MN__WORK__KIND__LOAD && !can_show) mn_task_forfeit_push(task);
        bool is_shown = lease.kind == MN__WORK__KIND__COPY ? lease.has_save : !lease.is_void;
        if (task->push.is_unsent && is_real_ticket(&lease)) return false;
        if (is_shown && !can_show && !task->push.is_unsent) return false;
        enum mn_rows_progress progress = fetch_for_lease(task, &lease);
        if (progress == MN_ROWS_WAITING) return false;
        /* A chunk moves so far on only after every chunk has had this work from someone else. */
        if (progress == MN_ROWS_DONE && is_shown && can_show) return true;
        if (progress == MN_ROWS_DONE && lease.is_void) {
            task->custody.is_waiting = reporter->pause != 0;
            if (task->custody.is_waiting) return false;
            task->work = lease;
            mn_task_send_void(task);
            return false;
        }
        mn_reporter_tell(reporter, (Mn__Fact){MN_MESSAGE(fact), .finished = &lease});
        task->has_weights = false;
    }
    if (!mn_task_is_sync(task)) task->has_weights = false; /* they grow stale while we wait */
    return false;
}

void mn_task_serve(struct mn_task *task) {
    task->wants_ticket = task->push.is_unsent;
    serve(task, false);
}

static struct monsoon_totals job_totals(const struct mn_task *task) {
    const Mn__Totals *totals = &task->reporter.totals;
    return (struct monsoon_totals){totals->tickets,
                                   totals->samples,
                                   totals->refused_tickets,
                                   (double)totals->elapsed_ms / 1000,
                                   (double)totals->staleness_sum /
                                       (double)MN_MAX(totals->updates, 1),
                                   totals->staleness_max};
}

static void begin_work(struct mn_task *task, struct monsoon_work *work) {
    const struct mn_reporter *reporter = &task->reporter;
    task->work = reporter->leases[0];
    task->phase = MN_WORKING;
    task->is_withdrawn = task->is_asking = task->custody.can_repeat = false;
    mn_task_clear_readings(task);
    *work = (struct monsoon_work){.kind = MONSOON_LOAD,
                                  .iteration = mn_task_iteration(task, &task->work),
                                  .were_arrays_renewed = task->were_arrays_renewed};
    task->were_arrays_renewed = false;
    if (task->work.kind == MN__WORK__KIND__TICKET) {
        work->kind = MONSOON_TICKET;
        work->ticket = work->upcoming_ticket = task->work.number;
        work->has_upcoming_ticket = mn_task_upcoming(task, &work->upcoming_ticket, 1) > 0;
        if (task->layout->model->has_own_data) work->totals = job_totals(task);
        work->round_tickets = mn_exchange_state(task->exchange)->round_tickets;
        task->push.has_times = false;
    } else if (mn_work_is_cut(&task->work)) {
        work->kind = MONSOON_CUT;
        work->is_last_cut = task->work.kind == MN__WORK__KIND__LAST_CUT;
        work->is_save_requested = task->work.has_save;
        work->totals = job_totals(task);
        mn_reporter_tell(&task->reporter, (Mn__Fact){MN_MESSAGE(fact), .has_copied_cut = true,
                                                     .copied_cut = task->work.number});
    }
}

int mn_task_next(struct mn_task *task, struct monsoon_work *work, struct mn_error *err) {
    struct mn_reporter *reporter = &task->reporter;
    if (mn_task_is_in_cut(task) && task->is_withdrawn) MN_TRY(mn_task_finish(task, NULL, err));
    if (task->phase != MN_WORKING && (reporter->is_job_finished || reporter->report.has_left)) {
        *work = (struct monsoon_work){.kind = MONSOON_END};
        return MN_OK;
    }
    MN_TRY(mn_task_check_call(task, task->layout && task->phase != MN_WORKING, "monsoon_next",
                              "after monsoon_start or monsoon_finish", err));
    MN_TRY(mn_task_check_call(task, !task->is_at_barrier, "monsoon_next",
                              "after monsoon_barrier has succeeded", err));
    if (!reporter->report.is_ready) mn_reporter_hurry(reporter);
    reporter->report.is_ready = task->is_asking = true;
    if (task->phase == MN_FINISHING) return MN_ETIMEOUT;
    MN_TRY(mn_task_end_errand(task, "monsoon_next", err));
    mn_task_stop_reading(task);
    mn_arrays_drop_state(&task->arrays);
    if (!serve(task, true)) return MN_ETIMEOUT;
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
        bool is_at_hand = task->phase != MN_SEEKING && mn_work_equal(lease, &task->work);
        if (is_real_ticket(lease) && !is_at_hand) tickets[count++] = lease->number;
    }
    return count;
}

/* For a push that is complete, or a pass. */
static void send_or_keep(struct mn_task *task) {
    if (!task->is_withdrawn && (task->push.is_open || !mn_task_is_paused(task))) {
        mn_task_send_push(task);
        return;
    }
    task->phase = MN_SEEKING;
    if (!task->is_withdrawn || (task->layout->model->has_own_data && !task->push.is_open))
        task->push.is_unsent = task->wants_ticket = true;
    else
        mn_task_drop_push(task);
}

static int finish_ticket(struct mn_task *task, const struct monsoon_result *result,
                         struct mn_error *err) {
    MN_TRY(mn_task_close_push(task, err));
    task->push.has_result = result != NULL;
    task->push.result = result ? *result : (struct monsoon_result){0};
    send_or_keep(task);
    return MN_OK;
}

int mn_task_finish(struct mn_task *task, const struct monsoon_result *result,
                   struct mn_error *err) {
    MN_TRY(mn_task_check_call(task, task->phase == MN_WORKING, "monsoon_finish",
                              "after monsoon_next has given work", err));
    MN_TRY(mn_task_end_errand(task, "monsoon_finish", err));
    mn_task_stop_reading(task);
    if (task->work.kind == MN__WORK__KIND__TICKET) return finish_ticket(task, result, err);
    task->has_weights = false;
    task->phase = task->is_withdrawn ? MN_SEEKING : MN_FINISHING;
    if (task->work.kind == MN__WORK__KIND__LOAD && !task->is_withdrawn)
        task->errand = (struct mn_task_errand){.kind = MN_STORE};
    return MN_OK;
}

int mn_task_pass(struct mn_task *task, struct mn_error *err) {
    MN_TRY(mn_task_check_call(task, mn_task_is_in_ticket(task) && !task->push.is_begun,
                              "monsoon_pass", "in a ticket, before any push", err));
    MN_TRY(mn_task_end_errand(task, "monsoon_pass", err));
    task->push.is_pass = true;
    send_or_keep(task);
    return MN_OK;
}

/* Waits until our pushes have had their effect, and then gives back all that we hold. In a round
 * of ranks with their own data, we may be the last who can pass the tickets of the absent. */
static int step_aside(struct mn_task *task, const char *call, struct mn_error *err) {
    bool is_free =
        task->phase != MN_WORKING || (mn_task_is_in_ticket(task) && !task->push.is_begun);
    MN_TRY(mn_task_check_call(task, is_free, call,
                              "between pieces of work, or in a ticket before any push", err));
    if (task->phase == MN_FINISHING) return MN_ETIMEOUT;
    MN_TRY(mn_task_end_errand(task, call, err));
    struct mn_reporter *reporter = &task->reporter;
    if (task->push.is_unsent) {
        mn_task_serve(task);
        return MN_ETIMEOUT;
    }
    if (task->phase == MN_SEEKING && task->pushed_rounds && task->layout->model->has_own_data &&
        !reporter->is_job_finished) {
        const Mn__Work *first = reporter->lease_count ? &reporter->leases[0] : NULL;
        if (first && first->is_void && mn_task_iteration(task, first) < task->pushed_rounds) {
            serve(task, false);
            return MN_ETIMEOUT;
        }
        Mn__Pull next_round = {MN_MESSAGE(pull), .iteration = task->pushed_rounds};
        if (fetch_weights(task, next_round) == MN_ROWS_WAITING) return MN_ETIMEOUT;
    }
    task->phase = MN_SEEKING;
    task->has_weights = false;
    if (task->map && task->layout->model->has_own_data) task->pushed_rounds = 0;
    give_back(task);
    return MN_OK;
}

void mn_task_keep_offers(struct mn_task *task, Mn__Offer *const *offers, size_t count) {
    while (task->gathered_count) mn_message_free(task->gathered[--task->gathered_count]);
    free(task->gathered);
    task->gathered = NULL;
    for (size_t i = 0; i < count; i++)
        MN_APPEND(task->gathered, task->gathered_count, mn_message_copy(offers[i]));
}

static int reach_barrier(struct mn_task *task, const struct monsoon_gathering *gathering,
                         struct mn_error *err) {
    Mn__TaskReport *report = &task->reporter.report;
    uint32_t most = MONSOON_GATHER_BYTES / mn_task_job(task).workers;
    if (gathering->number <= report->reached_barriers)
        return mn_fail(err, MN_EINVAL, "a barrier's number must be above that of the last");
    if (gathering->size > (gathering->data ? most : 0))
        return mn_fail(err, MN_EINVAL, "the data to gather is NULL, or over %" PRIu32 " bytes",
                       most);
    if (!gathering->keeps_ticket) MN_TRY(step_aside(task, "monsoon_barrier", err));
    task->is_at_barrier = true;
    report->reached_barriers = gathering->number;
    mn_task_keep_offers(task, NULL, 0);
    if (gathering->data && report->passed_barriers < gathering->number)
        report->offer = mn_message_copy(
            &(Mn__Offer){MN_MESSAGE(offer), .barrier = gathering->number, .rank = task->config.rank,
                         .data = {gathering->size, (uint8_t *)gathering->data}});
    mn_reporter_hurry(&task->reporter);
    return MN_OK;
}

int mn_task_gather(struct mn_task *task, const struct monsoon_gathering *gathering,
                   struct mn_error *err) {
    const Mn__TaskReport *report = &task->reporter.report;
    MN_TRY(mn_task_check_health(task, err));
    if (!task->is_at_barrier) MN_TRY(reach_barrier(task, gathering, err));
    if (report->passed_barriers < report->reached_barriers) return MN_ETIMEOUT;
    task->is_at_barrier = false;
    return MN_OK;
}

int mn_task_barrier(struct mn_task *task, struct mn_error *err) {
    uint64_t number = task->reporter.report.reached_barriers + 1;
    return mn_task_gather(task, &(struct monsoon_gathering){.number = number}, err);
}

const ProtobufCBinaryData *mn_task_gathered(const struct mn_task *task, uint32_t rank) {
    for (size_t i = 0; i < task->gathered_count; i++)
        if (task->gathered[i]->rank == rank) return &task->gathered[i]->data;
    return NULL;
}

int mn_task_leave(struct mn_task *task, struct mn_error *err) {
    struct mn_reporter *reporter = &task->reporter;
    if (reporter->is_known_to_have_left || (reporter->is_job_finished && reporter->is_patient))
        return MN_OK;
    MN_TRY(mn_task_check_health(task, err));
    if (!reporter->report.has_left) MN_TRY(step_aside(task, "monsoon_leave", err));
    reporter->report.has_left = true;
    task->is_at_barrier = false;
    return MN_ETIMEOUT;
}

void mn_task_walk_out(struct mn_task *task) {
    task->reporter.report.has_left = true;
    mn_reporter_hurry(&task->reporter);
}

int mn_task_save(struct mn_task *task, struct mn_error *err) {
    MN_TRY(mn_task_check_call(task, task->layout, "monsoon_save", "after monsoon_start", err));
    mn_reporter_tell(&task->reporter, (Mn__Fact){MN_MESSAGE(fact), .has_asks_for_save = true,
                                                 .asks_for_save = true});
    return MN_OK;
}

void mn_task_time(struct mn_task *task, const Mn__StepTimes *times) {
    if (!mn_task_is_in_ticket(task)) return;
    task->push.times = *times;
    task->push.has_times = true;
}

int mn_task_score(struct mn_task *task, const char *name, float value, struct mn_error *err) {
    MN_TRY(mn_task_check_call(task, mn_task_is_in_cut(task), "monsoon_score", "in a cut", err));
    if (!name) return mn_fail(err, MN_EINVAL, "a score needs a name");
    Mn__Score score = {MN_MESSAGE(score), .name = mn_format("%.100s", name), .value = value};
    if (task->readings.n_scores < MAX_SCORES)
        MN_APPEND(task->readings.scores, task->readings.n_scores, mn_message_copy(&score));
    free(score.name);
    return MN_OK;
}

int mn_task_log(struct mn_task *task, const char *const *names, const float *values, size_t count,
                struct mn_error *err) {
    MN_TRY(mn_task_check_call(task, task->map, "monsoon_log", "after monsoon_next has given work",
                              err));
    if (count > MAX_SCORES)
        return mn_fail(err, MN_EINVAL, "at most %d figures can be logged at once", MAX_SCORES);
    Mn__Score scores[MAX_SCORES], *list[MAX_SCORES];
    for (size_t i = 0; i < count; i++) {
        if (!names || !values || !names[i] || strlen(names[i]) > 100)
            return mn_fail(err, MN_EINVAL,
                           "a figure needs a value, and a name of 100 bytes at most");
        scores[i] = (Mn__Score){MN_MESSAGE(score), .name = (char *)names[i], .value = values[i]};
        list[i] = &scores[i];
    }
    Mn__Readings readings = {MN_MESSAGE(readings), .n_scores = count, .scores = list};
    mn_reporter_tell(&task->reporter, (Mn__Fact){MN_MESSAGE(fact), .readings = &readings});
    return MN_OK;
}

int mn_task_saved(struct mn_task *task, const char *path, struct mn_error *err) {
    MN_TRY(mn_task_check_call(task, mn_task_is_in_cut(task), "monsoon_saved", "in a cut", err));
    free(task->readings.saved_model);
    task->readings.saved_model = path ? mn_format("%.4096s", path) : NULL;
    return MN_OK;
}
