/* The whole JobSpec of each open job that has credentials. LMDB leaves old values in its freed
 * pages, so these go to files, which can be removed.
 *
 * secrets/job-N: "MNSECRET", the version in 8 bytes, the message, and the XXH3-64 of all that. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

/* Set `state_folder`, and free `contents` at the end. */
struct mn_secrets {
    const char *state_folder;
    char *contents; /* of the file last read */
};

int mn_secrets_put(struct mn_secrets *secrets, uint64_t job, const uint8_t *spec, size_t bytes,
                   struct mn_error *err);

/* `*spec` lasts until the next call. */
int mn_secrets_get(struct mn_secrets *secrets, uint64_t job, const uint8_t **spec, size_t *bytes,
                   struct mn_error *err);
void mn_secrets_remove(const struct mn_secrets *secrets, uint64_t job);

/* Removes what a crash left behind. */
void mn_secrets_sweep(const struct mn_secrets *secrets,
                      bool (*is_open)(void *context, uint64_t job), void *context);
