#include "worker/runner/isolation/secrets.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "lib/storage/redact.h"

static bool matches(const char *variable, const char *names) {
    char *name = mn_format("%.*s", (int)strcspn(variable, "="), variable);
    char *pattern = mn_format("@(%s)", names);
    bool is_match = fnmatch(pattern, name, FNM_EXTMATCH) == 0;
    free(pattern);
    free(name);
    return is_match;
}

static bool is_redacted(const char *text) {
    char *shown = mn_redact(text);
    bool differs = strcmp(text, shown) != 0;
    free(shown);
    return differs;
}

bool mn_variable_is_secret(const char *variable) {
    if (matches(variable, "AWS_*REGION|AWS_CA_BUNDLE")) return false;
    /* PWD may be a working directory, which must not be hidden as a secret's file would be. */
    if (matches(variable, "*_PWD") && strncmp(variable + strcspn(variable, "="), "=/", 2) != 0)
        return true;
    if (matches(variable, "*PASS?(FILE)") && !matches(variable, "*@(BY|COM)PASS")) return true;
    return is_redacted(variable) ||
           matches(variable, "AWS_!(ENDPOINT_URL*)|AZURE_*|ARM_*_KEY|CLOUDSDK_CONFIG|KUBECONFIG|"
                             "KRB5CCNAME|KRB5*KTNAME|NETRC|SSH_AUTH_SOCK|DBUS_SESSION_BUS_ADDRESS|"
                             "CREDENTIALS_DIRECTORY|*SECRET*|*PASSWORD*|*PASSWD*|*CREDENTIAL*|"
                             "?(*_)TOKEN_*|*_KEY_@(ID|FILE|PATH)|*KEYFILE|*_JWT|*_DSN|*_COOKIE|"
                             "*CONNECTION_STRING");
}

bool mn_variable_is_harmless(const char *variable) {
    char *probe = mn_format("%.*s=value", (int)strcspn(variable, "="), variable);
    bool has_secret_name = is_redacted(probe); /* its value must be known, to be hidden in logs */
    free(probe);
    return has_secret_name ||
           matches(variable, "MONSOON_!(CUDA_MODULE)|AWS_*|HADOOP_USER_NAME|SSL_CERT_FILE|"
                             "KRB5CCNAME|*_proxy|*_PROXY|GLOO_*|PET_*|CUDA_VISIBLE_DEVICES|"
                             "*_NUM_THREADS|PYTHONUNBUFFERED");
}

bool mn_variable_steers_stores(const char *variable) {
    const char *value = variable + strcspn(variable, "=");
    /* A region becomes a part of a host's name. */
    if (matches(variable, "AWS_*REGION"))
        return value[strspn(value, "=abcdefghijklmnopqrstuvwxyz0123456789-")] != '\0';
    return matches(variable, "AWS_!(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|PROFILE)|"
                             "MONSOON_WEBHDFS*|SSL_CERT_FILE|KRB5CCNAME|*_proxy|*_PROXY");
}

void mn_conceal_secret_variables(void) {
    for (char **variable = environ; *variable; variable++) {
        if (!mn_variable_is_secret(*variable)) continue;
        char *original = *variable;
        *variable = mn_copy_text(original);
        explicit_bzero(original, strlen(original));
    }
}
