#include "storage/s3_account.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/text.h"
#include "storage/settings.h"
#include "storage/url_parts.h"

enum { LARGEST_FILE_BYTES = 1 << 20 };

#define BLANKS " \t"

static char *trim(char *text) {
    text += strspn(text, BLANKS);
    for (size_t end = strlen(text); end && strchr(BLANKS, text[end - 1]);) text[--end] = '\0';
    return text;
}

static char *unquote(char *text) {
    size_t length = strlen(text);
    if (length < 2 || !strchr("\"'", *text) || text[length - 1] != *text) return text;
    text[length - 1] = '\0';
    return text + 1;
}

static void take_field(struct mn_s3_account *account, char *line) {
    const struct {
        const char *name;
        char **value;
    } fields[] = {{"aws_access_key_id", &account->key_id},
                  {"aws_secret_access_key", &account->secret_key},
                  {"aws_session_token", &account->session_token},
                  {"region", &account->region},
                  {"endpoint_url", &account->endpoint},
                  {"ca_bundle", &account->authority_file}};
    char *divider = strpbrk(line, "=:");
    if (!divider) return;
    *divider = '\0';
    const char *name = trim(line), *value = unquote(trim(divider + 1));
    for (size_t i = 0; i < MN_COUNT(fields); i++)
        if (strcasecmp(name, fields[i].name) == 0 && *value && !*fields[i].value)
            *fields[i].value = mn_copy_text(value);
}

static bool opens_profile(char *heading, const char *profile) {
    heading[strcspn(heading, "]")] = '\0';
    const char *name = trim(heading + 1);
    if (strncmp(name, "profile", 7) == 0 && strspn(name + 7, BLANKS))
        name += 7 + strspn(name + 7, BLANKS);
    return strcmp(name, profile) == 0;
}

/* Fills what is still unknown, and sets `*is_found` if the file has the profile. */
static int read_profile(const char *variable, const char *usual_name, const char *profile,
                        struct mn_s3_account *account, bool *is_found, struct mn_error *err) {
    const char *named = mn_setting(variable), *home = mn_setting("HOME");
    if (!named && !home) return MN_OK;
    char *path = named ? mn_copy_text(named) : mn_format("%s/.aws/%s", home, usual_name);
    char *text = NULL, *rest;
    size_t bytes;
    int code = access(path, F_OK) == 0 ? mn_file_read(path, LARGEST_FILE_BYTES, &text, &bytes, err)
                                       : MN_OK;
    if (text && strlen(text) != bytes) code = mn_fail(err, MN_EINVAL, "%s is not UTF-8 text", path);
    free(path);
    if (!text) return code;
    bool is_inside = false;
    char *start = text + (strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0);
    for (char *line = strtok_r(start, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest)) {
        line = trim(line);
        if (*line == '[')
            *is_found |= is_inside = opens_profile(line, profile);
        else if (is_inside)
            take_field(account, line);
    }
    free(text);
    return code;
}

static void replace(char **field, const char *value) {
    free(*field);
    *field = mn_copy_text(value);
}

static void prefer(char **field, const char *variable) {
    if (mn_setting(variable)) replace(field, mn_setting(variable));
}

static int check_account(const struct mn_s3_account *account, struct mn_error *err) {
    if (!account->key_id != !account->secret_key)
        return mn_fail(err, MN_EINVAL,
                       "the environment or the AWS profile must have both AWS_ACCESS_KEY_ID and "
                       "AWS_SECRET_ACCESS_KEY, or neither");
    const char *in_headers[] = {account->key_id, account->session_token, account->region};
    for (size_t i = 0; i < MN_COUNT(in_headers); i++)
        if (in_headers[i] && strpbrk(in_headers[i], " \t\r\n"))
            return mn_fail(err, MN_EINVAL,
                           "the S3 key, token or region holds a blank or a newline");
    enum mn_scheme scheme =
        account->endpoint ? mn_url_split(account->endpoint).scheme : MN_SCHEME_HTTPS;
    if (scheme == MN_SCHEME_HTTP || scheme == MN_SCHEME_HTTPS) return MN_OK;
    return mn_fail(err, MN_EINVAL, "AWS_ENDPOINT_URL must start with http:// or https://");
}

int mn_s3_account_load(struct mn_s3_account *account, struct mn_error *err) {
    *account = (struct mn_s3_account){0};
    const char *named = mn_setting("AWS_PROFILE"), *profile = named ? named : "default";
    bool is_found = false;
    MN_TRY(read_profile("AWS_SHARED_CREDENTIALS_FILE", "credentials", profile, account, &is_found,
                        err));
    MN_TRY(read_profile("AWS_CONFIG_FILE", "config", profile, account, &is_found, err));
    if (named && !is_found)
        return mn_fail(err, MN_EINVAL, "no file has the profile \"%s\" of AWS_PROFILE", named);
    /* A key, its secret and its token come from one place. */
    if (mn_setting("AWS_ACCESS_KEY_ID") || mn_setting("AWS_SECRET_ACCESS_KEY")) {
        replace(&account->key_id, mn_setting("AWS_ACCESS_KEY_ID"));
        replace(&account->secret_key, mn_setting("AWS_SECRET_ACCESS_KEY"));
        replace(&account->session_token, mn_setting("AWS_SESSION_TOKEN"));
    }
    prefer(&account->region, "AWS_DEFAULT_REGION");
    prefer(&account->region, "AWS_REGION");
    prefer(&account->endpoint, "AWS_ENDPOINT_URL");
    prefer(&account->endpoint, "AWS_ENDPOINT_URL_S3");
    prefer(&account->authority_file, "AWS_CA_BUNDLE");
    if (!account->region) account->region = mn_copy_text("us-east-1");
    return check_account(account, err);
}

void mn_s3_account_release(struct mn_s3_account *account) {
    free(account->key_id);
    free(account->secret_key);
    free(account->session_token);
    free(account->region);
    free(account->endpoint);
    free(account->authority_file);
    *account = (struct mn_s3_account){0};
}
