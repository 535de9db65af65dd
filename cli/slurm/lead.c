#include "cli/slurm/lead.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/jobs/follow.h"
#include "cli/jobs/job_status.h"
#include "cli/progress.h"
#include "cli/slurm/job.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/control/control.h"
#include "worker/engine/trainer/summary.h"

enum { LOOK_US = 50000, COMPLAINT_MS = 10000, SAVE_MS = 600000 };

struct leader {
    const struct mn_rendezvous *rendezvous;
    struct mn_slurm_job job;
    struct mn_control *control;
    const Mn__Response *response;
    Mn__Watch watch;
    struct mn_progress *progress;
    int64_t complaint_ms;
};

static bool is_stopping(const struct leader *leader) {
    return mn_rendezvous_has(mn_rendezvous_path(leader->rendezvous, "stop"));
}

/* The scheduler is our own rank's, which starts it again if need be. */
static int ask(struct leader *leader, Mn__Request *request, struct mn_error *err) {
    return mn_control_ask(leader->control, request,
                          mn_now_ms() + mn_rendezvous_patience_ms(leader->rendezvous), -1,
                          &leader->response, err);
}

static int dial(struct leader *leader, const char *address, struct mn_error *err) {
    const char *path = leader->rendezvous->cluster_path;
    for (int64_t deadline_ms = mn_now_ms() + mn_rendezvous_patience_ms(leader->rendezvous);
         access(path, F_OK) != 0 && mn_now_ms() < deadline_ms;)
        usleep(LOOK_US / 10);
    struct mn_cluster cluster;
    MN_TRY(mn_cluster_read(path, &cluster, err));
    /* The file may still be an earlier run's, with the same keys. Once we are answered it is not.
     */
    cluster.path[0] = '\0';
    MN_TRY(mn_address_parse(address, &cluster.scheduler_address, err));
    MN_TRY(mn_control_open(&cluster, &leader->control, err));
    return ask(leader, MN_REQUEST(LIST_NODES, list_nodes, true), err);
}

static uint32_t count_arrivals(const struct mn_rendezvous *rendezvous) {
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < rendezvous->allocation.ranks; rank++)
        count += access(mn_rendezvous_path(rendezvous, "rank-%" PRIu32, rank).text, F_OK) == 0;
    return count;
}

static int explain_absence(const struct leader *leader, uint32_t workers, struct mn_error *err) {
    const struct mn_rendezvous *rendezvous = leader->rendezvous;
    uint32_t ranks = rendezvous->allocation.ranks, arrivals = count_arrivals(rendezvous);
    if (arrivals + 1 < ranks || (arrivals == 1 && ranks > 1))
        return mn_fail(err, MN_ECLUSTER,
                       "only %" PRIu32 " of %" PRIu32 " ranks have come to %s; all must run the "
                       "same command and share that disk (see --state). For a job of its own on "
                       "each rank, set MONSOON_SLURM=off",
                       arrivals, ranks, rendezvous->state);
    if (workers + 1 < ranks)
        return mn_fail(err, MN_ECLUSTER,
                       "only %" PRIu32 " of %" PRIu32 " ranks reach the scheduler; see --interface",
                       workers, ranks);
    mn_log("A rank is missing; starting without it");
    return MN_OK;
}

/* The job may start with a single worker, so that it can also go on with one. */
static int await_nodes(struct leader *leader, struct mn_error *err) {
    const struct mn_rendezvous *rendezvous = leader->rendezvous;
    int64_t deadline_ms = mn_now_ms() + mn_rendezvous_patience_ms(rendezvous);
    for (; !is_stopping(leader); usleep(LOOK_US / 2)) {
        MN_TRY(ask(leader, MN_REQUEST(LIST_NODES, list_nodes, true), err));
        uint32_t workers = 0, servers = 0;
        for (size_t i = 0; i < leader->response->nodes->n_nodes; i++) {
            const Mn__NodeStatus *node = leader->response->nodes->nodes[i];
            if (node->state != MN__NODE_STATUS__STATE__ALIVE) continue;
            workers += node->role == MN__NODE_STATUS__ROLE__WORKER;
            servers += node->role == MN__NODE_STATUS__ROLE__SERVER;
        }
        if (workers >= rendezvous->allocation.ranks && servers >= leader->job.spec.servers) break;
        if (mn_now_ms() < deadline_ms) continue;
        mn_rendezvous_mark(mn_rendezvous_path(rendezvous, "met"));
        return explain_absence(leader, workers, err);
    }
    return MN_OK;
}

