/* How weights travel back to a task that can bear rounding: tensor after tensor, in the job's codec
 * or as float32.
 *
 * Learned and summed tensors are rounded. But a job that can be rebuilt gets its learned tensors
 * exactly, since the tasks' copies may become the servers'. A round's sum may be rounded even then:
 * rounding twice changes nothing, so a task gets the same bits from a rebuilt server. */
#pragma once

#include "lib/model/layout.h"

struct mn_pull_format {
    const struct mn_layout *layout;
    bool is_rebuildable;
};

/* 0 if it would round nothing in this chunk, which then travels as it is. */
size_t mn_pull_format_bytes(struct mn_pull_format format, uint32_t chunk);

void mn_pull_format_encode(struct mn_pull_format format, uint32_t chunk, const float *values,
                           void *encoded);
void mn_pull_format_decode(struct mn_pull_format format, uint32_t chunk, const void *encoded,
                           float *values);

/* Gives values that came exactly the bits that they would have had if encoded. */
void mn_pull_format_round(struct mn_pull_format format, uint32_t chunk, float *values);
