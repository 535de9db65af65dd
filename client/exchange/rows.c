/* The lanes, pushes and stores of rows.h. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/exchange/row_parts.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"

/* Enough for a server's threads to share, and little enough that a pull finds the rows cached. */
enum { SHARED_BATCH_BYTES = 3 * MN_BATCH_BYTES };

_Static_assert((int)MN_ROW_CHUNKS <= (int)MN_BATCH_CHUNKS, "a packet has a span for each slice");

struct mn_rows *mn_rows_new(const struct mn_exchange_config *config) {
    struct mn_rows *rows = mn_alloc(1, sizeof *rows);
    rows->config = *config;
    rows->latest_request = config->first_request;
    return rows;
}

void mn_rows_free(struct mn_rows *rows) {
    if (!rows) return;
    while (rows->pull_count > 0) mn_rows_end_pull(rows, rows->pulls[0]);
    mn_row_batch_release(&rows->batch);
    mn_message_free(rows->step);
    mn_message_free(rows->map);
    free(rows->pulls);
    free(rows->servers);
    free(rows);
}

static void find_servers(struct mn_rows *rows) {
    const Mn__ShardMap *map = rows->map;
    const uint32_t *holders =
        map->holders + (size_t)rows->config.layout->dense_chunk_count * MN_PLACES;
    free(rows->servers);
    rows->servers = NULL;
    rows->server_count = 0;
    for (size_t i = 0; i < map->n_servers; i++) {
        uint64_t slices = 0;
        for (size_t slice = 0; slice < MN_ROW_CHUNKS; slice++)
            slices |= (uint64_t)(holders[slice * MN_PLACES] == i + 1) << slice;
        if (!slices) continue;
        MN_APPEND(rows->servers, rows->server_count,
                  (struct mn_row_server){map->servers[i], slices,
                                         .is_attached = !map->allow_shared_memory,
                                         .owes_moment = rows->has_moment, .resend_at_ms = MN_NEVER,
                                         .patience_ms = MN_RESEND_MS});
    }
}

static bool is_void(const struct mn_rows *rows) {
    return rows->step && rows->step->is_void;
}

/* Rows that are not sent yet may go under a later ticket, and a store needs no ticket. */
static void forget_term(struct mn_rows *rows) {
    for (size_t i = 0; i < rows->pull_count; i++)
        rows->pulls[i]->is_obsolete |= !rows->map->is_rebuildable || rows->pulls[i]->moment.is_cut;
    rows->has_moment = false;
    if (!rows->step || !rows->unacknowledged) return;
    rows->unacknowledged = 0;
    if (!is_void(rows)) mn_rows_discard(rows);
}

int mn_rows_adopt(struct mn_rows *rows, const Mn__ShardMap *map, struct mn_error *err) {
    if (rows->map && map->generation <= rows->map->generation) return MN_OK;
    MN_TRY(mn_layout_check_map(rows->config.layout, map, err));
    MN_TRY(mn_row_batch_renew(&rows->batch, err));
    if (rows->map && rows->map->term != map->term) forget_term(rows);
    for (size_t i = 0; i < rows->server_count; i++)
        for (size_t lane = MN_PUSH_LANES; lane < MN_MOMENT_LANE; lane++)
            mn_rows_vacate(&rows->servers[i].lanes[lane]);
    rows->unsent = rows->unacknowledged;
    mn_message_free(rows->map);
    rows->map = mn_message_copy(map);
    rows->config.sender.generation = map->generation;
    find_servers(rows);
    return MN_OK;
}

static int check_addition(const struct mn_rows *rows, uint32_t table, struct mn_error *err) {
    if (table >= rows->config.layout->model->n_tables)
        return mn_fail(err, MN_EINVAL, "no table %" PRIu32, table);
    if (!rows->map || rows->unacknowledged)
        return mn_fail(err, MN_EINVAL, "rows were given while the servers were not ready for them");
    return MN_OK;
}

int mn_rows_add(struct mn_rows *rows, uint32_t table, size_t count, const uint64_t *ids,
                const float *gradients, struct mn_error *err) {
    MN_TRY(check_addition(rows, table, err));
    struct mn_row_list list = {table, rows->config.layout->model->tables[table]->width, count, ids,
                               gradients};
    return mn_row_batch_add(&rows->batch, &list, err);
}

