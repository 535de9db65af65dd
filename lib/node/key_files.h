/* A list of the cluster files that this user's commands have written, so that a worker on the same
 * host can hide them from tasks. It lies in ~/.config/monsoon, which is hidden too. */
#pragma once

/* Adds a file, and drops those that are gone. A failure is only logged. */
void mn_key_files_note(const char *path);

/* Visits the absolute path of each that has been noted under `home`. With no `visit`, it
 * drops those whose files are gone. */
void mn_key_files_visit(const char *home, void (*visit)(void *context, const char *path),
                        void *context);
