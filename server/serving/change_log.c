#include "server/serving/change_log.h"

#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/model/row_format.h"

struct entry {
    uint64_t id;
    uint64_t stamp : 40, table : 24;
};

struct mn_change_log {
    struct entry *ring;
    size_t mask;
    uint64_t count;       /* of all that were ever added */
    uint64_t first_stamp; /* no change from this on has been overwritten */
};

struct mn_change_log *mn_change_log_new(size_t bytes, uint64_t first_stamp) {
    struct mn_change_log *log = mn_alloc(1, sizeof *log);
    size_t room = mn_room_for(bytes / sizeof *log->ring / 2 + 1);
    *log = (struct mn_change_log){mn_resize(NULL, room, sizeof *log->ring), room - 1,
                                  .first_stamp = first_stamp};
    return log;
}

void mn_change_log_free(struct mn_change_log *log) {
    if (log) free(log->ring);
    free(log);
}

void mn_change_log_add(void *context, uint32_t table, uint64_t id, uint64_t stamp) {
    struct mn_change_log *log = context;
    struct entry *entry = &log->ring[log->count & log->mask];
    if (log->count++ > log->mask) log->first_stamp = (uint64_t)entry->stamp + 1;
    *entry = (struct entry){id, stamp, table};
}

static uint64_t first_from(const struct mn_change_log *log, uint64_t stamp) {
    uint64_t low = log->count - MN_MIN(log->count, log->mask + 1), high = log->count;
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        if (log->ring[middle & log->mask].stamp < stamp)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool mn_change_log_list(const struct mn_change_log *log, uint32_t table, uint64_t first_stamp,
                        struct mn_change_list *list) {
    if (first_stamp < log->first_stamp) return false;
    uint64_t first = first_from(log, first_stamp);
    size_t mask = mn_room_for(2 * MN_MIN(log->count - first, list->room)) - 1;
    uint32_t *slots = mn_alloc(mask + 1, sizeof *slots); /* 1 + a place in the list, or 0 */
    list->count = list->cut_stamp = 0;
    for (uint64_t i = first; i < log->count; i++) {
        const struct entry *entry = &log->ring[i & log->mask];
        if (entry->table != table) continue;
        size_t at = mn_row_hash(entry->id) & mask;
        while (slots[at] && list->ids[slots[at] - 1] != entry->id) at = (at + 1) & mask;
        if (slots[at]) continue;
        if (list->count == list->room) {
            list->cut_stamp = entry->stamp;
            break;
        }
        list->ids[list->count++] = entry->id;
        slots[at] = (uint32_t)list->count;
    }
    free(slots);
    return list->cut_stamp == 0 || list->cut_stamp > first_stamp;
}
