/* s3://BUCKET/KEY. libcurl signs a URL as it is written, so each is built in Amazon's canonical
 * form: all escaped, the parameters sorted, and each with its '='. */
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/http.h"
#include "lib/storage/parallel.h"
#include "lib/storage/redact.h"
#include "lib/storage/s3/s3_account.h"
#include "lib/storage/url.h"
#include "lib/storage/xml.h"

enum { LEAST_PART_BYTES = 16 << 20, MOST_PARTS = 10000, BLOCK_BYTES = 256 << 10 };

static const char *key_of(const char *location) {
    const char *path = mn_url_split(location).path;
    return *path ? path + 1 : path;
}

struct call {
    const char *method, *location;
    const char *query; /* NULL for none */
    bool is_on_bucket;
    const struct mn_upload *body;
    struct mn_download *sink;
    const char *result; /* an element without which the answer is no success, or NULL */
    const char *checksum_header;
};

static char *make_url(const struct mn_s3_account *account, const struct call *call) {
    char *base = mn_s3_account_bucket_url(account);
    char *key = mn_url_escape(call->is_on_bucket ? "" : key_of(call->location), "/");
    char *url =
        mn_format("%s/%s%s%s", base, key, call->query ? "?" : "", call->query ? call->query : "");
    free(key);
    free(base);
    return url;
}

static int send_call(const struct mn_s3_account *account, const struct call *call,
                     struct mn_http_response *reply, struct mn_error *err) {
    char *url = make_url(account, call), *scope = mn_format("aws:amz:%s:s3", account->region);
    char *token =
        account->keys.token ? mn_format("x-amz-security-token: %s", account->keys.token) : NULL;
    struct mn_http_call request = {
        .method = call->method,
        .url = url,
        .headers = {"x-amz-content-sha256: UNSIGNED-PAYLOAD", token, call->checksum_header},
        .body = call->body,
        .sink = call->sink,
        .asks_range = call->sink != NULL,
        .signing_scope = scope,
        .key_id = account->keys.id,
        .secret_key = account->keys.secret,
        .authority_file = account->authority_file,
    };
    int code = mn_http_exchange(&request, reply, err);
    free(token);
    free(scope);
    free(url);
    return code;
}

static int digest_upload(const struct mn_upload *upload, EVP_MD_CTX *md5, struct mn_error *err) {
    char *block = mn_resize(NULL, BLOCK_BYTES, 1);
    ssize_t got = 1;
    for (uint64_t done = 0; done < upload->bytes && got > 0; done += (uint64_t)got) {
        got = pread(upload->fd, block, MN_MIN(BLOCK_BYTES, upload->bytes - done),
                    (off_t)(upload->offset + done));
        if (got > 0) EVP_DigestUpdate(md5, block, (size_t)got);
    }
    int code = got > 0 ? MN_OK : got ? mn_fail_errno(err, "reading failed") : mn_fail_changed(err);
    free(block);
    return code;
}

/* The store refuses bytes that were damaged on the way, and a bucket with Object Lock takes none
 * without a checksum. MD5 is the one that every store knows. It guards no secret, so it is asked
 * for even on a system in FIPS mode. */
static int make_checksum_header(const struct mn_upload *upload, char **header,
                                struct mn_error *err) {
    EVP_MD *method = EVP_MD_fetch(NULL, "MD5", "-fips");
    EVP_MD_CTX *md5 = EVP_MD_CTX_new();
    unsigned char digest[EVP_MAX_MD_SIZE], text[2 * EVP_MAX_MD_SIZE];
    unsigned bytes;
    int code = method && md5 && EVP_DigestInit_ex(md5, method, NULL)
                   ? digest_upload(upload, md5, err)
                   : mn_fail(err, MN_EIO, "OpenSSL offers no MD5 for the upload's checksum");
    if (code == MN_OK) {
        EVP_DigestFinal_ex(md5, digest, &bytes);
        EVP_EncodeBlock(text, digest, (int)bytes);
        *header = mn_format("Content-MD5: %s", (const char *)text);
    }
    EVP_MD_CTX_free(md5);
    EVP_MD_free(method);
    return code;
}

static bool may_pass(const char *error_name) {
    static const char *const names[] = {"RequestTimeout", "BadDigest", "IncompleteBody",
                                        "OperationAborted"};
    for (size_t i = 0; i < MN_COUNT(names); i++)
        if (strcmp(error_name, names[i]) == 0) return true;
    return false;
}

/* An operation that takes long answers 200 at once, and then its result, an error or, if the
 * connection breaks, neither. */
