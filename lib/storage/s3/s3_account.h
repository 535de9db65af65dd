/* Where a bucket is and who we are there: from Amazon's variables, and then from a profile. */
#pragma once

#include "lib/storage/s3/aws_keys.h"

struct mn_s3_account {
    struct mn_aws_config config;
    struct mn_aws_keys keys;
    char *bucket, *region;
    const char *endpoint, *authority_file; /* either may be NULL */
};

/* Release it after a failure too. */
int mn_s3_account_load(struct mn_s3_account *account, const char *location, struct mn_error *err);
void mn_s3_account_release(struct mn_s3_account *account);

/* Notes where the bucket has turned out to be, so that this costs the process one detour. */
void mn_s3_account_move(struct mn_s3_account *account, const char *region);

/* With no slash at its end. Free it. */
char *mn_s3_account_bucket_url(const struct mn_s3_account *account);
