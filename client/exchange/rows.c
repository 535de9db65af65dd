/* A slice is a row chunk, numbered from 0. */
#include "client/exchange/rows.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/exchange/row_batch.h"
#include "lib/base/memory.h"

/* Enough for a server's threads to share, and little enough that a pull finds the rows cached. */
enum { SHARED_BATCH_BYTES = 3 * MN_BATCH_BYTES };

enum { PREFETCH_ROWS = 8, CACHE_LINE_VALUES = 16, PREFETCH_VALUES = 128 };

/* Some of one slice's distinct ids. */
struct id_run {
    uint32_t slice, start, count;
};

/* A link is 1 + an index into the pull's `runs`, or 0. */
struct unsent_run {
    struct id_run run;
    uint32_t next;
};

struct mn_row_pull {
    Mn__Pull moment;
    uint32_t table, width;
    uint64_t earlier_batch; /* the push that it must not overtake */
    struct mn_row_ids sorted;
    bool matches_push; /* that push has the same ids, so its replies can bring the rows */
    float *values;
    struct unsent_run *runs;
    uint32_t *unsent; /* a link for each slice */
    size_t run_count, unsent_count, missing_runs;
    bool is_obsolete;

    bool is_scan;
    struct mn_row_scan scan;
    void *segment;
    size_t segment_bytes;
};

struct sent_run {
    struct mn_row_pull *pull;
    struct id_run run;
};

struct lane {
    uint64_t request; /* 0 if the lane is free */
    bool is_shared;

    size_t bytes; /* of a push, or of a pull's answer */

    uint16_t slices[MN_BATCH_CHUNKS]; /* of a push */
    size_t slice_count, sent_bytes;
    bool returns_rows;

    struct mn_row_pull *pull; /* the first of its pulls, which all have one moment */
    struct sent_run *runs;
    size_t run_count, id_count;
};

struct server {
    struct mn_server_peer *peer;
    uint16_t *slices; /* that it leads, in rising order */
    size_t slice_count;
    size_t next_slice; /* those before it are acknowledged, or in a lane */
    uint64_t reached;  /* a round that all of them have come to */
    bool owes_moment;
    struct lane lanes[MN_ROW_LANES];
};

struct mn_rows {
    struct mn_peers peers;
    const struct mn_layout *layout;
    struct server *servers; /* for each peer */

    struct mn_row_batch batch;
    uint64_t batch_number, ticket;
    Mn__Step *step;                  /* NULL for a store */
    bool is_owed[MN_MAX_ROW_CHUNKS]; /* each slice's acknowledgement */
    size_t unacknowledged;
    Mn__Phase phase;
    bool is_staged[MN_MAX_ROW_CHUNKS];
    size_t unstaged;

    struct mn_row_pull **pulls; /* oldest first */
    size_t pull_count;
    bool holds_pulls;

    Mn__Pull moment;
    bool has_moment, is_moment_obsolete;
    size_t owing_servers; /* with `owes_moment` */
};

/* Lanes */

static void want(struct mn_row_pull *pull, struct id_run run) {
    MN_APPEND(pull->runs, pull->run_count, (struct unsent_run){run, pull->unsent[run.slice]});
    pull->unsent[run.slice] = (uint32_t)pull->run_count;
    pull->unsent_count++;
}

static struct id_run *first_unsent(const struct mn_row_pull *pull, uint32_t slice) {
    return pull->unsent[slice] ? &pull->runs[pull->unsent[slice] - 1].run : NULL;
}

static void drop_first_unsent(struct mn_row_pull *pull, uint32_t slice) {
    pull->unsent[slice] = pull->runs[pull->unsent[slice] - 1].next;
    pull->unsent_count--;
}

/* Gives up the lane's request, and puts its runs back among those that their pulls have to send.
 * The server may still write the lane's values, but only before those of its next request. */
static void vacate(struct lane *lane) {
    while (lane->run_count > 0) {
        const struct sent_run *last = &lane->runs[--lane->run_count];
        want(last->pull, last->run);
    }
    free(lane->runs);
    lane->runs = NULL;
    lane->pull = NULL;
    lane->request = 0;
}

