#include "client/task/rebuild.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/planted.h"

enum { DEFAULT_LOG_BYTES = 256 << 20, ENTRY_BYTES = 512 /* about, with its step and no rows */ };

/* A late answer to one of the task's own requests must not pass for an answer to one of ours. */
#define FIRST_REQUEST(generation) ((generation) << 40)

struct entry {
    uint64_t ticket, age;
    Mn__Step *step;
    void *rows; /* from mn_rows_pack; NULL for a no-op */
    size_t row_bytes;
};

struct mn_rebuild {
    struct mn_view *view;
    struct mn_reporter *reporter;

    /* The log: the entries from `first` up to `end`, oldest first. */
    struct entry *entries;
    size_t first, end, bytes, limit_bytes;
    uint64_t dropped_below; /* every entry that has gone had a lower age */
    bool has_stored_rows;

    /* A rebuild. The log may grow meanwhile, but is not trimmed. */
    Mn__ShardMap *map;            /* NULL unless one is under way */
    struct mn_exchange *exchange; /* NULL if it offers nothing */
    struct mn_rows *rows;         /* NULL if the log was empty */
    size_t next, replay_end;      /* the task itself sends any later entry */
};

/* The log */

void mn_rebuild_log_rows(struct mn_rebuild *rebuild, uint64_t ticket, uint64_t age,
                         const Mn__Step *step) {
    Mn__Step for_tables = *step;
    for_tables.n_skipped = 0;
    /* The log is trimmed from its start, so an entry counts as no older than the one before. */
    if (rebuild->first < rebuild->end) age = MN_MAX(age, rebuild->entries[rebuild->end - 1].age);
    struct entry entry = {.ticket = ticket, .age = age, .step = mn_message_copy(&for_tables)};
    if (!step->is_noop) entry.rows = mn_rows_pack(rebuild->view->rows, &entry.row_bytes);
    MN_APPEND(rebuild->entries, rebuild->end, entry);
    rebuild->bytes += ENTRY_BYTES + entry.row_bytes;
}

/* No checkpoint can have come since, but with none to wait for, a full log drops even its last. */
void mn_rebuild_unlog_rows(struct mn_rebuild *rebuild, uint64_t ticket) {
    assert(!rebuild->map);
    if (rebuild->first == rebuild->end) return;
    struct entry *entry = &rebuild->entries[--rebuild->end];
    assert(entry->ticket == ticket);
    (void)ticket;
    rebuild->bytes -= ENTRY_BYTES + entry->row_bytes;
    mn_message_free(entry->step);
    free(entry->rows);
}

void mn_rebuild_note_stored_rows(struct mn_rebuild *rebuild) {
    rebuild->has_stored_rows = true;
}

bool mn_rebuild_is_log_full(const struct mn_rebuild *rebuild) {
    return rebuild->reporter->can_checkpoint && rebuild->bytes > rebuild->limit_bytes;
}

/* A checkpoint has every push with a lower age than this. A snapshot has the closed rounds. In
 * async mode its id is that of the pause before it, and the scheduler waits for every push that a
 * task began before it heard of that pause. */
static uint64_t age_of(const Mn__CheckpointMark *checkpoint, const Mn__ShardMap *map) {
    if (!checkpoint) return 0;
    return map->policy->is_sync ? checkpoint->iteration : checkpoint->id;
}

/* Drops the entries below that age, and then the oldest until `most_bytes` are left. */
static void trim(struct mn_rebuild *rebuild, uint64_t age, size_t most_bytes) {
    assert(!rebuild->map);
    while (rebuild->first < rebuild->end &&
           (rebuild->entries[rebuild->first].age < age || rebuild->bytes > most_bytes)) {
        struct entry *entry = &rebuild->entries[rebuild->first++];
        rebuild->dropped_below = entry->age + 1;
        rebuild->bytes -= ENTRY_BYTES + entry->row_bytes;
        mn_message_free(entry->step);
        free(entry->rows);
    }
    if (rebuild->first <= rebuild->end - rebuild->first) return;
    rebuild->end -= rebuild->first;
    memmove(rebuild->entries, rebuild->entries + rebuild->first,
            rebuild->end * sizeof *rebuild->entries);
    rebuild->first = 0;
}

/* A rebuild */

static void stop(struct mn_rebuild *rebuild) {
    mn_message_free(rebuild->map);
    mn_exchange_free(rebuild->exchange);
    mn_rows_free(rebuild->rows);
    rebuild->map = NULL;
    rebuild->exchange = NULL;
    rebuild->rows = NULL;
}

static int start(struct mn_rebuild *rebuild, const Mn__ShardMap *map, struct mn_error *err) {
    struct mn_exchange_config config = rebuild->view->config;
    config.first_request = FIRST_REQUEST(map->generation);
    rebuild->map = mn_message_copy(map);
    rebuild->next = rebuild->first;
    rebuild->replay_end = rebuild->end;
    /* Before its first step, a script may put its own first weights in the arrays. */
    if (rebuild->reporter->custody.has_pushed) {
        rebuild->exchange = mn_exchange_new(&config);
        MN_TRY(mn_exchange_adopt(rebuild->exchange, map, &(bool){false}, err));
        if (!MN_PLANTED(rebuild_without_weights)) mn_exchange_offer(rebuild->exchange);
    }
    if (rebuild->first == rebuild->end) return MN_OK;
    rebuild->rows = mn_rows_new(&config);
    return mn_rows_adopt(rebuild->rows, map, err);
}

