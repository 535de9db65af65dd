/* A primary's answers to tasks' pushes, stores and pulls of dense chunks, within one generation.
 *
 * A task's requests for a chunk are numbered, and a chunk serves only a newer one than it has
 * seen. So once a task has the answer to its latest request, nothing more is written to that part
 * of its shared memory, however the earlier ones were delayed. */
#pragma once

#include "server/service.h"

struct mn_dense_service;

struct mn_dense_service *mn_dense_service_new(const struct mn_service_config *config);
void mn_dense_service_free(struct mn_dense_service *service);

/* Fails on a Transfer that no correct task would send. */
int mn_dense_service_check(const struct mn_dense_service *service, const struct mn_event *event,
                           struct mn_error *err);

/* Takes a checked Transfer from the task that has its rank. The changes go to the forwarder, and
 * the replies to the outbox. */
int mn_dense_service_receive(struct mn_dense_service *service, const struct mn_event *event,
                             struct mn_outbox *outbox, struct mn_error *err);

/* Likewise for several, of which no two name one chunk. Their updates share the threads, and the
 * results are those of taking them one by one. A Transfer that fails is refused. */
void mn_dense_service_receive_together(struct mn_dense_service *service,
                                       const struct mn_event *events, size_t count,
                                       struct mn_outbox *outbox);

/* Commits the push that a rank has staged at a chunk which it leads, and answers nobody. */
void mn_dense_service_commit(struct mn_dense_service *service, uint32_t index, uint32_t rank);
