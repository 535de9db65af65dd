/* Picks the command, and turns its result into an exit status and a last line. */
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "lib/base/log.h"
#include "lib/base/process.h"

static mn_command print_manual, complete;

static const struct mn_subcommand commands[] = {
    {"train", mn_command_train, .about = "Train a Caffe net on a local cluster"},
    {"run", mn_command_run, .about = "Run a program of your own on a local cluster"},
    {"test", mn_command_test, .about = "Score a model on a net's test data"},
    {"features", mn_command_features, .about = "Write a net's blobs as arrays"},
    {"describe", mn_command_describe, .about = "List a net's layers, shapes and costs"},
    {"convert", mn_command_convert, .about = "Make an LMDB or a mean file from other data"},
    {"doctor", mn_command_doctor, .about = "Report this host's devices, versions and libraries"},
    {"slurm", mn_command_slurm, .about = "Run a job on a Slurm allocation"},
    {"scheduler", mn_command_scheduler, .about = "Run a cluster's scheduler"},
    {"server", mn_command_server, .about = "Run a parameter server"},
    {"worker", mn_command_worker, .about = "Run a worker"},
    {"submit", mn_command_submit, .about = "Queue a job on a standing cluster"},
    {"resubmit", mn_command_resubmit, .about = "Run a job again, with changed flags"},
    {"status", mn_command_status, .about = "Show how a job stands"},
    {"wait", mn_command_wait, .about = "Wait for a job to end"},
    {"logs", mn_command_logs, .about = "Print a job's log"},
    {"fetch", mn_command_fetch, .about = "Bring a job's outputs to this machine"},
    {"export", mn_command_export, .about = "Write a job's model as safetensors and NumPy files"},
    {"cancel", mn_command_cancel, .about = "End a job"},
    {"save", mn_command_save, .about = "Have a running job save now"},
    {"jobs", mn_command_jobs, .about = "List a cluster's jobs"},
    {"queues", mn_command_queues, .about = "List or set up a cluster's queues"},
    {"credentials", mn_command_credentials, .about = "Issue, list or revoke people's credentials"},
    {"keys", mn_command_keys, .about = "Make a cluster's keys ahead of time"},
    {"nodes", mn_command_nodes, .about = "List a cluster's processes"},
    {"dashboard", mn_command_dashboard, .about = "Print a link to a cluster's dashboard"},
    {"drain", mn_command_drain, .about = "Move all work off a server or worker"},
    {"bench", mn_command_bench, .about = "Measure the system on this machine"},
    {"completion", mn_command_completion, .about = "Print a shell's completion script"},
    {"manual", print_manual, .about = "Print the manual page"},
    {"complete", complete, .about = NULL},
    {"trainer", mn_command_trainer, .about = NULL},
    {"stand-in", mn_command_stand_in, .about = NULL},
    {"group", mn_command_group, .about = NULL},
    {"runner", mn_command_runner, .about = NULL},
    {"outline", mn_command_outline, .about = NULL},
    {0},
};

static const struct mn_usage program = {
    .command = "",
    .synopsis = "COMMAND [FLAGS]",
    .about = "`monsoon COMMAND --help` lists a command's flags.",
    .example = "monsoon train --solver lenet_solver.prototxt --workers 4 --servers 2",
    .subcommands = commands};

static int print_manual(int argc, char **argv, struct mn_error *err) {
    return mn_command_manual(&program, argc, argv, err);
}

static int complete(int argc, char **argv, struct mn_error *err) {
    (void)err;
    return mn_command_complete(&program, argc, argv);
}

static int run(int argc, char **argv, struct mn_error *err) {
    if (argc < 2) {
        mn_help_print(&program, stderr);
        return mn_fail(err, MN_EUSAGE, "no command given");
    }
    const char *name = argv[1], *bare = name + strspn(name, "-");
    if (strcmp(bare, "help") == 0 && argc > 2 && argv[2][0] != '-' &&
        strcmp(argv[2], "help") != 0) {
        memmove(argv + 1, argv + 2, (size_t)(argc - 2) * sizeof *argv);
        argv[argc - 1] = "--help";
        return run(argc, argv, err);
    }
    if (strcmp(bare, "help") == 0 || strcmp(name, "-h") == 0) return mn_help_show(&program);
    if (strcmp(bare, "version") == 0) {
        puts("monsoon " MN_VERSION);
        return MN_OK;
    }
    if (mn_slurm_takes_over(argc - 1, argv + 1)) return mn_command_slurm(argc - 1, argv + 1, err);
    for (const struct mn_subcommand *command = commands; command->name; command++)
        if (strcmp(command->name, name) == 0) return command->run(argc - 2, argv + 2, err);
    if (*name == '-')
        return mn_fail(err, MN_EUSAGE,
                       "flags such as %s go after the command; see `monsoon --help`", name);
    const char *nearest = mn_subcommand_suggest(&program, name);
    if (nearest)
        return mn_fail(err, MN_EUSAGE, "unknown command \"%s\"; did you mean %s?", name, nearest);
    return mn_fail(err, MN_EUSAGE, "unknown command \"%s\"; see `monsoon --help`", name);
}

int main(int argc, char **argv) {
    /* A closed pipe or a file-size limit is then an error that a command can report. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    mn_raise_descriptor_limit();

    struct mn_error err = {0};
    int code = run(argc, argv, &err);
    if (code == MN_HELP_SHOWN) code = MN_OK;
    if ((fflush(stdout) != 0 || ferror(stdout)) && code == MN_OK)
        code = mn_fail_errno(&err, "cannot write to standard output");
    if (code == MN_OK) return 0;
    if (code == MN_FAILURE_SHOWN) return 1;
    if (code < MN_EXIT_WITH(0)) return MN_EXIT_WITH(0) - code;
    mn_log_set_name(NULL);
    mn_log("monsoon: %s", err.text);
    return code == MN_EUSAGE ? 2 : 1;
}
