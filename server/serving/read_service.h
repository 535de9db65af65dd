/* A primary's answers to readers, within one generation. It changes no chunk, and remembers nothing
 * of any reader, so a repeated Read is simply answered again. */
#pragma once

#include "server/held_chunk.h"

struct mn_read_service;

/* `layout` and `chunks` outlive the service, and the chunks stay in their places. */
struct mn_read_service *mn_read_service_new(const struct mn_layout *layout,
                                            const struct mn_held_chunk *chunks);
void mn_read_service_free(struct mn_read_service *service);

/* Takes a Read of this generation. Fails on one that no correct reader would send. */
int mn_read_service_receive(struct mn_read_service *service, const struct mn_event *event,
                            struct mn_outbox *outbox, struct mn_error *err);

/* Answers a Read that cannot be served here and now. */
void mn_read_is_stale(const struct mn_event *event, struct mn_outbox *outbox);
