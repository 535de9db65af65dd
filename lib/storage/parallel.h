/* Several transfers at once, since a small file's time is all in its round trips. */
#pragma once

#include <stddef.h>

#include "lib/base/error.h"

typedef int mn_parallel_work(void *context, size_t index, struct mn_error *err);

/* Calls `work` for each index below `count`, on a few threads. The first failure is returned, and
 * no more is begun after it. */
int mn_parallel_each(size_t count, mn_parallel_work *work, void *context, struct mn_error *err);
