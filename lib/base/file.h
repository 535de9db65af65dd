/* Files and folders. A file is written under a temporary name, synced and renamed, so a reader
 * sees the old contents or the new, and a failure loses nothing. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/types.h>

#include "lib/base/error.h"

/* A path that needs no freeing. Keep the struct in a variable, or use mn_path(...).text inside one
 * expression. One that does not fit is still too long for the system, which refuses it. */
struct mn_path {
    char text[PATH_MAX + NAME_MAX];
};
struct mn_path mn_path(const char *format, ...) MN_PRINTF(1, 2);

/* Reads a whole file or pipe. `*data` ends with a NUL that `*bytes` does not count; free it. */
int mn_file_read(const char *path, size_t limit_bytes, char **data, size_t *bytes,
                 struct mn_error *err);

int mn_file_write(const char *path, const void *data, size_t bytes, mode_t mode,
                  struct mn_error *err);

/* A file being written. Write to `stream` without checking; commit reports any failure. */
struct mn_output {
    FILE *stream;
    char *path;
    char *temporary_path;
    bool is_scratch; /* set it if the file need not outlast the machine */
};
int mn_output_open(struct mn_output *output, const char *path, mode_t mode, struct mn_error *err);
int mn_output_commit(struct mn_output *output, struct mn_error *err); /* closes, even on failure */
void mn_output_discard(struct mn_output *output); /* accepts a zeroed or committed output */

/* Makes a rename durable. Some file systems cannot sync a folder, which is no reason to fail. */
void mn_sync_folder_of(const char *path);

/* Has a network file system forget what it knows of the names beside `path`. */
void mn_refresh_folder_of(const char *path);

/* Creates the folder and its parents, and checks that a file can be made in it. */
int mn_make_writable_folder(const char *path, struct mn_error *err);

/* Creates a private folder under $TMPDIR. Free `*path`. */
int mn_make_temporary_folder(const char *stem, char **path, struct mn_error *err);

/* Makes the folder, and keeps other processes from it until `*fd` is closed. */
int mn_lock_folder(const char *path, int *fd, struct mn_error *err);

/* Whether a process has such a lock now. */
bool mn_folder_is_locked(const char *path);

/* Removes a folder and all in it, following no link. Returns whether it is gone. */
bool mn_remove_tree(const char *path);

/* The part after the last slash, inside `path`. */
const char *mn_path_name(const char *path);

/* The part before it, or ".". Free it. */
char *mn_path_folder(const char *path);

/* `path` as seen from `folder`, which is absolute, with no "." or ".." left. Free it. */
char *mn_path_absolute(const char *path, const char *folder);

/* Makes the folders that lead to a file. */
int mn_make_folder_of(const char *path, struct mn_error *err);

/* Where a path written inside the file `named_in` points: at the working directory if it exists
 * there, else beside that file if it exists there, else unchanged. Free it. */
char *mn_path_resolve(const char *path, const char *named_in);

/* For a process that stands in for one in the folder `origin` of another machine, and has copies
 * of some of its files under `copies`. mn_path_resolve then looks among those first, then in the
 * working directory, and then where the other process would. Both are borrowed for good. */
void mn_path_stand_in(const char *origin, const char *copies);

/* Fails if a file could not be written there, so that no result is lost to a typo. A NULL path
 * passes. */
int mn_check_output_path(const char *path, struct mn_error *err);
