#include "server/rows/row_service.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/model/row_lanes.h"
#include "server/rows/row_buffer.h"

/* A byte of scattered rows takes as long as so many of a dense chunk. */
enum { ROW_EFFORT = 12 };

/* Pages of a task's region count as the server's own while it has them mapped. All tasks' together
 * may take so much of the rows' limit; those of a larger push are let go after it. */
enum { LIMIT_FOR_SHARED_BYTE = 16, LEAST_KEPT_SHARED_BYTES = 64 << 10 };

struct lane {
    uint64_t request;            /* the latest */
    Mn__RowTransfer *waiting;    /* a pull */
    char *ids;                   /* its payload */
    struct mn_row_buffer frames; /* so far, of a large push */
};

struct mn_row_service {
    struct mn_service_config config;
    const struct mn_layout *layout;
    uint32_t *led; /* the row chunks that it leads, in rising order */
    size_t led_count;
    struct mn_row_pool *pool; /* theirs */
    struct lane **lanes;      /* each rank's; NULL until it has sent rows */
    bool has_waiters;         /* some pull has had to wait */
};

/* One request, and its answer under construction. */
struct call {
    struct mn_row_service *service;
    const struct mn_rank *rank;
    const Mn__RowTransfer *transfer;
    const char *payload;
    Mn__RowReply reply;
    struct mn_packet frame;
    void *buffers[MN_BATCH_CHUNKS]; /* for a commit, with what was staged */
};

/* What a push, or with no step a store, does to one chunk. */
struct item {
    uint32_t chunk;
    struct mn_row_chunk *rows;
    struct mn_row_push push;
    uint64_t earlier_iteration;
    bool needs_journal; /* for a follower that is being filled */
    Mn__ChunkReply reply;
    struct mn_row_bytes journal;
};

struct mn_row_service *mn_row_service_new(const struct mn_service_config *config) {
    struct mn_row_service *service = mn_alloc(1, sizeof *service);
    *service = (struct mn_row_service){
        *config, config->rules->layout,
        .lanes = mn_alloc(config->rules->policy->workers, sizeof *service->lanes)};
    uint32_t first = service->layout->dense_chunk_count;
    for (uint32_t chunk = first; chunk < service->layout->chunk_count; chunk++)
        if (config->chunks[chunk].is_led) MN_APPEND(service->led, service->led_count, chunk);
    if (service->led_count) service->pool = mn_row_chunk_pool(config->chunks[service->led[0]].rows);
    return service;
}

static void clear_lane(const struct mn_row_service *service, struct lane *lane) {
    mn_message_free(lane->waiting);
    free(lane->ids);
    mn_row_buffer_release(&lane->frames, service->pool);
    *lane = (struct lane){.request = lane->request};
}

void mn_row_service_forget(struct mn_row_service *service, uint32_t rank) {
    for (size_t i = 0; service->lanes[rank] && i < MN_ROW_LANES; i++)
        clear_lane(service, &service->lanes[rank][i]);
    free(service->lanes[rank]);
    service->lanes[rank] = NULL;
}

void mn_row_service_free(struct mn_row_service *service) {
    if (!service) return;
    for (uint32_t rank = 0; rank < service->config.rules->policy->workers; rank++)
        mn_row_service_forget(service, rank);
    free(service->lanes);
    free(service->led);
    free(service);
}

static struct mn_row_chunk *chunk_at(const struct mn_row_service *service, uint32_t chunk) {
    assert(service->config.chunks[chunk].is_led);
    return service->config.chunks[chunk].rows;
}

static int check_chunks(const struct call *call, const uint32_t *chunks, size_t count,
                        size_t size_count, struct mn_error *err) {
    if (count > (call->transfer->pull ? MN_LANE_IDS : MN_BATCH_CHUNKS) || size_count != count)
        return mn_fail(err, MN_EINVAL, "a transfer with a wrong number of chunks or sizes");
    for (size_t i = 0; i < count; i++) {
        uint32_t slice = chunks[i] - call->service->layout->dense_chunk_count;
        if (slice >= call->service->layout->row_chunk_count ||
            !call->service->config.chunks[chunks[i]].is_led)
            return mn_fail(err, MN_EINVAL, "row chunk %" PRIu32 " is not led by this server",
                           chunks[i]);
    }
    return MN_OK;
}

