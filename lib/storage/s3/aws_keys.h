/* Who we are to Amazon, found in the order of Amazon's own tools. No metadata address is ever
 * asked: that, and SSO, are left to the user's credential_process. */
#pragma once

#include <time.h>

#include "lib/storage/s3/aws_config.h"

/* With no id, requests are anonymous. */
struct mn_aws_keys {
    char *id, *secret, *token;
    bool can_be_renewed; /* a program or the token service gave them */
    time_t expiry;       /* or 0 */
};

/* Keys that can be renewed are kept for all threads, until shortly before they expire. Release them
 * after a failure too. */
int mn_aws_keys_find(const struct mn_aws_config *config, struct mn_aws_keys *keys,
                     struct mn_error *err);
void mn_aws_keys_release(struct mn_aws_keys *keys);

/* For keys that the store calls expired, whatever our clock says. */
void mn_aws_keys_forget(const struct mn_aws_keys *keys);
