#include "lib/storage/index_page.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/driver.h"
#include "lib/storage/url.h"

#define BLANKS " \t\r\n\f"

/* As a browser does it (RFC 3986), but with no query or fragment and with "." and ".." left in.
 * NULL for a link such as mailto:NAME. */
static char *resolve(const char *base, const char *link) {
    link += strspn(link, BLANKS);
    int bytes = (int)strcspn(link, "?#");
    while (bytes && strchr(BLANKS, link[bytes - 1])) bytes--;
    struct mn_url url = mn_url_split(base);
    size_t scheme_bytes = strspn(link, MN_ALPHANUMERIC "+.-");
    if (isalpha((unsigned char)*link) && link[scheme_bytes] == ':') {
        enum mn_scheme scheme = mn_url_split(link).scheme;
        bool is_web = scheme == MN_SCHEME_HTTP || scheme == MN_SCHEME_HTTPS;
        return is_web ? mn_format("%.*s", bytes, link) : NULL;
    }
    if (strncmp(link, "//", 2) == 0) return mn_format("http:%.*s", bytes, link);
    const char *end = *link == '/' ? NULL : memrchr(url.path, '/', (size_t)(url.query - url.path));
    return mn_format("%.*s%s%.*s", (int)((end ? end : url.path) - base), base,
                     *link == '/' ? "" : "/", bytes, link);
}

/* HOST/PATH in one spelling. The scheme is left out, since a server behind a proxy for TLS
 * believes that it speaks plain HTTP. */
static char *spell_out(const char *location, bool is_folder) {
    struct mn_url url = mn_url_split(location);
    char *authority = mn_url_authority(&url), *plain = mn_url_plain_path(&url);
    char *host = strrchr(authority, '@') ? strrchr(authority, '@') + 1 : authority;
    char *port = strrchr(host, ':'), *path = mn_path_absolute(plain, "/");
    if (port && (strcmp(port, ":80") == 0 || strcmp(port, ":443") == 0)) *port = '\0';
    for (char *c = host; *c; c++) *c = (char)tolower((unsigned char)*c);
    is_folder |= url.query[-1] == '/';
    char *spelt = mn_format("%s%s%s", host, path, is_folder && path[1] ? "/" : "");
    free(path);
    free(plain);
    free(authority);
    return spelt;
}

void mn_index_add_link(const struct mn_page_address *address, const char *base, const char *link,
                       struct mn_listing *names) {
    char *resolved = resolve(base, link);
    if (!resolved) return;
    char *target = spell_out(resolved, false);
    char *folders[] = {spell_out(address->answered, true), spell_out(address->asked, true)};
    for (size_t i = 0; i < MN_COUNT(folders); i++) {
        size_t bytes = strlen(folders[i]);
        if (strncmp(target, folders[i], bytes) != 0) continue;
        /* Such a link sorts the page itself. */
        bool is_page = strchr(link, '?') && strncmp(target + bytes, "index.", 6) == 0;
        if (target[bytes] && !is_page) mn_listing_add(names, mn_copy_text(target + bytes), NULL, 0);
        break;
    }
    free(folders[0]);
    free(folders[1]);
    free(target);
    free(resolved);
}

static char *put_utf8(char *end, unsigned long point) {
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *end++ = (char)(more ? (0xff80 >> more) | (point >> 6 * more) : point);
    while (more--) *end++ = (char)(0x80 | ((point >> 6 * more) & 0x3f));
    return end;
}

/* The character that a reference such as &amp; or &#x27; stands for, or 0. Servers write no names
 * but these. */
static unsigned long read_reference(const char *text, const char **after) {
    static const char *const named[] = {"&&amp;", "<&lt;", ">&gt;", "\"&quot;", "'&apos;"};
    for (size_t i = 0; i < MN_COUNT(named); i++) {
        size_t bytes = strlen(named[i] + 1);
        if (strncasecmp(text, named[i] + 1, bytes) != 0) continue;
        *after = text + bytes;
        return (unsigned char)named[i][0];
    }
    if (strncmp(text, "&#", 2) != 0) return 0;
    bool is_hex = tolower((unsigned char)text[2]) == 'x';
    char *end;
    unsigned long point = strtoul(text + 2 + is_hex, &end, is_hex ? 16 : 10);
    *after = end + (*end == ';');
    return point <= 0x10ffff ? point : 0;
}

/* In place: no character is longer than its reference. */
static void decode_references(char *text) {
    char *end = text;
    for (const char *next = text, *after = NULL; *next;) {
        unsigned long point = *next == '&' ? read_reference(next, &after) : 0;
        if (point) {
            end = put_utf8(end, point);
            next = after;
        } else {
            *end++ = *next++;
        }
    }
    *end = '\0';
}

static bool is_word(const char *text, size_t bytes, const char *word) {
    return bytes == strlen(word) && strncasecmp(text, word, bytes) == 0;
}

/* Passes over a tag's attributes, and returns its href, or NULL. */
static char *read_href(const char **at) {
    char *href = NULL;
    const char *next = *at;
    while (*(next += strspn(next, BLANKS "/")) && *next != '>') {
        size_t name_bytes = 1 + strcspn(next + 1, BLANKS "/=>");
        bool is_wanted = !href && is_word(next, name_bytes, "href");
        next += name_bytes;
        next += strspn(next, BLANKS);
        if (*next != '=') continue;
        next += 1 + strspn(next + 1, BLANKS);
        bool is_quoted = *next == '"' || *next == '\'';
        size_t bytes = strcspn(next + is_quoted, is_quoted ? (char[]){*next, '\0'} : BLANKS ">");
        if (is_wanted) href = mn_format("%.*s", (int)bytes, next + is_quoted);
        next += is_quoted + bytes;
        if (is_quoted && *next) next++;
    }
    *at = next;
    if (href) decode_references(href);
    return href;
}

void mn_index_add_page(const struct mn_page_address *address, const char *html,
                       struct mn_listing *names) {
    char *base = mn_copy_text(address->answered);
    for (const char *next = html; next && (next = strchr(next, '<'));) {
        const char *tag = ++next;
        if (strncmp(tag, "!--", 3) == 0) next = strstr(tag + 1, "-->");
        if (!isalpha((unsigned char)*tag)) continue;
        size_t bytes = strcspn(tag, BLANKS "/>");
        next += bytes;
        char *href = read_href(&next);
        if (href && is_word(tag, bytes, "a")) mn_index_add_link(address, base, href, names);
        char *new_base = href && is_word(tag, bytes, "base") ? resolve(base, href) : NULL;
        if (new_base) mn_replace_text(&base, new_base);
        free(href);
        if (is_word(tag, bytes, "script")) next = strcasestr(next, "</script");
    }
    free(base);
}
