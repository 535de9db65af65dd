/* Carries a task's lines to the artifact store, on a thread of its own. While the scheduler
 * answers, a task that prints too fast is made to wait; while it does not, the oldest unsent lines
 * are dropped. A log sender lasts as long as the process. */
#pragma once

#include "lib/transport/cluster_file.h"
#include "proto/message.h"

struct mn_log_sender;

/* `wake_fd`, an eventfd, is written to whenever an answer below may have changed. */
int mn_log_sender_start(const struct mn_cluster *cluster, const Mn__TaskOrder *order, int wake_fd,
                        struct mn_log_sender **out, struct mn_error *err);

/* Any thread may add a line, without its newline. Credentials are the caller's to hide. */
void mn_log_sender_add(struct mn_log_sender *log_sender, const char *line);

/* A line of our own about the task. */
void mn_log_sender_note(struct mn_log_sender *log_sender, const char *format, ...) MN_PRINTF(2, 3);

/* When to read more from the task: a time in the past, unless too much is unsent. */
int64_t mn_log_sender_ready_ms(struct mn_log_sender *log_sender);

/* No more lines will come. Returns whether all have been sent; it may be called again. */
bool mn_log_sender_finish(struct mn_log_sender *log_sender);