/* Of a whole push. */
static size_t unshared_bytes(const Mn__RowTransfer *transfer) {
    size_t bytes = 0;
    for (size_t i = 0; !transfer->is_shared && i < transfer->push->n_sizes; i++)
        bytes += transfer->push->sizes[i];
    return bytes;
}

static size_t bytes_in_messages(const Mn__RowTransfer *transfer) {
    return transfer->push->phase == MN__PHASE__COMMIT ? 0 : unshared_bytes(transfer);
}

static int check_push(const struct call *call, size_t payload_bytes, struct mn_error *err) {
    const Mn__RowPush *push = call->transfer->push;
    MN_TRY(check_chunks(call, push->chunks, push->n_chunks, push->n_sizes, err));
    for (size_t i = 1; i < push->n_chunks; i++)
        if (push->chunks[i - 1] >= push->chunks[i])
            return mn_fail(err, MN_EINVAL, "a push of rows whose chunks are not in rising order");
    MN_TRY(mn_service_check_phase(&call->service->config, push->phase, push->step,
                                  push->returns_rows, err));
    if (push->returns_rows && !push->step)
        return mn_fail(err, MN_EINVAL, "a store returns no rows");
    bool is_shared = call->transfer->is_shared, fits = true;
    size_t total_bytes = bytes_in_messages(call->transfer);
    for (size_t i = 0; i < push->n_sizes && fits; i++) {
        fits = push->sizes[i] <= (is_shared ? MN_SHARED_PUSH_BYTES : UINT64_C(1) << 48) &&
               push->sizes[i] % sizeof(float) == 0;
        fits &= !push->returns_rows || push->sizes[i] <= MN_BATCH_BYTES;
    }
    fits &= !push->returns_rows || unshared_bytes(call->transfer) <= MN_BATCH_BYTES;
    if (!fits || push->sent_bytes > total_bytes ||
        payload_bytes != MN_MIN(total_bytes - push->sent_bytes, MN_BATCH_BYTES))
        return mn_fail(err, MN_EINVAL, "a push of rows whose sizes do not fit its payload");
    return MN_OK;
}

static size_t row_count(const Mn__RowPull *pull) {
    size_t count = 0;
    for (size_t i = 0; i < pull->n_row_counts; i++) count += pull->row_counts[i];
    return count;
}

static uint32_t table_at(const Mn__RowPull *pull, size_t place) {
    return pull->n_tables ? pull->tables[place] : pull->table;
}

/* Of the answer. */
static size_t value_count(const Mn__RowPull *pull, const Mn__Model *model) {
    size_t count = 0;
    for (size_t i = 0; i < pull->n_row_counts; i++)
        count += (size_t)pull->row_counts[i] * model->tables[table_at(pull, i)]->width;
    return count;
}

static int check_pull(const struct call *call, size_t payload_bytes, struct mn_error *err) {
    const Mn__RowTransfer *transfer = call->transfer;
    const Mn__RowPull *pull = transfer->pull;
    const Mn__Model *model = call->service->layout->model;
    MN_TRY(check_chunks(call, pull->chunks, pull->n_chunks, pull->n_row_counts, err));
    if (pull->n_tables && pull->n_tables != pull->n_chunks)
        return mn_fail(err, MN_EINVAL, "a pull with a wrong number of tables");
    uint32_t highest = pull->table;
    for (size_t i = 0; i < pull->n_tables; i++) highest = MN_MAX(highest, pull->tables[i]);
    if (highest >= model->n_tables)
        return mn_fail(err, MN_EINVAL, "the job has no table %" PRIu32, highest);
    size_t count = row_count(pull);
    bool has_buffer = transfer->lane >= MN_PUSH_LANES && transfer->lane < MN_MOMENT_LANE;
    if (count > MN_LANE_IDS || value_count(pull, model) > MN_BATCH_BYTES / sizeof(float) ||
        payload_bytes != (transfer->is_shared ? 0 : count * sizeof(uint64_t)) ||
        (transfer->is_shared && pull->n_chunks && !has_buffer))
        return mn_fail(err, MN_EINVAL, "a pull of %zu rows that does not fit its lane", count);
    if (pull->has_cursor && pull->n_chunks != 1)
        return mn_fail(err, MN_EINVAL, "a scan must be of one chunk");
    return MN_OK;
}

