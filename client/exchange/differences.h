/* Carries a task's contributions to the rounds, and brings the servers' weights back. No I/O.
 *
 * Each fragment of the model travels by itself. While it does, its part of the arrays belongs to
 * this module; otherwise nothing here touches it. The weights array follows the servers to the bit.
 *
 * An answer counts whichever request it is to, since it says which version its values lead from. So
 * after a silence only a question goes out, and values are sent again only if they are missing. A
 * slow link is never filled with repeats. */
#pragma once

#include "client/exchange/peers.h"

struct mn_differences;

/* `own` is a flat range, for the task's own values. `residuals` is another, or NULL without a
 * codec.
 */
struct mn_differences *mn_differences_new(const struct mn_exchange_config *config, float *own,
                                          float *residuals);
void mn_differences_free(struct mn_differences *differences);

/* Moves to a shard map at once, and asks its servers about all that is outstanding. */
int mn_differences_adopt(struct mn_differences *differences, const Mn__ShardMap *map,
                         struct mn_error *err);

/* What each request says from now on. Both are copied. */
void mn_differences_await(struct mn_differences *differences, const ProtobufCBinaryData *ranks);
void mn_differences_set_step(struct mn_differences *differences, const Mn__OuterStep *step);

/* Meanwhile no contribution goes out. */
void mn_differences_pause(struct mn_differences *differences, bool is_paused);
bool mn_differences_are_held_up(const struct mn_differences *differences);

/* Begins a journey of a fragment that is at home. With a contribution, which is copied and
 * numbered, `own` has its tensors' values; and when the fragment is back, what to add to those that
 * are not copied. Without one, it only fetches the weights. `is_due` says that the job's clock
 * called for it, so that a rank which misses the grace is at fault. */
void mn_differences_send(struct mn_differences *differences, uint32_t number,
                         const Mn__Contribution *contribution, bool is_due);

/* Has the fragment's round closed without those that it still waits for. */
void mn_differences_end_grace(struct mn_differences *differences, uint32_t fragment);

struct mn_journey {
    uint32_t away, unacknowledged; /* chunks */
    bool is_grace_over;
    /* The highest that the servers have told of in this era. */
    uint64_t due;
    uint32_t local_steps;
};
const struct mn_journey *mn_differences_journey(const struct mn_differences *differences,
                                                uint32_t fragment);

/* Gives up every journey, and what the rounding has kept back. */
void mn_differences_abandon(struct mn_differences *differences);

/* The task's tickets have gone to others, so they no longer stand for its steps alone. */
void mn_differences_note_revocation(struct mn_differences *differences);

/* Something else has written to the weights array, so whole weights have to come next. */
void mn_differences_forget_versions(struct mn_differences *differences);

/* Sets the bytes of the totals. */
void mn_differences_count(const struct mn_differences *differences, Mn__RoundTotals *totals);

/* Sending and receiving go through this, which is NULL for NULL. */
struct mn_peers *mn_differences_peers(struct mn_differences *differences);

/* The address of a server whose answer is awaited, or NULL. */
const char *mn_differences_awaited_server(const struct mn_differences *differences);
