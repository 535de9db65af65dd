/* Runs a user's command as the tasks of a job on a local cluster. */
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/daemons/host.h"
#include "cli/jobs/job_options.h"
#include "cli/jobs/job_status.h"
#include "cli/local/command_flags.h"
#include "cli/local/local_cluster.h"
#include "cli/local/stage.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"
#include "lib/model/checkpoint_chain.h"

enum {
    ASK_MS = 1000,
    FIRST_PAUSE_MS = 5, /* asking often at first lets a short job end without delay */
    LONGEST_PAUSE_MS = 100,
    COMPLAINT_MS = 3000,
    REPEAT_MS = 200, /* `timeout` and some terminals send one signal twice */
    TIMEOUT_S = 10,
    EMBEDDED_TIMEOUT_S = 3600, /* its one task may be stopped in a debugger */
    SIGNAL_STATUS = 128,
};

struct run {
    size_t row_memory_bytes;
    Mn__JobSpec spec;
    pid_t embedder;    /* or 0 */
    const char *state; /* or NULL */
    int signals;
    struct mn_stage *stage;
    struct mn_local_cluster *cluster;
    struct mn_control *control;
    Mn__Request submission;
    Mn__Watch watch;
    int64_t interrupted_ms, complaint_ms;
    int ending_signal;   /* for which the job is being cancelled, or 0 */
    int exit_status;     /* to pass on, or 0 */
    uint64_t checkpoint; /* the iteration of the latest, if the job has trained; or 0 */
};

static int fail_by_signal(struct run *run, int number, struct mn_error *err) {
    run->exit_status = SIGNAL_STATUS + number;
    return mn_fail(err, MN_ECLUSTER, "%s", number == SIGINT ? "interrupted" : strsignal(number));
}

/* The first Ctrl-C goes to the tasks, which may want to save their work. Any other signal cancels
 * the job, which keeps its last weights; and one more does not wait for that. */
static int handle_signals(struct run *run, struct mn_error *err) {
    for (int number; (number = mn_signals_next(run->signals));) {
        if (number == SIGCHLD) {
            MN_TRY(mn_local_cluster_tend(run->cluster, NULL, err));
            continue;
        }
        bool is_first = run->interrupted_ms == MN_NEVER;
        if (!is_first && mn_now_ms() < run->interrupted_ms + REPEAT_MS &&
            (number == SIGINT || run->ending_signal))
            continue;
        run->interrupted_ms = mn_now_ms();
        if (number == SIGINT && is_first && mn_stage_interrupt(run->stage) > 0) {
            mn_log("Interrupting the tasks; Ctrl-C again to kill them");
            continue;
        }
        if (number == SIGINT) mn_stage_kill(run->stage);
        if (run->ending_signal || run->embedder || !run->watch.job)
            return fail_by_signal(run, number, err);
        run->ending_signal = number;
    }
    /* For a task that was only starting then. */
    if (run->interrupted_ms != MN_NEVER && !run->ending_signal) mn_stage_interrupt(run->stage);
    if (run->embedder && getppid() != run->embedder)
        return mn_fail(err, MN_ECLUSTER, "the embedding process has ended");
    return MN_OK;
}

static void show(struct run *run, const Mn__JobStatus *status) {
    for (size_t i = 0; i < status->n_notes; i++) mn_log("%s", status->notes[i]);
    if (!run->ending_signal) run->watch.notes_seen = status->note_count;
    run->checkpoint = status->checkpoint > status->first_iteration ? status->checkpoint : 0;
    if (mn_job_is_held_up(status, &run->complaint_ms, COMPLAINT_MS))
        mn_log("The job is held up: %s", status->reason);
}

/* Gives MN_ETIMEOUT while the job goes on. */
static int look(struct run *run, struct mn_error *err) {
    const Mn__Response *response;
    Mn__Request *request = run->ending_signal ? MN_REQUEST(CANCEL, cancel, run->watch.job)
                           : run->watch.job   ? MN_REQUEST(WATCH, watch, &run->watch)
                                              : &run->submission;
    MN_TRY(
        mn_control_ask(run->control, request, mn_now_ms() + ASK_MS, run->signals, &response, err));
    const Mn__JobStatus *status = response->job;
    if (!run->watch.job) {
        run->watch.job = status->id;
        if (status->has_checkpoint)
            mn_log("Going on from the checkpoint of iteration %" PRIu64 " in %s",
                   status->checkpoint, run->state);
        return MN_ETIMEOUT;
    }
    show(run, status);
    if (!mn_job_has_ended(status) || status->n_notes > 0) return MN_ETIMEOUT;
    if (status->state == MN__JOB_STATUS__STATE__SUCCEEDED) return MN_OK;
    if (run->ending_signal) return fail_by_signal(run, run->ending_signal, err);
    run->exit_status = (int)status->exit_status;
    return mn_fail(err, MN_ECLUSTER, "%s", status->reason);
}

