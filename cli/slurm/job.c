#include "cli/slurm/job.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "cli/local/command_flags.h"
#include "lib/base/memory.h"

static bool is_given(const struct mn_words *words, const char *flag) {
    for (size_t i = 0; i < words->count && strcmp(words->items[i], "--") != 0; i++)
        if (mn_flag_is(words->items[i], flag)) return true;
    return false;
}

int mn_slurm_job_parse(const struct mn_rendezvous *rendezvous, const struct mn_usage *usage,
                       struct mn_slurm_job *job, struct mn_error *err) {
    const struct mn_allocation *allocation = &rendezvous->allocation;
    int at = mn_flags_find_argument(rendezvous->argc, rendezvous->argv);
    const char *kind = at < rendezvous->argc ? rendezvous->argv[at] : "";
    bool is_named = strcmp(kind, "train") == 0 || strcmp(kind, "run") == 0;
    if (*kind && !is_named && strcmp(kind, "--") != 0)
        return mn_fail(err, MN_EUSAGE,
                       "unexpected argument \"%s\"; give `train --solver FILE`, or put -- before a "
                       "program",
                       kind);
    /* A later --workers replaces this one. */
    mn_words_format(&job->words, "--workers=%" PRIu32,
                    MN_MIN(MN_MAX(allocation->ranks, 1), MN_MAX_WORKERS));
    for (int i = 0; i < rendezvous->argc; i++)
        if (i != at || !is_named) mn_words_add(&job->words, rendezvous->argv[i]);
    int argc = (int)job->words.count;
    char **argv = (char **)job->words.items;
    if (*kind && strcmp(kind, "train") != 0) {
        MN_TRY(mn_command_flags_parse(usage, argc, argv, &job->spec, err));
        return job->spec.n_command ? MN_OK : mn_fail(err, MN_EUSAGE, "give a command after --");
    }
    MN_TRY(mn_train_flags_parse(usage, argc, argv, &job->flags, err));
    job->spec = job->flags.job;
    return MN_OK;
}

static int check_size(const struct mn_allocation *allocation, const char *flag, uint32_t count,
                      struct mn_error *err) {
    if (count <= allocation->ranks) return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "the allocation is too small: --%s %" PRIu32 " needs %" PRIu32
                   " tasks, and Slurm has started %" PRIu32 "; raise --ntasks",
                   flag, count, count, allocation->ranks);
}

int mn_slurm_job_prepare(const struct mn_allocation *allocation, struct mn_slurm_job *job,
                         struct mn_error *err) {
    Mn__JobSpec *spec = &job->spec;
    MN_TRY(check_size(allocation, "workers", spec->min_workers, err));
    MN_TRY(check_size(allocation, "replicas", spec->replicas, err));
    MN_TRY(check_size(allocation, "servers", spec->min_servers, err));
    if (spec->is_builtin) {
        MN_TRY(mn_train_job_prepare(&job->flags, &job->training, err));
        *spec = job->training.spec;
    }
    if (!is_given(&job->words, "servers"))
        spec->servers = MN_MIN(MN_MAX(spec->servers, allocation->nodes), MN_MAX_SERVERS);
    spec->servers = MN_MIN(spec->servers, allocation->ranks);
    /* No rank that dies is replaced, so the job must make do with what is left. */
    spec->min_workers = 1;
    spec->min_servers = spec->replicas;
    return MN_OK;
}

void mn_slurm_job_release(struct mn_slurm_job *job) {
    mn_train_job_release(&job->training);
    mn_train_flags_release(&job->flags);
    mn_words_release(&job->words);
}
