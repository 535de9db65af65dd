/* The servers that lead one kind of chunk, dense or row, as a task sees them: the offer of shared
 * memory to each, and the one loop that sends again after silence. No I/O.
 *
 * A request may be sent again at any time. Each sending has a higher number, a server serves only a
 * number above the latest for that chunk or lane, and only the answer to the latest counts here. A
 * chunk takes a ticket once, so a push whose answer was lost is not applied again.
 *
 * A step of the task visits only the peers that have been woken, so it costs no more with a
 * thousand servers than with one. */
#pragma once

#include "lib/model/layout.h"
#include "lib/transport/region.h"

enum {
    /* Doubles with each try: a resend cancels the answers on their way, so the wait has to outgrow
     * even the slowest link's round trip. */
    MN_RESEND_MS = 1000,
    MN_MAX_RESEND_MS = 32000,
    MN_UNREAD_BYTES = 32 << 10, /* any socket holds this much */
};

/* The layout and the region outlive their user. The region's `gradients` are as they travel. */
struct mn_exchange_config {
    Mn__Sender sender;
    const struct mn_layout *layout;
    struct mn_region *region;
    uint32_t pid;
    uint64_t first_request; /* its requests are numbered from above this */
};

struct mn_server_peer {
    uint64_t node;
    const Mn__ServerAddress *address;
    uint32_t chunk_count; /* that it leads; at least one */
    /* How values travel. Nothing but the offer of shared memory is sent until that is settled. */
    enum { MN_PEER_ATTACHING, MN_PEER_BY_SOCKET, MN_PEER_BY_MEMORY } state;
    int64_t resend_at_ms, resend_after_ms;
    bool is_woken;
    bool is_backed_up; /* as of its latest flush */
};

/* What differs between dense chunks and rows. `peer` is an index into the list. */
struct mn_peer_traffic {
    bool is_for_rows, is_for_rounds;
    bool (*has_requests_out)(const void *owner, size_t peer);
    bool (*is_backed_up)(const void *owner, size_t peer);
    void (*requeue)(void *owner, size_t peer); /* gives those up, so that they are sent again */
    void (*send)(void *owner, size_t peer, struct mn_outbox *outbox);
    int (*take_reply)(void *owner, size_t peer, const struct mn_event *event, struct mn_error *err);
};

/* Starts zeroed but for the first three. */
struct mn_peers {
    struct mn_exchange_config config;
    const struct mn_peer_traffic *traffic;
    void *owner;
    Mn__ShardMap *map;
    const struct mn_region *region;
    struct mn_server_peer *list; /* by node */
    size_t count, attaching_count, backed_up_count;
    uint32_t *woken;
    size_t woken_count;
    int64_t earliest_resend_ms; /* no later than any peer's */
    uint32_t *primaries;        /* an index into the list, for each chunk of this kind */
    uint64_t request_count;
};

/* Any may be NULL. */
struct mn_live_peers {
    struct mn_peers *dense, *rows, *rounds;
};

/* Asks the shell whether messages are on their way over a slow link to a server. */
struct mn_link_probe {
    bool (*is_crawling)(void *context, uint64_t server); /* may be NULL */
    void *context;
};

/* Puts off the repeats that are due on such links, where they would only queue behind the first.
 * One that is needed goes out once the link has fallen quiet. `peers` may be NULL. */
void mn_peers_spare_slow_links(struct mn_peers *peers, struct mn_link_probe probe, int64_t now_ms);

void mn_peers_release(struct mn_peers *peers);

/* Starts afresh with the servers of a map that has been checked. They are offered the region. */
void mn_peers_adopt(struct mn_peers *peers, const Mn__ShardMap *map,
                    const struct mn_region *region);

static inline uint64_t mn_peers_next_request(struct mn_peers *peers) {
    return peers->config.first_request + ++peers->request_count;
}

/* For a peer that may have something to send, or whose requests were given up. */
void mn_peers_wake(struct mn_peers *peers, size_t index);
void mn_peers_wake_all(struct mn_peers *peers);

/* Whether there is more to send or to read than the sockets hold. */
bool mn_peers_are_backed_up(const struct mn_peers *peers);

/* Sends what can be sent, and again what has gone unanswered. Call it after any change, and at the
 * deadline. This and the next two accept NULL, and do nothing. */
void mn_peers_flush(struct mn_peers *peers, int64_t now_ms, struct mn_outbox *outbox);
int64_t mn_peers_deadline_ms(const struct mn_peers *peers);

/* Handles any server's message. An error is fatal to the job. */
int mn_peers_receive(struct mn_peers *peers, const struct mn_event *event, struct mn_error *err);

/* For an answer that counts: the server is at work, so the wait for the next begins anew. */
void mn_peer_note_answer(struct mn_server_peer *peer);

int mn_peer_fail_malformed(const struct mn_server_peer *peer, struct mn_error *err);
int mn_peers_fail_diverged(const struct mn_peers *peers, uint64_t ticket, const char *name,
                           struct mn_error *err);
