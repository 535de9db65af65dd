#include "server/replication/forwarder.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "server/replication/change_queue.h"

enum { FOLLOWERS = MN_PLACES - 1, RESEND_MS = 500, MAX_RESEND_MS = 8000 };

/* To a server that follows some of our chunks. */
struct link {
    const struct mn_forwarder *forwarder;
    Mn__ServerAddress server;
    struct mn_change_queue *changes;
    int64_t resend_at_ms, timeout_ms;
};

struct follower {
    struct link *link; /* NULL if there is none */
    uint64_t tenure;
    uint64_t position; /* of the latest change; 0 until the chunk has been sent */
    bool is_filling;   /* a row chunk's pages have been sent up to the cursor */
    struct mn_row_cursor cursor;
};

struct waiting_reply {
    uint64_t serial;
    struct mn_packet packet;
};

struct mn_forwarder {
    uint64_t job;
    const struct mn_job_rules *rules;
    const struct mn_held_chunk *chunks;
    struct follower (*followers)[FOLLOWERS]; /* for each of those */
    struct link **links;
    size_t link_count;
    struct waiting_reply *replies;
    size_t reply_count;
    uint64_t latest_serial, latest_fill_serial;
    bool is_active, is_paused, may_be_near;
    size_t filled_below; /* over chunks times followers */
};

struct mn_forwarder *mn_forwarder_new(uint64_t job, const struct mn_job_rules *rules,
                                      const struct mn_held_chunk *chunks) {
    struct mn_forwarder *forwarder = mn_alloc(1, sizeof *forwarder);
    *forwarder = (struct mn_forwarder){
        job, rules, chunks,
        .followers = mn_alloc(rules->layout->chunk_count, sizeof *forwarder->followers)};
    return forwarder;
}

static size_t follower_count(const struct mn_forwarder *forwarder) {
    return (size_t)forwarder->rules->layout->chunk_count * FOLLOWERS;
}

static struct follower *follower_at(const struct mn_forwarder *forwarder, size_t index) {
    return &forwarder->followers[index / FOLLOWERS][index % FOLLOWERS];
}

static const struct follower *find_follower(const struct mn_forwarder *forwarder, uint32_t chunk,
                                            const struct link *link, uint64_t tenure) {
    const struct follower *followers = forwarder->followers[chunk];
    for (size_t i = 0; i < FOLLOWERS; i++)
        if (followers[i].link == link && followers[i].tenure == tenure) return &followers[i];
    return NULL;
}

static bool is_still_followed(const void *context, const Mn__Change *change) {
    const struct link *link = context;
    return find_follower(link->forwarder, change->chunk, link, change->tenure) != NULL;
}

/* A waiting reply may depend on a follower that is gone, so it is dropped. Its task asks again in
 * the new generation, and hears that the ticket is in once the changes that remain are confirmed.
 */
static void begin_generation(struct mn_forwarder *forwarder) {
    for (size_t i = 0; i < forwarder->reply_count; i++)
        mn_packet_release(&forwarder->replies[i].packet);
    forwarder->reply_count = forwarder->filled_below = 0;
    forwarder->is_active = false;
    for (size_t i = forwarder->link_count; i-- > 0;) {
        struct link *link = forwarder->links[i];
        mn_change_queue_renew(link->changes, forwarder->may_be_near, is_still_followed, link);
        bool is_used = false;
        for (size_t j = 0; j < follower_count(forwarder) && !is_used; j++)
            is_used = follower_at(forwarder, j)->link == link;
        if (is_used) continue;
        free(link->server.address);
        mn_change_queue_free(link->changes);
        free(link);
        forwarder->links[i] = forwarder->links[--forwarder->link_count];
    }
}

void mn_forwarder_free(struct mn_forwarder *forwarder) {
    if (!forwarder) return;
    memset(forwarder->followers, 0, follower_count(forwarder) * sizeof(struct follower));
    begin_generation(forwarder);
    free(forwarder->replies);
    free(forwarder->links);
    free(forwarder->followers);
    free(forwarder);
}

static struct link *find_link(const struct mn_forwarder *forwarder, uint64_t node) {
    for (size_t i = 0; i < forwarder->link_count; i++)
        if (forwarder->links[i]->server.node == node) return forwarder->links[i];
    return NULL;
}

static struct link *link_to(struct mn_forwarder *forwarder, const Mn__ServerAddress *server) {
    struct link *link = find_link(forwarder, server->node);
    if (link) return link;
    link = mn_alloc(1, sizeof *link);
    *link = (struct link){forwarder,
                          {MN_MESSAGE(server_address), .node = server->node,
                           .address = mn_copy_text(server->address)},
                          mn_change_queue_new(),
                          .resend_at_ms = MN_NEVER,
                          .timeout_ms = RESEND_MS};
    return MN_APPEND(forwarder->links, forwarder->link_count, link);
}

