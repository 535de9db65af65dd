/* Picks the command, and turns its result into an exit status and a last line. */
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

static const struct command {
    const char *name;
    mn_command *run;
    const char *about; /* NULL hides the command */
} commands[] = {
    {"train", mn_command_train, "Train a Caffe net on a local cluster"},
    {"run", mn_command_run, "Run a program of your own on a local cluster"},
    {"test", mn_command_test, "Score a model on a net's test data"},
    {"features", mn_command_features, "Write a net's blobs as arrays"},
    {"describe", mn_command_describe, "List a net's layers, shapes and costs"},
    {"convert", mn_command_convert, "Make an LMDB or a mean file from other data"},
    {"doctor", mn_command_doctor, "Report this host's devices, versions and libraries"},
    {"slurm", mn_command_slurm, "Run a job on a Slurm allocation"},
    {"scheduler", mn_command_scheduler, "Run a cluster's scheduler"},
    {"server", mn_command_server, "Run a parameter server"},
    {"worker", mn_command_worker, "Run a worker"},
    {"submit", mn_command_submit, "Queue a job on a standing cluster"},
    {"resubmit", mn_command_resubmit, "Run a job again, with changed flags"},
    {"status", mn_command_status, "Show how a job stands"},
    {"wait", mn_command_wait, "Wait for a job to end"},
    {"logs", mn_command_logs, "Print a job's log"},
    {"fetch", mn_command_fetch, "Bring a job's outputs to this machine"},
    {"export", mn_command_export, "Write a job's model as safetensors and NumPy files"},
    {"cancel", mn_command_cancel, "End a job"},
    {"save", mn_command_save, "Have a running job save now"},
    {"jobs", mn_command_jobs, "List a cluster's jobs"},
    {"queues", mn_command_queues, "List or set up a cluster's queues"},
    {"credentials", mn_command_credentials, "Issue, list or revoke people's credentials"},
    {"keys", mn_command_keys, "Make a cluster's keys ahead of time"},
    {"nodes", mn_command_nodes, "List a cluster's processes"},
    {"dashboard", mn_command_dashboard, "Print a link to a cluster's dashboard"},
    {"drain", mn_command_drain, "Move all work off a server or worker"},
    {"bench", mn_command_bench, "Measure the system on this machine"},
    {"completion", mn_command_completion, "Print a shell's completion script"},
    {"manual", mn_command_manual, "Print the manual page"},
    {"complete", mn_command_complete, NULL},
    {"trainer", mn_command_trainer, NULL},
    {"stand-in", mn_command_stand_in, NULL},
    {"runner", mn_command_runner, NULL},
    {"outline", mn_command_outline, NULL},
    {0},
};

static void print_commands(FILE *stream) {
    fputs("Usage: monsoon COMMAND [FLAGS]\n\n", stream);
    for (const struct command *command = commands; command->name; command++)
        if (command->about) fprintf(stream, "  %-13s%s\n", command->name, command->about);
    fputs("\n`monsoon COMMAND --help` lists a command's flags. For example:\n"
          "  monsoon train --solver lenet_solver.prototxt --workers 4 --servers 2\n",
          stream);
}

static int run(int argc, char **argv, struct mn_error *err) {
    if (argc < 2) {
        print_commands(stderr);
        return mn_fail(err, MN_EUSAGE, "no command given");
    }
    const char *name = argv[1], *bare = name + strspn(name, "-");
    if (strcmp(bare, "help") == 0 && argc > 2 && argv[2][0] != '-' &&
        strcmp(argv[2], "help") != 0) {
        memmove(argv + 1, argv + 2, (size_t)(argc - 2) * sizeof *argv);
        argv[argc - 1] = "--help";
        return run(argc, argv, err);
    }
    if (strcmp(bare, "help") == 0 || strcmp(name, "-h") == 0) {
        print_commands(stdout);
        return MN_OK;
    }
    if (strcmp(bare, "version") == 0) {
        puts("monsoon " MN_VERSION);
        return MN_OK;
    }
    if (mn_slurm_takes_over(argc - 1, argv + 1)) return mn_command_slurm(argc - 1, argv + 1, err);
    struct mn_suggestion suggestion = {.word = name};
    for (const struct command *command = commands; command->name; command++) {
        if (strcmp(command->name, name) == 0) return command->run(argc - 2, argv + 2, err);
        if (command->about) mn_suggestion_offer(&suggestion, command->name);
    }
    if (*name == '-')
        return mn_fail(err, MN_EUSAGE,
                       "flags such as %s go after the command; see `monsoon --help`", name);
    if (suggestion.best)
        return mn_fail(err, MN_EUSAGE, "unknown command \"%s\"; did you mean %s?", name,
                       suggestion.best);
    return mn_fail(err, MN_EUSAGE, "unknown command \"%s\"; see `monsoon --help`", name);
}

int main(int argc, char **argv) {
    /* A closed pipe or a file-size limit is then an error that a command can report. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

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
