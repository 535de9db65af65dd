/* Batch results in a pipe or a file: each is its length, in 8 bytes, and its message. */
#pragma once

#include <stdio.h>

#include "lib/base/error.h"
#include "proto/inference.pb-c.h"

int mn_relay_write(FILE *stream, const Mn__BatchResult *result, struct mn_error *err);

/* Fails with MN_EIO if the stream ends first, and with the writer's own failure if it sent one.
 * Free the result with mn_message_free. */
int mn_relay_read(FILE *stream, uint64_t batch, Mn__BatchResult **out, struct mn_error *err);
