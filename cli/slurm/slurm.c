/* One job on the tasks of a Slurm step. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/slurm/job.h"
#include "cli/slurm/parts.h"

enum { NODE_TIMEOUT_S = 10 /* above the 5 s in which a node dials again */, DEFER_US = 1000000 };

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

static int launch(struct mn_meeting *meeting, const struct mn_usage *usage, const char *parent,
                  int *status, struct mn_error *err) {
    struct mn_slurm_job job = {0};
    int code = mn_slurm_job_parse(meeting, usage, &job, err);
    mn_slurm_job_release(&job);
    MN_TRY(code);
    MN_TRY(mn_allocation_read(&meeting->allocation, err));
    uint64_t number;
    if (getrandom(&number, sizeof number, 0) < 0) return mn_fail_errno(err, "cannot draw a number");
    char name[24];
    snprintf(name, sizeof name, "%016" PRIx64, number);
    setenv("MONSOON_SLURM_LAUNCH", name, 1);
    MN_TRY(mn_meeting_locate(meeting, parent, err));
    return mn_slurm_launch(meeting, status, err);
}

int mn_command_slurm(int argc, char **argv, struct mn_error *err) {
    const char *parent = NULL, *lead_address = NULL;
    if (argc > 0 && strncmp(argv[0], "--lead=", strlen("--lead=")) == 0)
        lead_address = (argc--, *argv++) + strlen("--lead=");
    struct mn_meeting meeting = {.argc = argc, .argv = argv, .timeout_s = NODE_TIMEOUT_S};
    const struct mn_flag flags[] = {
        {"state", "DIR", "On a shared disk; any later Slurm job can resume from it",
         .text = &parent},
        {"interface", "NAME", "The network to use, such as ib0 (default: srun's)",
         .text = &meeting.interface},
        {"node-timeout", "SECONDS", "The silence after which a rank is dead (default 10)",
         .integer = &meeting.timeout_s, .min = 2, .max = 86400},
        {0},
    };
    const struct mn_usage usage = {
        "slurm",
        "[FLAGS] ([train] FLAGS | -- COMMAND...)",
        "Runs one job on a Slurm allocation, with a worker on each task and a server on each node. "
        "SIGTERM and\nSIGUSR1 take a checkpoint and exit with 75; the requeued job resumes. For a "
        "command's flags, see\n`monsoon slurm --help --`.",
        "srun -n 8 --gpus-per-task 1 monsoon slurm train --solver solver.prototxt --output "
        "trained\n"
        "  srun -n 8 monsoon slurm --consistency sync -- python train.py",
        flags,
        NULL};
    int status = 0, code = parse_own_flags(&usage, argc, argv, err);
    bool is_step = mn_allocation_read(&meeting.allocation, &(struct mn_error){0}) == MN_OK &&
                   meeting.allocation.is_step;
    if (code == MN_OK && !is_step) code = launch(&meeting, &usage, parent, &status, err);
    if (code == MN_OK && is_step) code = mn_meeting_locate(&meeting, parent, err);
    if (code == MN_OK && is_step && lead_address) mn_slurm_lead(&meeting, &usage, lead_address);
    if (code == MN_OK && is_step && !lead_address) code = mn_slurm_serve(&meeting, &status, err);
    mn_meeting_release(&meeting);
    /* Rank 0 explains what went wrong before the ranks could meet, or rank 1 that rank 0 is
     * missing. Slurm may kill it as soon as another has failed. */
    uint32_t speaker = code == MN_ETIMEOUT ? 1 : 0;
    if (code != MN_OK && meeting.allocation.rank > speaker) {
        usleep(DEFER_US);
        return MN_EXIT_WITH(code == MN_EUSAGE ? 2 : 1);
    }
    return code == MN_OK && status ? MN_EXIT_WITH(status) : code;
}
