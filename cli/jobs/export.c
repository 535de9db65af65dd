/* Finds a job's checkpoint, on a cluster or in a folder, and has it written out. */
#include <inttypes.h>

#include "cli/commands.h"
#include "cli/jobs/remote.h"
#include "cli/local/state_folder.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/model/checkpoint_chain.h"

enum { TRIES = 3, LAST_ANSWER_MS = 1000 };

struct command {
    struct mn_remote remote;
    const char *state;
    bool takes_older, has_failed_to_read;
    struct mn_model_export export;
};

/* Whoever asks for the model of a job that succeeded counts on having its last weights. */
static int check_age(const struct command *command, const Mn__JobStatus *job,
                     struct mn_error *err) {
    uint64_t iteration =
        mn_checkpoint_shown_iteration(command->export.manifest->restore->checkpoint);
    const char *cause = mn_job_has_ended(job)                        ? job->model_loss
                        : command->state && !command->remote.control ? "the run was killed"
                                                                     : job->checkpoint_failure;
    if (!cause) return MN_OK;
    if (job->state == MN__JOB_STATUS__STATE__SUCCEEDED && !command->takes_older)
        return mn_fail(err, MN_EINVAL,
                       "job %" PRIu64 "'s last weights were not kept: %s. With --older, its "
                       "checkpoint of iteration %" PRIu64 " is exported instead",
                       job->id, cause, iteration);
    mn_log("Steps after iteration %" PRIu64 " are in no checkpoint: %s", iteration, cause);
    return MN_OK;
}

static int write_out(struct command *command, const Mn__JobStatus *job, struct mn_error *err) {
    const Mn__Manifest *manifest = command->export.manifest;
    MN_TRY(check_age(command, job, err));
    command->export.job = job->id;
    MN_TRY(mn_model_export(&command->export, err));
    uint64_t iteration = mn_checkpoint_shown_iteration(manifest->restore->checkpoint);
    if (command->remote.as_json)
        mn_print_json(json_pack("{s:o, s:I}", "folder", mn_json_text(command->export.folder),
                                "iteration", (json_int_t)iteration));
    else
        mn_print_line("Wrote the model of iteration %" PRIu64 " to %s", iteration,
                      command->export.folder);
    return MN_OK;
}

static int read_remotely(void *context, size_t source, const Mn__Fetch *fetch, void **data,
                         size_t *bytes, struct mn_error *err) {
    struct command *command = context;
    const Mn__ServerAddress *server = command->export.manifest->restore->sources[source]->server;
    Mn__PlaneQuery query = {MN_MESSAGE(plane_query), .job = command->export.job,
                            .server = server->node, .fetch = (Mn__Fetch *)fetch};
    const Mn__Response *response;
    int code =
        mn_remote_ask(&command->remote, MN_REQUEST(READ_PLANE, read_plane, &query), &response, err);
    command->has_failed_to_read = code != MN_OK;
    if (code == MN_ETIMEOUT)
        return mn_fail(err, code,
                       "no answer from the server at %s, which has part of the checkpoint; "
                       "see `monsoon nodes`",
                       server->address);
    MN_TRY(code);
    *bytes = response->plane.len;
    *data = mn_copy_bytes(response->plane.data, *bytes);
    return MN_OK;
}

static int export_newest(struct command *command, const Mn__JobStatus *job, struct mn_error *err) {
    const Mn__Response *response;
    command->has_failed_to_read = false;
    MN_TRY(mn_remote_ask(&command->remote, MN_REQUEST(READ_MANIFEST, read_manifest, job->id),
                         &response, err));
    Mn__Manifest *manifest = mn_message_copy(response->manifest);
    command->export.manifest = manifest;
    command->export.read = read_remotely;
    command->export.context = command;
    int code = write_out(command, job, err);
    mn_message_free(manifest);
    return code;
}

/* A job that lacks its servers can write nothing newer than it has. */
static bool has_tried_checkpoint(const Mn__JobStatus *job) {
    return !job->is_checkpoint_due || job->copies == 0;
}