static int judge(const struct mn_s3_account *account, const struct call *call,
                 const struct mn_http_response *reply, struct mn_error *err) {
    char *name = mn_xml_find(reply->body, "Code"), *message = mn_xml_find(reply->body, "Message");
    char *said = name ? mn_format("%.100s: %.300s", name, message ? message : "") : NULL;
    char *without_id = said ? mn_redact_value(said, account->keys.id) : NULL;
    char *detail = said ? mn_redact_value(without_id, account->keys.token) : NULL;
    int code = mn_http_judge(reply, detail, err);
    if (name && (code == MN_OK || may_pass(name))) code = mn_fail(err, MN_ETIMEOUT, "%s", detail);
    bool has_expired =
        name && (strcmp(name, "ExpiredToken") == 0 || strcmp(name, "TokenRefreshRequired") == 0 ||
                 (account->keys.token && strcmp(name, "InvalidAccessKeyId") == 0));
    if (has_expired && account->keys.can_be_renewed) {
        mn_aws_keys_forget(&account->keys);
        code = err->code = MN_ETIMEOUT;
    }
    char *result = call->result ? mn_xml_find(reply->body, call->result) : NULL;
    if (code == MN_OK && call->result && !result)
        code = mn_fail(err, MN_ETIMEOUT, "the server's answer is empty or cut short, with no %s",
                       call->result);
    if (reply->status == 403 && !account->keys.id)
        mn_error_set(err, code,
                     "%s; no AWS_ACCESS_KEY_ID or profile with keys was found, and an instance's "
                     "role needs a credential_process",
                     err->text);
    char *texts[] = {name, message, said, without_id, detail, result};
    for (size_t i = 0; i < MN_COUNT(texts); i++) free(texts[i]);
    return code;
}

static int send_to_region(struct mn_s3_account *account, const struct call *call,
                          struct mn_http_response *reply, struct mn_error *err) {
    MN_TRY(send_call(account, call, reply, err));
    if (reply->status < 300) return MN_OK;
    char *region = reply->region ? mn_copy_text(reply->region) : mn_xml_find(reply->body, "Region");
    bool is_elsewhere = region && *region && strcmp(region, account->region) != 0 &&
                        !region[strspn(region, MN_ALPHANUMERIC "-")];
    if (is_elsewhere) mn_s3_account_move(account, region);
    free(region);
    return is_elsewhere ? send_call(account, call, reply, err) : MN_OK;
}

/* The account is read anew each time, so that a long job sees renewed keys. `reply` may be NULL. */
static int ask(struct call call, struct mn_http_response *reply, struct mn_error *err) {
    struct mn_http_response unwanted = {0};
    struct mn_s3_account account;
    if (!reply) reply = &unwanted;
    int code = mn_s3_account_load(&account, call.location, err);
    char *checksum_header = NULL;
    if (code == MN_OK && strcmp(call.method, "PUT") == 0)
        code = make_checksum_header(call.body, &checksum_header, err);
    call.checksum_header = checksum_header;
    if (code == MN_OK) code = send_to_region(&account, &call, reply, err);
    if (code == MN_OK) code = judge(&account, &call, reply, err);
    free(checksum_header);
    mn_s3_account_release(&account);
    mn_http_response_release(&unwanted);
    return code;
}

static int find_object(const char *location, struct mn_object *object, struct mn_error *err) {
    const char *key = key_of(location);
    if (!*key || key[strlen(key) - 1] == '/') return MN_STORE_FOLDER;
    struct mn_http_response reply = {0};
    int code = ask((struct call){.method = "HEAD", .location = location}, &reply, err);
    if (code == MN_OK) {
        object->bytes = mn_http_object_bytes(&reply);
        object->version = mn_http_version(&reply);
        /* As s3fs marks a folder. */
        if (!object->bytes && reply.type && strstr(reply.type, "x-directory"))
            code = MN_STORE_FOLDER;
    }
    /* The answer to a HEAD has no body, and only a body says which credential is wrong. */
    if (reply.status == 400 || reply.status == 403) {
        struct mn_error fuller;
        struct mn_download nothing = {&(struct mn_object){0}, -1, 0};
        long status = reply.status;
        struct call call = {.method = "GET", .location = location, .sink = &nothing};
        int fuller_code = ask(call, &reply, &fuller);
        if (reply.status == status) *err = fuller;
        /* The keys have expired, and may have been renewed meanwhile. */
        if (fuller_code == MN_ETIMEOUT || reply.status / 100 == 2) code = err->code = MN_ETIMEOUT;
    }
    mn_http_response_release(&reply);
    return code;
}

