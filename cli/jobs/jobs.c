#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/jobs/job_status.h"
#include "cli/jobs/remote.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"

enum { TABLE_ROWS = 50, JSON_ROWS = 500, STATES = MN__JOB_STATUS__STATE__CANCELLED + 1 };

struct listing {
    struct mn_remote remote;
    const char *user, *queue, *name, *states;
    int64_t limit, before;
    bool lists_all;

    Mn__JobStatus **jobs; /* newest first */
    size_t count;
    uint64_t older;
};

static int read_states(const char *text, Mn__JobQuery *query, struct mn_error *err) {
    unsigned wanted = 0;
    for (size_t length; text; text = text[length] ? text + length + 1 : NULL) {
        length = strcspn(text, ",");
        Mn__JobStatus__State state = 0;
        for (; (int)state < STATES; state++)
            if (strlen(mn_job_state_name(state)) == length &&
                strncmp(text, mn_job_state_name(state), length) == 0)
                break;
        if ((int)state == STATES)
            return mn_fail(
                err, MN_EUSAGE,
                "--state takes queued, running, succeeded, failed or cancelled, not \"%.*s\"",
                (int)length, text);
        if (!(wanted >> state & 1)) query->states[query->n_states++] = state;
        wanted |= 1u << state;
    }
    return MN_OK;
}

static int gather(struct listing *listing, struct mn_error *err) {
    Mn__JobStatus__State states[STATES];
    Mn__JobQuery query = {MN_MESSAGE(job_query),
                          .has_before = true,
                          .before = (uint64_t)listing->before,
                          .has_limit = true,
                          .user = (char *)listing->user,
                          .queue = (char *)listing->queue,
                          .states = states,
                          .name = (char *)listing->name};
    MN_TRY(read_states(listing->states, &query, err));
    MN_TRY(mn_remote_open(&listing->remote, err));
    size_t limit = listing->lists_all        ? UINT32_MAX
                   : listing->limit          ? (size_t)listing->limit
                   : listing->remote.as_json ? JSON_ROWS
                                             : TABLE_ROWS;
    for (;;) {
        const Mn__Response *response;
        query.limit = (uint32_t)(limit - listing->count);
        MN_TRY(mn_remote_ask(&listing->remote, MN_REQUEST(LIST_JOBS, list_jobs, &query), &response,
                             err));
        const Mn__JobList *page = response->jobs;
        for (size_t i = 0; i < page->n_jobs; i++)
            MN_APPEND(listing->jobs, listing->count, mn_message_copy(page->jobs[i]));
        listing->older = page->older;
        if (page->n_jobs == 0 || page->older == 0 || listing->count >= limit) return MN_OK;
        query.before = page->jobs[page->n_jobs - 1]->id;
    }
}

static void print_row(const Mn__JobStatus *job) {
    char progress[16] = "-";
    if (job->has_progress) snprintf(progress, sizeof progress, "%.0f%%", 100 * job->progress);
    mn_print_line("%6" PRIu64 "  %-9s  %8s  %-10s  %-10s  %8" PRId32 "  %-16s  %7s  %s", job->id,
                  mn_job_state_name(job->state), progress, job->user,
                  job->queue ? job->queue : MN_DEFAULT_QUEUE, job->priority,
                  mn_time_text(job->submitted_ms).text,
                  mn_run_time_text(job->started_ms, job->ended_ms).text, job->name);
}

static void print(const struct listing *listing) {
    json_t *list = listing->remote.as_json ? json_array() : NULL;
    if (!list)
        mn_print_line("%6s  %-9s  %8s  %-10s  %-10s  %8s  %-16s  %7s  %s", "ID", "STATE",
                      "PROGRESS", "USER", "QUEUE", "PRIORITY", "SUBMITTED", "TIME", "NAME");
    for (size_t i = listing->count; i-- > 0;)
        if (list)
            json_array_append_new(list, mn_job_json(listing->jobs[i]));
        else
            print_row(listing->jobs[i]);
    if (list) mn_print_json(list);
    fflush(stdout);
    if (listing->older && listing->count)
        mn_log("%" PRIu64 " older jobs are not shown; add --before %" PRIu64
               " for the next page, or --all",
               listing->older, listing->jobs[listing->count - 1]->id);
}

int mn_command_jobs(int argc, char **argv, struct mn_error *err) {
    struct listing listing = {0};
    const struct mn_flag flags[] = {
        MN_REMOTE_FLAGS(listing.remote),
        {"user", "NAME", "Only this owner's", .text = &listing.user},
        {"owner", .text = &listing.user},
        {"state", "A,B", "Only those queued, running, succeeded, failed or cancelled",
         .text = &listing.states},
        {"queue", "Q", "Only this queue's", .text = &listing.queue},
        {"name", "TEXT", "Only those with this in their name", .text = &listing.name},
        {"limit", "N", "The newest N (default 50, or 500 as JSON)", .integer = &listing.limit,
         .min = 1, .max = INT32_MAX},
        {"before", "ID", "Only those older than this job", .integer = &listing.before, .min = 1,
         .max = INT64_MAX},
        {"all", NULL, "No limit", .present = &listing.lists_all},
        MN_JSON_FLAG(listing.remote),
        {0}};
    const struct mn_usage usage = {
        .command = "jobs",
        .synopsis = "[FLAGS]",
        .about = "Lists a cluster's latest jobs, with the newest last.",
        .example = "monsoon jobs --cluster cluster.json --user analyst --state queued,running",
        .flags = flags};
    int code = mn_flags_parse(&usage, argc, argv, err);
    if (code == MN_OK) code = gather(&listing, err);
    if (code == MN_OK) print(&listing);
    for (size_t i = 0; i < listing.count; i++) mn_message_free(listing.jobs[i]);
    free(listing.jobs);
    mn_remote_close(&listing.remote);
    return code;
}
