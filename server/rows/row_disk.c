#include "server/rows/row_disk.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/background.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "server/rows/row_readahead.h"

enum {
    BUFFER_ROWS = 2048,
    BUFFER_BYTES = MN_BATCH_BYTES, /* which any one row fits */
    BUFFER_SLOTS = 4 * BUFFER_ROWS,
    BUFFERS = 3, /* one that fills, one that is being written, and one between them */
    RETRY_MS = 500,
    ROWS_IN_RANGE = 16, /* about a page of the file */
    DEAD_STORE = 0,
};

struct buffer {
    struct mn_row_write writes[BUFFER_ROWS]; /* each key once */
    size_t count, bytes;
    uint16_t slots[BUFFER_SLOTS]; /* 1 + an index into those, or 0 */
    _Alignas(struct mn_row) char rows[BUFFER_BYTES];
};

struct mn_row_disk {
    struct mn_row_file *file;
    struct mn_row_readahead *readahead;
    _Atomic bool is_used, is_stalled;
    char *_Atomic failure;

    struct mn_background background; /* its lock is over all below */
    bool has_thread;
    pthread_cond_t has_room;
    struct buffer **buffers, *spare; /* the oldest first; only the last takes writes */
    size_t buffer_count;
    uint64_t *dropped_stores, store_count;
    size_t dropped_count;
    struct mn_error stall;
};

struct mn_cold_rows {
    struct mn_row_disk *disk;
    uint64_t store;
    uint32_t row_bytes, range_bits;
    uint32_t *latest_stamps; /* for each range; UINT32_MAX stands for any later one too */
    size_t expected_count;   /* of rows that have been announced, and not read yet */
};

struct mn_row_disk *mn_row_disk_new(const char *folder) {
    struct mn_row_disk *disk = mn_alloc(1, sizeof *disk);
    disk->file = mn_row_file_new(folder);
    disk->readahead = mn_row_readahead_new(disk->file);
    pthread_mutex_init(&disk->background.lock, NULL);
    pthread_cond_init(&disk->background.wake, NULL);
    pthread_cond_init(&disk->has_room, NULL);
    return disk;
}

static void lock(struct mn_row_disk *disk) {
    pthread_mutex_lock(&disk->background.lock);
}

static void unlock(struct mn_row_disk *disk) {
    pthread_mutex_unlock(&disk->background.lock);
}

static void release(struct mn_row_disk *disk) {
    mn_row_readahead_free(disk->readahead);
    mn_row_file_free(disk->file);
    while (disk->buffer_count > 0) free(disk->buffers[--disk->buffer_count]);
    free(disk->buffers);
    free(disk->spare);
    free(disk->dropped_stores);
    free(disk->failure);
    free(disk);
}

/* The system takes seconds to let go of a large file, so the thread does that, and then ends. */
void mn_row_disk_free(struct mn_row_disk *disk) {
    if (!disk) return;
    if (!disk->has_thread) {
        release(disk);
        return;
    }
    pthread_detach(disk->background.thread);
    lock(disk);
    disk->background.is_closing = true;
    pthread_cond_signal(&disk->background.wake);
    unlock(disk);
}

bool mn_row_disk_is_used(const struct mn_row_disk *disk) {
    return disk->is_used;
}

bool mn_row_disk_is_stalled(struct mn_row_disk *disk, struct mn_error *why) {
    if (!disk->is_stalled) return false;
    if (!why) return true;
    lock(disk);
    *why = disk->stall;
    unlock(disk);
    return true;
}

const char *mn_row_disk_failure(const struct mn_row_disk *disk) {
    return disk->failure;
}

void mn_row_disk_fail(struct mn_row_disk *disk, const char *reason) {
    char *copy = mn_copy_text(reason);
    if (!atomic_compare_exchange_strong(&disk->failure, &(char *){NULL}, copy)) free(copy);
}

/* The thread */

