#include "server/replication/follower.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "server/hyperparameters.h"
#include "server/replication/change_queue.h"
#include "server/rounds/round_service.h"

struct replica {
    uint64_t tenure, position; /* of the latest change that it has made */
    char *fragments;           /* of the next change's payload */
    size_t fragment_bytes;
};

struct ring {
    uint64_t primary;
    struct mn_region *region;
};

struct mn_follower {
    const struct mn_job_rules *rules;
    const struct mn_held_chunk *chunks;
    struct replica *replicas; /* one for each of those */
    float *scratch;           /* room for one chunk's gradient */
    mn_region_opener *open_region;
    struct ring *rings;
    size_t ring_count;
};

struct mn_follower *mn_follower_new(const struct mn_job_rules *rules,
                                    const struct mn_held_chunk *chunks,
                                    mn_region_opener *open_region) {
    struct mn_follower *follower = mn_alloc(1, sizeof *follower);
    *follower = (struct mn_follower){
        rules, chunks, mn_alloc(rules->layout->chunk_count, sizeof(struct replica)),
        mn_alloc(rules->layout->chunk_values, sizeof(float)), .open_region = open_region};
    return follower;
}

static void close_rings(struct mn_follower *follower) {
    while (follower->ring_count > 0) mn_region_free(follower->rings[--follower->ring_count].region);
}

void mn_follower_free(struct mn_follower *follower) {
    if (!follower) return;
    for (uint32_t i = 0; i < follower->rules->layout->chunk_count; i++)
        free(follower->replicas[i].fragments);
    close_rings(follower);
    free(follower->rings);
    free(follower->replicas);
    free(follower->scratch);
    free(follower);
}

/* A tenure outlasts generations that leave it alone. A new one starts over with the whole chunk, so
 * whatever an earlier primary had yet to send does not matter. */
void mn_follower_assign(struct mn_follower *follower, uint32_t chunk, uint64_t tenure) {
    assert(tenure == 0 || !follower->chunks[chunk].dense != !follower->chunks[chunk].rows);
    struct replica *replica = &follower->replicas[chunk];
    close_rings(follower); /* each generation has new ones */
    if (tenure == replica->tenure) return;
    free(replica->fragments);
    *replica = (struct replica){.tenure = tenure};
}

static bool apply_push(struct mn_follower *follower, const Mn__Change *change,
                       const void *payload) {
    struct mn_chunk *chunk = follower->chunks[change->chunk].dense;
    struct mn_error err;
    bool is_noop = change->step && change->step->is_noop;
    if (!change->step || !mn_hyperparameters_are_sound(follower->rules, change->step) ||
        change->rank >= follower->rules->policy->workers ||
        change->payload_bytes !=
            (is_noop ? 0 : mn_layout_push_bytes(follower->rules->layout, change->chunk)) ||
        mn_tickets_check(mn_chunk_tickets(chunk), change->number, &err) != MN_OK)
        return false;
    /* The primary has judged its staleness. */
    struct mn_push push = {change->number, UINT64_MAX, change->rank, change->step,
                           .gradient =
                               is_noop ? NULL
                                       : mn_layout_decode(follower->rules->layout, change->chunk,
                                                          payload, follower->scratch)};
    Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
    mn_chunk_push(chunk, &push, &reply);
    return reply.outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
}

