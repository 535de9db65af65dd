#include "server/checkpoints/checkpointer.h"

#include <assert.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "server/checkpoints/fetcher.h"

/* These bound the memory that a slow disk can cost. A read over the limit is asked for again. */
enum { MAX_APPENDS = 8, MAX_READS = 64 };

struct part {
    Mn__PartKey key;
    Mn__PartState state;
    Mn__PartOrder *order;       /* while it is being written */
    struct mn_fetcher *fetcher; /* likewise */
    size_t appends;
    uint64_t writing; /* a copy that was given up may be ordered again before its writes return */
};

struct mn_checkpointer {
    struct part **parts;
    size_t part_count, reads;
    size_t writing_count; /* these come first, so that a step need not look at the others */
    uint64_t edition, known_edition; /* of the list of whole parts; and the scheduler's */
    uint64_t writings;
    struct mn_disk_queue requests;
    bool has_news;
};

static struct mn_part_name name_of(const Mn__PartKey *key) {
    return (struct mn_part_name){key->job, key->checkpoint, key->part};
}

static struct part *add_part(struct mn_checkpointer *checkpointer, struct mn_part_name name) {
    struct part *part = mn_alloc(1, sizeof *part);
    part->key = (Mn__PartKey){MN_MESSAGE(part_key), .job = name.job, .checkpoint = name.checkpoint,
                              .part = name.part};
    part->state = (Mn__PartState){MN_MESSAGE(part_state), .key = &part->key};
    return MN_APPEND(checkpointer->parts, checkpointer->part_count, part);
}

static struct part *find_part(const struct mn_checkpointer *checkpointer,
                              struct mn_part_name name) {
    for (size_t i = 0; i < checkpointer->part_count; i++)
        if (mn_part_name_equal(name_of(&checkpointer->parts[i]->key), name))
            return checkpointer->parts[i];
    return NULL;
}

struct mn_checkpointer *mn_checkpointer_new(const struct mn_part_name *found, size_t found_count) {
    struct mn_checkpointer *checkpointer = mn_alloc(1, sizeof *checkpointer);
    for (size_t i = 0; i < found_count; i++) add_part(checkpointer, found[i]);
    checkpointer->edition = 1;
    return checkpointer;
}

static void swap_parts(struct mn_checkpointer *checkpointer, size_t a, size_t b) {
    struct part *part = checkpointer->parts[a];
    checkpointer->parts[a] = checkpointer->parts[b];
    checkpointer->parts[b] = part;
}

static void stop_writing(struct mn_checkpointer *checkpointer, struct part *part) {
    for (size_t i = 0; i < checkpointer->writing_count; i++)
        if (checkpointer->parts[i] == part)
            swap_parts(checkpointer, i, --checkpointer->writing_count);
    checkpointer->edition++;
    mn_fetcher_free(part->fetcher);
    mn_message_free(part->order);
    part->fetcher = NULL;
    part->order = NULL;
}

static void forget_part(struct mn_checkpointer *checkpointer, size_t index) {
    struct part *part = checkpointer->parts[index];
    if (part->order) index = checkpointer->writing_count - 1;
    stop_writing(checkpointer, part);
    assert(checkpointer->parts[index] == part);
    free(part->state.failure);
    free(part);
    checkpointer->parts[index] = checkpointer->parts[--checkpointer->part_count];
}

void mn_checkpointer_free(struct mn_checkpointer *checkpointer) {
    if (!checkpointer) return;
    while (checkpointer->part_count > 0) forget_part(checkpointer, checkpointer->part_count - 1);
    mn_disk_queue_release(&checkpointer->requests);
    free(checkpointer->parts);
    free(checkpointer);
}

static struct mn_disk_request *request(struct mn_checkpointer *checkpointer, enum mn_disk_verb verb,
                                       const Mn__PartKey *key) {
    struct mn_disk_request *made = mn_alloc(1, sizeof *made);
    made->verb = verb;
    made->name = name_of(key);
    mn_disk_queue_push(&checkpointer->requests, made);
    return made;
}

static bool has_rows(const Mn__PartOrder *order, uint32_t chunk) {
    return order->has_first_row_chunk && chunk >= order->first_row_chunk;
}

