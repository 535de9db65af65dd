#include "bench/harness/limit.h"

#include <math.h>

const char *const mn_limit_names[] = {"compute", "data", "network", "servers"};

static const double notable_part = 0.2;
static const double comfortable_load = 0.7; /* beyond this a server's queue grows quickly */

enum mn_limit mn_job_limit(const struct mn_job_profile *profile) {
    if (profile->data >= notable_part && profile->data >= profile->wait) return MN_LIMIT_DATA;
    if (profile->wait < notable_part) return MN_LIMIT_COMPUTE;
    /* On a full host a task waits for a core, and whoever takes the most of them is the limit. */
    if (profile->shares_full_host)
        return profile->server_cores > profile->worker_cores ? MN_LIMIT_SERVERS : MN_LIMIT_COMPUTE;
    if (profile->shares_memory) return MN_LIMIT_SERVERS;
    /* The part of a step that a push spends in the busiest server, its queue included. */
    double load = fmin(profile->busiest_server_cores, 0.99);
    double in_server = load / (double)profile->workers / (1 - load);
    return in_server >= profile->wait / 2 ? MN_LIMIT_SERVERS : MN_LIMIT_NETWORK;
}

int64_t mn_servers_needed(const struct mn_job_profile *profile) {
    double speed_up = 1 / fmax(1 - profile->wait, 0.01);
    double for_cores = ceil(profile->server_cores * speed_up / comfortable_load);
    /* With a server for each worker, it is the workers' own links that are full. */
    double for_links =
        mn_job_limit(profile) == MN_LIMIT_NETWORK
            ? fmin(ceil((double)profile->servers * speed_up), (double)profile->workers)
            : 1;
    return (int64_t)fmax(for_cores, for_links);
}
