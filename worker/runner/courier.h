/* Carries a task's lines to the artifact store, on a thread of its own. While the scheduler
 * answers, a task that prints too fast is made to wait; while it does not, the oldest unsent lines
 * are dropped. A courier lasts as long as the process. */
#pragma once

#include "lib/transport/cluster_file.h"
#include "proto/message.h"

struct mn_courier;

/* `wake_fd`, an eventfd, is written to whenever an answer below may have changed. */
int mn_courier_start(const struct mn_cluster *cluster, const Mn__TaskOrder *order, int wake_fd,
                     struct mn_courier **out, struct mn_error *err);

/* Any thread may add a line, without its newline. Credentials are the caller's to hide. */
void mn_courier_add(struct mn_courier *courier, const char *line);

/* A line of our own about the task. */
void mn_courier_say(struct mn_courier *courier, const char *format, ...) MN_PRINTF(2, 3);

/* When to read more from the task: a time in the past, unless too much is unsent. */
int64_t mn_courier_ready_ms(struct mn_courier *courier);

/* No more lines will come. Returns whether all have been sent; it may be called again. */
bool mn_courier_finish(struct mn_courier *courier);
