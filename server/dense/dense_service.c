#include "server/dense/dense_service.h"

#include <assert.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/model/held_weights.h"
#include "lib/model/pull_format.h"
#include "server/hyperparameters.h"

enum { WRITING_SLOTS = 16 /* more than there are threads */ };

/* The latest request of one rank for one chunk. */
struct request {
    uint64_t task, number;
    uint64_t iteration, pulled_version;
    uint32_t plane;
    bool is_cut, is_shared, follows_push, takes_encoded, takes_ready, is_waiting;
};

/* The values that a rank has been sent for pulls that had to wait for one iteration. */
struct wakes {
    uint64_t iteration;
    size_t bytes;
};

struct mn_dense_service {
    struct mn_service_config config;
    const struct mn_layout *layout;
    struct request **requests;     /* for each chunk that it leads, one for each rank */
    struct wakes *wakes;           /* for each rank */
    float *scratch;                /* room for one chunk's values */
    uint32_t slots[WRITING_SLOTS]; /* the first chunks that it leads: see held_weights.h */
    _Atomic uint32_t busy_slots;   /* a bit for each */
};

/* A reply under construction. */
struct batch {
    struct mn_outbox *outbox;
    uint64_t peer;
    Mn__ChunkReply entries[MN_BATCH_CHUNKS];
    size_t count;
    struct iovec spans[MN_BATCH_CHUNKS];
    size_t span_count, payload_bytes;
    char *room; /* for values that lie nowhere else, at their place in the payload */
};

struct mn_dense_service *mn_dense_service_new(const struct mn_service_config *config) {
    const struct mn_layout *layout = config->rules->layout;
    struct mn_dense_service *service = mn_alloc(1, sizeof *service);
    *service = (struct mn_dense_service){
        *config, layout, .requests = mn_alloc(layout->dense_chunk_count, sizeof *service->requests),
        .wakes = mn_alloc(config->rules->policy->workers, sizeof *service->wakes),
        .scratch = mn_alloc(layout->chunk_values, sizeof(float))};
    for (uint32_t index = 0, led = 0; index < layout->dense_chunk_count; index++) {
        if (!config->chunks[index].is_led) continue;
        service->requests[index] = mn_alloc(config->rules->policy->workers, sizeof(struct request));
        if (led < WRITING_SLOTS) service->slots[led++] = index;
    }
    return service;
}

void mn_dense_service_free(struct mn_dense_service *service) {
    if (!service) return;
    for (uint32_t i = 0; i < service->layout->dense_chunk_count; i++) free(service->requests[i]);
    free(service->requests);
    free(service->wakes);
    free(service->scratch);
    free(service);
}

static Mn__Phase phase_of(const Mn__Transfer *transfer) {
    return transfer->push ? transfer->push->phase : MN__PHASE__APPLY;
}

static size_t incoming_bytes(const struct mn_dense_service *service, const Mn__Transfer *transfer,
                             uint32_t index) {
    if (transfer->has_store_plane)
        return mn_layout_chunk_values(service->layout, index) * sizeof(float);
    bool is_inline = transfer->push && !transfer->is_shared && !transfer->push->step->is_noop &&
                     phase_of(transfer) != MN__PHASE__COMMIT;
    return is_inline ? mn_layout_push_bytes(service->layout, index) : 0;
}

