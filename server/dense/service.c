/* A primary's conversation with the job's tasks.
 *
 * A task's requests for a chunk are numbered, and a chunk serves only a newer one than it has
 * seen. So once a task has the answer to its latest request, nothing more is written to that part
 * of its shared memory, however the earlier ones were delayed; and a replaced task is shut out. */
#include <assert.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/planted.h"
#include "lib/model/held_weights.h"
#include "lib/model/row_lanes.h"
#include "server/service_parts.h"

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

int mn_shard_check_sender(const struct mn_shard *shard, const Mn__Sender *sender,
                          struct mn_error *err) {
    if (sender->rank < shard->policy->workers) return MN_OK;
    return mn_fail(err, MN_EINVAL, "the job has no rank %" PRIu32, sender->rank);
}

int mn_shard_check_step(const struct mn_shard *shard, uint64_t ticket, const Mn__Step *step,
                        struct mn_error *err) {
    if (mn_shard_accepts_step(shard, step)) return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "ticket %" PRIu64 " lacks a group, or has a rate, momentum or decay that "
                   "would make the weights infinite",
                   ticket);
}

struct mn_rank *mn_shard_greet(struct mn_shard *shard, const Mn__Sender *sender, uint64_t peer) {
    struct mn_rank *rank = &shard->ranks[sender->rank];
    if (sender->task < rank->task) return NULL;
    if (sender->task > rank->task) {
        mn_window_free(rank->window);
        mn_rank_forget_rows(rank);
        *rank = (struct mn_rank){.task = sender->task};
    }
    rank->peer = peer;
    return rank;
}

int mn_shard_attach(struct mn_shard *shard, const struct mn_event *event, struct mn_outbox *outbox,
                    struct mn_error *err) {
    const Mn__Attach *attach = event->message->attach;
    MN_TRY(mn_shard_check_sender(shard, attach->sender, err));
    if (attach->token.len != MN_WINDOW_TOKEN_BYTES)
        return mn_fail(err, MN_EINVAL, "a token of the wrong size");
    struct mn_rank *rank = mn_shard_greet(shard, attach->sender, event->from);
    if (!rank) return MN_OK;
    mn_window_opener *open_window = shard->config.open_window;
    struct mn_window **window = attach->is_for_rows ? &rank->row_window : &rank->window;
    if (!*window && open_window)
        *window = open_window(attach->pid, attach->descriptor, attach->token.data,
                              attach->is_for_rows ? MN_ROW_WINDOW_VALUES
                                                  : mn_window_values(shard->layout));
    Mn__Attached attached = {MN_MESSAGE(attached), shard->generation, *window != NULL,
                             attach->has_is_for_rows, attach->is_for_rows};
    mn_outbox_send(outbox, event->from, MN_ENVELOPE(ATTACHED, attached, &attached));
    return MN_OK;
}

static size_t incoming_bytes(const struct mn_shard *shard, const Mn__Transfer *transfer,
                             uint32_t index) {
    if (transfer->has_store_plane)
        return mn_layout_chunk_values(shard->layout, index) * sizeof(float);
    bool is_inline = transfer->push && !transfer->is_shared && !transfer->push->step->is_void;
    return is_inline ? mn_layout_push_bytes(shard->layout, index) : 0;
}

static int check_transfer(const struct mn_shard *shard, const struct mn_event *event,
                          struct mn_error *err) {
    const Mn__Transfer *transfer = event->message->transfer;
    const Mn__Push *push = transfer->push;
    const Mn__Pull *pull = transfer->pull;
    MN_TRY(mn_shard_check_sender(shard, transfer->sender, err));
    if (transfer->n_chunks > MN_BATCH_CHUNKS ||
        (push && push->n_pulled_versions != transfer->n_chunks))
        return mn_fail(err, MN_EINVAL, "a transfer with a wrong number of chunks or versions");
    size_t states = mn_layout_planes(shard->layout) - 1;
    if ((transfer->has_store_plane && (transfer->store_plane > states || push)) ||
        (pull && pull->plane > (transfer->is_shared ? 0 : states)))
        return mn_fail(err, MN_EINVAL, "a transfer of a plane that cannot be moved that way");
    if (transfer->offer && (!shard->is_rebuildable || !transfer->has_store_plane ||
                            transfer->store_plane != 0 || transfer->n_chunks != 1 || pull))
        return mn_fail(err, MN_EINVAL, "an offer of weights that has no place here");
    if (push) MN_TRY(mn_shard_check_step(shard, push->ticket, push->step, err));

    size_t bytes = 0;
    for (size_t i = 0; i < transfer->n_chunks; i++) {
        uint32_t index = transfer->chunks[i];
        if (index >= shard->layout->dense_chunk_count || !shard->chunks[index].requests)
            return mn_fail(err, MN_EINVAL, "chunk %" PRIu32 " is not led by this server", index);
        if (push && !mn_chunk_expects(shard->chunks[index].chunk, push->ticket))
            return mn_fail(err, MN_EINVAL, "ticket %" PRIu64 " is too early", push->ticket);
        bytes += incoming_bytes(shard, transfer, index);
    }
    if (bytes != event->payload_bytes)
        return mn_fail(err, MN_EINVAL, "a payload of %zu bytes where %zu belong",
                       event->payload_bytes, bytes);
    const struct mn_rank *rank = &shard->ranks[transfer->sender->rank];
    bool is_replaced = transfer->sender->task < rank->task;
    if (transfer->is_shared && !is_replaced &&
        !(rank->window && transfer->sender->task == rank->task))
        return mn_fail(err, MN_EINVAL, "a transfer through shared memory that was never attached");
    return MN_OK;
}

