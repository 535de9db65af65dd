/* The pulls and scans of rows.h. */
#include <stdlib.h>
#include <string.h>

#include "client/exchange/row_parts.h"
#include "lib/base/memory.h"

enum { PREFETCH_ROWS = 8, CACHE_LINE_VALUES = 16, PREFETCH_VALUES = 128 };

static struct mn_row_pull *begin(struct mn_rows *rows, struct mn_row_pull contents) {
    struct mn_row_pull *pull = mn_copy_bytes(&contents, sizeof contents);
    pull->earlier_batch = rows->batch_number;
    MN_APPEND(rows->pulls, rows->pull_count, pull);
    return pull;
}

static void want(struct mn_row_pull *pull, struct mn_id_run run) {
    MN_APPEND(pull->unsent, pull->unsent_count, run);
}

/* In sync mode the rows are due only when the round has closed. */
static bool can_ride(const struct mn_rows *rows, const struct mn_row_pull *pull) {
    return rows->unacknowledged && rows->step && !rows->step->is_void && !pull->moment.is_cut &&
           !rows->map->policy->is_sync &&
           mn_row_batch_has_ids(&rows->batch, pull->table, &pull->sorted);
}

static struct mn_row_pull *rider_for(const struct mn_rows *rows, uint32_t table) {
    for (size_t i = 0; i < rows->pull_count; i++) {
        struct mn_row_pull *pull = rows->pulls[i];
        if (pull->rides_push && pull->table == table && pull->earlier_batch == rows->batch_number &&
            !pull->is_obsolete)
            return pull;
    }
    return NULL;
}

bool mn_rows_has_riders(const struct mn_rows *rows) {
    for (uint32_t table = 0; table < rows->config.layout->model->n_tables; table++)
        if (rows->batch.has_gradient[table] && !rider_for(rows, table)) return false;
    return rows->step && !rows->step->is_void;
}

int mn_rows_pull(struct mn_rows *rows, const Mn__Pull *moment, uint32_t table, size_t count,
                 const uint64_t *ids, float *values, struct mn_row_pull **out,
                 struct mn_error *err) {
    const Mn__Model *model = rows->config.layout->model;
    if (table >= model->n_tables) return mn_fail(err, MN_EINVAL, "no table %u", table);
    struct mn_row_ids sorted = {0};
    if (mn_row_ids_are_of(&rows->batch.latest_ids, count, ids)) {
        sorted = rows->batch.latest_ids;
        rows->batch.latest_ids = (struct mn_row_ids){0};
    } else {
        MN_TRY(mn_row_ids_sort(count, ids, &sorted, err));
    }
    struct mn_row_pull *pull = *out =
        begin(rows, (struct mn_row_pull){*moment, table, model->tables[table]->width,
                                         .sorted = sorted, .values = values});
    for (uint32_t slice = MN_ROW_CHUNKS; slice-- > 0;) {
        uint32_t start = sorted.starts[slice], end = sorted.starts[slice + 1];
        if (start < end) want(pull, (struct mn_id_run){slice, start, end - start});
    }
    pull->missing_runs = pull->unsent_count;
    pull->rides_push = can_ride(rows, pull);
    return MN_OK;
}

struct mn_row_pull *mn_rows_scan(struct mn_rows *rows, const struct mn_row_scan *scan) {
    struct mn_row_pull *pull =
        begin(rows, (struct mn_row_pull){{MN_MESSAGE(pull), .iteration = scan->cut,
                                          .is_cut = scan->cut != UINT64_MAX},
                                         scan->table,
                                         .width = 1,
                                         .missing_runs = 1,
                                         .is_scan = true,
                                         .scan = *scan});
    want(pull, (struct mn_id_run){.slice = scan->slice % MN_ROW_CHUNKS});
    return pull;
}

struct mn_segment mn_row_pull_segment(const struct mn_row_pull *pull, uint64_t *next_cursor) {
    struct mn_segment segment = {0};
    mn_segment_next(pull->segment, pull->segment_bytes, &(size_t){0}, &segment);
    *next_cursor = pull->scan.cursor;
    return segment;
}

enum mn_rows_progress mn_row_pull_progress(const struct mn_row_pull *pull) {
    if (pull->is_obsolete) return MN_ROWS_OBSOLETE;
    return pull->missing_runs ? MN_ROWS_WAITING : MN_ROWS_DONE;
}

/* The server may still write the lane's values, but only before those of its next request. */
void mn_rows_vacate(struct mn_lane *lane) {
    while (lane->run_count > 0) want(lane->pull, lane->runs[--lane->run_count]);
    lane->pull = NULL;
    lane->request = 0;
}

