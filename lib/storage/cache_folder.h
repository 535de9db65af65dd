/* The cache's place on the disk, and its bound.
 *
 *   v1/KEY-BYTES/NAME      a whole file; KEY is a hash of its location and version
 *   v1/KEY-BYTES/.partial  its beginning, which whoever comes next continues
 *   v1/.usage              the bytes taken, so that most additions need no count
 *   v1/.locks              an empty file, with one byte's range for each KEY
 *
 * An entry's range is locked shared while its file is in use, and exclusively to write or remove
 * it, so a process that dies holds nothing. Such locks hold between the clients of NFS, as those on
 * a folder do not. An entry's time is that of its last use. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/error.h"

/* Makes it if need be. Free `*path`. */
int mn_cache_folder_find(char **path, struct mn_error *err);

/* Names the folder in MONSOON_CACHE, so that it stays where it is when HOME is changed. */
void mn_cache_folder_fix(void);

/* Opens the file of locks. Closing `*fd` gives up all that was locked through it. */
int mn_cache_folder_open_locks(const char *path, int *fd, struct mn_error *err);

/* Takes the lock of the entry `name` or changes its kind, which is F_RDLCK, F_WRLCK or F_UNLCK.
 * Returns false at once if it cannot; errno is then EAGAIN if another holds it. */
bool mn_cache_folder_lock(int fd, const char *name, short kind);

/* Counts a new entry that the caller has locked, and evicts the least recently used of those that
 * nobody holds until all fit in MONSOON_CACHE_SIZE. */
int mn_cache_folder_admit(const char *path, uint64_t bytes, struct mn_error *err);
