/* The parts of checkpoints that one server keeps: writing them as ordered, reading them for
 * whoever restores, and removing them when told. No I/O. */
#pragma once

#include "proto/message.h"
#include "server/checkpoints/disk.h"

struct mn_keeper;

/* `found` are the whole parts that are on the disk already. */
struct mn_keeper *mn_keeper_new(const struct mn_part_name *found, size_t found_count);
void mn_keeper_free(struct mn_keeper *keeper);

void mn_keeper_obey(struct mn_keeper *keeper, const Mn__ServerOrders *orders);

/* Takes a Fetch of a part on the disk, or a Fetched from a cut's copy. */
void mn_keeper_receive(struct mn_keeper *keeper, const struct mn_event *event);

struct mn_disk_request *mn_keeper_next_request(struct mn_keeper *keeper);

/* Takes the request back, and frees it. */
void mn_keeper_request_done(struct mn_keeper *keeper, struct mn_disk_request *done,
                            struct mn_outbox *outbox);

/* Returns whether a part has been finished, or has failed, since the last call. */
bool mn_keeper_flush(struct mn_keeper *keeper, int64_t now_ms, struct mn_outbox *outbox);
int64_t mn_keeper_deadline_ms(const struct mn_keeper *keeper);

/* Fills in the report's `parts`, unless the scheduler has them. They borrow from the keeper. Free
 * the array. */
void mn_keeper_report(struct mn_keeper *keeper, Mn__ServerReport *report);

/* Answers a Fetch with `data`, which is taken over, or else with `failure`. */
void mn_send_fetched(struct mn_outbox *outbox, uint64_t peer, const Mn__Fetch *fetch, void *data,
                     size_t bytes, const char *failure);