static void answer(struct call *call, struct mn_outbox *outbox) {
    call->reply.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&mn__row_reply__descriptor);
    call->reply.lane = call->transfer->lane;
    call->reply.request = call->transfer->request;
    struct mn_packet *packet =
        mn_outbox_send(outbox, call->rank->peer, MN_ENVELOPE(ROW_REPLY, row_reply, &call->reply));
    packet->payload = call->frame.payload;
    packet->payload_bytes = call->frame.payload_bytes;
    call->frame.payload = NULL;
}

enum readiness { READY, PENDING, OBSOLETE };

static enum readiness readiness_of(const struct mn_row_service *service, const uint32_t *chunks,
                                   size_t count, const Mn__Pull *moment) {
    enum readiness worst = READY;
    for (size_t i = 0; i < count; i++) {
        Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
        if (mn_row_chunk_has(chunk_at(service, chunks[i]), moment, &reply)) continue;
        if (reply.delivery == MN__CHUNK_REPLY__DELIVERY__OBSOLETE) return OBSOLETE;
        worst = PENDING;
    }
    return worst;
}

static void scan(struct call *call) {
    const Mn__RowPull *pull = call->transfer->pull;
    call->reply.has_cursor = true;
    call->reply.cursor = pull->cursor;
    call->frame.payload = mn_resize(NULL, MN_BATCH_BYTES, 1);
    call->frame.payload_bytes =
        mn_row_chunk_scan(chunk_at(call->service, pull->chunks[0]), pull->moment->is_cut,
                          pull->table, pull->with_state, &call->reply.cursor, call->frame.payload);
}

/* Where a pull's ids are, and in shared memory its values. */
static struct mn_shared_pull place_of(const struct call *call) {
    if (!call->transfer->is_shared)
        return (struct mn_shared_pull){.ids = (mn_row_id *)call->payload};
    uint32_t first_slice = call->service->led[0] - call->service->layout->dense_chunk_count;
    return mn_shared_pull(call->rank->row_region, first_slice, call->transfer->lane);
}

/* So that the disk fetches them side by side, and while the pull waits for its round. */
static void expect_pulled_rows(const struct call *call) {
    const Mn__RowPull *pull = call->transfer->pull;
    if (!pull->n_chunks || pull->has_cursor || !mn_row_pool_needs_disk(call->service->pool)) return;
    const mn_row_id *ids = place_of(call).ids;
    for (size_t i = 0; i < pull->n_chunks; i++) {
        if (pull->row_counts[i] == 0) continue;
        mn_row_chunk_expect(chunk_at(call->service, pull->chunks[i]), table_at(pull, i), ids,
                            pull->row_counts[i]);
        ids += pull->row_counts[i];
    }
}

/* From the entry at `first`, whose ids those are. Returns the entry after the last that it did. */
static size_t warm(const struct call *call, size_t first, const mn_row_id *ids) {
    const Mn__RowPull *pull = call->transfer->pull;
    struct mn_row_warmer warmer;
    warmer.count = 0;
    size_t end = first;
    for (; end < pull->n_chunks; ids += pull->row_counts[end++])
        if (!mn_row_chunk_warm(chunk_at(call->service, pull->chunks[end]), table_at(pull, end), ids,
                               pull->row_counts[end], &warmer))
            break;
    mn_row_warmer_run(&warmer);
    return end;
}

static void read_rows(struct call *call) {
    const Mn__RowPull *pull = call->transfer->pull;
    const Mn__Model *model = call->service->layout->model;
    struct mn_shared_pull place = place_of(call);
    if (!call->transfer->is_shared) {
        call->frame.payload_bytes = value_count(pull, model) * sizeof(float);
        place.values = call->frame.payload = mn_resize(NULL, call->frame.payload_bytes, 1);
    }
    for (size_t i = 0, warmed = 0; i < pull->n_chunks; i++) {
        if (pull->row_counts[i] == 0) continue;
        if (i >= warmed && pull->n_tables) warmed = warm(call, i, place.ids);
        uint32_t table = table_at(pull, i);
        mn_row_chunk_pull(chunk_at(call->service, pull->chunks[i]), pull->moment, table, place.ids,
                          pull->row_counts[i], place.values);
        place.ids += pull->row_counts[i];
        place.values += (size_t)pull->row_counts[i] * model->tables[table]->width;
    }
}