static int compare_writes(const void *a, const void *b) {
    return mn_row_key_compare(((const struct mn_row_write *)a)->key,
                              ((const struct mn_row_write *)b)->key);
}

/* This and the next have the lock, but not while they use the file. */
static int write_oldest(struct mn_row_disk *disk, struct mn_error *err) {
    struct buffer *buffer = disk->buffers[0];
    struct mn_row_write writes[BUFFER_ROWS];
    size_t count = 0;
    for (size_t i = 0; i < buffer->count; i++)
        if (buffer->writes[i].key.store != DEAD_STORE) writes[count++] = buffer->writes[i];
    unlock(disk);
    qsort(writes, count, sizeof *writes, compare_writes);
    if (mn_row_readahead_is_wanted(disk->readahead)) {
        struct mn_row_key keys[BUFFER_ROWS];
        for (size_t i = 0; i < count; i++) keys[i] = writes[i].key;
        mn_row_readahead_ask(disk->readahead, keys, count);
    }
    int64_t started_us = mn_now_us();
    int code = mn_row_file_write(disk->file, writes, count, err);
    mn_row_readahead_observe(disk->readahead, started_us, count, true);
    lock(disk);
    MN_TRY(code);
    memmove(disk->buffers, disk->buffers + 1, --disk->buffer_count * sizeof *disk->buffers);
    free(disk->spare);
    disk->spare = buffer;
    return MN_OK;
}

static bool erase_some(struct mn_row_disk *disk) {
    uint64_t store = disk->dropped_stores[0];
    bool is_done = false;
    struct mn_error err; /* rows that nobody needs can wait */
    unlock(disk);
    int code = mn_row_file_erase(disk->file, store, &is_done, &err);
    lock(disk);
    if (is_done) disk->dropped_stores[0] = disk->dropped_stores[--disk->dropped_count];
    return code == MN_OK;
}

static void *work(void *context) {
    struct mn_row_disk *disk = context;
    lock(disk);
    for (int64_t retry_ms = 0; !disk->background.is_closing;) {
        bool has_worked = disk->dropped_count > 0 && erase_some(disk);
        if (disk->buffer_count > 1 && mn_now_ms() >= retry_ms) {
            struct mn_error err;
            disk->is_stalled = write_oldest(disk, &err) != MN_OK;
            if (disk->is_stalled) disk->stall = err;
            retry_ms = disk->is_stalled ? mn_now_ms() + RETRY_MS : 0;
            pthread_cond_broadcast(&disk->has_room);
        } else if (!has_worked && !disk->background.is_closing) {
            mn_background_sleep(&disk->background, disk->is_stalled ? retry_ms : MN_NEVER);
        }
    }
    unlock(disk);
    release(disk);
    return NULL;
}

/* Writes */

struct mn_cold_rows *mn_cold_rows_new(struct mn_row_disk *disk, uint32_t row_bytes) {
    assert(row_bytes <= BUFFER_BYTES);
    struct mn_cold_rows *cold = mn_alloc(1, sizeof *cold);
    lock(disk);
    *cold = (struct mn_cold_rows){disk, ++disk->store_count, row_bytes, 1,
                                  .latest_stamps = mn_alloc(2, sizeof *cold->latest_stamps)};
    if (!disk->is_used) {
        disk->has_thread = pthread_create(&disk->background.thread, NULL, work, disk) == 0;
        if (!disk->has_thread) mn_row_disk_fail(disk, "cannot start the thread that writes rows");
    }
    disk->is_used = true;
    unlock(disk);
    return cold;
}

/* The thread erases after the write that it may have under way, and skips the store in the rest. */
void mn_cold_rows_free(struct mn_cold_rows *cold) {
    if (!cold) return;
    struct mn_row_disk *disk = cold->disk;
    lock(disk);
    for (size_t b = 0; b < disk->buffer_count; b++)
        for (size_t i = 0; i < disk->buffers[b]->count; i++)
            if (disk->buffers[b]->writes[i].key.store == cold->store)
                disk->buffers[b]->writes[i].key.store = DEAD_STORE;
    MN_APPEND(disk->dropped_stores, disk->dropped_count, cold->store);
    pthread_cond_signal(&disk->background.wake);
    unlock(disk);
    free(cold->latest_stamps);
    free(cold);
}