static struct mn_packet *send_in_lane(struct mn_rows *rows, struct server *server,
                                      struct lane *lane, Mn__RowTransfer transfer,
                                      struct mn_outbox *outbox) {
    assert(!lane->request);
    lane->request = mn_peers_next_request(&rows->peers);
    Mn__RowTransfer message = {MN_MESSAGE(row_transfer),
                               .sender = &rows->peers.config.sender,
                               .lane = (uint32_t)(lane - server->lanes),
                               .request = lane->request,
                               .is_shared = lane->is_shared,
                               .push = transfer.push,
                               .pull = transfer.pull};
    struct mn_packet *packet = mn_outbox_send_to_server(
        outbox, server->peer->address, MN_ENVELOPE(ROW_TRANSFER, row_transfer, &message), NULL, 0);
    packet->is_near = lane->is_shared;
    return packet;
}

/* Pushes and stores */

static bool is_noop(const struct mn_rows *rows) {
    return rows->step && rows->step->is_noop;
}

static int check_addition(const struct mn_rows *rows, uint32_t table, struct mn_error *err) {
    if (table >= rows->layout->model->n_tables)
        return mn_fail(err, MN_EINVAL, "no table %" PRIu32, table);
    if (!rows->peers.map || rows->unacknowledged)
        return mn_fail(err, MN_EINVAL, "rows were given while the servers were not ready for them");
    return MN_OK;
}

int mn_rows_add(struct mn_rows *rows, uint32_t table, size_t count, const uint64_t *ids,
                const float *gradients, struct mn_error *err) {
    MN_TRY(check_addition(rows, table, err));
    struct mn_row_list list = {table, rows->layout->model->tables[table]->width, count, ids,
                               gradients};
    return mn_row_batch_add(&rows->batch, &list, err);
}

int mn_rows_set(struct mn_rows *rows, uint32_t table, size_t count, const uint64_t *ids,
                const float *values, bool with_state, struct mn_error *err) {
    MN_TRY(check_addition(rows, table, err));
    const Mn__Table *declared = rows->layout->model->tables[table];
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
    return is_noop(rows) ? 0 : rows->batch.payloads[slice].bytes;
}

static void begin_phase(struct mn_rows *rows, Mn__Phase phase) {
    rows->phase = phase;
    for (size_t i = 0; i < rows->peers.count; i++) rows->servers[i].next_slice = 0;
    mn_peers_wake_all(&rows->peers);
}

static bool awaits_answer(const struct mn_rows *rows, uint32_t slice) {
    return rows->is_owed[slice] && !(rows->phase == MN__PHASE__STAGE && rows->is_staged[slice]);
}

/* A ticket of a term that is over is not sent: the scheduler has forgotten its lease. */
static void begin_batch(struct mn_rows *rows, uint64_t term) {
    bool is_sent = rows->peers.map && term == rows->peers.map->term;
    rows->batch_number++;
    rows->unacknowledged = 0;
    for (size_t slice = 0; slice < rows->batch.slice_count; slice++) {
        rows->is_owed[slice] = is_sent && (rows->step || rows->batch.payloads[slice].bytes > 0);
        rows->unacknowledged += rows->is_owed[slice];
    }
    begin_phase(rows, MN__PHASE__APPLY);
    if (!is_noop(rows)) mn_rows_discard(rows);
}

void mn_rows_push(struct mn_rows *rows, uint64_t term, uint64_t ticket, const Mn__Step *step) {
    Mn__Step for_tables = *step;
    for_tables.n_skipped = 0;
    mn_message_free(rows->step);
    rows->step = mn_message_copy(&for_tables);
    rows->ticket = ticket;
    begin_batch(rows, term);
}

void mn_rows_stage(struct mn_rows *rows) {
    assert(rows->step && rows->step->has_whole);
    if (rows->unacknowledged == 0) return;
    rows->phase = MN__PHASE__STAGE;
    rows->unstaged = rows->unacknowledged;
    memset(rows->is_staged, 0, rows->batch.slice_count * sizeof *rows->is_staged);
}

bool mn_rows_is_staging(const struct mn_rows *rows) {
    return rows->phase == MN__PHASE__STAGE;
}

static void forget_push(struct mn_rows *rows) {
    rows->phase = MN__PHASE__APPLY;
    rows->unacknowledged = 0;
    memset(rows->is_owed, 0, sizeof rows->is_owed);
    if (!is_noop(rows)) mn_rows_discard(rows);
}

