/* Moves a task's dense chunks to and from the servers, in batches and with a bound on the bytes in
 * flight. No I/O.
 *
 * There is one operation at a time, over all dense chunks. Only the answer to a chunk's latest
 * request counts, and a server serves requests in rising order; so when an operation is complete,
 * no server will touch the task's memory again until the next. */
#pragma once

#include "client/exchange/peers.h"

struct mn_exchange;

struct mn_exchange *mn_exchange_new(const struct mn_exchange_config *config);
void mn_exchange_free(struct mn_exchange *exchange);

/* Moves to a shard map, the first or a later one, and asks its servers again for all that is
 * outstanding. Nobody may be using the region: it is renewed, and `*was_renewed` set, if a server
 * that shared it has left the map. */
int mn_exchange_adopt(struct mn_exchange *exchange, const Mn__ShardMap *map, bool *was_renewed,
                      struct mn_error *err);

/* Forgets the operation. Only for a new generation, whose servers ignore what was sent before. */
void mn_exchange_abandon(struct mn_exchange *exchange);

/* Each of the next four begins an operation. A pull may be broken off by any of them; a store or
 * a push must have been acknowledged first. `values` is a whole flat range. */
void mn_exchange_pull(struct mn_exchange *exchange, const Mn__Pull *pull, float *values);
void mn_exchange_pull_for_ticket(struct mn_exchange *exchange, const Mn__Pull *pull);
void mn_exchange_store(struct mn_exchange *exchange, uint32_t plane, float *values,
                       bool overwrites);

/* `pull` (which may be NULL) goes with the push, and fills the region's weights. Nothing is sent
 * for a chunk until it is queued. The step is copied; a no-op sends no values. */
void mn_exchange_push(struct mn_exchange *exchange, uint64_t ticket, const Mn__Step *step,
                      const Mn__Pull *pull);
void mn_exchange_queue(struct mn_exchange *exchange, uint32_t index);
void mn_exchange_queue_all(struct mn_exchange *exchange);

/* A push whose step is `whole` is only staged (see server/staging.h), unless one message can carry
 * it all. Once no chunk is `unstaged`, it is committed, and pulls; or else it is dropped, and
 * counts as acknowledged. */
bool mn_exchange_is_staging(const struct mn_exchange *exchange);
void mn_exchange_end_staging(struct mn_exchange *exchange, bool commits);

/* For the servers of a rebuild. The first offers them the region's weights, each chunk with its
 * version. The second sends all of the gradient that is still in the region, with no pull. */
void mn_exchange_offer(struct mn_exchange *exchange);
void mn_exchange_repeat_push(struct mn_exchange *exchange, uint64_t ticket, const Mn__Step *step);
bool mn_exchange_is_repeating(const struct mn_exchange *exchange);

/* Replaces the step of the push. The new one must be right for the chunks queued so far too. */
void mn_exchange_replace_step(struct mn_exchange *exchange, const Mn__Step *step);

struct mn_exchange_progress {
    uint32_t unacknowledged; /* chunks of the push or store */
    uint32_t unstaged;       /* of the push */
    uint32_t undelivered;    /* chunks of the pull */
    bool was_too_stale;      /* some chunk refused the push */
    bool is_obsolete;        /* some chunk no longer has what was pulled */
    Mn__Totals totals;       /* of the push */
    uint32_t round_tickets;  /* of the pull, if every chunk says the same; otherwise 0 */
    uint64_t operations;     /* that have been begun, this one too */
};
const struct mn_exchange_progress *mn_exchange_progress(const struct mn_exchange *exchange);

/* Whether the pull under way has brought all of a tensor. No server will then touch its arrays. */
bool mn_exchange_has_tensor(const struct mn_exchange *exchange, size_t tensor);

/* The calls above only queue. Sending and receiving go through this, which is NULL for NULL. */
struct mn_peers *mn_exchange_peers(struct mn_exchange *exchange);

/* The address of a server whose answer is awaited, or NULL. */
const char *mn_exchange_awaited_server(const struct mn_exchange *exchange);
uint32_t mn_exchange_local_servers(const struct mn_exchange *exchange);

/* Whether it is settled, for every server, how values travel. */
bool mn_exchange_is_attached(const struct mn_exchange *exchange);
