/* The two ways to get keys that expire. Each makes one try, and no error shows a secret. */
#pragma once

#include "lib/storage/s3/aws_keys.h"

/* Runs a profile's credential_process. */
int mn_aws_run_process(const char *command, struct mn_aws_keys *keys, struct mn_error *err);

/* All but the ARN may be NULL. */
struct mn_aws_role {
    const char *arn, *session_name, *external_id, *duration_s;
    const char *token_file;           /* proves who we are, or else */
    const struct mn_aws_keys *source; /* these do */
};

/* Asks the token service. A failure that may pass is MN_ETIMEOUT. */
int mn_aws_assume_role(const struct mn_aws_config *config, const struct mn_aws_role *role,
                       struct mn_aws_keys *keys, struct mn_error *err);