struct page {
    struct mn_listing entries; /* named by whole keys, as they were sent */
    struct mn_object entry;
    char *next_cursor;
    bool is_listing, is_truncated, is_escaped;
};

static void keep(char **field, const char *text) {
    mn_replace_text(field, mn_copy_text(text));
}

static void read_element(void *context, const char *element, const char *text) {
    struct page *page = context;
    struct mn_object *entry = &page->entry;
    if (strcmp(element, "Key") == 0) keep(&entry->name, text);
    if (strcmp(element, "ETag") == 0 && *text) keep(&entry->version, text);
    if (strcmp(element, "Size") == 0) entry->bytes = strtoull(text, NULL, 10);
    if (strcmp(element, "NextContinuationToken") == 0) keep(&page->next_cursor, text);
    if (strcmp(element, "IsTruncated") == 0) page->is_truncated = strcmp(text, "true") == 0;
    if (strcmp(element, "EncodingType") == 0) page->is_escaped = strcmp(text, "url") == 0;
    if (strcmp(element, "ListBucketResult") == 0) page->is_listing = true;
    if (strcmp(element, "Contents") != 0 || !entry->name) return;
    mn_listing_add(&page->entries, entry->name, entry->version, entry->bytes);
    *entry = (struct mn_object){0};
}

static void add_entries(struct page *page, const char *prefix, struct mn_listing *listing) {
    for (size_t i = 0; i < page->entries.count; i++) {
        const struct mn_object *entry = &page->entries.objects[i];
        for (char *c = entry->name; page->is_escaped && (c = strchr(c, '+'));) *c = ' ';
        char *key = page->is_escaped ? mn_url_unescape(entry->name, strlen(entry->name))
                                     : mn_copy_text(entry->name);
        /* A key that ends with a slash only marks a folder. */
        if (*key && key[strlen(key) - 1] != '/' && strncmp(key, prefix, strlen(prefix)) == 0)
            mn_listing_add(listing, mn_copy_text(key + strlen(prefix)),
                           mn_copy_text(entry->version), entry->bytes);
        free(key);
    }
}

static int fetch_page(const char *root, const char *prefix, const char *cursor, struct page *page,
                      struct mn_error *err) {
    char *start = mn_url_escape(prefix, ""), *token = mn_url_escape(cursor ? cursor : "", "");
    char *query = mn_format("%s%s%sencoding-type=url&list-type=2&prefix=%s",
                            cursor ? "continuation-token=" : "", token, cursor ? "&" : "", start);
    struct mn_http_response reply = {0};
    int code = ask((struct call){"GET", root, query, .is_on_bucket = true}, &reply, err);
    if (code == MN_OK && (!mn_xml_walk(reply.body, read_element, page) || !page->is_listing ||
                          (page->is_truncated && !page->next_cursor)))
        code = mn_fail(err, MN_EIO, "the server's answer is not an S3 listing");
    mn_http_response_release(&reply);
    free(query);
    free(token);
    free(start);
    return code;
}

static int list_page(const char *root, const char *name, char **cursor, struct mn_listing *listing,
                     struct mn_error *err) {
    char *folder = mn_url_join(root, name);
    struct page page = {0};
    int code = fetch_page(root, key_of(folder), *cursor, &page, err);
    if (code == MN_OK && !*cursor && !page.entries.count && !page.is_truncated && *key_of(folder))
        code = mn_fail(err, MN_STORE_MISSING, "it does not exist, as an object or as a folder");
    if (code == MN_OK) {
        add_entries(&page, key_of(folder), listing);
        keep(cursor, page.is_truncated ? page.next_cursor : NULL);
    }
    mn_listing_release(&page.entries);
    mn_object_release(&page.entry);
    free(page.next_cursor);
    free(folder);
    return code;
}

static int read_object(struct mn_download *sink, struct mn_error *err) {
    return ask((struct call){"GET", sink->object->location, .sink = sink}, NULL, err);
}

struct multipart {
    const char *location;
    const struct mn_upload *whole;
    char *id_query; /* uploadId=... */
    uint64_t part_bytes;
    size_t part_count;
    char **etags;
};

