/* The servers and workers that the scheduler knows, and whether they live. A process that restarts
 * is a new node.
 *
 * Liveness is by heartbeats, which never wait behind computation. After a restart or a stall of its
 * own, the scheduler listens for a full timeout before it takes silence for death. */
#pragma once

#include <string.h>

#include "proto/message.h"
#include "proto/state.pb-c.h"
#include "scheduler/cluster/amount.h"

struct mn_placed_task {
    struct mn_attempt *attempt;
    uint32_t rank;
};

struct mn_node {
    Mn__NodeRecord record;               /* with an address if it is a server */
    char *name;                          /* for messages: "server 4711 on alder" */
    struct mn_amount capacity, reserved; /* a worker's */
    char *fault, *sole_user;             /* likewise; see WorkerReport */
    Mn__Usage *usage;
    uint32_t load;                /* the tasks or shards that jobs have placed on it */
    struct mn_placed_task *tasks; /* those of a worker */
    uint64_t *stopping_jobs; /* with tasks here that are no longer wanted, and have yet to end */
    size_t stopping_count;
    int64_t specs_due_ms;     /* a server is sent no ShardSpec before this */
    uint64_t chunks;          /* in those shards */
    uint64_t booked_bytes;    /* for those shards */
    Mn__ServerReport *report; /* a server's latest, without its parts */
    Mn__ServerReport *parts;  /* the latest that listed them */
    uint32_t parts_to_copy;   /* see NodeStatus, and jobs/copies.h */
    char *copy_failure;
    bool is_dead, is_draining;
    bool needs_orders;
    uint64_t report_sequence; /* 0 if it is known only from the store */
    int64_t joined_ms, heard_ms, unreachable_ms;
    int64_t link_ms; /* how much longer a worker and its tasks may be silent, for a slow link */
};

/* Starts zeroed. */
struct mn_roster {
    struct mn_node **nodes;
    struct mn_node_index {
        uint64_t id;
        struct mn_node *node;
    } * by_id;
    size_t count;
    uint64_t version;         /* rises when the servers, or their loads, change */
    uint64_t supply;          /* rises when the usable nodes do */
    int64_t whole_ms;         /* after a restart, when all that live have had time to report */
    uint64_t memory_claimant; /* an overdue job, for which the servers' memory is kept; or 0 */
};

static inline bool mn_node_is_server(const struct mn_node *node) {
    return node->record.address != NULL;
}

/* Whether it can be given more to do. */
static inline bool mn_node_is_usable(const struct mn_node *node) {
    return !node->is_dead && !node->is_draining && !node->fault && node->report_sequence > 0;
}

/* Whether it is a server that can be given shards. */
static inline bool mn_node_can_hold(const struct mn_node *node) {
    return mn_node_is_server(node) && mn_node_is_usable(node);
}

static inline bool mn_node_serves(const struct mn_node *worker, const char *user) {
    return !worker->sole_user || strcmp(worker->sole_user, user) == 0;
}

/* How much longer than --node-timeout the processes on a worker's host may be silent. With many
 * tasks to a core, each waits that long for its turn. */
int64_t mn_node_crowding_ms(const struct mn_node *worker);

/* A task of the worker's has told of its link's round trip. That counts until it has no tasks. */
void mn_node_note_round_trip(struct mn_node *worker, uint32_t round_trip_ms);

bool mn_node_is_stopping(const struct mn_node *worker, uint64_t job);
void mn_node_note_stopping(struct mn_node *worker, uint64_t job);

void mn_roster_release(struct mn_roster *roster);
struct mn_node *mn_roster_find(const struct mn_roster *roster, uint64_t id);

/* A node that a stored job relies on. It counts as alive until it has had time to report. */
struct mn_node *mn_roster_load(struct mn_roster *roster, const Mn__NodeRecord *record,
                               int64_t now_ms);

/* Notes a report; `address` is NULL for a worker. Returns its node, or NULL if a newer report has
 * been seen. A dead node that reports again is alive. */
struct mn_node *mn_roster_hear(struct mn_roster *roster, const struct mn_event *event,
                               const Mn__Node *report, const char *address,
                               struct mn_outbox *outbox);

/* Notes what a worker offers. Returns whether that has changed. */
bool mn_roster_hear_offer(struct mn_roster *roster, struct mn_node *worker,
                          const Mn__WorkerReport *report, struct mn_outbox *outbox);

/* A connection that is found closed twice running is a death; once, it may be a reconnection. */
void mn_roster_miss(struct mn_roster *roster, const struct mn_event *event,
                    struct mn_outbox *outbox);

/* Declares dead the nodes not heard since `heard_since_ms`, and forgets the long dead. */
void mn_roster_sweep(struct mn_roster *roster, int64_t heard_since_ms, struct mn_outbox *outbox);

void mn_roster_drain(struct mn_roster *roster, struct mn_node *node);

uint32_t mn_roster_usable_servers(const struct mn_roster *roster);

/* How often the scheduler writes to the nodes that jobs rely on, to find closed connections. */
enum { MN_PROBE_MS = 80 };