/* A server that the scheduler has given up may still answer. The view is suspended so that it is
 * not heard, and nothing counts as done that the new servers have not been given. */
int mn_rebuild_begin(struct mn_rebuild *rebuild, const Mn__Rebuild *order, struct mn_error *err) {
    Mn__Custody *report = &rebuild->reporter->custody;
    if (order->map->generation <= report->rebuild || !mn_view_is_later(rebuild->view, order->map))
        return MN_OK;
    stop(rebuild);
    mn_view_suspend(rebuild->view, order->map->generation);
    report->rebuild = order->map->generation;
    report->lacks_rows = rebuild->dropped_below > age_of(order->checkpoint, order->map) ||
                         (rebuild->has_stored_rows && !order->checkpoint);
    report->has_rebuilt = !rebuild->view->map; /* it has nothing to give */
    mn_reporter_hurry(rebuild->reporter);
    return report->lacks_rows || report->has_rebuilt ? MN_OK : start(rebuild, order->map, err);
}

bool mn_rebuild_is_under_way(const struct mn_rebuild *rebuild) {
    return rebuild->map != NULL;
}

struct mn_live_peers mn_rebuild_peers(const struct mn_rebuild *rebuild) {
    return (struct mn_live_peers){mn_exchange_peers(rebuild->exchange),
                                  mn_rows_peers(rebuild->rows), NULL};
}

/* Where the row chunks must stand before they can take this ticket. They stood there when it was
 * first sent, by tickets that had been sent earlier. Those are in the checkpoint or ahead of it in
 * some log, so the tasks cannot all be waiting. */
static Mn__Pull moment_for(const Mn__Policy *policy, uint64_t ticket) {
    return (Mn__Pull){MN_MESSAGE(pull),
                      .iteration = policy->is_sync
                                       ? ticket / policy->workers
                                       : ticket + 1 - MN_MIN(ticket + 1, MN_TICKET_SPAN)};
}

static void replay_next(struct mn_rebuild *rebuild) {
    if (rebuild->next == rebuild->replay_end || !mn_rows_is_acknowledged(rebuild->rows)) return;
    const struct entry *entry = &rebuild->entries[rebuild->next];
    Mn__Pull moment = moment_for(rebuild->map->policy, entry->ticket);
    if (mn_rows_reach(rebuild->rows, &moment) == MN_ROWS_WAITING) return;
    if (entry->rows && !MN_PLANTED(rebuild_without_rows))
        mn_rows_unpack(rebuild->rows, entry->rows);
    mn_rows_push(rebuild->rows, rebuild->map->term, entry->ticket, entry->step);
    rebuild->next++;
}

static bool is_all_acknowledged(const struct mn_rebuild *rebuild) {
    return (!rebuild->exchange || mn_exchange_progress(rebuild->exchange)->unacknowledged == 0) &&
           (!rebuild->rows ||
            (rebuild->next == rebuild->replay_end && mn_rows_is_acknowledged(rebuild->rows)));
}

void mn_rebuild_advance(struct mn_rebuild *rebuild) {
    struct mn_reporter *reporter = rebuild->reporter;
    const struct mn_view *view = rebuild->view;
    if (rebuild->rows) replay_next(rebuild);
    /* A later map says that the scheduler has gone on, with our part or without it. */
    if (rebuild->map && (mn_view_latest_map(view)->generation > rebuild->map->generation ||
                         is_all_acknowledged(rebuild))) {
        stop(rebuild);
        reporter->custody.has_rebuilt = true;
        mn_reporter_hurry(reporter);
    }
    /* With no checkpoint to wait for, the oldest rows go. A rebuild then reports their lack. */
    if (view->map && !rebuild->map && !reporter->is_recovering)
        trim(rebuild, age_of(reporter->has_checkpoint ? &reporter->checkpoint : NULL, view->map),
             reporter->can_checkpoint ? SIZE_MAX : rebuild->limit_bytes);
    bool wants_checkpoint = reporter->can_checkpoint && rebuild->bytes > rebuild->limit_bytes / 2;
    if (wants_checkpoint != reporter->custody.wants_checkpoint) mn_reporter_hurry(reporter);
    reporter->custody.wants_checkpoint = wants_checkpoint;
}

struct mn_rebuild *mn_rebuild_new(struct mn_view *view, struct mn_reporter *reporter,
                                  size_t log_limit_bytes) {
    struct mn_rebuild *rebuild = mn_alloc(1, sizeof *rebuild);
    rebuild->view = view;
    rebuild->reporter = reporter;
    rebuild->limit_bytes = log_limit_bytes ? log_limit_bytes : DEFAULT_LOG_BYTES;
    return rebuild;
}

void mn_rebuild_free(struct mn_rebuild *rebuild) {
    if (!rebuild) return;
    stop(rebuild);
    trim(rebuild, 0, 0);
    free(rebuild->entries);
    free(rebuild);
}
