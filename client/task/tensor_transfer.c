#include "client/task/tensor_transfer.h"

#include <assert.h>

void mn_tensor_transfer_begin(struct mn_tensor_transfer *transfer,
                              enum mn_tensor_transfer_kind kind, bool overwrites) {
    *transfer = (struct mn_tensor_transfer){.kind = kind, .overwrites = overwrites};
}

void mn_tensor_transfer_end(struct mn_tensor_transfer *transfer) {
    mn_tensor_transfer_begin(transfer, MN_TENSORS_NONE, false);
}

void mn_tensor_transfer_restart(struct mn_tensor_transfer *transfer) {
    if (transfer->state != MN_TENSORS_DONE) transfer->state = MN_TENSORS_PENDING;
}

/* Chooses the next state and plane, now that the exchange has nothing left to do. */
static void choose_next(struct mn_tensor_transfer *transfer, struct mn_view *view, bool is_cut) {
    bool has_next_plane = transfer->plane + 1 < mn_layout_planes(view->layout);
    bool is_storing = transfer->state == MN_TENSORS_STORING;
    if (transfer->state == MN_TENSORS_PENDING) {
        transfer->plane = transfer->kind == MN_TENSORS_PULL_STATE;
        transfer->state =
            mn_tensor_transfer_is_store(transfer) ? MN_TENSORS_STORING : MN_TENSORS_PULLING;
        if (transfer->plane == mn_layout_planes(view->layout)) transfer->state = MN_TENSORS_DONE;
    } else if (mn_exchange_progress(view->exchange)->is_obsolete) {
        /* Unless it is a cut, others have done our ticket and gone on. Any weights will do then. */
        if (is_cut || transfer->takes_latest) transfer->state = MN_TENSORS_DONE;
        transfer->takes_latest = true;
    } else if (has_next_plane && (is_storing ? view->arrays.state != NULL
                                             : transfer->kind == MN_TENSORS_PULL_STATE)) {
        transfer->plane++;
    } else if (is_storing && transfer->kind == MN_TENSORS_STORE) {
        transfer->plane = 0;
        transfer->state = MN_TENSORS_PULLING;
    } else {
        transfer->state = MN_TENSORS_DONE;
    }
}

static void move_plane(const struct mn_tensor_transfer *transfer, struct mn_view *view,
                       Mn__Pull moment) {
    assert(transfer->plane == 0 || view->arrays.state);
    float *values = mn_arrays_plane(&view->arrays, transfer->plane, NULL);
    mn_view_forget_weights(view);
    moment.plane = transfer->plane;
    if (transfer->takes_latest) moment.iteration = MN_LATEST;
    if (transfer->state == MN_TENSORS_STORING)
        mn_exchange_store(view->exchange, transfer->plane, values, transfer->overwrites);
    else
        mn_exchange_pull(view->exchange, &moment, values);
}

/* In a recovery, others have pushes to repeat that a pull would miss or a store undo. A store waits
 * for the scheduler's permission, so that no checkpoint has parts of two. */
bool mn_tensor_transfer_advance(struct mn_tensor_transfer *transfer, struct mn_view *view,
                                struct mn_reporter *reporter, Mn__Pull moment) {
    const struct mn_exchange_progress *progress = mn_exchange_progress(view->exchange);
    bool is_store = mn_tensor_transfer_is_store(transfer), has_cut_gone = false;
    if (reporter->is_recovering ||
        (is_store && transfer->state == MN_TENSORS_PENDING && !mn_reporter_may_store(reporter)))
        return true;
    while (mn_tensor_transfer_is_under_way(transfer)) {
        bool is_begun = transfer->state != MN_TENSORS_PENDING;
        bool was_storing = transfer->state == MN_TENSORS_STORING;
        if (is_begun && progress->unacknowledged + progress->undelivered > 0) return true;
        has_cut_gone = is_begun && moment.is_cut && progress->is_obsolete;
        choose_next(transfer, view, moment.is_cut);
        if (was_storing && transfer->state == MN_TENSORS_PULLING)
            mn_reporter_note_change(reporter, view->map->era);
        if (transfer->state != MN_TENSORS_DONE) move_plane(transfer, view, moment);
    }
    if (is_store) mn_reporter_note_stored(reporter);
    return !has_cut_gone;
}
