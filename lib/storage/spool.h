/* A temporary folder whose files are bound for a location of url.h, for code that writes paths. */
#pragma once

#include "lib/base/error.h"

struct mn_spool;

/* Sends nothing yet; mn_store_check_writable finds a wrong location early. */
int mn_spool_new(const char *location, struct mn_spool **spool, struct mn_error *err);
void mn_spool_free(struct mn_spool *spool); /* removes the folder */

const char *mn_spool_folder(const struct mn_spool *spool);

/* Uploads the files that are new or changed since the last call. If it cannot, it copies them to a
 * new folder in the working directory, which the error names. */
int mn_spool_send(struct mn_spool *spool, struct mn_error *err);

/* Where the file at `path` in the folder goes, without credentials. Free it. */
char *mn_spool_show(const struct mn_spool *spool, const char *path);
