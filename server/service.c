/* A primary's conversation with the job's tasks.
 *
 * A task's requests for a chunk are numbered, and a chunk serves only a newer one than it has
 * seen. So once a task has the answer to its latest request, nothing more is written to that part
 * of its shared memory, however the earlier ones were delayed; and a replaced task is shut out. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "client/row_lanes.h"
#include "server/service_parts.h"

/* A reply under construction. */
struct batch {
    struct mn_outbox *outbox;
    uint64_t peer;
    Mn__ChunkReply entries[MN_BATCH_CHUNKS];
    size_t count;
    char *payload;
    size_t payload_bytes;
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
                              attach->is_for_rows ? MN_ROW_WINDOW_VALUES : shard->layout->count);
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
    letter->payload = batch->payload;
    letter->payload_bytes = batch->payload_bytes;
    batch->payload = NULL;
    batch->count = batch->payload_bytes = 0;
}

static void add_inline(struct batch *batch, const float *values, size_t bytes, size_t chunk_bytes) {
    if (batch->payload_bytes + bytes > MN_BATCH_BYTES) flush(batch);
    if (!batch->payload)
        batch->payload = mn_resize(NULL, MN_MIN(chunk_bytes * MN_BATCH_CHUNKS, MN_BATCH_BYTES), 1);
    memcpy(batch->payload + batch->payload_bytes, values, bytes);
    batch->payload_bytes += bytes;
}

/* Tries the pull that a rank has waiting at a chunk, and puts the result in `entry`. */
static void serve(struct mn_shard *shard, uint32_t index, uint32_t rank, Mn__ChunkReply *entry,
                  struct batch *batch) {
    struct mn_request *request = &shard->chunks[index].requests[rank];
    Mn__Pull pull = {MN_MESSAGE(pull), .iteration = request->iteration, .is_cut = request->is_cut,
                     .plane = request->plane};
    Mn__Change copy = {MN_MESSAGE(change), MN__CHANGE__KIND__COPY, index, .number = pull.iteration};
    if (pull.is_cut && mn_chunk_copy(shard->chunks[index].chunk, pull.iteration))
        mn_forwarder_record(shard->forwarder, copy, NULL);
    const float *values = mn_chunk_pull(shard->chunks[index].chunk, &pull, shard->decoded, entry);
    request->is_waiting = !values && entry->delivery == MN__CHUNK_REPLY__DELIVERY__PENDING;
    if (!values) return;

    size_t bytes = mn_layout_chunk_values(shard->layout, index) * sizeof(float);
    entry->delivery = MN__CHUNK_REPLY__DELIVERY__IN_PLACE;
    if (request->follows_push && shard->layout->frozen_chunks[index]) return;
    if (request->is_shared) {
        memcpy(shard->ranks[rank].window->weights + mn_layout_chunk_offset(shard->layout, index),
               values, bytes);
    } else {
        entry->delivery = MN__CHUNK_REPLY__DELIVERY__INLINE;
        add_inline(batch, values, bytes, shard->layout->chunk_values * sizeof(float));
    }
}

/* Takes a store or a push, and passes it on to the followers if it changed the chunk. */
static void take_values(struct mn_shard *shard, const Mn__Transfer *transfer, size_t place,
                        const char *incoming, Mn__ChunkReply *entry) {
    uint32_t index = transfer->chunks[place], rank = transfer->sender->rank;
    struct mn_chunk *chunk = shard->chunks[index].chunk;
    Mn__Change change = {MN_MESSAGE(change), .chunk = index};
    if (transfer->push) {
        if (transfer->is_shared)
            incoming = (const char *)shard->ranks[rank].window->gradients +
                       mn_layout_encoded_offset(shard->layout, index);
        bool is_void = transfer->push->step->is_void;
        struct mn_push push = {transfer->push->ticket, transfer->push->pulled_versions[place], rank,
                               transfer->push->step,
                               is_void ? NULL : mn_shard_decode(shard, index, incoming)};
        mn_chunk_push(chunk, &push, entry);
        change.kind = MN__CHANGE__KIND__PUSH;
        change.number = push.ticket;
        change.step = transfer->push->step;
        change.has_rank = true;
        change.rank = rank;
        change.payload_bytes = is_void ? 0 : (uint32_t)mn_layout_push_bytes(shard->layout, index);
    } else {
        if (transfer->overwrites)
            mn_chunk_overwrite(chunk, transfer->store_plane, (const float *)incoming, entry);
        else
            mn_chunk_store(chunk, transfer->store_plane, (const float *)incoming, entry);
        change.kind = MN__CHANGE__KIND__STORE;
        change.number = transfer->store_plane;
        change.payload_bytes = (uint32_t)incoming_bytes(shard, transfer, index);
    }
    if (entry->outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED)
        mn_forwarder_record(shard->forwarder, change, incoming);
}

/* Does all that the transfer asks of its chunk number `place`, whose values are at `incoming`. */
static void handle_chunk(struct mn_shard *shard, const Mn__Transfer *transfer, size_t place,
                         const char *incoming, struct batch *batch) {
    const Mn__Sender *sender = transfer->sender;
    const Mn__Pull *pull = transfer->pull;
    uint32_t index = transfer->chunks[place];
    struct mn_chunk *chunk = shard->chunks[index].chunk;
    struct mn_request *request = &shard->chunks[index].requests[sender->rank];
    if (request->task == sender->task && request->number >= transfer->request) return;
    *request =
        (struct mn_request){sender->task, transfer->request, .is_shared = transfer->is_shared};

    Mn__ChunkReply entry = {MN_MESSAGE(chunk_reply), .chunk = index, .request = transfer->request};
    if (transfer->has_store_plane || transfer->push)
        take_values(shard, transfer, place, incoming, &entry);
    if (pull) {
        Mn__Change change = {MN_MESSAGE(change),
                             MN__CHANGE__KIND__CLIP,
                             index,
                             .number = pull->iteration,
                             .has_total_squared_norm = true,
                             .total_squared_norm = pull->total_squared_norm};
        if (pull->has_total_squared_norm &&
            mn_chunk_clip(chunk, pull->iteration, pull->total_squared_norm))
            mn_forwarder_record(shard->forwarder, change, NULL);
        request->iteration = pull->iteration;
        request->plane = pull->plane;
        request->is_cut = pull->is_cut;
        request->follows_push = transfer->push != NULL;
        serve(shard, index, sender->rank, &entry, batch);
    }
    batch->entries[batch->count++] = entry;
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

    size_t first_reply = outbox->letter_count;
    struct batch batch = {.outbox = outbox, .peer = event->from};
    uint32_t advanced[MN_BATCH_CHUNKS];
    size_t advanced_count = 0, offset = 0;
    for (size_t i = 0; i < transfer->n_chunks; i++) {
        uint32_t index = transfer->chunks[i];
        uint64_t progress = mn_chunk_progress(shard->chunks[index].chunk);
        const char *incoming = event->payload ? (const char *)event->payload + offset : NULL;
        handle_chunk(shard, transfer, i, incoming, &batch);
        offset += incoming_bytes(shard, transfer, index);
        if (mn_chunk_progress(shard->chunks[index].chunk) != progress)
            advanced[advanced_count++] = index;
    }
    flush(&batch);
    /* In async mode no pull waits: a cut is leased only when its tickets are all in. */
    if (shard->policy->is_sync)
        wake_waiters(shard, advanced, advanced_count, transfer->sender->rank, &batch);
    mn_forwarder_hold(shard->forwarder, outbox, first_reply);
    return MN_OK;
}
