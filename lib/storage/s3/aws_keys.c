#include "lib/storage/s3/aws_keys.h"

#include <fcntl.h>
#include <jansson.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"
#include "lib/storage/http.h"
#include "lib/storage/redact.h"
#include "lib/storage/settings.h"
#include "lib/storage/url.h"
#include "lib/storage/xml.h"

/* All but the ARN may be NULL. */
struct aws_role {
    const char *arn, *session_name, *external_id, *duration_s;
    const char *token_file;           /* proves who we are, or else */
    const struct mn_aws_keys *source; /* these do */
};

/* The two ways to get keys that expire. Each makes one try, and no error shows a secret. */

enum { LARGEST_TEXT_BYTES = 1 << 20, PROCESS_PATIENCE_S = 120, PROCESS_PAUSE_US = 5000 };

/* A time such as 2026-12-01T10:00:00.5+01:00, or NULL for none. */
static int read_expiry(const char *text, time_t *expiry, struct mn_error *err) {
    if (!text) return MN_OK;
    struct tm parts = {0}, zone = {0};
    const char *rest = strptime(text, "%Y-%m-%d", &parts);
    rest = rest && *rest ? strptime(rest + 1, "%H:%M:%S", &parts) : NULL;
    if (rest) rest += strspn(rest, ".0123456789");
    if (!rest || (*rest && !strptime(rest, "%z", &zone)))
        return mn_fail(err, MN_EIO, "its Expiration, \"%.100s\", is no time in ISO 8601", text);
    *expiry = timegm(&parts) - zone.tm_gmtoff;
    return MN_OK;
}

static char *read_output(int fd) {
    char *text = mn_alloc(LARGEST_TEXT_BYTES + 1, 1);
    if (pread(fd, text, LARGEST_TEXT_BYTES, 0) < 0) *text = '\0';
    return text;
}

/* The outputs are files and not pipes, since the program may leave a browser running on them. */
static int await_process(pid_t pid, int out, int said, struct mn_error *err) {
    int status = -1; /* stays so if a thread that reaps all children comes first */
    int64_t deadline_ms = mn_now_ms() + (int64_t)PROCESS_PATIENCE_S * 1000;
    for (; waitpid(pid, &status, WNOHANG) == 0; usleep(PROCESS_PAUSE_US)) {
        bool is_late = mn_now_ms() > deadline_ms;
        if (!is_late && lseek(out, 0, SEEK_CUR) + lseek(said, 0, SEEK_CUR) <= LARGEST_TEXT_BYTES)
            continue;
        kill(-pid, SIGKILL);
        waitpid(pid, NULL, 0);
        return is_late ? mn_fail(err, MN_EIO, "it did not end within %d s", PROCESS_PATIENCE_S)
                       : mn_fail(err, MN_EIO, "it printed more than %d bytes", LARGEST_TEXT_BYTES);
    }
    if (status == 0 || (status == -1 && lseek(out, 0, SEEK_CUR) > 0)) return MN_OK;
    char *text = read_output(said);
    for (size_t end = strlen(text); end && strchr(" \r\n", text[end - 1]);) text[--end] = '\0';
    char *last_line = mn_redact(strrchr(text, '\n') ? strrchr(text, '\n') + 1 : text);
    mn_error_set(err, MN_EIO, "it failed%s%.300s", *last_line ? ": " : "", last_line);
    free(last_line);
    free(text);
    return MN_EIO;
}

static int read_printed_keys(int out, struct mn_aws_keys *keys, struct mn_error *err) {
    char *text = read_output(out);
    json_t *printed = json_loads(text, 0, NULL);
    free(text);
    const char *token = json_string_value(json_object_get(printed, "SessionToken"));
    keys->id = mn_copy_text(json_string_value(json_object_get(printed, "AccessKeyId")));
    keys->secret = mn_copy_text(json_string_value(json_object_get(printed, "SecretAccessKey")));
    keys->token = mn_copy_text(token && *token ? token : NULL);
    int code =
        json_integer_value(json_object_get(printed, "Version")) == 1 && keys->id && keys->secret
            ? read_expiry(json_string_value(json_object_get(printed, "Expiration")), &keys->expiry,
                          err)
            : mn_fail(err, MN_EIO,
                      "it must print JSON with Version 1, AccessKeyId and SecretAccessKey");
    json_decref(printed);
    return code;
}

/* Runs a profile's credential_process. */
static int aws_run_process(const char *command, struct mn_aws_keys *keys, struct mn_error *err) {
    *keys = (struct mn_aws_keys){.can_be_renewed = true};
    int fds[] = {open("/dev/null", O_RDONLY | O_CLOEXEC), memfd_create("keys", MFD_CLOEXEC),
                 memfd_create("errors", MFD_CLOEXEC)};
    struct mn_process_spec spec = {.program = "/bin/sh",
                                   .arguments = (const char *[]){"sh", "-c", command, NULL},
                                   .folder = getenv(MN_LENT_CREDENTIALS) ? "/" : NULL,
                                   .orphan_signal = SIGKILL,
                                   .descriptors = fds,
                                   .descriptor_count = MN_COUNT(fds)};
    pid_t pid;
    int code = fds[0] >= 0 && fds[1] >= 0 && fds[2] >= 0 ? mn_process_start(&spec, &pid, err)
                                                         : mn_fail_errno(err, "cannot start it");
    if (code == MN_OK) code = await_process(pid, fds[1], fds[2], err);
    if (code == MN_OK) code = read_printed_keys(fds[1], keys, err);
    for (size_t i = 0; i < MN_COUNT(fds); i++)
        if (fds[i] >= 0) close(fds[i]);
    return code;
}