void mn_rows_end_pull(struct mn_rows *rows, struct mn_row_pull *pull) {
    if (!pull) return;
    for (size_t i = 0; i < rows->server_count; i++)
        for (size_t lane = MN_PUSH_LANES; lane < MN_MOMENT_LANE; lane++)
            if (rows->servers[i].lanes[lane].pull == pull)
                mn_rows_vacate(&rows->servers[i].lanes[lane]);
    size_t kept = 0;
    for (size_t i = 0; i < rows->pull_count; i++)
        if (rows->pulls[i] != pull) rows->pulls[kept++] = rows->pulls[i];
    rows->pull_count = kept;
    mn_row_ids_release(&pull->sorted);
    free(pull->unsent);
    free(pull->segment);
    free(pull);
}

static uint64_t awaited_round(const struct mn_row_pull *pull) {
    return pull->moment.iteration == UINT64_MAX ? 0 : pull->moment.iteration;
}

/* Pulls for a later round give way: it cannot come before this one has been answered. */
static struct mn_lane *find_lane(struct mn_row_server *server, const struct mn_row_pull *pull) {
    struct mn_lane *latest = &server->lanes[MN_PUSH_LANES];
    for (struct mn_lane *lane = latest; lane < server->lanes + MN_MOMENT_LANE; lane++) {
        if (!lane->pull) return lane;
        if (awaited_round(lane->pull) > awaited_round(latest->pull)) latest = lane;
    }
    if (awaited_round(latest->pull) <= awaited_round(pull)) return NULL;
    mn_rows_vacate(latest);
    return latest;
}

static bool wants_from(const struct mn_row_pull *pull, uint64_t slices) {
    for (size_t i = pull->unsent_count; i-- > 0;)
        if (slices >> pull->unsent[i].slice & 1) return true;
    return false;
}

/* Returns the number of ids. */
static size_t fill_lane(struct mn_lane *lane, struct mn_row_pull *pull, uint64_t slices) {
    size_t most = mn_lane_rows(pull->width), count = 0;
    lane->pull = pull;
    for (size_t i = pull->unsent_count;
         i-- > 0 && count < most && lane->run_count < MN_ROW_CHUNKS;) {
        struct mn_id_run *run = &pull->unsent[i];
        if (!(slices >> run->slice & 1)) continue;
        uint32_t taken = (uint32_t)MN_MIN(run->count, most - count);
        lane->runs[lane->run_count++] = (struct mn_id_run){run->slice, run->start, taken};
        count += taken;
        run->start += taken;
        run->count -= taken;
        if (run->count > 0)
            pull->missing_runs++;
        else
            *run = pull->unsent[--pull->unsent_count];
    }
    return count;
}

static struct mn_shared_pull shared_part(const struct mn_rows *rows,
                                         const struct mn_row_server *server,
                                         const struct mn_lane *lane) {
    return mn_shared_pull(rows->batch.window, server->slices, (uint32_t)(lane - server->lanes));
}

static void send_pull(struct mn_rows *rows, struct mn_row_server *server, struct mn_lane *lane,
                      struct mn_row_pull *pull, uint64_t slices, struct mn_outbox *outbox) {
    size_t count = fill_lane(lane, pull, slices);
    lane->bytes = count * pull->width * sizeof(float);
    lane->is_shared = server->is_shared && !pull->is_scan;
    uint32_t chunks[MN_ROW_CHUNKS], counts[MN_ROW_CHUNKS];
    struct iovec spans[MN_ROW_CHUNKS];
    for (size_t i = 0, at = 0; i < lane->run_count; at += counts[i++]) {
        const struct mn_id_run *run = &lane->runs[i];
        chunks[i] = rows->config.layout->dense_chunk_count + run->slice;
        counts[i] = run->count;
        spans[i] = (struct iovec){run->count ? pull->sorted.ids + run->start : NULL,
                                  run->count * sizeof(uint64_t)};
        if (lane->is_shared && run->count)
            memcpy(shared_part(rows, server, lane).ids + at, spans[i].iov_base, spans[i].iov_len);
    }
    Mn__RowPull message = {MN_MESSAGE(row_pull),
                           .moment = &pull->moment,
                           .table = pull->table,
                           .n_chunks = lane->run_count,
                           .chunks = chunks,
                           .n_row_counts = lane->run_count,
                           .row_counts = counts,
                           .has_cursor = pull->is_scan,
                           .cursor = pull->scan.cursor,
                           .has_with_state = pull->is_scan,
                           .with_state = pull->scan.with_state};
    mn_rows_send(rows, server, lane, (Mn__RowTransfer){.pull = &message}, outbox);
    if (!lane->is_shared) mn_outbox_gather(outbox, spans, lane->run_count);
}

