/* What the dashboard's server answers: the page, the JSON API and the metrics.
 * docs/reference/http-api.md has the routes. */
#pragma once

#include "lib/transport/cluster_file.h"
#include "scheduler/charts/chart_store.h"
#include "scheduler/web/http.h"

struct mn_site;

/* `cluster` is the scheduler's own file. `host_names`, with commas between, are those that a
 * request may be addressed to, besides numbers. The store outlives the site. */
struct mn_site *mn_site_new(const struct mn_cluster *cluster, const char *host_names,
                            struct mn_chart_store *charts);
void mn_site_free(struct mn_site *site);

/* From another thread: the core has stopped, so wait for it no more. */
void mn_site_hurry(struct mn_site *site);

mn_http_handler mn_site_answer;
