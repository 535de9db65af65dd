#include "cli/jobs/job_options.h"

#include "lib/base/memory.h"

const char *const mn_consistency_names[] = {"async", "sync", NULL};
const char *const mn_transport_names[] = {"auto", "tcp", NULL};

struct mn_job_options mn_job_options_of(const Mn__JobSpec *earlier) {
    if (!earlier)
        return (struct mn_job_options){.workers = 1,
                                       .least_workers = 1,
                                       .replicas = 1,
                                       .staleness = -1,
                                       .checkpoint_s = 60,
                                       .grace_s = -1};
    return (struct mn_job_options){
        earlier->workers,
        earlier->min_workers,
        .replicas = earlier->replicas,
        .staleness = earlier->has_staleness_bound ? (int64_t)earlier->staleness_bound : -1,
        .checkpoint_s = (int64_t)earlier->checkpoint_period_ms / 1000,
        .grace_s = earlier->has_grace_ms ? (int64_t)earlier->grace_ms / 1000 : -1,
        .is_sync = earlier->is_sync,
        .is_plain = earlier->is_plain_async,
        .is_tcp = !earlier->allow_shared_memory};
}

int mn_job_options_check(const struct mn_job_options *options, struct mn_error *err) {
    if (options->is_sync && (options->staleness >= 0 || options->is_plain))
        return mn_fail(err, MN_EUSAGE, "--%s is for async training, not --consistency sync",
                       options->is_plain ? "plain-async" : "staleness");
    if (options->servers && options->least_servers < options->replicas)
        return mn_fail(err, MN_EUSAGE, "--replicas 2 needs at least two --servers");
    return MN_OK;
}

Mn__JobSpec mn_job_options_spec(const struct mn_job_options *options) {
    return (Mn__JobSpec){MN_MESSAGE(job_spec),
                         .folder = "",
                         .workers = (uint32_t)options->workers,
                         .min_workers = (uint32_t)options->least_workers,
                         .servers = (uint32_t)MN_MAX(options->servers, options->replicas),
                         .min_servers = (uint32_t)MN_MAX(options->least_servers, options->replicas),
                         .replicas = (uint32_t)options->replicas,
                         .is_sync = options->is_sync,
                         .has_staleness_bound = options->staleness >= 0,
                         .staleness_bound = (uint64_t)options->staleness,
                         .is_plain_async = options->is_plain,
                         .allow_shared_memory = !options->is_tcp,
                         .checkpoint_period_ms = 1000 * (uint64_t)options->checkpoint_s,
                         .has_grace_ms = options->grace_s >= 0,
                         .grace_ms = 1000 * (uint64_t)MN_MAX(options->grace_s, 0)};
}
