/* A server's part in settling the pushes that lost tasks have left staged (see staging.h).
 *
 * In a generation that no task knows, each server lists the pushes that its chunks have staged or
 * committed. Those that are on both lists, over all servers, are the scheduler's settlement. The
 * servers commit them and drop the rest. No task can commit in such a generation, and a chunk
 * remembers what it has committed. So if all this is broken off, the next survey agrees with it. */
#pragma once

#include "server/dense/dense_service.h"
#include "server/rows/row_service.h"

/* Adds the two lists to the survey of the chunks that this server leads. */
void mn_settlement_list(const struct mn_job_rules *rules, const struct mn_held_chunk *chunks,
                        Mn__ChunkVersions *survey);

struct mn_settlement;

/* The order is copied. What the config points to, and the services, outlive the result. */
struct mn_settlement *mn_settlement_new(const struct mn_service_config *config,
                                        struct mn_dense_service *dense, struct mn_row_service *rows,
                                        const Mn__Settlement *order);
void mn_settlement_free(struct mn_settlement *settlement);

bool mn_settlement_is_done(const struct mn_settlement *settlement);

/* Whether mn_settlement_advance has work to do now. It waits for the followers to keep up. */
bool mn_settlement_is_due(const struct mn_settlement *settlement);

/* Settles a few megabytes, so that the server goes on answering the scheduler. It fails only if
 * rows have no room. */
int mn_settlement_advance(struct mn_settlement *settlement, struct mn_error *err);