int mn_dense_service_check(const struct mn_dense_service *service, const struct mn_event *event,
                           struct mn_error *err) {
    const Mn__Transfer *transfer = event->message->transfer;
    const Mn__Push *push = transfer->push;
    const Mn__Pull *pull = transfer->pull;
    if (transfer->n_chunks > MN_BATCH_CHUNKS ||
        (push && push->n_pulled_versions != transfer->n_chunks))
        return mn_fail(err, MN_EINVAL, "a transfer with a wrong number of chunks or versions");
    size_t states = mn_layout_planes(service->layout) - 1;
    if ((transfer->has_store_plane && (transfer->store_plane > states || push)) ||
        (pull && pull->plane > (transfer->is_shared ? 0 : states)))
        return mn_fail(err, MN_EINVAL, "a transfer of a plane that cannot be moved that way");
    if (transfer->offer && (!service->config.is_rebuildable || !transfer->has_store_plane ||
                            transfer->store_plane != 0 || transfer->n_chunks != 1 || pull))
        return mn_fail(err, MN_EINVAL, "an offer of weights that has no place here");
    if (push && !mn_hyperparameters_are_sound(service->config.rules, push->step))
        return mn_fail(err, MN_EINVAL,
                       "ticket %" PRIu64 " lacks a group, or has a rate, momentum or decay that "
                       "would make the weights infinite",
                       push->ticket);
    if (push)
        MN_TRY(
            mn_service_check_phase(&service->config, push->phase, push->step, pull != NULL, err));

    size_t bytes = 0;
    for (size_t i = 0; i < transfer->n_chunks; i++) {
        uint32_t index = transfer->chunks[i];
        if (index >= service->layout->dense_chunk_count || !service->requests[index])
            return mn_fail(err, MN_EINVAL, "chunk %" PRIu32 " is not led by this server", index);
        const struct mn_chunk *chunk = service->config.chunks[index].dense;
        if (push) MN_TRY(mn_tickets_check(mn_chunk_tickets(chunk), push->ticket, err));
        bytes += incoming_bytes(service, transfer, index);
    }
    if (bytes != event->payload_bytes)
        return mn_fail(err, MN_EINVAL, "a payload of %zu bytes where %zu belong",
                       event->payload_bytes, bytes);
    return MN_OK;
}

static void flush(struct batch *batch) {
    if (batch->count == 0) return;
    Mn__ChunkReply *entries[MN_BATCH_CHUNKS];
    for (size_t i = 0; i < batch->count; i++) entries[i] = &batch->entries[i];
    Mn__TransferReply reply = {MN_MESSAGE(transfer_reply), .n_chunks = batch->count,
                               .chunks = entries};
    struct mn_packet *packet = mn_outbox_send(batch->outbox, batch->peer,
                                              MN_ENVELOPE(TRANSFER_REPLY, transfer_reply, &reply));
    for (size_t i = 0; i < batch->count; i++) mn_message_free(batch->entries[i].held);
    if (batch->room) {
        for (size_t i = 0, at = 0; i < batch->span_count; at += batch->spans[i++].iov_len)
            if (batch->spans[i].iov_base != batch->room + at)
                memcpy(batch->room + at, batch->spans[i].iov_base, batch->spans[i].iov_len);
        packet->payload = batch->room;
        packet->payload_bytes = batch->payload_bytes;
    } else {
        mn_outbox_gather(batch->outbox, batch->spans, batch->span_count);
    }
    batch->room = NULL;
    batch->count = batch->span_count = batch->payload_bytes = 0;
}

static struct iovec *add_span(struct batch *batch, const void *values, size_t bytes) {
    if (batch->payload_bytes + bytes > MN_BATCH_BYTES) flush(batch);
    batch->payload_bytes += bytes;
    batch->spans[batch->span_count] = (struct iovec){(void *)values, bytes};
    return &batch->spans[batch->span_count++];
}

/* Room for the next chunk's values. */
static void *extend_payload(struct batch *batch, size_t bytes, size_t chunk_bytes) {
    struct iovec *span = add_span(batch, NULL, bytes);
    if (!batch->room)
        batch->room = mn_resize(NULL, MN_MIN(chunk_bytes * MN_BATCH_CHUNKS, MN_BATCH_BYTES), 1);
    return span->iov_base = batch->room + batch->payload_bytes - bytes;
}

/* The lowest free slot is taken, so there are never more in use than chunks being served. */
static void write_held(struct mn_dense_service *service, struct mn_region *region, uint32_t index,
                       const float *values, const struct mn_chunk_version *version) {
    uint32_t slot = 0;
    while (atomic_fetch_or(&service->busy_slots, 1U << slot) >> slot & 1) slot++;
    assert(slot < WRITING_SLOTS);
    mn_held_weights_write(region, service->layout, index, values, version, service->slots[slot]);
    atomic_fetch_and(&service->busy_slots, ~(1U << slot));
}

