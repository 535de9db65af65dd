/* The scheduler's shell: its state folder, sockets, signals and the clock. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "scheduler/web/dashboard.h"

enum { MN_NODE_TIMEOUT_S = 3 /* by default */ };

struct mn_scheduler_options {
    const char *state_folder;
    const char *keys_path; /* from `monsoon keys`; NULL: its own, in the state folder */
    const char *listen;    /* NULL: as last time, or else loopback and any port */
    const char *advertise; /* NULL: where it listens, or this host's name if that is everywhere */
    struct mn_dashboard_options dashboard;
    int64_t timeout_ms;
    int64_t patience_s, kept_jobs; /* 0 for the defaults */
    size_t kept_bytes;             /* likewise */
    size_t log_limit_bytes;        /* for each job; likewise */
    bool trusts_network;           /* tensors travel in the clear */
    bool is_temporary;             /* the state need not outlast the machine */
    bool quiet, ignores_sigterm, cancels_open_jobs;
};

/* Runs until SIGTERM or SIGINT. */
int mn_scheduler_run(const struct mn_scheduler_options *options, struct mn_error *err);
