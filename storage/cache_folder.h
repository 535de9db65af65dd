/* The cache's place on the disk, and its bound.
 *
 *   v1/KEY-BYTES/NAME      a whole file; KEY is a hash of its location and version
 *   v1/KEY-BYTES/.partial  its beginning, which whoever comes next continues
 *   v1/.usage              the bytes taken, so that most additions need no count
 *
 * An entry's folder is its lock, shared while the file is in use and exclusive to write or remove
 * it, so a process that dies holds nothing. The folder's time is that of the last use. */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Makes it if need be. Free `*path`. */
int mn_cache_folder_find(char **path, struct mn_error *err);

/* Names the folder in MONSOON_CACHE, so that it stays where it is when HOME is changed. */
void mn_cache_folder_fix(void);

/* Counts a new entry that the caller has locked, and evicts the least recently used of those that
 * nobody holds until all fit in MONSOON_CACHE_SIZE. */
int mn_cache_folder_admit(const char *path, uint64_t bytes, struct mn_error *err);
