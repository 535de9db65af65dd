/* http: and https: URLs. A folder is an index page, as most file servers make, or else a WebDAV
 * collection. A write is a PUT. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/storage/http.h"
#include "lib/storage/index_page.h"
#include "lib/storage/parallel.h"
#include "lib/storage/url.h"
#include "lib/storage/xml.h"

/* People write spaces and letters beyond ASCII as they are, which libcurl refuses. */
static int ask(struct mn_http_call request, struct mn_http_response *reply, struct mn_error *err) {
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

static bool ends_with_slash(const char *location) {
    struct mn_url url = mn_url_split(location);
    return url.query == url.path || url.query[-1] == '/';
}

struct members {
    struct mn_page_address address;
    struct mn_listing *names;
    bool has_collection;
};

static void take_member(void *context, const char *element, const char *text) {
    struct members *members = context;
    members->has_collection |= strcmp(element, "collection") == 0;
    if (members->names && strcmp(element, "href") == 0)
        mn_index_add_link(&members->address, members->address.answered, text, members->names);
}

/* Adds the members of a WebDAV collection to `names`, or with NULL only asks whether it is one.
 * Gives MN_STORE_FOLDER if it is, and MN_OK if the server says otherwise or knows no WebDAV. */
static int ask_webdav(const char *location, struct mn_listing *names, struct mn_error *err) {
    static const char question[] = "<?xml version=\"1.0\"?><propfind xmlns=\"DAV:\">"
                                   "<prop><resourcetype/></prop></propfind>";
    struct mn_http_call request = {
        .method = "PROPFIND",
        .url = location,
        .headers = {names ? "Depth: 1" : "Depth: 0", "Content-Type: application/xml"},
        .body = &(struct mn_upload){.text = question, .bytes = sizeof question - 1},
    };
    struct mn_http_response reply = {0};
    struct mn_error why;
    int code = ask(request, &reply, &why);
    struct members members = {{location, reply.url}, names, false};
    if (code == MN_OK && reply.status == 207 && !mn_xml_walk(reply.body, take_member, &members))
        code = mn_fail(&why, MN_ETIMEOUT, "the server's list of files is cut short");
    /* A plain server may meet a method that it does not know with any failure, or hang up. */
    bool may_pass =
        code == MN_ETIMEOUT && (reply.status == 207 || reply.status == 429 || reply.status == 503);
    mn_http_response_release(&reply);
    if (!may_pass) return members.has_collection ? MN_STORE_FOLDER : MN_OK;
    *err = why;
    return code;
}

/* How a WebDAV server that makes no index pages answers a GET of a folder. */
static bool may_refuse_folder(long status) {
    return status == 403 || status == 404 || status == 405 || status == 501;
}

static int find_file(const char *location, struct mn_object *object, struct mn_error *err) {
    struct mn_http_response reply = {0};
    int code = ask((struct mn_http_call){.method = "HEAD", .url = location}, &reply, err);
    /* Some servers know no HEAD or answer it with a length of 0, and a presigned URL is good for
     * GET alone. */
    if (code == MN_OK ? mn_http_object_bytes(&reply) == 0
                      : code != MN_ETIMEOUT && reply.status >= 400)
        code = ask((struct mn_http_call){"GET", location, .wants_no_body = true}, &reply, err);
    bool is_page = code == MN_OK && reply.type && strcasestr(reply.type, "html");
    bool has_slash = reply.url && ends_with_slash(reply.url);
    if (is_page && has_slash) {
        code = MN_STORE_FOLDER;
    } else if (code == MN_OK ? is_page || has_slash || mn_http_object_bytes(&reply) == 0
                             : may_refuse_folder(reply.status)) {
        int kind = ask_webdav(has_slash ? reply.url : location, NULL, err);
        if (kind != MN_OK) code = kind;
    }
    if (code == MN_OK) {
        object->bytes = mn_http_object_bytes(&reply);
        object->version = mn_http_version(&reply);
    }
    mn_http_response_release(&reply);
    return code;
}

static int list_names(const char *location, struct mn_listing *names, struct mn_error *err) {
    struct mn_http_response reply = {0};
    int code = ask((struct mn_http_call){.method = "GET", .url = location}, &reply, err);
    if (code == MN_OK)
        mn_index_add_page(&(struct mn_page_address){location, reply.url}, reply.body, names);
    if (code == MN_OK ? !names->count : may_refuse_folder(reply.status)) {
        int kind = ask_webdav(location, names, err);
        if (kind != MN_OK) code = kind == MN_STORE_FOLDER ? MN_OK : kind;
    }
    mn_http_response_release(&reply);
    mn_listing_sort(names);
    return code;
}

struct folder {
    const char *location;
    struct mn_listing entries;
};

/* A page tells no file's version, and a link to a folder may lack its slash. */
static int find_entry(void *context, size_t index, struct mn_error *err) {
    const struct folder *folder = context;
    struct mn_object *entry = &folder->entries.objects[index];
    if (entry->name[strlen(entry->name) - 1] == '/') return MN_OK;
    char *location = mn_url_join(folder->location, entry->name);
    struct mn_retry retry = {0};
    int code;
    do code = find_file(location, entry, err);
    while (mn_retry(&retry, &code, err));
    free(location);
    if (code == MN_OK) return MN_OK;
    if (code != MN_STORE_FOLDER) return mn_error_prefix(err, "%.200s", entry->name);
    mn_replace_text(&entry->name, mn_format("%s/", entry->name));
    return MN_OK;
}

static int list_folder(const char *root, const char *name, char **cursor,
                       struct mn_listing *listing, struct mn_error *err) {
    (void)cursor;
    char *location = mn_url_join(root, name);
    struct folder folder = {.location = location};
    int code = list_names(location, &folder.entries, err);
    if (code == MN_OK) code = mn_parallel_each(folder.entries.count, find_entry, &folder, err);
    mn_listing_sort(&folder.entries);
    for (size_t i = 0; i < folder.entries.count && code == MN_OK; i++) {
        const struct mn_object *entry = &folder.entries.objects[i];
        mn_listing_add(listing, mn_format("%s%s", name, entry->name), mn_copy_text(entry->version),
                       entry->bytes);
    }
    mn_listing_release(&folder.entries);
    free(location);
    return code;
}

static int ask_and_forget(struct mn_http_call request, long *status, struct mn_error *err) {
    struct mn_http_response reply = {0};
    int code = ask(request, &reply, err);
    if (status) *status = reply.status;
    mn_http_response_release(&reply);
    return code;
}

static int read_file(struct mn_download *sink, struct mn_error *err) {
    struct mn_http_call request = {"GET", sink->object->location, .sink = sink, .asks_range = true};
    return ask_and_forget(request, NULL, err);
}

/* WebDAV makes no folders by itself, and answers 409 while one is missing; some servers, 403 or
 * 404. Returns whether the folder that holds `end` is there now. */
static bool make_collections(const char *location, const char *end) {
    struct mn_url url = mn_url_split(location);
    const char *slash = memrchr(url.path, '/', (size_t)(end - url.path));
    if (!slash || slash == url.path) return false;
    char *folder = mn_format("%.*s%s", (int)(slash + 1 - location), location, url.query);
    struct mn_http_call request = {.method = "MKCOL", .url = folder};
    struct mn_error ignored;
    long status;
    ask_and_forget(request, &status, &ignored);
    if ((status == 409 || status == 404) && make_collections(location, slash))
        ask_and_forget(request, &status, &ignored);
    free(folder);
    return status == 201 || status == 405; /* the latter if another task has just made it */
}

static int upload_file(const struct mn_upload *upload, const char *location, struct mn_error *err) {
    struct mn_http_call request = {"PUT", location, .body = upload};
    long status;
    int code = ask_and_forget(request, &status, err);
    if ((status == 409 || status == 404 || status == 403) &&
        make_collections(location, mn_url_split(location).query))
        code = ask_and_forget(request, NULL, err);
    return code;
}

/* HTTP has no way to ask without writing, so any answer will do. */
static int check_server(const char *location, struct mn_error *err) {
    long status;
    int code =
        ask_and_forget((struct mn_http_call){.method = "HEAD", .url = location}, &status, err);
    return status && code != MN_ETIMEOUT ? MN_OK : code;
}

const struct mn_store_driver mn_store_web = {find_file, list_folder, read_file, upload_file,
                                             check_server};