static void begin_part(struct mn_checkpointer *checkpointer, const Mn__PartOrder *order) {
    struct part *part = add_part(checkpointer, name_of(order->key));
    swap_parts(checkpointer, checkpointer->writing_count++, checkpointer->part_count - 1);
    part->order = mn_message_copy(order);
    part->writing = ++checkpointer->writings;
    part->state.has_bytes = true;
    part->state.has_row_bytes = order->has_first_row_chunk;
    part->fetcher = mn_fetcher_new(&(struct mn_fetcher_config){
        order->key->job, order->key->checkpoint, order->era, order->planes,
        order->has_rows_since ? &part->order->rows_since : NULL, &part->order->source,
        .source_count = 1, .is_copy = order->era == 0});
    if (order->era == 0)
        mn_fetcher_want(part->fetcher,
                        (struct mn_wanted_chunk){order->key->checkpoint, .part = order->key->part});
    for (size_t i = 0; i < order->n_chunks; i++)
        mn_fetcher_want(part->fetcher,
                        (struct mn_wanted_chunk){order->key->checkpoint, order->iteration,
                                                 order->chunks[i], order->key->part,
                                                 has_rows(order, order->chunks[i])});
}

/* A whole part goes only when it is named, since the scheduler may not have heard of it yet. A
 * write that the orders no longer list has been given up, and so has one that they list with
 * another source. */
static bool is_unwanted(const struct part *part, const Mn__ServerOrders *orders) {
    struct mn_part_name name = name_of(&part->key);
    for (size_t i = 0; i < orders->n_discards; i++)
        if (mn_part_name_equal(name_of(orders->discards[i]), name)) return true;
    for (size_t i = 0; i < orders->n_parts; i++)
        if (mn_part_name_equal(name_of(orders->parts[i]->key), name))
            return part->order &&
                   part->order->source->server->node != orders->parts[i]->source->server->node;
    return part->order || part->state.failure;
}

void mn_checkpointer_obey(struct mn_checkpointer *checkpointer, const Mn__ServerOrders *orders) {
    checkpointer->known_edition = orders->parts_edition;
    for (size_t i = checkpointer->part_count; i-- > 0;) {
        if (!is_unwanted(checkpointer->parts[i], orders)) continue;
        request(checkpointer, MN_DISK_REMOVE, &checkpointer->parts[i]->key);
        forget_part(checkpointer, i);
    }
    for (size_t i = 0; i < orders->n_parts; i++)
        if (!find_part(checkpointer, name_of(orders->parts[i]->key)))
            begin_part(checkpointer, orders->parts[i]);
}

static void fail_part(struct mn_checkpointer *checkpointer, struct part *part, const char *reason) {
    stop_writing(checkpointer, part);
    part->state.failure = mn_copy_text(reason);
    request(checkpointer, MN_DISK_REMOVE, &part->key);
    checkpointer->has_news = true;
}

static void take_plane(struct mn_checkpointer *checkpointer, const struct mn_event *event) {
    const Mn__Fetch *fetch = event->message->fetched->fetch;
    struct part *part = find_part(checkpointer, name_of(fetch->key));
    if (!part || !part->fetcher) return;
    bool is_wanted = false;
    struct mn_error err;
    if (mn_fetcher_receive(part->fetcher, event, &is_wanted, &err) != MN_OK) {
        fail_part(checkpointer, part, err.text);
    } else if (is_wanted) {
        struct mn_disk_request *append = request(checkpointer, MN_DISK_APPEND, &part->key);
        const Mn__PartPlane *found = event->message->fetched->found;
        append->writing = part->writing;
        append->iteration = found ? found->iteration : part->order->iteration;
        append->chunk = found ? found->chunk : fetch->chunk;
        append->plane = found ? found->plane : fetch->plane;
        append->data = mn_copy_bytes(event->payload, event->payload_bytes);
        append->bytes = event->payload_bytes;
        part->appends++;
        part->state.bytes += event->payload_bytes;
        if (has_rows(part->order, fetch->chunk)) part->state.row_bytes += event->payload_bytes;
    }
}

void mn_checkpointer_receive(struct mn_checkpointer *checkpointer, const struct mn_event *event) {
    if (event->message->body_case == MN__ENVELOPE__BODY_FETCHED) {
        take_plane(checkpointer, event);
    } else if (checkpointer->reads < MAX_READS) {
        const Mn__Fetch *fetch = event->message->fetch;
        struct mn_disk_request *read =
            request(checkpointer, fetch->is_for_copy ? MN_DISK_READ_NTH : MN_DISK_READ, fetch->key);
        read->iteration = fetch->iteration;
        read->chunk = fetch->chunk;
        read->plane = fetch->plane;
        read->peer = event->from;
        read->fetch = mn_message_copy(fetch);
        checkpointer->reads++;
    }
}

