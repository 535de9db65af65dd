/* What comes back from a step. Gradients are added up, clipped, encoded and sent on a stream of
 * their own while the backward pass goes on. Outputs follow the last op. */
#pragma once

#include "kernels/cuda/placement.h"

struct mn_downloads;

struct mn_downloads *mn_downloads_new(struct mn_placement *placement);
void mn_downloads_free(struct mn_downloads *downloads);

/* The array that a gradient buffer is delivered to. */
struct mn_host_array mn_gradient_destination(const struct mn_program *program,
                                             const struct mn_buffer *buffer);

/* Parts of the recorded step: what follows each op, in order, and its end. */
void mn_downloads_queue_after(struct mn_downloads *downloads, size_t op);
void mn_downloads_queue_end(struct mn_downloads *downloads);

/* Hands over each gradient of the launched step as it arrives, and none after a fault. */
void mn_downloads_receive_gradients(struct mn_downloads *downloads, const struct mn_step *step);

/* Waits for the step's end. */
void mn_downloads_receive_outputs(struct mn_downloads *downloads);