int mn_rows_set(struct mn_rows *rows, uint32_t table, size_t count, const uint64_t *ids,
                const float *values, bool with_state, struct mn_error *err) {
    MN_TRY(check_addition(rows, table, err));
    const Mn__Table *declared = rows->config.layout->model->tables[table];
    struct mn_row_list list = {table, with_state ? mn_table_row_values(declared) : declared->width,
                               count, ids, values};
    return mn_row_batch_set(&rows->batch, &list, err);
}

void *mn_rows_pack(const struct mn_rows *rows, size_t *bytes) {
    return mn_row_batch_pack(&rows->batch, bytes);
}

void mn_rows_unpack(struct mn_rows *rows, const void *packed) {
    mn_row_batch_unpack(&rows->batch, packed);
}

void mn_rows_discard(struct mn_rows *rows) {
    if (!rows->unacknowledged) mn_row_batch_empty(&rows->batch);
}

static size_t bytes_to_send(const struct mn_rows *rows, uint32_t slice) {
    return is_void(rows) ? 0 : rows->batch.payloads[slice].bytes;
}

static void send_batch(struct mn_rows *rows, uint64_t term, uint64_t slices) {
    if (!rows->map || term != rows->map->term) slices = 0;
    rows->batch_number++;
    rows->unsent = rows->unacknowledged = slices;
    if (!is_void(rows)) mn_rows_discard(rows);
}

void mn_rows_push(struct mn_rows *rows, uint64_t term, uint64_t ticket, const Mn__Step *step) {
    Mn__Step for_tables = *step;
    for_tables.n_skipped = 0;
    mn_message_free(rows->step);
    rows->step = mn_message_copy(&for_tables);
    rows->ticket = ticket;
    send_batch(rows, term, UINT64_MAX);
}

void mn_rows_store(struct mn_rows *rows, uint64_t term) {
    uint64_t slices = 0;
    for (size_t slice = 0; slice < MN_ROW_CHUNKS; slice++)
        slices |= (uint64_t)(rows->batch.payloads[slice].bytes > 0) << slice;
    mn_message_free(rows->step);
    rows->step = NULL;
    send_batch(rows, term, slices);
}

bool mn_rows_is_acknowledged(const struct mn_rows *rows) {
    return rows->unacknowledged == 0;
}

enum mn_rows_progress mn_rows_reach(struct mn_rows *rows, const Mn__Pull *moment) {
    if (!rows->map) return MN_ROWS_WAITING;
    if (!moment->is_cut && !rows->map->policy->is_sync && moment->iteration == 0)
        return MN_ROWS_DONE;
    bool is_new = !rows->has_moment || rows->moment.iteration != moment->iteration ||
                  rows->moment.is_cut != moment->is_cut;
    bool is_waiting = false;
    for (size_t i = 0; i < rows->server_count; i++) {
        struct mn_row_server *server = &rows->servers[i];
        if (is_new) {
            server->owes_moment = moment->is_cut || server->reached < moment->iteration;
            server->lanes[MN_MOMENT_LANE].request = 0;
        }
        is_waiting |= server->owes_moment;
    }
    rows->is_moment_obsolete &= !is_new;
    rows->moment =
        (Mn__Pull){MN_MESSAGE(pull), .iteration = moment->iteration, .is_cut = moment->is_cut};
    /* A cut may be released and taken again, so its answer is given only once. */
    rows->has_moment = is_waiting || !moment->is_cut;
    if (is_waiting) return MN_ROWS_WAITING;
    return rows->is_moment_obsolete ? MN_ROWS_OBSOLETE : MN_ROWS_DONE;
}

void mn_rows_send(struct mn_rows *rows, struct mn_row_server *server, struct mn_lane *lane,
                  Mn__RowTransfer transfer, struct mn_outbox *outbox) {
    lane->request = ++rows->latest_request;
    Mn__RowTransfer message = {MN_MESSAGE(row_transfer),
                               .sender = &rows->config.sender,
                               .lane = (uint32_t)(lane - server->lanes),
                               .request = lane->request,
                               .is_shared = lane->is_shared,
                               .push = transfer.push,
                               .pull = transfer.pull};
    mn_outbox_send_to_server(outbox, server->address,
                             MN_ENVELOPE(ROW_TRANSFER, row_transfer, &message), NULL, 0)
        ->is_near = lane->is_shared;
}

