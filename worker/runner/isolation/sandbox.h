/* Keeps a job from the nodes' keys, the worker's secrets and other jobs' files and processes.
 *
 * There are two layers, since a runner reads and writes paths that a job names. The runner's own
 * hides all of that from the runner too, but for the cache and the credentials for stores, with
 * which it stages inputs and delivers outputs. The task's layer, inside the runner's, hides those
 * as well. A process has one sandbox, for good; until it is entered, nothing here restricts. */
#pragma once

#include "lib/base/process.h"
#include "worker/runner/task_setup.h"

/* The best that this host offers to `user` (0 for ourselves). If that is none, `why` says why.
 * Call it before starting a thread. */
enum mn_isolation mn_sandbox_probe(uid_t user, struct mn_error *why);

/* For a runner, before it starts a thread or takes the job's variables. It also becomes the
 * setup's user. Both arguments are borrowed for good. */
int mn_sandbox_enter(const struct mn_task_setup *setup, const Mn__JobSpec *spec,
                     struct mn_error *err);

/* A line for the job's log if the job has to do without the worker's credentials; or else NULL. */
const char *mn_sandbox_notice(void);

/* Whether the task will be able to read the runner's cache. */
bool mn_sandbox_shares_cache(void);

/* Fails if the task itself could not have opened what `fd` or `location` leads to. For whatever the
 * runner reads or writes at the job's word. A URL passes, and a path that does not exist yet is
 * judged by the nearest folder that does. */
int mn_sandbox_check_file(int fd, struct mn_error *err);
int mn_sandbox_check_location(const char *location, struct mn_error *err);

/* As mn_process_start, for the task: in its layer, and without the worker's secret variables.
 * The job's inputs on this host become read-only. */
int mn_sandbox_start(struct mn_process_spec process, pid_t *pid, struct mn_error *err);
