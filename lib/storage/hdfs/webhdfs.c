/* webhdfs:, swebhdfs: and hdfs: URLs, by Hadoop's WebHDFS REST API. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "lib/base/clock.h"
#include "lib/base/text.h"
#include "lib/storage/hdfs/namenode.h"
#include "lib/storage/url.h"

/* How Hadoop's own tools mark a file that is still being written. */
#define UNFINISHED "._COPYING_"

static int ask(const char *method, const char *location, const char *operation, json_t **answer,
               struct mn_error *err) {
    struct mn_namenode_call call = {.method = method, .location = location, .operation = operation};
    return mn_namenode_ask(&call, answer, err);
}

static int fail_to_understand(struct mn_error *err) {
    return mn_fail(err, MN_EIO, "the server's answer is not that of WebHDFS");
}

static int read_status(json_t *status, struct mn_object *object, struct mn_error *err) {
    const char *type;
    json_int_t bytes, time_ms, id = 0;
    if (json_unpack(status, "{s:s, s:I, s:I, s?I}", "type", &type, "length", &bytes,
                    "modificationTime", &time_ms, "fileId", &id) != 0 ||
        bytes < 0)
        return fail_to_understand(err);
    if (strcmp(type, "DIRECTORY") == 0) return MN_STORE_FOLDER;
    object->bytes = (uint64_t)bytes;
    object->version = mn_format("%lld-%lld-%lld", id, time_ms, bytes);
    return MN_OK;
}

/* Outside, a server's MN_EUSAGE would pass for a wrong command line. */
static int settle(int code, struct mn_error *err) {
    return code == MN_EUSAGE ? (err->code = MN_EIO) : code;
}

static int find_file(const char *location, struct mn_object *object, struct mn_error *err) {
    json_t *answer;
    int code = ask("GET", location, "GETFILESTATUS", &answer, err);
    if (code == MN_OK) code = read_status(json_object_get(answer, "FileStatus"), object, err);
    json_decref(answer);
    return settle(code, err);
}

static int add_entry(json_t *status, const char *folder, struct mn_listing *listing,
                     struct mn_error *err) {
    const char *name = json_string_value(json_object_get(status, "pathSuffix"));
    if (!name || !*name) return fail_to_understand(err);
    const char *mark = strstr(name, UNFINISHED);
    if (mark && strcmp(mark, UNFINISHED) == 0) return MN_OK;
    struct mn_object object = {0};
    int code = read_status(status, &object, err);
    if (code != MN_OK && code != MN_STORE_FOLDER) return code;
    mn_listing_add(listing, mn_format("%s%s%s", folder, name, code == MN_OK ? "" : "/"),
                   object.version, object.bytes);
    return MN_OK;
}

static int take_page(json_t *answer, const char *folder, char **cursor, struct mn_listing *listing,
                     struct mn_error *err) {
    json_t *page = answer, *statuses, *status = NULL;
    json_int_t remaining = 0;
    json_unpack(answer, "{s:{s:o, s:I}}", "DirectoryListing", "partialListing", &page,
                "remainingEntries", &remaining);
    if (json_unpack(page, "{s:{s:o}}", "FileStatuses", "FileStatus", &statuses) != 0)
        return fail_to_understand(err);
    for (size_t i = 0; i < json_array_size(statuses); i++)
        MN_TRY(add_entry(status = json_array_get(statuses, i), folder, listing, err));
    free(*cursor);
    *cursor = remaining > 0 ? mn_copy_text(json_string_value(json_object_get(status, "pathSuffix")))
                            : NULL;
    return MN_OK;
}

