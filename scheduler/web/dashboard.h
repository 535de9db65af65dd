/* The part of the scheduler's shell that is there for people to see: its own usage, the jobs'
 * charts, and the web server. That server has a thread of its own and asks the core like any other
 * client, so no browser can hold up the scheduler. */
#pragma once

#include "lib/transport/cluster_file.h"
#include "scheduler/core.h"

struct mn_dashboard;

struct mn_dashboard_options {
    const char *listen; /* NULL: as last time, or loopback and any port */
    const char *names;  /* more that browsers may use for this host, with commas between; or NULL */
};

/* The strings outlive the dashboard. */
struct mn_dashboard_config {
    struct mn_dashboard_options options;
    const char *state_folder;
    const char *advertise;            /* may be NULL */
    const struct mn_cluster *cluster; /* the scheduler's own file, with the port that it took */
    bool quiet;
};

/* Listens, and fills in the core's `charts`, `usage` and `dashboard`. */
int mn_dashboard_open(const struct mn_dashboard_config *config, struct mn_scheduler_config *core,
                      struct mn_dashboard **out, struct mn_error *err);

/* After the core's last step. Accepts NULL. */
void mn_dashboard_close(struct mn_dashboard *dashboard);

/* After each step of the core. */
void mn_dashboard_tend(struct mn_dashboard *dashboard, int64_t now_ms);

/* A job that leaves the history takes its chart along. */
void mn_dashboard_hear(struct mn_dashboard *dashboard, const struct mn_news *news);
