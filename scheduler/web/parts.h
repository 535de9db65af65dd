/* What the files behind site.h share. */
#pragma once

#include <jansson.h>
#include <stdatomic.h>

#include "lib/control/artifact_client.h"
#include "lib/control/control.h"
#include "scheduler/web/site.h"

enum { MN_PASSES = 32, MN_PASS_DIGITS = 48, MN_ANSWER_MS = 2000 };

/* Leave to download one file for a short while, since a browser's download can send no token. */
struct mn_download_pass {
    char text[MN_PASS_DIGITS + 1];
    int64_t expires_ms;
    uint64_t job;
    char *name;
};

struct mn_site {
    struct mn_cluster cluster;
    char *host_names;
    struct mn_chart_store *charts;
    atomic_bool is_stopping;
    struct mn_control *control; /* these two are opened at first use */
    struct mn_artifact_client *artifacts;
    struct mn_download_pass passes[MN_PASSES];
    size_t pass_count; /* ever given */
};

/* One request. A step that fails sets `status` and `err`, and returns a code. */
struct mn_visit {
    struct mn_site *site;
    const struct mn_http_request *request;
    char *person;     /* NULL for the operator */
    uint64_t job;     /* in the path */
    const char *rest; /* of the path, after a route that ends with a slash */
    struct mn_http_reply reply;
    struct mn_error err;
};

#define mn_refuse(visit, http_status, ...)                                                         \
    ((visit)->reply.status = (http_status), mn_fail(&(visit)->err, MN_EINVAL, __VA_ARGS__))

/* site.c. If the core refuses, the visit gets `refusal_status`. */
int mn_visit_ask(struct mn_visit *visit, Mn__Request *request, unsigned refusal_status,
                 const Mn__Response **response);
int mn_visit_number(struct mn_visit *visit, const char *name, int64_t least, int64_t most,
                    uint64_t *value); /* leaves `value` alone if it is not given */
int mn_visit_reply(struct mn_visit *visit, json_t *body); /* takes it over */

/* access.c */
int mn_access_check_source(struct mn_visit *visit);
int mn_access_identify(struct mn_visit *visit, const char *token);
const char *mn_access_bearer(const struct mn_http_request *request);

/* Finds the visit's job; and for the second, checks that the visitor may act on it. */
int mn_access_find_job(struct mn_visit *visit, bool wants_details, const Mn__JobStatus **status);
int mn_access_own_job(struct mn_visit *visit);
bool mn_access_owns(const struct mn_visit *visit, const Mn__JobStatus *status);

/* The routes. */
typedef int mn_route(struct mn_visit *visit);
mn_route mn_api_me, mn_api_nodes, mn_api_queues, mn_api_jobs, mn_api_job, mn_api_save,
    mn_api_cancel;                                                        /* api.c */
mn_route mn_api_chart;                                                    /* api_chart.c */
mn_route mn_api_log, mn_api_files, mn_api_file, mn_api_link, mn_api_pass; /* api_files.c */
mn_route mn_api_metrics;                                                  /* metrics.c */
