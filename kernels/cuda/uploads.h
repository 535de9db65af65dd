/* What goes to the device in a step. Weights travel on a stream of their own, in the order of their
 * first use, so the forward pass starts on the first while the rest are on their way. Inputs are
 * double-buffered: the next batch travels while this one is computed. */
#pragma once

#include "kernels/cuda/placement.h"

struct mn_uploads;

struct mn_uploads *mn_uploads_new(struct mn_placement *placement);
void mn_uploads_free(struct mn_uploads *uploads);

/* Parts of the recorded step: its start, and what comes before each op, in order. */
void mn_uploads_queue_start(struct mn_uploads *uploads);
void mn_uploads_queue_wait(struct mn_uploads *uploads, size_t op);

/* Before a step is launched. Sets `input_offset` and `same_weights`. */
void mn_uploads_begin_step(struct mn_uploads *uploads, const struct mn_step *step,
                           struct mn_step_values *values);

/* After it is launched, and before the next. */
void mn_uploads_send_upcoming(struct mn_uploads *uploads, const struct mn_step *step);
