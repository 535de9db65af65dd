/* A temporary folder whose files are bound for a location of url.h, for code that writes paths. */
#pragma once

#include "base/error.h"

struct mn_outbox;

/* Sends nothing yet; mn_store_check_writable finds a wrong location early. */
int mn_outbox_new(const char *location, struct mn_outbox **outbox, struct mn_error *err);
void mn_outbox_free(struct mn_outbox *outbox); /* removes the folder */

const char *mn_outbox_folder(const struct mn_outbox *outbox);

/* Uploads the files that are new or changed since the last call. If it cannot, it copies them to a
 * new folder in the working directory, which the error names. */
int mn_outbox_send(struct mn_outbox *outbox, struct mn_error *err);

/* Where the file at `path` in the folder goes, without credentials. Free it. */
char *mn_outbox_show(const struct mn_outbox *outbox, const char *path);
