/* What a server decides: it holds the shards that the scheduler orders, and serves their tasks. */
#pragma once

#include "client/membership.h"
#include "server/shard.h"

struct mn_server;

/* The strings outlive the server. */
struct mn_server_config {
    struct mn_membership membership;
    const char *address;
    size_t memory_bytes;
    mn_window_opener *open_window; /* NULL: no shared memory */
};

struct mn_server *mn_server_new(const struct mn_server_config *config);
void mn_server_free(struct mn_server *server);

int64_t mn_server_deadline_ms(const struct mn_server *server);
void mn_server_step(struct mn_server *server, const struct mn_event *event,
                    struct mn_outbox *outbox);

/* Tells the scheduler, so that it need not wait for a timeout. */
void mn_server_leave(struct mn_server *server, int64_t now_ms, struct mn_outbox *outbox);
