/* A ticket's gradient: gathering its tensors and rows, and sending each chunk once it is whole. */
#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "client/task/step.h"
#include "client/task/task_parts.h"
#include "lib/base/memory.h"

/* Readies the counts that say when each chunk's part of the gradient is complete. */
static int begin_push(struct mn_task *task, const char *call, struct mn_error *err) {
    struct mn_task_push *push = &task->push;
    const struct mn_layout *layout = task->layout;
    if (push->is_begun) return MN_OK;
    MN_TRY(mn_task_check_call(task, !task->adding_in_term, call, "after monsoon_add has succeeded",
                              err));
    MN_TRY(mn_task_end_errand(task, call, err));
    mn_message_free(push->step);
    *push = (struct mn_task_push){.is_begun = true,
                                  .pulls = true,
                                  .marks = push->marks,
                                  .missing_pieces = push->missing_pieces,
                                  .has_times = push->has_times,
                                  .times = push->times};
    for (size_t i = 0; i < layout->model->n_tensors; i++) {
        push->marks[i] = layout->model->tensors[i]->rule == MONSOON_FROZEN ? MN_PUSHED : MN_AWAITED;
        push->awaited += push->marks[i] == MN_AWAITED;
    }
    for (uint32_t chunk = 0; chunk < layout->dense_chunk_count; chunk++) {
        push->missing_pieces[chunk] = 0;
        struct mn_piece piece;
        for (uint32_t i = 0; mn_layout_piece(layout, chunk, i, &piece); i++)
            push->missing_pieces[chunk] += push->marks[piece.tensor_index] == MN_AWAITED;
    }
    return MN_OK;
}

/* A step that is refused leaves the ticket as it was. */
static int begin_with_step(struct mn_task *task, const struct monsoon_step *step, const char *call,
                           struct mn_error *err) {
    if (task->push.is_begun && task->push.step) return MN_OK;
    Mn__Step *message;
    MN_TRY(mn_step_convert(step, task->layout->model, &message, err));
    int code = begin_push(task, call, err);
    if (code == MN_OK)
        task->push.step = message;
    else
        mn_message_free(message);
    return code;
}

static void list_skipped(struct mn_task *task) {
    struct mn_task_push *push = &task->push;
    push->step->n_skipped = 0;
    for (uint32_t i = 0; i < task->layout->model->n_tensors; i++)
        if (push->marks[i] == MN_SKIPPED) MN_APPEND(push->step->skipped, push->step->n_skipped, i);
    push->has_new_skips = false;
}

static bool clips_here(const struct mn_task *task) {
    return task->push.step->clip_norm > 0 && !mn_task_is_sync(task);
}

static void clip(struct mn_task *task) {
    const struct mn_layout *layout = task->layout;
    Mn__Step *step = task->push.step;
    for (size_t i = 0; i < step->n_skipped; i++)
        memset(task->arrays.gradients + layout->offsets[step->skipped[i]], 0,
               layout->model->tensors[step->skipped[i]]->count * sizeof(float));
    /* A norm that is not finite is left for the servers, which can name the tensor. */
    double norm = mn_arrays_gradient_norm(&task->arrays);
    if (isfinite(norm) && norm > step->clip_norm)
        step->gradient_scale *= (float)(step->clip_norm / norm);
    step->clip_norm = 0;
}

static void open_exchange(struct mn_task *task, const Mn__Step *step, bool pulls) {
    bool is_sync = mn_task_is_sync(task);
    uint64_t round = mn_task_iteration(task, &task->work);
    /* Another ticket of the round needs the weights that we have. */
    for (size_t i = 0; is_sync && i < task->reporter.lease_count; i++) {
        const Mn__Work *lease = &task->reporter.leases[i];
        if (!mn_work_equal(lease, &task->work) && mn_task_iteration(task, lease) == round)
            pulls = false;
    }
    if (pulls) task->weights = (Mn__Pull){MN_MESSAGE(pull), .iteration = is_sync ? round + 1 : 0};
    if (pulls || !is_sync) task->has_weights = pulls;
    if (is_sync) task->pushed_rounds = MN_MAX(task->pushed_rounds, round + 1);
    task->push.age = is_sync ? round : task->reporter.orders_sequence;
    mn_task_note_change(task);
    mn_exchange_push(task->exchange, task->work.number, step, pulls ? &task->weights : NULL);
}

