/* Progress on standard error: one line that redraws itself on a terminal, and otherwise a plain
 * line every few seconds. For one thread. */
#pragma once

#include <stdint.h>

#include "lib/base/error.h"

/* "1h 05m", "3m 07s" or "12s". */
struct mn_time_text {
    char text[32];
};
struct mn_time_text mn_duration_text(uint64_t seconds);

struct mn_progress;

#define MN_NO_TOTAL UINT64_MAX /* only the count is shown */

/* Counts from `done` to `total`. The label, such as "iteration", is borrowed. */
struct mn_progress *mn_progress_new(const char *label, uint64_t done, uint64_t total);

/* Cheap enough to call for every item; `done` may also fall. */
void mn_progress_update(struct mn_progress *progress, uint64_t done);

/* Text to show after the count from the next update on, such as "loss 0.31  5200 samples/s". */
void mn_progress_status(struct mn_progress *progress, const char *format, ...) MN_PRINTF(2, 3);

/* Prints a line that stays, above the bar. `progress` may be NULL. */
void mn_progress_log(struct mn_progress *progress, const char *format, ...) MN_PRINTF(2, 3);

/* Leaves the last state on a line of its own, if any was shown before. */
void mn_progress_free(struct mn_progress *progress);
