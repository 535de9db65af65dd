#include "client/reader/read_set.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/model/reading.h"

enum {
    IN_FLIGHT_BYTES = 8 * MN_BATCH_BYTES,
    IN_FLIGHT_READS = 256,
    /* Small enough that a server looks up the next rows while we put these in place, and that a
     * push never waits long behind them. */
    ROW_READ_BYTES = 128 << 10,
    RESEND_MS = 500,
    MAX_RESEND_MS = 4000,
    STALE_RESEND_MS = 10, /* the server's orders are on their way, or else our new map is */
};

void mn_read_set_clear(struct mn_read_set *set) {
    for (size_t i = 0; i < set->count; i++) free(set->items[i].payload);
    free(set->items);
    free(set->sorted_ids);
    free(set->places);
    *set = (struct mn_read_set){.first_serial = set->first_serial + set->count};
}

static void add(struct mn_read_set *set, const struct mn_locator *locator,
                struct mn_read_item item) {
    item.read.job = locator->job;
    item.read.generation = locator->map->generation;
    item.read.serial = set->first_serial + set->count;
    MN_APPEND(set->items, set->count, item);
}

struct span {
    size_t first, end;
};

/* By server, and then by chunk. Returns each server's span of them; free that. */
static struct span *sort_ids(struct mn_read_set *set, const struct mn_locator *locator,
                             const uint64_t *ids, size_t count) {
    uint32_t slices = locator->layout->row_chunk_count, dense = locator->layout->dense_chunk_count;
    size_t *next = mn_alloc(slices, sizeof *next);
    struct span *spans = mn_alloc(locator->map->n_servers, sizeof *spans);
    for (size_t i = 0; i < count; i++) next[mn_row_chunk_of(ids[i], slices)]++;
    for (uint32_t slice = 0; slice < slices; slice++)
        spans[mn_locator_primary(locator, dense + slice)].end += next[slice];
    for (size_t server = 0, at = 0; server < locator->map->n_servers; server++) {
        size_t own = spans[server].end;
        spans[server] = (struct span){at, at};
        at += own;
    }
    for (uint32_t slice = 0; slice < slices; slice++) {
        struct span *span = &spans[mn_locator_primary(locator, dense + slice)];
        span->end += next[slice];
        next[slice] = span->end - next[slice];
    }
    for (size_t i = 0; i < count; i++) {
        size_t at = next[mn_row_chunk_of(ids[i], slices)]++;
        set->sorted_ids[at] = ids[i];
        set->places[at] = i;
    }
    free(next);
    return spans;
}

int mn_read_set_add_rows(struct mn_read_set *set, const struct mn_locator *locator, uint32_t table,
                         const uint64_t *ids, size_t count, float *values, struct mn_error *err) {
    assert(set->count == 0 && !set->sorted_ids);
    if (count == 0) return MN_OK;
    set->sorted_ids = reallocarray(NULL, count, sizeof *set->sorted_ids);
    set->places = reallocarray(NULL, count, sizeof *set->places);
    if (!set->sorted_ids || !set->places)
        return mn_fail(err, MN_ENOMEM, "no memory to sort %zu ids; read fewer at a time", count);
    size_t row_bytes = locator->layout->model->tables[table]->width * sizeof(float);
    size_t most = MN_MIN(MN_MAX(ROW_READ_BYTES / row_bytes, 1), MN_READ_IDS);
    struct span *spans = sort_ids(set, locator, ids, count);
    /* The servers take turns, so that all work at once. */
    for (size_t left = count; left > 0;)
        for (uint32_t server = 0; server < locator->map->n_servers; server++) {
            size_t first = spans[server].first, some = MN_MIN(spans[server].end - first, most);
            if (some == 0) continue;
            add(set, locator,
                (struct mn_read_item){{MN_MESSAGE(read), .has_table = true, .table = table},
                                      server,
                                      set->sorted_ids + first,
                                      set->places + first,
                                      some,
                                      (char *)values,
                                      .bytes = some * row_bytes});
            spans[server].first += some;
            left -= some;
        }
    free(spans);
    return MN_OK;
}

void mn_read_set_add_range(struct mn_read_set *set, const struct mn_locator *locator,
                           uint64_t start, size_t bytes, void *target) {
    size_t chunk_bytes = locator->layout->chunk_values * sizeof(float);
    for (size_t done = 0; done < bytes;) {
        uint32_t chunk = (uint32_t)((start + done) / chunk_bytes);
        size_t offset = (start + done) % chunk_bytes;
        size_t some = MN_MIN(bytes - done, chunk_bytes - offset);
        Mn__Read read = {MN_MESSAGE(read),       .has_chunk = true,          .chunk = chunk,
                         .has_offset = true,     .offset = (uint32_t)offset, .has_bytes = true,
                         .bytes = (uint32_t)some};
        add(set, locator,
            (struct mn_read_item){read, mn_locator_primary(locator, chunk),
                                  .target = (char *)target + done, .bytes = some});
        done += some;
    }
}

