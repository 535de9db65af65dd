/* A primary's answers to tasks' pushes, stores and pulls of rows, within one generation.
 * transfer.proto says how lanes work. */
#pragma once

#include "server/service.h"

struct mn_row_service;

struct mn_row_service *mn_row_service_new(const struct mn_service_config *config);
void mn_row_service_free(struct mn_row_service *service);

/* Drops what the rank's task had under way, once another has replaced it. */
void mn_row_service_forget(struct mn_row_service *service, uint32_t rank);

int mn_row_service_check(struct mn_row_service *service, const struct mn_event *event,
                         struct mn_error *err);

/* As mn_dense_service_receive, for a RowTransfer. MN_ENOMEM says that the rows have outgrown the
 * server, and leaves the chunks fit only to be freed. */
int mn_row_service_receive(struct mn_row_service *service, const struct mn_event *event,
                           struct mn_outbox *outbox, struct mn_error *err);

/* As mn_dense_service_commit. It fails only as the above does with MN_ENOMEM. */
int mn_row_service_commit(struct mn_row_service *service, uint32_t chunk, uint32_t rank,
                          struct mn_error *err);
