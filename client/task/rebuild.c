#include "client/task/rebuild.h"

#include <stdlib.h>

#include "client/exchange/rows.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/planted.h"

/* A late answer to one of the task's own requests must not pass for an answer to one of ours. */
#define FIRST_REQUEST(generation) ((generation) << 40)

struct mn_rebuild {
    struct mn_exchange *exchange; /* NULL if it offers nothing */
    struct mn_rows *rows;         /* NULL if the log is empty */
    const struct mn_row_log *log;
    uint64_t next, end; /* of its entries; the task itself sends any later one */
    uint64_t term;
    uint32_t round_tickets; /* 0 in async mode */
};

int mn_rebuild_new(const struct mn_exchange_config *config, const Mn__ShardMap *map,
                   bool offers_weights, const struct mn_row_log *log, struct mn_rebuild **out,
                   struct mn_error *err) {
    struct mn_rebuild *rebuild = mn_alloc(1, sizeof *rebuild);
    *rebuild =
        (struct mn_rebuild){.log = log,
                            .next = log->first,
                            .end = log->end,
                            .term = map->term,
                            .round_tickets = map->policy->is_sync ? map->policy->workers : 0};
    struct mn_exchange_config own = *config;
    own.first_request = FIRST_REQUEST(map->generation);
    if (offers_weights) rebuild->exchange = mn_exchange_new(&own);
    if (log->first < log->end) rebuild->rows = mn_rows_new(&own);
    bool was_renewed = false;
    int code =
        offers_weights ? mn_exchange_adopt(rebuild->exchange, map, &was_renewed, err) : MN_OK;
    if (code == MN_OK && rebuild->rows) code = mn_rows_adopt(rebuild->rows, map, err);
    if (code == MN_OK && offers_weights && !MN_PLANTED(rebuild_without_weights))
        mn_exchange_offer(rebuild->exchange);
    if (code != MN_OK) mn_rebuild_free(rebuild);
    *out = code == MN_OK ? rebuild : NULL;
    return code;
}

void mn_rebuild_free(struct mn_rebuild *rebuild) {
    if (!rebuild) return;
    mn_exchange_free(rebuild->exchange);
    mn_rows_free(rebuild->rows);
    free(rebuild);
}

bool mn_rebuild_is_done(const struct mn_rebuild *rebuild) {
    return (!rebuild->exchange || mn_exchange_state(rebuild->exchange)->unacknowledged == 0) &&
           (!rebuild->rows ||
            (rebuild->next == rebuild->end && mn_rows_is_acknowledged(rebuild->rows)));
}

/* Where the row chunks must stand before they can take this ticket. They stood there when it was
 * first sent, by tickets that had been sent earlier. Those are in the checkpoint or ahead of it in
 * some log, so the tasks cannot all be waiting. */
static Mn__Pull moment_for(const struct mn_rebuild *rebuild, uint64_t ticket) {
    return (Mn__Pull){MN_MESSAGE(pull),
                      .iteration = rebuild->round_tickets
                                       ? ticket / rebuild->round_tickets
                                       : ticket + 1 - MN_MIN(ticket + 1, MN_TICKET_SPAN)};
}

static void replay_next(struct mn_rebuild *rebuild) {
    if (rebuild->next == rebuild->end || !mn_rows_is_acknowledged(rebuild->rows)) return;
    const struct mn_logged_push *push = mn_row_log_at(rebuild->log, rebuild->next);
    Mn__Pull moment = moment_for(rebuild, push->ticket);
    if (mn_rows_reach(rebuild->rows, &moment) == MN_ROWS_WAITING) return;
    if (push->rows && !MN_PLANTED(rebuild_without_rows)) mn_rows_unpack(rebuild->rows, push->rows);
    mn_rows_push(rebuild->rows, rebuild->term, push->ticket, push->step);
    rebuild->next++;
}

int mn_rebuild_receive(struct mn_rebuild *rebuild, const struct mn_event *event,
                       struct mn_error *err) {
    if (rebuild->rows) MN_TRY(mn_rows_receive(rebuild->rows, event, err));
    return rebuild->exchange ? mn_exchange_receive(rebuild->exchange, event, err) : MN_OK;
}

void mn_rebuild_flush(struct mn_rebuild *rebuild, int64_t now_ms, struct mn_outbox *outbox) {
    if (rebuild->exchange) mn_exchange_flush(rebuild->exchange, now_ms, outbox);
    if (!rebuild->rows) return;
    replay_next(rebuild);
    mn_rows_flush(rebuild->rows, now_ms, outbox);
}

int64_t mn_rebuild_deadline_ms(const struct mn_rebuild *rebuild) {
    int64_t rows_ms = rebuild->rows ? mn_rows_deadline_ms(rebuild->rows) : MN_NEVER;
    return rebuild->exchange ? MN_MIN(rows_ms, mn_exchange_deadline_ms(rebuild->exchange))
                             : rows_ms;
}