static int export_from_cluster(struct command *command, struct mn_error *err) {
    struct mn_remote *remote = &command->remote;
    const Mn__Response *response;
    MN_TRY(mn_remote_open(remote, err));
    if (!remote->job) {
        Mn__JobQuery latest = {MN_MESSAGE(job_query), .has_limit = true, .limit = 1};
        MN_TRY(mn_remote_ask(remote, MN_REQUEST(LIST_JOBS, list_jobs, &latest), &response, err));
        remote->job = response->jobs->n_jobs ? response->jobs->jobs[0]->id : 1;
    }
    MN_TRY(mn_remote_ask(remote, MN_REQUEST(CHECKPOINT, checkpoint, remote->job), &response, err));
    MN_TRY(mn_remote_await(remote, has_tried_checkpoint, "write a checkpoint", &response, err));
    Mn__JobStatus *job = mn_message_copy(response->job);
    if (job->is_checkpoint_due) mn_log("The job can write no new checkpoint now: %s", job->reason);
    /* Servers may restart or be drained meanwhile, and the scheduler may restart. */
    int code = export_newest(command, job, err);
    for (int i = 1; i < TRIES && code == MN_ECLUSTER && command->has_failed_to_read; i++)
        code = export_newest(command, job, err);
    /* If this is lost, the scheduler lets the checkpoint go a little later. */
    if (code != MN_ETIMEOUT)
        mn_control_ask(remote->control, MN_REQUEST(END_READING, end_reading, remote->job),
                       mn_now_ms() + LAST_ANSWER_MS, -1, &response, &(struct mn_error){0});
    mn_message_free(job);
    return code;
}

static int export_from_folder(struct command *command, struct mn_state_folder *folder,
                              struct mn_error *err) {
    command->remote.cluster_path = mn_state_folder_live_cluster(folder);
    if (command->remote.cluster_path) return export_from_cluster(command, err);
    const Mn__JobStatus *job;
    MN_TRY(mn_state_folder_find_checkpoint(folder, &job, &command->export.manifest, err));
    command->export.read = mn_state_folder_read;
    command->export.context = folder;
    return write_out(command, job, err);
}

static int export_model(struct command *command, const struct mn_words *words,
                        struct mn_error *err) {
    if (words->count != (command->state ? 1 : 2) ||
        (command->state && command->remote.cluster_path))
        return mn_fail(
            err, MN_EUSAGE,
            "usage: monsoon export ID DIR --cluster FILE, or monsoon export DIR --state DIR");
    command->export.folder = words->items[words->count - 1];
    if (!command->state) {
        MN_TRY(mn_parse_job(words->items[0], &command->remote.job, err));
        return export_from_cluster(command, err);
    }
    struct mn_state_folder *folder;
    int code = mn_state_folder_open(command->state, &folder, err);
    if (code == MN_OK) code = export_from_folder(command, folder, err);
    mn_state_folder_close(folder);
    return code;
}

int mn_command_export(int argc, char **argv, struct mn_error *err) {
    struct command command = {0};
    const struct mn_flag flags[] = {
        MN_REMOTE_FLAGS(command.remote),
        {"state", "DIR", "In place of ID: the --state folder of `run` or `slurm`",
         .text = &command.state},
        {"older", NULL, "Take an earlier checkpoint if the last weights could not be kept",
         .present = &command.takes_older},
        MN_JSON_FLAG(command.remote),
        {0}};
    const struct mn_usage usage = {
        .command = "export",
        .synopsis = "ID DIR [FLAGS]",
        .about =
            "Writes a job's model to DIR: its tensors in model.safetensors, and each table's .npy "
            "files. They are the present weights of a running job, and the last of one that has "
            "ended.",
        .example = "monsoon export 7 model --cluster cluster.json",
        .flags = flags,
        .positional = &command.remote.words};
    int code = mn_flags_parse(&usage, argc, argv, err);
    if (code == MN_OK) code = export_model(&command, &command.remote.words, err);
    mn_remote_close(&command.remote);
    return code;
}
