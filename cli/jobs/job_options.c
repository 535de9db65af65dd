#include "cli/jobs/job_options.h"

#include <inttypes.h>

#include "lib/base/memory.h"

const char *const mn_consistency_names[] = {"async", "sync", NULL};
const char *const mn_transport_names[] = {"auto", "tcp", NULL};

struct mn_job_options mn_job_options_of(const Mn__JobSpec *earlier) {
    if (!earlier)
        return (struct mn_job_options){.workers = 1,
                                       .least_workers = 1,
                                       .replicas = 1,
                                       .processes = 1,
                                       .staleness = -1,
                                       .checkpoint_s = 60,
                                       .grace_s = -1};
    return (struct mn_job_options){
        earlier->workers,
        earlier->min_workers,
        .replicas = earlier->replicas,
        .processes = MN_MAX(earlier->processes, 1),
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

int mn_job_options_check_gpus(const struct mn_job_options *options, uint32_t gpus,
                              struct mn_error *err) {
    if (gpus < options->processes || gpus % options->processes == 0) return MN_OK;
    return mn_fail(err, MN_EUSAGE,
                   "a task's processes get equal parts of its GPUs, so --gpus %" PRIu32
                   " needs a --processes that divides it, not %" PRId64,
                   gpus, options->processes);
}

Mn__JobSpec mn_job_options_spec(const struct mn_job_options *options) {
    return (Mn__JobSpec){MN_MESSAGE(job_spec),
                         .folder = "",
                         .workers = (uint32_t)options->workers,
                         .min_workers = (uint32_t)options->least_workers,
                         .servers = (uint32_t)MN_MAX(options->servers, options->replicas),
                         .min_servers = (uint32_t)MN_MAX(options->least_servers, options->replicas),
                         .replicas = (uint32_t)options->replicas,
                         .has_processes = options->processes > 1,
                         .processes = (uint32_t)options->processes,
                         .is_sync = options->is_sync,
                         .has_staleness_bound = options->staleness >= 0,
                         .staleness_bound = (uint64_t)options->staleness,
                         .is_plain_async = options->is_plain,
                         .allow_shared_memory = !options->is_tcp,
                         .checkpoint_period_ms = 1000 * (uint64_t)options->checkpoint_s,
                         .has_grace_ms = options->grace_s >= 0,
                         .grace_ms = 1000 * (uint64_t)MN_MAX(options->grace_s, 0)};
}
