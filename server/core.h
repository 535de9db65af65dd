/* What a server decides: it holds the shards and checkpoint parts that the scheduler orders. */
#pragma once

#include "lib/node/membership.h"
#include "server/checkpoints/disk.h"
#include "server/turn.h"

struct mn_server;

/* The strings outlive the server. */
struct mn_server_config {
    struct mn_membership membership;
    uint64_t node;
    const char *address;
    size_t memory_bytes;
    mn_region_opener *open_region;     /* NULL: no shared memory */
    struct mn_update_threads *threads; /* may be NULL */
    bool has_disk;
    const struct mn_part_name *found_parts; /* read only by mn_server_new */
    size_t found_part_count;
    const char *spill_folder; /* for cold rows and the backlog; NULL: rows stay in memory */
    size_t row_memory_bytes;  /* with that, the most for all jobs' rows; 0: whatever is free */
};

struct mn_server *mn_server_new(const struct mn_server_config *config);

/* No turn may be running. */
void mn_server_free(struct mn_server *server);

/* The jobs that it has shards of, from index 0; then the grants to read those; then 0. */
uint64_t mn_server_job(const struct mn_server *server, size_t index);

int64_t mn_server_deadline_ms(const struct mn_server *server);
void mn_server_step(struct mn_server *server, const struct mn_event *event,
                    struct mn_outbox *outbox);

/* A step for the first of the events, and for any others whose updates can go beside its own.
 * Returns how many it took, which it has moved to the front. */
size_t mn_server_step_several(struct mn_server *server, struct mn_event *events, size_t count,
                              struct mn_outbox *outbox);

/* After a step, the shell takes requests until it gets NULL. It hands each back when it is done,
 * and then makes a step. */
struct mn_disk_request *mn_server_next_disk_request(struct mn_server *server);
void mn_server_disk_request_done(struct mn_server *server, struct mn_disk_request *request,
                                 struct mn_outbox *outbox);

/* Likewise for turns, which the shell runs side by side, and off the loop. */
struct mn_turn *mn_server_next_turn(struct mn_server *server);
void mn_server_turn_done(struct mn_server *server, struct mn_turn *turn, struct mn_outbox *outbox);

/* Tells the scheduler, so that it need not wait for a timeout. */
void mn_server_leave(struct mn_server *server, int64_t now_ms, struct mn_outbox *outbox);
