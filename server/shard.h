/* The chunks of one job that one server holds, and its conversation with the job's tasks.
 *
 * A task's requests for a chunk are numbered, and a chunk serves only a newer one than it has
 * seen. So once a task has the answer to its latest request, nothing more is written to that part
 * of its shared memory, however the earlier ones were delayed; and a replaced task is shut out. */
#pragma once

#include "proto/message.h"
#include "proto/window.h"

struct mn_shard;

typedef struct mn_window *mn_window_opener(uint32_t pid, uint32_t descriptor, const uint8_t *token,
                                           size_t count);

/* Fails if the shard needs more than `available_bytes`. */
int mn_shard_new(const Mn__ShardSpec *spec, size_t available_bytes, struct mn_shard **out,
                 struct mn_error *err);
void mn_shard_free(struct mn_shard *shard);
size_t mn_shard_bytes(const struct mn_shard *shard);

/* These fail, having changed nothing, on a message that no correct task would send. */
int mn_shard_attach(struct mn_shard *shard, const struct mn_event *event,
                    mn_window_opener *open_window, struct mn_outbox *outbox, struct mn_error *err);
int mn_shard_transfer(struct mn_shard *shard, const struct mn_event *event,
                      struct mn_outbox *outbox, struct mn_error *err);
