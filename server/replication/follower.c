/* A follower's side of replication: it makes the primary's changes in the primary's order. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "server/shard_parts.h"

static bool apply_push(struct mn_shard *shard, const Mn__Change *change, const void *payload) {
    struct mn_chunk *chunk = shard->chunks[change->chunk].chunk;
    bool is_void = change->step && change->step->is_void;
    if (!change->step || !mn_shard_accepts_step(shard, change->step) ||
        change->rank >= shard->policy->workers ||
        change->payload_bytes !=
            (is_void ? 0 : mn_layout_push_bytes(shard->layout, change->chunk)) ||
        !mn_chunk_expects(chunk, change->number))
        return false;
    /* The primary has judged its staleness. */
    struct mn_push push = {
        change->number, UINT64_MAX, change->rank, change->step,
        is_void ? NULL : mn_layout_decode(shard->layout, change->chunk, payload, shard->decoded)};
    Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
    mn_chunk_push(chunk, &push, &reply);
    return reply.outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
}

static bool apply_to_dense(struct mn_shard *shard, const Mn__Change *change, const void *payload) {
    struct mn_chunk *chunk = shard->chunks[change->chunk].chunk;
    size_t count = change->payload_bytes / sizeof(float);
    size_t storage = mn_chunk_storage_values(&shard->rules, change->chunk);
    Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
    switch (change->kind) {
    case MN__CHANGE__KIND__IMAGE: return change->image && mn_chunk_set_image(chunk, change->image);
    case MN__CHANGE__KIND__SLICE:
        if (count == 0 || change->number > storage || count > storage - change->number)
            return false;
        memcpy(mn_chunk_storage(chunk) + change->number, payload, change->payload_bytes);
        return true;
    case MN__CHANGE__KIND__STORE:
        if (change->number < mn_layout_planes(shard->layout) &&
            count == mn_layout_chunk_values(shard->layout, change->chunk))
            mn_chunk_overwrite(chunk, (uint32_t)change->number, payload, &reply);
        return reply.outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
    case MN__CHANGE__KIND__OFFER:
        if (change->version && count == mn_layout_chunk_values(shard->layout, change->chunk))
            mn_chunk_offer(chunk, change->version, payload, &reply);
        return reply.outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
    case MN__CHANGE__KIND__PUSH: return apply_push(shard, change, payload);
    case MN__CHANGE__KIND__CLIP:
        return mn_chunk_clip(chunk, change->number, change->total_squared_norm);
    case MN__CHANGE__KIND__COPY: mn_chunk_copy(chunk, change->number); return true;
    default: return false;
    }
}

static int misfit(const Mn__Change *change, struct mn_error *err) {
    return mn_fail(err, MN_EINVAL, "a change that chunk %u cannot take", change->chunk);
}

static int apply_to_rows(struct mn_row_chunk *chunk, const Mn__Change *change, const void *payload,
                         size_t bytes, struct mn_error *err) {
    struct mn_row_push push = {change->number, change->step, payload, .bytes = bytes};
    Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
    bool is_filling = mn_row_chunk_is_filling(chunk);
    if (change->kind == MN__CHANGE__KIND__EMPTY) {
        mn_row_chunk_begin_filling(chunk);
        return MN_OK;
    }
    if (change->kind == MN__CHANGE__KIND__PAGE && is_filling)
        return mn_row_chunk_load_page(chunk, payload, bytes, err);
    if (change->kind == MN__CHANGE__KIND__IMAGE && change->image)
        return mn_row_chunk_set_image(chunk, change->image, payload, bytes, err);
    if (change->kind == MN__CHANGE__KIND__COPY) {
        /* We may still have this cut, if the primary was told sooner to release it. */
        mn_row_chunk_copy(chunk, change->number);
        return MN_OK;
    }
    if (change->kind == MN__CHANGE__KIND__PUSH && !is_filling && change->step) {
        MN_TRY(mn_row_chunk_check_push(chunk, &push, err));
        MN_TRY(mn_row_chunk_push(chunk, &push, &reply, err));
    } else if (change->kind == MN__CHANGE__KIND__STORE && !is_filling) {
        MN_TRY(mn_row_chunk_check_store(chunk, payload, bytes, err));
        MN_TRY(mn_row_chunk_store(chunk, payload, bytes, &reply, err));
    }
    return reply.outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED ? MN_OK : misfit(change, err);
}