/* Returns false if the pull has to wait. One that names no chunk asks about them all. */
static bool try_pull(struct call *call, struct mn_outbox *outbox) {
    const Mn__RowPull *pull = call->transfer->pull;
    const uint32_t *chunks = pull->n_chunks ? pull->chunks : call->service->led;
    size_t count = pull->n_chunks ? pull->n_chunks : call->service->led_count;
    for (size_t i = 0; pull->moment->is_cut && !pull->n_chunks && i < count; i++) {
        uint32_t chunk = chunks[i];
        Mn__Change copy = {MN_MESSAGE(change), .kind = MN__CHANGE__KIND__COPY, .chunk = chunk,
                           .number = pull->moment->iteration};
        if (mn_row_chunk_copy(chunk_at(call->service, chunk), copy.number))
            mn_forwarder_record(call->service->config.forwarder, copy, NULL);
    }

    enum readiness readiness = readiness_of(call->service, chunks, count, pull->moment);
    if (readiness == PENDING) return false;
    if (readiness == OBSOLETE)
        call->reply.has_is_obsolete = call->reply.is_obsolete = true;
    else if (pull->has_cursor)
        scan(call);
    else if (pull->n_chunks > 0)
        read_rows(call);
    answer(call, outbox);
    return true;
}

static void wake_waiters(struct mn_row_service *service, struct mn_outbox *outbox) {
    for (uint32_t rank = 0; rank < service->config.rules->policy->workers; rank++)
        for (size_t i = 0; service->lanes[rank] && i < MN_ROW_LANES; i++) {
            struct lane *lane = &service->lanes[rank][i];
            if (!lane->waiting) continue;
            struct call call = {service, &service->config.ranks[rank], lane->waiting,
                                .payload = lane->ids};
            if (try_pull(&call, outbox)) clear_lane(service, lane);
        }
}

static void make_room_for_returns(struct call *call, struct item *items) {
    size_t count = call->transfer->push->n_chunks, starts[MN_BATCH_CHUNKS + 1] = {0};
    bool is_shared = call->transfer->is_shared;
    for (size_t i = 0; i < count && !is_shared; i++)
        starts[i + 1] = starts[i] + mn_payload_values(items[i].push.payload, items[i].push.bytes);
    call->frame.payload_bytes = starts[count] * sizeof(float);
    if (!is_shared) call->frame.payload = mn_resize(NULL, call->frame.payload_bytes, 1);
    for (size_t i = 0; i < count; i++)
        items[i].push.returned =
            is_shared ? mn_shared_return(call->rank->row_region,
                                         items[i].chunk - call->service->layout->dense_chunk_count)
                      : (float *)call->frame.payload + starts[i];
}

/* Touches only the item's own chunk, and the pool, and so can be done on any thread. If memory runs
 * out, the outcome stays NOTHING. */
static void update_chunk(void *context, size_t index, float *scratch) {
    (void)scratch;
    struct item *item = (struct item *)context + index;
    struct mn_row_records *records = mn_row_chunk_records(item->rows);
    struct mn_error err;
    if (item->needs_journal) mn_row_records_begin_journal(records);
    mn_row_chunk_push(item->rows, &item->push, &item->reply, &err);
    if (item->needs_journal)
        item->journal.data = mn_row_records_end_journal(records, &item->journal.count);
}

/* Staging: see staging.h */

static bool is_finite(const struct mn_row_push *push, uint32_t *bad_table) {
    struct mn_segment segment;
    for (size_t at = 0; mn_segment_next(push->payload, push->bytes, &at, &segment);) {
        if (isfinite(mn_squared_norm((size_t)segment.count * segment.row_values, segment.values)))
            continue;
        *bad_table = segment.table;
        return false;
    }
    return true;
}

