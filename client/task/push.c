#include "client/task/push.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/planted.h"
#include "lib/model/plan.h"

struct mn_task_push {
    struct mn_view *view;
    struct mn_reporter *reporter;
    struct mn_rebuild *rebuild;
    struct mn_rounds *rounds; /* NULL without local steps */

    enum mn_push_state state;
    Mn__Step *step; /* NULL until some tensor or rows bring one */
    enum { NO_TENSOR_YET, PULLS, DOES_NOT_PULL } pull;
    enum { AWAITED, PUSHED, SKIPPED } * marks; /* for each tensor */
    size_t awaited;
    uint32_t *missing_pieces; /* for each dense chunk */
    bool has_new_skips;
    uint64_t age;    /* see rebuild.h */
    uint64_t ticket; /* under which it was sent */

    struct monsoon_result result;
    bool has_times;
    Mn__StepTimes times;

    uint64_t named; /* pushes and additions */
    bool owes_rows; /* the exchange's push has begun, and its rows have not */

    uint64_t adding_in_term; /* while the latest addition is under way; otherwise 0 */
};

/* The one place where the state changes. Any state may be left for EMPTY. */
static void enter(struct mn_task_push *push, enum mn_push_state state) {
    static const unsigned sources[] = {
        [MN_PUSH_EMPTY] = ~0u,
        [MN_PUSH_COLLECTING] = 1 << MN_PUSH_EMPTY,
        [MN_PUSH_STREAMING] = 1 << MN_PUSH_COLLECTING | 1 << MN_PUSH_HELD,
        [MN_PUSH_HELD] = 1 << MN_PUSH_COLLECTING,
        [MN_PUSH_HELD_PASS] = 1 << MN_PUSH_EMPTY,
        [MN_PUSH_SENT] = 1 << MN_PUSH_STREAMING,
    };
    assert(sources[state] >> push->state & 1);
    assert((state != MN_PUSH_HELD && state != MN_PUSH_SENT) || (push->step && !push->awaited));
    push->state = state;
}

struct mn_task_push *mn_push_new(struct mn_view *view, struct mn_reporter *reporter,
                                 struct mn_rebuild *rebuild) {
    return mn_copy_bytes(
        &(struct mn_task_push){.view = view, .reporter = reporter, .rebuild = rebuild},
        sizeof(struct mn_task_push));
}

void mn_push_leave_tensors_to(struct mn_task_push *push, struct mn_rounds *rounds) {
    push->rounds = rounds;
}

static bool is_for_pushing(const struct mn_task_push *push, size_t tensor) {
    return !push->rounds && push->view->layout->model->tensors[tensor]->rule != MONSOON_FROZEN;
}

/* The dense chunks that a ticket goes to. */
static uint32_t chunk_count(const struct mn_task_push *push) {
    return push->rounds ? 0 : push->view->layout->dense_chunk_count;
}

void mn_push_free(struct mn_task_push *push) {
    if (!push) return;
    mn_message_free(push->step);
    free(push->marks);
    free(push->missing_pieces);
    free(push);
}

enum mn_push_state mn_push_state(const struct mn_task_push *push) {
    return push->state;
}

bool mn_push_is_begun(const struct mn_task_push *push) {
    return push->state == MN_PUSH_COLLECTING || push->state == MN_PUSH_STREAMING ||
           push->state == MN_PUSH_HELD;
}

bool mn_push_is_held(const struct mn_task_push *push) {
    return push->state == MN_PUSH_HELD || push->state == MN_PUSH_HELD_PASS;
}

bool mn_push_has_step(const struct mn_task_push *push) {
    return mn_push_is_begun(push) && push->step;
}

bool mn_push_is_paused(const struct mn_task_push *push) {
    if (push->rounds && !push->view->rows) return false;
    return push->reporter->pause || mn_rebuild_is_log_full(push->rebuild);
}

/* Collecting */

void mn_push_begin_work(struct mn_task_push *push, const Mn__Work *work) {
    if (push->state == MN_PUSH_SENT) enter(push, MN_PUSH_EMPTY);
    if (work->kind != MN__WORK__KIND__TICKET) return;
    assert(push->state == MN_PUSH_EMPTY);
    push->has_times = false;
}