/* A follower whose tenure goes on keeps its position, and its changes that are unconfirmed. */
static struct follower follower_in(struct mn_forwarder *forwarder, const Mn__ShardMap *map,
                                   uint32_t chunk, size_t index) {
    size_t place = (size_t)chunk * MN_PLACES + 1 + index;
    if (!forwarder->chunks[chunk].is_led || !map->holders[place]) return (struct follower){0};
    struct link *link = link_to(forwarder, map->servers[map->holders[place] - 1]);
    const struct follower *earlier = find_follower(forwarder, chunk, link, map->tenures[place]);
    return earlier ? *earlier : (struct follower){link, .tenure = map->tenures[place]};
}

void mn_forwarder_adopt(struct mn_forwarder *forwarder, const Mn__ShardMap *map) {
    forwarder->may_be_near = map->allow_shared_memory;
    for (uint32_t chunk = 0; chunk < forwarder->rules->layout->chunk_count; chunk++) {
        struct follower after[FOLLOWERS];
        for (size_t i = 0; i < FOLLOWERS; i++) after[i] = follower_in(forwarder, map, chunk, i);
        memcpy(forwarder->followers[chunk], after, sizeof after);
    }
    begin_generation(forwarder);
}

void mn_forwarder_activate(struct mn_forwarder *forwarder) {
    forwarder->is_active = true;
}

static void enqueue(struct mn_forwarder *forwarder, struct follower *follower, Mn__Change change,
                    const void *payload) {
    assert(follower->link);
    change.tenure = follower->tenure;
    change.position = ++follower->position;
    mn_change_queue_add(follower->link->changes, ++forwarder->latest_serial, &change, payload);
}

/* A follower that has been sent nothing yet will get the change as part of the whole chunk. It
 * cannot be promoted before that, so no reply need wait for it. */
void mn_forwarder_record(struct mn_forwarder *forwarder, Mn__Change change, const void *payload) {
    assert(forwarder->chunks[change.chunk].is_led);
    struct follower *followers = forwarder->followers[change.chunk];
    for (size_t i = 0; i < FOLLOWERS; i++)
        if (followers[i].position > 0) enqueue(forwarder, &followers[i], change, payload);
}

static void enqueue_in_fragments(struct mn_forwarder *forwarder, struct follower *follower,
                                 Mn__Change change, const char *payload, size_t bytes) {
    Mn__Change fragment = {MN_MESSAGE(change), .kind = MN__CHANGE__KIND__FRAGMENT,
                           .chunk = change.chunk, .payload_bytes = MN_BATCH_BYTES};
    for (; bytes > MN_BATCH_BYTES; bytes -= MN_BATCH_BYTES, payload += MN_BATCH_BYTES)
        enqueue(forwarder, follower, fragment, payload);
    change.payload_bytes = (uint32_t)bytes;
    enqueue(forwarder, follower, change, payload);
}

bool mn_forwarder_is_filling(const struct mn_forwarder *forwarder, uint32_t chunk) {
    for (size_t i = 0; i < FOLLOWERS; i++)
        if (forwarder->followers[chunk][i].is_filling) return true;
    return false;
}

void mn_forwarder_record_rows(struct mn_forwarder *forwarder, Mn__Change change,
                              const struct mn_row_push *push, struct mn_row_bytes journal) {
    assert(journal.data || !mn_forwarder_is_filling(forwarder, change.chunk));
    Mn__Change page = {MN_MESSAGE(change), .kind = MN__CHANGE__KIND__PAGE, .chunk = change.chunk};
    for (size_t i = 0; i < FOLLOWERS; i++) {
        struct follower *follower = &forwarder->followers[change.chunk][i];
        if (follower->is_filling)
            enqueue_in_fragments(forwarder, follower, page, journal.data, journal.count);
        else if (follower->position > 0)
            enqueue_in_fragments(forwarder, follower, change, push->payload, push->bytes);
    }
}

/* Sends the entry as it stands. This and the next return the bytes sent. */
static size_t send_staged(struct mn_forwarder *forwarder, struct follower *follower, uint32_t chunk,
                          uint32_t rank) {
    const struct mn_staging *staging = forwarder->chunks[chunk].staging;
    const struct mn_staged *push = mn_staging_entry(staging, rank);
    Mn__Change change = {MN_MESSAGE(change),
                         .kind = push->step ? MN__CHANGE__KIND__STAGE : MN__CHANGE__KIND__UNSTAGE,
                         .chunk = chunk,
                         .number = push->step ? push->ticket : push->name,
                         .step = push->step,
                         .has_rank = true,
                         .rank = rank};
    void *buffer = NULL;
    const void *values = push->step ? mn_staging_values(staging, rank, &buffer) : NULL;
    enqueue_in_fragments(forwarder, follower, change, values, push->bytes);
    free(buffer);
    return push->bytes;
}

