/* A primary's conversation with tasks about rows. transfer.proto says how lanes work. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/model/row_lanes.h"
#include "server/service_parts.h"

struct mn_served_lane {
    uint64_t request;
    Mn__RowTransfer *waiting; /* a pull */
    char *bytes;              /* its ids; or the frames so far of a large push */
    size_t byte_count;
};

/* One request, and its answer under construction. */
struct call {
    struct mn_shard *shard;
    struct mn_rank *rank;
    uint64_t slices; /* that this server leads */
    const Mn__RowTransfer *transfer;
    const char *payload;
    Mn__RowReply reply;
    struct mn_letter frame;
};

static void clear_lane(struct mn_served_lane *lane) {
    mn_message_free(lane->waiting);
    free(lane->bytes);
    *lane = (struct mn_served_lane){.request = lane->request};
}

void mn_rank_forget_rows(struct mn_rank *rank) {
    for (size_t i = 0; rank->lanes && i < MN_ROW_LANES; i++) clear_lane(&rank->lanes[i]);
    free(rank->lanes);
    mn_window_free(rank->row_window);
    rank->lanes = NULL;
    rank->row_window = NULL;
}

static uint64_t led_slices(const struct mn_shard *shard) {
    uint64_t slices = 0;
    uint32_t first = shard->layout->dense_chunk_count;
    for (uint32_t chunk = first; chunk < shard->layout->chunk_count; chunk++)
        slices |= (uint64_t)(shard->chunks[chunk].requests != NULL) << (chunk - first);
    return slices;
}

static int check_chunks(const struct call *call, const uint32_t *chunks, size_t count,
                        size_t size_count, struct mn_error *err) {
    if (count > MN_ROW_CHUNKS || size_count != count)
        return mn_fail(err, MN_EINVAL, "a transfer with a wrong number of chunks or sizes");
    for (size_t i = 0; i < count; i++) {
        uint32_t slice = chunks[i] - call->shard->layout->dense_chunk_count;
        if (slice >= MN_ROW_CHUNKS || !(call->slices >> slice & 1))
            return mn_fail(err, MN_EINVAL, "row chunk %" PRIu32 " is not led by this server",
                           chunks[i]);
    }
    return MN_OK;
}

static int check_push(const struct call *call, size_t payload_bytes, size_t *total_bytes,
                      struct mn_error *err) {
    const Mn__RowPush *push = call->transfer->push;
    MN_TRY(check_chunks(call, push->chunks, push->n_chunks, push->n_sizes, err));
    for (size_t i = 1; i < push->n_chunks; i++)
        if (push->chunks[i - 1] >= push->chunks[i])
            return mn_fail(err, MN_EINVAL, "a push of rows whose chunks are not in rising order");
    if (push->step) MN_TRY(mn_shard_check_step(call->shard, push->ticket, push->step, err));
    if (push->returns_rows && !push->step)
        return mn_fail(err, MN_EINVAL, "a store returns no rows");
    bool is_shared = call->transfer->is_shared, fits = true;
    *total_bytes = 0;
    for (size_t i = 0; i < push->n_sizes && fits; i++) {
        fits = push->sizes[i] <= (is_shared ? MN_SHARED_PUSH_BYTES : UINT64_C(1) << 48) &&
               push->sizes[i] % sizeof(float) == 0;
        fits &= !push->returns_rows || push->sizes[i] <= MN_BATCH_BYTES;
        *total_bytes += is_shared ? 0 : push->sizes[i];
    }
    fits &= !push->returns_rows || *total_bytes <= MN_BATCH_BYTES;
    if (!fits || push->sent_bytes > *total_bytes ||
        payload_bytes != MN_MIN(*total_bytes - push->sent_bytes, MN_BATCH_BYTES))
        return mn_fail(err, MN_EINVAL, "a push of rows whose sizes do not fit its payload");
    return MN_OK;
}

static size_t row_count(const Mn__RowPull *pull) {
    size_t count = 0;
    for (size_t i = 0; i < pull->n_row_counts; i++) count += pull->row_counts[i];
    return count;
}

