#include "lib/storage/s3/aws_keys.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/s3/aws_sources.h"
#include "lib/storage/settings.h"

enum { MOST_CHAINED_ROLES = 8, RENEWAL_MARGIN_S = 300 };

#define WAY_OUT                                                                                    \
    "use a profile whose credential_process gives the keys, as `aws configure export-credentials " \
    "--format process --profile NAME` does"

void mn_aws_keys_release(struct mn_aws_keys *keys) {
    free(keys->id);
    free(keys->secret);
    free(keys->token);
    *keys = (struct mn_aws_keys){0};
}

static struct mn_aws_keys make_keys(const char *id, const char *secret, const char *token) {
    return (struct mn_aws_keys){
        .id = mn_copy_text(id), .secret = mn_copy_text(secret), .token = mn_copy_text(token)};
}

/* A key, its secret and its token come from one place. */
static bool find_in_environment(struct mn_aws_keys *keys) {
    const char *id = mn_setting("AWS_ACCESS_KEY_ID"), *secret = mn_setting("AWS_SECRET_ACCESS_KEY");
    if (id || secret) *keys = make_keys(id, secret, mn_setting("AWS_SESSION_TOKEN"));
    return id || secret;
}

static bool find_written(const struct mn_aws_config *config, const char *profile,
                         struct mn_aws_keys *keys) {
    const char *id = mn_aws_config_get(config, profile, "aws_access_key_id");
    const char *secret = mn_aws_config_get(config, profile, "aws_secret_access_key");
    if (id || secret)
        *keys = make_keys(id, secret, mn_aws_config_get(config, profile, "aws_session_token"));
    return id || secret;
}

static int check(const struct mn_aws_keys *keys, struct mn_error *err) {
    if (!keys->id != !keys->secret)
        return mn_fail(err, MN_EINVAL,
                       "the environment or the AWS profile must have both AWS_ACCESS_KEY_ID and "
                       "AWS_SECRET_ACCESS_KEY, or neither");
    /* They go into headers. */
    if ((keys->id && strpbrk(keys->id, " \t\r\n")) ||
        (keys->token && strpbrk(keys->token, " \t\r\n")))
        return mn_fail(err, MN_EINVAL, "the S3 key or token holds a blank or a newline");
    return MN_OK;
}

/* What a profile has besides a role. */
static int find_own(const struct mn_aws_config *config, const char *profile,
                    struct mn_aws_keys *keys, struct mn_error *err) {
    const char *command = mn_aws_config_get(config, profile, "credential_process");
    if (find_written(config, profile, keys)) return MN_OK;
    if (command && mn_aws_run_process(command, keys, err) != MN_OK)
        return mn_error_prefix(err, "the credential_process of the AWS profile \"%s\"", profile);
    if (!command && (mn_aws_config_get(config, profile, "sso_session") ||
                     mn_aws_config_get(config, profile, "sso_start_url")))
        return mn_fail(err, MN_EINVAL, "the AWS profile \"%s\" signs in by SSO; " WAY_OUT, profile);
    return MN_OK;
}

static int find_in_profile(const struct mn_aws_config *config, const char *profile, int depth,
                           struct mn_aws_keys *keys, struct mn_error *err);

/* The keys with which a profile asks for its role. */
static int find_source(const struct mn_aws_config *config, const char *profile, int depth,
                       struct mn_aws_keys *keys, struct mn_error *err) {
    const char *source = mn_aws_config_get(config, profile, "source_profile");
    const char *kind = mn_aws_config_get(config, profile, "credential_source");
    if (mn_aws_config_get(config, profile, "mfa_serial"))
        return mn_fail(err, MN_EINVAL, "the AWS profile \"%s\" needs an MFA code; " WAY_OUT,
                       profile);
    if (!source && kind && strcmp(kind, "Environment") != 0)
        return mn_fail(
            err, MN_EINVAL,
            "the AWS profile \"%s\" needs a metadata address, which monsoon never asks; " WAY_OUT,
            profile);
    if (depth == MOST_CHAINED_ROLES)
        return mn_fail(err, MN_EINVAL,
                       "the AWS profiles' source_profile settings go round in a circle, or through "
                       "more than %d roles",
                       MOST_CHAINED_ROLES);
    if (source && strcmp(source, profile) != 0) {
        if (!find_written(config, source, keys))
            MN_TRY(find_in_profile(config, source, depth + 1, keys, err));
    } else if (source || !kind) {
        MN_TRY(find_own(config, profile, keys, err));
    } else {
        find_in_environment(keys);
    }
    MN_TRY(check(keys, err));
    if (keys->id) return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "the AWS profile \"%s\" has a role_arn, but no source_profile or "
                   "credential_source that gives keys",
                   profile);
}

