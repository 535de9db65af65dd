#include "lib/storage/s3/s3_account.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/url.h"

/* The buckets that are not in the configured region. */
static struct home { char *bucket, *region; } * homes;
static size_t home_count;
static pthread_mutex_t homes_lock = PTHREAD_MUTEX_INITIALIZER;

static struct home *find_home(const char *bucket) {
    for (size_t i = 0; i < home_count; i++)
        if (strcmp(homes[i].bucket, bucket) == 0) return &homes[i];
    return NULL;
}

void mn_s3_account_move(struct mn_s3_account *account, const char *region) {
    mn_replace_text(&account->region, mn_copy_text(region));
    pthread_mutex_lock(&homes_lock);
    struct home *home = find_home(account->bucket);
    if (home)
        mn_replace_text(&home->region, mn_copy_text(region));
    else
        MN_APPEND(homes, home_count,
                  (struct home){mn_copy_text(account->bucket), mn_copy_text(region)});
    pthread_mutex_unlock(&homes_lock);
}

int mn_s3_account_load(struct mn_s3_account *account, const char *location, struct mn_error *err) {
    struct mn_url url = mn_url_split(location);
    *account = (struct mn_s3_account){.bucket = mn_url_authority(&url)};
    struct mn_aws_config *config = &account->config;
    MN_TRY(mn_aws_config_load(config, err));
    MN_TRY(mn_aws_config_endpoint(config, "s3", &account->endpoint, err));
    account->authority_file = mn_aws_config_prefer(config, "AWS_CA_BUNDLE", "ca_bundle");
    pthread_mutex_lock(&homes_lock);
    const struct home *home = find_home(account->bucket);
    account->region = mn_copy_text(home ? home->region : mn_aws_config_region(config));
    pthread_mutex_unlock(&homes_lock);
    return mn_aws_keys_find(config, &account->keys, err);
}

void mn_s3_account_release(struct mn_s3_account *account) {
    mn_aws_config_release(&account->config);
    mn_aws_keys_release(&account->keys);
    free(account->bucket);
    free(account->region);
    *account = (struct mn_s3_account){0};
}

/* Amazon's certificates cover no bucket with a dot in its name, and no host has a capital. */
static bool is_in_host_name(const struct mn_s3_account *account) {
    const char *style =
        mn_aws_config_prefer(&account->config, "MONSOON_S3_ADDRESSING", "s3.addressing_style");
    if (style && strcmp(style, "virtual") == 0) return true;
    if (account->endpoint || (style && strcmp(style, "path") == 0)) return false;
    return !account->bucket[strspn(account->bucket, "abcdefghijklmnopqrstuvwxyz0123456789-")];
}

char *mn_s3_account_bucket_url(const struct mn_s3_account *account) {
    char *service = account->endpoint ? mn_copy_text(account->endpoint)
                                      : mn_format("https://s3.%s.%s", account->region,
                                                  mn_aws_domain(account->region));
    for (size_t end = strlen(service); service[end - 1] == '/';) service[--end] = '\0';
    const char *host = mn_url_split(service).authority;
    char *url = is_in_host_name(account)
                    ? mn_format("%.*s%s.%s", (int)(host - service), service, account->bucket, host)
                    : mn_format("%s/%s", service, account->bucket);
    free(service);
    return url;
}
