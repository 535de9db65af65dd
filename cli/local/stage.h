/* How `monsoon run` gives its tasks the caller's folder, environment and output.
 *
 * A worker starts a task in a private folder, with its output going to the job's log. So the job's
 * command is a stand-in, `monsoon stand-in`, which undoes that and then becomes the user's command.
 * The descriptors that it needs are inherited through the daemons. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

struct mn_stage;

/* Call it after mn_signals_open, and before the cluster is started. */
int mn_stage_new(uint32_t workers, struct mn_stage **out, struct mn_error *err);

/* For the daemons, ending with NULL. */
const char *const *mn_stage_variables(const struct mn_stage *stage);

/* Sends SIGINT to the process group of each task that runs and has had none. Returns how many. */
size_t mn_stage_interrupt(struct mn_stage *stage);

/* Has the tasks' runners end them with no grace time. */
void mn_stage_kill(struct mn_stage *stage);

/* Call it once the worker has been told to stop. Waits until the tasks have used their grace time,
 * which a SIGINT on `signals` cuts short. */
void mn_stage_await(struct mn_stage *stage, int signals);

/* Call it once the tasks are gone. Shows the rest of their output. */
void mn_stage_free(struct mn_stage *stage);
