/* One job on the tasks of a Slurm step. */
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/slurm/job.h"
#include "cli/slurm/lead.h"
#include "cli/slurm/rank.h"
#include "cli/slurm/signals.h"
#include "lib/base/process.h"

enum {
    NODE_TIMEOUT_S = 10 /* above the 5 s in which a node dials again */,
    DEFER_US = 1000000,
    LOOK_MS = 100
};

bool mn_slurm_takes_over(int argc, char **argv) {
    const char *choice = getenv("MONSOON_SLURM");
    struct mn_allocation allocation;
    /* With no command, `run` is the private cluster of an application that embeds us. */
    bool runs_command =
        strcmp(argv[0], "run") == 0 && mn_flags_find_argument(argc - 1, argv + 1) < argc - 1;
    return (strcmp(argv[0], "train") == 0 || runs_command) &&
           !(choice && strcmp(choice, "off") == 0) && !getenv("MONSOON_TASK") &&
           mn_allocation_read(&allocation, &(struct mn_error){0}) == MN_OK && allocation.ranks > 1;
}

/* Every rank needs these. The job's flags are left to its leader, so that one process complains. */
static int parse_own_flags(const struct mn_usage *usage, int argc, char **argv,
                           struct mn_error *err) {
    struct mn_words own = {0};
    for (int at = 0, next; at < argc && strcmp(argv[at], "--") != 0; at = next) {
        next = mn_flags_skip(argc, argv, at);
        for (const struct mn_flag *flag = usage->flags; flag->name; flag++)
            for (int i = at; i < next && mn_flag_is(argv[at], flag->name); i++)
                mn_words_add(&own, argv[i]);
    }
    int code = mn_flags_parse(usage, (int)own.count, (char **)own.items, err);
    free(own.items);
    return code;
}

static int start_srun(const struct mn_rendezvous *rendezvous, pid_t *pid, struct mn_error *err) {
    char program[PATH_MAX] = "";
    if (readlink("/proc/self/exe", program, sizeof program - 1) <= 0)
        return mn_fail_errno(err, "cannot find this program");
    struct mn_words words = {0};
    mn_words_add(&words, "srun");
    /* Whatever the site's defaults, the step is to go on without a task or a node. */
    mn_words_add(&words, "--kill-on-bad-exit=0");
    mn_words_add(&words, "--wait=0");
    mn_words_add(&words, "--no-kill");
    if (getenv("SLURM_PTY_PORT")) mn_words_add(&words, "--overlap");
    unsetenv("SLURM_PTY_PORT");
    /* Some releases of srun do not inherit sbatch's --cpus-per-task. */
    const char *cores = getenv("SLURM_CPUS_PER_TASK");
    if (cores) setenv("SRUN_CPUS_PER_TASK", cores, 0);
    mn_words_add(&words, program);
    mn_words_add(&words, "slurm");
    for (int i = 0; i < rendezvous->argc; i++) mn_words_add(&words, rendezvous->argv[i]);
    /* If we are killed, the ranks still save: srun passes this signal on. */
    struct mn_process_spec spec = {"srun", .orphan_signal = SIGUSR1};
    return mn_words_start(spec, &words, &(struct mn_words){0}, pid, err);
}

/* srun's own status is the worst of its tasks', even if the job outlived a killed one. So when we
 * run srun ourselves, we take the verdict from the ranks' folder. */
static int run_srun(const struct mn_rendezvous *rendezvous, int *status, struct mn_error *err) {
    int signals, ending;
    pid_t srun;
    MN_TRY(mn_slurm_open_signals(&signals, err));
    MN_TRY(start_srun(rendezvous, &srun, err));
    for (bool is_stopping = false; waitpid(srun, &ending, WNOHANG) == 0;) {
        is_stopping |= mn_slurm_await_signal(signals, LOOK_MS);
        if (!is_stopping) continue;
        if (mn_rendezvous_has(mn_rendezvous_path(rendezvous, ".")))
            mn_rendezvous_mark(mn_rendezvous_path(rendezvous, "stop"));
        else
            kill(srun, SIGTERM); /* it may be waiting for room, and there is nothing to save */
    }
    struct mn_verdict verdict;
    if (mn_rendezvous_read_verdict(rendezvous, &verdict)) {
        *status = verdict.status;
        mn_rendezvous_clear(rendezvous, verdict);
        return MN_OK;
    }
    if (mn_rendezvous_has_job(rendezvous))
        return mn_fail(err, MN_ECLUSTER,
                       "the step was ended before the job; the same command resumes it from %s",
                       rendezvous->state);
    mn_rendezvous_clear(rendezvous, (struct mn_verdict){0});
    *status = 1; /* srun or a rank has said why */
    return MN_OK;
}

