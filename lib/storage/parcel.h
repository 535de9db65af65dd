/* A temporary folder whose files are bound for a location of url.h, for code that writes paths. */
#pragma once

#include "lib/base/error.h"

struct mn_parcel;

/* Sends nothing yet; mn_store_check_writable finds a wrong location early. */
int mn_parcel_new(const char *location, struct mn_parcel **parcel, struct mn_error *err);
void mn_parcel_free(struct mn_parcel *parcel); /* removes the folder */

const char *mn_parcel_folder(const struct mn_parcel *parcel);

/* Uploads the files that are new or changed since the last call. If it cannot, it copies them to a
 * new folder in the working directory, which the error names. */
int mn_parcel_send(struct mn_parcel *parcel, struct mn_error *err);

/* Where the file at `path` in the folder goes, without credentials. Free it. */
char *mn_parcel_show(const struct mn_parcel *parcel, const char *path);
