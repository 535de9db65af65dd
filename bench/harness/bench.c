#include "bench/harness/bench.h"

static const struct mn_subcommand benchmarks[] = {
    {"wire", mn_bench_wire, .about = "How fast the servers take and return a dense model"},
    {"sparse", mn_bench_sparse, .about = "The same for rows of a table"},
    {"train", mn_bench_train, .about = "How fast a net trains, and what limits it"},
    {"time", mn_bench_time, .about = "Each layer's forward and backward time"},
    {"faults", mn_bench_faults, .about = "What a killed, frozen or slow process costs a job"},
    {"rounds", mn_bench_rounds_task, .about = NULL},
    {"task", mn_bench_task, .about = NULL},
    {0},
};

int mn_command_bench(int argc, char **argv, struct mn_error *err) {
    const struct mn_usage usage = {.command = "bench",
                                   .synopsis = "NAME [FLAGS]",
                                   .about = "`monsoon bench NAME --help` says more.",
                                   .example = "monsoon bench faults --quick",
                                   .subcommands = benchmarks};
    const struct mn_subcommand *benchmark = mn_subcommand_take(&usage, argc, argv);
    if (benchmark) return benchmark->run(argc - 1, argv + 1, err);
    if (argc && mn_word_asks_for_help(argv[0])) return mn_help_show(&usage);
    return mn_fail(err, MN_EUSAGE, "bench needs a benchmark's name; see `monsoon bench --help`");
}
