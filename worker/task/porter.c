#include "worker/task/porter.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/text.h"
#include "storage/cache_folder.h"
#include "storage/redact.h"
#include "storage/store.h"
#include "storage/url.h"
#include "worker/task/provisions.h"

/* Programs make sockets under TMPDIR, and a socket's path has room for 107 bytes. */
enum { LONGEST_TMPDIR = 64 };

static int make_room(const struct mn_porter *porter, const char *name, char **path,
                     struct mn_error *err) {
    *path = mn_format("%s/%s", porter->briefing->folder, name);
    return mkdir(*path, 0700) == 0 ? MN_OK : mn_fail_errno(err, "cannot create %s", *path);
}

/* This process holds the members' key, and libraries that it loads later run code that variables
 * such as OPENSSL_CONF name. So where tasks are not trusted, it takes only what it needs. */
static bool is_harmless(const char *name) {
    static const char *const patterns[] = {
        "MONSOON_*", "AWS_*", "HADOOP_USER_NAME", "SSL_CERT_FILE", "KRB5CCNAME",          "*_proxy",
        "*_PROXY",   "PATH",  "GLOO_*",           "PET_*",         "CUDA_VISIBLE_DEVICES"};
    for (size_t i = 0; i < MN_COUNT(patterns); i++)
        if (fnmatch(patterns[i], name, 0) == 0) return true;
    /* A secret's value must be here to be hidden in the log. */
    char *probe = mn_format("%s=value", name), *shown = mn_redact(probe);
    bool is_secret = strcmp(probe, shown) != 0;
    free(probe);
    free(shown);
    return is_secret;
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
    /* An account made only for tasks often has no home, and programs do expect one. */
    const char *home = getenv("HOME");
    if (!home || access(home, W_OK) != 0) {
        mn_cache_folder_fix();
        setenv("HOME", porter->temporary_folder, 1);
    }
    for (size_t i = 0; variables[i]; i++) {
        char *value = strchr(variables[i], '=');
        *value = '\0';
        if (!porter->briefing->user || is_harmless(variables[i]))
            setenv(variables[i], value + 1, 1);
        else
            MN_APPEND(porter->withheld, porter->withheld_count,
                      mn_format("%s=%s", variables[i], value + 1));
    }
    mn_task_variables_free(variables);
    setenv("PWD", porter->work_folder, 1);
    setenv("MONSOON_FOLDER", porter->work_folder, 1);
    setenv("MONSOON_ORIGIN", spec->cargo->origin ? spec->cargo->origin : porter->work_folder, 1);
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
    const char *output = porter->order->spec->cargo->output;
    if (!output) return MN_OK;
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
    MN_TRY(mn_vault_dial(&porter->briefing->cluster, MN_NEVER, &porter->line, err));
    if (porter->briefing->limits_gpus && !*porter->briefing->gpus && order->rank == 0)
        mn_courier_say(porter->courier,
                       "this task sees none of its host's GPUs; --gpus reserves some");
    MN_TRY(choose_destination(porter, err));
    MN_TRY(mn_provide(order, porter->work_folder, porter->line, &porter->staging, err));
    if (order->spec->is_builtin && order->step > 0)
        MN_TRY(mn_provide_handoff(order, porter->handoff_folder, porter->line, err));

    /* Our own tasks name a model inside its .solverstate, where a private path would be no use. */
    const char *name = order->spec->cargo->output_folder;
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
                                      .cargo = spec->cargo,
                                      .attempt = order->attempt,
                                      .task = spec->is_builtin ? 0 : order->task};
    struct mn_outputs_config apart = whole;
    apart.folder = porter->output_folder;
    apart.is_in_place = writes_in_place(porter);
    apart.cargo = NULL;
    bool is_apart = spec->is_builtin ? apart.is_in_place : spec->cargo->output_folder != NULL;
    porter->outputs = mn_outputs_new(is_apart ? &apart : &whole);
    if (is_apart && (spec->is_builtin || !spec->cargo->output))
        porter->strays = mn_outputs_new(&whole);
    if (spec->is_builtin)
        porter->handoff =
            mn_outputs_new(&(struct mn_outputs_config){porter->handoff_folder,
                                                       {order->job, MN__SHELF__HANDOFF},
                                                       "",
                                                       .is_builtin = true,
                                                       .attempt = order->attempt});
}

static int deliver_strays(struct mn_porter *porter, enum mn_delivery what,
                          struct mn_receipt *receipt, struct mn_error *err) {
    bool is_builtin = porter->order->spec->is_builtin;
    if (!porter->strays || (!is_builtin && (porter->has_outputs || what != MN_DELIVER_ALL)))
        return MN_OK;
    MN_TRY(mn_outputs_deliver(porter->strays, porter->line, what, receipt, err));
    if (!is_builtin && receipt->count > 0)
        mn_courier_say(porter->courier,
                       "%s is empty, so the task's other new files are its outputs",
                       porter->order->spec->cargo->output_folder);
    return MN_OK;
}

int mn_porter_deliver(struct mn_porter *porter, enum mn_delivery what, struct mn_error *err) {
    bool is_builtin = porter->order->spec->is_builtin;
    struct mn_receipt receipt = {0};
    if (porter->handoff)
        MN_TRY(mn_outputs_deliver(porter->handoff, porter->line, what, &receipt, err));
    MN_TRY(mn_outputs_deliver(porter->outputs, porter->line, what, &receipt, err));
    porter->has_outputs |= receipt.count > 0;
    MN_TRY(deliver_strays(porter, what, &receipt, err));
    /* A store's bad hour must not end a long job. */
    if (receipt.refusal.code && !is_builtin && what == MN_DELIVER_ALL)
        return mn_fail(err, MN_EIO, "%s; the cluster keeps the outputs for `monsoon fetch`",
                       receipt.refusal.text);
    if (receipt.refusal.code)
        mn_courier_say(porter->courier, "%s; the cluster keeps it for `monsoon fetch`",
                       receipt.refusal.text);
    else if (receipt.count > 0 && porter->destination && !is_builtin)
        mn_courier_say(porter->courier, "wrote %zu file%s to %s", receipt.count,
                       receipt.count == 1 ? "" : "s", porter->destination);
    return MN_OK;
}

/* An earlier attempt may have had more tasks, or left files half written. */
int mn_porter_conclude(struct mn_porter *porter, struct mn_error *err) {
    const Mn__TaskOrder *order = porter->order;
    if (order->spec->is_builtin || order->attempt < 2 || order->rank > 0) return MN_OK;
    return mn_vault_ask(
        porter->line, MN_VAULT_REQUEST(order->job, DISCARD_BEFORE, discard_before, order->attempt),
        &(const Mn__VaultResponse *){NULL}, err);
}
