/* The use of a host's GPUs, from NVIDIA's management library, which a thread asks now and then. */
#pragma once

#include "proto/message.h"

struct mn_gpu_gauge;

/* Without the library or a GPU, the thread ends at once and there is never anything to read. */
struct mn_gpu_gauge *mn_gpu_gauge_new(void);

/* Does not wait for the driver. Accepts NULL. */
void mn_gpu_gauge_free(struct mn_gpu_gauge *gauge);

/* Sets `usage->gpus` to the latest readings, borrowed until the next call. Does not wait. */
void mn_gpu_gauge_read(struct mn_gpu_gauge *gauge, Mn__Usage *usage);