static void stage(struct call *call, const struct item *items) {
    const struct mn_service_config *config = &call->service->config;
    const Mn__RowPush *message = call->transfer->push;
    uint32_t rank = call->transfer->sender->rank;
    for (const struct item *item = items; item < items + message->n_chunks; item++) {
        if (mn_tickets_have(mn_row_chunk_tickets(item->rows), message->ticket)) continue;
        call->reply.has_bad_table = !is_finite(&item->push, &call->reply.bad_table);
        if (call->reply.has_bad_table) return;
        mn_staging_put(config->chunks[item->chunk].staging, rank,
                       (struct mn_staged){message->step->whole, message->ticket, message->step,
                                          item->push.bytes},
                       item->push.payload,
                       call->transfer->is_shared ? call->rank->row_region : NULL);
        mn_forwarder_record_staged(config->forwarder, item->chunk, rank);
    }
}

static struct mn_row_push staged_push(const struct mn_staging *staging, uint32_t rank,
                                      void **buffer) {
    const struct mn_staged *staged = mn_staging_entry(staging, rank);
    return (struct mn_row_push){staged->ticket, staged->step,
                                mn_staging_values(staging, rank, buffer), .bytes = staged->bytes};
}

/* Gives a commit's `push` what was staged. That of a repeat is gone, and with it the ids. */
static int take_staged(struct call *call, size_t place, struct mn_row_push *push,
                       struct mn_error *err) {
    const struct mn_held_chunk *held =
        &call->service->config.chunks[call->transfer->push->chunks[place]];
    uint32_t rank = call->transfer->sender->rank;
    const struct mn_staged *staged = mn_staging_find(held->staging, rank, push->step->whole);
    if (staged && staged->bytes == push->bytes) {
        *push = staged_push(held->staging, rank, &call->buffers[place]);
        return MN_OK;
    }
    MN_TRY(mn_tickets_check(mn_row_chunk_tickets(held->rows), push->ticket, err));
    if (staged || !mn_tickets_have(mn_row_chunk_tickets(held->rows), push->ticket))
        return mn_fail(err, MN_EINVAL, "a commit of rows that were not staged");
    push->bytes = 0;
    call->reply.has_lacks_rows = call->reply.lacks_rows = true;
    return MN_OK;
}

/* After update_chunk. A follower that is complete has the rows already. */
static void end_commit(struct mn_row_service *service, uint32_t rank, const struct item *item) {
    struct mn_staging *staging = service->config.chunks[item->chunk].staging;
    uint64_t name = item->push.step->whole;
    if (!mn_staging_find(staging, rank, name)) return;
    mn_staging_close(staging, rank, name);
    Mn__Change change = {MN_MESSAGE(change), .kind = MN__CHANGE__KIND__COMMIT, .chunk = item->chunk,
                         .has_rank = true, .rank = rank};
    if (item->reply.outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED)
        mn_forwarder_record_rows(service->config.forwarder, change, &(struct mn_row_push){0},
                                 item->journal);
    else
        mn_forwarder_record_staged(service->config.forwarder, item->chunk, rank);
}

/* Rows in shared memory are checked again, since their task could still write to them. */
int mn_row_service_commit(struct mn_row_service *service, uint32_t chunk, uint32_t rank,
                          struct mn_error *err) {
    void *buffer;
    struct item item = {chunk, chunk_at(service, chunk),
                        staged_push(service->config.chunks[chunk].staging, rank, &buffer),
                        .needs_journal = mn_forwarder_is_filling(service->config.forwarder, chunk),
                        .reply = {MN_MESSAGE(chunk_reply)}};
    bool is_sound = mn_row_chunk_check_push(item.rows, &item.push, err) == MN_OK;
    if (is_sound) update_chunk(&item, 0, NULL);
    end_commit(service, rank, &item);
    free(item.journal.data);
    free(buffer);
    if (!is_sound || item.reply.outcome != MN__CHUNK_REPLY__OUTCOME__NOTHING) return MN_OK;
    return mn_row_records_no_room(mn_row_chunk_records(item.rows), err);
}

static void expect_pushed_rows(const struct item *item) {
    struct mn_segment rows;
    for (size_t at = 0; mn_segment_next(item->push.payload, item->push.bytes, &at, &rows);)
        mn_row_chunk_expect(item->rows, rows.table, rows.ids, rows.count);
}

