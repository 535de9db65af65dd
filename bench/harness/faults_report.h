/* Shows what `bench faults` has measured; a figure that is missing is left out. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "lib/base/error.h"

/* `plot_path` may be NULL. */
int mn_faults_report(json_t *figures, bool as_json, const char *plot_path, struct mn_error *err);
