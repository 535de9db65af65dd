#include "lib/storage/s3/aws_sources.h"

#include <fcntl.h>
#include <jansson.h>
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

int mn_aws_run_process(const char *command, struct mn_aws_keys *keys, struct mn_error *err) {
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
    char *before = *form, *escaped = mn_url_escape(value, "");
    *form = mn_format("%s&%s=%s", before, name, escaped);
    free(escaped);
    free(before);
}

static char *make_form(const struct mn_aws_role *role, const char *web_token) {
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

static int ask(const struct mn_aws_config *config, const struct mn_aws_role *role,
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

/* The token is read each time, since Kubernetes replaces it. */
int mn_aws_assume_role(const struct mn_aws_config *config, const struct mn_aws_role *role,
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
