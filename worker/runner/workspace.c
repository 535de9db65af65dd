#include "worker/runner/workspace.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/control/control.h"
#include "lib/storage/cache_folder.h"
#include "lib/storage/store.h"
#include "lib/storage/url.h"
#include "worker/runner/isolation/sandbox.h"
#include "worker/runner/isolation/secrets.h"
#include "worker/runner/localize.h"

/* Programs make sockets under TMPDIR, and a socket's path has room for 107 bytes. */
enum { LONGEST_TMPDIR = 64 };

/* What a file may take before a stopped task is given up: this, and 1 s for each megabyte. */
enum { FILE_MS = 30000, BYTES_PER_MS = 1000 };

static int make_room(const struct mn_workspace *workspace, const char *name, char **path,
                     struct mn_error *err) {
    *path = mn_format("%s/%s", workspace->setup->folder, name);
    return mkdir(*path, 0700) == 0 ? MN_OK : mn_fail_errno(err, "cannot create %s", *path);
}

int mn_workspace_write_cluster_file(const struct mn_cluster *cluster, uint64_t job,
                                    const char *folder, struct mn_error *err) {
    char *path = mn_format("%s/cluster.json", folder);
    struct mn_cluster tasks = mn_cluster_for_job(cluster, job);
    int code = mn_cluster_write(path, &tasks, err);
    free(path);
    return code;
}

static int set_variables(struct mn_workspace *workspace, struct mn_error *err) {
    const Mn__JobSpec *spec = workspace->order->spec;
    char *cluster_path = mn_format("%s/cluster.json", workspace->setup->folder);
    char **variables = mn_task_variables(workspace->order, workspace->setup, cluster_path);
    int code = mn_workspace_write_cluster_file(&workspace->setup->cluster, workspace->order->job,
                                               workspace->setup->folder, err);
    free(cluster_path);
    if (strlen(workspace->temporary_folder) <= LONGEST_TMPDIR)
        setenv("TMPDIR", workspace->temporary_folder, 1);
    /* An account made only for tasks often has no home, and programs do expect one. Under Landlock
     * they could make no file in it. Ours stays, or the task could write our settings for stores.
     */
    const char *home = getenv("HOME");
    bool has_home = home && access(home, W_OK) == 0;
    if (!has_home) mn_cache_folder_fix();
    if (!has_home || (workspace->setup->isolation == MN_ISOLATION_LANDLOCK && !spec->is_builtin)) {
        MN_APPEND(workspace->withheld, workspace->withheld_count,
                  mn_format("HOME=%s", workspace->temporary_folder));
        if (has_home && !getenv("PYTHONUSERBASE"))
            MN_APPEND(workspace->withheld, workspace->withheld_count,
                      mn_format("PYTHONUSERBASE=%s/.local", home));
    }
    /* This process holds the members' key, so where tasks are not trusted it takes only the
     * variables that it needs. */
    bool is_wary = workspace->setup->guards || workspace->setup->user;
    for (size_t i = 0; variables[i]; i++) {
        if (is_wary && !mn_variable_is_harmless(variables[i])) {
            MN_APPEND(workspace->withheld, workspace->withheld_count, mn_copy_text(variables[i]));
            continue;
        }
        char *value = strchr(variables[i], '=');
        *value = '\0';
        setenv(variables[i], value + 1, 1);
    }
    mn_words_free(variables);
    setenv("PWD", workspace->work_folder, 1);
    setenv("MONSOON_FOLDER", workspace->work_folder, 1);
    setenv("MONSOON_ORIGIN",
           spec->job_files->origin ? spec->job_files->origin : workspace->work_folder, 1);
    unsetenv("MONSOON_HANDOFF");
    if (spec->is_builtin) setenv("MONSOON_HANDOFF", workspace->handoff_folder, 1);
    return code;
}

int mn_workspace_enter(struct mn_workspace *workspace, struct mn_error *err) {
    MN_TRY(make_room(workspace, "work", &workspace->work_folder, err));
    MN_TRY(make_room(workspace, "tmp", &workspace->temporary_folder, err));
    if (workspace->order->spec->is_builtin)
        MN_TRY(make_room(workspace, "handoff", &workspace->handoff_folder, err));
    if (chdir(workspace->work_folder) != 0)
        return mn_fail_errno(err, "cannot enter %s", workspace->work_folder);
    return set_variables(workspace, err);
}

static int choose_destination(struct mn_workspace *workspace, struct mn_error *err) {
    const char *output = workspace->order->spec->job_files->output;
    if (!output) return MN_OK;
    MN_TRY(mn_sandbox_check_location(output, err));
    if (mn_url_is_remote(output)) {
        MN_TRY(mn_store_check_writable(output, err));
    } else if (mn_make_writable_folder(output, err) != MN_OK) {
        mn_log_sender_note(workspace->log_sender,
                           "%s, so the cluster keeps the outputs for `monsoon fetch`", err->text);
        return MN_OK;
    }
    workspace->destination = output;
    return MN_OK;
}

