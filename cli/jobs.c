#include <inttypes.h>

#include "cli/commands.h"
#include "cli/job_status.h"
#include "cli/remote.h"

static int list_jobs(struct mn_remote *remote, json_t *list, struct mn_error *err) {
    for (uint64_t after = 0;;) {
        const Mn__Response *response;
        Mn__JobQuery query = {MN_MESSAGE(job_query), true, after};
        MN_TRY(mn_remote_ask(remote, MN_REQUEST(LIST_JOBS, list_jobs, &query), &response, err));
        if (after == 0 && !list)
            mn_print_line("%6s  %-9s  %9s  %-12s  %s", "ID", "STATE", "ITERATION", "USER", "NAME");
        if (response->jobs->n_jobs == 0) return MN_OK;
        for (size_t i = 0; i < response->jobs->n_jobs; i++) {
            const Mn__JobStatus *job = response->jobs->jobs[i];
            after = job->id;
            if (list)
                json_array_append_new(list, mn_job_status_json(job));
            else
                mn_print_line("%6" PRIu64 "  %-9s  %9" PRIu64 "  %-12s  %s", job->id,
                              mn_job_state_name(job), job->iteration, job->user, job->name);
        }
    }
}

int mn_command_jobs(int argc, char **argv, struct mn_error *err) {
    struct mn_remote remote = {0};
    const struct mn_flag flags[] = {MN_REMOTE_FLAGS(remote), MN_JSON_FLAG(remote), {0}};
    const struct mn_usage usage = {"jobs",
                                   "[FLAGS]",
                                   "Lists a cluster's jobs, oldest first.",
                                   "monsoon jobs --cluster cluster.json",
                                   flags,
                                   NULL};
    int code = mn_remote_start(&remote, usage, argc, argv, NULL, err);
    json_t *list = remote.as_json ? json_array() : NULL;
    if (code == MN_OK) code = list_jobs(&remote, list, err);
    if (code == MN_OK && list) mn_print_json(json_incref(list));
    json_decref(list);
    mn_control_close(remote.control);
    return code;
}