/* Readies the counts that say when each chunk's part of the gradient is complete. */
void mn_push_begin(struct mn_task_push *push) {
    const struct mn_layout *layout = push->view->layout;
    if (!push->marks) {
        push->marks = mn_alloc(layout->model->n_tensors, sizeof *push->marks);
        push->missing_pieces = mn_alloc(layout->dense_chunk_count, sizeof *push->missing_pieces);
    }
    mn_message_free(push->step);
    push->step = NULL;
    push->pull = NO_TENSOR_YET;
    push->has_new_skips = false;
    push->awaited = 0;
    for (size_t i = 0; i < layout->model->n_tensors; i++) {
        push->marks[i] = is_for_pushing(push, i) ? AWAITED : PUSHED;
        push->awaited += push->marks[i] == AWAITED;
    }
    for (uint32_t chunk = 0; chunk < chunk_count(push); chunk++) {
        push->missing_pieces[chunk] = 0;
        struct mn_piece piece;
        for (uint32_t i = 0; mn_layout_piece(layout, chunk, i, &piece); i++)
            push->missing_pieces[chunk] += push->marks[piece.tensor_index] == AWAITED;
    }
    enter(push, MN_PUSH_COLLECTING);
}

void mn_push_take_step(struct mn_task_push *push, Mn__Step *step) {
    assert(push->state == MN_PUSH_COLLECTING && !push->step);
    push->step = step;
}

bool mn_push_awaits(const struct mn_task_push *push, size_t tensor) {
    return mn_push_is_begun(push) ? push->marks[tensor] == AWAITED : is_for_pushing(push, tensor);
}

int mn_push_choose_pull(struct mn_task_push *push, bool pulls, struct mn_error *err) {
    if (push->pull == (pulls ? DOES_NOT_PULL : PULLS))
        return mn_fail(err, MN_EINVAL, "a ticket cannot mix monsoon_push with monsoon_push_pull");
    push->pull = pulls ? PULLS : DOES_NOT_PULL;
    return MN_OK;
}

static void list_skipped(struct mn_task_push *push) {
    push->step->n_skipped = 0;
    for (uint32_t i = 0; i < push->view->layout->model->n_tensors; i++)
        if (push->marks[i] == SKIPPED) MN_APPEND(push->step->skipped, push->step->n_skipped, i);
    push->has_new_skips = false;
}

static void clip(Mn__Step *step, const struct mn_arrays *arrays) {
    const struct mn_layout *layout = arrays->layout;
    for (size_t i = 0; i < step->n_skipped; i++)
        memset(arrays->gradients + layout->offsets[step->skipped[i]], 0,
               layout->model->tensors[step->skipped[i]]->count * sizeof(float));
    /* A norm that is not finite is left for the servers, which can name the tensor. */
    double norm = mn_arrays_gradient_norm(arrays);
    if (isfinite(norm) && norm > step->clip_norm)
        step->gradient_scale *= (float)(step->clip_norm / norm);
    step->clip_norm = 0;
}

static uint64_t name_of_latest(const struct mn_task_push *push) {
    return push->view->config.sender.task << 32 ^ push->named;
}

/* An async no-op changes no value. A sync one may close a round, which must happen everywhere. */
static void name_if_staged(struct mn_task_push *push, Mn__Step *step) {
    const Mn__Policy *policy = push->view->map->policy;
    if (!policy->stages_pushes || (step->is_noop && !policy->is_sync)) return;
    push->named += !step->has_addition;
    step->has_whole = true;
    step->whole = name_of_latest(push);
}

static void begin_exchange(struct mn_task_push *push, const Mn__Work *ticket, Mn__Step *step,
                           bool pulls) {
    struct mn_view *view = push->view;
    bool is_sync = mn_view_is_sync(view);
    uint64_t round = mn_view_iteration(view, ticket);
    /* Another ticket of the round needs the weights that we have. */
    for (size_t i = 0; is_sync && i < push->reporter->lease_count; i++) {
        const Mn__Work *lease = &push->reporter->leases[i];
        if (!mn_work_equal(lease, ticket) && mn_view_iteration(view, lease) == round) pulls = false;
    }
    push->age = is_sync ? round : push->reporter->orders_sequence;
    if (!push->rounds || view->rows) mn_reporter_note_change(push->reporter, view->map->era);
    name_if_staged(push, step);
    push->owes_rows = view->rows != NULL;
    if (!push->rounds) mn_view_push(view, ticket, step, pulls);
}

/* It can once it has a step, and knows whether it pulls. Clipping here needs the whole gradient. */
static void stream_if_ready(struct mn_task_push *push, const Mn__Work *ticket) {
    struct mn_view *view = push->view;
    if (push->state == MN_PUSH_STREAMING || !push->step || mn_push_is_paused(push)) return;
    bool clips_here = push->step->clip_norm > 0 && !mn_view_is_sync(view);
    if (push->awaited > 0 && (push->pull == NO_TENSOR_YET || clips_here)) return;
    if (push->has_new_skips) list_skipped(push);
    if (clips_here) clip(push->step, &view->arrays);
    enter(push, MN_PUSH_STREAMING);
    push->reporter->custody.has_pushed = true;
    begin_exchange(push, ticket, push->step, push->pull != DOES_NOT_PULL);
    for (uint32_t chunk = 0; chunk < chunk_count(push); chunk++)
        if (push->missing_pieces[chunk] == 0) mn_exchange_queue(view->exchange, chunk);
}

