/* One line to standard error, in a single write, so that processes sharing it do not interleave. */
#pragma once

#include "lib/base/error.h"

/* With a name, lines start with the time and that name, as a daemon's should. Borrowed for good. */
void mn_log_set_name(const char *name);

void mn_log(const char *format, ...) MN_PRINTF(1, 2);
