#include "server/replication/change_queue.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/transport/region.h"

enum { RING_BYTES = MN_CHANGE_RING_VALUES * sizeof(float), CACHE_LINE_BYTES = 64 };

/* All the chunks of a push have the same step, which can be far larger than the rest of a change.
 */
struct shared_step {
    Mn__Step *message;
    uint8_t *packed;
    size_t bytes, users;
};

struct entry {
    uint64_t serial;
    Mn__Change change; /* with copies of its own of all but the step */
    struct shared_step *step;
    char *payload;
    uint64_t ring_end; /* 0 if the payload is from malloc */
};

struct mn_change_queue {
    struct entry *entries;
    size_t count, sent, sent_bytes; /* the first `sent` are on their way */
    struct shared_step *latest_step;

    bool may_be_near;
    enum { UNMADE, OFFERED, SHARED, REFUSED } ring_state;
    struct mn_region *ring;
    /* These count the bytes ever put in, since it was last empty. */
    uint64_t ring_start, ring_end;
};

struct mn_change_queue *mn_change_queue_new(void) {
    return mn_alloc(1, sizeof(struct mn_change_queue));
}

static void release_step(struct shared_step *step) {
    if (!step || --step->users > 0) return;
    mn_message_free(step->message);
    free(step->packed);
    free(step);
}

static struct shared_step *share_step(struct mn_change_queue *queue, const Mn__Step *step) {
    size_t bytes;
    uint8_t *packed = mn_message_pack(step, &bytes);
    struct shared_step *latest = queue->latest_step;
    if (latest && latest->bytes == bytes && memcmp(latest->packed, packed, bytes) == 0) {
        free(packed);
    } else {
        release_step(latest);
        latest = queue->latest_step = mn_alloc(1, sizeof *latest);
        *latest = (struct shared_step){mn_message_copy(step), packed, bytes, .users = 1};
    }
    latest->users++;
    return latest;
}

static void release_entry(struct entry *entry) {
    release_step(entry->step);
    mn_message_free(entry->change.image);
    mn_message_free(entry->change.version);
    mn_message_free(entry->change.contribution);
    mn_message_free(entry->change.outer_step);
    if (!entry->ring_end) free(entry->payload);
}

void mn_change_queue_free(struct mn_change_queue *queue) {
    if (!queue) return;
    for (size_t i = 0; i < queue->count; i++) release_entry(&queue->entries[i]);
    release_step(queue->latest_step);
    mn_region_free(queue->ring);
    free(queue->entries);
    free(queue);
}

/* Returns false if it has no room. An empty ring begins again at its start, which is cached. */
static bool place_in_ring(struct mn_change_queue *queue, struct entry *entry) {
    size_t bytes = mn_round_up(entry->change.payload_bytes, CACHE_LINE_BYTES);
    if (queue->ring_state != SHARED) return false;
    if (queue->ring_start == queue->ring_end) queue->ring_start = queue->ring_end = 0;
    uint64_t start = queue->ring_end;
    if (start % RING_BYTES + bytes > RING_BYTES) start = mn_round_up(start, RING_BYTES);
    if (start + bytes - queue->ring_start > RING_BYTES) return false;
    entry->payload = (char *)queue->ring->gradients + start % RING_BYTES;
    entry->ring_end = queue->ring_end = start + bytes;
    return true;
}

void mn_change_queue_add(struct mn_change_queue *queue, uint64_t serial, const Mn__Change *change,
                         const void *payload) {
    assert(change->payload_bytes <= MN_BATCH_BYTES);
    struct entry entry = {serial, *change, .step = NULL};
    if (change->step) entry.step = share_step(queue, change->step);
    entry.change.step = entry.step ? entry.step->message : NULL;
    if (change->image) entry.change.image = mn_message_copy(change->image);
    if (change->version) entry.change.version = mn_message_copy(change->version);
    if (change->contribution) entry.change.contribution = mn_message_copy(change->contribution);
    if (change->outer_step) entry.change.outer_step = mn_message_copy(change->outer_step);
    if (change->payload_bytes) {
        if (!place_in_ring(queue, &entry))
            entry.payload = mn_resize(NULL, change->payload_bytes, 1);
        memcpy(entry.payload, payload, change->payload_bytes);
    }
    MN_APPEND(queue->entries, queue->count, entry);
}

uint64_t mn_change_queue_first_serial(const struct mn_change_queue *queue) {
    return queue->count ? queue->entries[0].serial : UINT64_MAX;
}

void mn_change_queue_send_again(struct mn_change_queue *queue) {
    queue->sent = queue->sent_bytes = 0;
}

/* A dropped change may still reach a follower that is about to be promoted, and must then have its
 * own values. So the ring is left as it is, for as long as the follower has it mapped. */
void mn_change_queue_renew(struct mn_change_queue *queue, bool may_be_near,
                           bool (*is_wanted)(const void *context, const Mn__Change *change),
                           const void *context) {
    size_t kept = 0;
    for (size_t i = 0; i < queue->count; i++) {
        struct entry entry = queue->entries[i];
        if (!is_wanted(context, &entry.change)) {
            release_entry(&entry);
            continue;
        }
        if (entry.ring_end)
            entry.payload = mn_copy_bytes(entry.payload, entry.change.payload_bytes);
        entry.ring_end = 0;
        queue->entries[kept++] = entry;
    }
    mn_region_free(queue->ring);
    *queue = (struct mn_change_queue){queue->entries, kept, .latest_step = queue->latest_step,
                                      .may_be_near = may_be_near};
}