/* Opens the push if it can be, and sends the chunks that are complete. */
static void try_to_open(struct mn_task *task) {
    struct mn_task_push *push = &task->push;
    if (push->is_open || !push->step || task->is_withdrawn || mn_task_is_paused(task)) return;
    if (push->awaited > 0 && (!push->has_tensors || clips_here(task))) return;
    if (push->has_new_skips) list_skipped(task);
    if (clips_here(task)) clip(task);
    push->is_open = true;
    task->custody.report.has_pushed = true;
    open_exchange(task, push->step, push->pulls);
    for (uint32_t chunk = 0; chunk < task->layout->dense_chunk_count; chunk++)
        if (push->missing_pieces[chunk] == 0) mn_exchange_release(task->exchange, chunk);
}

static void mark(struct mn_task *task, size_t tensor, bool is_skipped) {
    struct mn_task_push *push = &task->push;
    const struct mn_layout *layout = task->layout;
    push->marks[tensor] = is_skipped ? MN_SKIPPED : MN_PUSHED;
    push->has_new_skips |= is_skipped;
    push->awaited--;
    size_t first = layout->offsets[tensor],
           last = first + layout->model->tensors[tensor]->count - 1;
    for (size_t chunk = first / layout->chunk_values; chunk <= last / layout->chunk_values;
         chunk++) {
        if (--push->missing_pieces[chunk] > 0 || !push->is_open || task->is_withdrawn) continue;
        if (push->has_new_skips) {
            list_skipped(task);
            mn_exchange_restep(task->exchange, push->step);
        }
        mn_exchange_release(task->exchange, (uint32_t)chunk);
    }
    try_to_open(task);
}

static int check_tensor(const struct mn_task *task, size_t tensor, const char *call,
                        struct mn_error *err) {
    MN_TRY(mn_task_check_call(task, mn_task_is_in_ticket(task), call, "in a ticket", err));
    const Mn__Model *model = task->layout->model;
    if (tensor >= model->n_tensors)
        return mn_fail(err, MN_EINVAL, "there is no tensor %zu: the model has %zu", tensor,
                       model->n_tensors);
    if (task->push.is_begun && task->push.marks[tensor] != MN_AWAITED &&
        model->tensors[tensor]->rule != MONSOON_FROZEN)
        return mn_fail(err, MN_EINVAL, "%s was pushed twice in one ticket",
                       model->tensors[tensor]->name);
    return MN_OK;
}

int mn_task_push(struct mn_task *task, size_t tensor, enum mn_push_kind kind,
                 const struct monsoon_step *step, struct mn_error *err) {
    struct mn_task_push *push = &task->push;
    MN_TRY(check_tensor(task, tensor, "a push", err));
    if (task->layout->model->tensors[tensor]->rule == MONSOON_FROZEN) return MN_OK;
    if (kind == MN_PUSH_ENCODED && step && step->clip_norm > 0 && !mn_task_is_sync(task))
        return mn_fail(err, MN_EINVAL, "in async mode an encoded gradient must be clipped already");
    MN_TRY(begin_with_step(task, step, "a push", err));
    bool pulls = kind != MN_PUSH_ALONE;
    if (push->has_tensors && push->pulls != pulls)
        return mn_fail(err, MN_EINVAL, "a ticket cannot mix monsoon_push with monsoon_push_pull");
    push->has_tensors = true;
    push->pulls = pulls;
    if (kind != MN_PUSH_ENCODED) mn_arrays_encode(&task->arrays, tensor, !mn_task_is_sync(task));
    mark(task, tensor, false);
    return MN_OK;
}

int mn_task_skip(struct mn_task *task, size_t tensor, struct mn_error *err) {
    MN_TRY(check_tensor(task, tensor, "monsoon_skip", err));
    if (task->layout->model->tensors[tensor]->rule == MONSOON_FROZEN) return MN_OK;
    MN_TRY(begin_push(task, "monsoon_skip", err));
    mark(task, tensor, true);
    return MN_OK;
}