static int find_in_profile(const struct mn_aws_config *config, const char *profile, int depth,
                           struct mn_aws_keys *keys, struct mn_error *err) {
    struct mn_aws_role role = {
        .arn = mn_aws_config_get(config, profile, "role_arn"),
        .session_name = mn_aws_config_get(config, profile, "role_session_name"),
        .external_id = mn_aws_config_get(config, profile, "external_id"),
        .duration_s = mn_aws_config_get(config, profile, "duration_seconds"),
        .token_file = mn_aws_config_get(config, profile, "web_identity_token_file"),
    };
    if (!role.arn) return find_own(config, profile, keys, err);
    struct mn_aws_keys source = {0};
    int code = role.token_file ? MN_OK : find_source(config, profile, depth, &source, err);
    role.source = &source;
    if (code == MN_OK) code = mn_aws_assume_role(config, &role, keys, err);
    mn_aws_keys_release(&source);
    return code;
}

static int find_anew(const struct mn_aws_config *config, struct mn_aws_keys *keys,
                     struct mn_error *err) {
    if (find_in_environment(keys)) return MN_OK;
    const char *token_file = mn_setting("AWS_WEB_IDENTITY_TOKEN_FILE");
    if (!token_file || mn_aws_config_get(config, config->profile, "source_profile") ||
        mn_aws_config_get(config, config->profile, "credential_source"))
        return find_in_profile(config, config->profile, 0, keys, err);
    struct mn_aws_role role = {
        .arn = mn_aws_config_prefer(config, "AWS_ROLE_ARN", "role_arn"),
        .session_name = mn_aws_config_prefer(config, "AWS_ROLE_SESSION_NAME", "role_session_name"),
        .token_file = token_file,
    };
    if (!role.arn) return mn_fail(err, MN_EINVAL, "AWS_WEB_IDENTITY_TOKEN_FILE needs AWS_ROLE_ARN");
    return mn_aws_assume_role(config, &role, keys, err);
}

/* The lock is held through a renewal, so that the threads of a transfer share one. */
static struct mn_aws_keys kept;
static time_t renewal_time;
static pthread_mutex_t kept_lock = PTHREAD_MUTEX_INITIALIZER;

/* A renewal that fails while the old keys last is tried again when half of their rest is gone. */
static int renew(const struct mn_aws_config *config, struct mn_error *err) {
    struct mn_aws_keys keys = {0};
    int code = find_anew(config, &keys, err);
    if (code == MN_OK) code = check(&keys, err);
    time_t now = time(NULL);
    if (code == MN_OK) {
        mn_aws_keys_release(&kept);
        kept = keys;
        renewal_time = kept.expiry - MN_MIN((kept.expiry - now) / 2, RENEWAL_MARGIN_S);
        return MN_OK;
    }
    mn_aws_keys_release(&keys);
    if (!kept.can_be_renewed || kept.expiry <= now) return code;
    renewal_time = now + (kept.expiry - now) / 2;
    return MN_OK;
}

int mn_aws_keys_find(const struct mn_aws_config *config, struct mn_aws_keys *keys,
                     struct mn_error *err) {
    pthread_mutex_lock(&kept_lock);
    bool is_fresh = kept.can_be_renewed && (!kept.expiry || time(NULL) < renewal_time);
    int code = is_fresh ? MN_OK : renew(config, err);
    *keys = make_keys(kept.id, kept.secret, kept.token);
    keys->can_be_renewed = kept.can_be_renewed;
    keys->expiry = kept.expiry;
    pthread_mutex_unlock(&kept_lock);
    return code;
}

void mn_aws_keys_forget(const struct mn_aws_keys *keys) {
    pthread_mutex_lock(&kept_lock);
    if (kept.id && keys->id && strcmp(kept.id, keys->id) == 0) mn_aws_keys_release(&kept);
    pthread_mutex_unlock(&kept_lock);
}