static bool writes_in_place(const struct mn_workspace *workspace) {
    return workspace->order->spec->is_builtin && workspace->destination &&
           !mn_url_is_remote(workspace->destination);
}

int mn_workspace_localize(struct mn_workspace *workspace, struct mn_error *err) {
    const Mn__TaskOrder *order = workspace->order;
    MN_TRY(mn_artifacts_dial(&workspace->setup->cluster, MN_NEVER, &workspace->line, err));
    if (workspace->setup->limits_gpus && !*workspace->setup->gpus && order->rank == 0)
        mn_log_sender_note(workspace->log_sender,
                           "this task sees none of its host's GPUs; --gpus reserves some");
    if (mn_sandbox_notice() && order->rank == 0)
        mn_log_sender_note(workspace->log_sender, "%s", mn_sandbox_notice());
    MN_TRY(choose_destination(workspace, err));
    MN_TRY(mn_localize(order, workspace->work_folder, workspace->line, &workspace->staging, err));
    if (order->spec->is_builtin && order->step > 0)
        MN_TRY(mn_localize_handoff(order, workspace->handoff_folder, workspace->line, err));

    /* Our own tasks name a model inside its .solverstate, where a private path would be no use. */
    const char *name = order->spec->job_files->output_folder;
    if (order->spec->is_builtin)
        workspace->output_folder =
            mn_copy_text(writes_in_place(workspace) ? workspace->destination : ".");
    else if (name && !mn_is_inner_path(name))
        return mn_fail(err, MN_EINVAL, "\"%s\" would lie outside the task's folder", name);
    else
        workspace->output_folder = mn_path_absolute(name ? name : ".", workspace->work_folder);
    return mn_make_writable_folder(workspace->output_folder, err);
}

void mn_workspace_expect(struct mn_workspace *workspace, uint64_t bytes) {
    workspace->due_ms = mn_now_ms() + FILE_MS + (int64_t)(bytes / BYTES_PER_MS);
}

enum { PATIENCE_MS = 10000 };

static bool has_successor(const Mn__JobStatus *job, const Mn__TaskOrder *order) {
    for (size_t i = 0; i < job->n_tasks; i++) {
        const Mn__TaskStatus *task = job->tasks[i];
        if (task->task > order->task &&
            (task->rank == order->rank || task->attempt > order->attempt))
            return true;
    }
    return false;
}

/* Asks the scheduler, for a few seconds at most. */
static enum mn_route route_of_stopped_task(const struct mn_cluster *cluster,
                                           const Mn__TaskOrder *order) {
    struct mn_control *control = NULL;
    struct mn_error err;
    const Mn__Response *response;
    Mn__Watch watch = {MN_MESSAGE(watch), .job = order->job, .notes_seen = UINT64_MAX,
                       .has_wants_details = true, .wants_details = true};
    enum mn_route route = MN_ASIDE;
    if (mn_control_open(cluster, &control, &err) == MN_OK &&
        mn_control_ask(control, MN_REQUEST(WATCH, watch, &watch), mn_now_ms() + PATIENCE_MS, -1,
                       &response, &err) == MN_OK)
        route = has_successor(response->job, order) ? MN_TO_ARTIFACT : MN_TO_DESTINATION;
    mn_control_close(control);
    return route;
}

/* A stopped task may have a replacement at work, whose files it must not overwrite. So it asks
 * before each file; the replacement would have to start and deliver within that one upload. */
static enum mn_route begin_file(void *context, uint64_t bytes) {
    struct mn_workspace *workspace = context;
    mn_workspace_expect(workspace, bytes);
    if (!workspace->is_stopping || !workspace->destination || workspace->order->spec->is_builtin ||
        workspace->route != MN_TO_DESTINATION)
        return workspace->route;
    workspace->route = route_of_stopped_task(&workspace->setup->cluster, workspace->order);
    if (workspace->route == MN_TO_ARTIFACT)
        mn_log_sender_note(workspace->log_sender,
                           "another task has taken this one's place, so the cluster "
                           "keeps its outputs for `monsoon fetch`");
    return workspace->route;
}

void mn_workspace_mark_start(struct mn_workspace *workspace) {
    const Mn__TaskOrder *order = workspace->order;
    const Mn__JobSpec *spec = order->spec;
    /* A command's tasks may well all write the same names. */
    if (!spec->is_builtin && order->rank > 0)
        snprintf(workspace->prefix, sizeof workspace->prefix, "task-%" PRIu32 "/", order->rank);
    struct mn_outputs_config whole = {workspace->work_folder,
                                      {order->job, MN__SHELF__OUTPUTS},
                                      workspace->prefix,
                                      workspace->destination,
                                      .is_builtin = spec->is_builtin,
                                      .job_files = spec->job_files,
                                      .attempt = order->attempt,
                                      .task = spec->is_builtin ? 0 : order->task,
                                      .begin_file = begin_file,
                                      .context = workspace};
    struct mn_outputs_config apart = whole;
    apart.folder = workspace->output_folder;
    apart.is_in_place = writes_in_place(workspace);
    apart.job_files = NULL;
    bool is_apart = spec->is_builtin ? apart.is_in_place : spec->job_files->output_folder != NULL;
    workspace->outputs = mn_outputs_new(is_apart ? &apart : &whole);
    if (!spec->is_builtin) whole.apart = spec->job_files->output_folder;
    if (is_apart) workspace->strays = mn_outputs_new(&whole);
    if (spec->is_builtin)
        workspace->handoff =
            mn_outputs_new(&(struct mn_outputs_config){workspace->handoff_folder,
                                                       {order->job, MN__SHELF__HANDOFF},
                                                       "",
                                                       .is_builtin = true,
                                                       .attempt = order->attempt,
                                                       .begin_file = begin_file,
                                                       .context = workspace});
}