/* After a failure the pieces are as they were, since the change will come again. */
static int apply(struct mn_shard *shard, const Mn__Change *change, const void *payload,
                 struct mn_error *err) {
    struct mn_held_chunk *held = &shard->chunks[change->chunk];
    if (!held->rows) return apply_to_dense(shard, change, payload) ? MN_OK : misfit(change, err);
    size_t bytes = held->piece_bytes + change->payload_bytes;
    if (change->kind == MN__CHANGE__KIND__PIECE || held->piece_bytes) {
        char *pieces = realloc(held->pieces, bytes + 1);
        if (!pieces) return mn_fail(err, MN_ENOMEM, "out of memory for %zu bytes of rows", bytes);
        if (payload) memcpy(pieces + held->piece_bytes, payload, change->payload_bytes);
        payload = held->pieces = pieces;
    }
    if (change->kind == MN__CHANGE__KIND__PIECE) {
        held->piece_bytes = bytes;
        return MN_OK;
    }
    MN_TRY(apply_to_rows(held->rows, change, payload, bytes, err));
    free(held->pieces);
    held->pieces = NULL;
    held->piece_bytes = 0;
    return MN_OK;
}

/* A follower that is not complete yet can be given up, and the job goes on without it. */
static void run_out_of_room(struct mn_shard *shard, const struct mn_held_chunk *held,
                            const char *reason) {
    if (!mn_row_chunk_is_filling(held->rows))
        mn_shard_fail(shard, reason);
    else if (!shard->overflow)
        shard->overflow = mn_copy_text(reason);
}

int mn_shard_follow(struct mn_shard *shard, const struct mn_event *event, struct mn_outbox *outbox,
                    struct mn_error *err) {
    const Mn__Forward *forward = event->message->forward;
    if (forward->n_changes > MN_BATCH_CHUNKS)
        return mn_fail(err, MN_EINVAL, "too many changes in one message");
    Mn__Mark marks[MN_BATCH_CHUNKS], *mark_list[MN_BATCH_CHUNKS];
    Mn__Confirm confirm = {MN_MESSAGE(confirm), forward->job, 0, mark_list};
    size_t offset = 0;
    for (size_t i = 0; i < forward->n_changes; i++) {
        const Mn__Change *change = forward->changes[i];
        if (change->chunk >= shard->layout->chunk_count || change->payload_bytes % sizeof(float) ||
            change->payload_bytes > event->payload_bytes - offset)
            return mn_fail(err, MN_EINVAL, "a change that does not fit its chunk or its payload");
        const void *payload = change->payload_bytes ? (const char *)event->payload + offset : NULL;
        offset += change->payload_bytes;

        /* This is the fence: a primary that has been replaced gets no confirmation, and so can
         * acknowledge nothing. A change that is early or late is sent again. */
        struct mn_held_chunk *held = &shard->chunks[change->chunk];
        if (held->tenure == 0 || change->tenure != held->tenure) continue;
        if (change->position == held->position + 1) {
            int code = apply(shard, change, payload, err);
            if (code == MN_ENOMEM) {
                run_out_of_room(shard, held, err->text);
                break;
            }
            MN_TRY(code);
            held->position++;
        }
        marks[confirm.n_marks] =
            (Mn__Mark){MN_MESSAGE(mark), change->chunk, held->tenure, held->position};
        mark_list[confirm.n_marks] = &marks[confirm.n_marks];
        confirm.n_marks++;
    }
    if (confirm.n_marks)
        mn_outbox_send(outbox, event->from, MN_ENVELOPE(CONFIRM, confirm, &confirm));
    return MN_OK;
}