static int submit(struct leader *leader, struct mn_error *err) {
    const struct mn_rendezvous *rendezvous = leader->rendezvous;
    MN_TRY(await_nodes(leader, err));
    if (is_stopping(leader)) return MN_OK;
    Mn__JobSpec *spec = &leader->job.spec;
    spec->has_discards_model = spec->discards_model = !rendezvous->is_state_named;
    MN_TRY(mn_rendezvous_note_job(rendezvous, err));
    MN_TRY(ask(leader, MN_REQUEST(SUBMIT, submit, spec), err));
    leader->watch.job = leader->response->job->id;
    mn_log("Workers: %" PRIu32 ", servers: %" PRIu32 ", nodes: %" PRIu32 "; the cluster file is %s",
           spec->workers, spec->servers, rendezvous->allocation.nodes, rendezvous->cluster_path);
    return MN_OK;
}

static int find_or_submit(struct leader *leader, struct mn_error *err) {
    const struct mn_rendezvous *rendezvous = leader->rendezvous;
    bool is_first = !mn_rendezvous_has(mn_rendezvous_path(rendezvous, "met"));
    Mn__JobQuery query = {MN_MESSAGE(job_query), .has_limit = true, .limit = 1};
    MN_TRY(ask(leader, MN_REQUEST(LIST_JOBS, list_jobs, &query), err));
    const Mn__JobList *list = leader->response->jobs;
    const Mn__JobStatus *job = list->n_jobs ? list->jobs[0] : NULL;
    /* A plain command fails by the very signal that pre-empts it, and can only start again. */
    bool runs_again =
        job && is_first && mn_job_has_ended(job) &&
        (job->state != MN__JOB_STATUS__STATE__SUCCEEDED || rendezvous->is_state_named);
    if (runs_again && job->has_checkpoint) {
        leader->job.spec.has_resumes = true;
        leader->job.spec.resumes = job->id;
        mn_log("Resuming at iteration %" PRIu64 " from %s", job->checkpoint, rendezvous->state);
    }
    if (!job || runs_again) {
        MN_TRY(submit(leader, err));
    } else {
        leader->watch.job = job->id;
        /* An earlier leader has shown those. The job may have gone on before we were answered. */
        leader->watch.notes_seen = job->recalled_note_count;
        if (is_first && job->has_checkpoint)
            mn_log("Resuming at iteration %" PRIu64 " from %s", job->checkpoint, rendezvous->state);
        if (!is_first)
            mn_log("Going on at iteration %" PRIu64 ", with %" PRIu64 " redone so far",
                   job->iteration, job->redone_iterations);
    }
    mn_rendezvous_mark(mn_rendezvous_path(rendezvous, "met"));
    return MN_OK;
}

static int look(struct leader *leader, const Mn__JobStatus **out, struct mn_error *err) {
    usleep(LOOK_US);
    MN_TRY(ask(leader, MN_REQUEST(WATCH, watch, &leader->watch), err));
    const Mn__JobStatus *job = *out = leader->response->job;
    for (size_t i = 0; i < job->n_notes; i++)
        mn_progress_log(leader->progress, "%s", job->notes[i]);
    leader->watch.notes_seen = job->note_count;
    if (mn_job_is_held_up(job, &leader->complaint_ms, COMPLAINT_MS))
        mn_progress_log(leader->progress, "The job is held up: %s", job->reason);
    if (leader->job.spec.is_builtin)
        mn_follow_show_training(&leader->progress, job, job->iteration);
    return MN_OK;
}

static int save(struct leader *leader, const Mn__JobStatus **job, struct mn_error *err) {
    if ((*job)->state != MN__JOB_STATUS__STATE__RUNNING) return MN_OK;
    mn_progress_log(leader->progress, "Told to stop; taking a checkpoint");
    /* It fails if the job has ended meanwhile. */
    bool is_asked = ask(leader, MN_REQUEST(SAVE, save, leader->watch.job), err) == MN_OK;
    uint32_t ours = is_asked ? leader->response->job->saves_asked : 0;
    int64_t deadline_ms = mn_now_ms() + SAVE_MS;
    do MN_TRY(look(leader, job, err));
    while ((*job)->saves_done < ours && !mn_job_has_ended(*job) && mn_now_ms() < deadline_ms);
    return MN_OK;
}

