/* The process between a worker and one task. It prepares the task's folder, starts it, carries its
 * log, watches its memory and delivers its outputs. It ends all of the task's processes and removes
 * the folder when the task exits, when the worker says so, and when the worker dies. SIGTERM stops
 * the task likewise, and SIGINT does so without its grace time. */
#pragma once

#include "lib/base/error.h"

/* Takes its orders from the descriptors of task_setup.h. It returns only if it has none. */
int mn_runner_run(struct mn_error *err);