static int list_page(const char *root, const char *folder, char **cursor,
                     struct mn_listing *listing, struct mn_error *err) {
    char *location = mn_url_join(root, folder), *last = mn_url_escape(*cursor ? *cursor : "", "");
    char *operation = mn_format("LISTSTATUS_BATCH%s%s", *cursor ? "&startAfter=" : "", last);
    json_t *answer;
    int code = ask("GET", location, operation, &answer, err);
    /* Hadoop before 2.8 has no pages. */
    if (code == MN_EUSAGE && !*cursor) code = ask("GET", location, "LISTSTATUS", &answer, err);
    size_t before = listing->count;
    if (code == MN_OK) code = take_page(answer, folder, cursor, listing, err);
    if (code != MN_OK) mn_listing_cut(listing, before);
    json_decref(answer);
    free(operation);
    free(last);
    free(location);
    return settle(code, err);
}

/* OPEN tells no version, so the NameNode is asked before a transfer is resumed. */
static int check_unchanged(const struct mn_object *object, struct mn_error *err) {
    struct mn_object now = {0};
    int code = find_file(object->location, &now, err);
    if (code == MN_STORE_FOLDER || (code == MN_OK && strcmp(now.version, object->version) != 0))
        code = mn_fail_changed(err);
    mn_object_release(&now);
    return code;
}

static int read_file(struct mn_download *sink, struct mn_error *err) {
    if (sink->offset) MN_TRY(check_unchanged(sink->object, err));
    char *operation = mn_format("OPEN&offset=%" PRIu64, sink->offset);
    struct mn_namenode_call call = {"GET", sink->object->location, operation, .sink = sink};
    int code = mn_namenode_ask(&call, NULL, err);
    free(operation);
    return settle(code, err);
}

static char *name_unfinished(const char *location) {
    uint64_t random;
    if (getrandom(&random, sizeof random, 0) != sizeof random) random = (uint64_t)mn_now_us();
    const char *query = mn_url_split(location).query;
    return mn_format("%.*s.%016" PRIx64 UNFINISHED "%s", (int)(query - location), location, random,
                     query);
}

static int create(const char *location, const struct mn_upload *upload, struct mn_error *err) {
    struct mn_namenode_call call = {"PUT", location, "CREATE&overwrite=true", .body = upload};
    return mn_namenode_ask(&call, NULL, err);
}

static void discard(const char *location) {
    struct mn_error ignored;
    ask("DELETE", location, "DELETE", NULL, &ignored);
}

static int try_rename(const char *from, const char *to, bool *is_refused, struct mn_error *err) {
    struct mn_url url = mn_url_split(to);
    char *plain = mn_url_plain_path(&url), *path = mn_url_escape(plain, "/");
    char *operation = mn_format("RENAME&destination=%s&renameoptions=OVERWRITE", path);
    json_t *answer;
    int code = ask("PUT", from, operation, &answer, err);
    *is_refused = json_is_false(json_object_get(answer, "boolean"));
    json_decref(answer);
    free(operation);
    free(path);
    free(plain);
    return code;
}

/* HttpFS ignores the option to overwrite, and answers false. */
static int put_in_place(const char *from, const char *to, struct mn_error *err) {
    bool is_refused;
    MN_TRY(try_rename(from, to, &is_refused, err));
    if (!is_refused) return MN_OK;
    MN_TRY(ask("DELETE", to, "DELETE", NULL, err));
    MN_TRY(try_rename(from, to, &is_refused, err));
    return is_refused ? mn_fail(err, MN_EIO, "the server would not rename its copy") : MN_OK;
}

static int upload_file(const struct mn_upload *upload, const char *location, struct mn_error *err) {
    char *unfinished = name_unfinished(location);
    int code = create(unfinished, upload, err);
    if (code == MN_OK) code = put_in_place(unfinished, location, err);
    if (code != MN_OK) discard(unfinished);
    free(unfinished);
    return settle(code, err);
}

static int check_folder(const char *location, struct mn_error *err) {
    char *stem = mn_url_join(location, ".monsoon-probe"), *probe = name_unfinished(stem);
    int code = create(probe, &(struct mn_upload){.text = "\n", .bytes = 1}, err);
    if (code == MN_OK) discard(probe);
    free(probe);
    free(stem);
    return settle(code, err);
}

const struct mn_store_driver mn_store_webhdfs = {find_file, list_page, read_file, upload_file,
                                                 check_folder};