void mn_push_add_tensor(struct mn_task_push *push, const Mn__Work *ticket, size_t tensor,
                        bool is_skipped) {
    const struct mn_layout *layout = push->view->layout;
    assert(mn_push_is_begun(push) && push->marks[tensor] == AWAITED);
    push->marks[tensor] = is_skipped ? SKIPPED : PUSHED;
    push->has_new_skips |= is_skipped;
    push->awaited--;
    size_t first = layout->offsets[tensor],
           last = first + layout->model->tensors[tensor]->count - 1;
    for (size_t chunk = first / layout->chunk_values; chunk <= last / layout->chunk_values;
         chunk++) {
        assert(push->missing_pieces[chunk] > 0);
        if (--push->missing_pieces[chunk] > 0 || push->state != MN_PUSH_STREAMING || !ticket)
            continue;
        if (push->has_new_skips) {
            list_skipped(push);
            mn_exchange_replace_step(push->view->exchange, push->step);
        }
        mn_exchange_queue(push->view->exchange, (uint32_t)chunk);
    }
    if (ticket) stream_if_ready(push, ticket);
}

void mn_push_set_times(struct mn_task_push *push, const Mn__StepTimes *times) {
    push->times = *times;
    push->has_times = true;
}

void mn_push_close(struct mn_task_push *push, const struct monsoon_result *result) {
    push->result = result ? *result : (struct monsoon_result){.loss = NAN};
    /* With no step, all was frozen or skipped. */
    if (!push->step)
        push->step =
            mn_message_copy(&(Mn__Step){MN_MESSAGE(step), .has_is_noop = true, .is_noop = true,
                                        .has_is_counted = true, .is_counted = true});
}

void mn_push_pass(struct mn_task_push *push) {
    enter(push, MN_PUSH_HELD_PASS);
}

/* Sending */

static void send_rows(struct mn_task_push *push, uint64_t ticket, const Mn__Step *step) {
    struct mn_view *view = push->view;
    if (!view->rows) return;
    if (view->map->is_rebuildable) mn_rebuild_log_rows(push->rebuild, ticket, push->age, step);
    mn_rows_push(view->rows, view->map->term, ticket, step);
    if (step->has_whole) mn_rows_stage(view->rows);
    push->owes_rows = false;
}

/* What a chunk has acknowledged outlasts any change of map within the era, since its followers have
 * it too. In a new era both parts go directly instead. If any chunk found the push too stale, none
 * gets it. */
void mn_push_advance(struct mn_task_push *push) {
    struct mn_view *view = push->view;
    const struct mn_exchange_progress *dense = mn_exchange_progress(view->exchange);
    bool has_dense = mn_exchange_is_staging(view->exchange);
    bool has_rows = view->rows && mn_rows_is_staging(view->rows);
    bool awaits_dense = has_dense && dense->unstaged > 0;
    if (MN_PLANTED(commit_of_rows_first) && has_rows && !mn_rows_unanswered(view->rows)) {
        mn_rows_end_staging(view->rows, true);
        return;
    }
    if (push->owes_rows || awaits_dense || (has_rows && mn_rows_unanswered(view->rows) > 0) ||
        mn_rebuild_is_under_way(push->rebuild))
        return;
    bool commits = !has_dense || !dense->was_too_stale;
    if (has_dense) mn_exchange_end_staging(view->exchange, commits);
    if (has_rows) mn_rows_end_staging(view->rows, commits);
    if (has_rows && !commits) mn_rebuild_unlog_rows(push->rebuild, push->ticket);
}

void mn_push_send_noop(struct mn_task_push *push, Mn__Work *ticket) {
    assert(push->state != MN_PUSH_STREAMING);
    ticket->is_noop = true;
    Mn__Step step = {MN_MESSAGE(step), .has_is_noop = true, .is_noop = true};
    begin_exchange(push, ticket, &step, mn_view_is_sync(push->view));
    if (!push->rounds) mn_exchange_queue_all(push->view->exchange);
    send_rows(push, ticket->number, &step);
}

void mn_push_send(struct mn_task_push *push, Mn__Work *ticket) {
    if (push->state == MN_PUSH_HELD_PASS) {
        mn_push_send_noop(push, ticket);
        enter(push, MN_PUSH_EMPTY);
        return;
    }
    stream_if_ready(push, ticket);
    send_rows(push, ticket->number, push->step);
    push->ticket = ticket->number;
    enter(push, MN_PUSH_SENT);
}

void mn_push_hold(struct mn_task_push *push) {
    if (push->state != MN_PUSH_HELD_PASS) enter(push, MN_PUSH_HELD);
}

void mn_push_drop(struct mn_task_push *push) {
    if (push->view->rows) mn_rows_discard(push->view->rows);
    enter(push, MN_PUSH_EMPTY);
}

