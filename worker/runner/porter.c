#include "worker/runner/porter.h"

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
#include "lib/storage/cache_folder.h"
#include "lib/storage/redact.h"
#include "lib/storage/store.h"
#include "lib/storage/url.h"
#include "worker/runner/isolation/sandbox.h"
#include "worker/runner/isolation/secrets.h"
#include "worker/runner/provisions.h"

/* Programs make sockets under TMPDIR, and a socket's path has room for 107 bytes. */
enum { LONGEST_TMPDIR = 64 };

/* What a file may take before a stopped task is given up: this, and 1 s for each megabyte. */
enum { FILE_MS = 30000, BYTES_PER_MS = 1000 };

static int make_room(const struct mn_porter *porter, const char *name, char **path,
                     struct mn_error *err) {
    *path = mn_format("%s/%s", porter->briefing->folder, name);
    return mkdir(*path, 0700) == 0 ? MN_OK : mn_fail_errno(err, "cannot create %s", *path);
}

int mn_porter_write_cluster_file(const struct mn_cluster *cluster, uint64_t job, const char *folder,
                                 struct mn_error *err) {
    char *path = mn_format("%s/cluster.json", folder);
    struct mn_cluster tasks = mn_cluster_for_job(cluster, job);
    int code = mn_cluster_write(path, &tasks, err);
    free(path);
    return code;
}

static int set_variables(struct mn_porter *porter, struct mn_error *err) {
    const Mn__JobSpec *spec = porter->order->spec;
    char *cluster_path = mn_format("%s/cluster.json", porter->briefing->folder);
    char **variables = mn_task_variables(porter->order, porter->briefing, cluster_path);
    int code = mn_porter_write_cluster_file(&porter->briefing->cluster, porter->order->job,
                                            porter->briefing->folder, err);
    free(cluster_path);
    if (strlen(porter->temporary_folder) <= LONGEST_TMPDIR)
        setenv("TMPDIR", porter->temporary_folder, 1);
    /* An account made only for tasks often has no home, and programs do expect one. Under Landlock
     * they could make no file in it. Ours stays, or the task could write our settings for stores.
     */
    const char *home = getenv("HOME");
    bool has_home = home && access(home, W_OK) == 0;
    if (!has_home) mn_cache_folder_fix();
    if (!has_home || (porter->briefing->isolation == MN_ISOLATION_LANDLOCK && !spec->is_builtin)) {
        MN_APPEND(porter->withheld, porter->withheld_count,
                  mn_format("HOME=%s", porter->temporary_folder));
        if (has_home && !getenv("PYTHONUSERBASE"))
            MN_APPEND(porter->withheld, porter->withheld_count,
                      mn_format("PYTHONUSERBASE=%s/.local", home));
    }
    /* This process holds the members' key, so where tasks are not trusted it takes only the
     * variables that it needs. */
    bool is_wary = porter->briefing->guards || porter->briefing->user;
    for (size_t i = 0; variables[i]; i++) {
        if (is_wary && !mn_variable_is_harmless(variables[i])) {
            MN_APPEND(porter->withheld, porter->withheld_count, mn_copy_text(variables[i]));
            continue;
        }
        char *value = strchr(variables[i], '=');
        *value = '\0';
        setenv(variables[i], value + 1, 1);
    }
    mn_task_variables_free(variables);
    setenv("PWD", porter->work_folder, 1);
    setenv("MONSOON_FOLDER", porter->work_folder, 1);
    setenv("MONSOON_ORIGIN",
           spec->job_files->origin ? spec->job_files->origin : porter->work_folder, 1);
    unsetenv("MONSOON_HANDOFF");
    if (spec->is_builtin) setenv("MONSOON_HANDOFF", porter->handoff_folder, 1);
    return code;
}

int mn_porter_move_in(struct mn_porter *porter, struct mn_error *err) {
    MN_TRY(make_room(porter, "work", &porter->work_folder, err));
    MN_TRY(make_room(porter, "tmp", &porter->temporary_folder, err));
    if (porter->order->spec->is_builtin)
        MN_TRY(make_room(porter, "handoff", &porter->handoff_folder, err));
    if (chdir(porter->work_folder) != 0)
        return mn_fail_errno(err, "cannot enter %s", porter->work_folder);
    return set_variables(porter, err);
}

