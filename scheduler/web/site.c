#include "scheduler/web/site.h"
#include "scheduler/core.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <sodium.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/control/artifact_client.h"
#include "lib/control/control.h"
#include "lib/control/dashboard_token.h"
#include "lib/control/job_json.h"
#include "lib/control/measures.h"
#include "lib/control/node_json.h"
#include "lib/storage/redact.h"
#include "scheduler/web/assets.h"
#include "scheduler/web/metrics.h"

enum { KEPT_LINKS = 32, LINK_DIGITS = 48, ANSWER_MS = 2000, LINK_MS = 60000 };

/* Leave to download one file for a short while, since a browser's download can send no token. */
struct download_link {
    char text[LINK_DIGITS + 1];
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
    struct download_link links[KEPT_LINKS];
    size_t link_count; /* ever given */
};

/* One request. A step that fails sets `status` and `err`, and returns a code. */
struct call {
    struct mn_site *site;
    const struct mn_http_request *request;
    char *person;     /* NULL for the operator */
    uint64_t job;     /* in the path */
    const char *rest; /* of the path, after a route that ends with a slash */
    struct mn_http_reply reply;
    struct mn_error err;
};

#define REFUSE(call, http_status, ...)                                                             \
    ((call)->reply.status = (http_status), mn_fail(&(call)->err, MN_EINVAL, __VA_ARGS__))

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
    mn_artifacts_hang_up(site->artifacts);
    for (size_t i = 0; i < KEPT_LINKS; i++) free(site->links[i].name);
    free(site->host_names);
    free(site);
}

void mn_site_hurry(struct mn_site *site) {
    site->is_stopping = true;
}

/* If the core refuses, the call gets `refusal_status`. */
static int ask_core(struct call *call, Mn__Request *request, unsigned refusal_status,
                    const Mn__Response **response) {
    enum { LOOK_MS = 250 };
    struct mn_site *site = call->site;
    if (!site->control) MN_TRY(mn_control_open(&site->cluster, &site->control, &call->err));
    request->on_behalf_of = call->person;
    int code = MN_ETIMEOUT;
    for (int64_t deadline_ms = mn_now_ms() + ANSWER_MS;
         code == MN_ETIMEOUT && !site->is_stopping && mn_now_ms() < deadline_ms;)
        code =
            mn_control_ask(site->control, request, mn_now_ms() + LOOK_MS, -1, response, &call->err);
    if (code == MN_ETIMEOUT)
        return REFUSE(call, 503, "the scheduler is busy, starting or stopping; try again");
    if (code != MN_OK) call->reply.status = refusal_status;
    return code;
}

