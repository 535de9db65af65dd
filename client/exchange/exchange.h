/* Moves a task's chunks to and from the servers: batching, a bound on the bytes in flight, and
 * sending again after silence. No I/O.
 *
 * There is one operation at a time, over all dense chunks. Only the answer to a chunk's latest
 * request counts, and a server serves requests in rising order; so when an operation is complete,
 * no server will touch the task's memory again until the next. */
#pragma once

#include "lib/model/layout.h"
#include "lib/transport/window.h"

enum {
    /* Doubles with each try: a resend voids the answers on their way, so the wait has to outgrow
     * even the slowest link's round trip. */
    MN_RESEND_MS = 1000,
    MN_MAX_RESEND_MS = 32000,
    MN_UNREAD_BYTES = 32 << 10, /* any socket holds this much */
};

struct mn_exchange;

/* The layout and the window outlive the exchange. The window's `gradients` are as they travel. */
struct mn_exchange_config {
    Mn__Sender sender;
    const struct mn_layout *layout;
    struct mn_window *window;
    uint32_t pid;
    uint64_t first_request; /* its requests are numbered from above this */
};

/* Sends an Attach. A window other than the config's is for rows. */
void mn_offer_window(const struct mn_exchange_config *config, const struct mn_window *window,
                     const Mn__ServerAddress *server, struct mn_outbox *outbox);

struct mn_exchange *mn_exchange_new(const struct mn_exchange_config *config);
void mn_exchange_free(struct mn_exchange *exchange);

/* Moves to a shard map, the first or a later one, and asks its servers again for all that is
 * outstanding. Nobody may be using the window: it is renewed, and `*was_renewed` set, if a server
 * that shared it has left the map. */
int mn_exchange_adopt(struct mn_exchange *exchange, const Mn__ShardMap *map, bool *was_renewed,
                      struct mn_error *err);

/* Forgets the operation. Only for a new generation, whose servers ignore what was sent before. */
void mn_exchange_abandon(struct mn_exchange *exchange);

/* Each of the next three begins an operation. A pull may be broken off by any of them; a store or
 * a push must have been acknowledged first. `values` is a whole flat range. */
void mn_exchange_pull(struct mn_exchange *exchange, const Mn__Pull *pull, float *values);
void mn_exchange_store(struct mn_exchange *exchange, uint32_t plane, float *values,
                       bool overwrites);

/* `pull` (which may be NULL) goes with the push, and fills the window's weights. Nothing is sent
 * for a chunk until it is released. The step is copied; a void one sends no values. */
void mn_exchange_push(struct mn_exchange *exchange, uint64_t ticket, const Mn__Step *step,
                      const Mn__Pull *pull);
void mn_exchange_release(struct mn_exchange *exchange, uint32_t index);

/* For the servers of a rebuild. The first offers them the window's weights, each chunk with its
 * version. The second sends all of the gradient that is still in the window, with no pull. */
void mn_exchange_offer(struct mn_exchange *exchange);
void mn_exchange_repeat_push(struct mn_exchange *exchange, uint64_t ticket, const Mn__Step *step);

/* Replaces the step of the push. The new one must be right for the chunks released so far too. */
void mn_exchange_restep(struct mn_exchange *exchange, const Mn__Step *step);

struct mn_exchange_state {
    uint32_t unacknowledged; /* chunks of the push or store */
    uint32_t undelivered;    /* chunks of the pull */
    bool was_too_stale;      /* some chunk refused the push */
    bool is_obsolete;        /* some chunk no longer has what was pulled */
    Mn__Totals totals;       /* of the push */
    uint32_t round_tickets;  /* of the pull, if every chunk says the same; otherwise 0 */
};
const struct mn_exchange_state *mn_exchange_state(const struct mn_exchange *exchange);

/* Handles a server's message. An error is fatal to the job. */
int mn_exchange_receive(struct mn_exchange *exchange, const struct mn_event *event,
                        struct mn_error *err);

/* Sends what can be sent. Call it after anything above, and at the deadline. */
void mn_exchange_flush(struct mn_exchange *exchange, int64_t now_ms, struct mn_outbox *outbox);
int64_t mn_exchange_deadline_ms(const struct mn_exchange *exchange);

/* Whether answers have to be read soon: to make room for other chunks, or for themselves. */
bool mn_exchange_is_backed_up(const struct mn_exchange *exchange);

/* The address of a server whose answer is awaited, or NULL. */
const char *mn_exchange_awaited_server(const struct mn_exchange *exchange);
uint32_t mn_exchange_local_servers(const struct mn_exchange *exchange);

/* Whether it is settled, for every server, how values travel. */
bool mn_exchange_is_attached(const struct mn_exchange *exchange);
