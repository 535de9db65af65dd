/* What holds a training job back, judged from where its time went. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct mn_job_profile {
    int64_t workers, servers;
    double data, wait; /* parts of a worker's time; the wait includes its pushes */
    double worker_cores, server_cores, busiest_server_cores;
    bool shares_full_host; /* all run on one host, whose cores are all busy */
    bool shares_memory;
};

enum mn_limit { MN_LIMIT_COMPUTE, MN_LIMIT_DATA, MN_LIMIT_NETWORK, MN_LIMIT_SERVERS };
extern const char *const mn_limit_names[];

enum mn_limit mn_job_limit(const struct mn_job_profile *profile);

/* For the workers to run without waiting, if each server has a core and a link of its own. */
int64_t mn_servers_needed(const struct mn_job_profile *profile);