/* Leaves `value` alone if it is not given. */
static int read_number(struct call *call, const char *name, int64_t least, int64_t most,
                       uint64_t *value) {
    const char *text = mn_http_argument(call->request, name);
    int64_t number;
    if (!text || !*text) return MN_OK;
    if (!mn_parse_integer(text, &number) || number < least || number > most)
        return REFUSE(call, 400, "%s must be a whole number from %" PRId64 " to %" PRId64, name,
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

/* Takes over the body. */
static int reply_json(struct call *call, json_t *body) {
    call->reply = json_reply(200, body);
    return MN_OK;
}

/* Who may see and do what.
 *
 * A token travels in a header, never in a cookie, so a browser cannot be made to send it on another
 * site's behalf. The checks of Host and Origin are a second fence. */

static bool is_listed(const char *list, const char *name, size_t length) {
    while (*(list += strspn(list, ", "))) {
        size_t listed = strcspn(list, ", ");
        if (listed == length && strncasecmp(list, name, length) == 0) return true;
        list += listed;
    }
    return false;
}

/* A site that points a name of its own at this machine (DNS rebinding) shows in the Host header. A
 * number cannot be pointed anywhere. */
static bool is_our_host(const struct mn_site *site, const char *host) {
    bool is_bracketed = *host == '[';
    host += is_bracketed;
    size_t length = strcspn(host, is_bracketed ? "]" : ":");
    char number[INET6_ADDRSTRLEN + 1];
    struct in6_addr ignored;
    snprintf(number, sizeof number, "%.*s", (int)length, host);
    if (inet_pton(is_bracketed ? AF_INET6 : AF_INET, number, &ignored) == 1) return true;
    return is_listed(site->host_names, host, length - (length > 0 && host[length - 1] == '.'));
}

static bool is_origin_of(const char *origin, const char *host) {
    const char *authority = strstr(origin, "://");
    return host && authority && strcasecmp(authority + 3, host) == 0;
}

static int check_source(struct call *call) {
    const char *host = mn_http_header(call->request, "Host");
    const char *origin = mn_http_header(call->request, "Origin");
    if (host && !is_our_host(call->site, host))
        return REFUSE(call, 403,
                      "the scheduler does not know itself as \"%.200s\"; use its address, or "
                      "start it with that name in --http-names",
                      host);
    if (origin && !is_origin_of(origin, host))
        return REFUSE(call, 403, "requests from the pages of other sites are refused");
    return MN_OK;
}

static const char *bearer_token(const struct mn_http_request *request) {
    static const char scheme[] = "Bearer ";
    const char *value = mn_http_header(request, "Authorization");
    if (!value || strncasecmp(value, scheme, strlen(scheme)) != 0) return NULL;
    return value + strlen(scheme) + strspn(value + strlen(scheme), " ");
}

static int identify(struct call *call, const char *token) {
    const struct mn_cluster *cluster = &call->site->cluster;
    if (!token)
        return REFUSE(call, 401,
                      "send \"Authorization: Bearer TOKEN\"; `monsoon dashboard --token` prints "
                      "yours");
    if (mn_dashboard_token_fits(token, cluster->member.public_key, cluster)) return MN_OK;

    /* Asked each time, so that a revocation holds at once. */
    const Mn__Response *response;
    if (strlen(token) == MN_TOKEN_DIGITS) {
        MN_TRY(ask_core(call, MN_REQUEST(LIST_PEOPLE, list_people, true), 500, &response));
        for (size_t i = 0; i < response->people->n_people; i++) {
            const Mn__Person *person = response->people->people[i];
            if (!person->public_key || !mn_dashboard_token_fits(token, person->public_key, cluster))
                continue;
            if (person->is_read_only) return REFUSE(call, 403, MN_BEYOND_READERS_RIGHTS);
            call->person = mn_copy_text(person->name);
            return MN_OK;
        }
    }
    return REFUSE(call, 401, "this token is not of this cluster, or has been revoked");
}

static int find_job(struct call *call, bool wants_details, const Mn__JobStatus **status) {
    Mn__Watch watch = {MN_MESSAGE(watch), .job = call->job, .notes_seen = UINT64_MAX,
                       .has_wants_details = true, .wants_details = wants_details};
    const Mn__Response *response;
    MN_TRY(ask_core(call, MN_REQUEST(WATCH, watch, &watch), 404, &response));
    *status = response->job;
    return MN_OK;
}

static bool owns(const struct call *call, const Mn__JobStatus *status) {
    return !call->person || strcmp(call->person, status->user) == 0;
}

static int check_own_job(struct call *call) {
    const Mn__JobStatus *status;
    MN_TRY(find_job(call, false, &status));
    if (owns(call, status)) return MN_OK;
    return REFUSE(call, 403, "job %" PRIu64 " belongs to %s", call->job, status->user);
}

enum { STATES = MN__JOB_STATUS__STATE__CANCELLED + 1, DEFAULT_PAGE = 50, LARGEST_PAGE = 500 };

static int answer_me(struct call *call) {
    return reply_json(
        call, json_pack("{so ss}", "user", mn_json_text(call->person), "version", MN_VERSION));
}

static int answer_nodes(struct call *call) {
    const Mn__Response *response;
    MN_TRY(ask_core(call, MN_REQUEST(LIST_NODES, list_nodes, true), 500, &response));
    return reply_json(call, mn_nodes_json(response->nodes));
}

static int answer_queues(struct call *call) {
    const Mn__Response *response;
    MN_TRY(ask_core(call, MN_REQUEST(LIST_QUEUES, list_queues, true), 500, &response));
    json_t *list = json_array();
    for (size_t i = 0; i < response->queues->n_queues; i++)
        json_array_append_new(list, mn_queue_json(response->queues->queues[i]));
    return reply_json(call, list);
}

static char *filter(const struct call *call, const char *name) {
    const char *text = mn_http_argument(call->request, name);
    return text && *text ? (char *)text : NULL;
}

/* `query->states` has room for them all. */
static int read_states(struct call *call, Mn__JobQuery *query) {
    bool is_wanted[STATES] = {false};
    for (const char *word = filter(call, "state"); word && *word; word += strspn(word, ",")) {
        size_t length = strcspn(word, ",");
        int state = 0;
        while (state < STATES && (strlen(mn_job_state_name(state)) != length ||
                                  strncmp(mn_job_state_name(state), word, length) != 0))
            state++;
        if (state == STATES)
            return REFUSE(call, 400,
                          "\"%.*s\" is not one of queued, running, succeeded, failed, cancelled",
                          (int)length, word);
        if (!is_wanted[state]) query->states[query->n_states++] = state;
        is_wanted[state] = true;
        word += length;
    }
    return MN_OK;
}

static int answer_jobs(struct call *call) {
    Mn__JobStatus__State states[STATES];
    uint64_t limit = DEFAULT_PAGE;
    Mn__JobQuery query = {MN_MESSAGE(job_query),
                          .user = filter(call, "user"),
                          .queue = filter(call, "queue"),
                          .name = filter(call, "name"),
                          .has_limit = true,
                          .states = states};
    MN_TRY(read_states(call, &query));
    MN_TRY(read_number(call, "before", 1, INT64_MAX, &query.before));
    MN_TRY(read_number(call, "limit", 1, LARGEST_PAGE, &limit));
    query.has_before = query.before != 0;
    query.limit = (uint32_t)limit;
    const Mn__Response *response;
    MN_TRY(ask_core(call, MN_REQUEST(LIST_JOBS, list_jobs, &query), 400, &response));

    const Mn__JobList *list = response->jobs;
    json_t *jobs = json_array(), *counts = json_object();
    for (size_t i = 0; i < list->n_jobs; i++)
        json_array_append_new(jobs, mn_job_json(list->jobs[i]));
    for (size_t state = 0; state < list->n_counts; state++)
        json_object_set_new(counts, mn_job_state_name(state),
                            json_integer((json_int_t)list->counts[state]));
    json_t *next = list->older && list->n_jobs
                       ? json_sprintf("%" PRIu64, list->jobs[list->n_jobs - 1]->id)
                       : json_null();
    return reply_json(call,
                      json_pack("{so sI so so}", "jobs", jobs, "older", (json_int_t)list->older,
                                "next_before", next, "counts", counts));
}

static int reply_with_job(struct call *call, const Mn__JobStatus *status) {
    json_t *job = mn_job_json(status);
    bool is_running = status->state == MN__JOB_STATUS__STATE__RUNNING;
    json_object_set_new(job, "is_yours", json_boolean(owns(call, status)));
    json_object_set_new(job, "is_saving",
                        json_boolean(is_running && status->saves_done < status->saves_asked));
    return reply_json(call, job);
}

static int answer_job(struct call *call) {
    const Mn__JobStatus *status;
    MN_TRY(find_job(call, true, &status));
    return reply_with_job(call, status);
}

static int act(struct call *call, Mn__Request *request) {
    const Mn__Response *response;
    MN_TRY(check_own_job(call));
    MN_TRY(ask_core(call, request, 409, &response));
    return reply_with_job(call, response->job);
}

static int answer_save(struct call *call) {
    return act(call, MN_REQUEST(SAVE, save, call->job));
}

static int answer_cancel(struct call *call) {
    return act(call, MN_REQUEST(CANCEL, cancel, call->job));
}

static json_t *point_json(const Mn__Stretch *stretch) {
    json_t *point =
        json_pack("{sI sI sI}", "iteration", (json_int_t)stretch->end_iteration - 1, "time_ms",
                  (json_int_t)stretch->end_ms, "steps", (json_int_t)stretch->tickets);
    struct mn_measures measures = mn_measures_of(stretch);
    for (const struct mn_measure *item = measures.items; item < measures.items + MN_MEASURES;
         item++)
        json_object_set_new(point, item->field, mn_json_real(item->is_known, item->value));
    return point;
}

static json_t *test_json(const Mn__Finding *test) {
    json_t *scores = json_object();
    for (size_t i = 0; i < test->n_scores; i++) {
        json_t *name = mn_json_text(test->scores[i]->name);
        json_object_set_new(scores, json_string_value(name),
                            mn_json_real(true, test->scores[i]->value));
        json_decref(name);
    }
    return json_pack("{sI sI so}", "iteration", (json_int_t)test->iteration, "time_ms",
                     (json_int_t)test->time_ms, "scores", scores);
}

static json_t *rank_json(size_t rank, const Mn__RankTimes *spent) {
    double per_ms = 1000.0 * (double)spent->tickets;
    return json_pack("{sI sI sf sf sf}", "rank", (json_int_t)rank, "steps",
                     (json_int_t)spent->tickets, "data_ms", (double)spent->times->data_us / per_ms,
                     "compute_ms", (double)spent->times->compute_us / per_ms, "network_ms",
                     (double)spent->times->network_us / per_ms);
}

static int answer_chart(struct call *call) {
    const Mn__JobStatus *status;
    Mn__Chart *chart;
    MN_TRY(find_job(call, false, &status));
    MN_TRY(mn_chart_store_read(call->site->charts, call->job, &chart, &call->err));
    json_t *points = json_array(), *tests = json_array(), *ranks = json_array();
    for (size_t i = 0; chart && i < chart->n_stretches; i++)
        json_array_append_new(points, point_json(chart->stretches[i]));
    for (size_t i = 0; chart && i < chart->n_tests; i++)
        json_array_append_new(tests, test_json(chart->tests[i]));
    for (size_t i = 0; chart && i < chart->n_ranks; i++)
        if (chart->ranks[i]->tickets) json_array_append_new(ranks, rank_json(i, chart->ranks[i]));
    mn_message_free(chart);
    return reply_json(call,
                      json_pack("{so so so}", "points", points, "tests", tests, "ranks", ranks));
}

/* A job's log and outputs come from the artifact store, and are for its owner and the operator. */
static int dial_artifact(struct call *call) {
    struct mn_site *site = call->site;
    if (site->is_stopping) return REFUSE(call, 503, "the scheduler is stopping");
    return site->artifacts
               ? MN_OK
               : mn_artifacts_dial(&site->cluster, ANSWER_MS, &site->artifacts, &call->err);
}

static int check_answer(struct call *call, int code, unsigned refusal_status) {
    if (code != MN_OK) call->reply.status = code == MN_ETIMEOUT ? 503 : refusal_status;
    return code;
}

static void add_line(void *lines, const struct mn_log_line *line) {
    json_array_append_new(lines,
                          json_pack("{sI so so}", "time_ms", (json_int_t)line->time_ms, "rank",
                                    line->rank < 0 ? json_null() : json_integer(line->rank), "text",
                                    mn_json_text(line->text)));
}

static int answer_log(struct call *call) {
    struct mn_log_reader reader = {.job = call->job};
    MN_TRY(read_number(call, "cursor", 0, INT64_MAX, &reader.cursor));
    MN_TRY(read_number(call, "tail_bytes", 1, INT64_MAX, &reader.tail_bytes));
    MN_TRY(check_own_job(call));
    MN_TRY(dial_artifact(call));
    json_t *lines = json_array();
    int code = mn_artifacts_read_log(call->site->artifacts, &reader, add_line, lines, &call->err);
    if (code != MN_OK) json_decref(lines);
    MN_TRY(check_answer(call, code, 400));
    return reply_json(call, json_pack("{so so sb sb}", "lines", lines, "cursor",
                                      json_sprintf("%" PRIu64, reader.cursor), "at_end",
                                      reader.is_at_end, "complete", reader.is_complete));
}

static json_t *location_json(const char *location) {
    if (!location) return json_null();
    char *redacted = mn_redact(location);
    json_t *text = mn_json_text(redacted);
    free(redacted);
    return text;
}

static json_t *snapshots_json(const Mn__Chart *chart) {
    json_t *list = json_array();
    for (size_t i = 0; chart && i < chart->n_saves; i++) {
        const Mn__Finding *save = chart->saves[i];
        json_array_append_new(
            list, json_pack("{sI sI so}", "iteration", (json_int_t)save->iteration, "time_ms",
                            (json_int_t)save->time_ms, "path", location_json(save->saved_model)));
    }
    return list;
}

static json_t *files_json(const struct mn_artifact_listing *listing) {
    json_t *list = json_array();
    for (size_t i = 0; i < listing->count; i++) {
        const Mn__KeptFile *file = listing->files[i];
        json_array_append_new(list, json_pack("{so sI sI so}", "name", mn_json_text(file->name),
                                              "bytes", (json_int_t)file->bytes, "time_ms",
                                              (json_int_t)file->time_ms, "location",
                                              location_json(file->location)));
    }
    return list;
}

static int answer_files(struct call *call) {
    MN_TRY(check_own_job(call));
    MN_TRY(dial_artifact(call));
    struct mn_artifact_listing listing = {0};
    int code = mn_artifacts_list(call->site->artifacts,
                                 (struct mn_artifact_place){call->job, MN__SHELF__OUTPUTS},
                                 &listing, &call->err);
    if (check_answer(call, code, 500) == MN_OK) {
        /* A chart that cannot be read is no reason to withhold the files. */
        Mn__Chart *chart;
        mn_chart_store_read(call->site->charts, call->job, &chart, &call->err);
        reply_json(call, json_pack("{so so}", "files", files_json(&listing), "snapshots",
                                   snapshots_json(chart)));
        mn_message_free(chart);
    }
    mn_artifact_listing_release(&listing);
    return code;
}

struct download {
    struct mn_artifacts_download source;
    struct mn_site *site;
    Mn__KeptFile file;
    uint8_t *chunk; /* a copy, since other requests use the line meanwhile */
    size_t chunk_bytes, sent_bytes;
};

static int next_chunk(struct download *download, struct mn_error *err) {
    ProtobufCBinaryData chunk = {0};
    MN_TRY(mn_artifacts_read(download->site->artifacts, &download->source, &chunk, err));
    free(download->chunk);
    download->chunk = chunk.len ? mn_copy_bytes(chunk.data, chunk.len) : NULL;
    download->chunk_bytes = chunk.len;
    download->sent_bytes = 0;
    return MN_OK;
}

/* If the file is damaged or replaced, the body falls short of its length, which clients report. */
static ssize_t read_download(void *context, uint64_t offset, char *buffer, size_t room) {
    (void)offset;
    struct download *download = context;
    struct mn_error err;
    if (download->sent_bytes == download->chunk_bytes &&
        (download->source.is_done || download->site->is_stopping ||
         next_chunk(download, &err) != MN_OK || !download->chunk))
        return -1;
    size_t bytes = MN_MIN(room, download->chunk_bytes - download->sent_bytes);
    memcpy(buffer, download->chunk + download->sent_bytes, bytes);
    download->sent_bytes += bytes;
    return (ssize_t)bytes;
}

static void close_download(void *context) {
    struct download *download = context;
    free(download->chunk);
    free(download->file.name);
    free(download);
}

static int send_file(struct call *call, uint64_t job, const char *name) {
    MN_TRY(dial_artifact(call));
    struct download *download = mn_alloc(1, sizeof *download);
    *download = (struct download){{{job, MN__SHELF__OUTPUTS}, .file = &download->file},
                                  call->site,
                                  .file = {MN_MESSAGE(kept_file), .name = mn_copy_text(name)}};
    int code = check_answer(call, next_chunk(download, &call->err), 404);
    if (code != MN_OK) {
        close_download(download);
        return code;
    }
    call->reply = (struct mn_http_reply){200, "application/octet-stream", download->source.bytes,
                                         .stream = {download, read_download, close_download},
                                         .file_name = mn_copy_text(mn_path_name(name))};
    return MN_OK;
}

static int answer_file(struct call *call) {
    MN_TRY(check_own_job(call));
    return send_file(call, call->job, call->rest);
}

static int answer_link(struct call *call) {
    MN_TRY(check_own_job(call));
    struct download_link *link = &call->site->links[call->site->link_count++ % KEPT_LINKS];
    free(link->name);
    *link = (struct download_link){"", mn_now_ms() + LINK_MS, call->job, mn_copy_text(call->rest)};
    uint8_t secret[LINK_DIGITS / 2];
    randombytes_buf(secret, sizeof secret);
    sodium_bin2hex(link->text, sizeof link->text, secret, sizeof secret);
    return reply_json(call, json_pack("{so}", "url", json_sprintf("/download/%s", link->text)));
}

static int answer_download(struct call *call) {
    for (size_t i = 0; strlen(call->rest) == LINK_DIGITS && i < KEPT_LINKS; i++) {
        const struct download_link *link = &call->site->links[i];
        if (mn_now_ms() < link->expires_ms &&
            sodium_memcmp(link->text, call->rest, LINK_DIGITS) == 0)
            return send_file(call, link->job, link->name);
    }
    return REFUSE(call, 404, "this link has expired; download the file from the job's page");
}

static int ask_for_metrics(void *call, Mn__Request *request, const Mn__Response **response) {
    return ask_core(call, request, 500, response);
}

static int answer_metrics(struct call *call) {
    char *text;
    size_t bytes;
    MN_TRY(mn_metrics_collect(ask_for_metrics, call, call->site->charts, &text, &bytes));
    call->reply = (struct mn_http_reply){200, "text/plain; version=0.0.4; charset=utf-8", bytes,
                                         .text = text};
    return MN_OK;
}

struct route {
    const char *method;
    const char *pattern; /* '#' is a job's id, and a last '*' is the rest */
    int (*answer)(struct call *call);
    bool is_open; /* it needs no token */
};

/* A scheduler that answers is both healthy and ready. */
static int answer_probe(struct call *call) {
    Mn__JobQuery query = {MN_MESSAGE(job_query), .has_before = true, .before = 1};
    const Mn__Response *response;
    MN_TRY(ask_core(call, MN_REQUEST(LIST_JOBS, list_jobs, &query), 503, &response));
    call->reply = (struct mn_http_reply){200, "text/plain", 3, .constant = "ok\n"};
    return MN_OK;
}

static const struct route routes[] = {
    {"GET", "/healthz", answer_probe, true},
    {"GET", "/readyz", answer_probe, true},
    {"GET", "/metrics", answer_metrics, false},
    {"GET", "/api/v1/me", answer_me, false},
    {"GET", "/api/v1/nodes", answer_nodes, false},
    {"GET", "/api/v1/queues", answer_queues, false},
    {"GET", "/api/v1/jobs", answer_jobs, false},
    {"GET", "/api/v1/jobs/#", answer_job, false},
    {"GET", "/api/v1/jobs/#/chart", answer_chart, false},
    {"GET", "/api/v1/jobs/#/log", answer_log, false},
    {"GET", "/api/v1/jobs/#/files", answer_files, false},
    {"GET", "/api/v1/jobs/#/files/*", answer_file, false},
    {"POST", "/api/v1/jobs/#/links/*", answer_link, false},
    {"POST", "/api/v1/jobs/#/save", answer_save, false},
    {"POST", "/api/v1/jobs/#/cancel", answer_cancel, false},
    {"GET", "/download/*", answer_download, true},
};

static bool matches(const char *pattern, struct call *call) {
    const char *path = call->request->path;
    for (; *pattern && *pattern != '*'; pattern++) {
        size_t digits = strspn(path, "0123456789");
        if (*pattern == '#' ? digits == 0 || digits > 18 : *pattern != *path) return false;
        if (*pattern == '#') call->job = strtoull(path, NULL, 10);
        path += *pattern == '#' ? digits : 1;
    }
    call->rest = path;
    return (*pattern == '*') == (*path != '\0');
}

static int check_method(struct call *call, const char *allowed) {
    const char *method = call->request->method;
    if (strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, allowed) == 0) return MN_OK;
    call->reply.allow = allowed;
    return REFUSE(call, 405, "this address takes %s", allowed);
}

/* The page holds no data, and is sent even with a refusal: it may have a token from an earlier
 * visit, and otherwise asks for one. */
static int send_asset(struct call *call, const struct mn_asset *asset) {
    MN_TRY(check_method(call, "GET"));
    unsigned status = 200;
    if (strcmp(asset->path, "/") == 0) {
        const char *token = mn_http_argument(call->request, "token");
        if (identify(call, token ? token : bearer_token(call->request)) != MN_OK)
            status = call->reply.status;
    }
    call->reply = (struct mn_http_reply){status, asset->type, (uint64_t)(asset->end - asset->start),
                                         .constant = asset->start};
    return MN_OK;
}

static int dispatch(struct call *call) {
    MN_TRY(check_source(call));
    const struct mn_asset *asset = mn_asset_at(call->request->path);
    if (asset) return send_asset(call, asset);
    const struct route *route = NULL;
    for (size_t i = 0; !route && i < MN_COUNT(routes); i++)
        if (matches(routes[i].pattern, call)) route = &routes[i];
    if (!route || !route->is_open) MN_TRY(identify(call, bearer_token(call->request)));
    if (!route) return REFUSE(call, 404, "there is nothing at this address");
    MN_TRY(check_method(call, route->method));
    return route->answer(call);
}

struct mn_http_reply mn_site_answer(void *context, const struct mn_http_request *request) {
    struct call call = {context, request, .reply.status = 500};
    if (dispatch(&call) != MN_OK) {
        const char *allow = call.reply.allow;
        call.reply =
            json_reply(call.reply.status, json_pack("{so}", "error", mn_json_text(call.err.text)));
        call.reply.allow = allow;
    }
    free(call.person);
    return call.reply;
}