static int check_pull(const struct call *call, size_t payload_bytes, struct mn_error *err) {
    const Mn__RowTransfer *transfer = call->transfer;
    const Mn__RowPull *pull = transfer->pull;
    const Mn__Model *model = call->shard->layout->model;
    MN_TRY(check_chunks(call, pull->chunks, pull->n_chunks, pull->n_row_counts, err));
    if (pull->table >= model->n_tables)
        return mn_fail(err, MN_EINVAL, "the job has no table %" PRIu32, pull->table);
    size_t count = row_count(pull);
    bool has_buffer = transfer->lane >= MN_PUSH_LANES && transfer->lane < MN_MOMENT_LANE;
    if (count > mn_lane_rows(model->tables[pull->table]->width) ||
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
    struct mn_letter *letter =
        mn_outbox_send(outbox, call->rank->peer, MN_ENVELOPE(ROW_REPLY, row_reply, &call->reply));
    letter->payload = call->frame.payload;
    letter->payload_bytes = call->frame.payload_bytes;
    call->frame.payload = NULL;
}

enum readiness { READY, PENDING, OBSOLETE };

static enum readiness readiness_of(const struct mn_shard *shard, uint64_t slices,
                                   const Mn__Pull *moment) {
    enum readiness worst = READY;
    while (slices) {
        uint32_t chunk = shard->layout->dense_chunk_count + mn_take_slice(&slices);
        Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
        if (mn_row_chunk_has(shard->chunks[chunk].rows, moment, &reply)) continue;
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
        mn_row_chunk_scan(call->shard->chunks[pull->chunks[0]].rows, pull->moment->is_cut,
                          pull->table, pull->with_state, &call->reply.cursor, call->frame.payload);
}

static void read_rows(struct call *call) {
    const Mn__RowPull *pull = call->transfer->pull;
    size_t width = call->shard->layout->model->tables[pull->table]->width;
    struct mn_shared_pull place = {.ids = (mn_row_id *)call->payload};
    if (call->transfer->is_shared) {
        place = mn_shared_pull(call->rank->row_window, call->slices, call->transfer->lane);
    } else {
        call->frame.payload_bytes = row_count(pull) * width * sizeof(float);
        place.values = call->frame.payload = mn_resize(NULL, call->frame.payload_bytes, 1);
    }
    for (size_t i = 0; i < pull->n_chunks; i++) {
        if (pull->row_counts[i] == 0) continue;
        mn_row_chunk_pull(call->shard->chunks[pull->chunks[i]].rows, pull->moment, pull->table,
                          place.ids, pull->row_counts[i], place.values);
        place.ids += pull->row_counts[i];
        place.values += pull->row_counts[i] * width;
    }
}

/* Returns false if the pull has to wait. One that names no chunk asks about them all. */
static bool try_pull(struct call *call, struct mn_outbox *outbox) {
    const Mn__RowPull *pull = call->transfer->pull;
    uint32_t first = call->shard->layout->dense_chunk_count;
    uint64_t slices = pull->n_chunks ? 0 : call->slices;
    for (uint64_t left = pull->moment->is_cut ? slices : 0; left;)
        mn_shard_copy_rows(call->shard, first + mn_take_slice(&left), pull->moment->iteration);
    for (size_t i = 0; i < pull->n_chunks; i++) slices |= UINT64_C(1) << (pull->chunks[i] - first);

    enum readiness readiness = readiness_of(call->shard, slices, pull->moment);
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

static void wake_waiters(struct mn_shard *shard, uint64_t slices, struct mn_outbox *outbox) {
    for (struct mn_rank *rank = shard->ranks; rank < shard->ranks + shard->policy->workers; rank++)
        for (size_t i = 0; rank->lanes && i < MN_ROW_LANES; i++) {
            struct mn_served_lane *lane = &rank->lanes[i];
            if (lane->waiting &&
                try_pull(&(struct call){shard, rank, slices, lane->waiting, .payload = lane->bytes},
                         outbox))
                clear_lane(lane);
        }
}

static void make_room_for_returns(struct call *call, struct mn_row_parcel *parcels) {
    size_t count = call->transfer->push->n_chunks, starts[MN_ROW_CHUNKS + 1] = {0};
    bool is_shared = call->transfer->is_shared;
    for (size_t i = 0; i < count && !is_shared; i++)
        starts[i + 1] =
            starts[i] + mn_payload_values(parcels[i].push.payload, parcels[i].push.bytes);
    call->frame.payload_bytes = starts[count] * sizeof(float);
    if (!is_shared) call->frame.payload = mn_resize(NULL, call->frame.payload_bytes, 1);
    for (size_t i = 0; i < count; i++)
        parcels[i].push.returned =
            is_shared ? mn_shared_return(call->rank->row_window,
                                         parcels[i].chunk - call->shard->layout->dense_chunk_count)
                      : (float *)call->frame.payload + starts[i];
}

static int apply_push(struct call *call, struct mn_outbox *outbox, struct mn_error *err) {
    struct mn_shard *shard = call->shard;
    const Mn__RowPush *message = call->transfer->push;
    struct mn_row_parcel parcels[MN_ROW_CHUNKS];
    uint64_t progress[MN_ROW_CHUNKS];
    for (size_t i = 0, offset = 0; i < message->n_chunks; offset += message->sizes[i++]) {
        uint32_t chunk = message->chunks[i];
        struct mn_row_push push = {message->ticket, message->step, "", .bytes = message->sizes[i]};
        if (call->transfer->is_shared)
            push.payload =
                mn_shared_push(call->rank->row_window, chunk - shard->layout->dense_chunk_count);
        else if (push.bytes)
            push.payload = call->payload + offset;
        parcels[i] = (struct mn_row_parcel){chunk, push, .reply = {MN_MESSAGE(chunk_reply)}};
        progress[i] = mn_row_chunk_progress(shard->chunks[chunk].rows);
    }
    if (message->returns_rows) make_room_for_returns(call, parcels);
    MN_TRY(
        mn_shard_deliver_rows(&(struct mn_row_delivery){shard, message->n_chunks, parcels}, err));
    bool has_advanced = false;
    for (size_t i = 0; i < message->n_chunks; i++) {
        const Mn__ChunkReply *entry = &parcels[i].reply;
        /* Memory has run out, and the scheduler will say so. */
        if (entry->outcome == MN__CHUNK_REPLY__OUTCOME__NOTHING) return MN_OK;
        has_advanced |= mn_row_chunk_progress(shard->chunks[parcels[i].chunk].rows) != progress[i];
        if (entry->outcome != MN__CHUNK_REPLY__OUTCOME__NOT_FINITE) continue;
        call->reply.has_bad_table = true;
        call->reply.bad_table = entry->bad_tensor;
    }
    /* Whoever closes a round need not ask whether it is closed. */
    bool closes_round = has_advanced && shard->policy->is_sync;
    Mn__Pull next = {MN_MESSAGE(pull), message->ticket / shard->policy->workers + 1};
    call->reply.has_reached = closes_round && readiness_of(shard, call->slices, &next) == READY;
    call->reply.reached = next.iteration;
    answer(call, outbox);
    if (has_advanced && shard->has_waiting_rows) wake_waiters(shard, call->slices, outbox);
    return MN_OK;
}

/* A frame that is sent again replaces itself. The last one is followed by nothing until it has been
 * answered, so the frames are kept until the lane's next push. */
static int take_frame(struct call *call, struct mn_served_lane *lane, size_t frame_bytes,
                      size_t total_bytes, struct mn_outbox *outbox, struct mn_error *err) {
    size_t offset = call->transfer->push->sent_bytes;
    if (offset > lane->byte_count)
        return mn_fail(err, MN_EINVAL, "a push of rows with a gap in it");
    char *bytes = realloc(lane->bytes, offset + frame_bytes + 1);
    if (!bytes)
        return mn_fail(err, MN_ENOMEM, "out of memory: a push of %.1f MB to one row chunk",
                       (double)total_bytes / 1e6);
    if (frame_bytes) memcpy(bytes + offset, call->payload, frame_bytes);
    call->payload = lane->bytes = bytes;
    lane->byte_count = offset + frame_bytes;
    if (lane->byte_count == total_bytes) return apply_push(call, outbox, err);
    answer(call, outbox);
    return MN_OK;
}

static int serve(struct call *call, size_t payload_bytes, size_t total_bytes,
                 struct mn_outbox *outbox, struct mn_error *err) {
    const Mn__RowTransfer *transfer = call->transfer;
    struct mn_rank *rank = call->rank;
    if (transfer->is_shared && !rank->row_window)
        return mn_fail(err, MN_EINVAL, "a transfer through shared memory that was never attached");
    if (!rank->lanes) rank->lanes = mn_alloc(MN_ROW_LANES, sizeof *rank->lanes);
    struct mn_served_lane *lane = &rank->lanes[transfer->lane];
    if (transfer->request <= lane->request) return MN_OK;
    lane->request = transfer->request;
    if (lane->waiting || !transfer->push || !transfer->push->sent_bytes) clear_lane(lane);

    if (transfer->push)
        return payload_bytes < total_bytes
                   ? take_frame(call, lane, payload_bytes, total_bytes, outbox, err)
                   : apply_push(call, outbox, err);
    if (try_pull(call, outbox)) return MN_OK;
    call->shard->has_waiting_rows = true;
    lane->waiting = mn_message_copy(transfer);
    lane->bytes = mn_copy_bytes(call->payload, payload_bytes);
    return MN_OK;
}

int mn_shard_transfer_rows(struct mn_shard *shard, const struct mn_event *event,
                           struct mn_outbox *outbox, struct mn_error *err) {
    const Mn__RowTransfer *transfer = event->message->row_transfer;
    struct call call = {shard, NULL, led_slices(shard), transfer,
                        .payload = (const char *)event->payload};
    MN_TRY(mn_shard_check_sender(shard, transfer->sender, err));
    if (!call.slices || transfer->lane >= MN_ROW_LANES || !transfer->push == !transfer->pull)
        return mn_fail(err, MN_EINVAL, "a transfer of rows that this server has no lane for");
    size_t total_bytes = 0;
    MN_TRY(transfer->push ? check_push(&call, event->payload_bytes, &total_bytes, err)
                          : check_pull(&call, event->payload_bytes, err));
    call.rank = mn_shard_greet(shard, transfer->sender, event->from);
    if (!call.rank) return MN_OK;

    size_t first_reply = outbox->letter_count;
    int code = serve(&call, event->payload_bytes, total_bytes, outbox, err);
    mn_forwarder_hold(shard->forwarder, outbox, first_reply);
    free(call.frame.payload); /* if there was no answer */
    return code;
}