static int choose_destination(struct mn_porter *porter, struct mn_error *err) {
    const char *output = porter->order->spec->job_files->output;
    if (!output) return MN_OK;
    MN_TRY(mn_sandbox_check_location(output, err));
    if (mn_url_is_remote(output)) {
        MN_TRY(mn_store_check_writable(output, err));
    } else if (mn_make_writable_folder(output, err) != MN_OK) {
        mn_courier_say(porter->courier, "%s, so the cluster keeps the outputs for `monsoon fetch`",
                       err->text);
        return MN_OK;
    }
    porter->destination = output;
    return MN_OK;
}

static bool writes_in_place(const struct mn_porter *porter) {
    return porter->order->spec->is_builtin && porter->destination &&
           !mn_url_is_remote(porter->destination);
}

int mn_porter_provide(struct mn_porter *porter, struct mn_error *err) {
    const Mn__TaskOrder *order = porter->order;
    MN_TRY(mn_artifacts_dial(&porter->briefing->cluster, MN_NEVER, &porter->line, err));
    if (porter->briefing->limits_gpus && !*porter->briefing->gpus && order->rank == 0)
        mn_courier_say(porter->courier,
                       "this task sees none of its host's GPUs; --gpus reserves some");
    if (mn_sandbox_notice() && order->rank == 0)
        mn_courier_say(porter->courier, "%s", mn_sandbox_notice());
    MN_TRY(choose_destination(porter, err));
    MN_TRY(mn_provide(order, porter->work_folder, porter->line, &porter->staging, err));
    if (order->spec->is_builtin && order->step > 0)
        MN_TRY(mn_provide_handoff(order, porter->handoff_folder, porter->line, err));

    /* Our own tasks name a model inside its .solverstate, where a private path would be no use. */
    const char *name = order->spec->job_files->output_folder;
    if (order->spec->is_builtin)
        porter->output_folder = mn_copy_text(writes_in_place(porter) ? porter->destination : ".");
    else if (name && !mn_is_inner_path(name))
        return mn_fail(err, MN_EINVAL, "\"%s\" would lie outside the task's folder", name);
    else
        porter->output_folder = mn_path_absolute(name ? name : ".", porter->work_folder);
    return mn_make_writable_folder(porter->output_folder, err);
}

char *mn_porter_output_variable(const struct mn_porter *porter) {
    return mn_format("MONSOON_OUTPUT=%s", porter->output_folder);
}

void mn_porter_expect(struct mn_porter *porter, uint64_t bytes) {
    porter->due_ms = mn_now_ms() + FILE_MS + (int64_t)(bytes / BYTES_PER_MS);
}

/* A stopped task may have a replacement at work, whose files it must not overwrite. So it asks
 * before each file; the replacement would have to start and deliver within that one upload. */
static enum mn_route begin_file(void *context, uint64_t bytes) {
    struct mn_porter *porter = context;
    mn_porter_expect(porter, bytes);
    if (!porter->is_stopping || !porter->destination || porter->order->spec->is_builtin ||
        porter->route != MN_TO_DESTINATION)
        return porter->route;
    porter->route = mn_route_of_stopped_task(&porter->briefing->cluster, porter->order);
    if (porter->route == MN_TO_ARTIFACT)
        mn_courier_say(porter->courier, "another task has taken this one's place, so the cluster "
                                        "keeps its outputs for `monsoon fetch`");
    return porter->route;
}

void mn_porter_take_stock(struct mn_porter *porter) {
    const Mn__TaskOrder *order = porter->order;
    const Mn__JobSpec *spec = order->spec;
    /* A command's tasks may well all write the same names. */
    if (!spec->is_builtin && order->rank > 0)
        snprintf(porter->prefix, sizeof porter->prefix, "task-%" PRIu32 "/", order->rank);
    struct mn_outputs_config whole = {porter->work_folder,
                                      {order->job, MN__SHELF__OUTPUTS},
                                      porter->prefix,
                                      porter->destination,
                                      .is_builtin = spec->is_builtin,
                                      .job_files = spec->job_files,
                                      .attempt = order->attempt,
                                      .task = spec->is_builtin ? 0 : order->task,
                                      .begin_file = begin_file,
                                      .context = porter};
    struct mn_outputs_config apart = whole;
    apart.folder = porter->output_folder;
    apart.is_in_place = writes_in_place(porter);
    apart.job_files = NULL;
    bool is_apart = spec->is_builtin ? apart.is_in_place : spec->job_files->output_folder != NULL;
    porter->outputs = mn_outputs_new(is_apart ? &apart : &whole);
    if (!spec->is_builtin) whole.apart = spec->job_files->output_folder;
    if (is_apart) porter->strays = mn_outputs_new(&whole);
    if (spec->is_builtin)
        porter->handoff =
            mn_outputs_new(&(struct mn_outputs_config){porter->handoff_folder,
                                                       {order->job, MN__SHELF__HANDOFF},
                                                       "",
                                                       .is_builtin = true,
                                                       .attempt = order->attempt,
                                                       .begin_file = begin_file,
                                                       .context = porter});
}

