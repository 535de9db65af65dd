#include "lib/storage/s3/aws_config.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/settings.h"
#include "lib/storage/url.h"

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

/* "NAME" for a profile, and "services NAME" for a section of that kind. */
static char *name_section(char *heading) {
    heading[strcspn(heading, "]")] = '\0';
    char *kind = trim(heading + 1);
    size_t bytes = strcspn(kind, BLANKS);
    if (kind[bytes] && bytes == 7 && strncmp(kind, "profile", bytes) == 0)
        return mn_copy_text(unquote(trim(kind + bytes)));
    if (kind[bytes] && bytes == 8 && strncmp(kind, "services", bytes) == 0)
        return mn_format("services %s", unquote(trim(kind + bytes)));
    return mn_copy_text(kind);
}

/* Takes `name`. */
static void add(struct mn_aws_config *config, const char *section, char *name, const char *value) {
    MN_APPEND(config->settings, config->count,
              (struct mn_aws_setting){mn_copy_text(section), name, mn_copy_text(value)});
}

static void read_text(struct mn_aws_config *config, char *text) {
    char *section = NULL, *rest;
    const char *parent = NULL; /* a name with no value, which lines indented further belong to */
    size_t parent_indent = 0;
    for (char *line = strtok_r(text, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest)) {
        size_t indent = strspn(line, BLANKS);
        line = trim(line);
        if (strchr("#;", *line)) continue;
        if (*line == '[' || indent <= parent_indent) parent = NULL;
        char *divider = strpbrk(line, "=:");
        if (*line == '[') {
            mn_replace_text(&section, name_section(line));
            add(config, section, mn_copy_text(""), "");
        } else if (section && divider) {
            *divider = '\0';
            char *name = trim(line), *value = trim(divider + 1);
            if (strcasecmp(name, "credential_process") != 0) value = unquote(value);
            add(config, section, parent ? mn_format("%s.%s", parent, name) : mn_copy_text(name),
                value);
            if (!parent && !*value) parent = name, parent_indent = indent;
        }
    }
    free(section);
}

static int read_file(struct mn_aws_config *config, const char *variable, const char *usual_name,
                     struct mn_error *err) {
    const char *named = mn_setting(variable), *home = mn_setting("HOME");
    if (!named && !home) return MN_OK;
    struct mn_path path = !named ? mn_path("%s/.aws/%s", home, usual_name)
                          : home && strncmp(named, "~/", 2) == 0 ? mn_path("%s%s", home, named + 1)
                                                                 : mn_path("%s", named);
    if (access(path.text, F_OK) != 0) return MN_OK;
    char *text;
    size_t bytes;
    MN_TRY(mn_file_read(path.text, LARGEST_FILE_BYTES, &text, &bytes, err));
    bool is_text = strlen(text) == bytes;
    read_text(config, text + (strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0));
    free(text);
    return is_text ? MN_OK : mn_fail(err, MN_EINVAL, "%s is not UTF-8 text", path.text);
}

int mn_aws_config_load(struct mn_aws_config *config, struct mn_error *err) {
    const char *variable = mn_setting("AWS_PROFILE") ? "AWS_PROFILE" : "AWS_DEFAULT_PROFILE";
    const char *named = mn_setting(variable);
    *config = (struct mn_aws_config){.profile = named ? named : "default"};
    MN_TRY(read_file(config, "AWS_SHARED_CREDENTIALS_FILE", "credentials", err));
    MN_TRY(read_file(config, "AWS_CONFIG_FILE", "config", err));
    if (named && !mn_aws_config_has(config, named))
        return mn_fail(err, MN_EINVAL, "no file has the profile \"%s\" of %s", named, variable);
    const char *region = mn_aws_config_region(config);
    if (!region[strspn(region, MN_ALPHANUMERIC "-_.")]) return MN_OK;
    return mn_fail(err, MN_EINVAL, "\"%.100s\" cannot be the name of an S3 region", region);
}

void mn_aws_config_release(struct mn_aws_config *config) {
    for (size_t i = 0; i < config->count; i++) {
        free(config->settings[i].section);
        free(config->settings[i].name);
        free(config->settings[i].value);
    }
    free(config->settings);
    *config = (struct mn_aws_config){0};
}

bool mn_aws_config_has(const struct mn_aws_config *config, const char *profile) {
    for (size_t i = 0; i < config->count; i++)
        if (strcmp(config->settings[i].section, profile) == 0) return true;
    return false;
}

const char *mn_aws_config_get(const struct mn_aws_config *config, const char *profile,
                              const char *name) {
    for (size_t i = 0; i < config->count; i++) {
        const struct mn_aws_setting *setting = &config->settings[i];
        if (*setting->value && strcmp(setting->section, profile) == 0 &&
            strcasecmp(setting->name, name) == 0)
            return setting->value;
    }
    return NULL;
}

const char *mn_aws_config_prefer(const struct mn_aws_config *config, const char *variable,
                                 const char *name) {
    const char *value = mn_setting(variable);
    return value ? value : mn_aws_config_get(config, config->profile, name);
}

const char *mn_aws_config_region(const struct mn_aws_config *config) {
    const char *region = mn_setting("AWS_REGION");
    if (!region) region = mn_aws_config_prefer(config, "AWS_DEFAULT_REGION", "region");
    return region ? region : "us-east-1";
}

/* A section that is missing is an error, or the request would go to Amazon instead. */
static int find_in_files(const struct mn_aws_config *config, const char *service,
                         const char **endpoint, struct mn_error *err) {
    const char *services = mn_aws_config_get(config, config->profile, "services");
    char *section = mn_format("services %s", services ? services : "");
    char *name = mn_format("%s.endpoint_url", service);
    int code = !services || mn_aws_config_has(config, section)
                   ? MN_OK
                   : mn_fail(err, MN_EINVAL, "the AWS profile \"%s\" names [%s], which no file has",
                             config->profile, section);
    *endpoint = mn_aws_config_get(config, section, name);
    if (!*endpoint) *endpoint = mn_aws_config_get(config, config->profile, name);
    if (!*endpoint) *endpoint = mn_aws_config_get(config, config->profile, "endpoint_url");
    free(name);
    free(section);
    return code;
}

int mn_aws_config_endpoint(const struct mn_aws_config *config, const char *service,
                           const char **endpoint, struct mn_error *err) {
    const char *origin =
        strcmp(service, "s3") == 0 ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL_STS";
    if (!mn_setting(origin)) origin = "AWS_ENDPOINT_URL";
    if (!(*endpoint = mn_setting(origin))) {
        origin = "an AWS profile's endpoint_url";
        MN_TRY(find_in_files(config, service, endpoint, err));
    }
    enum mn_scheme scheme = *endpoint ? mn_url_split(*endpoint).scheme : MN_SCHEME_HTTPS;
    if (scheme == MN_SCHEME_HTTP || scheme == MN_SCHEME_HTTPS) return MN_OK;
    return mn_fail(err, MN_EINVAL, "%s must start with http:// or https://", origin);
}

const char *mn_aws_domain(const char *region) {
    return strncmp(region, "cn-", 3) == 0 ? "amazonaws.com.cn" : "amazonaws.com";
}