void mn_read_set_add_changes(struct mn_read_set *set, const struct mn_locator *locator,
                             Mn__Read read) {
    add(set, locator,
        (struct mn_read_item){read, mn_locator_primary(locator, read.chunk),
                              .bytes = MN_BATCH_BYTES});
}

static void send_item(struct mn_read_item *item, const struct mn_locator *locator,
                      struct mn_outbox *outbox) {
    size_t bytes = item->id_count * sizeof *item->ids;
    mn_outbox_send_to_server(outbox, locator->map->servers[item->server],
                             MN_ENVELOPE(READ, read, &item->read),
                             bytes ? mn_copy_bytes(item->ids, bytes) : NULL, bytes)
        ->is_near = locator->map->allow_shared_memory;
}

static void note_progress(struct mn_read_set *set, int64_t now_ms) {
    set->quiet_since_ms = now_ms;
    set->patience_ms = RESEND_MS;
    set->resend_ms = now_ms + RESEND_MS;
}

int64_t mn_read_set_flush(struct mn_read_set *set, const struct mn_locator *locator, int64_t now_ms,
                          struct mn_outbox *outbox) {
    if (set->sent_count == 0) note_progress(set, now_ms);
    if (now_ms >= set->resend_ms) {
        for (size_t i = 0; i < set->sent_count; i++)
            if (!set->items[i].is_answered) send_item(&set->items[i], locator, outbox);
        set->patience_ms = MN_MIN(2 * set->patience_ms, MAX_RESEND_MS);
        set->resend_ms = now_ms + set->patience_ms;
    }
    while (set->sent_count < set->count && set->in_flight_bytes < IN_FLIGHT_BYTES &&
           set->sent_count - set->answered_count < IN_FLIGHT_READS) {
        set->in_flight_bytes += set->items[set->sent_count].bytes;
        send_item(&set->items[set->sent_count++], locator, outbox);
    }
    return set->resend_ms;
}

static void take_payload(struct mn_read_item *item, const struct mn_event *event) {
    const char *payload = (const char *)event->payload;
    if (item->target && item->ids) {
        size_t row_bytes = item->bytes / item->id_count;
        for (size_t i = 0; i < item->id_count; i++)
            memcpy(item->target + item->places[i] * row_bytes, payload + i * row_bytes, row_bytes);
    } else if (item->target) {
        memcpy(item->target, payload, item->bytes);
    } else {
        item->changes = *event->message->read_reply->changes;
        item->bytes = event->payload_bytes;
        item->payload = mn_copy_bytes(payload, item->bytes);
    }
}

int mn_read_set_hear(struct mn_read_set *set, const struct mn_event *event, struct mn_error *err) {
    const Mn__Envelope *message = event->message;
    if (message->body_case == MN__ENVELOPE__BODY_REFUSAL)
        return mn_fail(err, MN_ECLUSTER, "a server refused: %s", message->refusal->reason);
    if (message->body_case != MN__ENVELOPE__BODY_READ_REPLY) return MN_OK;
    const Mn__ReadReply *reply = message->read_reply;
    uint64_t index = reply->serial - set->first_serial;
    if (index >= set->sent_count || set->items[index].is_answered) return MN_OK;
    if (reply->is_stale) {
        set->resend_ms = MN_MIN(set->resend_ms, event->now_ms + STALE_RESEND_MS);
        set->quiet_since_ms = 0;
        return MN_OK;
    }
    struct mn_read_item *item = &set->items[index];
    if (item->target ? event->payload_bytes != item->bytes
                     : !reply->changes || event->payload_bytes == 0)
        return mn_fail(err, MN_ECLUSTER, "a server's answer does not fit what was asked");
    set->in_flight_bytes -= item->bytes;
    take_payload(item, event);
    item->is_answered = true;
    set->answered_count++;
    note_progress(set, event->now_ms);
    return MN_OK;
}

uint32_t mn_read_set_awaited_server(const struct mn_read_set *set) {
    assert(!mn_read_set_is_done(set));
    const struct mn_read_item *item = set->items;
    while (item->is_answered) item++;
    return item->server;
}
