#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/driver.h"
#include "lib/storage/redact.h"
#include "lib/storage/url.h"

enum {
    MOST_OBJECTS = 5000000,
    MOST_PAGES = 1000000,
    LONGEST_NAME_BYTES = 2048,
};

static const struct mn_store_driver *driver_of(const char *location) {
    switch (mn_url_split(location).scheme) {
    case MN_SCHEME_HTTP:
    case MN_SCHEME_HTTPS: return &mn_store_web;
    case MN_SCHEME_S3: return &mn_store_s3;
    case MN_SCHEME_WEBHDFS:
    case MN_SCHEME_SWEBHDFS:
    case MN_SCHEME_HDFS: return &mn_store_webhdfs;
    default: return &mn_store_local;
    }
}

/* Every error leaves through here. A server's own words may quote what we sent it. */
static int conclude(int code, const char *verb, const char *location, struct mn_error *err) {
    if (code == MN_OK) return MN_OK;
    char *shown = mn_redact(location), *why = mn_redact_output(err->text);
    code = code < 0 ? MN_EINVAL : code;
    mn_error_set(err, code, "cannot %s %.500s: %s", verb, shown, why);
    free(shown);
    free(why);
    return code;
}

static int find(const char *location, struct mn_object *object, struct mn_error *err) {
    *object = (struct mn_object){.location = mn_copy_text(location), .name = mn_url_name(location)};
    if (!mn_is_inner_path(object->name)) mn_replace_text(&object->name, mn_copy_text("file"));
    struct mn_retry retry = {0};
    int code;
    do code = driver_of(location)->find(location, object, err);
    while (mn_retry(&retry, &code, err));
    return code;
}

int mn_store_find(const char *location, struct mn_object *object, bool *is_missing,
                  struct mn_error *err) {
    *object = (struct mn_object){0};
    if (is_missing) *is_missing = false;
    MN_TRY(mn_url_check(location, err));
    int code = find(location, object, err);
    if (code == MN_STORE_FOLDER) mn_error_set(err, code, "it is a folder, not a file");
    if (is_missing) *is_missing = code == MN_STORE_MISSING || code == MN_STORE_FOLDER;
    if (code != MN_OK) mn_object_release(object);
    return conclude(code, "read", location, err);
}

static int list_pages(const char *root, const char *name, struct mn_listing *listing,
                      struct mn_error *err) {
    char *cursor = NULL;
    int code, pages = 0;
    do {
        char *before = mn_copy_text(cursor);
        struct mn_retry retry = {0};
        do code = driver_of(root)->list(root, name, &cursor, listing, err);
        while (mn_retry(&retry, &code, err));
        if (code == MN_OK && cursor &&
            (++pages > MOST_PAGES || (before && strcmp(before, cursor) == 0)))
            code = mn_fail(err, MN_EIO, "the server's listing does not end");
        if (code == MN_OK && listing->count > MOST_OBJECTS)
            code = mn_fail(err, MN_EINVAL, "it holds more than %d files", MOST_OBJECTS);
        free(before);
    } while (code == MN_OK && cursor);
    free(cursor);
    return code;
}

static bool names_folder(const char *name) {
    return *name && name[strlen(name) - 1] == '/';
}

/* The names come from a server, and will be paths on this host. */
static int check_name(const char *name, struct mn_error *err) {
    char *bare = mn_format("%.*s", (int)(strlen(name) - names_folder(name)), name);
    bool is_safe = mn_is_inner_path(bare) && strlen(bare) <= LONGEST_NAME_BYTES;
    free(bare);
    return is_safe ? MN_OK
                   : mn_fail(err, MN_EINVAL, "it holds \"%.200s\", which cannot be a file's name",
                             name);
}

static int compare_start(const void *start, const void *object) {
    return strncmp(start, ((const struct mn_object *)object)->name, strlen(start));
}

/* Tools for object stores mark a folder with an empty object of its name, or as Hadoop does. The
 * listing is sorted, so what lies in a folder comes after `object`. */
static bool marks_folder(const struct mn_object *object, size_t later_count) {
    static const char hadoop[] = "_$folder$";
    size_t bytes = strlen(object->name);
    if (bytes >= strlen(hadoop) && strcmp(object->name + bytes - strlen(hadoop), hadoop) == 0)
        return true;
    if (object->bytes) return false;
    char *start = mn_format("%s/", object->name);
    bool has_files = bsearch(start, object + 1, later_count, sizeof *object, compare_start);
    free(start);
    return has_files;
}