/* Gives a free lane the server's next slices that can share a message. */
static void fill_lane(struct mn_rows *rows, const struct mn_row_server *server,
                      struct mn_lane *lane) {
    lane->bytes = lane->sent_bytes = 0;
    for (uint64_t left = rows->unsent & server->slices; left;) {
        uint32_t slice = mn_take_slice(&left);
        size_t bytes = bytes_to_send(rows, slice);
        bool is_shared = server->is_shared && !rows->batch.payloads[slice].spilled;
        if (lane->slices &&
            (is_shared != lane->is_shared ||
             lane->bytes + bytes > (is_shared ? SHARED_BATCH_BYTES : MN_BATCH_BYTES)))
            break;
        lane->is_shared = is_shared;
        lane->slices |= UINT64_C(1) << slice;
        lane->bytes += bytes;
    }
    rows->unsent &= ~lane->slices;
}

static size_t frame_bytes(const struct mn_lane *lane) {
    return lane->is_shared ? 0 : MN_MIN(lane->bytes - lane->sent_bytes, MN_BATCH_BYTES);
}

/* Only a slice that has the lane to itself takes more than one frame. */
static void send_push(struct mn_rows *rows, struct mn_row_server *server, struct mn_lane *lane,
                      struct mn_outbox *outbox) {
    uint32_t chunks[MN_ROW_CHUNKS];
    uint64_t sizes[MN_ROW_CHUNKS];
    struct iovec spans[MN_ROW_CHUNKS];
    size_t count = 0, room = frame_bytes(lane);
    lane->returns_rows = lane->bytes > 0 && mn_rows_has_riders(rows);
    for (uint64_t left = lane->slices; left; count++) {
        uint32_t slice = mn_take_slice(&left);
        chunks[count] = rows->config.layout->dense_chunk_count + slice;
        sizes[count] = bytes_to_send(rows, slice);
        lane->returns_rows &= sizes[count] <= MN_BATCH_BYTES;
        spans[count] = (struct iovec){mn_row_batch_payload(&rows->batch, slice) + lane->sent_bytes,
                                      MN_MIN(sizes[count], room)};
        room -= spans[count].iov_len;
    }
    Mn__RowPush push = {MN_MESSAGE(row_push),
                        .has_ticket = rows->step != NULL,
                        .ticket = rows->ticket,
                        .step = rows->step,
                        .n_chunks = count,
                        .chunks = chunks,
                        .n_sizes = count,
                        .sizes = sizes,
                        .has_sent_bytes = lane->sent_bytes > 0,
                        .sent_bytes = lane->sent_bytes,
                        .has_returns_rows = lane->returns_rows,
                        .returns_rows = lane->returns_rows};
    mn_rows_send(rows, server, lane, (Mn__RowTransfer){.push = &push}, outbox);
    mn_outbox_gather(outbox, spans, count);
}

static void flush_server(struct mn_rows *rows, struct mn_row_server *server,
                         struct mn_outbox *outbox) {
    for (struct mn_lane *lane = server->lanes; lane < server->lanes + MN_PUSH_LANES; lane++) {
        if (!lane->slices) fill_lane(rows, server, lane);
        if (lane->slices && !lane->request) send_push(rows, server, lane, outbox);
    }
    mn_rows_flush_pulls(rows, server, outbox);
    struct mn_lane *lane = &server->lanes[MN_MOMENT_LANE];
    if (server->owes_moment && !lane->request) {
        lane->is_shared = server->is_shared;
        Mn__RowPull pull = {MN_MESSAGE(row_pull), .moment = &rows->moment};
        mn_rows_send(rows, server, lane, (Mn__RowTransfer){.pull = &pull}, outbox);
    }
}

static bool is_awaited(const struct mn_row_server *server) {
    for (size_t i = 0; i < MN_ROW_LANES; i++)
        if (server->lanes[i].request) return true;
    return !server->is_attached;
}

void mn_rows_flush(struct mn_rows *rows, int64_t now_ms, struct mn_outbox *outbox) {
    for (size_t i = 0; i < rows->server_count; i++) {
        struct mn_row_server *server = &rows->servers[i];
        if (!is_awaited(server)) server->resend_at_ms = MN_NEVER;
        if (now_ms >= server->resend_at_ms) {
            for (size_t lane = 0; lane < MN_ROW_LANES; lane++) mn_rows_vacate(&server->lanes[lane]);
            server->patience_ms = MN_MIN(2 * server->patience_ms, MN_MAX_RESEND_MS);
            server->resend_at_ms = MN_NEVER;
        }
        if (server->is_attached) {
            flush_server(rows, server, outbox);
        } else if (server->resend_at_ms == MN_NEVER) {
            mn_offer_window(&rows->config, rows->batch.window, server->address, outbox);
        }
        if (server->resend_at_ms == MN_NEVER && is_awaited(server))
            server->resend_at_ms = now_ms + server->patience_ms;
    }
}