static struct mn_row_key key_of(const struct mn_cold_rows *cold, uint64_t id) {
    return (struct mn_row_key){cold->store, mn_row_position(id)};
}

/* The slot that has this key, or the empty one where it belongs. */
static uint16_t *slot_for(struct buffer *buffer, struct mn_row_key key) {
    size_t at = mn_row_hash(key.position + key.store) % BUFFER_SLOTS;
    while (buffer->slots[at] && mn_row_key_compare(buffer->writes[buffer->slots[at] - 1].key, key))
        at = (at + 1) % BUFFER_SLOTS;
    return &buffer->slots[at];
}

static struct buffer *buffer_with_room(struct mn_row_disk *disk, size_t bytes) {
    for (;; pthread_cond_wait(&disk->has_room, &disk->background.lock)) {
        struct buffer *last = disk->buffer_count ? disk->buffers[disk->buffer_count - 1] : NULL;
        if (last && last->count < BUFFER_ROWS && last->bytes + bytes <= BUFFER_BYTES) return last;
        if (disk->buffer_count < BUFFERS || disk->is_stalled || !disk->has_thread) break;
    }
    struct buffer *buffer = disk->spare ? disk->spare : mn_resize(NULL, 1, sizeof *buffer);
    disk->spare = NULL;
    buffer->count = buffer->bytes = 0;
    memset(buffer->slots, 0, sizeof buffer->slots);
    pthread_cond_signal(&disk->background.wake);
    return MN_APPEND(disk->buffers, disk->buffer_count, buffer);
}

/* A deletion leaves a row's head with no stamp, which hides the file's row from a scan. */
static void add_write(struct mn_cold_rows *cold, const struct mn_row *row, bool deletes) {
    size_t bytes = deletes ? sizeof *row : cold->row_bytes;
    struct mn_row_key key = key_of(cold, row->id);
    lock(cold->disk);
    struct buffer *buffer = buffer_with_room(cold->disk, bytes);
    uint16_t *slot = slot_for(buffer, key);
    if (!*slot) *slot = (uint16_t)++buffer->count;
    buffer->writes[*slot - 1] = (struct mn_row_write){
        key, memcpy(buffer->rows + buffer->bytes, row, bytes), deletes ? 0 : bytes};
    buffer->bytes += bytes;
    unlock(cold->disk);
}

static size_t range_of(const struct mn_cold_rows *cold, uint64_t position) {
    return position >> (64 - cold->range_bits);
}

void mn_cold_rows_put(struct mn_cold_rows *cold, const struct mn_row *row) {
    uint32_t *latest = &cold->latest_stamps[range_of(cold, mn_row_position(row->id))];
    *latest = (uint32_t)MN_MAX(*latest, MN_MIN(mn_row_stamp(row), UINT32_MAX));
    add_write(cold, row, false);
}

void mn_cold_rows_delete(struct mn_cold_rows *cold, uint64_t id) {
    add_write(cold, &(struct mn_row){id, MN_NO_STAMP << MN_ROW_STAMP_SHIFT}, true);
}

size_t mn_cold_rows_memory_bytes(const struct mn_cold_rows *cold) {
    return sizeof *cold->latest_stamps << cold->range_bits;
}

void mn_cold_rows_refine(struct mn_cold_rows *cold, uint64_t row_count, size_t most_bytes) {
    while ((uint64_t)ROWS_IN_RANGE << cold->range_bits < row_count &&
           2 * mn_cold_rows_memory_bytes(cold) <= most_bytes) {
        size_t count = (size_t)1 << ++cold->range_bits;
        cold->latest_stamps = mn_resize(cold->latest_stamps, count, sizeof *cold->latest_stamps);
        while (count-- > 0) cold->latest_stamps[count] = cold->latest_stamps[count / 2];
    }
}