/* A round's close answers every task at once, which would queue a copy of the shard for each. So
 * past a window's worth, a task is only told to ask again, and its own window then sets the pace.
 */
static bool must_ask_again(struct mn_dense_service *service, uint32_t rank,
                           const struct request *request, size_t bytes) {
    struct wakes *wakes = &service->wakes[rank];
    if (wakes->iteration != request->iteration) *wakes = (struct wakes){request->iteration, 0};
    wakes->bytes += bytes;
    return wakes->bytes > MN_IN_FLIGHT_BYTES && request->takes_ready;
}

/* Tries the pull that a rank has waiting at a chunk, and puts the result in `entry`. */
static void serve(struct mn_dense_service *service, uint32_t index, uint32_t rank,
                  Mn__ChunkReply *entry, struct batch *batch) {
    struct request *request = &service->requests[index][rank];
    Mn__Pull pull = {MN_MESSAGE(pull), .iteration = request->iteration, .is_cut = request->is_cut,
                     .plane = request->plane};
    Mn__Change copy = {MN_MESSAGE(change), .kind = MN__CHANGE__KIND__COPY, .chunk = index,
                       .number = pull.iteration};
    struct mn_chunk *chunk = service->config.chunks[index].dense;
    if (pull.is_cut && mn_chunk_copy(chunk, pull.iteration))
        mn_forwarder_record(service->config.forwarder, copy, NULL);
    const float *values = mn_chunk_pull(chunk, &pull, service->scratch, entry);
    bool has_waited = request->is_waiting;
    request->is_waiting = !values && entry->delivery == MN__CHUNK_REPLY__DELIVERY__PENDING;
    if (!values) return;

    const struct mn_layout *layout = service->layout;
    size_t bytes = mn_layout_chunk_values(layout, index) * sizeof(float);
    size_t chunk_bytes = layout->chunk_values * sizeof(float);
    entry->delivery = MN__CHUNK_REPLY__DELIVERY__IN_PLACE;
    struct mn_region *region = service->config.ranks[rank].region;
    assert(request->is_shared ? region != NULL : batch != NULL);
    bool is_versioned = service->config.is_rebuildable && pull.plane == 0;
    /* Weights that carry a version must be right for it, frozen or not. */
    bool is_unchanged =
        request->follows_push && layout->frozen_chunks[index] &&
        !(is_versioned && mn_chunk_was_stored_since(chunk, request->pulled_version));
    if (has_waited && !is_unchanged && !request->is_shared &&
        must_ask_again(service, rank, request, bytes)) {
        entry->delivery = MN__CHUNK_REPLY__DELIVERY__READY;
        return;
    }
    struct mn_chunk_version version;
    if (is_versioned) mn_chunk_describe(chunk, MN_TICKETS_APPLIED, &version);
    /* Older weights than the chunk's own are of no use to a rebuild, and get no generation. */
    if (is_versioned && mn_chunk_gives_latest(chunk, &pull))
        version.generation = service->config.generation;
    if (is_versioned && !request->is_shared) {
        Mn__ChunkVersion message = mn_chunk_version_message(&version);
        entry->held = mn_message_copy(&message);
    }
    struct mn_pull_format format = {layout, service->config.is_rebuildable};
    size_t encoded_bytes =
        request->takes_encoded && pull.plane == 0 ? mn_pull_format_bytes(format, index) : 0;
    if (is_unchanged) {
        if (is_versioned && request->is_shared)
            mn_held_weights_label(region, layout, index, &version);
    } else if (request->is_shared && is_versioned) {
        write_held(service, region, index, values, &version);
    } else if (request->is_shared) {
        memcpy(region->weights + mn_layout_chunk_offset(layout, index), values, bytes);
    } else if (encoded_bytes) {
        entry->delivery = MN__CHUNK_REPLY__DELIVERY__ENCODED;
        mn_pull_format_encode(format, index, values,
                              extend_payload(batch, encoded_bytes, chunk_bytes));
    } else {
        entry->delivery = MN__CHUNK_REPLY__DELIVERY__INLINE;
        if (values == service->scratch)
            memcpy(extend_payload(batch, bytes, chunk_bytes), values, bytes);
        else
            add_span(batch, values, bytes);
    }
}

