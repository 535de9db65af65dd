/* The processes on a worker's slots. A job with JobFiles has a runner on each (runner.h), and any
 * other job the task itself. Nothing here waits for a disk or a process, but for mn_slots_free. */
#pragma once

#include "worker/core.h"
#include "worker/daemon.h"

struct mn_slots;

/* Both arguments outlive it. It has the folders of an earlier worker's tasks cleared away. */
int mn_slots_new(const struct mn_worker_options *options, struct mn_worker *worker,
                 struct mn_slots **out, struct mn_error *err);

/* Stops the tasks, and waits for them. */
void mn_slots_free(struct mn_slots *slots);

/* Readable when a runner has said something, or when `fd` is. */
int mn_slots_descriptor(const struct mn_slots *slots);
void mn_slots_also_wake_for(struct mn_slots *slots, int fd);

/* Tells the core what the runners have said, and which tasks have ended. */
void mn_slots_listen(struct mn_slots *slots);

/* Does what the core wants done. */
void mn_slots_act(struct mn_slots *slots);

/* On a busy host each start of a process takes long, so a call of mn_slots_act or mn_slots_listen
 * does only a turn's worth. If there is more, send any heartbeat that is due, and act again. */
bool mn_slots_have_more(const struct mn_slots *slots);