/* Reads. Each looks in the buffers before it begins to read the file, which by then has all that
 * has left them. */

static const struct mn_row_write *latest_write(struct mn_row_disk *disk, struct mn_row_key key) {
    for (size_t i = disk->buffer_count; i-- > 0;) {
        uint16_t slot = *slot_for(disk->buffers[i], key);
        if (slot) return &disk->buffers[i]->writes[slot - 1];
    }
    return NULL;
}

static void end_reading(struct mn_row_disk *disk, struct mn_row_reading *reading) {
    struct mn_error err;
    if (mn_row_reading_end(reading, &err) != MN_OK) mn_row_disk_fail(disk, err.text);
}

void mn_cold_rows_get(struct mn_cold_rows *cold, const uint64_t *ids, size_t count,
                      mn_cold_row_taker *take, void *context) {
    assert(count <= MN_ROWS_AT_ONCE);
    struct mn_row_disk *disk = cold->disk;
    struct mn_row_key keys[MN_ROWS_AT_ONCE];
    size_t indexes[MN_ROWS_AT_ONCE], wanted = 0;
    lock(disk);
    for (size_t i = 0; i < count; i++) {
        const struct mn_row_write *write = latest_write(disk, keys[wanted] = key_of(cold, ids[i]));
        if (!write)
            indexes[wanted++] = i;
        else if (write->bytes)
            take(context, i, write->row);
    }
    unlock(disk);
    bool were_expected = cold->expected_count >= count;
    cold->expected_count -= MN_MIN(cold->expected_count, count);
    if (wanted == 0) return;
    if (wanted > 1 && !were_expected && mn_cold_rows_want_notice(cold))
        mn_row_readahead_ask(disk->readahead, keys + 1, wanted - 1);
    int64_t started_us = mn_now_us();
    struct mn_row_reading reading = mn_row_reading_begin(disk->file);
    for (size_t i = 0; i < wanted; i++) {
        const void *row = mn_row_reading_get(&reading, keys[i]);
        if (row) take(context, indexes[i], row);
    }
    end_reading(disk, &reading);
    mn_row_readahead_observe(disk->readahead, started_us, wanted, false);
}

bool mn_cold_rows_want_notice(const struct mn_cold_rows *cold) {
    return mn_row_readahead_is_wanted(cold->disk->readahead);
}

void mn_cold_rows_expect(struct mn_cold_rows *cold, const uint64_t *ids, size_t count) {
    assert(count <= MN_ROWS_AT_ONCE);
    struct mn_row_key keys[MN_ROWS_AT_ONCE];
    for (size_t i = 0; i < count; i++) keys[i] = key_of(cold, ids[i]);
    cold->expected_count = MN_MIN(cold->expected_count + count, BUFFER_ROWS);
    if (count) mn_row_readahead_ask(cold->disk->readahead, keys, count);
}

static void copy_into(struct mn_row_run *run, size_t row_bytes, const void *row, size_t bytes) {
    if (run->count == 0) run->copies[run->copy_count++] = mn_resize(NULL, run->limit, row_bytes);
    char *place = (char *)run->copies[run->copy_count - 1] + run->count * row_bytes;
    run->rows[run->count++] = memcpy(place, row, bytes);
}

