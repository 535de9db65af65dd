/* What one of our own commands sees when it runs as a task, in a private folder. */
#pragma once

#include <stdbool.h>

#include "lib/base/error.h"

/* Shipped files lie under this, each at its path on the submitter's machine. */
#define MN_SHIPPED_ROOT "../shipped"

/* The task writes a byte here to ask for a delivery, 1 if it is the job's last and else 0, and
 * reads an mn_error. */
enum { MN_DELIVERY_FD = 3 };

/* Call first. Paths inside prototxt files then resolve as they did for the submitter. Returns the
 * folder for outputs, or NULL, having done nothing, in a process that is no such task. */
const char *mn_task_enter(void);

/* Whether mn_task_enter has found this process to be one. */
bool mn_task_is_entered(void);

/* Returns once all that is in the folder for outputs, and in $MONSOON_HANDOFF, is safe from the
 * loss of this worker. The task's exit does the same. Outside such a task it does nothing. */
int mn_task_deliver(struct mn_error *err);

/* For the end of a job: likewise, but fails unless all of the job's outputs have reached its
 * --output. Before then the scheduler stands in for a store that refuses them. */
int mn_task_deliver_last(struct mn_error *err);

/* $MONSOON_HANDOFF if the job has steps that will read it, or else NULL. */
const char *mn_task_handoff_folder(void);