void mn_rows_end_staging(struct mn_rows *rows, bool commits) {
    assert(rows->phase == MN__PHASE__STAGE && rows->unstaged == 0);
    begin_phase(rows, MN__PHASE__COMMIT);
    if (!commits) forget_push(rows);
}

size_t mn_rows_unanswered(const struct mn_rows *rows) {
    return rows->phase == MN__PHASE__STAGE ? rows->unstaged : rows->unacknowledged;
}

void mn_rows_hold_pulls(struct mn_rows *rows, bool holds) {
    if (rows->holds_pulls && !holds) mn_peers_wake_all(&rows->peers);
    rows->holds_pulls = holds;
}

void mn_rows_store(struct mn_rows *rows, uint64_t term) {
    mn_message_free(rows->step);
    rows->step = NULL;
    begin_batch(rows, term);
}

bool mn_rows_is_acknowledged(const struct mn_rows *rows) {
    return rows->unacknowledged == 0;
}

/* Pulls and scans */

uint32_t mn_rows_slice_count(const struct mn_rows *rows) {
    return rows->layout->row_chunk_count;
}

static struct mn_row_pull *begin(struct mn_rows *rows, struct mn_row_pull contents) {
    struct mn_row_pull *pull = mn_copy_bytes(&contents, sizeof contents);
    pull->earlier_batch = rows->batch_number;
    pull->unsent = mn_alloc(mn_rows_slice_count(rows), sizeof *pull->unsent);
    MN_APPEND(rows->pulls, rows->pull_count, pull);
    mn_peers_wake_all(&rows->peers);
    return pull;
}

/* In sync mode the rows are due only when the round has closed. */
static bool matches_push(const struct mn_rows *rows, const struct mn_row_pull *pull) {
    return rows->unacknowledged && rows->step && !rows->step->is_noop && !pull->moment.is_cut &&
           !rows->peers.map->policy->is_sync &&
           mn_row_batch_has_ids(&rows->batch, pull->table, &pull->sorted);
}

/* The pull, if any, that the replies to the push under way can answer. */
static struct mn_row_pull *matching_pull(const struct mn_rows *rows, uint32_t table) {
    for (size_t i = 0; i < rows->pull_count; i++) {
        struct mn_row_pull *pull = rows->pulls[i];
        if (pull->matches_push && pull->table == table &&
            pull->earlier_batch == rows->batch_number && !pull->is_obsolete)
            return pull;
    }
    return NULL;
}

/* Whether every row of the push under way is wanted back. */
static bool are_rows_wanted_back(const struct mn_rows *rows) {
    for (uint32_t table = 0; table < rows->layout->model->n_tables; table++)
        if (rows->batch.has_gradient[table] && !matching_pull(rows, table)) return false;
    return rows->step && !rows->step->is_noop;
}