/* What waits at the chunk is the last that a new follower is sent. */
static size_t fill_waiting(struct mn_forwarder *forwarder, uint32_t index,
                           struct follower *follower) {
    const struct mn_held_chunk *held = &forwarder->chunks[index];
    size_t bytes = 0;
    for (uint32_t i = 0; i < forwarder->rules->policy->workers; i++) {
        if (held->staging && mn_staging_entry(held->staging, i)->name)
            bytes += send_staged(forwarder, follower, index, i);
        void *buffer;
        const float *early = held->dense ? mn_chunk_early_gradient(held->dense, i, &buffer) : NULL;
        if (!early) continue;
        size_t count = mn_layout_chunk_values(forwarder->rules->layout, index);
        enqueue(forwarder, follower,
                (Mn__Change){MN_MESSAGE(change), .kind = MN__CHANGE__KIND__EARLY, .chunk = index,
                             .number = i, .payload_bytes = (uint32_t)(count * sizeof(float))},
                early);
        bytes += count * sizeof(float);
        free(buffer);
    }
    return bytes;
}

void mn_forwarder_record_staged(struct mn_forwarder *forwarder, uint32_t chunk, uint32_t rank) {
    struct follower *followers = forwarder->followers[chunk];
    for (size_t i = 0; i < FOLLOWERS; i++)
        if (followers[i].position > 0 && !followers[i].is_filling)
            send_staged(forwarder, &followers[i], chunk, rank);
}

/* Sends the next page, and after the last the image. Both of these return the bytes sent. */
static size_t fill_rows(struct mn_forwarder *forwarder, uint32_t index, struct follower *follower) {
    struct mn_row_chunk *chunk = forwarder->chunks[index].rows;
    Mn__Change change = {MN_MESSAGE(change), .kind = MN__CHANGE__KIND__EMPTY, .chunk = index};
    if (follower->position == 0) enqueue(forwarder, follower, change, NULL);
    void *payload = mn_resize(NULL, MN_BATCH_BYTES, 1);
    size_t bytes =
               mn_row_records_fill_page(mn_row_chunk_records(chunk), &follower->cursor, payload),
           image_bytes = 0;
    change.kind = MN__CHANGE__KIND__PAGE;
    enqueue_in_fragments(forwarder, follower, change, payload, bytes);
    free(payload);
    follower->is_filling = follower->cursor.store != MN_NO_MORE_PAGES;
    if (follower->is_filling) return MN_BATCH_BYTES; /* a page with few rows took as long to make */

    Mn__ChunkImage image;
    payload = mn_row_chunk_image(chunk, &image, &image_bytes);
    change.kind = MN__CHANGE__KIND__IMAGE;
    change.image = &image;
    enqueue_in_fragments(forwarder, follower, change, payload, image_bytes);
    free(payload);
    return bytes + image_bytes;
}

static size_t fill(struct mn_forwarder *forwarder, uint32_t index, struct follower *follower) {
    struct mn_chunk *chunk = forwarder->chunks[index].dense;
    Mn__ChunkImage image = mn_chunk_image(chunk);
    enqueue(forwarder, follower,
            (Mn__Change){MN_MESSAGE(change), .kind = MN__CHANGE__KIND__IMAGE, .chunk = index,
                         .image = &image},
            NULL);
    size_t count = mn_chunk_storage_values(forwarder->rules, index);
    for (size_t at = 0; at < count; at += MN_BATCH_BYTES / sizeof(float)) {
        Mn__Change slice = {
            MN_MESSAGE(change), .kind = MN__CHANGE__KIND__SLICE, .chunk = index, .number = at,
            .payload_bytes = (uint32_t)MN_MIN((count - at) * sizeof(float), MN_BATCH_BYTES)};
        enqueue(forwarder, follower, slice, mn_chunk_storage(chunk) + at);
    }
    return count * sizeof(float);
}

static uint64_t first_unconfirmed(const struct mn_forwarder *forwarder) {
    uint64_t serial = forwarder->latest_serial + 1;
    for (size_t i = 0; i < forwarder->link_count; i++)
        serial = MN_MIN(serial, mn_change_queue_first_serial(forwarder->links[i]->changes));
    return serial;
}

/* A few chunks at a time, so that replies never wait long behind them; and the next few as soon as
 * those are confirmed, so that a steady stream of pushes cannot starve them. */
