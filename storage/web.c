/* http: and https: URLs. A folder is an index page, as most file servers make; a write is a PUT. */
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "storage/http.h"
#include "storage/url_parts.h"

/* People write spaces and letters beyond ASCII as they are, which libcurl refuses. */
static int ask(struct mn_http_request request, struct mn_http_reply *reply, struct mn_error *err) {
    struct mn_url parts = mn_url_split(request.url);
    char *rest = mn_url_escape(parts.path, "%/?&=+,;:@!$'()*[]");
    char *url = mn_format("%.*s%s", (int)(parts.path - request.url), request.url, rest);
    request.url = url;
    request.is_web = true;
    int code = mn_http_exchange(&request, reply, err);
    free(url);
    free(rest);
    return code == MN_OK ? mn_http_judge(reply, NULL, err) : code;
}

static int find_file(const char *location, struct mn_object *object, struct mn_error *err) {
    struct mn_http_reply reply = {0};
    int code = ask((struct mn_http_request){.method = "HEAD", .url = location}, &reply, err);
    /* Some servers know no HEAD or answer it with a length of 0, and a presigned URL is good for
     * GET alone. */
    if (code == MN_OK ? mn_http_object_bytes(&reply) == 0
                      : code != MN_ETIMEOUT && reply.status >= 400)
        code = ask((struct mn_http_request){"GET", location, .wants_no_body = true}, &reply, err);
    if (code == MN_OK && reply.ends_at_folder && reply.type && strstr(reply.type, "html"))
        code = MN_STORE_FOLDER;
    if (code == MN_OK) {
        object->bytes = mn_http_object_bytes(&reply);
        object->version = mn_http_version(&reply);
    }
    mn_http_reply_release(&reply);
    return code;
}

/* The name that a link gives, if it is to a file or folder right inside the page's own. */
static char *read_link(const char *link, size_t bytes) {
    if (bytes >= 2 && strncmp(link, "./", 2) == 0) link += 2, bytes -= 2;
    if (strcspn(link, "?#:") < bytes) return NULL;
    char *name = mn_url_unescape(link, bytes);
    size_t length = strcspn(name, "/");
    if (length > strspn(name, ".") && strlen(name) <= length + 1) return name;
    free(name);
    return NULL;
}

/* `name` is the file's, and is taken. */
static int add_file(const char *root, char *name, struct mn_listing *listing,
                    struct mn_error *err) {
    char *location = mn_url_join(root, name);
    struct mn_object object = {0};
    int code = name[strlen(name) - 1] == '/' ? MN_OK : find_file(location, &object, err);
    if (code == MN_OK) mn_listing_add(listing, mn_copy_text(name), object.version, object.bytes);
    if (code == MN_STORE_FOLDER) mn_listing_add(listing, mn_format("%s/", name), NULL, 0);
    if (code == MN_STORE_FOLDER) code = MN_OK;
    if (code != MN_OK) mn_error_prefix(err, "%.200s", name);
    free(location);
    free(name);
    return code;
}

static int list_folder(const char *root, const char *folder, char **cursor,
                       struct mn_listing *listing, struct mn_error *err) {
    (void)cursor;
    static const char start[] = "<a href=\"";
    struct mn_http_reply reply = {0};
    char *location = mn_url_join(root, folder), *previous = NULL;
    size_t before = listing->count;
    int code = ask((struct mn_http_request){.method = "GET", .url = location}, &reply, err);
    for (const char *link = reply.body; code == MN_OK && (link = strcasestr(link, start));) {
        link += strlen(start);
        char *name = read_link(link, strcspn(link, "\""));
        if (!name) continue;
        /* An icon and a name often link to the same file. */
        if (!previous || strcmp(name, previous) != 0)
            code = add_file(root, mn_format("%s%s", folder, name), listing, err);
        free(previous);
        previous = name;
    }
    if (code != MN_OK) mn_listing_cut(listing, before);
    mn_http_reply_release(&reply);
    free(previous);
    free(location);
    return code;
}

static int ask_and_forget(struct mn_http_request request, long *status, struct mn_error *err) {
    struct mn_http_reply reply = {0};
    int code = ask(request, &reply, err);
    if (status) *status = reply.status;
    mn_http_reply_release(&reply);
    return code;
}

static int read_file(struct mn_sink *sink, struct mn_error *err) {
    struct mn_http_request request = {"GET", sink->object->location, .sink = sink,
                                      .asks_range = true};
    return ask_and_forget(request, NULL, err);
}

static int upload_file(const struct mn_upload *upload, const char *location, struct mn_error *err) {
    return ask_and_forget((struct mn_http_request){"PUT", location, .body = upload}, NULL, err);
}

/* HTTP has no way to ask without writing, so any answer will do. */
static int check_server(const char *location, struct mn_error *err) {
    long status;
    int code =
        ask_and_forget((struct mn_http_request){.method = "HEAD", .url = location}, &status, err);
    return status && code != MN_ETIMEOUT ? MN_OK : code;
}

const struct mn_store_driver mn_store_web = {find_file, list_folder, read_file, upload_file,
                                             check_server};
