/* Locations as people write them: a local path, or a file:, http(s)://, s3://, (s)webhdfs:// or
 * hdfs:// URL. Nothing here does I/O. Every string returned is the caller's to free. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "lib/base/error.h"

/* Whether it names something that is not a local file, by a known scheme or not. */
bool mn_url_is_remote(const char *location);

/* Refuses an unknown scheme, or a URL that lacks a part. */
int mn_url_check(const char *location, struct mn_error *err);

/* The path that a local location stands for. */
char *mn_url_local_path(const char *location);

/* The location of `name`, a relative path of plain text, inside `folder`. It keeps the query. */
char *mn_url_join(const char *folder, const char *name);

/* The location of `name` in the folder that holds `file`. */
char *mn_url_beside(const char *file, const char *name);

/* The last part of the path as plain text, or else the bucket or host. */
char *mn_url_name(const char *location);

/* Whether `name` is a relative path that stays inside a folder: no part is empty, "." or "..". */
bool mn_is_inner_path(const char *name);