static void end_early(const struct mn_rendezvous *rendezvous, const Mn__JobStatus *job) {
    char *line = job && job->has_checkpoint
                     ? mn_format("stopped with a checkpoint of iteration %" PRIu64
                                 "; the same command resumes from %s",
                                 job->checkpoint, rendezvous->state)
                     : mn_format("stopped with no checkpoint; the same command starts again");
    mn_rendezvous_end(rendezvous,
                      (struct mn_verdict){MN_EXIT_PREEMPTED, job && job->has_checkpoint}, line);
    free(line);
}

/* Returns whether there is one. */
static bool mention_checkpoint(const struct mn_rendezvous *rendezvous, const Mn__JobStatus *job) {
    if (job->checkpoint <= job->first_iteration) return false;
    mn_log("The checkpoint of iteration %" PRIu64
           " is kept; `monsoon export DIR --state %s` writes "
           "its model",
           job->checkpoint, rendezvous->state);
    return true;
}

static int follow(struct leader *leader, struct mn_error *err) {
    const struct mn_rendezvous *rendezvous = leader->rendezvous;
    const Mn__JobStatus *job;
    do MN_TRY(look(leader, &job, err));
    while (mn_job_has_ended(job) ? job->n_notes > 0 : !is_stopping(leader));
    MN_TRY(save(leader, &job, err));
    mn_progress_free(leader->progress);
    leader->progress = NULL;

    if (job->state == MN__JOB_STATUS__STATE__SUCCEEDED) {
        const char *summary_path = leader->job.training.summary_path;
        if (summary_path) MN_TRY(mn_summary_print(summary_path, stdout, err));
        fflush(stdout);
        bool keeps_state = rendezvous->is_state_named && mention_checkpoint(rendezvous, job);
        mn_rendezvous_end(rendezvous, (struct mn_verdict){.keeps_state = keeps_state}, NULL);
        return MN_OK;
    }
    /* The signal that has ended a command may be just about to reach the ranks. */
    if (!leader->job.spec.is_builtin && mn_job_has_ended(job)) usleep(4 * LOOK_US);
    if (is_stopping(leader) && mn_job_has_ended(job)) mn_log("The job has failed: %s", job->reason);
    if (is_stopping(leader))
        end_early(rendezvous, job);
    else
        mn_rendezvous_end(rendezvous,
                          (struct mn_verdict){(int)MN_MAX(job->exit_status, 1),
                                              mention_checkpoint(rendezvous, job)},
                          job->reason);
    return MN_OK;
}

static int lead(struct leader *leader, const struct mn_usage *usage, const char *address,
                struct mn_error *err) {
    const struct mn_rendezvous *rendezvous = leader->rendezvous;
    MN_TRY(mn_slurm_job_parse(rendezvous, usage, &leader->job, err));
    MN_TRY(mn_slurm_job_prepare(&rendezvous->allocation, &leader->job, err));
    MN_TRY(dial(leader, address, err));
    uint32_t servers = mn_rendezvous_count_servers(rendezvous);
    MN_TRY(mn_rendezvous_write_plan(rendezvous, MN_MAX(servers, leader->job.spec.servers), err));
    MN_TRY(find_or_submit(leader, err));
    if (leader->watch.job) return follow(leader, err);
    end_early(rendezvous, NULL);
    return MN_OK;
}

void mn_slurm_lead(const struct mn_rendezvous *rendezvous, const struct mn_usage *usage,
                   const char *address) {
    struct leader leader = {rendezvous, .watch = {MN_MESSAGE(watch), .job = 0},
                            .complaint_ms = mn_now_ms() + COMPLAINT_MS};
    struct mn_error err;
    int code = lead(&leader, usage, address, &err);
    fflush(stdout);
    if (code == MN_HELP_SHOWN)
        mn_rendezvous_end(rendezvous, (struct mn_verdict){0}, NULL);
    else if (code != MN_OK)
        mn_rendezvous_fail(rendezvous, &err);
    mn_progress_free(leader.progress);
    mn_control_close(leader.control);
    mn_slurm_job_release(&leader.job);
}
