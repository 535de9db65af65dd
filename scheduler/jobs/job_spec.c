#include "scheduler/jobs/job_spec.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/redact.h"
#include "scheduler/cluster/packing.h"

enum { MAX_NAME_BYTES = 255, MAX_STEPS = 64 };

static int check_roles(const Mn__JobSpec *spec, struct mn_error *err) {
    bool is_sound = spec->n_roles <= MN_MAX_ROLES && (spec->framework || !spec->n_roles);
    bool has_an_end = !spec->are_workers_services;
    for (size_t i = 0; i < spec->n_roles; i++) {
        is_sound &= spec->roles[i]->count <= MN_MAX_WORKERS &&
                    strlen(spec->roles[i]->name) <= MAX_NAME_BYTES;
        has_an_end |= spec->roles[i]->count > 0 && !spec->roles[i]->is_service;
    }
    if (is_sound && has_an_end) return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "only a framework has roles: up to %d, of up to %d tasks, and not all services",
                   MN_MAX_ROLES, MN_MAX_WORKERS);
}

int mn_job_check_spec(const Mn__JobSpec *spec, struct mn_error *err) {
    if (spec->n_command == 0 || spec->min_workers == 0 || spec->min_workers > spec->workers ||
        spec->workers > MN_MAX_WORKERS || spec->servers == 0 || spec->min_servers > spec->servers ||
        spec->servers > MN_MAX_SERVERS)
        return mn_fail(err, MN_EINVAL, "a job needs a command, 1 to %d workers and 1 to %d servers",
                       MN_MAX_WORKERS, MN_MAX_SERVERS);
    if (spec->replicas == 0 ||
        spec->replicas > MN_MIN(MN_MAX(spec->min_servers, 1), MN_PLACES - 1) ||
        spec->checkpoint_period_ms > INT32_MAX * UINT64_C(1000))
        return mn_fail(
            err, MN_EINVAL,
            "a job has 1 or 2 replicas, a server for each, and a checkpoint period under 68 years");
    if (strlen(spec->name) > MAX_NAME_BYTES || strlen(spec->user) > MAX_NAME_BYTES)
        return mn_fail(err, MN_EINVAL, "a job's name, and its user's, have %d bytes at most",
                       MAX_NAME_BYTES);
    if (spec->processes > 1 && (spec->is_builtin || spec->framework))
        return mn_fail(err, MN_EINVAL, "only a plain command can have several processes in a task");
    bool is_sound = spec->n_steps <= MAX_STEPS;
    for (size_t i = 0; i < spec->n_steps; i++)
        is_sound &= spec->steps[i]->n_command > 0 && spec->steps[i]->workers <= MN_MAX_WORKERS &&
                    strlen(spec->steps[i]->name) <= MAX_NAME_BYTES;
    if (!is_sound)
        return mn_fail(err, MN_EINVAL,
                       "a job has up to %d steps, each with a command and up to %d workers",
                       MAX_STEPS, MN_MAX_WORKERS);
    return check_roles(spec, err);
}

static void redact(char **text) {
    if (*text) mn_replace_text(text, mn_redact(*text));
}

/* A word may be a secret only because of the one before it, as after --password. */
static void redact_command(char **words, size_t count) {
    for (size_t i = count; i-- > 0;) {
        redact(&words[i]);
        if (i == 0 || words[i - 1][0] != '-' || strchr(words[i - 1], '=') || words[i][0] == '-')
            continue;
        char *pair = mn_format("%s=x", words[i - 1]), *clean = mn_redact(pair);
        if (strcmp(pair, clean) != 0) {
            mn_replace_text(&words[i], mn_copy_text("***"));
        }
        free(pair);
        free(clean);
    }
}

void mn_job_redact_spec(Mn__JobSpec *spec) {
    redact_command(spec->command, spec->n_command);
    for (size_t i = 0; i < spec->n_steps; i++)
        redact_command(spec->steps[i]->command, spec->steps[i]->n_command);
    for (size_t i = 0; i < spec->n_variables; i++) redact(&spec->variables[i]);
    if (!spec->job_files) return;
    redact(&spec->job_files->output);
    for (size_t i = 0; i < spec->job_files->n_dependencies; i++)
        redact(&spec->job_files->dependencies[i]->location);
}
