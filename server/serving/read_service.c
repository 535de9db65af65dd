#include "server/serving/read_service.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/model/reading.h"
#include "server/serving/change_log.h"

enum { LOG_BYTES = 8 << 20 }; /* over all chunks: half a million updates of rows */

static const Mn__Pull latest = {MN_MESSAGE(pull), .iteration = MN_ROWS_LATEST};

struct mn_read_service {
    const struct mn_layout *layout;
    const struct mn_held_chunk *chunks;
    struct mn_change_log **logs; /* for each row chunk, once its changes have been asked for */
    size_t led_row_chunks;
};

struct answer {
    char *payload;
    size_t bytes;
    Mn__ChangedRows changes;
};

struct mn_read_service *mn_read_service_new(const struct mn_layout *layout,
                                            const struct mn_held_chunk *chunks) {
    struct mn_read_service *service = mn_alloc(1, sizeof *service);
    *service = (struct mn_read_service){
        layout, chunks, .logs = mn_alloc(layout->row_chunk_count, sizeof *service->logs)};
    for (uint32_t chunk = layout->dense_chunk_count; chunk < layout->chunk_count; chunk++)
        service->led_row_chunks += chunks[chunk].is_led;
    return service;
}

void mn_read_service_free(struct mn_read_service *service) {
    if (!service) return;
    for (uint32_t slice = 0; slice < service->layout->row_chunk_count; slice++) {
        if (!service->logs[slice]) continue;
        mn_row_chunk_watch(service->chunks[service->layout->dense_chunk_count + slice].rows, NULL,
                           NULL);
        mn_change_log_free(service->logs[slice]);
    }
    free(service->logs);
    free(service);
}

static int check_led(const struct mn_read_service *service, uint32_t chunk, bool has_rows,
                     struct mn_error *err) {
    if (chunk < service->layout->chunk_count && service->chunks[chunk].is_led &&
        mn_layout_is_row_chunk(service->layout, chunk) == has_rows)
        return MN_OK;
    return mn_fail(err, MN_EINVAL, "this server leads no %s chunk %" PRIu32,
                   has_rows ? "row" : "dense", chunk);
}

static int read_weights(const struct mn_read_service *service, const Mn__Read *read,
                        struct answer *answer, struct mn_error *err) {
    MN_TRY(check_led(service, read->chunk, false, err));
    if ((uint64_t)read->offset + read->bytes >
        mn_layout_chunk_values(service->layout, read->chunk) * sizeof(float))
        return mn_fail(err, MN_EINVAL, "a read past the end of chunk %" PRIu32, read->chunk);
    const float *weights = mn_chunk_pull(service->chunks[read->chunk].dense, &latest, NULL,
                                         &(Mn__ChunkReply){MN_MESSAGE(chunk_reply)});
    assert(weights);
    answer->bytes = read->bytes;
    answer->payload = mn_copy_bytes((const char *)weights + read->offset, read->bytes);
    return MN_OK;
}

static int read_rows(const struct mn_read_service *service, const struct mn_event *event,
                     struct answer *answer, struct mn_error *err) {
    const struct mn_layout *layout = service->layout;
    uint32_t table = event->message->read->table;
    const mn_row_id *ids = (const mn_row_id *)event->payload;
    size_t count = event->payload_bytes / sizeof *ids, width = layout->model->tables[table]->width;
    answer->bytes = count * width * sizeof(float);
    if (event->payload_bytes % sizeof *ids || count > MN_READ_IDS || answer->bytes > MN_BATCH_BYTES)
        return mn_fail(err, MN_EINVAL, "a read of too many rows, or of a part of an id");
    answer->payload = mn_resize(NULL, answer->bytes, 1);
    for (size_t first = 0, end = 0; first < count; first = end) {
        uint32_t slice = mn_row_chunk_of(ids[first], layout->row_chunk_count);
        while (end < count && mn_row_chunk_of(ids[end], layout->row_chunk_count) == slice) end++;
        MN_TRY(check_led(service, layout->dense_chunk_count + slice, true, err));
        mn_row_chunk_pull(service->chunks[layout->dense_chunk_count + slice].rows, &latest, table,
                          ids + first, end - first, (float *)answer->payload + first * width);
    }
    return MN_OK;
}

/* Makes room for the two segments of a page of changes. */
static void begin_page(struct answer *answer, uint32_t table, uint32_t width, size_t changed_count,
                       size_t other_count, struct mn_segment segments[2]) {
    size_t bytes = mn_segment_bytes(changed_count, width);
    answer->bytes = bytes + mn_segment_bytes(other_count, 0);
    answer->payload = mn_resize(NULL, answer->bytes, 1);
    segments[0] = mn_segment_begin(answer->payload, table, (uint32_t)changed_count, width);
    segments[1] = mn_segment_begin(answer->payload + bytes, table, (uint32_t)other_count, 0);
}

