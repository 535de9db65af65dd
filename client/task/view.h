/* A task's view of the model: its arrays, which weights they hold, and the shard map by which it
 * reaches the servers. No I/O.
 *
 * Rows and differences follow a new map at once. Dense chunks follow it only when the application
 * is not using the arrays, since that may put new pages under them. Until then it is the
 * `next_map`. */
#pragma once

#include "client/exchange/differences.h"
#include "client/exchange/exchange.h"
#include "client/exchange/rows.h"
#include "client/task/arrays.h"

#define MN_LATEST UINT64_MAX /* as the iteration of a pull */

/* Starts zeroed. Others read it, and only view.c changes it. */
struct mn_view {
    struct mn_layout *layout; /* NULL until it has been started */
    struct mn_arrays arrays;
    uint64_t array_renewals; /* how often they have got new pages */
    struct mn_exchange_config config;
    struct mn_exchange *exchange;
    struct mn_rows *rows;               /* NULL without tables */
    struct mn_differences *differences; /* NULL without local steps */
    Mn__ShardMap *map, *next_map;
    uint64_t suspended_through; /* a generation */

    /* What the weights are, or will be when the exchange has delivered them. */
    Mn__Pull weights;
    bool has_weights;
    uint64_t pushed_rounds; /* sync: one more than the latest round pushed to in this term, or 0 */
};

int mn_view_start(struct mn_view *view, const Mn__Model *model, Mn__Sender sender, uint32_t pid,
                  struct mn_error *err);
void mn_view_release(struct mn_view *view);

/* NULL before the first. */
static inline const Mn__ShardMap *mn_view_latest_map(const struct mn_view *view) {
    return view->next_map ? view->next_map : view->map;
}

static inline bool mn_view_is_sync(const struct mn_view *view) {
    return view->map->policy->is_sync;
}

static inline uint64_t mn_view_iteration(const struct mn_view *view, const Mn__Work *work) {
    bool is_in_round = work->kind == MN__WORK__KIND__TICKET && mn_view_is_sync(view);
    return is_in_round ? work->number / view->map->policy->workers : work->number;
}

/* Whether the map is later than any that it has. Maps may come late or twice; those are ignored. */
bool mn_view_is_later(const struct mn_view *view, const Mn__ShardMap *map);

/* Makes a later map the next one. */
int mn_view_keep_map(struct mn_view *view, const Mn__ShardMap *map, struct mn_error *err);

/* A new term or a rebuild abandons the exchange's operation. */
struct mn_map_change {
    bool is_new_term, is_rebuilt;
};
int mn_view_adopt_next_map(struct mn_view *view, bool is_recovering, struct mn_map_change *change,
                           struct mn_error *err);

/* Nothing is sent or heard until there is a map of a later generation than this. */
void mn_view_suspend(struct mn_view *view, uint64_t generation);

/* Pulls these weights unless they are here or on their way, and brings the rows to the same moment.
 * Repeat it until it is no longer waiting. */
enum mn_rows_progress mn_view_fetch(struct mn_view *view, Mn__Pull wanted);

/* So that the next fetch pulls again. */
void mn_view_forget_weights(struct mn_view *view);
void mn_view_forget_rounds(struct mn_view *view);

/* The application has written to the weights, so a rebuild must not take them for the servers'. */
void mn_view_disown_weights(struct mn_view *view);

/* Begins the exchange's push. If it `pulls`, the replies bring the weights of the next ticket. */
void mn_view_push(struct mn_view *view, const Mn__Work *ticket, const Mn__Step *step, bool pulls);

/* Whether the servers have taken all of the latest push or store, of tensors and of rows. */
bool mn_view_is_acknowledged(const struct mn_view *view);

/* Those that have a map and are not suspended. */
struct mn_live_peers mn_view_peers(const struct mn_view *view);

/* As their namesakes in exchange.h, for dense chunks and rows together. */
bool mn_view_is_backed_up(const struct mn_view *view);
const char *mn_view_awaited_server(const struct mn_view *view);
