/* The checkpoints that people are exporting. Their parts stay on the servers though the job
 * replaces them, until the reader is done or has been silent for a while. This is not stored: after
 * a restart, a reader whose checkpoint has gone begins again. */
#pragma once

#include "proto/message.h"

/* Starts zeroed. */
struct mn_readers {
    struct mn_reader *items;
    size_t count;
};

struct mn_reading {
    uint64_t peer, job;
};

void mn_readers_release(struct mn_readers *readers);

/* Copies the checkpoint. A repeated request may find a newer one, and then both are held, since
 * either answer may be the one that arrives. */
void mn_readers_add(struct mn_readers *readers, struct mn_reading reading,
                    const Mn__Checkpoint *checkpoint, int64_t now_ms);

/* Notes a read. Returns whether that checkpoint is held for this reader. */
bool mn_readers_renew(struct mn_readers *readers, struct mn_reading reading, uint64_t checkpoint,
                      int64_t now_ms);

/* Drops those of `peer`, which may be 0, and those that have expired. */
void mn_readers_drop(struct mn_readers *readers, uint64_t peer, int64_t now_ms);

bool mn_readers_need(const struct mn_readers *readers, uint64_t checkpoint);