static void fill_some(struct mn_forwarder *forwarder) {
    if (!forwarder->is_active || forwarder->filled_below == follower_count(forwarder) ||
        first_unconfirmed(forwarder) <= forwarder->latest_fill_serial)
        return;
    for (size_t bytes = 0;
         bytes < MN_IN_FLIGHT_BYTES && forwarder->filled_below < follower_count(forwarder);) {
        uint32_t index = (uint32_t)(forwarder->filled_below / FOLLOWERS);
        struct follower *follower = follower_at(forwarder, forwarder->filled_below);
        if (follower->link && (follower->position == 0 || follower->is_filling)) {
            bytes += forwarder->chunks[index].rows ? fill_rows(forwarder, index, follower)
                                                   : fill(forwarder, index, follower);
            if (!follower->is_filling) bytes += fill_waiting(forwarder, index, follower);
            forwarder->latest_fill_serial = forwarder->latest_serial;
        }
        forwarder->filled_below += !follower->is_filling;
    }
}

bool mn_forwarder_is_drained(const struct mn_forwarder *forwarder) {
    return first_unconfirmed(forwarder) > forwarder->latest_serial;
}

bool mn_forwarder_is_synced(const struct mn_forwarder *forwarder) {
    return forwarder->filled_below == follower_count(forwarder) &&
           first_unconfirmed(forwarder) > forwarder->latest_fill_serial;
}

void mn_forwarder_pause_replies(struct mn_forwarder *forwarder, bool is_paused) {
    forwarder->is_paused = is_paused;
}

/* A reply waits for every earlier change, and not only for its own. The answer to a repeated push,
 * or to a pull, tells of changes that others made. */
void mn_forwarder_hold(struct mn_forwarder *forwarder, struct mn_outbox *outbox, size_t first) {
    if (mn_forwarder_is_drained(forwarder) && !forwarder->is_paused) return;
    for (size_t i = first; i < outbox->packet_count; i++) {
        mn_packet_settle(&outbox->packets[i], 0);
        MN_APPEND(forwarder->replies, forwarder->reply_count,
                  (struct waiting_reply){forwarder->latest_serial, outbox->packets[i]});
    }
    outbox->packet_count = first;
}

void mn_forwarder_confirm(struct mn_forwarder *forwarder, const struct mn_event *event) {
    struct link *link = find_link(forwarder, event->from);
    const Mn__Confirm *confirm = event->message->confirm;
    if (!link || confirm->n_marks > MN_BATCH_CHUNKS ||
        !mn_change_queue_confirm(link->changes, confirm))
        return;
    link->resend_at_ms = MN_NEVER;
    link->timeout_ms = RESEND_MS;
}

static void release_replies(struct mn_forwarder *forwarder, struct mn_outbox *outbox) {
    uint64_t unconfirmed = first_unconfirmed(forwarder);
    size_t released = 0;
    while (released < forwarder->reply_count && forwarder->replies[released].serial < unconfirmed)
        mn_outbox_add(outbox, &forwarder->replies[released++].packet);
    if (released == 0) return;
    forwarder->reply_count -= released;
    memmove(forwarder->replies, forwarder->replies + released,
            forwarder->reply_count * sizeof *forwarder->replies);
}

void mn_forwarder_flush(struct mn_forwarder *forwarder, int64_t now_ms, struct mn_outbox *outbox) {
    if (!forwarder->is_paused) release_replies(forwarder, outbox);
    fill_some(forwarder);
    for (size_t i = 0; i < forwarder->link_count; i++) {
        struct link *link = forwarder->links[i];
        /* Changes or their confirmation may be lost. All that is unconfirmed goes again, and the
         * follower skips what it has. Only the scheduler gives a follower up. */
        if (now_ms >= link->resend_at_ms) {
            mn_change_queue_send_again(link->changes);
            link->timeout_ms = MN_MIN(2 * link->timeout_ms, MAX_RESEND_MS);
            link->resend_at_ms = MN_NEVER;
        }
        mn_change_queue_send(link->changes, forwarder->job, &link->server, outbox);
        if (mn_change_queue_first_serial(link->changes) == UINT64_MAX)
            link->resend_at_ms = MN_NEVER;
        else if (link->resend_at_ms == MN_NEVER)
            link->resend_at_ms = now_ms + link->timeout_ms;
    }
}

int64_t mn_forwarder_deadline_ms(const struct mn_forwarder *forwarder) {
    int64_t deadline_ms = MN_NEVER;
    for (size_t i = 0; i < forwarder->link_count; i++)
        deadline_ms = MN_MIN(deadline_ms, forwarder->links[i]->resend_at_ms);
    return deadline_ms;
}
