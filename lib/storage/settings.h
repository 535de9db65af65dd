/* Settings from the environment. One that is empty counts as absent. */
#pragma once

#include <stdint.h>

#include "lib/base/error.h"

/* A worker sets this variable, to any value, where the credentials are its own and the locations
 * and working directory are a job's. */
#define MN_LENT_CREDENTIALS "MONSOON_LENT_CREDENTIALS"

const char *mn_setting(const char *name); /* or NULL */

/* Both leave `*value` as it is if the variable is absent. */
int mn_setting_integer(const char *name, int64_t least, int64_t most, int64_t *value,
                       struct mn_error *err);
int mn_setting_size(const char *name, uint64_t *value, struct mn_error *err);