static bool list_from_log(const struct mn_read_service *service, const struct mn_change_log *log,
                          const Mn__Read *read, struct answer *answer) {
    uint32_t width = service->layout->model->tables[read->table]->width;
    struct mn_change_list list = {.room = MN_BATCH_BYTES / mn_segment_bytes(1, width)};
    list.ids = mn_resize(NULL, list.room, sizeof *list.ids);
    bool is_listed = mn_change_log_list(log, read->table, read->first_stamp, &list);
    if (is_listed) {
        struct mn_segment page[2];
        begin_page(answer, read->table, width, list.count, 0, page);
        memcpy(page->ids, list.ids, list.count * sizeof *list.ids);
        mn_row_chunk_pull(service->chunks[read->chunk].rows, &latest, read->table, page->ids,
                          list.count, page->values);
        answer->changes.is_partial = list.cut_stamp != 0;
        if (list.cut_stamp) answer->changes.next_stamp = list.cut_stamp;
    }
    free(list.ids);
    return is_listed;
}

static void list_by_scan(const struct mn_read_service *service, const Mn__Read *read,
                         struct answer *answer) {
    const Mn__Table *table = service->layout->model->tables[read->table];
    bool lists_others = mn_table_loses_rows(table);
    uint64_t stamps[MN_SCANNED_ROWS];
    void *scanned = mn_resize(NULL, MN_BATCH_BYTES, 1);
    answer->changes.position = read->position;
    size_t bytes = mn_row_chunk_scan_stamped(service->chunks[read->chunk].rows, read->table,
                                             lists_others ? 0 : read->first_stamp,
                                             &answer->changes.position, scanned, stamps);
    struct mn_segment all = {0}, page[2];
    mn_segment_next(scanned, bytes, &(size_t){0}, &all);
    size_t changed = 0, width = table->width;
    for (size_t i = 0; i < all.count; i++) changed += stamps[i] >= read->first_stamp;
    begin_page(answer, read->table, table->width, changed, all.count - changed, page);
    for (size_t i = 0, at = 0; i < all.count; i++) {
        if (stamps[i] >= read->first_stamp) {
            page[0].ids[at] = all.ids[i];
            memcpy(page[0].values + at++ * width, all.values + i * width, width * sizeof(float));
        } else {
            page[1].ids[i - at] = all.ids[i];
        }
    }
    free(scanned);
}

/* Any later change has a stamp above the chunk's present one, and the next pass finds it. Only
 * stores have the stamp 0 whenever they come, and they end when the chunk has begun. */
static int read_changes(struct mn_read_service *service, const Mn__Read *read,
                        struct answer *answer, struct mn_error *err) {
    MN_TRY(check_led(service, read->chunk, true, err));
    const struct mn_layout *layout = service->layout;
    const Mn__Table *table = layout->model->tables[read->table];
    struct mn_row_chunk *chunk = service->chunks[read->chunk].rows;
    const struct mn_tickets *tickets = mn_row_chunk_tickets(chunk);
    uint64_t stamp = tickets->iteration - layout->model->first_iteration;
    answer->changes.latest_stamp = stamp;
    answer->changes.next_stamp = mn_tickets_allow_store(tickets) ? 0 : stamp + 1;

    struct mn_change_log **log = &service->logs[read->chunk - layout->dense_chunk_count];
    bool can_use_log = !mn_table_loses_rows(table) && read->position == 0;
    if (can_use_log && !*log && answer->changes.next_stamp) {
        *log = mn_change_log_new(LOG_BYTES / service->led_row_chunks, stamp + 1);
        mn_row_chunk_watch(chunk, mn_change_log_add, *log);
    }
    if (read->position == 0 && read->first_stamp > stamp) {
        answer->changes.next_stamp = read->first_stamp;
        begin_page(answer, read->table, table->width, 0, 0, (struct mn_segment[2]){0});
    } else if (!(can_use_log && *log && list_from_log(service, *log, read, answer))) {
        list_by_scan(service, read, answer);
    }
    return MN_OK;
}

int mn_read_service_receive(struct mn_read_service *service, const struct mn_event *event,
                            struct mn_outbox *outbox, struct mn_error *err) {
    const Mn__Read *read = event->message->read;
    if (read->has_table ? read->table >= service->layout->model->n_tables : read->has_first_stamp)
        return mn_fail(err, MN_EINVAL, "a read of a table that the model does not have");
    struct answer answer = {.changes = {MN_MESSAGE(changed_rows)}};
    int code = read->has_first_stamp ? read_changes(service, read, &answer, err)
               : read->has_table     ? read_rows(service, event, &answer, err)
                                     : read_weights(service, read, &answer, err);
    if (code != MN_OK) {
        free(answer.payload);
        return code;
    }
    Mn__ReadReply reply = {MN_MESSAGE(read_reply), .serial = read->serial,
                           .changes = read->has_first_stamp ? &answer.changes : NULL};
    struct mn_packet *packet =
        mn_outbox_send(outbox, event->from, MN_ENVELOPE(READ_REPLY, read_reply, &reply));
    packet->payload = answer.payload;
    packet->payload_bytes = answer.bytes;
    return MN_OK;
}

void mn_read_is_stale(const struct mn_event *event, struct mn_outbox *outbox) {
    Mn__ReadReply reply = {MN_MESSAGE(read_reply), .serial = event->message->read->serial,
                           .has_is_stale = true, .is_stale = true};
    mn_outbox_send(outbox, event->from, MN_ENVELOPE(READ_REPLY, read_reply, &reply));
}
