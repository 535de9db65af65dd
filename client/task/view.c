#include "client/task/view.h"

#include <assert.h>

#include "lib/base/memory.h"
#include "lib/model/held_weights.h"

int mn_view_start(struct mn_view *view, const Mn__Model *model, Mn__Sender sender, uint32_t pid,
                  struct mn_error *err) {
    MN_TRY(mn_layout_new(model, &view->layout, err));
    if (mn_arrays_init(&view->arrays, view->layout, err) != MN_OK) {
        mn_view_release(view);
        return err->code;
    }
    view->config = (struct mn_exchange_config){
        .sender = sender, .layout = view->layout, .region = view->arrays.region, .pid = pid};
    view->exchange = mn_exchange_new(&view->config);
    if (model->n_tables) view->rows = mn_rows_new(&view->config);
    if (model->has_rounds)
        view->differences =
            mn_differences_new(&view->config, view->arrays.gradients, view->arrays.residuals);
    return MN_OK;
}

void mn_view_release(struct mn_view *view) {
    mn_exchange_free(view->exchange);
    mn_rows_free(view->rows);
    mn_differences_free(view->differences);
    mn_message_free(view->map);
    mn_message_free(view->next_map);
    mn_arrays_release(&view->arrays);
    mn_layout_free(view->layout);
    *view = (struct mn_view){0};
}

bool mn_view_is_later(const struct mn_view *view, const Mn__ShardMap *map) {
    const Mn__ShardMap *latest = mn_view_latest_map(view);
    return !latest || map->generation > latest->generation;
}

/* Returns whether the term changes. A rebuildable job never goes back, so its rounds stay. */
static bool note_term(struct mn_view *view, const Mn__ShardMap *from, const Mn__ShardMap *to) {
    bool is_new_term = from && from->term != to->term;
    if (is_new_term && !to->is_rebuildable) view->pushed_rounds = 0;
    return is_new_term;
}

int mn_view_keep_map(struct mn_view *view, const Mn__ShardMap *map, struct mn_error *err) {
    assert(view->layout && mn_view_is_later(view, map));
    if (!mn_view_latest_map(view)) mn_layout_take_row_chunks(view->layout, map);
    note_term(view, mn_view_latest_map(view), map);
    mn_message_free(view->next_map);
    view->next_map = mn_message_copy(map);
    if (view->differences) MN_TRY(mn_differences_adopt(view->differences, map, err));
    return view->rows ? mn_rows_adopt(view->rows, map, err) : MN_OK;
}

int mn_view_adopt_next_map(struct mn_view *view, bool is_recovering, struct mn_map_change *change,
                           struct mn_error *err) {
    Mn__ShardMap *map = view->next_map;
    bool was_renewed = false;
    MN_TRY(mn_exchange_adopt(view->exchange, map, &was_renewed, err));
    view->array_renewals += was_renewed;
    change->is_new_term = note_term(view, view->map, map);
    change->is_rebuilt =
        view->map && view->map->era != map->era && map->is_rebuildable && is_recovering;
    if (change->is_new_term || change->is_rebuilt) {
        mn_exchange_abandon(view->exchange);
        view->has_weights = false;
    }
    mn_message_free(view->map);
    view->map = map;
    view->next_map = NULL;
    return MN_OK;
}

void mn_view_suspend(struct mn_view *view, uint64_t generation) {
    assert(generation > view->suspended_through);
    view->suspended_through = generation;
}

enum mn_rows_progress mn_view_fetch(struct mn_view *view, Mn__Pull wanted) {
    if (!view->has_weights || view->weights.is_cut != wanted.is_cut ||
        view->weights.iteration != wanted.iteration) {
        if (wanted.is_cut)
            mn_exchange_pull(view->exchange, &wanted, view->arrays.region->weights);
        else
            mn_exchange_pull_for_ticket(view->exchange, &wanted);
        view->weights = wanted;
        view->has_weights = true;
    }
    enum mn_rows_progress rows = view->rows ? mn_rows_reach(view->rows, &wanted) : MN_ROWS_DONE;
    const struct mn_exchange_progress *dense = mn_exchange_progress(view->exchange);
    if (dense->undelivered > 0) return MN_ROWS_WAITING;
    return rows == MN_ROWS_DONE && dense->is_obsolete ? MN_ROWS_OBSOLETE : rows;
}

void mn_view_forget_weights(struct mn_view *view) {
    view->has_weights = false;
}

void mn_view_forget_rounds(struct mn_view *view) {
    view->pushed_rounds = 0;
}

void mn_view_disown_weights(struct mn_view *view) {
    if (!view->map->is_rebuildable) return;
    for (uint32_t chunk = 0; chunk < view->layout->dense_chunk_count; chunk++)
        mn_held_weights_label(view->arrays.region, view->layout, chunk,
                              &(struct mn_chunk_version){0});
}

/* With no pull, the weights stay good for the rest of a round, but are stale in async mode. */
void mn_view_push(struct mn_view *view, const Mn__Work *ticket, const Mn__Step *step, bool pulls) {
    bool is_sync = mn_view_is_sync(view);
    uint64_t next_round = is_sync ? mn_view_iteration(view, ticket) + 1 : 0;
    if (pulls) view->weights = (Mn__Pull){MN_MESSAGE(pull), .iteration = next_round};
    if (pulls || !is_sync) view->has_weights = pulls;
    view->pushed_rounds = MN_MAX(view->pushed_rounds, next_round);
    mn_exchange_push(view->exchange, ticket->number, step, pulls ? &view->weights : NULL);
}

bool mn_view_is_acknowledged(const struct mn_view *view) {
    return mn_exchange_progress(view->exchange)->unacknowledged == 0 &&
           (!view->rows || mn_rows_is_acknowledged(view->rows));
}

struct mn_live_peers mn_view_peers(const struct mn_view *view) {
    struct mn_live_peers live = {0};
    if (view->map && view->map->generation > view->suspended_through)
        live.dense = mn_exchange_peers(view->exchange);
    if (view->map && mn_view_latest_map(view)->generation > view->suspended_through) {
        live.rows = mn_rows_peers(view->rows);
        live.rounds = mn_differences_peers(view->differences);
    }
    return live;
}

bool mn_view_is_backed_up(const struct mn_view *view) {
    struct mn_live_peers live = mn_view_peers(view);
    return (live.dense && mn_peers_are_backed_up(live.dense)) ||
           (live.rows && mn_peers_are_backed_up(live.rows)) ||
           (live.rounds && mn_peers_are_backed_up(live.rounds));
}

const char *mn_view_awaited_server(const struct mn_view *view) {
    const char *server = view->map ? mn_exchange_awaited_server(view->exchange) : NULL;
    if (!server && view->differences) server = mn_differences_awaited_server(view->differences);
    return !server && view->map && view->rows ? mn_rows_awaited_server(view->rows) : server;
}
