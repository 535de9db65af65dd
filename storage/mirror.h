/* Keeps a copy of a local folder at a location of url.h, sending only what has changed. */
#pragma once

#include "base/error.h"

struct mn_mirror;

struct mn_mirror *mn_mirror_new(const char *folder, const char *location);
void mn_mirror_free(struct mn_mirror *mirror);

/* Uploads the files that are new or changed since the last call, and removes none. A folder that
 * does not exist is empty. The unfinished files of mn_output are left out. */
int mn_mirror_update(struct mn_mirror *mirror, struct mn_error *err);
