/* The servers and workers that the scheduler knows, and whether they live. A process that restarts
 * is a new node. */
#pragma once

#include "proto/message.h"

enum mn_role { MN_ROLE_SERVER, MN_ROLE_WORKER };

struct mn_node {
    uint64_t id;
    enum mn_role role;
    char *name;    /* for messages: "server 4711 on alder" */
    char *address; /* a server's */
    uint32_t slots;
    uint32_t load; /* the tasks or shards that jobs have placed on it */
    bool is_dead;
    bool needs_orders;
    uint64_t report_sequence;
    int64_t heard_ms;
};

/* Starts zeroed. */
struct mn_roster {
    struct mn_node **nodes;
    size_t count;
};

void mn_roster_release(struct mn_roster *roster);

/* Notes a report. Returns its node, or NULL if a newer report has been seen. A dead node that
 * reports again is alive, and holds nothing. */
struct mn_node *mn_roster_hear(struct mn_roster *roster, enum mn_role role,
                               const struct mn_event *event, const Mn__Node *report,
                               struct mn_outbox *outbox);

/* Declares dead the nodes not heard since `heard_since_ms`, and forgets the long dead. */
void mn_roster_sweep(struct mn_roster *roster, int64_t heard_since_ms, struct mn_outbox *outbox);

uint32_t mn_roster_free_slots(const struct mn_roster *roster);
uint32_t mn_roster_live_servers(const struct mn_roster *roster);

/* The live worker with the most free slots, or NULL if none has any. */
struct mn_node *mn_roster_pick_worker(const struct mn_roster *roster);

/* The `count` least loaded live servers. There must be that many. */
void mn_roster_pick_servers(const struct mn_roster *roster, size_t count, struct mn_node **out);