int mn_rows_pull(struct mn_rows *rows, const Mn__Pull *moment, uint32_t table, size_t count,
                 const uint64_t *ids, float *values, struct mn_row_pull **out,
                 struct mn_error *err) {
    const Mn__Model *model = rows->layout->model;
    if (table >= model->n_tables) return mn_fail(err, MN_EINVAL, "no table %u", table);
    struct mn_row_ids sorted = {0};
    if (mn_row_ids_are_of(&rows->batch.latest_ids, count, ids)) {
        sorted = rows->batch.latest_ids;
        rows->batch.latest_ids = (struct mn_row_ids){0};
    } else {
        MN_TRY(mn_row_ids_sort(count, ids, mn_rows_slice_count(rows), &sorted, err));
    }
    struct mn_row_pull *pull = *out =
        begin(rows, (struct mn_row_pull){*moment, table, model->tables[table]->width,
                                         .sorted = sorted, .values = values});
    for (uint32_t slice = 0; slice < sorted.slice_count; slice++) {
        uint32_t start = sorted.starts[slice], end = sorted.starts[slice + 1];
        if (start < end) want(pull, (struct id_run){slice, start, end - start});
    }
    pull->missing_runs = pull->unsent_count;
    pull->matches_push = matches_push(rows, pull);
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
    want(pull, (struct id_run){.slice = scan->slice % mn_rows_slice_count(rows)});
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

static bool carries(const struct lane *lane, const struct mn_row_pull *pull) {
    for (size_t i = 0; i < lane->run_count; i++)
        if (lane->runs[i].pull == pull) return true;
    return false;
}

void mn_rows_end_pull(struct mn_rows *rows, struct mn_row_pull *pull) {
    if (!pull) return;
    /* Its other runs are in lanes. */
    for (size_t i = 0; pull->missing_runs > pull->unsent_count && i < rows->peers.count; i++)
        for (size_t lane = MN_PUSH_LANES; lane < MN_MOMENT_LANE; lane++)
            if (carries(&rows->servers[i].lanes[lane], pull)) vacate(&rows->servers[i].lanes[lane]);
    mn_peers_wake_all(&rows->peers);
    size_t kept = 0;
    for (size_t i = 0; i < rows->pull_count; i++)
        if (rows->pulls[i] != pull) rows->pulls[kept++] = rows->pulls[i];
    rows->pull_count = kept;
    mn_row_ids_release(&pull->sorted);
    free(pull->runs);
    free(pull->unsent);
    free(pull->segment);
    free(pull);
}

static void set_owing(struct mn_rows *rows, struct server *server, bool owes_moment) {
    rows->owing_servers = rows->owing_servers - server->owes_moment + owes_moment;
    server->owes_moment = owes_moment;
}

enum mn_rows_progress mn_rows_reach(struct mn_rows *rows, const Mn__Pull *moment) {
    if (!rows->peers.map) return MN_ROWS_WAITING;
    if (!moment->is_cut && !rows->peers.map->policy->is_sync && moment->iteration == 0)
        return MN_ROWS_DONE;
    bool is_new = !rows->has_moment || rows->moment.iteration != moment->iteration ||
                  rows->moment.is_cut != moment->is_cut;
    for (size_t i = 0; is_new && i < rows->peers.count; i++) {
        struct server *server = &rows->servers[i];
        set_owing(rows, server, moment->is_cut || server->reached < moment->iteration);
        server->lanes[MN_MOMENT_LANE].request = 0;
        mn_peers_wake(&rows->peers, i);
    }
    bool is_waiting = rows->owing_servers > 0;
    rows->is_moment_obsolete &= !is_new;
    rows->moment =
        (Mn__Pull){MN_MESSAGE(pull), .iteration = moment->iteration, .is_cut = moment->is_cut};
    /* A cut may be released and taken again, so its answer is given only once. */
    rows->has_moment = is_waiting || !moment->is_cut;
    if (is_waiting) return MN_ROWS_WAITING;
    return rows->is_moment_obsolete ? MN_ROWS_OBSOLETE : MN_ROWS_DONE;
}

/* Sending */

/* Gives a free lane the server's next slices that can share a message. */
static void fill_push_lane(struct mn_rows *rows, struct server *server, struct lane *lane) {
    lane->bytes = lane->sent_bytes = 0;
    for (; server->next_slice < server->slice_count && lane->slice_count < MN_BATCH_CHUNKS;
         server->next_slice++) {
        uint16_t slice = server->slices[server->next_slice];
        if (!awaits_answer(rows, slice)) continue;
        size_t bytes = bytes_to_send(rows, slice);
        bool is_shared =
            server->peer->state == MN_PEER_BY_MEMORY && !rows->batch.payloads[slice].spilled;
        if (lane->slice_count &&
            (is_shared != lane->is_shared ||
             lane->bytes + bytes > (is_shared ? SHARED_BATCH_BYTES : MN_BATCH_BYTES)))
            break;
        lane->is_shared = is_shared;
        lane->slices[lane->slice_count++] = slice;
        lane->bytes += bytes;
    }
}

static size_t frame_bytes(const struct mn_rows *rows, const struct lane *lane) {
    if (rows->phase == MN__PHASE__COMMIT) return 0;
    return lane->is_shared ? 0 : MN_MIN(lane->bytes - lane->sent_bytes, MN_BATCH_BYTES);
}

/* Only a slice that has the lane to itself takes more than one frame. */
static void send_push(struct mn_rows *rows, struct server *server, struct lane *lane,
                      struct mn_outbox *outbox) {
    uint32_t chunks[MN_BATCH_CHUNKS];
    uint64_t sizes[MN_BATCH_CHUNKS];
    struct iovec spans[MN_BATCH_CHUNKS];
    size_t count = 0, room = frame_bytes(rows, lane);
    lane->returns_rows =
        lane->bytes > 0 && rows->phase != MN__PHASE__STAGE && are_rows_wanted_back(rows);
    for (; count < lane->slice_count; count++) {
        uint32_t slice = lane->slices[count];
        chunks[count] = rows->layout->dense_chunk_count + slice;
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
                        .returns_rows = lane->returns_rows,
                        .has_phase = rows->phase != MN__PHASE__APPLY,
                        .phase = rows->phase};
    send_in_lane(rows, server, lane, (Mn__RowTransfer){.push = &push}, outbox);
    mn_outbox_gather(outbox, spans, count);
}

static uint64_t awaited_round(const struct mn_row_pull *pull) {
    return pull->moment.iteration == UINT64_MAX ? 0 : pull->moment.iteration;
}

/* Pulls for a later round give way: it cannot come before this one has been answered. */
static struct lane *find_lane(struct server *server, const struct mn_row_pull *pull) {
    struct lane *latest = &server->lanes[MN_PUSH_LANES];
    for (struct lane *lane = latest; lane < server->lanes + MN_MOMENT_LANE; lane++) {
        if (!lane->pull) return lane;
        if (awaited_round(lane->pull) > awaited_round(latest->pull)) latest = lane;
    }
    if (awaited_round(latest->pull) <= awaited_round(pull)) return NULL;
    vacate(latest);
    return latest;
}

/* A pull waits until the push before it is acknowledged. Sent sooner, it could overtake a push that
 * is lost or late. */
static struct id_run *sendable_run(const struct mn_rows *rows, const struct mn_row_pull *pull,
                                   uint32_t slice) {
    bool is_behind_push = pull->earlier_batch == rows->batch_number && rows->is_owed[slice];
    return is_behind_push || rows->holds_pulls ? NULL : first_unsent(pull, slice);
}

static bool wants_from(const struct mn_rows *rows, const struct mn_row_pull *pull,
                       const struct server *server) {
    for (size_t i = 0; pull->unsent_count && !pull->is_obsolete && i < server->slice_count; i++)
        if (sendable_run(rows, pull, server->slices[i])) return true;
    return false;
}

static size_t room_for_rows(const struct lane *lane, const struct mn_row_pull *pull) {
    return MN_MIN(MN_LANE_IDS - lane->id_count,
                  (MN_BATCH_BYTES - lane->bytes) / (pull->width * sizeof(float)));
}

/* Adds as many of the pull's runs as fit. */
static void fill_pull_lane(const struct mn_rows *rows, const struct server *server,
                           struct lane *lane, struct mn_row_pull *pull) {
    size_t room = room_for_rows(lane, pull);
    for (size_t i = 0; i < server->slice_count && room > 0;) {
        struct id_run *run = sendable_run(rows, pull, server->slices[i]);
        if (!run) {
            i++;
            continue;
        }
        uint32_t taken = (uint32_t)MN_MIN(run->count, room);
        MN_APPEND(lane->runs, lane->run_count,
                  (struct sent_run){pull, {run->slice, run->start, taken}});
        room -= taken;
        lane->id_count += taken;
        lane->bytes += (size_t)taken * pull->width * sizeof(float);
        run->start += taken;
        run->count -= taken;
        if (run->count > 0)
            pull->missing_runs++;
        else
            drop_first_unsent(pull, run->slice);
    }
}

static bool can_share_lane(const struct mn_row_pull *first, const struct mn_row_pull *other) {
    return !first->is_scan && !other->is_scan && !other->is_obsolete && other->unsent_count &&
           first->moment.iteration == other->moment.iteration &&
           !first->moment.is_cut == !other->moment.is_cut;
}

static struct mn_shared_pull shared_part(const struct mn_rows *rows, const struct server *server,
                                         const struct lane *lane) {
    return mn_shared_pull(rows->batch.region, server->slices[0], (uint32_t)(lane - server->lanes));
}

/* Sends the pull at that place, and what fits of the later ones. */
static void send_pull(struct mn_rows *rows, struct server *server, struct lane *lane, size_t place,
                      struct mn_outbox *outbox) {
    struct mn_row_pull *pull = lane->pull = rows->pulls[place];
    lane->bytes = lane->id_count = 0;
    lane->is_shared = server->peer->state == MN_PEER_BY_MEMORY && !pull->is_scan;
    fill_pull_lane(rows, server, lane, pull);
    for (size_t i = place + 1; i < rows->pull_count; i++)
        if (can_share_lane(pull, rows->pulls[i]))
            fill_pull_lane(rows, server, lane, rows->pulls[i]);

    size_t count = lane->run_count, id_bytes = lane->id_count * sizeof(uint64_t);
    uint32_t *chunks = mn_resize(NULL, 3 * count, sizeof *chunks);
    uint32_t *counts = chunks + count, *tables = counts + count;
    void *payload = lane->is_shared || !id_bytes ? NULL : mn_resize(NULL, id_bytes, 1);
    mn_row_id *ids = lane->is_shared ? shared_part(rows, server, lane).ids : payload;
    bool is_mixed = false;
    for (size_t i = 0, at = 0; i < count; at += counts[i++]) {
        const struct sent_run *each = &lane->runs[i];
        chunks[i] = rows->layout->dense_chunk_count + each->run.slice;
        counts[i] = each->run.count;
        tables[i] = each->pull->table;
        is_mixed |= tables[i] != pull->table;
        if (ids && counts[i])
            memcpy(ids + at, each->pull->sorted.ids + each->run.start, counts[i] * sizeof *ids);
    }
    Mn__RowPull message = {MN_MESSAGE(row_pull),
                           .moment = &pull->moment,
                           .table = pull->table,
                           .n_chunks = count,
                           .chunks = chunks,
                           .n_row_counts = count,
                           .row_counts = counts,
                           .n_tables = is_mixed ? count : 0,
                           .tables = tables,
                           .has_cursor = pull->is_scan,
                           .cursor = pull->scan.cursor,
                           .has_with_state = pull->is_scan,
                           .with_state = pull->scan.with_state};
    struct mn_packet *packet =
        send_in_lane(rows, server, lane, (Mn__RowTransfer){.pull = &message}, outbox);
    packet->payload = payload;
    packet->payload_bytes = payload ? id_bytes : 0;
    free(chunks);
}

static void send_pulls(struct mn_rows *rows, struct server *server, struct mn_outbox *outbox) {
    for (size_t i = 0; i < rows->pull_count; i++) {
        struct mn_row_pull *pull = rows->pulls[i];
        for (struct lane *lane; wants_from(rows, pull, server) && (lane = find_lane(server, pull));)
            send_pull(rows, server, lane, i, outbox);
    }
}

static void send_ready(void *owner, size_t peer, struct mn_outbox *outbox) {
    struct mn_rows *rows = owner;
    struct server *server = &rows->servers[peer];
    for (struct lane *lane = server->lanes; lane < server->lanes + MN_PUSH_LANES; lane++) {
        if (!lane->slice_count) fill_push_lane(rows, server, lane);
        if (lane->slice_count && !lane->request) send_push(rows, server, lane, outbox);
    }
    send_pulls(rows, server, outbox);
    struct lane *lane = &server->lanes[MN_MOMENT_LANE];
    if (server->owes_moment && !lane->request) {
        lane->is_shared = server->peer->state == MN_PEER_BY_MEMORY;
        Mn__RowPull pull = {MN_MESSAGE(row_pull), .moment = &rows->moment};
        send_in_lane(rows, server, lane, (Mn__RowTransfer){.pull = &pull}, outbox);
    }
}

static bool has_requests_out(const void *owner, size_t peer) {
    const struct mn_rows *rows = owner;
    for (size_t i = 0; i < MN_ROW_LANES; i++)
        if (rows->servers[peer].lanes[i].request) return true;
    return false;
}

static bool is_backed_up(const void *owner, size_t peer) {
    const struct mn_rows *rows = owner;
    const struct server *server = &rows->servers[peer];
    if (rows->unacknowledged && server->next_slice < server->slice_count) return true;
    for (size_t i = 0; i < rows->pull_count; i++)
        for (size_t j = 0; !rows->pulls[i]->is_obsolete && j < server->slice_count; j++)
            if (first_unsent(rows->pulls[i], server->slices[j])) return true;
    for (const struct lane *lane = server->lanes; lane < server->lanes + MN_MOMENT_LANE; lane++)
        if (lane->request && !lane->is_shared && lane->bytes > MN_UNREAD_BYTES) return true;
    return false;
}

/* A push lane keeps its slices, and so sends the same frame again. */
static void requeue(void *owner, size_t peer) {
    struct mn_rows *rows = owner;
    for (size_t i = 0; i < MN_ROW_LANES; i++) vacate(&rows->servers[peer].lanes[i]);
}

/* Replies */

/* Copies each row to every place that asked for it. */
static void deliver(const struct mn_row_pull *pull, struct id_run run, const float *values) {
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
    const struct id_run *run = first_unsent(pull, slice);
    if (!run) return;
    deliver(pull, *run, values);
    drop_first_unsent(pull, slice);
    pull->missing_runs--;
}

/* This and the next two return false if the reply is malformed. */
static bool take_returned(struct mn_rows *rows, const struct lane *lane,
                          const struct mn_event *event) {
    size_t taken = 0;
    struct mn_row_pull *pulls[MN_MAX_TABLES];
    for (uint32_t table = 0; table < rows->layout->model->n_tables; table++)
        pulls[table] = matching_pull(rows, table);
    for (size_t i = 0; i < lane->slice_count; i++) {
        uint32_t slice = lane->slices[i];
        const char *pushed = mn_row_batch_payload(&rows->batch, slice);
        size_t offset = 0, bytes = rows->batch.payloads[slice].bytes;
        size_t count = mn_payload_values(pushed, bytes);
        if (!lane->is_shared && (taken + count) * sizeof(float) > event->payload_bytes)
            return false;
        if (count == 0) continue;
        const float *values =
            lane->is_shared ? mn_shared_return(rows->batch.region, slice) : event->payload + taken;
        taken += count;
        for (struct mn_segment segment; mn_segment_next(pushed, bytes, &offset, &segment);) {
            if (pulls[segment.table]) deliver_slice(pulls[segment.table], slice, values);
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

static bool take_pulled(struct mn_rows *rows, const struct server *server, struct lane *lane,
                        const struct mn_event *event) {
    struct mn_row_pull *pull = lane->pull;
    if (event->message->row_reply->is_obsolete) {
        for (size_t i = 0; i < lane->run_count; i++) lane->runs[i].pull->is_obsolete = true;
    } else if (pull->is_scan) {
        if (!take_scanned(pull, rows->layout->model, event)) return false;
    } else {
        if (event->payload_bytes != (lane->is_shared ? 0 : lane->bytes)) return false;
        const float *values =
            lane->is_shared ? shared_part(rows, server, lane).values : event->payload;
        for (size_t i = 0; i < lane->run_count; i++) {
            const struct sent_run *each = &lane->runs[i];
            deliver(each->pull, each->run, values);
            values += (size_t)each->run.count * each->pull->width;
        }
    }
    while (lane->run_count > 0) {
        struct mn_row_pull *answered = lane->runs[--lane->run_count].pull;
        assert(answered->missing_runs > answered->unsent_count);
        answered->missing_runs--;
    }
    vacate(lane);
    return true;
}

static int fail_not_finite(const struct mn_rows *rows, uint32_t table, struct mn_error *err) {
    const Mn__Model *model = rows->layout->model;
    const char *name = model->tables[MN_MIN(table, model->n_tables - 1)]->name;
    if (!rows->step)
        return mn_fail(err, MN_ECLUSTER, "the first rows of %s hold NaN or infinity", name);
    return mn_peers_fail_diverged(&rows->peers, rows->ticket, name, err);
}

static void take_acknowledgement(struct mn_rows *rows, struct lane *lane) {
    lane->sent_bytes += frame_bytes(rows, lane);
    if (frame_bytes(rows, lane) > 0) return;
    while (lane->slice_count > 0 && rows->phase == MN__PHASE__STAGE) {
        rows->is_staged[lane->slices[--lane->slice_count]] = true;
        rows->unstaged--;
    }
    while (lane->slice_count > 0) {
        bool *is_owed = &rows->is_owed[lane->slices[--lane->slice_count]];
        rows->unacknowledged -= *is_owed;
        *is_owed = false;
    }
    if (!is_noop(rows)) mn_rows_discard(rows);
}

/* Only the answer to a lane's latest request counts, and only once. */
static int take_reply(void *owner, size_t peer, const struct mn_event *event,
                      struct mn_error *err) {
    struct mn_rows *rows = owner;
    struct server *server = &rows->servers[peer];
    const Mn__RowReply *reply = event->message->row_reply;
    struct lane *lane = &server->lanes[reply->lane % MN_ROW_LANES];
    if (!lane->request || reply->request != lane->request) return MN_OK;
    lane->request = 0;
    mn_peer_note_answer(server->peer);
    server->reached = MN_MAX(server->reached, reply->reached);
    bool is_sound = true;
    if (lane->slice_count) {
        if (reply->has_bad_table) return fail_not_finite(rows, reply->bad_table, err);
        is_sound = !lane->returns_rows || reply->lacks_rows || take_returned(rows, lane, event);
        take_acknowledgement(rows, lane);
    } else if (!lane->pull) {
        set_owing(rows, server, false);
        rows->is_moment_obsolete |= reply->is_obsolete != 0;
    } else {
        is_sound = take_pulled(rows, server, lane, event);
    }
    return is_sound ? MN_OK : mn_peer_fail_malformed(server->peer, err);
}

/* The servers */

struct mn_rows *mn_rows_new(const struct mn_exchange_config *config) {
    static const struct mn_peer_traffic traffic = {
        true, false, has_requests_out, is_backed_up, requeue, send_ready, take_reply};
    struct mn_rows *rows = mn_alloc(1, sizeof *rows);
    rows->peers = (struct mn_peers){.config = *config, .traffic = &traffic, .owner = rows};
    rows->layout = config->layout;
    return rows;
}

static void free_servers(struct mn_rows *rows) {
    for (size_t i = 0; i < rows->peers.count; i++) free(rows->servers[i].slices);
    free(rows->servers);
}

void mn_rows_free(struct mn_rows *rows) {
    if (!rows) return;
    while (rows->pull_count > 0) mn_rows_end_pull(rows, rows->pulls[0]);
    mn_row_batch_release(&rows->batch);
    mn_message_free(rows->step);
    free_servers(rows);
    mn_peers_release(&rows->peers);
    free(rows->pulls);
    free(rows);
}

/* Rows that are not sent yet may go under a later ticket, and a store needs no ticket. */
static void forget_term(struct mn_rows *rows) {
    for (size_t i = 0; i < rows->pull_count; i++)
        rows->pulls[i]->is_obsolete |=
            !rows->peers.map->is_rebuildable || rows->pulls[i]->moment.is_cut;
    rows->has_moment = false;
    if (rows->step && rows->unacknowledged) forget_push(rows);
}

/* All that is unanswered goes again, to the new primaries. The shared memory is new each time, so a
 * server that still serves the old map can touch nothing that is in use. */
int mn_rows_adopt(struct mn_rows *rows, const Mn__ShardMap *map, struct mn_error *err) {
    if (rows->peers.map && map->generation <= rows->peers.map->generation) return MN_OK;
    MN_TRY(mn_layout_check_map(rows->layout, map, err));
    MN_TRY(mn_row_batch_renew(&rows->batch, mn_rows_slice_count(rows), err));
    if (rows->peers.map && rows->peers.map->term != map->term) forget_term(rows);
    if (rows->peers.map && rows->peers.map->era != map->era) rows->phase = MN__PHASE__APPLY;
    for (size_t i = 0; i < rows->peers.count; i++) requeue(rows, i);
    free_servers(rows);
    rows->owing_servers = 0;
    mn_peers_adopt(&rows->peers, map, rows->batch.region);
    rows->servers = mn_alloc(rows->peers.count, sizeof *rows->servers);
    for (size_t slice = 0; slice < rows->batch.slice_count; slice++) {
        uint32_t peer = rows->peers.primaries[slice];
        rows->servers[peer].peer = &rows->peers.list[peer];
        MN_APPEND(rows->servers[peer].slices, rows->servers[peer].slice_count, (uint16_t)slice);
        set_owing(rows, &rows->servers[peer], rows->has_moment);
    }
    return MN_OK;
}

struct mn_peers *mn_rows_peers(struct mn_rows *rows) {
    return rows ? &rows->peers : NULL;
}

const char *mn_rows_awaited_server(const struct mn_rows *rows) {
    for (size_t i = 0; i < rows->peers.count; i++)
        if (rows->peers.list[i].state == MN_PEER_ATTACHING || has_requests_out(rows, i))
            return rows->peers.list[i].address->address;
    return NULL;
}
