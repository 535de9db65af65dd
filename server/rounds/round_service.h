/* A primary's answers to tasks in a job with local steps, within one generation.
 *
 * A round closes once every rank that it waits for has contributed, or when a task that has
 * contributed says that its grace is over; so the servers need no clock. A rank that has missed a
 * grace is not waited for again until it keeps up. Whatever comes after the close is in the next.
 *
 * Any request may be repeated: a chunk knows each rank's latest contribution, and an answer says
 * from which version its values lead to which. */
#pragma once

#include "server/service.h"

struct mn_round_service;

struct mn_round_service *mn_round_service_new(const struct mn_service_config *config);
void mn_round_service_free(struct mn_round_service *service);

/* Fails on a RoundTransfer that no correct task would send. */
int mn_round_service_check(const struct mn_round_service *service, const struct mn_event *event,
                           struct mn_error *err);

/* Takes a checked one from the task that has its rank. The changes go to the forwarder, and the
 * replies to the outbox. */
void mn_round_service_receive(struct mn_round_service *service, const struct mn_event *event,
                              struct mn_outbox *outbox);

/* For a follower: makes such a change, or returns false if it does not fit. `scratch` has room for
 * the chunk's values. */
bool mn_round_follow(const struct mn_job_rules *rules, struct mn_chunk *chunk,
                     const Mn__Change *change, const void *payload, float *scratch);
