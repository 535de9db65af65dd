#include "scheduler/web/dashboard.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/node/gauge.h"
#include "scheduler/charts/chart_store.h"
#include "scheduler/web/site.h"

/* dashboard.json keeps the address that was listened on, for the next start. */
enum { FORMAT_VERSION = 1 };
static const char format_name[] = "monsoon-dashboard";

struct mn_dashboard {
    struct mn_gauge *gauge;
    struct mn_charts *charts;
    struct mn_chart_store *store;
    struct mn_site *site;
    struct mn_http *http;
    char *url;
};

static int load_address(const char *path, struct mn_address *address, struct mn_error *err) {
    json_t *root = json_load_file(path, 0, NULL);
    const char *format = "", *listen = "";
    json_int_t version = 0;
    json_unpack(root, "{s?s s?I s?s}", "format", &format, "version", &version, "listen", &listen);
    int code =
        strcmp(format, format_name) != 0
            ? mn_fail(err, MN_EINVAL, "it is damaged; remove it, and give --http if need be")
        : version != FORMAT_VERSION
            ? mn_fail(err, MN_EINVAL, "format version %lld, but this monsoon reads version %d",
                      version, FORMAT_VERSION)
            : mn_address_parse(listen, address, err);
    json_decref(root);
    return code == MN_OK ? MN_OK : mn_error_prefix(err, "%s", path);
}

static int keep_address(const char *path, const struct mn_address *address, struct mn_error *err) {
    json_t *root = json_pack("{ss si ss}", "format", format_name, "version", FORMAT_VERSION,
                             "listen", mn_address_text(address).text);
    return mn_private_json_write(path, root, err);
}

/* A port that nobody chose is no reason to keep a cluster down, if it has been taken meanwhile. */
static int listen_as_before(const char *wanted, const char *path, struct mn_address *address,
                            int *fd, struct mn_error *err) {
    struct mn_address earlier = {"127.0.0.1", 0};
    if (access(path, F_OK) == 0) MN_TRY(load_address(path, &earlier, err));
    *address = earlier;
    if (wanted && mn_address_parse(wanted, address, err) != MN_OK)
        return mn_error_prefix(err, "--http");
    bool is_chosen = wanted && address->port != 0;
    if (!is_chosen) address->port = earlier.port;
    struct mn_address named = *address;
    if (mn_http_listen(address, fd, err) != MN_OK) {
        if (is_chosen || address->port == 0) return mn_error_prefix(err, "the dashboard");
        mn_log("the dashboard %s; trying another port", err->text);
        address->port = 0;
        if (mn_http_listen(address, fd, err) != MN_OK) return mn_error_prefix(err, "the dashboard");
    }
    named.port = address->port;
    bool is_any = mn_address_is_any(address);
    if (!is_any) *address = named;
    if (address->port == earlier.port && strcmp(address->host, earlier.host) == 0) return MN_OK;
    int code = keep_address(path, address, err);
    if (code != MN_OK) close(*fd);
    return code;
}

static int open_web(struct mn_dashboard *dashboard, const struct mn_dashboard_config *config,
                    struct mn_error *err) {
    struct mn_address address, here;
    int fd = -1;
    struct mn_path path = mn_path("%s/dashboard.json", config->state_folder);
    MN_TRY(listen_as_before(config->options.listen, path.text, &address, &fd, err));

    mn_address_of_this_host(&here);
    const char *advertise = config->advertise ? config->advertise : here.host;
    if (mn_address_is_any(&address)) snprintf(address.host, sizeof address.host, "%s", advertise);
    dashboard->url = mn_format("http://%s/", mn_address_text(&address).text);
    char *names = mn_format("localhost,%s,%s,%s,%s", here.host, advertise, address.host,
                            config->options.names ? config->options.names : "");
    dashboard->site = mn_site_new(config->cluster, names, dashboard->store);
    free(names);
    MN_TRY(mn_http_start(fd, mn_site_answer, dashboard->site, &dashboard->http, err));
    if (!config->quiet)
        mn_log("the dashboard is at %s; `monsoon dashboard` prints a link that opens it",
               dashboard->url);
    return MN_OK;
}

int mn_dashboard_open(const struct mn_dashboard_config *config, struct mn_scheduler_config *core,
                      struct mn_dashboard **out, struct mn_error *err) {
    struct mn_dashboard *dashboard = mn_alloc(1, sizeof *dashboard);
    dashboard->gauge = mn_gauge_new(false);
    dashboard->charts = mn_charts_new(core->epoch_ms);
    struct mn_path folder = mn_path("%s/charts", config->state_folder);
    int code = mn_chart_store_open(folder.text, &dashboard->store, err);
    if (code == MN_OK) code = open_web(dashboard, config, err);
    if (code != MN_OK) {
        mn_dashboard_close(dashboard);
        return code;
    }
    core->charts = dashboard->charts;
    core->usage = mn_gauge_usage(dashboard->gauge);
    core->dashboard = dashboard->url;
    *out = dashboard;
    return MN_OK;
}

void mn_dashboard_close(struct mn_dashboard *dashboard) {
    if (!dashboard) return;
    if (dashboard->site) mn_site_hurry(dashboard->site);
    mn_http_stop(dashboard->http);
    mn_site_free(dashboard->site);
    /* A second on, every change is due. */
    if (dashboard->store)
        mn_chart_store_exchange(dashboard->store, dashboard->charts, mn_now_ms() + 1000);
    mn_chart_store_close(dashboard->store);
    mn_charts_free(dashboard->charts);
    mn_gauge_free(dashboard->gauge);
    free(dashboard->url);
    free(dashboard);
}

void mn_dashboard_tend(struct mn_dashboard *dashboard, int64_t now_ms) {
    mn_gauge_update(dashboard->gauge, now_ms);
    mn_chart_store_exchange(dashboard->store, dashboard->charts, now_ms);
}

void mn_dashboard_hear(struct mn_dashboard *dashboard, const struct mn_news *news) {
    if (news->kind == MN_NEWS_ENDED) mn_charts_end(dashboard->charts, news->job);
    if (news->kind != MN_NEWS_FORGOTTEN) return;
    mn_charts_forget(dashboard->charts, news->job);
    mn_chart_store_forget(dashboard->store, news->job);
}