static int begin_multipart(struct multipart *multipart, struct mn_error *err) {
    struct mn_http_response reply = {0};
    struct call call = {"POST", multipart->location, "uploads=", .body = &(struct mn_upload){0},
                        .result = "UploadId"};
    int code = ask(call, &reply, err);
    char *id = code == MN_OK ? mn_xml_find(reply.body, "UploadId") : NULL;
    mn_http_response_release(&reply);
    if (code != MN_OK) return code;
    char *escaped = mn_url_escape(id, "");
    multipart->id_query = mn_format("uploadId=%s", escaped);
    free(escaped);
    free(id);
    return MN_OK;
}

/* The parts of an upload that is left open stay unseen, and are charged for. */
static void abandon_multipart(const struct multipart *multipart) {
    struct mn_error ignored;
    ask((struct call){.method = "DELETE", multipart->location, multipart->id_query}, NULL,
        &ignored);
}

static int ask_patiently(struct call call, struct mn_http_response *reply, struct mn_error *err) {
    struct mn_retry retry = {.is_patient = true};
    int code;
    do code = ask(call, reply, err);
    while (mn_retry(&retry, &code, err));
    return code;
}

static int send_part(void *context, size_t index, struct mn_error *err) {
    struct multipart *multipart = context;
    struct mn_upload part = {.fd = multipart->whole->fd, .offset = index * multipart->part_bytes};
    part.bytes = MN_MIN(multipart->part_bytes, multipart->whole->bytes - part.offset);
    char *query = mn_format("partNumber=%zu&%s", index + 1, multipart->id_query);
    struct mn_http_response reply = {0};
    int code =
        ask_patiently((struct call){"PUT", multipart->location, query, .body = &part}, &reply, err);
    if (code == MN_OK && (!reply.etag || strpbrk(reply.etag, "<&")))
        code = mn_fail(err, MN_EIO, "the server gave part %zu no sound ETag", index + 1);
    multipart->etags[index] = mn_copy_text(reply.etag);
    mn_http_response_release(&reply);
    free(query);
    return code;
}

static int complete_multipart(const struct multipart *multipart, struct mn_error *err) {
    char *text = NULL;
    size_t bytes = 0;
    FILE *stream = open_memstream(&text, &bytes);
    if (!stream) return mn_fail(err, MN_ENOMEM, "out of memory for a list of parts");
    fputs("<CompleteMultipartUpload>", stream);
    for (size_t i = 0; i < multipart->part_count; i++)
        fprintf(stream, "<Part><PartNumber>%zu</PartNumber><ETag>%s</ETag></Part>", i + 1,
                multipart->etags[i]);
    fputs("</CompleteMultipartUpload>", stream);
    fclose(stream);
    struct mn_upload body = {.text = text, .bytes = bytes};
    struct call call = {"POST", multipart->location, multipart->id_query, .body = &body,
                        .result = "CompleteMultipartUploadResult"};
    int code = ask_patiently(call, NULL, err);
    free(text);
    /* A try whose answer was lost may have completed the upload, or it may have been aborted. Only
     * sending it all again is right in both cases. */
    if (code == MN_STORE_MISSING) code = err->code = MN_ETIMEOUT;
    return code;
}

static int upload_object(const struct mn_upload *upload, const char *location,
                         struct mn_error *err) {
    if (upload->bytes <= LEAST_PART_BYTES)
        return ask((struct call){"PUT", location, .body = upload}, NULL, err);
    struct multipart multipart = {.location = location, .whole = upload};
    multipart.part_bytes = MN_MAX((uint64_t)LEAST_PART_BYTES, upload->bytes / MOST_PARTS + 1);
    multipart.part_count = (upload->bytes + multipart.part_bytes - 1) / multipart.part_bytes;
    MN_TRY(begin_multipart(&multipart, err));
    multipart.etags = mn_alloc(multipart.part_count, sizeof *multipart.etags);
    int code = mn_parallel_each(multipart.part_count, send_part, &multipart, err);
    if (code == MN_OK) code = complete_multipart(&multipart, err);
    if (code != MN_OK) abandon_multipart(&multipart);
    for (size_t i = 0; i < multipart.part_count; i++) free(multipart.etags[i]);
    free(multipart.etags);
    free(multipart.id_query);
    return code;
}

/* Beginning an upload takes the right to write, and makes no object. */
static int check_prefix(const char *location, struct mn_error *err) {
    char *probe = mn_url_join(location, ".monsoon-probe");
    struct multipart multipart = {.location = probe};
    int code = begin_multipart(&multipart, err);
    if (code == MN_OK) abandon_multipart(&multipart);
    free(multipart.id_query);
    free(probe);
    return code;
}

const struct mn_store_driver mn_store_s3 = {find_object, list_page, read_object, upload_object,
                                            check_prefix};