static int send_addition(struct mn_task *task, const size_t *tensors, size_t count,
                         struct mn_error *err) {
    Mn__Step step = {MN_MESSAGE(step), .has_addition = true,
                     .addition = task->config.task << 32 | task->additions};
    size_t found = 0;
    for (uint32_t i = 0; i < task->layout->model->n_tensors; i++) {
        if (found < count && tensors[found] == i)
            found++;
        else
            MN_APPEND(step.skipped, step.n_skipped, i);
    }
    if (found == count) mn_exchange_push(task->exchange, task->work.number, &step, NULL);
    free(step.skipped);
    if (found < count)
        return mn_fail(err, MN_EINVAL, "the tensors to add to must exist, and be in rising order");
    for (uint32_t chunk = 0; chunk < task->layout->dense_chunk_count; chunk++)
        mn_exchange_release(task->exchange, chunk);
    task->adding_in_term = task->map->term;
    return MN_OK;
}

int mn_task_add(struct mn_task *task, const size_t *tensors, size_t count, struct mn_error *err) {
    bool is_in_place = mn_task_is_in_ticket(task) && !task->push.is_begun &&
                       !mn_task_is_sync(task) && task->layout->model->codec == MONSOON_F32;
    MN_TRY(mn_task_check_call(task, is_in_place, "monsoon_add",
                              "in a ticket before any push, in async mode with no codec", err));
    if (!task->adding_in_term) {
        MN_TRY(mn_task_end_errand(task, "monsoon_add", err));
        task->additions++;
        mn_task_note_change(task);
    }
    mn_task_adopt_next_map(task);
    MN_TRY(mn_task_check_health(task, err));
    /* A new term has abandoned the exchange. Chunks that took the addition know its number. */
    if (task->adding_in_term != task->map->term) MN_TRY(send_addition(task, tensors, count, err));
    if (mn_exchange_state(task->exchange)->unacknowledged > 0) return MN_ETIMEOUT;
    task->adding_in_term = 0;
    return MN_OK;
}

int mn_task_push_rows(struct mn_task *task, struct mn_task_ids ids, const float *gradients,
                      const struct monsoon_step *step, struct mn_error *err) {
    const char *call = "a push of rows";
    MN_TRY(mn_task_check_call(task, mn_task_is_in_ticket(task), call, "in a ticket", err));
    MN_TRY(mn_task_check_ids(task, ids, gradients, err));
    MN_TRY(begin_with_step(task, step, call, err));
    return mn_rows_add(task->rows, (uint32_t)ids.table, ids.count, ids.ids, gradients, err);
}

int mn_task_close_push(struct mn_task *task, struct mn_error *err) {
    const Mn__Model *model = task->layout->model;
    for (size_t i = 0; i < model->n_tensors; i++)
        if (task->push.is_begun ? task->push.marks[i] == MN_AWAITED
                                : model->tensors[i]->rule != MONSOON_FROZEN)
            return mn_fail(err, MN_EINVAL, "%s was not pushed", model->tensors[i]->name);
    MN_TRY(begin_push(task, "monsoon_finish", err));
    /* With no step, all was frozen or skipped. */
    if (!task->push.step)
        task->push.step =
            mn_message_copy(&(Mn__Step){MN_MESSAGE(step), .has_is_void = true, .is_void = true,
                                        .has_is_counted = true, .is_counted = true});
    return MN_OK;
}

void mn_task_send_void(struct mn_task *task) {
    task->work.is_void = true;
    Mn__Step step = {MN_MESSAGE(step), .has_is_void = true, .is_void = true};
    open_exchange(task, &step, mn_task_is_sync(task));
    for (uint32_t chunk = 0; chunk < task->layout->dense_chunk_count; chunk++)
        mn_exchange_release(task->exchange, chunk);
    mn_task_send_rows(task, &step);
    task->phase = MN_FINISHING;
}

void mn_task_send_push(struct mn_task *task) {
    struct mn_task_push *push = &task->push;
    if (push->is_pass) {
        mn_task_send_void(task);
    } else {
        try_to_open(task);
        assert(push->is_open);
        mn_task_send_rows(task, push->step);
        task->custody.can_repeat = true;
        task->custody.sent_ticket = task->work.number;
    }
    push->is_begun = push->is_open = push->is_unsent = push->is_pass = false;
    task->phase = MN_FINISHING;
}

void mn_task_drop_push(struct mn_task *task) {
    if (task->rows) mn_rows_discard(task->rows);
    task->push.is_begun = task->push.is_open = task->push.is_unsent = task->push.is_pass = false;
    task->wants_ticket = false;
}