int64_t mn_rows_deadline_ms(const struct mn_rows *rows) {
    int64_t deadline_ms = MN_NEVER;
    for (size_t i = 0; i < rows->server_count; i++)
        deadline_ms = MN_MIN(deadline_ms, rows->servers[i].resend_at_ms);
    return deadline_ms;
}

static int fail_not_finite(const struct mn_rows *rows, uint32_t table, struct mn_error *err) {
    const Mn__Model *model = rows->config.layout->model;
    const Mn__Policy *policy = rows->map->policy;
    const char *name = model->tables[MN_MIN(table, model->n_tables - 1)]->name;
    if (!rows->step)
        return mn_fail(err, MN_ECLUSTER, "the first rows of %s hold NaN or infinity", name);
    return mn_fail(err, MN_ECLUSTER,
                   "training diverged at iteration %" PRIu64
                   ": the gradient of %s is NaN or infinite; try a lower learning rate",
                   rows->ticket / (policy->is_sync ? policy->workers : 1), name);
}

static void take_acknowledgement(struct mn_rows *rows, struct mn_lane *lane) {
    lane->sent_bytes += frame_bytes(lane);
    if (!lane->is_shared && lane->sent_bytes < lane->bytes) return;
    rows->unacknowledged &= ~lane->slices;
    lane->slices = 0;
    if (!is_void(rows)) mn_rows_discard(rows);
}

static int take_reply(struct mn_rows *rows, struct mn_row_server *server,
                      const struct mn_event *event, struct mn_error *err) {
    const Mn__RowReply *reply = event->message->row_reply;
    struct mn_lane *lane = &server->lanes[reply->lane % MN_ROW_LANES];
    if (!lane->request || reply->request != lane->request) return MN_OK;
    lane->request = 0;
    server->patience_ms = MN_RESEND_MS;
    server->resend_at_ms = MN_NEVER;
    server->reached = MN_MAX(server->reached, reply->reached);
    bool is_sound = true;
    if (lane->slices) {
        if (reply->has_bad_table) return fail_not_finite(rows, reply->bad_table, err);
        is_sound = !lane->returns_rows || mn_rows_take_returned(rows, lane, event);
        take_acknowledgement(rows, lane);
    } else if (!lane->pull) {
        server->owes_moment = false;
        rows->is_moment_obsolete |= reply->is_obsolete != 0;
    } else {
        is_sound = mn_rows_take_pulled(rows, server, lane, event);
    }
    if (is_sound) return MN_OK;
    return mn_fail(err, MN_ECLUSTER, "a malformed reply from %s", server->address->address);
}

int mn_rows_receive(struct mn_rows *rows, const struct mn_event *event, struct mn_error *err) {
    struct mn_row_server *server = NULL;
    for (size_t i = 0; i < rows->server_count && !server; i++)
        if (rows->servers[i].address->node == event->from) server = &rows->servers[i];
    if (!server) return MN_OK;

    const Mn__Envelope *message = event->message;
    switch (message->body_case) {
    case MN__ENVELOPE__BODY_ROW_REPLY: return take_reply(rows, server, event, err);
    case MN__ENVELOPE__BODY_ATTACHED:
        if (server->is_attached || !message->attached->is_for_rows ||
            message->attached->generation != rows->map->generation)
            return MN_OK;
        server->is_attached = true;
        server->is_shared = message->attached->is_shared;
        return MN_OK;
    case MN__ENVELOPE__BODY_REFUSAL:
        return mn_fail(err, MN_ECLUSTER, "the server at %s refused a transfer: %s",
                       server->address->address, message->refusal->reason);
    default: return MN_OK;
    }
}

bool mn_rows_is_backed_up(const struct mn_rows *rows) {
    bool is_backed_up = rows->unsent != 0;
    for (size_t i = 0; i < rows->pull_count; i++)
        is_backed_up |= rows->pulls[i]->unsent_count > 0 && !rows->pulls[i]->is_obsolete;
    for (size_t i = 0; i < rows->server_count; i++)
        for (const struct mn_lane *lane = rows->servers[i].lanes;
             lane < rows->servers[i].lanes + MN_MOMENT_LANE; lane++)
            is_backed_up |= lane->request && !lane->is_shared && lane->bytes > MN_UNREAD_BYTES;
    return is_backed_up;
}

const char *mn_rows_awaited_server(const struct mn_rows *rows) {
    for (size_t i = 0; i < rows->server_count; i++)
        if (is_awaited(&rows->servers[i])) return rows->servers[i].address->address;
    return NULL;
}
