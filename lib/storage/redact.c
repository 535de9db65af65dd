#include "lib/storage/redact.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

enum { SHORTEST_SECRET = 6 }; /* a shorter value would match ordinary words and numbers */

#define URL_ENDS " \t\r\n\"<>"

static bool is_name_character(char c) {
    return isalnum((unsigned char)c) || c == '_' || c == '-' || c == '.';
}

/* In whole words, between which any punctuation matches '_'. A capital may start the first. */
static bool ends_with_words(const char *name, size_t bytes, const char *words) {
    size_t length = strlen(words);
    if (length > bytes) return false;
    name += bytes - length;
    if (length < bytes && isalnum((unsigned char)name[-1]) &&
        !(islower((unsigned char)name[-1]) && isupper((unsigned char)name[0])))
        return false;
    for (size_t i = 0; i < length; i++)
        if ((isalnum((unsigned char)name[i]) ? tolower((unsigned char)name[i]) : '_') != words[i])
            return false;
    return true;
}

static bool is_secret_name(const char *name, size_t bytes) {
    static const char *const endings[] = {
        "token",      "secret",        "password",    "passwd",      "passphrase",  "pgpassword",
        "credential", "signature",     "delegation",  "apikey",      "api_key",     "access_key",
        "secret_key", "access_key_id", "private_key", "account_key", "credentials", "pass",
        "auth",       "pat",           "mysql_pwd",   "pgpass",      "sshpass"};
    /* A flag's "key" is usually a column or a field, and a variable's usually a secret. */
    if (bytes > 4 && strncmp(name + bytes - 4, "_KEY", 4) == 0) return true;
    for (size_t i = 0; i < MN_COUNT(endings); i++)
        if (ends_with_words(name, bytes, endings[i])) return true;
    return false;
}

/* A query's names are fewer and terser than a program's, so a part of one is enough. */
static bool is_secret_parameter(const char *name, size_t bytes) {
    static const char *const parts[] = {"token",      "sig",     "key",       "secret",
                                        "pass",       "pwd",     "auth",      "code",
                                        "credential", "session", "delegation"};
    for (size_t i = 0; i < MN_COUNT(parts); i++)
        for (size_t at = 0, length = strlen(parts[i]); at + length <= bytes; at++)
            if (strncasecmp(name + at, parts[i], length) == 0) return true;
    return false;
}

/* The '@' that ends a URL's user and password, or NULL. A password may hold a bare slash, as
 * Amazon's keys do; a colon that starts no port gives that away. */
static const char *find_user_end(const char *authority) {
    size_t url_bytes = strcspn(authority, URL_ENDS), bytes = strcspn(authority, URL_ENDS "/?#");
    const char *at = memrchr(authority, '@', bytes), *colon = memrchr(authority, ':', bytes);
    if (at || !colon || *authority == '[') return at;
    bool is_port = colon + 1 + strspn(colon + 1, "0123456789") == authority + bytes;
    return is_port ? NULL : memchr(authority, '@', url_bytes);
}

static size_t measure_value(const char *value, bool is_whole_text) {
    if (is_whole_text) return strlen(value);
    const char *quote = *value == '"' || *value == '\'' ? strchr(value + 1, *value) : NULL;
    return quote ? (size_t)(quote + 1 - value) : strcspn(value, " \t\r\n");
}

/* How many bytes to hide at `next`, which follows the bytes that were already passed. */
static size_t measure_secret(const char *text, const char *next, bool is_in_url, bool has_names) {
    if (next - text >= 3 && strncmp(next - 3, "://", 3) == 0) {
        const char *end = find_user_end(next);
        return end ? (size_t)(end - next) : 0;
    }
    if (next == text || (next[-1] != '=' && next[-1] != ' ')) return 0;
    const char *name = next - 1;
    while (name > text && is_name_character(name[-1])) name--;
    size_t bytes = (size_t)(next - 1 - name);
    if (next[-1] == '=' && is_in_url && name > text && strchr("?&;", name[-1]))
        return is_secret_parameter(name, bytes) ? strcspn(next, URL_ENDS "&#'") : 0;
    if (next[-1] == ' ' && bytes == 6 && strncmp(name, "Bearer", bytes) == 0)
        return strcspn(next, URL_ENDS "'");
    if (!has_names || !is_secret_name(name, bytes)) return 0;
    if (next[-1] == ' ') return *name == '-' && *next != '-' ? measure_value(next, false) : 0;
    return is_in_url ? 0 : measure_value(next, name == text);
}

static char *redact(const char *text, bool has_names) {
    char *copy = mn_alloc(3 * strlen(text) + 1, 1), *end = copy;
    bool is_in_url = false;
    for (const char *next = text; *next;) {
        size_t hidden = measure_secret(text, next, is_in_url, has_names);
        if (hidden) {
            end = stpcpy(end, "***");
            next += hidden;
            continue;
        }
        is_in_url = strncmp(next, ":/", 2) == 0 || (is_in_url && !strchr(URL_ENDS, *next));
        *end++ = *next++;
    }
    return copy;
}

char *mn_redact(const char *text) {
    return redact(text, true);
}

char *mn_redact_value(const char *text, const char *secret) {
    char *copy = mn_format("%s", text), *end = copy;
    size_t bytes = secret ? strlen(secret) : 0;
    if (bytes < SHORTEST_SECRET) return copy;
    for (const char *found; (found = strstr(text, secret)); text = found + bytes)
        end = stpcpy(mempcpy(end, text, (size_t)(found - text)), "***");
    memcpy(end, text, strlen(text) + 1);
    return copy;
}

char *mn_redact_output(const char *line) {
    char *copy = mn_format("%s", line);
    for (char **variable = environ; *variable; variable++) {
        const char *equals = strchr(*variable, '=');
        if (!equals || !is_secret_name(*variable, (size_t)(equals - *variable))) continue;
        mn_replace_text(&copy, mn_redact_value(copy, equals + 1));
    }
    char *redacted = redact(copy, false);
    free(copy);
    return redacted;
}