/* URL#NAME asks for that folder alone, unless it turns out that nothing was written there. */
static int deliver_strays(struct mn_porter *porter, enum mn_delivery what,
                          struct mn_receipt *receipt, struct mn_error *err) {
    const Mn__JobSpec *spec = porter->order->spec;
    const char *folder = spec->job_files->output_folder;
    if (!porter->strays) return MN_OK;
    if (!spec->is_builtin && spec->job_files->output &&
        (porter->has_outputs || what != MN_DELIVER_ALL)) {
        size_t count = what == MN_DELIVER_ALL ? mn_outputs_count(porter->strays) : 0;
        if (count)
            mn_courier_say(porter->courier,
                           "--output names #%s, so %zu new file%s outside it will not be kept",
                           folder, count, count == 1 ? "" : "s");
        return MN_OK;
    }
    size_t before = receipt->count;
    MN_TRY(mn_outputs_deliver(porter->strays, porter->line, what, receipt, err));
    if (!spec->is_builtin && receipt->count > before)
        mn_courier_say(porter->courier, "the task's new files outside %s are outputs too", folder);
    if (receipt->left_out)
        mn_courier_say(porter->courier, "%zu files in folders beside %s are too many to keep",
                       receipt->left_out, folder);
    return MN_OK;
}

/* Any of a training job's tasks may have had a snapshot refused, even one that is gone. */
static int catch_up(struct mn_porter *porter, enum mn_delivery what, struct mn_receipt *receipt,
                    struct mn_error *err) {
    bool is_owed =
        porter->was_refused || (porter->order->spec->is_builtin && what == MN_DELIVER_SAVE);
    if (!porter->destination || !is_owed || what < MN_DELIVER_SAVE || receipt->refusal.code ||
        porter->route != MN_TO_DESTINATION)
        return MN_OK;
    char *scratch = mn_format("%s/refused", porter->briefing->folder);
    int code = mn_outputs_catch_up(porter->outputs, porter->line, scratch, receipt, err);
    free(scratch);
    porter->was_refused = code != MN_OK;
    return code;
}

int mn_porter_deliver(struct mn_porter *porter, enum mn_delivery what, struct mn_error *err) {
    struct mn_receipt receipt = {0};
    if (porter->handoff)
        MN_TRY(mn_outputs_deliver(porter->handoff, porter->line, what, &receipt, err));
    MN_TRY(mn_outputs_deliver(porter->outputs, porter->line, what, &receipt, err));
    porter->has_outputs |= receipt.count > 0;
    int code = deliver_strays(porter, what, &receipt, err);
    if (code == MN_OK) code = catch_up(porter, what, &receipt, err);
    porter->was_refused |= receipt.refusal.code != MN_OK;
    MN_TRY(code);
    if (receipt.refusal.code && what >= MN_DELIVER_SAVE)
        return mn_fail(err, MN_EIO, "%s; the cluster keeps the outputs for `monsoon fetch`",
                       receipt.refusal.text);
    /* A store's bad hour must not end a long job. */
    if (receipt.refusal.code)
        mn_courier_say(porter->courier, "%s; the cluster keeps it until the store takes it",
                       receipt.refusal.text);
    else if (receipt.count > 0 && porter->destination && porter->route == MN_TO_DESTINATION &&
             !porter->order->spec->is_builtin)
        mn_courier_say(porter->courier, "wrote %zu file%s to %s", receipt.count,
                       receipt.count == 1 ? "" : "s", porter->destination);
    return MN_OK;
}

/* An earlier attempt may have had more tasks, or left files half written. */
int mn_porter_conclude(struct mn_porter *porter, struct mn_error *err) {
    const Mn__TaskOrder *order = porter->order;
    if (order->spec->is_builtin || order->attempt < 2 || order->rank > 0) return MN_OK;
    return mn_artifacts_ask(
        porter->line,
        MN_ARTIFACT_REQUEST(order->job, DISCARD_BEFORE, discard_before, order->attempt),
        &(const Mn__ArtifactResponse *){NULL}, err);
}