static int launch(struct mn_rendezvous *rendezvous, const struct mn_usage *usage,
                  const char *parent, int *status, struct mn_error *err) {
    struct mn_slurm_job job = {0};
    int code = mn_slurm_job_parse(rendezvous, usage, &job, err);
    mn_slurm_job_release(&job);
    MN_TRY(code);
    MN_TRY(mn_allocation_read(&rendezvous->allocation, err));
    uint64_t number;
    if (getrandom(&number, sizeof number, 0) < 0) return mn_fail_errno(err, "cannot draw a number");
    char name[24];
    snprintf(name, sizeof name, "%016" PRIx64, number);
    setenv("MONSOON_SLURM_LAUNCH", name, 1);
    MN_TRY(mn_rendezvous_locate(rendezvous, parent, err));
    return run_srun(rendezvous, status, err);
}

int mn_command_slurm(int argc, char **argv, struct mn_error *err) {
    const char *parent = NULL, *lead_address = NULL;
    if (argc > 0 && strncmp(argv[0], "--lead=", strlen("--lead=")) == 0)
        lead_address = (argc--, *argv++) + strlen("--lead=");
    struct mn_rendezvous rendezvous = {.argc = argc, .argv = argv, .timeout_s = NODE_TIMEOUT_S};
    const struct mn_flag flags[] = {
        {"state", "DIR", "On a shared disk; any later Slurm job can resume from it",
         .text = &parent},
        {"interface", "NAME", "The network to use, such as ib0 (default: srun's)",
         .text = &rendezvous.interface},
        {"node-timeout", "SECONDS", "The silence after which a rank is dead (default 10)",
         .integer = &rendezvous.timeout_s, .min = 2, .max = 86400},
        {0},
    };
    const struct mn_usage usage = {
        .command = "slurm",
        .synopsis = "[FLAGS] ([train] FLAGS | -- COMMAND...)",
        .actions = (const char *[]){"train", "--", NULL},
        .about = "Runs one job on a Slurm allocation, with a worker on each task and a server on "
                 "each node. "
                 "SIGTERM and\nSIGUSR1 take a checkpoint and exit with 75; the requeued job "
                 "resumes. For a "
                 "command's flags, see\n`monsoon slurm --help --`.",
        .example =
            "srun -n 8 --gpus-per-task 1 monsoon slurm train --solver solver.prototxt --output "
            "trained\n"
            "  srun -n 8 monsoon slurm --consistency sync -- python train.py",
        .flags = flags};
    int status = 0, code = parse_own_flags(&usage, argc, argv, err);
    /* The manual and completion ask for our flags, and take no part in a step around them. */
    bool is_step = !mn_help_is_diverted() &&
                   mn_allocation_read(&rendezvous.allocation, &(struct mn_error){0}) == MN_OK &&
                   rendezvous.allocation.is_step;
    if (code == MN_OK && !is_step) code = launch(&rendezvous, &usage, parent, &status, err);
    if (code == MN_OK && is_step) code = mn_rendezvous_locate(&rendezvous, parent, err);
    if (code == MN_OK && is_step && lead_address) mn_slurm_lead(&rendezvous, &usage, lead_address);
    if (code == MN_OK && is_step && !lead_address) code = mn_slurm_serve(&rendezvous, &status, err);
    mn_rendezvous_release(&rendezvous);
    /* Rank 0 explains what went wrong before the ranks could meet, or rank 1 that rank 0 is
     * missing. Slurm may kill it as soon as another has failed. */
    uint32_t speaker = code == MN_ETIMEOUT ? 1 : 0;
    if (code != MN_OK && rendezvous.allocation.rank > speaker) {
        usleep(DEFER_US);
        return MN_EXIT_WITH(code == MN_EUSAGE ? 2 : 1);
    }
    return code == MN_OK && status ? MN_EXIT_WITH(status) : code;
}