struct mn_disk_request *mn_checkpointer_next_request(struct mn_checkpointer *checkpointer) {
    return mn_disk_queue_pop(&checkpointer->requests);
}

static void send_fetched(struct mn_outbox *outbox, uint64_t peer, Mn__Fetched fetched, void *data,
                         size_t bytes) {
    if (data) fetched.failure = NULL;
    struct mn_packet *packet =
        mn_outbox_send(outbox, peer, MN_ENVELOPE(FETCHED, fetched, &fetched));
    packet->payload = data;
    packet->payload_bytes = data ? bytes : 0;
}

void mn_send_fetched(struct mn_outbox *outbox, uint64_t peer, const Mn__Fetch *fetch, void *data,
                     size_t bytes, const char *failure) {
    Mn__Fetched fetched = {MN_MESSAGE(fetched), .fetch = (Mn__Fetch *)fetch,
                           .failure = (char *)failure};
    send_fetched(outbox, peer, fetched, data, bytes);
}

void mn_checkpointer_request_done(struct mn_checkpointer *checkpointer,
                                  struct mn_disk_request *done, struct mn_outbox *outbox) {
    struct part *part = find_part(checkpointer, done->name);
    if (done->verb == MN_DISK_READ || done->verb == MN_DISK_READ_NTH) {
        Mn__PartPlane found = {MN_MESSAGE(part_plane), .chunk = done->chunk, .plane = done->plane,
                               .iteration = done->iteration, .count = done->plane_count};
        Mn__Fetched fetched = {MN_MESSAGE(fetched), .fetch = done->fetch,
                               .failure = done->error.text,
                               .found = done->verb == MN_DISK_READ_NTH ? &found : NULL};
        send_fetched(outbox, done->peer, fetched, done->data, done->bytes);
        done->data = NULL;
        assert(checkpointer->reads > 0);
        checkpointer->reads--;
    } else if (part && part->order && done->writing == part->writing) {
        if (done->error.code != MN_OK) {
            fail_part(checkpointer, part, done->error.text);
        } else if (done->verb == MN_DISK_COMMIT) {
            stop_writing(checkpointer, part);
            checkpointer->has_news = true;
        } else if (--part->appends == 0 && mn_fetcher_is_done(part->fetcher)) {
            /* Only now, when no append can still fail. */
            request(checkpointer, MN_DISK_COMMIT, &part->key)->writing = part->writing;
        }
    }
    if (done->error.code != MN_OK) mn_outbox_log(outbox, "%s", done->error.text);
    mn_disk_request_free(done);
}

static bool is_fetching(const struct part *part) {
    return part->fetcher && part->appends < MAX_APPENDS;
}

bool mn_checkpointer_flush(struct mn_checkpointer *checkpointer, int64_t now_ms,
                           struct mn_outbox *outbox) {
    for (size_t i = 0; i < checkpointer->writing_count; i++)
        if (is_fetching(checkpointer->parts[i]))
            mn_fetcher_flush(checkpointer->parts[i]->fetcher, now_ms, outbox);
    bool has_news = checkpointer->has_news;
    checkpointer->has_news = false;
    return has_news;
}

int64_t mn_checkpointer_deadline_ms(const struct mn_checkpointer *checkpointer) {
    int64_t deadline_ms = MN_NEVER;
    for (size_t i = 0; i < checkpointer->writing_count; i++)
        if (is_fetching(checkpointer->parts[i]))
            deadline_ms =
                MN_MIN(deadline_ms, mn_fetcher_deadline_ms(checkpointer->parts[i]->fetcher));
    return deadline_ms;
}

void mn_checkpointer_report(struct mn_checkpointer *checkpointer, Mn__ServerReport *report) {
    if (checkpointer->known_edition == checkpointer->edition) return;
    report->has_parts_edition = true;
    report->parts_edition = checkpointer->edition;
    for (size_t i = checkpointer->writing_count; i < checkpointer->part_count; i++)
        MN_APPEND(report->parts, report->n_parts, &checkpointer->parts[i]->state);
}
