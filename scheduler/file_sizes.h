/* Tells the scheduler's core what each ended job's files take on its disk, for the limit on the
 * history. A job is measured when it ends, and again after any file that it sends later. */
#pragma once

#include "scheduler/core.h"

struct mn_file_sizes;

/* Every job that has files there is due to be measured. */
struct mn_file_sizes *mn_file_sizes_new(const char *state_folder);
void mn_file_sizes_free(struct mn_file_sizes *sizes);

void mn_file_sizes_observe(struct mn_file_sizes *sizes, const struct mn_event *event);
void mn_file_sizes_hear(struct mn_file_sizes *sizes, const struct mn_news *news, int64_t now_ms);

/* Measures those that are due, for a few milliseconds at most. */
void mn_file_sizes_tend(struct mn_file_sizes *sizes, struct mn_scheduler *scheduler,
                        int64_t now_ms);