/* What a transfer asks of one chunk, if that is news. */
struct item {
    const char *incoming;
    uint64_t earlier_progress;
    Mn__ChunkReply entry;
    bool is_served;
};

struct call {
    struct mn_dense_service *service;
    const Mn__Transfer *transfer;
    struct item items[MN_BATCH_CHUNKS];
    size_t count;
    Mn__ChunkReply refusal; /* of a whole push, if any of its chunks would refuse it */
};

static void note_requests(struct call *call, const char *payload) {
    struct mn_dense_service *service = call->service;
    const Mn__Transfer *transfer = call->transfer;
    const Mn__Sender *sender = transfer->sender;
    const Mn__Pull *pull = transfer->pull;
    call->count = 0;
    for (size_t i = 0, offset = 0; i < transfer->n_chunks; i++) {
        uint32_t index = transfer->chunks[i];
        const char *incoming = payload ? payload + offset : NULL;
        offset += incoming_bytes(service, transfer, index);
        struct request *request = &service->requests[index][sender->rank];
        /* A late or repeated request is dropped unanswered: the task numbers each resend anew, and
         * by now it may be using that shared memory for something else. */
        if (request->task == sender->task && request->number >= transfer->request) continue;
        *request = (struct request){sender->task,
                                    transfer->request,
                                    .iteration = pull ? pull->iteration : 0,
                                    .pulled_version =
                                        transfer->push ? transfer->push->pulled_versions[i] : 0,
                                    .plane = pull ? pull->plane : 0,
                                    .is_cut = pull && pull->is_cut,
                                    .is_shared = transfer->is_shared,
                                    .follows_push = transfer->push != NULL,
                                    .takes_encoded = transfer->takes_encoded,
                                    .takes_ready = transfer->takes_ready};
        if (transfer->push && transfer->is_shared)
            incoming = (const char *)service->config.ranks[sender->rank].region->gradients +
                       mn_layout_encoded_offset(service->layout, index);
        call->items[call->count++] = (struct item){
            incoming, mn_chunk_progress(service->config.chunks[index].dense),
            .entry = {MN_MESSAGE(chunk_reply), .chunk = index, .request = transfer->request}};
    }
}

static struct mn_push push_of(const struct call *call, uint32_t index) {
    const Mn__Push *push = call->transfer->push;
    uint32_t rank = call->transfer->sender->rank;
    return (struct mn_push){push->ticket, call->service->requests[index][rank].pulled_version, rank,
                            .step = push->step};
}

static const float *decode(const struct mn_dense_service *service, uint32_t index,
                           const Mn__Step *step, const void *encoded, float *scratch) {
    return step->is_noop ? NULL : mn_layout_decode(service->layout, index, encoded, scratch);
}

/* Like the next three, it can be done on any thread. */
static void apply_staged(const struct mn_dense_service *service, uint32_t rank,
                         uint64_t pulled_version, Mn__ChunkReply *entry, float *scratch) {
    const struct mn_held_chunk *held = &service->config.chunks[entry->chunk];
    const struct mn_staged *staged = mn_staging_entry(held->staging, rank);
    void *buffer;
    const void *encoded = mn_staging_values(held->staging, rank, &buffer);
    struct mn_push push = {staged->ticket,
                           pulled_version,
                           rank,
                           staged->step,
                           decode(service, entry->chunk, staged->step, encoded, scratch),
                           .is_committed = true};
    mn_chunk_push(held->dense, &push, entry);
    free(buffer);
}

static void judge_chunk(void *context, size_t item_index, float *scratch) {
    struct call *call = context;
    struct item *item = &call->items[item_index];
    uint32_t index = item->entry.chunk;
    struct mn_push push = push_of(call, index);
    push.gradient = decode(call->service, index, push.step, item->incoming, scratch);
    mn_chunk_judge(call->service->config.chunks[index].dense, &push, &item->entry);
}