static void scan_buffers(const struct mn_cold_rows *cold, struct mn_row_run *run) {
    struct mn_row_disk *disk = cold->disk;
    struct mn_row_write *found = NULL;
    size_t count = 0;
    lock(disk);
    for (size_t b = 0; b < disk->buffer_count; b++)
        for (size_t i = 0; i < disk->buffers[b]->count; i++) {
            const struct mn_row_write *write = &disk->buffers[b]->writes[i];
            if (write->key.store == cold->store && write->key.position >= run->first &&
                write->key.position <= run->last && latest_write(disk, write->key) == write)
                MN_APPEND(found, count, *write);
        }
    if (count > 1) qsort(found, count, sizeof *found, compare_writes);
    if (count > run->limit) run->last = found[run->limit].key.position - 1;
    for (size_t i = 0; i < MN_MIN(count, run->limit); i++)
        copy_into(run, cold->row_bytes, found[i].row,
                  MN_MAX(found[i].bytes, sizeof(struct mn_row)));
    unlock(disk);
    free(found);
}

/* Moves `*position` to the first from there on that may have such a stamp, if the run has one. */
static bool skip_old_ranges(const struct mn_cold_rows *cold, uint32_t stamp,
                            const struct mn_row_run *run, uint64_t *position) {
    size_t range = range_of(cold, *position), last = range_of(cold, run->last);
    while (range <= last && cold->latest_stamps[range] < stamp) range++;
    if (range > last) return false;
    *position = MN_MAX(*position, (uint64_t)range << (64 - cold->range_bits));
    return *position <= run->last;
}

/* Neighbours lie anywhere in the file, so their pages are asked for as rows' are. */
static void expect_run(const struct mn_cold_rows *cold, uint32_t stamp,
                       const struct mn_row_run *run) {
    struct mn_row_key keys[MN_ROWS_AT_ONCE];
    size_t count = 0, most = MN_MIN(run->limit / 4, MN_ROWS_AT_ONCE);
    uint64_t step = UINT64_C(1) << (62 - cold->range_bits), position = run->first;
    while (count < most && skip_old_ranges(cold, stamp, run, &position)) {
        keys[count++] = (struct mn_row_key){cold->store, position};
        if (__builtin_add_overflow(position, step, &position)) break;
    }
    if (count > 1) mn_row_readahead_ask(cold->disk->readahead, keys + 1, count - 1);
}

static void scan_file(const struct mn_cold_rows *cold, uint64_t first_stamp,
                      struct mn_row_run *run) {
    uint32_t stamp = (uint32_t)MN_MIN(first_stamp, UINT32_MAX);
    struct mn_row_key key = {cold->store, run->first};
    if (!skip_old_ranges(cold, stamp, run, &key.position)) return;
    if (mn_cold_rows_want_notice(cold)) expect_run(cold, stamp, run);
    int64_t started_us = mn_now_us();
    struct mn_row_reading reading = mn_row_reading_begin(cold->disk->file);
    const void *row = mn_row_reading_seek(&reading, &key);
    for (size_t passed = 0; row && key.store == cold->store; passed++) {
        uint64_t position = key.position;
        if (!skip_old_ranges(cold, stamp, run, &key.position)) break;
        if (run->count == run->limit || passed == 4 * run->limit) {
            run->last = key.position - 1;
            break;
        }
        if (key.position != position) {
            row = mn_row_reading_seek(&reading, &key);
            continue;
        }
        struct mn_row head;
        memcpy(&head, row, sizeof head);
        if (mn_row_stamp(&head) >= first_stamp)
            copy_into(run, cold->row_bytes, row, cold->row_bytes);
        row = mn_row_reading_next(&reading, &key);
    }
    end_reading(cold->disk, &reading);
    mn_row_readahead_observe(cold->disk->readahead, started_us, run->count / ROWS_IN_RANGE, false);
}

void mn_cold_rows_scan(struct mn_cold_rows *cold, uint64_t first_stamp, struct mn_row_run *run) {
    scan_buffers(cold, run);
    struct mn_row_run written;
    mn_row_run_start(&written, run->first, run->last, run->limit);
    scan_file(cold, first_stamp, &written);
    mn_row_run_merge(run, &written);
    mn_row_run_filter(run, first_stamp, MN_NO_STAMP - 1);
}