static int list_tree(const char *root, struct mn_listing *listing, struct mn_error *err) {
    listing->is_folder = true;
    MN_TRY(list_pages(root, "", listing, err));
    for (size_t i = 0; i < listing->count; i++) {
        const char *name = listing->objects[i].name;
        MN_TRY(check_name(name, err));
        if (names_folder(name)) MN_TRY(list_pages(root, name, listing, err));
    }
    mn_listing_sort(listing);
    size_t kept = 0;
    for (size_t i = 0; i < listing->count; i++) {
        struct mn_object *object = &listing->objects[i];
        if (names_folder(object->name) || marks_folder(object, listing->count - i - 1)) {
            mn_object_release(object);
            continue;
        }
        object->location = mn_url_join(root, object->name);
        listing->objects[kept++] = *object;
    }
    listing->count = kept;
    return MN_OK;
}

/* S3 has no folders, only keys that begin alike. The bare name of such a folder may be missing,
 * denied by a policy that allows the keys, or an empty object that marks it. `found` is what the
 * bare name gave, which stands if there are no such keys or they may not be listed. */
static int list_keys_below(const char *location, int found, struct mn_listing *listing,
                           struct mn_error *err) {
    struct mn_error listing_err;
    int code = list_tree(location, listing, &listing_err);
    if (code == MN_OK) return MN_OK;
    mn_listing_release(listing);
    if (found != MN_STORE_MISSING && (code == MN_STORE_MISSING || code == MN_STORE_DENIED))
        return found;
    *err = listing_err;
    return code;
}

int mn_store_list_any(const char *location, struct mn_listing *listing, struct mn_error *err) {
    *listing = (struct mn_listing){0};
    MN_TRY(mn_url_check(location, err));
    struct mn_object object;
    int code = find(location, &object, err);
    if (code == MN_STORE_FOLDER)
        code = list_tree(location, listing, err);
    else if (driver_of(location) == &mn_store_s3 &&
             (code == MN_OK ? !object.bytes : code == MN_STORE_MISSING || code == MN_STORE_DENIED))
        code = list_keys_below(location, code, listing, err);
    if (code == MN_OK && !listing->is_folder)
        MN_APPEND(listing->objects, listing->count, object);
    else
        mn_object_release(&object);
    return conclude(code, "read", location, err);
}

int mn_store_list(const char *location, struct mn_listing *listing, struct mn_error *err) {
    MN_TRY(mn_store_list_any(location, listing, err));
    if (listing->count) return MN_OK;
    const char *why = driver_of(location) == &mn_store_web ? "its page links to no files below it"
                                                           : "it is a folder with no files";
    return conclude(mn_fail(err, MN_EINVAL, "%s", why), "read", location, err);
}

static int read_rest(struct mn_download *sink, struct mn_error *err) {
    const struct mn_object *object = sink->object;
    if (sink->offset == object->bytes) return MN_OK;
    /* With no version to compare, the rest might be of other contents than the start. */
    if (sink->offset && !object->version) {
        if (lseek(sink->fd, -(off_t)sink->offset, SEEK_CUR) < 0 ||
            ftruncate(sink->fd, lseek(sink->fd, 0, SEEK_CUR)) != 0)
            return mn_fail(err, MN_EIO, "the transfer broke, and there is no ETag to resume it by");
        sink->offset = 0;
    }
    MN_TRY(driver_of(object->location)->read(sink, err));
    if (object->bytes == MN_UNKNOWN_BYTES || sink->offset == object->bytes) return MN_OK;
    return mn_fail(err, MN_ETIMEOUT, "it ended after %" PRIu64 " of %" PRIu64 " bytes",
                   sink->offset, object->bytes);
}

int mn_store_read(const struct mn_object *object, uint64_t offset, int fd, struct mn_error *err) {
    struct mn_download sink = {object, fd, offset};
    struct mn_retry retry = {0};
    int code;
    do {
        code = read_rest(&sink, err);
        if (sink.offset > offset && object->version) retry.failures = 0;
        offset = sink.offset;
    } while (mn_retry(&retry, &code, err));
    return conclude(code, "read", object->location, err);
}

int mn_store_upload(const char *path, const char *location, struct mn_error *err) {
    MN_TRY(mn_url_check(location, err));
    struct stat info;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), code = MN_OK;
    if (fd < 0 || fstat(fd, &info) != 0)
        code = mn_fail_errno(err, "cannot open %s", path);
    else if (!S_ISREG(info.st_mode))
        code = mn_fail(err, MN_EINVAL, "%s is not a file", path);
    if (code == MN_OK) {
        struct mn_upload upload = {.fd = fd, .bytes = (uint64_t)info.st_size};
        struct mn_retry retry = {.is_patient = true};
        do code = driver_of(location)->upload(&upload, location, err);
        while (mn_retry(&retry, &code, err));
    }
    if (fd >= 0) close(fd);
    return conclude(code, "write", location, err);
}

int mn_store_check_writable(const char *location, struct mn_error *err) {
    if (!mn_url_is_remote(location)) return mn_store_local.check_writable(location, err);
    MN_TRY(mn_url_check(location, err));
    struct mn_retry retry = {0};
    int code;
    do code = driver_of(location)->check_writable(location, err);
    while (mn_retry(&retry, &code, err));
    return conclude(code, "write to", location, err);
}