static int follow(struct run *run, struct mn_error *err) {
    int64_t start_ms = mn_now_ms();
    run->complaint_ms = start_ms + COMPLAINT_MS;
    for (;;) {
        MN_TRY(handle_signals(run, err));
        int code = look(run, err);
        if (code != MN_ETIMEOUT) return code;
        int64_t pause_ms = MN_MIN(FIRST_PAUSE_MS + (mn_now_ms() - start_ms) / 20, LONGEST_PAUSE_MS);
        poll(&(struct pollfd){run->signals, POLLIN, 0}, 1, (int)pause_ms);
    }
}

/* Also gives the id that the new job will get. */
static int find_earlier_job(struct run *run, uint64_t *id, struct mn_error *err) {
    const Mn__Response *response;
    Mn__JobQuery latest = {MN_MESSAGE(job_query), .has_limit = true, .limit = 1};
    MN_TRY(mn_control_ask(run->control, MN_REQUEST(LIST_JOBS, list_jobs, &latest),
                          mn_now_ms() + 1000 * TIMEOUT_S, -1, &response, err));
    if (response->jobs->n_jobs == 0) return MN_OK;
    const Mn__JobStatus *earlier = response->jobs->jobs[0];
    run->spec.has_resumes = earlier->has_checkpoint;
    run->spec.resumes = earlier->has_checkpoint ? earlier->id : 0;
    *id = earlier->id + 1;
    return MN_OK;
}

static void keep_checkpoint(const struct run *run, const char *failure) {
    const char *folder = mn_local_cluster_keep(run->cluster);
    if (strstr(failure, MN_DAMAGED_CHECKPOINT)) {
        mn_log("To start afresh, remove %s or give another --state", folder);
        return;
    }
    mn_log("The checkpoint of iteration %" PRIu64
           " is kept in %s. `monsoon run --state %s` goes on "
           "from it, and `monsoon export DIR --state %s` writes its model",
           run->checkpoint, folder, folder, folder);
}

static int host(struct run *run, struct mn_error *err) {
    MN_TRY(mn_signals_open(true, &run->signals, err));
    MN_TRY(mn_stage_new(run->spec.workers, &run->stage, err));
    struct mn_local_cluster_config config = {.servers = run->spec.servers,
                                             .workers = 1,
                                             .slots = run->spec.workers,
                                             .timeout_s =
                                                 run->embedder ? EMBEDDED_TIMEOUT_S : TIMEOUT_S,
                                             .variables = mn_stage_variables(run->stage),
                                             .row_memory_bytes = run->row_memory_bytes,
                                             .state_folder = run->state};
    MN_TRY(mn_local_cluster_start(&config, &run->cluster, &run->control, err));
    uint64_t id = 1;
    if (run->state) MN_TRY(find_earlier_job(run, &id, err));
    if (!run->embedder) mn_local_cluster_show_dashboard(run->cluster, run->control, id);
    run->submission = *MN_REQUEST(SUBMIT, submit, &run->spec);
    int code = follow(run, err);
    if (code != MN_OK && run->checkpoint && !run->embedder) keep_checkpoint(run, err->text);
    return code;
}

static bool is_program(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode) && access(path, X_OK) == 0;
}

static int check_program(const char *name, struct mn_error *err) {
    const char *folders = getenv("PATH");
    bool is_path = strchr(name, '/') != NULL, is_found = is_path ? is_program(name) : !folders;
    for (const char *at = folders; at && !is_path && !is_found;) {
        int length = (int)strcspn(at, ":");
        char *path = mn_format("%.*s%s%s", length, at, length ? "/" : "", name);
        is_found = is_program(path);
        free(path);
        at = at[length] ? at + length + 1 : NULL;
    }
    if (is_found) return MN_OK;
    const char *cause = access(name, F_OK) != 0 ? is_path ? "no such file" : "command not found"
                        : is_program(name)      ? "not on the PATH; put ./ before it"
                                           : "it is not executable; name its interpreter first";
    return mn_fail(err, MN_EINVAL, "cannot start %s: %s", name, cause);
}