static bool is_confirmed(const Mn__Confirm *confirm, const Mn__Change *change, size_t hint) {
    for (size_t i = 0; i < confirm->n_marks; i++) {
        const Mn__Mark *mark = confirm->marks[(hint + i) % confirm->n_marks];
        if (mark->chunk == change->chunk && mark->tenure == change->tenure &&
            mark->position >= change->position)
            return true;
    }
    return false;
}

/* A follower that cannot open the ring, at first or later, gets the values in messages. */
static void hear_of_ring(struct mn_change_queue *queue, const Mn__Confirm *confirm) {
    if (!queue->ring || queue->ring_state == REFUSED ||
        confirm->ring_token.len != MN_REGION_TOKEN_BYTES ||
        memcmp(confirm->ring_token.data, queue->ring->token, MN_REGION_TOKEN_BYTES) != 0)
        return;
    if (queue->ring_state == SHARED && !confirm->is_ring_open) mn_change_queue_send_again(queue);
    queue->ring_state = confirm->is_ring_open ? SHARED : REFUSED;
}

/* A mark covers all of its tenure up to a position. So a lost one is made good by the next, and one
 * that is late, repeated or of an earlier tenure matches nothing that still waits. */
bool mn_change_queue_confirm(struct mn_change_queue *queue, const Mn__Confirm *confirm) {
    hear_of_ring(queue, confirm);
    /* Only from the front: after a loss, all that follows is sent and confirmed again anyway. */
    size_t done = 0;
    for (; done < queue->count && is_confirmed(confirm, &queue->entries[done].change, done);
         done++) {
        struct entry *entry = &queue->entries[done];
        if (done < queue->sent) queue->sent_bytes -= entry->change.payload_bytes;
        if (entry->ring_end) queue->ring_start = entry->ring_end;
        release_entry(entry);
    }
    if (done == 0) return false;
    queue->sent -= MN_MIN(done, queue->sent);
    queue->count -= done;
    assert(queue->sent <= queue->count && (queue->sent > 0 || queue->sent_bytes == 0));
    memmove(queue->entries, queue->entries + done, queue->count * sizeof *queue->entries);
    return true;
}

/* Returns false unless there is one to offer. */
static bool describe_ring(struct mn_change_queue *queue, Mn__Ring *ring) {
    struct mn_error ignored;
    if (queue->ring_state == UNMADE && queue->may_be_near)
        queue->ring_state = mn_region_new(MN_CHANGE_RING_VALUES, &queue->ring, &ignored) == MN_OK
                                ? OFFERED
                                : REFUSED;
    if (queue->ring_state != OFFERED && queue->ring_state != SHARED) return false;
    *ring = (Mn__Ring){MN_MESSAGE(ring), .pid = (uint32_t)getpid(),
                       .descriptor = (uint32_t)queue->ring->fd,
                       .token = {MN_REGION_TOKEN_BYTES, queue->ring->token}};
    return true;
}

static void send_batch(struct mn_change_queue *queue, uint64_t job, const Mn__ServerAddress *server,
                       struct mn_outbox *outbox) {
    Mn__Change changes[MN_BATCH_CHUNKS], *list[MN_BATCH_CHUNKS];
    struct iovec spans[MN_BATCH_CHUNKS];
    Mn__Ring ring;
    Mn__Forward forward = {MN_MESSAGE(forward), .job = job, .changes = list,
                           .ring = describe_ring(queue, &ring) ? &ring : NULL};
    size_t inline_bytes = 0, span_count = 0;
    const struct shared_step *step = NULL;
    for (; queue->sent < queue->count && forward.n_changes < MN_BATCH_CHUNKS; queue->sent++) {
        const struct entry *entry = &queue->entries[queue->sent];
        size_t bytes = entry->change.payload_bytes;
        bool is_shared = entry->ring_end && queue->ring_state == SHARED;
        if (!is_shared && inline_bytes + bytes > MN_BATCH_BYTES) break;
        Mn__Change *change = list[forward.n_changes] = &changes[forward.n_changes];
        forward.n_changes++;
        *change = entry->change;
        change->has_repeats_step = change->repeats_step = step && entry->step == step;
        if (change->repeats_step) change->step = NULL;
        step = entry->step;
        queue->sent_bytes += bytes;
        if (is_shared) {
            change->has_ring_offset = true;
            change->ring_offset = (uint32_t)(entry->payload - (char *)queue->ring->gradients);
        } else if (bytes) {
            spans[span_count++] = (struct iovec){entry->payload, bytes};
            inline_bytes += bytes;
        }
    }
    assert(forward.n_changes > 0);
    mn_outbox_send_to_server(outbox, server, MN_ENVELOPE(FORWARD, forward, &forward), NULL, 0)
        ->is_near = queue->may_be_near;
    mn_outbox_gather(outbox, spans, span_count);
}

void mn_change_queue_send(struct mn_change_queue *queue, uint64_t job,
                          const Mn__ServerAddress *server, struct mn_outbox *outbox) {
    while (queue->sent < queue->count && queue->sent_bytes < MN_IN_FLIGHT_BYTES)
        send_batch(queue, job, server, outbox);
}