static void let_shared_pages_go(const struct call *call, const struct item *item) {
    const struct mn_row_service *service = call->service;
    size_t places = 2 * service->led_count * service->config.rules->policy->workers;
    size_t kept = MN_MAX(mn_row_pool_limit(service->pool) / LIMIT_FOR_SHARED_BYTE / places,
                         LEAST_KEPT_SHARED_BYTES);
    if (!call->transfer->is_shared || item->push.bytes <= kept) return;
    /* A fault maps some neighbours too. */
    size_t bytes = item->push.bytes + LEAST_KEPT_SHARED_BYTES;
    uint32_t slice = item->chunk - service->layout->dense_chunk_count;
    mn_shared_pages_rest(mn_shared_push(call->rank->row_region, slice),
                         MN_MIN(bytes, MN_SHARED_PUSH_BYTES));
    if (item->push.returned)
        mn_shared_pages_rest(item->push.returned, MN_MIN(bytes, MN_RETURN_BYTES));
}

/* Check, update each chunk, forward the changes, and reply. */
static int apply_push(struct call *call, struct mn_outbox *outbox, struct mn_error *err) {
    struct mn_row_service *service = call->service;
    const Mn__RowPush *message = call->transfer->push;
    struct item items[MN_BATCH_CHUNKS];
    size_t offset = 0;
    for (size_t i = 0; i < message->n_chunks; offset += message->sizes[i++]) {
        uint32_t chunk = message->chunks[i];
        struct mn_row_chunk *rows = chunk_at(service, chunk);
        struct mn_row_push push = {message->ticket, message->step, "", .bytes = message->sizes[i]};
        if (message->phase == MN__PHASE__COMMIT)
            MN_TRY(take_staged(call, i, &push, err));
        else if (call->transfer->is_shared)
            push.payload =
                mn_shared_push(call->rank->row_region, chunk - service->layout->dense_chunk_count);
        else if (push.bytes)
            push.payload = call->payload + offset;
        MN_TRY(mn_row_chunk_check_push(rows, &push, err));
        items[i] = (struct item){chunk, rows, push, .reply = {MN_MESSAGE(chunk_reply)}};
        items[i].earlier_iteration = mn_row_chunk_tickets(rows)->iteration;
        items[i].needs_journal = mn_forwarder_is_filling(service->config.forwarder, chunk);
    }
    if (message->phase == MN__PHASE__STAGE) {
        stage(call, items);
        answer(call, outbox);
        return MN_OK;
    }
    if (message->returns_rows) make_room_for_returns(call, items);
    for (size_t i = 0; i < message->n_chunks && mn_row_pool_needs_disk(service->pool); i++)
        expect_pushed_rows(&items[i]);
    mn_update_threads_run(service->config.threads,
                          &(struct mn_update_work){update_chunk, items, message->n_chunks,
                                                   ROW_EFFORT * offset, NULL});

    int code = MN_OK;
    bool has_advanced = false;
    for (struct item *item = items; item < items + message->n_chunks; item++) {
        if (message->phase == MN__PHASE__COMMIT)
            end_commit(service, call->transfer->sender->rank, item);
        if (item->reply.outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED &&
            message->phase == MN__PHASE__APPLY) {
            Mn__Change change = {
                MN_MESSAGE(change),
                .kind = message->step ? MN__CHANGE__KIND__PUSH : MN__CHANGE__KIND__STORE,
                .chunk = item->chunk, .number = message->ticket, .step = message->step};
            mn_forwarder_record_rows(service->config.forwarder, change, &item->push, item->journal);
        } else if (item->reply.outcome == MN__CHUNK_REPLY__OUTCOME__NOT_FINITE) {
            call->reply.has_bad_table = true;
            call->reply.bad_table = item->reply.bad_tensor;
        } else if (item->reply.outcome == MN__CHUNK_REPLY__OUTCOME__NOTHING) {
            code = mn_row_records_no_room(mn_row_chunk_records(item->rows), err);
        }
        has_advanced |= mn_row_chunk_tickets(item->rows)->iteration != item->earlier_iteration;
        free(item->journal.data);
        let_shared_pages_go(call, item);
    }
    MN_TRY(code);

    /* Whoever closes a round need not ask whether it is closed. */
    bool closes_round = has_advanced && service->config.rules->policy->is_sync;
    Mn__Pull next = {MN_MESSAGE(pull),
                     .iteration = message->ticket / service->config.rules->policy->workers + 1};
    call->reply.has_reached =
        closes_round && readiness_of(service, service->led, service->led_count, &next) == READY;
    call->reply.reached = next.iteration;
    answer(call, outbox);
    if (has_advanced && service->has_waiters) wake_waiters(service, outbox);
    return MN_OK;
}