/* The application counts on that step, so the scheduler is told that this task has changed a model
 * that was lost: that of era 0. */
void mn_push_forfeit(struct mn_task_push *push) {
    if (!mn_push_is_held(push)) return;
    mn_push_drop(push);
    mn_reporter_note_change(push->reporter, 0);
    push->reporter->custody.first_era = 0;
    mn_reporter_hurry(push->reporter);
}

/* The chunks whose restored weights include the push have its ticket, and ignore it. */
void mn_push_repeat(struct mn_task_push *push) {
    if (push->state == MN_PUSH_SENT && !push->rounds)
        mn_exchange_repeat_push(push->view->exchange, push->ticket, push->step);
}

/* How many tickets a quick task may hold. With own data they only number its pushes, so holding
 * many delays no data. All tasks' together must stay well within the span that chunks keep track
 * of. */
static uint32_t quick_look_ahead(const struct mn_view *view) {
    if (!view->layout->model->has_own_data) return 0;
    return MN_MIN(MN_MAX_LOOK_AHEAD, MN_TICKET_SPAN / 8 / view->map->policy->workers);
}

/* If the report is lost with this task, the ticket is leased again, and every chunk ignores it. */
bool mn_push_report(struct mn_task_push *push, Mn__Work *ticket) {
    const struct mn_exchange_progress *progress = mn_exchange_progress(push->view->exchange);
    assert(mn_view_is_acknowledged(push->view));
    bool was_taken = !progress->was_too_stale;
    Mn__Totals totals = push->rounds ? (Mn__Totals){MN_MESSAGE(totals)} : progress->totals;
    totals.refused_tickets = !was_taken;
    Mn__Readings readings = {MN_MESSAGE(readings), .times = push->has_times ? &push->times : NULL};
    /* A refused ticket keeps its lease, and comes round again with the weights just pulled. */
    Mn__Fact fact = {MN_MESSAGE(fact), .totals = &totals, .finished = was_taken ? ticket : NULL};
    if (was_taken && !ticket->is_noop) {
        totals.tickets = 1;
        totals.samples = push->result.samples;
        fact.has_loss = !isnan(push->result.loss);
        fact.loss = push->result.loss;
        fact.readings = &readings;
        readings.has_rate = !push->step->is_noop;
        readings.rate = push->step->rate == 0 && push->step->n_groups
                            ? (float)push->step->groups[0]->rate
                            : push->step->rate;
    }
    /* Chunks count every ticket of a round, and a rebuild compares their count with this one. */
    if (push->rounds && push->view->layout->model->has_own_data) totals.tickets = 1;
    if (push->rounds)
        mn_rounds_take_ticket(push->rounds, &fact);
    else if (mn_view_is_sync(push->view))
        mn_reporter_tell(push->reporter, fact);
    else
        mn_reporter_tell_ticket(push->reporter, fact, quick_look_ahead(push->view));
    if (!was_taken && push->state == MN_PUSH_SENT) enter(push, MN_PUSH_EMPTY);
    return was_taken;
}

/* Additions */

void mn_push_begin_addition(struct mn_task_push *push) {
    push->named++;
    push->owes_rows = false;
    mn_reporter_note_change(push->reporter, push->view->map->era);
}

static int send_addition(struct mn_task_push *push, uint64_t ticket, const size_t *tensors,
                         size_t count, struct mn_error *err) {
    struct mn_view *view = push->view;
    Mn__Step step = {MN_MESSAGE(step), .has_addition = true, .addition = name_of_latest(push)};
    name_if_staged(push, &step);
    size_t found = 0;
    for (uint32_t i = 0; i < view->layout->model->n_tensors; i++) {
        if (found < count && tensors[found] == i)
            found++;
        else
            MN_APPEND(step.skipped, step.n_skipped, i);
    }
    if (found == count) mn_exchange_push(view->exchange, ticket, &step, NULL);
    free(step.skipped);
    if (found < count)
        return mn_fail(err, MN_EINVAL, "the tensors to add to must exist, and be in rising order");
    mn_exchange_queue_all(view->exchange);
    push->adding_in_term = view->map->term;
    return MN_OK;
}

/* A new term abandons the exchange, so it goes again. Chunks that took it know its number. */
int mn_push_await_addition(struct mn_task_push *push, const Mn__Work *ticket, const size_t *tensors,
                           size_t count, struct mn_error *err) {
    if (push->adding_in_term != push->view->map->term)
        MN_TRY(send_addition(push, ticket->number, tensors, count, err));
    if (mn_exchange_progress(push->view->exchange)->unacknowledged > 0) return MN_ETIMEOUT;
    push->adding_in_term = 0;
    return MN_OK;
}

bool mn_push_is_adding(const struct mn_task_push *push) {
    return push->adding_in_term != 0;
}