static void flush(struct batch *batch) {
    if (batch->count == 0) return;
    Mn__ChunkReply *entries[MN_BATCH_CHUNKS];
    for (size_t i = 0; i < batch->count; i++) entries[i] = &batch->entries[i];
    Mn__TransferReply reply = {MN_MESSAGE(transfer_reply), batch->count, entries};
    struct mn_letter *letter = mn_outbox_send(batch->outbox, batch->peer,
                                              MN_ENVELOPE(TRANSFER_REPLY, transfer_reply, &reply));
    for (size_t i = 0; i < batch->count; i++) mn_message_free(batch->entries[i].held);
    if (batch->room) {
        for (size_t i = 0, at = 0; i < batch->span_count; at += batch->spans[i++].iov_len)
            if (batch->spans[i].iov_base != batch->room + at)
                memcpy(batch->room + at, batch->spans[i].iov_base, batch->spans[i].iov_len);
        letter->payload = batch->room;
        letter->payload_bytes = batch->payload_bytes;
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

/* Of the weights that answer a pull. Older ones than the chunk's own are of no use to a rebuild. */
static void describe_answer(const struct mn_shard *shard, uint32_t index, const Mn__Pull *pull,
                            struct mn_chunk_version *version) {
    const struct mn_chunk *chunk = shard->chunks[index].chunk;
    mn_chunk_describe(chunk, MN_TICKETS_APPLIED, version);
    if (mn_chunk_gives_latest(chunk, pull)) version->generation = shard->generation;
}

/* The lowest free slot is taken, so there are never more in use than chunks being served. */
static void write_staged(struct mn_shard *shard, struct mn_window *window, uint32_t index,
                         const float *values, const struct mn_chunk_version *version) {
    uint32_t slot = 0;
    while (atomic_fetch_or(&shard->busy_slots, 1U << slot) >> slot & 1) slot++;
    assert(slot < MN_STAGING_SLOTS);
    mn_held_weights_write(window, shard->layout, index, values, version, shard->slots[slot]);
    atomic_fetch_and(&shard->busy_slots, ~(1U << slot));
}

/* Tries the pull that a rank has waiting at a chunk, and puts the result in `entry`. */
static void serve(struct mn_shard *shard, uint32_t index, uint32_t rank, Mn__ChunkReply *entry,
                  struct batch *batch) {
    struct mn_request *request = &shard->chunks[index].requests[rank];
    Mn__Pull pull = {MN_MESSAGE(pull), .iteration = request->iteration, .is_cut = request->is_cut,
                     .plane = request->plane};
    Mn__Change copy = {MN_MESSAGE(change), MN__CHANGE__KIND__COPY, index, .number = pull.iteration};
    if (pull.is_cut && mn_chunk_copy(shard->chunks[index].chunk, pull.iteration)) {
        shard->is_snapshot_whole = false;
        mn_forwarder_record(shard->forwarder, copy, NULL);
    }
    const float *values = mn_chunk_pull(shard->chunks[index].chunk, &pull, shard->decoded, entry);
    request->is_waiting = !values && entry->delivery == MN__CHUNK_REPLY__DELIVERY__PENDING;
    if (!values) return;

    const struct mn_layout *layout = shard->layout;
    size_t bytes = mn_layout_chunk_values(layout, index) * sizeof(float);
    size_t chunk_bytes = layout->chunk_values * sizeof(float);
    entry->delivery = MN__CHUNK_REPLY__DELIVERY__IN_PLACE;
    struct mn_window *window = shard->ranks[rank].window;
    bool is_versioned = shard->is_rebuildable && pull.plane == 0;
    /* Weights that carry a version must be right for it, frozen or not. */
    bool is_unchanged = request->follows_push && layout->frozen_chunks[index] &&
                        !(is_versioned && mn_chunk_was_stored_since(shard->chunks[index].chunk,
                                                                    request->pulled_version));
    struct mn_chunk_version version;
    if (is_versioned) describe_answer(shard, index, &pull, &version);
    if (is_versioned && !request->is_shared) {
        Mn__ChunkVersion message = mn_chunk_version_message(&version);
        entry->held = mn_message_copy(&message);
    }
    if (is_unchanged) {
        if (is_versioned && request->is_shared)
            mn_held_weights_label(window, layout, index, &version);
    } else if (request->is_shared && is_versioned) {
        write_staged(shard, window, index, values, &version);
    } else if (request->is_shared) {
        memcpy(window->weights + mn_layout_chunk_offset(layout, index), values, bytes);
    } else if (request->takes_encoded && !is_versioned) {
        entry->delivery = MN__CHUNK_REPLY__DELIVERY__ENCODED;
        mn_layout_encode(layout, index, values,
                         extend_payload(batch, mn_layout_push_bytes(layout, index), chunk_bytes));
    } else {
        entry->delivery = MN__CHUNK_REPLY__DELIVERY__INLINE;
        if (values == shard->decoded)
            memcpy(extend_payload(batch, bytes, chunk_bytes), values, bytes);
        else
            add_span(batch, values, bytes);
    }
}

/* What a transfer asks of one chunk, if that is news. */
struct part {
    const char *incoming;
    uint64_t pulled_version, earlier_progress;
    Mn__ChunkReply entry;
    bool is_served;
};

struct parts {
    struct mn_shard *shard;
    const Mn__Transfer *transfer;
    struct part items[MN_BATCH_CHUNKS];
    size_t count;
};

static void open_parts(struct parts *parts, const char *payload) {
    struct mn_shard *shard = parts->shard;
    const Mn__Transfer *transfer = parts->transfer;
    const Mn__Sender *sender = transfer->sender;
    const Mn__Pull *pull = transfer->pull;
    parts->count = 0;
    for (size_t i = 0, offset = 0; i < transfer->n_chunks; i++) {
        uint32_t index = transfer->chunks[i];
        const char *incoming = payload ? payload + offset : NULL;
        offset += incoming_bytes(shard, transfer, index);
        struct mn_request *request = &shard->chunks[index].requests[sender->rank];
        if (request->task == sender->task && request->number >= transfer->request) continue;
        *request = (struct mn_request){sender->task,
                                       transfer->request,
                                       .iteration = pull ? pull->iteration : 0,
                                       .pulled_version =
                                           transfer->push ? transfer->push->pulled_versions[i] : 0,
                                       .plane = pull ? pull->plane : 0,
                                       .is_cut = pull && pull->is_cut,
                                       .is_shared = transfer->is_shared,
                                       .follows_push = transfer->push != NULL,
                                       .takes_encoded = transfer->takes_encoded};
        if (transfer->push && transfer->is_shared)
            incoming = (const char *)shard->ranks[sender->rank].window->gradients +
                       mn_layout_encoded_offset(shard->layout, index);
        parts->items[parts->count++] =
            (struct part){incoming, transfer->push ? transfer->push->pulled_versions[i] : 0,
                          mn_chunk_progress(shard->chunks[index].chunk),
                          .entry = {MN_MESSAGE(chunk_reply), index, transfer->request}};
    }
}

static void store(struct mn_shard *shard, const Mn__Transfer *transfer, struct part *part) {
    struct mn_chunk *chunk = shard->chunks[part->entry.chunk].chunk;
    const float *values = (const float *)part->incoming;
    if (transfer->offer)
        mn_chunk_offer(chunk, transfer->offer, values, &part->entry);
    else if (transfer->overwrites)
        mn_chunk_overwrite(chunk, transfer->store_plane, values, &part->entry);
    else
        mn_chunk_store(chunk, transfer->store_plane, values, &part->entry);
}

/* All that touches only the part's own chunk, and so can be done on any thread. Weights go to
 * shared memory here, while they are still in the cache. */
static void compute_part(void *context, size_t item, float *scratch) {
    struct parts *parts = context;
    struct part *part = &parts->items[item];
    struct mn_shard *shard = parts->shard;
    const Mn__Transfer *transfer = parts->transfer;
    uint32_t index = part->entry.chunk, rank = transfer->sender->rank;
    if (transfer->has_store_plane) store(shard, transfer, part);
    if (transfer->push) {
        struct mn_push push = {transfer->push->ticket, part->pulled_version, rank,
                               transfer->push->step, .gradient = NULL};
        if (!push.step->is_void)
            push.gradient = mn_layout_decode(shard->layout, index, part->incoming, scratch);
        mn_chunk_push(shard->chunks[index].chunk, &push, &part->entry);
    }
    const Mn__Pull *pull = transfer->pull;
    part->is_served = pull && transfer->is_shared && !pull->is_cut && !pull->has_total_squared_norm;
    if (part->is_served) serve(shard, index, rank, &part->entry, NULL);
}

/* Passes a store or a push on to the followers. */
static void forward_values(struct mn_shard *shard, const Mn__Transfer *transfer,
                           const struct part *part) {
    uint32_t index = part->entry.chunk;
    Mn__Change change = {MN_MESSAGE(change), MN__CHANGE__KIND__STORE, index,
                         .number = transfer->store_plane,
                         .payload_bytes = (uint32_t)incoming_bytes(shard, transfer, index)};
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
            change.step->is_void ? 0 : (uint32_t)mn_layout_push_bytes(shard->layout, index);
    }
    mn_forwarder_record(shard->forwarder, change, part->incoming);
}

static void finish_part(struct mn_shard *shard, const Mn__Transfer *transfer, struct part *part,
                        struct batch *batch) {
    const Mn__Pull *pull = transfer->pull;
    uint32_t index = part->entry.chunk;
    if (part->entry.outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED)
        forward_values(shard, transfer, part);
    if (pull && pull->has_total_squared_norm &&
        mn_chunk_clip(shard->chunks[index].chunk, pull->iteration, pull->total_squared_norm))
        mn_forwarder_record(shard->forwarder,
                            (Mn__Change){MN_MESSAGE(change), MN__CHANGE__KIND__CLIP, index,
                                         .number = pull->iteration, .has_total_squared_norm = true,
                                         .total_squared_norm = pull->total_squared_norm},
                            NULL);
    if (pull && !part->is_served) serve(shard, index, transfer->sender->rank, &part->entry, batch);
    batch->entries[batch->count++] = part->entry;
}

/* Answers the other ranks' pulls that waited for these chunks. */
static void wake_waiters(struct mn_shard *shard, const uint32_t *indexes, size_t count,
                         uint32_t served_rank, struct batch *batch) {
    for (uint32_t rank = 0; rank < shard->policy->workers && count > 0; rank++) {
        batch->peer = shard->ranks[rank].peer;
        for (size_t i = 0; i < count && rank != served_rank; i++) {
            const struct mn_request *request = &shard->chunks[indexes[i]].requests[rank];
            if (!request->is_waiting || request->task != shard->ranks[rank].task) continue;
            Mn__ChunkReply entry = {MN_MESSAGE(chunk_reply), .chunk = indexes[i],
                                    .request = request->number};
            serve(shard, indexes[i], rank, &entry, batch);
            if (!request->is_waiting || entry.has_squared_norm)
                batch->entries[batch->count++] = entry;
        }
        flush(batch);
    }
}

int mn_shard_transfer(struct mn_shard *shard, const struct mn_event *event,
                      struct mn_outbox *outbox, struct mn_error *err) {
    const Mn__Transfer *transfer = event->message->transfer;
    MN_TRY(check_transfer(shard, event, err));
    if (!mn_shard_greet(shard, transfer->sender, event->from)) return MN_OK;

    struct parts parts;
    parts.shard = shard;
    parts.transfer = transfer;
    open_parts(&parts, (const char *)event->payload);
    size_t bytes = parts.count * shard->layout->chunk_values * sizeof(float);
    mn_helpers_run(shard->config.helpers,
                   &(struct mn_errand){compute_part, &parts, parts.count, bytes, shard->decoded});

    size_t first_reply = outbox->letter_count;
    struct batch batch = {.outbox = outbox, .peer = event->from};
    uint32_t advanced[MN_BATCH_CHUNKS];
    size_t advanced_count = 0;
    for (struct part *part = parts.items; part < parts.items + parts.count; part++) {
        finish_part(shard, transfer, part, &batch);
        if (mn_chunk_progress(shard->chunks[part->entry.chunk].chunk) != part->earlier_progress)
            advanced[advanced_count++] = part->entry.chunk;
    }
    flush(&batch);
    /* In async mode no pull waits: a cut is leased only when its tickets are all in. */
    if (shard->policy->is_sync)
        wake_waiters(shard, advanced, advanced_count, transfer->sender->rank, &batch);
    if (!MN_PLANTED(no_wait_for_backup)) mn_forwarder_hold(shard->forwarder, outbox, first_reply);
    return MN_OK;
}