/* A job that asked for more than there are would wait for ever. */
static int check_gpus(const Mn__JobSpec *spec, struct mn_error *err) {
    struct mn_job_options options = mn_job_options_of(spec);
    uint32_t each = spec->needs->gpus, found = (uint32_t)mn_host_gpus();
    MN_TRY(mn_job_options_check_gpus(&options, each, err));
    if (each * spec->workers <= found) return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "--gpus %" PRIu32 " with --workers %" PRIu32 " needs %" PRIu32
                   ", and this host shows %" PRIu32 "; see `monsoon doctor`",
                   each, spec->workers, each * spec->workers, found);
}

int mn_command_run(int argc, char **argv, struct mn_error *err) {
    const char *row_memory = NULL;
    int64_t embedder = 0, gpus = 0;
    struct run run = {.signals = -1, .watch = {MN_MESSAGE(watch)}, .interrupted_ms = MN_NEVER};
    const struct mn_flag flags[] = {
        {"state", "DIR", "Keep the checkpoints here, and go on from them when run again",
         .text = &run.state},
        {"gpus", "G", "For each task (default: the tasks divide them all)", .integer = &gpus,
         .min = 1, .max = MN_MAX_GPUS},
        {"row-memory", "SIZE",
         "For tables' rows on each server; the rest go to disk (default: half the host's, in all)",
         .text = &row_memory},
        {"embedded", "PID", NULL, .integer = &embedder, .min = 1, .max = INT32_MAX},
        {0}};
    const struct mn_usage usage = {
        .command = "run",
        .synopsis = "[FLAGS] -- COMMAND...",
        .about = "Runs copies of a command in this folder, as the tasks of a cluster of their own. "
                 "Each gets MONSOON_RANK and MONSOON_WORKERS. The exit status is that of the task "
                 "that failed.",
        .example = "monsoon run --workers 2 --servers 2 --consistency sync -- python train.py",
        .flags = flags};
    MN_TRY(mn_command_flags_parse(&usage, argc, argv, &run.spec, err));
    if (row_memory && (!mn_parse_size(row_memory, &run.row_memory_bytes) || !run.row_memory_bytes))
        return mn_fail(err, MN_EUSAGE, "--row-memory takes a size such as 512M or 8G, not \"%s\"",
                       row_memory);
    run.embedder = (pid_t)embedder;
    run.spec.has_discards_model = run.spec.discards_model = !run.state;
    if (!embedder && run.spec.n_command == 0)
        return mn_fail(err, MN_EUSAGE, "give a command after --");
    if (!embedder) MN_TRY(check_program(run.spec.command[0], err));
    Mn__Resources needs = mn_resources((uint32_t)gpus, 0, 0);
    if (gpus) run.spec.needs = &needs;
    if (gpus) MN_TRY(check_gpus(&run.spec, err));
    /* The application's own pipes and sockets must close when it closes them. */
    if (embedder) syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, 0);
    if (embedder) run.spec.name = "embedded";

    char program[PATH_MAX] = "";
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0)
        return mn_fail_errno(err, "cannot find this program");
    struct mn_words command = {0};
    mn_words_add(&command, program);
    mn_words_add(&command, "stand-in");
    /* The group goes within the stand-in, so the runner must not make one around it. */
    if (run.spec.has_processes) {
        mn_words_add(&command, program);
        mn_words_add(&command, "group");
        mn_words_format(&command, "%" PRIu32, run.spec.processes);
    }
    run.spec.has_processes = false;
    for (size_t i = 0; i < run.spec.n_command; i++) mn_words_add(&command, run.spec.command[i]);
    /* Even an empty JobFiles gives a task a runner, which ends every process that it has started.
     */
    run.spec.job_files = &(Mn__JobFiles)MN__JOB_FILES__INIT;
    run.spec.n_command = command.count;
    run.spec.command = (char **)command.items;

    int code = host(&run, err);
    mn_control_close(run.control);
    /* The worker goes first, since its tasks have their grace time. */
    if (run.cluster) mn_local_cluster_signal(run.cluster, MN_LOCAL_WORKER, 0, SIGTERM);
    if (run.cluster) mn_stage_await(run.stage, run.signals);
    mn_local_cluster_stop(run.cluster);
    mn_stage_free(run.stage);
    if (run.signals >= 0) close(run.signals);
    free(command.items);
    if (run.exit_status <= 1) return code;
    mn_log("monsoon: %s", err->text);
    exit(run.exit_status); /* which no error code can express */
}
