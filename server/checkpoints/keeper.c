#include "server/checkpoints/keeper.h"

#include <assert.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "server/replication/gather.h"

/* These bound the memory that a slow disk can cost. A read over the limit is asked for again. */
enum { MAX_APPENDS = 8, MAX_READS = 64 };

struct part {
    Mn__PartKey key;
    Mn__PartState state;
    Mn__PartOrder *order;     /* while it is being written */
    struct mn_gather *gather; /* likewise */
    size_t appends;
};

struct mn_keeper {
    struct part **parts;
    size_t part_count, reads;
    size_t writing_count; /* these come first, so that a step need not look at the others */
    uint64_t edition, known_edition; /* of the list of whole parts; and the scheduler's */
    struct mn_disk_queue requests;
    bool has_news;
};

static struct mn_part_name name_of(const Mn__PartKey *key) {
    return (struct mn_part_name){key->job, key->checkpoint, key->part};
}

static struct part *add_part(struct mn_keeper *keeper, struct mn_part_name name) {
    struct part *part = mn_alloc(1, sizeof *part);
    part->key = (Mn__PartKey){MN_MESSAGE(part_key), name.job, name.checkpoint, name.part};
    part->state = (Mn__PartState){MN_MESSAGE(part_state), .key = &part->key};
    return MN_APPEND(keeper->parts, keeper->part_count, part);
}

static struct part *find_part(const struct mn_keeper *keeper, struct mn_part_name name) {
    for (size_t i = 0; i < keeper->part_count; i++)
        if (mn_part_name_equal(name_of(&keeper->parts[i]->key), name)) return keeper->parts[i];
    return NULL;
}

struct mn_keeper *mn_keeper_new(const struct mn_part_name *found, size_t found_count) {
    struct mn_keeper *keeper = mn_alloc(1, sizeof *keeper);
    for (size_t i = 0; i < found_count; i++) add_part(keeper, found[i]);
    keeper->edition = 1;
    return keeper;
}

static void swap_parts(struct mn_keeper *keeper, size_t a, size_t b) {
    struct part *part = keeper->parts[a];
    keeper->parts[a] = keeper->parts[b];
    keeper->parts[b] = part;
}

static void stop_writing(struct mn_keeper *keeper, struct part *part) {
    for (size_t i = 0; i < keeper->writing_count; i++)
        if (keeper->parts[i] == part) swap_parts(keeper, i, --keeper->writing_count);
    keeper->edition++;
    mn_gather_free(part->gather);
    mn_message_free(part->order);
    part->gather = NULL;
    part->order = NULL;
}

static void forget_part(struct mn_keeper *keeper, size_t index) {
    struct part *part = keeper->parts[index];
    if (part->order) index = keeper->writing_count - 1;
    stop_writing(keeper, part);
    assert(keeper->parts[index] == part);
    free(part->state.failure);
    free(part);
    keeper->parts[index] = keeper->parts[--keeper->part_count];
}

void mn_keeper_free(struct mn_keeper *keeper) {
    if (!keeper) return;
    while (keeper->part_count > 0) forget_part(keeper, keeper->part_count - 1);
    mn_disk_queue_release(&keeper->requests);
    free(keeper->parts);
    free(keeper);
}

static struct mn_disk_request *request(struct mn_keeper *keeper, enum mn_disk_verb verb,
                                       const Mn__PartKey *key) {
    struct mn_disk_request *made = mn_alloc(1, sizeof *made);
    made->verb = verb;
    made->name = name_of(key);
    mn_disk_queue_push(&keeper->requests, made);
    return made;
}

static bool has_rows(const Mn__PartOrder *order, uint32_t chunk) {
    return order->has_first_row_chunk && chunk >= order->first_row_chunk;
}

static void begin_part(struct mn_keeper *keeper, const Mn__PartOrder *order) {
    struct part *part = add_part(keeper, name_of(order->key));
    swap_parts(keeper, keeper->writing_count++, keeper->part_count - 1);
    part->order = mn_message_copy(order);
    part->state.has_bytes = true;
    part->state.has_row_bytes = order->has_first_row_chunk;
    part->gather = mn_gather_new(&(struct mn_gather_config){
        order->key->job, order->key->checkpoint, order->era, order->planes,
        order->has_rows_since ? &part->order->rows_since : NULL, &part->order->source,
        .source_count = 1});
    for (size_t i = 0; i < order->n_chunks; i++)
        mn_gather_want(part->gather, (struct mn_wanted_chunk){
                                         order->key->checkpoint, order->iteration, order->chunks[i],
                                         order->key->part, has_rows(order, order->chunks[i])});
}

static bool is_unwanted(const struct part *part, const Mn__ServerOrders *orders) {
    struct mn_part_name name = name_of(&part->key);
    for (size_t i = 0; i < orders->n_discards; i++)
        if (mn_part_name_equal(name_of(orders->discards[i]), name)) return true;
    for (size_t i = 0; i < orders->n_parts; i++)
        if (mn_part_name_equal(name_of(orders->parts[i]->key), name)) return false;
    return part->order || part->state.failure;
}

