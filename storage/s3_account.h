/* Where S3 is and who we are there: from Amazon's variables, and then from a profile in its two
 * files. No metadata service is asked and no helper program is run. */
#pragma once

#include "base/error.h"

/* Any but the region may be NULL. With no key, requests are anonymous. */
struct mn_s3_account {
    char *key_id, *secret_key, *session_token;
    char *region, *endpoint, *authority_file;
};

/* Release it after a failure too. */
int mn_s3_account_load(struct mn_s3_account *account, struct mn_error *err);
void mn_s3_account_release(struct mn_s3_account *account);
