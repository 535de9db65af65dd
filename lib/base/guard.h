/* LMDB and HDF5 trust their files: a damaged or shrinking one makes them fault or assert. A guard
 * turns that into an error. Faults outside a guard keep their usual effect. */
#pragma once

#include "lib/base/error.h"

typedef int mn_guarded(void *context, struct mn_error *err);

/* Call before opening a file that will be read under a guard. */
void mn_guard_install(void);

/* Returns what `work` does, or MN_EIO with an error about `path` if it faulted. `work` is then
 * abandoned where it stood, so it should keep what it owns in `context`. Guards nest. */
int mn_guard_run(mn_guarded *work, void *context, const char *path, struct mn_error *err);

/* Abandons the innermost guarded work of this thread; returns if there is none. */
void mn_guard_trip(void);