/* A frame that is sent again replaces itself. The last one is followed by nothing until it has been
 * answered, so the frames are kept until the lane's next push. */
static int take_frame(struct call *call, struct lane *lane, size_t frame_bytes, size_t total_bytes,
                      struct mn_outbox *outbox, struct mn_error *err) {
    size_t offset = call->transfer->push->sent_bytes;
    if (offset > lane->frames.count)
        return mn_fail(err, MN_EINVAL, "a push of rows with a gap in it");
    lane->frames.count = offset;
    struct mn_row_service *service = call->service;
    if (!mn_row_buffer_append(&lane->frames, service->pool, call->payload, frame_bytes))
        return mn_row_records_no_room(mn_row_chunk_records(chunk_at(service, service->led[0])),
                                      err);
    call->payload = lane->frames.data;
    if (lane->frames.count < total_bytes) {
        answer(call, outbox);
        return MN_OK;
    }
    int code = apply_push(call, outbox, err);
    mn_row_buffer_rest(&lane->frames);
    return code;
}

static int serve(struct call *call, size_t payload_bytes, size_t total_bytes,
                 struct mn_outbox *outbox, struct mn_error *err) {
    const Mn__RowTransfer *transfer = call->transfer;
    if (transfer->is_shared && !call->rank->row_region)
        return mn_fail(err, MN_EINVAL, "a transfer through shared memory that was never attached");
    struct lane **lanes = &call->service->lanes[transfer->sender->rank];
    if (!*lanes) *lanes = mn_alloc(MN_ROW_LANES, sizeof **lanes);
    struct lane *lane = &(*lanes)[transfer->lane];
    /* A late or repeated request is dropped unanswered: the task numbers each resend anew, and by
     * now it may be using the lane's shared memory for something else. */
    if (transfer->request <= lane->request) return MN_OK;
    lane->request = transfer->request;
    if (lane->waiting || !transfer->push || !transfer->push->sent_bytes)
        clear_lane(call->service, lane);

    if (transfer->push)
        return payload_bytes < total_bytes
                   ? take_frame(call, lane, payload_bytes, total_bytes, outbox, err)
                   : apply_push(call, outbox, err);
    expect_pulled_rows(call);
    if (try_pull(call, outbox)) return MN_OK;
    call->service->has_waiters = true;
    lane->waiting = mn_message_copy(transfer);
    lane->ids = mn_copy_bytes(call->payload, payload_bytes);
    return MN_OK;
}

int mn_row_service_check(struct mn_row_service *service, const struct mn_event *event,
                         struct mn_error *err) {
    const Mn__RowTransfer *transfer = event->message->row_transfer;
    struct call call = {service, .transfer = transfer};
    if (!service->led_count || transfer->lane >= MN_ROW_LANES || !transfer->push == !transfer->pull)
        return mn_fail(err, MN_EINVAL, "a transfer of rows that this server has no lane for");
    return transfer->push ? check_push(&call, event->payload_bytes, err)
                          : check_pull(&call, event->payload_bytes, err);
}

int mn_row_service_receive(struct mn_row_service *service, const struct mn_event *event,
                           struct mn_outbox *outbox, struct mn_error *err) {
    const Mn__RowTransfer *transfer = event->message->row_transfer;
    struct call call = {service, &service->config.ranks[transfer->sender->rank], transfer,
                        .payload = (const char *)event->payload};
    size_t total_bytes = transfer->push ? bytes_in_messages(transfer) : 0;
    int code = serve(&call, event->payload_bytes, total_bytes, outbox, err);
    free(call.frame.payload); /* if there was no answer */
    for (size_t i = 0; transfer->push && i < transfer->push->n_chunks; i++) free(call.buffers[i]);
    return code;
}