void mn_keeper_obey(struct mn_keeper *keeper, const Mn__ServerOrders *orders) {
    keeper->known_edition = orders->parts_edition;
    for (size_t i = keeper->part_count; i-- > 0;) {
        if (!is_unwanted(keeper->parts[i], orders)) continue;
        request(keeper, MN_DISK_REMOVE, &keeper->parts[i]->key);
        forget_part(keeper, i);
    }
    for (size_t i = 0; i < orders->n_parts; i++)
        if (!find_part(keeper, name_of(orders->parts[i]->key)))
            begin_part(keeper, orders->parts[i]);
}

static void fail_part(struct mn_keeper *keeper, struct part *part, const char *reason) {
    stop_writing(keeper, part);
    part->state.failure = mn_copy_text(reason);
    request(keeper, MN_DISK_REMOVE, &part->key);
    keeper->has_news = true;
}

static void take_plane(struct mn_keeper *keeper, const struct mn_event *event) {
    const Mn__Fetch *fetch = event->message->fetched->fetch;
    struct part *part = find_part(keeper, name_of(fetch->key));
    if (!part || !part->gather) return;
    bool is_wanted = false;
    struct mn_error err;
    if (mn_gather_receive(part->gather, event, &is_wanted, &err) != MN_OK) {
        fail_part(keeper, part, err.text);
    } else if (is_wanted) {
        struct mn_disk_request *append = request(keeper, MN_DISK_APPEND, &part->key);
        append->iteration = part->order->iteration;
        append->chunk = fetch->chunk;
        append->plane = fetch->plane;
        append->data = mn_copy_bytes(event->payload, event->payload_bytes);
        append->bytes = event->payload_bytes;
        part->appends++;
        part->state.bytes += event->payload_bytes;
        if (has_rows(part->order, fetch->chunk)) part->state.row_bytes += event->payload_bytes;
    }
}

void mn_keeper_receive(struct mn_keeper *keeper, const struct mn_event *event) {
    if (event->message->body_case == MN__ENVELOPE__BODY_FETCHED) {
        take_plane(keeper, event);
    } else if (keeper->reads < MAX_READS) {
        const Mn__Fetch *fetch = event->message->fetch;
        struct mn_disk_request *read = request(keeper, MN_DISK_READ, fetch->key);
        read->iteration = fetch->iteration;
        read->chunk = fetch->chunk;
        read->plane = fetch->plane;
        read->peer = event->from;
        read->fetch = mn_message_copy(fetch);
        keeper->reads++;
    }
}

struct mn_disk_request *mn_keeper_next_request(struct mn_keeper *keeper) {
    return mn_disk_queue_pop(&keeper->requests);
}

void mn_send_fetched(struct mn_outbox *outbox, uint64_t peer, const Mn__Fetch *fetch, void *data,
                     size_t bytes, const char *failure) {
    Mn__Fetched fetched = {MN_MESSAGE(fetched), (Mn__Fetch *)fetch, data ? NULL : (char *)failure};
    struct mn_letter *letter =
        mn_outbox_send(outbox, peer, MN_ENVELOPE(FETCHED, fetched, &fetched));
    letter->payload = data;
    letter->payload_bytes = data ? bytes : 0;
}

void mn_keeper_request_done(struct mn_keeper *keeper, struct mn_disk_request *done,
                            struct mn_outbox *outbox) {
    struct part *part = find_part(keeper, done->name);
    if (done->verb == MN_DISK_READ) {
        mn_send_fetched(outbox, done->peer, done->fetch, done->data, done->bytes, done->error.text);
        done->data = NULL;
        keeper->reads--;
    } else if (done->verb != MN_DISK_REMOVE && part && part->order) {
        if (done->error.code != MN_OK) {
            fail_part(keeper, part, done->error.text);
        } else if (done->verb == MN_DISK_COMMIT) {
            stop_writing(keeper, part);
            keeper->has_news = true;
        } else if (--part->appends == 0 && mn_gather_is_done(part->gather)) {
            /* Only now, when no append can still fail. */
            request(keeper, MN_DISK_COMMIT, &part->key);
        }
    }
    if (done->error.code != MN_OK) mn_outbox_log(outbox, "%s", done->error.text);
    mn_disk_request_free(done);
}

static bool is_gathering(const struct part *part) {
    return part->gather && part->appends < MAX_APPENDS;
}

bool mn_keeper_flush(struct mn_keeper *keeper, int64_t now_ms, struct mn_outbox *outbox) {
    for (size_t i = 0; i < keeper->writing_count; i++)
        if (is_gathering(keeper->parts[i]))
            mn_gather_flush(keeper->parts[i]->gather, now_ms, outbox);
    bool has_news = keeper->has_news;
    keeper->has_news = false;
    return has_news;
}

int64_t mn_keeper_deadline_ms(const struct mn_keeper *keeper) {
    int64_t deadline_ms = MN_NEVER;
    for (size_t i = 0; i < keeper->writing_count; i++)
        if (is_gathering(keeper->parts[i]))
            deadline_ms = MN_MIN(deadline_ms, mn_gather_deadline_ms(keeper->parts[i]->gather));
    return deadline_ms;
}

void mn_keeper_report(struct mn_keeper *keeper, Mn__ServerReport *report) {
    if (keeper->known_edition == keeper->edition) return;
    report->has_parts_edition = true;
    report->parts_edition = keeper->edition;
    for (size_t i = keeper->writing_count; i < keeper->part_count; i++)
        MN_APPEND(report->parts, report->n_parts, &keeper->parts[i]->state);
}
