/* What a reader knows of where its job's model lies, and for how long it may go by that. No I/O.
 *
 * A query's serial is the time at which it was sent. The answer's lease counts from then, so it is
 * safe however late the answer comes. */
#pragma once

#include "lib/model/layout.h"

/* Starts zeroed, but for `job`. Others only read the fields. */
struct mn_locator {
    uint64_t job;
    struct mn_layout *layout; /* both NULL until the model has been readable */
    Mn__ShardMap *map;
    Mn__GrantKeys *keys;
    Mn__ModelView *view; /* the latest, without those three; NULL after a failure */

    int64_t asked_us, answered_us; /* when the latest query was sent, and the latest answered */
    int64_t doubted_us;            /* the latest call of mn_locator_doubt */
    int64_t held_until_us;
};

void mn_locator_release(struct mn_locator *locator);

/* Before each read. After an idle spell, reading waits a moment for a fresh answer. */
void mn_locator_wake(struct mn_locator *locator, int64_t now_us);

/* Has the scheduler asked soon, until it has answered a query from after now. */
void mn_locator_doubt(struct mn_locator *locator, int64_t now_us);

/* Sends a query if one is due, and returns when to call again. */
int64_t mn_locator_flush(struct mn_locator *locator, int64_t now_us, struct mn_outbox *outbox);

/* Takes a message from the scheduler. Fails if that says that the job cannot be read. */
int mn_locator_hear(struct mn_locator *locator, const Mn__Envelope *message, struct mn_error *err);

/* Whether what the map's servers say now is the job's model. */
bool mn_locator_is_sure(const struct mn_locator *locator, int64_t now_us);

static inline bool mn_locator_awaits_answer(const struct mn_locator *locator) {
    return locator->answered_us < locator->asked_us;
}

static inline uint32_t mn_locator_primary(const struct mn_locator *locator, uint32_t chunk) {
    return locator->map->holders[(size_t)chunk * MN_PLACES] - 1;
}