static void add_parameter(char **form, const char *name, const char *value) {
    if (!value) return;
    char *escaped = mn_url_escape(value, "");
    mn_replace_text(form, mn_format("%s&%s=%s", *form, name, escaped));
    free(escaped);
}

static char *make_form(const struct aws_role *role, const char *web_token) {
    char *form =
        mn_format("Action=AssumeRole%s&Version=2011-06-15", web_token ? "WithWebIdentity" : "");
    add_parameter(&form, "RoleArn", role->arn);
    add_parameter(&form, "RoleSessionName", role->session_name ? role->session_name : "monsoon");
    add_parameter(&form, "DurationSeconds", role->duration_s);
    add_parameter(&form, "ExternalId", web_token ? NULL : role->external_id);
    add_parameter(&form, "WebIdentityToken", web_token);
    return form;
}

static int judge(const struct mn_http_response *reply, const char *sent_token,
                 struct mn_error *err) {
    char *name = mn_xml_find(reply->body, "Code"), *message = mn_xml_find(reply->body, "Message");
    char *safe = mn_redact_value(message ? message : "", sent_token);
    char *detail = name ? mn_format("%.100s: %.300s", name, safe) : NULL;
    int code = mn_http_judge(reply, detail, err);
    if (code != MN_OK && name &&
        (strstr(name, "Throttl") || strcmp(name, "IDPCommunicationError") == 0))
        code = MN_ETIMEOUT;
    /* The service's 403 or 404 says nothing about the object that is wanted. */
    if (code != MN_OK) code = err->code = code == MN_ETIMEOUT ? code : MN_EIO;
    char *texts[] = {name, message, safe, detail};
    for (size_t i = 0; i < MN_COUNT(texts); i++) free(texts[i]);
    return code;
}

static int read_answered_keys(const char *answer, struct mn_aws_keys *keys, struct mn_error *err) {
    keys->id = mn_xml_find(answer, "AccessKeyId");
    keys->secret = mn_xml_find(answer, "SecretAccessKey");
    keys->token = mn_xml_find(answer, "SessionToken");
    char *expiry = mn_xml_find(answer, "Expiration");
    int code = keys->id && keys->secret && keys->token
                   ? read_expiry(expiry, &keys->expiry, err)
                   : mn_fail(err, MN_ETIMEOUT, "the token service's answer has no keys");
    free(expiry);
    return code;
}

static int ask(const struct mn_aws_config *config, const struct aws_role *role,
               const char *web_token, struct mn_aws_keys *keys, struct mn_error *err) {
    const char *endpoint, *region = mn_aws_config_region(config);
    MN_TRY(mn_aws_config_endpoint(config, "sts", &endpoint, err));
    const struct mn_aws_keys *source = role->source ? role->source : &(struct mn_aws_keys){0};
    char *url = endpoint ? mn_url_join(endpoint, "")
                         : mn_format("https://sts.%s.%s/", region, mn_aws_domain(region));
    char *form = make_form(role, web_token), *scope = mn_format("aws:amz:%s:sts", region);
    char *token_header =
        source->token ? mn_format("x-amz-security-token: %s", source->token) : NULL;
    struct mn_http_call request = {
        .method = "POST",
        .url = url,
        .headers = {"Content-Type: application/x-www-form-urlencoded", token_header},
        .form = form,
        .signing_scope = scope,
        .key_id = source->id,
        .secret_key = source->secret,
        .authority_file = mn_aws_config_prefer(config, "AWS_CA_BUNDLE", "ca_bundle"),
    };
    struct mn_http_response reply = {0};
    int code = mn_http_exchange(&request, &reply, err);
    if (code == MN_OK) code = judge(&reply, web_token ? web_token : source->token, err);
    if (code == MN_OK) code = read_answered_keys(reply.body, keys, err);
    mn_http_response_release(&reply);
    char *texts[] = {url, form, scope, token_header};
    for (size_t i = 0; i < MN_COUNT(texts); i++) free(texts[i]);
    return code;
}

/* Asks the token service. A failure that may pass is MN_ETIMEOUT. */
/* The token is read each time, since Kubernetes replaces it. */
static int aws_assume_role(const struct mn_aws_config *config, const struct aws_role *role,
                           struct mn_aws_keys *keys, struct mn_error *err) {
    *keys = (struct mn_aws_keys){.can_be_renewed = true};
    char *web_token = NULL;
    size_t bytes;
    int code = role->token_file
                   ? mn_file_read(role->token_file, LARGEST_TEXT_BYTES, &web_token, &bytes, err)
                   : MN_OK;
    if (web_token) web_token[strcspn(web_token, " \t\r\n")] = '\0';
    if (code == MN_OK) code = ask(config, role, web_token, keys, err);
    free(web_token);
    return code == MN_OK ? MN_OK : mn_error_prefix(err, "cannot assume the role %.200s", role->arn);
}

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
    if (command && aws_run_process(command, keys, err) != MN_OK)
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
    struct aws_role role = {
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
    if (code == MN_OK) code = aws_assume_role(config, &role, keys, err);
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
    struct aws_role role = {
        .arn = mn_aws_config_prefer(config, "AWS_ROLE_ARN", "role_arn"),
        .session_name = mn_aws_config_prefer(config, "AWS_ROLE_SESSION_NAME", "role_session_name"),
        .token_file = token_file,
    };
    if (!role.arn) return mn_fail(err, MN_EINVAL, "AWS_WEB_IDENTITY_TOKEN_FILE needs AWS_ROLE_ARN");
    return aws_assume_role(config, &role, keys, err);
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
