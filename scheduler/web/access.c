/* Who may see and do what.
 *
 * A token travels in a header, never in a cookie, so a browser cannot be made to send it on another
 * site's behalf. The checks of Host and Origin are a second fence. */
#include <arpa/inet.h>
#include <inttypes.h>
#include <string.h>
#include <strings.h>

#include "lib/base/text.h"
#include "lib/control/dashboard_token.h"
#include "scheduler/web/parts.h"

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

int mn_access_check_source(struct mn_visit *visit) {
    const char *host = mn_http_header(visit->request, "Host");
    const char *origin = mn_http_header(visit->request, "Origin");
    if (host && !is_our_host(visit->site, host))
        return mn_refuse(visit, 403,
                         "the scheduler does not know itself as \"%.200s\"; use its address, or "
                         "start it with that name in --http-names",
                         host);
    if (origin && !is_origin_of(origin, host))
        return mn_refuse(visit, 403, "requests from the pages of other sites are refused");
    return MN_OK;
}

const char *mn_access_bearer(const struct mn_http_request *request) {
    static const char scheme[] = "Bearer ";
    const char *value = mn_http_header(request, "Authorization");
    if (!value || strncasecmp(value, scheme, strlen(scheme)) != 0) return NULL;
    return value + strlen(scheme) + strspn(value + strlen(scheme), " ");
}

int mn_access_identify(struct mn_visit *visit, const char *token) {
    const struct mn_cluster *cluster = &visit->site->cluster;
    if (!token)
        return mn_refuse(visit, 401,
                         "send \"Authorization: Bearer TOKEN\"; `monsoon dashboard --token` prints "
                         "yours");
    if (mn_dashboard_token_fits(token, cluster->member.public_key, cluster)) return MN_OK;

    /* Asked each time, so that a revocation holds at once. */
    const Mn__Response *response;
    if (strlen(token) == MN_TOKEN_DIGITS) {
        MN_TRY(mn_visit_ask(visit, MN_REQUEST(LIST_PEOPLE, list_people, true), 500, &response));
        for (size_t i = 0; i < response->people->n_people; i++) {
            const Mn__Person *person = response->people->people[i];
            if (!person->public_key || !mn_dashboard_token_fits(token, person->public_key, cluster))
                continue;
            visit->person = mn_copy_text(person->name);
            return MN_OK;
        }
    }
    return mn_refuse(visit, 401, "this token is not of this cluster, or has been revoked");
}

int mn_access_find_job(struct mn_visit *visit, bool wants_details, const Mn__JobStatus **status) {
    Mn__Watch watch = {MN_MESSAGE(watch), .job = visit->job, .notes_seen = UINT64_MAX,
                       .has_wants_details = true, .wants_details = wants_details};
    const Mn__Response *response;
    MN_TRY(mn_visit_ask(visit, MN_REQUEST(WATCH, watch, &watch), 404, &response));
    *status = response->job;
    return MN_OK;
}

bool mn_access_owns(const struct mn_visit *visit, const Mn__JobStatus *status) {
    return !visit->person || strcmp(visit->person, status->user) == 0;
}

int mn_access_own_job(struct mn_visit *visit) {
    const Mn__JobStatus *status;
    MN_TRY(mn_access_find_job(visit, false, &status));
    if (mn_access_owns(visit, status)) return MN_OK;
    return mn_refuse(visit, 403, "job %" PRIu64 " belongs to %s", visit->job, status->user);
}
