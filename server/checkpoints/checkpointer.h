/* The parts of checkpoints that one server keeps: writing or copying them as ordered, reading them
 * for whoever restores, and removing them when told. No I/O. */
#pragma once

#include "proto/message.h"
#include "server/checkpoints/disk.h"

struct mn_checkpointer;

/* `found` are the whole parts that are on the disk already. */
struct mn_checkpointer *mn_checkpointer_new(const struct mn_part_name *found, size_t found_count);
void mn_checkpointer_free(struct mn_checkpointer *checkpointer);

void mn_checkpointer_obey(struct mn_checkpointer *checkpointer, const Mn__ServerOrders *orders);

/* Takes a Fetch of a part on the disk, or a Fetched for a part that is being written. */
void mn_checkpointer_receive(struct mn_checkpointer *checkpointer, const struct mn_event *event);

struct mn_disk_request *mn_checkpointer_next_request(struct mn_checkpointer *checkpointer);

/* Takes the request back, and frees it. */
void mn_checkpointer_request_done(struct mn_checkpointer *checkpointer,
                                  struct mn_disk_request *done, struct mn_outbox *outbox);

/* Returns whether a part has been finished, or has failed, since the last call. */
bool mn_checkpointer_flush(struct mn_checkpointer *checkpointer, int64_t now_ms,
                           struct mn_outbox *outbox);
int64_t mn_checkpointer_deadline_ms(const struct mn_checkpointer *checkpointer);

/* Fills in the report's `parts`, unless the scheduler has them. They borrow from the checkpointer.
 * Free the array. */
void mn_checkpointer_report(struct mn_checkpointer *checkpointer, Mn__ServerReport *report);

/* Answers a Fetch with `data`, which is taken over, or else with `failure`. */
void mn_send_fetched(struct mn_outbox *outbox, uint64_t peer, const Mn__Fetch *fetch, void *data,
                     size_t bytes, const char *failure);
