/* The changes that one follower has yet to confirm, oldest first, and the messages that carry them.
 *
 * A follower on this host reads the values from a ring in shared memory, so they are copied once
 * and never pass through a socket. A place there is used again only once its change is confirmed,
 * and a follower does not read a change that it has made. So a late message does no harm. */
#pragma once

#include "proto/message.h"

enum { MN_CHANGE_RING_VALUES = 1 << 20 };

struct mn_change_queue;

struct mn_change_queue *mn_change_queue_new(void);
void mn_change_queue_free(struct mn_change_queue *queue);

/* Copies both. Serial numbers rise. */
void mn_change_queue_add(struct mn_change_queue *queue, uint64_t serial, const Mn__Change *change,
                         const void *payload);

/* That of the oldest change, or UINT64_MAX if there is none. */
uint64_t mn_change_queue_first_serial(const struct mn_change_queue *queue);

/* For a new generation: drops the changes that are no longer wanted, and has the rest sent again.
 * Values may then be shared with the follower if it `may_be_near`. */
void mn_change_queue_renew(struct mn_change_queue *queue, bool may_be_near,
                           bool (*is_wanted)(const void *context, const Mn__Change *change),
                           const void *context);

/* Returns whether that confirmed any change. */
bool mn_change_queue_confirm(struct mn_change_queue *queue, const Mn__Confirm *confirm);

/* Sends what fits in flight. The payloads lie in the queue, so it must not be confirmed or renewed
 * before the outbox has been sent. */
void mn_change_queue_send(struct mn_change_queue *queue, uint64_t job,
                          const Mn__ServerAddress *server, struct mn_outbox *outbox);
void mn_change_queue_send_again(struct mn_change_queue *queue);
