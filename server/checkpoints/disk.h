/* What a server's core asks of its disk. The shell does these in order, off the loop, and hands
 * each back with its result. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "proto/message.h"

struct mn_part_name {
    uint64_t job, checkpoint;
    uint32_t part;
};

static inline bool mn_part_name_equal(struct mn_part_name a, struct mn_part_name b) {
    return a.job == b.job && a.checkpoint == b.checkpoint && a.part == b.part;
}

enum mn_disk_verb {
    MN_DISK_APPEND, /* one plane of one chunk; the first begins the part */
    MN_DISK_COMMIT, /* until this, a crash leaves no part */
    MN_DISK_REMOVE, /* the part, whether whole or begun */
    MN_DISK_READ,
    MN_DISK_READ_NTH, /* number `plane` of all the part's; sets iteration, chunk, plane, plane_count
                       */
};

struct mn_disk_request {
    struct mn_disk_request *next; /* for whoever has it in a queue */
    enum mn_disk_verb verb;
    struct mn_part_name name;
    uint64_t iteration;
    uint32_t chunk, plane, plane_count;
    uint64_t writing; /* which try at the part a write belongs to */
    void *data;       /* from malloc: given with an append, set by a read */
    size_t bytes;
    uint64_t peer; /* who asked for a read, and with what message */
    Mn__Fetch *fetch;
    struct mn_error error; /* its code stays MN_OK on success */
};

/* First in, first out. Starts zeroed. */
struct mn_disk_queue {
    struct mn_disk_request *first, *last;
};

void mn_disk_queue_push(struct mn_disk_queue *queue, struct mn_disk_request *request);
struct mn_disk_request *mn_disk_queue_pop(struct mn_disk_queue *queue); /* NULL if empty */
void mn_disk_queue_release(struct mn_disk_queue *queue);
void mn_disk_request_free(struct mn_disk_request *request);
