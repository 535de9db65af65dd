#include "scheduler/web/site.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/control/job_json.h"
#include "scheduler/web/assets.h"
#include "scheduler/web/parts.h"

struct route {
    const char *method;
    const char *pattern; /* '#' is a job's id, and a last '*' is the rest */
    mn_route *answer;
    bool is_open; /* it needs no token */
};

/* A scheduler that answers is both healthy and ready. */
static int answer_probe(struct mn_visit *visit) {
    Mn__JobQuery query = {MN_MESSAGE(job_query), .has_before = true, .before = 1};
    const Mn__Response *response;
    MN_TRY(mn_visit_ask(visit, MN_REQUEST(LIST_JOBS, list_jobs, &query), 503, &response));
    visit->reply = (struct mn_http_reply){200, "text/plain", 3, .constant = "ok\n"};
    return MN_OK;
}

static const struct route routes[] = {
    {"GET", "/healthz", answer_probe, true},
    {"GET", "/readyz", answer_probe, true},
    {"GET", "/metrics", mn_api_metrics, false},
    {"GET", "/api/v1/me", mn_api_me, false},
    {"GET", "/api/v1/nodes", mn_api_nodes, false},
    {"GET", "/api/v1/queues", mn_api_queues, false},
    {"GET", "/api/v1/jobs", mn_api_jobs, false},
    {"GET", "/api/v1/jobs/#", mn_api_job, false},
    {"GET", "/api/v1/jobs/#/chart", mn_api_chart, false},
    {"GET", "/api/v1/jobs/#/log", mn_api_log, false},
    {"GET", "/api/v1/jobs/#/files", mn_api_files, false},
    {"GET", "/api/v1/jobs/#/files/*", mn_api_file, false},
    {"POST", "/api/v1/jobs/#/links/*", mn_api_link, false},
    {"POST", "/api/v1/jobs/#/save", mn_api_save, false},
    {"POST", "/api/v1/jobs/#/cancel", mn_api_cancel, false},
    {"GET", "/download/*", mn_api_pass, true},
};

struct mn_site *mn_site_new(const struct mn_cluster *cluster, const char *host_names,
                            struct mn_chart_store *charts) {
    struct mn_site *site = mn_alloc(1, sizeof *site);
    site->cluster = *cluster;
    site->host_names = mn_copy_text(host_names);
    site->charts = charts;
    struct mn_address *scheduler = &site->cluster.scheduler_address;
    if (mn_address_is_any(scheduler))
        snprintf(scheduler->host, sizeof scheduler->host, "%s",
                 strchr(scheduler->host, ':') ? "::1" : "127.0.0.1");
    return site;
}

void mn_site_free(struct mn_site *site) {
    if (!site) return;
    mn_control_close(site->control);
    if (site->artifacts) mn_artifacts_hang_up(site->artifacts);
    for (size_t i = 0; i < MN_PASSES; i++) free(site->passes[i].name);
    free(site->host_names);
    free(site);
}

void mn_site_hurry(struct mn_site *site) {
    site->is_stopping = true;
}

int mn_visit_ask(struct mn_visit *visit, Mn__Request *request, unsigned refusal_status,
                 const Mn__Response **response) {
    enum { LOOK_MS = 250 };
    struct mn_site *site = visit->site;
    if (!site->control) MN_TRY(mn_control_open(&site->cluster, &site->control, &visit->err));
    request->on_behalf_of = visit->person;
    int code = MN_ETIMEOUT;
    for (int64_t deadline_ms = mn_now_ms() + MN_ANSWER_MS;
         code == MN_ETIMEOUT && !site->is_stopping && mn_now_ms() < deadline_ms;)
        code = mn_control_ask(site->control, request, mn_now_ms() + LOOK_MS, -1, response,
                              &visit->err);
    if (code == MN_ETIMEOUT)
        return mn_refuse(visit, 503, "the scheduler is busy, starting or stopping; try again");
    if (code != MN_OK) visit->reply.status = refusal_status;
    return code;
}

int mn_visit_number(struct mn_visit *visit, const char *name, int64_t least, int64_t most,
                    uint64_t *value) {
    const char *text = mn_http_argument(visit->request, name);
    int64_t number;
    if (!text || !*text) return MN_OK;
    if (!mn_parse_integer(text, &number) || number < least || number > most)
        return mn_refuse(visit, 400, "%s must be a whole number from %" PRId64 " to %" PRId64, name,
                         least, most);
    *value = (uint64_t)number;
    return MN_OK;
}

static struct mn_http_reply json_reply(unsigned status, json_t *body) {
    char *text = json_dumps(body, JSON_COMPACT | JSON_REAL_PRECISION(9));
    json_decref(body);
    if (!text) abort();
    size_t bytes = strlen(text);
    text[bytes] = '\n';
    return (struct mn_http_reply){status, "application/json", bytes + 1, .text = text};
}

int mn_visit_reply(struct mn_visit *visit, json_t *body) {
    visit->reply = json_reply(200, body);
    return MN_OK;
}

static bool matches(const char *pattern, struct mn_visit *visit) {
    const char *path = visit->request->path;
    for (; *pattern && *pattern != '*'; pattern++) {
        size_t digits = strspn(path, "0123456789");
        if (*pattern == '#' ? digits == 0 || digits > 18 : *pattern != *path) return false;
        if (*pattern == '#') visit->job = strtoull(path, NULL, 10);
        path += *pattern == '#' ? digits : 1;
    }
    visit->rest = path;
    return (*pattern == '*') == (*path != '\0');
}

static int check_method(struct mn_visit *visit, const char *allowed) {
    const char *method = visit->request->method;
    if (strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, allowed) == 0) return MN_OK;
    visit->reply.allow = allowed;
    return mn_refuse(visit, 405, "this address takes %s", allowed);
}

/* The page holds no data, and is sent even with a refusal: it may have a token from an earlier
 * visit, and otherwise asks for one. */
static int send_asset(struct mn_visit *visit, const struct mn_asset *asset) {
    MN_TRY(check_method(visit, "GET"));
    unsigned status = 200;
    if (strcmp(asset->path, "/") == 0) {
        const char *token = mn_http_argument(visit->request, "token");
        if (mn_access_identify(visit, token ? token : mn_access_bearer(visit->request)) != MN_OK)
            status = visit->reply.status;
    }
    visit->reply = (struct mn_http_reply){
        status, asset->type, (uint64_t)(asset->end - asset->start), .constant = asset->start};
    return MN_OK;
}

static int dispatch(struct mn_visit *visit) {
    MN_TRY(mn_access_check_source(visit));
    const struct mn_asset *asset = mn_asset_at(visit->request->path);
    if (asset) return send_asset(visit, asset);
    const struct route *route = NULL;
    for (size_t i = 0; !route && i < MN_COUNT(routes); i++)
        if (matches(routes[i].pattern, visit)) route = &routes[i];
    if (!route || !route->is_open)
        MN_TRY(mn_access_identify(visit, mn_access_bearer(visit->request)));
    if (!route) return mn_refuse(visit, 404, "there is nothing at this address");
    MN_TRY(check_method(visit, route->method));
    return route->answer(visit);
}

struct mn_http_reply mn_site_answer(void *context, const struct mn_http_request *request) {
    struct mn_visit visit = {context, request, .reply.status = 500};
    if (dispatch(&visit) != MN_OK) {
        const char *allow = visit.reply.allow;
        visit.reply = json_reply(visit.reply.status,
                                 json_pack("{so}", "error", mn_json_text(visit.err.text)));
        visit.reply.allow = allow;
    }
    free(visit.person);
    return visit.reply;
}