static void push_to_chunk(const struct call *call, struct item *item, float *scratch) {
    uint32_t index = item->entry.chunk;
    const struct mn_held_chunk *held = &call->service->config.chunks[index];
    struct mn_push push = push_of(call, index);
    if (call->refusal.outcome != MN__CHUNK_REPLY__OUTCOME__NOTHING) {
        item->entry.outcome = call->refusal.outcome;
        item->entry.has_bad_tensor = call->refusal.has_bad_tensor;
        item->entry.bad_tensor = call->refusal.bad_tensor;
    } else if (phase_of(call->transfer) == MN__PHASE__APPLY) {
        push.gradient = decode(call->service, index, push.step, item->incoming, scratch);
        mn_chunk_push(held->dense, &push, &item->entry);
    } else if (mn_staging_find(held->staging, push.rank, push.step->whole)) {
        apply_staged(call->service, push.rank, push.pulled_version, &item->entry, scratch);
    } else {
        item->entry.outcome = MN__CHUNK_REPLY__OUTCOME__REPEATED;
    }
}

/* All that touches only the item's own chunk, and so can be done on any thread. Weights go to
 * shared memory here, while they are still in the cache. */
static void update_chunk(void *context, size_t item_index, float *scratch) {
    struct call *call = context;
    struct item *item = &call->items[item_index];
    struct mn_dense_service *service = call->service;
    const Mn__Transfer *transfer = call->transfer;
    uint32_t index = item->entry.chunk, rank = transfer->sender->rank;
    struct mn_chunk *chunk = service->config.chunks[index].dense;
    const float *values = (const float *)item->incoming;
    if (transfer->offer) {
        mn_chunk_offer(chunk, transfer->offer, values, &item->entry);
    } else if (transfer->has_store_plane && transfer->overwrites) {
        mn_chunk_overwrite(chunk, transfer->store_plane, values, &item->entry);
    } else if (transfer->has_store_plane) {
        mn_chunk_store(chunk, transfer->store_plane, values, &item->entry);
    } else if (transfer->push) {
        push_to_chunk(call, item, scratch);
    }
    const Mn__Pull *pull = transfer->pull;
    item->is_served = pull && transfer->is_shared && !pull->is_cut && !pull->has_total_squared_norm;
    if (item->is_served) serve(service, index, rank, &item->entry, NULL);
}

/* Only what was accepted is passed on, so a follower need not judge it again. */
static void forward_values(struct mn_dense_service *service, const Mn__Transfer *transfer,
                           const struct item *item) {
    uint32_t index = item->entry.chunk;
    Mn__Change change = {MN_MESSAGE(change), .kind = MN__CHANGE__KIND__STORE, .chunk = index,
                         .number = transfer->store_plane,
                         .payload_bytes = (uint32_t)incoming_bytes(service, transfer, index)};
    if (transfer->offer) {
        change.kind = MN__CHANGE__KIND__OFFER;
        change.version = transfer->offer;
    } else if (transfer->push) {
        change.kind = MN__CHANGE__KIND__PUSH;
        change.number = transfer->push->ticket;
        change.step = transfer->push->step;
        change.has_rank = true;
        change.rank = transfer->sender->rank;
        change.payload_bytes =
            change.step->is_noop ? 0 : (uint32_t)mn_layout_push_bytes(service->layout, index);
    }
    mn_forwarder_record(service->config.forwarder, change, item->incoming);
}

static void stage(struct mn_dense_service *service, const Mn__Transfer *transfer,
                  const struct item *item) {
    const Mn__Push *push = transfer->push;
    uint32_t index = item->entry.chunk, rank = transfer->sender->rank;
    size_t bytes = push->step->is_noop ? 0 : mn_layout_push_bytes(service->layout, index);
    mn_staging_put(service->config.chunks[index].staging, rank,
                   (struct mn_staged){push->step->whole, push->ticket, push->step, bytes},
                   item->incoming, transfer->is_shared ? service->config.ranks[rank].region : NULL);
    mn_forwarder_record_staged(service->config.forwarder, index, rank);
}