/* URL#NAME asks for that folder alone, unless it turns out that nothing was written there. */
static int deliver_strays(struct mn_workspace *workspace, enum mn_delivery what,
                          struct mn_receipt *receipt, struct mn_error *err) {
    const Mn__JobSpec *spec = workspace->order->spec;
    const char *folder = spec->job_files->output_folder;
    if (!workspace->strays) return MN_OK;
    if (!spec->is_builtin && spec->job_files->output &&
        (workspace->has_outputs || what != MN_DELIVER_ALL)) {
        size_t count = what == MN_DELIVER_ALL ? mn_outputs_count(workspace->strays) : 0;
        if (count)
            mn_log_sender_note(workspace->log_sender,
                               "--output names #%s, so %zu new file%s outside it will not be kept",
                               folder, count, count == 1 ? "" : "s");
        return MN_OK;
    }
    size_t before = receipt->count;
    MN_TRY(mn_outputs_deliver(workspace->strays, workspace->line, what, receipt, err));
    if (!spec->is_builtin && receipt->count > before)
        mn_log_sender_note(workspace->log_sender, "the task's new files outside %s are outputs too",
                           folder);
    if (receipt->left_out)
        mn_log_sender_note(workspace->log_sender,
                           "%zu files in folders beside %s are too many to keep", receipt->left_out,
                           folder);
    return MN_OK;
}

/* Any of a training job's tasks may have had a snapshot refused, even one that is gone. */
static int catch_up(struct mn_workspace *workspace, enum mn_delivery what,
                    struct mn_receipt *receipt, struct mn_error *err) {
    bool is_owed =
        workspace->was_refused || (workspace->order->spec->is_builtin && what == MN_DELIVER_SAVE);
    if (!workspace->destination || !is_owed || what < MN_DELIVER_SAVE || receipt->refusal.code ||
        workspace->route != MN_TO_DESTINATION)
        return MN_OK;
    char *scratch = mn_format("%s/refused", workspace->setup->folder);
    int code = mn_outputs_catch_up(workspace->outputs, workspace->line, scratch, receipt, err);
    free(scratch);
    workspace->was_refused = code != MN_OK;
    return code;
}

int mn_workspace_deliver(struct mn_workspace *workspace, enum mn_delivery what,
                         struct mn_error *err) {
    struct mn_receipt receipt = {0};
    if (workspace->handoff)
        MN_TRY(mn_outputs_deliver(workspace->handoff, workspace->line, what, &receipt, err));
    MN_TRY(mn_outputs_deliver(workspace->outputs, workspace->line, what, &receipt, err));
    workspace->has_outputs |= receipt.count > 0;
    int code = deliver_strays(workspace, what, &receipt, err);
    if (code == MN_OK) code = catch_up(workspace, what, &receipt, err);
    workspace->was_refused |= receipt.refusal.code != MN_OK;
    MN_TRY(code);
    if (receipt.refusal.code && what >= MN_DELIVER_SAVE)
        return mn_fail(err, MN_EIO, "%s; the cluster keeps the outputs for `monsoon fetch`",
                       receipt.refusal.text);
    /* A store's bad hour must not end a long job. */
    if (receipt.refusal.code)
        mn_log_sender_note(workspace->log_sender,
                           "%s; the cluster keeps it until the store takes it",
                           receipt.refusal.text);
    else if (receipt.count > 0 && workspace->destination && workspace->route == MN_TO_DESTINATION &&
             !workspace->order->spec->is_builtin)
        mn_log_sender_note(workspace->log_sender, "wrote %zu file%s to %s", receipt.count,
                           receipt.count == 1 ? "" : "s", workspace->destination);
    return MN_OK;
}

/* An earlier attempt may have had more tasks, or left files half written. */
int mn_workspace_conclude(struct mn_workspace *workspace, struct mn_error *err) {
    const Mn__TaskOrder *order = workspace->order;
    if (order->spec->is_builtin || order->attempt < 2 || order->rank > 0) return MN_OK;
    return mn_artifacts_ask(
        workspace->line,
        MN_ARTIFACT_REQUEST(order->job, DISCARD_BEFORE, discard_before, order->attempt),
        &(const Mn__ArtifactResponse *){NULL}, err);
}
