/* Runs one training job on a local cluster. */
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "cli/caffe/train_job.h"
#include "cli/commands.h"
#include "cli/jobs/follow.h"
#include "cli/local/trace.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/process.h"
#include "worker/engine/trainer/summary.h"

static int run(Mn__JobSpec *spec, int *stop_signal, struct mn_error *err) {
    /* On one machine a death closes a connection, so silence only ever means a busy machine or a
     * stopped process, and the timeout can be generous. */
    struct mn_local_cluster_config cluster = {
        .servers = spec->servers, .workers = 1, .slots = spec->workers, .timeout_s = 10};
    spec->min_servers = spec->servers;
    spec->min_workers = spec->workers;
    spec->has_discards_model = spec->discards_model = true;

    struct mn_remote remote = {.deadline_ms = MN_NEVER};
    struct mn_follow_config follow = {&remote, .shows_log = true, .spec = spec,
                                      .stop_signal = stop_signal};
    MN_TRY(mn_signals_open(true, &follow.signals, err));
    int code = mn_local_cluster_start(&cluster, &follow.local, &remote.control, err);
    if (code == MN_OK) mn_local_cluster_show_dashboard(follow.local, remote.control, 1);
    if (code == MN_OK) code = mn_follow_job(&follow, err);
    mn_control_close(remote.control);
    mn_local_cluster_stop(follow.local);
    close(follow.signals);
    return code;
}

int mn_command_train(int argc, char **argv, struct mn_error *err) {
    struct mn_job_trace trace = {0};
    const struct mn_flag own[] = {MN_TRACE_FLAG(trace.path), {0}};
    const struct mn_usage usage = {.command = "train",
                                   .flags = own,
                                   .synopsis = "--solver FILE [FLAGS]",
                                   .about = "Trains a Caffe net on a cluster of its own on this "
                                            "machine. Ctrl-C writes a snapshot and stops.",
                                   .example = "monsoon train --solver lenet_solver.prototxt "
                                              "--workers 4 --servers 2 --output trained"};
    struct mn_train_flags flags;
    struct mn_train_job job = {0};
    int code = mn_train_flags_parse(&usage, argc, argv, &flags, err);
    if (code == MN_OK) code = mn_train_job_prepare(&flags, &job, err);
    if (code == MN_OK) code = mn_job_trace_begin(&trace, &job.spec, err);
    int stop_signal = 0;
    if (code == MN_OK) code = run(&job.spec, &stop_signal, err);
    code = mn_job_trace_end(&trace, code, err);
    if (code == MN_OK) code = mn_summary_print(job.summary_path, stdout, err);
    mn_train_job_release(&job);
    mn_train_flags_release(&flags);
    /* Ctrl-C is a person's choice. Any other signal must not pass for the end of the training. */
    if (code != MN_OK || stop_signal == 0 || stop_signal == SIGINT) return code;
    mn_log("monsoon: stopped early by a signal (%s); resume with --snapshot",
           strsignal(stop_signal));
    return MN_EXIT_WITH(128 + stop_signal);
}