/* After apply_staged. A follower has the values already. */
static void end_commit(struct mn_dense_service *service, uint32_t rank,
                       const Mn__ChunkReply *entry) {
    struct mn_staging *staging = service->config.chunks[entry->chunk].staging;
    mn_staging_close(staging, rank, mn_staging_entry(staging, rank)->name);
    if (entry->outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED)
        mn_forwarder_record(service->config.forwarder,
                            (Mn__Change){MN_MESSAGE(change), .kind = MN__CHANGE__KIND__COMMIT,
                                         .chunk = entry->chunk, .has_rank = true, .rank = rank},
                            NULL);
    else
        mn_forwarder_record_staged(service->config.forwarder, entry->chunk, rank);
}

void mn_dense_service_commit(struct mn_dense_service *service, uint32_t index, uint32_t rank) {
    Mn__ChunkReply entry = {MN_MESSAGE(chunk_reply), .chunk = index};
    apply_staged(service, rank, UINT64_MAX, &entry, service->scratch);
    end_commit(service, rank, &entry);
}

static void forward_and_answer(struct mn_dense_service *service, const Mn__Transfer *transfer,
                               struct item *item, struct batch *batch) {
    const Mn__Pull *pull = transfer->pull;
    uint32_t index = item->entry.chunk;
    uint32_t rank = transfer->sender->rank;
    if (phase_of(transfer) == MN__PHASE__COMMIT) {
        if (mn_staging_find(service->config.chunks[index].staging, rank,
                            transfer->push->step->whole))
            end_commit(service, rank, &item->entry);
    } else if (item->entry.outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED) {
        (phase_of(transfer) == MN__PHASE__STAGE ? stage : forward_values)(service, transfer, item);
    }
    struct mn_chunk *chunk = service->config.chunks[index].dense;
    if (pull && pull->has_total_squared_norm &&
        mn_chunk_clip(chunk, pull->iteration, pull->total_squared_norm))
        mn_forwarder_record(service->config.forwarder,
                            (Mn__Change){MN_MESSAGE(change), .kind = MN__CHANGE__KIND__CLIP,
                                         .chunk = index, .number = pull->iteration,
                                         .has_total_squared_norm = true,
                                         .total_squared_norm = pull->total_squared_norm},
                            NULL);
    if (pull && !item->is_served) serve(service, index, rank, &item->entry, batch);
    batch->entries[batch->count++] = item->entry;
}

/* Answers the other ranks' pulls that waited for these chunks. If such an answer is lost, the task
 * asks again and gets it at once. */
static void wake_waiters(struct mn_dense_service *service, const uint32_t *indexes, size_t count,
                         uint32_t served_rank, struct batch *batch) {
    for (uint32_t rank = 0; rank < service->config.rules->policy->workers && count > 0; rank++) {
        batch->peer = service->config.ranks[rank].peer;
        for (size_t i = 0; i < count && rank != served_rank; i++) {
            const struct request *request = &service->requests[indexes[i]][rank];
            if (!request->is_waiting || request->task != service->config.ranks[rank].task) continue;
            Mn__ChunkReply entry = {MN_MESSAGE(chunk_reply), .chunk = indexes[i],
                                    .request = request->number};
            serve(service, indexes[i], rank, &entry, batch);
            if (!request->is_waiting || entry.has_squared_norm)
                batch->entries[batch->count++] = entry;
        }
        flush(batch);
    }
}

/* Only for requests that are news: a late commit may be of a push that is long forgotten. */
static int check_commit(const struct call *call, struct mn_error *err) {
    for (const struct item *item = call->items; item < call->items + call->count; item++) {
        const struct mn_held_chunk *held = &call->service->config.chunks[item->entry.chunk];
        struct mn_push push = push_of(call, item->entry.chunk);
        if (!mn_staging_find(held->staging, push.rank, push.step->whole) &&
            !mn_chunk_has_push(held->dense, &push))
            return mn_fail(err, MN_EINVAL, "a commit of a push that was not staged");
    }
    return MN_OK;
}

static void run_items(struct call *call, void (*run)(void *, size_t, float *)) {
    struct mn_dense_service *service = call->service;
    size_t bytes = call->count * service->layout->chunk_values * sizeof(float);
    mn_update_threads_run(
        service->config.threads,
        &(struct mn_update_work){run, call, call->count, bytes, service->scratch});
}

