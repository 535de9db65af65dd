/* One HTTP exchange through libcurl, which is loaded at first use. Each thread keeps its
 * connections open between exchanges. */
#pragma once

#include "lib/storage/driver.h"

enum { MN_HTTP_MOST_HEADERS = 6 };

struct mn_http_call {
    const char *method, *url;
    const char *headers[MN_HTTP_MOST_HEADERS]; /* any may be NULL */
    const struct mn_upload *body;
    const char *form;         /* a body instead that a signature covers */
    struct mn_download *sink; /* takes the body of a success; otherwise the reply holds it */
    bool asks_range; /* the sink's offset goes in a Range header, and its version is checked */
    bool wants_no_body;
    bool is_web;                                     /* follow redirects, and use ~/.netrc */
    bool negotiates;                                 /* SPNEGO, with the user's Kerberos ticket */
    const char *signing_scope, *key_id, *secret_key; /* Amazon's signature, version 4 */
    const char *authority_file;                      /* certificates to trust */
};

/* The headers are those of the last answer, and NULL if it had none. */
struct mn_http_response {
    long status;
    char *etag, *last_modified, *date, *location, *type, *length, *range, *region, *retry_after;
    char *body; /* ends with a NUL; never NULL after a success */
    size_t body_bytes;
    char *url; /* the one that answered, after any redirects */
};

/* Succeeds whatever the status. A failure that may pass is MN_ETIMEOUT. The reply must be zeroed or
 * used before, and released whatever happens. */
int mn_http_exchange(const struct mn_http_call *request, struct mn_http_response *reply,
                     struct mn_error *err);
void mn_http_response_release(struct mn_http_response *reply);

/* MN_OK for a status of success; otherwise MN_STORE_MISSING, MN_STORE_DENIED, MN_ETIMEOUT or
 * MN_EIO. `detail` is the server's explanation, or NULL. A Retry-After delays the next try. */
int mn_http_judge(const struct mn_http_response *reply, const char *detail, struct mn_error *err);

/* The size of the whole object that the reply is about, or MN_UNKNOWN_BYTES. */
uint64_t mn_http_object_bytes(const struct mn_http_response *reply);

/* What tells this state of the object from any other, or NULL. Free it. */
char *mn_http_version(const struct mn_http_response *reply);