void mn_rows_flush_pulls(struct mn_rows *rows, struct mn_row_server *server,
                         struct mn_outbox *outbox) {
    for (size_t i = 0; i < rows->pull_count; i++) {
        struct mn_row_pull *pull = rows->pulls[i];
        uint64_t slices = pull->is_obsolete ? 0 : server->slices;
        if (pull->earlier_batch == rows->batch_number) slices &= ~rows->unacknowledged;
        for (struct mn_lane *lane; wants_from(pull, slices) && (lane = find_lane(server, pull));)
            send_pull(rows, server, lane, pull, slices, outbox);
    }
}

/* Copies each row to every place that asked for it. */
static void deliver(const struct mn_row_pull *pull, struct mn_id_run run, const float *values) {
    const uint32_t *places = pull->sorted.first_places + run.start;
    size_t width = pull->width;
    for (uint32_t i = 0; i < run.count; i++) {
        float *ahead = pull->values + places[MN_MIN(i + PREFETCH_ROWS, run.count - 1)] * width;
        for (size_t at = 0; at < MN_MIN(width, PREFETCH_VALUES); at += CACHE_LINE_VALUES)
            __builtin_prefetch(ahead + at, 1);
        for (uint32_t place = places[i]; place != MN_NO_PLACE;
             place = pull->sorted.next_places[place])
            memcpy(pull->values + place * width, values + i * width, width * sizeof *values);
    }
}

/* Until a slice's push is acknowledged, its one run has not been sent. */
static void deliver_slice(struct mn_row_pull *pull, uint32_t slice, const float *values) {
    for (size_t i = pull->unsent_count; i-- > 0;) {
        if (pull->unsent[i].slice != slice) continue;
        deliver(pull, pull->unsent[i], values);
        pull->unsent[i] = pull->unsent[--pull->unsent_count];
        pull->missing_runs--;
        return;
    }
}

bool mn_rows_take_returned(struct mn_rows *rows, const struct mn_lane *lane,
                           const struct mn_event *event) {
    size_t taken = 0;
    for (uint64_t left = lane->slices; left;) {
        uint32_t slice = mn_take_slice(&left);
        const char *pushed = mn_row_batch_payload(&rows->batch, slice);
        size_t offset = 0, bytes = rows->batch.payloads[slice].bytes;
        size_t count = mn_payload_values(pushed, bytes);
        if (!lane->is_shared && (taken + count) * sizeof(float) > event->payload_bytes)
            return false;
        if (count == 0) continue;
        const float *values =
            lane->is_shared ? mn_shared_return(rows->batch.window, slice) : event->payload + taken;
        taken += count;
        for (struct mn_segment segment; mn_segment_next(pushed, bytes, &offset, &segment);) {
            struct mn_row_pull *rider = rider_for(rows, segment.table);
            if (rider) deliver_slice(rider, slice, values);
            values += (size_t)segment.count * segment.row_values;
        }
    }
    return true;
}

static bool take_scanned(struct mn_row_pull *pull, const Mn__Model *model,
                         const struct mn_event *event) {
    struct mn_segment segment;
    if (pull->table >= model->n_tables ||
        !mn_segment_next(event->payload, event->payload_bytes, &(size_t){0}, &segment))
        return false;
    const Mn__Table *table = model->tables[pull->table];
    pull->segment = mn_copy_bytes(event->payload, event->payload_bytes);
    pull->segment_bytes = event->payload_bytes;
    pull->scan.cursor = event->message->row_reply->cursor;
    return segment.row_values ==
           (pull->scan.with_state ? mn_table_row_values(table) : table->width);
}

bool mn_rows_take_pulled(struct mn_rows *rows, const struct mn_row_server *server,
                         struct mn_lane *lane, const struct mn_event *event) {
    struct mn_row_pull *pull = lane->pull;
    if (event->message->row_reply->is_obsolete) {
        pull->is_obsolete = true;
    } else if (pull->is_scan) {
        if (!take_scanned(pull, rows->config.layout->model, event)) return false;
    } else {
        if (event->payload_bytes != (lane->is_shared ? 0 : lane->bytes)) return false;
        const float *values =
            lane->is_shared ? shared_part(rows, server, lane).values : event->payload;
        for (size_t i = 0; i < lane->run_count; i++) {
            deliver(pull, lane->runs[i], values);
            values += (size_t)lane->runs[i].count * pull->width;
        }
    }
    pull->missing_runs -= lane->run_count;
    lane->run_count = 0;
    mn_rows_vacate(lane);
    return true;
}