static bool apply_to_dense(struct mn_follower *follower, const Mn__Change *change,
                           const void *payload) {
    struct mn_chunk *chunk = follower->chunks[change->chunk].dense;
    size_t count = change->payload_bytes / sizeof(float);
    size_t storage = mn_chunk_storage_values(follower->rules, change->chunk);
    Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
    switch (change->kind) {
    case MN__CHANGE__KIND__IMAGE: return change->image && mn_chunk_set_image(chunk, change->image);
    case MN__CHANGE__KIND__SLICE:
        if (count == 0 || change->number > storage || count > storage - change->number)
            return false;
        memcpy(mn_chunk_storage(chunk) + change->number, payload, change->payload_bytes);
        return true;
    case MN__CHANGE__KIND__STORE:
        if (change->number < mn_layout_planes(follower->rules->layout) &&
            count == mn_layout_chunk_values(follower->rules->layout, change->chunk))
            mn_chunk_overwrite(chunk, (uint32_t)change->number, payload, &reply);
        return reply.outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
    case MN__CHANGE__KIND__OFFER:
        if (change->version &&
            count == mn_layout_chunk_values(follower->rules->layout, change->chunk))
            mn_chunk_offer(chunk, change->version, payload, &reply);
        return reply.outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
    case MN__CHANGE__KIND__PUSH: return apply_push(follower, change, payload);
    case MN__CHANGE__KIND__EARLY:
        return count == mn_layout_chunk_values(follower->rules->layout, change->chunk) &&
               mn_chunk_set_early_gradient(chunk, change->number, payload);
    case MN__CHANGE__KIND__CONTRIBUTION:
    case MN__CHANGE__KIND__CLOSE:
        return mn_round_follow(follower->rules, chunk, change, payload, follower->scratch);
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
    bool is_filling = mn_row_records_is_filling(mn_row_chunk_records(chunk));
    if (change->kind == MN__CHANGE__KIND__EMPTY) {
        mn_row_records_begin_filling(mn_row_chunk_records(chunk));
        return MN_OK;
    }
    if (change->kind == MN__CHANGE__KIND__PAGE && is_filling)
        return mn_row_chunk_load_page(chunk, payload, bytes, false, err);
    if (change->kind == MN__CHANGE__KIND__IMAGE && change->image)
        return mn_row_chunk_set_image(chunk, change->image, payload, bytes, err);
    if (change->kind == MN__CHANGE__KIND__COPY) {
        /* We may still have this cut, if the primary was told sooner to release it. */
        mn_row_chunk_copy(chunk, change->number);
        return MN_OK;
    }
    if (change->kind == (change->step ? MN__CHANGE__KIND__PUSH : MN__CHANGE__KIND__STORE) &&
        !is_filling) {
        MN_TRY(mn_row_chunk_check_push(chunk, &push, err));
        MN_TRY(mn_row_chunk_push(chunk, &push, &reply, err));
    }
    return reply.outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED ? MN_OK : misfit(change, err);
}

static int apply_to_chunk(struct mn_follower *follower, const Mn__Change *change,
                          const void *payload, size_t bytes, struct mn_error *err) {
    struct mn_row_chunk *rows = follower->chunks[change->chunk].rows;
    if (rows) return apply_to_rows(rows, change, payload, bytes, err);
    return apply_to_dense(follower, change, payload) ? MN_OK : misfit(change, err);
}

static int commit(struct mn_follower *follower, const Mn__Change *change, struct mn_error *err) {
    struct mn_staging *staging = follower->chunks[change->chunk].staging;
    const struct mn_staged *staged = mn_staging_entry(staging, change->rank);
    if (!staged->step) return misfit(change, err);
    Mn__Change push = *change;
    push.kind = MN__CHANGE__KIND__PUSH;
    push.number = staged->ticket;
    push.step = staged->step;
    push.payload_bytes = (uint32_t)staged->bytes;
    void *buffer;
    const void *values = mn_staging_values(staging, change->rank, &buffer);
    int code = apply_to_chunk(follower, &push, values, staged->bytes, err);
    free(buffer);
    if (code == MN_OK) mn_staging_close(staging, change->rank, staged->name);
    return code;
}

/* With all of the change's payload. */
static int apply_whole(struct mn_follower *follower, const Mn__Change *change, const void *payload,
                       size_t bytes, struct mn_error *err) {
    struct mn_staging *staging = follower->chunks[change->chunk].staging;
    Mn__Change__Kind kind = change->kind;
    if (staging && kind == MN__CHANGE__KIND__IMAGE) mn_staging_empty(staging);
    if (kind != MN__CHANGE__KIND__STAGE && kind != MN__CHANGE__KIND__COMMIT &&
        kind != MN__CHANGE__KIND__UNSTAGE)
        return apply_to_chunk(follower, change, payload, bytes, err);
    if (!staging || change->rank >= follower->rules->policy->workers ||
        (kind == MN__CHANGE__KIND__STAGE && !(change->step && change->step->whole)))
        return misfit(change, err);
    if (kind == MN__CHANGE__KIND__COMMIT) return commit(follower, change, err);
    if (kind == MN__CHANGE__KIND__UNSTAGE)
        mn_staging_close(staging, change->rank, change->number);
    else
        mn_staging_put(staging, change->rank,
                       (struct mn_staged){change->step->whole, change->number, change->step, bytes},
                       payload, NULL);
    return MN_OK;
}

/* After a failure the fragments are as they were, since the change will come again. */
static int apply(struct mn_follower *follower, const Mn__Change *change, const void *payload,
                 struct mn_error *err) {
    struct replica *replica = &follower->replicas[change->chunk];
    if (follower->chunks[change->chunk].dense)
        return apply_whole(follower, change, payload, change->payload_bytes, err);
    size_t bytes = replica->fragment_bytes + change->payload_bytes;
    if (change->kind == MN__CHANGE__KIND__FRAGMENT || replica->fragment_bytes) {
        char *fragments = realloc(replica->fragments, bytes + 1);
        if (!fragments)
            return mn_fail(err, MN_ENOMEM, "out of memory for %zu bytes of rows", bytes);
        if (payload) memcpy(fragments + replica->fragment_bytes, payload, change->payload_bytes);
        payload = replica->fragments = fragments;
    }
    if (change->kind == MN__CHANGE__KIND__FRAGMENT) {
        replica->fragment_bytes = bytes;
        return MN_OK;
    }
    MN_TRY(apply_whole(follower, change, payload, bytes, err));
    free(replica->fragments);
    replica->fragments = NULL;
    replica->fragment_bytes = 0;
    return MN_OK;
}

/* NULL if it cannot be opened. */
static const char *find_ring(struct mn_follower *follower, uint64_t primary,
                             const Mn__Ring *offer) {
    if (!offer || offer->token.len != MN_REGION_TOKEN_BYTES || !follower->open_region) return NULL;
    size_t i = 0;
    while (i < follower->ring_count && follower->rings[i].primary != primary) i++;
    if (i == follower->ring_count)
        MN_APPEND(follower->rings, follower->ring_count, (struct ring){.primary = primary});
    struct ring *ring = &follower->rings[i];
    if (!ring->region || memcmp(ring->region->token, offer->token.data, offer->token.len) != 0) {
        struct mn_region *region = follower->open_region(offer->pid, offer->descriptor,
                                                         offer->token.data, MN_CHANGE_RING_VALUES);
        if (!region) return NULL;
        mn_region_free(ring->region);
        ring->region = region;
    }
    return (const char *)ring->region->gradients;
}

int mn_follower_receive(struct mn_follower *follower, const struct mn_event *event,
                        struct mn_outbox *outbox, bool *was_filling, struct mn_error *err) {
    const Mn__Forward *forward = event->message->forward;
    if (forward->n_changes > MN_BATCH_CHUNKS)
        return mn_fail(err, MN_EINVAL, "too many changes in one message");
    Mn__Mark marks[MN_BATCH_CHUNKS], *mark_list[MN_BATCH_CHUNKS];
    Mn__Confirm confirm = {MN_MESSAGE(confirm), .job = forward->job, .n_marks = 0,
                           .marks = mark_list};
    const char *ring = find_ring(follower, event->from, forward->ring);
    confirm.has_ring_token = confirm.has_is_ring_open = forward->ring != NULL;
    if (forward->ring) confirm.ring_token = forward->ring->token;
    confirm.is_ring_open = ring != NULL;
    size_t offset = 0;
    int code = MN_OK;
    Mn__Step *step = NULL;
    for (size_t i = 0; i < forward->n_changes; i++) {
        Mn__Change whole = *forward->changes[i];
        const Mn__Change *change = &whole;
        step = whole.step = whole.repeats_step ? step : whole.step;
        bool is_shared = change->has_ring_offset;
        size_t start = is_shared ? change->ring_offset : offset;
        if (change->chunk >= follower->rules->layout->chunk_count ||
            (start | change->payload_bytes) % sizeof(float) ||
            start + change->payload_bytes >
                (is_shared ? MN_CHANGE_RING_VALUES * sizeof(float) : event->payload_bytes))
            return mn_fail(err, MN_EINVAL, "a change that does not fit its chunk or its payload");
        if (is_shared && !ring) continue; /* it comes again, with its values */
        const char *values = is_shared ? ring : (const char *)event->payload;
        const void *payload = change->payload_bytes ? values + start : NULL;
        offset += is_shared ? 0 : change->payload_bytes;

        /* This is the fence: a primary that has been replaced gets no confirmation, and so can
         * acknowledge nothing. One that is ahead of our map sends again until we have caught up. */
        struct replica *replica = &follower->replicas[change->chunk];
        if (replica->tenure == 0 || change->tenure != replica->tenure) continue;

        /* Only the very next change is made. A repeat is confirmed again, in case that was lost.
         * One after a gap is dropped, since the primary sends again all that is unconfirmed. */
        if (change->position == replica->position + 1) code = apply(follower, change, payload, err);
        if (code == MN_ENOMEM) {
            *was_filling = mn_row_records_is_filling(
                mn_row_chunk_records(follower->chunks[change->chunk].rows));
            break;
        }
        MN_TRY(code);
        replica->position += change->position == replica->position + 1;
        marks[confirm.n_marks] =
            (Mn__Mark){MN_MESSAGE(mark), .chunk = change->chunk, .tenure = replica->tenure,
                       .position = replica->position};
        mark_list[confirm.n_marks] = &marks[confirm.n_marks];
        confirm.n_marks++;
    }
    if (confirm.n_marks || (forward->ring && !ring))
        mn_outbox_send(outbox, event->from, MN_ENVELOPE(CONFIRM, confirm, &confirm));
    return code;
}