/* A push that has all the model in one message needs no staging. Every chunk judges it first. */
static void judge_if_whole(struct call *call) {
    const Mn__Push *push = call->transfer->push;
    if (!push || push->phase != MN__PHASE__APPLY || !push->step->has_whole ||
        call->count != call->service->layout->chunk_count)
        return;
    run_items(call, judge_chunk);
    for (const struct item *item = call->items; item < call->items + call->count; item++)
        if (item->entry.outcome > MN_MAX(call->refusal.outcome, MN__CHUNK_REPLY__OUTCOME__REPEATED))
            call->refusal = item->entry;
}

static int begin_call(struct mn_dense_service *service, const struct mn_event *event,
                      struct call *call, struct mn_error *err) {
    const Mn__Transfer *transfer = event->message->transfer;
    if (transfer->is_shared && !service->config.ranks[transfer->sender->rank].region)
        return mn_fail(err, MN_EINVAL, "a transfer through shared memory that was never attached");

    call->service = service;
    call->transfer = transfer;
    call->refusal = (Mn__ChunkReply){MN_MESSAGE(chunk_reply)};
    note_requests(call, (const char *)event->payload);
    if (phase_of(transfer) == MN__PHASE__COMMIT) MN_TRY(check_commit(call, err));
    judge_if_whole(call);
    return MN_OK;
}

static void run_item(void *context, size_t item, float *scratch) {
    const struct call *call = context;
    (phase_of(call->transfer) == MN__PHASE__STAGE ? judge_chunk : update_chunk)(context, item,
                                                                                scratch);
}

static void end_call(struct call *call, uint64_t peer, struct mn_outbox *outbox) {
    struct mn_dense_service *service = call->service;
    const Mn__Transfer *transfer = call->transfer;
    struct batch batch = {.outbox = outbox, .peer = peer};
    uint32_t advanced[MN_BATCH_CHUNKS];
    size_t advanced_count = 0;
    for (struct item *item = call->items; item < call->items + call->count; item++) {
        forward_and_answer(service, transfer, item, &batch);
        if (mn_chunk_progress(service->config.chunks[item->entry.chunk].dense) !=
            item->earlier_progress)
            advanced[advanced_count++] = item->entry.chunk;
    }
    flush(&batch);
    /* In async mode no pull waits: a cut is leased only when its tickets are all in. */
    if (service->config.rules->policy->is_sync)
        wake_waiters(service, advanced, advanced_count, transfer->sender->rank, &batch);
}

/* Check, update each chunk, forward the changes, and reply. */
int mn_dense_service_receive(struct mn_dense_service *service, const struct mn_event *event,
                             struct mn_outbox *outbox, struct mn_error *err) {
    struct call call;
    MN_TRY(begin_call(service, event, &call, err));
    run_items(&call, run_item);
    end_call(&call, event->from, outbox);
    return MN_OK;
}

/* Items are numbered through one call after another. */
static void run_item_of_any(void *context, size_t item, float *scratch) {
    struct call *call = context;
    for (; item >= call->count; call++) item -= call->count;
    run_item(call, item, scratch);
}

void mn_dense_service_receive_together(struct mn_dense_service *service,
                                       const struct mn_event *events, size_t count,
                                       struct mn_outbox *outbox) {
    struct call *calls = mn_resize(NULL, count, sizeof *calls);
    size_t items = 0;
    for (size_t i = 0; i < count; items += calls[i++].count) {
        struct mn_error err;
        if (begin_call(service, &events[i], &calls[i], &err) == MN_OK) continue;
        mn_outbox_refuse(outbox, events[i].from, err.text);
        calls[i].count = 0;
    }
    /* Messages wait only while this thread is the limit, so all that the updates touch counts. */
    const struct mn_layout *layout = service->layout;
    size_t bytes = items * layout->chunk_values * sizeof(float) * (1 + mn_layout_planes(layout));
    mn_update_threads_run(
        service->config.threads,
        &(struct mn_update_work){run_item_of_any, calls, items, bytes, service->scratch});
    for (size_t i = 0; i < count; i++) end_call(&calls[i], events[i].from, outbox);
    free(calls);
}
